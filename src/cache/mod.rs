//! Memory first, then disk. The cache evicts by size alone: whether an entry is fresh is the
//! reader's question, and an old one is still worth having when the upstream fails.
//!
//! It is the only place that decides whether a write may replace an entry. The rules are in `order.rs`.

mod connection;
mod disk;
mod filter;
pub mod format;
mod format1;
mod invalidation;
mod migration;
mod order;
mod pending;
mod state_dir;
mod store;
mod worker;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use moka::policy::EvictionPolicy;
use parking_lot::Mutex;

use self::connection::StoreConnection;
use self::disk::{Disk, Work};
pub use self::invalidation::Invalidation;
pub use self::order::Watch;
use self::order::{GroupState, KeyState, WriteOrder};
pub use self::store::{FILE_NAME, StoreError};
use crate::api::{Derived, Entry, Group, Keep, KeyMatcher, Write};
use crate::body_memory::Lease;
use crate::budget::ledger::Ledger;
use crate::clock::Clock;
use crate::config::CacheSettings;

use crate::version::Version;

/// Derived entries get this fraction of memory, so they can never evict what cost credits.
const DERIVED_SHARE: u64 = 8;
/// What a derived entry takes to remember one source.
const PER_SOURCE: usize = 200;
const LARGE_ENTRY: usize = 256 * 1024;

type Memory<V> = moka::sync::Cache<Arc<str>, V, foldhash::quality::RandomState>;

/// Entries from the disk, and the room that was found for them.
pub type Loaded<Room> = (Vec<(Arc<str>, Entry)>, Option<Room>);

pub struct Cache {
    fetched: Memory<FetchedEntry>,
    derived: Memory<Arc<DerivedEntry>>,
    /// Held while memory changes, so that a check and its write are one step.
    order: Mutex<WriteOrder>,
    /// Each purge ends every derived entry.
    purges: AtomicU64,
    disk: Option<Arc<Disk>>,
}

#[derive(Clone)]
struct FetchedEntry {
    entry: Entry,
    group: Arc<GroupState>,
}

struct DerivedEntry {
    entry: Entry,
    /// Each source, with its count of writes and its version when it was read.
    sources: Vec<(Arc<KeyState>, u64, Version)>,
    purges: u64,
}

impl Cache {
    /// It fails only if another process has the state directory. `owner` names this one to the next.
    pub fn open(
        settings: &CacheSettings,
        owner: String,
        max_queued_bytes: usize,
        clock: &Clock,
    ) -> Result<Arc<Self>, StoreError> {
        if settings.disk > 0 && settings.state_dir.is_none() {
            tracing::warn!(
                "history will not survive a restart: there is no home directory, and cache.state_dir is not set"
            );
        }
        let dir = settings.state_dir.clone().filter(|_| settings.disk > 0);
        let connection =
            dir.map(|dir| StoreConnection::new(dir, settings.disk, owner)).transpose()?;
        let disk = connection.map(|connection| Disk::open(connection, max_queued_bytes));
        disk.iter().for_each(|disk| clock.observe(disk.newest_version()));
        let for_derived = settings.memory / DERIVED_SHARE;
        Ok(Arc::new(Self {
            fetched: memory(settings.memory - for_derived, |it: &FetchedEntry| it.entry.weight()),
            derived: memory(for_derived, |it: &Arc<DerivedEntry>| {
                it.entry.weight() + it.sources.len() * PER_SOURCE
            }),
            order: Mutex::default(),
            purges: AtomicU64::new(0),
            disk,
        }))
    }

    /// What the upstream sent, however old, unless it has been invalidated.
    pub fn get(&self, key: &str) -> Option<Entry> {
        self.valid(key).map(|it| it.entry)
    }

    /// What was made from other entries, if they are all unchanged.
    pub fn get_derived(&self, key: &str) -> Option<Entry> {
        let derived = self.derived.get(key)?;
        let is_unchanged = |(source, writes, version): &(Arc<KeyState>, u64, Version)| {
            source.writes() == *writes && !source.group.outdates(&source.key, *version)
        };
        (derived.purges == self.purges.load(Relaxed) && derived.sources.iter().all(is_unchanged))
            .then(|| derived.entry.clone())
    }

    fn valid(&self, key: &str) -> Option<FetchedEntry> {
        self.fetched.get(key).filter(|it| !it.group.outdates(key, it.entry.oldest))
    }

    /// To be called before the data for these keys is asked for.
    pub fn watch(&self, keys: Vec<(Arc<str>, Group)>) -> Watch {
        self.order.lock().watch(keys)
    }

