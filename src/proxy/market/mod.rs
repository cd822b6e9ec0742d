//! The way of a Market Data request: look up, plan what is missing, join or start a fetch,
//! assemble, and fall back.

mod budget;
mod headers;
mod hit;
mod landing;
mod pieces;
mod providers;
mod stand_in;
mod subsets;
mod whole;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response, header};
use tokio::time::Instant;

pub use self::hit::{Hit, Repeat};
use self::landing::Landed;
use super::directives::Directives;
use super::problem::Problem;
use super::repeat::ByProfile;
use super::reply::{Circumstances, Reply};
use super::visit::Visit;
use super::{Ask, Begun, Proxy};
use crate::cache::{Item, Stored};
use crate::clock::Moment;
use crate::marketdata::endpoint::{Endpoint, Route, is_public};
use crate::marketdata::freshness::{Life, Stamp, Tolerance};
use crate::marketdata::hours::Phase;
use crate::marketdata::nature::Nature;
use crate::marketdata::pieces::Plan;
use crate::marketdata::query::Query;
use crate::marketdata::view::{ColumnOrder, View};
use crate::observe::usage::Outcome;
use crate::offload::off_thread_if_heavy;
use crate::upstream::flights::Flights;
use crate::upstream::{Replay, Terms};
use crate::wire::{self, Gzip};

/// How far past its wait budget a request may go to find a stand-in.
const LAST_CHANCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Market {
    pub flights: Flights<Landed>,
    /// Two things that the vendor does not document, learnt from its answers. JSON, then CSV.
    column_order: [OnceLock<ColumnOrder>; 2],
    long_answers_are_whole: AtomicBool,
    /// Whose balance was last asked for, and when.
    asking_balance: tokio::sync::Mutex<Option<(String, Instant)>>,
}

/// A request that memory alone could not answer.
pub struct Pending {
    visit: Visit,
    method: Method,
    query: Arc<Query>,
    /// Path and query as the caller sent them.
    target: String,
    tolerance: Tolerance,
    gzip: Gzip,
}

/// A pending request at work.
struct Job<'a> {
    proxy: &'a Arc<Proxy>,
    visit: &'a Visit,
    query: &'a Arc<Query>,
    target: &'a str,
    tolerance: Tolerance,
    /// `None` if the upstream's way of showing rows for this request is not certain.
    view: Option<View>,
    plan: Option<Arc<Plan>>,
    nature: Nature,
}

type Answered = Result<Arc<Stored>, Problem>;

pub fn begin(proxy: &Proxy, ask: Ask<'_>) -> Begun {
    let settings = proxy.settings();
    let account = if is_public(ask.path) { &proxy.accounts.anonymous } else { &ask.caller.account };
    let query = Query::parse(
        &account.id,
        ask.path,
        ask.query,
        wire::text(ask.headers, header::ACCEPT).unwrap_or_default(),
    );
    let (directives, gzip) = (Directives::of(ask.headers), Gzip::wanted_by(ask.headers));
    let (rules, lifetimes) = (&ask.caller.consumer.rules, settings.lifetimes);
    let tolerance = Tolerance {
        lifetimes,
        live: rules.max_age.unwrap_or(lifetimes.max_age),
        oldest: directives.oldest(),
        max_stale: directives.max_stale,
    };

    let tally = ask.caller.consumer.tally(query.endpoint).clone();
    let repeat =
        Repeat { query, tolerance, gzip, tally, account: Arc::downgrade(&ask.caller.account) };
    if matches!(*ask.method, Method::GET | Method::HEAD)
        && !rules.pace
        && settings.is_current(&ask.caller)
        && let Some(hit) = repeat.hit(proxy, &settings)
    {
        ask.caller.log(ask.path, Outcome::Hit, hit.status(), 0);
        let repeat = super::Repeat {
            settings: Arc::downgrade(&settings),
            request: ByProfile::Market(repeat),
        };
        return Begun::Hit(hit.into_response(), repeat);
    }
    let query = repeat.query;

    let slash = if Route::of(ask.path).regular && !ask.path.ends_with('/') { "/" } else { "" };
    let target = [ask.path, slash, if ask.query.is_empty() { "" } else { "?" }, ask.query].concat();

    let visit = Visit::new(
        proxy,
        &ask.caller,
        account.clone(),
        query.endpoint,
        directives,
        headers::for_upstream(ask.headers),
    );
    Begun::Pending(Box::new(super::Pending::Market(Pending {
        visit,
        method: ask.method.clone(),
        query: Arc::new(query),
        target,
        tolerance,
        gzip,
    })))
}

