//! The concurrent oracle. Callers read, refresh and purge at once, while the vendor revises its
//! past and its answers overtake each other. Whatever the interleaving:
//!
//! - each day or symbol in an answer is one that the vendor has really sent;
//! - once a refresh or a purge has returned, no request gets an older revision;
//! - a missing or defective day does not outlast its repair by more than its lifetime.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;
use futures_util::StreamExt;
use futures_util::future::join_all;
use jiff::civil::{Date, date};
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use rationd::clock::Moment;
use rationd::simulator::{Revision, ScriptedFault, Subscription};
use serde_json::{Value, json};

use crate::cluster_rig::{Redis, replicas};
use crate::equivalence::pick;
use crate::rig::*;

const SYMBOLS: [&str; 2] = ["SPY", "KO"];
/// They span two years, two months and two weeks, and so two segments at every resolution.
const DAYS: [Date; 6] = [
    date(2025, 12, 29),
    date(2025, 12, 30),
    date(2025, 12, 31),
    date(2026, 1, 2),
    date(2026, 1, 5),
    date(2026, 1, 6),
];
/// The day of the quotes, since the market is closed throughout.
const FRIDAY: Date = date(2026, 3, 13);
const RAW: &str = "&adjustsplits=false&adjustdividends=false";

/// Which data, and in what form. A refresh in one form must show in the others.
type Form = (&'static str, &'static str);
const FORMS: [Form; 9] = [
    ("30", ""),
    ("30", ""),
    ("30", "&format=csv"),
    ("30", "&limit=900"),
    ("D", RAW),
    ("D", ""),
    ("quotes", ""),
    ("quotes", "&format=csv"),
    ("quotes", "&columns=symbol,mid,volume"),
];

/// A symbol and a day.
type Datum = (&'static str, Date);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Setup {
    Plain,
    TinyMemory,
    Replicas,
    HttpProfile,
}

/// `RATIOND_SEEDS=500 cargo test --test daemon races` searches further.
#[tokio::test(flavor = "multi_thread")]
async fn no_interleaving_serves_an_outdated_number() {
    let seeds = std::env::var("RATIOND_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    futures_util::stream::iter(0..seeds).for_each_concurrent(3, play).await;
}

async fn play(seed: u64) {
    use Setup::*;
    let setup = [Plain, TinyMemory, Plain, HttpProfile, Plain, Replicas][seed as usize % 6];
    let (world, mut rng) = (World::at("2026-03-14 06:00").await, Rng::with_seed(seed));
    world.api.add_account(TOKEN, Subscription { credits: 10_000_000, ..Subscription::default() });
    let redis = if setup == Replicas { Some(Redis::plain().await) } else { None };
    let settings = match setup {
        Plain => String::new(),
        TinyMemory => "cache.memory = '12KiB'".to_owned(),
        Replicas => redis.as_ref().unwrap().setting(),
        HttpProfile => format!("upstream.profile = 'http'\nupstream.token = '{TOKEN}'"),
    };
    world.api.tune(|tuning| {
        tuning.cache_control = (setup == HttpProfile).then(|| "max-age=3600".to_owned())
    });
    let mut daemons = if setup == Replicas {
        replicas(&world, 2, &settings).await
    } else {
        vec![world.start(&settings).await]
    };
    let oracle = Oracle { world: &world, setup, seed, state: Mutex::default() };
    for datum in SYMBOLS
        .into_iter()
        .flat_map(|symbol| DAYS.into_iter().chain([FRIDAY]).map(move |day| (symbol, day)))
    {
        oracle.revise(datum, Revision::Corrected(0));
    }
    // Each wait is an hour more than all those before it: the longest that a flawed day can live.
    for hours in [1.0, 2.0, 4.0] {
        join_all((0..4).map(|_| oracle.caller(&daemons, rng.fork()))).await;
        if setup != Replicas && rng.bool() {
            daemons[0].stop(pick(&mut rng, &[Signal::SIGKILL, Signal::SIGTERM])).await;
            daemons[0] = world.start(&settings).await;
            oracle.caller(&daemons, rng.fork()).await;
        }
        world.advance(hours * 3600.0);
        let mut state = oracle.state.lock();
        state.flaws_expired_before = state.latest;
    }
    let hits = oracle.state.lock().hits;
    assert!(hits > 0, "seed {seed} never used the cache");
}

struct Oracle<'a> {
    world: &'a World,
    setup: Setup,
    seed: u64,
    state: Mutex<OracleState>,
}

/// Time here is the count of revisions so far.
#[derive(Default)]
struct OracleState {
    latest: usize,
    history: HashMap<Datum, Vec<Published>>,
    /// What was replaced before this time may no longer be served.
    refreshed: HashMap<(String, Datum), usize>,
    purged: HashMap<&'static str, usize>,
    flaws_expired_before: usize,
    hits: usize,
}

/// What the vendor said of a datum for a while.
struct Published {
    rows: HashMap<Form, Vec<String>>,
    is_flawed: bool,
    replaced_at: usize,
}

