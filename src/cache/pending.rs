//! Changes that the disk has not taken yet. A read of the disk must see them all the same.

use std::sync::Arc;

use foldhash::HashMap;

use super::invalidation::{Cutoff, Invalidation};
use crate::api::{Entry, Group};

#[derive(Clone, Debug, Default)]
pub struct PendingChanges {
    pub entries: HashMap<Arc<str>, (Group, Entry)>,
    pub cutoffs: HashMap<Group, Cutoff>,

    bytes: usize,
}

impl PendingChanges {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.cutoffs.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn put(&mut self, key: Arc<str>, group: Group, entry: Entry) {
        let merged =
            self.entry(&key).map_or_else(|| entry.clone(), |earlier| earlier.merged_with(&entry));
        self.bytes += merged.weight();
        self.bytes -=
            self.entries.insert(key, (group, merged)).map_or(0, |(_, replaced)| replaced.weight());
    }

    /// A write will not reach the disk, so the older entry that it was to replace must go.
    pub fn give_up_on(&mut self, group: Group, entry: &Entry) {
        self.invalidate(&Invalidation { group, version: entry.newest, except: None });
    }

    pub fn give_up_on_all(&mut self) {
        self.bytes = 0;
        std::mem::take(&mut self.entries)
            .values()
            .for_each(|(group, entry)| self.give_up_on(*group, entry));
    }

    pub fn invalidate(&mut self, invalidation: &Invalidation) {
        self.cutoffs.entry(invalidation.group).or_default().raise(invalidation);
    }

    /// The pending write to `key`, unless it has been invalidated since.
    pub fn entry(&self, key: &str) -> Option<&Entry> {
        let (group, entry) = self.entries.get(key)?;
        Some(entry).filter(|it| {
            !self.cutoffs.get(group).is_some_and(|cutoff| cutoff.outdates(key, it.oldest))
        })
    }

    /// What these changes do to one key.
    pub fn effect_on(
        &self,
        key: &str,
        group: Group,
    ) -> impl FnOnce(Option<Entry>) -> Option<Entry> + use<> {
        let (cutoff, write) =
            (self.cutoffs.get(&group).cloned().unwrap_or_default(), self.entry(key).cloned());
        let key = key.to_owned();
        move |saved| match (saved.filter(|saved| !cutoff.outdates(&key, saved.oldest)), write) {
            (Some(saved), Some(write)) => Some(write.merged_with(&saved)),
            (saved, write) => saved.or(write),
        }
    }
}
