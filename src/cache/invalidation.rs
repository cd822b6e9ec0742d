//! Marks a group's older entries as out of date, after a refresh or a write to the upstream.

use std::sync::Arc;

use crate::api::Group;
use crate::version::Version;

/// Every entry in `group` with a part older than `version` is out of date.
#[derive(Clone, Debug)]
pub struct Invalidation {
    pub group: Group,
    pub version: Version,
    /// A segment that the refresh has itself corrected. Its other days still hold.
    pub except: Option<Arc<str>>,
}

/// The sum of a group's invalidations.
#[derive(Clone, Debug, Default)]
pub struct Cutoff {
    pub version: Version,
    /// The key that the latest invalidation spared, and the earlier cutoff that applies to it.
    pub except: Option<(Arc<str>, Version)>,
}

impl Cutoff {
    pub fn raise(&mut self, Invalidation { version, except, .. }: &Invalidation) {
        if *version >= self.version {
            self.except = except.as_ref().map(|key| (key.clone(), self.for_key(key)));
            self.version = *version;
        } else if let Some((spared, earlier)) = &mut self.except
            && Some(&*spared) != except.as_ref()
        {
            *earlier = (*earlier).max(*version);
        }
    }

    pub fn outdates(&self, key: &str, version: Version) -> bool {
        version < self.for_key(key)
    }

    fn for_key(&self, key: &str) -> Version {
        self.except.as_ref().filter(|(spared, _)| **spared == *key).map_or(self.version, |it| it.1)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_cutoff_equals_all_of_its_invalidations(all in prop::collection::vec((0..20u64, prop::option::of("[abc]")), 0..12)) {
            let mut cutoff = Cutoff::default();
            for (version, except) in &all {
                cutoff.raise(&Invalidation { group: Group(1), version: Version(*version), except: except.as_deref().map(Arc::from) });
            }
            for key in ["a", "b", "c", "d"] {
                let applying = all.iter().filter(|(_, except)| except.as_deref() != Some(key));
                prop_assert_eq!(cutoff.for_key(key).0, applying.map(|(version, _)| *version).max().unwrap_or(0));
            }
        }
    }
}
