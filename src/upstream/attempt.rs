//! One try: the ledger, then a permit, then the exchange. This is the innermost layer because
//! `next.run` returns at the headers, and the permit must be held until the body ends.

use std::time::Duration;

use bytes::Bytes;
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next};
use tokio::time::{Instant, timeout_at};

use super::body::{self, Received};
use super::breaker::Probe;
use super::fault::Fault;
use super::ledger::{Receipt, Ticket};
use super::permits::OnTheWire;
use super::refusal::{GITHUB_RESOURCE, heed, readable};
use super::retry::TimedByUpstream;
use super::signals::Signals;
use super::{Call, Context, Upstream};
use crate::clock::Moment;
use crate::config::Profile;
use crate::flow::Flow;
use crate::observe::failures::Kind;

/// What a response carries besides its status and headers.
#[derive(Clone, Debug)]
pub struct Arrival {
    pub sent: Moment,
    pub signals: Signals,
    /// The upstream refused because of a rate limit, whatever status it says that with.
    pub is_throttled: bool,
    /// The body is the response's own, and still arriving.
    pub is_stream: bool,
    pub body: Bytes,
    pub gzip: Option<Bytes>,
}

/// The checks that the layers above have excused this try from.
#[derive(Clone, Copy)]
pub struct Leave {
    pub skips_preflight: bool,
    pub is_probe: bool,
}

impl Leave {
    fn of(extensions: &Extensions) -> Self {
        Self {
            skips_preflight: extensions.get::<TimedByUpstream>().is_some(),
            is_probe: extensions.get::<Probe>().is_some(),
        }
    }
}

pub struct Attempt;

#[async_trait::async_trait]
impl Middleware for Attempt {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let Context { upstream, call } = Context::of(extensions)?;

        let (permit, ticket) = call.account.admit(&call, Leave::of(extensions), &upstream).await?;
        let started = Instant::now();
        let mut permit = OnTheWire::from(permit);
        let result =
            exchange(&upstream, &call, ticket, &mut permit, next.run(request, extensions)).await;
        if !result.as_ref().is_err_and(Fault::may_be_our_hang_up) {
            permit.release();
        }
        let worked = result.as_ref().is_ok_and(|response| !response.status().is_server_error());
        upstream.traffic.attempted(worked, started.elapsed());
        Ok(result?)
    }
}

type Sending<'a> = futures_util::future::BoxFuture<'a, reqwest_middleware::Result<Response>>;

async fn exchange(
    upstream: &Upstream,
    call: &Call,
    ticket: Ticket,
    permit: &mut OnTheWire,
    send: Sending<'_>,
) -> Result<Response, Fault> {
    let (link, sent, started) = (&upstream.link, upstream.clock.now(), Instant::now());
    call.mark_sent(sent);
    let head = await_head(send, call, link.timeout).await;
    let now = upstream.clock.now();
    let mut signals = head
        .as_ref()
        .map(|head| Signals::read(head.headers(), upstream.retry.profile, now))
        .unwrap_or_default();
    let cost =
        head.as_ref().map_or(0, |head| cost_of(head, &signals, call, upstream.retry.profile));
    call.account.settle(
        &ticket,
        &Receipt {
            path: call.path(),
            reported: &signals.budgets,
            consumer: &call.payer.lane.name,
            cost,
        },
        now,
    );
    call.bill(cost);

    let report = |fault: &Fault, head| match fault {
        Fault::Abandoned => {}
        Fault::Undecodable(_) => upstream.report(call, Kind::Parse, head, &fault.to_string()),
        _ => upstream.report(call, Kind::Network, head, &fault.to_string()),
    };
    let (mut parts, stream) =
        http::Response::from(head.inspect_err(|fault| report(fault, None))?).into_parts();
    let received = match &call.terms.relay {
        Some(relay) => body::relay(stream, &parts, relay, link).await,
        None => body::read(stream, &mut parts.headers, link, started + link.timeout)
            .await
            .map(|(body, gzip)| Received::Whole { body, gzip }),
    };
    let received = received.map_err(|fault| match fault {
        Fault::Network { detail, .. } if parts.status.is_success() => Fault::Cut { cost, detail },
        other => other,
    });
    let head = Some((parts.status, &parts.headers));
    let (body, gzip, rest) = match received.inspect_err(|fault| report(fault, head))? {
        Received::Whole { body, gzip } => (body, gzip, None),
        Received::Stream { start, rest } => (start, None, Some(rest)),
    };
    let is_throttled = heed(upstream, call, &parts, &body, &mut signals, started);
    if let Some(kind) = Kind::of(parts.status) {
        let message = match &call.terms.relay {
            Some(relay) if relay.has_other_secrets => {
                "the body is not shown, as it may quote a caller's cookie or key".to_owned()
            }
            _ => call.excerpt(&readable(&parts.headers, &body)),
        };
        upstream.report(call, if is_throttled { Kind::RateLimit } else { kind }, head, &message);
    }
    parts.extensions.insert(Arrival {
        sent,
        signals,
        is_throttled,
        is_stream: rest.is_some(),
        body: body.clone(),
        gzip,
    });
    let rest = rest.map(|rest| {
        let permit = std::mem::take(permit);
        reqwest::Body::wrap(
            Flow::new(rest, link.idle_timeout).after(body).at_end(move || permit.release()),
        )
    });
    Ok(http::Response::from_parts(parts, rest.unwrap_or_default()).into())
}

/// The time allowed starts again whenever an upload moves.
async fn await_head(
    mut send: Sending<'_>,
    call: &Call,
    allowed: Duration,
) -> Result<Response, Fault> {
    let upload = call.terms.relay.as_ref().and_then(|relay| relay.upload.as_ref());
    let mut deadline = Instant::now() + allowed;
    loop {
        match timeout_at(deadline, &mut send).await {
            // It was the caller's end that failed, which says nothing of the upstream.
            Ok(Err(_)) if upload.is_some_and(|upload| upload.has_failed()) => {
                return Err(Fault::Abandoned);
            }
            Ok(head) => return head.map_err(Fault::from),
            Err(_) => {
                let later = upload
                    .map(|upload| upload.last_moved() + allowed)
                    .filter(|later| *later > deadline);
                deadline =
                    later.ok_or_else(|| Fault::timed_out("no answer within upstream.timeout"))?;
            }
        }
    }
}

fn cost_of(head: &Response, signals: &Signals, call: &Call, profile: Profile) -> i64 {
    let is_billed = match (profile, head.status().as_u16()) {
        // Its `consumed` header is the only authority. An answer without one is not the API's.
        (Profile::MarketData, _) => false,
        (Profile::Http, 401 | 403 | 429) => false,
        // GitHub does not charge for an authenticated 304.
        (Profile::Http, 304) => {
            !head.headers().contains_key(GITHUB_RESOURCE) || call.account.token.is_none()
        }
        (Profile::Http, _) => true,
    };
    signals.cost.unwrap_or(if is_billed { call.terms.estimate } else { 0 })
}
