//! What crosses the proxy, and what does not.

use std::sync::Arc;

use rationd::simulator::{ScriptRule, ScriptedFault};

use crate::rig::*;

#[tokio::test]
async fn every_endpoint_passes_untouched_in_both_formats_as_a_miss_and_a_hit() {
    let (world, daemon) = start("").await;
    for path in [
        "stocks/quotes/SPY/?52week=true",
        "stocks/quotes/?symbols=SPY,KO",
        "stocks/bulkquotes/?symbols=SPY%2CKO",
        "stocks/prices/SPY/?human=true",
        "stocks/prices/?symbols=SPY&columns=mid",
        "stocks/candles/W/SPY/?countback=5",
        "stocks/bulkcandles/D/?symbols=SPY",
        "stocks/earnings/SPY/?",
        "stocks/news/SPY/?",
        "options/chain/SPY/?strikeLimit=2",
        "options/expirations/SPY/?",
        "options/strikes/SPY/?",
        "options/lookup/SPY%203/20/2026%20600%20call/?",
        "funds/candles/D/VFINX/?countback=3",
        "markets/status/?",
        "stocks/quotes/ZZTOP/?",
    ] {
        for format in ["json", "csv"] {
            let target = format!("/v1/{path}&format={format}");
            assert!(!world.same_as_direct(&daemon, &target).await.is_hit(), "{target}");
            assert!(world.same_as_direct(&daemon, &target).await.is_hit(), "{target}");
        }
    }
    for target in ["/user/", "/status/", "/v1/stocks/quotes/$$/", "/v2/stocks/quotes/SPY/"] {
        world.same_as_direct(&daemon, target).await;
    }
}

#[tokio::test]
async fn a_missing_or_doubled_slash_is_mended_and_an_unknown_request_is_left_alone() {
    let (world, daemon) = start_at(SATURDAY, "").await;
    assert_eq!(daemon.get("//as/app//v1/stocks/quotes/SPY").await.status, 203);
    assert_eq!(world.last_target(), QUOTE);

    let unknown = "/v1/stocks/quotes/?symbols=SPY%2cKO&z=1&a=%7e";
    assert_eq!(daemon.get(unknown).await.cost(), 2);
    assert_eq!(world.last_target(), unknown);
    assert!(daemon.get(unknown).await.is_hit());
    world.advance(1.0);
    assert_eq!(daemon.get(unknown).await.cost(), 2);
    daemon.get("/favicon.ico").await.assert_ours(404, "/v1/");
}

