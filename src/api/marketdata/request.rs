//! A Market Data request: what it accepts, and how it goes upstream.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Response, StatusCode, header};

use super::class::DataClass;
use super::endpoint::{Endpoint, Route};
use super::freshness::{Freshness, Tolerance};
use super::handler::MarketHandler;
use super::hours::Phase;
use super::parts::Parts;
use super::price::Price;
use super::query::Query;
use super::view::View;
use super::{MarketData, groups, headers, plans};
use crate::api::{
    Answer, ApiRequest, Entry, Group, Joinable, Origin, Plan, RequestContext, Served,
    StoredResponse, SubRequest,
};
use crate::clock::Moment;
use crate::observe::usage::Outcome;
use crate::upstream::{Replay, Terms};
use crate::wire::{self, Gzip};

/// A call that may cost more than this is joined even when its answer will be late.
pub const EXPENSIVE: i64 = 100;

pub struct MarketRequest {
    pub api: Arc<MarketData>,
    pub context: Arc<RequestContext>,
    pub query: Query,
}

impl MarketRequest {
    pub fn new(api: Arc<MarketData>, context: Arc<RequestContext>) -> Self {
        let query = parse(&context, &context.path, context.query());
        Self { api, context, query }
    }

    /// Another request of the same caller's.
    pub fn parse_target(&self, target: &str) -> Query {
        let (path, parameters) = target.split_once('?').unwrap_or((target, ""));
        parse(&self.context, path, parameters)
    }

    /// Path and query as the caller sent them, with the final slash that spares a redirect.
    pub fn target(&self) -> String {
        let (path, query) = (self.context.path.as_str(), self.context.query());
        let slash = if Route::of(path).regular && !path.ends_with('/') { "/" } else { "" };
        [path, slash, if query.is_empty() { "" } else { "?" }, query].concat()
    }

    pub fn tolerance(&self) -> Tolerance {
        let (context, lifetimes) = (&self.context, self.api.lifetimes);
        let live = context.caller.consumer.rules.max_age.unwrap_or(lifetimes.max_age);
        Tolerance {
            lifetimes,
            live: live.max(context.paced_age.get().copied().unwrap_or_default()),
            oldest: context.directives.age_limit(),
            max_stale: context.directives.max_stale,
        }
    }

    pub fn class(&self, now: Moment) -> DataClass {
        DataClass::of(&self.query, now.new_york().date(), &self.api.calendar)
    }

    /// `None` if the upstream's way of showing rows for this request is not certain.
    pub fn view(&self) -> Option<View> {
        View::of(&self.query, self.api.learnt.column_order(&self.query).get().copied())
            .filter(|_| self.query.understood)
    }

    pub fn parts(&self, now: Moment) -> Option<(Arc<Parts>, View)> {
        let view = self.view()?;
        Some((Arc::new(Parts::of(&self.query, now, &self.api.calendar)?), view))
    }

    /// Whether data was fresh at some time from `since` to `now`.
    pub fn accepts(&self, freshness: &Freshness, since: Moment, now: Moment) -> bool {
        freshness.is_fresh(freshness.sent.max(since).min(now), &self.tolerance())
    }

    pub fn accepts_response(&self, response: &StoredResponse, since: Moment, now: Moment) -> bool {
        response
            .freshness()
            .is_some_and(|all| all.iter().all(|part| self.accepts(part, since, now)))
    }

    /// Whether it may be served when the upstream has failed.
    pub fn accepts_stale(&self, response: &StoredResponse, now: Moment) -> bool {
        response.rows.is_some()
            && response
                .freshness()
                .is_some_and(|all| all.are_usable(now, &self.tolerance(), &self.api.calendar))
    }

    /// Whether a fetch in flight will bring data of this class that is new enough. An expensive one
    /// may be older, but not from before an open or a close.
    pub fn may_join(&self, fetch: &Joinable, class: DataClass, now: Moment) -> bool {
        fetch.sent.is_none_or(|sent| {
            let freshness = Freshness::new(class, sent, &self.api.calendar);
            freshness.is_fresh(now.max(sent), &self.tolerance())
                || (fetch.is_expensive && now < freshness.fresh_before)
        })
    }

    /// Whether the disk could hold something fresh. Prices are written there, but soon outdated.
    pub fn is_worth_a_disk_read(&self, now: Moment) -> bool {
        match self.class(now) {
            DataClass::History | DataClass::Reference => true,
            DataClass::Live { instrument, .. } => {
                self.query.endpoint.is_stock_price()
                    && instrument.phase(now, &self.api.calendar).0 != Phase::Trading
            }
            DataClass::Brief | DataClass::Unknown => false,
        }
    }

