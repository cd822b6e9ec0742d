//! Named consumers: fairness, budgets, pacing and reloads.

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use rationd::simulator::{ScriptedFault, Subscription};

use crate::rig::*;

const CHAIN: &str = "/v1/options/chain/SPY/";

fn named(name: &str, target: &str) -> String {
    format!("/as/{name}{target}")
}

#[tokio::test]
async fn a_name_with_a_key_cannot_be_claimed_without_it() {
    let (world, daemon) = start("consumers.Bot.key = 'bot-key-123456'").await;
    for claim in ["/as/bot", "/as/BOT"] {
        daemon.get(&format!("{claim}{QUOTE}")).await.assert_ours(401, "has a key");
        daemon.get(&format!("{claim}{QUOTE}?token={TOKEN}")).await.assert_ours(401, "has a key");
    }
    daemon
        .get(&format!("/as/other{QUOTE}?token=bot-key-123456"))
        .await
        .assert_ours(403, "/as/other");
    daemon.get(&named("%3Cb%3E", QUOTE)).await.assert_ours(400, "letters");
    assert_eq!(
        daemon
            .get_with(QUOTE, &[("authorization", "Bearer bot-key-123456"), ("host", "elsewhere")])
            .await
            .cost(),
        1
    );
    assert_eq!(world.api.log().pop().unwrap().headers["authorization"], format!("Bearer {TOKEN}"));
    assert_eq!(daemon.metric(r#"consumer_credits_spent_total{consumer="bot"}"#).await, 1.0);
}

#[tokio::test]
async fn a_notebook_does_not_wait_behind_a_backfill_of_five_thousand() {
    let (world, daemon) = start("server.request_timeout = '60s'").await;
    world.api.hold();
    let mut backfill = Vec::new();
    for n in 0..5050 {
        backfill.push(daemon.open_get(&named("backfill", &numbered(n))).await);
    }
    daemon.until_metric("queue_length", 5000).await;
    world.until_open(50).await;
    let notebook = daemon.spawn_get(&named("notebook", QUOTE));
    daemon.until_metric("queue_length", 5001).await;
    // Two calls out of the fifty under way end: well under one round trip.
    world.api.release_some(2);
    until("the notebook's is sent", async || world.stats().calls == 51).await;
    assert_eq!(world.last_target(), QUOTE);
    world.api.release_some(49);
    assert_eq!(notebook.await.unwrap().status, 203);
    until("the backfill has all but the permits kept for others", async || {
        world.stats().calls == 99 && world.stats().open == 48
    })
    .await;
}

#[tokio::test]
async fn permits_go_by_priority_and_a_joiner_lends_its_own() {
    let (world, daemon) = start(
        "upstream.max_concurrent = 1\nconsumers.high.priority = 3\nconsumers.urgent.priority = 100",
    )
    .await;
    world.api.hold();
    let mut callers = vec![daemon.spawn_get(QUOTE)];
    world.until_open(1).await;
    for (n, (name, letter)) in
        [("low", 'L'), ("high", 'H')].into_iter().cycle().take(40).enumerate()
    {
        callers.push(daemon.spawn_get(&format!("/as/{name}/v1/stocks/quotes/{letter}{n}/")));
        daemon.until_metric("queue_length", n + 1).await;
    }
    callers.push(daemon.spawn_get("/as/urgent/v1/stocks/quotes/L38/"));
    until("it has joined", async || {
        daemon.report().await["consumers"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["name"] == "urgent" && it["queued"] == 1)
    })
    .await;
    world.api.release();
    join_all(callers).await;
    let order: Vec<_> = world.api.log().into_iter().skip(2).map(|call| call.target).collect();
    assert_eq!(order[0], "/v1/stocks/quotes/L38/");
    assert_eq!(order[1..21].iter().filter(|target| target.contains("/H")).count(), 15);
}

#[tokio::test]
async fn a_budget_holds_in_a_burst_and_across_a_restart() {
    let settings = "consumers.loop.budget = '0.03%'";
    let (world, mut daemon) = start(settings).await;
    daemon.get(&named("loop", HISTORY)).await;
    let replies =
        join_all((0..200).map(async |n| daemon.get(&named("loop", &numbered(n))).await)).await;
    assert_eq!(
        (replies.iter().filter(|reply| reply.status == 203).count(), world.stats().billed),
        (29, 30)
    );
    daemon.stop(Signal::SIGTERM).await;

    let daemon = world.start(settings).await;
    let refused = daemon.get(&named("loop", QUOTE)).await;
    for words in ["consumer loop", "budget of 30", "2026-03-11 09:30:00 EDT"] {
        refused.assert_ours(429, words);
    }
    assert_eq!(refused.header("retry-after"), "81000");
    assert_eq!(daemon.get(QUOTE).await.status, 203);
    assert!(
        daemon.get(&named("loop", QUOTE)).await.is_hit()
            && daemon.get(&named("loop", HISTORY)).await.is_hit()
    );
    world.jump_to("2026-03-11 09:30");
    assert_eq!(daemon.get(&named("loop", QUOTE)).await.cost(), 1);
}

#[tokio::test]
async fn a_reserve_is_for_its_owner_alone() {
    let (world, daemon) = start("consumers.bot.reserve = 99_950").await;
    daemon.get(CHAIN).await.assert_ours(429, "reserve");
    join_all((0..100).map(async |n| daemon.get(&numbered(n)).await)).await;
    assert_eq!(world.stats().remaining, 99_950);
    assert_eq!(daemon.get(&named("bot", CHAIN)).await.cost(), 80);
}

#[tokio::test]
async fn a_dear_request_is_refused_before_it_is_bought_and_a_chain_is_priced_once() {
    let (world, daemon) = start("consumers.default.max_request_cost = 50").await;
    for cost in [1, 0] {
        let refused = daemon.get(CHAIN).await;
        refused.assert_ours(429, "about 80 credits");
        assert_eq!(refused.cost(), cost);
        world.advance(600.0);
    }
    assert_eq!(world.costs(&daemon, &[format!("{CHAIN}?side=call")]).await, [41]);
    world.advance(600.0);
    assert_eq!(world.costs(&daemon, &[format!("{CHAIN}?side=call")]).await, [40]);
    let many = (0..51).map(|n| format!("S{n}")).collect::<Vec<_>>().join(",");
    for dear in [
        &quotes(&many),
        "/v1/stocks/candles/1/SPY/?from=2025-06-02&to=2026-02-27",
        "/v1/stocks/candles/1/SPY/?from=-11%20months",
    ] {
        daemon.get(dear).await.assert_ours(429, "max_request_cost of 50");
    }
    assert_eq!(world.stats().billed, 82);
}

#[tokio::test]
async fn each_consumer_has_its_own_max_age() {
    let (world, daemon) =
        start("consumers.calm.max_age = '30s'\nconsumers.eager.max_age = '200ms'").await;
    for target in [QUOTE, &quotes("A,B")] {
        let is_hit = async |name| daemon.get(&named(name, target)).await.is_hit();
        daemon.get(target).await;
        world.advance(0.5);
        assert_eq!([is_hit("default").await, is_hit("eager").await], [true, false]);
        world.advance(29.0);
        assert_eq!([is_hit("calm").await, is_hit("default").await], [true, false]);
    }
}

#[tokio::test]
async fn a_paced_dashboard_lasts_the_whole_day_on_ten_thousand_credits() {
    let watchlist = quotes(&(0..50).map(|n| format!("S{n}")).collect::<Vec<_>>().join(","));
    let poll = async |settings| {
        let world = World::at("2026-03-10 09:30").await;
        world.api.add_account(TOKEN, Subscription { credits: 10_000, ..Subscription::default() });
        let daemon = world.start(settings).await;
        let (mut polls, mut oldest) = (0, 0);
        while world.clock.now() < new_york("2026-03-10 16:00") {
            let reply = daemon.get(&watchlist).await;
            if reply.status != 203 || reply.is_stale() {
                break;
            }
            (polls, oldest) = (polls + 1, oldest.max(reply.header("age").parse().unwrap_or(0)));
            world.advance(5.0);
        }
        (polls * 5 / 60, world.stats().billed, oldest)
    };
    assert_eq!(poll("").await, (16, 10_000, 0));
    let (minutes, spent, oldest) = poll("consumers.default.pace = true").await;
    println!("paced: {minutes} minutes, {spent} credits, at most {oldest} s old");
    assert!(minutes == 390 && (9_000..=10_000).contains(&spent) && oldest <= 125);
}

#[tokio::test]
async fn the_consumers_bills_add_up_to_the_upstreams() {
    let (world, daemon) = start(&format!("{QUICK}consumers.c0.max_request_cost = 100")).await;
    world.api.tune(|tuning| tuning.latency = std::time::Duration::from_millis(20));
    world.fail(5, ScriptedFault::CutBody);
    world.fail(3, error(503));
    join_all((0..600).map(async |n| {
        let target = [
            quotes(&format!("S{},S{}", n % 40, 40 + n % 7)),
            format!("/v1/options/chain/S{}/", n % 4),
            HISTORY.into(),
        ][n % 3]
            .clone();
        let caller = daemon.open_get(&named(&format!("c{}", n % 300), &target)).await;
        if n % 5 > 0 {
            drain(caller).await;
        }
    }))
    .await;
    daemon.until_metric("permits_in_use", 0).await;
    assert_eq!(daemon.metric("consumer_credits_spent_total").await, world.stats().billed as f64);
    assert!(daemon.report().await["consumers"].as_array().unwrap().len() <= 258);
}

#[tokio::test]
async fn sighup_reloads_without_dropping_a_connection_or_the_cache() {
    let world = World::at(TUESDAY).await;
    world
        .api
        .add_account("second-token-2222", Subscription { credits: 500, ..Subscription::default() });
    let mut command = world.command(&world.dir(), &format!("upstream.token = '{TOKEN}'"));
    command.env_remove("MARKETDATA_TOKEN");
    let daemon = Daemon::launch(command).await;
    let reload = async |settings: String, logged: &str| {
        let before = daemon.log().matches(logged).count();
        std::fs::write(world.dir().join("rationd.toml"), settings).unwrap();
        daemon.signal(Signal::SIGHUP);
        until(logged, async || daemon.log().matches(logged).count() > before).await;
    };
    daemon.get(QUOTE).await;
    world.api.hold();
    let open = daemon.spawn_get(HISTORY);
    world.until_open(1).await;
    reload(
        format!("upstream.token = '{TOKEN}'\ncache.max_age = '1m'\nconsumers.app.budget = 0"),
        "reloaded",
    )
    .await;
    world.api.release();
    assert_eq!(open.await.unwrap().status, 203);
    world.advance(30.0);

    reload("cache.max_age = 'soon'".into(), "cache.max_age (rationd.toml): must be a time").await;
    reload("upstream.token = 'a-rejected-token'".into(), "rejected the token").await;
    assert!(daemon.get(QUOTE).await.is_hit());
    daemon.get(&named("app", &numbered(1))).await.assert_ours(429, "budget of 0");
    assert_eq!(daemon.metric("credits_spent_total").await, 2.0);

    reload("upstream.token = 'second-token-2222'".into(), "reloaded").await;
    assert_eq!(daemon.get(&named("app", QUOTE)).await.header("rationd-remaining"), "499");
}

#[tokio::test]
async fn a_percentage_holds_in_the_first_burst_of_a_callers_own_token() {
    let (world, daemon) = start("consumers.default.budget = '10%'").await;
    world.api.add_account("own", Subscription { credits: 100, ..Subscription::default() });
    join_all((0..60).map(async |n| daemon.get(&format!("{}?token=own", numbered(n))).await)).await;
    assert_eq!(world.api.stats("own").billed, 10);
}

#[tokio::test]
async fn a_chain_cannot_slip_past_its_price() {
    let (world, daemon) = start("consumers.capped.max_request_cost = 10").await;
    world.api.hold();
    let _elsewhere = daemon.open_get(CHAIN).await;
    world.until_open(1).await;
    world.advance(5.0);
    let too_late_to_join = tokio::spawn(Reply::of(
        daemon.request("GET", &named("capped", CHAIN)).header("cache-control", "max-age=1"),
    ));
    world.until_open(2).await;
    world.api.release();
    too_late_to_join.await.unwrap().assert_ours(429, "max_request_cost");
    for more in ["?feed=cached&mode=live", "?date=2026-03-02&expiration=all"] {
        daemon
            .get(&named("capped", &format!("{CHAIN}{more}")))
            .await
            .assert_ours(429, "max_request_cost");
    }
}
