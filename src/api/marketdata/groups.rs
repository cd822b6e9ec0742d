//! Which cache entries hold the same data in another form, and so are out of date after a refresh.
//!
//! A group ignores format, columns and filters. A series has one group for each period, and one for
//! all of its responses that are stored whole.

use jiff::civil::Date;

use super::dates::{When, add_days, days_back};
use super::endpoint::{Endpoint, is_symbol};
use super::period::Period;
use super::query::Query;

use crate::api::{Group, StoredResponse};
use crate::clock::Moment;
use crate::secret::fingerprint;

/// In days. No series is longer.
const LONGEST: i32 = 366 * 70;

pub const INDEX_SUFFIX: &str = "#index";

pub fn group_of(key: &str) -> Group {
    let query =
        Query::from_key(key).filter(has_market_data).filter(|_| !key.ends_with(INDEX_SUFFIX));
    let Some(query) = query else { return Group::of(&[&fingerprint(&[key.as_bytes()])]) };
    let (subject, suffix) = (query.route().subject, key.split_once('#').unwrap_or_default().1);
    // A list's row has its symbol after the request that it belongs to.
    if subject.is_empty() { group(&query, suffix, "") } else { group(&query, subject, suffix) }
}

/// The groups that may hold older copies of the rows in `response`.
pub fn refreshed_by(query: &Query, response: &StoredResponse, now: Moment) -> Vec<Group> {
    if !has_market_data(query) {
        return vec![group_of(query.key())];
    }
    let route = query.route();
    // The empty symbol stands for the lists that are stored whole.
    let whole_lists = query.endpoint.takes("symbols").then_some("");
    let symbols = query.symbols().chain([route.subject]).chain(whole_lists);
    let mut groups = Vec::from_iter(symbols.map(|symbol| group(query, symbol, "")));
    if let Some(resolution) =
        route.resolution.filter(|it| it.overhang() == 0 && query.endpoint == Endpoint::Candles)
    {
        let (first, last) = widest_window(query, response.rows.unwrap_or(0), now.new_york().date());
        let periods = Period::covering(first, last, resolution);
        groups.extend(periods.map(|period| group(query, route.subject, &period.to_string())));
    }
    groups
}

/// Days that surely include all of a response's `bars`, whatever columns it has.
fn widest_window(query: &Query, bars: usize, today: Date) -> (Date, Date) {
    let day = |name| When::parse(query.get(name)?).date();
    let last = day("date").or(day("to")).map_or(today, |last| last.min(today));
    let relative = ["date", "from", "to"]
        .into_iter()
        .filter_map(|name| query.get(name))
        .filter(|text| When::parse(text) == When::Relative);
    // A thinly traded symbol may have one bar in several days, and an unknown form may lie far back.
    let days_for_count =
        i32::try_from(bars.saturating_mul(3)).unwrap_or(LONGEST).saturating_add(10);
    let back = relative
        .map(|text| days_back(text).unwrap_or(LONGEST))
        .fold(days_for_count, i32::saturating_add);
    let first = day("date").or(day("from")).filter(|_| !query.has_any(&["countback"]));
    (first.unwrap_or(add_days(last, -back.min(LONGEST))).max(add_days(last, -LONGEST)), last)
}

fn has_market_data(query: &Query) -> bool {
    !query.endpoint.is_utility() && query.endpoint != Endpoint::Other
}

fn group(query: &Query, symbol: &str, period: &str) -> Group {
    let endpoint =
        if query.endpoint == Endpoint::BulkQuotes { Endpoint::Quotes } else { query.endpoint };
    let resolution = query.route().resolution.map(|it| it.to_string()).unwrap_or_default();
    // For these, `date` picks a snapshot that has no row in common with another day's.
    let is_snapshot = matches!(endpoint, Endpoint::Chain | Endpoint::BulkCandles);
    let date = query.get("date").filter(|_| is_snapshot).map(|text| When::parse(text).date());
    let date = date.flatten().map(|date| date.to_string()).unwrap_or_default();
    // A path that is not understood may hold a secret.
    let symbol = if symbol.is_empty() || is_symbol(symbol) {
        symbol.to_ascii_uppercase()
    } else {
        fingerprint(&[symbol.as_bytes()])
    };
    Group::of(&[query.account(), endpoint.label(), &resolution, &symbol, &date, period])
}
