//! The store, kept off the request path. Writes are batched by a thread of their own, and any
//! trouble with the disk costs a warning and refetches, never an answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::{Condvar, Mutex};

use super::connection::StoreConnection;
use super::filter::KeyFilter;
use super::invalidation::Invalidation;
use super::pending::PendingChanges;
use super::store::{MAX_LEDGERS, Store, StoreError};
use super::worker::DiskWorker;
use crate::api::{Entry, Group};
use crate::body_memory::Lease;
use crate::version::Version;

/// Writes are collected for this long, so that a price that ticks is written once.
const LINGER: Duration = Duration::from_millis(200);
/// An idle store is looked at this often, to notice if it has been deleted.
const IDLE_CHECK: Duration = Duration::from_secs(1);
/// A reader waits for at most one such transaction.
const BATCH_BYTES: usize = 1 << 20;
/// Past this many invalidations that the disk has refused, nothing on it is believed any more.
const MAX_UNWRITTEN_CUTOFFS: usize = 100_000;

pub struct Disk {
    connection: StoreConnection,
    filter: Mutex<KeyFilter>,
    queue: Mutex<WriteQueue>,
    max_queued_bytes: usize,
    arrived: Condvar,
    /// Held from taking a batch until it is written, so that a purge cannot miss it.
    flushing: Mutex<()>,
    ledgers: Mutex<Ledgers>,
    /// One for each [`Work`].
    workers: [DiskWorker; 3],
    is_distrusted: AtomicBool,
    bytes: AtomicU64,
}

/// Each has its own thread, so that none queues behind another.
#[derive(Clone, Copy)]
pub enum Work {
    Read,
    Flush,
    SaveLedgers,
}

#[derive(Default)]
struct WriteQueue {
    being_written: Arc<PendingChanges>,
    next: PendingChanges,
    /// The memory of the fetches whose writes have overfilled the queue. While it is held, further
    /// fetches wait, so a slow disk slows them down and loses nothing.
    leases: Vec<Arc<Lease>>,
}

#[derive(Default)]
struct Ledgers {
    /// By account. They are written again if the store has to be made anew.
    latest: HashMap<String, Vec<u8>>,
    unsaved: HashSet<String>,
}

impl Disk {
    pub fn open(connection: StoreConnection, max_queued_bytes: usize) -> Arc<Self> {
        let latest = connection.with(Store::ledgers).unwrap_or_default().into_iter().collect();
        let (filter, queue, arrived, flushing, is_distrusted, bytes) = Default::default();
        let ledgers = Mutex::new(Ledgers { latest, unsaved: HashSet::default() });
        let workers = ["store-read", "store-flush", "store-ledgers"].map(DiskWorker::spawn);
        let disk = Arc::new(Self {
            connection,
            filter,
            queue,
            max_queued_bytes,
            arrived,
            flushing,
            ledgers,
            workers,
            is_distrusted,
            bytes,
        });
        disk.measure();
        let writer = disk.clone();
        if let Err(error) =
            std::thread::Builder::new().name("store".into()).spawn(move || writer.keep_writing())
        {
            tracing::warn!("history will not be saved: its thread cannot start: {error}");
        }
        disk
    }

    /// `None` if the disk hangs.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: Work,
        job: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Option<T> {
        let disk = self.clone();
        self.workers[work as usize].run(|| self.connection.is_stalled(), move || job(&disk)).await
    }

    pub fn may_have(&self, key: &str) -> bool {
        self.filter.lock().may_have(key) && !self.is_distrusted.load(Relaxed)
    }

    pub fn put(&self, key: Arc<str>, group: Group, entry: Entry) {
        self.filter.lock().add(&key);
        let is_hopeless = self.connection.is_stalled() && self.is_overfull(&self.queue.lock());
        self.enqueue(|next| {
            if is_hopeless { next.give_up_on(group, &entry) } else { next.put(key, group, entry) }
        });
    }

    /// Keeps `lease` until the queue is written, if the queue is over its size.
    pub fn hold_if_overfull(&self, lease: &Arc<Lease>) {
        let mut queue = self.queue.lock();
        if self.is_overfull(&queue) && !self.connection.is_stalled() {
            queue.leases.push(lease.clone());
        }
    }

    /// A disk that hangs must not hold up the upstream. The queue is dropped in its place.
    pub fn give_up_if_stalled(&self) {
        let mut queue = self.queue.lock();
        if self.connection.is_stalled() && !queue.leases.is_empty() {
            queue.leases.clear();
            queue.next.give_up_on_all();
        }
    }

    fn is_overfull(&self, queue: &WriteQueue) -> bool {
        queue.next.bytes() + queue.being_written.bytes() > self.max_queued_bytes
    }

    pub fn invalidate(&self, invalidation: &Invalidation) {
        self.enqueue(|next| next.invalidate(invalidation));
    }

    pub fn put_ledger(&self, account: String, ledger: Vec<u8>) {
        let Ledgers { latest, unsaved } = &mut *self.ledgers.lock();
        if latest.len() >= MAX_LEDGERS && !latest.contains_key(&account) {
            let saved = latest.keys().find(|other| !unsaved.contains(*other)).cloned();
            saved.and_then(|other| latest.remove(&other));
        }
        latest.insert(account.clone(), ledger);
        unsaved.insert(account);
        self.arrived.notify_one();
    }

