//! Who may call, and that tokens stay secret and apart.

use nix::sys::signal::Signal;
use rationd::simulator::Subscription;
use tokio::io::AsyncWriteExt;

use crate::rig::*;

const OTHER: &str = "another-token-9876543210";

#[tokio::test]
async fn two_tokens_and_a_bad_one_each_get_their_own_answer() {
    let (world, daemon) = start("").await;
    world
        .api
        .add_account(OTHER, Subscription { credits: 100, lag_days: 1, ..Subscription::default() });
    let lent = world.same_as_direct(&daemon, QUOTE).await;
    let other = daemon.get_with(QUOTE, &[("authorization", &format!("token  {OTHER}"))]).await;
    assert_eq!(other.body, world.api.oracle(OTHER, QUOTE).body);
    assert_eq!(
        [lent.header("rationd-remaining"), other.header("rationd-remaining")],
        ["99999", "99"]
    );
    assert_eq!(daemon.get(&format!("{QUOTE}?token=wrong")).await.status, 401);

    assert_eq!(daemon.get(&format!("{QUOTE}?token={OTHER}")).await.body, other.body);
    assert!(
        daemon.get_with(QUOTE, &[("authorization", &format!("Bearer {TOKEN}"))]).await.is_hit()
    );
    assert!(daemon.get_with(QUOTE, &[("authorization", "Bearer")]).await.is_hit());
    daemon.get_with(QUOTE, &[("authorization", OTHER)]).await.assert_ours(401, "Bearer");
    assert_eq!((world.stats().billed, world.api.stats(OTHER).billed), (1, 1));
}

#[tokio::test]
async fn a_web_page_cannot_spend_or_read() {
    let (world, daemon) = start(
        "server.allowed_origins = ['http://localhost:3000/']\nserver.allowed_hosts = ['Sidecar']",
    )
    .await;
    assert_eq!(daemon.get(QUOTE).await.header("access-control-allow-origin"), "");
    for path in [QUOTE, "/_rationd/", "/_rationd/api/status"] {
        for (header, value, fix) in [
            ("origin", "https://evil.example", "allowed_origins"),
            ("origin", "null", "allowed_origins"),
            ("sec-fetch-site", "cross-site", "allowed_origins"),
            ("sec-fetch-site", "same-site", "allowed_origins"),
            ("host", "evil.example:7284", "allowed_hosts"),
            ("host", "localhost.evil.example", "allowed_hosts"),
            ("host", "0.0.0.0:7284", "allowed_hosts"),
            ("host", "[::ffff:7f00:1]:7284", "allowed_hosts"),
        ] {
            daemon.get_with(path, &[(header, value)]).await.assert_ours(403, fix);
        }
    }
    let image_tag =
        [("host", "sidecar"), ("user-agent", "Mozilla/5.0 (KHTML, like Gecko) Chrome/1")];
    daemon.get_with(QUOTE, &image_tag).await.assert_ours(403, "web page");
    daemon.get_with("/as/squatter/user/?token=junk", &[("sec-fetch-site", "cross-site")]).await;
    assert_eq!(daemon.report().await["consumers"].as_array().unwrap().len(), 1);
    let page = [("origin", "http://localhost:3000"), ("sec-fetch-site", "same-site")];
    assert_eq!(
        daemon.get_with(QUOTE, &page).await.header("access-control-allow-origin"),
        page[0].1
    );
    let preflight = daemon
        .request("OPTIONS", QUOTE)
        .header("origin", page[0].1)
        .header("access-control-request-method", "GET");
    assert_eq!(Reply::of(preflight).await.header("access-control-allow-methods"), "GET");
    assert!(daemon.get_with(QUOTE, &[("host", "sidecar:7284")]).await.is_hit());
    assert!(
        daemon
            .get_with(&format!("{QUOTE}?token={TOKEN}"), &[("host", "api.marketdata.app")])
            .await
            .is_hit()
    );
    assert_eq!(world.stats().calls, 1);
}

#[test]
fn only_loopback_and_trusted_networks_are_trusted() {
    let sources = rationd::config::Sources {
        flags: vec![("server.trusted_networks", "10.1.0.0/16".into())],
        ..Default::default()
    };
    let rules = rationd::config::Config::load(&sources).unwrap().server;
    let trusted = |address: &str| {
        rationd::server::Peer::new(address.parse().unwrap(), [127, 0, 0, 1].into(), &rules)
            .is_trusted
    };
    assert_eq!(
        ["127.0.0.9", "::1", "::ffff:10.1.2.3", "10.2.0.1"].map(trusted),
        [true, true, true, false]
    );
}

