//! Which headers cross the proxy when one fetch may serve many callers.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};

use super::dialect;
use crate::api::Headers;
use crate::upstream::Account;
use crate::wire;

/// Leaves out whatever would make the answer partial, conditional or someone else's, and whatever
/// would tell the vendor of a second address.
pub fn for_upstream(received: &HeaderMap) -> HeaderMap {
    let is_private = |name: &str| {
        matches!(name, "host" | "authorization" | "cookie" | "accept-encoding" | "range" | "origin" | "referer" | "cache-control" | "pragma" | "content-length" | "expect" | "forwarded" | "x-real-ip")
            // Some frameworks would take a GET with an override header for a DELETE.
            || ["if-", "sec-", "x-forwarded-", "x-http-method", "x-method"].iter().any(|prefix| name.starts_with(prefix))
    };
    let mut headers = HeaderMap::with_capacity(received.len() + 3);
    for (name, value) in received.iter().filter(|(name, _)| !is_private(name.as_str())) {
        headers.append(name, value.clone());
    }
    wire::drop_hop_by_hop(&mut headers);
    headers
}

/// The headers worth storing.
pub fn for_callers(received: &HeaderMap, account: &Account, has_gzip: bool) -> Headers {
    const REPLACED: [HeaderName; 10] = [
        header::CONTENT_LENGTH,
        header::DATE,
        header::AGE,
        header::SET_COOKIE,
        header::ALT_SVC,
        header::STRICT_TRANSPORT_SECURITY,
        dialect::LIMIT,
        dialect::REMAINING,
        dialect::RESET,
        dialect::CONSUMED,
    ];
    let is_kept = |name: &HeaderName| {
        // The last three are about the vendor's own host, and would differ in every answer.
        !REPLACED.contains(name)
            && !name.as_str().starts_with("access-control-")
            && !matches!(name.as_str(), "report-to" | "nel" | "server-timing")
    };
    let mut headers = HeaderMap::with_capacity(received.len().saturating_sub(4));
    for (name, value) in received.iter().filter(|(name, _)| is_kept(name)) {
        let value = match value.to_str() {
            Ok(text) if name == header::LOCATION => {
                HeaderValue::try_from(&*account.scrub(text)).ok()
            }
            _ => Some(value.clone()),
        };
        value.map(|value| headers.append(name, value));
    }
    if has_gzip
        && !wire::items(&headers, header::VARY)
            .any(|name| name.eq_ignore_ascii_case("accept-encoding"))
    {
        headers.append(header::VARY, HeaderValue::from_static("Accept-Encoding"));
    }
    Headers::interned(headers)
}
