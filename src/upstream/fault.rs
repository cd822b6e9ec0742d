//! The ways a call ends without an answer to pass on. No variant holds a URL or a token.

use std::error::Error;
use std::sync::Arc;

use crate::budget::ledger::Closed;
use crate::clock::Moment;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    /// `error` is the `Proxy-Status` error type (RFC 9209). `sent` is false only if it surely was not.
    #[error("{detail}")]
    Network { error: &'static str, detail: Arc<str>, sent: bool },
    /// A success whose body ended early or stalled. It was billed all the same.
    #[error("the body was cut short: {detail}")]
    Cut { cost: i64, detail: Arc<str> },
    #[error("the body is larger than upstream.max_response ({limit} bytes)")]
    TooLarge { limit: u64 },
    #[error("the body cannot be decoded: {0}")]
    Undecodable(Arc<str>),
    #[error("the account is closed to calls until {}", until.new_york_text())]
    Closed { reason: Closed, until: Moment },
    #[error("{limit} requests are already queued")]
    QueueFull { limit: usize },
    #[error("it has been failing, so calls are suspended until {}", until.new_york_text())]
    BreakerOpen { until: Moment },
    #[error("its budget of {budget} credits is used up until {}", reset.new_york_text())]
    OverBudget { budget: i64, reset: Moment },
    #[error("what is left of its budget of {budget} credits is set aside for calls under way")]
    BudgetHeld { budget: i64 },
    #[error("every caller left")]
    Abandoned,
}

impl Fault {
    /// Whether it befell the caller who started the call, and says nothing of those who joined it.
    pub fn is_personal(&self) -> bool {
        matches!(
            self,
            Self::Abandoned
                | Self::QueueFull { .. }
                | Self::OverBudget { .. }
                | Self::BudgetHeld { .. }
        )
    }

    pub fn may_be_our_hang_up(&self) -> bool {
        matches!(
            self,
            Self::Abandoned
                | Self::Cut { .. }
                | Self::TooLarge { .. }
                | Self::Network { error: "http_response_timeout", .. }
        )
    }

    pub fn timed_out(detail: &str) -> Self {
        Self::Network { error: "http_response_timeout", detail: detail.into(), sent: true }
    }
}

/// The innermost cause says the most, and the outermost would print the URL.
pub fn root_cause(error: &dyn Error) -> Arc<str> {
    let causes = std::iter::successors(error.source(), |cause| (*cause).source());
    causes.last().map_or("the request could not be made".into(), |cause| cause.to_string().into())
}

impl From<reqwest_middleware::Error> for Fault {
    fn from(error: reqwest_middleware::Error) -> Self {
        let error = match error {
            reqwest_middleware::Error::Middleware(ours) => {
                return ours.downcast().unwrap_or(Self::Abandoned);
            }
            reqwest_middleware::Error::Reqwest(error) => error.without_url(),
        };
        let detail = root_cause(&error);
        let kind = match error.is_connect() {
            false => "connection_terminated",
            true if error.is_timeout() => "connection_timeout",
            true if format!("{error:?}").contains("dns error") => "dns_error",
            true if detail.contains("certificate") => "tls_certificate_error",
            true => "connection_refused",
        };
        Self::Network { error: kind, detail, sent: !error.is_connect() }
    }
}

impl From<Fault> for reqwest_middleware::Error {
    fn from(fault: Fault) -> Self {
        Self::middleware(fault)
    }
}
