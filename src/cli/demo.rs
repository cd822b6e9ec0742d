//! `rationd demo`: the simulator, the daemon and some sample apps in one process, on loopback.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use jiff::civil::Date;

use super::serve::{announce, listen, local_url, run, stop_signal};
use super::{CliResult, say};
use crate::api::marketdata::calendar::Calendar;
use crate::api::marketdata::dates::add_days;
use crate::clock::{Clock, Moment};
use crate::config::{Config, Sources};
use crate::proxy::Proxy;
use crate::simulator::{ScriptRule, ScriptedFault, Simulator, Subscription};

const TOKEN: &str = "made-up-demo-token";

#[rustfmt::skip]
const SYMBOLS: [&str; 24] = [
    "SPY", "QQQ", "MSFT", "NVDA", "AMZN", "META", "GOOGL", "TSLA", "JPM", "V", "UNH", "XOM",
    "COST", "HD", "NFLX", "AMD", "KO", "PEP", "DIS", "BA", "IWM", "GLD", "TLT", "WMT",
];

/// Only `--listen` carries over. The user's token, upstream and state directory are never read.
pub fn sources(user: &Sources) -> Sources {
    let fixed = [
        ("upstream.url", "http://127.0.0.1"),
        ("upstream.token", TOKEN),
        ("cache.disk", "0"),
        ("log.level", "ERROR"),
        ("consumers.dashboard.priority", "5"),
        ("consumers.dashboard.max_age", "10s"),
        ("consumers.trading-bot.priority", "10"),
        ("consumers.trading-bot.reserve", "10%"),
        ("consumers.screener.budget", "10%"),
        ("consumers.screener.pace", "true"),
        ("consumers.runaway-loop.budget", "400"),
    ];
    let address = user.flags.iter().filter(|(key, _)| *key == "server.listen").cloned();
    Sources {
        flags: fixed
            .into_iter()
            .map(|(key, value)| (key, value.to_owned()))
            .chain(address)
            .collect(),
        ..Sources::default()
    }
}

pub async fn simulate(config: Config) -> CliResult {
    let (stop, listener) = (stop_signal()?, listen(config.server.listen)?);
    say(format_args!("The simulator (made-up data) is listening on {}", listener.local_addr()?));
    tokio::select! {
        () = Simulator::new(Clock::default()).serve(listener) => Ok(()),
        () = stop => Ok(()),
    }
}

pub async fn demo(mut config: Config) -> CliResult {
    let (stop, listener) = (stop_signal()?, listen(config.server.listen)?);
    // The market is always open in the demo: it is mid-morning on the latest trading day.
    let (clock, calendar) = (Clock::default(), Calendar::default());
    let today = calendar
        .days_before(add_days(clock.now().new_york().date(), 1))
        .next()
        .ok_or("the clock is out of range")?;
    clock.run_from(Moment::at_minute(today, 10 * 60 + 15));

    let (simulator, api) =
        (Simulator::new(clock.clone()), listen(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?);
    simulator.add_account(TOKEN, Subscription::default());
    simulator.tune(|tuning| tuning.latency = Duration::from_millis(80));
    config.root_mut().upstream.link.url = local_url(api.local_addr()?).parse()?;
    tokio::spawn(simulator.clone().serve(api));
    tokio::spawn(misbehave(simulator));

    let (proxy, address) = (Proxy::new(config, clock, true)?, listener.local_addr()?);
    let account = proxy.root().settings().daemon_account.clone();
    proxy.join_cluster();
    proxy.root().upstream.internal_call(&account, "/user/").await?;
    say(
        "DEMO: every price is made up. Nothing leaves this machine, and nothing is written to disk.",
    );
    announce(&proxy, address);
    say("Sample apps are calling it now. Press Ctrl-C to stop.");
    let client = crate::upstream::local_client(Duration::from_secs(60))?;
    for (name, pause, request) in APPS {
        let (client, base) = (client.clone(), format!("{}/as/{name}/v1", local_url(address)));
        tokio::spawn(async move {
            for turn in 0.. {
                let _ = client
                    .get(format!("{base}/{}", request(turn, today)))
                    .bearer_auth(TOKEN)
                    .send()
                    .await;
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
        });
    }
    run(proxy, listener, stop).await;
    Ok(())
}

/// A name, the milliseconds between its requests, and its request on each turn.
type App = (&'static str, u64, fn(usize, Date) -> String);

const APPS: [App; 6] = [
    ("dashboard", 1000, |_, _| format!("stocks/quotes/?symbols={}", SYMBOLS[..16].join(","))),
    ("trading-bot", 500, |_, _| format!("stocks/quotes/?symbols={}", SYMBOLS[..2].join(","))),
    ("screener", 2000, |_, _| format!("stocks/prices/?symbols={}", SYMBOLS.join(","))),
    ("backtest", 3000, |turn, today| {
        let last = add_days(today, -7 * (1 + turn as i32 % 12));
        format!(
            "stocks/candles/1/{}/?from={}&to={last}",
            SYMBOLS[turn / 12 % SYMBOLS.len()],
            add_days(last, -27)
        )
    }),
    ("notebook", 4000, |turn, today| {
        let (symbol, day) = (SYMBOLS[turn / 4 % 6], add_days(today, -14));
        match turn % 4 {
            0 => format!("options/chain/{symbol}/?strikeLimit=12"),
            1 => format!("stocks/earnings/{symbol}/"),
            2 => format!("stocks/candles/D/{symbol}/?from={}&to={day}", add_days(day, -365)),
            _ => format!("stocks/candles/D/{symbol}/?from={}&to={day}", add_days(day, -90)),
        }
    }),
    // It behaves for half a minute, so that the chart shows a cliff, and the budget ending it.
    ("runaway-loop", 400, |turn, _| match turn {
        ..75 => "options/expirations/SPY/".to_owned(),
        _ => format!("options/chain/{}/?side=call", SYMBOLS[turn % 2]),
    }),
];

/// Fails a call now and then, so that there is a retry and a failure to look at.
async fn misbehave(simulator: Simulator) {
    for turn in 0_u64.. {
        let body = r#"{"s":"error","errmsg":"Simulated outage. Try again shortly."}"#.to_owned();
        let headers =
            vec![("cf-ray".to_owned(), format!("{:016x}-DEMO", 0x8f00_0000_0000_0000 + turn))];
        simulator.clear_script();
        simulator.script(ScriptRule {
            matching: "/candles/".to_owned(),
            times: Some(1),
            fault: ScriptedFault::Reply { status: 503, headers, body },
        });
        tokio::time::sleep(Duration::from_secs(45)).await;
    }
}
