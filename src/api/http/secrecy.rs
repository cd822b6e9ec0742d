//! Keeps a token that the upstream has quoted from those who should not see it.

use bytes::Bytes;
use http::header::{self, HeaderMap};

use crate::api::StoredResponse;
use crate::api::http::mask::Mask;

use crate::secret::Secret;
use crate::upstream::UpstreamResponse;
use crate::wire;

/// `limit` is the most that a compressed body is decompressed to.
pub fn mask_token(answer: &mut UpstreamResponse, token: &Secret, limit: u64) {
    let mask = Mask::of(token);
    mask.cover_headers(&mut answer.headers);
    if answer.status.is_success() && !mask.is_distinct() {
        return;
    }
    if let Some(stream) = answer.stream.take() {
        answer.stream = Some(reqwest::Body::wrap(mask.over(stream)));
    } else if is_gzip(&answer.headers) {
        // It was asked for plain, but some servers compress everything.
        if let Some(covered) =
            decompressed(&answer.body, limit).and_then(|plain| mask.cover(&plain))
        {
            answer.body = covered;
            answer.headers.remove(header::CONTENT_ENCODING);
        }
    } else if let Some(covered) = mask.cover(&answer.body) {
        answer.body = covered;
    }
}

/// A body that cannot be searched is taken to quote it.
pub fn may_quote(stored: &StoredResponse, token: &Secret, limit: u64) -> bool {
    let mask = Mask::of(token);
    let plain = match stored.headers.contains_key(header::CONTENT_ENCODING) {
        true => decompressed(&stored.body, limit),
        false => Some(stored.body.clone()),
    };
    plain.is_none_or(|plain| mask.cover(&plain).is_some())
        || stored.headers.values().any(|value| mask.cover(value.as_bytes()).is_some())
}

fn is_gzip(headers: &HeaderMap) -> bool {
    wire::text(headers, header::CONTENT_ENCODING)
        .is_some_and(|coding| coding.eq_ignore_ascii_case("gzip"))
}

fn decompressed(compressed: &[u8], limit: u64) -> Option<Bytes> {
    wire::gunzip(compressed, limit).ok().filter(|plain| plain.len() as u64 <= limit)
}
