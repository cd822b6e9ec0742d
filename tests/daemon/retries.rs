//! Retries, the status gate and the ledger.

use futures_util::future::join_all;
use rationd::simulator::{ScriptedFault, Subscription};

use crate::rig::*;

#[tokio::test]
async fn temporary_failures_are_retried_three_times_and_then_passed_on() {
    let (world, daemon) = start(QUICK).await;
    for fault in [error(502), ScriptedFault::Disconnect, error(429)] {
        world.fail(1, fault);
    }
    world.same_as_direct(&daemon, QUOTE).await;
    for cause in ["unavailable", "network", "rate_limit"] {
        assert_eq!(
            daemon.metric(&format!(r#"retries_total{{upstream="primary",cause="{cause}"}}"#)).await,
            1.0
        );
    }
    world.fail(3, error(598));
    world.fail(1, ScriptedFault::Disconnect);
    let last_real = daemon.get(&numbered(1)).await;
    assert_eq!(
        (last_real.status, &last_real.json()["errmsg"], world.stats().calls),
        (598, &"scripted".into(), 8)
    );
    assert_eq!(last_real.header("x-api-ratelimit-remaining"), "99999");
}

#[tokio::test]
async fn permanent_failures_are_passed_on_after_one_call() {
    let (world, daemon) = start(QUICK).await;
    for (calls, status) in (1..).zip([500, 400, 401, 402, 403, 404, 413, 204]) {
        world.fail(1, reply(status, &[], ""));
        assert_eq!((daemon.get(QUOTE).await.status, world.stats().calls), (status, calls));
    }
}

#[tokio::test]
async fn no_permit_is_held_during_a_back_off() {
    let (world, daemon) = start("upstream.max_concurrent = 1\nretry.backoff = '30s'").await;
    world.fail(1, error(503));
    let _backing_off = daemon.open_get(QUOTE).await;
    daemon.until_metric("retries_total", 1).await;
    assert_eq!((daemon.get(HISTORY).await.status, world.stats().calls), (203, 2));
}

#[tokio::test]
async fn a_cut_body_is_never_served_and_is_bought_again_only_if_cheap() {
    let (world, daemon) = start(QUICK).await;
    world.fail(1, ScriptedFault::CutBody);
    assert_eq!(world.same_as_direct(&daemon, &quotes("A,B,C")).await.cost(), 6);
    world.fail(1, ScriptedFault::CutBody);
    let dear = daemon.get("/v1/options/chain/SPY/").await;
    dear.assert_ours(500, "80 credits");
    assert_eq!((dear.cost(), world.stats().calls), (80, 3));
    assert_eq!(world.same_as_direct(&daemon, "/v1/options/chain/SPY/").await.cost(), 80);
}

#[tokio::test]
async fn a_strange_retry_after_causes_no_long_sleep_and_no_tight_loop() {
    for value in ["3600", "9999999999", "-1", "Thu, 01 Jan 2015 00:00:00 GMT", "NaN", "soon"] {
        let (world, daemon) = start(QUICK).await;
        world.fail_always("/v1/", reply(503, &[("retry-after", value)], ""));
        assert_eq!((daemon.get(QUOTE).await.status, world.stats().calls), (503, 4), "{value}");
        if !value.ends_with("GMT") {
            daemon.until_logged("ignoring the upstream's Retry-After").await;
        }
    }
}

#[tokio::test]
async fn a_retry_after_that_does_not_fit_is_passed_on_and_pauses_the_account_for_ten_minutes_at_most()
 {
    let (world, daemon) = start("").await;
    world.fail(1, reply(503, &[("retry-after", "120")], ""));
    assert_eq!(daemon.get(QUOTE).await.header("retry-after"), "120");
    world.fail(1, reply(429, &[("retry-after", "9999999999")], ""));
    assert_eq!(daemon.get(QUOTE).await.header("retry-after"), "9999999999");
    let paused = daemon.get(HISTORY).await;
    paused.assert_ours(429, "pause");
    assert_eq!((paused.header("retry-after"), world.stats().calls), ("600", 2));

    world.advance(600.0);
    world.api.hold();
    let callers: Vec<_> = (0..5).map(|n| daemon.spawn_get(&numbered(n))).collect();
    daemon.until_metric("permits_in_use", 5).await;
    world.until_open(1).await;
    assert_eq!(world.stats().calls, 3);
    world.api.release();
    assert!(join_all(callers).await.into_iter().all(|reply| reply.unwrap().status == 203));
}

#[tokio::test]
async fn retry_after_overrides_the_back_off_and_the_preflight() {
    let (world, daemon) = start("retry.backoff = '1h'\nretry.max_backoff = '1h'").await;
    world.run_from(TUESDAY);
    let reset = new_york("2026-03-11 09:30").seconds().to_string();
    let gone = [("limit", "100000"), ("remaining", "0"), ("reset", &reset), ("consumed", "0")]
        .map(|(name, value)| (format!("x-api-ratelimit-{name}"), value));
    let mut headers: Vec<_> = gone.iter().map(|(name, value)| (name.as_str(), *value)).collect();
    headers.push(("retry-after", "0.2"));
    world.fail(1, reply(429, &headers, ""));
    assert_eq!(daemon.get(QUOTE).await.header("rationd-remaining"), "99999");
}

#[tokio::test]
async fn an_outage_is_not_multiplied() {
    let (world, daemon) = start(&format!("{QUICK}breaker.enabled = false")).await;
    world.fail_always("/v1/", error(503));
    let began = std::time::Instant::now();
    join_all((0..50).map(async |n| {
        for _sdk_attempt in 0..4 {
            assert_eq!(daemon.get(&numbered(n)).await.status, 503);
        }
    }))
    .await;
    let allowed = 200 + 40 + 10 * (1 + began.elapsed().as_secs() / 9);
    assert!((201..=allowed).contains(&world.stats().calls), "{}", world.stats().calls);
}

#[tokio::test]
async fn an_offline_service_ends_the_retries_and_the_status_page_is_asked_once() {
    let (world, daemon) = start(&format!("{QUICK}breaker.enabled = false")).await;
    world.api.tune(|tuning| tuning.offline = vec!["/v1/stocks/quotes/".into()]);
    world.fail_always("/v1/", error(503));
    daemon.get(QUOTE).await;
    until("the page is read", async || {
        daemon.report().await["services"]["/v1/stocks/quotes/"] == false
    })
    .await;
    let calls_for = async |target| {
        let before = world.stats().calls;
        assert_eq!(daemon.get(target).await.status, 503);
        world.stats().calls - before
    };
    let pages =
        || world.api.log().into_iter().filter(|call| call.target == "/status/").collect::<Vec<_>>();
    assert_eq!((calls_for(QUOTE).await, calls_for(HISTORY).await, pages().len()), (1, 4, 1));
    assert!(!pages()[0].headers.contains_key("authorization"));

    world.advance(280.0);
    world.fail_always("/status/", error(500));
    assert_eq!(calls_for(QUOTE).await, 1);
    daemon.until_logged("could not refresh /status/").await;
    world.advance(20.0);
    assert_eq!(calls_for(QUOTE).await, 4);
}

#[tokio::test]
async fn with_the_credits_gone_history_is_served_and_nothing_is_sent() {
    let world = World::at(TUESDAY).await;
    world.api.add_account(TOKEN, Subscription { credits: 3, ..Subscription::default() });
    let daemon = world.start("").await;
    daemon.get(HISTORY).await;
    assert_eq!(daemon.get(&quotes("A,B,C,D")).await.header("rationd-remaining"), "-2");
    let refused = daemon.get(QUOTE).await;
    refused.assert_ours(429, "2026-03-11 09:30:00 EDT");
    assert_eq!((refused.header("retry-after"), world.stats().calls), ("81000", 2));
    assert_eq!(daemon.get("/user/").await.json()["x-ratelimit-requests-remaining"], -2);

    let budget = async || {
        let hit = daemon.get(HISTORY).await;
        assert!(hit.is_hit());
        ["limit", "remaining", "reset", "consumed"]
            .map(|name| hit.header(&format!("x-api-ratelimit-{name}")).parse::<i64>().unwrap())
    };
    assert_eq!(budget().await, [3, 1, new_york("2026-03-11 09:30").seconds(), 0]);
    world.jump_to("2026-03-11 09:30");
    assert_eq!(budget().await, [3, 3, new_york("2026-03-12 09:30").seconds(), 0]);
    assert_eq!(daemon.get(QUOTE).await.status, 203);
}

#[tokio::test]
async fn a_burst_stops_at_the_last_credit_without_a_429_from_upstream() {
    let (world, daemon) = start("upstream.advertise_zero = true").await;
    world.api.spend_outside(TOKEN, 99_979);
    assert_eq!(daemon.get(QUOTE).await.header("rationd-remaining"), "20");
    let replies = join_all((0..100).map(async |n| daemon.get(&numbered(n)).await)).await;
    assert_eq!(
        (replies.iter().filter(|reply| reply.status == 203).count(), world.stats().refused),
        (20, 0)
    );
    assert_eq!(daemon.get(QUOTE).await.header("x-api-ratelimit-remaining"), "0");
}

#[tokio::test]
async fn a_reset_that_fits_the_wait_budget_is_waited_for() {
    let world = World::at("2026-03-10 11:00:58").await;
    world.api.add_account(
        TOKEN,
        Subscription { credits: 1, per_minute: true, ..Subscription::default() },
    );
    let daemon = world.start("").await;
    daemon.get(QUOTE).await;
    let waiting = daemon.spawn_get(HISTORY);
    daemon.until_metric(r#"retries_total{upstream="primary",cause="reset"}"#, 1).await;
    world.advance(2.0);
    assert_eq!((waiting.await.unwrap().status, world.stats().refused), (203, 0));
}

#[tokio::test]
async fn a_second_address_pauses_that_account_for_five_minutes() {
    let (world, daemon) = start("").await;
    world.api.add_account("other", Subscription::default());
    world.fail(
        1,
        reply(403, &[], r#"{"s":"error","errmsg":"Access denied.","authorizedIP":"192.0.2.1"}"#),
    );
    assert_eq!(daemon.get(QUOTE).await.status, 403);
    world.advance(299.0);
    daemon.get(QUOTE).await.assert_ours(403, "second IP address");
    assert_eq!(
        (daemon.get(&format!("{QUOTE}?token=other")).await.status, world.stats().calls),
        (203, 1)
    );
    world.advance(1.0);
    assert_eq!(daemon.get(QUOTE).await.status, 203);
}
