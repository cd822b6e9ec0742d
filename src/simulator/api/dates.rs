//! The vendor's many ways to write a date, and the window that `from`, `to`, `date` and `countback`
//! describe. All of it is New York time unless the text has an offset.

use jiff::civil::{Date, DateTime, Time, date};
use jiff::{SignedDuration, Span, Timestamp};

use super::query::split_count;
use super::{DataRequest, OrRefusal};
use crate::api::marketdata::calendar::Calendar;
use crate::clock::Moment;
use crate::simulator::market::session::{Hours, TradingSession, add_days, date_of, midnight};

/// Smaller numbers are spreadsheet serials, and larger ones Unix seconds.
const LARGEST_SERIAL: f64 = 200_000.0;

#[derive(Clone, Copy)]
pub enum DateParameter {
    Day(Date),
    Second(i64),
}

impl DateParameter {
    pub fn date(self) -> Date {
        match self {
            Self::Day(date) => date,
            Self::Second(second) => date_of(second),
        }
    }

    pub fn first_second(self) -> i64 {
        match self {
            Self::Day(date) => midnight(date),
            Self::Second(second) => second,
        }
    }

    pub fn last_second(self) -> i64 {
        match self {
            Self::Day(date) => midnight(add_days(date, 1)) - 1,
            Self::Second(second) => second,
        }
    }
}

/// The rows to send: the latest `count` from `first` to `last`, in Unix seconds, both included.
#[derive(Clone, Copy)]
pub struct TimeRange {
    pub first: Option<i64>,
    pub last: i64,
    pub count: usize,
}

impl TimeRange {
    /// Picks from rows that come latest first, and returns them oldest first.
    pub fn pick<T>(self, rows: impl Iterator<Item = T>, time: impl Fn(&T) -> i64) -> Vec<T> {
        let mut rows: Vec<T> = rows
            .skip_while(|row| time(row) > self.last)
            .take_while(|row| self.first.is_none_or(|first| time(row) >= first))
            .take(self.count)
            .collect();
        rows.reverse();
        rows
    }

    /// For rows stamped at midnight, which a `from` later that day should not leave out.
    pub fn in_whole_days(self) -> Self {
        Self { first: self.first.map(|first| midnight(date_of(first))), ..self }
    }
}

impl DataRequest<'_> {
    pub(super) fn when(&self, name: &str) -> OrRefusal<Option<DateParameter>> {
        self.query.read(name, |text| parse(text, self.now, &self.world.calendar))
    }

    /// `usual_count` applies when nothing says where the window starts.
    pub(super) fn window(&self, usual_count: usize) -> OrRefusal<TimeRange> {
        let (from, to) = match self.when("date")? {
            Some(when) => {
                (Some(DateParameter::Day(when.date())), Some(DateParameter::Day(when.date())))
            }
            None => (self.when("from")?, self.when("to")?),
        };
        let last = to.map_or(self.now.seconds(), DateParameter::last_second);
        Ok(match (from, self.query.number("countback")?) {
            (Some(from), _) => {
                TimeRange { first: Some(from.first_second()), last, count: usize::MAX }
            }
            // `countback` leaves `to` itself out.
            (None, Some(count)) => {
                TimeRange { first: None, last: to.map_or(last, |to| to.first_second() - 1), count }
            }
            (None, None) => TimeRange { first: None, last, count: usual_count },
        })
    }
}

pub fn parse(text: &str, now: Moment, calendar: &Calendar) -> Option<DateParameter> {
    let text = text.trim();
    let when = numeric(text)
        .or_else(|| iso(text))
        .or_else(|| american(text))
        .or_else(|| relative(&text.to_ascii_lowercase(), now, calendar))?;
    (1900..2200).contains(&when.date().year()).then_some(when)
}

fn local(time: DateTime) -> DateParameter {
    DateParameter::Second(Moment::from_new_york(time).seconds())
}

