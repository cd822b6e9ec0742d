//! The two promises, under seeded random use: every answer equals a direct one from within its
//! freshness window, and no request costs more than it would direct.

use std::time::Duration;

use fastrand::Rng;
use jiff::civil::Date;
use nix::sys::signal::Signal;
use rationd::api::marketdata::dates::add_days;
use rationd::clock::Moment;
use rationd::simulator::{Action, Subscription};
use serde_json::Value;

use crate::rig::*;

const LAGGING: &str = "lagging-token-0123456789";
const SYMBOLS: [&str; 4] = ["SPY", "KO", "THINA", "NEWCO"];

/// `RATIOND_SEEDS=200 cargo test --test daemon equivalence` searches further.
#[tokio::test]
async fn answers_are_right_and_never_dearer() {
    let seeds = std::env::var("RATIOND_SEEDS").map_or(4, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let cheaper = play(seed).await;
        assert!(cheaper > 50, "seed {seed} hardly used the cache: {cheaper} requests were cheaper");
    }
}

/// Returns how many requests cost less than direct.
async fn play(seed: u64) -> usize {
    let mut rng = Rng::with_seed(seed);
    // Each start has a holiday, a half day, a listing or a change of summer time close ahead.
    let world = World::at(pick(
        &mut rng,
        &["2026-02-11 10:00", "2026-03-05 15:00", "2026-04-01 09:00", "2026-11-24 12:00"],
    ))
    .await;
    world.api.add_account(TOKEN, Subscription { credits: 10_000_000, ..Subscription::default() });
    world.api.add_account(
        LAGGING,
        Subscription { credits: 10_000_000, lag_days: rng.u8(1..=2), ..Subscription::default() },
    );
    world.api.tune(|tuning| {
        (tuning.unknown_as_null, tuning.columns_in_asked_order, tuning.strikes) =
            (rng.bool(), rng.bool(), 8)
    });
    let settings = pick(&mut rng, &["", "", "cache.memory = '1MiB'"]);
    let forms = [
        pick(&mut rng, &["", "&format=csv"]),
        pick(
            &mut rng,
            &[
                "&dateformat=timestamp",
                "&format=csv&dateformat=spreadsheet",
                "&format=csv&headers=false",
                "&human=true",
            ],
        ),
    ];
    let mut daemon = world.start(settings).await;
    let (mut moments, mut cheaper) = (vec![world.clock.now()], 0);
    for step in 0..800 {
        let today = world.clock.now().new_york().date();
        match rng.u8(..100) {
            0 => {
                daemon.stop(pick(&mut rng, &[Signal::SIGKILL, Signal::SIGTERM])).await;
                daemon = world.start(settings).await;
            }
            1 | 2 => {
                let action =
                    if rng.bool() { Action::Split(rng.u32(2..=10)) } else { Action::Dividend(0.5) };
                world.api.corporate_action(
                    pick(&mut rng, &SYMBOLS),
                    add_days(today, rng.i32(1..4)),
                    action,
                );
            }
            3..8 => {
                world.advance(pick(
                    &mut rng,
                    &[0.4, 0.4, 1.1, 1.1, 20.0, 700.0, 3000.0, 14_000.0, 40_000.0, 90_000.0],
                ));
                moments.push(world.clock.now());
            }
            _ => {
                let token = pick(&mut rng, &[TOKEN, TOKEN, LAGGING]);
                let target = request(&mut rng, today) + forms[usize::from(rng.u8(..4) == 0)];
                let before = world.api.stats(token).billed;
                let reply = daemon.get(&format!("{target}&token={token}")).await;
                let (cost, price) =
                    (world.api.stats(token).billed - before, world.api.oracle(token, &target).cost);
                let context = format!(
                    "seed {seed}, step {step}, {}, {token}: {target}",
                    world.clock.now().new_york()
                );
                assert!(
                    cost <= price && cost == reply.cost(),
                    "{context} cost {cost}, not {price}"
                );
                assert!(
                    is_right(&world, token, &target, &reply, &moments),
                    "{context}\n{:.600}\n{:.600}",
                    reply.text(),
                    String::from_utf8_lossy(&world.api.oracle(token, &target).body)
                );
                cheaper += usize::from(cost < price);
            }
        }
    }
    cheaper
}

pub fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

