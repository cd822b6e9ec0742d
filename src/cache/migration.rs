//! Moves a format 1 store into format 2: in the background, and at once for a key that is asked for.
//!
//! Each row is converted and deleted in one transaction, so a crash loses nothing, and the next
//! start goes on from there. The ledgers' table is the same in both formats.

use rusqlite::{Connection, Params};

use super::format1;
use super::store::{self, Result};
use crate::api::{Group, marketdata};

const OLD_TABLE: &str = "items";
/// The old rows have no group to find them by, so an invalidation is noted until they are converted.
pub const SCHEMA: &str = "CREATE TABLE invalidated_groups (group_id INTEGER PRIMARY KEY);";

const BATCH_ROWS: usize = 1000;
const BATCH_BYTES: usize = 1 << 20;

pub fn is_needed(db: &Connection) -> Result<bool> {
    Ok(db.table_exists(None, OLD_TABLE)?)
}

pub fn invalidate(db: &Connection, group: Group) -> Result<()> {
    db.execute("INSERT OR IGNORE INTO invalidated_groups VALUES (?)", [group.0.cast_signed()])?;
    Ok(())
}

/// Returns the keys removed.
pub fn remove(db: &Connection, matches: &dyn Fn(&str) -> bool) -> Result<Vec<String>> {
    let mut keys = Vec::new();
    for key in db.prepare("SELECT key FROM items")?.query_map([], |row| row.get::<_, String>(0))? {
        keys.extend(Some(key?).filter(|key| matches(key)));
    }
    let mut delete = db.prepare("DELETE FROM items WHERE key = ?")?;
    keys.iter().try_for_each(|key| delete.execute([key]).map(drop))?;
    Ok(keys)
}

/// Returns whether there is more to do.
pub fn migrate_batch(db: &Connection) -> Result<bool> {
    let has_moved = migrate(db, "TRUE", [])?;
    if !has_moved {
        db.execute_batch("DROP TABLE items; DROP TABLE invalidated_groups")?;
    }
    Ok(has_moved)
}

/// Converts the old rows that make up the entry under `key`.
pub fn migrate_key(db: &Connection, key: &str) -> Result<()> {
    let keys = format1::keys_of(key);
    while migrate(db, "key BETWEEN ? AND ?", [keys.start(), keys.end()])? {}
    Ok(())
}

/// Converts one batch of the rows that meet `condition`, and returns whether there were any.
fn migrate(db: &Connection, condition: &str, parameters: impl Params) -> Result<bool> {
    let mut select = db.prepare_cached(&format!(
        "SELECT rowid, key, checksum, value FROM items WHERE {condition} ORDER BY key"
    ))?;
    let mut rows = select.query(parameters)?;
    let (mut ids, mut intact, mut bytes) = (Vec::<i64>::new(), Vec::new(), 0);
    while ids.len() < BATCH_ROWS
        && bytes < BATCH_BYTES
        && let Some(row) = rows.next()?
    {
        ids.push(row.get(0)?);
        if let (Ok(key), Ok(checksum), Ok(value)) =
            (row.get::<_, String>(1), row.get(2), row.get::<_, Vec<u8>>(3))
        {
            bytes += value.len();
            intact.extend(store::is_intact(&key, checksum, &value).then_some((key, value)));
        }
    }
    drop(rows);
    for (key, entry) in format1::convert(&intact) {
        let group = marketdata::group_of(&key);
        let mut invalidated =
            db.prepare_cached("SELECT 1 FROM invalidated_groups WHERE group_id = ?")?;
        if !invalidated.exists([group.0.cast_signed()])? {
            store::merge(db, &key, group, &entry, u64::MAX)?;
        }
    }
    for id in &ids {
        db.prepare_cached("DELETE FROM items WHERE rowid = ?")?.execute([id])?;
    }
    Ok(!ids.is_empty())
}
