//! Which keys the store may have. Most misses are for keys that it surely lacks, and a trip to the
//! disk to learn that would cost as much as the rest of the miss.

use std::hash::BuildHasher;

/// 2 MiB. With two million keys it sends about one needless lookup in sixteen to the disk.
const WORDS: usize = 1 << 18;

/// A Bloom filter with both of a key's bits in one word. A key that has been evicted stays in it
/// until the next start, which costs only a lookup.
#[derive(Debug)]
pub struct KeyFilter {
    words: Vec<u64>,
    hasher: foldhash::quality::RandomState,
    /// Until every stored key has been added, any key may be there.
    pub is_complete: bool,
}

impl Default for KeyFilter {
    fn default() -> Self {
        Self { words: vec![0; WORDS], hasher: Default::default(), is_complete: false }
    }
}

impl KeyFilter {
    pub fn add(&mut self, key: &str) {
        let (word, bits) = self.place(key);
        self.words[word] |= bits;
    }

    pub fn may_have(&self, key: &str) -> bool {
        let (word, bits) = self.place(key);
        !self.is_complete || self.words[word] & bits == bits
    }

    fn place(&self, key: &str) -> (usize, u64) {
        let hash = self.hasher.hash_one(key);
        (hash as usize % WORDS, 1 << (hash >> 58) | 1 << ((hash >> 52) & 63))
    }
}
