//! Every error that rationd makes itself, in one place. Each says what to do about it.
//!
//! The SDKs send a call four times on 501 to 599, and once on anything else. So whatever a second
//! try cannot mend, or would pay for again, has a status outside that range.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};

use crate::cache::Stored;
use crate::clock::Moment;
use crate::observe::usage::Outcome;
use crate::upstream::{Closed, Fault};

const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");

#[derive(Clone, Debug)]
pub struct Problem {
    pub status: StatusCode,
    /// The error type of `Proxy-Status` (RFC 9209).
    error: &'static str,
    pub message: String,
    retry_after: Option<Duration>,
    /// The upstream failed or has no credits left, so an older answer may stand in.
    pub is_outage: bool,
}

impl Problem {
    /// The request itself is at fault.
    pub fn request(status: StatusCode, message: impl Into<String>) -> Self {
        let denied = matches!(status.as_u16(), 401 | 403);
        let error = if denied { "http_request_denied" } else { "http_request_error" };
        Self { status, error, message: message.into(), retry_after: None, is_outage: false }
    }

    /// A limit of ours.
    pub fn limit(message: String, retry_after: Option<Duration>) -> Self {
        Self {
            status: StatusCode::TOO_MANY_REQUESTS,
            error: "http_request_denied",
            message,
            retry_after,
            is_outage: false,
        }
    }

    pub fn outage(status: StatusCode, error: &'static str, message: String) -> Self {
        Self { status, error, message, retry_after: None, is_outage: true }
    }

    pub fn internal(message: String) -> Self {
        Self {
            is_outage: false,
            ..Self::outage(StatusCode::INTERNAL_SERVER_ERROR, "proxy_internal_error", message)
        }
    }

    pub fn looped() -> Self {
        let message = "this request has already passed through this daemon; point upstream.url at the API, not at rationd";
        Self { error: "proxy_loop_detected", ..Self::request(StatusCode::LOOP_DETECTED, message) }
    }

    pub fn not_cached() -> Self {
        let message =
            "no fresh answer is cached; ask again without only-if-cached, or add max-stale";
        Self {
            error: "proxy_internal_response",
            ..Self::request(StatusCode::GATEWAY_TIMEOUT, message)
        }
    }

    pub fn out_of_time(waited: Duration) -> Self {
        let message = format!(
            "the upstream has not answered in {waited:.0?}; a call already sent goes on and fills the cache, so ask again"
        );
        Self::outage(StatusCode::GATEWAY_TIMEOUT, "http_response_timeout", message)
    }

    pub fn of_fault(fault: &Fault, consumer: &str, now: Moment) -> Self {
        let billed = |error, advice: &str| {
            Self::outage(
                StatusCode::INTERNAL_SERVER_ERROR,
                error,
                format!("the upstream answered, but {fault}; {advice}"),
            )
        };
        match fault {
            Fault::Network { error, .. } => {
                let status = if error.ends_with("timeout") {
                    StatusCode::GATEWAY_TIMEOUT
                } else {
                    StatusCode::BAD_GATEWAY
                };
                Self::outage(
                    status,
                    error,
                    format!(
                        "no answer from the upstream ({fault}); check the network and upstream.url, then ask again"
                    ),
                )
            }
            Fault::Cut { cost, .. } => billed(
                "http_response_incomplete",
                &format!("it cost {cost} credits, and asking again will cost as much"),
            ),
            Fault::TooLarge { .. } => {
                billed("http_response_body_size", "ask for less at a time, or raise that setting")
            }
            Fault::Undecodable(_) => billed(
                "http_response_content_coding",
                "check any proxy between rationd and the upstream",
            ),
            Fault::Closed { reason, until } => {
                let when = until.new_york_text();
                let (status, message) = match reason {
                    Closed::CreditsGone => (
                        429,
                        format!(
                            "the account's credits are gone until {when}; cached data is still served"
                        ),
                    ),
                    Closed::RetryAfter => (
                        429,
                        format!("the upstream has asked for a pause until {when}; ask again then"),
                    ),
                    Closed::Rate => {
                        (429, format!("upstream.rate is used up until {when}; ask again then"))
                    }
                    Closed::SecondAddress => (
                        403,
                        format!(
                            "the upstream has seen this account on a second IP address and blocks it until {when}; stop using the token anywhere else"
                        ),
                    ),
                };
                let status = StatusCode::from_u16(status).unwrap_or(StatusCode::TOO_MANY_REQUESTS);
                Self { status, is_outage: true, ..Self::limit(message, Some(until.since(now))) }
            }
            Fault::BreakerOpen { until } => {
                let message = format!("the upstream was not asked: {fault}; ask again then");
                Self {
                    retry_after: Some(until.since(now)),
                    ..Self::outage(
                        StatusCode::SERVICE_UNAVAILABLE,
                        "destination_unavailable",
                        message,
                    )
                }
            }
            Fault::OverBudget { reset, .. } => Self::limit(
                format!(
                    "consumer {consumer} cannot buy this: {fault}; cached data is still served"
                ),
                Some(reset.since(now)),
            ),
            Fault::BudgetHeld { .. } => Self::limit(
                format!("consumer {consumer} cannot buy this yet: {fault}"),
                Some(Duration::from_secs(1)),
            ),
            Fault::QueueFull { limit } => {
                let message = format!(
                    "consumer {consumer} already has {limit} requests queued; send fewer at once, or raise upstream.max_queue"
                );
                Self {
                    error: "connection_limit_reached",
                    ..Self::limit(message, Some(Duration::from_secs(1)))
                }
            }
            Fault::Abandoned => Self {
                status: StatusCode::SERVICE_UNAVAILABLE,
                ..Self::internal("the call was dropped before it ended; ask again".to_owned())
            },
        }
    }

    pub fn outcome(&self) -> Outcome {
        if self.status.is_client_error() { Outcome::Refused } else { Outcome::Error }
    }

    pub fn into_response(self) -> http::Response<Bytes> {
        let Stored { status, headers, body, .. } = self.into_stored();
        let mut response = http::Response::new(body);
        (*response.status_mut(), *response.headers_mut()) = (status, headers.to_map(0));
        response
    }

    /// In the API's own shape, which its SDKs know how to show.
    pub fn into_stored(self) -> Stored {
        let mut headers = HeaderMap::new();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        headers.extend(
            HeaderValue::try_from(format!("rationd; error={}", self.error))
                .ok()
                .map(|value| (PROXY_STATUS, value)),
        );
        headers.extend(self.retry_after.map(|wait| {
            (header::RETRY_AFTER, (wait.as_millis().div_ceil(1000).max(1) as u64).into())
        }));
        if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(
                header::WWW_AUTHENTICATE,
                HeaderValue::from_static("Bearer realm=\"rationd\""),
            );
        }
        let body =
            serde_json::json!({"s": "error", "errmsg": format!("rationd: {}", self.message)});
        Stored {
            status: self.status,
            headers: headers.into(),
            body: Bytes::from(body.to_string()),
            ..Stored::default()
        }
    }
}
