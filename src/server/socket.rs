//! A caller's socket as the HTTP library sees it: its progress is noted for the sweep, and requests
//! that repeat an earlier hit never come out of it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Buf;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::Server;
use super::activity::{Activity, Handover};
use super::repeats::{Repeats, Reply, is_one_request};
use super::writer::Writer;

pub struct Socket {
    writer: Writer,
    server: Arc<Server>,
    activity: Arc<Activity>,
    /// `None` once it is unsure where this connection's requests begin and end.
    repeats: Option<Repeats>,
    turn: Turn,
    unsent: Option<Reply>,
}

/// Responses must go out in order, so a repeat is answered only when the library owes none.
#[derive(Clone, Copy, PartialEq)]
enum Turn {
    Ours,
    LibraryOwes,
    LibraryWrites,
}

impl Socket {
    pub fn new(stream: TcpStream, server: Arc<Server>, activity: Arc<Activity>) -> Self {
        // The debug log has a line for every request, which a repeat would lack.
        let repeats = (!tracing::enabled!(tracing::Level::DEBUG)).then(Repeats::default);
        Self {
            writer: Writer::new(stream),
            server,
            activity,
            repeats,
            turn: Turn::Ours,
            unsent: None,
        }
    }

    pub async fn readable(&self) -> io::Result<()> {
        self.writer.stream.readable().await
    }

    /// Says whether `received` was a repeat, whose answer is now waiting to be sent.
    fn intercept(&mut self, received: &[u8]) -> bool {
        let Some(repeats) = &mut self.repeats else { return false };
        let handover = self.activity.take_handover();
        if self.turn != Turn::Ours || matches!(handover, Handover::Unsure) {
            self.repeats = None;
            return false;
        }
        if let Handover::Hit(repeat) = handover {
            repeats.learn(repeat);
        }
        self.unsent = (!self.server.draining.load(Relaxed))
            .then(|| repeats.answer(received, &self.server.proxy))
            .flatten();
        if self.unsent.is_none() {
            repeats.handed_on(received);
            self.repeats.take_if(|_| !is_one_request(received));
            self.turn = Turn::LibraryOwes;
        }
        self.unsent.is_some()
    }

    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some(reply) = self.unsent.as_mut().filter(|reply| reply.has_remaining()) {
            let slices = [IoSlice::new(reply.first_ref()), IoSlice::new(reply.last_ref())];
            let written = self.writer.poll_write(context, &slices, &self.activity);
            reply.advance(ready!(written)?);
        }
        if self.unsent.take().is_some() {
            self.activity.note_all_sent();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        self.activity.note_between_requests(false);
        loop {
            ready!(self.poll_send(context))?;
            if Pin::new(&mut self.writer.stream).poll_read(context, buffer)?.is_pending() {
                self.activity
                    .note_between_requests(self.turn == Turn::Ours && self.repeats.is_some());
                return Poll::Pending;
            }
            if !self.intercept(&buffer.filled()[before..]) {
                self.activity.note_read();
                return Poll::Ready(Ok(()));
            }
            buffer.set_filled(before);
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { writer, activity, turn, .. } = &mut *self;
        *turn = Turn::LibraryWrites;
        activity.note_between_requests(false);
        writer.poll_write(context, slices, activity)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// The library flushes only once it has written all that it holds.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.turn == Turn::LibraryWrites {
            self.turn = Turn::Ours;
            self.activity.note_between_requests(self.repeats.is_some());
        }
        if self.unsent.is_none() {
            self.activity.note_all_sent();
        }
        Pin::new(&mut self.writer.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer.stream).poll_shutdown(context)
    }
}
