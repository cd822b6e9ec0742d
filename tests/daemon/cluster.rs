//! Replicas that share one budget through a real Redis.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use rationd::simulator::Subscription;
use tempfile::TempDir;

use crate::cluster_rig::*;
use crate::rig::*;

/// Keeps `callers` requests, each for something new, open at one replica until it is dropped.
struct Load {
    stop: Arc<AtomicBool>,
    served: Arc<AtomicUsize>,
    callers: Vec<tokio::task::JoinHandle<()>>,
}

impl Load {
    fn on(replica: &Daemon, callers: usize) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let (stop, served) = (Arc::<AtomicBool>::default(), Arc::<AtomicUsize>::default());
        let caller = |_| {
            let (client, url, stop, served) =
                (replica.client.clone(), replica.url.clone(), stop.clone(), served.clone());
            tokio::spawn(async move {
                while !stop.load(Relaxed) {
                    let target =
                        format!("{url}/v1/stocks/news/{}/", base36(NEXT.fetch_add(1, Relaxed)));
                    let reply = Reply::of(client.get(target)).await;
                    assert_eq!(reply.status, 203, "{reply:?}");
                    served.fetch_add(1, Relaxed);
                }
            })
        };
        Self { callers: (0..callers).map(caller).collect(), stop, served }
    }

    async fn until_served(&self, more: usize) {
        let goal = self.served.load(Relaxed) + more;
        until("the replica serves", async || self.served.load(Relaxed) >= goal).await;
    }

    async fn end(self) {
        self.stop.store(true, Relaxed);
        join_all(self.callers).await.into_iter().for_each(|caller| caller.unwrap());
    }
}

fn base36(n: usize) -> String {
    let digits = (0..4).map(|place| {
        char::from_digit((n / 36usize.pow(place) % 36) as u32, 36).unwrap().to_ascii_uppercase()
    });
    ['S'].into_iter().chain(digits).collect()
}

#[tokio::test]
async fn the_limit_holds_through_the_loss_of_a_replica_and_of_redis() {
    let (world, mut redis) = (World::at(TUESDAY).await, Redis::plain().await);
    world.api.add_account(TOKEN, Subscription { credits: 10_000_000, ..Subscription::default() });
    world.api.tune(|tuning| tuning.latency = Duration::from_millis(250));
    let mut replicas = replicas(&world, 3, &redis.setting()).await;
    let nearly_full = async || until("45 calls are open", async || world.stats().open >= 45).await;
    let is_connected = async |replica: &Daemon, connected| {
        replica.until_metric("cluster_connected", connected).await
    };

    // One busy replica borrows from the idle ones, and Redis is lost just then.
    let mut loads = vec![Load::on(&replicas[0], 60)];
    nearly_full().await;
    redis.stop();
    loads.extend(replicas[1..].iter().map(|replica| Load::on(replica, 30)));
    join_all(loads.iter().map(|load| load.until_served(8))).await;
    redis.restart().await;
    until_settled(&replicas, 50).await;
    nearly_full().await;

    // Frozen for longer than a lease, it wakes to find every lease run out.
    redis.signal(Signal::SIGSTOP);
    join_all(replicas.iter().map(|replica| is_connected(replica, 0))).await;
    join_all(loads.iter().map(|load| load.until_served(320))).await;
    nearly_full().await;
    redis.signal(Signal::SIGCONT);
    until_settled(&replicas, 50).await;

    redis.restart().await;
    join_all(loads.iter().map(|load| load.until_served(160))).await;
    until_settled(&replicas, 50).await;

    loads.pop().unwrap().callers.iter().for_each(|caller| caller.abort());
    replicas.pop().unwrap().stop(Signal::SIGKILL).await;
    until_settled(&replicas, 50).await;
    nearly_full().await;
    join_all(loads.into_iter().map(Load::end)).await;
    let stats = world.stats();
    assert!(stats.refused == 0 && (45..=50).contains(&stats.peak), "{stats:?}");
}

