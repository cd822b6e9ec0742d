//! The stretch of a series that one segment holds: long enough that a read needs few segments, and
//! short enough that adding a day rewrites little.

use std::fmt;

use jiff::civil::Date;

use super::dates::add_days;
use super::endpoint::Resolution;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Period {
    pub first: Date,
    pub last: Date,
}

impl Period {
    /// A year of daily bars, a week of bars under five minutes, or else a month.
    pub fn containing(day: Date, resolution: Resolution) -> Self {
        match resolution.minutes() {
            None => Self { first: day.first_of_year(), last: day.last_of_year() },
            Some(..5) => {
                let sunday = add_days(day, -i32::from(day.weekday().to_sunday_zero_offset()));
                Self { first: sunday, last: add_days(sunday, 6) }
            }
            Some(_) => Self { first: day.first_of_month(), last: day.last_of_month() },
        }
    }

    /// All that have a day from `first` to `last`.
    pub fn covering(first: Date, last: Date, resolution: Resolution) -> impl Iterator<Item = Self> {
        let next =
            move |period: &Self| Some(Self::containing(period.last.tomorrow().ok()?, resolution));
        std::iter::successors(Some(Self::containing(first, resolution)), next)
            .take_while(move |period| period.first <= last)
    }
}

/// The end of a segment's key, such as `20260101-20261231`.
impl fmt::Display for Period {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, last] = [self.first, self.last].map(|day| {
            i32::from(day.year()) * 10_000 + i32::from(day.month()) * 100 + i32::from(day.day())
        });
        write!(out, "{first}-{last}")
    }
}
