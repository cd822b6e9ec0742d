//! One API at run time: its upstream, accounts, consumers and fetches in flight.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use tokio::time::Instant;

use super::StartError;
use super::accounts::{Accounts, save_ledger};
use crate::api::{self, Api, Caller, Days, Entry, Fetched, Group, Keep, Value, Write};
use crate::budget::consumers::{Consumer, Consumers};

use crate::body_memory::{BodyMemory, Lease};
use crate::cache::{Cache, Invalidation, Watch};
use crate::clock::Clock;
use crate::cluster::Cluster;
use crate::config::{ApiSettings, CacheSettings, Config};
use crate::observe::spending::ExpensiveRequests;
use crate::problem::Problem;
use crate::upstream::in_flight::{Flight, InFlight};
use crate::upstream::{Account, Common, Upstream};

pub struct Backend {
    /// As at start-up.
    pub config: ApiSettings,
    pub upstream: Arc<Upstream>,
    pub clock: Clock,
    pub memory: Arc<BodyMemory>,
    settings: ArcSwap<Settings>,
    pub(super) accounts: Accounts,
    pub(super) cache: Arc<Cache>,
    pub(super) cluster: Option<Arc<Cluster>>,
    pub(super) in_flight: InFlight<FlightInfo, FetchResult>,
    pub(super) expensive: ExpensiveRequests,
    /// Whose balance was last asked for in vain, and when.
    pub(super) asking_balance: tokio::sync::Mutex<Option<(String, Instant)>>,
}

/// What a reload replaces. A request keeps the settings that it began with.
#[derive(Clone)]
pub struct Settings {
    pub api: Arc<dyn Api>,
    /// The account of the daemon's own token, or the anonymous one if it has none.
    pub daemon_account: Arc<Account>,
    pub consumers: Consumers,
    pub max_age: Duration,
}

/// What a request must know of a fetch in flight to decide whether to join it.
pub(super) struct FlightInfo {
    pub watch: Arc<Watch>,
    /// The key of the request that started it.
    pub started_for: Arc<str>,
    pub days: Option<Days>,
    pub is_expensive: bool,
}

/// A fetch's response, and the memory that it takes.
pub(super) type FetchResult = (Arc<Fetched>, Arc<Lease>);

pub(super) type SharedFetch = Arc<Flight<FlightInfo, FetchResult>>;

impl Settings {
    fn new(
        api: Arc<dyn Api>,
        config: &ApiSettings,
        cache: &CacheSettings,
        accounts: &Accounts,
        earlier: Option<&Self>,
    ) -> Self {
        let (token, endpoints) =
            (config.upstream.token.clone(), api.capabilities().endpoints.len());
        Self {
            api,
            daemon_account: token
                .map_or_else(|| accounts.anonymous.clone(), |token| accounts.open(token)),
            consumers: Consumers::new(
                &config.consumers,
                endpoints,
                earlier.map(|it| &it.consumers),
            ),
            max_age: cache.lifetimes.max_age,
        }
    }

    pub fn caller(&self, account: Arc<Account>, consumer: Arc<Consumer>) -> Caller {
        Caller {
            reported_account: account.clone(),
            daemon_account: self.daemon_account.clone(),
            account,
            consumer,
        }
    }
}

impl Backend {
    pub(super) fn new(
        config: &ApiSettings,
        shared: &Config,
        cache: &Arc<Cache>,
        common: &Common,
    ) -> Result<Arc<Self>, StartError> {
        let (api, link) = (api::open(config, &shared.cache, common)?, &config.upstream.link);
        let upstream = Upstream::new(
            "primary",
            link.clone(),
            config.retry.clone(),
            api.dialect(),
            common.clone(),
        )?;
        let saving = cache.clone();
        let _ = upstream.save_ledger.set(Box::new(move |account| {
            save_ledger(&saving, account);
            let cache = saving.clone();
            Box::pin(async move { cache.flush_ledgers().await })
        }));
        let cluster = shared
            .cluster
            .as_ref()
            .map(|cluster| Cluster::start(cluster, config, common))
            .transpose()?;
        let accounts =
            Accounts::new(link.clone(), shared.server.max_accounts, cache.clone(), cluster.clone());
        Ok(Arc::new(Self {
            config: config.clone(),
            upstream,
            clock: common.clock.clone(),
            memory: common.memory.clone(),
            settings: ArcSwap::from_pointee(Settings::new(
                api,
                config,
                &shared.cache,
                &accounts,
                None,
            )),
            accounts,
            cache: cache.clone(),
            cluster,
            in_flight: InFlight::default(),
            expensive: ExpensiveRequests::default(),
            asking_balance: Default::default(),
        }))
    }

    pub fn settings(&self) -> Guard<Arc<Settings>> {
        self.settings.load()
    }

    pub(super) fn reload(&self, config: &ApiSettings, cache: &CacheSettings) {
        self.settings.rcu(|earlier| {
            Settings::new(
                earlier.api.reloaded(config, cache),
                config,
                cache,
                &self.accounts,
                Some(earlier),
            )
        });
    }

    pub fn account(&self, token: &str) -> Result<Arc<Account>, Problem> {
        self.accounts.of_caller(token, || self.settings().consumers.have_budgets(), &self.clock)
    }

    pub fn anonymous_account(&self) -> &Arc<Account> {
        &self.accounts.anonymous
    }

    /// The consumer of this name, which comes to exist by being named.
    pub fn consumer(&self, name: &str) -> Arc<Consumer> {
        let find = |settings: &Settings| settings.consumers.get(name).cloned();
        find(&self.settings()).unwrap_or_else(|| {
            self.settings.rcu(|earlier| {
                let mut settings = Settings::clone(earlier);
                settings.consumers.admit(name);
                settings
            });
            let settings = self.settings();
            find(&settings).unwrap_or_else(|| settings.consumers.default().clone())
        })
    }

    pub(super) fn group_of(&self, key: &str) -> Group {
        self.settings().api.group_of(key)
    }

    pub(super) fn watch<'a>(&self, keys: impl IntoIterator<Item = &'a Arc<str>>) -> Watch {
        self.cache.watch(keys.into_iter().map(|key| (key.clone(), self.group_of(key))).collect())
    }

    /// Stores a write here and in Redis. Returns false if the cache finds it out of date.
    pub(super) fn store(&self, watch: &Watch, write: &Write) -> bool {
        let is_stored = self.cache.store(watch, write);
        if let Some(cluster) =
            self.cluster.as_ref().filter(|_| is_stored && write.keep >= Keep::InRedis)
        {
            cluster.share(write);
        }
        is_stored
    }

    pub(super) fn add_to_index(&self, watch: &Watch, index: Arc<str>, key: &Arc<str>, keep: Keep) {
        let version = self.clock.next_version();
        let entry = Entry::new(Value::Index(Arc::new(vec![(version, key.clone())])), version);
        self.store(watch, &Write { key: index, entry, keep });
    }

    /// Invalidates a group here and on the other replicas.
    pub(super) fn invalidate(&self, invalidation: &Invalidation) {
        self.cache.invalidate(invalidation);
        self.cluster
            .iter()
            .for_each(|cluster| cluster.invalidate(invalidation.group, invalidation.version));
    }
}
