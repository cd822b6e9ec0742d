//! What each provider's answers become, trap by trap.

use serde_json::json;

use crate::mock_providers::*;
use crate::rig::*;

const BEFORE_THE_OPEN: &str = "2026-03-10 08:00";
const AFTER_THE_CLOSE: &str = "2026-03-10 17:00";
const MONDAYS_CLOSE: &str = "2026-03-09 16:00";
const REGULAR_ONLY: &str = "/v1/stocks/quotes/SPY/?extended=false";
const ANY_AGE: &str = "cache.stale_if_error = 'any'";
const ALL_BUT_THE_SYMBOL: &str = "ask askSize bid bidSize mid last change changepct volume updated";

fn second(time: &str) -> i64 {
    new_york(time).seconds()
}

/// The text with each number as `#`, so that only its shape is left. The time stays as it is.
fn shape(text: &str, time: &str) -> String {
    let is_mark = |c: char| "[],\r\n".contains(c);
    let mask = |part: &str| {
        let cell = part.trim_end_matches(is_mark);
        let is_figure = cell != time && cell.parse::<f64>().is_ok();
        if is_figure { part.replacen(cell, "#", 1) } else { part.to_owned() }
    };
    text.split_inclusive(is_mark).map(mask).collect()
}

#[tokio::test]
async fn every_form_has_exactly_the_primarys_shape() {
    let (world, daemon, _) = in_outage(TUESDAY, ["alpaca"], "fallback.alpaca.feed = 'sip'").await;
    let forms = [
        "quotes/BRK.B/?",
        "quotes/spy/?",
        "quotes/?symbols=SPY,ZZZ,KO&",
        "bulkquotes/?symbols=SPY,KO&",
        "prices/SPY/?",
        "prices/?symbols=SPY,KO&",
    ];
    let options = [
        "dateformat=unix",
        "dateformat=timestamp",
        "dateformat=spreadsheet",
        "human=true",
        "human=true&dateformat=timestamp",
        "columns=symbol,mid",
        "columns=updated,mid,symbol",
        "extended=false",
    ];
    let in_both = ["json", "csv"].into_iter().flat_map(|it| options.map(|option| (it, option)));
    for (format, option) in in_both.chain([("csv", "headers=false")]) {
        let is_serial = option.ends_with("spreadsheet");
        let time = if is_serial { "46091.45833".to_owned() } else { second(TUESDAY).to_string() };
        for form in forms {
            let target = format!("/v1/stocks/{form}format={format}&{option}");
            let (reply, direct) = (daemon.get(&target).await, world.api.oracle(TOKEN, &target));
            assert_eq!(
                (reply.status, reply.source(), reply.header("content-type"), reply.cost()),
                (203, "alpaca", direct.content_type, 0),
                "{target}"
            );
            let direct = std::str::from_utf8(&direct.body).unwrap();
            assert_eq!(shape(reply.text(), &time), shape(direct, &time), "{target}");
        }
    }
}

#[tokio::test]
async fn each_provider_gives_what_it_has_and_null_for_the_rest() {
    let now = second(TUESDAY);
    for (name, expected) in [
        // The volume of the `iex` feed is one exchange's, and Finnhub's `dp` is a percentage.
        ("alpaca", json!([102.03, 200, 101.99, 300, 102.01, 102, 2, 0.02, null, now])),
        ("finnhub", json!([null, null, null, null, 102, 102, 2, 0.02, null, now])),
        ("yahoo", json!([null, null, null, null, 102, 102, 2, 0.02, 1_000_000, now])),
        (
            "polygon",
            json!([null, null, null, null, 100, 100, null, null, 1_500_000, second(MONDAYS_CLOSE)]),
        ),
    ] {
        let (_world, daemon, [provider]) = in_outage(TUESDAY, [name], ANY_AGE).await;
        let reply = daemon.get("/v1/stocks/quotes/BRK.B/").await;
        assert_eq!((reply.source(), reply.cells(ALL_BUT_THE_SYMBOL)), (name, expected));
        assert_eq!(
            (reply.cells("symbol"), reply.is_stale()),
            (json!(["BRK.B"]), name == "polygon")
        );
        assert_eq!(provider.calls(), 1);
    }
}

