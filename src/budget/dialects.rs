//! The rate-limit headers of APIs other than Market Data: read from an answer, and brought up to
//! date on a stored one.

use std::time::Duration;

use http::header::{HeaderMap, HeaderName, HeaderValue};
use sfv::{BareItem, Dictionary, List, ListEntry, Parser};

use super::balance::{Balance, Reading, Style};
use super::budgets::Reported;
use super::signals::LARGEST;
use crate::clock::Moment;
use crate::wire::text;

const STRUCTURED: HeaderName = HeaderName::from_static("ratelimit");

/// A budget told in three headers, named `{before}limit{after}` and so on.
struct Family {
    before: &'static str,
    after: &'static str,
    refills: bool,
}

const fn family(before: &'static str, after: &'static str, refills: bool) -> Family {
    Family { before, after, refills }
}

const FAMILIES: [Family; 10] = [
    // GitHub, Finnhub, Alpaca and Discord.
    family("x-ratelimit-", "", false),
    family("x-rate-limit-", "", false),
    family("x-api-ratelimit-", "", false),
    // The IETF draft up to 06.
    family("ratelimit-", "", false),
    // OpenAI.
    family("x-ratelimit-", "-requests", true),
    family("x-ratelimit-", "-tokens", true),
    family("anthropic-ratelimit-requests-", "", true),
    family("anthropic-ratelimit-tokens-", "", true),
    family("anthropic-ratelimit-input-tokens-", "", true),
    family("anthropic-ratelimit-output-tokens-", "", true),
];

/// The two clocks at the moment that an answer arrived.
#[derive(Clone, Copy)]
pub struct Clocks {
    pub ours: Moment,
    pub theirs: Moment,
}

#[derive(Clone, Copy)]
enum Reset {
    EpochSeconds(Moment),
    EpochMillis(Moment),
    Timestamp(Moment),
    Seconds(Duration),
    /// Such as `6m0s`.
    Span(Duration),
}

impl Reset {
    fn parse(text: &str) -> Option<Self> {
        let Ok(number) = text.parse::<f64>() else {
            let span = || {
                Duration::try_from(text.parse::<jiff::SignedDuration>().ok()?).ok().map(Self::Span)
            };
            return text
                .parse::<jiff::Timestamp>()
                .ok()
                .map(|time| Self::Timestamp(time.into()))
                .or_else(span);
        };
        // No countdown is thirty years long, and no date in use is that close to 1970.
        match number {
            1e12..1e15 => Some(Self::EpochMillis(Moment(number as i64))),
            1e9..1e12 => Some(Self::EpochSeconds(Moment((number * 1000.0) as i64))),
            _ => {
                Duration::try_from_secs_f64(number).ok().filter(|_| number < 1e9).map(Self::Seconds)
            }
        }
    }

    fn reading(self, limit: i64, remaining: i64, refills: bool, clocks: Clocks) -> Reading {
        let (wait, style) = match self {
            Self::EpochSeconds(at) | Self::EpochMillis(at) | Self::Timestamp(at) => {
                (at.since(clocks.theirs), Style::Dated)
            }
            Self::Seconds(wait) | Self::Span(wait) => (wait, Style::Countdown),
        };
        let window = match self {
            Self::EpochSeconds(at) | Self::EpochMillis(at) | Self::Timestamp(at) => at,
            Self::Seconds(_) | Self::Span(_) => clocks.ours + wait,
        };
        Reading {
            limit,
            remaining,
            reset: clocks.ours + wait,
            window: window.seconds(),
            style: if refills { Style::Refilling } else { style },
        }
    }

    /// `balance`'s reset, written the way this one was.
    fn restate(self, balance: &Balance, now: Moment) -> String {
        match self {
            Self::EpochSeconds(_) => balance.window.to_string(),
            Self::EpochMillis(_) => Moment::from_seconds(balance.window).0.to_string(),
            Self::Timestamp(_) => Moment::from_seconds(balance.window).timestamp().to_string(),
            Self::Seconds(_) => seconds_left(balance, now).to_string(),
            Self::Span(_) => format!("{}s", seconds_left(balance, now)),
        }
    }
}

fn seconds_left(balance: &Balance, now: Moment) -> u128 {
    balance.reset.since(now).as_millis().div_ceil(1000)
}

impl Family {
    fn header(&self, field: &str) -> String {
        [self.before, field, self.after].concat()
    }

    fn read(&self, headers: &HeaderMap, clocks: Clocks) -> Option<Reported> {
        // An early draft follows the limit with its policies, and OpenAI's -1 is "unknown".
        let count = |field| {
            text(headers, self.header(field))?
                .split([',', ';'])
                .next()?
                .trim()
                .parse::<f64>()
                .ok()
                .filter(|count| (0.0..=LARGEST as f64).contains(count))
        };
        let (remaining, limit) =
            (count("remaining")? as i64, count("limit").filter(|limit| *limit >= 1.0)? as i64);
        let reset = ["reset-after", "reset"]
            .iter()
            .find_map(|field| Reset::parse(text(headers, self.header(field))?))?;
        let scope = ["resource", "bucket"]
            .iter()
            .find_map(|field| text(headers, self.header(field)))
            .filter(|scope| scope.len() <= 64);
        // Unnamed budgets of different sizes are different budgets.
        let name = scope.map_or_else(|| self.header(&limit.to_string()), str::to_owned);
        Some(Reported {
            is_secondary: name.contains("tokens"),
            name,
            reading: reset.reading(limit, remaining, self.refills, clocks),
            is_scoped: scope.is_some(),
        })
    }
}

