//! Validators and ranges, towards the upstream and towards the caller (RFC 9110, sections 13 and
//! 14, and RFC 9111, section 4.3).

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Method, Response, StatusCode};

use crate::wire::{http_date, items, text};

/// What a cache can judge for itself against a stored response.
pub const LOCAL: [HeaderName; 4] =
    [header::IF_NONE_MATCH, header::IF_MODIFIED_SINCE, header::RANGE, header::IF_RANGE];
/// What only the origin can.
pub const REMOTE: [HeaderName; 2] = [header::IF_MATCH, header::IF_UNMODIFIED_SINCE];

/// Makes `request` ask whether the stored response still holds.
pub fn ask_if_changed(request: &mut HeaderMap, stored: &HeaderMap) {
    for name in LOCAL {
        request.remove(name);
    }
    for (validator, condition) in
        [(header::ETAG, header::IF_NONE_MATCH), (header::LAST_MODIFIED, header::IF_MODIFIED_SINCE)]
    {
        request.extend(stored.get(validator).map(|value| (condition, value.clone())));
    }
}

/// The stored headers, updated by a 304's. Those that describe the stored bytes stay.
pub fn freshened(stored: &HeaderMap, not_modified: &HeaderMap) -> HeaderMap {
    const OF_THE_BYTES: [&str; 5] =
        ["content-length", "content-encoding", "content-range", "content-md5", "etag"];
    let mut headers = stored.clone();
    headers.remove(header::AGE);
    let mut updates = not_modified.clone();
    OF_THE_BYTES
        .iter()
        .filter(|name| **name != "etag" || stored.contains_key(header::ETAG))
        .for_each(|name| drop(updates.remove(*name)));
    headers.extend(updates);
    headers
}

/// Turns a whole response into the 304 or 206 that `request` calls for, if it does.
pub fn apply(method: &Method, request: &HeaderMap, response: &mut Response<Bytes>) {
    if response.status() != StatusCode::OK {
        return;
    }
    if is_not_modified(request, response.headers()) {
        *response.status_mut() = StatusCode::NOT_MODIFIED;
        response.body_mut().clear();
        for name in [header::CONTENT_TYPE, header::CONTENT_ENCODING, header::CONTENT_LANGUAGE] {
            response.headers_mut().remove(name);
        }
        return;
    }
    let length = response.body().len();
    let Some((first, end)) = text(request, header::RANGE)
        .filter(|_| method == Method::GET && range_holds(request, response.headers()))
        .and_then(|range| byte_range(range, length))
    else {
        return;
    };
    let (status, described) = match first < end {
        true => (StatusCode::PARTIAL_CONTENT, format!("bytes {first}-{}/{length}", end - 1)),
        false => (StatusCode::RANGE_NOT_SATISFIABLE, format!("bytes */{length}")),
    };
    *response.body_mut() = response.body().slice(first.min(end)..end);
    *response.status_mut() = status;
    response
        .headers_mut()
        .extend(HeaderValue::try_from(described).ok().map(|value| (header::CONTENT_RANGE, value)));
}

fn is_not_modified(request: &HeaderMap, stored: &HeaderMap) -> bool {
    if request.contains_key(header::IF_NONE_MATCH) {
        let ours = text(stored, header::ETAG).map(|tag| tag.trim_start_matches("W/"));
        return items(request, header::IF_NONE_MATCH)
            .any(|tag| tag == "*" || Some(tag.trim_start_matches("W/")) == ours);
    }
    let modified = || http_date(text(stored, header::LAST_MODIFIED).or(text(stored, header::DATE)));
    http_date(text(request, header::IF_MODIFIED_SINCE))
        .is_some_and(|since| modified().is_some_and(|modified| modified <= since))
}

fn range_holds(request: &HeaderMap, stored: &HeaderMap) -> bool {
    let matches = |condition: &HeaderValue| {
        [header::ETAG, header::LAST_MODIFIED]
            .iter()
            .any(|validator| stored.get(validator) == Some(condition))
    };
    request
        .get(header::IF_RANGE)
        .is_none_or(|condition| !condition.as_bytes().starts_with(b"W/") && matches(condition))
}

/// The first byte and the end, which is no further on if the range cannot be met. `None` for
/// several ranges or a malformed one: the whole body is a right answer to those.
fn byte_range(range: &str, length: usize) -> Option<(usize, usize)> {
    let number = |text: &str| {
        (!text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()))
            .then(|| text.parse().unwrap_or(usize::MAX))
    };
    match range.strip_prefix("bytes=").filter(|_| length > 0)?.trim().split_once('-')? {
        ("", suffix) => Some((length.saturating_sub(number(suffix)?), length)),
        (first, "") => Some((number(first)?, length)),
        (first, last) => Some((number(first)?, number(last)?))
            .filter(|(first, last)| first <= last)
            .map(|(first, last)| (first, last.saturating_add(1).min(length))),
    }
}
