//! One budget for all the bodies that are being read, assembled, sent or saved, outside the cache.
//!
//! Work reserves its bytes before it starts, and waits its turn if there are none. The budget is
//! divided into pools, which are taken in this order so that waiting cannot deadlock: uploads or
//! parts, small, large, assembly.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A body up to this size is within the allowance of its connection.
pub const UNCOUNTED: usize = 16 * KIB;
/// What an upstream call reserves before it is sent.
const PER_CALL: usize = 64 * KIB;
pub const LARGEST_SMALL: usize = 1024 * KIB;
const KIB: usize = 1024;

pub struct BodyMemory {
    uploads: MemoryPool,
    parts: MemoryPool,

    small: MemoryPool,
    large: MemoryPool,
    assembly: MemoryPool,

    /// The parts of the budget that the disk's queue and Redis's outbox keep to by themselves.
    pub for_disk: usize,
    pub for_redis: usize,
    /// By address. Callers who are sent the same body share one lease.
    sending: Arc<Mutex<HashMap<usize, Weak<SharedBody>>>>,
    waiting: AtomicUsize,
}

/// Counted in KiB.
struct MemoryPool {
    permits: Arc<Semaphore>,
    size: usize,
}

/// Reserved bytes. Dropping it gives them back.
#[derive(Debug, Default)]
pub struct Lease(Mutex<LeasedPermits>);

#[derive(Debug, Default)]
struct LeasedPermits {
    small: Option<OwnedSemaphorePermit>,
    large: Option<OwnedSemaphorePermit>,
    assembly: Option<OwnedSemaphorePermit>,
    /// More than the permits count if the job is larger than its pool, and so runs alone.
    bytes: usize,
}

/// A body together with its lease.
struct SharedBody {
    body: Bytes,
    _lease: Arc<Lease>,
    sending: Arc<Mutex<HashMap<usize, Weak<SharedBody>>>>,
}

impl BodyMemory {
    pub fn new(bytes: u64) -> Arc<Self> {
        let sixteenth = usize::try_from(bytes / 16).unwrap_or(usize::MAX).clamp(PER_CALL, 1 << 36);
        Arc::new(Self {
            uploads: MemoryPool::new(sixteenth),
            parts: MemoryPool::new(2 * sixteenth),
            small: MemoryPool::new(3 * sixteenth),
            large: MemoryPool::new(6 * sixteenth),
            assembly: MemoryPool::new(2 * sixteenth),
            for_disk: sixteenth,
            for_redis: sixteenth,
            sending: Arc::default(),
            waiting: AtomicUsize::new(0),
        })
    }

    /// Whether anyone is waiting for memory.
    pub fn is_short(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    pub fn in_use(&self) -> usize {
        [&self.uploads, &self.parts, &self.small, &self.large, &self.assembly]
            .iter()
            .map(|pool| (pool.size - pool.permits.available_permits()) * KIB)
            .sum()
    }

    /// The caller must hold no other lease but an upload's.
    pub async fn reserve(&self, bytes: usize) -> Lease {
        match self.try_reserve(bytes) {
            Some(lease) => lease,
            None if bytes <= LARGEST_SMALL => {
                Lease::of(self.take(&self.small, bytes).await, None, bytes)
            }
            None => Lease::of(None, self.take(&self.large, bytes).await, bytes),
        }
    }

    pub fn try_reserve(&self, bytes: usize) -> Option<Lease> {
        if bytes <= UNCOUNTED {
            return Some(Lease::of(None, None, bytes));
        }
        let small = (bytes <= LARGEST_SMALL).then(|| self.small.try_take(bytes)).flatten();
        let large = if small.is_some() { None } else { Some(self.large.try_take(bytes)?) };
        Some(Lease::of(small, large, bytes))
    }

    /// For a caller that keeps the lease on its parts while it waits, unless that is one of these.
    pub async fn reserve_assembly(&self, bytes: usize) -> Lease {
        let assembly = self.take(&self.assembly, bytes).await;
        Lease(Mutex::new(LeasedPermits { assembly, bytes, ..Default::default() }))
    }

    /// Waiting here is no shortage: no reader holds this pool, so cutting one off would not help.
    pub async fn reserve_upload(&self, bytes: usize) -> Lease {
        let permit = if bytes <= UNCOUNTED { None } else { self.uploads.take(bytes).await };
        Lease::of(permit, None, bytes)
    }

    /// Room for responses that will wait for one another, to be assembled into one answer.
    pub async fn reserve_parts(&self, bytes: usize) -> Lease {
        Lease::of(self.parts.take(bytes).await, None, bytes)
    }

    pub fn try_reserve_parts(&self, bytes: usize) -> Option<Lease> {
        Some(Lease::of(Some(self.parts.try_take(bytes)?), None, bytes))
    }

    /// Room for the start of a response. A call that may bring a large one also waits until every
    /// large body before it has had its turn.
    pub async fn reserve_call(&self, may_be_large: bool) -> Lease {
        if may_be_large {
            drop(self.take(&self.large, KIB).await);
        }
        Lease::of(self.take(&self.small, PER_CALL).await, None, PER_CALL)
    }

    /// Raises a lease to `bytes` without waiting. Half of the small pool is kept from this, since
    /// the holder may go on to wait.
    pub fn try_grow(&self, lease: &Lease, bytes: usize) -> bool {
        let mut held = lease.0.lock();
        let more = bytes.saturating_sub(held.bytes);
        if more == 0 {
            return true;
        }
        let has_room =
            self.small.permits.available_permits() >= self.small.size / 2 + more.div_ceil(KIB);
        let Some(permit) = has_room.then(|| self.small.try_take(more)).flatten() else {
            return false;
        };
        match &mut held.small {
            Some(small) => small.merge(permit),
            none => *none = Some(permit),
        }
        held.bytes = bytes;
        true
    }

    /// Raises a lease to at least `bytes`. It can wait only once, so if it must, it waits for
    /// `at_most`: all that it could ever need.
    pub async fn grow(&self, lease: &Lease, bytes: usize, at_most: usize) {
        if !self.try_grow(lease, bytes) && lease.0.lock().large.is_none() {
            let bytes = bytes.max(at_most);
            let large = self.take(&self.large, bytes).await;
            *lease.0.lock() = LeasedPermits { large, bytes, ..Default::default() };
        }
    }

    /// `body`, if it is small or already being sent under a lease.
    pub fn already_counted(&self, body: &Bytes) -> Option<Bytes> {
        if body.len() <= UNCOUNTED {
            return Some(body.clone());
        }
        let shared = self.sending.lock().get(&body.as_ptr().addr()).and_then(Weak::upgrade);
        shared
            .filter(|shared| shared.body.len() == body.len())
            .map(|it| Bytes::from_owner(BodyHandle(it)))
    }

    /// The same bytes, which keep the lease until their last copy is dropped.
    pub fn attach(&self, body: Bytes, lease: Arc<Lease>) -> Bytes {
        if body.len() <= UNCOUNTED {
            return body;
        }
        let shared = Arc::new(SharedBody { body, _lease: lease, sending: self.sending.clone() });
        self.sending.lock().insert(shared.body.as_ptr().addr(), Arc::downgrade(&shared));
        Bytes::from_owner(BodyHandle(shared))
    }

    async fn take(&self, pool: &MemoryPool, bytes: usize) -> Option<OwnedSemaphorePermit> {
        if let Some(permit) = pool.try_take(bytes) {
            return Some(permit);
        }
        self.waiting.fetch_add(1, Relaxed);
        let _counted = WaitingCount(&self.waiting);
        pool.take(bytes).await
    }
}

impl MemoryPool {
    fn new(bytes: usize) -> Self {
        Self { permits: Arc::new(Semaphore::new(bytes / KIB)), size: bytes / KIB }
    }

