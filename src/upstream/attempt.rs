//! One try: the ledger, then a permit, then the exchange. This is the innermost layer because
//! `next.run` returns at the headers, and the permit must be held until the body ends.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next};
use tokio::time::{Instant, timeout_at};

use super::body::{self, ReceivedBody};
use super::breaker::Probe;
use super::fault::Fault;
use super::permits::OnTheWire;
use super::refusal::{apply_refusal, readable};
use super::retry::TimedByUpstream;
use super::{Call, CallContext, Upstream};
use crate::budget::ledger::{Receipt, Ticket};
use crate::budget::signals::Signals;
use crate::clock::Moment;
use crate::idle_timeout::{IdleTimeoutBody, Progress};
use crate::observe::failures::FailureKind;
use crate::version::Version;

/// What a response carries besides its status and headers.
#[derive(Clone, Debug)]
pub struct Arrival {
    pub sent: Moment,
    pub version: Version,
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
pub struct Exemptions {
    pub skips_preflight: bool,
    pub is_probe: bool,
}

impl Exemptions {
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
        let CallContext { upstream, call, upload } = CallContext::of(extensions)?;

        let (permit, ticket) =
            call.account.admit(&call, Exemptions::of(extensions), &upstream).await?;
        let started = Instant::now();
        let mut permit = OnTheWire::from(permit);
        let head = await_head(next.run(request, extensions), upload, upstream.link.timeout);
        let result = exchange(&upstream, &call, ticket, &mut permit, head).await;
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
    head: impl Future<Output = Result<Response, Fault>>,
) -> Result<Response, Fault> {
    let (link, sent, started) = (&upstream.link, upstream.clock.now(), Instant::now());
    let version = upstream.clock.next_version();
    call.mark_sent(sent, version);
    let head = head.await;
    let now = upstream.clock.now();
    let dialect = &upstream.dialect;
    let mut signals =
        head.as_ref().map(|head| dialect.signals(head.headers(), now)).unwrap_or_default();
    let is_billed =
        head.as_ref().is_ok_and(|head| dialect.is_billed(head.status(), head.headers(), call));
    let cost = signals.cost.unwrap_or(if is_billed { call.terms.estimate } else { 0 });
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
        Fault::Undecodable(_) => {
            upstream.report(call, FailureKind::Parse, head, &fault.to_string())
        }
        _ => upstream.report(call, FailureKind::Network, head, &fault.to_string()),
    };
    let (mut parts, stream) =
        http::Response::from(head.inspect_err(|fault| report(fault, None))?).into_parts();
    let received = match &call.terms.relay {
        Some(relay) => body::relay(stream, &parts, relay, link).await,
        None => body::read(stream, &mut parts.headers, link, started + link.timeout)
            .await
            .map(|(body, gzip)| ReceivedBody::Whole { body, gzip }),
    };
    let received = received.map_err(|fault| match fault {
        Fault::Network { detail, .. } if parts.status.is_success() => Fault::Cut { cost, detail },
        other => other,
    });
    let head = Some((parts.status, &parts.headers));
    let (body, gzip, rest) = match received.inspect_err(|fault| report(fault, head))? {
        ReceivedBody::Whole { body, gzip } => (body, gzip, None),
        ReceivedBody::Stream { start, rest } => (start, None, Some(rest)),
    };
    let is_throttled = apply_refusal(upstream, call, &parts, &body, &mut signals, started);
    if let Some(kind) = FailureKind::of(parts.status) {
        let message = match &call.terms.relay {
            Some(relay) if relay.has_other_secrets => {
                "the body is not shown, as it may quote a caller's cookie or key".to_owned()
            }
            _ => call.excerpt(&readable(&parts.headers, &body)),
        };
        upstream.report(
            call,
            if is_throttled { FailureKind::RateLimit } else { kind },
            head,
            &message,
        );
    }
    parts.extensions.insert(Arrival {
        sent,
        version,
        signals,
        is_throttled,
        is_stream: rest.is_some(),
        body: body.clone(),
        gzip,
    });
    let rest = rest.map(|rest| {
        let permit = std::mem::take(permit);
        reqwest::Body::wrap(
            IdleTimeoutBody::new(rest, link.idle_timeout)
                .after(body)
                .at_end(move || permit.release()),
        )
    });
    Ok(http::Response::from_parts(parts, rest.unwrap_or_default()).into())
}

/// The time allowed starts again whenever an upload moves.
async fn await_head(
    mut send: Sending<'_>,
    upload: Option<Arc<Progress>>,
    allowed: Duration,
) -> Result<Response, Fault> {
    let upload = upload.as_ref();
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
