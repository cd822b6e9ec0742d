//! The vendor corrects its data, answers come late, and users refresh and purge. No old number may
//! be served after any of it.

use std::time::Duration;

use jiff::civil::{Date, date};
use nix::sys::signal::Signal;
use rationd::simulator::{Revision, ScriptedFault};
use serde_json::json;

use crate::cluster_rig::{Redis, replicas};
use crate::rig::*;
use crate::web_rig::{FRESH, Web, answer, surely};

const DAY: Date = date(2026, 2, 11);
const FRIDAY: Date = date(2026, 3, 13);
const RAW: &str = "&adjustsplits=false&adjustdividends=false";

/// Dates are days of February 2026.
fn bars(resolution: &str, from: u8, to: u8, more: &str) -> String {
    format!("/v1/stocks/candles/{resolution}/SPY/?from=2026-02-{from:02}&to=2026-02-{to:02}{more}")
}

#[tokio::test]
async fn a_refreshed_day_shows_in_every_longer_range_and_every_form() {
    let (world, mut daemon) = start("").await;
    let forms = ["", "&format=csv", "&columns=t,v", "&limit=900", "&adjustsplits=true"];
    let weeks = forms.map(|form| bars("30", 2, 20, form));
    for _ in 0..2 {
        world.costs(&daemon, &weeks).await;
    }
    world.api.revise("SPY", DAY, Revision::Corrected(7));
    daemon.refresh(&bars("30", 11, 11, "")).await;
    assert_eq!(world.costs(&daemon, &weeks).await, [0, 1, 0, 1, 1]);

    world.api.revise("SPY", DAY, Revision::Corrected(8));
    daemon.refresh(&bars("30", 11, 11, "")).await;
    daemon.stop(Signal::SIGKILL).await;
    assert_eq!(world.costs(&world.start("").await, &weeks).await, [0, 1, 0, 1, 1]);
}

#[tokio::test]
async fn a_refresh_and_a_purge_have_reached_every_replica_when_they_return() {
    let (world, redis) = (World::at(TUESDAY).await, Redis::plain().await);
    let replicas = replicas(&world, 2, &redis.setting()).await;
    let weeks = ["", "&format=csv"].map(|form| bars("30", 2, 20, form));
    for correction in 1..=4 {
        world.costs(&replicas[1], &weeks).await;
        world.api.revise("SPY", DAY, Revision::Corrected(correction));
        match correction % 2 {
            0 => replicas[0].purge(json!({"symbol": "SPY"})).await,
            _ => drop(replicas[0].refresh(&bars("30", 11, 11, "")).await),
        }
        world.costs(&replicas[1], &weeks).await;
    }
}

#[tokio::test]
async fn a_refresh_outranks_the_entries_of_a_replica_whose_clock_is_ahead() {
    let (world, redis) = (World::at("2026-03-14 06:00").await, Redis::plain().await);
    let replicas = replicas(&world, 2, &redis.setting()).await;
    for round in 1..=12 {
        let symbol = format!("S{round}");
        let target = quotes(&symbol) + "&format=csv";
        // The replica that reads the new time first counts on from it, and so gets ahead.

        world.advance(60.0);
        replicas[1].get(&numbered(100 + round)).await;
        tokio::time::sleep(Duration::from_millis(20)).await;
        replicas[1].get(&target).await;
        world.api.revise(&symbol, FRIDAY, Revision::Corrected(7));
        replicas[0].refresh(&quotes(&symbol)).await;
        world.same_as_direct(&replicas[1], &target).await;
    }
}

#[tokio::test]
async fn a_slow_answer_never_replaces_a_newer_one() {
    let targets = [
        (QUOTE.to_owned(), FRIDAY),
        (quotes("SPY,KO"), FRIDAY),
        (bars("30", 9, 13, ""), DAY),
        (bars("D", 9, 13, ""), DAY),
    ];
    // With no memory to speak of, the newer answer has been evicted by the time the older one comes.
    for settings in ["", "cache.memory = '1KiB'"] {
        for (target, day) in &targets {
            let (world, mut daemon) = start_at(SATURDAY, settings).await;
            let slow = world.start_slow_call(&daemon, target).await;
            world.api.revise("SPY", *day, Revision::Corrected(7));
            let new = daemon.refresh(target).await;
            world.api.send_withheld();
            assert_ne!(slow.await.unwrap().body, new.body);
            assert_eq!(world.costs(&daemon, &[target]).await, [0], "{target}");
            daemon.stop(Signal::SIGTERM).await;
            assert_eq!(world.costs(&world.start("").await, &[target]).await, [0], "{target}");
        }
    }
}

