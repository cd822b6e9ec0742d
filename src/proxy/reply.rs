//! Turns an answer into the response that one caller gets: current budget headers, its age, how
//! the cache dealt with it, and an encoding that the caller takes.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Response, StatusCode};

use super::problem::Problem;
use crate::cache::Stored;
use crate::clock::Moment;
use crate::observe::usage::Outcome;
use crate::upstream::{Balance, signals};
use crate::wire::{self, Gzip};

pub const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");
pub const TRUE_REMAINING: HeaderName = HeaderName::from_static("rationd-remaining");

pub struct Reply {
    pub stored: Arc<Stored>,
    pub outcome: Outcome,
    /// What this request was billed.
    pub cost: i64,
}

/// What a reply depends on besides the answer.
#[derive(Clone, Copy)]
pub struct Circumstances {
    pub balance: Option<Balance>,
    pub advertise_zero: bool,
    pub gzip: Gzip,
    pub now: Moment,
}

impl Reply {
    pub fn of_problem(problem: Problem, cost: i64) -> Self {
        let outcome = problem.outcome();
        Self { stored: Arc::new(problem.into_stored()), outcome, cost }
    }

    pub fn into_response(self, circumstances: &Circumstances) -> Response<Bytes> {
        let packed = match circumstances.gzip {
            Gzip::Refused => None,
            Gzip::Accepted => self.stored.gzip.clone(),
            Gzip::Required if self.stored.body.is_empty() => None,
            Gzip::Required => {
                self.stored.gzip.clone().or_else(|| wire::gzip(&self.stored.body).ok())
            }
        };
        let age =
            self.stored.stamps.oldest().map(|stamp| circumstances.now.since(stamp.sent).as_secs());
        let headers = self.headers(circumstances, age, packed.is_some());
        let mut response = Response::new(packed.unwrap_or_else(|| self.stored.body.clone()));
        *response.headers_mut() = headers;
        *response.status_mut() = match self.outcome {
            Outcome::Stale | Outcome::Fallback => StatusCode::NON_AUTHORITATIVE_INFORMATION,
            _ => self.stored.status,
        };
        response
    }

    fn headers(&self, circumstances: &Circumstances, age: Option<u64>, packed: bool) -> HeaderMap {
        let mut headers = self.stored.headers.to_map(7);
        let (limit, remaining, reset) =
            circumstances.balance.map_or((0, 0, 0), |it| (it.limit, it.remaining, it.window));
        // An SDK that sees 0 stops sending, even what could be answered for free.
        let advertised = if circumstances.advertise_zero { remaining } else { remaining.max(1) };
        headers.insert(signals::LIMIT, limit.into());
        headers.insert(signals::REMAINING, advertised.into());
        headers.insert(signals::RESET, reset.into());
        headers.insert(signals::CONSUMED, self.cost.into());
        headers.extend(circumstances.balance.map(|_| (TRUE_REMAINING, remaining.into())));
        headers.extend(
            age.filter(|_| self.outcome != Outcome::Miss).map(|age| (header::AGE, age.into())),
        );
        headers
            .extend(packed.then_some((header::CONTENT_ENCODING, HeaderValue::from_static("gzip"))));
        headers.append(
            CACHE_STATUS,
            HeaderValue::from_static(cache_status(self.outcome, age.is_some())),
        );
        headers
    }
}

/// RFC 9211.
pub fn cache_status(outcome: Outcome, stored: bool) -> &'static str {
    match outcome {
        Outcome::Hit => "rationd; hit",
        Outcome::Partial => "rationd; fwd=partial; stored",
        Outcome::Collapsed => "rationd; fwd=miss; collapsed",
        Outcome::Miss if stored => "rationd; fwd=miss; stored",
        Outcome::Miss => "rationd; fwd=miss",
        Outcome::Bypass => "rationd; fwd=bypass",
        Outcome::Stale => "rationd; fwd=stale; detail=stale",
        Outcome::Fallback => "rationd; fwd=miss; detail=fallback",
        Outcome::Refused => "rationd; detail=refused",
        Outcome::Error => "rationd; detail=error",
    }
}
