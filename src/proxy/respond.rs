//! Turns an answer into the response that one caller gets, and counts it: current budget headers,
//! its age, how the cache dealt with it, and an encoding that the caller takes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http::header::{self, HeaderName, HeaderValue};

use super::backend::{Backend, Settings};
use super::pipeline::Content;
use super::transaction::Transaction;
use crate::api::{Answer, ApiRequest, Origin, RequestContext, Served, StoredResponse};
use crate::body_memory::BodyMemory;
use crate::budget::balance::Balance;
use crate::clock::Moment;
use crate::observe::usage::Outcome;
use crate::offload::off_thread_if_heavy;
use crate::problem::Problem;
use crate::wire::{self, Gzip};

const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
const TRUE_REMAINING: HeaderName = HeaderName::from_static("rationd-remaining");
/// Room for the headers that are added to a stored response's.
const ADDED_HEADERS: usize = 7;

/// How far past its wait budget an answer may wait for memory to be sent from.
const MEMORY_WAIT: Duration = Duration::from_secs(2);

/// A body as it is sent, counted against the body memory until it has been.
pub struct EncodedBody {
    bytes: Bytes,
    is_gzip: bool,
}

/// Everything about a request that its response depends on, beside the answer.
struct Responder<'a> {
    settings: &'a Settings,
    context: &'a RequestContext,
    request: &'a dyn ApiRequest,
    /// What the request was billed.
    cost: i64,
    now: Moment,
}

/// The body to send, if that takes no wait: for compression, or for memory.
pub fn body_at_once(
    memory: &BodyMemory,
    request: &dyn ApiRequest,
    answer: &Answer,
) -> Option<EncodedBody> {
    let (body, is_gzip) = encoded(request, &answer.response)?;
    let leased = || Some(memory.attach(body.clone(), Arc::new(memory.try_reserve(body.len())?)));
    Some(EncodedBody { bytes: memory.already_counted(body).or_else(leased)?, is_gzip })
}

pub fn hit(
    settings: &Settings,
    context: &RequestContext,
    request: &dyn ApiRequest,
    answer: &Answer,
    body: EncodedBody,
    now: Moment,
) -> Response<Bytes> {
    let outcome =
        if matches!(answer.origin, Origin::Cache) { Outcome::Hit } else { Outcome::Stale };
    Responder { settings, context, request, cost: 0, now }.answer(answer, body, outcome, now)
}

pub async fn miss(transaction: &Transaction, result: Result<Answer, Problem>) -> Response<Content> {
    let Transaction { settings, context, request, .. } = transaction;
    let with_body = async {
        let answer = result?;
        let body = tokio::time::timeout_at(
            transaction.fallback_deadline(MEMORY_WAIT),
            body_in_turn(transaction, &answer.response),
        );
        Ok((body.await.map_err(|_| Problem::out_of_memory())?, answer))
    };
    let (result, now) = (with_body.await, transaction.now());
    let responder =
        Responder { settings, context, request: &**request, cost: transaction.cost(), now };
    let (body, answer) = match result {
        Ok(ready) => ready,
        Err(problem) => return responder.problem(problem).map(Content::Whole),
    };
    // A hit's age is taken when it was found fresh, however long it then took to load and join. It
    // may have been stored after the request arrived.
    let outcome = transaction.outcome(&answer);
    let found_fresh = transaction
        .arrived()
        .max(
            answer
                .response
                .policy()
                .map(|it| it.received)
                .or(answer.response.sent())
                .unwrap_or_default(),
        )
        .min(now);
    let stream = answer.fetched().and_then(|fetched| fetched.stream.as_ref()?.lock().take());
    let response = responder.answer(
        &answer,
        body,
        outcome,
        if outcome == Outcome::Hit { found_fresh } else { now },
    );
    response.map(|body| stream.map_or(Content::Whole(body), Content::Stream))
}

/// The stored form that the caller takes, and whether it is gzip. `None` if it takes only gzip, and there is none.
fn encoded<'a>(
    request: &dyn ApiRequest,
    response: &'a StoredResponse,
) -> Option<(&'a Bytes, bool)> {
    match (request.gzip(), &response.gzip) {
        (Gzip::Accepted | Gzip::Required, Some(compressed)) => Some((compressed, true)),
        (Gzip::Required, None) if !response.body.is_empty() => None,
        _ => Some((&response.body, false)),
    }
}