impl Oracle<'_> {
    async fn caller(&self, daemons: &[Daemon], mut rng: Rng) {
        for _ in 0..30 {
            let (daemon, symbol) = (
                &daemons[rng.usize(..daemons.len())],
                pick(&mut rng, &[SYMBOLS[0], SYMBOLS[0], SYMBOLS[1]]),
            );
            if rng.u8(..3) == 0 {
                self.world.fail(1, ScriptedFault::Late(Duration::from_millis(rng.u64(..60))));
            }
            if rng.u8(..3) == 0 {
                let (day, correction) =
                    (pick(&mut rng, &DAYS), Revision::Corrected(rng.i64(1..1_000_000)));
                self.revise(
                    (symbol, day),
                    pick(
                        &mut rng,
                        &[
                            correction,
                            correction,
                            correction,
                            Revision::Missing,
                            Revision::Defective,
                        ],
                    ),
                );
                self.revise((symbol, FRIDAY), correction);
            }
            match rng.u8(..20) {
                0 => self.purge(daemon, symbol).await,
                kind => self.read(daemon, &mut rng, symbol, kind < 4).await,
            }
        }
    }

    fn revise(&self, datum @ (symbol, day): Datum, revision: Revision) {
        let mut state = self.state.lock();
        self.world.api.revise(symbol, day, revision);
        let forms = FORMS.into_iter().filter(|form| (form.0 == "quotes") == (day == FRIDAY));
        let rows = forms.map(|form| {
            (form, rows_of(&self.world.api.oracle(TOKEN, &target(form, &[datum])).body, datum))
        });
        state.latest += 1;
        let (now, history) = (state.latest, state.history.entry(datum).or_default());
        history.last_mut().into_iter().for_each(|published| published.replaced_at = now);
        history.push(Published {
            rows: rows.collect(),
            is_flawed: !matches!(revision, Revision::Corrected(_)),
            replaced_at: usize::MAX,
        });
    }

    async fn purge(&self, daemon: &Daemon, symbol: &'static str) {
        let began = self.state.lock().latest;
        daemon
            .purge(if self.setup == Setup::HttpProfile {
                json!({"all": true})
            } else {
                json!({"symbol": symbol})
            })
            .await;
        let mut state = self.state.lock();
        let purged = state.purged.entry(symbol).or_default();
        *purged = began.max(*purged);
    }

    async fn read(&self, daemon: &Daemon, rng: &mut Rng, symbol: &'static str, is_refresh: bool) {
        let form = pick(rng, &FORMS);
        let data = if form.0 == "quotes" {
            Vec::from_iter(
                SYMBOLS.into_iter().filter(|it| *it == symbol || rng.bool()).map(|it| (it, FRIDAY)),
            )
        } else {
            let days = pick(
                rng,
                &[&DAYS[..], &DAYS[..], &DAYS[..3], &DAYS[2..], &DAYS[1..2], &DAYS[4..5]],
            );
            Vec::from_iter(days.iter().map(|day| (symbol, *day)))
        };
        let target = target(form, &data);
        // The `http` profile cannot know that two URLs hold the same data.
        let scope = |datum: &Datum| {
            (if self.setup == Setup::HttpProfile { &target } else { form.0 }.to_owned(), *datum)
        };
        let (began, flaws_expired_before, floors) = {
            let state = self.state.lock();
            let floor = |datum: &Datum| {
                state
                    .refreshed
                    .get(&scope(datum))
                    .max(state.purged.get(datum.0))
                    .copied()
                    .unwrap_or(0)
            };
            (state.latest, state.flaws_expired_before, Vec::from_iter(data.iter().map(floor)))
        };
        let reply =
            if is_refresh { daemon.refresh(&target).await } else { daemon.get(&target).await };
        let context = format!(
            "seed {}, {:?}: {target} ({})",
            self.seed,
            self.setup,
            reply.header("cache-status")
        );
        assert!(matches!(reply.status, 200 | 203 | 404), "{context}: {reply:?}");

        let mut state = self.state.lock();
        state.hits += usize::from(reply.is_hit());
        for (datum, floor) in data.iter().zip(floors) {
            let rows = rows_of(&reply.body, *datum);
            let published =
                state.history[datum].iter().rfind(|published| published.rows[&form] == rows);
            let published = published.unwrap_or_else(|| {
                panic!("{context}: {datum:?} was never sent like this: {rows:?}")
            });
            assert!(
                published.replaced_at > if is_refresh { began } else { floor },
                "{context}: {datum:?} is from before a refresh or purge"
            );
            assert!(
                !published.is_flawed || published.replaced_at > flaws_expired_before,
                "{context}: {datum:?} has been repaired for hours"
            );
        }
        if is_refresh {
            for datum in &data {
                let refreshed = state.refreshed.entry(scope(datum)).or_default();
                *refreshed = began.max(*refreshed);
            }
        }
    }
}

fn target((data, parameters): Form, wanted: &[Datum]) -> String {
    if data == "quotes" {
        return quotes(&Vec::from_iter(wanted.iter().map(|(symbol, _)| *symbol)).join(","))
            + parameters;
    }
    let ((symbol, from), (_, to)) = (wanted[0], wanted[wanted.len() - 1]);
    format!("/v1/stocks/candles/{data}/{symbol}/?from={from}&to={to}{parameters}")
}

/// The rows of one datum, as CSV lines. The first column is a symbol or a time.
fn rows_of(body: &[u8], (symbol, day): Datum) -> Vec<String> {
    let mut lines = match serde_json::from_slice::<Value>(body) {
        Ok(Value::Object(table)) => {
            let columns = Vec::from_iter(table.values().filter_map(Value::as_array));
            let line = |row: usize| {
                Vec::from_iter(columns.iter().map(|column| column[row].to_string())).join(",")
            };
            (0..columns.first().map_or(0, |column| column.len())).map(line).collect()
        }
        _ => Vec::from_iter(String::from_utf8_lossy(body).lines().map(str::to_owned)),
    };
    lines.retain(|line| {
        let first = line.split(',').next().unwrap().trim_matches('"');
        first == symbol
            || first.parse().is_ok_and(|time| Moment::from_seconds(time).new_york().date() == day)
    });
    lines
}
