//! Which cache entries hold the same data in another form, and so are out of date after a refresh.
//!
//! A group ignores format, columns and filters. A series has one group for each period, and one for
//! all of its responses that are stored whole.

use super::calendar::Calendar;
use super::dates::When;
use super::endpoint::Endpoint;
use super::period::Period;
use super::query::Query;
use super::table::Table;
use super::window::{Window, by_day};
use crate::api::{Group, StoredResponse};
use crate::clock::Moment;

pub const INDEX_SUFFIX: &str = "#index";

pub fn group_of(key: &str) -> Group {
    let query =
        Query::from_key(key).filter(has_market_data).filter(|_| !key.ends_with(INDEX_SUFFIX));
    let Some(query) = query else { return Group::of(&[key]) };
    let (subject, suffix) = (query.route().subject, key.split_once('#').unwrap_or_default().1);
    // A list's row has its symbol after the request that it belongs to.
    if subject.is_empty() { group(&query, suffix, "") } else { group(&query, subject, suffix) }
}

/// The groups that may hold older copies of the rows in `response`.
pub fn refreshed_by(
    query: &Query,
    response: &StoredResponse,
    now: Moment,
    calendar: &Calendar,
) -> Vec<Group> {
    if !has_market_data(query) {
        return vec![group_of(query.key())];
    }
    let route = query.route();
    // The empty symbol stands for the lists that are stored whole.
    let whole_lists = query.endpoint.takes("symbols").then_some("");
    let symbols = query.symbols().chain([route.subject]).chain(whole_lists);
    let mut groups = Vec::from_iter(symbols.map(|symbol| group(query, symbol, "")));
    let days_with_bars = || {
        let days =
            by_day(query, &Table::decode(response.content_type(), &response.body)?, calendar)?;
        Some((days.first()?.date, days.last()?.date))
    };
    if let Some(resolution) =
        route.resolution.filter(|it| it.overhang() == 0 && query.endpoint == Endpoint::Candles)
        && let Some((first, last)) = Window::of(query, now.new_york().date())
            .map(|it| (it.first, it.last))
            .or_else(days_with_bars)
    {
        groups.extend(
            Period::covering(first, last, resolution)
                .map(|period| group(query, route.subject, &period.to_string())),
        );
    }
    groups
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
    Group::of(&[
        query.account(),
        endpoint.label(),
        &resolution,
        &symbol.to_ascii_uppercase(),
        &date,
        period,
    ])
}