#[tokio::test]
async fn a_price_changes_by_its_midpoint_and_a_null_is_an_empty_cell() {
    let (_world, daemon, _) = in_outage(TUESDAY, ["alpaca"], "").await;
    let changed = daemon.get(&price("SPY")).await.cells("mid change changepct");
    assert_eq!(changed, json!([102.01, 2.01, 0.0201]));
    let csv = daemon.get("/v1/stocks/quotes/SPY/?format=csv&columns=last,volume,symbol").await;
    assert_eq!(csv.text(), "last,volume,symbol\r\n102,,SPY\r\n");
}

#[tokio::test]
async fn a_midpoint_needs_two_positive_uncrossed_sides_within_one_percent() {
    let (world, daemon, [alpaca]) = in_outage(TUESDAY, ["alpaca"], "").await;
    for (bid, ask, expected) in [
        (0.0, 102.5, json!([null, 102.5, 102])),
        (101.5, 0.0, json!([101.5, null, 102])),
        (0.0, 0.0, json!([null, null, 102])),
        (103.0, 102.5, json!([103, 102.5, 102])),
        (102.0, 103.1, json!([102, 103.1, 102])),
        (102.0, 103.0, json!([102, 103, 102.5])),
    ] {
        alpaca.quote_sides(bid, ask);
        assert_eq!(daemon.get(QUOTE).await.cells("bid ask mid"), expected);
        world.advance(1.0);
    }
}

#[tokio::test]
async fn each_part_of_an_alpaca_snapshot_is_optional() {
    let (_world, daemon, [alpaca]) = in_outage(TUESDAY, ["alpaca"], "").await;
    let time = "2026-03-10T14:59:58.123456789Z";
    let snapshots = json!({
        "A": {"latestTrade": {"p": 7.5, "t": time}},
        "B": {"latestQuote": {"bp": 8, "ap": 8.02, "t": time}},
        "C": {"latestQuote": {"bp": 0, "ap": 9, "t": time}},
        "D": {},
        "E": null,
    });
    alpaca.script(200, JSON, &snapshots.to_string());
    let body = daemon.get(&quotes("A,B,C,D,E")).await.json();
    let then = second(TUESDAY) - 2;
    assert_eq!(
        ["symbol", "mid", "last", "change", "updated"].map(|column| body[column].clone()),
        [
            json!(["A", "B"]),
            json!([7.5, 8.01]),
            json!([7.5, null]),
            json!([null, null]),
            json!([then, then])
        ]
    );
}

#[tokio::test]
async fn a_symbol_that_alpaca_cannot_parse_does_not_fail_the_rest() {
    let (_world, daemon, [alpaca, finnhub]) = in_outage(TUESDAY, ["alpaca", "finnhub"], "").await;
    let reply = daemon.get(&quotes("SPY,X1,BRK.B")).await;
    assert_eq!(reply.json()["symbol"], json!(["SPY", "X1", "BRK.B"]));
    assert_eq!(alpaca.targets()[1..], ["/v2/stocks/snapshots?symbols=BRK.B,SPY&feed=iex"]);
    assert_eq!(finnhub.targets(), ["/api/v1/quote?symbol=X1"]);
    // A spelling that the primary does not document goes to no provider.
    assert_eq!((daemon.get(&quotes("SPY,BRK-B")).await.status, alpaca.calls()), (500, 2));
}

#[tokio::test]
async fn the_delayed_feed_keeps_its_own_time_and_the_markets_volume() {
    let settings = "fallback.alpaca.feed = 'delayed_sip'";
    let (_world, daemon, _) = in_outage(TUESDAY, ["alpaca"], settings).await;
    let reply = daemon.get(QUOTE).await;
    assert_eq!(reply.cells("volume updated"), json!([1_000_000, second(TUESDAY) - 900]));
    assert_eq!((reply.header("age"), reply.is_stale()), ("0", false));
}

