//! What an answer costs. The upstream's `consumed` header is the only authority on a bill: these
//! figures say what a hit saved. [`super::price`] has what a request may cost beforehand.

use super::calendar::{Day, EXTENDED_OPEN, OPEN};
use super::endpoint::Endpoint;
use super::query::Query;

pub const BARS_PER_CREDIT: usize = 1000;
pub const QUOTE_COLUMNS: [&str; 4] = ["bid", "ask", "mid", "last"];

/// What the upstream would bill for an answer of this many rows.
pub fn for_rows(query: &Query, rows: usize) -> i64 {
    let endpoint = query.endpoint;
    let has_prices = query
        .get("columns")
        .is_none_or(|all| !all.split(',').all(|it| is_unpriced_column(endpoint, it)));
    let billed_rows =
        rows.saturating_sub(query.symbols().filter(|symbol| is_free(symbol)).count()) as i64;
    match endpoint {
        _ if is_about_free_symbol(query.path(), query.route().underlying()) => 0,
        Endpoint::Chain if query.has_any(&["date"]) => for_bars(rows),
        Endpoint::Chain | Endpoint::Quotes | Endpoint::BulkQuotes if !has_prices => {
            billed_rows.min(1)
        }
        Endpoint::Candles | Endpoint::OptionQuotes => for_bars(rows),
        _ if endpoint == Endpoint::Chain || query.has_any(&["symbols"]) => billed_rows,
        _ => 1,
    }
}

/// Of the free symbols, only AAPL has free options.
pub fn is_about_free_symbol(path: &str, underlying: &str) -> bool {
    if path.contains("/options/") { underlying == "AAPL" } else { is_free(underlying) }
}

/// The vendor's trial symbols.
pub fn is_free(symbol: &str) -> bool {
    matches!(symbol, "AAPL" | "VIX" | "VFINX")
}

/// Whether a column is surely not one that makes each row cost a credit. An alias may be one.
pub fn is_unpriced_column(endpoint: Endpoint, name: &str) -> bool {
    name == "s" || (endpoint.columns().contains(&name) && !QUOTE_COLUMNS.contains(&name))
}

pub fn for_bars(bars: usize) -> i64 {
    bars.div_ceil(BARS_PER_CREDIT).max(1) as i64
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
