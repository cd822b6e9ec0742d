//! The way of a request in the `http` profile: serve what is fresh, check what is stale, share the
//! fetch where the answer can be shared, and let everything else flow through.

mod fetch;
mod hit;
mod reads;
mod repeat;
mod respond;
mod secrecy;

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, Method, Response};
use tokio::time::Instant;

use self::fetch::Landed;
pub use self::hit::begin;
use self::reads::{Read, Reads};
pub use self::repeat::{Hit, Repeat};
use self::respond::Served;

use super::problem::Problem;
use super::visit::Visit;
use super::{Content, Proxy, Upload};
use crate::cache::{Aliases, Item, Keep, Variant, Variants};

use crate::http::policy::{self, Standing};
use crate::http::{conditional, vary};

use crate::observe::usage::Outcome;
use crate::upstream::flights::Flights;
use crate::upstream::{Fault, Replay};

/// What the key of a URL's responses starts with.
pub const KEY_PREFIX: &str = "* ";

#[derive(Default)]
pub struct Web {
    pub flights: Flights<Landed>,
    pub reads: Reads,
    pub aliases: Aliases,
}

impl Web {
    /// Drops a URL's responses after a write to it, and those still on their way.
    pub fn forget(&self, proxy: &Proxy, key: &str) {
        let _board = self.flights.board();
        self.reads.spoil(key);
        let emptied = Variants { cleared: proxy.clock.now(), ..Variants::default() };
        proxy.cache.insert(key, Item::Variants(Arc::new(emptied)), Keep::InMemory);
    }
}

/// A request that memory alone could not answer.
pub struct Pending {
    visit: Visit,
    method: Method,
    /// Path and query as they go upstream.
    target: String,
    /// The same with no credential, after [`KEY_PREFIX`].
    key: String,
    /// Whose entries it may see.
    owner: String,
    /// A stored response could answer it. Judged before `Transfer-Encoding` is dropped.
    is_read: bool,
    /// It has the caller's own credential.
    is_signed: bool,
    /// Those who borrow the token may see the answer.
    is_masked: bool,
    /// It has a cookie, or some key beside the one that names its account.
    has_other_secrets: bool,
    context: policy::Context,
    cost: i64,
    door: respond::Entrance,
}

fn variants(proxy: &Proxy, key: &str) -> Arc<Variants> {
    if let Some(Item::Variants(variants)) = proxy.cache.get(key) {
        variants
    } else {
        Arc::default()
    }
}

/// The latest of the owner's responses that fits the request.
fn select(variants: &Variants, owner: &str, request: &HeaderMap) -> Option<Arc<Variant>> {
    variants
        .list
        .iter()
        .find(|variant| {
            variant.owner == owner
                && variant.selector == vary::selector(&variant.stored.headers, request)
        })
        .cloned()
}

/// How a request was answered, short of an error.
enum Resolved {
    /// `landed` is the upstream's answer to this very request.
    Stored {
        variant: Arc<Variant>,
        outcome: Outcome,
        landed: Option<Arc<Landed>>,
    },
    Relayed(Arc<Landed>),
}

