//! What a refusal means for the account: a pause, fewer permits, or nothing.

use std::time::Duration;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, StatusCode, header};
use tokio::time::Instant;

use super::{Call, Rejection, Upstream};
use crate::budget::ledger::{Closed, LONGEST_PAUSE};
use crate::budget::signals::{RetryAfter, Signals};

use crate::wire;

/// The vendor blocks an account this long after it is used from a second IP address.
const SECOND_ADDRESS_BLOCK: Duration = Duration::from_secs(300);

/// A relayed error may be compressed, and then only its start is needed.
pub fn readable(headers: &HeaderMap, body: &Bytes) -> Bytes {
    match wire::text(headers, header::CONTENT_ENCODING) {
        None => body.clone(),
        Some(_) => wire::gunzip(body, 16 * 1024).unwrap_or_default(),
    }
}

/// Acts on a refusal before the permit passes to a call that would meet the same one. Returns
/// whether it was for a rate limit.
pub fn apply_refusal(
    upstream: &Upstream,
    call: &Call,
    head: &Parts,
    body: &Bytes,
    signals: &mut Signals,
    started: Instant,
) -> bool {
    let (status, now) = (head.status, upstream.clock.now());
    let is_unusable = match signals.retry_after {
        RetryAfter::Wait(wait) => status.is_server_error() && wait > LONGEST_PAUSE,
        other => other == RetryAfter::Junk,
    };
    if let Some(value) = head.headers.get(header::RETRY_AFTER).filter(|_| is_unusable) {
        tracing::warn!(
            "ignoring the upstream's Retry-After ({}); using the back-off",
            call.excerpt(value.as_bytes())
        );
    }
    if !matches!(status, StatusCode::FORBIDDEN | StatusCode::TOO_MANY_REQUESTS) {
        return false;
    }
    let start = readable(&head.headers, body);
    let start = String::from_utf8_lossy(start.get(..2048).unwrap_or(&start));
    let implied = match upstream.dialect.rejection(head, &start, signals, now) {
        Some(Rejection::RateLimit { implied_wait }) => implied_wait,
        Some(Rejection::SecondAddress) => {
            call.account.pause(Closed::SecondAddress, SECOND_ADDRESS_BLOCK, now);
            return false;
        }
        None => return false,
    };
    let mut shown = head.headers.clone();
    shown.remove(header::SET_COOKIE);
    tracing::debug!("headers of the 429: {}", call.account.scrub(&format!("{shown:?}")));
    let asked = if let RetryAfter::Wait(wait) = signals.retry_after { Some(wait) } else { None };
    if let Some(wait) = asked.or(implied).max(upstream.link.rest_after_429) {
        signals.retry_after = RetryAfter::Wait(wait);
        call.account.pause(Closed::RetryAfter, wait, now);
    }
    if signals.empty_for(now).is_none() {
        call.account.permits.narrow(started);
    }
    true
}
