//! What can be stored under a cache key, and how two writes to one key combine.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::StoredResponse;
use super::http::variants::Variants;
use super::marketdata::segment::Segment;
use super::marketdata::table::Table;
use crate::version::Version;

/// What an entry takes beside its key and value: the cache's own nodes and the allocator's slack.
const OVERHEAD: usize = 600;
const MAX_INDEXED: usize = 32;

#[derive(Clone, Debug)]
pub struct Entry {
    /// The versions of its oldest and newest part. They differ only once writes have been merged.
    pub oldest: Version,
    pub newest: Version,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub enum Value {
    Response(Arc<StoredResponse>),
    /// One symbol's row of a list, or one period of a series.
    Segment(Arc<Segment>),
    /// The responses for one URL that differ by `Vary`.
    Variants(Arc<Variants>),
    /// The keys of responses that a narrower request may be cut from, newest first.
    Index(Arc<Vec<(Version, Arc<str>)>>),
    /// A response's body, decoded. It is only ever a derived entry.
    Table(Arc<Table>),
}

/// Entries that hold the same data, and so are invalidated together: all queries of one path, or
/// one symbol's row in every format. It is a hash that is the same on disk and on every replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Group(pub u64);

/// An entry that a response yields.
#[derive(Clone, Debug)]
pub struct Write {
    pub key: Arc<str>,
    pub entry: Entry,
    pub keep: Keep,
}

/// Where an entry is kept. Each includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Keep {
    InMemory,
    InRedis,
    OnDisk,
}

impl Group {
    /// FNV-1a, which hides nothing: a part that may be secret must be a fingerprint already.
    pub fn of(parts: &[&str]) -> Self {
        let bytes = parts.iter().flat_map(|part| part.bytes().chain([0]));
        Self(bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        }))
    }
}

impl Entry {
    /// `version` counts only for a value whose parts have no versions of their own.
    pub fn new(value: Value, version: Version) -> Self {
        let mut entry = Self { oldest: version, newest: version, value };
        if let Some(versions) = entry.part_versions() {
            entry.oldest = versions.iter().copied().min().unwrap_or(version);
            entry.newest = versions.iter().copied().max().unwrap_or(version);
        }
        entry
    }

    /// `None` if the value is replaced as a whole.
    pub fn part_versions(&self) -> Option<Vec<Version>> {
        match &self.value {
            Value::Segment(segment) => Some(segment.spans.iter().map(|it| it.version).collect()),
            Value::Variants(variants) => Some(variants.0.iter().map(|it| it.version).collect()),
            Value::Index(keys) => Some(keys.iter().map(|(version, _)| *version).collect()),
            Value::Response(_) | Value::Table(_) => None,
        }
    }

    /// Names the part of its key's value that one write holds. A later write of the same name
    /// makes this one redundant.
    pub fn part_name(&self) -> String {
        match &self.value {
            Value::Segment(segment) => format!("{}-{}", segment.days().first, segment.days().last),
            Value::Variants(variants) => variants.0.iter().map(|it| &*it.selector).collect(),
            Value::Index(keys) => keys.iter().map(|(_, key)| &**key).collect(),
            Value::Response(_) | Value::Table(_) => String::new(),
        }
    }

    /// Both together. Wherever they overlap the newer one wins, whichever of the two that is.
    pub fn merged_with(&self, other: &Self) -> Self {
        let (newer, older) = if other.newest > self.newest { (other, self) } else { (self, other) };
        let value = match (&newer.value, &older.value) {
            (Value::Segment(newer), Value::Segment(older)) => {
                Segment::merge(newer, older).map(|merged| Value::Segment(Arc::new(merged)))
            }
            (Value::Variants(newer), Value::Variants(older)) => {
                Some(Value::Variants(Arc::new(Variants::merge(newer, older))))
            }
            (Value::Index(newer), Value::Index(older)) => {
                let mut keys = [&newer[..], older].concat();
                keys.sort_by_key(|(version, _)| Reverse(*version));
                let mut seen = foldhash::HashSet::default();
                keys.retain(|(_, key)| seen.len() < MAX_INDEXED && seen.insert(key.clone()));
                Some(Value::Index(Arc::new(keys)))
            }
            _ => None,
        };
        value.map_or_else(|| newer.clone(), |value| Self::new(value, newer.newest))
    }

    /// Whether the two are one allocation, which is cheaper to tell than whether they are equal.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let address = |entry: &Self| match &entry.value {
            Value::Response(value) => Arc::as_ptr(value).addr(),
            Value::Segment(value) => Arc::as_ptr(value).addr(),
            Value::Variants(value) => Arc::as_ptr(value).addr(),
            Value::Index(value) => Arc::as_ptr(value).addr(),
            Value::Table(value) => Arc::as_ptr(value).addr(),
        };
        address(self) == address(other)
    }

    pub fn response(&self) -> Option<&Arc<StoredResponse>> {
        if let Value::Response(response) = &self.value { Some(response) } else { None }
    }

    pub fn segment(&self) -> Option<&Arc<Segment>> {
        if let Value::Segment(segment) = &self.value { Some(segment) } else { None }
    }

    /// Whether it holds data that is not expected to change.
    pub fn is_history(&self) -> bool {
        match &self.value {
            Value::Response(response) => {
                response.freshness().is_some_and(|all| all.iter().all(|part| part.is_history()))
            }
            Value::Segment(segment) => segment.spans.iter().any(|it| it.freshness.is_history()),
            Value::Variants(_) | Value::Index(_) | Value::Table(_) => false,
        }
    }

    pub fn weight(&self) -> usize {
        OVERHEAD
            + match &self.value {
                Value::Response(response) => response.weight(),
                Value::Segment(segment) => segment.weight(),
                Value::Variants(variants) => {
                    variants.0.iter().map(|variant| variant.response.weight() + OVERHEAD).sum()
                }
                Value::Index(keys) => keys.iter().map(|(_, key)| key.len() + 48).sum(),
                Value::Table(table) => table.bytes(),
            }
    }
}