#[tokio::test]
async fn in_extended_hours_the_change_is_from_the_close_before_today() {
    for name in ["alpaca", "yahoo"] {
        let (world, daemon, _) =
            in_outage(BEFORE_THE_OPEN, [name], "fallback.alpaca.feed = 'sip'").await;
        // Yahoo's last close is that of the minute before.
        let lag = if name == "yahoo" { 60 } else { 0 };
        let columns = "last change volume updated";
        let early = json!([102.5, 2.5, null, second(BEFORE_THE_OPEN) - lag]);
        assert_eq!(daemon.get(QUOTE).await.cells(columns), early, "{name}");
        let mondays = json!([100, 6, 1_000_000, second(MONDAYS_CLOSE)]);
        assert_eq!(daemon.get(REGULAR_ONLY).await.cells(columns), mondays, "{name}");

        world.jump_to(AFTER_THE_CLOSE);
        let late = json!([102.5, 2.5, 1_000_000, second(AFTER_THE_CLOSE) - lag]);
        assert_eq!(daemon.get(QUOTE).await.cells(columns), late, "{name}");
        let todays = json!([102, 2, 1_000_000, second("2026-03-10 16:00")]);
        assert_eq!(daemon.get(REGULAR_ONLY).await.cells(columns), todays, "{name}");
    }
}

#[tokio::test]
async fn an_empty_yahoo_range_leaves_the_regular_price() {
    let (_world, daemon, _) = in_outage(SATURDAY, ["yahoo"], "").await;
    let fridays = json!([108, 2, second("2026-03-13 16:00")]);
    assert_eq!(daemon.get(QUOTE).await.cells("last change updated"), fridays);
}

#[tokio::test]
async fn finnhubs_close_is_no_price_for_extended_hours() {
    for time in [BEFORE_THE_OPEN, AFTER_THE_CLOSE] {
        let (_world, daemon, [_, yahoo]) = in_outage(time, ["finnhub", "yahoo"], "").await;
        let reply = daemon.get(QUOTE).await;
        assert_eq!((reply.source(), reply.cells("last")), ("yahoo", json!([102.5])), "{time}");
        assert_eq!(daemon.get(REGULAR_ONLY).await.source(), "finnhub");
        yahoo.lack("KO");
        assert_eq!(daemon.get(&price("KO")).await.status, 500, "{time}");
    }
}

#[tokio::test]
async fn polygons_close_is_stale_data_and_is_not_bought_over_and_over() {
    let (world, daemon, [polygon]) = in_outage(TUESDAY, ["polygon"], "").await;
    assert_eq!((daemon.get(QUOTE).await.status, polygon.calls()), (500, 0));
    for age in [19 * 3600, 19 * 3600 + 2] {
        let reply = daemon.get_with(QUOTE, &[("cache-control", "max-stale")]).await;
        assert!(reply.is_stale(), "{reply:?}");
        assert_eq!((reply.source(), reply.header("age")), ("polygon", &*age.to_string()));
        world.advance(2.0);
    }
    assert_eq!((daemon.get(QUOTE).await.status, polygon.calls()), (500, 1));
}

