//! The URLs that are being fetched, so that a write to one can spoil the answers still on their
//! way. This is kept apart from the cache, which could evict it at just the wrong time.

use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct Reads(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    open: foldhash::HashMap<String, Open>,
    eras: u64,
}

/// The fetches of one URL that began after its last write.
struct Open {
    era: u64,
    count: usize,
}

/// One fetch's claim that nothing was written since it began.
pub struct Read {
    reads: Reads,
    key: String,
    pub era: u64,
}

impl Reads {
    pub fn begin(&self, key: &str) -> Read {
        let Table { open, eras } = &mut *self.0.lock();
        *eras += 1;
        let open = open.entry(key.to_owned()).or_insert(Open { era: *eras, count: 0 });
        open.count += 1;
        Read { reads: self.clone(), key: key.to_owned(), era: open.era }
    }

    pub fn spoil(&self, key: &str) {
        self.0.lock().open.remove(key);
    }

    pub fn spoil_all(&self) {
        self.0.lock().open.clear();
    }
}

impl Read {
    pub fn is_spoilt(&self) -> bool {
        self.reads.0.lock().open.get(&self.key).is_none_or(|open| open.era != self.era)
    }
}

impl Drop for Read {
    fn drop(&mut self) {
        let table = &mut self.reads.0.lock().open;
        let Some(open) = table.get_mut(&self.key).filter(|open| open.era == self.era) else {
            return;
        };
        open.count -= 1;
        if open.count == 0 {
            table.remove(&self.key);
        }
    }
}
