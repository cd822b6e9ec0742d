//! Decides whether a write may enter the cache.
//!
//! Every write has the version of the request that fetched it. It loses to a newer write, and to a
//! later invalidation or purge. The entry that it loses to may have been evicted by then, so this
//! state is kept apart from the entries, for as long as some fetch or entry refers to it.

use std::collections::VecDeque;
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::invalidation::{Cutoff, Invalidation};
use crate::api::{Entry, Group, KeyMatcher};
use crate::version::Version;

/// A fetch that outlasts more purges than this stores nothing.
const REMEMBERED_PURGES: usize = 64;

#[derive(Default)]
pub struct WriteOrder {
    keys: WeakMap<Arc<str>, KeyState>,
    groups: WeakMap<Group, GroupState>,
    purges: VecDeque<PurgeState>,
    forgotten_purges: usize,
}

pub struct GroupState {
    pub group: Group,
    /// The latest version in `cutoff`, so that a hit need not take the lock.
    latest: AtomicU64,
    cutoff: Mutex<Cutoff>,
}

/// Its fields change only while the [`WriteOrder`] is locked.
pub struct KeyState {
    pub key: Arc<str>,
    pub group: Arc<GroupState>,
    writes: AtomicU64,
    newest: AtomicU64,
    /// An entry of this version was evicted, so no older write can be compared with it.
    floor: AtomicU64,
}

struct PurgeState {
    version: Version,
    matches: KeyMatcher,
    is_done: bool,
}

/// Taken before a fetch and passed to `store`, which rejects the write if it is outdated. While it
/// lives, writes and invalidations of its keys are remembered.
pub struct Watch {
    keys: HashMap<Arc<str>, Arc<KeyState>>,
    /// The number of the first purge that had not ended when the watch began.
    first_purge: usize,
}

impl WriteOrder {
    pub fn watch(&mut self, keys: Vec<(Arc<str>, Group)>) -> Watch {
        let done = self.purges.iter().take_while(|purge| purge.is_done).count();
        let keys = keys.into_iter().map(|(key, group)| {
            let group = self.groups.get_or_insert(group, || GroupState::new(group));
            (key.clone(), self.key_state(key, &group))
        });
        Watch { keys: keys.collect(), first_purge: self.forgotten_purges + done }
    }

    pub fn key_state(&mut self, key: Arc<str>, group: &Arc<GroupState>) -> Arc<KeyState> {
        self.keys.get_or_insert(key.clone(), || {
            let (writes, newest, floor) = Default::default();
            KeyState { key, group: group.clone(), writes, newest, floor }
        })
    }

    /// Whether a purge that began during `watch` has overtaken data of this version.
    pub fn is_purged(&self, watch: &Watch, key: &str, version: Version) -> bool {
        let Some(skipped) = watch.first_purge.checked_sub(self.forgotten_purges) else {
            return true;
        };
        self.purges
            .iter()
            .skip(skipped)
            .any(|purge| version < purge.version && (purge.matches)(key))
    }

    /// Whether an invalidation or a purge has overtaken a fetch of this version. Such a fetch may hold the
    /// very days that were corrected, so no new request may join it.
    pub fn is_overtaken(&self, watch: &Watch, state: &KeyState, version: Version) -> bool {
        version.0 < state.group.latest.load(Relaxed) || self.is_purged(watch, &state.key, version)
    }

    /// To be called when memory is found to lack a key that is about to be filled.
    pub fn note_absent(&mut self, state: &KeyState) {
        state.floor.store(state.newest().0, Relaxed);
    }

    /// Whether `write` may be merged into the cache.
    pub fn admit(&mut self, watch: &Watch, state: &KeyState, write: &Entry) -> bool {
        if write.oldest.0 < state.floor.load(Relaxed)
            || state.group.outdates(&state.key, write.oldest)
            || self.is_purged(watch, &state.key, write.oldest)
        {
            return false;
        }
        state.writes.fetch_add(1, Relaxed);
        state.newest.fetch_max(write.newest.0, Relaxed);
        true
    }

    pub fn invalidate(&mut self, invalidation: &Invalidation) {
        // With no state, the group has no entry in memory and no fetch under way.
        if let Some(group) = self.groups.get(&invalidation.group) {
            group.cutoff.lock().raise(invalidation);
            group.latest.fetch_max(invalidation.version.0, Relaxed);
        }
    }

    /// Returns the number to give to [`Self::end_purge`].
    pub fn begin_purge(&mut self, version: Version, matches: KeyMatcher) -> usize {
        while self.purges.len() >= REMEMBERED_PURGES
            && self.purges.pop_front_if(|it| it.is_done).is_some()
        {
            self.forgotten_purges += 1;
        }
        self.purges.push_back(PurgeState { version, matches, is_done: false });
        self.forgotten_purges + self.purges.len() - 1
    }

    pub fn end_purge(&mut self, number: usize) {
        if let Some(purge) = self.purges.get_mut(number - self.forgotten_purges) {
            purge.is_done = true;
        }
    }
}

impl GroupState {
    fn new(group: Group) -> Self {
        Self { group, latest: AtomicU64::new(0), cutoff: Mutex::default() }
    }

    pub fn outdates(&self, key: &str, version: Version) -> bool {
        version.0 < self.latest.load(Relaxed) && self.cutoff.lock().outdates(key, version)
    }
}

impl KeyState {
    pub fn writes(&self) -> u64 {
        self.writes.load(Relaxed)
    }

    pub fn newest(&self) -> Version {
        Version(self.newest.load(Relaxed))
    }
}

impl Watch {
    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    pub fn state(&self, key: &str) -> Option<&Arc<KeyState>> {
        self.keys.get(key)
    }
}

/// A map whose values live only while someone else holds them.
struct WeakMap<K, V> {
    map: HashMap<K, Weak<V>>,
    sweep_at: usize,
}

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self { map: HashMap::default(), sweep_at: 0 }
    }
}

impl<K: Hash + Eq, V> WeakMap<K, V> {
    fn get(&self, key: &K) -> Option<Arc<V>> {
        self.map.get(key)?.upgrade()
    }

    fn get_or_insert(&mut self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        self.get(&key).unwrap_or_else(|| {
            // Sweeping each time the map doubles keeps the cost per insertion constant.
            if self.map.len() >= self.sweep_at {
                self.map.retain(|_, value| value.strong_count() > 0);
                self.sweep_at = (self.map.len() * 2).max(256);
            }
            let value = Arc::new(make());
            self.map.insert(key, Arc::downgrade(&value));
            value
        })
    }
}