#[tokio::test]
async fn what_one_replica_buys_the_others_have_and_a_hit_never_touches_redis() {
    let (world, redis) = (World::at(TUESDAY).await, Redis::plain().await);
    let replicas = replicas(&world, 2, &redis.setting()).await;
    let chain = "/v1/options/chain/SPY/";
    world.costs(&replicas[0], &[QUOTE, &quotes("A,B,C"), HISTORY, chain]).await;
    until("it is all in Redis", async || {
        redis.query::<Vec<String>>(&["KEYS", "*:item:*"]).await.len() == 7
    })
    .await;
    let overlapping = [
        QUOTE,
        &quotes("C,D,A"),
        "/v1/stocks/candles/5/SPY/?from=2026-02-03&to=2026-02-04",
        &format!("{chain}?side=put"),
    ];
    assert_eq!(world.costs(&replicas[1], &overlapping).await, [0, 1, 0, 0]);
    replicas[0].until_metric("credits_remaining", world.stats().remaining as usize).await;

    let _: () = redis.query(&["CONFIG", "SET", "rdbcompression", "no"]).await;
    let _: () = redis.query(&["SAVE"]).await;
    let everything = std::fs::read(redis.dir.path().join("dump.rdb")).unwrap();
    assert!(
        memchr::memmem::find(&everything, b"symbol").is_some()
            && memchr::memmem::find(&everything, TOKEN.as_bytes()).is_none()
    );

    world.advance(1.0);
    assert_eq!(world.costs(&replicas[1], &[QUOTE]).await, [1]);
    until("its claim is released", async || {
        redis.query::<Vec<String>>(&["KEYS", "*:claim:*"]).await.is_empty()
    })
    .await;
    let before = redis.reads().await;
    assert!(
        replicas[1].get(QUOTE).await.is_hit()
            && replicas[1].get(&quotes("C,D,A")).await.cost() == 3
    );
    until("its claims are released", async || {
        redis.query::<Vec<String>>(&["KEYS", "*:claim:*"]).await.is_empty()
    })
    .await;
    let after_a_miss = redis.reads().await;
    assert!(
        replicas[1].get(QUOTE).await.is_hit() && replicas[1].get(&quotes("A,D")).await.is_hit()
    );
    assert!(before != after_a_miss && redis.reads().await == after_a_miss);
}

#[tokio::test]
async fn a_fetch_in_flight_is_shared_and_a_dead_replicas_is_taken_over() {
    let (world, redis) = (World::at(TUESDAY).await, Redis::plain().await);
    let mut replicas = replicas(&world, 2, &redis.setting()).await;
    world.api.hold();
    let mut callers = vec![replicas[0].spawn_get(QUOTE), replicas[0].spawn_get(&quotes("A,B"))];
    world.until_open(2).await;
    callers.extend([replicas[1].spawn_get(QUOTE), replicas[1].spawn_get(&quotes("B,C"))]);
    world.until_open(3).await;
    world.api.release();
    for (caller, target) in callers.into_iter().zip([QUOTE, &quotes("A,B"), QUOTE, &quotes("B,C")])
    {
        assert_eq!(caller.await.unwrap().body, world.api.oracle(TOKEN, target).body);
    }
    assert_eq!(world.stats().billed, 4);

    world.api.hold();
    let _doomed = replicas[0].open_get(HISTORY).await;
    world.until_open(1).await;
    let waiting = replicas[1].spawn_get(HISTORY);
    replicas[0].stop(Signal::SIGKILL).await;
    world.api.release();
    assert_eq!(waiting.await.unwrap().body, world.api.oracle(TOKEN, HISTORY).body);
}

#[tokio::test]
async fn a_total_that_reaches_redis_late_does_not_undo_a_newer_one() {
    let redis = Redis::plain().await;
    let is_refused = async |who: &str, reset: &str, spent: &str, budget: &str, held: &str| {
        let script = concat!(
            include_str!("../../src/cluster/scripts/prelude.lua"),
            include_str!("../../src/cluster/scripts/spend.lua")
        );
        let call = ["EVAL", script, "0", "", "key", who, who, who, "0", reset, budget, held, "0"];
        redis.query::<u8>(&[&call[..], &[who, spent]].concat()).await != 0
    };
    for spent in ["2", "1"] {
        assert!(!is_refused("a", "100", spent, "-1", "0").await);
    }
    assert!(is_refused("b", "100", "0", "2", "1").await);
    assert!(is_refused("a", "100", "1", "2", "1").await);
    assert!(!is_refused("a", "200", "0", "2", "1").await);
}

