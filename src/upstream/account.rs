//! One token's permits and ledger, and the way through them to the wire.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use http::HeaderName;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio::time::Instant;

use super::attempt::Exemptions;
use super::fault::Fault;
use super::permits::{Load, Permit, Permits};
use super::{Call, Upstream};
use crate::body_memory::Lease;
use crate::budget::balance::Balance;
use crate::budget::ledger::{Closed, Ledger, Preflight, Receipt, Ticket};
use crate::clock::Moment;
use crate::config::Link;
use crate::observe::spending::BurnDown;
use crate::secret::{Secret, fingerprint};

#[derive(Debug)]
pub struct Account {
    /// Stands for the token wherever one would be stored. It differs between upstreams, so that
    /// a simulator's data can never be served as the real API's.
    pub id: String,
    pub token: Option<Secret>,
    /// A second credential that goes with the token, and its header.
    pub companion: Option<(HeaderName, Secret)>,
    pub permits: Permits,
    /// In a cluster, set once the other replicas' ledgers are in, or cannot be had.
    pub has_lease: SetOnce<()>,
    pub burn_down: Mutex<BurnDown>,
    ledger: Mutex<Ledger>,
    last_answered: Mutex<Instant>,
    /// Counts changes to the ledger: those made here, and those taken in from other replicas.
    revision: AtomicU64,
    merges: AtomicU64,
    settled: Notify,
    /// Where calls wait for a configured rate or interval: one at a time, and in fair order.
    rate_queue: Permits,
    next_send: Mutex<Instant>,
    /// How many replicas divide that rate and interval.
    replicas: AtomicU32,
}

/// Credits set aside for a consumer's call from when it is queued until it ends.
#[derive(Debug)]
pub struct Reservation {
    account: Arc<Account>,
    consumer: Arc<str>,
    credits: i64,
}

impl Account {
    pub fn id_of(token: Option<&Secret>, link: &Link) -> String {
        fingerprint(&[link.base().as_bytes(), token.map_or("", Secret::expose).as_bytes()])
    }

    pub fn new(token: Option<Secret>, link: &Link, mut ledger: Ledger) -> Self {
        ledger.rate = link.rate;
        Self {
            id: Self::id_of(token.as_ref(), link),
            token,
            permits: Permits::new(link.max_concurrent, link.max_queue),
            has_lease: SetOnce::new(),
            burn_down: Mutex::default(),
            ledger: Mutex::new(ledger),
            last_answered: Mutex::new(Instant::now()),
            revision: AtomicU64::new(0),
            merges: AtomicU64::new(0),
            settled: Notify::new(),
            companion: None,
            rate_queue: Permits::new(1, link.max_queue),
            next_send: Mutex::new(Instant::now()),
            replicas: AtomicU32::new(1),
        }
    }

    pub fn balance(&self, now: Moment) -> Option<Balance> {
        self.ledger.lock().balance(now)
    }

    pub fn with_ledger<T>(&self, work: impl FnOnce(&mut Ledger) -> T) -> T {
        work(&mut self.ledger.lock())
    }

    pub fn revision(&self) -> u64 {
        self.revision.load(Relaxed)
    }

    pub fn merges(&self) -> u64 {
        self.merges.load(Relaxed)
    }

    pub fn load(&self) -> Load {
        let load = self.permits.load();
        Load { queued: load.queued + self.rate_queue.load().queued, ..load }
    }

    pub fn waiting_in(&self, lane: &str) -> usize {
        self.permits.waiting_in(lane) + self.rate_queue.waiting_in(lane)
    }

    pub fn divide_rate(&self, link: &Link, replicas: u32) {
        self.replicas.store(replicas, Relaxed);
        self.ledger.lock().rate = link.rate.map(|rate| rate.divided(replicas));
    }

    pub fn merge(&self, theirs: &Ledger, now: Moment) {
        self.ledger.lock().merge(theirs, now);
        self.merges.fetch_add(1, Relaxed);
        self.settled.notify_waiters();
    }

    pub(super) fn pause(&self, reason: Closed, asked: Duration, now: Moment) {
        self.ledger.lock().pause(reason, asked, now);
        self.revision.fetch_add(1, Relaxed);
    }

    /// Whether a configured interval still holds its next call back.
    pub fn is_resting(&self) -> bool {
        *self.next_send.lock() > Instant::now()
    }

    pub fn last_answered(&self) -> Instant {
        *self.last_answered.lock()
    }

    /// True at most once in `quiet`, and only if no call was answered in that time.
    pub fn is_due_a_check(&self, quiet: Duration) -> bool {
        let mut last = self.last_answered.lock();
        let due = last.elapsed() >= quiet;
        if due {
            *last = Instant::now();
        }
        due
    }

