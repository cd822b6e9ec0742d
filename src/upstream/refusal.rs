//! What a refusal means for the account: a pause, fewer permits, or nothing.

use std::time::Duration;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, StatusCode, header};
use tokio::time::Instant;

use super::ledger::{Closed, LONGEST_PAUSE};
use super::signals::{RetryAfter, Signals};
use super::{Call, Upstream};
use crate::config::Profile;
use crate::wire;

/// The vendor blocks an account this long after it is used from a second IP address.
const SECOND_ADDRESS_BLOCK: Duration = Duration::from_secs(300);

pub const GITHUB_RESOURCE: &str = "x-ratelimit-resource";
/// What GitHub asks for after a secondary limit that names no time.
const GITHUB_SECONDARY_WAIT: Duration = Duration::from_secs(60);

/// A relayed error may be packed, and then only its start is needed.
pub fn readable(headers: &HeaderMap, body: &Bytes) -> Bytes {
    match wire::text(headers, header::CONTENT_ENCODING) {
        None => body.clone(),
        Some(_) => wire::gunzip(body, 16 * 1024).unwrap_or_default(),
    }
}

/// Acts on a refusal before the permit passes to a call that would meet the same one. Returns
/// whether it was for a rate limit.
pub fn heed(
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
    let is_empty = signals.empty_for(now).is_some();
    let is_github_limit = || {
        head.headers.contains_key(GITHUB_RESOURCE)
            && call.excerpt(&readable(&head.headers, body)).contains("rate limit")
    };
    let asked = if let RetryAfter::Wait(wait) = signals.retry_after { Some(wait) } else { None };
    let is_throttled = match upstream.retry.profile {
        _ if status == StatusCode::TOO_MANY_REQUESTS => true,
        Profile::Http => is_empty || asked.is_some() || is_github_limit(),
        Profile::MarketData => false,
    };
    if !is_throttled {
        if upstream.retry.profile == Profile::MarketData && names_a_second_address(body) {
            call.account.pause(Closed::SecondAddress, SECOND_ADDRESS_BLOCK, now);
        }
        return false;
    }
    let mut shown = head.headers.clone();
    shown.remove(header::SET_COOKIE);
    tracing::debug!("headers of the 429: {}", call.account.scrub(&format!("{shown:?}")));
    let implied =
        (asked.is_none() && !is_empty && is_github_limit()).then_some(GITHUB_SECONDARY_WAIT);
    if let Some(wait) = asked.or(implied).max(upstream.link.rest_after_429) {
        signals.retry_after = RetryAfter::Wait(wait);
        call.account.pause(Closed::RetryAfter, wait, now);
    }
    if !is_empty {
        call.account.permits.narrow(started);
    }
    true
}

fn names_a_second_address(body: &[u8]) -> bool {
    let text = String::from_utf8_lossy(body.get(..2048).unwrap_or(body));
    text.contains("authorizedIP")
        || text.contains("one device")
        || text.split(|c: char| !c.is_alphanumeric()).any(|word| word == "IP")
}
