//! The store, kept off the request path. Writes are batched by a thread of their own, and any
//! trouble with the disk costs a warning and refetches, never an answer.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::filter::KeyFilter;
use super::invalidation::Invalidation;
use super::pending::PendingChanges;
use super::store::{FILE_NAME, MAX_LEDGERS, Store, StoreError};
use crate::api::{Entry, Group};
use crate::version::Version;

/// Writes are collected for this long, so that a price that ticks is written once.
const LINGER: Duration = Duration::from_millis(200);
/// A reader waits for at most one such transaction.
const BATCH_BYTES: usize = 1 << 20;
const RETRY_AFTER: Duration = Duration::from_secs(60);
/// Past this many invalidations that the disk has refused, nothing on it is believed any more.
const MAX_UNWRITTEN_CUTOFFS: usize = 100_000;

pub struct Disk {
    dir: PathBuf,
    cap: u64,
    connection: Mutex<StoreConnection>,
    filter: Mutex<KeyFilter>,
    queue: Mutex<WriteQueue>,
    arrived: Condvar,
    /// Held from taking a batch until it is written, so that a purge cannot miss it.
    flushing: Mutex<()>,
    /// The last ledger of each account, to write again if the store has to be replaced.
    ledgers: Mutex<HashMap<String, Vec<u8>>>,
    is_distrusted: AtomicBool,
    is_closed: AtomicBool,
    bytes: AtomicU64,
}

#[derive(Default)]
struct StoreConnection {
    store: Option<Store>,
    failed_at: Option<Instant>,
}

#[derive(Default)]
struct WriteQueue {
    being_written: Arc<PendingChanges>,
    next: PendingChanges,
}

impl Disk {
    pub fn open(dir: PathBuf, cap: u64) -> Arc<Self> {
        let (
            connection,
            filter,
            queue,
            arrived,
            flushing,
            ledgers,
            is_distrusted,
            is_closed,
            bytes,
        ) = Default::default();
        let disk = Arc::new(Self {
            dir,
            cap,
            connection,
            filter,
            queue,
            arrived,
            flushing,
            ledgers,
            is_distrusted,
            is_closed,
            bytes,
        });
        let saved = disk.with_store(Store::ledgers).unwrap_or_default();
        disk.ledgers.lock().extend(saved);
        disk.measure();
        let writer = disk.clone();
        if let Err(error) =
            std::thread::Builder::new().name("store".into()).spawn(move || writer.keep_writing())
        {
            tracing::warn!("history will not be saved: its thread cannot start: {error}");
        }
        disk
    }

    pub fn may_have(&self, key: &str) -> bool {
        self.filter.lock().may_have(key) && !self.is_distrusted.load(Relaxed)
    }

    pub fn put(&self, key: Arc<str>, group: Group, entry: Entry) {
        self.filter.lock().add(&key);
        self.enqueue(|next| next.put(key, group, entry));
    }

    pub fn invalidate(&self, invalidation: &Invalidation) {
        self.enqueue(|next| next.invalidate(invalidation));
    }

    pub fn put_ledger(&self, account: String, ledger: Vec<u8>) {
        let mut known = self.ledgers.lock();
        if known.len() < MAX_LEDGERS || known.contains_key(&account) {
            known.insert(account.clone(), ledger.clone());
        }
        self.enqueue(|next| drop(next.ledgers.insert(account, ledger)));
    }

    fn enqueue(&self, change: impl FnOnce(&mut PendingChanges)) {
        change(&mut self.queue.lock().next);
        self.arrived.notify_one();
    }

    /// Blocks. An unreadable disk has nothing.
    pub fn get(&self, key: &str, group: Group) -> Option<Entry> {
        // The queue is read first: a change that leaves it meanwhile is then applied twice, not missed.
        let queue = self.queue.lock();
        let (earlier, later) =
            (queue.being_written.effect_on(key, group), queue.next.effect_on(key, group));
        drop(queue);
        later(earlier(self.with_store(|store| store.get(key)).ok().flatten()))
    }

    pub fn ledgers(&self) -> Vec<(String, Vec<u8>)> {
        self.ledgers.lock().clone().into_iter().collect()
    }

    /// Blocks.
    pub fn newest_version(&self) -> Version {
        self.with_store(|store| store.newest_version()).unwrap_or_default()
    }