impl Pending {
    pub async fn answer(&self, proxy: &Arc<Proxy>, body: Option<reqwest::Body>) -> Response<Bytes> {
        let Self { visit, query, method, .. } = self;
        let job = Job::new(proxy, self);
        let is_shared = *method == Method::GET
            && body.is_none()
            && query.endpoint != Endpoint::Headers
            && !visit.directives.no_store;
        let mut judged = None;
        let work = async {
            job.learn_balance().await;
            if is_shared {
                job.resolve_in_time(&mut judged).await
            } else {
                job.bypass(method, body).await
            }
        };
        let early_stand_in = async {
            visit.troubled.notified().await;
            // Boxed, so that the thousands who may be waiting do not each hold room for it.
            match Box::pin(job.stand_in()).await.filter(|_| is_shared) {
                Some(stand_in) => stand_in,
                None => std::future::pending().await,
            }
        };
        let answered = tokio::select! {
            biased;
            answered = tokio::time::timeout_at(visit.deadline, work) => Err(answered.unwrap_or_else(|_| Err(Problem::out_of_time(proxy.upstream.retry.wait_budget)))),
            stand_in = early_stand_in => Ok(stand_in),
        };
        let stand_in = match answered {
            Err(answered) if is_shared && job.calls_for_stand_in(&answered) => {
                tokio::time::timeout_at(visit.deadline + LAST_CHANCE, job.stand_in())
                    .await
                    .ok()
                    .flatten()
                    .ok_or(answered)
            }
            other => other,
        };
        let reply = match stand_in {
            Ok((stored, outcome)) => Reply { stored, outcome, cost: visit.cost() },
            Err(Ok(stored)) => Reply {
                stored,
                outcome: if is_shared { visit.outcome() } else { Outcome::Bypass },
                cost: visit.cost(),
            },
            Err(Err(problem)) => Reply::of_problem(problem, visit.cost()),
        };
        let saved =
            if reply.outcome == Outcome::Fallback { 0 } else { reply.stored.cost - reply.cost };
        visit.consumer().tally(query.endpoint).answered(reply.outcome, saved);
        visit.caller.log(&self.target, reply.outcome, reply.stored.status.as_u16(), reply.cost);
        let now = judged.filter(|_| reply.outcome == Outcome::Hit).unwrap_or_else(|| job.now());
        let advertise_zero = visit.settings.advertise_zero;
        let circumstances = Circumstances {
            balance: visit.caller.account.balance(now),
            advertise_zero,
            gzip: self.gzip,
            now,
        };
        job.look_for_a_top_up(&circumstances);
        let to_pack = if self.gzip == Gzip::Required { reply.stored.body.len() } else { 0 };
        off_thread_if_heavy(to_pack, move || reply.into_response(&circumstances)).await
    }
}

