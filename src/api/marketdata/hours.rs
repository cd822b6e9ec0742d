//! When each kind of instrument trades. Every session runs 15 minutes past its bell, because a
//! delayed feed keeps changing that long.

use std::time::Duration;

use jiff::civil::Date;
use smallvec::{SmallVec, smallvec};

use super::calendar::{Calendar, Day, EXTENDED_OPEN, OPEN, is_weekend};
use super::dates::minute_of_day;
use crate::clock::Moment;

pub const FEED_DELAY: u16 = 15;
const MIDNIGHT: u16 = 24 * 60;
const OVERNIGHT_OPEN: u16 = 20 * 60;
const EARLIEST_OPTIONS: u16 = 7 * 60 + 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instrument {
    Stock,
    /// A stock's data that leaves out extended hours. Late prints may still amend it.
    RegularHours,
    Option,
    IndexOption,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Trading,
    MayTrade,
    Closed,
}

impl Instrument {
    pub fn option_on(underlying: &str) -> Self {
        let overnight = ["SPX", "SPXW", "VIX", "VIXW", "XSP", "RUT", "RUTW"];
        let trades_overnight = overnight.iter().any(|root| root.eq_ignore_ascii_case(underlying));
        if trades_overnight { Self::IndexOption } else { Self::Option }
    }

    /// The minute at which each phase of `date` begins, in order and starting at 0.
    fn timetable(self, date: Date, calendar: &Calendar) -> SmallVec<[(u16, Phase); 8]> {
        use Phase::{Closed, MayTrade, Trading};
        let day = calendar.day(date);
        let (close, late) = (day.close(), day.extended_close() + FEED_DELAY);
        let mut table: SmallVec<[(u16, Phase); 8]> = match (self, day) {
            // The overnight session of index options runs into some holidays.
            (Self::IndexOption, Day::Closed) if !is_weekend(date) => {
                smallvec![(0, MayTrade), (13 * 60 + FEED_DELAY, Closed)]
            }
            (_, Day::Closed) => smallvec![(0, Closed)],
            (Self::Stock, _) => smallvec![(0, MayTrade), (EXTENDED_OPEN, Trading), (late, Closed)],
            (Self::RegularHours, _) => smallvec![
                (0, MayTrade),
                (OPEN, Trading),
                (close + FEED_DELAY + 1, MayTrade),
                (late, Closed)
            ],
            (Self::Option, _) => smallvec![
                (0, Closed),
                (EARLIEST_OPTIONS, MayTrade),
                (OPEN, Trading),
                (close + 15 + FEED_DELAY, Closed)
            ],
            (Self::IndexOption, _) => {
                smallvec![(0, MayTrade), (OPEN, Trading), (close + 60 + FEED_DELAY, Closed)]
            }
        };
        let night_follows = date.tomorrow().is_ok_and(|next| match self {
            Self::Stock | Self::RegularHours => calendar.is_trading_day(next),
            Self::IndexOption => !is_weekend(next),
            Self::Option => false,
        });
        if night_follows {
            let last_change = table.last().map_or(0, |(minute, _)| *minute);
            table.retain(|(minute, _)| *minute < OVERNIGHT_OPEN);
            table.push((last_change.max(OVERNIGHT_OPEN), MayTrade));
        }
        table
    }

    /// The phase at `at`, and the next open, close or midnight, which nothing stays fresh across.
    pub fn phase(self, at: Moment, calendar: &Calendar) -> (Phase, Moment) {
        let time = at.new_york();
        let (minute, day) = (minute_of_day(time), calendar.day(time.date()));
        let table = self.timetable(time.date(), calendar);
        let phase = table
            .iter()
            .rfind(|(begins, _)| *begins <= minute)
            .map_or(Phase::Trading, |(_, phase)| *phase);
        let bells = [OPEN, day.close(), day.close() + FEED_DELAY + 1]
            .into_iter()
            .filter(|_| day != Day::Closed);
        let next = table
            .iter()
            .map(|(begins, _)| *begins)
            .chain(bells)
            .filter(|change| *change > minute)
            .min();
        (phase, Moment::at_minute(time.date(), next.unwrap_or(MIDNIGHT)))
    }

