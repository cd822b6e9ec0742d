//! The retry loop: the outermost layer of a call, so that no permit is held during a back-off.

use std::sync::Arc;
use std::time::Duration;

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next};
use tower::retry::budget::Budget;

use super::attempt::Arrival;
use super::fault::{Blame, Fault};
use super::verdict::{Cause, Replay, RetryState, Setback, Verdict, judge};
use super::{Call, CallContext, Upstream};
use crate::body_memory::UNCOUNTED;
use crate::budget::CHEAP;
use crate::budget::ledger::Closed;
use crate::budget::lost::Bill;
use crate::budget::signals::RetryAfter;
use crate::clock::Moment;

/// Present while the upstream itself has timed this try, which then skips the credit preflight.
#[derive(Clone)]
pub struct TimedByUpstream;

pub struct Retry;

#[async_trait::async_trait]
impl Middleware for Retry {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let CallContext { upstream, call, .. } = CallContext::of(extensions)?;
        upstream.retry_budget.deposit();
        let (mut retries, mut waited, mut last_response) = (0, [Duration::ZERO; 4], None);
        loop {
            let spare = request.try_clone();
            let result = next.clone().run(request, extensions).await.map_err(Fault::from);
            if let Some(bill) = call.take_lost_bill() {
                check_bill(&upstream, &call, &bill, &result).await?;
            }
            // With the breaker open, a retry would only wait to be barred.
            let setback = setback_in(&result, upstream.clock.now())
                .filter(|setback| !is_outage(*setback) || upstream.barred_until(&call).is_none());
            let may_go_again = spare.is_some()
                && fits_budget(&call)
                && (call.terms.replay != Replay::OnlyIfRefused
                    || result.as_ref().map_or(true, invites_retry));
            let plan = setback.filter(|_| may_go_again).and_then(|setback| {
                let state = RetryState {
                    replay: call.terms.replay,
                    retries,
                    time_left: call.waiters.time_left(),
                    offline: is_outage(setback)
                        && call.terms.replay != Replay::Never
                        && upstream.is_offline(call.path()),
                    waited,
                    jitter: fastrand::f64(),
                };
                plan_retry(&upstream, setback, &state)
            });
            let (Some(spare), Some(plan)) = (spare, plan) else {
                return match (result, last_response) {
                    (
                        Err(
                            Fault::Network { .. }
                            | Fault::QueueFull { .. }
                            | Fault::BreakerOpen { .. },
                        ),
                        Some(real),
                    ) => Ok(real),
                    (result, _) => Ok(result?),
                };
            };
            retries += u32::from(!matches!(result, Err(Fault::Closed { .. })));
            // A stream holds its permit and a large body its memory, so neither is kept through the back-off.
            last_response = result.ok().filter(is_small).or(last_response);
            waited[plan.cause.wait_budget_index()] += plan.wait;
            call.set_back(plan.cause);
            if plan.timed_by_upstream {
                extensions.insert(TimedByUpstream);
            } else {
                extensions.remove::<TimedByUpstream>();
            }
            call.waiters
                .unless_abandoned(tokio::time::sleep(plan.wait))
                .await
                .ok_or(Fault::Abandoned)?;
            request = spare;
        }
    }
}

/// After a lost response, asks the upstream whether the call was billed. It is an error if the call
/// is too expensive to be sent again without a no.
async fn check_bill(
    upstream: &Arc<Upstream>,
    call: &Call,
    bill: &Bill,
    result: &Result<Response, Fault>,
) -> Result<(), Fault> {
    // A cheap call's bill is settled by whichever response comes next.
    let Some(path) =
        upstream.dialect.balance_path().filter(|_| call.terms.is_costly() || !fits_budget(call))
    else {
        return Ok(());
    };
    call.set_back(Cause::Network);
    // The upstream may still be working on it.
    tokio::time::sleep(upstream.retry.backoff).await;
    let _ = upstream.internal_call(&call.account, path).await;
    let billed = bill.get().copied();
    call.add_cost(billed.unwrap_or(0));
    if !call.terms.is_costly() || billed.is_some_and(|billed| billed <= CHEAP) {
        return Ok(());
    }
    let detail = result
        .as_ref()
        .map_or_else(Fault::to_string, |response| format!("a gateway said {}", response.status()));
    Err(Fault::Unanswered { billed, detail: detail.into() })
}

/// Whether the consumer's budget has room for another try, beside what the earlier ones may have cost.
fn fits_budget(call: &Call) -> bool {
    let consumer = &call.payer.lane.name;
    let used =
        || call.account.with_ledger(|ledger| ledger.spent_by(consumer) + ledger.held_by(consumer));
    call.payer.budget.is_none_or(|budget| call.terms.estimate == 0 || used() <= budget)
}

struct NextTry {
    cause: Cause,
    wait: Duration,
    timed_by_upstream: bool,
}

fn plan_retry(upstream: &Upstream, setback: Setback, state: &RetryState) -> Option<NextTry> {
    match judge(setback, state, &upstream.retry) {
        Verdict::Retry { cause, wait, timed_by_upstream }
            if cause == Cause::Reset
                || setback == Setback::DeadConnection
                || upstream.retry_budget.withdraw() =>
        {
            upstream.traffic.retried(cause.label());
            tracing::debug!(cause = cause.label(), "trying again in {wait:.1?}");
            return Some(NextTry { cause, wait, timed_by_upstream });
        }
        Verdict::Retry { .. } => tracing::debug!("not trying again: the retry budget is spent"),
        Verdict::Stop(stop) => tracing::debug!("not trying again: {stop:?}"),
    }
    None
}

/// A 403, or a wait that we only inferred, is not the upstream's word that nothing was done.
fn invites_retry(response: &Response) -> bool {
    matches!(response.status().as_u16(), 429 | 503)
        && response.headers().contains_key(http::header::RETRY_AFTER)
}

fn is_small(response: &Response) -> bool {
    response
        .extensions()
        .get::<Arrival>()
        .is_some_and(|arrival| !arrival.is_stream && arrival.lease.bytes() <= UNCOUNTED)
}

fn is_outage(setback: Setback) -> bool {
    matches!(
        setback,
        Setback::Network { .. } | Setback::Cut { .. } | Setback::Status { code: 500.., .. }
    )
}

fn setback_in(result: &Result<Response, Fault>, now: Moment) -> Option<Setback> {
    match result {
        Ok(response) if response.status().as_u16() < 400 => None,
        Ok(response) => {
            let Arrival { signals, is_throttled, .. } = response.extensions().get()?;
            let retry_after = match signals.retry_after {
                RetryAfter::Wait(wait) => Some(wait),
                RetryAfter::Absent | RetryAfter::Junk => None,
            };
            let code = if *is_throttled { 429 } else { response.status().as_u16() };
            Some(Setback::Status { code, retry_after, reset_in: signals.empty_for(now) })
        }
        Err(Fault::Network { blame: Blame::DeadConnection, .. }) => Some(Setback::DeadConnection),
        Err(Fault::Network { sent, .. }) => Some(Setback::Network { sent: *sent }),
        Err(Fault::Cut { cost, .. }) => Some(Setback::Cut { cost: *cost }),
        Err(Fault::Closed { reason: Closed::SecondAddress, .. }) => None,
        Err(Fault::Closed { until, .. }) => Some(Setback::Closed { opens_in: until.since(now) }),
        Err(_) => None,
    }
}