#[tokio::test]
async fn hop_by_hop_and_personal_headers_stop_here() {
    let (world, daemon) = start("").await;
    let dropped = [
        ("connection", "upgrade, x-hop"),
        ("x-hop", "1"),
        ("upgrade", "h2c"),
        ("te", "trailers"),
        ("cookie", "a=b"),
        ("range", "bytes=0-1"),
        ("x-http-method-override", "DELETE"),
    ];
    let answer = [
        ("connection", "x-gone"),
        ("x-gone", "1"),
        ("keep-alive", "timeout=5"),
        ("set-cookie", "a=b"),
        ("x-kept", "1"),
    ];
    world.fail(1, reply(203, &answer, r#"{"s":"ok","mid":[1]}"#));
    let reply = daemon.get_with(QUOTE, &[&dropped[..], &[("x-trace", "7")]].concat()).await;
    let sent = world.api.log().pop().unwrap().headers;
    assert!(dropped.iter().all(|(name, _)| !sent.contains_key(*name)), "{sent:?}");
    assert_eq!(
        (&sent["x-trace"], &sent["accept-encoding"]),
        (&"7".parse().unwrap(), &"gzip".parse().unwrap())
    );
    assert_eq!(
        ["x-gone", "keep-alive", "set-cookie", "x-kept"].map(|name| reply.header(name)),
        ["", "", "", "1"]
    );
}

#[tokio::test]
async fn each_caller_gets_an_encoding_that_it_accepts() {
    let (world, daemon) = start("").await;
    let daily = "/v1/stocks/candles/D/SPY/?from=2025-01-02&to=2025-12-31";
    for (target, accepted, packed) in [
        (daily, "gzip", true),
        (daily, "br", false),
        (daily, "gzip;q=0", false),
        (daily, "*", true),
        (QUOTE, "gzip, identity;q=0", true),
        (QUOTE, "gzip, identity;q=0", true),
    ] {
        let reply = daemon.get_with(target, &[("accept-encoding", accepted)]).await;
        assert_eq!(reply.header("content-encoding") == "gzip", packed, "{accepted}");
        let plain =
            if packed { rationd::wire::gunzip(&reply.body, 1 << 20).unwrap() } else { reply.body };
        assert_eq!(plain, world.api.oracle(TOKEN, target).body);
    }
    assert_eq!(world.stats().calls, 2);
}

#[tokio::test]
async fn a_redirect_is_passed_on_and_never_followed() {
    let (world, daemon) = start("").await;
    world.fail(1, reply(302, &[("location", &format!("{}/v1/elsewhere/", world.api_url))], ""));
    assert_eq!(daemon.get(QUOTE).await.status, 302);
    assert_eq!(world.stats().calls, 1);
}

#[tokio::test]
async fn a_request_that_comes_back_is_a_loop_but_a_second_daemon_is_not() {
    let (world, daemon) = start("").await;
    let mut chained = world.command(&world.home.path().join("outer"), "");
    chained.args(["--upstream", &daemon.url]);
    assert_eq!(Daemon::launch(chained).await.get(QUOTE).await.status, 203);
    let via: Vec<_> = world
        .api
        .log()
        .pop()
        .unwrap()
        .headers
        .get_all("via")
        .iter()
        .map(|hop| hop.to_str().unwrap().to_owned())
        .collect();
    daemon.get_with(QUOTE, &[("via", &via.join(", "))]).await.assert_ours(508, "upstream.url");
}

#[tokio::test]
async fn an_https_upstream_is_verified() {
    let world = World::at(TUESDAY).await;
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let _ = rationd::upstream::local_client(std::time::Duration::ZERO);
    let key = rustls::pki_types::PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
    let tls = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::CryptoProvider::get_default().unwrap().clone(),
    )
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_no_client_auth()
    .with_single_cert(vec![identity.cert.der().clone()], key)
    .unwrap();
    let (acceptor, api, (listener, url)) =
        (tokio_rustls::TlsAcceptor::from(Arc::new(tls)), world.api.clone(), bind().await);
    tokio::spawn(async move {
        loop {
            if let Ok(stream) = acceptor.accept(listener.accept().await.unwrap().0).await {
                tokio::spawn(api.clone().serve_connection(stream));
            }
        }
    });
    let launch = async |settings: &str| {
        let mut command = world.command(&world.dir(), settings);
        // No system roots, as in a minimal image, and a proxy that loopback must not use.
        command.env("SSL_CERT_FILE", "/dev/null").env("HTTPS_PROXY", "http://127.0.0.1:1");
        command.args(["--upstream", &url.replace("http://127.0.0.1", "https://localhost")]);
        Daemon::launch(command).await
    };
    let untrusting = launch(QUICK).await.get(QUOTE).await;
    untrusting.assert_ours(502, "certificate");
    std::fs::write(world.dir().join("ca.pem"), identity.cert.pem()).unwrap();
    world.same_as_direct(&launch("upstream.ca_file = 'ca.pem'").await, QUOTE).await;
}

#[tokio::test]
async fn a_write_with_its_own_token_is_forwarded_once() {
    let (world, daemon) = start(QUICK).await;
    world.api.script(ScriptRule {
        matching: "/v1/".into(),
        times: Some(1),
        fault: ScriptedFault::Disconnect,
    });
    let post =
        Reply::of(daemon.request("POST", "/v1/portfolios/").bearer_auth(TOKEN).body("order")).await;
    assert_eq!((post.status, world.stats().calls), (502, 1));
    assert_eq!(
        world.api.log().into_iter().find(|call| call.method == "POST").unwrap().body,
        "order"
    );
}
