//! History across restarts, and a disk that cannot be trusted.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use rationd::simulator::Subscription;

use crate::rig::*;

const DATED_CHAIN: &str = "/v1/options/chain/SPY/?date=2026-03-02";

fn store(world: &World) -> PathBuf {
    world.dir().join("state/rationd.db")
}

fn count(world: &World, table: &str) -> i64 {
    rusqlite::Connection::open(store(world))
        .unwrap()
        .query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0))
        .unwrap()
}

#[tokio::test]
async fn history_prices_and_the_ledger_survive_kill_9() {
    let (world, mut daemon) = start("").await;
    world.costs(&daemon, &[HISTORY, DATED_CHAIN, QUOTE, &quotes("A,B")]).await;
    let price = daemon.get(&quotes("B")).await;
    let remaining =
        format!("ledgers WHERE instr(value, '\"remaining\":{}')", world.stats().remaining);
    until("it is all written", async || {
        count(&world, "entries") == 6 && count(&world, &remaining) == 1
    })
    .await;
    daemon.stop(Signal::SIGKILL).await;
    for (path, mode) in [
        (world.dir().join("state"), 0o700),
        (store(&world), 0o600),
        (world.dir().join("state/rationd.db-wal"), 0o600),
    ] {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o777, mode);
    }

    world.fail_always("", error(503));
    world.advance(30.0);
    let daemon = world.start("retry.max_retries = 0").await;
    let part = "/v1/stocks/candles/5/SPY/?from=2026-02-03&to=2026-02-04";
    assert_eq!(
        world.costs(&daemon, &[HISTORY, part, &format!("{DATED_CHAIN}&side=put")]).await,
        [0; 3]
    );
    let last_price = daemon.get(&quotes("B")).await;
    assert!(
        last_price.is_stale()
            && last_price.body == price.body
            && daemon.get(QUOTE).await.is_stale()
    );
    assert_eq!(
        daemon.get("/user/").await.json()["x-ratelimit-requests-remaining"],
        world.stats().remaining
    );
    world.api.add_account("other", Subscription::default());
    assert_eq!(daemon.get(&format!("{HISTORY}&token=other")).await.status, 503);
}

#[tokio::test]
async fn days_that_were_fetched_again_are_what_a_longer_range_gets_after_a_restart() {
    let bars = |range| {
        format!("/v1/stocks/candles/D/SPY/?{range}&adjustsplits=false&adjustdividends=false")
    };
    let (year, day) =
        (bars("from=2025-01-02&to=2025-12-31"), bars("from=2025-03-12&to=2025-03-12"));
    let (world, mut daemon) = start("").await;
    daemon.get(&year).await;
    let mut corrected = daemon.get(&day).await.json();
    corrected["v"][0] = 777.into();
    world.advance(1.0);
    world.fail(1, reply(200, &[("content-type", "application/json")], &corrected.to_string()));
    daemon.get_with(&day, &[("cache-control", "no-cache")]).await;
    daemon.stop(Signal::SIGTERM).await;

    let again = world.start("").await.get(&year).await;
    assert!(again.is_hit() && again.json()["v"].as_array().unwrap().contains(&777.into()));
}

#[tokio::test]
async fn a_damaged_store_is_set_aside_and_never_believed() {
    let damages: [fn(&mut Vec<u8>); 2] =
        [|bytes| bytes.fill(b'x'), |bytes| bytes.truncate(bytes.len() / 2 + 100)];
    for damage in damages {
        let (world, mut daemon) = start("").await;
        daemon.get(HISTORY).await;
        daemon.stop(Signal::SIGTERM).await;
        count(&world, "entries");
        let mut bytes = fs::read(store(&world)).unwrap();
        damage(&mut bytes);
        fs::write(store(&world), &bytes).unwrap();

        let mut daemon = world.start("").await;
        assert_eq!(world.costs(&daemon, &[HISTORY]).await, [1]);
        daemon.stop(Signal::SIGTERM).await;
        assert!(daemon.log().contains("set aside"), "{}", daemon.log());
        let names =
            fs::read_dir(world.dir().join("state")).unwrap().map(|file| file.unwrap().file_name());
        assert!(names.into_iter().any(|name| name.to_str().unwrap().contains("damaged")));
        assert_eq!(world.costs(&world.start("").await, &[HISTORY]).await, [0]);
    }
}