#[tokio::test]
async fn a_slow_answer_never_replaces_a_newer_one_in_the_http_profile() {
    let web = Web::start("").await;
    let (slow, mut slow_call) = (web.spawn("/thing", ""), web.next().await);
    web.script(|_| answer(200, FRESH, "new"));
    web.ask("/thing", "cache-control: no-cache").await;
    slow_call.send(answer(200, FRESH, "old")).await;
    assert_eq!(slow.await.unwrap().text(), "old");
    let next = web.get("/thing").await;
    assert!(next.is_hit() && next.text() == "new", "{next:?}");
}

#[tokio::test]
async fn a_purge_covers_the_calls_under_way() {
    for asks_during_the_call in [false, true] {
        let (world, daemon) = start("").await;
        let weeks = bars("30", 2, 13, "");
        daemon.get(&bars("30", 2, 6, "")).await;
        let filling_the_gap = world.start_slow_call(&daemon, &weeks).await;
        for day in [date(2026, 2, 4), DAY] {
            world.api.revise("SPY", day, Revision::Corrected(7));
        }
        daemon.purge(json!({"symbol": "SPY"})).await;
        if asks_during_the_call {
            surely("it does not wait for the old call", world.same_as_direct(&daemon, &weeks))
                .await;
        }
        world.api.send_withheld();
        filling_the_gap.await.unwrap();
        assert_eq!(world.costs(&daemon, &[&weeks]).await, [i64::from(!asks_during_the_call)]);
    }
}

#[tokio::test]
async fn a_missing_or_defective_day_is_asked_for_again_less_and_less_often() {
    let targets = [bars("30", 2, 20, ""), bars("D", 2, 20, RAW), bars("30", 2, 20, "&limit=900")];
    for flaw in [Revision::Missing, Revision::Defective] {
        let (world, daemon) = start_at(SATURDAY, "").await;
        world.api.revise("SPY", DAY, flaw);
        world.costs(&daemon, &targets).await;
        for hours in [1.0, 2.0, 4.0] {
            let calls = world.stats().calls;
            world.advance(hours * 3600.0 - 1.0);
            world.costs(&daemon, &targets).await;
            assert_eq!(world.stats().calls, calls, "{flaw:?} {hours}");
            world.advance(1.0);
            world.costs(&daemon, &targets).await;
            assert_eq!(world.stats().calls, calls + 3, "{flaw:?} {hours}");
        }
        world.api.revise("SPY", DAY, Revision::Corrected(0));
        world.advance(8.0 * 3600.0);
        assert_eq!(world.costs(&daemon, &targets).await, [1; 3]);
        world.advance(10.0 * 86_400.0);
        assert_eq!(world.costs(&daemon, &targets).await, [0; 3]);
    }
}

#[tokio::test]
async fn a_late_call_is_joined_only_if_it_is_expensive_and_no_bell_has_rung() {
    let many = quotes(&Vec::from_iter((0..101).map(|n| format!("S{n}"))).join(","));
    for (time, target, is_joined) in [
        (TUESDAY, QUOTE, false),
        (TUESDAY, &quotes("A,B"), false),
        (TUESDAY, &many, true),
        ("2026-03-10 15:59:58", &many, false),
    ] {
        let (world, daemon) = start_at(time, "").await;
        let slow = world.start_slow_call(&daemon, target).await;
        world.advance(3.0);
        if is_joined {
            let second = daemon.open_get(target).await;
            // The daemon has one thread, so it has read that request once it has answered a later one.
            daemon.get("/healthz").await;
            daemon.get("/healthz").await;
            world.api.send_withheld();
            let second = drain(second).await;
            assert!(second.contains("collapsed") && second.contains("age: 3\r\n"), "{second:.600}");
        } else {
            surely("it does not wait for the old call", world.same_as_direct(&daemon, target))
                .await;
            world.api.send_withheld();
        }
        assert_eq!(slow.await.unwrap().header("age"), "3");
    }
}

