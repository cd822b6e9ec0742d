//! Writes to a caller without keeping the others waiting. The kernel would take megabytes in one
//! call, so a huge body goes out a slice at a time, with a turn for the others in between.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use socket2::SockRef;
use tokio::io::{AsyncWrite, Interest};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;

use super::activity::Activity;
use crate::offload::{HEAVY, others_turn};

/// Up to this, slices would cost more CPU than they save in waiting.
const HUGE: usize = 1 << 20;

pub struct Writer {
    pub stream: TcpStream,
    others_turn: Option<JoinHandle<()>>,
    has_short_queue: bool,
}

impl Writer {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, others_turn: None, has_short_queue: false }
    }

    pub fn poll_write(
        &mut self,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
        activity: &Activity,
    ) -> Poll<io::Result<usize>> {
        if let Some(turn) = &mut self.others_turn {
            let _ = ready!(Pin::new(turn).poll(context));
        }
        let mut parts = slices.iter().filter(|slice| !slice.is_empty());
        let written = match (parts.next(), parts.next()) {
            (Some(first), _) if slices.iter().any(|slice| slice.len() > HUGE) => {
                self.shorten_queue();
                Pin::new(&mut self.stream).poll_write(context, &first[..first.len().min(HEAVY)])
            }
            (Some(only), None) => Pin::new(&mut self.stream).poll_write(context, only),
            _ => self.poll_send_together(context, slices),
        };
        self.others_turn = matches!(written, Poll::Ready(Ok(HEAVY..))).then(others_turn);
        activity.note_write(written.is_ready());
        written
    }

    /// `sendmsg`, since Tokio's `writev` takes a detour through the kernel's file layer.
    fn poll_send_together(
        &self,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.stream.poll_write_ready(context))?;
            let send = || SockRef::from(&self.stream).send_vectored(slices);
            match self.stream.try_io(Interest::WRITABLE, send) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                sent => return Poll::Ready(sent),
            }
        }
    }

    /// Otherwise this thread fills megabytes of the kernel's queue without a pause, and a caller
    /// that wakes on its core has to wait for that.
    fn shorten_queue(&mut self) {
        if !std::mem::replace(&mut self.has_short_queue, true) {
            #[cfg(target_os = "linux")]
            let _ = SockRef::from(&self.stream).set_tcp_notsent_lowat(2 * HEAVY as u32);
        }
    }
}
