//! Turns an answer into the response that one caller gets, and counts it: current budget headers,
//! its age, how the cache dealt with it, and an encoding that the caller takes.

use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http::header::{self, HeaderName, HeaderValue};

use super::backend::{Backend, Settings};
use super::pipeline::Content;
use super::transaction::Transaction;
use crate::api::{Answer, ApiRequest, Origin, RequestContext, Served, StoredResponse};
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

/// Everything about a request that its response depends on, beside the answer.
struct Responder<'a> {
    settings: &'a Settings,
    context: &'a RequestContext,
    request: &'a dyn ApiRequest,
    /// What the request was billed.
    cost: i64,
    now: Moment,
}

pub fn hit(
    settings: &Settings,
    context: &RequestContext,
    request: &dyn ApiRequest,
    answer: &Answer,
    now: Moment,
) -> Response<Bytes> {
    let outcome =
        if matches!(answer.origin, Origin::Cache) { Outcome::Hit } else { Outcome::Stale };
    Responder { settings, context, request, cost: 0, now }.answer(answer, outcome)
}

pub async fn miss(transaction: &Transaction, result: Result<Answer, Problem>) -> Response<Content> {
    let Transaction { settings, context, request, .. } = transaction;
    let responder =
        |now| Responder { settings, context, request: &**request, cost: transaction.cost(), now };
    let mut answer = match result {
        Ok(answer) => answer,
        Err(problem) => return responder(transaction.now()).problem(problem).map(Content::Whole),
    };
    if must_compress(&**request, &answer) {
        let plain = answer.response.clone();
        let compress = move || StoredResponse {
            gzip: wire::gzip(&plain.body).ok(),
            ..StoredResponse::clone(&plain)
        };
        answer.response = Arc::new(off_thread_if_heavy(answer.response.body.len(), compress).await);
    }
    // A hit's age is taken when it was found fresh, however long it then took to load and join.
    let outcome = transaction.outcome(&answer);
    let now = if outcome == Outcome::Hit { transaction.arrived() } else { transaction.now() };
    let stream = answer.fetched().and_then(|fetched| fetched.stream.as_ref()?.lock().take());
    // A part may have been stored after the request arrived, and must not look like it is from the future.
    let now = now.max(answer.response.sent().unwrap_or_default().min(transaction.now()));
    responder(now)
        .answer(&answer, outcome)
        .map(|body| stream.map_or(Content::Whole(body), Content::Stream))
}

/// Whether the caller takes only gzip, and the answer has no such form yet.
pub fn must_compress(request: &dyn ApiRequest, answer: &Answer) -> bool {
    answer.response.gzip.is_none()
        && !answer.response.body.is_empty()
        && request.gzip() == Gzip::Required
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
    fn answer(&self, answer: &Answer, outcome: Outcome) -> Response<Bytes> {
        let (stored, now) = (&answer.response, self.now);
        let compressed = stored.gzip.as_ref().filter(|_| self.request.gzip() != Gzip::Refused);
        let mut response = Response::new(compressed.unwrap_or(&stored.body).clone());
        (*response.status_mut(), *response.headers_mut()) =
            (stored.status, stored.headers.to_map(ADDED_HEADERS));
        let (headers, age) = (response.headers_mut(), stored.age(now));
        if compressed.is_some() {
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