pub fn read(headers: &HeaderMap, clocks: Clocks) -> Vec<Reported> {
    let mut reported: Vec<_> =
        families_in(headers).filter_map(|family| family.read(headers, clocks)).collect();
    reported.extend(read_structured(headers, clocks).unwrap_or_default());
    reported
}

fn families_in(headers: &HeaderMap) -> impl Iterator<Item = &'static Family> + use<> {
    let remaining: Vec<_> =
        headers.keys().filter_map(|name| name.as_str().split_once("remaining")).collect();
    FAMILIES
        .iter()
        .filter(|family| remaining.contains(&(family.before, family.after)))
        .collect::<Vec<_>>()
        .into_iter()
}

fn joined(headers: &HeaderMap, name: &str) -> Option<String> {
    let lines: Vec<_> =
        headers.get_all(name).iter().filter_map(|line| line.to_str().ok()).collect();
    (!lines.is_empty()).then(|| lines.join(", "))
}

/// `RateLimit`, as the IETF draft has it from 07.
fn read_structured(headers: &HeaderMap, clocks: Clocks) -> Option<Vec<Reported>> {
    let value = joined(headers, STRUCTURED.as_str())?;
    let count = |item: &BareItem| {
        item.as_integer().map(i64::from).filter(|count| (0..=LARGEST).contains(count))
    };
    let report = |name: String, limit: i64, remaining, seconds: i64, is_secondary| {
        let reading = Reset::Seconds(Duration::from_secs(seconds.unsigned_abs())).reading(
            limit.max(1),
            remaining,
            false,
            clocks,
        );
        Reported { name, reading, is_scoped: false, is_secondary }
    };
    let fields = Parser::new(&value).parse::<Dictionary>().unwrap_or_default();
    let field = |name: &str| {
        if let ListEntry::Item(item) = fields.get(name)? { count(&item.bare_item) } else { None }
    };
    if let (Some(limit), Some(remaining), Some(reset)) =
        (field("limit"), field("remaining"), field("reset"))
    {
        return Some(vec![report(format!("ratelimit-{limit}"), limit, remaining, reset, false)]);
    }
    let policies =
        joined(headers, "ratelimit-policy").map(|value| policy_items(&value)).unwrap_or_default();
    let budgets = policy_items(&value).into_iter().filter_map(|(name, state)| {
        let policy = |key: &str| {
            policies
                .iter()
                .find(|(known, _)| *known == name)
                .and_then(|(_, policy)| policy.get(key))
        };
        let (remaining, seconds) =
            (count(state.get("r")?)?, count(state.get("t").or_else(|| policy("w"))?)?);
        let is_secondary = policy("qu")
            .and_then(BareItem::as_string)
            .is_some_and(|unit| !unit.as_str().starts_with("request"));
        let limit = policy("q").and_then(count).unwrap_or(remaining + 1);
        Some(report(name, limit, remaining, seconds, is_secondary))
    });
    Some(budgets.take(8).collect())
}

fn policy_items(value: &str) -> Vec<(String, sfv::Parameters)> {
    let named = |entry| {
        let ListEntry::Item(item) = entry else { return None };
        let name = item
            .bare_item
            .as_string()
            .map(|name| name.as_str())
            .or(item.bare_item.as_token().map(|name| name.as_str()));
        Some((name.filter(|name| name.len() <= 64)?.to_owned(), item.params))
    };
    Parser::new(value).parse::<List>().unwrap_or_default().into_iter().filter_map(named).collect()
}

/// A stored answer's figures are old. A client that saw an old 0 would stop for no reason.
pub fn restate(
    headers: &mut HeaderMap,
    now: Moment,
    mut current: impl FnMut(&str) -> Option<Balance>,
) {
    let clocks = Clocks { ours: now, theirs: now };
    let set = |headers: &mut HeaderMap, name: &str, value: String| {
        if let (Some(slot), Ok(value)) = (headers.get_mut(name), HeaderValue::try_from(value)) {
            *slot = value;
        }
    };
    for family in families_in(headers) {
        let Some(balance) = family.read(headers, clocks).and_then(|report| current(&report.name))
        else {
            continue;
        };
        set(headers, &family.header("remaining"), balance.remaining.to_string());
        set(headers, &family.header("used"), (balance.limit - balance.remaining).to_string());
        for name in ["reset", "reset-after"].map(|field| family.header(field)) {
            if let Some(reset) = text(headers, &name).and_then(Reset::parse) {
                set(headers, &name, reset.restate(&balance, now));
            }
        }
    }
    let is_dictionary = text(headers, STRUCTURED).is_some_and(|value| value.contains("remaining="));
    let restated = read_structured(headers, clocks).into_iter().flatten().filter_map(|report| {
        let (balance, name) = (current(&report.name)?, report.name);
        let (limit, remaining, seconds) =
            (balance.limit, balance.remaining, seconds_left(&balance, now));
        Some(if is_dictionary {
            format!("limit={limit}, remaining={remaining}, reset={seconds}")
        } else {
            format!("{name:?};r={remaining};t={seconds}")
        })
    });
    let restated = restated.collect::<Vec<_>>().join(", ");
    if let (false, Ok(value)) = (restated.is_empty(), HeaderValue::try_from(restated)) {
        headers.insert(STRUCTURED, value);
    }
}
