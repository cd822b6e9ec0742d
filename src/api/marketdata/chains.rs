//! Option chain filters, applied to a stored chain. Wherever the upstream's own reading of a filter
//! or a row is open to doubt, the answer here is `None` and the request goes upstream.

use jiff::civil::Date;

use super::dates::{self, When};
use super::query::Query;
use super::table::Table;

/// Filters that judge each row by itself.
pub const ROW_FILTERS: [&str; 10] = [
    "side",
    "strike",
    "range",
    "minBid",
    "maxBid",
    "minAsk",
    "maxAsk",
    "maxBidAskSpread",
    "minOpenInterest",
    "minVolume",
];
/// Filters that choose expirations. With none of them, a chain is the next monthly one.
pub const EXPIRY_FILTERS: [&str; 5] = ["expiration", "from", "to", "month", "year"];
/// Filters whose choice depends on the other rows.
pub const BY_NEARNESS: [&str; 3] = ["strikeLimit", "delta", "dte"];

#[derive(Clone, Debug, PartialEq)]
pub enum Filter {
    Side(String),
    InTheMoney(bool),
    Strikes(Vec<f64>),
    /// Both ends included. `Between("strike", ..)` also stands for `>` and `<`.
    Between(&'static str, f64, f64),
    Spread(f64),
    Expires(Date),
    ExpiresFrom(Date),
    ExpiresTo(Date),
    Month(i8),
    Year(i16),
}

/// The filters that pick `request`'s rows out of the answer to `source`, if all of them are in it.
pub fn narrowing(source: &Query, request: &Query) -> Option<Vec<Filter>> {
    let mut filters = Vec::new();
    for name in ROW_FILTERS.into_iter().filter(|name| source.get(name) != request.get(name)) {
        let parse = |query: &Query| {
            query
                .get(name)
                .filter(|value| (name, *value) != ("range", "all"))
                .map(|value| Filter::parse(name, value))
        };
        match (parse(source), parse(request)) {
            (None, None) => {}
            (None, Some(new)) => filters.push(new?),
            (Some(old), Some(new)) => {
                filters.push(new.filter(|new| old.is_some_and(|old| new.implies(&old)))?)
            }
            (Some(_), None) => return None,
        }
    }
    let expiries =
        |query: &Query| EXPIRY_FILTERS.map(|name| query.get(name).map(str::to_ascii_lowercase));
    if expiries(source) == expiries(request) {
        return Some(filters);
    }
    let is_all = |query: &Query| {
        query.get("expiration").is_some_and(|value| value.eq_ignore_ascii_case("all"))
    };
    let given =
        EXPIRY_FILTERS.into_iter().filter(|name| !(*name == "expiration" && is_all(request)));
    let wanted: Vec<Filter> = given
        .filter_map(|name| Some(Filter::parse(name, request.get(name)?)))
        .collect::<Option<_>>()?;
    let source_has_all = is_all(source) && !source.has_any(&EXPIRY_FILTERS[1..]);
    // An expiration that a chain has at all, it has whole. If it lacks it, no row will match.
    let one_expiration = matches!(wanted[..], [Filter::Expires(_)])
        && !source.has_any(&["weekly", "monthly", "quarterly"]);
    let by_range =
        !wanted.is_empty() && !wanted.iter().any(|filter| matches!(filter, Filter::Expires(_)));
    (one_expiration || (source_has_all && by_range)).then(|| [filters, wanted].concat())
}

impl Filter {
    fn parse(name: &str, value: &str) -> Option<Self> {
        let day = || if let When::Day(day) = When::parse(value) { Some(day) } else { None };
        let at_least = |column| Some(Self::Between(column, number(value)?, f64::INFINITY));
        // A ceiling of 0 might be read as no ceiling.
        let ceiling = || number(value).filter(|ceiling| *ceiling > 0.0);
        let at_most = |column| Some(Self::Between(column, f64::NEG_INFINITY, ceiling()?));
        match (name, value) {
            ("side", "call" | "put") => Some(Self::Side(value.to_owned())),
            ("range", "itm" | "otm") => Some(Self::InTheMoney(value == "itm")),
            ("strike", _) => strikes(value),
            ("minBid", _) => at_least("bid"),
            ("minAsk", _) => at_least("ask"),
            ("minOpenInterest", _) if !value.contains('.') => at_least("openInterest"),
            ("minVolume", _) if !value.contains('.') => at_least("volume"),
            ("maxBid", _) => at_most("bid"),
            ("maxAsk", _) => at_most("ask"),
            ("maxBidAskSpread", _) => ceiling().map(Self::Spread),
            ("expiration", _) => day().map(Self::Expires),
            ("from", _) => day().map(Self::ExpiresFrom),
            ("to", _) => day().map(Self::ExpiresTo),
            ("month", _) => value.parse().ok().map(Self::Month),
            ("year", _) => value.parse().ok().map(Self::Year),
            _ => None,
        }
    }

