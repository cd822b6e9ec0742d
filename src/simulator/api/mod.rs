//! From a URL to an answer, with no sockets, clock or state. The server and the oracle both come
//! through [`get`], so they cannot disagree.

mod candles;
mod cell;
mod chain;
mod dates;
mod options;
mod query;
mod quotes;
mod reference;
mod service;
mod table;

use bytes::Bytes;
use percent_encoding::percent_decode_str;

use self::query::{Mode, QueryString};
use self::table::{CellTable, OutputFormat};
use super::market::World;
use super::market::session::{Hours, Tick, TradingSession, date_of, latest_tick};
use super::market::stock::{Stock, Symbol};
use super::{SimReply, Subscription};
use crate::clock::Moment;

pub const JSON: &str = "application/json";
const CSV: &str = "text/csv; charset=utf-8";
const MAX_REQUEST_LINE: usize = 4094;
const FEED_DELAY_SECONDS: i64 = 15 * 60;

#[derive(Clone, Copy)]
pub enum Identity {
    Anonymous,
    Unknown,
    Account { plan: Subscription, remaining: i64 },
}

/// A request's path and query.
pub struct Url<'a> {
    pub text: &'a str,
    pub path: &'a str,
    query: QueryString<'a>,
}

impl<'a> Url<'a> {
    pub fn parse(text: &'a str) -> Self {
        let (path, query) = text.split_once('?').unwrap_or((text, ""));
        Self { text, path, query: QueryString::parse(query) }
    }

    pub fn token(&self) -> &str {
        self.query.text("token").unwrap_or_default()
    }

    pub fn is_data(&self) -> bool {
        self.path.starts_with("/v1/")
    }

    /// Whether it counts as an open call and is answered with the rate-limit headers.
    pub fn is_metered(&self) -> bool {
        self.is_data() || self.path == "/user/"
    }

    pub fn with_trailing_slash(&self) -> String {
        format!("{}/{}", self.path, self.text.strip_prefix(self.path).unwrap_or_default())
    }
}

/// Why there is no table to send.
enum Refusal {
    NoData,
    UnknownSymbol,
    CacheMiss,
    Error(u16, String),
}

impl Refusal {
    fn invalid(what: &str) -> Self {
        Self::Error(400, format!("Bad parameters: invalid {what}."))
    }

    fn unauthorized() -> Self {
        Self::Error(401, "Invalid token.".to_owned())
    }

    fn no_such_endpoint() -> Self {
        Self::Error(404, "No such endpoint.".to_owned())
    }
}

type OrRefusal<T> = Result<T, Refusal>;

/// `keep_rows` cuts the answer to its first rows before it is billed.
pub fn get(
    world: &World,
    target: &Url,
    caller: Identity,
    now: Moment,
    keep_rows: Option<usize>,
) -> SimReply {
    if "GET  HTTP/1.1".len() + target.text.len() > MAX_REQUEST_LINE {
        return error(target, 414, "The request line is too long.");
    }
    if !target.path.ends_with('/') {
        return SimReply {
            status: 301,
            content_type: "text/html; charset=utf-8",
            ..SimReply::default()
        };
    }
    let outcome = match target.path {
        "/status/" => Ok(service::status(&world.tuning, now)),
        "/headers/" => Ok(json(&serde_json::json!({}))),
        "/user/" => service::user(caller),
        _ if target.is_data() => data(world, target, caller, now, keep_rows),
        _ => Err(Refusal::no_such_endpoint()),
    };
    outcome.unwrap_or_else(|refusal| match refusal {
        Refusal::NoData => {
            let body = r#"{"s":"no_data","prevTime":null,"nextTime":null}"#;
            SimReply { status: 404, content_type: JSON, body: body.into(), cost: 0 }
        }
        Refusal::UnknownSymbol => complaint(target, 404, "no_data", "Symbol not found."),
        Refusal::CacheMiss => SimReply { status: 204, content_type: JSON, ..SimReply::default() },
        Refusal::Error(status, message) => error(target, status, &message),
    })
}

pub fn json(value: &serde_json::Value) -> SimReply {
    SimReply { status: 200, content_type: JSON, body: value.to_string().into(), cost: 0 }
}

pub fn error(target: &Url, status: u16, message: &str) -> SimReply {
    complaint(target, status, "error", message)
}

fn complaint(target: &Url, status: u16, kind: &str, message: &str) -> SimReply {
    if !target.query.is("format", "csv") {
        return SimReply { status, ..json(&serde_json::json!({"s": kind, "errmsg": message})) };
    }
    let body = format!("s,errmsg\r\n{kind},{}\r\n", cell::csv_text(message));
    SimReply { status, content_type: CSV, body: body.into(), cost: 0 }
}

fn data(
    world: &World,
    target: &Url,
    caller: Identity,
    now: Moment,
    keep_rows: Option<usize>,
) -> OrRefusal<SimReply> {
    let request = DataRequest::new(world, &target.query, caller, now)?;
    let layout = OutputFormat::parse(request.query, world.tuning.columns_in_asked_order)?;
    let mut table = route(&request, target.path)?;
    table.keep_first(keep_rows);
    if table.is_empty() {
        if !layout.is_csv {
            return Err(Refusal::NoData);
        }
        // The vendor's oddest answer: an empty CSV is a success, and so it is billed.
        let body = Bytes::from(if layout.has_header { "0\r\n\"\"\r\n" } else { "\"\"\r\n" });
        return Ok(SimReply {
            status: 200,
            content_type: CSV,
            body,
            cost: table.cost_when_empty(),
        });
    }
    let columns = layout.select(&table)?;
    let (content_type, body) = if layout.is_csv {
        (CSV, layout.csv(&table, &columns))
    } else {
        (JSON, layout.json(&table, &columns))
    };
    Ok(SimReply { status: 203, content_type, body: body.into(), cost: table.cost(&columns) })
}

