//! What an answer's headers say about the budget: its cost, the balance and when to come back.

use std::time::Duration;

use http::header::{self, HeaderMap};

use super::balance::Balance;
use super::budgets::Reported;
use super::dialects::Clocks;
use crate::clock::Moment;

use crate::wire::{http_date, text};

const SHORTEST_WAIT: Duration = Duration::from_millis(100);

/// Larger figures are nonsense, and sums of them could overflow.
pub const LARGEST: i64 = 1_000_000_000_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Signals {
    pub budgets: Vec<Reported>,
    pub cost: Option<i64>,
    pub retry_after: RetryAfter,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RetryAfter {
    #[default]
    Absent,
    Junk,
    Wait(Duration),
}

impl Signals {
    /// `dialect` reads the budgets and the cost, in whichever headers the API has them.
    pub fn read(
        headers: &HeaderMap,
        now: Moment,
        dialect: impl FnOnce(Clocks) -> (Vec<Reported>, Option<i64>),
    ) -> Self {
        let clocks =
            Clocks { ours: now, theirs: http_date(text(headers, header::DATE)).unwrap_or(now) };
        let retry_after = headers.get(header::RETRY_AFTER).map_or(RetryAfter::Absent, |value| {
            retry_after(value.to_str().unwrap_or_default().trim(), clocks.theirs)
        });
        let (budgets, cost) = dialect(clocks);
        Self { budgets, cost, retry_after }
    }

    /// How long until there is a credit, if this answer says that some budget is empty.
    pub fn empty_for(&self, now: Moment) -> Option<Duration> {
        let empty = self
            .budgets
            .iter()
            .map(|budget| &budget.reading)
            .filter(|reading| reading.remaining <= 0);
        empty
            .map(|reading| Balance::new(reading, now).empty_until(now).unwrap_or(now).since(now))
            .max()
    }
}

fn retry_after(value: &str, their_now: Moment) -> RetryAfter {
    let seconds =
        value.parse::<f64>().ok().filter(|seconds| seconds.is_finite() && *seconds >= 0.0);
    let wait = seconds.map(|seconds| Duration::from_secs_f64(seconds.abs().min(LARGEST as f64)));
    let wait = wait.or_else(|| Some(http_date(Some(value))?.since(their_now)));
    wait.map_or(RetryAfter::Junk, |wait| RetryAfter::Wait(wait.max(SHORTEST_WAIT)))
}

#[cfg(test)]
mod tests {
    use http::HeaderName;

    use super::*;

    fn read(lines: &[(&'static str, &str)]) -> Signals {
        let headers = lines
            .iter()
            .map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap()));
        Signals::read(&headers.collect(), Moment(5_000), |_| (Vec::new(), None))
    }

    const DATE: (&str, &str) = ("date", "Thu, 01 Jan 1970 01:00:00 GMT");

    #[test]
    fn retry_after_in_every_form() {
        let wait = |millis| RetryAfter::Wait(Duration::from_millis(millis));
        for (value, expected) in [
            ("2", wait(2000)),
            ("0.25", wait(250)),
            ("0", wait(100)),
            ("Thu, 01 Jan 1970 01:00:07 GMT", wait(7000)),
            ("Thu, 01 Jan 1970 00:00:07 GMT", wait(100)),
            ("1e300", wait(1_000_000_000_000_000)),
            ("-1", RetryAfter::Junk),
            ("NaN", RetryAfter::Junk),
            ("inf", RetryAfter::Junk),
            ("soon", RetryAfter::Junk),
        ] {
            assert_eq!(read(&[DATE, ("retry-after", value)]).retry_after, expected, "{value}");
        }
    }
}
