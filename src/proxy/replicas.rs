//! The proxy's side of a cluster: what it asks of the other replicas, and what it does on their notices.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use http::StatusCode;

use super::Proxy;
use super::backend::Backend;
use super::transaction::Transaction;
use crate::api::{Fetched, Keep, Purge, Received, StoredResponse, SubRequest, Write};
use crate::cache::Invalidation;
use crate::cluster::{Claim, Cluster, Notice, RemoteFetch, Wanted};

const FIRST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(50);

/// What Redis has told one request in this round.
#[derive(Default)]
pub struct ReplicaView {
    pub remote_fetches: HashMap<Arc<str>, RemoteFetch>,
    pub claims: HashMap<Arc<str>, Claim>,
    /// Keys that Redis has nothing more to say about.
    settled: HashSet<Arc<str>>,
    /// The first time, Redis may send entries in place of a claim. The second time it must decide.
    times_asked: usize,
}

impl ReplicaView {
    /// Takes the other replicas' entries into the cache, and learns of their fetches.
    pub async fn pull(&mut self, backend: &Backend, keys: &[Arc<str>]) {
        self.consult(backend, keys.iter().map(|key| (key.clone(), None)).collect()).await;
    }

    pub fn must_ask(&self, sub_requests: &[SubRequest]) -> bool {
        self.times_asked < 2
            && sub_requests.iter().any(|it| self.unsettled_keys(it).next().is_some())
    }

    /// Like [`Self::pull`], and also claims each key that no replica has or is fetching.
    pub async fn claim(&mut self, backend: &Backend, sub_requests: Vec<SubRequest>) {
        let mut keys = Vec::new();
        for sub_request in sub_requests {
            let fetch = RemoteFetch {
                version: backend.clock.next_version(),
                sent: backend.clock.now(),
                is_expensive: sub_request.is_expensive,
                days: sub_request.days.map(|days| (days.first, days.last)),
            };
            keys.extend(self.unsettled_keys(&sub_request).map(|key| (key.clone(), Some(fetch))));
        }
        self.consult(backend, keys).await;
        self.times_asked += 1;
    }

    fn unsettled_keys<'a>(
        &'a self,
        sub_request: &'a SubRequest,
    ) -> impl Iterator<Item = &'a Arc<str>> {
        sub_request
            .keys
            .iter()
            .filter(|key| sub_request.is_shared_with_replicas && !self.settled.contains(*key))
    }

    async fn consult(&mut self, backend: &Backend, keys: Vec<(Arc<str>, Option<RemoteFetch>)>) {
        let Some(cluster) = &backend.cluster else { return };
        let want = |(key, claim_for): (Arc<str>, _)| Wanted {
            group: backend.group_of(&key),
            held: backend.cache.get(&key),
            key,
            claim_for,
        };
        let wanted = Vec::from_iter(keys.into_iter().map(want));
        let watch =
            backend.cache.watch(wanted.iter().map(|it| (it.key.clone(), it.group)).collect());
        let answers = cluster.consult(&wanted, self.times_asked > 0).await;
        for (Wanted { key, claim_for, .. }, answer) in wanted.into_iter().zip(answers) {
            if claim_for.is_some() && (answer.parts.is_empty() || answer.elsewhere.is_some()) {
                self.settled.insert(key.clone());
            }
            for entry in answer.parts {
                // History goes to the disk too, or an older copy there could come back after an eviction.
                let keep = if entry.is_history() { Keep::OnDisk } else { Keep::InMemory };
                backend.cache.store(&watch, &Write { key: key.clone(), entry, keep });
            }
            self.remote_fetches.extend(answer.elsewhere.map(|fetch| (key.clone(), fetch)));
            self.claims.extend(answer.claim.map(|claim| (key, claim)));
        }
    }
}

/// Waits for another replica's fetch. `None` if it has stored nothing.
pub async fn wait(
    transaction: &Transaction,
    fetch: RemoteFetch,
    keys: &[Arc<str>],
) -> Option<Received> {
    let (backend, upstream) = (&transaction.backend, &transaction.backend.upstream);
    let polling = async {
        let (mut open, mut pause) = (keys.to_vec(), FIRST_POLL);
        while !open.is_empty() {
            tokio::time::sleep(pause).await;
            pause = (pause * 5 / 4).min(SLOWEST_POLL);
            let mut view = ReplicaView::default();
            view.pull(backend, &open).await;
            open.retain(|key| view.remote_fetches.get(key) == Some(&fetch));
        }
    };
    // The other's call may be a long poll that serves nobody else, so time is kept for our own.
    let divisor = if upstream.link.has_streams { 4 } else { 1 };
    let _ = tokio::time::timeout(upstream.retry.wait_budget / divisor, polling).await;

    // It may have been another waiter here that took the entries in.
    let entries = keys.iter().filter_map(|key| {
        Some((key, backend.cache.get(key).filter(|it| it.newest >= fetch.version)?))
    });
    let entries = Vec::from_iter(entries);
    let (key, first) = entries.first()?;
    transaction.note_joined_a_replica();
    // An entry that also has older parts is judged by its age, like any other in the cache.
    let wholly_new = entries.iter().filter(|(_, entry)| entry.oldest >= fetch.version);
    let no_content =
        || Arc::new(StoredResponse { status: StatusCode::NO_CONTENT, ..Default::default() });
    let response = first.response().cloned().unwrap_or_else(no_content);
    let fetched = Fetched {
        answers: first.response().map(|_| Arc::clone(key)),
        upstream_status: response.status,
        response,
        version: first.newest,
        writes: wholly_new
            .map(|(key, entry)| Write {
                key: Arc::clone(key),
                entry: entry.clone(),
                keep: Keep::InMemory,
            })
            .collect(),
        ..Fetched::default()
    };
    Some(Received { fetched: Arc::new(fetched), is_own: false })
}

impl Proxy {
    /// Keeps this replica in its cluster, if it has one, for as long as the runtime lives.
    pub fn join_cluster(self: &Arc<Self>) {
        for backend in &self.backends {
            let Some(cluster) = backend.cluster.clone() else { continue };
            let (proxy, backend) = (self.clone(), backend.clone());
            tokio::spawn(async move {
                cluster
                    .keep_leases(|| backend.accounts.all(), |notice| proxy.act_on(&backend, notice))
                    .await;
            });
        }
    }

    /// Connects without joining, for a command that only tells the replicas something.
    pub async fn connect_to_cluster(&self) {
        for cluster in self.clusters() {
            cluster.connect().await;
        }
    }

    pub async fn leave_cluster(&self) {
        for cluster in self.clusters() {
            cluster.leave().await;
        }
    }

    pub(super) fn clusters(&self) -> impl Iterator<Item = &Arc<Cluster>> {
        self.backends.iter().filter_map(|backend| backend.cluster.as_ref())
    }

    async fn act_on(&self, backend: &Backend, notice: Notice) {
        let purge = match notice {
            Notice::Invalidate(group, version) => {
                self.clock.observe(version);
                return self.cache.invalidate(&Invalidation { group, version, except: None });
            }
            Notice::Purge(purge) => purge,
            Notice::Missed if backend.settings().api.capabilities().has_writes => {
                Purge { endpoint: Some("/".to_owned()), ..Purge::default() }
            }
            Notice::Missed | Notice::Ping => return,
        };
        // The disk is cleared in the background, and logs its own errors.
        drop(self.purge_here(&purge).await);
    }
}
