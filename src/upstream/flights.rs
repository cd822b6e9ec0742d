//! Fetches under way, so that requests for the same thing share one. Each runs in a task of its
//! own: it belongs to no caller, and survives any of them hanging up.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::SetOnce;

use super::{Call, Fault};

pub struct Flight<T> {
    pub call: Arc<Call>,
    landing: SetOnce<Result<Arc<T>, Fault>>,
}

type Table<T> = foldhash::HashMap<String, Arc<Flight<T>>>;

pub struct Flights<T>(Arc<Mutex<Table<T>>>);

/// While this is held no flight starts or ends. A flight fills the cache before it ends, so what
/// is in neither the cache nor this board is truly missing.
pub struct Board<'a, T> {
    flights: &'a Flights<T>,
    table: MutexGuard<'a, Table<T>>,
}

impl<T> Default for Flights<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Flights<T> {
    pub fn board(&self) -> Board<'_, T> {
        Board { flights: self, table: self.0.lock() }
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}

impl<T: Send + Sync + 'static> Board<'_, T> {
    pub fn find(&self, key: &str) -> Option<&Arc<Flight<T>>> {
        self.table.get(key)
    }

    /// Starts `work`, which others can find under each of `keys` until it ends.
    pub fn launch(
        &mut self,
        mut keys: Vec<String>,
        call: Arc<Call>,
        work: impl Future<Output = Result<Arc<T>, Fault>> + Send + 'static,
    ) -> Arc<Flight<T>> {
        if keys.is_empty() {
            // Nobody can join it, but a shutdown must still see it.
            keys.push(format!("{:p}", Arc::as_ptr(&call)));
        }
        let flight = Arc::new(Flight { call, landing: SetOnce::new() });
        self.table.extend(keys.iter().map(|key| (key.clone(), flight.clone())));
        let (table, airborne) = (self.flights.0.clone(), flight.clone());
        // Unboxed, the task would hold room for it twice.
        let work = Box::pin(work);
        tokio::spawn(async move {
            let mut ending =
                Ending { table, keys, flight: airborne, result: Err(Fault::Abandoned) };
            ending.result = work.await;
        });
        flight
    }
}

impl<T> Flight<T> {
    pub async fn landing(&self) -> Result<Arc<T>, Fault> {
        self.landing.wait().await.clone()
    }
}

/// Takes a flight off the board and tells its waiters, however its task ends.
struct Ending<T> {
    table: Arc<Mutex<Table<T>>>,
    keys: Vec<String>,
    flight: Arc<Flight<T>>,
    result: Result<Arc<T>, Fault>,
}

impl<T> Drop for Ending<T> {
    fn drop(&mut self) {
        let mut table = self.table.lock();
        for key in &self.keys {
            // A request that could not join this flight may have put its own in its place.
            if table.get(key).is_some_and(|listed| Arc::ptr_eq(listed, &self.flight)) {
                table.remove(key);
            }
        }
        drop(table);
        let _ = self.flight.landing.set(std::mem::replace(&mut self.result, Err(Fault::Abandoned)));
    }
}
