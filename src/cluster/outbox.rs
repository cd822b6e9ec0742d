//! What a replica tells Redis after its caller has an answer: entries, released claims and
//! invalidations. One task sends them all, so a release never overtakes its entry.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::connection::{ANNOUNCE, HEARD, POST};
use super::leases::LEASE;
use super::pending::PendingInvalidations;
use super::{BATCH, Cluster, Notice};
use crate::api::{Entry, Group, Write};
use crate::cache::format;
use crate::offload::off_thread_if_heavy;
use crate::version::Version;

/// A larger entry would hold up Redis for everyone, and stays with the replica that fetched it.
const LARGEST_ENTRY: usize = 16 << 20;
/// A full Redis is reported again only after it has had room for this long.
const FULL_EPISODE: Duration = Duration::from_secs(600);
const MAX_UNANNOUNCED: usize = 100_000;
const RETRY_AFTER: Duration = Duration::from_millis(100);
const ACKNOWLEDGEMENT_POLL: Duration = Duration::from_millis(10);

pub enum Outgoing {
    Entry(Arc<str>, Entry),
    Release(Arc<str>),
    Invalidation(Group, Version),
    /// Dropped once all before it has been sent.
    Barrier(#[expect(dead_code, reason = "it acts by being dropped")] oneshot::Sender<()>),
}

/// The arguments of the script for one entry or release.
#[derive(Default)]
struct PostArguments {
    key: Arc<str>,
    version: u64,
    part_name: u64,
    seconds_to_live: u64,
    value: Vec<u8>,
}

impl Cluster {
    pub fn share(&self, Write { key, entry, .. }: &Write) {
        let weight = entry.weight();
        if self.link.session().is_some()
            && weight <= LARGEST_ENTRY
            && self.unsent.load(Relaxed) < self.max_unsent
        {
            self.unsent.fetch_add(weight, Relaxed);
            let _ = self.outbox.send(Outgoing::Entry(key.clone(), entry.clone()));
        }
    }

    /// Has every replica drop a group's older entries, now or as soon as Redis is back.
    pub fn invalidate(&self, group: Group, version: Version) {
        let mut unannounced = self.unannounced.lock();
        if unannounced.len() < MAX_UNANNOUNCED {
            let latest = unannounced.entry(group).or_default();
            *latest = version.max(*latest);
        }
        let _ = self.outbox.send(Outgoing::Invalidation(group, version));
    }

    /// `None` if the others could not be told.
    pub async fn announce(&self, notices: &[Notice]) -> Option<()> {
        let mut script = ANNOUNCE.arg(&self.link.prefix);
        script.arg(&self.link.data_prefix);
        for notice in notices {
            // The number keeps two equal notices from being one entry.
            let (number, json) =
                (self.announced.fetch_add(1, Relaxed), serde_json::to_string(notice).ok()?);
            script.arg(format!("{}-{number} {json}", self.link.member));
            match notice {
                Notice::Invalidate(group, version) => script.arg(group.0).arg(version.0),
                Notice::Purge(_) | Notice::Missed | Notice::Ping => script.arg("").arg(0),
            };
        }
        let at = self.link.run(&self.link.session()?, &script).await?;
        self.last_notice.fetch_max(at, Relaxed);
        Some(())
    }

    /// Waits until every live replica has acted on this one's notices. One that has died is waited
    /// for until its lease ends. `None` if Redis is lost.
    pub async fn until_acknowledged(&self) -> Option<()> {
        self.until_sent().await;
        let mut script = HEARD.arg(&self.link.data_prefix);
        script
            .arg(&self.link.member)
            .arg(self.last_notice.load(Relaxed))
            .arg(LEASE.as_millis() as u64);
        while !self.link.run::<bool>(&self.link.session()?, &script).await? {
            tokio::time::sleep(ACKNOWLEDGEMENT_POLL).await;
        }
        Some(())
    }

    /// Moves this replica's clock past every version that any live replica has given so far, however
    /// their wall clocks differ. Each reports its version when it acknowledges. `None` if Redis is lost.
    pub async fn catch_up_with_versions(&self) -> Option<()> {
        self.announce(&[Notice::Ping]).await?;
        self.until_acknowledged().await?;
        let mut read = redis::cmd("HGET");
        read.arg(format!("{}state", self.link.data_prefix)).arg("version");
        let latest: Option<u64> =
            read.query_async(&mut self.link.session()?.connection.clone()).await.ok()?;
        self.clock.observe(Version(latest.unwrap_or(0)));
        Some(())
    }

