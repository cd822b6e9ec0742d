//! Option chains. Most filters judge each row alone, but `dte`, `delta` and `strikeLimit` pick by
//! nearness, which is what makes a narrow chain hard to cut from a wide one.

use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::ops::RangeBounds;

use jiff::civil::Date;

use super::cell::Cell;
use super::dates::DateParameter;
use super::options::{COLUMNS, cells, listing_tick};
use super::query::{Mode, QueryString};
use super::table::{Billing, CellTable};
use super::{DataRequest, OrRefusal};
use crate::simulator::market::options::{Contract, Expiration, OptionQuote, Side, strikes};
use crate::simulator::market::{Price, dollars};

/// With none of these, a chain is that of the next monthly expiration.
const EXPIRATION_FILTERS: [&str; 9] =
    ["expiration", "dte", "from", "to", "month", "year", "weekly", "monthly", "quarterly"];

type Measure = fn(&OptionQuote) -> f64;
type Bounds = (Bound<f64>, Bound<f64>);

const MINIMUMS: [(&str, Measure); 4] = [
    ("minBid", |quote| dollars(quote.bid)),
    ("minAsk", |quote| dollars(quote.ask)),
    ("minOpenInterest", |quote| quote.open_interest as f64),
    ("minVolume", |quote| quote.volume as f64),
];
const MAXIMUMS: [(&str, Measure); 4] = [
    ("maxBid", |quote| dollars(quote.bid)),
    ("maxAsk", |quote| dollars(quote.ask)),
    ("maxBidAskSpread", |quote| dollars(quote.ask - quote.bid)),
    ("maxBidAskSpreadPct", |quote| {
        100.0 * dollars(quote.ask - quote.bid) / dollars(quote.underlying_price)
    }),
];

pub fn chain(request: &DataRequest, symbol: &str) -> OrRefusal<CellTable> {
    let stock = request.stock(symbol)?;
    let filters = Filters::parse(request.query)?;
    let billing = match (request.query.text("date"), request.mode) {
        (Some(_), _) => Billing::PerThousandRows,
        (None, Mode::Cached) => Billing::PerCall,
        (None, _) => Billing::PerPricedRow,
    };
    let mut rows = Vec::new();
    if let Some(tick) = listing_tick(request, &stock)? {
        request.check_cache(tick)?;
        let strikes = strikes(&stock, tick.session.date, request.world.tuning.strikes);
        for expiration in expirations(request, tick.session.date)? {
            for side in [Side::Call, Side::Put] {
                let quote = |&strike: &Price| {
                    let (underlying, expires) = (stock.symbol, expiration.date);
                    let contract = Contract { underlying, expires, side, strike };
                    OptionQuote::at(&stock, contract, expiration, tick)
                };
                let kept = filters.apply(strikes.iter().map(quote).collect());
                rows.extend(kept.iter().map(|quote| cells(quote, Cell::Cents)));
            }
        }
    }
    let mut table =
        CellTable::new(COLUMNS, billing.unless(request.has_free_options(stock.symbol)), rows);
    table.keep_first(request.world.tuning.row_limit);
    Ok(table)
}

fn expirations(request: &DataRequest, day: Date) -> OrRefusal<Vec<Expiration>> {
    let query = request.query;
    let mut listed = Expiration::listed(&request.world.calendar, day);
    if EXPIRATION_FILTERS.iter().all(|name| query.text(name).is_none()) {
        return Ok(listed.into_iter().filter(|each| each.is_monthly).take(1).collect());
    }
    let date = |name| Ok(request.when(name)?.map(DateParameter::date));
    let exact = if query.is("expiration", "all") { None } else { date("expiration")? };
    let (from, to) = (date("from")?, date("to")?);
    let (month, year) = (query.number::<i8>("month")?, query.number::<i16>("year")?);
    let kinds = [query.flag("weekly")?, query.flag("monthly")?, query.flag("quarterly")?];
    listed.retain(|each| {
        // Kinds set to true are the only ones sent, and kinds set to false are left out.
        let is_kind = [!each.is_monthly, each.is_monthly, each.is_quarterly()];
        let flagged = |flag| kinds.iter().zip(is_kind).any(|(kind, is)| is && *kind == Some(flag));
        (flagged(true) || !kinds.contains(&Some(true)))
            && !flagged(false)
            && exact.is_none_or(|date| each.date == date)
            && from.is_none_or(|date| each.date >= date)
            && to.is_none_or(|date| each.date <= date)
            && month.is_none_or(|month| each.date.month() == month)
            && year.is_none_or(|year| each.date.year() == year)
    });
    if let Some(days) = query.number::<i64>("dte")? {
        listed.sort_by_key(|each| each.days_from(day).abs_diff(days));
        listed.truncate(1);
    }
    Ok(listed)
}

