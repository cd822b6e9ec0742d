//! Several replicas on one budget, by way of Redis or Valkey. Redis makes them cheaper and fairer,
//! but no answer depends on it: without it each goes on within its share.

mod allocation;
mod connection;
mod entries;
mod leases;
mod outbox;
mod pending;
mod reservations;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, SetOnce, mpsc};

use self::connection::RedisLink;
pub use self::entries::{Claim, RemoteFetch, SharedKey, Wanted};
use crate::api::{Group, Purge};
use crate::clock::Clock;
use crate::config::{self, ApiSettings, ClusterSettings};
use crate::upstream::Common;
use crate::version::Version;

/// The most keys in one script, since Redis does nothing else while it runs.
const BATCH: usize = 256;

pub struct Cluster {
    /// Signalled when an account is opened, since it has no permits until it has a lease.
    pub renew_now: Notify,
    /// At shutdown the outbox is emptied first, and then the leases are given up.
    is_stopping: AtomicBool,
    is_leaving: AtomicBool,
    has_left: SetOnce<()>,
    link: RedisLink,
    upstream: config::Link,
    /// `None` if a call may be a stream, which need never end.
    longest_call: Option<Duration>,
    claim_lifetime: Duration,
    /// As last known. 0 until Redis has answered once.
    members: AtomicUsize,
    outbox: mpsc::UnboundedSender<outbox::Outgoing>,
    unsent: AtomicUsize,
    max_unsent: usize,
    /// Held while a large entry is read, so that only one is in memory at a time.
    large_read: tokio::sync::Mutex<()>,
    /// When Redis was last found to be full.
    full_at: Mutex<Option<Instant>>,
    /// Invalidations that Redis may not have yet. Until it does, this replica must not take older parts from it.
    unannounced: Mutex<HashMap<Group, Version>>,
    announced: AtomicU64,
    /// When this replica last left a notice, on Redis's clock.
    last_notice: AtomicU64,
    clock: Clock,
}

/// What one replica tells the others to drop from their own caches.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    Purge(Purge),
    /// A refresh or a write has outdated the group's entries from before this version.
    Invalidate(Group, Version),
    /// Some invalidations were lost.
    Missed,
    /// Asks only to be acknowledged.
    Ping,
}

#[derive(Debug, thiserror::Error)]
#[error("the cluster cannot be set up: {0}")]
pub struct ClusterError(String);

impl Cluster {
    /// One API's part of the cluster. It does not connect yet.
    pub fn start(
        settings: &ClusterSettings,
        config: &ApiSettings,
        common: &Common,
    ) -> Result<Arc<Self>, ClusterError> {
        let (upstream, (outbox, queued)) =
            (config.upstream.link.clone(), mpsc::unbounded_channel());
        let cluster = Arc::new(Self {
            renew_now: Notify::new(),
            is_stopping: false.into(),
            is_leaving: false.into(),
            has_left: SetOnce::new(),
            longest_call: (!upstream.has_streams).then_some(upstream.timeout),
            link: RedisLink::new(settings, &upstream)?,
            claim_lifetime: config.retry.wait_budget + upstream.timeout,
            upstream,
            members: AtomicUsize::new(0),
            outbox,
            last_notice: AtomicU64::new(0),
            unsent: AtomicUsize::new(0),
            unannounced: Mutex::default(),
            announced: AtomicU64::new(0),
            clock: common.clock.clone(),
            max_unsent: common.memory.for_redis,
            large_read: Default::default(),
            full_at: Mutex::default(),
        });
        let sender = cluster.clone();
        tokio::spawn(async move { sender.keep_sending(queued).await });
        Ok(cluster)
    }

    /// Whether Redis is in use, and how many replicas there were when it last was.
    pub fn status(&self) -> (bool, usize) {
        (self.link.session().is_some(), self.members.load(Relaxed))
    }

    /// Connects without joining, for a command that only tells the replicas something.
    pub async fn connect(&self) {
        self.link.adopt(self.link.connect().await.ok());
    }
}
