//! A store written by an earlier release opens whole.

use std::fs;
use std::path::PathBuf;

use jiff::civil::date;
use nix::sys::signal::Signal;
use rationd::simulator::Revision;
use rusqlite::Connection;
use serde_json::json;

use crate::rig::*;

const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/store-format-1.sqlite");
const SETTINGS: &str =
    "retry.max_retries = 0\nupstream.verify_token = false\nconsumers.app.budget = 3";
const YEARS: &str = "/v1/stocks/candles/D/SPY/?from=2024-06-03&to=2026-02-27&adjustsplits=false&adjustdividends=false";
const WITH_A_GAP: &str = "/v1/stocks/candles/30/KO/?from=2026-02-02&to=2026-02-13";
const STORED: [&str; 6] = [
    YEARS,
    HISTORY,
    "/v1/stocks/candles/H/SPY/?from=2026-01-26&to=2026-02-06&extended=true&format=csv",
    "/v1/stocks/candles/D/SPY/?from=2026-01-05&to=2026-02-06",
    "/v1/options/chain/SPY/?date=2026-03-02",
    "/v1/stocks/bulkcandles/D/?symbols=A,B&date=2026-03-02&adjustsplits=false&adjustdividends=false",
];

fn store(world: &World) -> PathBuf {
    world.dir().join("state/rationd.db")
}

/// Keys and ledgers are tied to the upstream's URL, so it has a fixed name, behind a proxy.
async fn launch(world: &World) -> Daemon {
    let mut command = world.command(&world.dir(), SETTINGS);
    command.env("RATIOND_UPSTREAM__URL", "http://api.test").env("HTTP_PROXY", &world.api_url);
    Daemon::launch(command).await
}

async fn with_the_old_store() -> World {
    let world = World::at(TUESDAY).await;
    fs::create_dir_all(world.dir().join("state")).unwrap();
    fs::copy(FORMAT_1, store(&world)).unwrap();
    world
}

fn unmigrated_rows(world: &World) -> Option<i64> {
    let db = Connection::open(store(world)).unwrap();
    db.table_exists(None, "items")
        .unwrap()
        .then(|| db.query_row("SELECT count(*) FROM items", [], |row| row.get(0)).unwrap_or(0))
}

/// Copies the daily bars to the symbols `A0`, `A1` and so on, which are migrated before the rest.
fn enlarge(world: &World, symbols: usize) {
    let mut db = Connection::open(store(world)).unwrap();
    let batch = db.transaction().unwrap();
    let mut select =
        batch.prepare("SELECT key, value FROM items WHERE key LIKE '%/1D/SPY/%#20%'").unwrap();
    let rows: Vec<(String, Vec<u8>)> = select
        .query_map([], |row| Ok((row.get(0)?, row.get(1)?)))
        .unwrap()
        .map(Result::unwrap)
        .collect();
    drop(select);
    for (n, (key, value)) in (0..symbols).flat_map(|n| rows.iter().map(move |row| (n, row))) {
        let key = key.replace("/SPY/", &format!("/A{n}/"));
        let checksum = crc32fast::hash(&[key.as_bytes(), value].concat());
        batch
            .prepare_cached("INSERT INTO items VALUES (?, ?, ?)")
            .unwrap()
            .execute((key, checksum, value))
            .unwrap();
    }
    batch.commit().unwrap();
}

#[tokio::test]
#[ignore = "writes the fixture; run it with RATIOND_BINARY set to a build of commit 0ee7eed"]
async fn write_the_format_1_fixture() {
    let world = World::at(TUESDAY).await;
    world.api.revise("KO", date(2026, 2, 5), Revision::Missing);
    let mut daemon = launch(&world).await;
    world.costs(&daemon, &STORED).await;
    world.costs(&daemon, &[WITH_A_GAP, QUOTE]).await;
    daemon.get(&format!("/as/app{}", quotes("A,B,C"))).await;
    daemon.stop(Signal::SIGTERM).await;
    let format: i64 = Connection::open(store(&world))
        .unwrap()
        .pragma_query_value(None, "user_version", |row| row.get(0))
        .unwrap();
    assert_eq!(format, 1);
    fs::copy(store(&world), FORMAT_1).unwrap();
}

#[tokio::test]
async fn a_format_1_store_keeps_its_history_last_prices_and_budgets() {
    let world = with_the_old_store().await;
    let prices = [QUOTE.to_owned(), quotes("C,A")]
        .map(|target| (world.api.oracle(TOKEN, &target).body, target));
    world.advance(30.0);
    // The first start migrates it, and the second reads the result.
    for _ in 0..2 {
        let mut daemon = launch(&world).await;
        let calls = world.stats().calls;
        let parts = [YEARS.replace("2024-06-03", "2025-12-15"), format!("{}&side=put", STORED[4])];
        world.costs(&daemon, &STORED).await;
        world.costs(&daemon, &parts).await;
        daemon
            .get(&format!("/as/app{}", quotes("D")))
            .await
            .assert_ours(429, "has used 3 of its budget of 3");
        assert_eq!(world.stats().calls, calls, "{}", world.last_target());
        world.fail_always("", error(503));
        for (body, target) in &prices {
            let last_price = daemon.get(target).await;
            assert!(last_price.is_stale() && last_price.body == body, "{last_price:?}");
        }
        world.api.clear_script();
        until("the migration ends", async || unmigrated_rows(&world).is_none()).await;
        daemon.stop(Signal::SIGTERM).await;
    }
}

#[tokio::test]
async fn a_day_that_format_1_stored_as_empty_is_asked_for_again() {
    let world = with_the_old_store().await;
    world.advance(3600.0);
    assert_eq!(world.costs(&launch(&world).await, &[WITH_A_GAP]).await, [1]);
    assert!(world.last_target().contains("from=2026-02-05&to=2026-02-05"));
}

#[tokio::test]
async fn a_large_migration_serves_meanwhile_obeys_purges_and_survives_crashes() {
    const SYMBOLS: usize = 200;
    let world = with_the_old_store().await;
    enlarge(&world, SYMBOLS);
    let (bars, copy) =
        (world.api.oracle(TOKEN, YEARS).body, |n| YEARS.replace("SPY", &format!("A{n}")));
    let mut crashes_midway = 0;
    for round in 0..3 {
        let mut daemon = launch(&world).await;
        assert_eq!(world.costs(&daemon, &[HISTORY]).await, [0]);
        if round == 0 {
            daemon.purge(json!({"symbol": "A99"})).await;
            daemon.refresh(&format!("{}&format=csv", copy(98))).await;
        }
        daemon.stop(Signal::SIGKILL).await;
        crashes_midway += usize::from(unmigrated_rows(&world).is_some());
    }
    assert!(crashes_midway > 0, "the store is too small to test this");
    let daemon = launch(&world).await;
    until("the migration ends", async || unmigrated_rows(&world).is_none()).await;
    for n in 0..SYMBOLS {
        let reply = daemon.get(&copy(n)).await;
        assert_eq!(reply.is_hit() && reply.body == bars, ![98, 99].contains(&n), "{n}");
    }
}
