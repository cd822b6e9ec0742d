//! The Market Data API: its keys, freshness and prices, and how its answers are split and joined.
//! Whatever is not recognised is left untouched.

mod assemble;
pub mod calendar;
mod candles;
pub mod chains;
pub mod class;
pub mod cost;
pub mod dates;
pub mod dialect;
pub mod endpoint;
pub mod fallback;
pub mod freshness;
mod groups;
mod handler;
mod headers;
pub mod hours;
mod learnt;
mod lists;
pub mod parts;
pub mod period;
mod plans;
pub mod price;
mod purge;
pub mod quality;
pub mod query;
mod request;
pub mod segment;
pub mod shape;
pub mod subset;
pub mod table;
pub mod view;
pub mod window;

use std::sync::Arc;

use http::{HeaderMap, Method, StatusCode};

use self::calendar::Calendar;
use self::endpoint::Endpoint;
use self::fallback::Fallback;
pub use self::groups::group_of;
use self::learnt::Learnt;
use self::request::MarketRequest;
use super::{
    Access, Api, ApiRequest, Capabilities, Credentials, Group, KeyMatcher, Purge, PurgeMistake,
    RequestContext,
};
use crate::budget::balance::Balance;
use crate::clock::Moment;
use crate::config::{ApiSettings, CacheSettings, Lifetimes};
use crate::problem::Problem;
use crate::upstream::{ClientError, Common, Dialect};

pub struct MarketData {
    lifetimes: Lifetimes,
    calendar: Calendar,
    advertise_zero: bool,
    has_replicas: bool,
    learnt: Arc<Learnt>,
    fallback: Arc<Fallback>,
}

impl MarketData {
    pub fn new(
        settings: &ApiSettings,
        cache: &CacheSettings,
        common: &Common,
    ) -> Result<Self, ClientError> {
        Ok(Self {
            lifetimes: cache.lifetimes,
            calendar: Calendar::with_closures(cache.closures.iter().copied()),
            advertise_zero: settings.upstream.advertise_zero,
            has_replicas: settings.has_replicas,
            learnt: Arc::default(),
            fallback: Arc::new(Fallback::new(settings, common)?),
        })
    }
}

impl Api for MarketData {
    fn capabilities(&self) -> &'static Capabilities {
        &Capabilities {
            endpoints: &Endpoint::LABELS,

            base_url_variable: Some("MARKETDATA_BASE_URL"),
            no_token_warning: Some(
                "MARKETDATA_TOKEN is not set, so an app that sends no token of its own gets only the free symbols",
            ),
            serves_root: false,
            has_writes: false,
            assembles_answers: true,
        }
    }

    fn dialect(&self) -> Arc<dyn Dialect> {
        Arc::new(dialect::MarketDataDialect)
    }

    fn reloaded(&self, settings: &ApiSettings, cache: &CacheSettings) -> Arc<dyn Api> {
        Arc::new(Self {
            lifetimes: cache.lifetimes,
            calendar: Calendar::with_closures(cache.closures.iter().copied()),
            advertise_zero: settings.upstream.advertise_zero,
            has_replicas: self.has_replicas,
            learnt: self.learnt.clone(),
            fallback: self.fallback.clone(),
        })
    }

    fn credentials(&self, headers: &HeaderMap, query: &str) -> Result<Credentials, Problem> {
        Credentials::bearer(headers, query)
    }

    fn access(&self, method: &Method, path: &str) -> Result<Access, Problem> {
        if !endpoint::exists(path) {
            let message = "no such path; the API is under /v1/, and the dashboard at /_rationd/";
            return Err(Problem::request(StatusCode::NOT_FOUND, message));
        }
        Ok(Access {
            is_public: endpoint::is_public(path),
            may_inject_token: matches!(*method, Method::GET | Method::HEAD),
            allows_any_origin: true,
        })
    }

    fn parse(self: Arc<Self>, context: Arc<RequestContext>) -> Arc<dyn ApiRequest> {
        Arc::new(MarketRequest::new(self, context))
    }

    fn group_of(&self, key: &str) -> Group {
        group_of(key)
    }

    fn purge_matcher(&self, purge: &Purge) -> Result<KeyMatcher, PurgeMistake> {
        purge::matcher(purge)
    }

    fn add_budget_headers(&self, headers: &mut HeaderMap, balance: Option<Balance>, cost: i64) {
        let (limit, remaining, reset) =
            balance.map_or((0, 0, 0), |it| (it.limit, it.remaining, it.window));
        // An SDK that sees 0 stops sending, even what could be answered for free.
        let advertised = if self.advertise_zero { remaining } else { remaining.max(1) };
        headers.insert(dialect::LIMIT, limit.into());
        headers.insert(dialect::REMAINING, advertised.into());
        headers.insert(dialect::RESET, reset.into());
        headers.insert(dialect::CONSUMED, cost.into());
    }

    fn market_close(&self, now: Moment) -> Option<Moment> {
        hours::coming_close(Moment::at_minute(now.new_york().date(), 0), &self.calendar)
    }

    fn fallback(&self) -> Option<&Fallback> {
        Some(&self.fallback)
    }
}