impl<'a> Job<'a> {
    fn new(proxy: &'a Arc<Proxy>, pending: &'a Pending) -> Self {
        let Pending { visit, query, target, tolerance, .. } = pending;
        let (now, calendar) = (proxy.clock.now(), &visit.settings.calendar);
        let view = View::of(query, proxy.market.column_order(query).get().copied())
            .filter(|_| query.understood);
        let plan =
            view.as_ref().and_then(|view| Plan::of(query, view, now, calendar)).map(Arc::new);
        let nature = Nature::of(query, now.new_york().date(), calendar);
        let mut job =
            Self { proxy, visit, query, target, tolerance: *tolerance, view, plan, nature };
        if visit.consumer().rules.pace && matches!(nature, Nature::Live { .. }) {
            job.tolerance.live = job.tolerance.live.max(job.paced_age(now));
        }
        job
    }

    /// Stored rows can run out while they are loaded and joined, and are then looked for again.
    /// `judged` is set to when they were last found fresh, which is when a hit's age is taken.
    async fn resolve_in_time(&self, judged: &mut Option<Moment>) -> Answered {
        let mut tries = 1..=3;
        loop {
            let stored = self.resolve().await?;
            let now = *judged.insert(self.now());
            if self.visit.outcome() != Outcome::Hit
                || stored.stamps.iter().all(|stamp| stamp.is_fresh(now, &self.tolerance))
                || tries.next().is_none()
            {
                return Ok(stored);
            }
        }
    }

    async fn resolve(&self) -> Answered {
        // For any other consumer, `begin` has just looked.
        if self.visit.consumer().rules.pace
            && let Some(stored) = self.fresh_whole(self.query)
        {
            return Ok(stored);
        }
        if let Some(plan) = &self.plan
            && let Some(answered) = self.by_pieces(plan).await.transpose()
        {
            return answered;
        }
        if let Some(stored) = self.fresh_on_disk().await {
            return Ok(stored);
        }
        if let Some(stored) = self.cut_from_larger(subsets::Accept::Fresh).await {
            return Ok(stored);
        }
        if let Some(stored) = self.cut_from_widened().await? {
            return Ok(stored);
        }
        self.fetch_whole().await
    }

    /// Whether the disk could hold something fresh. Prices are written there, but soon outdated.
    fn is_worth_a_disk_read(&self) -> bool {
        let is_trading = |instrument: crate::marketdata::hours::Instrument| {
            instrument.phase(self.now(), &self.visit.settings.calendar).0 == Phase::Trading
        };
        !self.tolerance.oldest.is_zero()
            && match self.nature {
                Nature::History | Nature::Reference => true,
                Nature::Live { instrument, .. } => {
                    self.query.endpoint.is_stock_price() && !is_trading(instrument)
                }
                Nature::Brief | Nature::Unknown => false,
            }
    }

    fn asks_replicas(&self) -> bool {
        self.proxy.cluster.is_some() && self.query.understood && !self.tolerance.oldest.is_zero()
    }

    /// Nothing asked for before this can be fresh, so Redis need not send it.
    fn useful_from(&self) -> Moment {
        let is_one_age = self.plan.as_ref().is_none_or(|plan| plan.is_list());
        let stamp = Stamp::new(self.nature, self.now(), &self.visit.settings.calendar);
        if is_one_age && stamp.life == Life::Trading {
            self.now() - self.tolerance.live
        } else {
            Moment(0)
        }
    }

    fn is_fresh(&self, item: &Item) -> bool {
        match item {
            Item::Response(stored) => stored.stamps.are_fresh(self.now(), &self.tolerance),
            Item::Piece(piece) => piece.is_fresh(self.now(), &self.tolerance),
            _ => false,
        }
    }

    fn terms(&self, target: String, replay: Replay, estimate: i64) -> Terms {
        let endpoint = self.query.endpoint;
        Terms {
            target,
            service: Some(endpoint.label().into()),
            replay,
            estimate,
            is_quick: endpoint.is_stock_price() || endpoint.is_utility(),
            relay: None,
        }
    }

    fn now(&self) -> Moment {
        self.proxy.clock.now()
    }
}

impl Market {
    fn column_order(&self, query: &Query) -> &OnceLock<ColumnOrder> {
        &self.column_order[usize::from(query.get("format") == Some("csv"))]
    }
}
