//! The days that a candle request spans, and what an answer to it proves about each of them.

use std::ops::Range;

use jiff::civil::{Date, Time};

use super::calendar::Calendar;
use super::cost::session;
use super::dates::{self, When, add_days, minute_of_day};
use super::endpoint::Endpoint;
use super::query::Query;
use super::table::Table;

/// The documented cap on an answer's rows. Whether the upstream applies it is not known.
pub const ROW_CAP: usize = 10_000;

/// The holiday rules hold from this year.
const FIRST_YEAR: i16 = 1971;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub first: Date,
    /// Today at the latest.
    pub last: Date,
    /// It reaches today, so tomorrow's answer will have more.
    pub open_ended: bool,
}

impl Window {
    /// `None` unless the request is for whole days, named absolutely, of bars that end within a day.
    pub fn of(query: &Query, today: Date) -> Option<Self> {
        let resolution =
            query.route().resolution.filter(|resolution| resolution.overhang() == 0)?;
        let is_series = matches!(query.endpoint, Endpoint::Candles | Endpoint::FundCandles);
        if !is_series || !query.is_plain() || query.has_any(&["countback"]) {
            return None;
        }
        let (first, to) = match ["date", "from", "to"].map(|name| query.get(name).map(When::parse))
        {
            [Some(When::Day(day)), None, None] => (day, day),
            [None, Some(from), None] => (whole_day(from, |time| time == Time::MIN)?, today),
            [None, Some(from), Some(to)] => {
                let is_last_minute = |time: Time| (time.hour(), time.minute()) == (23, 59);
                (whole_day(from, |time| time == Time::MIN)?, whole_day(to, is_last_minute)?)
            }
            _ => return None,
        };
        // The upstream refuses more than a year of intraday bars, and that answer is its to give.
        let too_long = resolution.minutes().is_some() && to > add_days(first, 365);
        let fits = !too_long && first.year() >= FIRST_YEAR && first <= to.min(today);
        fits.then_some(Self { first, last: to.min(today), open_ended: to >= today })
    }
}

fn whole_day(when: When, is_edge: impl Fn(Time) -> bool) -> Option<Date> {
    match when {
        When::Day(day) => Some(day),
        When::At(time) => is_edge(time.time()).then_some(time.date()),
        When::Relative => None,
    }
}

/// One day's rows within an answer.
#[derive(Clone, Debug, PartialEq)]
pub struct DayRows {
    pub date: Date,
    pub rows: Range<usize>,
    /// The minutes of its first and last bar.
    minutes: (u16, u16),
    /// It has a bar in the session's first slot, and in its last, so it was not cut there.
    pub opens_on_time: bool,
    pub closes_on_time: bool,
    /// No bar is missing between its first and its last.
    pub is_unbroken: bool,
}

/// `None` unless every bar has a time, and they ascend.
pub fn by_day(query: &Query, table: &Table, calendar: &Calendar) -> Option<Vec<DayRows>> {
    let (column, length) = (table.column(&["t", "Date"])?, query.route().resolution?.minutes());
    let (mut days, mut previous) = (Vec::<DayRows>::new(), None);
    for row in 0..table.rows() {
        let time = dates::of_cell(table.cell(column, row)).filter(|time| Some(*time) > previous)?;
        let minute = minute_of_day(time);
        previous = Some(time);
        match days.last_mut() {
            Some(day) if day.date == time.date() => {
                day.is_unbroken &= Some(minute - day.minutes.1) == length;
                (day.rows.end, day.minutes.1) = (row + 1, minute);
            }
            _ => days.push(DayRows {
                date: time.date(),
                rows: row..row + 1,
                minutes: (minute, minute),
                opens_on_time: true,
                closes_on_time: true,
                is_unbroken: true,
            }),
        }
    }
    for (day, length) in days.iter_mut().filter_map(|day| Some((day, length?))) {
        let (open, close) = session(query, calendar.day(day.date));
        (day.opens_on_time, day.closes_on_time) =
            (day.minutes.0 <= open, day.minutes.1.saturating_add(length) >= close);
    }
    Some(days)
}
