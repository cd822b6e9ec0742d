//! One provider: an upstream like any other, with what it has lately said and how it has fared.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use http::header;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use super::quote::{ProviderResult, Quote};
use super::watched::Watched;
use super::{Want, vendors};
use crate::api::http::StandardDialect;
use crate::api::marketdata::calendar::Calendar;
use crate::budget::consumers::{Lane, Payer};
use crate::budget::ledger::Ledger;
use crate::clock::{Clock, Moment};
use crate::config::{self, Vendor};
use crate::observe::failures::FailureKind;
use crate::upstream::in_flight::InFlight;
use crate::upstream::{
    Account, Call, ClientError, Common, Fault, Message, Terms, Upstream, Waiters,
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
pub struct LastAnswer {
    /// Its last price, and when that was fetched. A later denial does not take it away.
    pub quote: Option<(Quote, Moment)>,
    is_denied: bool,
    sent: Moment,
}

pub struct Provider {
    pub upstream: Arc<Upstream>,
    pub settings: config::ProviderSettings,
    account: Arc<Account>,
    answers: moka::sync::Cache<String, Arc<LastAnswer>>,
    in_flight: InFlight<(), ()>,
    watched: Mutex<Watched>,
    results: Mutex<VecDeque<(Moment, bool)>>,
    clock: Clock,
}

fn key(symbol: &str, extended: bool) -> String {
    format!("{symbol} {extended}")
}

impl Provider {
    pub fn new(
        settings: config::ProviderSettings,
        retry: &config::RetrySettings,
        common: Common,
    ) -> Result<Arc<Self>, ClientError> {
        let retry = config::RetrySettings { retries_server_errors: true, ..retry.clone() };
        let upstream = Upstream::new(
            settings.vendor.name(),
            settings.link.clone(),
            retry,
            Arc::new(StandardDialect),
            common.clone(),
        )?;
        let mut account = Account::new(settings.key.clone(), &settings.link, Ledger::default());
        account.companion = settings.secret.clone().map(|secret| (vendors::SECRET_HEADER, secret));
        let answers = moka::sync::Cache::builder()
            .max_capacity(REMEMBERED_SYMBOLS)
            .eviction_policy(moka::policy::EvictionPolicy::lru())
            .build();
        Ok(Arc::new(Self {
            upstream,
            settings,
            account: Arc::new(account),
            answers,
            in_flight: InFlight::default(),
            watched: Mutex::default(),
            results: Mutex::default(),
            clock: common.clock,
        }))
    }

    pub fn last_answer(&self, symbol: &str, extended: bool) -> Option<Arc<LastAnswer>> {
        self.answers.get(&key(symbol, extended))
    }

    pub fn forget(&self) {
        self.answers.invalidate_all();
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

    /// Asks for whichever of `symbols` it was not asked for lately, and waits as long as `want` can.
    pub async fn refresh(self: &Arc<Self>, symbols: &[&String], want: &Want<'_>) {
        let (deadline, now) = (Instant::now() + want.patience, self.clock.now());
        let is_recent = |last_answer: Arc<LastAnswer>| match self.settings.vendor {
            _ if now < last_answer.sent => false,
            _ if last_answer.is_denied => now.since(last_answer.sent) < DENIAL_LASTS,
            Vendor::Polygon => now.since(last_answer.sent) < CLOSE_LASTS,
            _ => (want.is_fresh)(last_answer.sent),
        };
        let mut waits = Vec::new();
        {
            let (mut in_flight, mut unasked) = (self.in_flight.lock(), Vec::new());
            for symbol in symbols
                .iter()
                .filter(|symbol| !self.last_answer(symbol, want.extended).is_some_and(is_recent))
            {
                match in_flight.get(&key(symbol, want.extended)).last() {
                    Some(flight) => {
                        waits.push((flight.clone(), flight.call.waiters.join(want.lane, deadline)))
                    }
                    None => unasked.push((*symbol).clone()),
                }
            }
            // A slow provider gets to only some of them, so the longest unheard of go first.
            unasked.sort_by_cached_key(|symbol| {
                self.last_answer(symbol, want.extended).map(|last_answer| last_answer.sent)
            });
            let room =
                vendors::symbols_per_call(self.settings.vendor).saturating_sub(unasked.len());
            let is_due = |symbol: &String| {
                !self.last_answer(symbol, want.extended).is_some_and(is_recent)
                    && in_flight.get(&key(symbol, want.extended)).is_empty()
            };
            let mut extra = self.watched.lock().note(symbols, want.extended, now);
            extra.retain(|symbol| {
                !unasked.is_empty() && !unasked.contains(symbol) && is_due(symbol)
            });
            unasked.extend(extra.into_iter().take(room));
            for batch in unasked.chunks(vendors::symbols_per_call(self.settings.vendor)) {
                let (waiters, waiter) = Waiters::new(want.lane, deadline);
                let call =
                    self.call(vendors::quote_target(&self.settings, batch), want.lane, waiters);
                let keys = batch.iter().map(|symbol| key(symbol, want.extended).into()).collect();
                let work = self.clone().fetch(
                    call.clone(),
                    batch.to_vec(),
                    want.extended,
                    want.calendar.clone(),
                );
                waits.push((in_flight.start(keys, call, (), work), waiter));
            }
        }
        let results =
            futures_util::future::join_all(waits.iter().map(|(flight, _)| flight.result()));
        let _ = tokio::time::timeout_at(deadline, results).await;
    }

    /// `Garbled` also stands for a provider that could not be asked.
    pub async fn name(self: &Arc<Self>, symbol: &str) -> ProviderResult<String> {
        let Some(target) = vendors::name_target(&self.settings, symbol) else {
            return ProviderResult::Nothing;
        };
        let lane = Payer::daemon().lane;
        let (waiters, _waiter) = Waiters::new(&lane, Instant::now() + self.settings.link.timeout);
        let (provider, call) = (self.clone(), self.call(target, &lane, waiters));
        match tokio::spawn(async move { provider.ask(call).await }).await {
            Ok(Ok((ProviderResult::Some(body), _))) => {
                vendors::read_name(self.settings.vendor, &body).into()
            }
            Ok(Ok((ProviderResult::Nothing, _))) => ProviderResult::Nothing,
            _ => ProviderResult::Garbled,
        }
    }

    fn call(&self, target: String, lane: &Lane, waiters: Waiters) -> Arc<Call> {
        // A provider's calls are not credits, so they go on nobody's bill.
        let payer = Payer { lane: lane.clone(), ..Payer::daemon() };
        Arc::new(Call::new(
            self.account.clone(),
            payer,
            waiters,
            Terms::once(target, Some(SERVICE), 1),
        ))
    }

    async fn fetch(
        self: Arc<Self>,
        mut call: Arc<Call>,
        mut symbols: Vec<String>,
        extended: bool,
        calendar: Calendar,
    ) -> Result<(), Fault> {
        let remember = |symbol: &str, quote: Option<Quote>, sent| {
            let is_denied = quote.is_none();
            let quote = quote
                .map(|quote| (quote, sent))
                .or_else(|| self.last_answer(symbol, extended)?.quote.clone());
            self.answers
                .insert(key(symbol, extended), Arc::new(LastAnswer { quote, is_denied, sent }))
        };
        loop {
            let (body, sent) =
                match self.ask(call.clone()).await.inspect_err(|fault| self.note_fault(fault))? {
                    (ProviderResult::Some(body), sent) => (body, sent),
                    (ProviderResult::Nothing, sent) => {
                        symbols.iter().for_each(|symbol| remember(symbol, None, sent));
                        self.note(true);
                        return Ok(());
                    }
                    (ProviderResult::Garbled, _) => {
                        self.note(false);
                        return Ok(());
                    }
                };
            if let Some(place) = vendors::refused_symbol(&body)
                .and_then(|named| symbols.iter().position(|symbol| symbol == named))
            {
                remember(&symbols.remove(place), None, sent);
                if symbols.is_empty() {
                    self.note(true);
                    return Ok(());
                }
                call = self.call(
                    vendors::quote_target(&self.settings, &symbols),
                    &call.payer.lane,
                    call.waiters.clone(),
                );
                continue;
            }
            for symbol in &symbols {
                match vendors::read_quote(&self.settings, &body, symbol, extended, &calendar) {
                    ProviderResult::Some(quote) => remember(
                        symbol,
                        Some(quote).filter(|quote| quote.updated < sent + MOST_SKEW),
                        sent,
                    ),
                    ProviderResult::Nothing => remember(symbol, None, sent),
                    ProviderResult::Garbled => {
                        self.upstream.report(
                            &call,
                            FailureKind::Parse,
                            None,
                            &format!(
                                "the answer is not a quote; it begins: {}",
                                call.excerpt(body.to_string().as_bytes())
                            ),
                        );
                        self.note(false);
                        return Ok(());
                    }
                }
            }
            self.note(true);
            return Ok(());
        }
    }

    async fn ask(&self, call: Arc<Call>) -> Result<(ProviderResult<Value>, Moment), Fault> {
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
                FailureKind::Parse,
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

    fn note(&self, worked: bool) {
        let mut results = self.results.lock();
        results.truncate(19);
        results.push_front((self.clock.now(), worked));
    }
}