impl Pending {
    pub async fn answer(&self, proxy: &Arc<Proxy>, upload: Upload) -> Response<Content> {
        let (visit, is_read) = (&self.visit, self.is_read);
        let is_shared = is_read && self.method == Method::GET && !visit.directives.no_store;
        let work = async {
            if is_shared { self.share(proxy).await } else { self.relay(proxy, upload).await }
        };
        let stand_in = || {
            let variant = select(&variants(proxy, &self.key), &self.owner, &visit.headers)
                .filter(|_| is_read)?;
            let may = variant.policy.may_stand_in(
                proxy.clock.now(),
                &visit.directives.demands(visit.consumer()),
                visit.directives.stale_if_error,
            );
            may.then_some(Resolved::Stored { variant, outcome: Outcome::Stale, landed: None })
        };
        let early_stand_in = async {
            visit.troubled.notified().await;
            match stand_in() {
                Some(stale) => stale,
                None => std::future::pending().await,
            }
        };
        let resolved = tokio::select! {
            biased;
            resolved = self.within_time(work, proxy) => resolved,
            stale = early_stand_in => Ok(stale),
        };
        let has_failed = match &resolved {
            Ok(Resolved::Relayed(landed)) => landed.is_failure,
            Ok(Resolved::Stored { .. }) => false,
            Err(problem) => problem.is_outage,
        };
        let request = respond::Request {
            caller: &visit.caller,
            method: &self.method,
            headers: &visit.headers,
            target: &self.key[KEY_PREFIX.len()..],
            door: &|| self.door.clone(),
        };
        let served = |outcome, from_upstream| Served {
            outcome,
            cost: visit.cost(),
            price: self.cost,
            from_upstream,
        };
        match has_failed.then(stand_in).flatten().map_or(resolved, Ok) {
            Ok(Resolved::Stored { variant, outcome, landed }) => {
                respond::stored(proxy, &request, &variant, served(outcome, landed.as_deref()))
                    .map(Content::Whole)
            }
            Ok(Resolved::Relayed(landed)) => respond::relayed(
                proxy,
                &request,
                &landed,
                served(if is_shared { visit.outcome() } else { Outcome::Bypass }, None),
            ),
            Err(problem) => respond::problem(&request, problem).map(Content::Whole),
        }
    }

    /// The wait budget bounds the queue and the back-offs. A call on the wire has its own limit.
    async fn within_time(
        &self,
        work: impl Future<Output = Result<Resolved, Problem>>,
        proxy: &Proxy,
    ) -> Result<Resolved, Problem> {
        let (mut work, mut deadline) = (std::pin::pin!(work), self.visit.deadline);
        loop {
            match tokio::time::timeout_at(deadline, &mut work).await {
                Ok(resolved) => return resolved,
                Err(_) if self.visit.is_on_the_wire() => {
                    deadline = Instant::now() + Duration::from_secs(1)
                }
                Err(_) => return Err(Problem::out_of_time(proxy.upstream.retry.wait_budget)),
            }
        }
    }

    /// Whether its answer must stay out of Redis, since an answer may quote the request.
    fn stays_here(&self, proxy: &Proxy) -> bool {
        proxy.cluster.is_some()
            && (self.has_other_secrets || proxy.is_secret(&self.key, &self.visit.caller.account))
    }

    /// A fetch from before a write must not answer a read from after it.
    fn flight(&self, read: &Read) -> String {
        format!("{} {} {}", self.owner, read.era, self.key)
    }

    /// Checks a stale response in the background. However many are served it, one task waits.
    fn revalidate(self, proxy: &Arc<Proxy>) {
        let mut board = proxy.web.flights.board();
        let variants = variants(proxy, &self.key);
        let read = proxy.web.reads.begin(&self.key);
        let flight = self.flight(&read);
        if board.find(&flight).is_some() {
            return;
        }
        let known = select(&variants, &self.owner, &self.visit.headers);
        let launched =
            self.launch(proxy, &mut board, Some(flight), Replay::Safe, known, Upload::default());
        if let Ok(seat) = launched {
            tokio::spawn(async move {
                drop(tokio::time::timeout_at(self.visit.deadline, self.visit.wait(&seat)).await);
            });
        }
    }

