//! A hit in the `http` profile that can be given again for as long as the URL's entry stands.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use http::{HeaderMap, Method, Response};

use super::KEY_PREFIX;
use super::respond::{self, Entrance, Served};
use crate::cache::{Item, Variant, Variants};
use crate::clock::Moment;
use crate::http::policy::{Demands, Standing};
use crate::marketdata::endpoint::Endpoint;
use crate::observe::usage::Outcome;
use crate::proxy::consumers::Consumer;
use crate::proxy::{Caller, Edition, Proxy};
use crate::upstream::Account;

/// A GET with no condition or range, whose headers therefore matter only in choosing `variant`.
pub struct Repeat {
    pub key: String,
    pub among: Weak<Variants>,
    pub variant: Weak<Variant>,
    pub demands: Demands,
    pub account: Weak<Account>,
    pub consumer: Arc<Consumer>,
    pub is_lent: bool,
    pub price: i64,
    /// Only if the answer has links.
    pub door: Option<Box<Entrance>>,
}

pub struct Hit<'a> {
    request: &'a Repeat,
    variant: Arc<Variant>,
    account: Arc<Account>,
    now: Moment,
}

impl Repeat {
    pub fn hit(&self, proxy: &Proxy) -> Option<Hit<'_>> {
        let Item::Variants(stored) = proxy.cache.get(&self.key)? else { return None };
        let (variant, account, now) =
            (self.variant.upgrade()?, self.account.upgrade()?, proxy.clock.now());
        if Arc::as_ptr(&stored) != self.among.as_ptr()
            || variant.policy.standing(now, &self.demands) != Standing::Fresh
        {
            return None;
        }
        self.consumer.tally(Endpoint::Other).answered(Outcome::Hit, self.price);
        Some(Hit { request: self, variant, account, now })
    }
}

impl Hit<'_> {
    pub fn body(&self) -> Bytes {
        self.variant.stored.body.clone()
    }

    pub fn edition(&self) -> Edition {
        let remaining = self.account.balance(self.now).map_or(0, |balance| balance.remaining);
        let age = self.variant.policy.age(self.now).as_secs() as i64;
        let [changes, merges] =
            [self.account.revision(), self.account.merges()].map(|count| count as i64);
        Edition {
            answer: self.request.variant.clone(),
            figures: [remaining, changes, merges, age, self.now.seconds()],
        }
    }

    pub fn into_response(self, proxy: &Proxy) -> Response<Bytes> {
        let Repeat { key, consumer, is_lent, price, door, .. } = self.request;
        let request = respond::Request {
            caller: &Caller {
                account: self.account,
                consumer: consumer.clone(),
                is_lent: *is_lent,
            },
            method: &Method::GET,
            headers: &HeaderMap::new(),
            target: &key[KEY_PREFIX.len()..],
            door: &|| door.as_deref().cloned().unwrap_or_default(),
        };
        let served = Served { outcome: Outcome::Hit, cost: 0, price: *price, from_upstream: None };
        respond::uncounted(proxy, &request, &self.variant, &served)
    }
}
