//! What kind of data a request asks for, which decides how long its answer holds.

use jiff::civil::Date;

use super::calendar::Calendar;
use super::dates::{When, add_days};
use super::endpoint::Endpoint;
use super::hours::Instrument;
use super::query::Query;

/// A day this many trading days old is history for every account, however much its plan lags.
const SURELY_FINAL: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataClass {
    /// Changes while `instrument` trades. If `dated`, its meaning also shifts at a day's turn.
    Live {
        instrument: Instrument,
        dated: bool,
    },
    /// Will never change.
    History,
    /// Changes seldom, and mostly overnight.
    Reference,
    Brief,
    Unknown,
}

impl DataClass {
    /// Whether it stays fresh for long enough to be worth a place on the disk.
    pub fn lasts(self) -> bool {
        matches!(self, Self::History | Self::Reference)
    }

    pub fn of(query: &Query, today: Date, calendar: &Calendar) -> Self {
        if !query.understood || slides_by_the_minute(query) {
            return Self::Unknown;
        }
        let route = query.route();
        let live = |instrument| Self::Live { instrument, dated: true };
        match query.endpoint {
            Endpoint::Quotes | Endpoint::BulkQuotes | Endpoint::Prices => {
                let regular = query.get("extended") == Some("false");
                Self::Live {
                    instrument: if regular { Instrument::RegularHours } else { Instrument::Stock },
                    dated: false,
                }
            }
            Endpoint::Candles | Endpoint::BulkCandles => {
                let overhang = route.resolution.map_or(0, |resolution| resolution.overhang());
                match last_day(query).map(|day| add_days(day, overhang)) {
                    Some(day) if is_adjusted(query) && day < today => Self::Reference,
                    Some(day) if is_surely_final(day, today, calendar) => Self::History,
                    _ => live(candle_hours(query)),
                }
            }
            Endpoint::Chain | Endpoint::OptionQuotes => match last_day(query) {
                Some(day) if is_surely_final(day, today, calendar) => Self::History,
                _ => live(Instrument::option_on(route.underlying())),
            },
            Endpoint::News | Endpoint::Status => Self::Brief,
            Endpoint::User | Endpoint::Headers | Endpoint::Other => Self::Unknown,
            Endpoint::Earnings
            | Endpoint::Expirations
            | Endpoint::Strikes
            | Endpoint::Lookup
            | Endpoint::FundCandles
            | Endpoint::MarketStatus => Self::Reference,
        }
    }
}

pub fn is_surely_final(day: Date, today: Date, calendar: &Calendar) -> bool {
    day < today && calendar.days_between(add_days(day, 1), today).nth(SURELY_FINAL - 1).is_some()
}

/// Adjusted bars are rewritten by every split and dividend, so two answers may not be joined.
pub fn is_adjusted(query: &Query) -> bool {
    let flags = ["adjustsplits", "adjustdividends"].map(|flag| query.get(flag));
    if is_intraday(query) { flags.contains(&Some("true")) } else { flags != [Some("false"); 2] }
}

pub fn candle_hours(query: &Query) -> Instrument {
    if is_intraday(query) && query.is_on("extended") {
        Instrument::Stock
    } else {
        Instrument::RegularHours
    }
}

fn is_intraday(query: &Query) -> bool {
    query.route().resolution.is_some_and(|resolution| resolution.minutes().is_some())
}

/// The last day asked for, if every date in the request is absolute.
fn last_day(query: &Query) -> Option<Date> {
    let dates = ["date", "from", "to", "expiration"].iter().filter_map(|name| query.get(name));
    if dates
        .filter(|text| !text.eq_ignore_ascii_case("all"))
        .any(|text| When::parse(text) == When::Relative)
    {
        return None;
    }
    // On a chain, `from` and `to` pick expirations.
    let ends: &[&str] = if query.endpoint == Endpoint::Chain { &["date"] } else { &["date", "to"] };
    ends.iter().filter_map(|name| When::parse(query.get(name)?).date()).max()
}

/// Such a window moves even while the market is closed.
fn slides_by_the_minute(query: &Query) -> bool {
    let texts = ["from", "to", "date"].iter().filter_map(|name| query.get(name));
    texts
        .map(str::to_ascii_lowercase)
        .any(|text| ["sec", "min", "hour"].iter().any(|unit| text.contains(unit)))
}

#[cfg(test)]
mod tests {
    use super::super::query::query;
    use super::*;

    #[test]
    fn each_row_of_the_freshness_table() {
        let live = |instrument| DataClass::Live { instrument, dated: true };
        let raw = "adjustsplits=false&adjustdividends=false";
        for (target, class) in [
            (
                "stocks/quotes/SPY/".to_owned(),
                DataClass::Live { instrument: Instrument::Stock, dated: false },
            ),
            ("stocks/candles/5/SPY/?from=2026-03-02&to=2026-03-05".to_owned(), DataClass::History),
            (
                "stocks/candles/5/SPY/?from=2026-03-02&to=2026-03-06".to_owned(),
                live(Instrument::RegularHours),
            ),
            (
                "stocks/candles/5/SPY/?from=-9 days&to=2026-03-05".to_owned(),
                live(Instrument::RegularHours),
            ),
            ("stocks/candles/5/SPY/?from=-20 hours".to_owned(), DataClass::Unknown),
            (
                "stocks/candles/5/SPY/?date=2026-01-05&adjustsplits=true".to_owned(),
                DataClass::Reference,
            ),
            (
                "stocks/candles/D/SPY/?from=2020-01-01&to=2026-03-09".to_owned(),
                DataClass::Reference,
            ),
            ("stocks/candles/D/SPY/?from=2020-01-01".to_owned(), live(Instrument::RegularHours)),
            (format!("stocks/candles/D/SPY/?countback=9&to=2026-03-02&{raw}"), DataClass::History),
            (
                format!("stocks/candles/M/SPY/?countback=9&to=2026-03-02&{raw}"),
                live(Instrument::RegularHours),
            ),
            ("options/chain/SPY/?date=2026-03-02&expiration=all".to_owned(), DataClass::History),
            (
                "options/chain/SPY/?from=2020-01-01&to=2020-02-01".to_owned(),
                live(Instrument::Option),
            ),
            ("options/quotes/SPXW260320C05000000/".to_owned(), live(Instrument::IndexOption)),
            ("stocks/earnings/SPY/".to_owned(), DataClass::Reference),
            ("stocks/news/SPY/".to_owned(), DataClass::Brief),
            ("stocks/news/SPY/?lang=de".to_owned(), DataClass::Unknown),
        ] {
            let today = jiff::civil::date(2026, 3, 10);
            assert_eq!(
                DataClass::of(&query(&format!("/v1/{target}")), today, &Calendar::default()),
                class,
                "{target}"
            );
        }
    }
}
