//! One request after a miss: how long it may wait, which calls it has started or joined, and what it spent.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::backend::{Backend, Settings, SharedFetch};
use crate::api::{Answer, ApiRequest, Fetched, Origin, Received, RequestContext, SubRequest};
use crate::body_memory::{Lease, UNCOUNTED};
use crate::budget::guard;
use crate::clock::Moment;
use crate::cluster::RemoteFetch;
use crate::observe::usage::Outcome;
use crate::problem::Problem;
use crate::upstream::{Call, Cause, Fault, Replay, Reservation, Waiter, Waiters};
use crate::version::Version;

/// Once a call has failed, one retry fits in this. Then a caller with a fallback takes it.
const ONE_RETRY: Duration = Duration::from_millis(1600);
/// A normally fast call that is silent for this long also brings on the fallback.
pub const HANGING: Duration = Duration::from_secs(5);
const MIN_WAIT_BEFORE_FALLBACK: Duration = Duration::from_secs(1);

pub struct Transaction {
    pub(super) backend: Arc<Backend>,
    pub(super) settings: Arc<Settings>,
    pub(super) context: Arc<RequestContext>,
    pub(super) request: Arc<dyn ApiRequest>,
    /// Signalled when it is time to look for a fallback.
    pub(super) try_fallback: Notify,
    deadline: Instant,
    /// If it is a refresh, the version at which it began.
    refresh: OnceLock<Version>,
    progress: Mutex<TransactionProgress>,
}

#[derive(Default)]
struct TransactionProgress {
    arrived: Moment,
    started: Vec<Arc<Call>>,
    joined: Vec<Arc<Call>>,
    has_joined_a_replica: bool,
    is_partial: bool,
    /// The longest that a call for its keys had gone unanswered when it arrived.
    longest_silence: Duration,
    memory: Option<Arc<Lease>>,
    /// Kept only by a refresh.
    fetched: Vec<Arc<Fetched>>,
}

/// A fetch that a request waits for. Dropping a [`Waiter`] tells the call that one fewer is waiting.
pub enum Wait {
    Own(SharedFetch, Waiter),
    Joined(SharedFetch, Waiter),
    /// Another replica's, and the keys that it fills.
    Remote(RemoteFetch, Vec<Arc<str>>),
}

/// A sub-request that the guards have passed, and whose credits are set aside.
pub struct ReservedCall {
    pub call: Arc<Call>,
    pub reservation: Reservation,
    pub waiter: Waiter,
    pub sub_request: SubRequest,
}

impl Transaction {
    pub(super) fn new(
        backend: &Arc<Backend>,
        settings: &Arc<Settings>,
        context: Arc<RequestContext>,
        request: Arc<dyn ApiRequest>,
    ) -> Self {
        Self {
            refresh: OnceLock::new(),
            deadline: Instant::now() + backend.upstream.retry.wait_budget,
            progress: Mutex::new(TransactionProgress {
                arrived: backend.clock.now(),
                ..Default::default()
            }),
            try_fallback: Notify::new(),
            backend: backend.clone(),
            settings: settings.clone(),
            context,
            request,
        }
    }

    /// A refresh must outrank whatever was fetched before it, on any replica.
    pub(super) async fn begin_if_refresh(&self) {
        if self.context.is_refresh() && self.request.is_cacheable() {
            if let Some(cluster) = &self.backend.cluster {
                Box::pin(cluster.catch_up_with_versions()).await;
            }
            self.refresh.get_or_init(|| self.backend.clock.next_version());
        }
    }

    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    pub(super) fn now(&self) -> Moment {
        self.backend.clock.now()
    }

    pub(super) fn arrived(&self) -> Moment {
        self.progress.lock().arrived
    }

    /// From here on, only what is fresh now will do.
    pub(super) fn start_again(&self) {
        self.progress.lock().arrived = self.now();
    }

    /// The wait budget bounds the queue and the back-offs. Where a call may be a stream, one that is
    /// on the wire has only its own time limit.
    pub(super) async fn within_deadline(
        &self,
        work: impl Future<Output = Result<Answer, Problem>>,
    ) -> Result<Answer, Problem> {
        let (upstream, mut work, mut deadline) =
            (&self.backend.upstream, std::pin::pin!(work), self.deadline);
        loop {
            match tokio::time::timeout_at(deadline, &mut work).await {
                Ok(result) => return result,
                Err(_) if upstream.link.has_streams && self.is_on_the_wire() => {
                    deadline = Instant::now() + Duration::from_secs(1)
                }
                Err(_) => {
                    return Err(Problem::out_of_time(upstream.retry.wait_budget, self.fate()));
                }
            }
        }
    }

