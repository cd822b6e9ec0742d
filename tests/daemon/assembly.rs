//! Answers put together from stored rows: each must equal the direct one, byte for byte.

use rationd::simulator::{Action, ScriptedFault, Subscription};

use crate::rig::*;

const FORMS: [&str; 5] = [
    "",
    "&format=csv",
    "&dateformat=timestamp",
    "&format=csv&dateformat=spreadsheet&headers=false",
    "&format=csv&dateformat=timestamp",
];
const RAW: &str = "&adjustsplits=false&adjustdividends=false";

/// Dates are months and days of 2026.
fn bars(resolution: &str, symbol: &str, from: &str, to: &str, more: &str) -> String {
    format!("/v1/stocks/candles/{resolution}/{symbol}/?from=2026-{from}&to=2026-{to}{more}")
}

#[tokio::test]
async fn a_list_buys_only_the_symbols_it_lacks() {
    let (world, daemon) = start("").await;
    for path in ["quotes", "bulkquotes", "prices", "bulkcandles/D"] {
        for form in FORMS {
            let lists = ["A,B,C", "C,D,A", "B", "E", "E,D,F,G", "G,A"]
                .map(|symbols| format!("/v1/stocks/{path}/?symbols={symbols}{form}"));
            assert_eq!(world.costs(&daemon, &lists).await, [3, 1, 0, 1, 2, 0], "{path}{form}");
        }
    }
}

#[tokio::test]
async fn forms_that_may_differ_share_nothing() {
    let (world, daemon) = start("").await;
    let targets = [
        quotes("A,B"),
        "/v1/stocks/quotes/A/".into(),
        quotes("A&extended=false"),
        quotes("A,B&52week=true"),
        quotes("A&52week=true"),
        quotes("A,A"),
        quotes("a"),
        quotes("A,B,C&mode=cached"),
        quotes("B,A&limit=1"),
    ];
    let direct: Vec<_> =
        targets.iter().map(|target| world.api.oracle(TOKEN, target).cost).collect();
    assert_eq!(world.costs(&daemon, &targets).await, direct);
}

#[tokio::test]
async fn symbols_in_flight_are_not_bought_twice_and_callers_are_never_mixed() {
    let (world, daemon) = start("").await;
    world.api.hold();
    let first = daemon.spawn_get(&quotes("A,B,C"));
    world.until_open(1).await;
    let second = daemon.spawn_get(&quotes("D,C,B"));
    world.until_open(2).await;
    assert_eq!(world.last_target(), quotes("D"));
    // This list fails as a whole, which must not fail the one that shares its `E`.
    let malformed = daemon.spawn_get(&quotes("E,TOOLONGNAME"));
    world.until_open(3).await;
    let innocent = daemon.spawn_get(&quotes("E,F"));
    world.until_open(4).await;
    world.api.release();
    for (caller, symbols) in
        [(first, "A,B,C"), (second, "D,C,B"), (malformed, "E,TOOLONGNAME"), (innocent, "E,F")]
    {
        assert_eq!(
            caller.await.unwrap().body,
            world.api.oracle(TOKEN, &quotes(symbols)).body,
            "{symbols}"
        );
    }
    assert_eq!(world.stats().billed, 6);
}

#[tokio::test]
async fn an_unknown_symbol_is_left_out_and_not_asked_for_again() {
    let (world, daemon) = start_at(SATURDAY, "").await;
    world.costs(&daemon, &[quotes("A,ZZA,B"), quotes("B,ZZB")]).await;
    world.advance(1800.0);
    world.costs(&daemon, &[quotes("ZZA,B,ZZB,A")]).await;
    assert_eq!(world.stats().calls, 2);
    world.costs(&daemon, &[quotes("ZZA,ZZB")]).await;

    world.api.tune(|tuning| tuning.unknown_as_null = true);
    world.costs(&daemon, &[quotes("C,ZZC"), quotes("ZZC,A"), quotes("ZZC")]).await;
}

#[tokio::test]
async fn an_unexpected_shape_sends_the_callers_own_request() {
    for body in [
        r#"{"s":"ok","symbol":["B"],"mid":[1,2]}"#,
        r#"{"s":"ok","symbol":["X"],"mid":[1]}"#,
        r#"{"s":"ok","symbol":["B"],"mid":[1]}"#,
    ] {
        let (world, daemon) = start("").await;
        daemon.get(&quotes("A")).await;
        world.fail(1, reply(203, &[], body));
        world.same_as_direct(&daemon, &quotes("A%2CB")).await;
        assert_eq!(world.last_target(), quotes("A%2CB"));
    }
}

