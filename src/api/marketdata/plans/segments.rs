//! Answers a list or a series from its segments. Only the parts that are neither fresh nor in
//! flight are fetched.

use std::sync::Arc;
use std::time::Duration;

use super::subset;
use super::survey::{self, Assembly, Chosen, Misfit};
use crate::api::marketdata::assemble::{empty_csv, is_common_failure};
use crate::api::marketdata::class::{DataClass, is_surely_final};
use crate::api::marketdata::dates::{add_days, day_number};
use crate::api::marketdata::handler::MarketHandler;
use crate::api::marketdata::parts::{Parts, PartsRequest, Slot};
use crate::api::marketdata::query::rewrite;
use crate::api::marketdata::request::MarketRequest;
use crate::api::marketdata::segment::Proof;
use crate::api::marketdata::view::View;
use crate::api::{
    Answer, ApiRequest, Decision, Derived, Entry, Fetch, Found, Lookup, Origin, Plan, PlanState,
    Step, SubRequest, Value,
};
use crate::clock::Moment;

/// Fetch; fetch what a joined fetch did not bring, or probe an edge; probe that.
const MAX_ROUNDS: usize = 3;
/// Rows of a list that were fresh on arrival are judged again after a wait longer than this.
const LONG_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct SegmentsPlan {
    request: Arc<MarketRequest>,
    parts: Arc<Parts>,
    view: View,
    reads_disk: bool,
    /// What is stored did not fit together, so everything is fetched again.
    ignores_stored: bool,
}

pub fn plan(
    request: Arc<MarketRequest>,
    parts: Arc<Parts>,
    view: View,
    now: Moment,
) -> Box<dyn Plan> {
    let reads_disk = !parts.is_list() || request.is_worth_a_disk_read(now);
    Box::new(SegmentsPlan { request, parts, view, reads_disk, ignores_stored: false })
}

impl Plan for SegmentsPlan {
    fn lookup(&self) -> Lookup<'_> {
        Lookup { keys: &self.parts.keys, on_disk: self.reads_disk, in_redis: false }
    }

    fn next(&self, state: &PlanState) -> Step {
        let (request, parts) = (&self.request, &self.parts);
        // Each row is still fetched at most once, so judging again costs no more than direct.
        let judged = state
            .resumed
            .filter(|at| parts.is_list() && at.since(state.arrived) > LONG_WAIT)
            .unwrap_or(state.arrived);
        let chosen = survey::choose(
            parts,
            state,
            |stored| !self.ignores_stored && request.accepts(stored, judged, state.now),
            // A fetch that was joined for its history may also bring today, from too long ago.
            |joined| parts.is_list() || request.accepts(joined, state.arrived, state.now),
        );
        if let Some(fetched) = state.answer_to(request.key()) {
            let is_only_source = chosen
                .iter()
                .all(|it| it.as_ref().is_some_and(|it| it.part.span.version == fetched.version));
            let sources = self
                .sources(state, &Vec::from_iter(chosen.into_iter().flatten()))
                .filter(|_| is_only_source);
            return Step::answer(self.keep(Answer::from_upstream(fetched), sources));
        }
        if let Some(failed) = state
            .received
            .iter()
            .find(|it| is_common_failure(request.query.endpoint, &it.fetched.response))
        {
            return Step::answer(Answer::from_upstream(&failed.fetched));
        }
        let could_not_be_split =
            state.received.iter().any(|it| it.is_own && it.fetched.writes.is_empty());
        // In a longer list, a symbol that got a 404 may be a row of nulls. To leave it out would
        // shift the rows after it, unseen by a caller who goes by position.
        let may_shift_rows = parts.is_list()
            && !self.view.names_its_rows()
            && chosen.iter().flatten().any(|it| it.part.span.status == 404);
        if could_not_be_split || may_shift_rows {
            return self.give_up(state);
        }
        if chosen.iter().all(|it| it.as_ref().is_some_and(|it| it.proof != Proof::Doubted)) {
            return self.assemble(state, &Vec::from_iter(chosen.into_iter().flatten()));
        }
        self.fetch_missing(state, &chosen).map_or_else(|| self.give_up(state), Step::Fetch)
    }
}

impl SegmentsPlan {
    fn give_up(&self, state: &PlanState) -> Step {
        Step::replan(subset::fresh(&self.request, state.now))
    }

