//! A request in the `http` profile: whose entries it may see, and which of them can answer it.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{self, HeaderMap};
use http::{Method, Response};
use percent_encoding::percent_decode_str;

use super::plan::{CachePlan, PassPlan, StaleIfErrorPlan};
use super::policy::{PolicyContext, Requirements, Reuse};
use super::{HttpApi, KEY_PREFIX, conditional, credentials, links, target_in, variants};
use crate::api::{Answer, ApiRequest, Entry, Origin, Plan, RequestContext, Served, StoredResponse};
use crate::budget::dialects;
use crate::clock::Moment;
use crate::config::Rule;
use crate::upstream::Account;
use crate::wire;

pub struct HttpRequest {
    pub api: Arc<HttpApi>,
    pub context: Arc<RequestContext>,
    pub key: Arc<str>,
    /// A stored response could answer it.
    pub is_read: bool,
    /// It has the caller's own credential, so the daemon injects none.
    pub is_signed: bool,
}

impl HttpRequest {
    pub fn new(api: Arc<HttpApi>, context: Arc<RequestContext>) -> Self {
        let RequestContext { caller, credentials, method, headers, path, .. } = &*context;
        let tokens = credentials.token.as_ref().zip(caller.account.token.as_ref());
        let is_signed = tokens.is_some_and(|(sent, own)| own.matches(sent));
        // A response that was stored with its token unmasked must stay apart, in case a reload makes
        // that token the daemon's.
        let unmasked = if is_signed && !caller.uses_daemon_token() { "+" } else { "" };
        let (owner, query) = (&*caller.account.id, context.query());
        let mark = if query.is_empty() { "" } else { "?" };
        let key = [KEY_PREFIX, owner, unmasked, &credentials.others, " ", path, mark, query];
        let is_read = matches!(*method, Method::GET | Method::HEAD)
            && !context.has_body
            && !conditional::REMOTE.iter().any(|name| headers.contains_key(name));
        Self { key: key.concat().into(), api, context, is_read, is_signed }
    }

    /// Path and query, with no credential.
    pub fn target(&self) -> &str {
        target_in(&self.key).unwrap_or_default()
    }

    /// Whether callers that never had the token may see the response.
    pub fn needs_masking(&self) -> bool {
        !self.is_signed || self.context.caller.uses_daemon_token()
    }

    /// Whether its key and response must stay out of Redis. Some APIs have the token in the path.
    pub fn may_hold_a_secret(&self) -> bool {
        let (target, caller) = (self.target(), &self.context.caller);
        let decoded = percent_decode_str(target).decode_utf8_lossy();
        let has_token =
            |account: &Account| [target, &decoded].iter().any(|text| account.scrub(text) != *text);
        !self.context.credentials.others.is_empty()
            || credentials::may_hold_a_secret(target)
            || has_token(&caller.account)
            || has_token(&caller.daemon_account)
    }

    pub fn rule(&self) -> Option<&Rule> {
        Rule::for_path(&self.api.rules, &self.context.path)
    }

    pub fn price(&self) -> i64 {
        self.rule().map_or(1, |rule| rule.cost)
    }

    /// Here a consumer's `max_age` can only make answers younger.
    pub fn requirements(&self) -> Requirements {
        let (directives, rules) = (&self.context.directives, &self.context.caller.consumer.rules);
        Requirements {
            oldest: directives.age_limit().min(rules.max_age.unwrap_or(std::time::Duration::MAX)),
            min_fresh: directives.min_fresh.unwrap_or_default(),
            max_stale: directives.max_stale,
        }
    }

    pub fn policy_context(&self) -> PolicyContext {
        let (rule, lifetimes) = (self.rule(), &self.api.lifetimes);
        let stale_by_rule = rule.and_then(|rule| rule.stale_if_error);
        PolicyContext {
            has_credential: self.context.caller.account.token.is_some()
                || !self.context.credentials.others.is_empty(),
            rule_max_age: rule.and_then(|rule| rule.max_age),
            longest_heuristic: lifetimes.heuristic,
            stale_if_error: stale_by_rule.unwrap_or(lifetimes.stale_if_error),
            is_stale_by_rule: stale_by_rule.is_some(),
        }
    }

