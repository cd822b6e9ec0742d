//! Costs and refusals as most APIs report them, with GitHub's exceptions.

use std::time::Duration;

use http::response::Parts;
use http::{HeaderMap, StatusCode};

use crate::budget::dialects;
use crate::budget::signals::{RetryAfter, Signals};
use crate::clock::Moment;
use crate::upstream::{Call, Dialect, Rejection};

const GITHUB_RESOURCE: &str = "x-ratelimit-resource";
/// What GitHub asks for after a secondary limit that names no time.
const GITHUB_SECONDARY_WAIT: Duration = Duration::from_secs(60);

pub struct StandardDialect;

impl Dialect for StandardDialect {
    fn signals(&self, headers: &HeaderMap, now: Moment) -> Signals {
        Signals::read(headers, now, |clocks| (dialects::read(headers, clocks), None))
    }

    fn is_billed(&self, status: StatusCode, headers: &HeaderMap, call: &Call) -> bool {
        match status.as_u16() {
            401 | 403 | 429 => false,
            // GitHub does not charge for an authenticated 304.
            304 => !headers.contains_key(GITHUB_RESOURCE) || call.account.token.is_none(),
            _ => true,
        }
    }

    fn rejection(
        &self,
        head: &Parts,
        body: &str,
        signals: &Signals,
        now: Moment,
    ) -> Option<Rejection> {
        let is_explained =
            signals.empty_for(now).is_some() || matches!(signals.retry_after, RetryAfter::Wait(_));
        let is_github_limit =
            head.headers.contains_key(GITHUB_RESOURCE) && body.contains("rate limit");
        let implied_wait = (is_github_limit && !is_explained).then_some(GITHUB_SECONDARY_WAIT);
        (head.status == StatusCode::TOO_MANY_REQUESTS || is_explained || is_github_limit)
            .then_some(Rejection::RateLimit { implied_wait })
    }

    fn balance_path(&self) -> Option<&'static str> {
        None
    }

    fn has_status_page(&self) -> bool {
        false
    }
}