fn route(request: &DataRequest, path: &str) -> OrRefusal<CellTable> {
    let path = percent_decode_str(path).decode_utf8_lossy();
    let segments: Vec<&str> = path.split_terminator('/').skip(2).collect();
    let mut table = match segments[..] {
        // Candles ignore `limit` and `offset`.
        ["stocks", "candles", size, symbol] => return candles::stock(request, size, symbol),
        ["funds", "candles", size, symbol] => return candles::fund(request, size, symbol),
        ["stocks", "bulkcandles", size] => return candles::bulk(request, size),
        ["stocks", "quotes" | "bulkquotes"] => quotes::quotes(request, None),
        ["stocks", "quotes", symbol] => quotes::quotes(request, Some(symbol)),
        ["stocks", "prices"] => quotes::prices(request, None),
        ["stocks", "prices", symbol] => quotes::prices(request, Some(symbol)),
        ["stocks", "earnings", symbol] => reference::earnings(request, symbol),
        ["stocks", "news", symbol] => reference::news(request, symbol),
        ["markets", "status"] => reference::market_status(request),
        ["options", "chain", symbol] => chain::chain(request, symbol),
        ["options", "quotes", contract] => options::quotes(request, contract),
        ["options", "expirations", symbol] => options::expirations(request, symbol),
        ["options", "strikes", symbol] => options::strikes(request, symbol),
        ["options", "lookup", ref text @ ..] => options::lookup(request, &text.join("/")),
        _ => Err(Refusal::no_such_endpoint()),
    }?;
    table.skip(request.query.number("offset")?.unwrap_or(0));
    table.keep_first(request.query.number("limit")?);
    Ok(table)
}

/// A data request, with what its caller is entitled to see.
struct DataRequest<'a> {
    world: &'a World,
    query: &'a QueryString<'a>,
    mode: Mode,
    is_anonymous: bool,
    now: Moment,
    /// The last second of market data that this caller sees.
    horizon: i64,
}

impl<'a> DataRequest<'a> {
    fn new(
        world: &'a World,
        query: &'a QueryString<'a>,
        caller: Identity,
        now: Moment,
    ) -> OrRefusal<Self> {
        let lag_days = match caller {
            Identity::Account { plan, .. } => plan.lag_days,
            Identity::Anonymous => 1,
            Identity::Unknown => return Err(Refusal::unauthorized()),
        };
        let mode = query.mode()?;
        let horizon = match lag_days.max(u8::from(mode == Mode::Historical)) {
            0 if mode == Mode::Delayed => now.seconds() - FEED_DELAY_SECONDS,
            0 => now.seconds(),
            hidden => {
                TradingSession::back_from(&world.calendar, date_of(now.seconds()), Hours::Extended)
                    .nth(hidden.into())
                    .map_or(0, |session| session.close)
            }
        };
        let is_anonymous = matches!(caller, Identity::Anonymous);
        Ok(Self { world, query, mode, is_anonymous, now, horizon })
    }

    /// A well-formed symbol that this caller may ask about.
    fn symbol(&self, text: &str) -> OrRefusal<Symbol> {
        let symbol = Symbol::parse(text).ok_or_else(|| Refusal::invalid("symbol"))?;
        if self.is_anonymous && !matches!(symbol.as_str(), "AAPL" | "VFINX") {
            return Err(Refusal::unauthorized());
        }
        Ok(symbol)
    }

    fn stock(&self, text: &str) -> OrRefusal<Stock<'a>> {
        self.world.stock(self.symbol(text)?).ok_or(Refusal::UnknownSymbol)
    }

    /// The `symbols` list, in the order asked and with its repeats.
    fn symbols(&self) -> OrRefusal<Vec<Symbol>> {
        let list = self.query.text("symbols").unwrap_or_default();
        list.split(',').map(|text| self.symbol(text)).collect()
    }

    fn is_free(&self, symbol: Symbol) -> bool {
        self.is_anonymous || matches!(symbol.as_str(), "AAPL" | "VIX" | "VFINX")
    }

    fn has_free_options(&self, symbol: Symbol) -> bool {
        self.is_anonymous || symbol.as_str() == "AAPL"
    }

    fn latest_tick(&self, hours: Hours) -> OrRefusal<Tick> {
        latest_tick(&self.world.calendar, self.horizon, hours).ok_or(Refusal::NoData)
    }

    /// `mode=cached` misses when the data is older than `maxage`.
    fn check_cache(&self, tick: Tick) -> OrRefusal<()> {
        let too_old = |limit| self.now.seconds() - tick.second > limit;
        if self.mode == Mode::Cached && self.query.max_age()?.is_some_and(too_old) {
            return Err(Refusal::CacheMiss);
        }
        Ok(())
    }
}
