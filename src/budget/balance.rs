//! One budget as the upstream last reported it. Answers arrive out of order and windows end while
//! nobody asks, so the latest header is not simply the truth.

use std::cmp::Ordering;
use std::time::Duration;

use crate::clock::Moment;

/// What one answer's headers say of one budget.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    pub limit: i64,
    pub remaining: i64,
    /// On our clock: the time of arrival, plus the distance from the answer's `Date` to the reset.
    pub reset: Moment,
    /// The same reset in epoch seconds on the upstream's clock.
    pub window: i64,
    pub style: Style,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// The reset is a date, which names the window exactly.
    Dated,
    /// The reset is a countdown, so two answers about one window differ a little.
    Countdown,
    /// The budget fills steadily, and the reset is when it will be full.
    Refilling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Balance {
    pub limit: i64,
    pub remaining: i64,
    pub reset: Moment,
    pub window: i64,
    /// When the upstream last spoke of it.
    pub heard: Moment,
    pub(super) style: Style,
    /// The longest that a reset has been seen to lie ahead: a lower bound on the window's length.
    pub(super) longest: Duration,
    /// The last window that the upstream itself named. `window` is ahead of it while we guess.
    pub(super) confirmed: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    /// About a window that is over.
    Ignored,
    SameWindow,
    NewWindow,
}

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);
/// Two countdowns that end this close together are about one window.
const JITTER: Duration = Duration::from_secs(2);

impl Balance {
    pub fn new(reading: &Reading, now: Moment) -> Self {
        let Reading { limit, remaining, reset, window, style } = *reading;
        Self {
            limit,
            remaining,
            reset,
            window,
            heard: now,
            style,
            longest: reset.since(now),
            confirmed: window,
        }
    }

    /// What the upstream said, unless this is by now a guess.
    pub fn reading(&self) -> Option<Reading> {
        let Self { limit, remaining, reset, window, style, .. } = *self;
        (window == self.confirmed).then_some(Reading { limit, remaining, reset, window, style })
    }

    /// `newest` says that the call was sent after every reading so far had arrived. Only such an
    /// answer may raise the balance within a window, as a top-up or a change of plan does.
    pub fn update(&mut self, reading: &Reading, newest: bool, now: Moment) -> Update {
        let guessing = self.window != self.confirmed;
        // Nothing overtook this answer and its window is still open, so it is the plan that changed.
        let is_current = newest && reading.reset > now;
        let update = match self.place(reading, newest || guessing) {
            Ordering::Greater if !guessing => Update::NewWindow,
            Ordering::Greater => Update::SameWindow,
            _ if is_current => Update::SameWindow,
            Ordering::Equal if !guessing || reading.style != Style::Dated => Update::SameWindow,
            _ => return Update::Ignored,
        };
        if update == Update::NewWindow || guessing || newest || reading.remaining < self.remaining {
            let is_new_plan =
                reading.limit != self.limit || reading.reset + JITTER < self.reset && !guessing;
            let longest = if is_new_plan { Duration::ZERO } else { self.longest };
            *self = Self::new(reading, now);
            self.longest = self.longest.max(longest);
        }
        update
    }

    /// Whether `reading` is about an earlier window than ours, the same one, or a later one.
    fn place(&self, reading: &Reading, is_trusted: bool) -> Ordering {
        match reading.style {
            Style::Dated
                if reading.window.abs_diff(self.confirmed) <= 1 && self.longest > JITTER * 2 =>
            {
                Ordering::Equal
            }
            Style::Dated => reading.window.cmp(&self.confirmed),
            // In a sliding window a later reset goes with less left, so both signs must agree.
            _ if reading.reset > self.reset + JITTER && reading.remaining > self.remaining => {
                Ordering::Greater
            }
            _ if !is_trusted
                && reading.reset + JITTER < self.reset
                && reading.remaining < self.remaining =>
            {
                Ordering::Less
            }
            _ => Ordering::Equal,
        }
    }

    /// Refills the balance if its reset has passed, and says whether it had.
    pub fn roll(&mut self, now: Moment) -> bool {
        if now < self.reset {
            return false;
        }
        let next = self.next_reset(now);
        self.window = self.window.saturating_add(next.since(self.reset).as_secs().max(1) as i64);
        self.reset = next;
        self.remaining = self.limit;
        true
    }

