//! Who is waiting for a call. A call that nobody waits for is not started or retried, and a
//! queued call stands in the lane of every consumer that waits for it.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::budget::consumers::Lane;

#[derive(Clone, Debug)]
pub struct Waiters(watch::Sender<WaiterLanes>);

#[derive(Debug)]
pub struct WaiterLanes {
    lanes: SmallVec<[(Lane, usize); 1]>,
    deadline: Instant,
}

/// One caller's wait. Dropping it, as a hang-up does, withdraws the caller.
#[derive(Debug)]
pub struct Waiter {
    waiters: Waiters,
    lane: Arc<str>,
}

impl Waiters {
    pub fn new(lane: &Lane, deadline: Instant) -> (Self, Waiter) {
        let waiters = Self(watch::Sender::new(WaiterLanes { lanes: SmallVec::new(), deadline }));
        let waiter = waiters.join(lane, deadline);
        (waiters, waiter)
    }

    pub fn join(&self, lane: &Lane, deadline: Instant) -> Waiter {
        self.0.send_if_modified(|waiters| {
            waiters.deadline = waiters.deadline.max(deadline);
            let known = waiters.lanes.iter_mut().find(|(known, _)| known.name == lane.name);
            let is_new = known.map(|(_, count)| *count += 1).is_none();
            if is_new {
                waiters.lanes.push((lane.clone(), 1));
            }
            is_new
        });
        Waiter { waiters: self.clone(), lane: lane.name.clone() }
    }

    /// How long the most patient waiter can still wait.
    pub fn time_left(&self) -> Duration {
        self.0.borrow().deadline.saturating_duration_since(Instant::now())
    }

    /// `None` if every waiter leaves before `work` is done.
    pub async fn unless_abandoned<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut waiters = self.watch();
        tokio::select! {
            biased;
            _ = waiters.wait_for(|waiters| waiters.lanes.is_empty()) => None,
            done = work => Some(done),
        }
    }

    /// Returns once nobody has been waiting for `grace`.
    pub async fn until_abandoned_for(&self, grace: Duration) {
        let mut waiters = self.watch();
        loop {
            let _ = waiters.wait_for(|it| it.lanes.is_empty()).await;
            if tokio::time::timeout(grace, waiters.wait_for(|it| !it.lanes.is_empty()))
                .await
                .is_err()
            {
                return;
            }
        }
    }

    /// Wakes when a lane joins or leaves.
    pub fn watch(&self) -> watch::Receiver<WaiterLanes> {
        self.0.subscribe()
    }
}

impl WaiterLanes {
    pub fn lanes(&self) -> SmallVec<[Lane; 1]> {
        self.lanes.iter().map(|(lane, _)| lane.clone()).collect()
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.waiters.0.send_if_modified(|waiters| {
            let before = waiters.lanes.len();
            waiters.lanes.retain(|(lane, count)| {
                *count -= usize::from(lane.name == self.lane);
                *count > 0
            });
            waiters.lanes.len() < before
        });
    }
}
