//! When calls to a failing service stop, and when they start again.

use rationd::simulator::{ScriptedFault, Subscription};

use crate::mock_providers::*;
use crate::rig::*;

const ONE_TRY: &str = "retry.max_retries = 0\n";
const OTHER: (&str, &str) = ("authorization", "Bearer another-token");

async fn is_open(daemon: &Daemon) -> bool {
    daemon.metric(r#"breaker_open{upstream="primary"}"#).await == 1.0
}

/// Whether asking for a quote reaches the upstream.
async fn gets_through(world: &World, daemon: &Daemon) -> bool {
    let calls = world.stats().calls;
    daemon.get(QUOTE).await;
    world.stats().calls > calls
}

async fn trip(world: &World, daemon: &Daemon, fault: ScriptedFault) {
    world.fail_always("/v1/stocks/quotes", fault);
    for _ in 0..10 {
        assert!(gets_through(world, daemon).await);
    }
    assert!(is_open(daemon).await);
}

#[tokio::test]
async fn the_tenth_failure_opens_it_for_that_service_alone() {
    for fault in [error(500), error(503), ScriptedFault::Disconnect, ScriptedFault::CutBody] {
        let (world, daemon) = start(ONE_TRY).await;
        world.api.add_account("another-token", Subscription::default());
        // The first hang-up is on a pooled connection, which may have died by itself.
        let uncounted = u64::from(fault == ScriptedFault::Disconnect);
        if uncounted > 0 {
            world.fail_always("/status/", ScriptedFault::Disconnect);
            world.fail(1, ScriptedFault::Disconnect);
            assert!(gets_through(&world, &daemon).await);
        }
        trip(&world, &daemon, fault).await;
        for barred in [daemon.get(QUOTE).await, daemon.get_with(QUOTE, &[OTHER]).await] {
            barred.assert_ours(503, "it has been failing");
            assert_eq!(barred.header("retry-after"), "5");
        }
        assert_eq!(world.stats().calls, 10 + uncounted);
        world.costs(&daemon, &[HISTORY, &price("SPY")]).await;
        daemon.until_logged("the breaker is open").await;
    }
}

#[tokio::test]
async fn the_failures_must_be_most_of_the_traffic() {
    let (world, daemon) = start("").await;
    for n in 0..12 {
        world.same_as_direct(&daemon, &numbered(n)).await;
        world.fail(1, error(500));
        assert_eq!(daemon.get(QUOTE).await.status, 500);
    }
    assert!(!is_open(&daemon).await);
    world.fail(1, error(500));
    assert!(gets_through(&world, &daemon).await && is_open(&daemon).await);
}

#[tokio::test]
async fn the_failures_must_be_recent() {
    let (world, daemon) = start("").await;
    world.fail_always("/v1/", error(500));
    for _ in 0..20 {
        assert!(gets_through(&world, &daemon).await);
        world.advance(7.0);
    }
    assert!(!is_open(&daemon).await);
}

#[tokio::test]
async fn an_offline_status_opens_it_once_a_call_has_failed() {
    let (world, daemon) = start(QUICK).await;
    world.api.tune(|tuning| tuning.offline = vec!["/v1/stocks/quotes/".to_owned()]);
    daemon.get("/status/").await;
    world.same_as_direct(&daemon, &numbered(1)).await;
    world.fail(1, error(500));
    daemon.get(&price("SPY")).await;
    assert!(!is_open(&daemon).await);
    world.fail(1, error(503));
    assert_eq!((daemon.get(QUOTE).await.status, world.stats().calls), (503, 3));
    assert!(!gets_through(&world, &daemon).await);
    // The page lags behind the service, so it does not hold back the probe.
    world.advance(5.0);
    world.same_as_direct(&daemon, QUOTE).await;
    assert!(!is_open(&daemon).await);
}

#[tokio::test]
async fn it_probes_after_five_seconds_doubling_to_thirty_and_a_success_closes_it() {
    let (world, daemon) = start(QUICK).await;
    trip(&world, &daemon, error(500)).await;
    world.api.clear_script();
    world.fail_always("/v1/", error(503));
    for (calls, rest) in (11..).zip([5.0, 10.0, 20.0, 30.0, 30.0]) {
        world.advance(rest - 0.5);
        assert!(!gets_through(&world, &daemon).await, "{rest}");
        world.advance(0.5);
        assert_eq!((daemon.get(QUOTE).await.status, world.stats().calls), (503, calls), "{rest}");
    }
    world.api.clear_script();
    world.advance(30.0);
    world.costs(&daemon, &[numbered(1), numbered(2)]).await;
    daemon.until_logged("the breaker is closed again").await;
}

#[tokio::test]
async fn while_one_request_probes_the_others_get_their_fallback() {
    let (world, daemon, _) = with_providers(TUESDAY, ["finnhub"], "").await;
    trip(&world, &daemon, error(500)).await;
    world.api.clear_script();
    world.api.hold();
    world.advance(5.0);
    let _probe = daemon.open_get(QUOTE).await;
    world.until_open(1).await;
    for n in 0..3 {
        assert_eq!(daemon.get(&numbered(n)).await.source(), "finnhub");
    }
    assert_eq!(world.stats().calls, 11);
    world.api.release();
    until("it closes", async || !is_open(&daemon).await).await;
    world.same_as_direct(&daemon, &numbered(1)).await;
}

#[tokio::test]
async fn a_caller_who_joins_a_hanging_call_gets_its_fallback_first() {
    let (world, daemon, _) = with_providers(TUESDAY, ["finnhub"], "").await;
    world.api.hold();
    let first = daemon.spawn_get(QUOTE);
    world.until_open(1).await;
    world.advance(5.0);
    assert_eq!(daemon.get(QUOTE).await.source(), "finnhub");
    // The first caller's own patience runs on the real clock, and began earlier.
    assert!(!first.is_finished());
}

#[tokio::test]
async fn calls_in_the_queue_are_not_sent_once_it_opens() {
    let (world, daemon) = start("upstream.max_concurrent = 1").await;
    world.api.hold();
    let first = daemon.spawn_get(&price("SPY"));
    world.until_open(1).await;
    world.fail_always("/v1/stocks/quotes", error(500));
    let queued: Vec<_> = (0..30).map(|n| daemon.spawn_get(&numbered(n))).collect();
    daemon.until_metric("queue_length", 30).await;
    world.api.release();
    futures_util::future::join_all(queued.into_iter().chain([first])).await;
    assert_eq!(world.stats().calls, 11);
}

#[tokio::test]
async fn our_own_refusals_never_count() {
    let settings =
        "upstream.max_concurrent = 1\nupstream.max_queue = 1\nconsumers.small.max_request_cost = 1";
    let (world, daemon) = start(settings).await;
    world.api.hold();
    let waiting = [daemon.spawn_get(&numbered(1)), daemon.spawn_get(&numbered(2))];
    daemon.until_metric("queue_length", 1).await;
    for _ in 0..12 {
        daemon.get(QUOTE).await.assert_ours(429, "queued");
        assert!(daemon.get(&format!("/as/small{}", quotes("A,B"))).await.status >= 400);
    }
    world.api.release();
    futures_util::future::join_all(waiting).await;
    world.api.spend_outside(TOKEN, 100_000);
    for _ in 0..12 {
        assert_eq!(daemon.get(QUOTE).await.status, 429);
    }
    assert!(!is_open(&daemon).await);
}

#[tokio::test]
async fn one_accounts_refusals_never_open_it_for_others() {
    let (world, daemon) = start(ONE_TRY).await;
    world.api.add_account("another-token", Subscription::default());
    for (n, status) in [401, 429, 403, 400].into_iter().enumerate() {
        world.fail(12, error(status));
        for _ in 0..12 {
            assert_eq!(daemon.get_with(QUOTE, &[OTHER]).await.status, status);
        }
        world.same_as_direct(&daemon, &numbered(n)).await;
    }
}

#[tokio::test]
async fn a_second_address_sends_that_account_to_its_fallback_for_five_minutes() {
    let (world, daemon, _) = with_providers(TUESDAY, ["finnhub"], "").await;
    world.api.add_account("another-token", Subscription::default());
    world.fail(1, reply(403, &[], r#"{"s":"error","errmsg":"Denied","authorizedIP":"192.0.2.1"}"#));
    for wait in [299.0, 1.0] {
        assert_eq!((daemon.get(QUOTE).await.source(), world.stats().calls), ("finnhub", 1));
        assert_eq!(daemon.get_with(QUOTE, &[OTHER]).await.cost(), 1);
        world.advance(wait);
    }
    world.same_as_direct(&daemon, QUOTE).await;
}

#[tokio::test]
async fn the_user_and_status_pages_answer_so_that_an_sdk_can_start() {
    let (world, daemon) = start(QUICK).await;
    daemon.get(QUOTE).await;
    world.fail_always("", error(503));
    // Long enough for their own breakers to open.
    for _ in 0..12 {
        let (user, status) = (daemon.get("/user/").await, daemon.get("/status/").await);
        assert_eq!((user.status, status.status), (203, 203));
        assert_eq!(user.json()["x-ratelimit-requests-remaining"], 99_999);
        assert_eq!(user.header("x-api-ratelimit-limit"), "100000");
        assert!(status.json()["service"].is_array());
    }
    assert!(is_open(&daemon).await);
}

#[tokio::test]
async fn it_can_be_turned_off() {
    let (world, daemon) = start("breaker.enabled = false").await;
    world.fail_always("/v1/", error(500));
    for _ in 0..12 {
        assert!(gets_through(&world, &daemon).await);
    }
}