#[tokio::test]
async fn columns_come_from_fuller_rows_in_the_order_that_the_upstream_uses() {
    for as_asked in [true, false] {
        let (world, daemon) = start("").await;
        world.api.tune(|tuning| tuning.columns_in_asked_order = as_asked);
        let targets = [
            quotes("A,B&columns=symbol,mid"),
            quotes("B,A"),
            quotes("A&columns=volume"),
            quotes("A&columns=last,symbol"),
            quotes("B&columns=updated,bid"),
            quotes("B&columns=-mid"),
            QUOTE.into(),
            format!("{QUOTE}?columns=mid,ask"),
            HISTORY.into(),
            format!("{HISTORY}&columns=c,t"),
            "/v1/options/chain/SPY/?columns=strike".into(),
            "/v1/options/chain/SPY/".into(),
            "/v1/options/chain/SPY/?side=put&columns=bid,strike".into(),
        ];
        assert_eq!(world.costs(&daemon, &targets).await, [2, 0, 0, 1, 0, 1, 1, 0, 1, 0, 1, 80, 0]);
    }
}

#[tokio::test]
async fn a_moving_window_buys_only_its_new_days() {
    let (world, daemon) = start("").await;
    for form in FORMS {
        let windows =
            [("01-05", "01-23"), ("01-12", "01-30"), ("01-17", "01-25"), ("01-02", "02-03")]
                .map(|(from, to)| bars("1", "SPY", from, to, form));
        assert_eq!(world.costs(&daemon, &windows).await, [6, 2, 0, 2], "{form}");
        let daily = [("01-05", "01-23"), ("01-26", "02-13"), ("01-12", "02-06")]
            .map(|(from, to)| bars("D", "SPY", from, to, &format!("{form}{RAW}")));
        assert_eq!(world.costs(&daemon, &daily).await, [1, 1, 0], "{form}");
    }
}

#[tokio::test]
async fn only_the_open_tail_is_bought_again() {
    let (world, daemon) = start("").await;
    let to_now = "/v1/stocks/candles/1/SPY/?from=2026-02-17";
    assert_eq!(world.costs(&daemon, &[to_now]).await, [6]);
    world.advance(61.0);
    assert_eq!(world.costs(&daemon, &[to_now]).await, [1]);
    assert_eq!(world.last_target(), bars("1", "SPY", "03-10", "03-10", ""));
    for time in ["2026-03-11 03:00", "2026-03-11 10:00"] {
        world.jump_to(time);
        assert_eq!(world.costs(&daemon, &[to_now]).await, [1]);
    }
}

#[tokio::test]
async fn a_split_never_leaves_two_price_scales_in_one_series() {
    let (world, daemon) = start_at("2026-03-10 09:15", "").await;
    world.api.corporate_action("SPY", jiff::civil::date(2026, 3, 10), Action::Split(10));
    let (early, late) =
        (bars("D", "SPY", "01-05", "02-06", ""), bars("D", "SPY", "02-09", "03-06", ""));
    assert_eq!(
        world.costs(&daemon, &[early.clone(), bars("D", "SPY", "01-12", "01-30", "")]).await,
        [1, 0]
    );
    world.jump_to("2026-03-10 09:31");
    assert_eq!(
        world.costs(&daemon, &[late, early, bars("D", "SPY", "01-12", "02-20", "")]).await,
        [1, 1, 1]
    );
}

#[tokio::test]
async fn a_short_answer_leaves_no_hole() {
    for (resolution, more, kept) in
        [("1", "", 500), ("1", "", 780), ("1", "", 1900), ("D", RAW, 2), ("D", "", 2)]
    {
        let (world, daemon) = start("").await;
        let week = bars(resolution, "SPY", "02-02", "02-06", more);
        world.fail(1, ScriptedFault::KeepRows(kept));
        daemon.get(&week).await;
        world
            .costs(
                &daemon,
                &[
                    bars(resolution, "SPY", "02-03", "02-06", more),
                    bars(resolution, "SPY", "02-02", "02-10", more),
                ],
            )
            .await;
    }
}

#[tokio::test]
async fn a_short_answer_for_a_gap_is_never_joined_to_the_days_after_it() {
    for (resolution, more, kept) in
        [("1", "", 500), ("1", "&format=csv", 780), ("1", "", 1900), ("D", RAW, 2)]
    {
        let (world, daemon) = start("").await;
        daemon.get(&bars(resolution, "SPY", "02-02", "02-06", more)).await;
        world.fail(1, ScriptedFault::KeepRows(kept));
        world.same_as_direct(&daemon, &bars(resolution, "SPY", "01-26", "02-06", more)).await;
    }
}

#[tokio::test]
async fn an_answer_cut_at_the_row_cap_is_never_joined_to_later_days() {
    let (world, daemon) = start("").await;
    world.api.tune(|tuning| tuning.row_limit = Some(10_000));
    let targets = [
        bars("1", "SPY", "02-23", "02-27", ""),
        bars("1", "SPY", "01-02", "02-27", ""),
        bars("1", "SPY", "02-02", "02-27", ""),
    ];
    assert_eq!(world.costs(&daemon, &targets).await, [2, 10, 4]);
}

