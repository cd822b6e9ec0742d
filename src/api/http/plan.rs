//! The three ways to answer in the `http` profile: through the cache, past it, or stale.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use http::header::{self, HeaderValue};

use super::handler::HttpHandler;
use super::policy::Policy;
use super::request::HttpRequest;
use super::{conditional, variants};
use crate::api::{
    Answer, ApiRequest, Decision, Lookup, Origin, Plan, PlanState, Received, Step, StoredResponse,
    SubRequest,
};
use crate::clock::Moment;
use crate::upstream::{Relay, Replay, Terms};

/// How long a call goes on after its last caller has left: a GET that may be a long poll or may fill
/// the cache, and a write, whose response says what to invalidate.
const MAYBE_CACHEABLE_GRACE: Duration = Duration::from_secs(10);
const WRITE_GRACE: Duration = Duration::from_secs(1);

/// Serves what is fresh, joins a fetch whose response can be shared, or else fetches or revalidates.
pub struct CachePlan(pub Arc<HttpRequest>);

/// Sends the request upstream by itself, and stores nothing.
pub struct PassPlan(pub Arc<HttpRequest>);

pub struct StaleIfErrorPlan(pub Arc<HttpRequest>);

fn own_key(request: &HttpRequest) -> Lookup<'_> {
    Lookup { keys: std::slice::from_ref(&request.key), on_disk: false, in_redis: false }
}

fn stored_for<'a>(request: &HttpRequest, state: &'a PlanState) -> Option<&'a Arc<StoredResponse>> {
    variants::select(state.found.first()?.entry.as_ref()?, &request.context.headers)
}

impl Plan for CachePlan {
    fn lookup(&self) -> Lookup<'_> {
        own_key(&self.0)
    }

    fn next(&self, state: &PlanState) -> Step {
        let request = &self.0;
        if let Some(answer) = state.received.iter().find_map(|it| self.answer_from(it)) {
            return Step::answer(answer);
        }
        let stored = stored_for(request, state);
        if let Some(fresh) = stored.filter(|stored| request.is_fresh(stored, state.now)) {
            return Step::answer(Answer::new(fresh.clone(), Origin::Cache));
        }
        // With nothing stored, the caller's own conditions go upstream, and may save a credit. The
        // response to them suits nobody else.
        let is_joinable = match stored {
            Some(stored) => stored.policy().is_some(),
            None => !conditional::LOCAL.iter().any(|it| request.context.headers.contains_key(it)),
        };
        if let Some(other) = state.found[0].joinable.last().filter(|_| is_joinable) {
            return Step::join(other.id);
        }
        let stale = stored.filter(|stored| stored.policy().is_some()).cloned();
        let mut sub_request = sub_request(request, stale, state.now);
        if stored.is_some() && !is_joinable {
            sub_request.terms.grace = Some(Duration::ZERO);
        }
        Step::start(SubRequest {
            is_joinable,
            is_shared_with_replicas: is_joinable && !request.may_hold_a_secret(),
            ..sub_request
        })
    }
}

impl CachePlan {
    /// `None` if the fetch was another request's, and its response does not suit this one.
    fn answer_from(&self, Received { fetched, is_own }: &Received) -> Option<Answer> {
        if *is_own || (fetched.is_failure && fetched.stream.is_none()) {
            return Some(Answer::from_upstream(fetched));
        }
        let request = &self.0;
        let shared = variants::select(fetched.written_to(&request.key)?, &request.context.headers)?;
        // A response that the upstream wants revalidated each time is not for a later request.
        request
            .is_fresh(shared, shared.policy()?.received)
            .then(|| Answer::new(shared.clone(), Origin::Cache))
    }
}

impl Plan for PassPlan {
    fn lookup(&self) -> Lookup<'_> {
        Lookup { keys: &[], on_disk: false, in_redis: false }
    }

    fn next(&self, state: &PlanState) -> Step {
        match state.received.first() {
            Some(received) => Step::answer(Answer::from_upstream(&received.fetched)),
            None => Step::start(sub_request(&self.0, None, state.now)),
        }
    }
}

impl Plan for StaleIfErrorPlan {
    fn lookup(&self) -> Lookup<'_> {
        own_key(&self.0)
    }

    fn next(&self, state: &PlanState) -> Step {
        let (request, asked) = (&self.0, self.0.context.directives.stale_if_error);
        let is_allowed =
            |policy: &Policy| policy.may_serve_on_error(state.now, &request.requirements(), asked);
        match stored_for(request, state).filter(|stored| stored.policy().is_some_and(is_allowed)) {
            Some(stale) => Step::answer(Answer::new(stale.clone(), Origin::Stale)),
            None => Step::Done(Decision::NoAnswer),
        }
    }
}

/// `stale` is a stored response to revalidate.
fn sub_request(
    request: &Arc<HttpRequest>,
    stale: Option<Arc<StoredResponse>>,
    now: Moment,
) -> SubRequest {
    let (context, (target, mut headers)) = (&request.context, request.forwarded());
    let account = &context.caller.account;
    if let Some(stale) = &stale {
        conditional::ask_if_changed(&mut headers, &stale.headers);
    }
    if context.has_body && !headers.contains_key(header::CONTENT_LENGTH) {
        // The HTTP client would otherwise take a GET to have no body.
        headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if account.token.is_some() && request.needs_masking() {
        // A compressed stream could not be searched for the token.
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    let storing = request.is_cacheable().then(|| request.policy_context());
    let relay = Relay {
        may_store: Arc::new(move |status, headers| {
            storing.is_some_and(|it| Policy::of(status, headers, &it, now, now).is_some())
        }),
        is_signed: request.is_signed,
        has_other_secrets: !context.credentials.others.is_empty(),
    };
    // The first segment of the path names the breaker. It is logged, and may hold the token.
    let first_segment = context.path.split('/').nth(1).unwrap_or_default();
    let service: String = account.scrub(first_segment).chars().take(64).collect();
    // DELETE and PUT are idempotent by the RFC, but some APIs place an order with them.
    let is_repeatable = matches!(context.method, Method::GET | Method::HEAD | Method::OPTIONS)
        || headers.get("idempotency-key").is_some_and(|key| !key.is_empty())
        || (context.method.is_idempotent()
            && request.rule().is_some_and(|rule| rule.is_idempotent));
    let is_known_cacheable =
        stale.is_some() || request.rule().is_some_and(|rule| rule.max_age.is_some());
    let grace = match storing {
        Some(_) if is_known_cacheable => None,
        Some(_) => Some(MAYBE_CACHEABLE_GRACE),
        None if context.method.is_safe() => Some(Duration::ZERO),
        None => Some(WRITE_GRACE),
    };
    let handler = HttpHandler { request: request.clone(), storing, stale };
    SubRequest {
        method: context.method.clone(),
        headers,
        terms: Terms {
            target,
            service: Some(service.into()),
            replay: if is_repeatable { Replay::Safe } else { Replay::OnlyIfRefused },
            estimate: request.price(),
            is_bounded: true,
            grace,
            is_quick: false,
            relay: Some(relay),
        },
        label: context.path.clone(),
        keys: Vec::from_iter(storing.map(|_| request.key.clone())),
        days: None,
        is_joinable: false,
        is_shared_with_replicas: false,
        is_expensive: false,
        index_to_update: None,
        changes: (!Method::is_safe(&context.method))
            .then(|| request.api.group_of_target(request.target())),
        handler: Box::new(move |delivery| handler.handle(delivery)),
    }
}
