//! Answers a request that the server has let in: from the cache, from a fetch that it starts or
//! joins, or from whatever can stand in when the upstream fails.

mod accounts;
pub mod consumers;
mod directives;
mod guard;
mod market;
mod pace;
mod problem;
pub mod purge;
mod repeat;
mod replicas;
mod reply;
mod report;
mod visit;
mod web;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use bytes::Bytes;
use http::{HeaderMap, Method, Response};

use self::accounts::Accounts;
use self::consumers::{Consumer, Consumers};

pub use self::problem::Problem;
pub use self::repeat::{Edition, Repeat};
use self::reply::{Circumstances, Reply};
use crate::cache::{Cache, Item};
use crate::clock::{Clock, Moment};
use crate::cluster::{Cluster, ClusterError};
use crate::config::{Config, Lifetimes, Profile, Rule};
use crate::fallback::Fallback;
use crate::flow::Progress;
use crate::http::credentials::Credentials;
use crate::marketdata::calendar::Calendar;
use crate::observe::failures::RecentFailures;
use crate::observe::spending::Dearest;

use crate::observe::usage::Outcome;
use crate::upstream::{Account, Answer, Call, ClientError, Fault, Hold, Message, Upstream};
use crate::wire::Gzip;

/// Ledgers are handed to the disk this often.
const HOUSEKEEPING: Duration = Duration::from_millis(250);

pub struct Proxy {
    pub upstream: Arc<Upstream>,
    pub clock: Clock,
    /// As at start-up. What a reload can change is in `settings`.
    pub config: Config,
    /// The upstream is the simulator, and every display must say so.
    pub demo: bool,
    settings: ArcSwap<Settings>,
    accounts: Accounts,
    cache: Cache,
    cluster: Option<Arc<Cluster>>,
    market: market::Market,
    web: web::Web,
    pub fallback: Fallback,
    failures: Arc<RecentFailures>,
    dearest: Dearest,
    started: Moment,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
}

/// What a reload replaces. A request keeps the settings that it began with.
#[derive(Clone)]
pub struct Settings {
    /// The account of the daemon's own token, or the anonymous one if it has none.
    pub lent: Arc<Account>,
    pub consumers: Consumers,
    lifetimes: Lifetimes,
    calendar: Calendar,
    advertise_zero: bool,
    rules: Vec<Rule>,
}

#[derive(Clone)]
pub struct Caller {
    pub account: Arc<Account>,
    pub consumer: Arc<Consumer>,
    /// It brought no credential, and is trusted for where it is.
    pub is_lent: bool,
}

/// A request that may go ahead.
pub struct Ask<'a> {
    pub caller: Caller,
    /// The name in its `/as/NAME/`.
    pub named: Option<&'a str>,
    pub method: &'a Method,
    pub path: &'a str,
    pub query: &'a str,
    pub headers: &'a HeaderMap,
}

#[expect(clippy::large_enum_variant, reason = "a box would cost every hit an allocation")]
pub enum Begun {
    Answered(Response<Bytes>),
    /// Answered from memory, as the same request can be again.
    Hit(Response<Bytes>, Repeat),
    Pending(Box<Pending>),
}

pub enum Pending {
    Market(market::Pending),
    Web(web::Pending),
}

/// A request's body.
#[derive(Default)]
pub struct Upload {
    pub body: Option<reqwest::Body>,
    /// Present if the body is still arriving.
    pub progress: Option<Arc<Progress>>,
}

/// A response's body.
pub enum Content {
    Whole(Bytes),
    Stream(reqwest::Body),
}

impl Caller {
    fn log(&self, target: &str, outcome: Outcome, status: u16, cost: i64) {
        tracing::debug!(
            result = outcome.label(),
            status,
            cost,
            consumer = self.consumer.name(),
            "{}",
            self.account.scrub(target.split('?').next().unwrap_or_default())
        );
    }
}

impl Pending {
    pub async fn answer(&self, proxy: &Arc<Proxy>, upload: Upload) -> Response<Content> {
        match self {
            Self::Market(pending) => pending.answer(proxy, upload.body).await.map(Content::Whole),
            Self::Web(pending) => pending.answer(proxy, upload).await,
        }
    }
}

impl Settings {
    /// A reload since `caller` was let in has made new consumers, and may have shut it out.
    fn is_current(&self, caller: &Caller) -> bool {
        self.consumers
            .get(caller.consumer.name())
            .is_some_and(|it| Arc::ptr_eq(it, &caller.consumer))
    }