#[tokio::test]
async fn a_store_from_a_newer_version_is_left_alone() {
    let world = World::at(TUESDAY).await;
    fs::create_dir_all(world.dir().join("state")).unwrap();
    rusqlite::Connection::open(store(&world))
        .unwrap()
        .execute_batch("CREATE TABLE future (x); PRAGMA user_version = 99")
        .unwrap();
    let before = fs::read(store(&world)).unwrap();
    let mut daemon = world.start("").await;
    assert_eq!(world.costs(&daemon, &[HISTORY, HISTORY]).await, [1, 0]);
    daemon.stop(Signal::SIGTERM).await;
    assert!(daemon.log().contains("newer rationd"));
    assert_eq!(
        (
            fs::read(store(&world)).unwrap(),
            fs::read_dir(world.dir().join("state")).unwrap().count()
        ),
        (before, 1)
    );
}

#[tokio::test]
async fn a_disk_that_takes_no_writes_costs_only_a_warning() {
    let world = World::at(TUESDAY).await;
    fs::create_dir_all(world.dir()).unwrap();
    fs::write(world.dir().join("state"), "a file where the directory should be").unwrap();
    let daemon = world.start("").await;
    assert_eq!(world.costs(&daemon, &[HISTORY, HISTORY]).await, [1, 0]);
    daemon.until_logged("may not survive a restart").await;

    // A limit on file size fails writes as a full disk does, and needs no privileges.
    let plain = world.command(&world.home.path().join("full"), "cache.memory = '64KiB'");
    let daemon = Daemon::launch(under_limits(&plain, "ulimit -f 200")).await;
    let weeks: Vec<_> = (0..8)
        .map(|n| format!("/v1/stocks/candles/1/S{n}/?from=2026-02-02&to=2026-02-06"))
        .collect();
    world.costs(&daemon, &weeks).await;
    daemon.until_logged("may not survive a restart").await;
    world.costs(&daemon, &weeks).await;
}

#[tokio::test]
async fn the_store_keeps_to_its_cap_by_dropping_the_oldest() {
    let world = World::at(TUESDAY).await;
    let week = |n| format!("/v1/stocks/candles/1/S{n}/?from=2026-02-02&to=2026-02-06");
    for batch in [0..10, 10..20, 20..22] {
        let mut daemon = world.start("cache.disk = '1MiB'").await;
        world.costs(&daemon, &batch.map(week).collect::<Vec<_>>()).await;
        daemon.stop(Signal::SIGTERM).await;
    }
    let files = fs::read_dir(world.dir().join("state"))
        .unwrap()
        .map(|file| file.unwrap().metadata().unwrap().len());
    assert!(files.sum::<u64>() <= (1 << 20) + 65_536);
    assert_eq!(
        world.costs(&world.start("cache.disk = '1MiB'").await, &[week(21), week(0)]).await,
        [0, 2]
    );
}

