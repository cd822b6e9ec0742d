//! The most that a request can cost, however it is spelt. Guards rely on this.
//!
//! The upstream may read a strange spelling in either way. So a parameter lowers the price only if
//! it is surely understood, and raises it if it possibly is.

use std::borrow::Cow;

use jiff::civil::Date;
use percent_encoding::percent_decode_str;

use super::calendar::{Calendar, Day, OPEN};
use super::cost::{for_bars, is_about_free_symbol, is_free, is_unpriced_column};
use super::dates::{When, add_days, days_back};
use super::endpoint::{Endpoint, Route};
use super::hours::Instrument;
use super::query::{Query, is_cached};

/// A snapshot is every listed stock.
const WHOLE_MARKET: i64 = 15_000;
/// The longest windows, in days.
const LONGEST_INTRADAY: i32 = 366;
const LONGEST: i32 = 366 * 70;
const MINUTES_IN_A_DAY: usize = 24 * 60;
/// The largest chains have about 25,000 contracts.
const MOST_CONTRACTS: i64 = 40_000;
const MOST_EXPIRATIONS: i64 = 80;
/// For one expiration of a stock, and of an index.
const MOST_STRIKES: [i64; 2] = [600, 1500];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Price {
    AtMost(i64),
    /// A chain with at most this many contracts, each billed. Listing them costs one credit.
    ByContract(i64),
    /// An endpoint that is not known.
    Unknown,
}

impl Price {
    pub fn of(query: &Query, today: Date, calendar: &Calendar) -> Self {
        let (path, parameters) = (usual_spelling(query.path()), Spellings::of(query));
        let route = Route::of(&path);
        let is_vendor_cached = parameters.is_vendor_cached();
        let has_prices = parameters
            .surely("columns")
            .is_none_or(|all| !all.split(',').all(|it| is_unpriced_column(route.endpoint, it)));
        Self::AtMost(match route.endpoint {
            Endpoint::Other => return Self::Unknown,
            Endpoint::User | Endpoint::Status | Endpoint::Headers => 0,
            _ if route.regular
                && is_about_free_symbol(&path, route.underlying())
                && !parameters.has("symbols") =>
            {
                0
            }
            Endpoint::Quotes | Endpoint::BulkQuotes if is_vendor_cached || !has_prices => {
                parameters.billed_symbols().min(1)
            }
            Endpoint::Quotes | Endpoint::BulkQuotes | Endpoint::Prices | Endpoint::BulkCandles => {
                parameters.billed_symbols().max(i64::from(!route.subject.is_empty()))
            }
            Endpoint::Candles => for_bars(most_bars(&route, &parameters, today, calendar)),
            Endpoint::Chain => {
                let (contracts, date) = (
                    most_contracts(&route, &parameters),
                    parameters.surely("date").and_then(day_of),
                );
                match date.filter(|date| *date < today) {
                    Some(_) => for_bars(contracts as usize),
                    None if has_prices && !is_vendor_cached => return Self::ByContract(contracts),
                    None if parameters.has("date") => for_bars(contracts as usize),
                    None => 1,
                }
            }
            _ => 1,
        })
    }

    pub fn upper_bound(self) -> i64 {
        match self {
            Self::AtMost(credits) | Self::ByContract(credits) => credits,
            Self::Unknown => MOST_CONTRACTS,
        }
    }
}

/// Whether a chain has the same contracts all day, so that one count of them holds.
pub fn has_fixed_contracts(query: &Query) -> bool {
    let moves_with_the_market = |name: &str| {
        name.starts_with("min")
            || name.starts_with("max")
            || ["range", "delta", "strikeLimit"].contains(&name)
    };
    query.understood && !query.parameters().any(|(name, _)| moves_with_the_market(name))
}

/// As a lenient server might read it: decoded, with single slashes, and the endpoint in lower case.
fn usual_spelling(path: &str) -> String {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    let segments = decoded.split('/').filter(|segment| !segment.is_empty()).enumerate();
    segments
        .map(|(n, segment)| {
            format!("/{}", if n < 3 { segment.to_ascii_lowercase() } else { segment.to_owned() })
        })
        .collect()
}

/// A request's parameters, decoded and in order.
struct Spellings<'a>(Vec<(Cow<'a, str>, Cow<'a, str>)>);

impl<'a> Spellings<'a> {
    fn of(query: &'a Query) -> Self {
        let decoded =
            || query.parameters().map(|(name, value)| (name.into(), value.into())).collect();
        Self(if query.understood {
            decoded()
        } else {
            form_urlencoded::parse(query.raw_parameters().as_bytes()).collect()
        })
    }

    fn possibly(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .filter(move |(given, _)| given.trim().eq_ignore_ascii_case(name))
            .map(|(_, value)| &**value)
    }

    fn has(&self, name: &'static str) -> bool {
        self.possibly(name).next().is_some()
    }

    /// The value, if there is just one, and it is under the exact name.
    fn surely(&self, name: &'static str) -> Option<&str> {
        let (_, value) = self.0.iter().find(|(given, _)| given == name)?;
        Some(&**value)
            .filter(|value| !value.is_empty() && self.possibly(name).all(|other| other == *value))
    }

