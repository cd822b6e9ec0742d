//! A request that has passed the access check: who sent it, and what it asks for.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::header::{self, HeaderMap};
use http::{Method, StatusCode, Uri};

use super::Directives;
use crate::budget::consumers::Consumer;
use crate::problem::Problem;
use crate::upstream::Account;
use crate::wire;

#[derive(Clone)]
pub struct RequestContext {
    pub caller: Caller,
    pub credentials: Credentials,
    /// The name in its `/as/NAME/`.
    pub named: Option<String>,
    pub method: Method,
    /// Without the `/as/NAME`.
    pub path: String,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub directives: Directives,
    pub has_body: bool,
    /// How old live data may be, if its consumer is paced.
    pub paced_age: OnceLock<Duration>,
}

#[derive(Clone)]
pub struct Caller {
    /// Whose data and credits the request uses.
    pub account: Arc<Account>,
    /// Whose balance the response reports. It differs from `account` only on a public path.
    pub reported_account: Arc<Account>,
    /// The account of the daemon's own token, or the anonymous one if it has none.
    pub daemon_account: Arc<Account>,
    pub consumer: Arc<Consumer>,
}

/// The secrets in a request.
#[derive(Clone, Default)]
pub struct Credentials {
    /// The token or key that names the caller's account, or a consumer.
    pub token: Option<String>,
    /// A hash of everything but `token` that might make the answer personal. Empty if nothing.
    pub others: String,
    /// The query without its credentials, if it had any.
    pub stripped_query: Option<String>,
}

impl RequestContext {
    /// As the caller sent it.
    pub fn raw_query(&self) -> &str {
        self.uri.query().unwrap_or_default()
    }

    /// With no credential in it.
    pub fn query(&self) -> &str {
        self.credentials.stripped_query.as_deref().unwrap_or(self.raw_query())
    }

    /// Whether the caller wants new data in the cache, whatever is stored.
    pub fn is_refresh(&self) -> bool {
        self.directives.age_limit().is_zero() && !self.directives.no_store
    }
}

impl Caller {
    pub fn uses_daemon_token(&self) -> bool {
        self.account.id == self.daemon_account.id
    }
}

impl Credentials {
    /// A token in `Authorization`, or else in `?token=`. An empty one is none.
    pub fn bearer(headers: &HeaderMap, query: &str) -> Result<Self, Problem> {
        let value = headers.get(header::AUTHORIZATION).map(|value| value.to_str().unwrap_or("?"));
        let value = value.unwrap_or_default().trim();
        let (scheme, in_header) = value.split_once(' ').unwrap_or((value, ""));
        if !["", "bearer", "token"].iter().any(|known| scheme.eq_ignore_ascii_case(known)) {
            return Err(Problem::request(
                StatusCode::UNAUTHORIZED,
                "write the Authorization header as Bearer TOKEN, in printable ASCII",
            ));
        }
        let (rest, in_query) = wire::take_parameter(query, "token");
        let tokens = [in_header.trim_start(), in_query.as_deref().unwrap_or_default()];
        Ok(Self {
            token: tokens.into_iter().find(|token| !token.is_empty()).map(str::to_owned),
            others: String::new(),
            stripped_query: in_query.is_some().then(|| rest.into_owned()),
        })
    }
}
