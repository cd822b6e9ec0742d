//! A fetch in the `http` profile, from launch to landing: what it stores and what it invalidates.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderValue};
use http::{Method, StatusCode};
use parking_lot::Mutex;

use super::reads::Read;
use super::{KEY_PREFIX, Pending, secrecy, variants};
use crate::cache::{Alias, Item, Keep, Stored, Variant, Variants};

use crate::http::policy::{self, Policy};
use crate::http::{conditional, links, vary};
use crate::proxy::problem::Problem;
use crate::proxy::visit::{Booking, Seat};
use crate::proxy::{Proxy, Upload};
use crate::upstream::flights::Board;
use crate::upstream::{Answer, Call, Message, Relay, Replay, Terms};
use crate::wire;

/// Responses kept for one URL, over all credentials and `Vary`.
const MAX_VARIANTS: usize = 64;

pub struct Landed {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// For the caller who started the fetch.
    pub stream: Mutex<Option<reqwest::Body>>,
    pub is_whole: bool,
    pub is_failure: bool,
    /// What the answer was stored as, or what a 304 confirmed.
    pub variant: Option<Arc<Variant>>,
}

struct Landing {
    proxy: Arc<Proxy>,
    call: Arc<Call>,
    method: Method,
    key: String,
    owner: String,
    alias: Option<Arc<Alias>>,
    read: Read,
    stays_here: bool,
    /// `None` if the answer is not to be stored.
    context: Option<policy::Context>,
    request: HeaderMap,
    checked: Option<Arc<Variant>>,
}