/// `400`, `400,405`, `400-410` or `>400`.
enum Numbers {
    List(Vec<f64>),
    Range(Bounds),
}

impl Numbers {
    fn parse(text: &str) -> Option<Self> {
        let bounds = if let Some(low) = text.strip_prefix(">=") {
            (Included(number(low)?), Unbounded)
        } else if let Some(low) = text.strip_prefix('>') {
            (Excluded(number(low)?), Unbounded)
        } else if let Some(high) = text.strip_prefix("<=") {
            (Unbounded, Included(number(high)?))
        } else if let Some(high) = text.strip_prefix('<') {
            (Unbounded, Excluded(number(high)?))
        } else if let Some(list) = text.split(',').map(number).collect() {
            return Some(Self::List(list));
        } else {
            let (low, high) = text.split_once('-')?;
            (Included(number(low)?), Included(number(high)?))
        };
        Some(Self::Range(bounds))
    }

    fn contains(&self, value: f64) -> bool {
        match self {
            Self::List(list) => list.contains(&value),
            Self::Range(bounds) => bounds.contains(&value),
        }
    }
}

fn number(text: &str) -> Option<f64> {
    text.trim().trim_end_matches('%').parse().ok().filter(|number: &f64| number.is_finite())
}

struct Filters {
    side: Option<Side>,
    in_the_money: Option<bool>,
    /// Every contract here is standard and settles in the afternoon.
    wants_morning_only: bool,
    strike: Option<Numbers>,
    delta: Option<Numbers>,
    strike_limit: Option<usize>,
    limits: Vec<(Measure, Bounds)>,
}

impl Filters {
    fn parse(query: &QueryString) -> OrRefusal<Self> {
        let mut limits = Vec::new();
        for (name, measure) in MINIMUMS {
            limits.extend(query.read(name, number)?.map(|n| (measure, (Included(n), Unbounded))));
        }
        for (name, measure) in MAXIMUMS {
            limits.extend(query.read(name, number)?.map(|n| (measure, (Unbounded, Included(n)))));
        }
        query.flag("nonstandard")?;
        let sides = [("call", Some(Side::Call)), ("put", Some(Side::Put)), ("both", None)];
        let ranges = [("itm", Some(true)), ("otm", Some(false)), ("all", None)];
        let settlement = (query.flag("am")?, query.flag("pm")?);
        Ok(Self {
            side: query.choice("side", &sides)?.flatten(),
            in_the_money: query.choice("range", &ranges)?.flatten(),
            wants_morning_only: matches!(settlement, (_, Some(false)) | (Some(true), None)),
            strike: query.read("strike", Numbers::parse)?,
            delta: query.read("delta", Numbers::parse)?,
            strike_limit: query.number("strikeLimit")?,
            limits,
        })
    }

    /// `quotes` is one side of one expiration, and stays in order of strike.
    fn apply(&self, mut quotes: Vec<OptionQuote>) -> Vec<OptionQuote> {
        quotes.retain(|quote| {
            !self.wants_morning_only
                && self.side.is_none_or(|side| side == quote.contract.side)
                && self.in_the_money.is_none_or(|wanted| wanted == (quote.intrinsic > 0))
                && self.strike.as_ref().is_none_or(|s| s.contains(dollars(quote.contract.strike)))
        });
        // The vendor ignores `delta` unless only calls are asked for.
        match self.delta.as_ref().filter(|_| self.side == Some(Side::Call)) {
            Some(Numbers::List(deltas)) => {
                let nearest = |delta: &f64| {
                    let gap = |quote: &OptionQuote| (quote.delta.abs() - delta.abs()).abs();
                    Some(quotes.iter().min_by(|a, b| gap(a).total_cmp(&gap(b)))?.contract.strike)
                };
                let strikes: Vec<Price> = deltas.iter().filter_map(nearest).collect();
                quotes.retain(|quote| strikes.contains(&quote.contract.strike));
            }
            Some(range) => quotes.retain(|quote| range.contains(quote.delta.abs())),
            None => {}
        }
        if let Some(count) = self.strike_limit {
            quotes.sort_by_key(|quote| quote.contract.strike.abs_diff(quote.underlying_price));
            // It is a count on each side of the money.
            quotes.truncate(count.saturating_mul(2));
            quotes.sort_by_key(|quote| quote.contract.strike);
        }
        quotes.retain(|q| self.limits.iter().all(|(measure, bounds)| bounds.contains(&measure(q))));
        quotes
    }
}
