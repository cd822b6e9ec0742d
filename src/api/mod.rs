//! What differs between kinds of API: what a request means, what is missing to answer it, what an
//! upstream response proves, and how an answer is assembled.
//!
//! The pipeline does the I/O and calls these traits for every decision. The one exception is the
//! fallback providers, which are upstreams of their own.

mod context;
mod directives;
mod entry;
mod headers;
pub mod http;
pub mod marketdata;
mod plan;
mod purge;
mod response;

use std::sync::Arc;
use std::time::Duration;

use ::http::{HeaderMap, Method, Response};
use bytes::Bytes;

pub use self::context::{Caller, Credentials, RequestContext};
pub use self::directives::Directives;
pub use self::entry::{Entry, Group, Keep, Value, Write};
pub use self::headers::Headers;
use self::marketdata::fallback::Fallback;
pub use self::plan::{
    Answer, Days, Decision, Delivery, Derived, Fetch, Fetched, Found, Joinable, Lookup, Origin,
    Plan, PlanState, Received, Step, SubRequest,
};
pub use self::purge::{KeyMatcher, Purge, PurgeMistake};
pub use self::response::{StoredResponse, Validity};
use crate::budget::balance::Balance;
use crate::clock::Moment;
use crate::config::{ApiSettings, CacheSettings, Profile};
use crate::observe::usage::Outcome;
use crate::problem::Problem;
use crate::upstream::{ClientError, Common, Dialect};
use crate::wire::Gzip;

/// The implementation of [`Api`] that the settings ask for.
pub fn open(
    settings: &ApiSettings,
    cache: &CacheSettings,
    common: &Common,
) -> Result<Arc<dyn Api>, ClientError> {
    Ok(match settings.upstream.profile {
        Profile::MarketData => Arc::new(marketdata::MarketData::new(settings, cache, common)?),
        Profile::Http => Arc::new(http::HttpApi::new(settings, cache)),
    })
}

/// One upstream API under one set of settings. A reload replaces it.
pub trait Api: Send + Sync {
    fn capabilities(&self) -> &'static Capabilities;

    /// How its responses report costs and refusals.
    fn dialect(&self) -> Arc<dyn Dialect>;

    /// The same API under new settings. It keeps what it has learnt.
    fn reloaded(&self, settings: &ApiSettings, cache: &CacheSettings) -> Arc<dyn Api>;

    fn credentials(&self, headers: &HeaderMap, query: &str) -> Result<Credentials, Problem>;

    /// An error if the API has no such path.
    fn access(&self, method: &Method, path: &str) -> Result<Access, Problem>;

    fn parse(self: Arc<Self>, context: Arc<RequestContext>) -> Arc<dyn ApiRequest>;

    /// The group of the entry under one of this API's cache keys.
    fn group_of(&self, key: &str) -> Group;

    fn purge_matcher(&self, purge: &Purge) -> Result<KeyMatcher, PurgeMistake>;

    /// Adds the headers that the API's clients need on every response, our own errors included.
    fn add_budget_headers(&self, _headers: &mut HeaderMap, _balance: Option<Balance>, _cost: i64) {}

    /// When live data stops changing on the day of `now`, if the API follows a market.
    fn market_close(&self, _now: Moment) -> Option<Moment> {
        None
    }

    fn fallback(&self) -> Option<&Fallback> {
        None
    }
}

/// One request, as its API understands it.
pub trait ApiRequest: Send + Sync {
    /// The cache key of its whole answer.
    fn key(&self) -> &str;

    /// An index into [`Capabilities::endpoints`].
    fn endpoint(&self) -> usize;

    /// False if it must go upstream by itself, and its answer must not be stored.
    fn is_cacheable(&self) -> bool;

    /// The answer, if the entry under [`Self::key`] can be served as it is.
    fn hit(&self, entry: &Entry, now: Moment) -> Option<Answer>;

    /// How to answer after a miss.
    fn plan(self: Arc<Self>, now: Moment) -> Box<dyn Plan>;

    /// How to answer without the upstream, once it has failed.
    fn fallback_plan(self: Arc<Self>, now: Moment) -> Option<Box<dyn Plan>>;

    fn is_fresh(&self, response: &StoredResponse, now: Moment) -> bool;

    /// The groups whose older entries are out of date, now that a refresh has brought `response`.
    fn refreshed_groups(&self, _response: &StoredResponse, _now: Moment) -> Vec<Group> {
        Vec::new()
    }

    /// The live data that each repeat of this request fetches again, by key and price, for pacing.
    /// `stored` is the entry under [`Self::key`].
    fn live_keys_and_costs(&self, _stored: Option<&Entry>, _now: Moment) -> Vec<(Arc<str>, i64)> {
        Vec::new()
    }

    /// Whether the daemon may choose the response's content coding, and which the caller takes.
    fn gzip(&self) -> Gzip {
        Gzip::Refused
    }

    /// The API's last changes to a response, after the headers that every API gets.
    fn finish(&self, response: &mut Response<Bytes>, served: &Served<'_>);
}

/// Facts about a kind of API that do not depend on the request.
pub struct Capabilities {
    /// The values of the `endpoint` label in metrics.
    pub endpoints: &'static [&'static str],

    /// The environment variable in which its clients take a base URL.
    pub base_url_variable: Option<&'static str>,
    /// What to tell a user who has set no token.
    pub no_token_warning: Option<&'static str>,
    /// `/` is one of the API's own paths.
    pub serves_root: bool,
    /// Callers change its data through the daemon, so a replica that may have missed such a write
    /// must drop every entry.
    pub has_writes: bool,
    pub assembles_answers: bool,
}

/// Who may send a request with this method and path.
#[derive(Clone, Copy)]
pub struct Access {
    /// It needs no token, and any peer may send it.
    pub is_public: bool,
    pub may_inject_token: bool,
    /// Any web page that brings its own credential may read the response.
    pub allows_any_origin: bool,
}

/// How a request was answered.
pub struct Served<'a> {
    pub answer: &'a Answer,
    pub outcome: Outcome,
    pub age: Option<Duration>,
    pub now: Moment,
}