    fn new(config: &Config, accounts: &Accounts, earlier: Option<&Self>) -> Self {
        Self {
            lent: config
                .upstream
                .token
                .clone()
                .map_or_else(|| accounts.anonymous.clone(), |token| accounts.open(token)),
            consumers: Consumers::new(
                &config.consumers,
                earlier.map(|settings| &settings.consumers),
            ),
            lifetimes: config.cache.lifetimes,
            calendar: Calendar::with_closures(config.cache.closures.iter().copied()),
            advertise_zero: config.upstream.advertise_zero,
            rules: config.rules.clone(),
        }
    }
}

impl Proxy {
    pub fn new(config: Config, clock: Clock, demo: bool) -> Result<Arc<Self>, StartError> {
        let (failures, link) = (Arc::<RecentFailures>::default(), &config.upstream.link);
        let upstream = Upstream::new(
            "primary",
            link.clone(),
            config.retry.clone(),
            failures.clone(),
            clock.clone(),
        )?;
        let (mut cache, cluster) = (Cache::open(&config.cache), Cluster::start(&config, &clock)?);
        cache.share = cluster.clone().map(|cluster| {
            Arc::new(move |key: &Arc<str>, item: &Item| cluster.share(key, item)) as _
        });
        let accounts =
            Accounts::new(link.clone(), config.server.max_accounts, &cache, cluster.clone());
        let settings = ArcSwap::from_pointee(Settings::new(&config, &accounts, None));
        let fallback = Fallback::new(&config, &failures, &clock)?;
        let (market, dearest, started) = (Default::default(), Dearest::default(), clock.now());
        let proxy = Arc::new(Self {
            upstream,
            clock,
            config,
            demo,
            settings,
            accounts,
            cache,
            cluster,
            market,
            web: Default::default(),
            fallback,
            failures,
            dearest,
            started,
        });
        proxy.join_cluster();
        Ok(proxy)
    }

    pub fn settings(&self) -> Guard<Arc<Settings>> {
        self.settings.load()
    }

    pub fn reload(&self, config: &Config) {
        self.settings.rcu(|earlier| Settings::new(config, &self.accounts, Some(earlier)));
    }

    pub fn account(&self, token: &str) -> Result<Arc<Account>, Problem> {
        self.accounts.of_caller(token)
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

    /// Answers at once if memory has a fresh answer. It never waits. The query holds no token.
    pub fn begin_market(&self, ask: Ask<'_>) -> Begun {
        market::begin(self, ask)
    }

    /// The same for the `http` profile, where the query is as the caller sent it.
    pub fn begin_web(self: &Arc<Self>, ask: Ask<'_>, credentials: &Credentials<'_>) -> Begun {
        web::begin(self, ask, credentials)
    }

    /// Makes a booked call, and notes what it cost under the name `request`.
    async fn buy(
        &self,
        call: &Arc<Call>,
        message: Message,
        hold: Hold,
        request: &str,
    ) -> Result<Answer, Fault> {
        let tab = match &self.cluster {
            Some(cluster) => cluster.open_tab(call).await?,
            None => None,
        };
        let answer = self.upstream.call(call.clone(), message).await;
        drop((hold, tab));
        if call.cost() > 0 {
            self.dearest.record(&call.payer.lane.name, &call.account.scrub(request), call.cost());
        }
        answer
    }

    /// For a request that was turned away before it had an account.
    pub fn refuse(&self, problem: Problem) -> Response<Bytes> {
        if self.config.upstream.profile == Profile::Http {
            return problem.into_response();
        }
        let circumstances = Circumstances {
            balance: None,
            advertise_zero: false,
            gzip: Gzip::Refused,
            now: self.clock.now(),
        };
        Reply::of_problem(problem, 0).into_response(&circumstances)
    }

    /// Runs until it is dropped.
    pub async fn keep_house(self: Arc<Self>) {
        let mut saved = Default::default();
        loop {
            let now = self.clock.now();
            self.accounts.save_ledgers(&self.cache, &mut saved);
            for account in self.accounts.all() {
                if let Some(balance) = account.balance(now) {
                    account.burn_down.lock().sample(now, balance.window, balance.remaining);
                }
            }
            tokio::time::sleep(HOUSEKEEPING).await;
        }
    }

    /// Whether no call is under way. One whose callers have left was still paid for.
    pub fn is_idle(&self) -> bool {
        self.market.flights.is_empty() && self.web.flights.is_empty()
    }

    /// Blocks until history and the ledgers are on disk.
    pub fn save(&self) {
        self.accounts.save_ledgers(&self.cache, &mut Default::default());
        self.cache.close();
    }
}
