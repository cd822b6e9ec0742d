//! What the vendor does not document, as its responses have shown it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::query::Query;
use super::view::ColumnOrder;
use crate::clock::Moment;

const LEFT_WHOLE_FOR: Duration = Duration::from_secs(600);
const MAX_LEFT_WHOLE: u64 = 10_000;

pub struct Learnt {
    /// For JSON, then for CSV.
    column_order: [OnceLock<ColumnOrder>; 2],
    long_answers_are_whole: AtomicBool,
    /// By family, until when.
    left_whole: moka::sync::Cache<String, Moment>,
}

impl Default for Learnt {
    fn default() -> Self {
        let (column_order, long_answers_are_whole) = Default::default();
        Self {
            column_order,
            long_answers_are_whole,
            left_whole: moka::sync::Cache::new(MAX_LEFT_WHOLE),
        }
    }
}

impl Learnt {
    pub fn column_order(&self, query: &Query) -> &OnceLock<ColumnOrder> {
        &self.column_order[usize::from(query.get("format") == Some("csv"))]
    }

    /// True once the upstream has sent more rows than its documented cap.
    pub fn long_answers_are_whole(&self) -> bool {
        self.long_answers_are_whole.load(Relaxed)
    }

    pub fn note_long_answer(&self) {
        self.long_answers_are_whole.store(true, Relaxed);
    }

    /// A response of this family could not be taken apart. Its requests are forwarded as they come
    /// for a while, so that they do not each pay twice.
    pub fn leave_whole(&self, family: &str, now: Moment) {
        self.left_whole.insert(family.to_owned(), now + LEFT_WHOLE_FOR);
    }

    pub fn is_left_whole(&self, family: &str, now: Moment) -> bool {
        self.left_whole.get(family).is_some_and(|until| now < until)
    }
}
