//! Cached items and fetches in flight, as Redis knows them. It is asked only after memory has missed.

use std::collections::BTreeMap;
use std::sync::Arc;

use std::time::Duration;

use redis::Value;

use super::link::CONSULT;
use super::posts::Post;
use super::{BATCH, Cluster};
use crate::cache::{Cache, Item};
use crate::clock::Moment;
use crate::offload::off_thread_if_heavy;

/// Some keys that one request needs.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub cache: &'a Cache,
    pub keys: &'a [&'a str],
    /// Where one key holds the answers of several credentials, the one whose fetch is of use.
    pub owner: &'a str,
}

/// The keys that this request has said it will buy. Dropping it lets other replicas buy them.
#[derive(Default)]
pub struct Claims(Option<(Arc<Cluster>, Vec<String>)>);

impl Drop for Claims {
    fn drop(&mut self) {
        if let Some((cluster, keys)) = self.0.take() {
            keys.into_iter().for_each(|key| drop(cluster.posts.send(Post::Release(key))));
        }
    }
}

/// Places are those of the keys asked about.
#[derive(Default)]
pub struct Consulted {
    pub found: Vec<(usize, Item)>,
    /// Another replica is buying these.
    pub elsewhere: Vec<usize>,
    pub claims: Claims,
}

enum Word {
    Item(Item),
    Free,
    Claimed,
    Elsewhere,
}

impl Cluster {
    /// Takes whatever other replicas have stored under `keys` into memory, if it is newer.
    pub async fn pull(&self, cache: &Cache, keys: &[&str]) {
        self.ask(
            Wanted { cache, keys, owner: "" },
            &Vec::from_iter(0..keys.len()),
            Moment(0),
            false,
        )
        .await;
    }

    /// Finds a good item for each key, or learns that another replica is buying it, or claims it.
    /// Nothing from before `useful_from` is good.
    pub async fn consult(
        self: &Arc<Self>,
        wanted: Wanted<'_>,
        useful_from: Moment,
        is_good: impl Fn(&Item) -> bool,
    ) -> Consulted {
        let keys = wanted.keys;
        let (mut consulted, mut open) = (Consulted::default(), (0..keys.len()).collect::<Vec<_>>());
        // An item that turns out to be no good is in memory by the second round, so Redis moves on.
        for _round in 0..2 {
            for (place, word) in
                self.ask(wanted, &std::mem::take(&mut open), useful_from, true).await
            {
                match word {
                    Word::Item(item) if is_good(&item) => consulted.found.push((place, item)),
                    Word::Item(_) => open.push(place),
                    Word::Claimed => consulted
                        .claims
                        .0
                        .get_or_insert_with(|| (self.clone(), Vec::new()))
                        .1
                        .push([keys[place], wanted.owner].concat()),
                    Word::Elsewhere => consulted.elsewhere.push(place),
                    Word::Free => {}
                }
            }
        }
        consulted
    }

    /// Waits for the fetches of other replicas, and returns what they brought. As with a fetch here,
    /// one that was sent `oldest` ago or more will not do.
    pub async fn await_others(
        &self,
        wanted: Wanted<'_>,
        mut open: Vec<usize>,
        oldest: Duration,
        is_good: impl Fn(&Item) -> bool,
    ) -> Vec<(usize, Item)> {
        let (Wanted { cache, keys, .. }, arrived) = (wanted, self.clock.now());
        let is_recent =
            |item: &Item| item.version().is_some_and(|sent| arrived.since(sent) < oldest);
        // What Redis had before those fetches must be in memory, to be told from what they bring.
        let mut words = self.ask(wanted, &open, Moment(0), false).await;
        let versions: BTreeMap<_, _> =
            open.iter().map(|place| (*place, version_in(cache, keys[*place]))).collect();
        let mut pause = Duration::from_millis(2);
        words.retain(|(_, word)| match word {
            Word::Item(item) => !is_good(item),
            word => matches!(word, Word::Elsewhere),
        });
        while !words.is_empty() {
            open = words.iter().map(|(place, _)| *place).collect();
            tokio::time::sleep(pause).await;
            pause = (pause * 5 / 4).min(Duration::from_millis(50));
            words = self.ask(wanted, &open, Moment(0), false).await;
            // One fetch is waited for, or a replica that polls would hold this request for ever.
            words.retain(|(place, word)| {
                matches!(word, Word::Elsewhere)
                    && versions.get(place) == Some(&version_in(cache, keys[*place]))
            });
        }
        // It may have been another waiter here that took the item in.
        let brought = |(place, before): (usize, _)| {
            Some((
                place,
                cache
                    .get(keys[place])
                    .filter(|item| (item.version() > before && is_recent(item)) || is_good(item))?,
            ))
        };
        versions.into_iter().filter_map(brought).collect()
    }

    /// Empty if Redis is lost.
    async fn ask(
        &self,
        Wanted { cache, keys, owner }: Wanted<'_>,
        places: &[usize],
        useful_from: Moment,
        claims: bool,
    ) -> Vec<(usize, Word)> {
        let mut words = Vec::with_capacity(places.len());
        for places in places.chunks(BATCH) {
            let Some(session) = self.link.session() else { break };
            let mut script = CONSULT.arg(&self.link.prefix);
            script.arg(self.link.claimant(&session)).arg(owner).arg(if claims {
                self.claim_lifetime.as_millis() as u64
            } else {
                0
            });
            for key in places.iter().map(|place| keys[*place]) {
                script.arg(key).arg(
                    version_in(cache, key).map_or(-1, |version| version.0).max(useful_from.0 - 1),
                );
            }
            let Some(answers) = self.link.run::<Vec<Value>>(&session, &script).await else { break };
            for (&place, answer) in places.iter().zip(answers) {
                let word = match answer {
                    Value::BulkString(bytes) => {
                        match off_thread_if_heavy(bytes.len() * 4, move || Item::decode(&bytes))
                            .await
                        {
                            Some(item) => Word::Item(cache.adopt(keys[place], item)),
                            None => Word::Free,
                        }
                    }
                    Value::Int(1) => Word::Claimed,
                    Value::Int(2) => Word::Elsewhere,
                    _ => Word::Free,
                };
                words.push((place, word));
            }
        }
        words
    }

    /// Removes from Redis the items whose keys are `doomed`.
    pub async fn remove(&self, doomed: impl Fn(&str) -> bool) -> Option<()> {
        let (mut connection, prefix) =
            (self.link.session()?.connection.clone(), format!("{}item:", self.link.prefix));
        let mut cursor = 0_u64;
        loop {
            let scan = redis::cmd("SCAN")
                .arg(cursor)
                .arg("MATCH")
                .arg(format!("{prefix}*"))
                .arg("COUNT")
                .arg(1000)
                .to_owned();
            let (next, mut keys): (u64, Vec<String>) =
                scan.query_async(&mut connection).await.ok()?;
            keys.retain(|key| key.strip_prefix(&prefix).is_some_and(&doomed));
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

fn version_in(cache: &Cache, key: &str) -> Option<Moment> {
    cache.get(key)?.version()
}
