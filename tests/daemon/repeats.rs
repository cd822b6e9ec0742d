//! A request that repeats a hit is answered beneath the HTTP library, which must never show.

use nix::sys::signal::Signal;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::rig::*;
use crate::web_rig::{FRESH, LENDS, Web, answer};

const LARGE: &str = "/v1/stocks/candles/1/SPY/?from=2025-03-03&to=2026-02-06";

struct Line(BufReader<TcpStream>);

fn get(target: &str) -> String {
    format!("GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n")
}

impl Line {
    async fn to(daemon: &Daemon) -> Self {
        let stream = daemon.open("").await;
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    async fn send(&mut self, text: &str) {
        self.0.write_all(text.as_bytes()).await.unwrap();
    }

    /// The head's lines but for the date, in order of name, and the body.
    async fn receive(&mut self) -> (Vec<String>, Vec<u8>) {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert!(self.0.read_line(&mut head).await.unwrap() > 0);
        }
        let mut lines: Vec<_> = head
            .lines()
            .map(|line| line.strip_prefix("date: ").map_or(line, |_| "date").to_owned())
            .collect();
        lines.sort();
        let mut body = vec![
            0;
            lines
                .iter()
                .find_map(|line| line.strip_prefix("content-length: "))
                .unwrap()
                .parse()
                .unwrap()
        ];
        self.0.read_exact(&mut body).await.unwrap();
        (lines, body)
    }

    async fn ask(&mut self, request: &str) -> (Vec<String>, Vec<u8>) {
        self.send(request).await;
        self.receive().await
    }
}

