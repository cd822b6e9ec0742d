//! The response that one caller gets in the `http` profile.

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderValue};
use http::{Method, Response};

use super::Landed;
use crate::cache::Variant;
use crate::http::credentials::Credentials;
use crate::http::{conditional, links};
use crate::marketdata::endpoint::Endpoint;
use crate::observe::usage::Outcome;
use crate::proxy::problem::Problem;
use crate::proxy::reply::{CACHE_STATUS, TRUE_REMAINING, cache_status};
use crate::proxy::{Ask, Caller, Content, Proxy};
use crate::upstream::dialects;
use crate::wire;

/// Where the caller found the daemon, for the links in its answer.
#[derive(Clone, Default)]
pub struct Entrance {
    host: String,
    prefix: String,
    credential: String,
}

pub struct Request<'a> {
    pub caller: &'a Caller,
    pub method: &'a Method,
    pub headers: &'a HeaderMap,
    pub target: &'a str,
    /// Most answers have no link, so it is worked out only on demand.
    pub door: &'a dyn Fn() -> Entrance,
}

pub struct Served<'a> {
    pub outcome: Outcome,
    /// What this request was billed, and what it would have been direct.
    pub cost: i64,
    pub price: i64,
    /// The upstream's answer to this very request.
    pub from_upstream: Option<&'a Landed>,
}

impl Entrance {
    pub fn of(ask: &Ask<'_>, is_signed: bool, credentials: &Credentials<'_>) -> Self {
        let is_credential = |pair: &&str| {
            (is_signed || credentials.token.is_some())
                && !credentials.query.split('&').any(|kept| kept == *pair)
        };
        Self {
            host: wire::text(ask.headers, header::HOST).unwrap_or("localhost").to_owned(),
            prefix: ask.named.map(|name| format!("/as/{name}")).unwrap_or_default(),
            credential: ask.query.split('&').filter(is_credential).collect::<Vec<_>>().join("&"),
        }
    }
}

pub fn stored(
    proxy: &Proxy,
    request: &Request<'_>,
    variant: &Variant,
    served: Served<'_>,
) -> Response<Bytes> {
    count(request, &served, variant.stored.status);
    uncounted(proxy, request, variant, &served)
}

pub fn uncounted(
    proxy: &Proxy,
    request: &Request<'_>,
    variant: &Variant,
    served: &Served<'_>,
) -> Response<Bytes> {
    let (now, stored) = (proxy.clock.now(), &variant.stored);
    let mut response = Response::new(stored.body.clone());
    *response.status_mut() = stored.status;
    let headers = response.headers_mut();
    *headers = stored.headers.to_map(3);
    let mut status = HeaderValue::from_static(cache_status(served.outcome, true));
    match served.from_upstream {
        Some(landed) => {
            headers.remove(header::SET_COOKIE);
            for cookie in landed.headers.get_all(header::SET_COOKIE) {
                headers.append(header::SET_COOKIE, cookie.clone());
            }
            if landed.status != stored.status {
                status = HeaderValue::from_static("rationd; fwd=stale; fwd-status=304");
            }
        }
        None => drop(headers.insert(header::AGE, variant.policy.age(now).as_secs().into())),
    }
    // A 304 need not repeat the budget's figures, so only a whole new answer has current ones.
    if served.from_upstream.is_none_or(|landed| landed.status != stored.status) {
        request
            .caller
            .account
            .with_ledger(|ledger| dialects::restate(headers, now, |name| ledger.budget(name, now)));
    }
    headers.append(CACHE_STATUS, status);
    finish(proxy, request, headers);
    conditional::apply(request.method, request.headers, &mut response);
    response
}

pub fn relayed(
    proxy: &Proxy,
    request: &Request<'_>,
    landed: &Landed,
    served: Served<'_>,
) -> Response<Content> {
    let mut response = Response::new(
        landed
            .stream
            .lock()
            .take()
            .map_or_else(|| Content::Whole(landed.body.clone()), Content::Stream),
    );
    *response.status_mut() = landed.status;
    *response.headers_mut() = landed.headers.clone();
    response
        .headers_mut()
        .append(CACHE_STATUS, HeaderValue::from_static(cache_status(served.outcome, false)));
    finish(proxy, request, response.headers_mut());
    count(request, &Served { price: 0, ..served }, landed.status);
    response
}

pub fn problem(request: &Request<'_>, problem: Problem) -> Response<Bytes> {
    let outcome = problem.outcome();
    request.caller.consumer.tally(Endpoint::Other).answered(outcome, 0);
    problem.into_response()
}

pub fn has_links(headers: &HeaderMap) -> bool {
    [header::LINK, header::LOCATION, header::CONTENT_LOCATION]
        .iter()
        .any(|name| headers.contains_key(name))
}

fn finish(proxy: &Proxy, request: &Request<'_>, headers: &mut HeaderMap) {
    let Caller { account, is_lent, .. } = request.caller;
    if has_links(headers) {
        let Entrance { host, prefix, credential } = &(request.door)();
        links::redirect(
            headers,
            request.target,
            &links::Door { host, prefix, credential },
            &proxy.config.upstream,
        );
    }
    // The upstream may let any page read its answers, but not answers that our token paid for.
    if *is_lent {
        headers.remove(header::ACCESS_CONTROL_ALLOW_ORIGIN);
    }
    if let Some(balance) = account.balance(proxy.clock.now()) {
        headers.insert(TRUE_REMAINING, balance.remaining.into());
    }
}

fn count(request: &Request<'_>, served: &Served<'_>, status: http::StatusCode) {
    request
        .caller
        .consumer
        .tally(Endpoint::Other)
        .answered(served.outcome, served.price - served.cost);
    request.caller.log(request.target, served.outcome, status.as_u16(), served.cost);
}
