//! One plan being carried out: what memory, the disk, Redis and the in-flight map have for its keys,
//! and what the fetches that it has waited for have brought.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use futures_util::future::join_all;

use super::backend::{FetchResult, FlightInfo, SharedFetch};
use super::balance;
use super::replicas::ReplicaView;
use super::transaction::{HANGING, Transaction, Wait};
use crate::api::{Days, Entry, Fetch, Found, Joinable, Lookup, PlanState};
use crate::body_memory::{Lease, UNCOUNTED};
use crate::clock::Moment;
use crate::cluster::{Claim, RemoteFetch};
use crate::problem::Problem;
use crate::upstream::in_flight::LockedInFlight;

/// Assembling an answer takes this many times the size of its entries, those included.
pub const COPIES_TO_ASSEMBLE: usize = 4;

/// One plan's keys, and all that has been learnt of them.
pub struct PlanRun<'a> {
    transaction: &'a Transaction,
    state: PlanState,
    /// Entries once seen. They serve this request even if memory drops them while it waits.
    held: HashMap<Arc<str>, Entry>,
    /// What each [`Joinable::id`] stands for.
    candidates: Vec<Candidate>,
    replicas: ReplicaView,
    /// A request joins only once, so that a run of unsuitable fetches cannot hold it for ever.
    may_join_here: bool,
    may_join_replicas: bool,
    has_prepared: bool,
}

enum Candidate {
    Here(SharedFetch),
    Remote(RemoteFetch, Vec<Arc<str>>),
}

impl<'a> PlanRun<'a> {
    /// Reads the disk and Redis, if the plan wants that.
    pub async fn begin(
        transaction: &'a Transaction,
        Lookup { keys, on_disk, in_redis }: Lookup<'_>,
    ) -> Self {
        let (backend, mut replicas) = (&transaction.backend, ReplicaView::default());
        // A replica that has just started first learns what was invalidated while it was down.
        if on_disk && backend.cluster.is_some() {
            transaction.context.caller.account.has_lease.wait().await;
        }
        let loaded = if on_disk { load(transaction, keys).await } else { Vec::new() };
        if in_redis {
            replicas.pull(backend, keys).await;
        }
        let found =
            keys.iter().map(|key| Found { key: key.clone(), entry: None, joinable: Vec::new() });
        let (arrived, may_join) =
            (transaction.arrived(), !transaction.context.directives.only_if_cached);
        Self {
            transaction,
            state: PlanState {
                found: found.collect(),
                received: Vec::new(),
                round: 0,
                arrived,
                allowance: None,
                resumed: None,
                now: arrived,
            },
            held: loaded.into_iter().collect(),
            candidates: Vec::new(),
            replicas,
            may_join_here: may_join,
            may_join_replicas: may_join,
            has_prepared: false,
        }
    }

    /// Reads memory and the in-flight map.
    pub fn look_up(
        &mut self,
        in_flight: &LockedInFlight<'_, FlightInfo, FetchResult>,
    ) -> &PlanState {
        self.candidates.clear();
        let mut found = std::mem::take(&mut self.state.found);
        // A fetch that is out of date for one key is joined for none, since it would bring them all.
        let flights = found
            .iter()
            .flat_map(|it| in_flight.get(&it.key).iter().map(move |flight| (flight, &it.key)));
        let outdated = flights.filter(|(flight, key)| !self.is_joinable(flight, key));
        let outdated: HashSet<_> = outdated.map(|(flight, _)| Arc::as_ptr(flight)).collect();
        for Found { key, entry, joinable } in &mut found {
            *entry = self.entry(key);
            joinable.clear();
            if let Some(remote) = self
                .replicas
                .remote_fetches
                .get(key)
                .filter(|remote| self.may_join_replicas && self.is_within_max_age(remote.sent))
                .copied()
            {
                joinable.push(self.offer_remote(remote, key));
            }
            for flight in in_flight.get(key) {
                self.transaction.note_in_flight(&flight.call);
                if self.may_join_here && !outdated.contains(&Arc::as_ptr(flight)) {
                    joinable.push(self.offer(flight));
                }
            }
        }
        self.state.allowance = self.transaction.allowance();
        (self.state.found, self.state.now) = (found, self.transaction.now());
        &self.state
    }

