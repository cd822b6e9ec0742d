//! What it takes to answer a request from memory again, without reading it again.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use http::Response;

use super::{Proxy, Settings, market, web};

/// A request that has been let in and understood. It keeps no account or setting alive.
pub struct Repeat {
    pub(super) settings: Weak<Settings>,
    pub(super) request: ByProfile<market::Repeat, web::Repeat>,
}

pub struct Hit<'a>(ByProfile<market::Hit, web::Hit<'a>>);

pub(super) enum ByProfile<M, W> {
    Market(M),
    Web(W),
}

/// Everything that a hit's headers depend on.
pub struct Edition {
    pub(super) answer: Weak<dyn Send + Sync>,
    /// Such as the balance, the age and the time.
    pub(super) figures: [i64; 5],
}

impl PartialEq for Edition {
    fn eq(&self, other: &Self) -> bool {
        self.answer.ptr_eq(&other.answer) && self.figures == other.figures
    }
}

impl Repeat {
    /// `None` if memory has nothing fresh, or if a reload means that the request must be judged anew.
    pub fn hit(&self, proxy: &Proxy) -> Option<Hit<'_>> {
        let settings = proxy.settings();
        if Arc::as_ptr(&settings) != self.settings.as_ptr() {
            return None;
        }
        Some(Hit(match &self.request {
            ByProfile::Market(request) => ByProfile::Market(request.hit(proxy, &settings)?),
            ByProfile::Web(request) => ByProfile::Web(request.hit(proxy)?),
        }))
    }
}

impl Hit<'_> {
    pub fn edition_and_body(&self) -> (Edition, Bytes) {
        match &self.0 {
            ByProfile::Market(hit) => (hit.edition(), hit.body()),
            ByProfile::Web(hit) => (hit.edition(), hit.body()),
        }
    }

    pub fn into_response(self, proxy: &Proxy) -> Response<Bytes> {
        match self.0 {
            ByProfile::Market(hit) => hit.into_response(),
            ByProfile::Web(hit) => hit.into_response(proxy),
        }
    }
}
