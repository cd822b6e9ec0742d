//! The way of every request, whatever its API:
//!
//! parse > look up > plan > join or fetch > validate and store > assemble > fall back > respond
//!
//! A plan may skip steps, or go round the middle ones more than once. This file has the order of
//! the steps and their I/O. Each decision comes from the request's
//! [`Api`](crate::api::Api).

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response};

use super::backend::{Backend, FetchResult, FlightInfo, Settings};
use super::plan_run::{COPIES_TO_ASSEMBLE, PlanRun};
use super::transaction::{ReservedCall, Transaction, Wait};
use super::{balance, respond};
use crate::api::{
    Answer, ApiRequest, Decision, Delivery, Entry, Fetch, Fetched, Group, Keep, Origin, Plan,
    RequestContext, Step, SubRequest,
};
use crate::body_memory::Lease;
use crate::budget::CHEAP;
use crate::cache::{Invalidation, Watch};
use crate::clock::Stopwatch;
use crate::cluster::Claim;
use crate::idle_timeout::Progress;
use crate::offload::off_thread_if_heavy;
use crate::problem::Problem;
use crate::upstream::{Call, Fault, Message, Reservation};

/// How far past its wait budget a request may go to find a fallback.
const FALLBACK_TIME: Duration = Duration::from_secs(3);
/// A write whose response never came may still take effect, so its path is invalidated again after this.
const LATE_EFFECT: Duration = Duration::from_secs(10);
/// Storing one entry takes about as long as reading this many bytes.
const BYTES_PER_KEY: usize = 300;