#[tokio::test]
async fn the_token_is_lent_to_reads_only_and_never_shown() {
    let (world, daemon) = start("consumers.bot.key = 'bot-key-123456'").await;
    Reply::of(daemon.request("DELETE", "/v1/user/token/")).await.assert_ours(403, "GET and HEAD");
    Reply::of(daemon.request("DELETE", "/v1/user/token/").bearer_auth("bot-key-123456"))
        .await
        .assert_ours(403, "GET and HEAD");
    for path in
        ["/v1/stocks/../user/token/", "/v1/%2E%2e/_sim/stats", "/as/../v1/stocks/quotes/SPY/"]
    {
        assert!(drain(daemon.open_get(path).await).await.starts_with("HTTP/1.1 400"), "{path}");
    }
    assert_eq!(world.stats().calls, 0);
    let echo = daemon.get("/headers/").await;
    assert!(
        echo.text().contains("Bearer ****6789") && !daemon.get("/headers/").await.is_hit(),
        "{echo:?}"
    );
}

#[tokio::test]
async fn a_token_is_in_no_body_log_metric_or_file() {
    let (world, mut daemon) = start(&format!("{QUICK}log.level = 'debug'")).await;
    world.api.add_account(OTHER, Subscription::default());
    let mut seen = String::new();
    for fault in [
        rationd::simulator::ScriptedFault::Disconnect,
        reply(429, &[("x-echo", OTHER)], OTHER),
        reply(200, &[], &format!("<p>{OTHER}")),
    ] {
        world.fail_always("/quotes/", fault);
        seen += daemon.get(&format!("{QUOTE}?token={OTHER}&extended=true")).await.text();
        world.api.clear_script();
    }
    assert_eq!(daemon.get(&format!("{HISTORY}&token={OTHER}")).await.status, 203);
    for path in ["/metrics", "/_rationd/api/status"] {
        seen += daemon.get(path).await.text();
    }
    daemon.stop(Signal::SIGTERM).await;

    let mut refused = world.command(&world.dir(), &format!("{QUICK}log.level = 'debug'"));
    refused.args(["--upstream", "http://127.0.0.1:1"]);
    let mut daemon = Daemon::launch(refused).await;
    let reply = daemon.get(&format!("{QUOTE}?token={OTHER}")).await;
    reply.assert_ours(502, "refused");
    daemon.stop(Signal::SIGTERM).await;
    seen += &(daemon.log() + reply.text());
    for file in std::fs::read_dir(world.dir().join("state")).unwrap() {
        seen += &String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap());
    }
    assert!(seen.contains("headers of the 429") && seen.contains("****3210"));
    assert!(
        !seen.contains(OTHER) && !seen.contains(TOKEN) && !daemon.log().contains("extended=true")
    );
}

#[tokio::test]
async fn bad_tokens_are_bounded_and_displace_no_good_one() {
    let (world, daemon) = start("server.max_accounts = 3").await;
    world.api.add_account(OTHER, Subscription::default());
    daemon.get(&format!("{QUOTE}?token={OTHER}")).await;
    for n in 0..20 {
        assert_eq!(daemon.get(&format!("{QUOTE}?token=bad{n}")).await.status, 401);
    }
    let accounts = daemon.report().await["accounts"].as_array().unwrap().clone();
    assert_eq!(
        (accounts.len(), accounts.iter().filter(|it| it["credits"].is_object()).count()),
        (3, 2)
    );
}

#[tokio::test]
async fn slow_and_oversized_requests_are_cut_off() {
    let (_world, daemon) =
        start("[server]\nrequest_timeout = '200ms'\nidle_timeout = '300ms'\nmax_body = '1KiB'")
            .await;
    let mut dripping = daemon.open("GET /healthz HTTP/1.1\r\n").await;
    until("the drip is cut off", async || dripping.write_all(b"x").await.is_err()).await;
    assert_eq!(drain(daemon.open("").await).await, "");
    assert!(drain(daemon.open("GET /healthz HTTP/1.1\r\n\r\n").await).await.ends_with("ok\n"));

    let post = |length| {
        format!("POST /v1/x/?token={TOKEN} HTTP/1.1\r\nContent-Length: {length}\r\n\r\nabc")
    };
    assert!(drain(daemon.open(&post(10)).await).await.starts_with("HTTP/1.1 408"));
    assert!(drain(daemon.open(&post(2000)).await).await.starts_with("HTTP/1.1 413"));
    assert_eq!(daemon.get_with(QUOTE, &[("x-large", &"x".repeat(40_000))]).await.status, 431);
}

#[tokio::test]
async fn connections_past_the_cap_get_a_quick_refusal() {
    let (_world, daemon) = start("server.max_connections = 2").await;
    let held = (daemon.open("").await, daemon.open("").await);
    assert!(drain(daemon.open("").await).await.contains("server.max_connections"));
    drop(held);
    until("there is room again", async || {
        drain(daemon.open_get("/healthz").await).await.ends_with("ok\n")
    })
    .await;
}