#[tokio::test]
async fn an_answer_from_before_a_sleep_is_fetched_again_or_is_an_error() {
    let (world, daemon) = start("").await;
    let many = quotes(&Vec::from_iter((0..11).map(|n| format!("S{n}"))).join(","));
    let (cheap, costly) =
        (world.start_slow_call(&daemon, QUOTE).await, world.start_slow_call(&daemon, &many).await);
    world.advance(3.0 * 3600.0);
    world.api.send_withheld();
    assert_eq!(cheap.await.unwrap().body, world.api.oracle(TOKEN, QUOTE).body);
    costly.await.unwrap().assert_ours(500, "slept");
}

#[tokio::test]
async fn quick_polls_do_not_lengthen_a_quiet_lifetime() {
    for target in [QUOTE, &quotes("A,B")] {
        let (world, daemon) = start_at("2026-03-10 22:00", "").await;
        for _ in 0..12 {
            daemon.refresh(target).await;
            world.advance(0.1);
        }
        world.advance(120.0);
        world.api.tune(|tuning| tuning.overnight = true);
        world.same_as_direct(&daemon, target).await;
    }
}

#[tokio::test]
async fn a_write_outdates_every_query_of_its_path() {
    let web = Web::start("").await;
    web.always(200, FRESH);
    for target in ["/things?per_page=100", "/things/1?full=1"] {
        web.get(target).await;
    }
    web.ask("POST /things", "").await;
    assert_eq!(web.get("/things?per_page=100").await.text(), "4");
    assert!(web.get("/things/1?full=1").await.is_hit());
}

#[tokio::test]
async fn overlapping_refreshes_of_one_segment_both_hold() {
    let (world, daemon) = start("").await;
    let weeks = bars("30", 2, 20, "");
    daemon.get(&weeks).await;
    world.api.revise("SPY", DAY, Revision::Corrected(7));
    world.fail(1, ScriptedFault::Withheld);
    let slow = daemon.request("GET", &bars("30", 11, 11, "")).header("cache-control", "no-cache");
    let slow = tokio::spawn(Reply::of(slow));
    until("the answer is made", async || world.api.withheld() == 1).await;
    daemon.refresh(&bars("30", 17, 17, "")).await;
    world.api.send_withheld();
    slow.await.unwrap();
    assert_eq!(world.costs(&daemon, &[weeks]).await, [0]);
}

#[tokio::test]
async fn a_refresh_holds_after_a_restart_however_it_was_written() {
    let (yesterday, range) = (date(2026, 3, 9), "/v1/stocks/candles/30/SPY/?from=2026-03-02");
    for (refresh, directive) in [
        ("date=2026-03-09", "no-cache"),
        ("date=2026-03-09", "max-age=1"),
        ("from=2026-03-09T09:30:00&to=2026-03-09T16:00:00&columns=c,v", "no-cache"),
        ("countback=30&columns=v", "no-cache"),
    ] {
        let (world, mut daemon) = start("").await;
        daemon.get(range).await;
        world.advance(2.0);
        world.api.revise("SPY", yesterday, Revision::Corrected(7));
        let refresh = format!("/v1/stocks/candles/30/SPY/?{refresh}");
        daemon.get_with(&refresh, &[("cache-control", directive)]).await;
        daemon.stop(Signal::SIGTERM).await;
        world.same_as_direct(&world.start("").await, range).await;
    }
}

#[tokio::test]
async fn a_replica_that_was_down_during_a_refresh_learns_of_it() {
    let (world, redis) = (World::at(TUESDAY).await, Redis::plain().await);
    let (mut replicas, weeks) =
        (replicas(&world, 2, &redis.setting()).await, bars("30", 2, 20, ""));
    replicas[1].get(&weeks).await;
    replicas[1].stop(Signal::SIGTERM).await;
    world.api.revise("SPY", DAY, Revision::Corrected(7));
    replicas[0].refresh(&bars("30", 11, 11, "")).await;
    let restarted = Daemon::launch(world.command(&replicas[1].dir, &redis.setting())).await;
    world.same_as_direct(&restarted, &weeks).await;
}
