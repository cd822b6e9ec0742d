//! Answers from one stored response: the request's own, or a larger one that it can be cut from.

use std::sync::Arc;

use super::{stale, whole};
use crate::api::marketdata::assemble::assemble;
use crate::api::marketdata::class::DataClass;
use crate::api::marketdata::endpoint::Endpoint;
use crate::api::marketdata::freshness::{Freshness, FreshnessSet};
use crate::api::marketdata::groups::INDEX_SUFFIX;
use crate::api::marketdata::query::Query;
use crate::api::marketdata::request::MarketRequest;
use crate::api::marketdata::subset::{self, Selection};
use crate::api::marketdata::table::Table;
use crate::api::marketdata::view::{self, View};
use crate::api::{
    Answer, ApiRequest, Decision, Derived, Entry, Found, Lookup, Origin, Plan, PlanState, Step,
    StoredResponse, Value,
};
use crate::clock::Moment;

/// Where to look, and for what.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// On this replica first, so that what memory can answer never waits for Redis.
    Local,
    /// Also in Redis, and among the fetches in flight.
    Everywhere,
    Stale,
}

/// Finds the request's own response, and the keys of those that it could be cut from.
struct IndexPlan {
    request: Arc<MarketRequest>,
    scope: Scope,
    /// The request's own, then its family's index if it has one.
    keys: Vec<Arc<str>>,
    reads_disk: bool,
}

/// Looks those responses up, and cuts the answer from the first that settles it.
struct CutPlan {
    request: Arc<MarketRequest>,
    scope: Scope,
    view: View,
    sources: Vec<(Query, Selection)>,
    /// For each source, its own key and that of its decoded table.
    keys: Vec<Arc<str>>,
    reads_disk: bool,
    /// In a stale search, the request's own response.
    own: Option<Arc<StoredResponse>>,
}

/// A response to cut from.
pub struct Source {
    pub query: Query,
    pub selection: Selection,
    pub response: Arc<StoredResponse>,
    /// The cache's entry, if it still holds that response.
    pub entry: Option<Entry>,
    pub table: Option<Arc<Table>>,
}

pub fn fresh(request: &Arc<MarketRequest>, now: Moment) -> Box<dyn Plan> {
    if request.context.is_refresh() {
        return whole::widened_if_useful(request, now);
    }
    index_plan(
        request,
        if request.api.has_replicas { Scope::Local } else { Scope::Everywhere },
        now,
    )
}

pub fn stale(request: &Arc<MarketRequest>, now: Moment) -> Box<dyn Plan> {
    index_plan(request, Scope::Stale, now)
}

pub fn index_key(query: &Query, now: Moment) -> Option<Arc<str>> {
    Some((subset::family(query, now.new_york().date())? + INDEX_SUFFIX).into())
}

fn index_plan(request: &Arc<MarketRequest>, scope: Scope, now: Moment) -> Box<dyn Plan> {
    let index = index_key(&request.query, now);
    // Daily bars up to today are live, but their family may have history on disk.
    let reads_disk = scope == Scope::Stale
        || request.is_worth_a_disk_read(now)
        || (index.is_some() && request.query.endpoint != Endpoint::Chain);
    let keys = [request.key().into()].into_iter().chain(index).collect();
    Box::new(IndexPlan { request: request.clone(), scope, keys, reads_disk })
}

fn nothing_found(
    request: &Arc<MarketRequest>,
    scope: Scope,
    own: Option<Arc<StoredResponse>>,
    now: Moment,
) -> Decision {
    match scope {
        Scope::Local => Decision::Replan(index_plan(request, Scope::Everywhere, now)),
        Scope::Everywhere => Decision::Replan(whole::widened_if_useful(request, now)),
        Scope::Stale => stale::newest_of([own, None]),
    }
}

impl Plan for IndexPlan {
    fn lookup(&self) -> Lookup<'_> {
        let in_redis = self.scope != Scope::Local && self.keys.len() > 1;
        Lookup { keys: &self.keys, on_disk: self.reads_disk, in_redis }
    }

    fn next(&self, state: &PlanState) -> Step {
        let (request, scope, query, now) =
            (&self.request, self.scope, &self.request.query, state.now);
        let own = state.found[0].response();
        if let Some(fresh) = own.filter(|own| {
            scope != Scope::Stale && request.accepts_response(own, state.arrived, now)
        }) {
            return Step::answer(Answer::new(fresh.clone(), Origin::Cache));
        }
        let own =
            own.filter(|own| scope == Scope::Stale && request.accepts_stale(own, now)).cloned();
        let Some(view) = request.view().filter(|_| query.endpoint.is_table()) else {
            return Step::Done(nothing_found(request, scope, own, now));
        };
        let with_all_columns = (!view.is_plain()).then(|| query.key_without(&view::PARAMETERS));
        let listed = match state.found.get(1).and_then(|index| index.entry.as_ref()) {
            Some(Entry { value: Value::Index(keys), .. }) => &keys[..],
            _ => &[],
        };
        let keys =
            with_all_columns.as_deref().into_iter().chain(listed.iter().map(|(_, key)| &**key));
        let sources = Vec::from_iter(keys.filter(|key| *key != query.key()).filter_map(|key| {
            let source = Query::from_key(key)?;
            Selection::of(&source, query, now.new_york().date())
                .map(|selection| (source, selection))
        }));
        if sources.is_empty() {
            return Step::Done(nothing_found(request, scope, own, now));
        }
        let keys = sources
            .iter()
            .flat_map(|(source, _)| [source.key().into(), table_key(source)])
            .collect();
        let reads_disk = scope == Scope::Stale || request.is_worth_a_disk_read(now);
        Step::replan(Box::new(CutPlan {
            request: request.clone(),
            scope,
            view,
            sources,
            keys,
            reads_disk,
            own,
        }))
    }
}

