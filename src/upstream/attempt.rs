//! One try: the ledger, then a permit, then the exchange. It is the innermost layer, and
//! does the sending itself, since the permit must be held until the body ends.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{Extensions, HeaderMap, header};
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next};
use tokio::time::{Instant, timeout_at};

use super::body::{BodyReader, ReceivedBody};
use super::breaker::Probe;
use super::fault::{Blame, Fault};
use super::permits::OnTheWire;
use super::refusal::{apply_refusal, readable};
use super::retry::TimedByUpstream;
use super::{Call, CallContext, Upstream};
use crate::body_memory::Lease;
use crate::budget::ledger::{Receipt, Ticket};
use crate::budget::signals::Signals;
use crate::clock::{Moment, Stopwatch};
use crate::idle_timeout::{IdleTimeoutBody, Progress};
use crate::observe::failures::FailureKind;
use crate::version::Version;
use crate::wire;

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
    pub lease: Arc<Lease>,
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
        _next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let CallContext { upstream, call, upload } = CallContext::of(extensions)?;
        let (permit, lease, ticket) =
            call.account.admit(&call, Exemptions::of(extensions), &upstream).await?;
        // It is on the disk before it can be billed, so no crash can make a budget or a rate forget it.
        let counts_against_a_limit = call.terms.estimate > 0
            && (call.payer.budget.is_some() || upstream.link.rate.is_some());
        if let Some(save) = upstream.save_ledger.get().filter(|_| counts_against_a_limit) {
            save(&call.account).await;
        }
        let started = Instant::now();
        let mut permit = OnTheWire::from(permit);
        let head = await_head(upstream.pool.send(request), upload, upstream.link.timeout);
        let result = exchange(&upstream, &call, ticket, &mut permit, lease, head).await;
        if !result.as_ref().is_err_and(Fault::may_be_our_hang_up) {
            permit.release();
        }
        if !matches!(
            result,
            Err(Fault::Abandoned
                | Fault::Network { blame: Blame::Local | Blame::DeadConnection, .. })
        ) {
            let worked = result.as_ref().is_ok_and(|response| !response.status().is_server_error());
            upstream.traffic.attempted(worked, started.elapsed());
        }
        Ok(result?)
    }
}

