//! Reads a body within the size and time limits: whole and decompressed, or as it comes.

use std::time::Duration;

use bytes::Bytes;
use http::header::{self, HeaderMap};
use http_body::Body;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use super::call::Relay;
use super::fault::{Fault, root_cause};
use crate::config::Link;
use crate::offload::{HEAVY, off_thread_if_heavy, others_turn};
use crate::wire;

/// Below this, a caller gains nothing from compression that would pay for the second copy.
const WORTH_KEEPING_GZIP: usize = 1024;

/// A relayed body that is known to be this small is collected, so that a cut one can be retried.
const SMALL: u64 = 64 * 1024;
/// A body of unknown length that takes longer than this is a stream, whatever its headers say.
const SLOW: Duration = Duration::from_secs(5);

pub enum ReceivedBody {
    Whole { body: Bytes, gzip: Option<Bytes> },
    Stream { start: Bytes, rest: reqwest::Body },
}

/// Collects a body that is small or may be stored, up to `limit`. Any other flows through.
pub async fn relay(
    mut stream: reqwest::Body,
    head: &http::response::Parts,
    relay: &Relay,
    link: &Link,
) -> Result<ReceivedBody, Fault> {
    let length = stream.size_hint().exact();
    let is_events = wire::text(&head.headers, header::CONTENT_TYPE)
        .is_some_and(|kind| kind.to_ascii_lowercase().starts_with("text/event-stream"));
    // Only `chunked` is undone, so any other transfer coding leaves bytes that must not be stored.
    let is_coded = wire::items(&head.headers, header::TRANSFER_ENCODING)
        .any(|coding| !coding.eq_ignore_ascii_case("chunked"));
    let is_wanted = head.status.as_u16() >= 400
        || length.is_some_and(|length| length <= SMALL)
        || (relay.may_store)(head.status, &head.headers);
    let mut start = Vec::new();
    if is_wanted
        && !is_events
        && !is_coded
        && length.is_none_or(|length| length <= link.max_response)
    {
        let patience = if length.is_some() { link.timeout } else { SLOW };
        let collecting = collect(&mut stream, &mut start, link.max_response, link.idle_timeout);
        if tokio::time::timeout(patience, collecting).await.unwrap_or(Ok(false))? {
            return Ok(ReceivedBody::Whole { body: start.into_boxed_slice().into(), gzip: None });
        }
    }
    Ok(ReceivedBody::Stream { start: start.into(), rest: stream })
}

/// Says whether the body ended within `limit`. It is copied, since a slice of the connection's
/// buffer would pin all of that buffer in the cache.
async fn collect(
    stream: &mut reqwest::Body,
    into: &mut Vec<u8>,
    limit: u64,
    idle: Duration,
) -> Result<bool, Fault> {
    if stream.size_hint().lower() > limit {
        return Ok(false);
    }
    into.reserve_exact(stream.size_hint().lower() as usize);
    let mut at_last_turn = 0;
    while !stream.is_end_stream() && into.len() as u64 <= limit {
        let frame = tokio::time::timeout(idle, stream.frame())
            .await
            .map_err(|_| Fault::timed_out("it stalled"))?;
        let Some(frame) = frame else { break };
        let cut = |error| Fault::Network {
            error: "http_response_incomplete",
            detail: root_cause(&error),
            sent: true,
        };
        into.extend_from_slice(&frame.map_err(cut)?.into_data().unwrap_or_default());
        // A fast sender would otherwise keep the thread for the whole of a large body.
        if into.len() - at_last_turn >= HEAVY {
            at_last_turn = into.len();
            let _ = others_turn().await;
        }
    }
    Ok(into.len() as u64 <= limit)
}

/// The plain body, and the upstream's own gzip of it if that is worth keeping.
pub async fn read(
    mut stream: reqwest::Body,
    headers: &mut HeaderMap,
    link: &Link,
    deadline: Instant,
) -> Result<(Bytes, Option<Bytes>), Fault> {
    let (limit, mut wire_bytes) = (link.max_response, Vec::new());
    let collecting =
        timeout_at(deadline, collect(&mut stream, &mut wire_bytes, limit, link.idle_timeout));
    if !collecting.await.map_err(|_| Fault::timed_out("it stalled"))?? {
        return Err(Fault::TooLarge { limit });
    }
    let wire_bytes = Bytes::from(wire_bytes.into_boxed_slice());
    let coding = wire::text(headers, header::CONTENT_ENCODING).map(str::to_ascii_lowercase);
    match coding.as_deref() {
        _ if wire_bytes.is_empty() => Ok((wire_bytes, None)),
        None | Some("identity") => Ok((wire_bytes, None)),
        Some("gzip" | "x-gzip") => {
            headers.remove(header::CONTENT_ENCODING);
            headers.remove(header::CONTENT_LENGTH);
            decompress(wire_bytes, limit).await
        }
        Some(_) => Err(Fault::Undecodable("it is in an encoding that was not asked for".into())),
    }
}

async fn decompress(compressed: Bytes, limit: u64) -> Result<(Bytes, Option<Bytes>), Fault> {
    let work = wire::claimed_plain_size(&compressed).max(compressed.len());
    off_thread_if_heavy(work, move || match wire::gunzip(&compressed, limit) {
        Ok(plain) if plain.len() as u64 > limit => Err(Fault::TooLarge { limit }),
        Ok(plain) if plain.len() < WORTH_KEEPING_GZIP => Ok((plain, None)),
        Ok(plain) => Ok((plain, Some(compressed))),
        Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => Err(Fault::Network {
            error: "http_response_incomplete",
            detail: "its gzip stream ends early".into(),
            sent: true,
        }),
        Err(error) => Err(Fault::Undecodable(error.to_string().into())),
    })
    .await
}
