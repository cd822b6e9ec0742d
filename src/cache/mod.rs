//! Memory first, then disk. The cache evicts by size alone: whether an item is fresh is the
//! reader's question, and an old one is still worth having when the upstream fails.

mod aliases;
mod disk;
mod filter;
mod headers;
mod item;
mod store;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use moka::policy::EvictionPolicy;

pub use self::aliases::{Alias, Aliases};
use self::disk::Disk;
pub use self::headers::Headers;
pub use self::item::{Item, Stored, Variant, Variants};
pub use self::store::{FILE_NAME, StoreError, VERSION as FORMAT};
use crate::clock::Moment;
use crate::config;
use crate::marketdata::pieces::Piece;
use crate::offload::off_thread;

/// A disk slower than this is treated as not having the item.
const DISK_PATIENCE: Duration = Duration::from_secs(2);
const LEFT_WHOLE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    InMemory,
    /// With the other replicas too, if there are any.
    Shared,
    /// Shared, and on disk.
    OnDisk,
}

impl Keep {
    pub fn of(is_shared: bool, on_disk: bool) -> Self {
        match (is_shared, on_disk) {
            (_, true) => Self::OnDisk,
            (true, false) => Self::Shared,
            (false, false) => Self::InMemory,
        }
    }
}

#[derive(Clone)]
pub struct Cache {
    memory: moka::sync::Cache<Arc<str>, Item, foldhash::quality::RandomState>,
    disk: Option<Arc<Disk>>,
    /// Hands an item to the other replicas.
    pub share: Option<Arc<Share>>,
}

type Share = dyn Fn(&Arc<str>, &Item) + Send + Sync;

impl Cache {
    pub fn open(settings: &config::Cache) -> Self {
        let memory = moka::sync::Cache::builder()
            .max_capacity(settings.memory)
            // The default policy may turn away an entry that was just paid for.
            .eviction_policy(EvictionPolicy::lru())
            .weigher(|key: &Arc<str>, item: &Item| {
                u32::try_from(key.len() + item.weight()).unwrap_or(u32::MAX)
            })
            .build_with_hasher(foldhash::quality::RandomState::default());
        if settings.disk > 0 && settings.state_dir.is_none() {
            tracing::warn!(
                "history will not survive a restart: there is no home directory, and cache.state_dir is not set"
            );
        }
        let dir = settings.state_dir.clone().filter(|_| settings.disk > 0);
        Self { memory, share: None, disk: dir.map(|dir| Disk::open(dir, settings.disk)) }
    }

    pub fn get(&self, key: &str) -> Option<Item> {
        self.memory.get(key)
    }

    pub fn response(&self, key: &str) -> Option<Arc<Stored>> {
        if let Item::Response(stored) = self.get(key)? { Some(stored) } else { None }
    }

    pub fn piece(&self, key: &str) -> Option<Arc<Piece>> {
        if let Item::Piece(piece) = self.get(key)? { Some(piece) } else { None }
    }

    pub fn insert(&self, key: &str, item: Item, keep: Keep) {
        let (key, large) = (Arc::<str>::from(key), item.weight() > 256 * 1024);
        if let (Some(disk), Keep::OnDisk) = (&self.disk, keep) {
            disk.put(key.clone(), item.clone());
        }
        if let Some(share) = self.share.as_ref().filter(|_| keep != Keep::InMemory) {
            share(&key, &item);
        }
        self.memory.insert(key, item);
        // The size bound is enforced only every few dozen writes, which is too late for large ones.
        if large {
            self.memory.run_pending_tasks();
        }
    }

    /// Takes in another replica's item, and returns what is now under the key.
    pub fn adopt(&self, key: &str, theirs: Item) -> Item {
        let join = |ours: Option<moka::Entry<_, Item>>| {
            ours.iter().fold(theirs, |theirs, ours| theirs.joined_with(ours.value()))
        };
        self.memory.entry(key.into()).and_upsert_with(join).into_value()
    }

    /// An answer of this family could not be taken apart. Its requests are forwarded as they come
    /// for a while, so that they do not each pay twice.
    pub fn leave_whole(&self, family: &str, now: Moment) {
        self.insert(family, Item::Opaque(now + LEFT_WHOLE), Keep::InMemory);
    }

    pub fn is_left_whole(&self, family: &str, now: Moment) -> bool {
        matches!(self.get(family), Some(Item::Opaque(until)) if now < until)
    }

    /// Brings whichever of `keys` are only on disk into memory, and returns those by position.
    pub async fn load(&self, keys: &[impl AsRef<str>]) -> Vec<(usize, Item)> {
        let Some(disk) = self.disk.clone() else { return Vec::new() };
        let absent = keys
            .iter()
            .map(AsRef::as_ref)
            .enumerate()
            .filter(|(_, key)| disk.may_have(key) && !self.memory.contains_key(*key));
        let (places, keys): (Vec<usize>, Vec<String>) =
            absent.map(|(place, key)| (place, key.to_owned())).unzip();
        if keys.is_empty() {
            return Vec::new();
        }
        let memory = self.memory.clone();
        let loading = off_thread(move || {
            let found = places.into_iter().zip(disk.get_each(&keys)).zip(keys);
            // Whatever reached memory in the meantime is newer.
            found
                .filter_map(|((place, item), key)| {
                    Some((place, memory.entry(key.into()).or_insert(item?).into_value()))
                })
                .collect()
        });
        tokio::time::timeout(DISK_PATIENCE, loading).await.unwrap_or_default()
    }

    /// Blocks. Returns how many items were removed.
    pub fn remove(&self, doomed: &dyn Fn(&str) -> bool) -> Result<usize, StoreError> {
        // Disk first, or a request could load an item back from it.
        let on_disk = self.disk.as_ref().map_or(Ok(Vec::new()), |disk| disk.remove(doomed));
        let in_memory: Vec<_> =
            self.memory.iter().map(|(key, _)| key).filter(|key| doomed(key)).collect();
        in_memory.iter().for_each(|key| self.memory.invalidate(&***key));
        self.memory.run_pending_tasks();
        let on_disk = on_disk?;
        Ok(on_disk
            .iter()
            .map(String::as_str)
            .chain(in_memory.iter().map(|key| &***key))
            .collect::<HashSet<_>>()
            .len())
    }

    pub fn save_ledger(&self, account: &str, ledger: Vec<u8>) {
        if let Some(disk) = &self.disk {
            disk.put_ledger(account.to_owned(), ledger);
        }
    }

    pub fn saved_ledgers(&self) -> Vec<(String, Vec<u8>)> {
        self.disk.as_ref().map(|disk| disk.ledgers()).unwrap_or_default()
    }

    /// Blocks until everything is on disk.
    pub fn close(&self) {
        self.disk.iter().for_each(|disk| disk.close());
    }

    /// Items in memory, their bytes, and the bytes on disk.
    pub fn sizes(&self) -> (u64, u64, u64) {
        self.memory.run_pending_tasks();
        (
            self.memory.entry_count(),
            self.memory.weighted_size(),
            self.disk.as_ref().map_or(0, |disk| disk.bytes()),
        )
    }
}