fn numeric(text: &str) -> Option<DateParameter> {
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite() && *number >= 0.0)?;
    if number > LARGEST_SERIAL {
        return Some(DateParameter::Second(number as i64));
    }
    let day = add_days(date(1899, 12, 30), number as i64);
    let time = SignedDuration::from_secs((number.fract() * 86_400.0).round() as i64);
    Some(if time.is_zero() {
        DateParameter::Day(day)
    } else {
        local(DateTime::from(day).saturating_add(time))
    })
}

fn iso(text: &str) -> Option<DateParameter> {
    if text.len() <= "2020-12-30".len() {
        return text.parse().ok().map(DateParameter::Day);
    }
    // The vendor's own timestamps have a space before the offset.
    let text = text.replace(" -", "-").replace(" +", "+");
    let with_offset = text.parse::<Timestamp>().map(|time| DateParameter::Second(time.as_second()));
    with_offset.ok().or_else(|| text.parse().ok().map(local))
}

/// `12/30/2020` or `12/30/20`, with an optional `4:00 PM` or `16:00:00`.
fn american(text: &str) -> Option<DateParameter> {
    let (day, time) = text.split_once(' ').unwrap_or((text, ""));
    let [month, day, year] = day.split('/').collect::<Vec<_>>()[..] else { return None };
    let century = if year.len() == 2 { 2000 } else { 0 };
    let year = year.parse::<i16>().ok()? + century;
    let day = Date::new(year, month.parse().ok()?, day.parse().ok()?).ok()?;
    if time.is_empty() {
        return Some(DateParameter::Day(day));
    }
    let time = time.to_ascii_lowercase();
    let digits = time.trim_end_matches(['a', 'p', 'm']);
    let mut parts = digits.trim().split(':').map(|part| part.parse::<i8>().ok());
    let hour = match (parts.next()??, time.strip_prefix(digits)?) {
        (hour, "") => hour,
        (hour @ 1..=12, "am") => hour % 12,
        (hour @ 1..=12, "pm") => hour % 12 + 12,
        _ => return None,
    };
    let (minute, second) = (parts.next().unwrap_or(Some(0))?, parts.next().unwrap_or(Some(0))?);
    Some(local(day.to_datetime(Time::new(hour, minute, second, 0).ok()?)))
}

fn relative(text: &str, now: Moment, calendar: &Calendar) -> Option<DateParameter> {
    let today = date_of(now.seconds());
    match text {
        "now" => Some(DateParameter::Second(now.seconds())),
        "today" => Some(DateParameter::Day(today)),
        "yesterday" => Some(DateParameter::Day(add_days(today, -1))),
        "tomorrow" => Some(DateParameter::Day(add_days(today, 1))),
        "last session" => TradingSession::back_from(calendar, today, Hours::Regular)
            .find(|session| session.close <= now.seconds())
            .map(|session| DateParameter::Day(session.date)),
        _ => offset(text, now),
    }
}

/// `-3 days`, `3 days ago` or `+2 weeks`.
fn offset(text: &str, now: Moment) -> Option<DateParameter> {
    let (sign, text) = match text.strip_prefix('-').or_else(|| text.strip_suffix(" ago")) {
        Some(text) => (-1, text),
        None => (1, text.trim_start_matches('+')),
    };
    let (count, unit) = split_count(text);
    let count = sign * i64::from(count.parse::<u32>().ok()?);
    let span = match unit.trim().trim_end_matches('s') {
        "minute" => return Some(DateParameter::Second(now.seconds() + count * 60)),
        "hour" => return Some(DateParameter::Second(now.seconds() + count * 3600)),
        "day" => Span::new().try_days(count),
        "week" => Span::new().try_weeks(count),
        "month" => Span::new().try_months(count),
        "year" => Span::new().try_years(count),
        _ => return None,
    };
    date_of(now.seconds()).checked_add(span.ok()?).ok().map(DateParameter::Day)
}
