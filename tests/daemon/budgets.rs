//! A budget holds through lost answers, crashes and changes of the clock.

use std::time::Duration;

use nix::sys::signal::Signal;
use rationd::simulator::{ScriptedFault, Subscription};

use crate::rig::*;
use crate::web_rig::*;

const BUDGET: &str = "retry.backoff = '10ms'\nconsumers.bot.budget = 300\n";

/// A request of `bot` that costs 300 credits.
fn long_list(prefix: &str) -> String {
    let symbols: Vec<_> = (0..300).map(|n| format!("{prefix}{n}")).collect();
    format!("/as/bot{}", quotes(&symbols.join(",")))
}

#[tokio::test]
async fn a_billed_answer_that_is_lost_is_counted_and_not_paid_for_again() {
    let silence = ScriptedFault::Delay(Duration::from_secs(60));
    for loss in [error(504), ScriptedFault::Disconnect, silence] {
        let (world, daemon) = start(&format!("{BUDGET}upstream.timeout = '1s'")).await;
        world.fail_always("/v1/", ScriptedFault::Lost(Box::new(loss.clone())));
        assert!(daemon.get(&long_list("A")).await.status >= 500, "{loss:?}");
        daemon.get(&long_list("A")).await.assert_ours(429, "budget of 300");
        assert_eq!(world.stats().billed, 300, "{loss:?}");
        assert_eq!(daemon.metric(r#"consumer_credits_spent_total{consumer="bot"}"#).await, 300.0);
    }
}

#[tokio::test]
async fn a_failed_call_is_retried_once_the_balance_shows_that_it_was_not_billed() {
    for failure in [error(504), ScriptedFault::Disconnect] {
        let (world, daemon) = start(BUDGET).await;
        world.fail(1, failure);
        assert_eq!(daemon.get(&long_list("A")).await.cost(), 300);
        let log = world.api.log();
        let calls = log.iter().skip(1).filter(|call| call.target != "/status/");
        let is_balance_check = Vec::from_iter(calls.map(|call| call.target == "/user/"));
        assert_eq!((is_balance_check, world.stats().billed), (vec![false, true, false], 300));
    }
}

#[tokio::test]
async fn calls_that_were_already_under_way_do_not_make_a_failed_call_look_billed() {
    let (world, daemon) = start("retry.backoff = '500ms'").await;
    world.api.hold();
    let others = Vec::from_iter((0..20).map(|n| daemon.spawn_get(&numbered(n))));
    world.until_open(20).await;
    world.fail(1, error(502));
    let list = daemon.spawn_get(&long_list("A"));
    until("the list is sent", async || world.stats().calls == 21).await;
    world.api.release();
    futures_util::future::join_all(others).await;
    assert_eq!((list.await.unwrap().cost(), world.stats().billed), (300, 320));
}

#[tokio::test]
async fn a_clock_that_goes_back_over_a_real_reset_does_not_bring_back_the_day_before() {
    let (world, daemon) = start(BUDGET).await;
    assert_eq!(daemon.get(&long_list("A")).await.cost(), 300);
    world.jump_to("2026-03-11 10:00");
    daemon.get(QUOTE).await;
    world.jump_to("2026-03-11 09:00");
    world.clock.freeze_at(new_york("2026-03-11 10:00"));
    assert_eq!(daemon.get(&long_list("B")).await.cost(), 300);
}

#[tokio::test]
async fn a_budget_holds_through_kill_9_after_an_answer_or_during_a_call() {
    for waits_for_answer in [true, false] {
        let world = World::at(TUESDAY).await;
        let mut daemon = world.start(BUDGET).await;
        if waits_for_answer {
            assert_eq!(daemon.get(&long_list("A")).await.cost(), 300);
        } else {
            world.start_slow_call(&daemon, &long_list("A")).await.abort();
        }
        for prefix in ["B", "C"] {
            daemon.stop(Signal::SIGKILL).await;
            daemon = world.start(BUDGET).await;
            daemon.get(&long_list(prefix)).await.assert_ours(429, "budget of 300");
        }
        assert_eq!(world.stats().billed, 300);
    }
}

#[tokio::test]
async fn a_second_daemon_on_the_state_directory_refuses_to_start_and_names_the_first() {
    let (world, first) = start("").await;
    let mut second = world.command(&world.dir(), "");
    second.args(["--listen", "127.0.0.1:0"]);
    let (has_started, output) = surely("the second exits", run(second)).await;
    assert!(!has_started && output.contains(&format!("process {}", first.pid())), "{output}");
    assert_eq!(first.get(QUOTE).await.status, 203);
}

#[tokio::test]
async fn a_deleted_state_directory_is_made_again_with_the_ledgers() {
    let (world, mut daemon) = start(BUDGET).await;
    assert_eq!(daemon.get(&long_list("A")).await.cost(), 300);
    until("it is deleted", async || std::fs::remove_dir_all(world.dir().join("state")).is_ok())
        .await;
    daemon.get(HISTORY).await;
    daemon.until_logged("has been deleted").await;
    daemon.stop(Signal::SIGTERM).await;
    let daemon = world.start(BUDGET).await;
    daemon.get(&long_list("B")).await.assert_ours(429, "budget of 300");
}

#[tokio::test]
async fn a_rate_holds_for_each_of_more_credentials_than_are_kept_active() {
    let web = Web::start("upstream.rate = '5/min'\nretry.wait_budget = '1s'").await;
    web.always(200, "");
    for _round in 0..2 {
        for credential in 0..200 {
            for _ in 0..5 {
                web.ask("/a", &format!("authorization: Bearer key-{credential}")).await;
            }
        }
        assert_eq!(web.calls(), 200 * 5);
    }
}

#[tokio::test]
async fn a_clock_that_goes_back_locks_nobody_out() {
    let web = Web::start("upstream.rate = '5/min'\nretry.wait_budget = '1s'").await;
    web.always(200, "");
    for _ in 0..5 {
        web.get("/a").await;
    }
    web.world.jump_to("2026-03-10 10:00");
    let refusal = web.get("/a").await;
    assert!(refusal.header("retry-after").parse::<u32>().unwrap() <= 61, "{refusal:?}");
    web.world.advance(61.0);
    assert_eq!(web.get("/a").await.status, 200);
}

#[tokio::test]
async fn a_clock_that_goes_forward_a_day_and_back_gives_no_second_budget() {
    let (world, daemon) = start(BUDGET).await;
    assert_eq!(daemon.get(&long_list("A")).await.cost(), 300);
    // The upstream's clock stays right.
    world.jump_to("2026-03-11 11:00");
    world.clock.freeze_at(new_york(TUESDAY));
    daemon.get(QUOTE).await;
    daemon.get(&long_list("B")).await.assert_ours(429, "budget of 300");
    world.jump_to(TUESDAY);
    daemon.get(&long_list("C")).await.assert_ours(429, "budget of 300");
    assert_eq!(world.stats().billed, 301);
}

#[tokio::test]
async fn an_empty_balance_that_was_on_the_wire_during_a_sleep_locks_nobody_out() {
    let world = World::at(TUESDAY).await;
    world.api.spend_outside(TOKEN, Subscription::default().credits - 1);
    let daemon = world.start("").await;
    let last_credit = world.start_slow_call(&daemon, QUOTE).await;
    world.jump_to("2026-03-11 11:00");
    world.api.send_withheld();
    last_credit.await.unwrap();
    let next = daemon.get(&numbered(1)).await;
    assert_eq!(next.cost(), 1, "{next:?}");

    let web = Web::start("retry.wait_budget = '1s'").await;
    let (caller, mut call) = (web.spawn("/a", ""), web.next().await);
    web.world.advance(7200.0);
    web.always(200, "");
    call.send(answer(200, "ratelimit: limit=10, remaining=0, reset=3600", "")).await;
    assert_eq!(surely("an answer", caller).await.unwrap().status, 200);
    assert_eq!(web.get("/b").await.status, 200);
}

#[tokio::test]
async fn a_top_up_is_noticed_within_ten_minutes() {
    let web = Web::start("retry.wait_budget = '1s'").await;
    web.always(429, "ratelimit: limit=10, remaining=0, reset=518400");
    web.get("/a").await;
    web.always(200, "ratelimit: limit=1000, remaining=999, reset=518400");
    web.get("/a").await.assert_ours(429, "credits are gone");
    web.world.advance(600.0);
    for _ in 0..3 {
        assert_eq!(web.get("/a").await.status, 200);
    }

    let world = World::at(TUESDAY).await;
    let daemon = world.start("retry.wait_budget = '1s'").await;
    world.api.spend_outside(TOKEN, 100_000);
    assert_eq!(daemon.get(QUOTE).await.status, 429);
    world.api.spend_outside(TOKEN, -500);
    world.advance(600.0);
    until("the balance is checked again", async || daemon.get(QUOTE).await.status == 203).await;
}