    fn entry(&mut self, key: &Arc<str>) -> Option<Entry> {
        let cache = &self.transaction.backend.cache;
        let fetched = match (cache.get(key), self.held.get(key)) {
            (Some(present), Some(held)) if !present.is_same_as(held) => {
                Some(present.merged_with(held))
            }
            (present, held) => present.or_else(|| held.cloned()),
        };
        self.held.extend(fetched.clone().map(|entry| (key.clone(), entry)));
        // On equal versions the fetched entry is preferred.
        cache.get_derived(key).into_iter().chain(fetched).max_by_key(|entry| entry.newest)
    }

    /// Whether its response could be served to a request that arrives now. The plan judges its age.
    fn is_joinable(&self, flight: &SharedFetch, key: &str) -> bool {
        let (backend, call) = (&self.transaction.backend, &flight.call);
        let Some((sent, version)) = call.sent().zip(call.version()) else { return true };
        // A call that has outlasted its timeout was sent before the machine slept. A hung call is not
        // joined while the breaker is open, since only a new call can test the upstream.
        let is_barred = call.terms.is_quick && backend.upstream.barred_until(call).is_some();
        let longest = if is_barred { HANGING } else { backend.upstream.link.timeout };
        // In a series, a newer write may be for other days.
        let is_superseded = flight.about.days.is_none()
            && flight.about.watch.state(key).is_some_and(|state| state.newest() > version);
        self.is_within_max_age(sent)
            && self.transaction.now().since(sent) < longest
            && !is_superseded
            && !backend.cache.is_overtaken(&flight.about.watch, key, version)
    }

    fn is_within_max_age(&self, sent: Moment) -> bool {
        self.transaction.now().since(sent) < self.transaction.context.directives.age_limit()
    }

    fn offer(&mut self, flight: &SharedFetch) -> Joinable {
        let known = self
            .candidates
            .iter()
            .rposition(|it| matches!(it, Candidate::Here(known) if Arc::ptr_eq(known, flight)));
        let id = known.unwrap_or_else(|| self.add(Candidate::Here(flight.clone())));
        Joinable {
            id,
            sent: flight.call.sent(),
            is_expensive: flight.about.is_expensive,
            days: flight.about.days,
        }
    }

    fn offer_remote(&mut self, remote: RemoteFetch, key: &Arc<str>) -> Joinable {
        let known = self
            .candidates
            .iter()
            .rposition(|it| matches!(it, Candidate::Remote(known, _) if *known == remote));
        let id = known.unwrap_or_else(|| self.add(Candidate::Remote(remote, Vec::new())));
        if let Candidate::Remote(_, keys) = &mut self.candidates[id] {
            keys.push(key.clone());
        }
        let days = remote.days.map(|(first, last)| Days { first, last });
        Joinable { id, sent: Some(remote.sent), is_expensive: remote.is_expensive, days }
    }

    fn add(&mut self, candidate: Candidate) -> usize {
        self.candidates.push(candidate);
        self.candidates.len() - 1
    }

    /// Whether something must be asked before these sub-requests are sent.
    pub fn must_prepare(&self, fetch: &Fetch) -> bool {
        let costs_credits = fetch.start.iter().any(|it| it.terms.estimate > 0);
        (costs_credits
            && !self.has_prepared
            && balance::is_needed(self.transaction, fetch.is_costly()))
            || (self.uses_replicas() && self.replicas.must_ask(&fetch.start))
    }

    pub async fn ask_replicas(&mut self, fetch: Fetch) {
        self.has_prepared = true;
        if self.uses_replicas() {
            self.replicas.claim(&self.transaction.backend, fetch.start).await;
        }
    }

