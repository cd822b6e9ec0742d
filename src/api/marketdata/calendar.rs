//! Which days the US markets open. Generated from the exchanges' rules, so it never runs out.

use std::collections::BTreeSet;

use jiff::civil::{Date, Weekday};

/// Minutes after New York midnight.
pub const OPEN: u16 = 9 * 60 + 30;
pub const EXTENDED_OPEN: u16 = 4 * 60;

/// Closures that no rule predicts: attacks, a storm and days of mourning.
const ONE_OFF: [(i16, i8, i8); 10] = [
    (2001, 9, 11),
    (2001, 9, 12),
    (2001, 9, 13),
    (2001, 9, 14),
    (2004, 6, 11),
    (2007, 1, 2),
    (2012, 10, 29),
    (2012, 10, 30),
    (2018, 12, 5),
    (2025, 1, 9),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Day {
    Closed,
    Half,
    Full,
}

impl Day {
    /// The end of regular hours, in minutes after midnight.
    pub fn close(self) -> u16 {
        if self == Self::Half { 13 * 60 } else { 16 * 60 }
    }

    pub fn extended_close(self) -> u16 {
        self.close() + 4 * 60
    }
}

#[derive(Clone, Debug, Default)]
pub struct Calendar {
    closures: BTreeSet<Date>,
}

impl Calendar {
    pub fn with_closures(closures: impl IntoIterator<Item = Date>) -> Self {
        Self { closures: closures.into_iter().collect() }
    }

    pub fn day(&self, date: Date) -> Day {
        if is_weekend(date) || is_holiday(date) || self.closures.contains(&date) {
            Day::Closed
        } else if closes_early(date) {
            Day::Half
        } else {
            Day::Full
        }
    }

    pub fn is_trading_day(&self, date: Date) -> bool {
        self.day(date) != Day::Closed
    }

    /// Trading days from `first` on, `first` included.
    pub fn days_from(&self, first: Date) -> impl Iterator<Item = Date> {
        std::iter::successors(Some(first), |date| date.tomorrow().ok())
            .filter(|date| self.is_trading_day(*date))
    }

    /// Trading days before `date`, latest first.
    pub fn days_before(&self, date: Date) -> impl Iterator<Item = Date> {
        std::iter::successors(date.yesterday().ok(), |date| date.yesterday().ok())
            .filter(|date| self.is_trading_day(*date))
    }

    /// Trading days from `first` to `last`, both included.
    pub fn days_between(&self, first: Date, last: Date) -> impl Iterator<Item = Date> {
        self.days_from(first).take_while(move |date| *date <= last)
    }
}

pub fn is_weekend(date: Date) -> bool {
    matches!(date.weekday(), Weekday::Saturday | Weekday::Sunday)
}

fn is_holiday(date: Date) -> bool {
    let (year, month, day, weekday) = (date.year(), date.month(), date.day(), date.weekday());
    let nth = |wanted: Weekday, n: i8| weekday == wanted && (day - 1) / 7 + 1 == n;
    // A Saturday holiday moves to Friday and a Sunday one to Monday. December 31 is in another
    // month than January 1, so a Saturday New Year's Day is not observed, as the rules have it.
    let observed = |holiday: i8| {
        day == holiday
            || (weekday == Weekday::Friday && day == holiday - 1)
            || (weekday == Weekday::Monday && day == holiday + 1)
    };
    let by_rule = match month {
        1 => observed(1) || (year >= 1998 && nth(Weekday::Monday, 3)),
        2 => nth(Weekday::Monday, 3),
        3 | 4 => weekday == Weekday::Friday && good_friday(year) == Some(date),
        5 => weekday == Weekday::Monday && day >= 25,
        6 => year >= 2022 && observed(19),
        7 => observed(4),
        9 => nth(Weekday::Monday, 1),
        11 => nth(Weekday::Thursday, 4),
        12 => observed(25),
        _ => false,
    };
    by_rule || ONE_OFF.contains(&(year, month, day))
}

fn closes_early(date: Date) -> bool {
    match (date.month(), date.day()) {
        (7, 3) | (12, 24) => true,
        (11, 23..=29) => date.weekday() == Weekday::Friday,
        _ => false,
    }
}

/// Two days before Easter, by the Gregorian computus.
fn good_friday(year: i16) -> Option<Date> {
    let y = i32::from(year);
    let (golden, century) = (y % 19, y / 100);
    let moon = (century - century / 4 - (8 * century + 13) / 25 + 19 * golden + 15) % 30;
    let full_moon = moon - (moon / 28) * (1 - (29 / (moon + 1).max(1)) * ((21 - golden) / 11));
    let weekday = (y + y / 4 + full_moon + 2 - century + century / 4) % 7;
    let after_march_26 = jiff::Span::new().try_days(full_moon - weekday).ok()?;
    Date::new(year, 3, 26).ok()?.checked_add(after_march_26).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn weekdays_of_kind(year: i16, kind: Day) -> String {
        let days = jiff::civil::date(year, 1, 1).series(jiff::Span::new().days(1));
        days.take_while(|date| date.year() == year)
            .filter(|date| !is_weekend(*date) && Calendar::default().day(*date) == kind)
            .map(|date| date.strftime("%m-%d").to_string())
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn rules_give_the_published_calendar() {
        let closed = [
            (2025, "01-01 01-09 01-20 02-17 04-18 05-26 06-19 07-04 09-01 11-27 12-25"),
            (2026, "01-01 01-19 02-16 04-03 05-25 06-19 07-03 09-07 11-26 12-25"),
            (2027, "01-01 01-18 02-15 03-26 05-31 06-18 07-05 09-06 11-25 12-24"),
            (2028, "01-17 02-21 04-14 05-29 06-19 07-04 09-04 11-23 12-25"),
        ];
        let early = ["07-03 11-28 12-24", "11-27 12-24", "11-26", "07-03 11-24"];
        for ((year, closed), early) in closed.into_iter().zip(early) {
            assert_eq!(weekdays_of_kind(year, Day::Closed), closed, "{year}");
            assert_eq!(weekdays_of_kind(year, Day::Half), early, "{year}");
        }
    }

    #[test]
    fn juneteenth_counts_from_2022() {
        assert!(!weekdays_of_kind(2021, Day::Closed).contains("06-18"));
        assert!(weekdays_of_kind(2022, Day::Closed).contains("06-20"));
    }
}
