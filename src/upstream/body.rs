//! Reads a body within the limits on size, time and memory: whole and decompressed, or as it comes.

use std::time::Duration;

use bytes::Bytes;
use http::header::{self, HeaderMap};
use http_body::Body;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use super::call::Relay;
use super::fault::{Fault, root_cause};
use crate::body_memory::{BodyMemory, Lease};
use crate::config::Link;
use crate::offload::{HEAVY, off_thread_if_heavy, others_turn};
use crate::wire;

/// Below this, a caller gains nothing from compression that would pay for the second copy.
const WORTH_KEEPING_GZIP: usize = 1024;
/// A relayed body that is known to be this small is collected, so that a cut one can be retried.
const SMALL: u64 = 64 * 1024;
/// A body of unknown length that takes longer than this is a stream, whatever its headers say.
const SLOW: Duration = Duration::from_secs(5);
/// Decoding a body and splitting it takes this many times its size, itself included.
const COPIES_TO_DECODE: usize = 4;
/// A relayed body may be copied once, to mask a token in it.
const COPIES_TO_RELAY: usize = 2;

pub enum ReceivedBody {
    Whole { body: Bytes, gzip: Option<Bytes> },
    Stream { start: Bytes, rest: reqwest::Body },
}

/// When it returns, `lease` covers the body and the work that is still to be done on it.
pub struct BodyReader<'a> {
    pub link: &'a Link,
    pub memory: &'a BodyMemory,
    pub lease: &'a Lease,
}

#[derive(PartialEq)]
enum Collected {
    Whole,
    TooLarge,
    OutOfTime,
}

impl BodyReader<'_> {
    /// Collects a body that is small or may be stored. Any other is streamed.
    pub async fn relay(
        &self,
        mut stream: reqwest::Body,
        head: &http::response::Parts,
        relay: &Relay,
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
        let (mut start, mut collected) = (Vec::new(), Collected::TooLarge);
        if is_wanted && !is_events && !is_coded {
            let deadline = Instant::now() + if length.is_some() { self.link.timeout } else { SLOW };
            let at_most = length.unwrap_or(self.link.max_response) as usize * COPIES_TO_RELAY;
            collected = self.collect(&mut stream, &mut start, deadline, at_most).await?;
        }
        self.fit(start.len() * COPIES_TO_RELAY).await;
        let start = Bytes::from(start.into_boxed_slice());
        Ok(if collected == Collected::Whole {
            ReceivedBody::Whole { body: start, gzip: None }
        } else {
            ReceivedBody::Stream { start, rest: stream }
        })
    }

    /// The plain body, and the upstream's own gzip of it if that is worth keeping.
    pub async fn read(
        &self,
        mut stream: reqwest::Body,
        headers: &mut HeaderMap,
        deadline: Instant,
    ) -> Result<ReceivedBody, Fault> {
        let (limit, mut wire_bytes) = (self.link.max_response, Vec::new());
        let coding = wire::text(headers, header::CONTENT_ENCODING)
            .map(str::to_ascii_lowercase)
            .filter(|coding| coding != "identity");
        let largest_plain =
            stream.size_hint().exact().filter(|_| coding.is_none()).unwrap_or(limit);
        match self
            .collect(
                &mut stream,
                &mut wire_bytes,
                deadline,
                largest_plain as usize * COPIES_TO_DECODE,
            )
            .await?
        {
            Collected::Whole => {}
            Collected::TooLarge => return Err(Fault::TooLarge { limit }),
            Collected::OutOfTime => return Err(Fault::timed_out("it stalled")),
        }
        let wire_bytes = Bytes::from(wire_bytes.into_boxed_slice());
        match coding.as_deref().filter(|_| !wire_bytes.is_empty()) {
            None => {
                self.fit(wire_bytes.len() * COPIES_TO_DECODE).await;
                Ok(ReceivedBody::Whole { body: wire_bytes, gzip: None })
            }
            Some("gzip" | "x-gzip") => {
                headers.remove(header::CONTENT_ENCODING);
                headers.remove(header::CONTENT_LENGTH);
                let plain =
                    wire::claimed_plain_size(&wire_bytes).min(limit as usize).max(wire_bytes.len());
                self.fit(plain * COPIES_TO_DECODE).await;
                off_thread_if_heavy(plain, move || decompress(wire_bytes, limit)).await
            }
            Some(_) => {
                Err(Fault::Undecodable("it is in an encoding that was not asked for".into()))
            }
        }
    }

    async fn fit(&self, bytes: usize) {
        self.memory.grow(self.lease, bytes, bytes).await;
        self.lease.shrink_to(bytes);
    }

    /// The body is copied, since a slice of the connection's buffer would pin all of that buffer in
    /// the cache. `at_most` is the memory to wait for if there is none to spare.
    async fn collect(
        &self,
        stream: &mut reqwest::Body,
        into: &mut Vec<u8>,
        mut deadline: Instant,
        at_most: usize,
    ) -> Result<Collected, Fault> {
        let (limit, stated) = (self.link.max_response, stream.size_hint().lower());
        if stated > limit {
            return Ok(Collected::TooLarge);
        }
        let (mut data, mut at_last_turn) = (Bytes::new(), 0);
        loop {
            let needed = (into.len() + data.len()).max(stated as usize);
            if needed > into.capacity() {
                // The time spent waiting for memory is not the upstream's.
                let (room, began) = (needed.max(into.capacity() * 2), Instant::now());
                self.memory.grow(self.lease, room, at_most).await;
                deadline += began.elapsed();
                into.reserve_exact(room - into.len());
            }
            into.extend_from_slice(&data);
            if into.len() as u64 > limit {
                return Ok(Collected::TooLarge);
            }
            // A fast sender would otherwise keep the thread for the whole of a large body.
            if into.len() - at_last_turn >= HEAVY {
                at_last_turn = into.len();
                let _ = others_turn().await;
            }
            if stream.is_end_stream() {
                return Ok(Collected::Whole);
            }
            let stalled_at = Instant::now() + self.link.idle_timeout;
            data = match timeout_at(deadline.min(stalled_at), stream.frame()).await {
                Ok(None) => return Ok(Collected::Whole),
                Ok(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
                Ok(Some(Err(error))) => {
                    return Err(Fault::after_sending(
                        "http_response_incomplete",
                        root_cause(&error),
                    ));
                }
                Err(_) if deadline < stalled_at => return Ok(Collected::OutOfTime),
                Err(_) => return Err(Fault::timed_out("it stalled")),
            };
        }
    }
}

fn decompress(compressed: Bytes, limit: u64) -> Result<ReceivedBody, Fault> {
    match wire::gunzip(&compressed, limit) {
        Ok(plain) if plain.len() as u64 > limit => Err(Fault::TooLarge { limit }),
        Ok(plain) => Ok(ReceivedBody::Whole {
            gzip: (plain.len() >= WORTH_KEEPING_GZIP).then_some(compressed),
            body: plain,
        }),
        Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => Err(
            Fault::after_sending("http_response_incomplete", "its gzip stream ends early".into()),
        ),
        Err(error) => Err(Fault::Undecodable(error.to_string().into())),
    }
}