#[tokio::test]
async fn budgets_pauses_and_purges_hold_across_replicas() {
    let (world, redis) = (World::at(TUESDAY).await, Redis::plain().await);
    let mut replicas =
        replicas(&world, 3, &format!("{}consumers.loop.budget = 30", redis.setting())).await;
    // A call that has just ended counts twice for a moment, and callers are told to try again.
    let ask = async |n: usize| {
        let mut last = None;
        until("the answer is final", async || {
            let reply = replicas[n % 3].get(&format!("/as/loop{}", numbered(n))).await;
            let reply = last.insert(reply);
            reply.status != 429 || reply.header("retry-after") != "1"
        })
        .await;
        last.unwrap()
    };
    let replies = join_all((0..150).map(ask)).await;
    assert_eq!(world.stats().billed, 30);
    replies
        .iter()
        .filter(|reply| reply.status != 203)
        .for_each(|reply| reply.assert_ours(429, "budget of 30"));
    replicas[2].until_metric("consumer_budget_remaining", 0).await;

    for replica in &replicas {
        world.same_as_direct(replica, HISTORY).await;
    }
    assert_eq!(
        Reply::of(replicas[0].request("POST", "/_rationd/api/purge").body(r#"{"symbol":"SPY"}"#))
            .await
            .status,
        200
    );
    for replica in &replicas {
        until("it has purged too", async || {
            replica.get_with(HISTORY, &[("cache-control", "only-if-cached")]).await.status == 504
        })
        .await;
    }

    world.fail(1, reply(429, &[("retry-after", "300")], ""));
    replicas[0].get(QUOTE).await;
    replicas[1].until_metric("account_paused", 1).await;
    replicas[1].get(QUOTE).await.assert_ours(429, "pause");

    replicas.pop().unwrap().stop(Signal::SIGTERM).await;
    assert_eq!(
        redis
            .query::<usize>(&[
                "ZCARD",
                &redis.query::<Vec<String>>(&["KEYS", "*:members"]).await[0]
            ])
            .await,
        2
    );
}

#[tokio::test]
async fn redis_is_reached_over_tls_with_a_password_that_is_never_logged() {
    let (world, dir) = (World::at(TUESDAY).await, TempDir::new().unwrap());
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    std::fs::write(dir.path().join("cert.pem"), identity.cert.pem()).unwrap();
    std::fs::write(dir.path().join("key.pem"), identity.signing_key.serialize_pem()).unwrap();
    let options = "--port 0 --tls-port PORT --tls-cert-file cert.pem --tls-key-file key.pem --tls-auth-clients no --requirepass the-right-password";
    let redis = Redis::start(dir, &options.split(' ').collect::<Vec<_>>()).await;
    let settings = |password| {
        format!(
            "cluster.url = 'rediss://:{password}@localhost:{}'\ncluster.ca_file = {:?}",
            redis.port,
            redis.dir.path().join("cert.pem")
        )
    };
    replicas(&world, 1, &settings("the-right-password")).await;

    let shut_out = world.start(&settings("the-wrong-password")).await;
    world.same_as_direct(&shut_out, QUOTE).await;
    shut_out.until_logged("Redis cannot be used").await;
    assert!(!shut_out.log().contains("the-wrong-password"));
}

#[tokio::test]
async fn a_killed_replica_has_spent_what_it_sent_and_not_what_it_queued() {
    let (world, redis) = (World::at(TUESDAY).await, Redis::plain().await);
    let settings =
        format!("{}consumers.loop.budget = 10\nupstream.max_concurrent = 6", redis.setting());
    let mut replicas = replicas(&world, 2, &settings).await;
    let call = |n| format!("/as/loop{}", numbered(n));
    world.api.hold();
    let _doomed = join_all((0..10).map(async |n| replicas[0].open_get(&call(n)).await)).await;
    world.until_open(4).await;
    replicas[0].until_metric("queue_length", 6).await;
    let refused = replicas[1].get(&call(10)).await;
    refused.assert_ours(429, "budget of 10");
    assert_eq!(refused.header("retry-after"), "1");
    replicas.remove(0).stop(Signal::SIGKILL).await;
    world.api.release();
    until_settled(&replicas, 6).await;
    for n in 10..16 {
        assert_eq!(replicas[0].get(&call(n)).await.status, 203);
    }
    replicas[0].get(&call(16)).await.assert_ours(429, "budget of 10");
}

#[tokio::test]
async fn one_permit_serves_three_replicas_and_stays_one_without_redis() {
    let (world, mut redis) = (World::at(TUESDAY).await, Redis::plain().await);
    world.api.add_account(TOKEN, Subscription { credits: 10_000_000, ..Subscription::default() });
    world.api.tune(|tuning| tuning.latency = Duration::from_millis(20));
    // The start-up check would wait its turn too.
    let settings =
        format!("{}upstream.verify_token = false\nupstream.max_concurrent = 1", redis.setting());
    let replicas = replicas(&world, 3, &settings).await;
    let loads = Vec::from_iter(replicas.iter().map(|replica| Load::on(replica, 3)));
    join_all(loads.iter().map(|load| load.until_served(5))).await;
    redis.stop();
    join_all(replicas.iter().map(|replica| replica.until_metric("cluster_connected", 0))).await;
    redis.restart().await;
    join_all(loads.iter().map(|load| load.until_served(5))).await;
    join_all(loads.into_iter().map(Load::end)).await;
    assert_eq!(world.stats().peak, 1);
}

#[tokio::test]
async fn a_replica_that_starts_without_redis_fits_beside_the_others() {
    let (world, mut redis) = (World::at(TUESDAY).await, Redis::plain().await);
    let mut replicas = replicas(&world, 2, &redis.setting()).await;
    redis.stop();
    join_all(replicas.iter().map(|replica| replica.until_logged("Redis cannot be used"))).await;
    replicas.push(world.start(&redis.setting()).await);
    world.api.hold();
    let loads = Vec::from_iter(replicas.iter().map(|replica| Load::on(replica, 30)));
    for (replica, queued) in replicas.iter().zip([6, 6, 28]) {
        replica.until_metric("queue_length", queued).await;
    }
    world.api.release();
    join_all(loads.into_iter().map(Load::end)).await;
    assert!(world.stats().peak <= 50);
}

#[tokio::test]
async fn a_wait_for_another_replica_is_a_shared_call_and_keeps_to_max_age() {
    let (world, redis) = (World::at(TUESDAY).await, Redis::plain().await);
    let replicas = replicas(&world, 3, &redis.setting()).await;
    world.api.hold();
    let first = replicas[0].spawn_get(HISTORY);
    world.until_open(1).await;
    world.advance(10.0);
    let strict = replicas[2].request("GET", HISTORY).header("cache-control", "max-age=5");
    let (easy, strict) = (replicas[1].spawn_get(HISTORY), tokio::spawn(Reply::of(strict)));
    redis.until_polled().await;
    world.api.release();
    let (first, easy, strict) = (first.await.unwrap(), easy.await.unwrap(), strict.await.unwrap());
    assert_eq!((easy.cost(), easy.header("cache-status")), (0, "rationd; fwd=miss; collapsed"));
    assert_eq!(
        (strict.cost(), strict.header("cache-status")),
        (first.cost(), "rationd; fwd=miss; stored")
    );
}

#[tokio::test]
async fn a_replica_that_stops_hands_over_its_ledger_and_a_purge_without_it_reaches_redis() {
    let (world, redis) = (World::at(TUESDAY).await, Redis::plain().await);
    let mut replicas = replicas(&world, 2, &redis.setting()).await;
    let cost = replicas[0].get(HISTORY).await.cost();
    replicas[0].stop(Signal::SIGTERM).await;
    replicas[1].until_metric("credits_remaining", world.stats().remaining as usize).await;
    assert!(replicas[1].get(HISTORY).await.is_hit());

    let mut purge = world.command(&replicas[0].dir, &redis.setting());
    purge.args(["--listen", replicas[0].address(), "purge", "--all"]);
    let (worked, output) = run(purge).await;
    assert!(worked && output.contains("Redis and the running replicas are purged"), "{output}");
    until("it is bought again", async || replicas[1].get(HISTORY).await.cost() == cost).await;
}

#[tokio::test]
async fn a_spent_budget_stays_spent_for_a_callers_own_token_and_after_a_crash() {
    let (world, redis) = (World::at(TUESDAY).await, Redis::plain().await);
    world.api.add_account("a-callers-own-token", Subscription::default());
    let settings = format!("{}consumers.loop.budget = 3", redis.setting());
    let mut replicas = replicas(&world, 2, &settings).await;
    let ask = async |replica: &Daemon, n| {
        let own = [("authorization", "Bearer a-callers-own-token")];
        replica.get_with(&format!("/as/loop{}", numbered(n)), &own).await
    };
    // The ledger is on disk with one credit spent, and the other two will not get there in time.
    assert_eq!(ask(&replicas[0], 0).await.status, 203);
    replicas[0].stop(Signal::SIGTERM).await;
    let dir = replicas[0].dir.clone();
    replicas[0] = Daemon::launch(world.command(&dir, &settings)).await;
    assert_eq!([ask(&replicas[0], 1).await.status, ask(&replicas[0], 2).await.status], [203; 2]);
    until("Redis has both", async || ask(&replicas[1], 3).await.header("retry-after") != "1").await;
    replicas[0].stop(Signal::SIGKILL).await;
    replicas[0] = Daemon::launch(world.command(&dir, &settings)).await;
    for replica in &replicas {
        ask(replica, 3).await.assert_ours(429, "budget of 3");
    }
    assert_eq!(world.api.stats("a-callers-own-token").billed, 3);
}
