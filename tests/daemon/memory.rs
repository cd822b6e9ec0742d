//! Memory stays within its stated bound, and what was paid for is kept under load.

use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use nix::sys::signal::Signal;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::rig::*;
use crate::web_rig::*;

const CACHE: u64 = 64 * MIB;
const SETTINGS: &str = "cache.memory = '64MiB'\n";

#[track_caller]
fn assert_within_bound(daemon: &Daemon, connections: u64) {
    let (peak, bound) = (daemon.memory("VmHWM:"), memory_bound(CACHE, connections));
    assert!(peak <= bound, "{} MiB of {}", peak / MIB, bound / MIB);
}

/// Reads the status line and no more.
async fn begin_reading(socket: &mut TcpStream) -> String {
    let mut start = [0; 12];
    let _ = socket.read_exact(&mut start).await;
    String::from_utf8_lossy(&start).into_owned()
}

/// Until more answers have begun than memory could hold at once, and nobody has read one.
async fn until_answers_begin(sockets: &mut [TcpStream], count: usize) {
    let starts = stream::FuturesUnordered::from_iter(sockets.iter_mut().map(begin_reading));
    let successes = starts.filter(|start| std::future::ready(start.starts_with("HTTP/1.1 20")));
    let begun = tokio::time::timeout(Duration::from_secs(120), successes.take(count).count());
    assert_eq!(begun.await.unwrap(), count);
}

#[tokio::test]
async fn slow_readers_of_large_stored_ranges_stay_within_the_bound_and_block_nobody() {
    let range = |day: usize| {
        let from = format!("2025-{:02}-{:02}", 3 + day / 28, 1 + day % 28);
        format!("/v1/stocks/candles/1/SPY/?from={from}&to=2026-02-27&extended=true")
    };
    let (world, mut daemon) = start(SETTINGS).await;
    assert!(daemon.get(&range(0)).await.body.len() > 9_000_000);
    daemon.stop(Signal::SIGTERM).await;
    let (daemon, billed) = (world.start(SETTINGS).await, world.stats().billed);
    let mut readers = join_all((0..200).map(async |n| daemon.open_get(&range(n % 80)).await)).await;
    until_answers_begin(&mut readers, 40).await;
    assert_eq!(daemon.get(QUOTE).await.status, 203);
    assert_within_bound(&daemon, 200);
    assert_eq!(world.stats().billed, billed + 1);
}

#[tokio::test]
async fn ranges_that_are_fetched_in_several_parts_stay_within_the_bound() {
    // A sixteenth of the default, so that ranges of 3 MB are large.
    let (world, daemon) = start("cache.memory = '4MiB'\nserver.body_memory = '16MiB'").await;
    let range = |n, dates| format!("/v1/stocks/candles/1/S{n}/?{dates}&extended=true");
    for n in 0..50 {
        daemon.get(&range(n, "from=2026-01-02&to=2026-01-31")).await;
    }
    let (calls, whole) = (world.stats().calls, "from=2025-11-15&to=2026-03-05");
    let statuses = join_all((0..50).map(async |n| daemon.get(&range(n, whole)).await.status));
    assert_eq!((statuses.await, world.stats().calls - calls), (vec![203; 50], 100));
    let (peak, bound) = (daemon.memory("VmHWM:"), memory_bound(4 * MIB, 50) - 240 * MIB);
    assert!(peak <= bound, "{} MiB of {}", peak / MIB, bound / MIB);
}

#[tokio::test]
async fn slow_readers_of_large_http_answers_stay_within_the_bound() {
    let web = Web::start(SETTINGS).await;
    web.script(|_| answer(200, FRESH, vec![b'x'; 7_000_000]));
    let open = async |n| web.daemon.open_get(&format!("/file/{n}")).await;
    let mut readers = join_all((0..200).map(open)).await;
    until_answers_begin(&mut readers, 80).await;
    assert_within_bound(&web.daemon, 200);
}

#[tokio::test]
async fn huge_answers_that_arrive_together_stay_within_the_bound() {
    let (world, daemon) = start(SETTINGS).await;
    let news = format!(r#"{{"s":"ok","content":["{}"]}}"#, "x".repeat(100_000_000));
    world.fail_always("/news/", reply(200, &[], &news));
    // Eight are twice the bound. The simulator could not hold many more.
    let sizes = join_all((0..8).map(async |n| {
        let request = daemon.request("GET", &format!("/v1/stocks/news/S{n}/"));
        Reply::of(request).await.body.len()
    }));
    assert_eq!(sizes.await, [news.len(); 8]);
    assert_within_bound(&daemon, 8);
}

#[tokio::test]
async fn slow_readers_of_streams_do_not_keep_the_memory_that_others_wait_for() {
    let web = Web::start(&format!("{SETTINGS}server.send_timeout = '10m'")).await;
    web.script(|seen| match &*seen.target {
        "/whole" => answer(200, FRESH, vec![b'x'; 7_000_000]),
        _ => [head(200, FRESH), vec![b'x'; 20_000_000]].concat(),
    });
    let open = async |n| web.daemon.open_get(&format!("/endless/{n}")).await;
    let mut readers = join_all((0..20).map(open)).await;
    until_answers_begin(&mut readers, 20).await;
    assert_eq!(web.get("/whole").await.body.len(), 7_000_000);
}

#[tokio::test]
async fn filters_of_a_large_chain_do_not_evict_it() {
    let chain = "/v1/options/chain/SPY/?expiration=all";
    let (world, daemon) = start_at(SATURDAY, "").await;
    let contracts_per_strike = world.api.oracle(TOKEN, chain).cost as usize / 40;
    world.api.tune(|tuning| tuning.strikes = 25_000 / contracts_per_strike);
    let paid = daemon.get(chain).await.cost();
    assert!(paid > 15_000, "{paid}");
    let filtered = async |n| daemon.get(&format!("{chain}&minOpenInterest={n}")).await.status;
    assert_eq!(join_all((1..=70).map(filtered)).await, [203; 70]);
    assert_eq!((filtered(71).await, world.stats().billed), (203, paid));
}

#[tokio::test]
async fn a_backfill_is_saved_whole_and_read_back_all_at_once() {
    // The disk's queue holds only a few of the answers.
    let settings = "server.body_memory = '16MiB'";
    let (world, mut daemon) = start(settings).await;
    let backfill = async |daemon: &Daemon| {
        let series = |n| format!("/v1/stocks/candles/D/S{n}/?from=2016-01-04&to=2025-12-31");
        let statuses = join_all((0..199).map(async |n| daemon.get(&series(n)).await.status)).await;
        assert!(statuses.iter().all(|status| *status < 300), "{statuses:?}");
        world.stats().billed
    };
    let billed = backfill(&daemon).await;
    daemon.stop(Signal::SIGTERM).await;
    assert_eq!(backfill(&world.start(settings).await).await, billed);
}
