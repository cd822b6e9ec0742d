//! What a request costs. The upstream's `consumed` header is the only authority on a bill: these
//! figures reserve credits beforehand, and say what a hit saved.

use jiff::civil::Date;

use super::calendar::{Calendar, Day, EXTENDED_OPEN, OPEN};
use super::dates::{When, add_days, days_back};
use super::endpoint::Endpoint;
use super::query::{Query, is_cached};

pub const BARS_PER_CREDIT: usize = 1000;

/// A snapshot is every listed stock.
const WHOLE_MARKET: i64 = 10_000;
const LARGEST_PAST_CHAIN: i64 = 25;
pub const QUOTE_COLUMNS: [&str; 4] = ["bid", "ask", "mid", "last"];

/// At most this much, or `None` for a chain, whose size only the upstream knows.
pub fn estimate(query: &Query, today: Date, calendar: &Calendar) -> Option<i64> {
    if query.endpoint.is_utility() {
        return Some(0);
    }
    Some(match query.endpoint {
        _ if query.modes().all(is_cached)
            && query.is_cached_mode()
            && query.endpoint != Endpoint::Candles =>
        {
            1
        }
        Endpoint::Chain if is_billed_by_contract(query) => return None,
        // Listing a past chain costs as much as the chain, so there is no pricing it.
        Endpoint::Chain
            if query.has_any(&["date"])
                && (query.has_any(&["from", "to", "month", "year"])
                    || query
                        .get("expiration")
                        .is_some_and(|it| it.eq_ignore_ascii_case("all"))) =>
        {
            LARGEST_PAST_CHAIN
        }
        Endpoint::Candles => for_bars(most_bars(query, today, calendar)),
        Endpoint::BulkCandles | Endpoint::BulkQuotes
            if query.get("snapshot").is_some_and(|on| on != "false") =>
        {
            WHOLE_MARKET
        }
        _ => query.get("symbols").map_or(1, |list| {
            list.replace("%2C", ",").replace("%2c", ",").split(',').count() as i64
        }),
    })
}

/// What the upstream would bill for an answer of this many rows.
pub fn for_rows(query: &Query, rows: usize) -> i64 {
    match query.endpoint {
        Endpoint::Chain if !is_billed_by_contract(query) && !query.has_any(&["date"]) => 1,
        Endpoint::Chain if is_billed_by_contract(query) => rows as i64,
        Endpoint::Chain | Endpoint::Candles | Endpoint::OptionQuotes => for_bars(rows),
        _ if query.has_any(&["symbols"]) => rows as i64,
        _ => 1,
    }
}

pub fn for_bars(bars: usize) -> i64 {
    bars.div_ceil(BARS_PER_CREDIT).max(1) as i64
}

fn is_billed_by_contract(query: &Query) -> bool {
    let asks_quotes = |columns: &str| {
        columns.contains(['-', '%'])
            || columns
                .split(',')
                .any(|name| QUOTE_COLUMNS.contains(&name.trim().to_ascii_lowercase().as_str()))
    };
    query.get("date").is_none_or(str::is_empty)
        && query.get("columns").is_none_or(|columns| columns.is_empty() || asks_quotes(columns))
}

/// The first minute and the end of the bars that `query` asks for on such a day.
pub fn session(query: &Query, day: Day) -> (u16, u16) {
    if query.is_on("extended") {
        (EXTENDED_OPEN, day.extended_close())
    } else {
        (OPEN, day.close())
    }
}

pub fn bars_per_day(query: &Query, day: Day) -> usize {
    let (open, close) = session(query, day);
    query
        .route()
        .resolution
        .and_then(|resolution| resolution.minutes())
        .map_or(1, |minutes| usize::from((close - open).div_ceil(minutes)))
}

fn most_bars(query: &Query, today: Date, calendar: &Calendar) -> usize {
    const LONGEST_INTRADAY: i32 = 366;
    const LONGEST: i32 = 366 * 70;
    let (full_day, half_day) = (bars_per_day(query, Day::Full), bars_per_day(query, Day::Half));
    let longest = if full_day > 1 { LONGEST_INTRADAY } else { LONGEST };
    if let Some(count) = query.get("countback").and_then(|count| count.parse::<usize>().ok()) {
        return count.min(full_day * longest as usize);
    }
    let Some(from) = query.get("from") else { return full_day };
    let absolute = |text: &str| {
        When::parse(&percent_encoding::percent_decode_str(text).decode_utf8_lossy()).date()
    };
    let last = query.get("to").and_then(absolute).map_or(today, |to| to.min(today));
    let earliest = add_days(last, -longest);
    let first = absolute(from)
        .or_else(|| Some(add_days(last, -days_back(from)?)))
        .map_or(earliest, |first| first.max(earliest));
    let bars = calendar
        .days_between(first, last)
        .map(|date| if calendar.day(date) == Day::Half { half_day } else { full_day });
    bars.sum::<usize>()
        / query
            .route()
            .resolution
            .map_or(1, |resolution| (resolution.overhang() as usize / 5).max(1))
}
