//! The error that a caller gets for each way in which an upstream call can fail.

use std::time::Duration;

use http::StatusCode;

use crate::budget::ledger::Closed;
use crate::clock::Moment;
use crate::problem::Problem;
use crate::upstream::Fault;

impl Problem {
    pub fn of_fault(fault: &Fault, consumer: &str, now: Moment) -> Self {
        let billed = |error, advice: &str| {
            Self::outage(
                StatusCode::INTERNAL_SERVER_ERROR,
                error,
                format!("the upstream answered, but {fault}; {advice}"),
            )
        };
        match fault {
            Fault::Network { error: error @ "connection_limit_reached", .. } => Self::outage(
                StatusCode::SERVICE_UNAVAILABLE,
                error,
                format!(
                    "the call was not sent, for a reason on this machine ({fault}); ask again, or raise the limit on open files"
                ),
            ),
            Fault::Unanswered { billed, .. } => {
                let bill = billed.map_or("it may have been billed".to_owned(), |billed| {
                    format!("the balance has fallen by {billed} credits")
                });
                let message = format!(
                    "the call was sent, but {fault} and {bill}; it was not sent again, and asking again will cost as much"
                );
                Self::outage(StatusCode::INTERNAL_SERVER_ERROR, "http_response_incomplete", message)
            }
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
                let message = format!("the upstream is not being asked: {fault}; ask again then");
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
                    "consumer {consumer} cannot fetch this: {fault}; cached data is still served"
                ),
                Some(reset.since(now)),
            ),
            Fault::BudgetHeld { .. } => Self::limit(
                format!("consumer {consumer} cannot fetch this yet: {fault}"),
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
}