    /// Whether a fetch of this version was overtaken by an invalidation or a purge of `key`.
    pub fn is_overtaken(&self, watch: &Watch, key: &str, version: Version) -> bool {
        watch.state(key).is_none_or(|state| self.order.lock().is_overtaken(watch, state, version))
    }

    /// Merges a write into its key's entry. Returns false if it is out of date, and was dropped.
    pub fn store(&self, watch: &Watch, Write { key, entry, keep }: &Write) -> bool {
        let Some(state) = watch.state(key) else { return false };
        let mut order = self.order.lock();
        let present = self.present(&mut order, state);
        if !order.admit(watch, state, entry) {
            return false;
        }
        if let (Some(disk), Keep::OnDisk) = (&self.disk, keep) {
            disk.put(key.clone(), state.group.group, entry.clone());
        }
        self.insert(
            state,
            present.map_or_else(|| entry.clone(), |present| present.merged_with(entry)),
        );
        true
    }

    fn present(&self, order: &mut WriteOrder, state: &KeyState) -> Option<Entry> {
        let present = self.get(&state.key);
        if present.is_none() {
            order.note_absent(state);
        }
        present
    }

    fn insert(&self, state: &KeyState, entry: Entry) {
        let is_large = entry.weight() > LARGE_ENTRY;
        self.fetched.insert(state.key.clone(), FetchedEntry { entry, group: state.group.clone() });
        // The size bound is enforced only every few dozen writes, which is too late for large ones.
        if is_large {
            self.fetched.run_pending_tasks();
        }
    }

    /// Keeps a derived value, unless one of its sources has changed since it was read.
    pub fn store_derived(&self, Derived { key, value, sources }: Derived) {
        let version = sources.iter().map(|(_, read)| read.newest).max().unwrap_or_default();
        let mut order = self.order.lock();
        let still_current = |(key, read): (Arc<str>, Entry)| {
            let current = self.valid(&key).filter(|it| it.entry.is_same_as(&read))?;
            let state = order.key_state(key, &current.group);
            let writes = state.writes();
            Some((state, writes, read.oldest))
        };
        let Some(sources) = sources.into_iter().map(still_current).collect() else { return };
        let entry = Entry::new(value, version);
        let is_large = entry.weight() > LARGE_ENTRY;
        self.derived.insert(
            key,
            Arc::new(DerivedEntry { entry, sources, purges: self.purges.load(Relaxed) }),
        );
        if is_large {
            self.derived.run_pending_tasks();
        }
    }

