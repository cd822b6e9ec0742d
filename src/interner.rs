//! Most answers have the same headers and the same columns. One copy of those for all of them is
//! less memory than a small body takes, and is still in the processor's cache at the next hit.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

const REMEMBERED: usize = 16;

pub struct Interner<T>(Mutex<VecDeque<Arc<T>>>);

impl<T: PartialEq> Interner<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(VecDeque::new()))
    }

    pub fn find(&self, value: &T) -> Option<Arc<T>> {
        self.0.lock().iter().find(|known| ***known == *value).cloned()
    }

    pub fn add(&self, value: T) -> Arc<T> {
        let (value, mut known) = (Arc::new(value), self.0.lock());
        known.truncate(REMEMBERED - 1);
        known.push_front(value.clone());
        value
    }

    pub fn share(&self, value: T) -> Arc<T> {
        self.find(&value).unwrap_or_else(|| self.add(value))
    }
}
