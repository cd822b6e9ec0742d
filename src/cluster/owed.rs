//! The writes that the other replicas may not have heard of yet.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::clock::Moment;

/// Past this many URLs written while Redis is lost, the others are told to drop every answer.
const MAX_UNSENT: usize = 1000;
/// By then every replica has read a notice. If Redis is lost sooner, the notice may go with it.
const UNTIL_HEARD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Owed {
    pub unsent: HashMap<String, Moment>,
    pub has_overflowed: bool,
    sent: Vec<Sent>,
}

struct Sent {
    session: String,
    at: Instant,
    writes: HashMap<String, Moment>,
    had_overflowed: bool,
}

impl Owed {
    pub fn is_empty(&self) -> bool {
        self.unsent.is_empty() && self.sent.is_empty()
    }

    pub fn add(&mut self, key: String, at: Moment) {
        if self.unsent.len() < MAX_UNSENT || self.unsent.contains_key(&key) {
            let latest = self.unsent.entry(key).or_insert(at);
            *latest = at.max(*latest);
        } else {
            self.has_overflowed = true;
        }
    }

    pub fn mark_sent(&mut self, session: &str, at: Instant) {
        self.sent.push(Sent {
            session: session.to_owned(),
            at,
            writes: std::mem::take(&mut self.unsent),
            had_overflowed: std::mem::take(&mut self.has_overflowed),
        });
    }

    /// Forgets what has been heard, and owes again what went to a Redis that has since been lost.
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
    fn a_write_is_owed_again_only_if_redis_is_lost_before_it_is_heard() {
        let (mut owed, start) = (Owed::default(), Instant::now());
        for (key, at) in [("old", start), ("new", start + UNTIL_HEARD)] {
            owed.add(key.to_owned(), Moment(1));
            owed.mark_sent("first", at);
            owed.review(Some("first"), at);
        }
        owed.review(None, start + UNTIL_HEARD);
        assert_eq!(Vec::from_iter(owed.unsent.keys()), ["new"]);
    }
}
