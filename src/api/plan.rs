//! How an API tells the pipeline what to do after a miss.
//!
//! A [`Plan`] names some cache keys. The pipeline looks them up and asks the plan for its next
//! [`Step`]. If that is a fetch, the pipeline carries it out, stores what it brings, and asks again.
//!
//! A response goes to its handler as a [`Delivery`] and comes out as [`Fetched`]. Each plan that
//! waited for it has it as [`Received`], and makes an [`Answer`] of it.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::{HeaderMap, Method, StatusCode};
use parking_lot::Mutex;

use super::{Entry, Group, Keep, StoredResponse, Value, Write};
use crate::clock::Moment;
use crate::upstream::{Call, Terms, Upstream, UpstreamResponse};
use crate::version::Version;

/// One way to answer a request.
pub trait Plan: Send + Sync {
    fn lookup(&self) -> Lookup<'_>;

    /// The pipeline may discard a step and ask again, so this depends on `state` alone.
    fn next(&self, state: &PlanState) -> Step;
}

/// The keys that a plan needs, and where to look for those that memory lacks.
pub struct Lookup<'a> {
    pub keys: &'a [Arc<str>],
    pub on_disk: bool,
    /// Redis is asked in any case about the keys of a sub-request that is about to be sent.
    pub in_redis: bool,
}

/// All that the pipeline knows about a plan's keys.
pub struct PlanState {
    /// One for each key, in the plan's order.
    pub found: Vec<Found>,
    /// What the fetches of this plan have brought so far.
    pub received: Vec<Received>,
    /// How many times the plan has waited for fetches.
    pub round: usize,
    /// An entry serves the request if it was fresh at this time, however long the request then waits.
    pub arrived: Moment,
    /// The most that the consumer's guards would let it spend now. `None` if it has none.
    pub allowance: Option<i64>,
    /// When the first round ended.
    pub resumed: Option<Moment>,
    pub now: Moment,
}

#[derive(Clone)]
pub struct Found {
    pub key: Arc<str>,
    /// However old.
    pub entry: Option<Entry>,

    pub joinable: Vec<Joinable>,
}

/// A fetch in flight that will write to a key, on this replica or another.
#[derive(Clone, Copy)]
pub struct Joinable {
    pub id: usize,
    /// `None` while it is queued.
    pub sent: Option<Moment>,
    pub is_expensive: bool,
    /// The part of a series that it brings. `None` is all of the key.
    pub days: Option<Days>,
}

pub struct Received {
    pub fetched: Arc<Fetched>,
    /// This request started the fetch, and did not merely join it.
    pub is_own: bool,
}

/// A range of days, counted from 1970. Both ends are included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Days {
    pub first: i32,
    pub last: i32,
}

