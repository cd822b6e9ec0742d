//! The in-flight map: fetches under way, by the keys that they will fill, so that requests for the
//! same data can share one. Each fetch runs in a task of its own, and survives any caller hanging up.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tokio::sync::SetOnce;

use super::{Call, Fault};

/// A fetch that ends with a `T`. `About` is what a request must know to decide whether to join it.
pub struct Flight<About, T> {
    pub call: Arc<Call>,
    pub about: About,
    result: SetOnce<Result<T, Fault>>,
}

pub struct InFlight<About, T>(Arc<Mutex<Flights<About, T>>>);

struct Flights<About, T> {
    by_key: foldhash::HashMap<Arc<str>, Sharers<About, T>>,
    /// It includes the fetches that nobody may join.
    count: usize,
}

/// The fetches for one key, oldest first.
type Sharers<About, T> = SmallVec<[Arc<Flight<About, T>>; 1]>;

/// While this is held no fetch starts or ends. A fetch fills the cache before it ends, so what is
/// in neither the cache nor the map is truly missing.
pub struct LockedInFlight<'a, About, T> {
    map: &'a InFlight<About, T>,
    flights: MutexGuard<'a, Flights<About, T>>,
}

impl<About, T> Default for InFlight<About, T> {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Flights { by_key: Default::default(), count: 0 })))
    }
}

impl<About, T> InFlight<About, T> {
    pub fn lock(&self) -> LockedInFlight<'_, About, T> {
        LockedInFlight { map: self, flights: self.0.lock() }
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().count == 0
    }
}

impl<About: Send + Sync + 'static, T: Send + Sync + 'static> LockedInFlight<'_, About, T> {
    /// Oldest first.
    pub fn get(&self, key: &str) -> &[Arc<Flight<About, T>>] {
        self.flights.by_key.get(key).map_or(&[], |flights| flights)
    }

    /// Starts `work`, which others can find under each of `keys` until it ends.
    pub fn start(
        &mut self,
        keys: Vec<Arc<str>>,
        call: Arc<Call>,
        about: About,
        work: impl Future<Output = Result<T, Fault>> + Send + 'static,
    ) -> Arc<Flight<About, T>> {
        let flight = Arc::new(Flight { call, about, result: SetOnce::new() });
        self.flights.count += 1;
        for key in &keys {
            self.flights.by_key.entry(key.clone()).or_default().push(flight.clone());
        }
        let (flights, running) = (self.map.0.clone(), flight.clone());
        // Unboxed, the task would hold room for it twice.
        let work = Box::pin(work);
        tokio::spawn(async move {
            let mut guard =
                FlightGuard { flights, keys, flight: running, result: Err(Fault::Abandoned) };
            guard.result = work.await;
        });
        flight
    }
}

impl<About, T: Clone> Flight<About, T> {
    pub async fn result(&self) -> Result<T, Fault> {
        self.result.wait().await.clone()
    }
}

/// Removes a fetch from the map and wakes its waiters, however its task ends.
struct FlightGuard<About, T> {
    flights: Arc<Mutex<Flights<About, T>>>,
    keys: Vec<Arc<str>>,
    flight: Arc<Flight<About, T>>,
    result: Result<T, Fault>,
}

impl<About, T> Drop for FlightGuard<About, T> {
    fn drop(&mut self) {
        let mut flights = self.flights.lock();
        flights.count -= 1;
        for key in &self.keys {
            let Some(sharers) = flights.by_key.get_mut(key) else { continue };
            sharers.retain(|other| !Arc::ptr_eq(other, &self.flight));
            if sharers.is_empty() {
                flights.by_key.remove(key);
            }
        }
        drop(flights);
        let _ = self.flight.result.set(std::mem::replace(&mut self.result, Err(Fault::Abandoned)));
    }
}
