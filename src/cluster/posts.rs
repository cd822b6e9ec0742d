//! What a replica tells Redis after its caller has an answer: items, released claims and writes.
//! One task sends them all, so a release never overtakes its item.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::link::{ANNOUNCE, POST};
use super::owed::Owed;
use super::{BATCH, Cluster, Notice};
use crate::cache::Item;
use crate::clock::Moment;
use crate::offload::off_thread_if_heavy;

/// A larger item would hold up Redis for everyone, and stays with the replica that bought it.
const LARGEST_ITEM: usize = 16 << 20;
const MAX_UNSENT_BYTES: usize = 64 << 20;
const OWED_RETRY: Duration = Duration::from_millis(100);

pub enum Post {
    Item(Arc<str>, Item),
    Release(String),
    Write(String, Moment),
    /// Dropped once all before it has been sent.
    Barrier(#[expect(dead_code, reason = "it acts by being dropped")] oneshot::Sender<()>),
}

/// The arguments of the script for one item or release.
struct Row {
    key: String,
    version: i64,
    /// When the oldest of a URL's answers was asked for, since a later write bars it.
    asked: String,
    seconds_to_live: u64,
    value: Vec<u8>,
}

impl Cluster {
    pub fn share(&self, key: &Arc<str>, item: &Item) {
        let item = item.for_replicas();
        let weight = item.weight();
        if self.link.session().is_some()
            && weight <= LARGEST_ITEM
            && self.unsent.load(Relaxed) < MAX_UNSENT_BYTES
        {
            self.unsent.fetch_add(weight, Relaxed);
            let _ = self.posts.send(Post::Item(key.clone(), item));
        }
    }

    /// Has every replica drop a URL's answers, now or as soon as Redis is back.
    pub fn note_write(&self, key: &str) {
        let _ = self.posts.send(Post::Write(key.to_owned(), self.clock.now()));
    }

    /// `None` if the others could not be told.
    pub async fn announce(&self, notice: &Notice) -> Option<()> {
        self.announce_each([(notice, Moment(0))]).await
    }

    pub(super) async fn until_posted(&self) {
        let (barrier, passed) = oneshot::channel();
        let _ = self.posts.send(Post::Barrier(barrier));
        let _ = passed.await;
    }

    /// Runs until it is dropped.
    pub(super) async fn keep_posting(&self, mut inbox: UnboundedReceiver<Post>) {
        let mut owed = Owed::default();
        loop {
            let mut batch = Vec::new();
            tokio::select! {
                _ = inbox.recv_many(&mut batch, BATCH) => {}
                () = tokio::time::sleep(OWED_RETRY), if !owed.is_empty() => {}
            }
            let barriers: Vec<_> =
                batch.extract_if(.., |post| matches!(post, Post::Barrier(_))).collect();
            for post in &batch {
                if let Post::Write(key, at) = post {
                    owed.add(key.clone(), *at);
                }
            }
            self.pay(&mut owed).await;
            self.send(batch).await;
            if !barriers.is_empty() && !owed.unsent.is_empty() {
                tracing::warn!(
                    "Redis is lost, so the other replicas will not hear of the writes to {} URLs; purge them when it is back",
                    owed.unsent.len()
                );
            }
        }
    }

    async fn pay(&self, owed: &mut Owed) -> Option<()> {
        let session = self.link.session();
        owed.review(session.as_ref().map(|session| &*session.id), Instant::now());
        let session = session.filter(|_| !owed.unsent.is_empty())?;
        if owed.has_overflowed {
            self.remove(|_| true).await?;
            self.announce(&Notice::ManyWrites).await?;
        } else {
            let notices = Vec::from_iter(
                owed.unsent.iter().map(|(key, at)| (Notice::Write(key.clone()), *at)),
            );
            self.announce_each(notices.iter().map(|(notice, at)| (notice, *at))).await?;
        }
        owed.mark_sent(&session.id, Instant::now());
        Some(())
    }

    async fn announce_each(
        &self,
        notices: impl IntoIterator<Item = (&Notice, Moment)>,
    ) -> Option<()> {
        let mut script = ANNOUNCE.arg(&self.link.prefix);
        script.arg(self.claim_lifetime.as_millis() as u64);
        for (notice, at) in notices {
            // The number keeps two equal notices from being one entry.
            let (number, json) =
                (self.announced.fetch_add(1, Relaxed), serde_json::to_string(notice).ok()?);
            let written = if let Notice::Write(key) = notice { key.as_str() } else { "" };
            script.arg(format!("{}-{number} {json}", self.link.member)).arg(written).arg(at.0);
        }
        self.link.run(&self.link.session()?, &script).await
    }

    async fn send(&self, posts: Vec<Post>) {
        let weigh = |post: &Post| if let Post::Item(_, item) = post { item.weight() } else { 0 };
        let (weight, now) = (posts.iter().map(weigh).sum(), self.clock.now());
        let encode =
            move || Vec::from_iter(posts.into_iter().filter_map(|post| Row::of(post, now)));
        let rows = off_thread_if_heavy(weight / 4, encode).await;
        if let Some(session) = self.link.session().filter(|_| !rows.is_empty()) {
            let mut script = POST.arg(&self.link.prefix);
            script.arg(self.link.claimant(&session));
            for Row { key, version, asked, seconds_to_live, value } in &rows {
                script.arg(key).arg(version).arg(asked).arg(seconds_to_live).arg(&value[..]);
            }
            self.link.run::<()>(&session, &script).await;
        }
        self.unsent.fetch_sub(weight, Relaxed);
    }
}

impl Row {
    fn of(post: Post, now: Moment) -> Option<Self> {
        match post {
            Post::Release(key) => Some(Self {
                key,
                version: 0,
                asked: String::new(),
                seconds_to_live: 0,
                value: Vec::new(),
            }),
            Post::Item(key, item) => {
                let asked = match &item {
                    Item::Variants(all) => all.list.iter().map(|variant| variant.policy.sent).min(),
                    _ => None,
                };
                Some(Self {
                    key: key.to_string(),
                    version: item.version().unwrap_or(now).0.max(0),
                    asked: asked.map(|at| at.0.to_string()).unwrap_or_default(),
                    seconds_to_live: if item.is_history() { 7 * 86_400 } else { 2 * 3600 },
                    value: item.encode()?,
                })
            }
            Post::Write(..) | Post::Barrier(_) => None,
        }
    }
}
