//! What each connection is doing, so that one sweep can cut off the slow and the idle. A timer for
//! every request would cost a hit more than the cache lookup does.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::Relaxed};
use std::task::Context;
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use crate::config;
use crate::proxy::Repeat;

const READING: u8 = 0;
const BUSY: u8 = 1;
const IDLE: u8 = 2;

/// Written by the connection's task, and read by the sweep.
#[derive(Default)]
pub struct Activity {
    phase: AtomicU8,
    /// A response is ready, and the kernel has not taken all of it yet.
    is_sending: AtomicBool,
    writes: AtomicU32,
    handover: Mutex<Handover>,
    /// The library owes nothing, holds no part of a request, and waits for the next.
    is_between_requests: AtomicBool,
    is_asked_to_rest: AtomicBool,
    waker: AtomicWaker,
}

/// What the socket is to know of the request that it last handed to the HTTP library.
#[derive(Default)]
#[expect(clippy::large_enum_variant, reason = "a box would cost every hit an allocation")]
pub enum Handover {
    #[default]
    Nothing,
    Hit(Repeat),
    /// It has a body, or its response is a stream.
    Unsure,
}

/// One look at a connection. While two looks are equal, it has made no progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Glimpse {
    phase: u8,
    is_sending: bool,
    writes: u32,
}

impl Activity {
    pub fn begin_request(self: &Arc<Self>) -> Busy {
        self.phase.store(BUSY, Relaxed);
        Busy(self.clone())
    }

    pub fn end_request(&self) {
        self.is_sending.store(true, Relaxed);
        self.phase.store(IDLE, Relaxed);
    }

    pub fn note_read(&self) {
        if self.phase.load(Relaxed) == IDLE {
            self.phase.store(READING, Relaxed);
        }
    }

    pub fn note_write(&self, moved: bool) {
        self.is_sending.store(true, Relaxed);
        self.writes.store(self.writes.load(Relaxed).wrapping_add(moved.into()), Relaxed);
    }

    pub fn note_all_sent(&self) {
        self.is_sending.store(false, Relaxed);
    }

    pub fn hand_over(&self, handover: Handover) {
        *self.handover.lock() = handover;
    }

    pub fn take_handover(&self) -> Handover {
        std::mem::take(&mut self.handover.lock())
    }

    pub fn note_between_requests(&self, is_between: bool) {
        self.is_between_requests.store(is_between, Relaxed);
    }

    /// Does nothing to a connection that is resting already, or cannot.
    pub fn ask_to_rest(&self) {
        if self.is_between_requests.load(Relaxed) {
            self.is_asked_to_rest.store(true, Relaxed);
            self.waker.wake();
        }
    }

    pub fn should_rest(&self, context: &Context<'_>) -> bool {
        self.waker.register(context.waker());
        self.is_asked_to_rest.swap(false, Relaxed)
            && self.is_between_requests.swap(false, Relaxed)
            && !matches!(*self.handover.lock(), Handover::Unsure)
    }

    pub fn glimpse(&self) -> Glimpse {
        Glimpse {
            phase: self.phase.load(Relaxed),
            is_sending: self.is_sending.load(Relaxed),
            writes: self.writes.load(Relaxed),
        }
    }
}

/// Ends the request when it is dropped.
pub struct Busy(pub Arc<Activity>);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.end_request();
    }
}

impl Glimpse {
    /// How long a connection may stay like this. A request being answered has its own deadline.
    pub fn allowance(self, rules: &config::Server, draining: bool) -> Duration {
        match self.phase {
            _ if self.is_sending => rules.send_timeout,
            BUSY => Duration::MAX,
            READING if draining => Duration::from_millis(500),
            READING => rules.request_timeout,
            _ if draining => Duration::ZERO,
            _ => rules.idle_timeout,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shutdown_does_not_take_a_pause_between_writes_for_the_end_of_a_response() {
        let rules = config::Config::load(&config::Sources::default()).unwrap().server;
        let activity = Activity::default();
        let allowance = || activity.glimpse().allowance(&rules, true);
        activity.end_request();
        assert_eq!(allowance(), rules.send_timeout);
        activity.note_write(true);
        assert_eq!(allowance(), rules.send_timeout);
        activity.note_all_sent();
        assert_eq!(allowance(), Duration::ZERO);
    }
}
