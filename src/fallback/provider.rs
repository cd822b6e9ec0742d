//! One provider: an upstream like any other, with what it has lately said and how it has fared.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use http::header;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use super::quote::{Found, Quote};
use super::watched::Watched;
use super::{Want, vendors};
use crate::clock::{Clock, Moment};
use crate::config::{self, Profile, Vendor};
use crate::marketdata::calendar::Calendar;
use crate::observe::failures::{Kind, RecentFailures};
use crate::upstream::flights::Flights;
use crate::upstream::{
    Account, Call, ClientError, Demand, Fault, Lane, Ledger, Message, Payer, Terms, Upstream,
};
use crate::wire;

const SERVICE: &str = "quotes";
const REMEMBERED_SYMBOLS: u64 = 20_000;
/// A provider is judged on its calls of the last minute. With none, it gets its place back.
const MEMORY: Duration = Duration::from_secs(60);
const ENOUGH_TO_JUDGE: usize = 4;
/// Finnhub now and then denies a symbol that it has, so a denial is believed only briefly.
const DENIAL_LASTS: Duration = Duration::from_secs(10);
/// Polygon's close changes once a day, and its five calls a minute must go round.
const CLOSE_LASTS: Duration = Duration::from_secs(300);
/// A price from further in the future than clocks differ would outrank every true one.
const MOST_SKEW: Duration = Duration::from_secs(300);

/// What a provider has said of a symbol.
#[derive(Debug)]
pub struct Word {
    /// Its last price, and when that was fetched. A later denial does not take it away.
    pub quote: Option<(Quote, Moment)>,
    is_denied: bool,
    sent: Moment,
}

pub struct Provider {
    pub upstream: Arc<Upstream>,
    pub settings: config::Provider,
    account: Arc<Account>,
    words: moka::sync::Cache<String, Arc<Word>>,
    flights: Flights<()>,
    watched: Mutex<Watched>,
    results: Mutex<VecDeque<(Moment, bool)>>,
    clock: Clock,
}

fn key(symbol: &str, extended: bool) -> String {
    format!("{symbol} {extended}")
}

impl Provider {
    pub fn new(
        settings: config::Provider,
        retry: &config::Retry,
        failures: Arc<RecentFailures>,
        clock: Clock,
    ) -> Result<Arc<Self>, ClientError> {
        let retry = config::Retry { profile: Profile::Http, ..retry.clone() };
        let upstream = Upstream::new(
            settings.vendor.name(),
            settings.link.clone(),
            retry,
            failures,
            clock.clone(),
        )?;
        let mut account = Account::new(settings.key.clone(), &settings.link, Ledger::default());
        account.companion = settings.secret.clone().map(|secret| (vendors::SECRET_HEADER, secret));
        let words = moka::sync::Cache::builder()
            .max_capacity(REMEMBERED_SYMBOLS)
            .eviction_policy(moka::policy::EvictionPolicy::lru())
            .build();
        Ok(Arc::new(Self {
            upstream,
            settings,
            account: Arc::new(account),
            words,
            flights: Flights::default(),
            watched: Mutex::default(),
            results: Mutex::default(),
            clock,
        }))
    }

    pub fn word(&self, symbol: &str, extended: bool) -> Option<Arc<Word>> {
        self.words.get(&key(symbol, extended))
    }

    pub fn forget(&self) {
        self.words.invalidate_all();
    }

    /// Over the last minute, counting an answer that could not be used as a failure.
    pub fn success_rate(&self) -> Option<(f64, usize)> {
        let (now, results) = (self.clock.now(), self.results.lock());
        let recent: Vec<bool> = results
            .iter()
            .filter(|(at, _)| now.since(*at) < MEMORY)
            .map(|(_, worked)| *worked)
            .collect();
        (!recent.is_empty()).then(|| {
            (
                recent.iter().filter(|worked| **worked).count() as f64 / recent.len() as f64,
                recent.len(),
            )
        })
    }

    pub fn is_demoted(&self) -> bool {
        self.success_rate().is_some_and(|(rate, calls)| calls >= ENOUGH_TO_JUDGE && rate < 0.5)
    }

    pub fn is_resting(&self) -> bool {
        self.account.with_ledger(|ledger| ledger.paused_until(self.clock.now())).is_some()
    }

    /// Asks for whichever of `symbols` it has not spoken of lately, and waits as long as `want` can.
    pub async fn refresh(self: &Arc<Self>, symbols: &[&String], want: &Want<'_>) {
        let (deadline, now) = (Instant::now() + want.patience, self.clock.now());
        let is_recent = |word: Arc<Word>| match self.settings.vendor {
            _ if now < word.sent => false,
            _ if word.is_denied => now.since(word.sent) < DENIAL_LASTS,
            Vendor::Polygon => now.since(word.sent) < CLOSE_LASTS,
            _ => (want.is_fresh)(word.sent),
        };
        let mut seats = Vec::new();
        {
            let (mut board, mut unasked) = (self.flights.board(), Vec::new());
            for symbol in symbols
                .iter()
                .filter(|symbol| !self.word(symbol, want.extended).is_some_and(is_recent))
            {
                match board.find(&key(symbol, want.extended)) {
                    Some(flight) => {
                        seats.push((flight.clone(), flight.call.demand.join(want.lane, deadline)))
                    }
                    None => unasked.push((*symbol).clone()),
                }
            }
            // A slow provider gets to only some of them, so the longest unheard of go first.
            unasked.sort_by_cached_key(|symbol| {
                self.word(symbol, want.extended).map(|word| word.sent)
            });
            let room =
                vendors::symbols_per_call(self.settings.vendor).saturating_sub(unasked.len());
            let is_due = |symbol: &String| {
                !self.word(symbol, want.extended).is_some_and(is_recent)
                    && board.find(&key(symbol, want.extended)).is_none()
            };
            let mut riders = self.watched.lock().note(symbols, want.extended, now);
            riders.retain(|symbol| {
                !unasked.is_empty() && !unasked.contains(symbol) && is_due(symbol)
            });
            unasked.extend(riders.into_iter().take(room));
            for batch in unasked.chunks(vendors::symbols_per_call(self.settings.vendor)) {
                let (demand, interest) = Demand::new(want.lane, deadline);
                let call =
                    self.call(vendors::quote_target(&self.settings, batch), want.lane, demand);
                let keys = batch.iter().map(|symbol| key(symbol, want.extended)).collect();
                let work = self.clone().fetch(
                    call.clone(),
                    batch.to_vec(),
                    want.extended,
                    want.calendar.clone(),
                );
                seats.push((board.launch(keys, call, work), interest));
            }
        }
        let landings =
            futures_util::future::join_all(seats.iter().map(|(flight, _)| flight.landing()));
        let _ = tokio::time::timeout_at(deadline, landings).await;
    }

