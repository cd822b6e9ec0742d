//! When things trade. A live value is the value at the latest second of trading, which is all it
//! takes to make it move while the market is open and stand still while it is not.

use jiff::Span;
use jiff::civil::Date;

use crate::api::marketdata::calendar::{Calendar, Day, EXTENDED_OPEN, OPEN};
use crate::clock::Moment;

const OVERNIGHT_OPENS_AT_HOUR: i8 = 20;
const OVERNIGHT_CLOSES_AT_HOUR: i8 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hours {
    Regular,
    Extended,
    Options,
}

/// One day's trading. Times are Unix seconds.
#[derive(Clone, Copy)]
pub struct TradingSession {
    pub date: Date,
    pub midnight: i64,
    pub open: i64,
    pub close: i64,
}

/// A second of trading.
#[derive(Clone, Copy)]
pub struct Tick {
    pub session: TradingSession,
    pub second: i64,
}

impl TradingSession {
    pub fn on(calendar: &Calendar, date: Date, hours: Hours) -> Option<Self> {
        let day = Some(calendar.day(date)).filter(|day| *day != Day::Closed)?;
        let (open, close) = match hours {
            Hours::Regular => (OPEN, day.close()),
            Hours::Extended => (EXTENDED_OPEN, day.extended_close()),
            Hours::Options => (OPEN, day.close() + 15),
        };
        // Clocks change on Sundays, so a trading day's minutes count evenly from midnight.
        let midnight = midnight(date);
        let at = |minute: u16| midnight + i64::from(minute) * 60;
        Some(Self { date, midnight, open: at(open), close: at(close) })
    }

    /// Sessions on or before `last`, latest first.
    pub fn back_from(calendar: &Calendar, last: Date, hours: Hours) -> impl Iterator<Item = Self> {
        days_back_from(last).filter_map(move |date| Self::on(calendar, date, hours))
    }

    /// Its latest second at `now`, if it has opened.
    pub fn tick(self, now: i64) -> Option<Tick> {
        (now >= self.open).then(|| Tick { session: self, second: now.min(self.close) })
    }

    pub fn closing_tick(self) -> Tick {
        Tick { session: self, second: self.close }
    }
}

pub fn latest_tick(calendar: &Calendar, now: i64, hours: Hours) -> Option<Tick> {
    TradingSession::back_from(calendar, date_of(now), hours).find_map(|session| session.tick(now))
}

/// The overnight session runs from 20:00 to 04:00 before each trading day.
pub fn is_overnight(calendar: &Calendar, now: i64) -> bool {
    let time = Moment::from_seconds(now).new_york();
    match time.hour() {
        OVERNIGHT_OPENS_AT_HOUR.. => calendar.is_trading_day(add_days(time.date(), 1)),
        ..OVERNIGHT_CLOSES_AT_HOUR => calendar.is_trading_day(time.date()),
        _ => false,
    }
}

pub fn midnight(date: Date) -> i64 {
    Moment::from_new_york(date.into()).seconds()
}

pub fn date_of(second: i64) -> Date {
    Moment::from_seconds(second).new_york().date()
}

pub fn add_days(date: Date, days: i64) -> Date {
    Span::new().try_days(days).map_or(date, |span| date.saturating_add(span))
}

/// Days since Monday, 1970-01-05, so that dividing by seven numbers the weeks.
pub fn day_number(date: Date) -> i64 {
    date.duration_since(jiff::civil::date(1970, 1, 5)).as_hours() / 24
}

pub fn monday_of(date: Date) -> Date {
    add_days(date, -day_number(date).rem_euclid(7))
}

pub fn days_back_from(last: Date) -> impl Iterator<Item = Date> {
    std::iter::successors(Some(last), |date| date.yesterday().ok())
}
