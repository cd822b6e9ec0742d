//! An account's sliding window of open calls: as one ends, the next in the queue starts.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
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

/// While the account is shared, one consumer leaves one in this many permits to the others.
const KEPT_SHARE: usize = 25;

#[derive(Clone, Debug)]
pub struct Permits(Arc<Mutex<Slots>>);

#[derive(Debug)]
struct Slots {
    max: usize,
    max_queue: usize,
    /// The lane that each open permit was granted to, by its ticket.
    holders: HashMap<u64, Arc<str>>,
    open_by_lane: HashMap<Arc<str>, usize>,
    /// Several consumers use the account, so none may hold every permit.
    is_shared: bool,
    narrowed: Option<(usize, Instant)>,
    queue: FairQueue<oneshot::Sender<()>>,
}

/// Allows one call to be open. It is also a place in the queue, until its turn comes.
#[derive(Debug)]
pub struct Permit {
    permits: Permits,
    ticket: u64,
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
        let (holders, open_by_lane) = Default::default();
        let slots = Slots {
            max,
            max_queue,
            holders,
            open_by_lane,
            is_shared: false,
            narrowed: None,
            queue: FairQueue::default(),
        };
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
            let (grant, turn) = oneshot::channel();
            let ticket = slots.queue.push(grant, &lanes);
            slots.grant();
            if slots.holders.contains_key(&ticket) {
                return Ok(Permit { permits: self.clone(), ticket });
            }
            // The bound is per lane, so that a runaway script cannot lock the others out.
            if lanes.iter().all(|lane| slots.queue.waiting_in(&lane.name) > slots.max_queue) {
                slots.queue.remove(ticket);
                return Err(Fault::QueueFull { limit: slots.max_queue });
            }
            (ticket, turn)
        };
        let permit = Permit { permits: self.clone(), ticket };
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
            let mut slots = self.0.lock();
            slots.queue.place(ticket, &lanes);
            // A new waiter may be of a lane that still has room.
            slots.grant();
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

    pub fn set_shared(&self, is_shared: bool) {
        let mut slots = self.0.lock();
        slots.is_shared = is_shared;
        slots.grant();
    }

    pub fn size(&self) -> usize {
        self.0.lock().max
    }

    /// The most calls that can be open before the next [`Self::resize`].
    pub fn holding(&self) -> usize {
        let slots = self.0.lock();
        slots.max.max(slots.holders.len())
    }

    pub fn load(&self) -> Load {
        let slots = self.0.lock();
        Load { limit: slots.limit(), open: slots.holders.len(), queued: slots.queue.len() }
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
        let limit = self.limit();
        let kept_for_others =
            if self.is_shared && limit > 1 { limit.div_ceil(KEPT_SHARE) } else { 0 };
        while self.holders.len() < limit {
            let open = &self.open_by_lane;
            let may_go =
                |lane: &str| open.get(lane).is_none_or(|open| *open < limit - kept_for_others);
            let Some((ticket, lane, next)) = self.queue.pop(may_go) else { break };
            *self.open_by_lane.entry(lane.clone()).or_default() += 1;
            self.holders.insert(ticket, lane);
            // If the waiter is gone, its `Permit` is being dropped and gives this back.
            let _ = next.send(());
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut slots = self.permits.0.lock();
        let Some(lane) = slots.holders.remove(&self.ticket) else {
            return drop(slots.queue.remove(self.ticket));
        };
        slots.open_by_lane.retain(|name, open| {
            *open -= usize::from(*name == lane);
            *open > 0
        });
        slots.grant();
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
