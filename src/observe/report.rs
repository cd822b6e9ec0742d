//! The daemon's state at one moment. The dashboard, `rationd status` and `/metrics` all show this,
//! so they cannot disagree. Times are milliseconds since the Unix epoch.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::failures::Failure;
use super::spending::ExpensiveRequest;
use super::usage::{Outcome, Totals};
use crate::clock::Moment;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub version: String,
    pub now: Moment,
    pub started: Moment,
    /// The data is the simulator's.
    pub demo: bool,
    /// The one that matters most comes first.
    pub accounts: Vec<AccountReport>,
    pub consumers: Vec<ConsumerReport>,
    pub endpoints: Vec<EndpointReport>,
    pub dearest: Vec<ExpensiveRequest>,
    /// The primary first, then the fallback providers.
    pub upstreams: Vec<UpstreamReport>,
    /// What the vendor's status page says, if it was read lately.
    pub services: BTreeMap<String, bool>,
    pub failures: Vec<Failure>,
    /// Calls that each consumer may have waiting for a permit.
    pub queue_limit: u64,
    pub cache: CacheReport,
    pub cluster: Option<ClusterReport>,
    pub resident_bytes: u64,
    pub tasks: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AccountReport {
    /// `default`, `anonymous`, or the start of a hash of the token.
    pub name: String,
    pub credits: Option<Credits>,
    pub permits: usize,
    pub permits_in_use: usize,
    pub queued: usize,
    pub paused_until: Option<Moment>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Credits {
    pub limit: i64,
    pub remaining: i64,
    pub reset: Moment,
    pub per_minute: Option<f64>,
    /// At that rate, if it is before the reset.
    pub runs_out: Option<Moment>,
    pub market_close: Option<Moment>,
    pub burn_down: Vec<(Moment, i64)>,
}

/// Since the daemon started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub requests: BTreeMap<String, u64>,
    pub spent: u64,
    pub saved: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsumerReport {
    pub name: String,
    #[serde(flatten)]
    pub usage: Usage,
    pub priority: u32,
    /// These four are about the first account's current window.
    pub budget: Option<i64>,
    pub reserve: Option<i64>,
    pub spent_this_window: i64,
    pub queued: usize,
    /// How old its live data may be, after pacing.
    pub max_age_seconds: f64,
    pub pace: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndpointReport {
    pub name: String,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpstreamReport {
    pub name: String,
    pub url: String,
    /// `healthy`, `open` (a breaker is), `resting` (after a 429) or `demoted` (it fails too often).
    pub state: String,
    pub attempts: u64,
    /// Over the latest attempts.
    pub success_rate: Option<f64>,
    pub median_latency_seconds: Option<f64>,
    pub retries: BTreeMap<String, u64>,
    pub failures: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CacheReport {
    pub items: u64,
    pub memory_bytes: u64,
    pub memory_limit_bytes: u64,
    pub disk_bytes: u64,
    pub disk_limit_bytes: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ClusterReport {
    pub connected: bool,
    /// As last known.
    pub members: usize,
}

impl From<Totals> for Usage {
    fn from(totals: Totals) -> Self {
        let requests =
            Outcome::LABELS.into_iter().map(str::to_owned).zip(totals.requests).collect();
        Self { requests, spent: totals.spent, saved: totals.saved }
    }
}

impl Usage {
    pub fn total_requests(&self) -> u64 {
        self.requests.values().sum()
    }
}
