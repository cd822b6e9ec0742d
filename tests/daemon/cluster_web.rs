//! Replicas in the `http` profile.

use futures_util::future::join_all;
use nix::sys::signal::Signal;

use crate::cluster_rig::*;
use crate::rig::*;

fn settings(redis: &Redis) -> String {
    format!("{}upstream.profile = 'http'\nupstream.token = '{TOKEN}'\n", redis.setting())
}

async fn start(count: usize, more: &str) -> (World, Redis, Vec<Daemon>) {
    let (world, redis) = (World::at(TUESDAY).await, Redis::plain().await);
    world.api.tune(|tuning| tuning.cache_control = Some("max-age=600".into()));
    let replicas = replicas(&world, count, &(settings(&redis) + more)).await;
    (world, redis, replicas)
}

async fn write(world: &World, replica: &Daemon) {
    world.advance(1.0);
    world.fail(1, reply(200, &[], "done"));
    assert_eq!(Reply::of(replica.request("PUT", QUOTE)).await.status, 200);
}

#[tokio::test]
async fn answers_and_writes_are_shared_but_no_secret_is() {
    let (world, redis, replicas) = start(2, "").await;
    replicas[0].get(QUOTE).await;
    replicas[1].get(QUOTE).await;
    assert_eq!(world.stats().billed, 1);
    assert_eq!(
        replicas[0].get(&format!("{QUOTE}?apikey=nobody-configured-this")).await.status,
        203
    );
    world.fail(1, reply(200, &[("cache-control", "max-age=600")], "me"));
    replicas[0].get(&format!("/v1/bot{TOKEN}/me")).await;
    assert!(replicas[0].get(&format!("/v1/bot{TOKEN}/me")).await.is_hit());
    world.fail(1, reply(200, &[("cache-control", "max-age=600"), ("set-cookie", "sid=1")], "in"));
    replicas[0].get("/v1/cookie").await;
    assert!(replicas[0].get("/v1/cookie").await.is_hit());
    let spelt_out = TOKEN.replace('-', "%2d");
    for (target, header) in [
        (format!("/v1/{spelt_out}"), ("accept", "*/*")),
        (format!("/v1/{TOKEN}"), ("authorization", "another")),
        ("/v1/cookie/echo".to_owned(), ("cookie", "sid=1")),
    ] {
        world.fail(1, reply(200, &[("cache-control", "max-age=600")], "sid=1"));
        assert_eq!(replicas[0].get_with(&target, &[header]).await.status, 200);
    }
    // Items are posted in order, so this one comes after any of those.
    replicas[0].get(HISTORY).await;
    assert_ne!(replicas[1].get(HISTORY).await.header("cache-status"), "rationd; fwd=miss; stored");
    for secret in ["*nobody*", "*0123456789*", "*item:*cookie*"] {
        assert_eq!(redis.query::<Vec<String>>(&["KEYS", secret]).await, [""; 0]);
    }
    write(&world, &replicas[0]).await;
    until("the write has reached the other", async || !replicas[1].get(QUOTE).await.is_hit()).await;
}

#[tokio::test]
async fn a_write_made_without_redis_is_announced_when_it_is_back() {
    let (world, mut redis, replicas) = start(2, "").await;
    replicas[1].get(QUOTE).await;
    redis.stop();
    replicas[0].until_metric("cluster_connected", 0).await;
    write(&world, &replicas[0]).await;
    assert!(replicas[1].get(QUOTE).await.is_hit());
    redis.restart().await;
    until("the write has reached the other", async || !replicas[1].get(QUOTE).await.is_hit()).await;
}

#[tokio::test]
async fn an_answer_that_raced_with_a_write_reaches_no_replica() {
    let (world, redis, replicas) = start(2, "").await;
    world.api.hold();
    let racing = replicas[1].spawn_get(QUOTE);
    world.until_open(1).await;
    // Stopped, it finds the answer waiting before it can hear of the write.
    replicas[1].signal(Signal::SIGSTOP);
    world.api.release();
    world.until_open(0).await;
    write(&world, &replicas[0]).await;
    until("Redis knows of the write", async || {
        redis.query::<Vec<String>>(&["KEYS", "*:cutoffs"]).await.len() == 1
    })
    .await;
    world.advance(1.0);
    replicas[1].signal(Signal::SIGCONT);
    racing.await.unwrap();
    until("its claim is released", async || {
        redis.query::<Vec<String>>(&["KEYS", "*:claim:*"]).await.is_empty()
    })
    .await;
    let newcomer = world.start(&settings(&redis)).await;
    newcomer.until_metric("cluster_connected", 1).await;
    assert_eq!(newcomer.get(QUOTE).await.header("cache-status"), "rationd; fwd=miss; stored");
}

#[tokio::test]
async fn a_slow_call_holds_up_no_other_credential() {
    let (world, _redis, replicas) = start(2, "retry.wait_budget = '10m'").await;
    world.api.add_account("another-token-0123", Default::default());
    world.api.hold();
    let _slow = replicas[0].open_get(QUOTE).await;
    world.until_open(1).await;
    let _other = tokio::spawn(Reply::of(
        replicas[1].request("GET", QUOTE).bearer_auth("another-token-0123"),
    ));
    until("it is sent at once", async || world.api.stats("another-token-0123").open == 1).await;
}

#[tokio::test]
async fn a_budget_holds_though_each_replica_reads_a_countdown_differently() {
    let (world, _redis, replicas) = start(2, "consumers.loop.budget = 10").await;
    let counting_down = |seconds| {
        reply(
            200,
            &[
                ("x-ratelimit-limit", "999"),
                ("x-ratelimit-remaining", "900"),
                ("x-ratelimit-reset", seconds),
            ],
            "",
        )
    };
    for (replica, seconds) in replicas.iter().zip(["600", "601"]) {
        world.fail(1, counting_down(seconds));
        replica.get(QUOTE).await;
    }
    world.fail_always("/v1/", counting_down("600"));
    let burst =
        (0..40).map(async |n| replicas[n % 2].get(&format!("/as/loop{}", numbered(n))).await);
    assert_eq!(join_all(burst).await.iter().filter(|reply| reply.status == 200).count(), 10);
}

#[tokio::test]
async fn a_short_window_starts_with_a_whole_budget_on_every_replica() {
    let (world, _redis, replicas) =
        start(2, "upstream.rate = '100/1s'\nconsumers.loop.budget = 3").await;
    world.fail_always("/v1/", reply(200, &[], ""));
    for n in 0..12 {
        let (replica, target) = (&replicas[n / 3 % 2], format!("/as/loop{}", numbered(n)));
        until("it is served", async || replica.get(&target).await.status == 200).await;
        world.advance(if n % 3 == 2 { 1.0 } else { 0.0 });
    }
}

#[tokio::test]
async fn a_write_to_a_url_with_a_secret_is_announced_without_it() {
    let (world, redis, replicas) = start(2, "").await;
    let target = format!("{QUOTE}?apikey=private");
    replicas[1].get(&target).await;
    assert!(replicas[1].get(&target).await.is_hit());
    world.fail(1, reply(200, &[], "done"));
    Reply::of(replicas[0].request("PUT", &target)).await;
    until("the write has reached the other", async || !replicas[1].get(&target).await.is_hit())
        .await;
    let key = &redis.query::<Vec<String>>(&["KEYS", "*:notices"]).await[0];
    assert!(
        !redis.query::<Vec<String>>(&["ZRANGE", key, "0", "-1"]).await.concat().contains("private")
    );
}