    fn implies(&self, wider: &Self) -> bool {
        match (self, wider) {
            (Self::Between(_, low, high), Self::Between(_, least, most)) => {
                low >= least && high <= most
            }
            (Self::Strikes(some), Self::Between(_, least, most)) => {
                some.iter().all(|strike| (least..=most).contains(&strike))
            }
            (Self::Strikes(some), Self::Strikes(all)) => {
                some.iter().all(|strike| all.contains(strike))
            }
            (Self::Spread(tight), Self::Spread(loose)) => tight <= loose,
            _ => self == wider,
        }
    }

    /// Whether each row passes. A null, or a row right on an edge that is not documented, is `None`.
    pub fn judge(&self, table: &Table) -> Option<Vec<Option<bool>>> {
        let texts = |name| {
            table
                .column(&[name])
                .map(|column| (0..table.rows()).map(move |row| table.value(column, row)))
        };
        let numbers = |name| texts(name).map(|cells| cells.map(|cell| cell?.parse::<f64>().ok()));
        let expiries = |passes: &dyn Fn(Date) -> Option<bool>| {
            Some(texts("expiration")?.map(|cell| passes(dates::of_cell(cell?)?.date())).collect())
        };
        match self {
            Self::Side(side) => Some(texts("side")?.map(|cell| Some(cell? == side)).collect()),
            Self::Strikes(wanted) => {
                Some(numbers("strike")?.map(|strike| Some(wanted.contains(&strike?))).collect())
            }
            Self::Between(name, low, high) => {
                Some(numbers(name)?.map(|value| Some((*low..=*high).contains(&value?))).collect())
            }
            Self::InTheMoney(wanted) => {
                let at_the_money = numbers("strike")?
                    .zip(numbers("underlyingPrice")?)
                    .map(|(strike, price)| Some(strike? == price?));
                let flags = texts("inTheMoney")?
                    .map(|cell| cell?.to_ascii_lowercase().parse::<bool>().ok());
                Some(
                    flags
                        .zip(at_the_money)
                        .map(|(flag, tie)| (!tie?).then_some(flag? == *wanted))
                        .collect(),
                )
            }
            Self::Spread(most) => {
                let spreads =
                    numbers("ask")?.zip(numbers("bid")?).map(|(ask, bid)| Some(ask? - bid?));
                Some(
                    spreads
                        .map(|spread| {
                            spread
                                .filter(|spread| (spread - most).abs() > 1e-6)
                                .map(|spread| spread < *most)
                        })
                        .collect(),
                )
            }
            Self::Expires(day) => expiries(&|expiry| Some(expiry == *day)),
            Self::ExpiresFrom(day) => expiries(&|expiry| Some(expiry >= *day)),
            // The vendor's documentation has called `to` both inclusive and exclusive.
            Self::ExpiresTo(day) => expiries(&|expiry| (expiry != *day).then_some(expiry < *day)),
            Self::Month(month) => expiries(&|expiry| Some(expiry.month() == *month)),
            Self::Year(year) => expiries(&|expiry| Some(expiry.year() == *year)),
        }
    }
}

fn number(text: &str) -> Option<f64> {
    text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.').then(|| text.parse().ok())?
}

fn strikes(value: &str) -> Option<Filter> {
    let digits = value.trim_start_matches(['<', '>', '=']);
    let (low, high) = match (&value[..value.len() - digits.len()], digits.split_once('-')) {
        ("", None) => {
            return digits.split(',').map(number).collect::<Option<_>>().map(Filter::Strikes);
        }
        ("", Some((low, high))) => (number(low)?, number(high)?),
        (">", _) => (number(digits)?.next_up(), f64::INFINITY),
        (">=", _) => (number(digits)?, f64::INFINITY),
        ("<", _) => (f64::NEG_INFINITY, number(digits)?.next_down()),
        ("<=", _) => (f64::NEG_INFINITY, number(digits)?),
        _ => return None,
    };
    Some(Filter::Between("strike", low, high))
}

#[cfg(test)]
mod tests {
    use super::super::query::query;
    use super::*;

    #[test]
    fn a_chain_serves_only_what_it_provably_holds() {
        for (source, request, holds) in [
            ("", "side=call&strike=400-410", true),
            ("side=call", "side=call&minVolume=5", true),
            ("side=call", "", false),
            ("side=call", "side=put", false),
            ("strike=>400", "strike=405,410", true),
            ("strike=>400", "strike=400-410", false),
            ("minBid=1", "minBid=2", true),
            ("minBid=2", "minBid=1", false),
            ("", "side=CALL", false),
            ("", "expiration=all", false),
            ("expiration=all", "", false),
            ("expiration=all", "month=6&year=2026", true),
            ("month=6", "year=2026", false),
            ("", "expiration=2026-03-20", true),
            ("expiration=all", "expiration=next friday", false),
        ] {
            let chain = |parameters| query(&format!("/v1/options/chain/SPY/?{parameters}"));
            assert_eq!(
                narrowing(&chain(source), &chain(request)).is_some(),
                holds,
                "{source} -> {request}"
            );
        }
    }
}