async fn exchange(
    upstream: &Upstream,
    call: &Call,
    ticket: Ticket,
    permit: &mut OnTheWire,
    lease: Lease,
    head: impl Future<Output = Result<Response, Fault>>,
) -> Result<Response, Fault> {
    let (link, sent, started) = (&upstream.link, upstream.clock.now(), Instant::now());
    let (version, stopwatch, was_sent_before) =
        (upstream.clock.next_version(), Stopwatch::start(&upstream.clock), call.has_been_sent());
    call.mark_sent(sent, version);
    let head = unless_abandoned(call, head).await;
    if matches!(head, Err(Fault::Network { sent: false, .. })) {
        call.mark_unsent(was_sent_before);
    }
    let (mut signals, cost) = settle(upstream, call, &ticket, &head, stopwatch);

    let report = |fault: &Fault, head| match fault {
        Fault::Abandoned => {}
        Fault::Undecodable(_) => {
            upstream.report(call, FailureKind::Parse, head, &fault.to_string())
        }
        _ => upstream.report(call, FailureKind::Network, head, &fault.to_string()),
    };
    let (mut parts, stream) =
        http::Response::from(head.inspect_err(|fault| report(fault, None))?).into_parts();
    let reader = BodyReader { link, memory: &upstream.memory, lease: &lease };
    let received = match &call.terms.relay {
        Some(relay) => unless_abandoned(call, reader.relay(stream, &parts, relay)).await,
        None => {
            unless_abandoned(call, reader.read(stream, &mut parts.headers, started + link.timeout))
                .await
        }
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
    // The start of a stream keeps its memory until it has been sent.
    if rest.is_some() {
        lease.shrink_to(body.len());
    }

    let lease = Arc::new(lease);
    let start = rest
        .as_ref()
        .map(|_| upstream.memory.attach(body.clone(), lease.clone()))
        .unwrap_or_default();
    parts.extensions.insert(Arrival {
        sent,
        version,
        signals,
        is_throttled,
        is_stream: rest.is_some(),
        body: if rest.is_some() { Bytes::new() } else { body },
        gzip,
        lease: if rest.is_some() { Arc::default() } else { lease },
    });
    let rest = rest.map(|rest| {
        let permit = std::mem::take(permit);
        reqwest::Body::wrap(
            IdleTimeoutBody::new(rest, link.idle_timeout)
                .after(start)
                .at_end(move || permit.release()),
        )
    });
    Ok(http::Response::from_parts(parts, rest.unwrap_or_default()).into())
}

async fn unless_abandoned<T>(
    call: &Call,
    work: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    tokio::select! {
        biased;
        result = work => result,
        () = call.abandoned() => Err(Fault::Abandoned),
    }
}

/// Enters a try in the ledger. Returns what its headers said, and what it is known to have cost.
fn settle(
    upstream: &Upstream,
    call: &Call,
    ticket: &Ticket,
    head: &Result<Response, Fault>,
    stopwatch: Stopwatch,
) -> (Signals, i64) {
    let (dialect, now) = (&upstream.dialect, upstream.clock.now());
    let read = |head: &Response| {
        dialect.signals(head.headers(), time_of_response(upstream, head.headers(), stopwatch))
    };
    let signals = head.as_ref().map(read).unwrap_or_default();
    let is_lost = match head {
        // A gateway's error may hide a success. 500, 501 and 503 are the API's own refusals.
        Ok(head) => signals.cost.is_none() && matches!(head.status().as_u16(), 502 | 504..),
        Err(fault) => !matches!(fault, Fault::Network { sent: false, .. }),
    };
    let can_be_checked = is_lost && dialect.balance_path().is_some();
    let is_billed = head.as_ref().map_or(is_lost && !can_be_checked, |head| {
        dialect.is_billed(head.status(), head.headers(), call)
    });
    let cost = signals.cost.unwrap_or(if is_billed { call.terms.estimate } else { 0 });
    let receipt = Receipt {
        path: call.path(),
        reported: &signals.budgets,
        consumer: &call.payer.lane.name,
        cost,
        is_success: head.as_ref().is_ok_and(|head| head.status().is_success()),
        lost: (can_be_checked && call.terms.estimate > 0)
            .then(|| call.lose(upstream.retry.backoff)),
    };
    call.account.settle(ticket, &receipt, now);
    call.bill(cost);
    (signals, cost)
}

/// When a response was made, on our clock. That is now, unless it lay unread while the machine slept.
fn time_of_response(upstream: &Upstream, headers: &HeaderMap, stopwatch: Stopwatch) -> Moment {
    let (now, dated) = (upstream.clock.now(), wire::http_date(wire::text(headers, header::DATE)));
    if !stopwatch.has_slept(now) {
        dated.into_iter().for_each(|theirs| upstream.skew.store(now.0 - theirs.0, Relaxed));
        return now;
    }
    dated.map_or(stopwatch.awake_time(), |theirs| {
        Moment(theirs.0 + upstream.skew.load(Relaxed)).min(now)
    })
}

/// The time allowed starts again whenever an upload moves.
async fn await_head(
    send: impl Future<Output = Result<Response, Fault>>,
    upload: Option<Arc<Progress>>,
    allowed: Duration,
) -> Result<Response, Fault> {
    let mut send = std::pin::pin!(send);
    let upload = upload.as_ref();
    let mut deadline = Instant::now() + allowed;
    loop {
        match timeout_at(deadline, &mut send).await {
            // It was the caller's end that failed, which says nothing of the upstream.
            Ok(Err(_)) if upload.is_some_and(|upload| upload.has_failed()) => {
                return Err(Fault::Abandoned);
            }
            Ok(head) => return head,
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
