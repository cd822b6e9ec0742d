//! What an upstream call needs to know about its API's responses.

use std::time::Duration;

use http::response::Parts;
use http::{HeaderMap, StatusCode};

use super::Call;
use crate::budget::signals::Signals;
use crate::clock::Moment;

pub trait Dialect: Send + Sync {
    fn signals(&self, headers: &HeaderMap, now: Moment) -> Signals;

    /// Whether a response that does not state its cost is taken to cost the call's estimate.
    fn is_billed(&self, status: StatusCode, headers: &HeaderMap, call: &Call) -> bool;

    /// A free path whose response reports the account's balance, and so shows what a lost call cost.
    fn balance_path(&self) -> Option<&'static str>;

    /// What a 403 or a 429 means for the whole account, if anything. `body` is its start.
    fn rejection(
        &self,
        head: &Parts,
        body: &str,
        signals: &Signals,
        now: Moment,
    ) -> Option<Rejection>;

    /// Whether the API lists its outages at [`super::status::PATH`].
    fn has_status_page(&self) -> bool;
}

pub enum Rejection {
    /// `implied_wait` applies if the response names no time.
    RateLimit { implied_wait: Option<Duration> },
    /// The account was used from a second IP address.
    SecondAddress,
}
