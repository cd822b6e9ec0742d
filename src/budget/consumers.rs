//! The apps that share the budget, as configured or as they named themselves.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::pace::Pace;
use crate::clock::Moment;
use crate::config::{self, consumers::MAX_CONSUMERS};

use crate::observe::usage::Tally;

pub const DEFAULT: &str = "default";
/// A consumer counts as active for this long after its last request.
const ACTIVE_FOR: Duration = Duration::from_secs(600);
/// Names past the cap share this one, so that the bill still adds up.
const OVERFLOW: &str = "other";

/// A consumer, as the queue for permits sees it.
#[derive(Clone, Debug)]
pub struct Lane {
    pub name: Arc<str>,
    pub weight: u32,
}

/// The consumer whose bill a call goes on.
#[derive(Clone, Debug)]
pub struct Payer {
    pub lane: Lane,
    pub tally: Arc<Tally>,
    /// The most that it may spend in this window.
    pub budget: Option<i64>,
}

impl Payer {
    /// The daemon itself, for calls that cost nothing.
    pub fn daemon() -> Self {
        Self {
            lane: Lane { name: "(rationd)".into(), weight: 1000 },
            tally: Arc::default(),
            budget: None,
        }
    }
}

#[derive(Debug)]
pub struct Consumer {
    pub lane: Lane,
    pub rules: config::ConsumerSettings,
    /// One for each endpoint. They outlive a reload.
    pub tallies: Vec<Arc<Tally>>,
    pub pace: Arc<Mutex<Pace>>,
    is_configured: bool,
    /// When its last request came.
    last_seen: Arc<AtomicI64>,
}

impl Consumer {
    fn new(
        name: &str,
        configured: Option<&config::ConsumerSettings>,
        endpoints: usize,
        earlier: Option<&Arc<Self>>,
    ) -> Arc<Self> {
        let rules = configured.cloned().unwrap_or_default();
        let (tallies, pace) = earlier.map_or_else(
            || ((0..endpoints).map(|_| Arc::default()).collect(), Arc::default()),
            |it| (it.tallies.clone(), it.pace.clone()),
        );
        Arc::new(Self {
            lane: Lane { name: name.into(), weight: rules.priority },
            rules,
            tallies,
            pace,
            is_configured: configured.is_some(),
            last_seen: earlier.map(|it| it.last_seen.clone()).unwrap_or_default(),
        })
    }

    pub fn note_request(&self, now: Moment) {
        self.last_seen.store(now.0, Relaxed);
    }

    pub fn name(&self) -> &str {
        &self.lane.name
    }

    /// `limit` is the account's, if it is known.
    pub fn payer(&self, endpoint: usize, limit: Option<i64>) -> Payer {
        let budget = self.rules.budget.and_then(|budget| budget.of(limit));
        Payer { lane: self.lane.clone(), tally: self.tallies[endpoint].clone(), budget }
    }
}

#[derive(Clone, Debug)]
pub struct Consumers {
    by_name: BTreeMap<Arc<str>, Arc<Consumer>>,
    /// Those with a key or a reserve: the only ones that bear on other callers' requests.
    special: Vec<Arc<Consumer>>,
    default: Arc<Consumer>,
}

impl Consumers {
    /// A consumer that is no longer configured loses its rules and keeps its figures.
    pub fn new(
        configured: &BTreeMap<String, config::ConsumerSettings>,
        endpoints: usize,
        earlier: Option<&Self>,
    ) -> Self {
        let build = |name: &str| {
            Consumer::new(
                name,
                configured.get(name),
                endpoints,
                earlier.and_then(|all| all.by_name.get(name)),
            )
        };
        let known = earlier.into_iter().flat_map(Self::all).map(|consumer| consumer.name());
        let consumers = known.chain(configured.keys().map(String::as_str)).map(build);
        let mut by_name: BTreeMap<_, _> =
            consumers.map(|consumer| (consumer.lane.name.clone(), consumer)).collect();
        let default = by_name.entry(DEFAULT.into()).or_insert_with(|| build(DEFAULT)).clone();
        let special = by_name
            .values()
            .filter(|it| it.rules.key.is_some() || it.rules.reserve.is_some())
            .cloned()
            .collect();
        Self { by_name, special, default }
    }

    pub fn default(&self) -> &Arc<Consumer> {
        &self.default
    }

    pub fn get(&self, name: &str) -> Option<&Arc<Consumer>> {
        self.by_name
            .get(name)
            .or_else(|| self.by_name.get(OVERFLOW).filter(|_| self.by_name.len() > MAX_CONSUMERS))
    }

    pub fn with_key(&self, credential: &str) -> Option<&Arc<Consumer>> {
        self.special
            .iter()
            .find(|it| it.rules.key.as_ref().is_some_and(|key| key.matches(credential)))
    }

    /// Whether any consumer but this one is configured or was recently active.
    pub fn has_others_than(&self, consumer: &Consumer, now: Moment) -> bool {
        let is_active =
            |other: &Consumer| now.since(Moment(other.last_seen.load(Relaxed))) < ACTIVE_FOR;
        self.all().any(|other| {
            other.name() != consumer.name() && (other.is_configured || is_active(other))
        })
    }

    pub fn have_budgets(&self) -> bool {
        self.all().any(|it| it.rules.budget.is_some())
    }

    pub fn with_reserves(&self) -> impl Iterator<Item = &Arc<Consumer>> {
        self.special.iter().filter(|it| it.rules.reserve.is_some())
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Consumer>> {
        self.by_name.values()
    }

    pub fn admit(&mut self, name: &str) {
        let endpoints = self.default.tallies.len();
        let overflows = self.by_name.len() >= MAX_CONSUMERS;
        for name in [name].into_iter().chain(overflows.then_some(OVERFLOW)) {
            self.by_name
                .entry(name.into())
                .or_insert_with(|| Consumer::new(name, None, endpoints, None));
        }
    }
}
