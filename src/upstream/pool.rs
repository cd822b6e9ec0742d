//! The connections to one upstream. When one is found dead, the others probably are too, after a
//! sleep or a change of network, so all of them are replaced.

use std::cell::Cell;
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use reqwest::{Client, Request, Response};

use super::client::{self, ClientError};
use super::fault::{Blame, Fault};
use crate::clock::{Clock, Stopwatch};
use crate::config::Link;
use crate::offload::off_thread;

tokio::task_local! {
    /// Whether the call in this task has had to open a connection.
    static HAS_CONNECTED: Cell<bool>;
}

pub struct ConnectionPool {
    name: &'static str,
    link: Link,
    client: ArcSwap<Client>,
    replacing: tokio::sync::Mutex<()>,
    last_used: Mutex<Stopwatch>,
    clock: Clock,
}

/// Called by the client whenever it opens a connection.
pub fn note_connecting() {
    let _ = HAS_CONNECTED.try_with(|has_connected| has_connected.set(true));
}

impl ConnectionPool {
    pub fn new(name: &'static str, link: &Link, clock: &Clock) -> Result<Self, ClientError> {
        Ok(Self {
            name,
            link: link.clone(),
            client: ArcSwap::from_pointee(client::build(name, link)?),
            replacing: Default::default(),
            last_used: Mutex::new(Stopwatch::start(clock)),
            clock: clock.clone(),
        })
    }

    fn client(&self) -> Arc<Client> {
        self.client.load_full()
    }

    pub async fn send(&self, request: Request) -> Result<Response, Fault> {
        // A connection that died in a sleep may swallow a request without any error.
        if self.last_used.lock().has_slept(self.clock.now()) {
            self.replace(&self.client()).await;
        }
        *self.last_used.lock() = Stopwatch::start(&self.clock);
        let client = self.client();
        let sending = async {
            let result = client.execute(request).await;
            result.map_err(|error| Fault::of_transport(error, !HAS_CONNECTED.with(Cell::get)))
        };
        let result = HAS_CONNECTED.scope(Cell::new(false), sending).await;
        if matches!(result, Err(Fault::Network { blame: Blame::DeadConnection, .. })) {
            self.replace(&client).await;
        }
        result
    }

    /// Does nothing if another call has replaced `old` already. Calls under way keep their connections.
    async fn replace(&self, old: &Arc<Client>) {
        let _one_at_a_time = self.replacing.lock().await;
        if Arc::ptr_eq(old, &self.client()) {
            let (name, link) = (self.name, self.link.clone());
            // It reads the system's certificates.
            if let Ok(client) = off_thread(move || client::build(name, &link)).await {
                self.client.store(Arc::new(client));
            }
        }
    }
}
