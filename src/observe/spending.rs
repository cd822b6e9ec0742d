//! Where the credits went and how fast they are going.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::clock::Moment;

const TRACKED_REQUESTS: usize = 512;
const LONGEST_DESCRIPTION: usize = 300;
const MAX_POINTS: usize = 480;
/// The rate of spending is judged over this long.
const RATE_SPAN: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExpensiveRequest {
    pub consumer: Arc<str>,
    pub request: String,
    pub credits: i64,
    pub calls: u64,
}

/// The requests that have cost the most in all. A cheap one in a loop adds up, and shows too.
#[derive(Debug, Default)]
pub struct ExpensiveRequests(Mutex<HashMap<ConsumerAndRequest, (i64, u64)>>);

type ConsumerAndRequest = (Arc<str>, String);

impl ExpensiveRequests {
    pub fn record(&self, consumer: &Arc<str>, request: &str, credits: i64) {
        let request = request[..request.floor_char_boundary(LONGEST_DESCRIPTION)].to_owned();
        let mut tracked = self.0.lock();
        let (total, calls) = tracked.entry((consumer.clone(), request)).or_default();
        (*total, *calls) = (total.saturating_add(credits), *calls + 1);
        if tracked.len() > TRACKED_REQUESTS {
            let mut totals: Vec<i64> = tracked.values().map(|(total, _)| *total).collect();
            let median = *totals.select_nth_unstable(TRACKED_REQUESTS / 2).1;
            let mut ties_kept = 0..TRACKED_REQUESTS / 4;
            tracked.retain(|_, (total, _)| {
                *total > median || (*total == median && ties_kept.next().is_some())
            });
        }
    }

    pub fn top(&self, count: usize) -> Vec<ExpensiveRequest> {
        let entry =
            |((consumer, request), (credits, calls)): (&(Arc<str>, String), &(i64, u64))| {
                ExpensiveRequest {
                    consumer: consumer.clone(),
                    request: request.clone(),
                    credits: *credits,
                    calls: *calls,
                }
            };
        let mut all: Vec<_> = self.0.lock().iter().map(entry).collect();
        all.sort_by(|a, b| b.credits.cmp(&a.credits).then_with(|| a.request.cmp(&b.request)));
        all.truncate(count);
        all
    }
}

/// One account's balance through its current window.
#[derive(Clone, Debug, Default)]
pub struct BurnDown {
    points: Vec<(Moment, i64)>,
    window: i64,
    step: Duration,
}

impl BurnDown {
    pub fn sample(&mut self, now: Moment, window: i64, remaining: i64) {
        if window != self.window || self.points.last().is_some_and(|(at, _)| *at > now) {
            *self = Self { points: Vec::new(), window, step: Duration::from_secs(1) };
        }
        if self.points.last().is_none_or(|(at, _)| now.since(*at) >= self.step) {
            self.points.push((now, remaining));
        }
        if self.points.len() >= MAX_POINTS {
            self.points = self.points.iter().step_by(2).copied().collect();
            self.step *= 2;
        }
    }

    pub fn points(&self) -> &[(Moment, i64)] {
        &self.points
    }

    /// Credits a minute, lately. `None` until there is enough to go by.
    pub fn rate(&self, now: Moment, remaining: i64) -> Option<f64> {
        let (since, then) = self
            .points
            .iter()
            .rfind(|(at, _)| now.since(*at) >= RATE_SPAN)
            .or(self.points.first())?;
        let minutes = now.since(*since).as_secs_f64() / 60.0;
        (minutes >= 5.0 / 60.0).then(|| (then - remaining).max(0) as f64 / minutes)
    }
}
