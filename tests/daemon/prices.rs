//! The price that a guard goes by is never less than the bill.

use fastrand::Rng;
use rationd::api::marketdata::calendar::Calendar;
use rationd::api::marketdata::price::Price;
use rationd::api::marketdata::query::Query;

use crate::equivalence::pick;
use crate::rig::*;

const CAP: &str = "consumers.bot.max_request_cost = 10\n";

fn symbols(count: usize) -> String {
    Vec::from_iter((0..count).map(|n| format!("S{n}"))).join(",")
}

#[tokio::test]
async fn a_cap_refuses_every_spelling_of_an_expensive_request() {
    let (world, daemon) = start(CAP).await;
    let fifty = symbols(50);
    for target in [
        "options/chain/SPY/?columns=optionSymbol,price".to_owned(),
        "options/chain/VIX/".to_owned(),
        format!("stocks/prices/?symbols={fifty}&mode=cached"),
        format!("stocks/bulkcandles/D/?symbols={fifty}&mode=cached"),
        "stocks/candles/1/SPY/?from=2026-02-01&to=2026-02-28&extended=True".to_owned(),
        "stocks/candles/1/SPY/?from=2025-06-01&to=2026-02-28&countback=5".to_owned(),
    ] {
        let before = world.stats().billed;
        let reply = daemon.get(&format!("/as/bot/v1/{target}")).await;
        assert!(reply.json()["errmsg"].to_string().contains("max_request_cost"), "{reply:?}");
        // A chain's contracts are counted for one credit.
        assert!(world.stats().billed - before <= i64::from(target.contains("chain")), "{target}");
    }
}

#[tokio::test]
async fn a_chain_that_grows_during_the_day_is_counted_again() {
    let world = World::at("2026-03-10 09:50").await;
    let cost_at = |time, target: &str| world.api.oracle_at(TOKEN, target, new_york(time)).cost;
    let target = (1..2000)
        .map(|volume| format!("/v1/options/chain/SPY/?minVolume={}", volume * 10))
        .find(|it| (1..=9).contains(&cost_at("2026-03-10 09:50", it)))
        .unwrap();
    assert!(cost_at("2026-03-10 14:50", &target) > 10);
    let daemon = world.start(CAP).await;
    assert_eq!(daemon.get(&format!("/as/bot{target}")).await.status, 203);
    world.jump_to("2026-03-10 14:50");
    let before = world.stats().billed;
    assert!(daemon.get(&format!("/as/bot{target}")).await.text().contains("max_request_cost"));
    assert_eq!(world.stats().billed - before, 1);
}

#[tokio::test]
async fn an_old_count_lets_nothing_pass_however_old_the_consumer_takes_its_data() {
    let (world, daemon) = start(&format!("{CAP}consumers.bot.max_age = '6h'")).await;
    let target = "/as/bot/v1/options/chain/SPY/?minVolume=1&side=put&strikeLimit=1&from=2026-03-19&to=2026-03-21";

    let listings = || world.api.log().iter().filter(|it| it.target.contains("columns=")).count();
    daemon.get(&format!("{target}&columns=optionSymbol&format=json")).await;
    world.advance(3600.0);
    assert_eq!((daemon.get(target).await.status, listings()), (203, 2));
}

#[tokio::test]
async fn a_cap_lets_free_and_cheap_requests_through() {
    let (world, daemon) = start(CAP).await;
    for _ in 0..2 {
        assert_eq!(daemon.get("/as/bot/v1/options/chain/AAPL/").await.status, 203);
    }
    assert_eq!(daemon.metric("credits_saved_total").await, 0.0);
    let volumes = format!("/as/bot{}&columns=symbol,volume", quotes(&symbols(50)));
    assert_eq!((daemon.get(&volumes).await.status, world.stats().billed), (203, 1));
}

#[tokio::test]
async fn a_chain_is_not_counted_first_when_its_upper_bound_fits() {
    let (world, daemon) = start("consumers.bot.budget = 2000").await;
    let mut direct = 0;
    for n in 0..25 {
        let target = format!("/v1/options/chain/S{n}/?dte=30&side=call&strikeLimit=1");
        direct += world.api.oracle(TOKEN, &target).cost;
        assert_eq!(daemon.get(&format!("/as/bot{target}")).await.status, 203);
    }
    assert_eq!((world.stats().calls, world.stats().billed), (25, direct));
}

/// Each parameter, with the values that it is tried with.
type Choices = &'static [(&'static str, &'static str)];