    /// `Garbled` also stands for a provider that could not be asked.
    pub async fn name(self: &Arc<Self>, symbol: &str) -> Found<String> {
        let Some(target) = vendors::name_target(&self.settings, symbol) else {
            return Found::Nothing;
        };
        let lane = Payer::daemon().lane;
        let (demand, _interest) = Demand::new(&lane, Instant::now() + self.settings.link.timeout);
        let (provider, call) = (self.clone(), self.call(target, &lane, demand));
        match tokio::spawn(async move { provider.ask(call).await }).await {
            Ok(Ok((Found::Some(body), _))) => {
                vendors::read_name(self.settings.vendor, &body).into()
            }
            Ok(Ok((Found::Nothing, _))) => Found::Nothing,
            _ => Found::Garbled,
        }
    }

    fn call(&self, target: String, lane: &Lane, demand: Demand) -> Arc<Call> {
        // A provider's calls are not credits, so they go on nobody's bill.
        let payer = Payer { lane: lane.clone(), ..Payer::daemon() };
        Arc::new(Call::new(
            self.account.clone(),
            payer,
            demand,
            Terms::once(target, Some(SERVICE), 1),
        ))
    }

    async fn fetch(
        self: Arc<Self>,
        mut call: Arc<Call>,
        mut symbols: Vec<String>,
        extended: bool,
        calendar: Calendar,
    ) -> Result<Arc<()>, Fault> {
        let remember = |symbol: &str, quote: Option<Quote>, sent| {
            let is_denied = quote.is_none();
            let quote = quote
                .map(|quote| (quote, sent))
                .or_else(|| self.word(symbol, extended)?.quote.clone());
            self.words.insert(key(symbol, extended), Arc::new(Word { quote, is_denied, sent }))
        };
        loop {
            let (body, sent) =
                match self.ask(call.clone()).await.inspect_err(|fault| self.note_fault(fault))? {
                    (Found::Some(body), sent) => (body, sent),
                    (Found::Nothing, sent) => {
                        symbols.iter().for_each(|symbol| remember(symbol, None, sent));
                        return Ok(self.note(true));
                    }
                    (Found::Garbled, _) => return Ok(self.note(false)),
                };
            if let Some(place) = vendors::refused_symbol(&body)
                .and_then(|named| symbols.iter().position(|symbol| symbol == named))
            {
                remember(&symbols.remove(place), None, sent);
                if symbols.is_empty() {
                    return Ok(self.note(true));
                }
                call = self.call(
                    vendors::quote_target(&self.settings, &symbols),
                    &call.payer.lane,
                    call.demand.clone(),
                );
                continue;
            }
            for symbol in &symbols {
                match vendors::read_quote(&self.settings, &body, symbol, extended, &calendar) {
                    Found::Some(quote) => remember(
                        symbol,
                        Some(quote).filter(|quote| quote.updated < sent + MOST_SKEW),
                        sent,
                    ),
                    Found::Nothing => remember(symbol, None, sent),
                    Found::Garbled => {
                        self.upstream.report(
                            &call,
                            Kind::Parse,
                            None,
                            &format!(
                                "the answer is not a quote; it begins: {}",
                                call.excerpt(body.to_string().as_bytes())
                            ),
                        );
                        return Ok(self.note(false));
                    }
                }
            }
            return Ok(self.note(true));
        }
    }

    async fn ask(&self, call: Arc<Call>) -> Result<(Found<Value>, Moment), Fault> {
        let message =
            Message { headers: vendors::headers(self.settings.vendor), ..Message::default() };
        let answer = self.upstream.call(call.clone(), message).await?;
        let is_json = wire::text(&answer.headers, header::CONTENT_TYPE)
            .is_some_and(|kind| kind.starts_with("application/json"));
        let body = serde_json::from_slice::<Value>(&answer.body).ok().filter(|_| is_json);
        if answer.status == 200 && body.is_none() {
            let message =
                format!("the body is not JSON; it begins: {}", call.excerpt(&answer.body));
            self.upstream.report(
                &call,
                Kind::Parse,
                Some((answer.status, &answer.headers)),
                &message,
            );
        }
        Ok((vendors::read_status(self.settings.vendor, answer.status.as_u16(), body), answer.sent))
    }

    /// Our own refusals say nothing of the provider.
    fn note_fault(&self, fault: &Fault) {
        if !fault.is_personal()
            && !matches!(fault, Fault::Closed { .. } | Fault::BreakerOpen { .. })
        {
            self.note(false);
        }
    }

    fn note(&self, worked: bool) -> Arc<()> {
        let mut results = self.results.lock();
        results.truncate(19);
        results.push_front((self.clock.now(), worked));
        Arc::new(())
    }
}
