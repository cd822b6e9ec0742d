//! The invalidations that the other replicas may not have heard of yet.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::api::Group;
use crate::version::Version;

/// Past this many groups invalidated while Redis is lost, the others are told that some were missed.
const MAX_UNSENT: usize = 1000;
/// By then every replica has read a notice. If Redis is lost sooner, the notice may go with it.
const UNTIL_HEARD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct PendingInvalidations {
    pub unsent: HashMap<Group, Version>,
    pub has_overflowed: bool,
    sent: Vec<SentInvalidations>,
}

struct SentInvalidations {
    session: String,
    at: Instant,
    writes: HashMap<Group, Version>,
    had_overflowed: bool,
}

impl PendingInvalidations {
    pub fn is_empty(&self) -> bool {
        self.unsent.is_empty() && self.sent.is_empty()
    }

    pub fn add(&mut self, key: Group, at: Version) {
        if self.unsent.len() < MAX_UNSENT || self.unsent.contains_key(&key) {
            let latest = self.unsent.entry(key).or_insert(at);
            *latest = at.max(*latest);
        } else {
            self.has_overflowed = true;
        }
    }

    pub fn mark_sent(&mut self, session: &str, at: Instant) {
        self.sent.push(SentInvalidations {
            session: session.to_owned(),
            at,
            writes: std::mem::take(&mut self.unsent),
            had_overflowed: std::mem::take(&mut self.has_overflowed),
        });
    }

    /// Forgets what has been heard, and queues again what went to a Redis that has since been lost.
    pub fn review(&mut self, session: Option<&str>, now: Instant) {
        let lost = Vec::from_iter(self.sent.extract_if(.., |sent| Some(&*sent.session) != session));
        self.has_overflowed |= lost.iter().any(|sent| sent.had_overflowed);
        lost.into_iter().flat_map(|sent| sent.writes).for_each(|(key, at)| self.add(key, at));
        self.sent.retain(|sent| now - sent.at < UNTIL_HEARD);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invalidation_is_sent_again_only_if_redis_is_lost_before_it_is_heard() {
        let (mut pending, start) = (PendingInvalidations::default(), Instant::now());
        for (key, at) in [(Group(1), start), (Group(2), start + UNTIL_HEARD)] {
            pending.add(key, Version(1));
            pending.mark_sent("first", at);
            pending.review(Some("first"), at);
        }
        pending.review(None, start + UNTIL_HEARD);
        assert_eq!(Vec::from_iter(pending.unsent.keys()), [&Group(2)]);
    }
}