fn request(rng: &mut Rng, today: Date) -> String {
    let symbol = pick(rng, &SYMBOLS);
    let day = |rng: &mut Rng, most_back| add_days(today, -rng.i32(0..most_back));
    match rng.u8(..10) {
        0..3 => {
            let mut symbols = [&SYMBOLS[..], &["A", "B", "ZZZ"]].concat();
            rng.shuffle(&mut symbols);
            let path = pick(
                rng,
                &[
                    "quotes/?",
                    "quotes/?",
                    "prices/?",
                    "bulkcandles/D/?",
                    "bulkcandles/D/?date=2026-01-15&",
                ],
            );
            let columns = pick(
                rng,
                &["", "", "", "", "&columns=symbol,mid", "&columns=mid,symbol", "&columns=c"],
            );
            format!("/v1/stocks/{path}symbols={}{columns}", symbols[..rng.usize(1..6)].join(","))
        }
        3..8 => {
            let series = pick(
                rng,
                &[
                    "1/@/?",
                    "1/@/?",
                    "30/@/?extended=true&",
                    "D/@/?",
                    "D/@/?adjustsplits=false&adjustdividends=false&",
                    "W/@/?",
                    "H/@/?adjustsplits=true&",
                ],
            );
            let to = day(rng, 16);
            let window = match rng.u8(..8) {
                0 => format!("from={}", day(rng, 16)),
                1 => format!("date={to}"),
                2 => pick(rng, &["from=-3%20days", "to=yesterday&countback=5"]).to_owned(),
                _ => format!(
                    "from={}&to={}",
                    add_days(to, -rng.i32(0..14)),
                    add_days(to, rng.i32(0..2))
                ),
            };
            format!(
                "/v1/stocks/candles/{}{window}{}",
                series.replace('@', symbol),
                pick(rng, &["", "", "", "&columns=t,c"])
            )
        }
        _ => {
            let scope = pick(rng, &["", "", "&expiration=all", "&date=2026-01-15"]);
            let filter = pick(
                rng,
                &[
                    "",
                    "",
                    "&side=call",
                    "&minOpenInterest=300",
                    "&range=itm",
                    "&minBid=2&side=put",
                    "&strike=%3E100",
                    "&strikeLimit=2",
                    "&month=12",
                    "&maxBidAskSpread=0.05",
                    "&columns=strike,bid",
                ],
            );
            format!(
                "/v1/options/chain/{}/?nonstandard=false{scope}{filter}",
                pick(rng, &["SPY", "KO"])
            )
        }
    }
}

/// The simulator's data moves whenever a market trades and at no other time, so whatever is fresh
/// by the freshness table equals a direct answer from the last second.
fn is_right(world: &World, token: &str, target: &str, reply: &Reply, moments: &[Moment]) -> bool {
    let window = Duration::from_secs(1);
    let recent = moments.iter().rev().take_while(|at| world.clock.now().since(**at) < window);
    let direct: Vec<_> = recent
        .map(|at| world.api.oracle_at(token, target, *at))
        .filter(|direct| direct.status == reply.status)
        .collect();
    if direct.iter().any(|direct| direct.body == reply.body) {
        return true;
    }
    // Rows bought at different moments of that second may stand side by side.
    // A list may leave out a symbol that it names and has no values for.
    let has_values = |row: &String| {
        !(row.contains("NEWCO") || row.contains("ZZZ"))
            || row.contains(|c: char| c.is_ascii_digit())
    };
    let rows = |body| rows(body).into_iter().filter(has_values).collect::<Vec<_>>();
    let (ours, theirs) =
        (rows(&reply.body), direct.iter().map(|direct| rows(&direct.body)).collect::<Vec<_>>());
    theirs.iter().any(|theirs| theirs.len() == ours.len())
        && ours
            .iter()
            .enumerate()
            .all(|(n, row)| theirs.iter().any(|theirs| theirs.get(n) == Some(row)))
}

pub fn rows(body: &[u8]) -> Vec<String> {
    let Ok(Value::Object(columns)) = serde_json::from_slice(body) else {
        return String::from_utf8_lossy(body).lines().map(str::to_owned).collect();
    };
    let length = columns.values().filter_map(Value::as_array).map(Vec::len).max().unwrap_or(1);
    (0..length)
        .map(|n| {
            columns
                .iter()
                .map(|(name, cells)| format!("{name}={} ", cells.get(n).unwrap_or(cells)))
                .collect()
        })
        .collect()
}
