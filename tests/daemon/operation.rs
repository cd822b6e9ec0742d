//! Starting, stopping, and what the operator sees.

use nix::sys::signal::Signal;

use crate::rig::*;

#[tokio::test]
async fn start_up_checks_the_token_once_and_says_where_to_point_the_apps() {
    let (world, daemon) = start("").await;
    assert!(daemon.banner.contains(&format!("MARKETDATA_BASE_URL={}\n", daemon.url)));
    assert_eq!(world.api.log().iter().map(|call| &*call.target).collect::<Vec<_>>(), ["/user/"]);

    let other_dir = world.home.path().join("other");
    let with_bad_token = |settings| {
        let mut command = world.command(&other_dir, settings);
        command.env("MARKETDATA_TOKEN", "a-rejected-token-ABCD");
        command
    };
    let mut rejected = with_bad_token("");
    rejected.args(["--listen", "127.0.0.1:0"]);
    let (passed, output) = run(rejected).await;
    assert!(!passed && output.contains("rejected the token ****ABCD"), "{output}");
    Daemon::launch(with_bad_token("upstream.verify_token = false")).await;
    assert_eq!(world.api.log().len(), 2);

    world.fail_always("/user/", error(503));
    let unconfirmed = Daemon::launch(world.command(&other_dir, "")).await;
    unconfirmed.until_logged("WARNING - the upstream could not confirm the token").await;
    drop(unconfirmed);
    assert_eq!(world.api.log().len(), 3);

    let mut taken = world.command(&other_dir, "");
    taken.args(["--listen", daemon.address()]);
    assert!(run(taken).await.1.contains("cannot listen"));
}

#[tokio::test]
async fn with_no_token_it_warns_once_and_serves() {
    let world = World::at(TUESDAY).await;
    let mut command = world.command(&world.dir(), "");
    command.env_remove("MARKETDATA_TOKEN");
    let mut daemon = Daemon::launch(command).await;
    let free = daemon.get("/v1/stocks/candles/D/AAPL/?countback=3").await;
    assert_eq!((free.status, free.header("x-api-ratelimit-limit")), (203, "0"));
    assert_eq!(
        (
            daemon.get(QUOTE).await.status,
            daemon.get(&format!("{QUOTE}?token={TOKEN}")).await.status
        ),
        (401, 203)
    );
    daemon.stop(Signal::SIGTERM).await;
    assert_eq!(daemon.log().matches("MARKETDATA_TOKEN is not set").count(), 1);
}

#[tokio::test]
async fn each_failure_is_logged_with_its_kind_and_what_support_asks_for() {
    let (world, mut daemon) = start("retry.max_retries = 0\nlog.format = 'json'").await;
    let kinds = [
        (401, "authentication"),
        (400, "bad_request"),
        (404, "not_found"),
        (429, "rate_limit"),
        (500, "server"),
        (200, "parse"),
    ];
    for (status, _) in kinds {
        world.fail(1, reply(status, &[("cf-ray", "ray-1")], "oops"));
        daemon.get(&quotes("SPY")).await;
    }
    world.fail(1, rationd::simulator::ScriptedFault::Disconnect);
    daemon.get(QUOTE).await;
    daemon.stop(Signal::SIGTERM).await;
    let lines = daemon
        .log()
        .lines()
        .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap())
        .collect::<Vec<_>>();
    let failures: Vec<_> = lines.iter().filter(|line| line["kind"].is_string()).collect();
    for (line, (status, kind)) in failures.iter().zip(kinds) {
        let expected = serde_json::json!([
            kind,
            status,
            "ray-1",
            format!("{}/v1/stocks/quotes/", world.api_url),
            "2026-03-10 11:00:00 EDT"
        ]);
        assert_eq!(
            serde_json::json!(
                ["kind", "status", "cf_ray", "url", "new_york_time"].map(|field| &line[field])
            ),
            expected
        );
    }
    assert_eq!(failures[6]["kind"], "network");
}

#[tokio::test]
async fn an_upstream_cannot_forge_a_log_line() {
    let (world, mut daemon) = start("").await;
    world.fail(1, reply(400, &[], "one\n2026 - forged - ERROR - two \u{1b}[31m"));
    daemon.get(QUOTE).await;
    daemon.stop(Signal::SIGTERM).await;
    assert!(daemon.log().contains("forged") && !daemon.log().contains('\u{1b}'));
    for line in daemon.log().lines() {
        let parts: Vec<_> = line.splitn(4, " - ").collect();
        assert!(
            parts[0] == "2026-03-10T15:00:00.000Z"
                && parts[1].starts_with("rationd")
                && ["INFO", "WARNING"].contains(&parts[2]),
            "{line}"
        );
    }
}

