//! The simulator is the oracle for every other test, so its own books and faults are checked here.

use std::net::SocketAddr;
use std::time::Duration;

use jiff::civil::date;
use rationd::clock::{Clock, Moment};
use rationd::simulator::{Action, ScriptRule, ScriptedFault, Simulator, Subscription};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const TOKEN: &str = "secret";
const QUOTE: &str = "/v1/stocks/quotes/SPY/";

struct Rig {
    simulator: Simulator,
    clock: Clock,
    address: SocketAddr,
}

/// Whatever arrived before the connection closed.
struct Received {
    head: String,
    body: String,
}

fn march(day: i8, hour: u16, minute: u16) -> Moment {
    Moment::at_minute(date(2026, 3, day), hour * 60 + minute)
}

impl Rig {
    /// On Tuesday, 2026-03-10, at 11:00.
    async fn start() -> Self {
        let clock = Clock::default();
        clock.freeze_at(march(10, 11, 0));
        let simulator = Simulator::new(clock.clone());
        simulator.add_account(TOKEN, Subscription::default());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(simulator.clone().serve(listener));
        Self { simulator, clock, address }
    }

    async fn send(&self, method: &str, target: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).await.unwrap();
        let request = format!(
            "{method} {target} HTTP/1.1\r\nHost: simulator\r\nAuthorization: Bearer {TOKEN}\r\n\
             Connection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(request.as_bytes()).await.unwrap();
        stream
    }

    async fn get(&self, target: &str) -> Received {
        Received::from(self.send("GET", target, "").await).await
    }

    fn fail_once(&self, fault: ScriptedFault) {
        self.simulator.script(ScriptRule { matching: String::new(), times: Some(1), fault });
    }

    fn column(&self, target: &str, name: &str) -> Vec<Value> {
        let body: Value =
            serde_json::from_slice(&self.simulator.oracle(TOKEN, target).body).unwrap();
        body[name].as_array().cloned().unwrap_or_default()
    }

    async fn until_open(&self, calls: usize) {
        let wait = async {
            while self.simulator.stats(TOKEN).open != calls {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(10), wait).await.unwrap();
    }
}

impl Received {
    async fn from(mut stream: TcpStream) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).await.unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap_or_default();
        Self { head: head.to_owned(), body: body.to_owned() }
    }

    fn status(&self) -> u16 {
        self.head[9..12].parse().unwrap()
    }

    fn number(&self, header: &str) -> i64 {
        let line = self.head.lines().find_map(|line| line.strip_prefix(header)).unwrap();
        line.trim_start_matches(": ").parse().unwrap()
    }
}

#[tokio::test]
async fn each_endpoint_bills_by_its_own_rule() {
    let rig = Rig::start().await;
    let cases = [
        (QUOTE, 203, 1),
        ("/v1/stocks/quotes/?symbols=SPY,qqq,AAPL,ZZZ", 203, 2),
        ("/v1/stocks/bulkquotes/?symbols=SPY,QQQ&mode=cached", 203, 1),
        ("/v1/stocks/quotes/?symbols=SPY,1X", 400, 0),
        ("/v1/stocks/quotes/ZZZ/", 404, 0),
        ("/v1/stocks/quotes/SPY", 301, 0),
        ("/v1/stocks/candles/1/SPY/?from=2026-03-02&to=2026-03-04", 203, 2),
        ("/v1/stocks/candles/1/SPY/?from=2024-03-02&to=2026-03-04", 413, 0),
        ("/v1/stocks/candles/D/SPY/?adjustsplits=false", 400, 0),
        ("/v1/stocks/candles/D/SPY/?date=2026-03-07", 404, 0),
        ("/v1/stocks/candles/D/SPY/?date=2026-03-07&format=csv", 200, 1),
        ("/v1/options/chain/SPY/", 203, 80),
        ("/v1/options/chain/SPY/?side=put&strikeLimit=3", 203, 6),
        ("/v1/options/chain/SPY/?columns=strike,delta", 203, 1),
        ("/v1/options/chain/SPY/?date=2026-03-09", 203, 1),
        ("/v1/options/chain/SPY/?date=2026-03-09&mode=cached&maxage=5min", 204, 0),
        ("/user/", 200, 0),
    ];
    let mut billed = 0;
    for (target, status, cost) in cases {
        let expected = rig.simulator.oracle(TOKEN, target);
        let received = rig.get(target).await;
        billed += cost;
        assert_eq!((received.status(), expected.cost), (status, cost), "{target}");
        assert_eq!(received.number("x-api-ratelimit-consumed"), cost, "{target}");
        assert_eq!(received.number("x-api-ratelimit-remaining"), 100_000 - billed, "{target}");
        assert_eq!(received.body, expected.body, "{target}");
    }
    assert_eq!(rig.simulator.stats(TOKEN).billed, billed);
}

#[tokio::test]
async fn the_last_credit_buys_any_call_and_then_all_wait_for_the_reset() {
    let rig = Rig::start().await;
    rig.simulator.spend_outside(TOKEN, 99_999);
    assert_eq!(rig.get("/v1/options/chain/SPY/").await.number("x-api-ratelimit-remaining"), -79);

    let refused = rig.get(QUOTE).await;
    assert_eq!(refused.status(), 429);
    assert_eq!(refused.number("x-api-ratelimit-reset"), march(11, 9, 30).seconds());
    assert_eq!(rig.get("/user/").await.status(), 200);

    rig.clock.freeze_at(march(11, 9, 30));
    assert_eq!(rig.get(QUOTE).await.number("x-api-ratelimit-remaining"), 99_999);
    assert_eq!(rig.simulator.stats(TOKEN).refused, 1);
}