    async fn share(&self, proxy: &Arc<Proxy>) -> Result<Resolved, Problem> {
        let (visit, mut may_join) = (&self.visit, true);
        let demands = visit.directives.demands(visit.consumer());
        let is_fresh = |variant: &Variant| {
            variant.policy.standing(proxy.clock.now(), &demands) == Standing::Fresh
        };
        let is_good = |item: &Item| match item {
            Item::Variants(all) => {
                select(all, &self.owner, &visit.headers).is_some_and(|it| is_fresh(&it))
            }
            _ => false,
        };
        let may_be_shared = proxy.cluster.is_some()
            && !demands.oldest.is_zero()
            && !self.stays_here(proxy)
            && !variants(proxy, &self.key).is_unshareable;
        let _claims = if may_be_shared {
            // The other's call may be a long poll that serves nobody else, so time is kept for our own.
            let asking =
                proxy.ask_replicas(visit, [&self.key, &self.owner], Default::default(), is_good);
            tokio::time::timeout(proxy.upstream.retry.wait_budget / 4, asking).await.ok()
        } else {
            None
        };
        loop {
            let seat = {
                let mut board = proxy.web.flights.board();
                let variants = variants(proxy, &self.key);
                let known = select(&variants, &self.owner, &visit.headers);
                if let Some(variant) = known.clone().filter(|variant| is_fresh(variant)) {
                    return Ok(Resolved::Stored {
                        variant,
                        outcome: visit.outcome(),
                        landed: None,
                    });
                }
                // With nothing stored, the caller's own conditions go upstream, and may save a credit.
                let is_own_affair = known.is_none()
                    && conditional::LOCAL.iter().any(|name| visit.headers.contains_key(name));
                let read = proxy.web.reads.begin(&self.key);
                let flight =
                    (!is_own_affair && !variants.is_unshareable).then(|| self.flight(&read));
                match flight
                    .as_ref()
                    .filter(|_| may_join)
                    .and_then(|flight| visit.join(board.find(flight)?))
                {
                    Some(seat) => seat,
                    None => self.launch(
                        proxy,
                        &mut board,
                        flight,
                        Replay::Safe,
                        known,
                        Upload::default(),
                    )?,
                }
            };
            match visit.wait(&seat).await {
                Err(fault) if fault.is_personal() && !seat.is_own => {}
                Err(fault) => return Err(visit.problem(&fault)),
                Ok(landed) => {
                    let fits = |variant: &Arc<Variant>| {
                        seat.is_own
                            || variant.selector
                                == vary::selector(&variant.stored.headers, &visit.headers)
                    };
                    // What the upstream wants checked each time is not for someone who came later.
                    let is_reusable = |variant: &Arc<Variant>| {
                        seat.is_own
                            || variant.policy.standing(variant.policy.received(), &demands)
                                == Standing::Fresh
                    };
                    if let Some(variant) = landed
                        .variant
                        .clone()
                        .filter(fits)
                        .filter(is_reusable)
                        .filter(|_| !landed.is_failure)
                    {
                        let outcome = if seat.is_own { Outcome::Miss } else { Outcome::Collapsed };
                        return Ok(Resolved::Stored {
                            variant,
                            outcome,
                            landed: seat.is_own.then_some(landed),
                        });
                    }
                    if seat.is_own || (landed.is_failure && landed.is_whole) {
                        return Ok(Resolved::Relayed(landed));
                    }
                    may_join = false;
                }
            }
        }
    }

    async fn relay(&self, proxy: &Arc<Proxy>, upload: Upload) -> Result<Resolved, Problem> {
        let is_repeatable = self.method.is_idempotent()
            || self.visit.headers.get("idempotency-key").is_some_and(|key| !key.is_empty());
        let replay = if is_repeatable { Replay::Safe } else { Replay::OnlyIfRefused };
        let seat =
            self.launch(proxy, &mut proxy.web.flights.board(), None, replay, None, upload)?;
        self.visit.wait(&seat).await.map(Resolved::Relayed).map_err(|fault| match fault {
            Fault::Abandoned => Problem::request(
                http::StatusCode::BAD_REQUEST,
                "the request's body was cut short or stalled; send it again",
            ),
            Fault::Network { sent: true, .. } | Fault::Cut { .. } if !is_repeatable => {
                let mut problem = self.visit.problem(&fault);
                problem.message = format!(
                    "no whole answer came ({fault}), but the request may have been carried out; check before you send it again"
                );
                problem
            }
            fault => self.visit.problem(&fault),
        })
    }
}