#[tokio::test]
async fn metrics_and_status_tell_the_same_story() {
    let (world, daemon) = start("").await;
    world.costs(&daemon, &[quotes("SPY,KO"), quotes("SPY,KO"), quotes("KO,PEP,SPY")]).await;
    daemon.get("/status/").await;
    for (series, value) in [
        (r#"requests_total{endpoint="stocks/quotes",result="miss"}"#, 1.0),
        (r#"requests_total{endpoint="stocks/quotes",result="hit"}"#, 1.0),
        (r#"requests_total{endpoint="stocks/quotes",result="partial"}"#, 1.0),
        ("credits_spent_total", 3.0),
        ("credits_saved_total", 4.0),
        ("credits_remaining", 99_997.0),
        ("permits_limit", 50.0),
        ("upstream_latency_seconds_count", 4.0),
        (r#"service_online{service="/v1/stocks/quotes/"}"#, 1.0),
    ] {
        assert_eq!(daemon.metric(series).await, value, "{series}");
    }
    assert!(
        daemon.metric("resident_memory_bytes").await > daemon.metric("cache_memory_bytes").await
    );
    assert!(!daemon.get_with("/metrics", &[("host", "anything")]).await.text().contains("SPY"));

    let status = async |flags: &[&str]| {
        let mut command = rationd(&world.dir());
        command.args(["status", "--listen", daemon.address()]).args(flags);
        run(command).await.1
    };
    let text = status(&[]).await;
    assert!(text.contains("99997 of 100000 left") && text.contains("symbols=SPY,KO"), "{text}");
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&status(&["--json"]).await).unwrap()["consumers"]
            [0]["saved"],
        4
    );
}

#[tokio::test]
async fn health_passes_only_while_the_daemon_answers() {
    let (world, mut daemon) = start("").await;
    let health = async |address: &str| {
        let mut command = rationd(&world.dir());
        command.arg("health").env("RATIOND_SERVER__LISTEN", address);
        run(command).await
    };
    // A restart would not cure an outage upstream.
    world.fail_always("", error(503));
    assert_eq!(health(daemon.address()).await, (true, String::new()));

    let (passed, output) = health(world.api_url.trim_start_matches("http://")).await;
    assert!(!passed && output.contains("may not be rationd"), "{output}");

    daemon.stop(Signal::SIGTERM).await;
    let (passed, output) = health(daemon.address()).await;
    assert!(!passed && output.contains("no daemon answers"), "{output}");
}

#[tokio::test]
async fn sigterm_lets_open_requests_end_but_not_for_ever() {
    let (world, mut daemon) = start("server.drain_timeout = '60s'").await;
    daemon.get("/healthz").await;
    world.api.hold();
    let open = daemon.open_get(HISTORY).await;
    world.until_open(1).await;
    daemon.signal(Signal::SIGTERM);
    until("it stops listening", async || {
        tokio::net::TcpStream::connect(daemon.address()).await.is_err()
    })
    .await;
    world.api.release();
    assert!(drain(open).await.ends_with("]}"));
    assert!(
        daemon.stop(Signal::SIGTERM).await.success() && !daemon.log().contains("drain_timeout")
    );

    let mut daemon = world.start("server.drain_timeout = '200ms'").await;
    assert!(daemon.get(HISTORY).await.is_hit());
    world.api.hold();
    let _stuck = daemon.open_get(QUOTE).await;
    world.until_open(1).await;
    assert!(daemon.stop(Signal::SIGTERM).await.success() && daemon.log().contains("drain_timeout"));
}

#[tokio::test]
async fn the_demo_needs_nothing_and_touches_nothing() {
    let world = World::at(TUESDAY).await;
    let mut command = world.command(&world.dir(), "");
    command.arg("demo").env_remove("LD_PRELOAD");
    let mut daemon = Daemon::launch(command).await;
    until("the sample apps save credits", async || {
        daemon.metric("credits_saved_total").await > 0.0
    })
    .await;
    assert!(daemon.banner.contains("made up") && daemon.report().await["demo"] == true);
    assert!(daemon.stop(Signal::SIGINT).await.success());
    assert_eq!((std::fs::read_dir(world.dir()).unwrap().count(), world.api.log().len()), (2, 0));
}
