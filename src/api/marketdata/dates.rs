//! Dates as requests give them and as rows carry them. All are New York time.

use std::time::Duration;

use jiff::civil::{Date, DateTime, Time, date};
use jiff::{Span, Timestamp};

use crate::clock::Moment;

const SPREADSHEET_EPOCH: DateTime = date(1899, 12, 30).at(0, 0, 0, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    Day(Date),
    At(DateTime),
    /// Counted from now, or not a form we know. Either way it is never history.
    Relative,
}

impl When {
    pub fn parse(text: &str) -> Self {
        Self::absolute(text)
            .filter(|when| when.date().is_some_and(|day| (1900..2200).contains(&day.year())))
            .unwrap_or(Self::Relative)
    }

    pub fn date(self) -> Option<Date> {
        match self {
            Self::Day(day) => Some(day),
            Self::At(time) => Some(time.date()),
            Self::Relative => None,
        }
    }

    fn absolute(text: &str) -> Option<Self> {
        if text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
            return Self::numeric(text);
        }
        if text.contains('/') {
            let day = Date::strptime("%m/%d/%Y", text).map(Self::Day);
            return day
                .or_else(|_| DateTime::strptime("%m/%d/%Y %I:%M %p", text).map(Self::At))
                .ok();
        }
        if text.as_bytes().get(4) != Some(&b'-') {
            return None;
        }
        if text.len() == 10 {
            return text.parse().ok().map(Self::Day);
        }
        // Rows put a space before the offset, and a `+` in a URL arrives as one.
        let zoned = text
            .replace(" -", "-")
            .replace(" +", "+")
            .parse::<Timestamp>()
            .map(|time| Moment::from(time).new_york());
        zoned.or_else(|_| text.parse()).ok().map(Self::At)
    }

    /// Five digits are a spreadsheet's days, and nine or ten are unix seconds. Others are unclear.
    fn numeric(text: &str) -> Option<Self> {
        match text.split_once('.').map_or(text, |(whole, _)| whole).len() {
            9 | 10 => Some(Self::At(Moment::from_seconds(text.parse().ok()?).new_york())),
            5 => {
                let minutes = (text.parse::<f64>().ok()? * 1440.0).round() as u64;
                let time = SPREADSHEET_EPOCH.saturating_add(Duration::from_secs(minutes * 60));
                Some(if text.contains('.') { Self::At(time) } else { Self::Day(time.date()) })
            }
            _ => None,
        }
    }
}

/// A time as `dateformat=spreadsheet` has it.
pub fn serial(at: Moment) -> String {
    format!("{:.5}", at.new_york().duration_since(SPREADSHEET_EPOCH).as_secs_f64() / 86_400.0)
}

/// The time in a cell, in any `dateformat`.
pub fn of_cell(cell: &str) -> Option<DateTime> {
    match When::absolute(cell.trim_matches('"'))? {
        When::Day(day) => Some(day.to_datetime(Time::MIN)),
        When::At(time) => Some(time),
        When::Relative => None,
    }
}

pub fn minute_of_day(time: DateTime) -> u16 {
    u16::from(time.hour().unsigned_abs()) * 60 + u16::from(time.minute().unsigned_abs())
}

/// Days since 1970-01-01.
pub fn day_number(day: Date) -> i32 {
    (day.duration_since(jiff::civil::date(1970, 1, 1)).as_hours() / 24) as i32
}

pub fn add_days(day: Date, days: i32) -> Date {
    Span::new().try_days(days).map_or(day, |span| day.saturating_add(span))
}

/// At most how many days back a relative date lies. Good enough for a price, never for an answer.
pub fn days_back(text: &str) -> Option<i32> {
    let text = text.to_ascii_lowercase();
    match text.as_str() {
        "now" | "today" => return Some(0),
        "yesterday" => return Some(1),
        "last session" => return Some(4),
        _ => {}
    }
    let mut words = text.split_whitespace();
    let count = i32::from(words.next()?.trim_start_matches('-').parse::<u16>().ok()?);
    match words.next()?.trim_end_matches('s') {
        "minute" => Some(count / 1440 + 1),
        "hour" => Some(count / 24 + 1),
        "day" => Some(count),
        "week" => Some(count * 7),
        "month" => Some(count * 31),
        "year" => Some(count * 366),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_documented_form() {
        let bell = When::At(date(2020, 12, 30).at(16, 0, 0, 0));
        for text in [
            "2020-12-30 16:00:00",
            "2020-12-30T21:00:00Z",
            "2020-12-30 16:00:00 -05:00",
            "12/30/2020 4:00 PM",
            "1609362000",
            "44195.66667",
        ] {
            assert_eq!(When::parse(text), bell, "{text}");
        }
        for text in ["2020-12-30", "12/30/2020", "44195"] {
            assert_eq!(When::parse(text), When::Day(date(2020, 12, 30)), "{text}");
        }
        for text in [
            "today",
            "-3 days",
            "3 days ago",
            "2020",
            "20201230",
            "12/30/20",
            "2020-02-30",
            "",
            ".",
        ] {
            assert_eq!(When::parse(text), When::Relative, "{text}");
        }
    }
}
