//! Answers a request that the server has let in. [`pipeline`] has the steps, for every API.

mod accounts;
mod backend;
mod balance;
mod faults;
pub mod pipeline;
mod plan_run;
mod purge;
mod replicas;
mod report;
mod respond;
mod transaction;

use std::sync::Arc;
use std::time::Duration;

pub use self::backend::{Backend, Settings};
pub use self::purge::PurgeError;
pub use self::transaction::Transaction;
use crate::body_memory::BodyMemory;
use crate::cache::{Cache, StoreError};
use crate::clock::{Clock, Moment};
use crate::cluster::ClusterError;
use crate::config::Config;
use crate::observe::failures::RecentFailures;
use crate::upstream::{ClientError, Common};

/// Ledgers are handed to the disk this often.
const HOUSEKEEPING: Duration = Duration::from_millis(250);

/// The daemon's APIs, and the cache that they share.
pub struct Proxy {
    pub clock: Clock,
    /// As at start-up. What a reload can change is in each backend's [`Settings`].
    pub config: Config,
    /// The upstream is the simulator, and every display must say so.
    pub demo: bool,
    pub memory: Arc<BodyMemory>,
    /// One for each of `config.apis`.
    backends: Vec<Arc<Backend>>,
    cache: Arc<Cache>,
    failures: Arc<RecentFailures>,
    started: Moment,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Proxy {
    /// It does not join its cluster until [`Self::join_cluster`].
    pub fn new(config: Config, clock: Clock, demo: bool) -> Result<Arc<Self>, StartError> {
        let (common, owner) = (
            Common::new(&config.server, clock.clone()),
            format!("set to listen on {}", config.server.listen),
        );
        let cache = Cache::open(&config.cache, owner, common.memory.for_disk, &clock)?;
        let backends = config.apis.iter().map(|api| Backend::new(api, &config, &cache, &common));
        let (backends, started) = (backends.collect::<Result<_, _>>()?, clock.now());
        Ok(Arc::new(Self {
            clock,
            config,
            demo,
            backends,
            cache,
            failures: common.failures,
            memory: common.memory,
            started,
        }))
    }

    /// The API whose paths have no prefix.
    pub fn root(&self) -> &Arc<Backend> {
        &self.backends[0]
    }

    pub fn reload(&self, config: &Config) {
        for (backend, api) in self.backends.iter().zip(&config.apis) {
            backend.reload(api, &config.cache);
        }
    }

    /// Runs until it is dropped.
    pub async fn run_housekeeping(self: Arc<Self>) {
        loop {
            let now = self.clock.now();
            for backend in &self.backends {
                backend.accounts.save_ledgers();
                for account in backend.accounts.all() {
                    if let Some(balance) = account.balance(now) {
                        account.burn_down.lock().sample(now, balance.window, balance.remaining);
                    }
                }
            }
            self.cache.check_disk();
            tokio::time::sleep(HOUSEKEEPING).await;
        }
    }

    /// Whether no call is under way. One whose callers have left was still paid for.
    pub fn is_idle(&self) -> bool {
        self.backends.iter().all(|backend| backend.in_flight.is_empty())
    }

    /// Returns once history and the ledgers are on disk.
    pub async fn save(&self) {
        self.backends.iter().for_each(|backend| backend.accounts.save_ledgers());
        self.cache.close().await;
    }
}
