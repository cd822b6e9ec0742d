//! Many callers and every fault at once, for as long as `RATIOND_SOAK_SECONDS` says.
//!
//! The first two fifths of the run have crashes, a full disk and lost answers. The rest is one
//! process, so that a leak has time to show and every credit can be accounted for.
//! The choices are seeded, though their interleaving is not.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::sys::signal::Signal;
use parking_lot::RwLock;
use rationd::api::marketdata::calendar::Calendar;
use rationd::api::marketdata::dates::add_days;
use rationd::api::marketdata::hours::{Instrument, Phase};
use rationd::clock::Moment;
use rationd::simulator::{ScriptRule, ScriptedFault, Subscription};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::sleep;

use crate::equivalence::{pick, rows};
use crate::rig::*;
use crate::router::Router;

const CACHE: u64 = 64 * MIB;
/// The consumer with a budget has an account of its own, so the upstream's books show its bill.
const LIMITED_TOKEN: &str = "limited-token-0123456789";
const BUDGET: i64 = 600;
const LARGE_READERS: usize = 40;

struct Stage {
    world: World,
    router: Router,
    address: RwLock<String>,
    /// Every time that the clock has shown.
    moments: RwLock<Vec<Moment>>,
    is_over: AtomicBool,
    disk_is_full: AtomicBool,
    checked: AtomicU64,
    errors: AtomicU64,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(format!("RATIOND_SOAK_{name}")).map_or(default, |value| value.parse().unwrap())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_goes_wrong_or_leaks_under_every_fault() {
    let (length, connections) =
        (Duration::from_secs(setting("SECONDS", 15)), setting("CONNECTIONS", 1000));
    let (mut rng, world) = (Rng::with_seed(setting("SEED", 1)), World::at(TUESDAY).await);
    world
        .api
        .add_account(TOKEN, Subscription { credits: 1_000_000_000, ..Subscription::default() });
    world.api.tune(|tuning| (tuning.latency, tuning.strikes) = (Duration::from_millis(30), 10));
    world.api.add_account(LIMITED_TOKEN, Subscription::default());
    let router = Router::before(&world.api_url).await;
    let mut daemon = launch(&world, &router, false).await;
    let (address, moments) =
        (RwLock::new(daemon.address().to_owned()), RwLock::new(vec![world.clock.now()]));
    let stage = Arc::new(Stage {
        world,
        router,
        address,
        moments,
        is_over: false.into(),
        disk_is_full: false.into(),
        checked: 0.into(),
        errors: 0.into(),
    });
    let mut callers: Vec<_> =
        (0..connections).map(|_| tokio::spawn(caller(stage.clone(), rng.fork()))).collect();
    callers.push(tokio::spawn(spend_past_the_budget(stage.clone(), rng.fork())));
    callers.push(tokio::spawn(write_orders(stage.clone(), rng.fork())));
    callers.push(tokio::spawn(read_large_ranges_slowly(stage.clone(), rng.fork())));

    let (world, began, mut crashes, mut billed_before, mut memory) =
        (&stage.world, Instant::now(), 0, 0, Vec::new());
    while began.elapsed() < length && !callers.iter().any(|caller| caller.is_finished()) {
        sleep(Duration::from_millis(100)).await;
        let planned_crashes = (length.as_secs() / 60).max(2) as u32;
        if crashes < planned_crashes
            && began.elapsed() > length * 2 / 5 * (crashes + 1) / planned_crashes
        {
            daemon.stop(Signal::SIGKILL).await;
            world.until_open(0).await;
            (crashes, billed_before) = (crashes + 1, world.stats().billed);
            stage.disk_is_full.store((planned_crashes - crashes) % 2 == 1, Relaxed);
            daemon = launch(world, &stage.router, stage.disk_is_full.load(Relaxed)).await;
            *stage.address.write() = daemon.address().to_owned();
        }
        misbehave(&stage, &daemon, crashes < planned_crashes, &mut rng);
        memory.push(daemon.memory("VmRSS:"));
    }
    stage.is_over.store(true, Relaxed);
    world.api.clear_script();
    for caller in callers {
        caller.await.unwrap();
    }

    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().count();
    // What may remain is the pool of 50 upstream connections, and the daemon's own few.
    until("permits, tasks and descriptors are all back", async || {
        daemon.metric("permits_in_use").await + daemon.metric("queue_length").await == 0.0
            && daemon.metric("tasks").await <= 60.0
            && descriptors() <= 80
    })
    .await;
    let (stats, checked, errors) =
        (world.stats(), stage.checked.load(Relaxed), stage.errors.load(Relaxed));
    let peak = |part: &[u64]| part.iter().max().unwrap() / MIB;
    let (highest, allowed) = (daemon.memory("VmHWM:"), memory_bound(CACHE, connections));
    let fifths: Vec<_> = memory.chunks(memory.len().div_ceil(5)).map(peak).collect();
    println!("{checked} answers checked, {errors} errors, {crashes} crashes, {stats:?}");
    let median = |part: &[u64]| {
        let mut sorted = part.to_vec();
        *sorted.select_nth_unstable(part.len() / 2).1 / MIB
    };
    let usual: Vec<_> = memory.chunks(memory.len().div_ceil(5)).map(median).collect();
    println!(
        "MiB in each fifth: median {usual:?}, peak {fifths:?}; highest {} of {} allowed",
        highest / MIB,
        allowed / MIB
    );
    assert!(checked > errors * 2 && !daemon.log().contains("panicked"));
    assert!(stats.peak <= 50 && stats.refused == 0);
    assert_eq!(
        daemon.metric("consumer_credits_spent_total").await
            - daemon.metric(r#"consumer_credits_spent_total{consumer="limited"}"#).await,
        (stats.billed - billed_before) as f64
    );
    let accounts = daemon.report().await["accounts"].clone();
    let balances =
        Vec::from_iter(accounts.as_array().unwrap().iter().map(|it| &it["credits"]["remaining"]));
    assert!(balances.contains(&&stats.remaining.into()), "{accounts}");
    assert!(highest <= allowed);
    // A short run is still filling the cache and each connection's buffers.
    assert!(length.as_secs() < 600 || usual[4] * 100 <= usual[3] * 105);
}

fn settings(max_age: &str) -> String {
    let limits = "upstream.idle_timeout = '2s'\nserver.send_timeout = '2s'\nretry.backoff = '100ms'\nretry.wait_budget = '10s'";
    format!(
        "{limits}\nlog.level = 'error'\ncache.memory = {CACHE}\ncache.disk = '200MiB'\nconsumers.app0.max_age = '{max_age}'\nconsumers.app1.priority = 9\nconsumers.limited.budget = {BUDGET}"
    )
}

/// With a cap on its memory, and perhaps a disk that is as good as full.
async fn launch(world: &World, router: &Router, disk_is_full: bool) -> Daemon {
    let limits =
        if disk_is_full { "ulimit -d 1048576; ulimit -f 2000" } else { "ulimit -d 1048576" };
    let mut command = world.command(&world.dir(), &settings("1s"));
    command.env("RATIOND_UPSTREAM__URL", &router.url);
    Daemon::launch(under_limits(&command, limits)).await
}

fn misbehave(stage: &Stage, daemon: &Daemon, loses_answers: bool, rng: &mut Rng) {
    let (world, mut moments) = (&stage.world, stage.moments.write());
    // Time goes back only within a session, where the simulator's own books can follow.
    let in_session = (10..16).contains(&world.clock.now().new_york().hour());
    match rng.u16(..1000) {
        0..2 => world.advance(pick(rng, &[90.0, 3000.0, 30_000.0])),
        2..4 if in_session => {
            world.freeze(world.clock.now() - Duration::from_secs(pick(rng, &[20, 1500])))
        }
        _ => world.advance(0.1),
    }
    moments.push(world.clock.now());
    // A fault that met no call must not lie in wait for the breaker's probe.
    world.api.clear_script();
    let loss = if rng.bool() { error(504) } else { ScriptedFault::Disconnect };
    let mut lose = |matching: &str, chance: f64| {
        if rng.f64() < chance {
            let fault = ScriptedFault::Lost(Box::new(loss.clone()));
            world.api.script(ScriptRule { matching: matching.to_owned(), times: Some(1), fault });
        }
    };

    lose("symbols=L", 0.3);
    lose("/v1/", if loses_answers { 0.1 } else { 0.0 });
    // Before the faults below, so that no write is told to try again.
    world.fail_always("/orders/", ScriptedFault::Lost(Box::new(loss)));
    match rng.u16(..1000) {
        0..300 => {
            let faults = [
                error(pick(rng, &[500, 502, 503, 524, 400])),
                ScriptedFault::Disconnect,
                ScriptedFault::CutBody,
                ScriptedFault::StallBody,
                ScriptedFault::Delay(Duration::from_secs(1)),
                reply(200, &[("content-type", "text/html")], "<html>scripted</html>"),
                reply(200, &[], r#"{"s":"error","errmsg":"scripted"}"#),
                reply(
                    503,
                    &[("retry-after", pick(rng, &["0.2", "junk", "9999999999"]))],
                    "scripted",
                ),
            ];
            world.fail(rng.u32(1..3), faults[rng.usize(..faults.len())].clone());
        }
        300 => world.fail(1, reply(429, &[("retry-after", "0.3")], "scripted")),
        301..305 => world.fail(120, error(503)),
        305..325 => {
            let file = if rng.bool() {
                settings(pick(rng, &["1s", "200ms"]))
            } else {
                "not = [toml".to_owned()
            };
            std::fs::write(world.dir().join("rationd.toml"), file).unwrap();
            daemon.signal(Signal::SIGHUP);
        }
        325..335 => stage.router.forget_connections(),
        _ => {}
    }
}

/// Sends one request on a connection of its own. `None` while the daemon is down.
async fn send(stage: &Stage, line: &str, token: &str) -> Option<TcpStream> {
    let address = stage.address.read().clone();
    let mut connection = TcpStream::connect(address).await.ok()?;
    let request = format!(
        "{line} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\nConnection: close\r\n\r\n"
    );
    connection.write_all(request.as_bytes()).await.ok().map(|()| connection)
}

async fn spend_past_the_budget(stage: Arc<Stage>, mut rng: Rng) {
    let (mut refusals, mut most_billed) = (0, 0);
    while !stage.is_over.load(Relaxed) {
        let symbols = Vec::from_iter((0..rng.u8(1..60)).map(|_| format!("L{}", rng.u16(..))));
        let line = format!("GET /as/limited{}", quotes(&symbols.join(",")));
        // What is spent while the disk takes no writes cannot be remembered through a crash.
        if !stage.disk_is_full.load(Relaxed)
            && let Some(connection) = send(&stage, &line, LIMITED_TOKEN).await
        {
            refusals += u32::from(drain(connection).await.contains("budget of"));
        }
        let remaining = stage.world.api.stats(LIMITED_TOKEN).remaining;
        most_billed = most_billed.max(Subscription::default().credits - remaining);
        assert!(most_billed <= BUDGET, "{most_billed} billed in one day");
        sleep(Duration::from_millis(rng.u64(..500))).await;
    }
    println!("at most {most_billed} of a budget of {BUDGET} billed in a day, {refusals} refusals");
    assert!(most_billed > 0);
}

async fn write_orders(stage: Arc<Stage>, mut rng: Rng) {
    let mut arrived = 0;
    for order in (0..).take_while(|_| !stage.is_over.load(Relaxed)) {
        let target = format!("/v1/orders/{order}/");
        let line = format!("{} {target}", pick(&mut rng, &["POST", "PUT", "PATCH", "DELETE"]));
        if let Some(connection) = send(&stage, &line, TOKEN).await {
            drain(connection).await;
        }
        let times = stage.world.api.log().iter().filter(|call| call.target == target).count();
        assert!(times <= 1, "{line} was sent {times} times");
        arrived += times;
        sleep(Duration::from_millis(rng.u64(..1000))).await;
    }
    println!("{arrived} writes arrived, each once");
    assert!(arrived > 0);
}

/// Each range is about 10 MB, and none is read.
async fn read_large_ranges_slowly(stage: Arc<Stage>, mut rng: Rng) {
    while !stage.is_over.load(Relaxed) {
        let mut readers = Vec::new();
        for _ in 0..rng.usize(1..=LARGE_READERS) {
            let from = add_days(jiff::civil::date(2025, 3, 3), rng.i32(0..60));
            let line =
                format!("GET /v1/stocks/candles/1/SPY/?from={from}&to=2026-02-27&extended=true");
            readers.push(send(&stage, &line, TOKEN).await);
        }
        sleep(Duration::from_secs(5)).await;
        drop(readers);
        sleep(Duration::from_secs(5)).await;
    }
}

async fn caller(stage: Arc<Stage>, mut rng: Rng) {
    let mut connection = None;
    while !stage.is_over.load(Relaxed) {
        if connection.is_none() {
            let address = stage.address.read().clone();
            connection = TcpStream::connect(address).await.ok().map(BufReader::new);
        }
        sleep(Duration::from_millis(rng.u64(..if connection.is_some() { 9000 } else { 1000 })))
            .await;
        if let Some(mut open) = connection.take() {
            connection = ask(&stage, &mut open, &mut rng).await.map(|()| open);
        }
    }
}

fn request(rng: &mut Rng) -> String {
    // Cubing makes a few symbols common and most rare.
    let symbol = |rng: &mut Rng| format!("S{}", (rng.f64().powi(3) * 300.0) as usize);
    let from = add_days(jiff::civil::date(2026, 1, 5), rng.i32(0..40));
    let request = match rng.u8(..20) {
        0..6 => format!("stocks/quotes/{}/?", symbol(rng)),
        6..13 => format!(
            "stocks/quotes/?symbols={}",
            Vec::from_iter((0..5).map(|_| symbol(rng)).collect::<std::collections::BTreeSet<_>>())
                .join(",")
        ),
        13..18 => format!(
            "stocks/candles/{}/{}/?from={from}&to={}",
            pick(rng, &["1", "5", "5", "H"]),
            symbol(rng),
            add_days(from, rng.i32(2..9))
        ),
        _ => format!(
            "options/chain/{}/?date=2026-02-02{}",
            symbol(rng),
            pick(rng, &["", "&side=put", "&minVolume=9"])
        ),
    };
    format!("/v1/{request}&format={}", pick(rng, &["json", "json", "csv"]))
}

/// `None` if the connection is done for.
async fn ask(stage: &Stage, connection: &mut BufReader<TcpStream>, rng: &mut Rng) -> Option<()> {
    let (target, since) = (request(rng), stage.moments.read().len() - 1);
    connection
        .write_all(
            format!("GET /as/app{}{target} HTTP/1.1\r\nHost: localhost\r\n\r\n", rng.u8(..20))
                .as_bytes(),
        )
        .await
        .ok()?;
    match rng.u8(..100) {
        0..3 => return None,
        3..5 => sleep(Duration::from_secs(3)).await,
        _ => {}
    }
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        connection.read_line(&mut head).await.ok().filter(|length| *length > 0)?;
    }
    let header =
        |name: &str| head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    let mut body = vec![0; header("content-length").unwrap().parse().unwrap()];
    connection.read_exact(&mut body).await.ok()?;
    if header("proxy-status").is_some() || memchr::memmem::find(&body, b"scripted").is_some() {
        stage.errors.fetch_add(1, Relaxed);
        return Some(());
    }
    let age = Duration::from_secs(header("age").map_or(0, |age| age.parse().unwrap()));
    assert!(
        is_right(stage, &target, &body, since, age, header("cache-status") == Some("rationd; hit")),
        "{target}\n{head}{:.600}",
        String::from_utf8_lossy(&body)
    );
    stage.checked.fetch_add(1, Relaxed);
    Some(())
}

/// History must be exact. Each live row must be one that the upstream had during the request, or
/// as long before it as `Age` admits, and a hit in trading hours must be under a second old.
fn is_right(
    stage: &Stage,
    target: &str,
    body: &[u8],
    since: usize,
    age: Duration,
    is_hit: bool,
) -> bool {
    if !target.contains("/quotes/") {
        return stage.world.api.oracle(TOKEN, target).body == body;
    }
    let moments = stage.moments.read();
    let during = &moments[since..];
    let earliest = *during.iter().min().unwrap() - age - Duration::from_secs(1);
    let is_trading = during
        .iter()
        .all(|at| Instrument::Stock.phase(*at, &Calendar::default()).0 == Phase::Trading);
    let mut unmatched: Vec<_> = rows(body).into_iter().enumerate().collect();
    let length = unmatched.len();
    for at in moments.iter().rev().filter(|at| **at >= earliest) {
        let direct = rows(&stage.world.api.oracle_at(TOKEN, target, *at).body);
        unmatched.retain(|(n, row)| direct.len() != length || direct[*n] != *row);
        if unmatched.is_empty() {
            return !(is_hit && is_trading) || age.is_zero();
        }
    }
    false
}
