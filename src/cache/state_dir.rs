//! A state directory has one owner. Two daemons would overwrite each other's ledgers.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use super::store::StoreError;

/// It names the owner for a person. The lock itself is on the directory, and ends with its process.
const OWNER_FILE: &str = "rationd.pid";

pub struct DirectoryLock {
    _lock: File,
    owner_file: PathBuf,
}

impl DirectoryLock {
    pub fn take(dir: &Path, owner: &str) -> Result<Self, StoreError> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let (lock, owner_file) = (File::open(dir)?, dir.join(OWNER_FILE));
        // Any other error is from a file system that has no locks, and then the store is used without one.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let owner = fs::read_to_string(&owner_file).unwrap_or_default();
            let owner =
                owner.lines().next().unwrap_or("unnamed").escape_debug().take(200).collect();
            return Err(StoreError::InUse { dir: dir.to_owned(), owner });
        }
        let _ = fs::write(&owner_file, format!("process {}, {owner}\n", std::process::id()));
        Ok(Self { _lock: lock, owner_file })
    }

    /// For a clean stop.
    pub fn release(self) {
        let _ = fs::remove_file(&self.owner_file);
    }
}
