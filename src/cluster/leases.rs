//! Keeps this replica's lease on its part of each account's permits.
//!
//! A replica leases a number of permits, not one for each call, so a call never waits on Redis for
//! its permit. The leases of all replicas add up to the limit at most, and a replica gives a permit
//! back only when the call that used it has ended. So each can go on with what it holds when Redis
//! is lost, and the sum still holds.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::try_join_all;
use redis::RedisResult;
use tokio::time::Instant;

use super::connection::{ACCOUNT, MEMBER, RedisSession};
use super::{Cluster, Notice, allocation};
use crate::api::Group;
use crate::budget::ledger::Ledger;
use crate::upstream::Account;
use crate::version::Version;

/// A replica silent for this long is gone, and its permits go to the rest.
pub(super) const LEASE: Duration = Duration::from_secs(5);
/// Long enough for every replica to find that Redis is back.
const SETTLING: Duration = Duration::from_secs(2);
const RENEWAL: Duration = Duration::from_millis(100);
/// While permits are changing hands.
const QUICK_RENEWAL: Duration = Duration::from_millis(10);

/// How long a replica keeps a permit that others want, when there are too few to go round.
const TURN: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
struct Lease {
    /// This replica's share by the wants last heard.
    share: Option<usize>,
    /// The others had not yet made room for this replica's floor.
    is_short: bool,
    ledger_sent: Option<u64>,
    heard_until: u64,
    is_in_flux: bool,
}

struct LeaseKeeper<'a> {
    cluster: &'a Cluster,
    leases: HashMap<String, Lease>,
    notices_heard_until: Option<u64>,
    /// It has acted on notices, and its next renewal will say so.
    has_to_acknowledge: bool,
    lost_since: Option<Instant>,
}

impl Cluster {
    /// Runs until [`Self::leave`].
    pub async fn keep_leases<F: Future<Output = ()>>(
        &self,
        accounts: impl Fn() -> Vec<Arc<Account>>,
        act_on: impl Fn(Notice) -> F,
    ) {
        let mut keeper = LeaseKeeper {
            cluster: self,
            leases: HashMap::new(),
            notices_heard_until: None,
            has_to_acknowledge: false,
            lost_since: None,
        };
        loop {
            // The last renewal also hands over the last changes to the ledgers.
            let is_last = self.is_leaving.load(Relaxed);
            match keeper.renew(accounts(), &act_on).await {
                Ok(()) if keeper.lost_since.take().is_some() => {
                    tracing::info!("Redis is back, and this replica has rejoined")
                }
                Ok(()) => {}
                Err(error) => keeper.go_alone(&accounts(), &error),
            }
            if is_last {
                break;
            }
            let is_in_flux = keeper.lost_since.is_none()
                && (keeper.has_to_acknowledge
                    || keeper.leases.values().any(|lease| lease.is_in_flux));
            let _ = tokio::time::timeout(
                if is_in_flux { QUICK_RENEWAL } else { RENEWAL },
                self.renew_now.notified(),
            )
            .await;
        }
        self.resign().await;
        let _ = self.has_left.set(());
    }

    /// Gives the permits back now, rather than when the lease runs out.
    pub async fn leave(&self) {
        self.is_stopping.store(true, Relaxed);
        self.until_sent().await;
        self.is_leaving.store(true, Relaxed);
        self.renew_now.notify_one();
        self.has_left.wait().await;
    }

    async fn resign(&self) {
        let Some(session) = self.link.session() else { return };
        let (prefix, member) = (&self.link.prefix, &self.link.member);
        let _ = redis::pipe()
            .zrem(format!("{prefix}members"), member)
            .hdel(format!("{prefix}state"), member)
            .hdel(format!("{}heard", self.link.data_prefix), member)
            .exec_async(&mut session.connection.clone())
            .await;
    }
}

