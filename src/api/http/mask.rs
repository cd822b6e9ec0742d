//! An API may quote the request in its answer, and the caller may not know the token.
//! The mask is as long as what it covers, so lengths and ranges stay true.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use http_body::{Body, Frame};
use memchr::memmem;

use crate::secret::Secret;

/// A shorter token, such as `demo`, turns up in good data by chance.
const DISTINCT: usize = 8;

#[derive(Clone)]
pub struct Mask {
    spellings: Vec<String>,
}

impl Mask {
    pub fn of(token: &Secret) -> Self {
        Self { spellings: token.spellings() }
    }

    pub fn is_distinct(&self) -> bool {
        self.spellings.iter().all(|spelling| spelling.len() >= DISTINCT)
    }

    /// `None` if the token is not there.
    pub fn cover(&self, bytes: &[u8]) -> Option<Bytes> {
        let mut covered = None;
        for spelling in &self.spellings {
            for at in memmem::find_iter(bytes, spelling) {
                covered.get_or_insert_with(|| bytes.to_vec())[at..][..spelling.len()].fill(b'*');
            }
        }
        covered.map(Bytes::from)
    }

    pub fn cover_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            if let Some(covered) = self.cover(value.as_bytes()) {
                *value = HeaderValue::from_bytes(&covered).unwrap_or(HeaderValue::from_static(""));
            }
        }
    }

    pub fn over<B>(self, inner: B) -> Masked<B> {
        Masked { mask: self, inner: Some(inner), held: Bytes::new() }
    }

    /// How many of the last bytes could be the start of the token.
    fn doubtful(&self, bytes: &[u8]) -> usize {
        let begun = |spelling: &String| {
            (1..spelling.len()).rfind(|length| bytes.ends_with(&spelling.as_bytes()[..*length]))
        };
        self.spellings.iter().filter_map(begun).max().unwrap_or(0)
    }
}

/// A stream with the token covered. It holds back only what could be the token's start, so never
/// an event or a line, which ends in a character that no token has.
pub struct Masked<B> {
    mask: Mask,
    /// `None` once it has ended.
    inner: Option<B>,
    held: Bytes,
}

impl<B: Body<Data = Bytes> + Unpin> Body for Masked<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        while let Some(inner) = &mut self.inner {
            let Some(frame) = ready!(Pin::new(inner).poll_frame(context)) else { break };
            let Ok(mut data) = frame?.into_data() else { continue };
            if !self.held.is_empty() {
                data = [&self.held[..], &data].concat().into();
            }
            let mut data = self.mask.cover(&data).unwrap_or(data);
            self.held = data.split_off(data.len() - self.mask.doubtful(&data));
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
        self.inner = None;
        let last = std::mem::take(&mut self.held);
        Poll::Ready((!last.is_empty()).then(|| Ok(Frame::data(last))))
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use http_body_util::{BodyExt, StreamBody};

    use super::*;

    #[tokio::test]
    async fn the_token_is_covered_wherever_the_frames_end() {
        let (text, covered) = (b"abab/cd+abab%2Fcd%2B\xff ab/c", b"ab******ab**********\xff ab/c");
        for size in 1..=text.len() {
            let frames =
                text.chunks(size).map(|part| Ok::<_, Infallible>(Frame::data(Bytes::from(part))));
            let mask = Mask::of(&Secret::new("ab/cd+").unwrap());
            let body = mask.over(StreamBody::new(futures_util::stream::iter(frames)));
            assert_eq!(body.collect().await.unwrap().to_bytes(), covered[..], "{size}");
        }
    }
}