pub enum Step {
    Fetch(Fetch),
    /// Work on about this many bytes, which the pipeline moves off the I/O thread if it is heavy.
    Assemble {
        bytes: usize,
        work: Box<dyn FnOnce() -> Decision + Send>,
    },
    AskProviders(BoxFuture<'static, Decision>),
    Done(Decision),
}

pub enum Decision {
    Answer(Answer),
    Replan(Box<dyn Plan>),
    /// Only a fallback plan ends this way.
    NoAnswer,
}

#[derive(Default)]
pub struct Fetch {
    /// The ids of fetches in flight to wait for.
    pub join: Vec<usize>,
    pub start: Vec<SubRequest>,
    /// Some of the answer is stored already.
    pub is_partial: bool,
}

/// One call to the upstream.
pub struct SubRequest {
    pub method: Method,
    pub headers: HeaderMap,
    pub terms: Terms,
    /// How it is listed among the most expensive requests.
    pub label: String,
    /// Every key that its response may write to.
    pub keys: Vec<Arc<str>>,
    pub days: Option<Days>,
    pub is_joinable: bool,
    /// False if its keys may hold a secret, and so must stay out of Redis.
    pub is_shared_with_replicas: bool,
    /// It may cost so much that a late answer is better than a second call.
    pub is_expensive: bool,
    /// An index that is to list its key from now on, so that narrower requests can join it.
    pub index_to_update: Option<(Arc<str>, Keep)>,
    /// The group that is invalidated if the upstream may have carried the request out.
    pub changes: Option<Group>,
    /// Validates the response, and says what to store.
    pub handler: Box<dyn FnOnce(Delivery<'_>) -> Fetched + Send>,
}

/// What a response handler works on.
pub struct Delivery<'a> {
    pub response: UpstreamResponse,
    pub call: &'a Call,
    /// For the log of failures and the status page. A handler sends nothing.
    pub upstream: &'a Upstream,
    /// What memory holds under a key, before this response is stored.
    pub stored: &'a dyn Fn(&str) -> Option<Entry>,
    pub now: Moment,
}

/// An upstream response, validated once for all the requests that waited for it.
#[derive(Default)]
pub struct Fetched {
    pub response: Arc<StoredResponse>,
    /// The body, if it is still arriving. Only the request that started the fetch may take it.
    pub stream: Option<Mutex<Option<reqwest::Body>>>,
    /// It differs from the response's status after a 304.
    pub upstream_status: StatusCode,
    pub version: Version,
    /// The key of the request that `response` is the whole answer to.
    pub answers: Option<Arc<str>>,
    /// The upstream is failing or refusing, so a fallback is better than this response.
    pub is_failure: bool,
    pub writes: Vec<Write>,
    /// The keys whose writes the cache turned away as out of date.
    pub refused: Vec<Arc<str>>,
    /// Groups that are invalidated together with [`SubRequest::changes`].
    pub also_changed: Vec<Group>,
}

pub struct Answer {
    pub response: Arc<StoredResponse>,
    pub origin: Origin,
    /// What to keep, so that the next such request need not be assembled again.
    pub derived: Vec<Derived>,
}

pub enum Origin {
    /// Fresh stored data, or an answer assembled from several responses.
    Cache,
    /// The response of one upstream call, as it came.
    Upstream(Arc<Fetched>),
    Stale,
    /// Stale, and to be fetched again in the background.
    StaleWhileRevalidate,
    Provider,
}

/// A value made from other entries. It is valid only while they are unchanged.
pub struct Derived {
    pub key: Arc<str>,
    pub value: Value,
    pub sources: Vec<(Arc<str>, Entry)>,
}

impl Days {
    pub fn one(day: i32) -> Self {
        Self { first: day, last: day }
    }

    pub fn contains(self, day: i32) -> bool {
        (self.first..=self.last).contains(&day)
    }
}

impl Fetch {
    /// About how much of a series arrives in several responses, of which the first wait for the last.
    pub fn bytes_in_parts(&self) -> usize {
        const BYTES_PER_CREDIT: usize = 64 * 1024;
        let series = self.start.iter().filter(|it| it.days.is_some());
        let credits: i64 = series.map(|it| it.terms.estimate).sum();
        if self.start.len() + self.join.len() > 1 { credits as usize * BYTES_PER_CREDIT } else { 0 }
    }

    pub fn is_costly(&self) -> bool {
        self.start.iter().any(|it| it.terms.is_costly())
    }
}

impl PlanState {
    /// The fetched response that is the whole answer to the request with this key.
    pub fn answer_to(&self, key: &str) -> Option<&Arc<Fetched>> {
        let mut all = self.received.iter().map(|received| &received.fetched);
        all.find(|fetched| fetched.answers.as_deref() == Some(key))
    }
}

impl Found {
    pub fn response(&self) -> Option<&Arc<StoredResponse>> {
        self.entry.as_ref()?.response()
    }

    /// For [`Derived::sources`].
    pub fn as_source(&self) -> Option<(Arc<str>, Entry)> {
        Some((self.key.clone(), self.entry.clone()?))
    }
}

impl Fetched {
    pub fn written_to(&self, key: &str) -> Option<&Entry> {
        self.writes.iter().find(|write| *write.key == *key).map(|write| &write.entry)
    }
}

impl Answer {
    pub fn new(response: Arc<StoredResponse>, origin: Origin) -> Self {
        Self { response, origin, derived: Vec::new() }
    }

    pub fn from_upstream(fetched: &Arc<Fetched>) -> Self {
        Self::new(fetched.response.clone(), Origin::Upstream(fetched.clone()))
    }

    pub fn fetched(&self) -> Option<&Arc<Fetched>> {
        if let Origin::Upstream(fetched) = &self.origin { Some(fetched) } else { None }
    }
}

impl Step {
    pub fn answer(answer: Answer) -> Self {
        Self::Done(Decision::Answer(answer))
    }

    pub fn replan(plan: Box<dyn Plan>) -> Self {
        Self::Done(Decision::Replan(plan))
    }

    pub fn join(id: usize) -> Self {
        Self::Fetch(Fetch { join: vec![id], ..Fetch::default() })
    }

    pub fn start(sub_request: SubRequest) -> Self {
        Self::Fetch(Fetch { start: vec![sub_request], ..Fetch::default() })
    }
}