impl LeaseKeeper<'_> {
    async fn renew<F: Future<Output = ()>>(
        &mut self,
        accounts: Vec<Arc<Account>>,
        act_on: &impl Fn(Notice) -> F,
    ) -> RedisResult<()> {
        let (cluster, link) = (self.cluster, &self.cluster.link);
        let (session, is_new) = match link.session() {
            Some(session) => (session, false),
            None => (link.connect().await?, true),
        };
        let mut script = MEMBER.arg(&link.prefix);
        script
            .arg(&link.member)
            .arg(&session.id)
            .arg(LEASE.as_millis() as u64)
            .arg(SETTLING.as_millis() as u64)
            .arg(self.notices_heard_until.unwrap_or(u64::MAX))
            .arg(&link.data_prefix)
            .arg(cluster.clock.next_version().0);
        let (members, is_settling, now, notices, has_missed, version): (
            usize,
            bool,
            u64,
            Vec<String>,
            bool,
            u64,
        ) = script.invoke_async(&mut session.connection.clone()).await?;
        cluster.clock.observe(Version(version));
        // While it settles, Redis may not have heard from everyone again.
        cluster.members.store(
            members.max(if is_settling { cluster.members.load(Relaxed) } else { 0 }),
            Relaxed,
        );
        // Its disk may hold entries that were invalidated while it was down or cut off.
        let mut missed = Vec::<(u64, f64)>::new();
        if has_missed || self.notices_heard_until.is_none() {
            let cutoffs = redis::cmd("ZRANGE")
                .arg(format!("{}cutoffs", link.data_prefix))
                .arg(0)
                .arg(-1)
                .arg("WITHSCORES")
                .to_owned();
            missed = cutoffs.query_async(&mut session.connection.clone()).await?;
        }
        // One that has served without ever reaching Redis cannot know what it missed.
        let has_missed =
            has_missed || (self.notices_heard_until.is_none() && self.lost_since.is_some());
        self.notices_heard_until = Some(now);
        let theirs = notices.iter().filter(|notice| !notice.starts_with(&link.member));
        let theirs =
            theirs.filter_map(|notice| serde_json::from_str(notice.split_once(' ')?.1).ok());
        let missed = missed
            .into_iter()
            .map(|(group, version)| Notice::Invalidate(Group(group), Version(version as u64)));
        let theirs =
            Vec::from_iter(theirs.chain(missed).chain(has_missed.then_some(Notice::Missed)));
        self.has_to_acknowledge = !theirs.is_empty();
        for notice in theirs {
            act_on(notice).await;
        }
        if is_new {
            self.leases
                .values_mut()
                .for_each(|lease| (lease.ledger_sent, lease.heard_until) = (None, 0));
            link.adopt(Some(session.clone()));
        }
        let renewals = accounts.iter().map(|account| {
            let lease = self.leases.get(&account.id).cloned().unwrap_or_default();
            renew_one(cluster, &session, account, lease, is_settling)
        });
        self.leases = try_join_all(renewals.collect::<Vec<_>>()).await?.into_iter().collect();
        Ok(())
    }

    fn go_alone(&mut self, accounts: &[Arc<Account>], error: &redis::RedisError) {
        let (cluster, limit) = (self.cluster, self.cluster.upstream.max_concurrent);
        cluster.link.adopt(None);
        let members = cluster.members.load(Relaxed);
        let share = allocation::alone(limit, members);
        let lost_since = *self.lost_since.get_or_insert_with(|| {
            tracing::warn!("Redis cannot be used, so this replica shares nothing and keeps to {share} permits at most: {}", cluster.link.describe(error));
            Instant::now()
        });
        // What went to a busy replica is free again only when its longest call must have ended.
        let all_is_returned = cluster.longest_call.is_some_and(|it| lost_since.elapsed() > it);
        for account in accounts {
            let least = match self.leases.get(&account.id) {
                // With more replicas than permits, nobody knows which of them are free.
                _ if limit < members => 0,
                _ if all_is_returned => share,
                Some(lease) if lease.is_short => 0,
                _ => allocation::floor(limit, members),
            };
            account.permits.resize(account.permits.size().clamp(least, share));
            let _ = account.has_lease.set(());
        }
    }
}

async fn renew_one(
    cluster: &Cluster,
    session: &RedisSession,
    account: &Account,
    mut lease: Lease,
    is_settling: bool,
) -> RedisResult<(String, Lease)> {
    let (link, limit, members) =
        (&cluster.link, cluster.upstream.max_concurrent, cluster.members.load(Relaxed).max(1));
    let (floor, size) = (allocation::floor(limit, members), account.permits.size());
    let asked = if is_settling {
        size.max(floor)
    } else {
        lease.share.unwrap_or(size.max(limit / members))
    };
    account.permits.resize(size.min(asked));
    account.divide_rate(&cluster.upstream, members as u32);
    let (load, revision) = (account.load(), account.revision());
    let wanted = load.open + load.queued;
    let (origin, ledger) = account.with_ledger(|ledger| {
        let news =
            (lease.ledger_sent != Some(revision) && revision > 0).then(|| ledger.for_replicas());
        (ledger.origin, news.and_then(|news| news.encode()).unwrap_or_default())
    });
    let mut script = ACCOUNT.arg(&link.prefix);
    script.arg(&link.member).arg(&account.id).arg(limit).arg(floor).arg(LEASE.as_millis() as u64);
    script
        .arg(account.permits.holding())
        .arg(asked)
        .arg(wanted)
        .arg(origin)
        .arg(ledger)
        .arg(lease.heard_until);
    type Others = Vec<(String, usize, usize)>;
    let (granted, mut all, now, ledgers): (usize, Others, u64, Vec<String>) =
        script.invoke_async(&mut session.connection.clone()).await?;
    account.permits.resize(granted.min(asked));
    for theirs in ledgers.iter().filter_map(|json| Ledger::decode(json.as_bytes())) {
        account.merge(&theirs, cluster.clock.now());
    }

    let _ = account.has_lease.set(());

    all.push((link.member.clone(), granted, wanted));
    all.sort();
    let wants = Vec::from_iter(all.iter().map(|(_, _, wants)| *wants));
    let allocation = allocation::divide(limit, &wants, (now / TURN.as_micros() as u64) as usize);
    lease.is_short = granted < floor;
    lease.share =
        all.iter().position(|(member, ..)| *member == link.member).map(|place| allocation[place]);
    lease.is_in_flux = !is_settling
        && all
            .iter()
            .zip(&allocation)
            .any(|((_, held, wants), share)| held < share && held < wants);
    (lease.ledger_sent, lease.heard_until) = (Some(revision), now);
    Ok((account.id.clone(), lease))
}
