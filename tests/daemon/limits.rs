//! Permits, the queue, and fetches that callers share.

use futures_util::future::join_all;
use rationd::simulator::ScriptedFault;

use crate::rig::*;

#[tokio::test]
async fn a_thousand_different_requests_peak_at_exactly_fifty() {
    let (world, daemon) = start("").await;
    world.api.hold();
    let callers: Vec<_> = (0..1000).map(|n| daemon.spawn_get(&numbered(n))).collect();
    daemon.until_metric("queue_length", 950).await;
    world.until_open(50).await;
    // The window slides: one call's end lets exactly one more start.
    world.api.release_some(1);
    until("one more is sent", async || world.stats().calls == 51).await;
    world.api.release();
    assert!(join_all(callers).await.into_iter().all(|reply| reply.unwrap().status == 203));
    let stats = world.stats();
    assert_eq!((stats.peak, stats.refused, stats.calls), (50, 0, 1000));
    assert_eq!(daemon.metric("permits_in_use").await, 0.0);
}

#[tokio::test]
async fn a_thousand_identical_requests_cost_one_call() {
    let (world, daemon) = start("").await;
    world.api.tune(|tuning| tuning.latency = std::time::Duration::from_millis(300));
    for (target, calls) in [(QUOTE, 1), (&quotes("A,B,C"), 2), (HISTORY, 3)] {
        let replies = join_all((0..1000).map(|_| daemon.get(target))).await;
        let direct = world.api.oracle(TOKEN, target);
        assert!(replies.iter().all(|reply| reply.body == direct.body));
        assert_eq!(
            (replies.iter().map(Reply::cost).sum::<i64>(), world.stats().calls),
            (direct.cost, calls)
        );
    }
}

#[tokio::test]
async fn queued_callers_that_hang_up_are_never_sent() {
    let (world, daemon) = start("upstream.max_concurrent = 1").await;
    world.api.hold();
    let first = daemon.spawn_get(QUOTE);
    world.until_open(1).await;
    let six = join_all((0..6).map(async |n| daemon.open_get(&numbered(n)).await)).await;
    daemon.until_metric("queue_length", 6).await;
    let seventh = daemon.spawn_get(&numbered(7));
    daemon.until_metric("queue_length", 7).await;
    drop(six);
    daemon.until_metric("queue_length", 1).await;
    world.api.release();
    assert_eq!(
        (first.await.unwrap().status, seventh.await.unwrap().status, world.stats().calls),
        (203, 203, 2)
    );
}

#[tokio::test]
async fn a_shared_fetch_outlives_the_caller_that_started_it() {
    let (world, daemon) = start("").await;
    world.api.hold();
    let first = daemon.open_get(HISTORY).await;
    world.until_open(1).await;
    let nine: Vec<_> = (0..9).map(|_| daemon.spawn_get(HISTORY)).collect();
    drop(first);
    assert_eq!(daemon.metric("permits_in_use").await, 1.0);
    world.api.release();
    let direct = world.api.oracle(TOKEN, HISTORY);
    assert!(join_all(nine).await.into_iter().all(|reply| reply.unwrap().body == direct.body));
    assert_eq!((world.stats().calls, world.stats().billed), (1, direct.cost));
}

#[tokio::test]
async fn a_call_outlasts_its_callers_wait_and_their_retry_joins_it() {
    let (world, daemon) = start("retry.wait_budget = '300ms'").await;
    world.api.hold();
    daemon.get(HISTORY).await.assert_ours(504, "ask again");
    daemon.get(HISTORY).await.assert_ours(504, "ask again");
    world.api.release();
    daemon.until_metric("permits_in_use", 0).await;
    until("it is cached", async || daemon.get(HISTORY).await.is_hit()).await;
    assert_eq!(world.stats().calls, 1);
}

#[tokio::test]
async fn stalled_bodies_hold_their_permits_until_the_deadline_and_hits_go_on() {
    let (world, daemon) =
        start("upstream.idle_timeout = '3s'\nretry.max_retries = 0\nbreaker.enabled = false").await;
    daemon.get(HISTORY).await;
    world.fail(50, ScriptedFault::StallBody);
    let stalled: Vec<_> = (0..50).map(|n| daemon.spawn_get(&numbered(n))).collect();
    daemon.until_metric("credits_spent_total", 51).await;
    let behind = daemon.spawn_get(QUOTE);
    assert!(daemon.get(HISTORY).await.is_hit());
    assert_eq!(
        (daemon.get("/healthz").await.status, daemon.get("/readyz").await.status),
        (200, 200)
    );
    join_all(stalled)
        .await
        .into_iter()
        .for_each(|reply| reply.unwrap().assert_ours(500, "stalled"));
    assert_eq!(behind.await.unwrap().status, 203);
    daemon.until_metric("permits_in_use", 0).await;
}

#[tokio::test]
async fn a_full_queue_refuses_only_the_consumer_that_filled_it() {
    let (world, daemon) = start("upstream.max_concurrent = 1\nupstream.max_queue = 2").await;
    world.api.hold();
    let mut served: Vec<_> = (0..3).map(|n| daemon.spawn_get(&numbered(n))).collect();
    daemon.until_metric("queue_length", 2).await;
    for n in 10..40 {
        daemon.get(&numbered(n)).await.assert_ours(429, "upstream.max_queue");
    }
    served.push(daemon.spawn_get(&format!("/as/other{QUOTE}")));
    daemon.until_metric("queue_length", 3).await;
    world.api.release();
    assert!(join_all(served).await.into_iter().all(|reply| reply.unwrap().status == 203));
    assert_eq!(daemon.get(&numbered(50)).await.status, 203);
}

#[tokio::test]
async fn another_program_on_the_account_makes_us_use_fewer_permits() {
    let (world, daemon) = start("retry.backoff = '200ms'").await;
    world.api.tune(|tuning| {
        (tuning.max_concurrent, tuning.latency) = (40, std::time::Duration::from_millis(500))
    });
    let replies = join_all((0..100).map(async |n| daemon.get(&numbered(n)).await)).await;
    assert!(replies.iter().all(|reply| reply.status == 203));
    assert!(world.stats().refused > 0 && daemon.metric("permits_limit").await < 50.0);
}

#[tokio::test]
async fn an_oversized_answer_is_refused_and_not_bought_again() {
    let (world, daemon) = start("upstream.max_response = '10KiB'").await;
    for gzip in [true, false] {
        world.api.tune(|tuning| tuning.gzip = gzip);
        daemon.get(HISTORY).await.assert_ours(500, "upstream.max_response");
    }
    assert_eq!(world.stats().calls, 2);
}