pub enum HitOrMiss {
    Hit(Response<Bytes>),
    /// Memory has no answer. [`answer`] goes on from here.
    Miss(Box<Transaction>),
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

/// Parses a request, and answers it at once if memory can. It never waits.
pub fn begin(
    backend: &Arc<Backend>,
    settings: &Arc<Settings>,
    context: RequestContext,
) -> HitOrMiss {
    let (context, cache, now) = (Arc::new(context), &backend.cache, backend.clock.now());
    let request = settings.api.clone().parse(context.clone());
    context.caller.consumer.note_request(now);
    let stored = cache.get(request.key());
    balance::pace(settings, &context, &*request, stored.as_ref(), now);

    // Any fresh answer will do here, so a derived one is looked for only if the fetched one is not.
    let hit = |entry: Entry| {
        let answer = request.hit(&entry, now)?;
        let body = respond::body_at_once(&backend.memory, &*request, &answer)?;
        Some((answer, body))
    };
    let Some((answer, body)) =
        stored.and_then(hit).or_else(|| hit(cache.get_derived(request.key())?))
    else {
        return HitOrMiss::Miss(Box::new(Transaction::new(backend, settings, context, request)));
    };
    if matches!(answer.origin, Origin::StaleWhileRevalidate) {
        revalidate_in_background(backend, settings, &context, &*request);
    }
    HitOrMiss::Hit(respond::hit(settings, &context, &*request, &answer, body, now))
}

/// Answers a request after a miss.
pub async fn answer(transaction: &Transaction, upload: Upload) -> Response<Content> {
    // A caller with a fallback need not sit through every retry of a failing upstream.
    let early_fallback = async {
        transaction.try_fallback.notified().await;
        match fall_back(transaction).await {
            Some(answer) => answer,
            None => std::future::pending().await,
        }
    };
    let mut result = tokio::select! {
        biased;
        result = transaction.within_deadline(resolve(transaction, upload)) => result,
        answer = early_fallback => Ok(answer),
    };
    if transaction.calls_for_fallback(&result) {
        let fallback = tokio::time::timeout_at(
            transaction.fallback_deadline(FALLBACK_TIME),
            fall_back(transaction),
        );
        result = fallback.await.ok().flatten().map_or(result, Ok);
    }
    if let Ok(answer) = &result {
        complete_refresh(transaction, answer).await;
    }
    balance::probe_if_stuck(transaction);
    respond::miss(transaction, result).await
}

/// Runs the request's plan, and runs it again if its answer went out of date while the machine slept.
async fn resolve(transaction: &Transaction, mut upload: Upload) -> Result<Answer, Problem> {
    transaction.begin_if_refresh().await;
    loop {
        let (request, began) = (&transaction.request, Stopwatch::start(&transaction.backend.clock));
        let answer = run(transaction, request.clone().plan(transaction.now()), &mut upload).await?;
        let answer =
            answer.ok_or_else(|| Problem::internal("no plan answered the request".to_owned()))?;
        let is_data = request.is_cacheable() && answer.response.status.is_success();
        if !is_data
            || !began.has_slept(transaction.now())
            || request.is_fresh(&answer.response, transaction.now())
        {
            return Ok(answer);
        }
        if transaction.cost() > CHEAP {
            return Err(Problem::slept());
        }
        transaction.start_again();
    }
}

/// Stale data, or another provider's. It never calls the upstream.
async fn fall_back(transaction: &Transaction) -> Option<Answer> {
    let plan = transaction.request.clone().fallback_plan(transaction.now())?;
    // Boxed, so that the thousands who may be waiting do not each hold room for it.
    Box::pin(run(transaction, plan, &mut Upload::default())).await.ok()?
}

/// Carries out a plan, and each plan that it hands over to.
async fn run(
    transaction: &Transaction,
    mut plan: Box<dyn Plan>,
    upload: &mut Upload,
) -> Result<Option<Answer>, Problem> {
    let mut parts_memory = None;
    loop {
        let mut plan_run = PlanRun::begin(transaction, plan.lookup()).await;
        let decision = loop {
            match next_step(transaction, &*plan, &mut plan_run, &mut parts_memory, upload)? {
                // Either may make the fetch needless, so it is not sent: the plan is asked again.
                Next::Prepare(fetch) => {
                    balance::learn(transaction, fetch.is_costly()).await;
                    plan_run.ask_replicas(fetch).await;
                }
                Next::ReserveParts(bytes) => {
                    // What was read from the disk is let go meanwhile, and read again.
                    drop(plan_run);
                    transaction.hold_memory(None);
                    parts_memory = Some(transaction.backend.memory.reserve_parts(bytes).await);
                    plan_run = PlanRun::begin(transaction, plan.lookup()).await;
                }
                Next::Wait(waits) => plan_run.wait_for(waits).await?,
                Next::Assemble(bytes, work) => {
                    // The work goes on if the caller leaves, so it keeps the memory too.
                    let lease = transaction.reserve_memory(bytes * (COPIES_TO_ASSEMBLE - 1)).await;
                    break off_thread_if_heavy(bytes, move || (work(), lease).0).await;
                }
                Next::AskProviders(asking) => break asking.await,
                Next::Done(decision) => break decision,
            }
        };
        match decision {
            Decision::Replan(next) => plan = next,
            Decision::NoAnswer => return Ok(None),
            Decision::Answer(mut answer) => {
                answer
                    .derived
                    .drain(..)
                    .for_each(|derived| transaction.backend.cache.store_derived(derived));
                return Ok(Some(answer));
            }
        }
    }
}

/// A plan's [`Step`], once its fetches have been joined or started.
enum Next {
    ReserveParts(usize),
    /// The balance or the other replicas must be asked before this can be sent.
    Prepare(Fetch),
    Wait(Vec<Wait>),
    Assemble(usize, Box<dyn FnOnce() -> Decision + Send>),
    AskProviders(futures_util::future::BoxFuture<'static, Decision>),
    Done(Decision),
}

/// Looks up, plans, and joins or starts fetches, all under the in-flight map's lock. So two
/// requests never both find the same data missing.
fn next_step(
    transaction: &Transaction,
    plan: &dyn Plan,
    plan_run: &mut PlanRun<'_>,
    parts_memory: &mut Option<Lease>,
    upload: &mut Upload,
) -> Result<Next, Problem> {
    let backend = &transaction.backend;
    let mut in_flight = backend.in_flight.lock();
    let fetch = match plan.next(plan_run.look_up(&in_flight)) {
        Step::Fetch(fetch) => fetch,
        Step::Assemble { bytes, work } => return Ok(Next::Assemble(bytes, work)),
        Step::AskProviders(asking) => return Ok(Next::AskProviders(asking)),
        Step::Done(decision) => return Ok(Next::Done(decision)),
    };
    if let (None, bytes @ 1..) = (&parts_memory, fetch.bytes_in_parts()) {
        *parts_memory = backend.memory.try_reserve_parts(bytes);
        // A later round cannot start again without losing what the earlier ones brought.
        if parts_memory.is_none() && plan_run.is_first_round() {
            return Ok(Next::ReserveParts(bytes));
        }
    }
    if plan_run.must_prepare(&fetch) {
        return Ok(Next::Prepare(fetch));
    }
    // All are reserved before any is started, so that a refusal costs nothing.
    let reserved = transaction.reserve(fetch.start, fetch.is_partial)?;
    let mut waits = Vec::from_iter(fetch.join.into_iter().filter_map(|id| plan_run.join(id)));
    for ReservedCall { call, reservation, waiter, sub_request } in reserved {
        let SubRequest { method, headers, keys, days, is_expensive, index_to_update, .. } =
            sub_request;
        let watch = Arc::new(
            backend.watch(keys.iter().chain(index_to_update.iter().map(|(index, _)| index))),
        );
        if let Some(((index, keep), key)) = index_to_update.zip(keys.first()) {
            // Listed before it is fetched, so that narrower requests can find this fetch and join it.
            backend.add_to_index(&watch, index, key, keep);
        }
        let Upload { body, progress } = std::mem::take(upload);
        let task = FetchTask {
            backend: backend.clone(),
            call: call.clone(),
            watch: watch.clone(),
            label: sub_request.label,
            merged_keys: if days.is_some() { keys.clone() } else { Vec::new() },
            changes: sub_request.changes,
            handler: sub_request.handler,
            _claims: plan_run.take_claims(&keys),
        };
        let work = task.fetch(Message { method, headers, body, upload: progress }, reservation);
        let info =
            FlightInfo { watch, started_for: transaction.request.key().into(), days, is_expensive };
        let joinable_keys = if sub_request.is_joinable { keys } else { Vec::new() };
        // This spawns the task.
        waits.push(Wait::Own(in_flight.start(joinable_keys, call, info, work), waiter));
    }
    Ok(Next::Wait(waits))
}

/// One upstream call. It runs in a task of its own, and serves every request that waits for it.
struct FetchTask {
    backend: Arc<Backend>,
    call: Arc<Call>,
    watch: Arc<Watch>,
    label: String,
    /// Segments that the response adds to, and so must be in memory first.
    merged_keys: Vec<Arc<str>>,
    changes: Option<Group>,
    handler: Box<dyn FnOnce(Delivery<'_>) -> Fetched + Send>,
    /// Released after the response has been shared.
    _claims: Vec<Claim>,
}

impl FetchTask {
    async fn fetch(self, message: Message, reservation: Reservation) -> Result<FetchResult, Fault> {
        let Self { backend, call, watch, label, merged_keys, changes, handler, _claims } = self;
        let shared_reservation = match &backend.cluster {
            Some(cluster) => cluster.reserve(&call).await?,
            None => None,
        };
        let result = backend.upstream.call(call.clone(), message).await;
        drop((reservation, shared_reservation));
        if call.cost() > 0 {
            backend.expensive.record(
                &call.payer.lane.name,
                &call.account.scrub(&label),
                call.cost(),
            );
        }

        // A try whose response was lost may have been carried out, whatever a later one says.
        // So may one that met a gateway's error.
        let is_refused =
            result.as_ref().is_ok_and(|it| matches!(it.status.as_u16(), 400..=501 | 503));
        let may_have_taken_effect =
            call.has_been_sent() && (call.had_failed_attempt() || !is_refused);
        let changed = changes.filter(|_| may_have_taken_effect);
        let invalidate = |backend: &Backend, group| {
            backend.invalidate(&Invalidation {
                group,
                version: backend.clock.next_version(),
                except: None,
            });
        };
        changed.into_iter().for_each(|group| invalidate(&backend, group));

        if let (Some(group), Err(_)) = (changed, &result) {
            let backend = backend.clone();
            tokio::spawn(async move {
                tokio::time::sleep(LATE_EFFECT).await;
                invalidate(&backend, group);
            });
        }

        let response = result?;
        let _ = backend.cache.load(&merged_keys, |key| backend.group_of(key), |_| Some(())).await;
        let lease = response.lease.clone();
        let bytes = response.body.len() + watch.key_count() * BYTES_PER_KEY;
        let validate_and_store = move || {
            let (upstream, now) = (&backend.upstream, backend.clock.now());
            let mut fetched = handler(Delivery {
                response,
                call: &call,
                upstream,
                stored: &|key| backend.cache.get(key),
                now,
            });
            let refused = fetched.writes.iter().filter(|write| !backend.store(&watch, write));
            fetched.refused = refused.map(|write| write.key.clone()).collect();
            fetched
                .also_changed
                .iter()
                .filter(|_| changed.is_some())
                .for_each(|group| invalidate(&backend, *group));
            lease.shrink_to(fetched.response.weight());
            backend.cache.hold_until_written(&lease);
            (Arc::new(fetched), lease)
        };
        Ok(off_thread_if_heavy(bytes, validate_and_store).await)
    }
}

/// Once a refresh has returned, no request may see older data: in another form, on the disk after a
/// crash, or on another replica.
async fn complete_refresh(transaction: &Transaction, answer: &Answer) {
    let Some((version, written)) = transaction.refreshed(answer) else { return };
    let (backend, request) = (&transaction.backend, &transaction.request);
    let groups = request.refreshed_groups(&answer.response, transaction.now());
    // A segment that the refresh has corrected, on the disk too, keeps its other days.
    let writes = || written.iter().flat_map(|fetched| &fetched.writes);
    let is_corrected =
        |key: &Arc<str>| written.iter().all(|fetched| !fetched.refused.contains(key));
    let segments =
        writes().filter(|write| write.entry.segment().is_some() && is_corrected(&write.key));
    let mut corrected: foldhash::HashMap<_, _> =
        segments.map(|write| (backend.group_of(&write.key), &write.key)).collect();
    for write in writes().filter(|write| write.keep != Keep::OnDisk) {
        corrected.remove(&backend.group_of(&write.key));
    }
    for &group in &groups {
        backend.invalidate(&Invalidation {
            group,
            version,
            except: corrected.get(&group).copied().cloned(),
        });
    }
    if let Some(cluster) = &backend.cluster {
        // The write has replaced the entry here, but not in the other replicas' memory.
        if groups.is_empty() {
            cluster.invalidate(backend.group_of(request.key()), version);
        }
        cluster.until_acknowledged().await;
    }
    if !groups.is_empty() {
        backend.cache.flush().await;
    }
}

fn revalidate_in_background(
    backend: &Arc<Backend>,
    settings: &Arc<Settings>,
    context: &RequestContext,
    request: &dyn ApiRequest,
) {
    if !backend.in_flight.lock().get(request.key()).is_empty() {
        return;
    }
    let context = Arc::new(RequestContext { method: Method::GET, ..context.clone() });
    let transaction =
        Transaction::new(backend, settings, context.clone(), settings.api.clone().parse(context));
    tokio::spawn(async move {
        drop(transaction.within_deadline(resolve(&transaction, Upload::default())).await)
    });
}
