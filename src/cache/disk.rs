//! The store, kept off the request path. Writes are batched by a thread of their own, and any
//! trouble with the disk costs a warning and refetches, never an answer.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::{Condvar, Mutex};

use super::filter::Filter;
use super::item::Item;
use super::store::{FILE_NAME, Shelf, Store, StoreError};
use crate::offload::step_back;

/// Writes wait this long for company, so that a price that ticks is written once.
const LINGER: Duration = Duration::from_millis(200);
/// A disk that cannot keep up loses writes past this, rather than filling memory.
const MAX_PENDING_BYTES: usize = 192 << 20;
/// A reader waits for at most one such transaction.
const BATCH_BYTES: usize = 1 << 20;
const RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Disk {
    dir: PathBuf,
    cap: u64,
    state: Mutex<State>,
    filter: Mutex<Filter>,
    pending: Mutex<Pending>,
    arrived: Condvar,
    /// Held from taking a batch until it is written, so that a purge cannot miss it.
    writing: Mutex<()>,
    bytes: AtomicU64,
}

#[derive(Debug, Default)]
struct State {
    store: Option<Store>,
    troubled: Option<Instant>,
}

#[derive(Debug, Default)]
struct Pending {
    items: HashMap<Arc<str>, Item>,
    ledgers: HashMap<String, Vec<u8>>,
    bytes: usize,
}

impl Disk {
    pub fn open(dir: PathBuf, cap: u64) -> Arc<Self> {
        let (state, filter, pending, writing) = Default::default();
        let disk = Arc::new(Self {
            dir,
            cap,
            state,
            filter,
            pending,
            writing,
            arrived: Condvar::new(),
            bytes: AtomicU64::new(0),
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

    pub fn may_have(&self, key: &str) -> bool {
        self.filter.lock().may_have(key)
    }

    pub fn put(&self, key: Arc<str>, item: Item) {
        self.filter.lock().add(&key);
        let mut pending = self.pending.lock();
        if pending.bytes < MAX_PENDING_BYTES {
            pending.bytes += item.weight();
            pending.bytes -=
                pending.items.insert(key, item).map_or(0, |replaced| replaced.weight());
            self.arrived.notify_one();
        }
    }

    pub fn put_ledger(&self, account: String, ledger: Vec<u8>) {
        self.pending.lock().ledgers.insert(account, ledger);
        self.arrived.notify_one();
    }

    /// Blocks. An unreadable disk has nothing.
    pub fn get_each(&self, keys: &[String]) -> Vec<Option<Item>> {
        let mut stored =
            self.with_store(|store| store.get_each(keys)).unwrap_or_default().into_iter();
        let unwritten = |key: &String| self.pending.lock().items.get(key.as_str()).cloned();
        keys.iter()
            .map(|key| (unwritten(key), stored.next().flatten()))
            .map(|(item, bytes)| item.or_else(|| Item::decode(&bytes?)))
            .collect()
    }

    pub fn ledgers(&self) -> Vec<(String, Vec<u8>)> {
        self.with_store(Store::ledgers).unwrap_or_default()
    }

    /// Blocks. Returns the keys removed.
    pub fn remove(&self, doomed: &dyn Fn(&str) -> bool) -> Result<Vec<String>, StoreError> {
        self.flush();
        let removed = self.with_store(|store| store.remove(doomed));
        self.measure();
        removed
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Blocks until all that was put before is written.
    fn flush(&self) {
        let _writing = self.writing.lock();
        let Pending { items, ledgers, .. } = std::mem::take(&mut *self.pending.lock());
        let write = |shelf, rows: &[(String, Vec<u8>)]| {
            if !rows.is_empty() {
                let _ = self.with_store(|store| store.put(shelf, rows));
            }
        };
        write(Shelf::Ledgers, &Vec::from_iter(ledgers));
        // The days of a series are read together, and in order they land on neighbouring pages.
        let mut items = Vec::from_iter(items);
        items.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for (key, value) in items.into_iter().filter_map(|(key, item)| Some((key, item.encode()?)))
        {
            bytes += key.len() + value.len();
            batch.push((key.to_string(), value));
            if bytes >= BATCH_BYTES {
                write(Shelf::Items, &std::mem::take(&mut batch));
                bytes = 0;
            }
        }
        write(Shelf::Items, &batch);
        self.measure();
    }

    /// Blocks. Leaves one file with everything in it.
    pub fn close(&self) {
        self.flush();
        self.state.lock().store = None;
    }

    /// Reads the keys a page at a time, so that lookups and writes go on meanwhile.
    fn fill_filter(&self) {
        let mut last = String::new();
        while let Ok(mut keys) = self.with_store(|store| store.keys_after(&last)) {
            keys.iter().for_each(|key| self.filter.lock().add(key));
            let Some(key) = keys.pop() else { return self.filter.lock().is_complete = true };
            last = key;
            self.flush();
        }
    }

    fn keep_writing(&self) {
        step_back();
        self.fill_filter();
        loop {
            self.arrived.wait_while(&mut self.pending.lock(), |pending| {
                pending.items.is_empty() && pending.ledgers.is_empty()
            });
            std::thread::sleep(LINGER);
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
        let mut state = self.state.lock();
        let warned = state.troubled.is_some_and(|at| at.elapsed() < RETRY_AFTER);
        if state.store.is_none() && warned {
            return Err(StoreError::Unavailable(
                "it could not be opened; the log says why".to_owned(),
            ));
        }
        let mut attempt = |state: &mut State| match &mut state.store {
            Some(store) => work(store),
            none => work(none.insert(Store::open(&self.dir, self.cap)?)),
        };
        let path = || self.dir.join(FILE_NAME);
        let mut result = attempt(&mut state);
        if let Err(damage @ StoreError::Damaged(_)) = &result {
            state.store = None;
            result = Store::set_aside(&self.dir)
                .inspect(|aside| {
                    tracing::warn!(
                        "{} is set aside as {}, and history will be bought again: {damage}",
                        path().display(),
                        aside.display()
                    );
                })
                .and_then(|_| attempt(&mut state));
        }
        if let (Err(error), false) = (&result, warned) {
            tracing::warn!(
                "{} cannot be used, so history and the ledger may not survive a restart: {error}",
                path().display()
            );
            state.troubled = Some(Instant::now());
        }
        // `fair`, so that a reader gets in between the batches of a long write.
        parking_lot::MutexGuard::unlock_fair(state);
        result
    }
}
