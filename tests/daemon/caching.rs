//! What is stored, for how long, and what stands in when the upstream fails.

use crate::rig::*;

const DAILY: &str = "/v1/stocks/candles/D/SPY/?from=2026-01-05&to=2026-02-06";
const CHAIN: &str = "/v1/options/chain/SPY/";

#[tokio::test]
async fn each_kind_of_data_is_fresh_for_exactly_its_time() {
    let (world, daemon) = start("cache.closures = ['2026-12-16']").await;
    for (time, target, seconds) in [
        (TUESDAY, QUOTE, 1),
        (TUESDAY, CHAIN, 1),
        (TUESDAY, "/v1/stocks/candles/5/SPY/?from=2026-03-10", 1),
        (TUESDAY, "/v1/stocks/quotes/ZZ/", 1),
        (TUESDAY, "/v1/stocks/news/SPY/", 60),
        (TUESDAY, "/v1/stocks/candles/5/SPY/?date=2026-02-07", 60),
        (TUESDAY, DAILY, 3600),
        (TUESDAY, "/v1/options/expirations/SPY/", 3600),
        (TUESDAY, HISTORY, 30 * 86_400),
        (TUESDAY, "/v1/options/chain/SPY/?date=2026-03-02", 30 * 86_400),
        ("2026-05-12 09:20", DAILY, 600),
        ("2026-05-12 15:50", "/v1/stocks/earnings/SPY/", 600),
        ("2026-05-12 16:20", CHAIN, 1),
        ("2026-05-12 17:00", CHAIN, 3600),
        ("2026-05-12 20:10", QUOTE, 1),
        ("2026-05-12 22:00", "/v1/options/chain/SPX/", 1),
        ("2026-05-16 12:00", QUOTE, 3600),
        ("2026-05-16 12:00", "/v1/stocks/quotes/ZZ/", 1),
        ("2026-05-16 23:45", QUOTE, 900),
        ("2026-11-01 19:30", QUOTE, 1800),
        ("2026-11-26 12:00", QUOTE, 3600),
        ("2026-11-27 14:00", CHAIN, 3600),
        ("2026-12-16 12:00", QUOTE, 3600),
    ] {
        world.jump_to(time);
        assert!(!daemon.get(target).await.is_hit(), "{time} {target}");
        world.advance(f64::from(seconds) - 0.001);
        let last = daemon.get(target).await;
        assert!(
            last.is_hit() && last.header("age") == (seconds - 1).to_string(),
            "{time} {target} {last:?}"
        );
        world.advance(0.001);
        assert!(!daemon.get(target).await.is_hit(), "{time} {target}");
    }
}

#[tokio::test]
async fn on_a_quiet_night_the_lifetime_doubles_to_five_minutes_and_a_change_resets_it() {
    let (world, daemon) = start_at("2026-03-10 21:00", "").await;
    for target in [QUOTE, &quotes("A,B")] {
        for (turn, seconds) in
            [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300, 1, 1].into_iter().enumerate()
        {
            world.api.tune(|tuning| tuning.overnight = turn > 10);
            assert!(!daemon.get(target).await.is_hit(), "{seconds}");
            world.advance(f64::from(seconds) - 0.5);
            assert!(daemon.get(target).await.is_hit(), "{seconds}");
            world.advance(0.5);
        }
    }
}

#[tokio::test]
async fn age_counts_from_when_the_request_was_sent_and_a_clock_set_back_expires_it() {
    let (world, daemon) = start("").await;
    world.api.hold();
    let slow = daemon.spawn_get(QUOTE);
    world.until_open(1).await;
    world.advance(1.0);
    world.api.release();
    slow.await.unwrap();
    assert!(!daemon.get(QUOTE).await.is_hit());
    world.jump_to("2026-03-10 10:00");
    assert!(!world.same_as_direct(&daemon, QUOTE).await.is_hit());
}

