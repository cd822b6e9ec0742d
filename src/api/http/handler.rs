//! What a response in the `http` profile stores, and what it invalidates.

use std::sync::Arc;

use http::header::{self, HeaderMap, HeaderValue};
use http::{Method, StatusCode};
use parking_lot::Mutex;

use super::policy::{Policy, PolicyContext};
use super::request::HttpRequest;
use super::variants::{self, Variant, Variants};
use super::{conditional, links, secrecy, vary};
use crate::api::{Delivery, Entry, Fetched, Group, Keep, StoredResponse, Validity, Value, Write};
use crate::clock::Moment;
use crate::upstream::UpstreamResponse;
use crate::version::Version;
use crate::wire;

pub struct HttpHandler {
    pub request: Arc<HttpRequest>,
    /// `None` if the response is not to be stored.
    pub storing: Option<PolicyContext>,
    /// The stored response that was revalidated.
    pub stale: Option<Arc<StoredResponse>>,
}

impl HttpHandler {
    pub fn handle(self, delivery: Delivery<'_>) -> Fetched {
        let Delivery { mut response, stored, now, .. } = delivery;
        let (request, context) = (&self.request, &self.request.context);
        let limit = request.api.upstream.link.max_response;
        if let Some(token) =
            context.caller.account.token.as_ref().filter(|_| request.needs_masking())
        {
            secrecy::mask_token(&mut response, token, limit);
        }
        if response.stream.is_none() && context.method != Method::HEAD {
            response.headers.remove(header::CONTENT_LENGTH);
        }
        let mut fetched = Fetched {
            upstream_status: response.status,
            version: response.version,
            is_failure: response.is_throttled
                || matches!(response.status.as_u16(), 500 | 502..=504),
            also_changed: self.named_groups(&response.headers),
            ..Fetched::default()
        };
        // A failure must not replace the response that could be served stale in its place.
        let keeps_old = response.is_throttled || (fetched.is_failure && self.stale.is_some());
        let storing = self.storing.filter(|_| !keeps_old);
        let mut own = self.current(&response, now);
        let policy = storing
            .filter(|_| response.stream.is_none())
            .and_then(|storing| Policy::of(own.status, &own.headers, &storing, response.sent, now));
        let is_representation =
            !matches!(own.status.as_u16(), 206 | 304 | 412 | 416) && !own.status.is_server_error();
        if let Some(policy) = policy {
            (own.validity, own.cost) = (Validity::Http(policy), request.price());
            fetched.is_failure = false;
            fetched.writes.push(self.store(&own, &policy, response.version));
        } else if storing.is_some() && is_representation {
            let hidden = stored(&request.key);
            let hidden = hidden.as_ref().and_then(|it| variants::select(it, &context.headers));
            let varies_as = hidden.map_or(&own.headers, |hidden| &hidden.headers);
            fetched.writes.push(self.hit_for_pass(varies_as, response.version));
        }
        if let Some(confirmed) = self.confirmed(&response) {
            // The caller's own conditions apply to it, even if it may not be stored again.
            own.validity = policy.map_or(confirmed.validity.clone(), Validity::Http);
            own.headers = with_cookies_of(&own.headers, &response.headers).into();
        }
        fetched.response = Arc::new(own);
        fetched.stream = response.stream.map(|stream| Mutex::new(Some(stream)));
        fetched
    }

    /// The stored response, if the upstream said that it still holds.
    fn confirmed(&self, response: &UpstreamResponse) -> Option<&StoredResponse> {
        self.stale.as_deref().filter(|_| response.status == StatusCode::NOT_MODIFIED)
    }

    /// The whole response that the upstream's reply stands for.
    fn current(&self, response: &UpstreamResponse, now: Moment) -> StoredResponse {
        let mut headers = wire::copy_all(&response.headers);
        if let Ok(date) = HeaderValue::try_from(wire::date_text(now)) {
            headers.entry(header::DATE).or_insert(date);
        }
        match self.confirmed(response) {
            Some(old) => {
                let headers = conditional::freshened(&old.headers, &headers);
                StoredResponse::of(old.status, headers, old.body.clone())
            }
            None => StoredResponse::of(response.status, headers, response.body.clone()),
        }
    }

    fn store(&self, response: &StoredResponse, policy: &Policy, version: Version) -> Write {
        let (request, mut response) = (&self.request, response.clone());
        // A cookie is for the caller that it was sent to, unless the upstream itself allows reuse.
        if !policy.is_explicit && response.headers.contains_key(header::SET_COOKIE) {
            response.headers = with_cookies_of(&response.headers, &HeaderMap::new()).into();
        }
        let (link, token) = (&request.api.upstream.link, &request.context.caller.account.token);
        let is_shareable = request.api.has_replicas
            && !request.may_hold_a_secret()
            && !response.headers.contains_key(header::SET_COOKIE)
            && token.iter().all(|token| !secrecy::may_quote(&response, token, link.max_response));
        self.write(response, version, if is_shareable { Keep::InRedis } else { Keep::InMemory })
    }

    fn hit_for_pass(&self, varies_as: &HeaderMap, version: Version) -> Write {
        let selecting = varies_as
            .iter()
            .filter(|(name, _)| matches!(**name, header::VARY | header::CONTENT_ENCODING))
            .map(|(name, value)| (name.clone(), value.clone()));
        let marker = StoredResponse::of(StatusCode::OK, selecting.collect(), Default::default());
        self.write(marker, version, Keep::InMemory)
    }

    fn write(&self, response: StoredResponse, version: Version, keep: Keep) -> Write {
        let selector = vary::selector(&response.headers, &self.request.context.headers);
        let variants = Variants(vec![Variant { version, selector, response: Arc::new(response) }]);
        let entry = Entry::new(Value::Variants(Arc::new(variants)), version);
        Write { key: self.request.key.clone(), entry, keep }
    }

    /// The other URLs that the response to a write names (RFC 9111, section 4.4).
    fn named_groups(&self, headers: &HeaderMap) -> Vec<Group> {
        let (request, api) = (&self.request, &self.request.api);
        [header::LOCATION, header::CONTENT_LOCATION]
            .iter()
            .filter(|_| !request.context.method.is_safe())
            .filter_map(|name| wire::text(headers, name))
            .filter_map(|url| links::local_target(url, request.target(), &api.upstream))
            .map(|target| api.group_of_target(&target))
            .collect()
    }
}

fn with_cookies_of(headers: &HeaderMap, source: &HeaderMap) -> HeaderMap {
    let mut headers = headers.clone();
    headers.remove(header::SET_COOKIE);
    for cookie in source.get_all(header::SET_COOKIE) {
        headers.append(header::SET_COOKIE, cookie.clone());
    }
    headers
}