    fn permits_for(&self, bytes: usize) -> u32 {
        u32::try_from(bytes.div_ceil(KIB).min(self.size)).unwrap_or(u32::MAX)
    }

    async fn take(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.permits.clone().acquire_many_owned(self.permits_for(bytes)).await.ok()
    }

    fn try_take(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.permits.clone().try_acquire_many_owned(self.permits_for(bytes)).ok()
    }
}

impl Lease {
    fn of(
        small: Option<OwnedSemaphorePermit>,
        large: Option<OwnedSemaphorePermit>,
        bytes: usize,
    ) -> Self {
        Self(Mutex::new(LeasedPermits { small, large, assembly: None, bytes }))
    }

    pub fn bytes(&self) -> usize {
        self.0.lock().bytes
    }

    pub fn is_for_assembly(&self) -> bool {
        self.0.lock().assembly.is_some()
    }

    pub fn shrink_to(&self, bytes: usize) {
        let held = &mut *self.0.lock();
        held.bytes = held.bytes.min(bytes);
        let kept = if held.bytes <= UNCOUNTED { 0 } else { held.bytes.div_ceil(KIB) };
        for permit in [&mut held.small, &mut held.large, &mut held.assembly].into_iter().flatten() {
            drop(permit.split(permit.num_permits().saturating_sub(kept)));
        }
    }
}

struct WaitingCount<'a>(&'a AtomicUsize);

impl Drop for WaitingCount<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

struct BodyHandle(Arc<SharedBody>);

impl AsRef<[u8]> for BodyHandle {
    fn as_ref(&self) -> &[u8] {
        &self.0.body
    }
}

impl Drop for SharedBody {
    fn drop(&mut self) {
        let (mut sending, address) = (self.sending.lock(), self.body.as_ptr().addr());
        if sending.get(&address).is_some_and(|listed| listed.strong_count() == 0) {
            sending.remove(&address);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const MIB: usize = 1 << 20;

    #[tokio::test]
    async fn a_job_larger_than_the_budget_runs_alone_and_small_ones_go_on_beside_it() {
        let memory = BodyMemory::new(16 << 20);
        let huge = memory.reserve(100 * MIB).await;
        assert!(memory.try_reserve(2 * MIB).is_none() && memory.try_reserve(MIB).is_some());
        assert!(memory.reserve_call(true).now_or_never().is_none() && !memory.is_short());
        huge.shrink_to(4 * MIB);
        assert!(memory.try_reserve(2 * MIB).is_some());
    }

    #[tokio::test]
    async fn a_body_is_counted_once_until_its_last_copy_is_dropped() {
        let (memory, body) = (BodyMemory::new(16 << 20), Bytes::from(vec![7; 2 * MIB]));
        let first = memory.attach(body.clone(), Arc::new(memory.reserve(body.len()).await));
        let second = memory.already_counted(&body).unwrap();
        drop(first);
        assert_eq!((memory.in_use(), &second), (2 * MIB, &body));
        drop(second);
        assert_eq!((memory.in_use(), memory.already_counted(&body)), (0, None));
    }
}