    /// Whether prices may have been moving for longer than `bound` between `from` and `to`.
    pub fn traded_longer_than(
        self,
        bound: Duration,
        from: Moment,
        to: Moment,
        calendar: &Calendar,
    ) -> bool {
        let (mut at, mut traded) = (from, Duration::ZERO);
        while at < to && traded <= bound {
            let (phase, next) = self.phase(at, calendar);
            if next <= at {
                return true;
            }
            if phase != Phase::Closed {
                traded += next.min(to).since(at);
            }
            at = next;
        }
        traded > bound
    }
}

/// The next open, early or regular, or New York midnight: when splits land and "today" moves.
pub fn next_turn(at: Moment, calendar: &Calendar) -> Moment {
    let time = at.new_york();
    let ahead = |open: &u16| calendar.is_trading_day(time.date()) && *open > minute_of_day(time);
    Moment::at_minute(
        time.date(),
        [EXTENDED_OPEN, OPEN].into_iter().find(ahead).unwrap_or(MIDNIGHT),
    )
}

/// The latest regular close that has passed.
pub fn last_close(at: Moment, calendar: &Calendar) -> Option<Moment> {
    let days = calendar.days_before(at.new_york().date().tomorrow().ok()?);
    days.map(|day| Moment::at_minute(day, calendar.day(day).close())).find(|close| *close <= at)
}

/// Today's regular close, if it is still to come.
pub fn coming_close(at: Moment, calendar: &Calendar) -> Option<Moment> {
    let today = at.new_york().date();
    let day = Some(calendar.day(today)).filter(|day| *day != Day::Closed)?;
    Some(Moment::at_minute(today, day.close())).filter(|close| *close > at)
}

#[cfg(test)]
mod tests {
    use super::Instrument::{IndexOption, Option, RegularHours, Stock};
    use super::Phase::*;
    use super::*;

    fn at(text: &str) -> Moment {
        Moment::from_new_york(text.parse().unwrap())
    }

    #[test]
    fn phases_and_their_ends() {
        for (instrument, time, phase, until) in [
            (Stock, "2026-03-10 03:00", MayTrade, "2026-03-10 04:00"),
            (Stock, "2026-03-10 09:00", Trading, "2026-03-10 09:30"),
            (Stock, "2026-03-10 20:10", Trading, "2026-03-10 20:15"),
            (Stock, "2026-03-10 20:15", MayTrade, "2026-03-11 00:00"),
            (Stock, "2026-03-13 20:15", Closed, "2026-03-14 00:00"),
            (Stock, "2026-03-08 12:00", Closed, "2026-03-08 20:00"),
            (Stock, "2026-03-08 20:00", MayTrade, "2026-03-09 00:00"),
            (Stock, "2026-11-27 17:14", Trading, "2026-11-27 17:15"),
            (Stock, "2026-11-26 12:00", Closed, "2026-11-26 20:00"),
            (RegularHours, "2026-03-10 17:00", MayTrade, "2026-03-10 20:15"),
            (Option, "2026-03-10 08:00", MayTrade, "2026-03-10 09:30"),
            (Option, "2026-03-10 16:29", Trading, "2026-03-10 16:30"),
            (Option, "2026-11-27 13:30", Closed, "2026-11-28 00:00"),
            (IndexOption, "2026-03-10 17:00", Trading, "2026-03-10 17:15"),
            (IndexOption, "2026-11-25 22:00", MayTrade, "2026-11-26 00:00"),
            (IndexOption, "2026-11-26 10:00", MayTrade, "2026-11-26 13:15"),
        ] {
            assert_eq!(
                instrument.phase(at(time), &Calendar::default()),
                (phase, at(until)),
                "{instrument:?} {time}"
            );
        }
    }

    #[test]
    fn a_weekend_is_no_trading_time() {
        let too_old = |to| {
            Stock.traded_longer_than(
                Duration::from_secs(60),
                at("2026-03-13 20:14:30"),
                at(to),
                &Calendar::default(),
            )
        };
        assert!(!too_old("2026-03-15 20:00:30"));
        assert!(too_old("2026-03-15 20:00:31"));
    }
}
