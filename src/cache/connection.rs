//! Keeps the store open: it reopens one that has been deleted, sets a damaged one aside, and knows
//! when the disk has stopped answering.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::state_dir::DirectoryLock;
use super::store::{FILE_NAME, Store, StoreError};

const RETRY_AFTER: Duration = Duration::from_secs(60);
/// One operation that takes this long means that the disk hangs.
const STALLED_AFTER: Duration = Duration::from_secs(3);

pub struct StoreConnection {
    pub dir: PathBuf,
    cap: u64,
    /// How this process is named to another that wants the directory.
    owner: String,
    state: Mutex<ConnectionState>,
    busy_since: Mutex<Option<Instant>>,
    /// The store has been made anew, and so lacks the ledgers.
    pub is_new: AtomicBool,
}

#[derive(Default)]
struct ConnectionState {
    /// With its file's inode.
    store: Option<(Store, u64)>,
    lock: Option<DirectoryLock>,
    failed_at: Option<Instant>,
    is_closed: bool,
}

impl StoreConnection {
    /// It fails only if another process has the directory. Other trouble is met on first use.
    pub fn new(dir: PathBuf, cap: u64, owner: String) -> Result<Self, StoreError> {
        let lock = match DirectoryLock::take(&dir, &owner) {
            Err(in_use @ StoreError::InUse { .. }) => return Err(in_use),
            taken => taken.ok(),
        };
        let state = Mutex::new(ConnectionState { lock, ..Default::default() });
        Ok(Self {
            dir,
            cap,
            owner,
            state,
            busy_since: Mutex::default(),
            is_new: AtomicBool::new(false),
        })
    }

    pub fn is_stalled(&self) -> bool {
        self.busy_since.lock().is_some_and(|since| since.elapsed() > STALLED_AFTER)
    }

    /// Blocks.
    pub fn with<T>(
        &self,
        work: impl FnMut(&mut Store) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let mut state = self.state.lock();
        let has_warned = state.failed_at.is_some_and(|at| at.elapsed() < RETRY_AFTER);
        if state.store.is_none() && (has_warned || state.is_closed) {
            return Err(StoreError::Unavailable(
                "it could not be opened; the log says why".to_owned(),
            ));
        }
        *self.busy_since.lock() = Some(Instant::now());
        let result = self.run_and_repair(&mut state, work);
        *self.busy_since.lock() = None;
        if let (Err(error), false) = (&result, has_warned) {
            tracing::warn!(
                "{} cannot be used, so history and the ledger may not survive a restart: {error}",
                self.path().display()
            );
            state.failed_at = Some(Instant::now());
        }
        // Fair, so that a reader gets in between the batches of a long write.
        MutexGuard::unlock_fair(state);
        result
    }

    fn run_and_repair<T>(
        &self,
        state: &mut ConnectionState,
        mut work: impl FnMut(&mut Store) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        if state.store.as_ref().is_some_and(|(_, inode)| self.inode() != Some(*inode)) {
            tracing::warn!(
                "{} has been deleted, and is made again with the current ledgers",
                self.path().display()
            );
            (state.store, state.lock) = (None, None);
            self.is_new.store(true, Relaxed);
        }
        let result = self.open(state).and_then(&mut work);
        let Err(damage @ StoreError::Damaged(_)) = &result else { return result };
        state.store = None;
        let aside = Store::set_aside(&self.dir)?;
        tracing::warn!(
            "{} is set aside as {}, and history will be fetched again: {damage}",
            self.path().display(),
            aside.display()
        );
        self.is_new.store(true, Relaxed);
        self.open(state).and_then(work)
    }

    fn open<'a>(&self, state: &'a mut ConnectionState) -> Result<&'a mut Store, StoreError> {
        if state.lock.is_none() {
            state.lock = Some(DirectoryLock::take(&self.dir, &self.owner)?);
        }
        Ok(match &mut state.store {
            Some((store, _)) => store,
            none => {
                &mut none.insert((Store::open(&self.dir, self.cap)?, self.inode().unwrap_or(0))).0
            }
        })
    }

    /// Blocks. Leaves one file with everything in it.
    pub fn close(&self) {
        let mut state = self.state.lock();
        (state.store, state.is_closed) = (None, true);
        state.lock.take().into_iter().for_each(DirectoryLock::release);
    }

    fn path(&self) -> PathBuf {
        self.dir.join(FILE_NAME)
    }

    fn inode(&self) -> Option<u64> {
        fs::metadata(self.path()).ok().map(|file| file.ino())
    }
}