const ANY_ENDPOINT: Choices = &[
    ("mode", "cached|live|delayed"),
    ("feed", "cached|live"),
    ("format", "csv|json"),
    ("human", "true|false"),
    ("unheard", "1"),
];
const LISTS: Choices = &[
    ("columns", "symbol|symbol,volume|price|mark|symbol,last|bid,ask|mid|change|updated|c"),
    ("extended", "true|false"),
    ("snapshot", "true|false"),
    ("date", "2026-03-02"),
    ("symbols", "A,B,C,D|AAPL|AAPL,MSFT"),
];
const CANDLES: Choices = &[
    ("from", "2025-04-01|2026-02-02|2026-03-09|1767277800|2026-01-05T10:00:00|-40|2012-01-03"),
    ("to", "2026-03-10|2026-02-27|1772116200|today|2027-01-01"),
    ("date", "2026-03-02|yesterday"),
    ("countback", "5|1000|1001|30000"),
    ("extended", "true|false|1"),
    ("adjustsplits", "true|false"),
    ("columns", "t|t,c"),
];
const CHAINS: Choices = &[
    ("columns", "optionSymbol|optionSymbol,price|symbol,type|mark|bid|strike,volume|last"),
    ("expiration", "all|2026-03-20|2026-04-17"),
    ("dte", "0|30"),
    ("date", "2026-03-02|2026-03-10"),
    ("from", "2026-03-01"),
    ("to", "2026-12-31"),
    ("month", "4"),
    ("year", "2026"),
    ("weekly", "true|false"),
    ("side", "call|put"),
    ("strikeLimit", "1|3|500"),
    ("strike", "100|100,105,110|50-900|>10"),
    ("delta", "0.5|.3,.5"),
    ("range", "itm|otm|all"),
    ("minVolume", "1|100"),
];

fn random_target(rng: &mut Rng) -> String {
    let symbol = pick(rng, &["SPY", "MSFT", "AAPL", "aapl", "SPX", "VIX", "BRK.B"]);
    let list = format!("{}{}", symbols(rng.usize(1..40)), pick(rng, &["", ",AAPL", ",S0"]));
    let resolution = pick(rng, &["1", "5", "45", "H", "2H", "D", "daily", "W", "M", "minutely"]);
    let (path, mut parameters, choices) = match rng.u8(..10) {
        0 => (format!("stocks/{}/{symbol}", pick(rng, &["quotes", "prices"])), vec![], LISTS),
        1..4 => {
            let endpoint = pick(rng, &["quotes", "bulkquotes", "prices", "bulkcandles/D"]);
            (format!("stocks/{endpoint}"), vec![format!("symbols={list}")], LISTS)
        }
        4..7 => (format!("stocks/candles/{resolution}/{symbol}"), vec![], CANDLES),
        _ => (format!("options/chain/{symbol}"), vec![], CHAINS),
    };
    for _ in 0..rng.usize(..5) {
        let choices = if rng.u8(..4) == 0 { ANY_ENDPOINT } else { choices };
        let (name, values) = pick(rng, choices);
        let value = pick(rng, &Vec::from_iter(values.split('|')));
        let [name, value] = [name, value].map(|word| match rng.u8(..12) {
            0 => word.to_uppercase(),
            1 => word.to_lowercase(),
            2 => word[..1].to_uppercase() + &word[1..],
            3 => format!("%{:02X}{}", word.as_bytes()[0], &word[1..]),
            _ => word.to_owned(),
        });
        parameters.push(format!("{name}={value}"));
    }
    rng.shuffle(&mut parameters);
    format!("/v1/{path}{}?{}", pick(rng, &["/", "/", ""]), parameters.join("&"))
}

#[tokio::test]
async fn the_price_is_an_upper_bound_of_the_simulators_bill() {
    let (world, mut rng, mut expensive) = (World::at(TUESDAY).await, Rng::with_seed(1), 0);
    let today = world.clock.now().new_york().date();
    for _ in 0..3000 {
        let target = random_target(&mut rng);
        let (path, parameters) = target.split_once('?').unwrap();
        let query = Query::parse("account", path, parameters, "");
        let price = Price::of(&query, today, &Calendar::default()).upper_bound();
        let bill = world.api.oracle(TOKEN, &target).cost;
        assert!(price >= bill, "{target} is priced at {price} and billed {bill}");
        expensive += u32::from(bill > 10);
    }
    assert!(expensive > 500, "only {expensive} requests were billed over 10 credits");
}