    /// Blocks. Removes the matching entries from before `version`, and returns their keys.
    pub fn remove(
        &self,
        version: Version,
        matches: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<String>, StoreError> {
        self.flush();
        let removed = self.with_store(|store| store.remove(version, matches));
        // What could not be removed must at least not be served.
        self.is_distrusted.fetch_or(removed.is_err(), Relaxed);
        self.measure();
        removed
    }

    pub fn remove_damaged(&self) -> Result<(), StoreError> {
        Store::remove_damaged(&self.dir)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Blocks until all that was put before is written.
    pub fn flush(&self) {
        let _flushing = self.flushing.lock();
        let changes = {
            let mut queue = self.queue.lock();
            queue.being_written = Arc::new(std::mem::take(&mut queue.next));
            queue.being_written.clone()
        };
        if changes.is_empty() {
            return;
        }
        let _ = self.with_store(|store| store.put_ledgers(&changes.ledgers));
        if self.with_store(|store| store.invalidate(&changes.cutoffs)).is_ok() {
            self.write_entries(&changes);
        } else {
            self.retry_later(&changes);
        }
        self.queue.lock().being_written = Arc::default();
        self.measure();
    }

    fn write_entries(&self, changes: &PendingChanges) {
        let valid = changes.entries.iter().filter(|(key, _)| changes.entry(key).is_some());
        let mut entries =
            Vec::from_iter(valid.map(|(key, (group, entry))| (&**key, *group, entry)));
        // The store evicts in the order of writing.
        entries.sort_unstable_by_key(|(key, _, entry)| (entry.newest, *key));
        let mut bytes = 0;
        let batches = entries.split_inclusive(|(.., entry)| {
            bytes = bytes % BATCH_BYTES + entry.weight();
            bytes >= BATCH_BYTES
        });
        for batch in batches {
            if self.with_store(|store| store.put(batch)).is_err() {
                let next = &mut self.queue.lock().next;
                batch.iter().for_each(|(_, group, entry)| next.give_up_on(*group, entry));
            }
        }
    }

    /// The invalidations stay pending, so reads still obey them. The entries are given up.
    fn retry_later(&self, failed: &PendingChanges) {
        let next = &mut self.queue.lock().next;
        if next.cutoffs.len() + failed.cutoffs.len() > MAX_UNWRITTEN_CUTOFFS {
            return self.is_distrusted.store(true, Relaxed);
        }
        for (group, cutoff) in &failed.cutoffs {
            next.invalidate(&Invalidation { group: *group, version: cutoff.version, except: None });
        }
        failed.entries.values().for_each(|(group, entry)| next.give_up_on(*group, entry));
    }

    /// Blocks. Leaves one file with everything in it.
    pub fn close(&self) {
        self.flush();
        self.is_closed.store(true, Relaxed);
        self.connection.lock().store = None;
    }

    fn keep_writing(&self) {
        // Both go a batch at a time, so that lookups and writes go on meanwhile.
        while self.with_store(Store::migrate_batch).unwrap_or(false) {
            self.flush();
        }
        self.measure();
        self.fill_filter();
        loop {
            self.arrived.wait_while(&mut self.queue.lock(), |queue| queue.next.is_empty());
            std::thread::sleep(LINGER);
            self.flush();
        }
    }

    fn fill_filter(&self) {
        let mut last = String::new();
        while let Ok(Some(mut keys)) = self.with_store(|store| store.keys_after(&last)) {
            keys.iter().for_each(|key| self.filter.lock().add(key));
            let Some(key) = keys.pop() else { return self.filter.lock().is_complete = true };
            last = key;
            self.flush();
        }
    }

    fn measure(&self) {
        self.bytes.store(self.with_store(|store| store.bytes()).unwrap_or(0), Relaxed);
    }

    fn with_store<T>(
        &self,
        mut work: impl FnMut(&mut Store) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let mut connection = self.connection.lock();
        let has_warned = connection.failed_at.is_some_and(|at| at.elapsed() < RETRY_AFTER);
        if connection.store.is_none() && (has_warned || self.is_closed.load(Relaxed)) {
            return Err(StoreError::Unavailable(
                "it could not be opened; the log says why".to_owned(),
            ));
        }
        let mut attempt = |connection: &mut StoreConnection| match &mut connection.store {
            Some(store) => work(store),
            none => work(none.insert(Store::open(&self.dir, self.cap)?)),
        };
        let path = || self.dir.join(FILE_NAME);
        let mut result = attempt(&mut connection);
        if let Err(damage @ StoreError::Damaged(_)) = &result {
            connection.store = None;
            result = Store::set_aside(&self.dir)
                .inspect(|aside| {
                    tracing::warn!(
                        "{} is set aside as {}, and history will be fetched again: {damage}",
                        path().display(),
                        aside.display()
                    );
                    let ledgers = self.ledgers.lock();
                    self.enqueue(|next| next.ledgers.extend(ledgers.clone()));
                })
                .and_then(|_| attempt(&mut connection));
        }
        if let (Err(error), false) = (&result, has_warned) {
            tracing::warn!(
                "{} cannot be used, so history and the ledger may not survive a restart: {error}",
                path().display()
            );
            connection.failed_at = Some(Instant::now());
        }
        // Fair, so that a reader gets in between the batches of a long write.
        MutexGuard::unlock_fair(connection);
        result
    }
}
