//! Stretches a consumer's `max_age` just enough for its credits to last.
//!
//! One refresh of all the live data it watches has a known price, so what it can spend pays for a
//! known number of refreshes. Those are spread evenly over the time that is left. The sum is done
//! anew for each request, which corrects for slow polling and for rows that others pay for.

use std::collections::HashMap;
use std::time::Duration;

use crate::clock::Moment;

/// Data not asked for in this long is no longer watched.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);
const SWEEP_EVERY: Duration = Duration::from_secs(10);
const MAX_WATCHED: usize = 20_000;

#[derive(Debug, Default)]
pub struct Pace {
    /// The price of each thing watched, by a hash of its key, and when it was last asked for.
    watched: HashMap<u64, (i64, Moment)>,
    price: i64,
    swept: Moment,
    /// The last age at which a refresh could still be paid for.
    affordable: Duration,
    pub age: Duration,
}

impl Pace {
    pub fn watch(&mut self, key: &str, price: i64, now: Moment) {
        if now.since(self.swept) >= SWEEP_EVERY {
            self.watched.retain(|_, (_, asked)| now.since(*asked) < FORGOTTEN_AFTER);
            (self.price, self.swept) = (self.watched.values().map(|(price, _)| price).sum(), now);
        }
        let hash = std::hash::BuildHasher::hash_one(self.watched.hasher(), key);
        if self.watched.len() < MAX_WATCHED || self.watched.contains_key(&hash) {
            self.price +=
                price - self.watched.insert(hash, (price, now)).map_or(0, |(before, _)| before);
        }
    }

    pub fn stretch(&mut self, spendable: i64, time_left: Duration) -> Duration {
        self.age = match u32::try_from(spendable.max(0) / self.price.max(1)).unwrap_or(u32::MAX) {
            // The last refresh has to reach the end. Past that, old data is no longer called fresh.
            0 => self.affordable.saturating_mul(2),
            refreshes => {
                self.affordable = time_left / refreshes;
                self.affordable
            }
        };
        self.age
    }
}
