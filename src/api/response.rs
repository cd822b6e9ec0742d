//! A whole response, as the cache holds it and as it is sent to callers.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, StatusCode, header};

use super::Headers;
use super::http::policy::Policy;
use super::marketdata::freshness::FreshnessSet;
use crate::clock::Moment;
use crate::wire;

/// What the struct and its allocations take, beside the body and headers.
const OVERHEAD: usize = 400;

#[derive(Clone, Debug, Default)]
pub struct StoredResponse {
    pub status: StatusCode,
    pub headers: Headers,
    pub body: Bytes,
    /// The same body as the upstream compressed it.
    pub gzip: Option<Bytes>,
    pub validity: Validity,
    /// The credits that it costs without the proxy.
    pub cost: i64,
    /// `None` unless it is known to be valid data.
    pub rows: Option<usize>,
}

/// How long a response may be served.
#[derive(Clone, Debug, Default)]
pub enum Validity {
    /// Only to the requests that waited for it.
    #[default]
    Once,
    MarketData(FreshnessSet),
    Http(Policy),
}

impl StoredResponse {
    pub fn of(status: StatusCode, headers: HeaderMap, body: Bytes) -> Self {
        Self { status, headers: headers.into(), body, ..Self::default() }
    }

    pub fn content_type(&self) -> &str {
        wire::text(&self.headers, header::CONTENT_TYPE).unwrap_or_default()
    }

    pub fn freshness(&self) -> Option<&FreshnessSet> {
        if let Validity::MarketData(freshness) = &self.validity { Some(freshness) } else { None }
    }

    pub fn policy(&self) -> Option<&Policy> {
        if let Validity::Http(policy) = &self.validity { Some(policy) } else { None }
    }

    /// When the request for its oldest part was sent.
    pub fn sent(&self) -> Option<Moment> {
        match &self.validity {
            Validity::Once => None,
            Validity::MarketData(freshness) => freshness.oldest().map(|part| part.sent),
            Validity::Http(policy) => Some(policy.sent),
        }
    }

    pub fn age(&self, now: Moment) -> Option<Duration> {
        match self.policy() {
            Some(policy) => Some(policy.age(now)),
            None => self.sent().map(|sent| now.since(sent)),
        }
    }

    pub fn weight(&self) -> usize {
        self.body.len()
            + self.gzip.as_ref().map_or(0, Bytes::len)
            + self.headers.weight()
            + OVERHEAD
    }
}