    pub(super) async fn until_sent(&self) {
        let (barrier, passed) = oneshot::channel();
        let _ = self.outbox.send(Outgoing::Barrier(barrier));
        let _ = passed.await;
    }

    /// Runs until it is dropped.
    pub(super) async fn keep_sending(&self, mut queued: UnboundedReceiver<Outgoing>) {
        let mut pending = PendingInvalidations::default();
        loop {
            let mut batch = Vec::new();
            tokio::select! {
                _ = queued.recv_many(&mut batch, BATCH) => {}
                () = tokio::time::sleep(RETRY_AFTER), if !pending.is_empty() => {}
            }
            let barriers =
                Vec::from_iter(batch.extract_if(.., |it| matches!(it, Outgoing::Barrier(_))));
            for outgoing in &batch {
                if let Outgoing::Invalidation(group, version) = outgoing {
                    pending.add(*group, *version);
                }
            }
            self.send_invalidations(&mut pending).await;
            self.send_entries(batch).await;
            if !barriers.is_empty() && self.is_stopping.load(Relaxed) && !pending.unsent.is_empty()
            {
                tracing::warn!(
                    "Redis is lost, so the other replicas will not hear of the writes to {} URLs; purge them when it is back",
                    pending.unsent.len()
                );
            }
        }
    }

    async fn send_invalidations(&self, pending: &mut PendingInvalidations) -> Option<()> {
        let session = self.link.session();
        pending.review(session.as_ref().map(|session| &*session.id), Instant::now());
        let session = session.filter(|_| !pending.unsent.is_empty())?;
        let mut notices = Vec::from_iter(
            pending.unsent.iter().map(|(group, version)| Notice::Invalidate(*group, *version)),
        );
        if pending.has_overflowed {
            self.purge(&|_| true).await?;
            notices.push(Notice::Missed);
        }
        self.announce(&notices).await?;
        let is_announced = |group: &Group, version: &Version| {
            pending.has_overflowed || pending.unsent.get(group).is_some_and(|sent| sent >= version)
        };
        self.unannounced.lock().retain(|group, version| !is_announced(group, version));
        pending.mark_sent(&session.id, Instant::now());
        Some(())
    }

    fn note_full(&self) {
        let earlier = self.full_at.lock().replace(std::time::Instant::now());
        if earlier.is_none_or(|at| at.elapsed() > FULL_EPISODE) {
            tracing::warn!(
                "Redis is full, so new data is not shared; limits still are. Set its maxmemory-policy to volatile-lru, or raise its maxmemory"
            );
        }
    }

    async fn send_entries(&self, batch: Vec<Outgoing>) {
        let weigh =
            |it: &Outgoing| if let Outgoing::Entry(_, entry) = it { entry.weight() } else { 0 };
        let weight = batch.iter().map(weigh).sum();
        let encode = move || Vec::from_iter(batch.into_iter().filter_map(PostArguments::of));
        let posts = off_thread_if_heavy(weight / 4, encode).await;
        if let Some(session) = self.link.session().filter(|_| !posts.is_empty()) {
            let mut script = POST.arg(&self.link.data_prefix);
            script.arg(self.link.claimant(&session));
            for PostArguments { key, version, part_name, seconds_to_live, value } in &posts {
                script.arg(&**key).arg(version).arg(part_name).arg(seconds_to_live).arg(&value[..]);
            }
            if self.link.run(&session, &script).await == Some(true) {
                self.note_full();
            }
        }
        self.unsent.fetch_sub(weight, Relaxed);
    }
}

impl PostArguments {
    fn of(outgoing: Outgoing) -> Option<Self> {
        match outgoing {
            Outgoing::Release(key) => Some(Self { key, ..Self::default() }),
            Outgoing::Entry(key, entry) => Some(Self {
                key,
                version: entry.newest.0,
                part_name: Group::of(&[&entry.part_name()]).0,
                seconds_to_live: if entry.is_history() { 7 * 86_400 } else { 2 * 3600 },
                value: format::encode(&entry)?,
            }),
            Outgoing::Invalidation(..) | Outgoing::Barrier(_) => None,
        }
    }
}