    /// When there will be a credit, if there is none at `now`.
    pub fn empty_until(&self, now: Moment) -> Option<Moment> {
        let share = match self.style {
            _ if self.remaining > 0 => return None,
            Style::Refilling => {
                (1 - self.remaining) as f64 / (self.limit - self.remaining).max(1) as f64
            }
            Style::Dated | Style::Countdown => 1.0,
        };
        Some(self.heard + self.reset.since(self.heard).mul_f64(share.min(1.0)))
            .filter(|until| now < *until)
    }

    /// A guess that the next answer corrects: windows last a minute, an hour or a day.
    pub fn length(&self) -> Duration {
        let at_the_bell = || {
            Moment::from_seconds(self.window).new_york().time() == jiff::civil::time(9, 30, 0, 0)
        };
        match self.longest {
            longest if longest <= MINUTE * 2 => MINUTE,
            longest if longest > HOUR + MINUTE || at_the_bell() => DAY,
            _ => HOUR,
        }
    }

    fn next_reset(&self, now: Moment) -> Moment {
        let length = self.length();
        if length == DAY {
            let (today, time) = (now.new_york().date(), self.reset.new_york().time());
            let days = [Some(today), today.tomorrow().ok()].into_iter().flatten();
            let mut resets = days.map(|day| Moment::from_new_york(day.to_datetime(time)));
            return resets.find(|reset| *reset > now).unwrap_or(Moment::NEVER);
        }
        let windows = now.since(self.reset).as_secs() / length.as_secs() + 1;
        self.reset + Duration::from_secs(windows.saturating_mul(length.as_secs()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Moment {
        Moment::from_new_york(text.parse().unwrap())
    }

    fn reading(remaining: i64, reset: &str) -> Reading {
        Reading {
            limit: 100,
            remaining,
            reset: at(reset),
            window: at(reset).seconds(),
            style: Style::Dated,
        }
    }

    #[test]
    fn only_the_newest_answer_may_raise_the_balance() {
        let now = at("2026-03-10 12:00");
        let mut balance = Balance::new(&reading(40, "2026-03-11 09:30"), now);
        balance.update(&reading(45, "2026-03-11 09:30"), false, now);
        assert_eq!(balance.remaining, 40);
        balance.update(&reading(-3, "2026-03-11 09:30"), false, now);
        assert_eq!(balance.remaining, -3);
        balance.update(&reading(90, "2026-03-11 09:30"), true, now);
        assert_eq!(balance.remaining, 90);
    }

    #[test]
    fn a_daily_window_rolls_across_summer_time_and_ignores_the_one_before() {
        let mut balance = Balance::new(&reading(0, "2026-03-07 09:30"), at("2026-03-06 12:00"));
        let now = at("2026-03-07 09:30:02");
        assert!(balance.roll(now));
        assert_eq!((balance.remaining, balance.window), (100, at("2026-03-08 09:30").seconds()));
        assert_eq!(balance.update(&reading(0, "2026-03-07 09:30"), true, now), Update::Ignored);
        assert_eq!(
            balance.update(&reading(99, "2026-03-08 09:30"), false, now),
            Update::SameWindow
        );
        assert_eq!(balance.update(&reading(0, "2026-03-07 09:30"), true, now), Update::Ignored);
        assert_eq!(balance.remaining, 99);
    }

    #[test]
    fn a_reset_that_moves_is_followed() {
        let now = at("2026-03-10 12:00");
        let mut balance = Balance::new(&reading(0, "2026-03-11 09:30"), now);
        for reset in ["2026-03-11 09:30:01", "2026-03-11 09:30", "2026-03-10 12:01"] {
            assert_eq!(balance.update(&reading(7, reset), true, now), Update::SameWindow);
            assert_eq!((balance.remaining, balance.reset), (7, at(reset)));
        }
        assert_eq!(balance.length(), MINUTE);
    }

    #[test]
    fn a_minute_window_rolls_by_minutes() {
        let mut balance = Balance::new(&reading(0, "2026-03-10 12:01"), at("2026-03-10 12:00:20"));
        balance.roll(at("2026-03-10 12:05:30"));
        assert_eq!(balance.reset, at("2026-03-10 12:06"));
    }
}