    fn may_be_on(&self, name: &'static str) -> bool {
        self.possibly(name).any(|value| !value.eq_ignore_ascii_case("false"))
    }

    fn is_vendor_cached(&self) -> bool {
        self.surely("mode").or(self.surely("feed")).is_some()
            && self.possibly("mode").chain(self.possibly("feed")).all(is_cached)
    }

    fn billed_symbols(&self) -> i64 {
        let lists = self
            .possibly("symbols")
            .map(|list| list.split(',').filter(|symbol| !is_free(symbol)).count() as i64);
        if self.may_be_on("snapshot") { WHOLE_MARKET } else { lists.max().unwrap_or(1) }
    }
}

fn day_of(text: &str) -> Option<Date> {
    When::parse(text).date()
}

/// Of `date`, `from` and `countback`, the upstream may obey any, so each counts.
fn most_bars(
    route: &Route<'_>,
    parameters: &Spellings<'_>,
    today: Date,
    calendar: &Calendar,
) -> usize {
    let minutes =
        route.resolution.map_or(Some(1), |resolution| resolution.minutes()).map(usize::from);
    // The overnight session, and another country's exchange, may fill the whole day.
    let is_round_the_clock = parameters.may_be_on("extended") || !route.regular;
    let bars_on = |day: Day| match (minutes, day) {
        (Some(minutes), _) if is_round_the_clock && (day != Day::Closed || !route.regular) => {
            MINUTES_IN_A_DAY.div_ceil(minutes)
        }
        (_, Day::Closed) if route.regular => 0,
        (Some(minutes), _) => usize::from(day.close() - OPEN).div_ceil(minutes),
        (None, _) => 1,
    };
    let longest = if minutes.is_some() { LONGEST_INTRADAY } else { LONGEST };
    let everything = bars_on(Day::Full) * longest as usize;
    let last = parameters.surely("to").and_then(day_of).map_or(today, |to| to.min(today));
    let since = |from: &str| {
        let first = day_of(from).or_else(|| Some(add_days(today, -days_back(from)?)));
        // Where the end is not certain, the longest window may lie anywhere.
        let days = first.map_or(longest, |first| {
            (last.duration_since(first).as_hours() / 24).clamp(-1, longest.into()) as i32
        });
        let bars: usize = (0..=days).map(|back| bars_on(calendar.day(add_days(last, -back)))).sum();
        if days == longest { bars + 10 * bars_on(Day::Full) } else { bars }
    };
    let by_count = parameters
        .possibly("countback")
        .map(|count| count.trim().parse().map_or(everything, |count: usize| count.min(everything)));
    let bars = parameters.possibly("from").map(since).chain(by_count).max().unwrap_or(0);
    // A bar of a week or more spans at least four trading days.
    let is_long =
        route.resolution.is_some_and(|it| it.is_weekly_or_longer()) && !parameters.has("countback");
    (if is_long { bars / 4 + 2 } else { bars }).max(if parameters.has("date") {
        bars_on(Day::Full)
    } else {
        0
    })
}

/// `delta` is sometimes ignored, so it never lowers the count.
fn most_contracts(route: &Route<'_>, parameters: &Spellings<'_>) -> i64 {
    let is_index = !route.regular
        || Instrument::option_on(route.subject) == Instrument::IndexOption
        || route.subject.eq_ignore_ascii_case("NDX");
    let is_number = |text: &str| text.parse::<f64>().is_ok();
    let names_one_expiration = parameters.surely("expiration").and_then(day_of).is_some()
        || parameters.surely("dte").is_some_and(is_number);
    let picks_several = ["from", "to", "month", "year", "weekly", "monthly", "quarterly"]
        .into_iter()
        .any(|name| parameters.has(name));
    let is_default = !parameters.has("expiration") && !parameters.has("dte");
    let is_ambiguous = parameters.has("expiration") && parameters.has("dte");
    let expirations = if (names_one_expiration || is_default) && !picks_several && !is_ambiguous {
        1
    } else {
        MOST_EXPIRATIONS
    };
    let listed = parameters
        .surely("strike")
        .filter(|list| list.split(',').all(is_number))
        .map(|list| list.split(',').count() as i64);
    let nearest = parameters
        .surely("strikeLimit")
        .and_then(|limit| limit.parse::<u16>().ok())
        .filter(|limit| *limit > 0);
    let strikes = [listed, nearest.map(|limit| 2 * i64::from(limit))]
        .into_iter()
        .flatten()
        .fold(MOST_STRIKES[usize::from(is_index)], i64::min);
    let sides = if matches!(parameters.surely("side"), Some("call" | "put")) { 1 } else { 2 };
    // An index has morning and afternoon contracts, and a stock may have adjusted ones beside its own.
    let roots = if parameters.may_be_on("nonstandard") { 4 } else { 1 + i64::from(is_index) };
    (expirations * strikes * sides * roots).min(MOST_CONTRACTS)
}
