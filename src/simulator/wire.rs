//! Connections and bodies. A fault has to happen on the socket to be worth testing against, and a
//! call has to stay open for as long as its body is on the way.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::Frame;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::Simulator;
use super::exchange::{self, OpenCall};

const CHUNK: usize = 64 * 1024;

pub async fn accept(simulator: Simulator, listener: TcpListener) {
    let mut connections = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let _ = stream.set_nodelay(true);
                connections.spawn(converse(simulator.clone(), stream));
            }
            // Most likely out of descriptors: give some connections time to end.
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
        while connections.try_join_next().is_some() {}
    }
}

pub async fn converse<S>(simulator: Simulator, stream: S)
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let hang_up = HangUp::default();
    let line = TokioIo::new(Transport { stream, hang_up: hang_up.clone() });
    let service =
        service_fn(move |request| exchange::handle(simulator.clone(), request, hang_up.clone()));
    // An error is a scripted fault or a peer that left. Either way the connection is over.
    let _ = http1::Builder::new().serve_connection(line, service).await;
}

/// Asks the connection to close once all that was written has been flushed. Failing the body
/// instead would make hyper discard what it still had buffered.
#[derive(Clone, Default)]
pub struct HangUp(Arc<AtomicBool>);

/// What follows the last byte of a [`ScriptedBody`].
pub enum BodyEnd {
    Complete,
    Cut(HangUp),
    Stall,
}

pub struct ScriptedBody {
    pub unsent: Bytes,
    pub ending: BodyEnd,
    pub call: Option<OpenCall>,
}

impl From<Bytes> for ScriptedBody {
    fn from(unsent: Bytes) -> Self {
        Self { unsent, ending: BodyEnd::Complete, call: None }
    }
}

impl http_body::Body for ScriptedBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let Self { unsent, ending, call } = self.get_mut();
        let chunk = unsent.split_to(unsent.len().min(CHUNK));
        if unsent.is_empty() && !matches!(ending, BodyEnd::Stall) {
            // Closed before the peer can see the end, so that its next call never overlaps this one.
            *call = None;
        }
        match ending {
            _ if !chunk.is_empty() => Poll::Ready(Some(Ok(Frame::data(chunk)))),
            BodyEnd::Complete => Poll::Ready(None),
            // Neither needs a waker: hyper flushes next, and keeps watching for the peer to leave.
            BodyEnd::Stall => Poll::Pending,
            BodyEnd::Cut(hang_up) => {
                hang_up.0.store(true, Relaxed);
                Poll::Pending
            }
        }
    }
}

/// A stream that obeys a [`HangUp`].
struct Transport<S> {
    stream: S,
    hang_up: HangUp,
}

impl<S: AsyncRead + Unpin> AsyncRead for Transport<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Transport<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
        if self.hang_up.0.load(Relaxed) {
            ready!(self.poll_shutdown(cx))?;
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
