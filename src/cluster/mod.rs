//! Several replicas on one budget, by way of Redis or Valkey. Redis makes them cheaper and fairer,
//! but no answer depends on it: without it each goes on within its share.

mod items;
mod leases;
mod link;
mod owed;
mod posts;
mod shares;
mod tabs;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, SetOnce, mpsc};

pub use self::items::{Claims, Consulted, Wanted};
use self::link::Link;
use crate::clock::Clock;
use crate::config::{self, Config, Profile};

/// The most keys in one script, since Redis does nothing else while it runs.
const BATCH: usize = 256;

pub struct Cluster {
    /// Signalled when an account is opened, since it has no permits until it has a lease.
    pub renew_now: Notify,
    is_leaving: AtomicBool,
    has_left: SetOnce<()>,
    link: Link,
    upstream: config::Link,
    /// `None` if a call may be a stream, which need never end.
    longest_call: Option<Duration>,
    claim_lifetime: Duration,
    /// As last known. 0 until Redis has answered once.
    members: AtomicUsize,
    posts: mpsc::UnboundedSender<posts::Post>,
    unsent: AtomicUsize,
    announced: AtomicU64,
    clock: Clock,
}

/// What one replica tells the others to drop from their own caches.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    Purge(serde_json::Value),
    /// To the URL with this key.
    Write(String),
    /// Too many to name, so every answer must go.
    ManyWrites,
}

#[derive(Debug, thiserror::Error)]
#[error("the cluster cannot be set up: {0}")]
pub struct ClusterError(String);

impl Cluster {
    /// `None` if no cluster is configured.
    pub fn start(config: &Config, clock: &Clock) -> Result<Option<Arc<Self>>, ClusterError> {
        let Some(settings) = &config.cluster else { return Ok(None) };
        let (upstream, (posts, inbox)) = (config.upstream.link.clone(), mpsc::unbounded_channel());
        let cluster = Arc::new(Self {
            renew_now: Notify::new(),
            is_leaving: false.into(),
            has_left: SetOnce::new(),
            longest_call: (config.upstream.profile == Profile::MarketData)
                .then_some(upstream.timeout),
            link: Link::new(settings, &upstream)?,
            claim_lifetime: config.retry.wait_budget + upstream.timeout,
            upstream,
            members: AtomicUsize::new(0),
            posts,
            unsent: AtomicUsize::new(0),
            announced: AtomicU64::new(0),
            clock: clock.clone(),
        });
        let poster = cluster.clone();
        tokio::spawn(async move { poster.keep_posting(inbox).await });
        Ok(Some(cluster))
    }

    /// Whether Redis is in use, and how many replicas there were when it last was.
    pub fn standing(&self) -> (bool, usize) {
        (self.link.session().is_some(), self.members.load(Relaxed))
    }

    /// Connects without joining, for a command that only tells the replicas something.
    pub async fn visit(&self) {
        self.link.adopt(self.link.connect().await.ok());
    }
}
