//! Stale-if-error: the newest stored answer within the staleness bound.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header};

use super::subset;
use super::survey::{self, Assembly};
use crate::api::marketdata::endpoint::Endpoint;
use crate::api::marketdata::parts::Parts;
use crate::api::marketdata::request::MarketRequest;
use crate::api::marketdata::view::View;
use crate::api::{
    Answer, ApiRequest, Decision, Lookup, Origin, Plan, PlanState, Step, StoredResponse,
};
use crate::clock::Moment;

/// A status page that claims nothing.
const EMPTY_STATUS: &str = r#"{"s":"ok","service":[],"status":[],"online":[],"uptimePct30d":[],"uptimePct90d":[],"updated":[]}"#;

struct StalePlan {
    request: Arc<MarketRequest>,
    parts: Option<(Arc<Parts>, View)>,
    /// Those of the segments, then the request's own.
    keys: Vec<Arc<str>>,
}

pub fn plan(request: &Arc<MarketRequest>, now: Moment) -> Box<dyn Plan> {
    let parts = request.parts(now);
    if parts.is_none() && !request.query.endpoint.is_utility() {
        return subset::stale(request, now);
    }
    let keys = parts
        .iter()
        .flat_map(|(parts, _)| parts.keys.iter().cloned())
        .chain([request.key().into()])
        .collect();
    Box::new(StalePlan { request: request.clone(), parts, keys })
}

/// On a tie the later one wins.
pub fn newest_of(responses: [Option<Arc<StoredResponse>>; 2]) -> Decision {
    let newest = responses.into_iter().flatten().max_by_key(|response| response.sent());
    newest.map_or(Decision::NoAnswer, |response| {
        Decision::Answer(Answer::new(response, Origin::Stale))
    })
}

impl Plan for StalePlan {
    fn lookup(&self) -> Lookup<'_> {
        Lookup { keys: &self.keys, on_disk: true, in_redis: false }
    }

    fn next(&self, state: &PlanState) -> Step {
        let (request, now) = (self.request.clone(), state.now);
        let own = state.found.last().and_then(|found| found.response()).cloned();
        let Some((parts, view)) = self.parts.clone() else {
            let response = match request.query.endpoint {
                Endpoint::User => user_from_ledger(&request, own, now),
                // An SDK reads this after each failure, and an old page serves it better than an error.
                _ => own.filter(|it| it.rows.is_some()).or_else(|| Some(json(EMPTY_STATUS.into()))),
            };
            return Step::Done(newest_of([response, None]));
        };
        let (own, tolerance) =
            (own.filter(|own| request.accepts_stale(own, now)), request.tolerance());
        let chosen = survey::choose(
            &parts,
            state,
            |it| it.is_usable(now, &tolerance, &request.api.calendar),
            |_| false,
        );
        let complete: Option<Vec<_>> = chosen.into_iter().collect();
        let assembly = complete.and_then(|chosen| Assembly::of(&request, &parts, &chosen, now));
        let bytes = assembly.as_ref().map_or(0, Assembly::bytes);
        let work =
            move || newest_of([own, assembly.and_then(|it| it.join(&request, &view, None).ok())]);
        Step::Assemble { bytes, work: Box::new(work) }
    }
}

/// A limit of 0 is how the upstream itself says that it knows of no budget.
fn user_from_ledger(
    request: &MarketRequest,
    last: Option<Arc<StoredResponse>>,
    now: Moment,
) -> Option<Arc<StoredResponse>> {
    let account = &request.context.caller.account;
    account.token.as_ref()?;
    let (remaining, limit) =
        account.balance(now).map_or((0, 0), |balance| (balance.remaining, balance.limit));
    let mut user: serde_json::Map<_, _> =
        last.and_then(|last| serde_json::from_slice(&last.body).ok()).unwrap_or_default();
    user.insert("x-ratelimit-requests-remaining".to_owned(), remaining.into());
    user.insert("x-ratelimit-requests-limit".to_owned(), limit.into());
    user.entry("x-options-data-permissions").or_insert("".into());
    Some(json(serde_json::to_vec(&user).ok()?.into()))
}

fn json(body: Bytes) -> Arc<StoredResponse> {
    let headers = HeaderMap::from_iter([(
        header::CONTENT_TYPE,
        HeaderValue::from_static("application/json"),
    )]);
    Arc::new(StoredResponse::of(StatusCode::OK, headers, body))
}
