//! An account's sliding window of open calls: as one ends, the next in the queue starts.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::fault::Fault;
use super::queue::FairQueue;
use super::waiters::Waiters;

/// After a 429 has halved the window, it doubles again each time this long passes without one.
const RECOVERY: Duration = Duration::from_secs(10);

/// The upstream counts a call until it sees us hang up, and the next call could get there first.
const UNTIL_NOTICED: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub struct Permits(Arc<Mutex<Slots>>);

#[derive(Debug)]
struct Slots {
    max: usize,
    max_queue: usize,
    open: usize,
    narrowed: Option<(usize, Instant)>,
    queue: FairQueue<oneshot::Sender<()>>,
}

/// Leave to have one call open. It is also a place in the queue, until its turn comes.
#[derive(Debug)]
pub struct Permit {
    permits: Permits,
    ticket: Option<u64>,
}

/// The permit of a call that has been sent. Dropping it stands for hanging up, and rests the permit.
#[derive(Default)]
pub struct OnTheWire(Option<Permit>);

#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub limit: usize,
    pub open: usize,
    pub queued: usize,
}

impl Permits {
    pub fn new(max: usize, max_queue: usize) -> Self {
        let slots = Slots { max, max_queue, open: 0, narrowed: None, queue: FairQueue::default() };
        Self(Arc::new(Mutex::new(slots)))
    }

    pub async fn acquire(&self, waiters: &Waiters) -> Result<Permit, Fault> {
        let mut waiters = waiters.watch();
        let lanes = waiters.borrow_and_update().lanes();
        let (ticket, mut turn) = {
            let mut slots = self.0.lock();
            if lanes.is_empty() {
                return Err(Fault::Abandoned);
            }
            slots.grant();
            if slots.queue.is_empty() && slots.open < slots.limit() {
                slots.open += 1;
                return Ok(Permit { permits: self.clone(), ticket: None });
            }
            // The bound is per lane, so that a runaway script cannot lock the others out.
            if lanes.iter().all(|lane| slots.queue.waiting_in(&lane.name) >= slots.max_queue) {
                return Err(Fault::QueueFull { limit: slots.max_queue });
            }
            let (grant, turn) = oneshot::channel();
            (slots.queue.push(grant, &lanes), turn)
        };
        let permit = Permit { permits: self.clone(), ticket: Some(ticket) };
        loop {
            let granted = tokio::select! {
                _ = &mut turn => true,
                _ = waiters.changed() => false,
            };
            let lanes = waiters.borrow_and_update().lanes();
            if lanes.is_empty() {
                return Err(Fault::Abandoned);
            }
            if granted {
                return Ok(permit);
            }
            self.0.lock().queue.place(ticket, &lanes);
        }
    }

    /// The upstream found too many calls open, so something else must be using this account.
    /// Calls sent before the last narrowing say nothing about the narrower window.
    pub fn narrow(&self, refused_call_sent: Instant) {
        let mut slots = self.0.lock();
        if slots.narrowed.is_none_or(|(_, at)| refused_call_sent > at) {
            slots.narrowed = Some(((slots.limit() / 2).max(1), Instant::now()));
        }
    }

    /// A cluster gives each replica a part of the limit. Open calls over it end in their own time.
    pub fn resize(&self, max: usize) {
        let mut slots = self.0.lock();
        slots.max = max;
        slots.grant();
    }

    pub fn size(&self) -> usize {
        self.0.lock().max
    }

    /// The most calls that can be open before the next [`Self::resize`].
    pub fn holding(&self) -> usize {
        let slots = self.0.lock();
        slots.max.max(slots.open)
    }

    pub fn load(&self) -> Load {
        let slots = self.0.lock();
        Load { limit: slots.limit(), open: slots.open, queued: slots.queue.len() }
    }

    pub fn waiting_in(&self, lane: &str) -> usize {
        self.0.lock().queue.waiting_in(lane)
    }
}

impl Slots {
    fn limit(&self) -> usize {
        let Some((narrow, since)) = self.narrowed else { return self.max };
        let doublings = (since.elapsed().as_secs() / RECOVERY.as_secs()).min(16);
        (narrow << doublings).min(self.max)
    }

    fn grant(&mut self) {
        while !self.queue.is_empty() && self.open < self.limit() {
            let Some(next) = self.queue.pop() else { break };
            self.open += 1;
            // If the waiter is gone, its `Permit` is being dropped and gives this back.
            let _ = next.send(());
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut slots = self.permits.0.lock();
        let still_queued = self.ticket.and_then(|ticket| slots.queue.remove(ticket)).is_some();
        if !still_queued {
            slots.open -= 1;
            slots.grant();
        }
    }
}

impl From<Permit> for OnTheWire {
    fn from(permit: Permit) -> Self {
        Self(Some(permit))
    }
}

impl OnTheWire {
    /// The upstream has ended the call itself.
    pub fn release(mut self) {
        self.0 = None;
    }
}

impl Drop for OnTheWire {
    fn drop(&mut self) {
        if let (Some(permit), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async move {
                tokio::time::sleep(UNTIL_NOTICED).await;
                drop(permit);
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::super::waiters::Waiter;
    use super::*;
    use crate::budget::consumers::Lane;

    fn waiters() -> (Waiters, Waiter) {
        Waiters::new(&Lane { name: "app".into(), weight: 1 }, Instant::now())
    }

    #[tokio::test]
    async fn a_permit_comes_back_however_its_holder_ends() {
        let permits = Permits::new(1, 10);
        let (wanted, _waiter) = waiters();
        let held = permits.acquire(&wanted).await.unwrap();

        let mut dropped_in_queue = Box::pin(permits.acquire(&wanted));
        assert!((&mut dropped_in_queue).now_or_never().is_none());
        let (unwanted, waiter) = waiters();
        let mut abandoned = Box::pin(permits.acquire(&unwanted));
        assert!((&mut abandoned).now_or_never().is_none());
        let mut dropped_after_its_turn = Box::pin(permits.acquire(&wanted));
        assert!((&mut dropped_after_its_turn).now_or_never().is_none());
        assert_eq!(permits.load().queued, 3);

        drop((dropped_in_queue, waiter));
        assert!(matches!(abandoned.await, Err(Fault::Abandoned)));
        drop(held);
        assert_eq!((permits.load().open, permits.load().queued), (1, 0));
        drop(dropped_after_its_turn);
        assert_eq!(permits.load().open, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_permit_rests_after_a_hang_up_and_only_then() {
        let (permits, (wanted, _waiter), start) = (Permits::new(1, 10), waiters(), Instant::now());
        OnTheWire::from(permits.acquire(&wanted).await.unwrap()).release();
        drop(OnTheWire::from(permits.acquire(&wanted).await.unwrap()));
        assert_eq!(start.elapsed(), Duration::ZERO);
        permits.acquire(&wanted).await.unwrap();
        assert_eq!(start.elapsed(), UNTIL_NOTICED);
    }

    #[tokio::test(start_paused = true)]
    async fn one_burst_of_refusals_halves_the_window_once_and_it_recovers() {
        let permits = Permits::new(50, 10);
        let sent = Instant::now();
        permits.narrow(sent);
        permits.narrow(sent);
        assert_eq!(permits.load().limit, 25);
        tokio::time::advance(RECOVERY).await;
        assert_eq!(permits.load().limit, 50);
    }
}