impl Pending {
    /// `flight` is the key under which others may join. `checked` is a stale response to ask about.
    pub(super) fn launch(
        &self,
        proxy: &Arc<Proxy>,
        board: &mut Board<'_, Landed>,
        flight: Option<String>,
        replay: Replay,
        checked: Option<Arc<Variant>>,
        upload: Upload,
    ) -> Result<Seat<Landed>, Problem> {
        let may_store =
            self.method == Method::GET && self.is_read && !self.visit.directives.no_store;
        let (context, now) = (may_store.then_some(self.context), proxy.clock.now());
        let is_chunked =
            upload.progress.is_some() && !self.visit.headers.contains_key(header::CONTENT_LENGTH);
        let relay = Relay {
            may_store: Box::new(move |status, headers| {
                context.is_some_and(|context| {
                    Policy::of(status, headers, &context, now, now).is_some()
                })
            }),
            is_signed: self.is_signed,
            has_other_secrets: self.has_other_secrets,
            upload: upload.progress,
        };
        let first_segment = self.target.split(['/', '?']).nth(1).unwrap_or_default();
        // It is logged, and some APIs have the token there.
        let service: String = self.visit.account.scrub(first_segment).chars().take(64).collect();
        let terms = Terms {
            target: self.target.clone(),
            service: Some(service.into()),
            replay,
            estimate: self.cost,
            is_quick: false,
            relay: Some(relay),
        };
        let Booking { call, hold, interest } = self.visit.book(terms, self.cost)?;
        let mut headers = self.visit.headers.clone();
        if let Some(variant) = &checked {
            conditional::ask_if_changed(&mut headers, &variant.stored.headers);
        }
        if is_chunked {
            // The HTTP client would otherwise take a GET to have no body.
            headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        let lent = call.account.token.clone().filter(|_| self.is_masked);
        if lent.is_some() {
            // A packed stream could not be searched for the token.
            headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        let message = Message { method: self.method.clone(), headers, body: upload.body };
        let landing = Landing {
            proxy: proxy.clone(),
            call: call.clone(),
            method: self.method.clone(),
            key: self.key.clone(),
            owner: self.owner.clone(),
            stays_here: self.stays_here(proxy),
            alias: proxy.alias(&self.key),
            read: proxy.web.reads.begin(&self.key),
            context,
            request: self.visit.headers.clone(),
            checked,
        };
        let work = async move {
            let answer = landing.proxy.buy(&landing.call, message, hold, landing.call.path()).await;
            // A try whose answer was lost may have been carried out, whatever a later one says.
            let may_be_done = landing.call.was_set_back()
                || answer
                    .as_ref()
                    .map_or(landing.call.sent().is_some(), |answer| answer.status.as_u16() < 400);
            if !landing.method.is_safe() && may_be_done {
                landing.invalidate(answer.as_ref().ok().map(|answer| &answer.headers));
            }
            let mut answer = answer?;
            if let Some(token) = &lent {
                secrecy::cover(&mut answer, token, landing.proxy.upstream.link.max_response).await;
            }
            Ok(Arc::new(landing.land(answer)))
        };
        Ok(Seat {
            flight: board.launch(Vec::from_iter(flight), call, work),
            is_own: true,
            _interest: interest,
        })
    }
}

impl Landing {
    fn land(&self, mut answer: Answer) -> Landed {
        let is_whole = answer.stream.is_none();
        if is_whole && self.method != Method::HEAD {
            answer.headers.remove(header::CONTENT_LENGTH);
        }
        let is_failure = answer.is_throttled || matches!(answer.status.as_u16(), 500 | 502..=504);
        let variant = self
            .context
            .filter(|_| !(answer.is_throttled || (is_failure && self.checked.is_some())))
            .and_then(|context| self.store(&answer, &context));
        let Answer { status, headers, body, stream, .. } = answer;
        Landed { status, headers, body, stream: Mutex::new(stream), is_whole, is_failure, variant }
    }

    fn store(&self, answer: &Answer, context: &policy::Context) -> Option<Arc<Variant>> {
        let received = self.proxy.clock.now();
        let mut headers = wire::copy_all(&answer.headers);
        if !headers.contains_key(header::DATE) {
            headers.insert(header::DATE, HeaderValue::try_from(wire::date_text(received)).ok()?);
        }
        let confirmed = self.checked.as_ref().filter(|_| answer.status == StatusCode::NOT_MODIFIED);
        let (status, mut headers, body) = match confirmed {
            Some(old) => (
                old.stored.status,
                conditional::freshened(&old.stored.headers, &headers),
                old.stored.body.clone(),
            ),
            None => (answer.status, headers, answer.body.clone()),
        };
        let policy = Policy::of(status, &headers, context, answer.sent, received)
            .filter(|_| answer.stream.is_none());
        // A cookie is for whoever it was sent to, unless the upstream itself says to reuse the answer.
        if !policy.is_some_and(|policy| policy.is_explicit) {
            headers.remove(header::SET_COOKIE);
        }
        let variant = policy.or(confirmed.map(|old| old.policy)).map(|policy| {
            let (owner, selector) = (self.owner.clone(), vary::selector(&headers, &self.request));
            let stored = Stored { status, headers: headers.into(), body, ..Stored::default() };
            let stays_here = self.holds_token(&stored)
                || stored.headers.contains_key(header::SET_COOKIE)
                || self.stays_here;
            Arc::new(Variant {
                owner,
                selector,
                policy,
                stored,
                stays_here,
                alias: self.alias.clone(),
            })
        });
        let is_conditional =
            matches!(status.as_u16(), 206 | 304 | 412 | 416) || status.is_server_error();
        if policy.is_some() || !is_conditional {
            self.replace(variant.clone().filter(|_| policy.is_some()));
        }
        variant
    }

    /// Puts `new` in the place of whatever this request would have been served.
    fn replace(&self, new: Option<Arc<Variant>>) {
        let _board = self.proxy.web.flights.board();
        let old = variants(&self.proxy, &self.key);
        if self.read.is_spoilt() || (new.is_none() && old.is_unshareable && old.list.is_empty()) {
            return;
        }
        let is_outdated = |variant: &Variant| {
            variant.owner == self.owner
                && variant.selector == vary::selector(&variant.stored.headers, &self.request)
        };
        let kept = old.list.iter().filter(|variant| !is_outdated(variant)).cloned();
        let keep = Keep::of(new.as_ref().is_some_and(|variant| !variant.stays_here), false);
        let variants = Variants {
            is_unshareable: new.is_none(),

            cleared: old.cleared,
            list: new.into_iter().chain(kept).take(MAX_VARIANTS).collect(),
        };
        self.proxy.cache.insert(&self.key, Item::Variants(Arc::new(variants)), keep);
    }

    /// RFC 9111, section 4.4. It holds for every credential, since the resource is the same.
    fn invalidate(&self, response: Option<&HeaderMap>) {
        let target = &self.key[KEY_PREFIX.len()..];
        let named =
            [header::LOCATION, header::CONTENT_LOCATION].map(|name| wire::text(response?, name));
        let named = named.into_iter().filter_map(|reference| {
            links::local_target(reference?, target, &self.proxy.config.upstream)
        });
        for target in named.chain([target.to_owned()]) {
            let key = [KEY_PREFIX, &target].concat();
            self.proxy.web.forget(&self.proxy, &key);
            self.proxy.announce_write(&key, &self.call.account);
        }
    }

    fn holds_token(&self, stored: &Stored) -> bool {
        let config = &self.proxy.config;
        let token = self.call.account.token.as_ref().filter(|_| config.cluster.is_some());
        token.is_some_and(|token| {
            secrecy::may_quote(stored, token, config.upstream.link.max_response)
        })
    }
}
