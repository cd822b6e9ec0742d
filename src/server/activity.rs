//! What each connection is doing, so that one sweep can cut off the slow and the idle. A timer for
//! every request would cost a hit more than the cache lookup does.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::Relaxed};

use std::time::Duration;

use crate::body_memory::UNCOUNTED;
use crate::config;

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
    /// Counts the responses that hold body memory, and is odd while the latest is one.
    large_responses: AtomicU32,
}

/// One look at a connection. While two looks are equal, it has made no progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    phase: u8,
    is_sending: bool,
    writes: u32,
    large_responses: u32,
}

impl Activity {
    pub fn begin_request(self: &Arc<Self>) -> Busy {
        self.phase.store(BUSY, Relaxed);
        Busy(self.clone())
    }

    pub fn note_body(&self, bytes: usize) {
        let even = self.large_responses.load(Relaxed).wrapping_add(2) & !1;
        self.large_responses.store(even | u32::from(bytes > UNCOUNTED), Relaxed);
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

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            phase: self.phase.load(Relaxed),
            is_sending: self.is_sending.load(Relaxed),
            writes: self.writes.load(Relaxed),
            large_responses: self.large_responses.load(Relaxed),
        }
    }
}

/// Ends the request when it is dropped.
pub struct Busy(Arc<Activity>);

impl Busy {
    pub fn note_body(&self, bytes: usize) {
        self.0.note_body(bytes);
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.end_request();
    }
}

impl Snapshot {
    /// Names the response that is being sent, if it holds body memory.
    pub fn large_response(self) -> Option<u32> {
        (self.is_sending && self.large_responses % 2 == 1).then_some(self.large_responses)
    }

    /// How long a connection may stay like this. A request being answered has its own deadline.
    pub fn allowance(self, rules: &config::ServerSettings, draining: bool) -> Duration {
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
        let allowance = || activity.snapshot().allowance(&rules, true);
        activity.end_request();
        assert_eq!(allowance(), rules.send_timeout);
        activity.note_write(true);
        assert_eq!(allowance(), rules.send_timeout);
        activity.note_all_sent();
        assert_eq!(allowance(), Duration::ZERO);
    }
}