#[tokio::test]
async fn days_that_a_lagging_account_has_not_got_yet_are_bought_when_it_has() {
    let world = World::at(TUESDAY).await;
    world.api.add_account(TOKEN, Subscription { lag_days: 2, ..Subscription::default() });
    let daemon = world.start("").await;
    for day in 10..14 {
        world.jump_to(&format!("2026-03-{day} 11:00"));
        world
            .costs(
                &daemon,
                &[bars("5", "SPY", "03-02", "03-10", ""), bars("D", "SPY", "03-02", "03-10", RAW)],
            )
            .await;
    }
}

#[tokio::test]
async fn a_thinly_traded_window_is_free_once_it_has_come_back_the_same() {
    let (world, daemon) = start("").await;
    let window = bars("1", "THINA", "02-03", "02-12", "");
    for _ in 0..2 {
        world.costs(&daemon, &[&window]).await;
        world.advance(3600.0);
    }
    assert_eq!(world.costs(&daemon, &[&window]).await, [0]);
}

#[tokio::test]
async fn a_chain_answers_its_row_wise_filters_and_no_others() {
    let (world, daemon) = start_at(SATURDAY, "").await;
    let table: serde_json::Value =
        serde_json::from_slice(&world.api.oracle(TOKEN, "/v1/options/chain/SPY/").body).unwrap();
    let (low, high) = (&table["strike"][10], &table["strike"][20]);
    let free = [
        "side=call".to_owned(),
        format!("strike={low}"),
        format!("strike={low},{high}&side=put"),
        format!("strike={low}-{high}"),
        format!("strike=%3E{high}"),
        "minOpenInterest=500".into(),
        "minBid=1&maxAsk=20".into(),
        "range=otm".into(),
        "expiration=2026-03-20&minVolume=10".into(),
    ];
    for form in FORMS {
        let chain = |filter: &str| format!("/v1/options/chain/SPY/?{filter}{form}");
        assert_eq!(world.costs(&daemon, &[chain("")]).await, [80]);
        assert_eq!(
            world.costs(&daemon, &free.each_ref().map(|filter| chain(filter))).await,
            [0; 9],
            "{form}"
        );
        let calls = world.stats().calls;
        world
            .costs(
                &daemon,
                &[
                    "strikeLimit=4",
                    "delta=0.5",
                    "dte=30",
                    "expiration=2026-03-27",
                    "strike=1",
                    "expiration=all",
                ]
                .map(chain),
            )
            .await;
        assert_eq!(world.stats().calls, calls + 6);
        assert_eq!(
            world
                .costs(
                    &daemon,
                    &["month=4", "from=2026-04-01&to=2026-04-14", "expiration=2026-04-10"]
                        .map(chain)
                )
                .await,
            [0; 3]
        );
    }
}

#[tokio::test]
async fn check_live_compares_assembled_answers_with_direct_ones() {
    let world = World::at(TUESDAY).await;
    let check = async || {
        let mut command = world.command(&world.dir(), "");
        command.args(["check", "--live"]);
        run(command).await
    };
    let (passed, output) = check().await;
    assert!(passed && output.contains("8 of 8 are the same. This cost 0 credits."), "{output}");
    assert!(!world.dir().join("state").exists());
    world.fail_always("side=call", ScriptedFault::KeepRows(3));
    let (passed, output) = check().await;
    assert!(!passed && output.contains("DIFFERENT"), "{output}");
}

#[tokio::test]
async fn a_cut_that_repeats_does_not_prove_its_last_day() {
    let (world, daemon) = start("").await;
    world.api.tune(|tuning| tuning.row_limit = Some(5000));
    for _ in 0..2 {
        daemon.get("/v1/stocks/candles/1/SPY/?from=2025-10-01&to=2026-01-30").await;
        world.advance(61.0);
    }
    world.costs(&daemon, &["/v1/stocks/candles/1/SPY/?from=2025-10-16&to=2025-10-20"]).await;
}

#[tokio::test]
async fn a_night_between_two_stored_days_is_asked_for() {
    let (world, daemon) = start("").await;
    let extended = |from, to| bars("H", "SPY", from, to, "&extended=true");
    world.costs(&daemon, &[extended("02-06", "02-06"), extended("02-09", "02-09")]).await;
    assert_eq!(world.costs(&daemon, &[extended("02-06", "02-09")]).await, [0]);
    assert!(world.last_target().contains("from=2026-02-08&to=2026-02-08"));
}

#[tokio::test]
async fn rows_that_lack_a_documented_column_are_paid_for_twice_only_once() {
    let (world, daemon) = start("").await;
    for (target, row) in [
        (quotes("A&columns=symbol,mid"), r#"{"s":"ok","symbol":["A"],"ask":[1]}"#),
        ("/v1/options/chain/SPY/?columns=bid,ask".into(), r#"{"s":"ok","ask":[1]}"#),
    ] {
        world.fail(1, reply(203, &[], row));
        world.same_as_direct(&daemon, &target).await;
        world.advance(2.0);
        let calls = world.stats().calls;
        world.same_as_direct(&daemon, &target).await;
        assert_eq!((world.stats().calls, world.last_target()), (calls + 1, target));
    }
}