impl Plan for CutPlan {
    fn lookup(&self) -> Lookup<'_> {
        Lookup { keys: &self.keys, on_disk: self.reads_disk, in_redis: self.scope != Scope::Local }
    }

    fn next(&self, state: &PlanState) -> Step {
        let (request, scope, now) = (self.request.clone(), self.scope, state.now);
        let with_entries = || self.sources.iter().zip(state.found.chunks(2));
        let usable = Vec::from_iter(
            with_entries().filter_map(|(source, found)| self.usable(source, found, state)),
        );
        if usable.is_empty() && scope == Scope::Everywhere {
            let mut fetches = with_entries().flat_map(|(_, found)| found[0].joinable.iter().rev());
            if let Some(fetch) =
                fetches.find(|fetch| request.may_join(fetch, request.class(now), now))
            {
                return Step::join(fetch.id);
            }
        }
        let (view, own, bytes) = (
            self.view.clone(),
            self.own.clone(),
            usable.iter().map(|it| it.response.body.len()).sum(),
        );
        let work = move || match usable.into_iter().find_map(|source| source.cut(&request, &view)) {
            Some(cut) if scope == Scope::Stale => stale::newest_of([own, Some(cut.response)]),
            Some(cut) => Decision::Answer(cut),
            None => nothing_found(&request, scope, own, now),
        };
        Step::Assemble { bytes, work: Box::new(work) }
    }
}

impl CutPlan {
    /// `found` has the source's response and its table.
    fn usable(
        &self,
        (query, selection): &(Query, Selection),
        found: &[Found],
        state: &PlanState,
    ) -> Option<Source> {
        let (request, now) = (&self.request, state.now);
        let is_good = |response: &&Arc<StoredResponse>| {
            freshness_of_cut(request, query, response).is_some_and(|all| match self.scope {
                Scope::Stale => all.are_usable(now, &request.tolerance(), &request.api.calendar),
                _ => all.iter().all(|part| request.accepts(part, state.arrived, now)),
            })
        };
        let joined = state.answer_to(query.key()).map(|fetched| &fetched.response);
        let response =
            found[0].response().filter(is_good).or(joined).filter(|it| it.rows.is_some())?;
        let mut source = Source::new(query.clone(), selection.clone(), response.clone(), &found[0]);
        if let (Some(entry), Some(Entry { value: Value::Table(table), newest, .. })) =
            (&source.entry, &found[1].entry)
            && entry.newest == *newest
        {
            source.table = Some(table.clone());
        }
        Some(source)
    }
}

impl Source {
    pub fn new(
        query: Query,
        selection: Selection,
        response: Arc<StoredResponse>,
        found: &Found,
    ) -> Self {
        let entry = found
            .entry
            .clone()
            .filter(|_| found.response().is_some_and(|it| Arc::ptr_eq(it, &response)));
        Self { query, selection, response, entry, table: None }
    }

    /// `None` if its rows do not settle the answer.
    pub fn cut(self, request: &MarketRequest, view: &View) -> Option<Answer> {
        let Self { query, selection, response, entry, table: known } = self;
        let decode = || Table::decode(response.content_type(), &response.body).map(Arc::new);
        let table = response.rows.and(known.clone().or_else(decode))?;
        let rows = selection.rows(
            &request.query,
            &table,
            response.sent()?.new_york().date(),
            &request.api.calendar,
        )?;
        let runs = Vec::from_iter(rows.into_iter().map(|rows| (&*table, rows)));
        let freshness = freshness_of_cut(request, &query, &response)?;
        let cut = assemble(
            &request.query,
            view,
            &runs,
            response.status,
            Some(&response.headers),
            freshness,
        )?;
        let mut values = vec![(request.key().into(), Value::Response(cut.clone()))];
        values.extend(known.is_none().then(|| (table_key(&query), Value::Table(table.clone()))));
        let derive = |(key, value)| {
            Some(Derived { key, value, sources: vec![(query.key().into(), entry.clone()?)] })
        };
        Some(Answer {
            response: cut,
            origin: Origin::Cache,
            derived: values.into_iter().filter_map(derive).collect(),
        })
    }
}

fn table_key(source: &Query) -> Arc<str> {
    format!("{}#table", source.key()).into()
}

/// Past days cut from a series that runs up to now keep longer than that series does.
fn freshness_of_cut(
    request: &MarketRequest,
    source: &Query,
    response: &StoredResponse,
) -> Option<FreshnessSet> {
    let (sent, calendar) = (response.sent()?, &request.api.calendar);
    let own = request.class(sent);
    if own == DataClass::of(source, sent.new_york().date(), calendar) {
        return response.freshness().cloned();
    }
    Some(FreshnessSet::from_iter([Freshness::new(own, sent, calendar)]))
}
