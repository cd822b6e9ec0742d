//! How each provider is asked, and how its answer is read.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use jiff::Timestamp;
use serde_json::Value;

use super::quote::{ProviderResult, Quote, count, epoch_seconds, price};
use crate::api::marketdata::calendar::{Calendar, OPEN};
use crate::api::marketdata::dates::minute_of_day;
use crate::clock::Moment;
use crate::config::{ProviderSettings, Vendor};

/// Only Alpaca has a secret beside its key.
pub const SECRET_HEADER: HeaderName = HeaderName::from_static("apca-api-secret-key");

pub fn headers(vendor: Vendor) -> HeaderMap {
    let agent = concat!("Mozilla/5.0 (compatible; rationd/", env!("CARGO_PKG_VERSION"), ")");
    HeaderMap::from_iter(
        (vendor == Vendor::Yahoo).then_some((header::USER_AGENT, HeaderValue::from_static(agent))),
    )
}

pub fn symbols_per_call(vendor: Vendor) -> usize {
    if vendor == Vendor::Alpaca { 200 } else { 1 }
}

/// Symbols are letters, digits and a dot, so they need no escaping.
pub fn quote_target(provider: &ProviderSettings, symbols: &[String]) -> String {
    let symbols = symbols.join(",");
    match provider.vendor {
        Vendor::Alpaca => format!("/v2/stocks/snapshots?symbols={symbols}&feed={}", provider.feed),
        Vendor::Finnhub => format!("/api/v1/quote?symbol={symbols}"),
        Vendor::Yahoo => format!(
            "/v8/finance/chart/{}?range=1d&interval=1m&includePrePost=true",
            symbols.replace('.', "-")
        ),
        Vendor::Polygon => format!("/v2/aggs/ticker/{symbols}/prev"),
    }
}

pub fn name_target(provider: &ProviderSettings, symbol: &str) -> Option<String> {
    match provider.vendor {
        Vendor::Alpaca => None,
        Vendor::Finnhub => Some(format!("/api/v1/stock/profile2?symbol={symbol}")),
        Vendor::Yahoo => Some(quote_target(provider, &[symbol.to_owned()])),
        Vendor::Polygon => Some(format!("/v3/reference/tickers/{symbol}")),
    }
}

pub fn read_status(vendor: Vendor, status: u16, body: Option<Value>) -> ProviderResult<Value> {
    match (status, vendor, body) {
        (200, _, Some(body)) => ProviderResult::Some(body),
        (400, Vendor::Alpaca, Some(body)) if body["message"].is_string() => {
            ProviderResult::Some(body)
        }
        // The others have no symbol in their path, so a 404 from them is a fault.
        (404, Vendor::Yahoo | Vendor::Polygon, _) => ProviderResult::Nothing,
        // A 403 from these two is about what the plan covers.
        (403, Vendor::Finnhub | Vendor::Polygon, _) => ProviderResult::Nothing,
        _ => ProviderResult::Garbled,
    }
}

/// Alpaca fails a whole list for one symbol that it cannot parse, and names it.
pub fn refused_symbol(body: &Value) -> Option<&str> {
    Some(body["message"].as_str()?.rsplit_once("invalid symbol: ")?.1.trim())
}

pub fn read_name(vendor: Vendor, body: &Value) -> Option<String> {
    let meta = &body["chart"]["result"][0]["meta"];
    let name = match vendor {
        Vendor::Alpaca | Vendor::Finnhub => body["name"].as_str(),
        Vendor::Yahoo => meta["longName"].as_str().or(meta["shortName"].as_str()),
        Vendor::Polygon => body["results"]["name"].as_str(),
    };
    name.map(|name| name.trim().chars().take(200).collect())
        .filter(|name: &String| !name.is_empty())
}

pub fn read_quote(
    provider: &ProviderSettings,
    body: &Value,
    symbol: &str,
    extended: bool,
    calendar: &Calendar,
) -> ProviderResult<Quote> {
    match provider.vendor {
        _ if !body.is_object() => ProviderResult::Garbled,
        Vendor::Alpaca => alpaca(body, symbol, provider.feed, extended, calendar),
        Vendor::Finnhub => finnhub(body),
        Vendor::Yahoo => yahoo(body, symbol, extended, calendar),
        Vendor::Polygon => polygon(body, symbol),
    }
}

fn is_regular_hours(at: Moment, calendar: &Calendar) -> bool {
    let time = at.new_york();
    (OPEN..calendar.day(time.date()).close()).contains(&minute_of_day(time))
}

fn finnhub(body: &Value) -> ProviderResult<Quote> {
    if !body["c"].is_number() {
        return ProviderResult::Garbled;
    }
    Quote {
        last: price(&body["c"]),
        regular_price: price(&body["c"]),
        previous_close: price(&body["pc"]),
        updated: epoch_seconds(&body["t"]),
        ..Quote::default()
    }
    .checked()
}

