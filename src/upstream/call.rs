//! One request on its way upstream, and the answer that comes back.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::account::Account;
use super::verdict::{Cause, Replay};
use super::waiters::Waiters;
use crate::body_memory::Lease;
use crate::budget::CHEAP;
use crate::budget::consumers::Payer;
use crate::budget::lost::{Bill, LostCall};
use crate::clock::Moment;
use crate::idle_timeout::Progress;
use crate::version::Version;

const EXCERPT_CHARS: usize = 200;

pub struct Call {
    pub account: Arc<Account>,
    pub payer: Payer,
    pub waiters: Waiters,
    pub terms: Terms,
    sent: watch::Sender<Option<(Moment, Version)>>,
    cost: AtomicI64,
    has_been_sent: AtomicBool,
    /// Of the last try, if its response was lost.
    lost_bill: Mutex<Option<Bill>>,
    setback: watch::Sender<Option<Cause>>,
}

#[derive(Clone)]
pub struct Terms {
    /// Path and query.
    pub target: String,
    /// The part of the API that fails as one, and so shares a breaker. `None` is never barred.
    pub service: Option<Cow<'static, str>>,
    pub replay: Replay,
    /// The likely cost. A call estimated at 0 goes even when the credits are gone.
    pub estimate: i64,
    /// False if nothing is known of its size, so that it may cost far more than `estimate`.
    pub is_bounded: bool,
    /// How long it goes on once every waiter has left. `None` is to its end, since it fills the cache.
    pub grace: Option<Duration>,
    /// It takes well under a second when all is well, so a long silence means that it hangs.
    pub is_quick: bool,
    /// `None` reads the whole body and unpacks it.
    pub relay: Option<Relay>,
}

type HeadTest = dyn Fn(StatusCode, &HeaderMap) -> bool + Send + Sync;

/// The terms of a call whose body passes through as it is, and may be a stream.
#[derive(Clone)]
pub struct Relay {
    /// Whether an answer with this head is worth collecting, to be stored.
    pub may_store: Arc<HeadTest>,
    /// The request already has the caller's own credential.
    pub is_signed: bool,
    /// It has a cookie or some other secret, which an error might quote and we could not mask.
    pub has_other_secrets: bool,
}

impl Terms {
    /// Whether it must not be sent again while it may have been billed.
    pub fn is_costly(&self) -> bool {
        self.estimate > CHEAP || !self.is_bounded
    }

    /// For a small read that is tried once.
    pub fn once(target: String, service: Option<&'static str>, estimate: i64) -> Self {
        Self {
            target,
            service: service.map(Cow::Borrowed),
            replay: Replay::Never,
            estimate,
            is_bounded: true,
            grace: None,
            is_quick: true,
            relay: None,
        }
    }
}

/// The parts of a request that only the wire needs.
#[derive(Debug, Default)]
pub struct Message {
    pub method: Method,
    pub headers: HeaderMap,
    pub body: Option<reqwest::Body>,
    /// Present if the body is still arriving from the caller.
    pub upload: Option<Arc<Progress>>,
}

#[derive(Debug)]
pub struct UpstreamResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The same body as the upstream compressed it.
    pub gzip: Option<Bytes>,
    /// The memory for the body, and for the work on it.
    pub lease: Arc<Lease>,
    /// The body, if it is still arriving. It holds the call's permit until it ends or is dropped.
    pub stream: Option<reqwest::Body>,
    /// When the try that brought this answer was sent. Its age counts from then.
    pub sent: Moment,
    /// The same time, as the cache orders it.
    pub version: Version,
    /// It is a refusal for a rate limit.
    pub is_throttled: bool,
    /// What this try cost, if the upstream said.
    pub cost: Option<i64>,
}

impl Call {
    pub fn new(account: Arc<Account>, payer: Payer, waiters: Waiters, terms: Terms) -> Self {
        let (sent, cost, has_been_sent, lost_bill, setback) = Default::default();
        Self { account, payer, waiters, terms, sent, cost, has_been_sent, lost_bill, setback }
    }

    pub fn path(&self) -> &str {
        self.terms.target.split('?').next().unwrap_or_default()
    }

    /// When the try now under way was sent. `None` in the queue and during a back-off.
    pub fn sent(&self) -> Option<Moment> {
        self.sent.borrow().map(|(at, _)| at)
    }

    /// The version that the try now under way will give its response.
    pub fn version(&self) -> Option<Version> {
        self.sent.borrow().map(|(_, version)| version)
    }

    /// Whether any try may have reached the upstream.
    pub fn has_been_sent(&self) -> bool {
        self.has_been_sent.load(Relaxed)
    }

    /// Returns when the call is to be cancelled.
    pub(super) async fn abandoned(&self) {
        match self.terms.grace {
            Some(grace) => self.waiters.until_abandoned_for(grace).await,
            None => std::future::pending().await,
        }
    }

    pub async fn on_the_wire(&self) {
        let _ = self.sent.subscribe().wait_for(Option::is_some).await;
    }

    /// Returns once one try of a quick call has gone unanswered for `patience`.
    pub async fn hanging(&self, patience: Duration) {
        let mut sent = self.sent.subscribe();
        while self.terms.is_quick && sent.wait_for(Option::is_some).await.is_ok() {
            if tokio::time::timeout(patience, sent.changed()).await.is_err() {
                return;
            }
        }
        std::future::pending().await
    }

    /// Over all tries so far.
    pub fn cost(&self) -> i64 {
        self.cost.load(Relaxed)
    }

    pub fn had_failed_attempt(&self) -> bool {
        self.setback.borrow().is_some()
    }

    /// Returns once the call has had to wait for another try, with the reason.
    pub async fn setback(&self) -> Option<Cause> {
        self.setback.subscribe().wait_for(Option::is_some).await.ok().and_then(|cause| *cause)
    }

    /// The start of `body`, fit for a log. The token is masked first, so that no half of it is left.
    pub fn excerpt(&self, body: &[u8]) -> String {
        let start = String::from_utf8_lossy(body.get(..16 * 1024).unwrap_or(body));
        self.account.scrub(&start).chars().take(EXCERPT_CHARS).collect()
    }

    pub(super) fn mark_sent(&self, at: Moment, version: Version) {
        self.sent.send_replace(Some((at, version)));
        self.has_been_sent.store(true, Relaxed);
    }

    pub(super) fn set_back(&self, cause: Cause) {
        self.sent.send_replace(None);
        self.setback.send_replace(Some(cause));
    }

    /// The try did not reach the upstream after all. `was_sent_before` is of the earlier ones.
    pub(super) fn mark_unsent(&self, was_sent_before: bool) {
        self.has_been_sent.store(was_sent_before, Relaxed);
    }

    pub(super) fn lose(&self, grace: Duration) -> LostCall {
        LostCall {
            check_after: std::time::Instant::now() + grace,
            consumer: self.payer.lane.name.clone(),
            estimate: self.terms.estimate,
            is_bounded: self.terms.is_bounded,
            tally: self.payer.tally.clone(),
            bill: self.lost_bill.lock().insert(Bill::default()).clone(),
        }
    }

    pub(super) fn take_lost_bill(&self) -> Option<Bill> {
        self.lost_bill.lock().take()
    }

    /// For credits that the ledger has already put on the consumer's bill.
    pub(super) fn add_cost(&self, credits: i64) {
        self.cost.fetch_add(credits, Relaxed);
    }

    pub(super) fn bill(&self, credits: i64) {
        self.add_cost(credits);
        self.payer.tally.spend(credits);
    }
}