#[tokio::test]
async fn a_repeat_gets_what_a_new_connection_gets_whatever_changes() {
    let (world, daemon) = start("").await;
    let packed = get(HISTORY).replace("\r\n\r\n", "\r\nAccept-Encoding: gzip\r\n\r\n");
    let (mut line, requests) = (
        Line::to(&daemon).await,
        [get(QUOTE), get(&format!("/as/app{HISTORY}")), packed, get(LARGE)],
    );
    for change in 0..6 {
        match change {
            1 => world.advance(0.6),
            2 => world.advance(0.6),
            3 => drop(daemon.get(&numbered(1)).await),
            4 => drop(
                Reply::of(daemon.request("POST", "/_rationd/api/purge").body(r#"{"all":true}"#))
                    .await,
            ),
            5 => world.jump_to("2026-03-11 10:00"),
            _ => {}
        }
        for request in &requests {
            Line::to(&daemon).await.ask(request).await;
            for _ in 0..3 {
                let repeated = line.ask(request).await;
                assert!(
                    repeated == Line::to(&daemon).await.ask(request).await,
                    "{change} {request} {:?}",
                    repeated.0
                );
            }
        }
    }
    assert_eq!(daemon.metric("requests_total").await, 6.0 * 4.0 * 7.0 + 1.0);

    world.advance(1.0);
    assert_eq!(line.ask(&requests[0]).await.1, world.api.oracle(TOKEN, QUOTE).body);
    std::fs::write(world.dir().join("rationd.toml"), "consumers.app.key = 'now-it-has-a-key'")
        .unwrap();
    daemon.signal(Signal::SIGHUP);
    daemon.until_logged("reloaded").await;
    assert!(line.ask(&requests[1]).await.0.contains(&"HTTP/1.1 401 Unauthorized".to_owned()));
}

#[tokio::test]
async fn bytes_that_only_look_like_a_repeat_are_not_answered_as_one() {
    let (world, daemon) = start("").await;
    let body_of = |target| world.api.oracle(TOKEN, target).body.to_vec();
    let primed = async || {
        let mut line = Line::to(&daemon).await;
        for _ in 0..4 {
            line.ask(&get(QUOTE)).await;
        }
        line
    };

    // Behind a request that is still waiting, it must wait its turn.
    let mut line = primed().await;
    world.api.hold();
    line.send(&get(HISTORY)).await;
    world.until_open(1).await;
    line.send(&get(QUOTE)).await;
    daemon.get("/healthz").await;
    world.api.release();
    assert!([line.receive().await.1, line.receive().await.1] == [body_of(HISTORY), body_of(QUOTE)]);

    // As another request's body, it is no request at all.
    let mut line = primed().await;
    let with_body = get(HISTORY)
        .replace("\r\n\r\n", &format!("\r\nContent-Length: {}\r\n\r\n", get(QUOTE).len()));
    assert_eq!(line.ask(&with_body).await.1, body_of(HISTORY));
    let _ = line.0.write_all(get(QUOTE).as_bytes()).await;
    daemon.get("/healthz").await;
    let _ = line.0.write_all(b"GET /healthz HTTP/1.1\r\nConnection: close\r\n\r\n").await;
    assert!(!drain(line.0.into_inner()).await.contains("SPY"));

    // Nor is it one as the end of a request that came in two parts.
    let mut line = primed().await;
    line.send("GET /healthz HTTP/1.1\r\nX-Rest: ").await;
    daemon.get("/healthz").await;
    assert_eq!(line.ask(&get(QUOTE)).await.1, b"ok\n");
}

#[tokio::test]
async fn a_repeat_in_the_http_profile_gets_what_a_new_connection_gets() {
    let web = Web::start(LENDS).await;
    let link = format!("link: <{}/a?page=2>; rel=next", web.origin_url);
    web.script(move |seen| {
        let budget = format!(
            "x-ratelimit-limit: 99\nx-ratelimit-remaining: {}\nx-ratelimit-reset: 900",
            99 - seen.number
        );
        let headers = format!(
            "{FRESH}\n{link}\n{budget}\netag: \"1\"\nvary: accept\naccess-control-allow-origin: *"
        );
        answer(200, &headers, format!("answer {}", seen.number))
    });
    let with = |header: &str| get("/a").replace("\r\n\r\n", &format!("\r\n{header}\r\n\r\n"));
    let requests = [
        get("/as/app/a"),
        with("Accept: text/csv"),
        with("Authorization: ann"),
        with("Range: bytes=1-3"),
    ];
    let mut line = Line::to(&web.daemon).await;
    for change in 0..6 {
        match change {
            1 => web.world.advance(1.0),
            2 => drop(web.get("/spends-a-credit").await),
            3 => drop(web.ask("PUT /a", "").await),
            4 => drop(web.ask("/a", "cache-control: no-cache").await),
            5 => web.world.advance(60.0),
            _ => {}
        }
        for request in &requests {
            Line::to(&web.daemon).await.ask(request).await;
            for _ in 0..3 {
                let repeated = line.ask(request).await;
                assert_eq!(repeated, Line::to(&web.daemon).await.ask(request).await, "{change}");
            }
        }
    }
    assert_eq!(web.daemon.metric("requests_total").await, 6.0 * 4.0 * 7.0 + 3.0);
}

#[tokio::test]
async fn a_connection_that_falls_silent_loses_nothing() {
    // So short a timeout makes the sweep, which puts silent connections to rest, run often.
    let (world, daemon) = start("server.send_timeout = '80ms'").await;
    let silence = || tokio::time::sleep(std::time::Duration::from_millis(100));
    let mut line = Line::to(&daemon).await;
    for target in [QUOTE, QUOTE, QUOTE, HISTORY, QUOTE] {
        silence().await;
        world.api.hold();
        line.send(&get(target)).await;
        silence().await;
        world.api.release();
        assert_eq!(line.receive().await.1, world.api.oracle(TOKEN, target).body);
    }
    let request = get(QUOTE);
    line.send(&request[..9]).await;
    silence().await;
    assert_eq!(line.ask(&request[9..]).await.1, world.api.oracle(TOKEN, QUOTE).body);
}