#[tokio::test]
async fn purge_removes_a_symbol_an_endpoint_or_everything() {
    let (world, mut daemon) = start_at(SATURDAY, "").await;
    let address = daemon.address().to_owned();
    let purge = async |what: &[&str]| {
        let mut command = world.command(&world.dir(), "");
        command.args(["purge", "--listen", &address]).args(what);
        run(command).await
    };
    let targets = [
        HISTORY,
        DATED_CHAIN,
        &quotes("SPY,D,KO"),
        "/v1/stocks/candles/D/KO/?from=2026-02-02&to=2026-02-06",
    ];
    world.costs(&daemon, &targets).await;
    for (what, costs) in [
        (&["--symbol", "spy"][..], [1, 1, 1, 0]),
        (&["--symbol", "D"], [0, 0, 1, 0]),
        (&["--endpoint", "/v1/stocks/candles/"], [1, 0, 0, 1]),
        (&["--endpoint", "candles", "--symbol", "KO"], [0, 0, 0, 1]),
        (&["--all"], [1, 1, 3, 1]),
    ] {
        assert!(purge(what).await.0);
        assert_eq!(world.costs(&daemon, &targets).await, costs, "{what:?}");
    }
    assert!(
        !purge(&[]).await.0 && purge(&["--endpoint", "nope"]).await.1.contains("stocks/quotes")
    );
    daemon.stop(Signal::SIGTERM).await;
    assert!(purge(&["--all"]).await.1.contains("No daemon is running"));
    assert_eq!(count(&world, "entries"), 0);
    assert!(memchr::memmem::find(&fs::read(store(&world)).unwrap(), b"1770042600").is_none());
}

#[tokio::test]
async fn a_damaged_row_costs_only_that_row() {
    let (world, mut daemon) = start("").await;
    let days =
        Vec::from_iter((0..20).map(|n| format!("/v1/stocks/candles/5/S{n}/?date=2026-02-02")));
    world.costs(&daemon, &days).await;
    daemon.stop(Signal::SIGTERM).await;
    let opens = world.api.oracle(TOKEN, &format!("{}&columns=o", days[7])).body;
    let mut bytes = fs::read(store(&world)).unwrap();
    let places = Vec::from_iter(memchr::memmem::find_iter(&bytes, &opens[6..46]));
    assert!(!places.is_empty());
    places.into_iter().for_each(|at| bytes[at..at + 8].iter_mut().for_each(|byte| *byte ^= 1));
    fs::write(store(&world), &bytes).unwrap();

    let daemon = world.start("upstream.verify_token = false").await;
    assert_eq!(daemon.metric("credits_remaining").await, world.stats().remaining as f64);
    let costs = world.costs(&daemon, &days).await;
    assert_eq!((costs[7], costs.iter().sum::<i64>()), (1, 1));
    daemon.until_logged("a row of the store is damaged").await;
}

#[tokio::test]
async fn purging_everything_also_removes_a_store_that_was_set_aside() {
    let (world, mut daemon) = start("").await;
    daemon.get(HISTORY).await;
    daemon.stop(Signal::SIGTERM).await;
    let mut bytes = fs::read(store(&world)).unwrap();
    bytes[..16].fill(b'x');
    fs::write(store(&world), &bytes).unwrap();
    let copies = || {
        let files = fs::read_dir(world.dir().join("state"))
            .unwrap()
            .map(|file| fs::read(file.unwrap().path()).unwrap());
        files.filter(|bytes| memchr::memmem::find(bytes, b"1770042600").is_some()).count()
    };
    let daemon = world.start("").await;
    daemon.until_logged("set aside").await;
    assert_eq!(copies(), 1);
    daemon.purge(serde_json::json!({"all": true})).await;
    assert_eq!(copies(), 0);
}

#[tokio::test]
async fn daily_bars_take_little_more_room_than_their_json() {
    let (world, mut daemon) = start("").await;
    let decade = |n| {
        format!(
            "/v1/stocks/candles/D/S{n}/?from=2016-01-04&to=2025-12-31&adjustsplits=false&adjustdividends=false"
        )
    };
    let mut json = 0.0;
    for n in 0..10 {
        json += daemon.get(&decade(n)).await.body.len() as f64;
    }
    let in_memory = daemon.metric("cache_memory_bytes").await / json;
    daemon.stop(Signal::SIGTERM).await;
    let on_disk = fs::metadata(store(&world)).unwrap().len() as f64 / json;
    println!("{in_memory:.2} times their JSON in memory, and {on_disk:.2} times on disk");
    assert!(in_memory <= 1.5 && on_disk <= 1.5);
    assert_eq!(world.costs(&world.start("").await, &[decade(3)]).await, [0]);
}
