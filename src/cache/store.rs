//! The SQLite file. Each value carries a checksum, since SQLite does not notice a flipped digit.

use std::fs;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use foldhash::HashMap;
use rusqlite::{Connection, ErrorCode, OptionalExtension, TransactionBehavior};

use super::invalidation::Cutoff;
use super::{format, migration};
use crate::api::{Entry, Group};
use crate::clock::Clock;
use crate::version::Version;

pub const FILE_NAME: &str = "rationd.db";
pub const MAX_LEDGERS: usize = 4096;

/// Rows are replaced, never updated, so the lowest rowid is always the oldest write.
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS entries (key TEXT NOT NULL UNIQUE, group_id INTEGER NOT NULL, oldest INTEGER NOT NULL, weight INTEGER NOT NULL, checksum INTEGER NOT NULL, value BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS entries_by_group ON entries (group_id);
    CREATE TABLE IF NOT EXISTS ledgers (key TEXT NOT NULL UNIQUE, checksum INTEGER NOT NULL, value BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS clock (id INTEGER PRIMARY KEY, newest INTEGER NOT NULL);";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("it is damaged ({0})")]
    Damaged(String),
    #[error("it was written by a newer rationd (format {0}, and this one reads {number})", number = format::NUMBER)]
    Newer(i64),
    #[error("{} is in use by another rationd ({owner}); stop that one, or give this one its own --state-dir", dir.display())]
    InUse { dir: PathBuf, owner: String },
    #[error("{0}")]
    Unavailable(String),
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            // `Unknown` is a statement that no longer fits the tables, and `None` a value of the wrong type.
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown)
            | None => Self::Damaged(error.to_string()),
            Some(_) => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<std::io::Error> for StoreError {
    fn from(error: std::io::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

pub type Result<T> = std::result::Result<T, StoreError>;

#[derive(Debug)]
pub struct Store {
    db: Connection,
    cap: u64,
    /// Some rows are still in format 1.
    is_migrating: bool,
}

impl Store {
    pub fn open(dir: &Path, cap: u64) -> Result<Self> {
        let path = dir.join(FILE_NAME);
        // SQLite gives its side files the mode of this one.
        fs::OpenOptions::new().create(true).append(true).mode(0o600).open(&path)?;
        let db = Connection::open(path)?;
        db.busy_timeout(Duration::from_millis(500))?;
        let version: i64 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version > format::NUMBER {
            db.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
            return Err(StoreError::Newer(version));
        }
        if version < format::NUMBER {
            db.execute_batch(&format!("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; BEGIN; {SCHEMA} {} PRAGMA user_version = {}; COMMIT;", if version == 1 { migration::SCHEMA } else { "" }, format::NUMBER))?;
        }
        db.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = FAST;")?;
        // The log is kept small beside the cap.
        let log_bytes = (cap / 16).clamp(64 << 10, 4 << 20);
        db.execute_batch(&format!(
            "PRAGMA journal_size_limit = {log_bytes}; PRAGMA wal_autocheckpoint = {};",
            log_bytes / 4096
        ))?;
        Ok(Self { is_migrating: migration::is_needed(&db)?, db, cap })
    }

    /// Moves a damaged store out of the way and says where to. Only a purge of everything deletes it.
    pub fn set_aside(dir: &Path) -> Result<PathBuf> {
        let name = format!(
            "{FILE_NAME}.damaged-{}-{:04x}",
            Clock::default().now().seconds(),
            fastrand::u16(..)
        );
        for side in ["-wal", "-shm"] {
            let _ = fs::rename(
                dir.join(format!("{FILE_NAME}{side}")),
                dir.join(format!("{name}{side}")),
            );
        }
        fs::rename(dir.join(FILE_NAME), dir.join(&name))?;
        Ok(dir.join(name))
    }

    pub fn remove_damaged(dir: &Path) -> Result<()> {
        for file in fs::read_dir(dir)? {
            let file = file?;
            if file.file_name().to_string_lossy().starts_with(&format!("{FILE_NAME}.damaged-")) {
                fs::remove_file(file.path())?;
            }
        }
        Ok(())
    }

    pub fn get(&mut self, key: &str) -> Result<Option<Entry>> {
        self.migrate_key(key)?;
        read(&self.db, key)
    }

    pub fn weight(&mut self, key: &str) -> Result<usize> {
        self.migrate_key(key)?;
        let weight = self
            .db
            .prepare_cached("SELECT weight FROM entries WHERE key = ?")?
            .query_row([key], |row| Ok(row.get::<_, u32>(0).unwrap_or(0)));
        Ok(weight.optional()?.unwrap_or(0) as usize)
    }

    fn migrate_key(&mut self, key: &str) -> Result<()> {
        if self.is_migrating {
            let batch = self.db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            migration::migrate_key(&batch, key)?;
            batch.commit()?;
        }
        Ok(())
    }

    /// Returns whether there is more to migrate.
    pub fn migrate_batch(&mut self) -> Result<bool> {
        if self.is_migrating {
            let batch = self.db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let has_more = migration::migrate_batch(&batch)?;
            shrink(&batch)?;
            batch.commit()?;
            self.is_migrating = has_more;
        }
        Ok(self.is_migrating)
    }

    /// `None` during a migration, when not every key is known.
    pub fn keys_after(&mut self, last: &str) -> Result<Option<Vec<String>>> {
        let mut select = self
            .db
            .prepare_cached("SELECT key FROM entries WHERE key > ? ORDER BY key LIMIT 2000")?;
        let keys = select.query_map([last], |row| row.get(0))?.collect::<rusqlite::Result<_>>()?;
        Ok((!self.is_migrating).then_some(keys))
    }

    pub fn newest_version(&self) -> Result<Version> {
        let newest: Option<i64> =
            self.db.query_row("SELECT max(newest) FROM clock", [], |row| row.get(0))?;
        Ok(Version(newest.unwrap_or(0).unsigned_abs()))
    }

    pub fn ledgers(&mut self) -> Result<Vec<(String, Vec<u8>)>> {
        let mut select = self.db.prepare("SELECT key, checksum, value FROM ledgers")?;
        let rows =
            select.query_map([], |row| Ok((row.get::<_, String>(0)?, row.get(1)?, row.get(2)?)))?;
        let rows: Vec<(String, i64, Vec<u8>)> = rows.collect::<rusqlite::Result<_>>()?;
        let intact =
            rows.into_iter().filter(|(key, checksum, value)| is_intact(key, *checksum, value));
        Ok(intact.map(|(key, _, value)| (key, value)).collect())
    }

    pub fn put_ledgers(&mut self, ledgers: &[(String, Vec<u8>)]) -> Result<()> {
        if ledgers.is_empty() {
            return Ok(());
        }
        let batch = self.db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for (key, value) in ledgers {
            batch.prepare_cached("INSERT OR REPLACE INTO ledgers VALUES (?, ?, ?)")?.execute((
                key,
                checksum(key, value),
                value,
            ))?;
        }
        batch.prepare_cached("DELETE FROM ledgers WHERE rowid IN (SELECT rowid FROM ledgers ORDER BY rowid LIMIT max(0, (SELECT count(*) FROM ledgers) - ?))")?.execute([MAX_LEDGERS as i64])?;
        Ok(batch.commit()?)
    }

    /// Merges each entry with the one that is saved under its key.
    pub fn put(&mut self, entries: &[(&str, Group, &Entry)]) -> Result<()> {
        let batch = self.db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for (key, group, entry) in entries {
            merge(&batch, key, *group, entry, self.cap / 2)?;
        }
        // Until a migration ends, the space that it will free still counts as used.
        if !self.is_migrating {
            evict(&batch, self.cap)?;
        }
        Ok(batch.commit()?)
    }

    pub fn invalidate(&mut self, cutoffs: &HashMap<Group, Cutoff>) -> Result<()> {
        if cutoffs.is_empty() {
            return Ok(());
        }
        let batch = self.db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for (group, Cutoff { version, except }) in cutoffs {
            let (spared, earlier) =
                except.as_ref().map_or((None, *version), |(key, earlier)| (Some(&**key), *earlier));
            batch
            .prepare_cached("DELETE FROM entries WHERE group_id = ? AND oldest < CASE WHEN key IS ? THEN ? ELSE ? END")?
            .execute((group.0.cast_signed(), spared, earlier.0.cast_signed(), version.0.cast_signed()))?;
            if self.is_migrating {
                migration::invalidate(&batch, *group)?;
            }
        }
        Ok(batch.commit()?)
    }

    /// Removes the matching entries among some of the keys past `after`, and adds their keys to
    /// `removed`. Returns where to go on from, if there are more.
    pub fn remove_page(
        &mut self,
        after: &str,
        version: Version,
        matches: &dyn Fn(&str) -> bool,
        removed: &mut Vec<String>,
    ) -> Result<Option<String>> {
        let batch = self.db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // A migration moves rows from one table to the other, so its old rows all go in the first page.
        if self.is_migrating && after.is_empty() {
            removed.extend(migration::remove(&batch, matches)?);
        }
        let mut select = batch.prepare_cached(
            "SELECT key, oldest FROM entries WHERE key > ? ORDER BY key LIMIT 200",
        )?;
        let page: Vec<(String, i64)> = select
            .query_map([after], |row| Ok((row.get(0)?, row.get(1)?)))?
            .collect::<rusqlite::Result<_>>()?;
        drop(select);
        let last = page.last().map(|(key, _)| key.clone());
        for (key, _) in page
            .into_iter()
            .filter(|(key, oldest)| oldest.unsigned_abs() < version.0 && matches(key))
        {
            batch.prepare_cached("DELETE FROM entries WHERE key = ?")?.execute([&key])?;
            removed.push(key);
        }
        shrink(&batch)?;
        batch.commit()?;
        Ok(last)
    }

    /// Until then the write-ahead log still holds what was removed.
    pub fn empty_log(&mut self) -> Result<()> {
        Ok(self.db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |_| Ok(()))?)
    }

    pub fn bytes(&self) -> Result<u64> {
        Ok(sizes(&self.db)?.0)
    }
}

/// A damaged row reads as absent, and so is fetched again and replaced.
fn read(db: &Connection, key: &str) -> Result<Option<Entry>> {
    let mut select = db.prepare_cached("SELECT checksum, value FROM entries WHERE key = ?")?;
    let entry = select.query_row([key], |row| {
        let saved = row.get::<_, i64>(0).ok().zip(row.get_ref(1)?.as_blob().ok());
        Ok(saved
            .filter(|(checksum, value)| is_intact(key, *checksum, value))
            .and_then(|(_, value)| format::decode(value)))
    });
    Ok(entry.optional()?.flatten())
}

/// An entry over `max_bytes` is not saved, and takes the older one with it.
pub fn merge(
    db: &Connection,
    key: &str,
    group: Group,
    entry: &Entry,
    max_bytes: u64,
) -> Result<()> {
    let merged = read(db, key)?.map_or_else(|| entry.clone(), |saved| entry.merged_with(&saved));
    let Some(value) = format::encode(&merged).filter(|value| (value.len() as u64) < max_bytes)
    else {
        db.prepare_cached("DELETE FROM entries WHERE key = ?")?.execute([key])?;
        return Ok(());
    };
    db.prepare_cached("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?)")?.execute((
        key,
        group.0.cast_signed(),
        merged.oldest.0.cast_signed(),
        merged.weight() as i64,
        checksum(key, &value),
        &value,
    ))?;
    db.prepare_cached("INSERT INTO clock VALUES (1, ?) ON CONFLICT DO UPDATE SET newest = max(newest, excluded.newest)")?
        .execute([merged.newest.0.cast_signed()])?;
    Ok(())
}

/// The file's size, and how much of it is in use.
fn sizes(db: &Connection) -> Result<(u64, u64)> {
    let pragma =
        |name| db.pragma_query_value(None, name, |row| row.get::<_, i64>(0)).map(i64::unsigned_abs);
    let (page, pages) = (pragma("page_size")?, pragma("page_count")?);
    Ok((pages * page, pages.saturating_sub(pragma("freelist_count")?) * page))
}

fn evict(db: &Connection, cap: u64) -> Result<()> {
    if sizes(db)?.0 <= cap {
        return Ok(());
    }
    // Going a little under the cap spares the next writes from doing this again.
    let mut oldest = db.prepare_cached(
        "DELETE FROM entries WHERE rowid IN (SELECT rowid FROM entries ORDER BY rowid LIMIT 4)",
    )?;
    while sizes(db)?.1 > cap - (cap / 20).min(16 << 20) && oldest.execute([])? > 0 {}
    shrink(db)
}

fn shrink(db: &Connection) -> Result<()> {
    // It gives back one page for each step.
    Ok(db.pragma_query(None, "incremental_vacuum", |_| Ok(()))?)
}

fn checksum(key: &str, value: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key.as_bytes());
    hasher.update(value);
    hasher.finalize()
}

pub fn is_intact(key: &str, expected: i64, value: &[u8]) -> bool {
    let is_intact = i64::from(checksum(key, value)) == expected;
    if !is_intact {
        tracing::warn!(
            "a row of the store is damaged, and is ignored: its checksum does not match"
        );
    }
    is_intact
}