fn polygon(body: &Value, symbol: &str) -> ProviderResult<Quote> {
    let is_an_answer = match body["status"].as_str() {
        Some(status) => matches!(status, "OK" | "DELAYED"),
        None => body["results"].is_array(),
    };
    if !is_an_answer || body["error"].is_string() {
        return ProviderResult::Garbled;
    }
    let bar = &body["results"][0];
    if bar["T"].as_str().is_some_and(|ticker| ticker != symbol) {
        return ProviderResult::Garbled;
    }
    let updated = Moment(bar["t"].as_f64().unwrap_or_default() as i64);
    Quote { last: price(&bar["c"]), volume: count(&bar["v"]), updated, ..Quote::default() }
        .checked()
}

fn yahoo(body: &Value, symbol: &str, extended: bool, calendar: &Calendar) -> ProviderResult<Quote> {
    let chart = &body["chart"]["result"][0];
    let meta = &chart["meta"];
    if body["chart"]["error"]["code"] == "Not Found" {
        return ProviderResult::Nothing;
    }
    if !meta.is_object()
        || meta["symbol"].as_str().is_some_and(|named| named.replace('-', ".") != symbol)
    {
        return ProviderResult::Garbled;
    }
    // `chartPreviousClose` precedes the range that was asked for, so it is never the base.
    let regular = Quote {
        last: price(&meta["regularMarketPrice"]),
        regular_price: price(&meta["regularMarketPrice"]),
        previous_close: price(&meta["previousClose"]),
        volume: count(&meta["regularMarketVolume"]),
        updated: epoch_seconds(&meta["regularMarketTime"]),
        ..Quote::default()
    };
    let (times, closes) =
        (chart["timestamp"].as_array(), chart["indicators"]["quote"][0]["close"].as_array());
    let bars = times.into_iter().flatten().zip(closes.into_iter().flatten());
    let latest = bars
        .filter_map(|(time, close)| Some((epoch_seconds(time), without_float_noise(price(close)?))))
        .last();
    match latest
        .filter(|(at, _)| extended && *at > regular.updated && !is_regular_hours(*at, calendar))
    {
        None => regular,
        Some((updated, last)) if updated.new_york().date() == regular.updated.new_york().date() => {
            Quote { last: Some(last), updated, ..regular }
        }
        // Before the open, the regular figures are yesterday's, and `previousClose` is two days old.
        Some((updated, last)) => {
            Quote { last: Some(last), updated, previous_close: regular.last, ..Quote::default() }
        }
    }
    .checked()
}

/// Yahoo's bars are 32-bit floats written out in full, such as 751.4600219726562 for 751.46.
fn without_float_noise(price: f64) -> f64 {
    let narrow = price as f32;
    let shortest = narrow.to_string().parse().ok();
    shortest.filter(|_| (f64::from(narrow) - price).abs() < 1e-8).unwrap_or(price)
}

fn alpaca(
    body: &Value,
    symbol: &str,
    feed: &str,
    extended: bool,
    calendar: &Calendar,
) -> ProviderResult<Quote> {
    // Any other object would pass for a list with every symbol left out.
    let is_snapshot = |(key, value): (&String, &Value)| {
        !key.contains(char::is_lowercase) && (value.is_object() || value.is_null())
    };
    if !body.as_object().into_iter().flatten().all(is_snapshot) {
        return ProviderResult::Garbled;
    }
    let time = |part: &Value| {
        part["t"].as_str().and_then(|text| text.parse::<Timestamp>().ok()).map(Moment::from)
    };
    let day = |at: Moment| at.new_york().date();
    let [trade, sides, bar, bar_before] =
        ["latestTrade", "latestQuote", "dailyBar", "prevDailyBar"].map(|part| &body[symbol][part]);
    let traded = time(trade).zip(price(&trade["p"]));
    let mut quote = Quote {
        last: traded.map(|(_, last)| last),
        updated: traded.map(|(at, _)| at).unwrap_or_default(),
        ..Quote::default()
    };
    if let Some(quoted) = time(sides).filter(|at| day(*at) >= day(quote.updated)) {
        let side = |price_key: &str, size_key: &str| {
            Some((price(&sides[price_key])?, count(&sides[size_key])))
        };
        (quote.bid, quote.ask) = (side("bp", "bs"), side("ap", "as"));
        // The time is that of whichever the price comes from.
        if (Quote { last: None, ..quote.clone() }).mid().is_some() {
            quote.updated = quote.updated.max(quoted);
        }
    }
    // One exchange's volume and close are not the market's.
    let is_whole_market = feed != "iex";
    if !extended && !is_regular_hours(quote.updated, calendar) {
        if !is_whole_market {
            return ProviderResult::Nothing;
        }
        let close = time(bar)
            .map(day)
            .map(|date| Moment::at_minute(date, calendar.day(date).close()))
            .filter(|close| *close <= quote.updated);
        quote = Quote {
            last: price(&bar["c"]),
            updated: close.unwrap_or_default(),
            ..Quote::default()
        };
    }
    // Before the open, the daily bar is still yesterday's.
    let is_todays = time(bar).is_none_or(|at| day(at) >= day(quote.updated));
    quote.previous_close = price(&if is_todays { bar_before } else { bar }["c"]);

    quote.volume = count(&bar["v"]).filter(|_| is_todays && is_whole_market);
    quote.regular_price = price(&bar["c"]).filter(|_| is_todays && is_whole_market);
    quote.checked()
}