    /// Brings into memory whichever of `keys` are only on disk. It returns those entries too, since
    /// memory may be too small to keep them, and so `admit` is first asked for room for their bytes.
    /// The error is that size, if it was refused.
    pub async fn load<Room: Send + 'static>(
        self: &Arc<Self>,
        keys: &[Arc<str>],
        group_of: impl Fn(&str) -> Group,
        admit: impl FnOnce(usize) -> Option<Room> + Send + 'static,
    ) -> Result<Loaded<Room>, usize> {
        let nothing = || Ok((Vec::new(), None));
        let Some(disk) = &self.disk else { return nothing() };
        let absent = keys.iter().filter(|key| disk.may_have(key) && self.valid(key).is_none());
        let absent = Vec::from_iter(absent.map(|key| (key.clone(), group_of(key))));
        if absent.is_empty() {
            return nothing();
        }
        let (cache, watch) = (self.clone(), self.watch(absent.clone()));
        let loading = disk.run(Work::Read, move |disk| {
            let saved = absent.into_iter().map(|(key, _)| (disk.weight(&key), key));
            let saved = Vec::from_iter(saved.filter(|(weight, _)| *weight > 0));
            let bytes = saved.iter().map(|(weight, _)| weight).sum();
            let room = admit(bytes).ok_or(bytes)?;
            let load = |(_, key): (_, Arc<str>)| {
                Some((key.clone(), cache.get(&key).or_else(|| cache.load_one(disk, &watch, &key))?))
            };
            Ok((saved.into_iter().filter_map(load).collect(), Some(room)))
        });
        loading.await.unwrap_or_else(nothing)
    }

    /// Blocks. A write during the read may since have been evicted, so then the key is read again.
    fn load_one(&self, disk: &Disk, watch: &Watch, key: &str) -> Option<Entry> {
        const TRIES: usize = 3;
        let state = watch.state(key)?;
        for _ in 0..TRIES {
            let writes = {
                let _no_write_is_half_done = self.order.lock();
                state.writes()
            };
            let saved = disk.get(key, state.group.group)?;
            let mut order = self.order.lock();
            if state.group.outdates(key, saved.oldest) || order.is_purged(watch, key, saved.oldest)
            {
                return None;
            }
            if state.writes() == writes {
                let entry = self
                    .present(&mut order, state)
                    .map_or_else(|| saved.clone(), |present| present.merged_with(&saved));
                self.insert(state, entry.clone());
                return Some(entry);
            }
        }
        None
    }

    /// Covers memory, the disk, and fetches under way.
    pub fn invalidate(&self, invalidation: &Invalidation) {
        let mut order = self.order.lock();
        order.invalidate(invalidation);
        self.disk.iter().for_each(|disk| disk.invalidate(invalidation));
    }

    /// Blocks, and returns how many entries were removed. `once_hidden` is called as soon as no request
    /// can see a matching entry from before `version`, be it in memory, on disk or still being fetched.
    pub fn purge(
        &self,
        version: Version,
        matches: KeyMatcher,
        once_hidden: impl FnOnce(),
    ) -> Result<usize, StoreError> {
        let number = self.order.lock().begin_purge(version, matches.clone());
        let keys =
            self.fetched.iter().filter(|(key, it)| it.entry.oldest < version && matches(key));
        let mut removed: HashSet<Arc<str>> = keys.map(|(key, _)| Arc::clone(&*key)).collect();
        for key in &removed {
            let _order = self.order.lock();
            self.fetched.invalidate(key);
        }
        {
            let _order = self.order.lock();
            self.purges.fetch_add(1, Relaxed);
            self.derived.invalidate_all();
        }
        once_hidden();
        let on_disk =
            self.disk.as_ref().map_or(Ok(Vec::new()), |disk| disk.remove(version, &*matches));
        self.order.lock().end_purge(number);
        removed.extend(on_disk?.into_iter().map(Arc::from));
        Ok(removed.len())
    }

    /// Blocks. Deletes the copies of damaged stores.
    pub fn remove_damaged_stores(&self) -> Result<(), StoreError> {
        self.disk.as_ref().map_or(Ok(()), |disk| disk.remove_damaged())
    }

    /// Waits for the disk to take what is pending, so that a crash cannot undo it.
    pub async fn flush(&self) {
        self.on_disk(Work::Flush, Disk::flush).await;
    }

    /// The same for the ledgers alone.
    pub async fn flush_ledgers(&self) {
        self.on_disk(Work::SaveLedgers, Disk::save_ledgers).await;
    }

    async fn on_disk(&self, work: Work, job: fn(&Disk)) {
        if let Some(disk) = &self.disk {
            disk.run(work, job).await;
        }
    }

    /// Keeps a fetch's memory while the disk is behind with its writes.
    pub fn hold_until_written(&self, lease: &Arc<Lease>) {
        self.disk.iter().for_each(|disk| disk.hold_if_overfull(lease));
    }

    /// To be called now and then.
    pub fn check_disk(&self) {
        self.disk.iter().for_each(|disk| disk.give_up_if_stalled());
    }

    pub fn save_ledger(&self, account: &str, ledger: &Ledger) {
        if let Some((disk, json)) = self.disk.as_ref().zip(ledger.encode()) {
            disk.put_ledger(account.to_owned(), json);
        }
    }

    /// By account id.
    pub fn saved_ledgers(&self) -> Vec<(String, Ledger)> {
        let saved = self.disk.iter().flat_map(|disk| disk.ledgers());
        saved.filter_map(|(account, json)| Some((account, Ledger::decode(&json)?))).collect()
    }

    /// Returns once everything is on disk.
    pub async fn close(&self) {
        self.on_disk(Work::Flush, Disk::close).await;
    }

    /// Entries in memory, their bytes, and the bytes on disk.
    pub fn sizes(&self) -> (u64, u64, u64) {
        self.fetched.run_pending_tasks();
        self.derived.run_pending_tasks();
        (
            self.fetched.entry_count() + self.derived.entry_count(),
            self.fetched.weighted_size() + self.derived.weighted_size(),
            self.disk.as_ref().map_or(0, |disk| disk.bytes()),
        )
    }
}

fn memory<V: Clone + Send + Sync + 'static>(bytes: u64, weight: fn(&V) -> usize) -> Memory<V> {
    moka::sync::Cache::builder()
        .max_capacity(bytes)
        // The default policy may turn away an entry that was just paid for.
        .eviction_policy(EvictionPolicy::lru())
        .weigher(move |key: &Arc<str>, value: &V| {
            u32::try_from(key.len() + weight(value)).unwrap_or(u32::MAX)
        })
        .build_with_hasher(foldhash::quality::RandomState::default())
}