#[tokio::test]
async fn a_call_over_the_concurrency_limit_is_refused_with_credits_left() {
    let rig = Rig::start().await;
    rig.simulator.tune(|tuning| tuning.max_concurrent = 2);
    rig.simulator.hold();
    let first = rig.send("GET", QUOTE, "").await;
    rig.until_open(1).await;
    let second = rig.send("GET", QUOTE, "").await;
    rig.until_open(2).await;

    let refused = rig.get(QUOTE).await;
    assert_eq!((refused.status(), refused.number("x-api-ratelimit-remaining")), (429, 100_000));

    rig.simulator.release_some(1);
    assert_eq!(Received::from(first).await.status(), 203);
    assert_eq!(rig.simulator.stats(TOKEN).open, 1);
    drop(second);
    rig.until_open(0).await;
    let stats = rig.simulator.stats(TOKEN);
    assert_eq!((stats.calls, stats.billed, stats.peak, stats.refused), (3, 1, 2, 1));
}

#[tokio::test]
async fn broken_bodies_are_billed_and_half_of_each_arrives() {
    let rig = Rig::start().await;
    for target in [QUOTE, "/v1/stocks/candles/1/SPY/?from=2025-03-10&to=2026-03-09"] {
        rig.fail_once(ScriptedFault::CutBody);
        let cut = rig.get(target).await;
        assert_eq!(cut.body.len() as i64, cut.number("content-length") / 2, "{target}");
    }
    let billed = rig.simulator.stats(TOKEN).billed;
    assert_eq!(billed, 1 + 98);

    rig.fail_once(ScriptedFault::StallBody);
    let mut stalled = rig.send("GET", QUOTE, "").await;
    assert!(stalled.read(&mut [0; 4096]).await.unwrap() > 0);
    let stats = rig.simulator.stats(TOKEN);
    assert_eq!((stats.open, stats.billed), (1, billed + 1));
    drop(stalled);
    rig.until_open(0).await;
}

#[tokio::test]
async fn scripted_faults_apply_in_order_and_bill_only_what_was_sent() {
    let rig = Rig::start().await;
    let rule = r#"{"times":1,"fault":{"reply":{"status":503,"headers":[["Retry-After","2"]]}}}"#;
    assert_eq!(Received::from(rig.send("POST", "/_sim/script", rule).await).await.status(), 200);
    rig.fail_once(ScriptedFault::Disconnect);
    rig.fail_once(ScriptedFault::KeepRows(1));

    let list = "/v1/stocks/prices/?symbols=SPY,QQQ&columns=symbol";
    let scripted = rig.get(list).await;
    assert_eq!((scripted.status(), scripted.number("retry-after")), (503, 2));
    assert_eq!(rig.get(list).await.head, "");
    assert_eq!(rig.get(list).await.body, r#"{"symbol":["SPY"]}"#);
    assert_eq!(rig.get(list).await.body, r#"{"symbol":["SPY","QQQ"]}"#);
    assert_eq!((rig.simulator.stats(TOKEN).billed, rig.simulator.log().len()), (3, 4));
}

#[tokio::test]
async fn live_values_move_only_while_the_market_trades() {
    let Rig { simulator, .. } = Rig::start().await;
    let forming_bar = "/v1/stocks/candles/1/SPY/?countback=1";
    for target in
        [QUOTE, "/v1/stocks/prices/SPY/?columns=mid", "/v1/options/chain/SPY/", forming_bar]
    {
        let at = |time| simulator.oracle_at(TOKEN, target, time);
        assert_ne!(at(march(10, 11, 0)), at(march(10, 11, 0) + Duration::from_secs(1)), "{target}");
        assert_eq!(at(march(13, 20, 0)), at(march(16, 3, 59)), "{target}");
    }
}

#[tokio::test]
async fn history_depends_on_entitlements_and_splits_but_raw_bars_never_change() {
    let rig = Rig::start().await;
    let minutes = "/v1/stocks/candles/1/SPY/?date=yesterday";
    assert_eq!(rig.column(minutes, "t").len(), 390);
    assert_eq!(rig.column(&format!("{minutes}&extended=true"), "t").len(), 960);

    let adjusted = "/v1/stocks/candles/D/SPY/?from=3/2/2026&to=2026-03-09";
    let raw = format!("{adjusted}&adjustsplits=false&adjustdividends=false");
    let before = rig.column(adjusted, "c");
    rig.simulator.corporate_action("SPY", date(2026, 3, 11), Action::Split(2));
    rig.clock.freeze_at(march(11, 9, 29));
    assert_eq!(rig.column(adjusted, "c"), before);
    rig.clock.freeze_at(march(11, 9, 30));
    assert_eq!(rig.column(adjusted, "c")[0].as_f64(), before[0].as_f64().map(|close| close / 2.0));
    assert_eq!(rig.column(&raw, "c"), before);

    rig.simulator.add_account(TOKEN, Subscription { lag_days: 3, ..Subscription::default() });
    assert_eq!(rig.column(&raw, "c"), before[..5]);
}
