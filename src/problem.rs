//! The errors that rationd makes itself. Each says what to do about it.
//!
//! The SDKs send a call four times on 501 to 599, and once on anything else. So whatever a second
//! try cannot mend, or would pay for again, has a status outside that range.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};

use crate::observe::usage::Outcome;

const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");

#[derive(Clone, Debug)]
pub struct Problem {
    pub status: StatusCode,
    /// The error type of `Proxy-Status` (RFC 9209).
    pub error: &'static str,
    pub message: String,
    pub retry_after: Option<Duration>,
    /// The upstream failed or has no credits left, so a fallback may answer instead.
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

    /// `fate` says what has become of the call.
    pub fn out_of_time(waited: Duration, fate: &str) -> Self {
        let message = format!("there is no answer after {waited:.0?}; {fate}");
        Self::outage(StatusCode::GATEWAY_TIMEOUT, "http_response_timeout", message)
    }

    pub fn out_of_memory() -> Self {
        let message =
            "other bodies have been using all of server.body_memory; ask again, or raise it";
        Self {
            retry_after: Some(Duration::from_secs(1)),
            is_outage: false,
            ..Self::outage(
                StatusCode::SERVICE_UNAVAILABLE,
                "proxy_internal_error",
                message.to_owned(),
            )
        }
    }

    pub fn slept() -> Self {
        let message = "this machine slept while the call was under way, so its answer is out of date; ask again";
        Self::outage(StatusCode::INTERNAL_SERVER_ERROR, "http_response_timeout", message.to_owned())
    }

    pub fn outcome(&self) -> Outcome {
        if self.status.is_client_error() { Outcome::Refused } else { Outcome::Error }
    }

    /// In the Market Data API's own shape, which its SDKs know how to show.
    pub fn into_response(self) -> http::Response<Bytes> {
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
        let mut response = http::Response::new(Bytes::from(body.to_string()));
        (*response.status_mut(), *response.headers_mut()) = (self.status, headers);
        response
    }
}