    pub fn price(&self, query: &Query, now: Moment) -> Price {
        Price::of(query, now.new_york().date(), &self.api.calendar)
    }

    /// A GET that others may join, to be completed with the keys that it fills.
    pub fn sub_request(&self, target: String, estimate: i64, handler: MarketHandler) -> SubRequest {
        let (query, endpoint) = (&handler.query, self.query.endpoint);
        SubRequest {
            method: Method::GET,
            headers: headers::for_upstream(&self.context.headers),
            label: if query.understood { query.describe() } else { &self.context.path }.to_owned(),
            terms: Terms {
                target,
                service: Some(endpoint.label().into()),
                replay: Replay::Safe,
                estimate,
                is_bounded: true,
                grace: None,
                is_quick: endpoint.is_stock_price() || endpoint.is_utility(),
                relay: None,
            },
            keys: Vec::new(),
            days: None,
            is_joinable: true,
            // A URL that is not understood may hold anything, a secret included.
            is_shared_with_replicas: query.understood && endpoint != Endpoint::User,
            is_expensive: estimate > EXPENSIVE,
            index_to_update: None,
            changes: None,
            handler: Box::new(move |delivery| handler.handle(delivery)),
        }
    }
}

fn parse(context: &RequestContext, path: &str, parameters: &str) -> Query {
    let accept = wire::text(&context.headers, header::ACCEPT).unwrap_or_default();
    Query::parse(&context.caller.account.id, path, parameters, accept)
}

pub fn fetched_today(entry: &Entry, now: Moment) -> Option<&Arc<StoredResponse>> {
    let is_today = |sent: Moment| sent.new_york().date() == now.new_york().date();
    entry
        .response()
        .filter(|response| response.rows.is_some() && response.sent().is_some_and(is_today))
}

impl ApiRequest for MarketRequest {
    fn key(&self) -> &str {
        self.query.key()
    }

    fn endpoint(&self) -> usize {
        self.query.endpoint as usize
    }

    fn is_cacheable(&self) -> bool {
        let context = &self.context;
        context.method == Method::GET
            && !context.has_body
            && !context.directives.no_store
            && self.query.endpoint != Endpoint::Headers
    }

    fn hit(&self, entry: &Entry, now: Moment) -> Option<Answer> {
        let is_read = matches!(self.context.method, Method::GET | Method::HEAD);
        let response =
            entry.response().filter(|response| is_read && self.is_fresh(response, now))?;
        Some(Answer::new(response.clone(), Origin::Cache))
    }

    fn plan(self: Arc<Self>, now: Moment) -> Box<dyn Plan> {
        plans::first(self, now)
    }

    fn fallback_plan(self: Arc<Self>, now: Moment) -> Option<Box<dyn Plan>> {
        self.is_cacheable().then(|| plans::fallback(self, now))
    }

    fn is_fresh(&self, response: &StoredResponse, now: Moment) -> bool {
        response.freshness().is_some_and(|all| all.are_fresh(now, &self.tolerance()))
    }

    fn refreshed_groups(&self, response: &StoredResponse, now: Moment) -> Vec<Group> {
        groups::refreshed_by(&self.query, response, now)
    }

    fn live_keys_and_costs(&self, stored: Option<&Entry>, now: Moment) -> Vec<(Arc<str>, i64)> {
        if !matches!(self.class(now), DataClass::Live { .. }) {
            return Vec::new();
        }
        match self.parts(now) {
            Some((list, _)) if list.is_list() => {
                list.keys.iter().map(|key| (key.clone(), 1)).collect()
            }
            // Only the open day of a series is fetched again.
            Some((series, _)) => vec![(series.family().into(), 1)],
            None => {
                vec![(
                    self.key().into(),
                    match self.price(&self.query, now) {
                        Price::AtMost(credits) => credits,
                        _ => stored
                            .and_then(|it| fetched_today(it, now))
                            .map_or(1, |it| it.cost.max(1)),
                    },
                )]
            }
        }
    }

    fn gzip(&self) -> Gzip {
        Gzip::wanted_by(&self.context.headers)
    }

    fn finish(&self, response: &mut Response<Bytes>, served: &Served<'_>) {
        if matches!(served.outcome, Outcome::Stale | Outcome::Fallback) {
            *response.status_mut() = StatusCode::NON_AUTHORITATIVE_INFORMATION;
        }
        // A price that was slow to arrive is that old, even on a miss.
        if let Some(seconds @ 1..) =
            served.age.map(|age| age.as_secs()).filter(|_| served.outcome == Outcome::Miss)
        {
            response.headers_mut().insert(header::AGE, seconds.into());
        }
    }
}
