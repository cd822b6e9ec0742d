//! The symbols that callers have lately asked a provider for. Where one call takes many symbols,
//! those that are due are added to any call, and their own callers need not queue for another.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::clock::Moment;

const LATELY: Duration = Duration::from_secs(10);
const MOST: usize = 400;

/// By symbol, and whether extended hours are wanted.
#[derive(Debug, Default)]
pub struct Watched(BTreeMap<(String, bool), Moment>);

impl Watched {
    /// Notes `symbols`, and returns all that are watched in the same way.
    pub fn note(&mut self, symbols: &[&String], extended: bool, now: Moment) -> Vec<String> {
        self.0.retain(|_, asked| *asked <= now && now.since(*asked) < LATELY);
        for key in symbols.iter().map(|symbol| ((*symbol).clone(), extended)) {
            if self.0.len() < MOST || self.0.contains_key(&key) {
                self.0.insert(key, now);
            }
        }
        self.0
            .keys()
            .filter(|(_, watched)| *watched == extended)
            .map(|(symbol, _)| symbol.clone())
            .collect()
    }
}