    /// What becomes of this request's calls if it gives up now.
    fn fate(&self) -> &'static str {
        let progress = self.progress.lock();
        let calls = || progress.started.iter().chain(&progress.joined);
        if calls().any(|call| call.sent().is_some() && call.terms.grace.is_none()) {
            "a call already sent goes on and fills the cache, so ask again"
        } else if calls().any(|call| call.has_been_sent()) {
            "a call was sent, and may have been carried out"
        } else {
            "no call was sent, since it was still waiting its turn; send fewer at once, or ask again"
        }
    }

    /// The most that the consumer's guards would let this request spend now.
    pub(super) fn allowance(&self) -> Option<i64> {
        let caller = &self.context.caller;
        caller.account.with_ledger(|ledger| {
            guard::allowance(&caller.consumer, &self.settings.consumers, ledger, self.now())
        })
    }

    /// Makes sure that the request holds this much body memory, in place of what it held before.
    pub(super) async fn reserve_memory(&self, bytes: usize) -> Arc<Lease> {
        let held = self.progress.lock().memory.clone();
        if let Some(held) = held.as_ref().filter(|held| held.bytes() >= bytes) {
            return held.clone();
        }
        let holds_parts =
            held.is_some_and(|held| held.bytes() > UNCOUNTED && !held.is_for_assembly());
        let memory = &self.backend.memory;
        let lease = Arc::new(match memory.try_reserve(bytes) {
            Some(lease) => lease,
            // The parts stay in memory during the wait, so they must stay counted.
            None if holds_parts => memory.reserve_assembly(bytes).await,
            None => {
                // Waiting while holding memory could deadlock.
                self.hold_memory(None);
                memory.reserve(bytes).await
            }
        });
        self.hold_memory(Some(lease.clone()));
        lease
    }

    pub(super) fn hold_memory(&self, lease: Option<Arc<Lease>>) {
        self.progress.lock().memory = lease;
    }

    pub(super) fn fallback_deadline(&self, extra: Duration) -> Instant {
        self.deadline.max(Instant::now()) + extra
    }

    fn is_on_the_wire(&self) -> bool {
        let progress = self.progress.lock();
        progress.started.last().or(progress.joined.last()).is_some_and(|call| call.sent().is_some())
    }

    /// Passes each sub-request through the consumer's guards, and sets its credits aside.
    pub(super) fn reserve(
        &self,
        sub_requests: Vec<SubRequest>,
        is_partial: bool,
    ) -> Result<Vec<ReservedCall>, Problem> {
        if self.context.directives.only_if_cached {
            return Err(Problem::not_cached());
        }
        let (account, consumer, now) =
            (&self.context.caller.account, &self.context.caller.consumer, self.now());
        account.permits.set_shared(self.settings.consumers.has_others_than(consumer, now));
        let mut unreserved: i64 = sub_requests.iter().map(|it| it.terms.estimate).sum();
        let reserve = |sub_request: SubRequest| {
            let check = |ledger: &mut _| {
                guard::check(consumer, &self.settings.consumers, ledger, unreserved, now)
            };
            let reservation =
                account.reserve(&consumer.lane.name, sub_request.terms.estimate, check)?;
            unreserved -= sub_request.terms.estimate;
            let (waiters, waiter) = Waiters::new(&consumer.lane, self.deadline);
            let payer =
                consumer.payer(self.request.endpoint(), account.balance(now).map(|it| it.limit));
            let call =
                Arc::new(Call::new(account.clone(), payer, waiters, sub_request.terms.clone()));
            Ok(ReservedCall { call, reservation, waiter, sub_request })
        };
        let reserved: Vec<_> =
            sub_requests.into_iter().map(reserve).collect::<Result<_, Problem>>()?;
        let mut progress = self.progress.lock();
        progress.started.extend(reserved.iter().map(|it| it.call.clone()));
        progress.is_partial |= is_partial;
        Ok(reserved)
    }

    pub(super) fn join(&self, flight: &SharedFetch) -> Wait {
        self.progress.lock().joined.push(flight.call.clone());
        Wait::Joined(
            flight.clone(),
            flight.call.waiters.join(&self.context.caller.consumer.lane, self.deadline),
        )
    }

    pub(super) fn note_in_flight(&self, call: &Call) {
        let silence = call.sent().map(|sent| self.now().since(sent)).unwrap_or_default();
        let mut progress = self.progress.lock();
        progress.longest_silence = progress.longest_silence.max(silence);
    }

    pub(super) fn note_joined_a_replica(&self) {
        self.progress.lock().has_joined_a_replica = true;
    }

    /// `None` if the fetch was another request's, and failed for a reason that need not be this one's.
    pub(super) async fn wait(
        &self,
        flight: &SharedFetch,
        is_own: bool,
    ) -> Result<Option<(Received, Arc<Lease>)>, Problem> {
        let result = tokio::select! {
            biased;
            result = flight.result() => result,
            never = self.signal_fallback(&flight.call) => never,
        };
        let is_same_request = is_own || *flight.about.started_for == *self.request.key();
        match result {
            // A stream holds its permit for as long as it is kept, and only its own request can read it.
            Ok((fetched, lease)) if !is_own && fetched.stream.is_some() => {
                Ok(Some((Received { fetched: Arc::default(), is_own }, lease)))
            }
            Ok((fetched, lease)) => {
                self.progress.lock().fetched.extend(self.refresh.get().map(|_| fetched.clone()));
                Ok(Some((Received { fetched, is_own }, lease)))
            }
            Err(fault) if fault.is_personal() && !is_own => Ok(None),
            Err(Fault::TooLarge { .. } | Fault::Cut { .. } | Fault::Unanswered { .. })
                if !is_same_request =>
            {
                Ok(None)
            }
            Err(fault) => Err(self.problem(&fault, &flight.call)),
        }
    }

    /// Signals once the call is failing or hanging, and then waits for ever.
    async fn signal_fallback<T>(&self, call: &Call) -> T {
        // A caller who finds a call already hanging does not sit through the whole wait again.
        let silence = self.progress.lock().longest_silence;
        let patience = HANGING.saturating_sub(silence).max(MIN_WAIT_BEFORE_FALLBACK);
        let failing = async {
            // A rate-limit reset that fits the wait budget is worth waiting for.
            if call.setback().await == Some(Cause::Reset) {
                return std::future::pending().await;
            }
            tokio::time::sleep(ONE_RETRY).await;
        };
        tokio::select! {
            () = failing => {}
            () = call.hanging(patience) => {}
        }
        self.try_fallback.notify_one();
        std::future::pending().await
    }

    fn problem(&self, fault: &Fault, call: &Call) -> Problem {
        let problem = Problem::of_fault(fault, self.context.caller.consumer.name(), self.now());
        match fault {
            Fault::Abandoned if self.context.has_body => Problem::request(
                StatusCode::BAD_REQUEST,
                "the request's body was cut short or stalled; send it again",
            ),
            Fault::Network { sent: true, .. } | Fault::Cut { .. }
                if call.terms.replay == Replay::OnlyIfRefused =>
            {
                let message = format!(
                    "no whole answer came ({fault}), but the request may have been carried out; check before you send it again"
                );
                Problem { message, ..problem }
            }
            _ => problem,
        }
    }

    pub(super) fn calls_for_fallback(&self, result: &Result<Answer, Problem>) -> bool {
        let directives = self.context.directives;
        match result {
            Ok(answer) => answer.fetched().is_some_and(|fetched| fetched.is_failure),
            Err(problem) => {
                problem.is_outage || (directives.only_if_cached && directives.max_stale.is_some())
            }
        }
    }

    /// If this was a refresh and it brought something to store: its version, and its responses.
    pub(super) fn refreshed(&self, answer: &Answer) -> Option<(Version, Vec<Arc<Fetched>>)> {
        let is_new = matches!(answer.origin, Origin::Cache | Origin::Upstream(_))
            && !answer.fetched().is_some_and(|it| it.writes.is_empty());
        let fetched = std::mem::take(&mut self.progress.lock().fetched);
        Some((self.refresh.get().copied().filter(|_| is_new)?, fetched))
    }

    /// What this request was billed.
    pub(super) fn cost(&self) -> i64 {
        self.progress.lock().started.iter().map(|call| call.cost()).sum()
    }

    pub(super) fn outcome(&self, answer: &Answer) -> Outcome {
        let progress = self.progress.lock();
        let has_joined = !progress.joined.is_empty() || progress.has_joined_a_replica;
        match &answer.origin {
            Origin::Stale | Origin::StaleWhileRevalidate => Outcome::Stale,
            Origin::Provider => Outcome::Fallback,
            _ if !self.request.is_cacheable() => Outcome::Bypass,
            _ if progress.started.is_empty() && has_joined => Outcome::Collapsed,
            _ if progress.started.is_empty() => Outcome::Hit,
            Origin::Cache if has_joined => Outcome::Partial,
            _ if progress.is_partial => Outcome::Partial,
            _ => Outcome::Miss,
        }
    }
}
