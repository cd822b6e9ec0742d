//! Fetches one whole response: the caller's own request, or the same with all of its columns.

use std::sync::Arc;
use std::time::Duration;

use super::subset::{Source, index_key};
use crate::api::marketdata::assemble::{empty_csv, is_common_failure, shape_of};
use crate::api::marketdata::class::DataClass;
use crate::api::marketdata::endpoint::Endpoint;
use crate::api::marketdata::freshness::FreshnessSet;
use crate::api::marketdata::handler::MarketHandler;
use crate::api::marketdata::price::{Price, has_fixed_contracts};
use crate::api::marketdata::query::{Query, rewrite};
use crate::api::marketdata::request::{MarketRequest, fetched_today};
use crate::api::marketdata::shape::Shape;
use crate::api::marketdata::subset::{self, Selection};
use crate::api::marketdata::view::{self, View};
use crate::api::{
    Answer, ApiRequest, Decision, Keep, Lookup, Origin, Plan, PlanState, Step, StoredResponse,
    SubRequest,
};
use crate::budget::CHEAP;
use crate::clock::Moment;
use crate::upstream::Replay;

#[derive(Clone)]
struct WholePlan {
    request: Arc<MarketRequest>,
    purpose: Purpose,
    query: Query,
    target: String,
    key: [Arc<str>; 1],
    reads_disk: bool,
    /// What listing its contracts showed that it will cost.
    price: Option<i64>,
}

#[derive(Clone)]
enum Purpose {
    AsAsked,
    /// The caller's columns are to be cut from it, and it can serve other requests too.
    Widened {
        view: View,
        family: String,
    },
    /// It lists a chain's contracts for one credit, so that a guard can know the chain's price.
    Pricing {
        chain: Box<WholePlan>,
    },
}

pub fn as_asked(request: &Arc<MarketRequest>, now: Moment) -> Box<dyn Plan> {
    Box::new(WholePlan::new(
        request,
        Purpose::AsAsked,
        request.query.clone(),
        request.target(),
        now,
    ))
}

/// Asks for all the columns and the header, where that costs the same.
pub fn widened_if_useful(request: &Arc<MarketRequest>, now: Moment) -> Box<dyn Plan> {
    let widened = || {
        let view =
            request.view().filter(|view| !view.is_plain() && view.may_widen(&request.query))?;
        let family = subset::family(&request.query, now.new_york().date())
            .filter(|it| !request.api.learnt.is_left_whole(it, now))?;
        let query = Query::from_key(&request.query.key_without(&view::PARAMETERS))?;
        let target = rewrite(&request.target(), &view::PARAMETERS, &[]);
        Some(WholePlan::new(request, Purpose::Widened { view, family }, query, target, now))
    };
    widened().map_or_else(|| as_asked(request, now), |plan| Box::new(plan))
}

impl Plan for WholePlan {
    fn lookup(&self) -> Lookup<'_> {
        Lookup { keys: &self.key, on_disk: self.reads_disk, in_redis: false }
    }

    fn next(&self, state: &PlanState) -> Step {
        let (request, found, now) = (&self.request, &state.found[0], state.now);
        let own = state.received.iter().find(|it| it.is_own).map(|it| &it.fetched);
        if let Some(fetched) = own.or(state.answer_to(&self.key[0])) {
            return self.deliver(Answer::from_upstream(fetched), state);
        }
        if self.is_shared() {
            let stored = match self.purpose {
                Purpose::Pricing { .. } if has_fixed_contracts(&self.query) => {
                    found.entry.as_ref().and_then(|entry| fetched_today(entry, now))
                }
                Purpose::Pricing { .. } => found.response().filter(|list| {
                    request.accepts_response(list, state.arrived, now) && is_safe_count(list, state)
                }),
                _ => found.response().filter(|it| request.accepts_response(it, state.arrived, now)),
            };
            if let Some(stored) = stored {
                return self.deliver(Answer::new(stored.clone(), Origin::Cache), state);
            }
            // Joining is free, so it needs no price.
            if let Some(fetch) =
                found.joinable.iter().rfind(|it| request.may_join(it, request.class(now), now))
            {
                return Step::join(fetch.id);
            }
        }
        self.send(state)
    }
}

/// A consumer may accept old data, but a count that can grow must be recent to let a request pass.
fn is_safe_count(list: &StoredResponse, state: &PlanState) -> bool {
    const RECENT: Duration = Duration::from_secs(5);
    let is_refused = list.rows.zip(state.allowance).is_some_and(|(rows, most)| rows as i64 > most);
    let is_recent = |all: &FreshnessSet| all.iter().all(|it| state.now.since(it.sent) <= RECENT);
    is_refused || list.freshness().is_some_and(is_recent)
}

impl WholePlan {
    fn new(
        request: &Arc<MarketRequest>,
        purpose: Purpose,
        query: Query,
        target: String,
        now: Moment,
    ) -> Self {
        // Any other request has looked on the disk already.
        let reads_disk = request.context.is_refresh() && request.class(now) == DataClass::History;
        Self {
            request: request.clone(),
            purpose,
            key: [query.key().into()],
            query,
            target,
            reads_disk,
            price: None,
        }
    }