/// Asserts that the next provider serves when `name` answers like this. Gives its success rates.
async fn passed_over(name: &'static str, answers: &[(u16, &'static str, &str)]) -> Vec<f64> {
    let next = if name == "alpaca" { "finnhub" } else { "alpaca" };
    let (world, daemon, [first, second]) = in_outage(TUESDAY, [name, next], ANY_AGE).await;
    let mut rates = Vec::new();
    for (calls, (status, content_type, body)) in (1..).zip(answers) {
        first.script(*status, content_type, body);
        let reply = daemon.get(QUOTE).await;
        assert_eq!(
            (reply.source(), first.calls(), second.calls()),
            (next, calls, calls),
            "{name}: {body}"
        );
        rates.push(daemon.metric(&format!(r#"upstream_success_ratio{{upstream="{name}"}}"#)).await);
        world.advance(61.0);
    }
    rates
}

#[tokio::test]
async fn a_denial_sends_the_symbol_on_and_is_no_failure() {
    let dated = |price: &str, time: &str| format!(r#"{{"c":{price},"pc":100,"t":{time}}}"#);
    let now = second(TUESDAY).to_string();
    let finnhub = [
        (200, JSON, &*dated("0", &now)),
        (200, JSON, &dated("102", "0")),
        (200, JSON, &dated("-1", &now)),
        (200, JSON, &dated("1e-12", &now)),
        (200, JSON, &dated("1e308", &now)),
        (200, JSON, &dated("102", &format!("{now}000"))),
        (200, JSON, &dated("102", "1e300")),
        (403, JSON, r#"{"error":"You don't have access to this resource."}"#),
    ];
    assert_eq!(passed_over("finnhub", &finnhub).await, [1.0; 8]);
    let not_found = r#"{"chart":{"result":null,"error":{"code":"Not Found"}}}"#;
    assert_eq!(passed_over("yahoo", &[(404, JSON, not_found)]).await, [1.0]);
    let no_results = r#"{"status":"OK","resultsCount":0}"#;
    assert_eq!(passed_over("polygon", &[(200, JSON, no_results)]).await, [1.0]);
    assert_eq!(passed_over("alpaca", &[(200, JSON, "{}")]).await, [1.0]);
}

#[tokio::test]
async fn an_error_or_a_200_of_the_wrong_type_or_shape_is_a_failure() {
    let now = second(TUESDAY);
    let finnhubs = format!(r#"{{"c":5,"pc":4,"t":{now}}}"#);
    let anothers = json!({"chart": {"result": [{"meta":
        {"symbol": "KO", "regularMarketPrice": 5, "regularMarketTime": now}}]}});
    let common = [
        (200, HTML, "<html>Sign in to the network</html>"),
        (200, JSON, r#"{"c":10"#),
        (200, JSON, "[]"),
        (200, JSON, r#"{"notice":"down for maintenance"}"#),
        (401, HTML, "<html>401 Authorization Required</html>"),
        (502, HTML, "<html>Bad Gateway</html>"),
    ];
    for (name, own) in [
        ("alpaca", [(200, JSON, r#"{"message":"no"}"#), (404, HTML, "")]),
        ("finnhub", [(200, HTML, &finnhubs), (404, HTML, "")]),
        (
            "yahoo",
            [(200, JSON, &anothers.to_string()), (200, JSON, r#"{"chart":{"result":null}}"#)],
        ),
        (
            "polygon",
            [
                (200, JSON, r#"{"status":"ERROR","error":"no"}"#),
                (200, JSON, r#"{"status":"NOT_AUTHORIZED","message":"no"}"#),
            ],
        ),
    ] {
        assert_eq!(passed_over(name, &[&common[..], &own].concat()).await, [0.0; 8], "{name}");
    }
}

#[tokio::test]
async fn a_good_symbol_that_finnhub_denies_keeps_its_last_price_and_is_asked_for_again() {
    let (world, daemon, [finnhub]) = in_outage(TUESDAY, ["finnhub"], "").await;
    daemon.get(&quotes("SPY,KO")).await;
    finnhub.lack("KO");
    world.advance(2.0);
    let reply = daemon.get(&quotes("SPY,KO")).await;
    assert_eq!((&reply.json()["last"], reply.is_stale()), (&json!([102, 102]), true));
    finnhub.heal();
    world.advance(10.0);
    assert_eq!(daemon.get(&quotes("SPY,KO")).await.header("age"), "0");
}

#[tokio::test]
async fn after_the_close_a_list_measures_its_change_from_that_close() {
    let (world, daemon, [yahoo]) = in_outage("2026-03-10 19:30", ["yahoo"], "").await;
    let chart = json!({
        "meta": {
            "symbol": "SPY", "regularMarketPrice": 751.71, "previousClose": 745.40,
            "regularMarketTime": new_york("2026-03-10 16:00").seconds(),
        },
        "timestamp": [world.clock.now().seconds()],
        "indicators": {"quote": [{"close": [f64::from(751.46_f32)]}]},
    });
    yahoo.script(200, JSON, &json!({"chart": {"result": [chart], "error": null}}).to_string());
    assert_eq!(daemon.get(&quotes("SPY")).await.cells("last change"), json!([751.46, -0.25]));
    assert_eq!(daemon.get(QUOTE).await.cells("last change"), json!([751.46, 6.06]));
}

#[tokio::test]
async fn one_exchanges_last_trade_is_never_served_as_the_close() {
    let regular = format!("{QUOTE}?extended=false");
    let (_world, daemon, _) = in_outage("2026-03-10 18:00", ["alpaca"], "").await;
    assert_eq!(daemon.get_with(&regular, &[("cache-control", "max-stale")]).await.status, 500);
    let (_world, daemon, _) = in_outage("2026-03-10 18:00", ["alpaca", "finnhub"], "").await;
    assert_eq!(daemon.get(&regular).await.source(), "finnhub");
    let (_world, daemon, _) =
        in_outage("2026-03-10 18:00", ["alpaca"], "fallback.alpaca.feed = 'sip'").await;
    assert_eq!(daemon.get(&regular).await.cells("last"), json!([102]));
}
