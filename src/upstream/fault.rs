//! The ways a call ends without an answer to pass on. No variant holds a URL or a token.

use std::error::Error;
use std::io;
use std::sync::Arc;

use nix::libc::{EMFILE, ENFILE, ENOBUFS};

use crate::budget::ledger::Closed;
use crate::clock::Moment;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    /// `error` is the `Proxy-Status` error type (RFC 9209). `sent` is false only if it surely was not.
    #[error("{detail}")]
    Network { error: &'static str, detail: Arc<str>, sent: bool, blame: Blame },
    /// The response was lost, and the call is too expensive to send again. `billed` is `None` until it is known.
    #[error("its answer was lost ({detail})")]
    Unanswered { billed: Option<i64>, detail: Arc<str> },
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

/// Whose failure a network error is. Only the upstream's count towards its breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    Upstream,
    /// A pooled connection failed, which may have died long before.
    DeadConnection,
    /// This process has run out of file descriptors.
    Local,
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
        Self::after_sending("http_response_timeout", detail.into())
    }

    pub fn after_sending(error: &'static str, detail: Arc<str>) -> Self {
        Self::Network { error, detail, sent: true, blame: Blame::Upstream }
    }

    /// `was_reused` says that no connection was opened for the call.
    pub fn of_transport(error: reqwest::Error, was_reused: bool) -> Self {
        let error = error.without_url();
        let (detail, sent) = (root_cause(&error), !error.is_connect());
        let (kind, blame) = match sent {
            true if was_reused => ("connection_terminated", Blame::DeadConnection),
            true => ("connection_terminated", Blame::Upstream),
            false if is_out_of_descriptors(&error) => ("connection_limit_reached", Blame::Local),
            false if error.is_timeout() => ("connection_timeout", Blame::Upstream),
            false if format!("{error:?}").contains("dns error") => ("dns_error", Blame::Upstream),
            false if detail.contains("certificate") => ("tls_certificate_error", Blame::Upstream),
            false => ("connection_refused", Blame::Upstream),
        };
        Self::Network { error: kind, detail, sent, blame }
    }
}

/// A name lookup hides its reason, so it is also tried whether a file can be opened.
fn is_out_of_descriptors(error: &(dyn Error + 'static)) -> bool {
    let is_shortage = |error: &io::Error| {
        error.raw_os_error().is_some_and(|code| [EMFILE, ENFILE, ENOBUFS].contains(&code))
    };
    let mut causes = std::iter::successors(Some(error), |cause| (*cause).source());
    causes.any(|cause| cause.downcast_ref().is_some_and(is_shortage))
        || std::fs::File::open("/dev/null").is_err_and(|error| is_shortage(&error))
}

/// The innermost cause says the most, and the outermost would print the URL.
pub fn root_cause(error: &dyn Error) -> Arc<str> {
    let causes = std::iter::successors(error.source(), |cause| (*cause).source());
    causes.last().map_or("the request could not be made".into(), |cause| cause.to_string().into())
}

impl From<reqwest_middleware::Error> for Fault {
    fn from(error: reqwest_middleware::Error) -> Self {
        match error {
            reqwest_middleware::Error::Middleware(ours) => {
                ours.downcast().unwrap_or(Self::Abandoned)
            }
            reqwest_middleware::Error::Reqwest(error) => Self::of_transport(error, false),
        }
    }
}

impl From<Fault> for reqwest_middleware::Error {
    fn from(fault: Fault) -> Self {
        Self::middleware(fault)
    }
}