    /// The target and headers to send upstream, without a consumer's key.
    pub fn forwarded(&self) -> (String, HeaderMap) {
        let (context, upstream) = (&self.context, &self.api.upstream);
        let mut headers = context.headers.clone();
        wire::drop_hop_by_hop(&mut headers);
        headers.remove(header::HOST);
        headers.remove(header::EXPECT);
        let query = if self.is_signed {
            context.raw_query().to_owned()
        } else {
            let key = context.credentials.token.as_deref();
            credentials::strip(&mut headers, key, upstream);
            credentials::strip_query(context.raw_query(), key, upstream)
        };
        ([context.path.as_str(), if query.is_empty() { "" } else { "?" }, &query].concat(), headers)
    }

    /// Points the upstream's links at the address where the caller found the daemon.
    fn rewrite_links(&self, headers: &mut HeaderMap) {
        let context = &self.context;
        let is_credential = |pair: &&str| {
            context.credentials.token.is_some() && !context.query().split('&').any(|it| it == *pair)
        };
        let credential = Vec::from_iter(context.raw_query().split('&').filter(is_credential));
        let base = links::PublicBase {
            host: wire::text(&context.headers, header::HOST).unwrap_or("localhost"),
            prefix: &context.named.as_ref().map(|name| format!("/as/{name}")).unwrap_or_default(),
            credential: &credential.join("&"),
        };
        links::redirect(headers, self.target(), &base, &self.api.upstream);
    }
}

impl ApiRequest for HttpRequest {
    fn key(&self) -> &str {
        &self.key
    }

    fn endpoint(&self) -> usize {
        0
    }

    fn is_cacheable(&self) -> bool {
        self.is_read && self.context.method == Method::GET && !self.context.directives.no_store
    }

    fn hit(&self, entry: &Entry, now: Moment) -> Option<Answer> {
        let response = variants::select(entry, &self.context.headers).filter(|_| self.is_read)?;
        let origin = match response.policy()?.reuse(now, &self.requirements()) {
            Reuse::Fresh => Origin::Cache,
            Reuse::Tolerated => Origin::Stale,
            Reuse::ServeAndRevalidate => Origin::StaleWhileRevalidate,
            Reuse::Revalidate => return None,
        };
        Some(Answer::new(response.clone(), origin))
    }

    fn plan(self: Arc<Self>, _now: Moment) -> Box<dyn Plan> {
        if self.is_cacheable() { Box::new(CachePlan(self)) } else { Box::new(PassPlan(self)) }
    }

    fn fallback_plan(self: Arc<Self>, _now: Moment) -> Option<Box<dyn Plan>> {
        self.is_read.then(|| Box::new(StaleIfErrorPlan(self)) as _)
    }

    fn is_fresh(&self, response: &StoredResponse, now: Moment) -> bool {
        response
            .policy()
            .is_some_and(|policy| policy.reuse(now, &self.requirements()) == Reuse::Fresh)
    }

    fn finish(&self, response: &mut Response<Bytes>, served: &Served<'_>) {
        let (context, is_stored) = (&self.context, served.answer.response.policy().is_some());
        let (status, headers, now) = (response.status(), response.headers_mut(), served.now);
        // A 304 need not repeat the budget's figures, so only a whole new response has current ones.
        if served.answer.fetched().is_none_or(|fetched| fetched.upstream_status != status) {
            context.caller.account.with_ledger(|ledger| {
                dialects::restate(headers, now, |name| ledger.budget(name, now));
            });
        }
        if links::HEADERS.iter().any(|name| headers.contains_key(name)) {
            self.rewrite_links(headers);
        }
        // The upstream may let any page read its responses, but not those that our token paid for.
        if context.credentials.token.is_none() {
            headers.remove(header::ACCESS_CONTROL_ALLOW_ORIGIN);
        }
        if is_stored {
            conditional::apply(&context.method, &context.headers, response);
        }
    }
}