    /// Blocks.
    pub fn save_ledgers(&self) {
        // They are taken while the store is held, so an older one is never written after a newer.
        let _ = self.connection.with(|store| {
            let mut ledgers = self.ledgers.lock();
            let mut accounts = std::mem::take(&mut ledgers.unsaved);
            if self.connection.is_new.swap(false, Relaxed) {
                accounts.extend(ledgers.latest.keys().cloned());
            }
            let changed = accounts
                .into_iter()
                .filter_map(|account| Some((ledgers.latest.get(&account)?.clone(), account)));
            let changed = Vec::from_iter(changed.map(|(ledger, account)| (account, ledger)));
            drop(ledgers);
            store.put_ledgers(&changed).inspect_err(|_| {
                self.ledgers
                    .lock()
                    .unsaved
                    .extend(changed.iter().map(|(account, _)| account.clone()))
            })
        });
    }

    fn enqueue(&self, change: impl FnOnce(&mut PendingChanges)) {
        let next = &mut self.queue.lock().next;
        change(next);
        if next.cutoffs.len() > MAX_UNWRITTEN_CUTOFFS && self.connection.is_stalled() {
            self.is_distrusted.store(true, Relaxed);
            next.cutoffs.clear();
        }
        self.arrived.notify_one();
    }

    /// Blocks. An unreadable disk has nothing.
    pub fn get(&self, key: &str, group: Group) -> Option<Entry> {
        // The queue is read first: a change that leaves it meanwhile is then applied twice, not missed.
        let queue = self.queue.lock();
        let (earlier, later) =
            (queue.being_written.effect_on(key, group), queue.next.effect_on(key, group));
        drop(queue);
        later(earlier(self.connection.with(|store| store.get(key)).ok().flatten()))
    }

    /// Blocks. About what the entry under `key` will take in memory.
    pub fn weight(&self, key: &str) -> usize {
        let queue = self.queue.lock();
        let pending: usize = [&*queue.being_written, &queue.next]
            .iter()
            .filter_map(|it| it.entry(key))
            .map(Entry::weight)
            .sum();
        drop(queue);
        pending + self.connection.with(|store| store.weight(key)).unwrap_or(0)
    }

    pub fn ledgers(&self) -> Vec<(String, Vec<u8>)> {
        self.ledgers.lock().latest.clone().into_iter().collect()
    }

    /// Blocks.
    pub fn newest_version(&self) -> Version {
        self.connection.with(|store| store.newest_version()).unwrap_or_default()
    }

    /// Blocks. Removes the matching entries from before `version`, and returns their keys.
    pub fn remove(
        &self,
        version: Version,
        matches: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<String>, StoreError> {
        let remove = || {
            if self.connection.is_stalled() {
                return Err(StoreError::Unavailable("the disk does not answer".to_owned()));
            }
            self.flush();
            // A page at a time, so that lookups and ledgers get their turns.
            let (mut removed, mut after) = (Vec::new(), Some(String::new()));
            while let Some(last) = after {
                after = self
                    .connection
                    .with(|store| store.remove_page(&last, version, matches, &mut removed))?;
            }
            self.connection.with(Store::empty_log)?;
            self.measure();
            Ok(removed)
        };
        // What could not be removed must at least not be served.
        remove().inspect_err(|_| self.is_distrusted.store(true, Relaxed))
    }

    pub fn remove_damaged(&self) -> Result<(), StoreError> {
        Store::remove_damaged(&self.connection.dir)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Blocks until all that was put before is written.
    pub fn flush(&self) {
        let _flushing = self.flushing.lock();
        self.save_ledgers();
        let (changes, _leases) = {
            let mut queue = self.queue.lock();
            queue.being_written = Arc::new(std::mem::take(&mut queue.next));
            (queue.being_written.clone(), std::mem::take(&mut queue.leases))
        };
        if changes.is_empty() {
            return;
        }

        if self.connection.with(|store| store.invalidate(&changes.cutoffs)).is_ok() {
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
            if self.connection.with(|store| store.put(batch)).is_err() {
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
        self.connection.close();
    }

    fn keep_writing(&self) {
        // Both go a batch at a time, so that lookups and writes go on meanwhile.
        while self.connection.with(Store::migrate_batch).unwrap_or(false) {
            self.flush();
        }
        self.measure();
        self.fill_filter();
        loop {
            let mut queue = self.queue.lock();
            if queue.next.is_empty() {
                self.arrived.wait_for(&mut queue, IDLE_CHECK);
            }
            let is_urgent = self.is_overfull(&queue);
            drop(queue);
            if !is_urgent {
                std::thread::sleep(LINGER);
            }
            self.flush();
        }
    }

    fn fill_filter(&self) {
        let mut last = String::new();
        while let Ok(Some(mut keys)) = self.connection.with(|store| store.keys_after(&last)) {
            keys.iter().for_each(|key| self.filter.lock().add(key));
            let Some(key) = keys.pop() else { return self.filter.lock().is_complete = true };
            last = key;
            self.flush();
        }
    }

    fn measure(&self) {
        self.bytes.store(self.connection.with(|store| store.bytes()).unwrap_or(0), Relaxed);
    }
}
