//! Cache entries and fetches in flight, as Redis knows them. It is asked only after memory has missed.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::connection::{BAR, CONSULT};
use super::outbox::Outgoing;
use super::{BATCH, Cluster};
use crate::api::{Entry, Group};
use crate::cache::format;
use crate::clock::Moment;
use crate::offload::off_thread_if_heavy;
use crate::version::Version;

/// What the script answers.
const CLAIMED: u8 = 1;
const ELSEWHERE: u8 = 2;
const TOO_LARGE: u8 = 3;

/// What one reply may hold. A key whose parts do not fit is asked about again by itself.
const USUAL_REPLY: usize = 256 * 1024;

/// One key to ask Redis about.
pub struct Wanted {
    pub key: Arc<str>,
    pub group: Group,
    /// What memory has under it, which Redis need not send.
    pub held: Option<Entry>,
    /// The fetch that this replica will start, if no other replica is fetching the key.
    pub claim_for: Option<RemoteFetch>,
}

/// What Redis said of one key.
pub struct SharedKey {
    /// The parts of its entry that this replica lacks, oldest first.
    pub parts: Vec<Entry>,
    pub claim: Option<Claim>,
    /// Another replica's fetch.
    pub elsewhere: Option<RemoteFetch>,
    is_too_large: bool,
}

/// A fetch, as its claim describes it to other replicas.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RemoteFetch {
    /// These two are from when it was claimed. It is sent no earlier.
    pub version: Version,
    pub sent: Moment,
    pub is_expensive: bool,
    pub days: Option<(i32, i32)>,
}

/// Tells other replicas that this one is fetching a key. Dropping it lets them fetch it themselves.
pub struct Claim {
    cluster: Arc<Cluster>,
    key: Arc<str>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = self.cluster.outbox.send(Outgoing::Release(self.key.clone()));
    }
}

impl Cluster {
    /// One answer for each key, or fewer if Redis is lost. A key for which there are new parts is
    /// claimed only if the caller `insists`, since those parts may be all that it needs.
    pub async fn consult(self: &Arc<Self>, wanted: &[Wanted], insists: bool) -> Vec<SharedKey> {
        let mut answers = self.ask(wanted, insists, USUAL_REPLY).await;
        for (wanted, answer) in
            wanted.chunks(1).zip(&mut answers).filter(|(_, answer)| answer.is_too_large)
        {
            let _one_at_a_time = self.large_read.lock().await;
            if let Some(whole) = self.ask(wanted, insists, usize::MAX).await.pop() {
                *answer = whole;
            }
        }
        answers
    }

    async fn ask(
        self: &Arc<Self>,
        wanted: &[Wanted],
        insists: bool,
        max_bytes: usize,
    ) -> Vec<SharedKey> {
        let mut answers = Vec::with_capacity(wanted.len());
        for batch in wanted.chunks(BATCH) {
            let Some(session) = self.link.session() else { break };
            let mut script = CONSULT.arg(&self.link.prefix);
            script.arg(&self.link.data_prefix).arg(self.link.claimant(&session));
            script.arg(self.claim_lifetime.as_millis() as u64).arg(insists).arg(max_bytes);
            for Wanted { key, group, held, claim_for } in batch {
                let parts = held.as_ref().and_then(Entry::part_versions);
                let at_least =
                    held.as_ref().filter(|_| parts.is_none()).map_or(0, |whole| whole.newest.0 + 1);
                let at_least =
                    at_least.max(self.unannounced.lock().get(group).map_or(0, |version| version.0));
                let known: String =
                    parts.iter().flatten().map(|version| format!("{} ", version.0)).collect();
                let terms = claim_for.and_then(|fetch| serde_json::to_string(&fetch).ok());
                script
                    .arg(&**key)
                    .arg(group.0)
                    .arg(at_least)
                    .arg(known)
                    .arg(terms.unwrap_or_default());
            }
            let Some(replies) =
                self.link.run::<Vec<(u8, String, Vec<Vec<u8>>)>>(&session, &script).await
            else {
                break;
            };
            let claim = |wanted: &Wanted| Claim { cluster: self.clone(), key: wanted.key.clone() };
            // Claims are taken in hand before any wait, so that each is released if the caller leaves.
            let claims = Vec::from_iter(
                batch
                    .iter()
                    .zip(&replies)
                    .map(|(wanted, reply)| (reply.0 == CLAIMED).then(|| claim(wanted))),
            );
            let bytes =
                replies.iter().flat_map(|(.., parts)| parts).map(|part| part.len() * 4).sum();
            let read = |((answer, theirs, parts), claim): ((u8, String, Vec<Vec<u8>>), _)| {
                let mut parts =
                    Vec::from_iter(parts.iter().filter_map(|part| format::decode(part)));
                parts.sort_by_key(|part| part.newest);
                let elsewhere = serde_json::from_str(&theirs).ok().filter(|_| answer == ELSEWHERE);
                SharedKey { parts, claim, elsewhere, is_too_large: answer == TOO_LARGE }
            };
            answers.extend(
                off_thread_if_heavy(bytes, move || {
                    Vec::from_iter(replies.into_iter().zip(claims).map(read))
                })
                .await,
            );
        }
        answers
            .iter()
            .flat_map(|answer| &answer.parts)
            .for_each(|part| self.clock.observe(part.newest));
        answers
    }

    /// Removes the matching entries from Redis, and bars whatever was fetched before now from
    /// being stored there later. `None` if Redis is lost.
    pub async fn purge(&self, matches: &(dyn Fn(&str) -> bool + Sync)) -> Option<()> {
        let (mut connection, prefix) =
            (self.link.session()?.connection.clone(), &self.link.data_prefix);
        let state = format!("{prefix}state");
        self.catch_up_with_versions().await?;
        BAR.arg(&self.link.prefix)
            .arg(&state)
            .arg(self.clock.next_version().0)
            .invoke_async::<()>(&mut connection)
            .await
            .ok()?;
        // Entries in an older format go too, or a replica that is not upgraded yet could still get them.
        let pattern = prefix.replacen(&format!(":{}:", format::NUMBER), ":*:", 1) + "item:*";
        let mut cursor = 0_u64;
        loop {
            let scan = redis::cmd("SCAN")
                .arg(cursor)
                .arg("MATCH")
                .arg(&pattern)
                .arg("COUNT")
                .arg(1000)
                .to_owned();
            let (next, mut keys): (u64, Vec<String>) =
                scan.query_async(&mut connection).await.ok()?;
            keys.retain(|key| key.split_once(":item:").is_some_and(|(_, key)| matches(key)));
            if !keys.is_empty() {
                redis::cmd("UNLINK").arg(keys).exec_async(&mut connection).await.ok()?;
            }
            if next == 0 {
                return Some(());
            }
            cursor = next;
        }
    }
}
