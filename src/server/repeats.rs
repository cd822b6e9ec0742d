//! A poller sends the same bytes again and again. Once those bytes have been parsed, let in and
//! answered from memory, they are answered here, beneath the HTTP library: the cache, the clock and
//! the ledger are consulted as ever, but nothing is parsed and the response's head is seldom rebuilt.
//!
//! This is sound only while each read is known to be one whole request, so a connection that ever
//! pipelines, sends a body or splits a request is left to the library for good.

use std::io::Write;

use bytes::buf::Chain;
use bytes::{Buf, Bytes};
use http::{Response, header};

use crate::clock::Moment;
use crate::proxy::{Edition, Proxy, Repeat};
use crate::wire;

/// These bound what a connection remembers.
const REMEMBERED: usize = 4;
const LONGEST_REQUEST: usize = 1536;
/// A body this small is kept with its head, since one buffer is cheaper to send than two.
const INLINE_BODY: usize = 1024;

pub type Reply = Chain<Bytes, Bytes>;

#[derive(Default)]
pub struct Repeats {
    known: Vec<Known>,
    oldest: usize,
    /// The request that the library was last handed.
    latest: Vec<u8>,
}

struct Known {
    request: Vec<u8>,
    repeat: Repeat,
    head: Option<(Edition, Bytes)>,
}

/// Whether `bytes` are one GET's head, and nothing more.
pub fn is_one_request(bytes: &[u8]) -> bool {
    let is_blank_line = |at: usize| matches!(bytes[at + 1..], [b'\n', ..] | [b'\r', b'\n', ..]);
    bytes.starts_with(b"GET ")
        && bytes.ends_with(b"\r\n\r\n")
        && memchr::memchr_iter(b'\n', bytes).find(|at| is_blank_line(*at)) == Some(bytes.len() - 3)
}

impl Repeats {
    pub fn handed_on(&mut self, request: &[u8]) {
        self.latest.clear();
        self.latest.extend_from_slice(if request.len() <= LONGEST_REQUEST { request } else { &[] });
    }

    /// The request last handed on was a hit, and this is how to answer it again.
    pub fn learn(&mut self, repeat: Repeat) {
        if self.latest.is_empty() {
            return;
        }
        let mut new = Known { request: std::mem::take(&mut self.latest), repeat, head: None };
        let same = self.known.iter().position(|known| known.request == new.request);
        if same.is_none() && self.known.len() < REMEMBERED {
            self.known.reserve_exact(1);
            return self.known.push(new);
        }
        self.oldest = (self.oldest + 1) % self.known.len();
        std::mem::swap(&mut self.known[same.unwrap_or(self.oldest)], &mut new);
        self.latest = new.request;
    }

    pub fn answer(&mut self, request: &[u8], proxy: &Proxy) -> Option<Reply> {
        let known = self.known.iter_mut().find(|known| known.request == request)?;
        let hit = known.repeat.hit(proxy)?;
        let (edition, body) = hit.edition_and_body();
        let is_inline = body.len() <= INLINE_BODY;
        let head = match &mut known.head {
            Some((same, head)) if *same == edition => head,
            slot => {
                &mut slot
                    .insert((
                        edition,
                        write_head(hit.into_response(proxy), is_inline, proxy.clock.now()),
                    ))
                    .1
            }
        };
        Some(head.clone().chain(if is_inline { Bytes::new() } else { body }))
    }
}

fn write_head(mut response: Response<Bytes>, with_body: bool, now: Moment) -> Bytes {
    let length = response.body().len();
    let mut head = format!("HTTP/1.1 {}\r\n", response.status()).into_bytes();
    response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
    for (name, value) in response.headers() {
        [name.as_ref(), &b": "[..], value.as_bytes(), b"\r\n"]
            .iter()
            .for_each(|part| head.extend_from_slice(part));
    }
    if !response.headers().contains_key(header::DATE) {
        let _ = write!(head, "date: {}\r\n", wire::date_text(now));
    }
    head.extend_from_slice(b"\r\n");
    head.extend_from_slice(if with_body { response.body() } else { &[] });
    head.into_boxed_slice().into()
}