    /// `None` if the missing parts cannot be fetched by themselves.
    fn fetch_missing(&self, state: &PlanState, chosen: &[Option<Chosen<'_>>]) -> Option<Fetch> {
        let (request, parts) = (&self.request, &self.parts);
        let (class, first_live_day, mut join) =
            (request.class(state.now), self.first_live_day(state.now), Vec::new());
        let mut slot = |(chosen, &(key, day)): (&Option<Chosen<'_>>, &(usize, i32))| match chosen {
            Some(Chosen { proof: Proof::Doubted, .. }) => Slot::Doubted,
            Some(Chosen { part, .. }) => Slot::Have { rows: survey::row_count(parts, part) },
            None => {
                let class = if parts.is_list() || day >= first_live_day {
                    class
                } else {
                    DataClass::History
                };
                let mut fetches = state.found[key].joinable.iter().rev();
                let coming = fetches.find(|it| {
                    it.days.is_none_or(|days| days.contains(day))
                        && request.may_join(it, class, state.now)
                });
                join.extend(coming.map(|fetch| fetch.id));
                if coming.is_some() { Slot::Coming } else { Slot::Missing }
            }
        };
        let slots = Vec::from_iter(chosen.iter().zip(&parts.places).map(&mut slot));
        join.sort_unstable();
        join.dedup();
        let missing = parts.requests(&slots, request.api.learnt.long_answers_are_whole());
        if state.round >= MAX_ROUNDS || !(missing.is_empty() || self.view.may_widen(&request.query))
        {
            return None;
        }
        let is_partial = state.round == 0 && !missing.iter().any(|it| self.is_everything(it));
        Some(Fetch {
            join,
            start: missing.into_iter().map(|it| self.sub_request(it, state.now)).collect(),
            is_partial,
        })
    }

    fn first_live_day(&self, now: Moment) -> i32 {
        let today = now.new_york().date();
        let live = (0..)
            .map(|back| add_days(today, -back))
            .take_while(|day| !is_surely_final(*day, today, &self.request.api.calendar));
        day_number(live.take(30).last().unwrap_or(today))
    }

    fn is_everything(&self, missing: &PartsRequest) -> bool {
        missing.parts.len() == self.parts.places.len() && !missing.is_probe
    }

    fn sub_request(&self, missing: PartsRequest, now: Moment) -> SubRequest {
        let (request, parts) = (&self.request, &self.parts);
        let is_whole = self.is_everything(&missing) && self.view.is_plain();
        let target = if is_whole {
            request.target()
        } else {
            rewrite(&request.target(), parts.replaced(), &missing.set)
        };
        let (mut keys, days) = (parts.keys_of(&missing), parts.days_of(&missing));
        let estimate = request.price(&request.parse_target(&target), now).upper_bound();
        // A response that cannot be split is stored whole.
        keys.extend(is_whole.then(|| request.key().into()));
        let handler = MarketHandler {
            api: request.api.clone(),
            query: request.query.clone(),
            is_whole,
            is_refresh: request.context.is_refresh(),
            split: Some((parts.clone(), missing)),
        };
        let sub_request = request.sub_request(target, estimate, handler);
        // The live end of a series is cheap to fetch again, whatever its history costs.
        SubRequest {
            keys,
            days,
            is_expensive: sub_request.is_expensive && parts.is_list(),
            ..sub_request
        }
    }

    fn assemble(&self, state: &PlanState, chosen: &[Chosen<'_>]) -> Step {
        let own = || state.received.iter().filter(|it| it.is_own).map(|it| &it.fetched);
        let Some(assembly) = Assembly::of(&self.request, &self.parts, chosen, state.now) else {
            let mut for_everything = own()
                .filter(|it| chosen.iter().all(|chosen| chosen.part.span.version == it.version));
            let empty = for_everything
                .find_map(|it| empty_csv(&self.view, self.request.query.endpoint, &it.response));
            return empty.map_or_else(
                || self.give_up(state),
                |empty| Step::answer(Answer::new(empty, Origin::Cache)),
            );
        };
        let headers =
            own().rfind(|it| it.response.rows.is_some()).map(|it| it.response.headers.clone());
        let (plan, sources, has_fetched, now) =
            (self.clone(), self.sources(state, chosen), state.round > 0, state.now);
        let bytes = assembly.bytes();
        let work = move || match assembly.join(&plan.request, &plan.view, headers.as_ref()) {
            Ok(response) => {
                Decision::Answer(plan.keep(Answer::new(response, Origin::Cache), sources))
            }
            Err(Misfit::MixedLayouts) if !plan.ignores_stored => {
                Decision::Replan(Box::new(Self { ignores_stored: true, ..plan }))
            }
            Err(_) => {
                if has_fetched {
                    plan.request.api.learnt.leave_whole(plan.parts.family(), now);
                }
                Decision::Replan(subset::fresh(&plan.request, now))
            }
        };
        Step::Assemble { bytes, work: Box::new(work) }
    }

    /// The entries that the answer is made of. `None` if they no longer hold the chosen parts, or if
    /// the answer is not worth keeping: a series that was just fetched may never be asked for again.
    fn sources(&self, state: &PlanState, chosen: &[Chosen<'_>]) -> Option<Vec<(Arc<str>, Entry)>> {
        let can_be_joined_again = !self.parts.is_list()
            && chosen.iter().all(|it| it.part.span.proof == Proof::Proven)
            && chosen.iter().any(|it| !it.part.rows.is_empty());
        let is_stored = |(chosen, place): (&Chosen<'_>, &(usize, i32))| {
            survey::stored_part(&state.found, *place)
                .is_some_and(|stored| stored.span.version == chosen.part.span.version)
        };
        let is_worth_keeping = state.round == 0 || !can_be_joined_again;
        (is_worth_keeping && chosen.iter().zip(&self.parts.places).all(is_stored))
            .then(|| state.found.iter().map(Found::as_source).collect())
            .flatten()
    }

    fn keep(&self, mut answer: Answer, sources: Option<Vec<(Arc<str>, Entry)>>) -> Answer {
        let (key, value) = (self.request.key().into(), Value::Response(answer.response.clone()));
        answer.derived.extend(sources.map(|sources| Derived { key, value, sources }));
        answer
    }
}