/// The body to send, once there is memory for it.
async fn body_in_turn(transaction: &Transaction, response: &StoredResponse) -> EncodedBody {
    let memory = &transaction.backend.memory;
    let (body, is_gzip) = match encoded(&*transaction.request, response) {
        Some((body, is_gzip)) => (body.clone(), is_gzip),
        None => {
            let (plain, lease) =
                (response.body.clone(), transaction.reserve_memory(response.body.len()).await);
            let compress =
                move || (wire::gzip(&plain).map_or((plain, false), |it| (it, true)), lease).0;
            off_thread_if_heavy(response.body.len(), compress).await
        }
    };
    if let Some(bytes) = memory.already_counted(&body) {
        return EncodedBody { bytes, is_gzip };
    }
    let lease = transaction.reserve_memory(body.len()).await;
    transaction.hold_memory(None);
    // Others who waited for the same fetch may be sending a larger form under this lease.
    if Arc::strong_count(&lease) == 1 {
        lease.shrink_to(body.len());
    }
    EncodedBody { bytes: memory.attach(body, lease), is_gzip }
}

impl Backend {
    /// For a request that was turned away before it had an account.
    pub fn refuse(&self, problem: Problem) -> Response<Bytes> {
        let outcome = problem.outcome();
        with_common_headers(
            problem.into_response(),
            &self.settings(),
            None,
            0,
            cache_status(outcome, false),
        )
    }
}

impl Responder<'_> {
    fn answer(
        &self,
        answer: &Answer,
        body: EncodedBody,
        outcome: Outcome,
        aged_at: Moment,
    ) -> Response<Bytes> {
        let (stored, now) = (&answer.response, self.now);
        let mut response = Response::new(body.bytes);
        (*response.status_mut(), *response.headers_mut()) =
            (stored.status, stored.headers.to_map(ADDED_HEADERS));
        let (headers, age) = (response.headers_mut(), stored.age(aged_at));
        if body.is_gzip {
            headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        if let Some(age) = age.filter(|_| !matches!(outcome, Outcome::Miss | Outcome::Bypass)) {
            headers.insert(header::AGE, age.as_secs().into());
        }
        let was_revalidated =
            answer.fetched().is_some_and(|it| it.upstream_status != stored.status);
        let status = if was_revalidated {
            "rationd; fwd=stale; fwd-status=304"
        } else {
            cache_status(outcome, age.is_some())
        };
        let saved = if outcome == Outcome::Fallback { 0 } else { stored.cost - self.cost };
        let mut response = self.complete(response, outcome, status, saved);
        self.request.finish(&mut response, &Served { answer, outcome, age, now });
        response
    }

    fn problem(&self, problem: Problem) -> Response<Bytes> {
        let outcome = problem.outcome();
        self.complete(problem.into_response(), outcome, cache_status(outcome, false), 0)
    }

    fn complete(
        &self,
        response: Response<Bytes>,
        outcome: Outcome,
        cache_status: &'static str,
        saved: i64,
    ) -> Response<Bytes> {
        let caller = &self.context.caller;
        caller.consumer.tallies[self.request.endpoint()].answered(outcome, saved);
        tracing::debug!(
            result = outcome.label(),
            status = response.status().as_u16(),
            cost = self.cost,
            consumer = caller.consumer.name(),
            "{}",
            caller.reported_account.scrub(&self.context.path)
        );
        with_common_headers(
            response,
            self.settings,
            caller.reported_account.balance(self.now),
            self.cost,
            cache_status,
        )
    }
}

fn with_common_headers(
    mut response: Response<Bytes>,
    settings: &Settings,
    balance: Option<Balance>,
    cost: i64,
    cache_status: &'static str,
) -> Response<Bytes> {
    let headers = response.headers_mut();
    settings.api.add_budget_headers(headers, balance, cost);
    if let Some(balance) = balance {
        headers.insert(TRUE_REMAINING, balance.remaining.into());
    }
    headers.append(CACHE_STATUS, HeaderValue::from_static(cache_status));
    response
}

/// RFC 9211.
fn cache_status(outcome: Outcome, is_stored: bool) -> &'static str {
    match outcome {
        Outcome::Hit => "rationd; hit",
        Outcome::Partial => "rationd; fwd=partial; stored",
        Outcome::Collapsed => "rationd; fwd=miss; collapsed",
        Outcome::Miss if is_stored => "rationd; fwd=miss; stored",
        Outcome::Miss => "rationd; fwd=miss",
        Outcome::Bypass => "rationd; fwd=bypass",
        Outcome::Stale => "rationd; fwd=stale; detail=stale",
        Outcome::Fallback => "rationd; fwd=miss; detail=fallback",
        Outcome::Refused => "rationd; detail=refused",
        Outcome::Error => "rationd; detail=error",
    }
}
