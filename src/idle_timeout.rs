//! A body on its way through, frame by frame. Nothing is read until the far side asks for it, so a
//! slow reader slows the sender and memory stays flat.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::time::{Instant, Sleep};

type Error = Box<dyn std::error::Error + Send + Sync>;

pub struct IdleTimeoutBody<B> {
    first: Bytes,
    inner: B,
    /// How long the sender may be silent while the reader is waiting.
    idle: Duration,
    silence: Option<Pin<Box<Sleep>>>,
    at_end: Option<Box<dyn FnOnce() + Send + Sync>>,
    progress: Option<Arc<Progress>>,
}

/// How an upload is going, for the call that waits on it.
#[derive(Debug)]
pub struct Progress {
    moved: Mutex<Instant>,
    failed: AtomicBool,
}

impl Progress {
    pub fn last_moved(&self) -> Instant {
        *self.moved.lock()
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }
}

impl<B> IdleTimeoutBody<B> {
    pub fn new(inner: B, idle: Duration) -> Self {
        Self { first: Bytes::new(), inner, idle, silence: None, at_end: None, progress: None }
    }

    /// `first` was already read from the body, and goes out before the rest.
    pub fn after(self, first: Bytes) -> Self {
        Self { first, ..self }
    }

    /// `action` is run when the body ends, and only dropped if the body is dropped first.
    pub fn at_end(self, action: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self { at_end: Some(Box::new(action)), ..self }
    }

    pub fn watch(&mut self) -> Arc<Progress> {
        self.progress
            .insert(Arc::new(Progress {
                moved: Mutex::new(Instant::now()),
                failed: AtomicBool::new(false),
            }))
            .clone()
    }
}

impl<B: Body<Data = Bytes, Error: Into<Error>> + Unpin> Body for IdleTimeoutBody<B> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        if !self.first.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.first)))));
        }
        let frame = match Pin::new(&mut self.inner).poll_frame(context) {
            Poll::Ready(frame) => frame.map(|frame| frame.map_err(Into::into)),
            Poll::Pending => {
                let idle = self.idle;
                std::task::ready!(
                    self.silence
                        .get_or_insert_with(|| Box::pin(tokio::time::sleep(idle)))
                        .as_mut()
                        .poll(context)
                );
                Some(Err("the body stalled".into()))
            }
        };
        self.silence = None;
        if let Some(progress) = &self.progress {
            *progress.moved.lock() = Instant::now();
            progress.failed.fetch_or(matches!(frame, Some(Err(_))), Relaxed);
        }
        if frame.is_none() || self.inner.is_end_stream() {
            self.at_end.take().into_iter().for_each(|action| action());
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_empty() && self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint().exact().map_or_else(SizeHint::default, |rest| {
            SizeHint::with_exact(rest + self.first.len() as u64)
        })
    }
}
