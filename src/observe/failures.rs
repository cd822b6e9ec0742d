//! What went wrong upstream, kept with the details that the vendor's support asks for.

use std::collections::VecDeque;

use http::StatusCode;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::clock::Moment;

const KEPT: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    Authentication,
    BadRequest,
    NotFound,
    RateLimit,
    Server,
    Network,
    Parse,
}

impl FailureKind {
    pub const LABELS: [&str; 7] =
        ["authentication", "bad_request", "not_found", "rate_limit", "server", "network", "parse"];

    /// `None` for a status that is no failure.
    pub fn of(status: StatusCode) -> Option<Self> {
        Some(match status.as_u16() {
            401..=403 => Self::Authentication,
            404 => Self::NotFound,
            429 => Self::RateLimit,
            400..=499 => Self::BadRequest,
            500.. => Self::Server,
            _ => return None,
        })
    }

    pub fn label(self) -> &'static str {
        Self::LABELS[self as usize]
    }
}

/// Every text here is already free of tokens, and the URL of its query.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub at: Moment,
    pub new_york_time: String,
    pub kind: String,
    pub consumer: String,
    pub url: String,
    pub status: Option<u16>,
    pub cf_ray: Option<String>,
    pub message: String,
}

#[derive(Debug, Default)]
pub struct RecentFailures(Mutex<VecDeque<Failure>>);

impl RecentFailures {
    pub fn report(&self, kind: FailureKind, failure: Failure) {
        macro_rules! log {
            ($level:ident) => {
                tracing::$level!(
                    kind = failure.kind,
                    status = failure.status,
                    url = failure.url,
                    cf_ray = failure.cf_ray.as_deref().unwrap_or("none"),
                    new_york_time = failure.new_york_time,
                    consumer = failure.consumer,
                    "{} failure: {}",
                    failure.kind.replace('_', " "),
                    failure.message
                )
            };
        }
        // An empty window is a 404 here. That is routine, and must not crowd out real trouble.
        if kind == FailureKind::NotFound {
            return log!(info);
        }
        log!(warn);
        let mut recent = self.0.lock();
        recent.truncate(KEPT - 1);
        recent.push_front(failure);
    }

    /// Latest first.
    pub fn list(&self) -> Vec<Failure> {
        self.0.lock().iter().cloned().collect()
    }
}
