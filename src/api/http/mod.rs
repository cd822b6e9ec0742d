//! The `http` profile: any HTTP API, cached as RFC 9111 lets a shared cache do.

pub mod conditional;
pub mod credentials;
mod dialect;
mod handler;
pub mod links;
pub mod mask;
mod plan;
pub mod policy;
mod request;
mod secrecy;
pub mod variants;
pub mod vary;

use std::sync::Arc;

use http::{HeaderMap, Method};

pub use self::dialect::StandardDialect;
use self::request::HttpRequest;
use super::{
    Access, Api, ApiRequest, Capabilities, Credentials, Group, KeyMatcher, Purge, PurgeMistake,
    RequestContext,
};
use crate::config::{ApiSettings, CacheSettings, Lifetimes, Rule, UpstreamSettings};
use crate::problem::Problem;
use crate::secret::fingerprint;
use crate::upstream::Dialect;

/// A cache key is `* {owner} {path}?{query}`, with no credential in the query.
const KEY_PREFIX: &str = "* ";

pub struct HttpApi {
    upstream: UpstreamSettings,
    rules: Vec<Rule>,
    lifetimes: Lifetimes,
    has_replicas: bool,
}

impl HttpApi {
    pub fn new(settings: &ApiSettings, cache: &CacheSettings) -> Self {
        let (upstream, rules) = (settings.upstream.clone(), settings.rules.clone());
        Self { upstream, rules, lifetimes: cache.lifetimes, has_replicas: settings.has_replicas }
    }

    /// A write changes every query of its path, for every credential. The path may hold a token.
    fn group_of_target(&self, target: &str) -> Group {
        let path = target.split(['?', '#']).next().unwrap_or_default();
        Group::of(&[&fingerprint(&[self.upstream.link.base().as_bytes(), path.as_bytes()])])
    }
}

fn target_in(key: &str) -> Option<&str> {
    Some(key.strip_prefix(KEY_PREFIX)?.split_once(' ')?.1)
}

impl Api for HttpApi {
    fn capabilities(&self) -> &'static Capabilities {
        &Capabilities {
            endpoints: &["other"],

            base_url_variable: None,
            no_token_warning: None,
            serves_root: true,
            has_writes: true,
            assembles_answers: false,
        }
    }

    fn dialect(&self) -> Arc<dyn Dialect> {
        Arc::new(StandardDialect)
    }

    fn reloaded(&self, settings: &ApiSettings, cache: &CacheSettings) -> Arc<dyn Api> {
        // Where credentials stand changes only with a restart.
        Arc::new(Self {
            upstream: self.upstream.clone(),
            has_replicas: self.has_replicas,
            ..Self::new(settings, cache)
        })
    }

    fn credentials(&self, headers: &HeaderMap, query: &str) -> Result<Credentials, Problem> {
        Ok(credentials::find(headers, query, &self.upstream))
    }

    fn access(&self, _method: &Method, _path: &str) -> Result<Access, Problem> {
        Ok(Access { is_public: false, may_inject_token: true, allows_any_origin: false })
    }

    fn parse(self: Arc<Self>, context: Arc<RequestContext>) -> Arc<dyn ApiRequest> {
        Arc::new(HttpRequest::new(self, context))
    }

    fn group_of(&self, key: &str) -> Group {
        self.group_of_target(target_in(key).unwrap_or_default())
    }

    fn purge_matcher(&self, purge: &Purge) -> Result<KeyMatcher, PurgeMistake> {
        match (purge.symbol(), purge.endpoint.clone()) {
            (None, Some(path)) if path.starts_with('/') => Ok(Arc::new(move |key| {
                target_in(key).is_some_and(|target| target.starts_with(&path))
            })),
            _ => Err(PurgeMistake::NoSuchEndpoint(
                "give the start of a path, such as /repos/, and no symbol".to_owned(),
            )),
        }
    }
}
