//! Who answers when the primary cannot: the order, the bounds, and who may spend what.

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use rationd::simulator::Subscription;
use serde_json::{Value, json};

use crate::mock_providers::*;
use crate::rig::*;

const ALL: [&str; 4] = ["alpaca", "finnhub", "yahoo", "polygon"];
const ANY_AGE: [(&str, &str); 1] = [("cache-control", "max-stale")];

/// The state that the dashboard is given, which the metrics must agree with.
async fn state(daemon: &Daemon, name: &str) -> String {
    let report = daemon.report().await;
    let upstream = report["upstreams"].as_array().unwrap().iter().find(|it| it["name"] == name);
    let state = upstream.unwrap()["state"].as_str().unwrap().to_owned();
    let series = format!(r#"upstream_state{{upstream="{name}",state="{state}"}}"#);
    assert_eq!(daemon.metric(&series).await, 1.0);
    state
}

async fn company(daemon: &Daemon, symbol: &str) -> Value {
    let body = daemon.get(&format!("/_rationd/api/company/{symbol}")).await.json();
    json!([body["name"], body["source"]])
}

#[tokio::test]
async fn the_order_is_cache_primary_providers_memory_disk_and_then_the_error() {
    let (world, mut daemon, [alpaca]) = with_providers(TUESDAY, ["alpaca"], "").await;
    let primarys = world.same_as_direct(&daemon, QUOTE).await;
    world.same_as_direct(&daemon, &price("KO")).await;
    world.fail_always("/v1/", error(500));
    assert!(daemon.get(QUOTE).await.is_hit() && alpaca.calls() == 0);

    world.advance(2.0);
    let providers = daemon.get(&price("KO")).await;
    assert_eq!(providers.header("cache-status"), "rationd; fwd=miss; detail=fallback");
    assert_eq!((providers.status, providers.source(), world.stats().calls), (203, "alpaca", 3));

    alpaca.script(500, HTML, "");
    let from_memory = daemon.get(QUOTE).await;
    daemon.stop(Signal::SIGTERM).await;
    let settings = format!("fallback.providers = ['alpaca']\n{}", alpaca.settings());
    let daemon = launch_with_keys(&world, &settings).await;
    for stale in [from_memory, daemon.get(QUOTE).await] {
        assert!(stale.is_stale(), "{stale:?}");
        assert_eq!((stale.text(), stale.source()), (primarys.text(), ""));
    }
    world.advance(59.0);
    let failed = daemon.get(QUOTE).await;
    assert_eq!((failed.status, &failed.json()["errmsg"]), (500, &json!("scripted")));
}

#[tokio::test]
async fn a_provider_that_is_not_listed_is_never_asked() {
    let world = World::at(TUESDAY).await;
    let finnhub = MockProvider::start("finnhub", &world).await;
    let daemon = launch_with_keys(&world, &finnhub.settings()).await;
    world.fail_always("/v1/", error(500));
    assert_eq!(daemon.get(QUOTE).await.status, 500);
    assert_eq!((company(&daemon, "KO").await, finnhub.calls()), (json!(["KO", null]), 0));
}

#[tokio::test]
async fn providers_answer_for_outages_and_spent_credits_and_for_nothing_else() {
    let (world, daemon, [alpaca]) = with_providers(TUESDAY, ["alpaca"], QUICK).await;
    for status in [400, 401, 402, 403] {
        world.fail(1, error(status));
        assert_eq!(daemon.get(QUOTE).await.status, status);
    }
    world.same_as_direct(&daemon, &price("ZZZ")).await;
    let others = ["?52week=true", "?candle=true", "?mode=historical", "?novel=1"];
    for target in others.map(|it| format!("{QUOTE}{it}")).into_iter().chain([HISTORY.to_owned()]) {
        world.fail(1, error(500));
        assert_eq!(daemon.get(&target).await.status, 500, "{target}");
    }
    let cached_only = [("cache-control", "only-if-cached, max-stale")];
    assert_eq!((daemon.get_with(QUOTE, &cached_only).await.status, alpaca.calls()), (504, 0));

    let page = reply(200, &[("content-type", "text/html")], "<html>Just a moment</html>");
    for fault in [error(503), rationd::simulator::ScriptedFault::Disconnect, page] {
        world.fail_always("/v1/", fault.clone());
        assert_eq!(daemon.get(QUOTE).await.source(), "alpaca", "{fault:?}");
        world.api.clear_script();
        world.advance(61.0);
    }
    world.api.spend_outside(TOKEN, 100_000);
    for symbol in ["KO", "GE"] {
        let reply = daemon.get(&price(symbol)).await;
        assert_eq!((reply.source(), reply.header("rationd-remaining")), ("alpaca", "0"));
    }
}

#[tokio::test]
async fn a_caller_with_a_fallback_does_not_sit_through_the_retries() {
    let (world, daemon, _) = with_providers(TUESDAY, ["alpaca"], "retry.backoff = '30s'").await;
    world.fail(1, error(503));
    assert_eq!((daemon.get(QUOTE).await.source(), world.stats().calls), ("alpaca", 1));
}

#[tokio::test]
async fn symbols_that_one_provider_lacks_go_on_to_the_next_in_the_configured_order() {
    let (_world, daemon, [yahoo, alpaca, finnhub]) =
        in_outage(TUESDAY, ["yahoo", "alpaca", "finnhub"], "").await;
    ["KO", "GE"].iter().for_each(|symbol| yahoo.lack(symbol));
    alpaca.lack("GE");
    let reply = daemon.get(&quotes("KO,SPY,GE")).await;
    assert_eq!(reply.json()["symbol"], json!(["KO", "SPY", "GE"]));
    assert_eq!((reply.source(), yahoo.calls()), ("alpaca, finnhub, yahoo", 3));
    assert_eq!(alpaca.targets(), ["/v2/stocks/snapshots?symbols=GE,KO&feed=iex"]);
    assert_eq!(finnhub.targets(), ["/api/v1/quote?symbol=GE"]);
}

#[tokio::test]
async fn only_a_symbol_that_nobody_has_is_left_out_of_a_list() {
    let (world, daemon, [alpaca]) = with_providers(TUESDAY, ["alpaca"], "").await;
    daemon.get(&quotes("KO")).await;
    world.fail_always("/v1/", error(500));
    alpaca.lack("KO");
    world.advance(61.0);
    assert_eq!(daemon.get(&quotes("SPY,ZZZ")).await.json()["symbol"], json!(["SPY"]));
    for target in [quotes("SPY,KO"), quotes("ZZZ,SPY&columns=mid"), price("ZZZ")] {
        assert_eq!(daemon.get(&target).await.status, 500, "{target}");
    }
}

#[tokio::test]
async fn callers_share_a_providers_call_and_its_answer() {
    let (world, daemon, [finnhub]) = in_outage(TUESDAY, ["finnhub"], "").await;
    let targets = [price("KO"), quotes("KO"), quotes("KO,KO"), quotes("KO&format=csv")];
    for reply in join_all(targets.iter().map(|target| daemon.get(target))).await {
        assert_eq!(reply.source(), "finnhub");
    }
    world.advance(0.9);
    assert_eq!((daemon.get(&price("KO")).await.is_stale(), finnhub.calls()), (false, 1));
    world.advance(0.1);
    assert_eq!((daemon.get(&price("KO")).await.is_stale(), finnhub.calls()), (false, 2));
}

#[tokio::test]
async fn a_failing_provider_drops_back_until_it_recovers() {
    let (world, daemon, [finnhub, _]) = in_outage(TUESDAY, ["finnhub", "alpaca"], "").await;
    finnhub.script(500, HTML, "");
    for _ in 0..6 {
        assert_eq!(daemon.get(QUOTE).await.source(), "alpaca");
        world.advance(1.0);
    }
    assert_eq!((&*state(&daemon, "finnhub").await, finnhub.calls()), ("demoted", 4));
    finnhub.heal();
    assert_eq!(daemon.get(QUOTE).await.source(), "alpaca");
    // It is last in line, not out of it.
    assert_eq!(daemon.get(&price("X1")).await.source(), "finnhub");
    world.advance(60.0);
    assert_eq!(daemon.get(QUOTE).await.source(), "finnhub");
    assert_eq!(state(&daemon, "finnhub").await, "healthy");
}

#[tokio::test]
async fn a_429_rests_a_provider_for_sixty_seconds_from_when_it_arrived() {
    let (world, daemon, [yahoo, _]) = in_outage(TUESDAY, ["yahoo", "finnhub"], "").await;
    yahoo.script(429, "text/plain", "Too Many Requests");
    yahoo.hold(true);
    let waiting = daemon.spawn_get(QUOTE);
    until("the call arrives", async || yahoo.calls() == 1).await;
    world.advance(8.0);
    yahoo.hold(false);
    assert_eq!(waiting.await.unwrap().source(), "finnhub");
    yahoo.heal();

    world.advance(59.9);
    assert_eq!(daemon.get(QUOTE).await.source(), "finnhub");
    assert_eq!(company(&daemon, "KO").await, json!(["KO Inc", "finnhub"]));
    assert_eq!((&*state(&daemon, "yahoo").await, yahoo.calls()), ("resting", 1));
    world.advance(0.1);
    assert_eq!(daemon.get(&price("KO")).await.source(), "yahoo");
}

#[tokio::test]
async fn each_provider_is_kept_within_its_own_rate() {
    for (name, a_minute) in [("finnhub", 60), ("yahoo", 60), ("polygon", 5)] {
        let (world, daemon, [provider]) = in_outage(TUESDAY, [name], "").await;
        let symbols: Vec<_> = (0..=a_minute).map(|n| format!("S{n}")).collect();
        let target = quotes(&symbols.join(","));
        assert_eq!(daemon.get_with(&target, &ANY_AGE).await.status, 500);
        assert_eq!((&*state(&daemon, name).await, provider.calls()), ("healthy", a_minute));
        // The symbol that was left over goes first in the next minute.
        world.advance(61.0);
        assert_eq!(daemon.get_with(&target, &ANY_AGE).await.source(), name);
    }
}

#[tokio::test]
async fn a_provider_has_its_own_permits() {
    let settings = "fallback.finnhub.max_concurrent = 2";
    let (_world, daemon, [finnhub]) = in_outage(TUESDAY, ["finnhub"], settings).await;
    finnhub.hold(true);
    let waiting = daemon.spawn_get(&quotes("A,B,C,D,E"));
    until("the calls arrive", async || finnhub.calls() >= 2).await;
    assert_eq!((daemon.metric("permits_in_use").await, finnhub.calls()), (0.0, 2));
    finnhub.hold(false);
    assert_eq!((waiting.await.unwrap().source(), finnhub.calls()), ("finnhub", 5));
}

#[tokio::test]
async fn a_provider_that_times_out_is_passed_over() {
    let settings = "fallback.finnhub.timeout = '200ms'";
    let (_world, daemon, [finnhub, _]) = in_outage(TUESDAY, ["finnhub", "alpaca"], settings).await;
    finnhub.hold(true);
    assert_eq!(daemon.get(&quotes("A,B")).await.source(), "alpaca");
    let timeouts = r#"upstream_failures_total{upstream="finnhub",kind="network"}"#;
    assert_eq!(daemon.metric(timeouts).await, 2.0);
}

#[tokio::test]
async fn a_caller_with_a_recent_price_does_not_wait_out_a_silent_provider() {
    let (world, daemon, [alpaca]) = with_providers(TUESDAY, ["alpaca"], "").await;
    daemon.get(QUOTE).await;
    world.fail_always("/v1/", error(500));
    world.advance(2.0);
    alpaca.hold(true);
    assert!(daemon.get(QUOTE).await.is_stale());
    // The call has not yet timed out, so its answer still counts.
    alpaca.hold(false);
    assert_eq!((daemon.get(QUOTE).await.source(), alpaca.calls()), ("alpaca", 1));
}

#[tokio::test]
async fn a_provider_has_its_own_breaker_and_its_alert_ends_when_nobody_needs_it() {
    let (world, daemon, [alpaca]) = in_outage(TUESDAY, ["alpaca"], "").await;
    alpaca.script(503, HTML, "");
    for _ in 0..12 {
        daemon.get(QUOTE).await;
    }
    assert_eq!((&*state(&daemon, "alpaca").await, alpaca.calls()), ("open", 10));
    world.api.clear_script();
    world.advance(300.0);
    world.same_as_direct(&daemon, QUOTE).await;
    assert_eq!(daemon.metric("breaker_open").await, 0.0);
}

#[tokio::test]
async fn only_callers_on_the_daemons_token_may_spend_the_providers() {
    let settings = "consumers.bot.key = 'the-key-of-the-bot'";
    let (world, daemon, [finnhub]) = in_outage(TUESDAY, ["finnhub"], settings).await;
    world.api.add_account("a-strangers-token", Subscription::default());
    let stranger = ("authorization", "Bearer a-strangers-token");
    let page = ("origin", "http://example.test");
    assert_eq!(daemon.get_with(QUOTE, &[stranger]).await.status, 500);
    assert_eq!(daemon.get_with(QUOTE, &[page]).await.status, 403);
    assert_eq!(daemon.get_with("/_rationd/api/company/KO", &[stranger, page]).await.status, 403);
    assert_eq!(finnhub.calls(), 0);
    for credential in ["", TOKEN, "the-key-of-the-bot"] {
        let bearer = format!("Bearer {credential}");
        assert_eq!(daemon.get_with(QUOTE, &[("authorization", &bearer)]).await.source(), "finnhub");
    }
    // Nor may a stranger read what was fetched for them.
    assert_eq!(daemon.get_with(QUOTE, &[stranger]).await.status, 500);
}

#[tokio::test]
async fn each_secret_goes_to_its_own_upstream_and_nowhere_else() {
    let (world, daemon, providers) = in_outage(TUESDAY, ALL, "log.level = 'DEBUG'").await;
    let (mut shown, headers) = (String::new(), [ANY_AGE[0], ("x-app", "private-to-the-app")]);
    for status in [401, 200, 429] {
        for provider in &providers {
            // As an error page that quotes the request would.
            let own = KEYS.iter().filter(|(_, key)| key.starts_with(provider.name));
            let echo = json!({"error": own.map(|(_, key)| *key).collect::<Vec<_>>().join(" ")});
            provider.script(status, JSON, &echo.to_string());
        }
        shown +=
            &format!("{:?}", daemon.get_with(&format!("{QUOTE}?token={TOKEN}"), &headers).await);
        shown += &daemon.report().await.to_string();
        world.advance(61.0);
    }
    daemon.until_logged("headers of the 429").await;
    shown += &[&daemon.log(), &daemon.banner, daemon.get("/metrics").await.text()].concat();
    shown += &format!("{:?}", world.api.log());
    assert!(shown.contains("the answer is not a quote"));
    for provider in &providers {
        let (targets, seen) = (provider.targets().concat(), format!("{:?}", provider.seen()));
        assert_eq!(provider.calls(), 3);
        assert!(!seen.contains(TOKEN) && !seen.contains("private-to-the-app"), "{seen}");
        for (_, key) in KEYS {
            assert_eq!(seen.contains(key), key.starts_with(provider.name), "{key} in {seen}");
            assert!(!targets.contains(key) && !shown.contains(key), "{key} in {shown}");
        }
    }
}

#[tokio::test]
async fn the_newest_datum_wins_row_by_row() {
    let settings = "fallback.alpaca.feed = 'delayed_sip'";
    let (world, daemon, [alpaca]) = with_providers(TUESDAY, ["alpaca"], settings).await;
    let targets = [quotes("SPY"), QUOTE.to_owned()].into_iter().flat_map(|target| {
        let joint = if target.contains('?') { '&' } else { '?' };
        ["dateformat=unix", "dateformat=timestamp", "dateformat=spreadsheet", "human=true"]
            .into_iter()
            .chain(["format=csv", "columns=updated,mid", "columns=symbol"])
            .map(move |option| format!("{target}{joint}{option}"))
    });
    for target in targets {
        world.advance(61.0);
        let primarys = daemon.get(&target).await;
        world.advance(5.0);
        world.fail(1, error(500));
        let (calls, reply) = (alpaca.calls(), daemon.get(&target).await);
        assert!(reply.is_stale() && alpaca.calls() > calls, "{target} {reply:?}");
        assert_eq!((reply.text(), reply.source()), (primarys.text(), ""), "{target}");
    }
    daemon.get(&quotes("SPY")).await;
    let bought = world.clock.now().seconds();
    world.advance(5.0);
    world.fail_always("/v1/", error(500));
    let mixed = daemon.get(&quotes("KO,SPY")).await;
    assert_eq!(mixed.json()["updated"], json!([bought + 5 - 900, bought]));
    assert_eq!((mixed.source(), mixed.header("age"), mixed.is_stale()), ("alpaca", "5", true));
}

#[tokio::test]
async fn a_providers_price_is_bound_like_any_other_counted_from_our_fetch() {
    let (world, daemon, [alpaca]) = in_outage(TUESDAY, ["alpaca"], "breaker.enabled = false").await;
    let fetched = daemon.get(QUOTE).await;
    alpaca.script(500, HTML, "");
    world.advance(60.0);
    let stale = daemon.get(QUOTE).await;
    assert_eq!((stale.text(), stale.header("age")), (fetched.text(), "60"));
    assert!(stale.is_stale() && stale.source() == "alpaca");
    assert_eq!(daemon.get_with(QUOTE, &[("cache-control", "max-age=30")]).await.status, 500);
    world.advance(0.1);
    assert_eq!(daemon.get(QUOTE).await.status, 500);
    assert!(daemon.get_with(QUOTE, &ANY_AGE).await.is_stale());
    // With the clock set back, its age is unknown.
    world.jump_to("2026-03-10 10:00");
    assert_eq!(daemon.get(QUOTE).await.status, 500);
}

#[tokio::test]
async fn a_price_from_before_the_market_shut_is_asked_for_again() {
    let (world, daemon, [alpaca]) = in_outage("2026-03-13 19:50", ["alpaca"], "").await;
    daemon.get(QUOTE).await;
    for time in ["2026-03-13 20:20", "2026-03-13 21:00"] {
        world.jump_to(time);
        let last_trade = json!([new_york("2026-03-13 20:00").seconds()]);
        assert_eq!((daemon.get(QUOTE).await.cells("updated"), alpaca.calls()), (last_trade, 2));
    }
}

#[tokio::test]
async fn a_providers_rows_never_become_the_primarys() {
    let (world, mut daemon, _) = in_outage(TUESDAY, ["alpaca"], "").await;
    let targets = [QUOTE.to_owned(), quotes("SPY,KO"), price("GE"), quotes("F")];
    for target in &targets {
        assert_eq!(daemon.get(target).await.source(), "alpaca");
    }
    world.api.clear_script();
    assert_eq!(world.costs(&daemon, &targets[..2]).await, [1, 2]);
    daemon.stop(Signal::SIGTERM).await;
    let daemon = world.start("").await;
    world.fail_always("/v1/", error(500));
    let replies = join_all(targets.iter().map(|target| daemon.get_with(target, &ANY_AGE))).await;
    assert_eq!(Vec::from_iter(replies.iter().map(|reply| reply.status)), [203, 203, 500, 500]);
}

#[tokio::test]
async fn a_name_comes_from_the_first_provider_that_has_it_and_is_kept_for_a_day() {
    let (world, daemon, [alpaca, finnhub, yahoo, polygon]) = with_providers(TUESDAY, ALL, "").await;
    for name in join_all(["KO", "ko", "KO/"].map(|symbol| company(&daemon, symbol))).await {
        assert_eq!(name, json!(["KO Inc", "finnhub"]));
    }
    world.advance(86_399.0);
    assert_eq!((company(&daemon, "KO").await, finnhub.calls()), (json!(["KO Inc", "finnhub"]), 1));
    world.advance(1.0);
    finnhub.lack("KO");
    yahoo.lack("KO");
    assert_eq!(company(&daemon, "KO").await, json!(["KO Corp.", "polygon"]));
    assert_eq!(company(&daemon, "SPY").await, json!(["SPY Incorporated", "yahoo"]));
    for _ in 0..2 {
        assert_eq!(company(&daemon, "ZZZ").await, json!(["ZZZ", null]));
    }
    daemon.get("/_rationd/api/company/K%20O").await.assert_ours(400, "not a US ticker");
    assert_eq!((alpaca.calls(), polygon.calls(), world.stats().calls), (0, 2, 0));
}

#[tokio::test]
async fn a_failure_neither_names_a_company_nor_takes_its_name_away() {
    let settings = "fallback.name_max_age = '1h'";
    let (world, daemon, [finnhub]) = with_providers(TUESDAY, ["finnhub"], settings).await;
    finnhub.script(500, HTML, "");
    assert_eq!(company(&daemon, "KO").await, json!(["KO", null]));
    finnhub.heal();
    assert_eq!(company(&daemon, "KO").await, json!(["KO Inc", "finnhub"]));
    world.advance(3600.0);
    finnhub.script(500, HTML, "");
    assert_eq!((company(&daemon, "KO").await, finnhub.calls()), (json!(["KO Inc", "finnhub"]), 3));
}

#[tokio::test]
async fn each_provider_is_measured_and_costs_no_credits() {
    let (world, daemon, [finnhub, _]) = in_outage(TUESDAY, ["finnhub", "alpaca"], "").await;
    daemon.get(&quotes("A,B,C")).await;
    finnhub.script(200, HTML, "<html></html>");
    daemon.get(QUOTE).await;
    for (series, value) in [
        (r#"upstream_success_ratio{upstream="finnhub"}"#, 0.75),
        (r#"upstream_success_ratio{upstream="alpaca"}"#, 1.0),
        (r#"upstream_latency_seconds_count{upstream="finnhub"}"#, 4.0),
        (r#"upstream_failures_total{upstream="finnhub",kind="parse"}"#, 1.0),
        ("credits_spent_total", 0.0),
        ("credits_saved_total", 0.0),
    ] {
        assert_eq!(daemon.metric(series).await, value, "{series}");
    }
    let shown = &daemon.report().await["upstreams"][1];
    assert_eq!((&shown["name"], &shown["success_rate"]), (&json!("finnhub"), &json!(0.75)));
    assert!(shown["median_latency_seconds"].is_number() && world.stats().billed == 0);
}