    fn is_shared(&self) -> bool {
        self.request.is_cacheable() || matches!(self.purpose, Purpose::Pricing { .. })
    }

    /// Sends the request at a price that the guards can rely on.
    fn send(&self, state: &PlanState) -> Step {
        let (request, now) = (&self.request, state.now);
        let earlier = state.found[0]
            .entry
            .as_ref()
            .and_then(|entry| fetched_today(entry, now))
            .filter(|_| self.query.understood)
            .map(|it| it.cost.max(1));
        let counted = self.price.or(earlier.filter(|_| has_fixed_contracts(&self.query)));
        let (estimate, is_bounded) =
            match (request.price(&self.query, now), counted, state.allowance) {
                (Price::ByContract(_), Some(contracts), _) => (contracts, true),
                (Price::AtMost(credits), ..) => (credits, true),
                (Price::ByContract(most), _, None) if most > CHEAP => (earlier.unwrap_or(1), false),
                (Price::Unknown, _, None) => (1, false),
                // Counting costs a credit, so it is done only if the upper bound would be refused.
                (Price::ByContract(most), _, Some(allowed)) if most > allowed => {
                    return Step::replan(Box::new(self.pricing(now)));
                }
                (price, ..) => (price.upper_bound(), true),
            };
        Step::start(self.sub_request(estimate, is_bounded, now))
    }

    fn pricing(&self, now: Moment) -> Self {
        let only_symbols = [("columns", "optionSymbol".to_owned()), ("format", "json".to_owned())];
        let target = rewrite(&self.target, &["headers", "human"], &only_symbols);
        let purpose = Purpose::Pricing { chain: Box::new(self.clone()) };
        Self::new(&self.request, purpose, self.request.parse_target(&target), target, now)
    }

    fn sub_request(&self, estimate: i64, is_bounded: bool, now: Moment) -> SubRequest {
        let (request, context) = (&self.request, &self.request.context);
        let handler = MarketHandler {
            api: request.api.clone(),
            query: self.query.clone(),
            is_whole: self.is_shared(),
            is_refresh: context.is_refresh(),
            split: None,
        };
        let mut sub_request = request.sub_request(self.target.clone(), estimate, handler);
        sub_request.terms.is_bounded = is_bounded;
        if !self.is_shared() {
            sub_request.terms.grace = Some(Duration::ZERO);
            sub_request.terms.replay =
                if context.method.is_safe() { Replay::Safe } else { Replay::OnlyIfRefused };
            return SubRequest {
                method: context.method.clone(),
                is_joinable: false,
                is_shared_with_replicas: false,
                ..sub_request
            };
        }
        // The ledger can answer for `/user/`, and an SDK should not wait through retries to start.
        if self.query.endpoint == Endpoint::User && context.caller.account.balance(now).is_some() {
            sub_request.terms.replay = Replay::Never;
        }
        let has_all_columns = View::of(&self.query, None).is_some_and(|view| view.is_plain());
        let lasts = request.class(now).lasts();
        let index = index_key(&self.query, now).filter(|_| has_all_columns);
        SubRequest {
            keys: self.key.to_vec(),
            is_expensive: sub_request.is_expensive || !is_bounded,
            index_to_update: index
                .map(|index| (index, if lasts { Keep::OnDisk } else { Keep::InRedis })),
            ..sub_request
        }
    }

    fn deliver(&self, answer: Answer, state: &PlanState) -> Step {
        match &self.purpose {
            Purpose::AsAsked => Step::answer(answer),
            Purpose::Widened { view, family } => {
                self.narrow(answer, view.clone(), family.clone(), state)
            }
            Purpose::Pricing { chain } => {
                let price = match answer.response.rows {
                    Some(contracts) => (contracts as i64).max(1),
                    // The request itself will get the same refusal, free and in its own format.
                    None if matches!(answer.response.status.as_u16(), 400 | 404) => 1,
                    // Nothing is fetched at an unknown price.
                    None => return Step::answer(answer),
                };
                Step::replan(Box::new(Self { price: Some(price), ..Self::clone(chain) }))
            }
        }
    }

    fn narrow(&self, wide: Answer, view: View, family: String, state: &PlanState) -> Step {
        let source = Source::new(
            self.query.clone(),
            Selection::Everything,
            wide.response.clone(),
            &state.found[0],
        );
        let (request, endpoint, now, bytes) =
            (self.request.clone(), self.query.endpoint, state.now, wide.response.body.len());
        let work = move || {
            let empty = || {
                empty_csv(&view, endpoint, &wide.response).map(|it| Answer::new(it, Origin::Cache))
            };
            if let Some(answer) = source.cut(&request, &view).or_else(empty) {
                return Decision::Answer(answer);
            }
            if is_common_failure(endpoint, &wide.response) {
                return Decision::Answer(wide);
            }
            if matches!(shape_of(endpoint, &wide.response), Shape::Data { .. } | Shape::Unfamiliar)
            {
                request.api.learnt.leave_whole(&family, now);
            }
            Decision::Replan(as_asked(&request, now))
        };
        Step::Assemble { bytes, work: Box::new(work) }
    }
}