    fn uses_replicas(&self) -> bool {
        self.transaction.backend.cluster.is_some()
            && !self.transaction.context.directives.age_limit().is_zero()
    }

    pub fn is_first_round(&self) -> bool {
        self.state.round == 0
    }

    pub fn take_claims(&mut self, keys: &[Arc<str>]) -> Vec<Claim> {
        keys.iter().filter_map(|key| self.replicas.claims.remove(key)).collect()
    }

    pub fn join(&self, id: usize) -> Option<Wait> {
        Some(match self.candidates.get(id)? {
            Candidate::Here(flight) => self.transaction.join(flight),
            Candidate::Remote(remote, keys) => Wait::Remote(*remote, keys.clone()),
        })
    }

    /// Waits for every fetch of this round, and keeps what they bring for the plan's next step.
    pub async fn wait_for(&mut self, waits: Vec<Wait>) -> Result<(), Problem> {
        // This releases the claims on keys that are not being fetched after all.
        self.replicas = ReplicaView::default();
        let (transaction, is_only_one) = (self.transaction, waits.len() == 1);
        // No memory is held that a fetch could be waiting for. The entries are read again afterwards
        // if there is none to spare for them.
        self.candidates.clear();
        self.state.found.iter_mut().for_each(|found| found.entry = None);
        transaction.hold_memory(None);
        let (spare, weight) = (Lease::default(), self.held.values().map(Entry::weight).sum());
        let keeps_entries =
            weight <= UNCOUNTED || transaction.backend.memory.try_grow(&spare, weight);
        if !keeps_entries {
            self.held.clear();
        }
        let wait = async |wait: Wait| {
            let result = match &wait {
                Wait::Own(flight, _waiter) => transaction.wait(flight, true).await,
                Wait::Joined(flight, _waiter) => transaction.wait(flight, false).await,
                Wait::Remote(remote, keys) => {
                    return (true, Ok(super::replicas::wait(transaction, *remote, keys).await));
                }
            };
            let keep_memory = |(received, lease)| {
                transaction.hold_memory(is_only_one.then_some(lease));
                received
            };
            (false, result.map(|result| result.map(keep_memory)))
        };
        let results = join_all(waits.into_iter().map(wait)).await;
        drop(spare);
        if !keeps_entries {
            let keys = Vec::from_iter(self.state.found.iter().map(|found| found.key.clone()));
            self.held.extend(load(transaction, &keys).await);
        }
        let mut has_received = false;
        for (is_remote, result) in results {
            let received = result?;
            match (is_remote, &received) {
                (true, _) => self.may_join_replicas = false,
                (false, Some(_)) => (self.may_join_here, self.may_join_replicas) = (false, false),
                // It failed for a reason of its own request's, so another fetch is still worth joining.
                (false, None) => {}
            }
            has_received |= received.is_some();
            self.state.received.extend(received);
        }
        if has_received {
            self.state.round += 1;
            self.state.resumed.get_or_insert(transaction.now());
        }
        Ok(())
    }
}

/// Reads the disk, with memory reserved for the entries and for assembling an answer from them.
async fn load(transaction: &Transaction, keys: &[Arc<str>]) -> Vec<(Arc<str>, Entry)> {
    let (backend, memory) = (&transaction.backend, transaction.backend.memory.clone());
    let group_of = |key: &str| backend.group_of(key);
    let if_free = move |bytes| memory.try_reserve(bytes * COPIES_TO_ASSEMBLE);
    match backend.cache.load(keys, group_of, if_free).await {
        Ok((entries, lease)) => {
            lease
                .filter(|_| !entries.is_empty())
                .into_iter()
                .for_each(|lease| transaction.hold_memory(Some(Arc::new(lease))));
            entries
        }
        Err(bytes) => {
            transaction.reserve_memory(bytes * COPIES_TO_ASSEMBLE).await;
            backend.cache.load(keys, group_of, |_| Some(())).await.unwrap_or_default().0
        }
    }
}