#[tokio::test]
async fn an_error_with_a_success_status_is_passed_on_and_not_stored() {
    let (world, daemon) = start("").await;
    let page = format!("<html>{}</html>", "x".repeat(300));
    for target in [QUOTE, &quotes("A,B"), HISTORY] {
        for (kind, body) in [
            ("application/json", r#"{"s":"error","errmsg":"no"}"#),
            ("text/html", &page),
            ("application/json", r#"{"s":"ok","t":[1,"#),
        ] {
            world.fail(1, reply(200, &[("content-type", kind)], body));
            assert_eq!(daemon.get(target).await.text(), body);
        }
        assert!(!world.same_as_direct(&daemon, target).await.is_hit());
    }
    daemon.until_logged(&format!("it begins: {} kind=parse", &page[..200])).await;
}

#[tokio::test]
async fn empty_answers_cost_one_call_and_do_not_last() {
    let (world, daemon) = start("").await;
    let before_listing = "/v1/stocks/candles/5/NEWCO/?from=2025-02-03&to=2025-02-07";
    for more in ["", "&format=csv", "&format=csv&headers=false"] {
        let (target, calls) = (format!("{before_listing}{more}"), world.stats().calls);
        world.same_as_direct(&daemon, &target).await;
        assert_eq!(world.stats().calls, calls + 1, "{more}");
        world.advance(60.0);
        assert!(!world.same_as_direct(&daemon, &target).await.is_hit());
        world.advance(60.0);
    }
}

#[tokio::test]
async fn request_directives_are_obeyed() {
    let (world, daemon) = start("").await;
    for target in [HISTORY, DAILY] {
        let ask = async |directive| daemon.get_with(target, &[("cache-control", directive)]).await;
        ask("only-if-cached").await.assert_ours(504, "only-if-cached");
        assert_eq!(ask("no-store").await.cost(), 1);
        ask("only-if-cached").await.assert_ours(504, "only-if-cached");
        assert_eq!(ask("No-Cache").await.cost(), 1);
        world.advance(10.0);
        assert!(ask("only-if-cached").await.is_hit() && ask("max-age=11").await.is_hit());
        assert_eq!((ask("max-age=9").await.cost(), ask("no-cache").await.cost()), (1, 1));
    }
    world.advance(86_400.0);
    assert!(
        daemon.get_with(DAILY, &[("cache-control", "only-if-cached, max-stale")]).await.is_stale()
    );
}

#[tokio::test]
async fn stale_answers_are_labelled_and_bounded_by_trading_time() {
    let (world, daemon) = start("retry.max_retries = 0\nbreaker.enabled = false").await;
    for (fetched, target, last_usable, too_old) in [
        (TUESDAY, QUOTE, "2026-03-10 11:01:00", Some("2026-03-10 11:01:01")),
        (TUESDAY, &quotes("A,B"), "2026-03-10 11:01:00", Some("2026-03-10 11:01:01")),
        ("2026-03-13 21:00", QUOTE, "2026-03-15 20:01", Some("2026-03-15 20:02")),
        ("2026-03-17 11:00", DAILY, "2026-03-17 23:59", Some("2026-03-18 00:00")),
        ("2026-03-19 05:00", DAILY, "2026-03-19 09:29", Some("2026-03-19 09:30")),
        ("2026-03-21 12:00", CHAIN, "2026-03-21 23:59", Some("2026-03-22 00:00")),
        ("2026-03-23 11:00", HISTORY, "2027-03-23 11:00", None),
    ] {
        world.api.clear_script();
        world.jump_to(fetched);
        let fresh = daemon.get(target).await;
        world.fail_always("/v1/", error(503));
        world.jump_to(last_usable);
        let stale = daemon.get(target).await;
        assert!(stale.is_stale() && stale.body == fresh.body, "{target} {stale:?}");
        assert_eq!(daemon.get_with(target, &[("cache-control", "no-cache")]).await.status, 503);
        if let Some(too_old) = too_old {
            world.jump_to(too_old);
            assert_eq!(daemon.get(target).await.status, 503, "{target} {too_old}");
            assert!(daemon.get_with(target, &[("cache-control", "max-stale")]).await.is_stale());
        }
    }
}

#[tokio::test]
async fn user_and_status_answer_through_an_outage() {
    let (world, daemon) = start(QUICK).await;
    let (user, status) = (daemon.get("/user/").await.json(), daemon.get("/status/").await);
    daemon.get(QUOTE).await;
    world.advance(1000.0);
    world.fail_always("", rationd::simulator::ScriptedFault::Disconnect);
    let from_ledger = daemon.get("/user/").await.json();
    assert_eq!(from_ledger["x-ratelimit-requests-remaining"], 99_999);
    assert_eq!(from_ledger["x-options-data-permissions"], user["x-options-data-permissions"]);
    assert_eq!(daemon.get("/status/").await.body, status.body);
}

#[tokio::test]
async fn memory_is_bounded_in_bytes_and_keeps_what_was_just_bought() {
    let (_world, daemon) = start("cache.memory = '200KiB'\ncache.disk = 0").await;
    for n in 0..60 {
        let target = format!("/v1/options/chain/S{n}/");
        daemon.get(&target).await;
        assert!(daemon.get(&target).await.is_hit());
    }
    assert!((100_000.0..=204_800.0).contains(&daemon.metric("cache_memory_bytes").await));
}
