//! The four providers on loopback, each with its own paths, keys, spellings, limits and errors.
//!
//! They share one market on the world's clock. Every stock trades at $82 plus twice the day of the
//! month, so $102 on the rig's Tuesday after $100 on Monday, and $0.50 higher in extended hours.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use http::{HeaderMap, StatusCode, Uri};
use jiff::civil::{Date, Weekday};
use parking_lot::Mutex;
use rationd::clock::{Clock, Moment};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::rig::*;

pub const JSON: &str = "application/json; charset=utf-8";
pub const HTML: &str = "text/html";
pub const KEYS: [(&str, &str); 4] = [
    ("ALPACA_API_KEY", "alpaca-key-0123456789"),
    ("ALPACA_SECRET_KEY", "alpaca-secret-0123456789"),
    ("FINNHUB_API_KEY", "finnhub-key-0123456789"),
    ("POLYGON_API_KEY", "polygon-key-0123456789"),
];

const EARLY: u16 = 4 * 60;
const OPEN: u16 = 9 * 60 + 30;
const CLOSE: u16 = 16 * 60;
const LATE: u16 = 20 * 60;

/// Status, content type and body.
type MockResponse = (u16, &'static str, String);

#[derive(Clone, Debug)]
pub struct ProviderCall {
    pub target: String,
    pub headers: HeaderMap,
    at: Moment,
}

#[derive(Default)]
struct MockState {
    seen: Vec<ProviderCall>,
    scripted: Option<MockResponse>,
    lacking: Vec<String>,
    sides: Option<(f64, f64)>,
}

#[derive(Clone)]
pub struct MockProvider {
    pub name: &'static str,
    url: String,
    clock: Clock,
    state: Arc<Mutex<MockState>>,
    held: watch::Sender<bool>,
}

/// A daemon with these providers, whose primary has not failed yet.
pub async fn with_providers<const N: usize>(
    time: &str,
    names: [&'static str; N],
    settings: &str,
) -> (World, Daemon, [MockProvider; N]) {
    let (world, mut providers) = (World::at(time).await, Vec::new());
    let mut settings = format!("fallback.providers = {names:?}\n{settings}\n");
    for name in names {
        let provider = MockProvider::start(name, &world).await;
        settings += &provider.settings();
        providers.push(provider);
    }
    let daemon = launch_with_keys(&world, &settings).await;
    (world, daemon, std::array::from_fn(|n| providers[n].clone()))
}

/// The same, with a primary that answers every data call with a 500, which is not retried.
pub async fn in_outage<const N: usize>(
    time: &str,
    names: [&'static str; N],
    settings: &str,
) -> (World, Daemon, [MockProvider; N]) {
    let (world, daemon, providers) = with_providers(time, names, settings).await;
    world.fail_always("/v1/", error(500));
    (world, daemon, providers)
}

pub async fn launch_with_keys(world: &World, settings: &str) -> Daemon {
    let mut command = world.command(&world.dir(), settings);
    command.envs(KEYS);
    Daemon::launch(command).await
}

pub fn price(symbol: &str) -> String {
    format!("/v1/stocks/prices/{symbol}/")
}

impl Reply {
    pub fn source(&self) -> &str {
        self.header("rationd-source")
    }

    /// These columns of the first row.
    pub fn cells(&self, columns: &str) -> Value {
        let body = self.json();
        columns
            .split(' ')
            .map(|name| body.get(name).unwrap_or_else(|| panic!("{self:?}"))[0].clone())
            .collect()
    }
}

impl MockProvider {
    pub async fn start(name: &'static str, world: &World) -> Self {
        let ((listener, url), (state, held)) = (bind().await, Default::default());
        let provider = Self { name, url, clock: world.clock.clone(), state, held };
        let serving = provider.clone();
        let router = axum::Router::new()
            .fallback(move |uri: Uri, headers: HeaderMap| serving.clone().serve(uri, headers));
        tokio::spawn(async { axum::serve(listener, router).await });
        provider
    }

    /// The interval waits on the real clock, so it is left out.
    pub fn settings(&self) -> String {
        let Self { name, url, .. } = self;
        format!("fallback.{name}.url = '{url}'\nfallback.{name}.min_interval = '0s'\n")
    }

    pub fn seen(&self) -> Vec<ProviderCall> {
        self.state.lock().seen.clone()
    }

    pub fn calls(&self) -> usize {
        self.state.lock().seen.len()
    }

    pub fn targets(&self) -> Vec<String> {
        self.seen().into_iter().map(|seen| seen.target).collect()
    }

    /// Gives this answer to every call, until it is healed.
    pub fn script(&self, status: u16, content_type: &'static str, body: &str) {
        self.state.lock().scripted = Some((status, content_type, body.to_owned()));
    }

    pub fn heal(&self) {
        let mut state = self.state.lock();
        (state.scripted, state.lacking) = Default::default();
    }

    /// No provider has a symbol that starts with ZZ, and this one now lacks `symbol` too.
    pub fn lack(&self, symbol: &str) {
        self.state.lock().lacking.push(symbol.to_owned());
    }

    /// Alpaca's bid and request.
    pub fn quote_sides(&self, bid: f64, request: f64) {
        self.state.lock().sides = Some((bid, request));
    }

    /// While this is on, calls arrive and get no answer.
    pub fn hold(&self, is_held: bool) {
        self.held.send_replace(is_held);
    }

    async fn serve(self, uri: Uri, headers: HeaderMap) -> Response {
        let seen = ProviderCall { target: uri.to_string(), headers, at: self.clock.now() };
        self.state.lock().seen.push(seen.clone());
        self.held.subscribe().wait_for(|is_held| !is_held).await.unwrap();
        let (state, now) = (self.state.lock(), self.clock.now());
        let query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let request = MockRequest {
            path: uri.path(),
            query: query.into_owned().collect(),
            headers: &seen.headers,
            state: &state,
            now,
        };
        let (status, content_type, body) =
            state.scripted.clone().unwrap_or_else(|| match self.name {
                "alpaca" => request.alpaca(),
                "finnhub" => request.finnhub(),
                "yahoo" => request.yahoo(),
                _ => request.polygon(),
            });
        (StatusCode::from_u16(status).unwrap(), [("content-type", content_type)], body)
            .into_response()
    }
}

/// The last trade of a session.
#[derive(Clone, Copy)]
struct Trade {
    day: Date,
    at: Moment,
    price: f64,
}

impl Trade {
    fn latest(now: Moment, opens: u16, closes: u16) -> Self {
        let mut day = now.new_york().date();
        while matches!(day.weekday(), Weekday::Saturday | Weekday::Sunday)
            || now < Moment::at_minute(day, opens)
        {
            day = day.yesterday().unwrap();
        }
        let at = now.min(Moment::at_minute(day, closes));
        let is_regular =
            (Moment::at_minute(day, OPEN)..=Moment::at_minute(day, CLOSE)).contains(&at);
        Self {
            day,
            at,
            price: 82.0 + 2.0 * f64::from(day.day()) + if is_regular { 0.0 } else { 0.5 },
        }
    }

    fn regular(now: Moment) -> Self {
        Self::latest(now, OPEN, CLOSE)
    }

    fn extended(now: Moment) -> Self {
        Self::latest(now, EARLY, LATE)
    }

    fn close_before(self) -> Self {
        Self::regular(Moment::at_minute(self.day, 0))
    }
}

struct MockRequest<'a> {
    path: &'a str,
    query: HashMap<String, String>,
    headers: &'a HeaderMap,
    state: &'a MockState,
    now: Moment,
}

fn answer(status: u16, body: Value) -> MockResponse {
    (status, JSON, body.to_string())
}

fn page(status: u16) -> MockResponse {
    (status, HTML, format!("<html><body><h1>{status}</h1></body></html>"))
}

impl MockRequest<'_> {
    fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    fn is_over(&self, a_minute: usize) -> bool {
        let is_recent = |seen: &&ProviderCall| self.now.since(seen.at) < Duration::from_secs(60);
        self.state.seen.iter().filter(is_recent).count() > a_minute
    }

    /// `foreign` is the mark of a share class that this provider does not use.
    fn has(&self, symbol: &str, foreign: char) -> bool {
        !symbol.starts_with("ZZ")
            && !symbol.contains(foreign)
            && !self.state.lacking.iter().any(|lacked| lacked == symbol)
    }

    fn alpaca(&self) -> MockResponse {
        let keys = (self.header("apca-api-key-id"), self.header("apca-api-secret-key"));
        if keys != (KEYS[0].1, KEYS[1].1) {
            return page(401);
        } else if self.is_over(200) {
            return answer(429, json!({"message": "too many requests."}));
        } else if self.path != "/v2/stocks/snapshots" {
            return answer(404, json!({"message": "Not Found"}));
        }
        let symbols = self.query["symbols"].split(',');
        let is_invalid = |symbol: &&str| symbol.contains(|c: char| c == '-' || c.is_ascii_digit());
        if let Some(symbol) = symbols.clone().find(is_invalid) {
            let message = format!("code=400, message=invalid symbol: {symbol}");
            return answer(400, json!({"message": message}));
        }
        let feed = &*self.query["feed"];
        let now = self.now - Duration::from_secs(if feed == "delayed_sip" { 900 } else { 0 });
        let (trade, daily) = (Trade::extended(now), Trade::regular(now));
        let (bid, request) = self.state.sides.unwrap_or((trade.price - 0.01, trade.price + 0.03));
        let time = trade.at.timestamp().strftime("%Y-%m-%dT%H:%M:%S%.9fZ").to_string();
        let bar = |close: Trade| {
            let volume = if feed == "iex" { 20_000 } else { 1_000_000 };
            json!({"c": close.price, "v": volume, "t": Moment::at_minute(close.day, 0).timestamp()})
        };
        let snapshot = json!({
            "latestTrade": {"p": trade.price, "s": 10, "t": time},
            "latestQuote": {"bp": bid, "bs": 300, "ap": request, "as": 200, "t": time},
            "dailyBar": bar(daily),
            "prevDailyBar": bar(daily.close_before()),
        });
        let known = symbols.filter(|symbol| self.has(symbol, '-'));
        answer(200, known.map(|symbol| (symbol, snapshot.clone())).collect())
    }

    fn finnhub(&self) -> MockResponse {
        if self.header("x-finnhub-token") != KEYS[2].1 {
            return answer(401, json!({"error": "Invalid API key"}));
        } else if self.is_over(60) {
            return answer(429, json!({"error": "API limit reached. Please try again later."}));
        }
        let (symbol, trade) = (&self.query["symbol"], Trade::regular(self.now));
        let base = trade.close_before().price;
        let body = match (self.path, self.has(symbol, ',')) {
            ("/api/v1/quote", true) => json!({
                "c": trade.price, "d": trade.price - base, "dp": (trade.price / base - 1.0) * 100.0,
                "pc": base, "t": trade.at.seconds(),
            }),
            ("/api/v1/quote", false) => json!({"c": 0, "d": null, "dp": null, "pc": 0, "t": 0}),
            ("/api/v1/stock/profile2", true) if symbol != "SPY" => {
                json!({"name": format!("{symbol} Inc"), "ticker": symbol})
            }
            ("/api/v1/stock/profile2", _) => json!({}),
            _ => return answer(403, json!({"error": "You don't have access to this resource."})),
        };
        answer(200, body)
    }

    fn yahoo(&self) -> MockResponse {
        let agent = self.header("user-agent");
        if !agent.starts_with("Mozilla/5.0 (compatible; rationd/") || self.is_over(60) {
            return (429, "text/plain", "Too Many Requests\r\n".to_owned());
        }
        let Some(symbol) = self.path.strip_prefix("/v8/finance/chart/") else {
            return answer(401, json!({"finance": {"error": {"description": "Invalid Crumb"}}}));
        };
        if !self.has(symbol, '.') {
            let error = json!({"code": "Not Found", "description": "No data found"});
            return answer(404, json!({"chart": {"result": null, "error": error}}));
        }
        let regular = Trade::regular(self.now);
        let has_all_hours = self.query.get("includePrePost").is_some_and(|value| value == "true");
        let latest = if has_all_hours { Trade::extended(self.now) } else { regular };
        let minutes = [-120, -60, 0].map(|back| latest.at.seconds() / 60 * 60 + back);
        let mut chart = json!({
            "meta": {
                "symbol": symbol, "longName": format!("{symbol} Incorporated"),
                "regularMarketPrice": regular.price, "regularMarketTime": regular.at.seconds(),
                "regularMarketVolume": 1_000_000, "previousClose": regular.close_before().price,
                "chartPreviousClose": 50.0,
            },
            "indicators": {"quote": [{}]},
        });
        // The range is today's, and the minute under way has no close yet.
        if latest.day == self.now.new_york().date() {
            chart["timestamp"] = json!(minutes);
            chart["indicators"]["quote"][0]["close"] =
                json!([latest.price - 1.0, latest.price, null]);
        }
        answer(200, json!({"chart": {"result": [chart], "error": null}}))
    }

    fn polygon(&self) -> MockResponse {
        if self.header("authorization") != format!("Bearer {}", KEYS[3].1) {
            return answer(401, json!({"status": "ERROR", "error": "Unknown API Key"}));
        } else if self.is_over(5) {
            return answer(429, json!({"status": "ERROR", "error": "Too many requests a minute"}));
        }
        let close = Trade::regular(Moment::at_minute(self.now.new_york().date(), 0));
        let body = match self.path.split('/').collect::<Vec<_>>()[1..] {
            ["v2", "aggs", "ticker", symbol, "prev"] if self.has(symbol, '-') => json!({
                "status": "OK", "ticker": symbol, "resultsCount": 1,
                "results": [{"T": symbol, "c": close.price, "v": 1.5e6, "t": close.at.0}],
            }),
            ["v2", "aggs", "ticker", symbol, "prev"] => {
                json!({"status": "OK", "ticker": symbol, "resultsCount": 0})
            }
            ["v3", "reference", "tickers", symbol] if self.has(symbol, '-') => {
                json!({"status": "OK", "results": {"name": format!("{symbol} Corp.")}})
            }
            _ => return answer(404, json!({"status": "NOT_FOUND", "message": "Not found."})),
        };
        answer(200, body)
    }
}
