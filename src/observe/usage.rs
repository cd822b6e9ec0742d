//! One consumer's counters. They are plain atomics in a fixed table, since every hit adds to them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How a request was answered. This one reason feeds the header, the log and the metric label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Wholly from the cache.
    Hit,
    /// Some from the cache, the rest fetched.
    Partial,
    /// From a fetch that another caller had started.
    Collapsed,
    Miss,
    /// Not a request that can be cached.
    Bypass,
    /// From the cache, past its freshness.
    Stale,
    /// From another provider.
    Fallback,
    /// A limit of ours said no.
    Refused,
    /// No answer was to be had.
    Error,
}

impl Outcome {
    pub const LABELS: [&str; 9] =
        ["hit", "partial", "collapsed", "miss", "bypass", "stale", "fallback", "refused", "error"];

    pub fn label(self) -> &'static str {
        Self::LABELS[self as usize]
    }
}

#[derive(Debug, Default)]
pub struct Tally {
    requests: [AtomicU64; Outcome::LABELS.len()],
    spent: AtomicU64,
    saved: AtomicU64,
}

impl Tally {
    pub fn answered(&self, outcome: Outcome, saved: i64) {
        self.requests[outcome as usize].fetch_add(1, Relaxed);
        if saved > 0 {
            self.saved.fetch_add(saved.unsigned_abs(), Relaxed);
        }
    }

    pub fn spend(&self, credits: i64) {
        self.spent.fetch_add(credits.max(0).unsigned_abs(), Relaxed);
    }

    pub fn totals(&self) -> Totals {
        Totals {
            requests: std::array::from_fn(|outcome| self.requests[outcome].load(Relaxed)),
            spent: self.spent.load(Relaxed),
            saved: self.saved.load(Relaxed),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub requests: [u64; Outcome::LABELS.len()],
    pub spent: u64,
    pub saved: u64,
}

impl std::iter::Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, next| Self {
            requests: std::array::from_fn(|outcome| sum.requests[outcome] + next.requests[outcome]),
            spent: sum.spent.saturating_add(next.spent),
            saved: sum.saved.saturating_add(next.saved),
        })
    }
}