    pub fn scrub<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let secrets = self.token.iter().chain(self.companion.iter().map(|(_, secret)| secret));
        secrets.fold(Cow::Borrowed(text), |text, secret| match secret.scrub(&text) {
            Cow::Owned(scrubbed) => Cow::Owned(scrubbed),
            Cow::Borrowed(_) => text,
        })
    }

    /// Checks and reserves in one step, so that a burst cannot slip past a budget together.
    pub fn reserve<E>(
        self: &Arc<Self>,
        consumer: &Arc<str>,
        credits: i64,
        check: impl FnOnce(&mut Ledger) -> Result<(), E>,
    ) -> Result<Reservation, E> {
        let mut ledger = self.ledger.lock();
        check(&mut ledger)?;
        ledger.hold(consumer, credits);
        Ok(Reservation { account: self.clone(), consumer: consumer.clone(), credits })
    }

    /// The ledger is asked before the queue, for a quick refusal, and again at its head. Nothing is
    /// reserved in between, or one consumer's backlog would use up the credits of all.
    pub(super) async fn admit(
        &self,
        call: &Call,
        exemptions: Exemptions,
        upstream: &Upstream,
    ) -> Result<(Permit, Lease, Ticket), Fault> {
        let (link, checked) =
            (&upstream.link, if exemptions.skips_preflight { 0 } else { call.terms.estimate });
        let early = preflight(&mut self.ledger.lock(), call, checked, upstream).0;
        match early {
            Preflight::Closed { reason, until }
                if reason != Closed::Rate
                    || until.since(upstream.clock.now()) >= call.waiters.time_left() =>
            {
                return Err(Fault::Closed { reason, until });
            }
            _ => {}
        }
        let is_paced = link.rate.is_some() || !link.min_interval.is_zero();
        let _turn = if is_paced { Some(self.await_turn(call, upstream).await?) } else { None };
        let permit = self.permits.acquire(&call.waiters).await?;
        let memory = upstream.memory.reserve_call(call.terms.is_costly());
        let lease = call.waiters.unless_abandoned(memory).await.ok_or(Fault::Abandoned)?;
        // The breaker may have opened while this call stood in the queue.
        if let Some(until) = upstream.barred_until(call).filter(|_| !exemptions.is_probe) {
            return Err(Fault::BreakerOpen { until });
        }
        let ticket = call
            .waiters
            .unless_abandoned(self.clear(call, checked, upstream))
            .await
            .ok_or(Fault::Abandoned)??;
        if is_paced {
            *self.next_send.lock() =
                Instant::now() + link.min_interval.saturating_mul(self.replicas.load(Relaxed));
        }
        Ok((permit, lease, ticket))
    }

    async fn await_turn(&self, call: &Call, upstream: &Upstream) -> Result<Permit, Fault> {
        let turn = self.rate_queue.acquire(&call.waiters).await?;
        let waiting = async {
            let next_send = *self.next_send.lock();
            tokio::time::sleep_until(next_send).await;
            loop {
                let now = upstream.clock.now();
                let preflight = self.ledger.lock().preflight(call.path(), call.terms.estimate, now);
                match preflight {
                    Preflight::Closed { reason: Closed::Rate, until }
                        if until.since(now) < call.waiters.time_left() =>
                    {
                        tokio::time::sleep(until.since(now)).await
                    }
                    Preflight::Closed { reason: reason @ Closed::Rate, until } => {
                        return Err(Fault::Closed { reason, until });
                    }
                    _ => return Ok(turn),
                }
            }
        };
        call.waiters.unless_abandoned(waiting).await.ok_or(Fault::Abandoned)?
    }

    async fn clear(&self, call: &Call, checked: i64, upstream: &Upstream) -> Result<Ticket, Fault> {
        loop {
            let settled = self.settled.notified();
            {
                let (mut ledger, now) = (self.ledger.lock(), upstream.clock.now());
                let (preflight, is_probe) = preflight(&mut ledger, call, checked, upstream);
                match preflight {
                    Preflight::Go => {
                        if is_probe {
                            ledger.note_probe(now);
                        }
                        self.revision.fetch_add(1, Relaxed);
                        return Ok(ledger.begin(call.path(), call.terms.estimate, now));
                    }
                    Preflight::Closed { reason, until } => {
                        return Err(Fault::Closed { reason, until });
                    }
                    Preflight::Undecided => {}
                }
            }
            settled.await;
        }
    }

    pub(super) fn settle(&self, ticket: &Ticket, receipt: &Receipt<'_>, now: Moment) {
        self.ledger.lock().settle(ticket, receipt, now);
        self.revision.fetch_add(1, Relaxed);
        *self.last_answered.lock() = Instant::now();
        self.settled.notify_waiters();
    }
}

/// Where there is no free way to ask for the balance, one call now and then goes past an empty
/// budget, to see if it has been topped up. Returns whether this is that call.
fn preflight(
    ledger: &mut Ledger,
    call: &Call,
    estimate: i64,
    upstream: &Upstream,
) -> (Preflight, bool) {
    let now = upstream.clock.now();
    match ledger.preflight(call.path(), estimate, now) {
        Preflight::Closed { reason: Closed::CreditsGone, .. }
            if upstream.dialect.balance_path().is_none() && ledger.is_probe_due(now) =>
        {
            (Preflight::Go, true)
        }
        other => (other, false),
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.account.ledger.lock().hold(&self.consumer, -self.credits);
        self.account.revision.fetch_add(1, Relaxed);
    }
}
