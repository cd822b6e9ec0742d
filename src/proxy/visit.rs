//! One caller's request while it waits: what it accepts, which calls it shares, and what it spent.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::consumers::Consumer;
use super::directives::Directives;
use super::problem::Problem;
use super::{Caller, Proxy, Settings, guard};
use crate::clock::Clock;
use crate::marketdata::endpoint::Endpoint;
use crate::observe::usage::Outcome;
use crate::upstream::flights::Flight;
use crate::upstream::{Account, Call, Cause, Demand, Fault, Hold, Interest, Terms, Upstream};

/// Once a call has failed, one retry fits in this. Then a caller with a fallback takes it.
const ONE_RETRY: Duration = Duration::from_millis(1600);

/// The same goes for a quick call that has been silent this long.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Visit {
    pub caller: Caller,
    pub settings: Arc<Settings>,
    /// The account whose data and credits this is: the caller's, but for the public status page.
    pub account: Arc<Account>,
    pub endpoint: Endpoint,
    pub directives: Directives,
    /// What goes upstream with each call.
    pub headers: HeaderMap,
    pub deadline: Instant,
    upstream: Arc<Upstream>,
    pub clock: Clock,
    trail: Mutex<Trail>,
    /// Signalled when it is time to look for a fallback.
    pub troubled: Notify,
}

#[derive(Default)]
struct Trail {
    bought: Vec<Arc<Call>>,
    joined: Vec<Arc<Call>>,
    joined_elsewhere: bool,
    reused: bool,
}

/// A caller's place on a flight. Dropping it tells the flight that one fewer is waiting.
pub struct Seat<T> {
    pub flight: Arc<Flight<T>>,
    pub is_own: bool,
    pub _interest: Interest,
}

/// A call that the guards have passed and whose credits are held.
pub struct Booking {
    pub call: Arc<Call>,
    pub hold: Hold,
    pub interest: Interest,
}

impl Visit {
    pub fn new(
        proxy: &Proxy,
        caller: &Caller,
        account: Arc<Account>,
        endpoint: Endpoint,
        directives: Directives,
        headers: HeaderMap,
    ) -> Self {
        let (settings, deadline) =
            (proxy.settings.load_full(), Instant::now() + proxy.upstream.retry.wait_budget);
        let (trail, troubled) = Default::default();
        Self {
            caller: caller.clone(),
            settings,
            account,
            endpoint,
            directives,
            headers,
            deadline,
            upstream: proxy.upstream.clone(),
            clock: proxy.clock.clone(),
            trail,
            troubled,
        }
    }

    pub fn consumer(&self) -> &Consumer {
        &self.caller.consumer
    }

    /// `whole_cost` is what this call and those still to be booked for the request will cost.
    pub fn book(&self, terms: Terms, whole_cost: i64) -> Result<Booking, Problem> {
        if self.directives.only_if_cached {
            return Err(Problem::not_cached());
        }
        let (consumer, now) = (self.consumer(), self.clock.now());
        let check = |ledger: &mut _| {
            guard::check(consumer, &self.settings.consumers, ledger, whole_cost, now)
        };
        let hold = self.account.hold(&consumer.lane.name, terms.estimate, check)?;
        let (demand, interest) = Demand::new(&consumer.lane, self.deadline);
        let call = Arc::new(Call::new(
            self.account.clone(),
            consumer.payer(self.endpoint, self.account.balance(now).map(|balance| balance.limit)),
            demand,
            terms,
        ));
        self.trail.lock().bought.push(call.clone());
        Ok(Booking { call, hold, interest })
    }

    /// `None` if the flight's answer would be older than this request allows.
    pub fn join<T>(&self, flight: &Arc<Flight<T>>) -> Option<Seat<T>> {
        // A call that has outlasted its timeout was sent before the machine slept. One that hangs
        // behind an open breaker would keep its joiners from ever probing.
        let is_barred = self.upstream.barred_until(&flight.call).is_some();
        let longest = if is_barred && flight.call.terms.is_quick {
            PATIENCE
        } else {
            self.upstream.link.timeout
        };
        let recent = flight.call.sent().is_none_or(|sent| {
            self.clock.now().since(sent) < self.directives.oldest().min(longest)
        });
        (recent && !self.directives.only_if_cached).then(|| {
            self.trail.lock().joined.push(flight.call.clone());
            let interest = flight.call.demand.join(&self.consumer().lane, self.deadline);
            Seat { flight: flight.clone(), is_own: false, _interest: interest }
        })
    }

    pub async fn wait<T>(&self, seat: &Seat<T>) -> Result<Arc<T>, Fault> {
        // A caller who joins a call that already hangs does not wait for it all over again.
        let silence = seat.flight.call.sent().map(|sent| self.clock.now().since(sent));
        let patience = PATIENCE.saturating_sub(silence.unwrap_or_default());
        let watch = async {
            tokio::select! {
                () = failing(&seat.flight.call) => {}
                () = seat.flight.call.hanging(patience) => {}
            }
            self.troubled.notify_one();
            std::future::pending().await
        };
        tokio::select! {
            biased;
            landed = seat.flight.landing() => landed,
            never = watch => never,
        }
    }

    pub fn problem(&self, fault: &Fault) -> Problem {
        Problem::of_fault(fault, self.consumer().name(), self.clock.now())
    }

    pub fn note_reuse(&self) {
        self.trail.lock().reused = true;
    }

    pub fn note_joined_elsewhere(&self) {
        self.trail.lock().joined_elsewhere = true;
    }

    pub fn is_on_the_wire(&self) -> bool {
        let trail = self.trail.lock();
        trail.bought.last().or(trail.joined.last()).is_some_and(|call| call.sent().is_some())
    }

    pub fn cost(&self) -> i64 {
        self.trail.lock().bought.iter().map(|call| call.cost()).sum()
    }

    pub fn outcome(&self) -> Outcome {
        let trail = self.trail.lock();
        match (
            !trail.bought.is_empty(),
            !trail.joined.is_empty() || trail.joined_elsewhere,
            trail.reused,
        ) {
            (false, false, _) => Outcome::Hit,
            (false, true, _) => Outcome::Collapsed,
            (true, false, false) => Outcome::Miss,
            (true, _, _) => Outcome::Partial,
        }
    }
}

async fn failing(call: &Call) {
    // A reset that fits the wait budget is worth waiting for.
    if call.setback().await == Some(Cause::Reset) {
        return std::future::pending().await;
    }
    tokio::time::sleep(ONE_RETRY).await;
}
