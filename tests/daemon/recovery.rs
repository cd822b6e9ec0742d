//! The daemon recovers from its own troubles, and one caller's load locks nobody out.

use futures_util::future::join_all;
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::io::{AsyncWriteExt, BufReader};

use crate::cluster_rig::{Redis, replicas, until_settled};
use crate::rig::*;
use crate::router::Router;
use crate::web_rig::*;

#[tokio::test]
async fn upstream_calls_go_on_while_the_disk_hangs() {
    let (world, daemon) = start("").await;
    daemon.get(HISTORY).await;
    // Opening a named pipe for writing waits for ever, as an operation on a dead disk does.
    let state = world.dir().join("state");
    std::fs::remove_file(state.join("rationd.pid")).unwrap();
    let mkfifo = std::process::Command::new("mkfifo").arg(state.join("rationd.pid")).status();
    assert!(mkfifo.unwrap().success());
    std::fs::remove_file(state.join("rationd.db")).unwrap();
    let history = |n| format!("/v1/stocks/candles/5/S{n}/?from=2026-02-02&to=2026-02-06");
    let statuses = join_all((0..600).map(async |n| daemon.get(&history(n)).await.status));
    assert_eq!(surely("they are answered", statuses).await, [203; 600]);
    assert!(!state.join("rationd.db").exists(), "the disk did not hang");
}

#[tokio::test]
async fn dead_pooled_connections_are_not_the_upstreams_failure() {
    let world = World::at(TUESDAY).await;
    let router = Router::before(&world.api_url).await;
    // An answer that had to wait for a back-off would never come.
    let mut command = world.command(&world.dir(), "retry.backoff = '1h'");
    command.env("RATIOND_UPSTREAM__URL", &router.url);
    let daemon = Daemon::launch(command).await;
    world.api.hold();
    let callers = Vec::from_iter((0..50).map(|n| daemon.spawn_get(&numbered(n))));
    world.until_open(50).await;
    world.api.release();
    join_all(callers).await;

    router.forget_connections();
    let statuses = join_all((50..70).map(async |n| daemon.get(&numbered(n)).await.status));
    assert_eq!(statuses.await, [203; 20]);
    assert_eq!(daemon.metric("breaker_open{").await, 0.0);
}

#[tokio::test]
async fn running_out_of_descriptors_does_not_open_the_breaker() {
    let world = World::at(TUESDAY).await;
    let command = under_limits(&world.command(&world.dir(), QUICK), "ulimit -n 80");
    let daemon = Daemon::launch(command).await;
    // There is room for 40 callers, but not for an upstream connection for each.
    world.api.hold();
    let mut callers = join_all((0..38).map(|_| daemon.open(""))).await;
    for (n, caller) in callers.iter_mut().enumerate() {
        let request = format!("GET {} HTTP/1.1\r\nHost: localhost\r\n\r\n", numbered(n));
        caller.write_all(request.as_bytes()).await.unwrap();
    }
    let answers = callers.iter_mut().map(async |it| read_past(&mut BufReader::new(it), "}").await);
    for answer in FuturesUnordered::from_iter(answers).take(5).collect::<Vec<_>>().await {
        assert!(answer.contains("was not sent") && answer.contains("open files"), "{answer}");
    }
    world.api.release();
    drop(callers);
    until("there is room again", async || daemon.request("GET", "/healthz").send().await.is_ok())
        .await;
    assert_eq!(daemon.get(QUOTE).await.status, 203);
    assert_eq!(daemon.metric("breaker_open{").await, 0.0);
}

#[tokio::test]
async fn an_app_that_was_just_active_gets_a_permit_beside_fifty_long_polls() {
    let web = Web::start("").await;
    web.always(200, "");
    web.get("/as/notebook/a").await;
    web.by_hand();
    let _pollers = Vec::from_iter((0..50).map(|n| web.spawn(&format!("/as/bot/poll/{n}"), "")));
    let _polls = join_all((0..48).map(|_| web.next())).await;
    web.daemon.until_metric("queue_length", 2).await;
    web.always(200, "");
    assert_eq!(web.get("/as/notebook/b").await.status, 200);
}

#[tokio::test]
async fn a_call_that_nobody_waits_for_and_that_cannot_be_cached_is_cancelled() {
    let web = Web::start("upstream.timeout = '10m'").await;
    let caller = web.open("/poll", "cache-control: no-store").await;
    let mut poll = web.next().await;
    drop(caller);
    poll.until_closed().await;
    web.daemon.until_metric("permits_in_use", 0).await;
}

#[tokio::test]
async fn a_timeout_says_truly_whether_the_call_was_sent() {
    let web = Web::start(
        "upstream.max_concurrent = 1\nretry.wait_budget = '1s'\nserver.request_timeout = '1s'",
    )
    .await;
    let (_sent, _call) = (web.spawn("/sent", ""), web.next().await);
    web.get("/queued").await.assert_ours(504, "no call was sent");

    let (world, daemon) = start("retry.wait_budget = '1s'\nserver.request_timeout = '1s'").await;
    world.api.hold();
    daemon.get(QUOTE).await.assert_ours(504, "a call already sent");
}

#[tokio::test]
async fn coordination_outlives_cached_data_in_a_full_redis() {
    for (policy, warnings) in [("noeviction", 1), ("volatile-lru", 0)] {
        let options = ["--port", "PORT", "--maxmemory", "3mb", "--maxmemory-policy", policy];
        let redis = Redis::start(tempfile::TempDir::new().unwrap(), &options).await;
        let world = World::at(TUESDAY).await;
        let daemons = replicas(&world, 2, &redis.setting()).await;
        until_settled(&daemons, 50).await;
        daemons[0].get(QUOTE).await;
        daemons[0].purge(serde_json::json!({"symbol": "SPY"})).await;
        let lasting_keys = async || {
            let script = "local n = 0 for _, key in ipairs(redis.call('KEYS', '*')) do \
                          if redis.call('TTL', key) == -1 then n = n + 1 end end return n";
            redis.query::<usize>(&["EVAL", script, "0"]).await
        };
        until("coordination keys exist", async || lasting_keys().await > 0).await;
        for n in 0..40 {
            let target = format!("/v1/stocks/candles/1/S{n}/?from=2026-02-02&to=2026-02-27");
            assert_eq!(daemons[0].get(&target).await.status, 203);
        }
        let sign = if warnings == 1 { "errorstat_OOM" } else { "evicted_keys:" };
        until("Redis is full", async || {
            let info = redis.query::<String>(&["INFO", "everything"]).await;
            info.contains(sign) && (warnings == 1 || !info.contains("evicted_keys:0"))
        })
        .await;
        daemons[1].purge(serde_json::json!({"symbol": "QQQ"})).await;
        until_settled(&daemons, 50).await;
        assert!(lasting_keys().await > 0);
        assert_eq!(daemons[0].log().matches("Redis is full").count(), warnings, "{policy}");
        assert!(daemons.iter().all(|daemon| !daemon.log().contains("Redis cannot be used")));
    }
}
