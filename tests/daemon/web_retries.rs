//! The `http` profile: what is sent again, what never is, and for how long.

use crate::rig::{Daemon, QUICK, Reply, TUESDAY, World, until};
use crate::web_rig::*;

/// A pause ends by the wall clock, so here it runs.
async fn start(settings: &str) -> Web {
    let web = Web::start(&format!("breaker.enabled = false\n{settings}")).await;
    web.world.run_from(TUESDAY);
    web
}

fn cut() -> Vec<u8> {
    [head(200, "content-length: 10"), b"half".into()].concat()
}

/// How many times the origin gets this request, if its first answer is `first`.
async fn tries(web: &Web, line: &str, headers: &str, first: Vec<u8>) -> usize {
    let (before, body) = (web.calls(), if line.starts_with('/') { "" } else { "payload" });
    web.once(first);
    surely(line, Reply::of(web.request(line, headers).body(body))).await;
    let method = line.split_once(' ').map_or("GET", |(method, _)| method);
    assert!(web.seen()[before..].iter().all(|seen| seen.method == method && seen.body == body));
    web.calls() - before
}

#[tokio::test]
async fn what_is_idempotent_is_retried_on_408_429_5xx_and_network_errors() {
    for (line, headers) in [
        ("/a", ""),
        ("OPTIONS /a", ""),
        ("PUT /notes/a", ""),
        ("DELETE /notes/a", ""),
        ("DELETE /a", "idempotency-key: 1"),
        ("POST /a", "idempotency-key: 1"),
        ("PATCH /a", "idempotency-key: 1"),
    ] {
        let web = start("[rules.notes]\npath = '/notes'\nidempotent = true").await;
        for status in [408, 429, 500, 502, 503, 599] {
            assert_eq!(
                tries(&web, line, headers, answer(status, "", "")).await,
                2,
                "{line} {status}"
            );
        }
        for broken in [HANG_UP, cut()] {
            assert_eq!(tries(&web, line, headers, broken).await, 2, "{line}");
        }
        for status in [400, 401, 403, 404, 409] {
            assert_eq!(
                tries(&web, line, headers, answer(status, "", "")).await,
                1,
                "{line} {status}"
            );
        }
    }
}

#[tokio::test]
async fn a_write_that_may_have_been_carried_out_is_never_sent_again() {
    let web = start("retry.extra_statuses = [409]").await;
    let spent = "ratelimit: limit=5, remaining=0, reset=0";
    for (line, headers) in [
        ("POST /a", ""),
        ("PATCH /a", ""),
        ("PUT /a", ""),
        ("DELETE /v2/positions/ZZA?qty=10", ""),
        ("POST /a", "idempotency-key:"),
    ] {
        let mut answers = vec![HANG_UP, cut(), answer(429, spent, ""), answer(403, spent, "")];
        answers.extend([408, 409, 429, 500, 503].map(|status| answer(status, "", "")));
        answers.extend([403, 409, 502].map(|status| answer(status, "retry-after: 0", "")));
        answers.extend([429, 503].map(|status| answer(status, "retry-after: soon", "")));
        for first in answers {
            let shown = String::from_utf8_lossy(&first).into_owned();
            assert_eq!(tries(&web, line, headers, first).await, 1, "{line} {headers} {shown}");
        }
    }
    web.once(HANG_UP);
    web.ask("POST /a", "").await.assert_ours(502, "may have been carried out");
}

#[tokio::test]
async fn a_write_is_not_sent_again_after_a_timeout_or_a_wait_that_was_only_implied() {
    let web = start("upstream.timeout = '1s'\nretry.wait_budget = '5m'").await;
    web.ask("POST /a", "").await.assert_ours(504, "may have been carried out");
    let github = "x-ratelimit-resource: core";
    assert_eq!(tries(&web, "POST /a", "", answer(429, github, "secondary rate limit")).await, 1);
    assert_eq!(web.calls(), 2);
}

#[tokio::test]
async fn a_write_is_sent_again_when_the_origin_says_when() {
    let web = start("").await;
    for status in [429, 503] {
        assert_eq!(tries(&web, "POST /a", "", answer(status, "retry-after: 0.1", "")).await, 2);
    }
}

#[tokio::test]
async fn a_write_is_sent_again_after_a_failure_to_connect() {
    // Bound, so that nobody else gets the port, but not listening.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let world = World::at(TUESDAY).await;
    let mut command = world.command(&world.dir(), &format!("{QUICK}upstream.profile = 'http'"));
    command.env("RATIOND_UPSTREAM__URL", format!("http://{}", socket.local_addr().unwrap()));
    let daemon = Daemon::launch(command).await;
    Reply::of(daemon.request("POST", "/a").body("payload")).await.assert_ours(502, "ask again");
    assert_eq!(daemon.metric("retries").await, 3.0);
}

#[tokio::test]
async fn a_write_whose_caller_left_the_queue_is_never_sent() {
    let web = start("upstream.max_concurrent = 1").await;
    let (first, mut open) = (web.spawn("/a", ""), web.next().await);
    let queued = web.daemon.open("POST /b HTTP/1.1\r\nHost: localhost\r\n\r\n").await;
    web.daemon.until_metric("queue_length", 1).await;
    drop(queued);
    web.daemon.until_metric("queue_length", 0).await;
    web.always(200, "");
    open.send(answer(200, "", "")).await;
    first.await.unwrap();
    assert_eq!(web.get("/c").await.text(), "2");
}

#[tokio::test]
async fn retries_end_with_the_last_real_answer() {
    let web = start("retry.max_retries = 2").await;
    web.script(
        |seen| if seen.number < 3 { answer(500, "", seen.number.to_string()) } else { HANG_UP },
    );
    let reply = web.get("/a").await;
    assert_eq!((reply.status, reply.text(), web.calls()), (500, "2", 3));
}

#[tokio::test]
async fn an_upload_too_large_to_keep_is_sent_once() {
    let web = start("server.max_body = '4B'").await;
    assert_eq!(tries(&web, "PUT /a", "", answer(503, "retry-after: 0", "")).await, 1);
}

#[tokio::test]
async fn each_kind_of_trouble_draws_on_its_own_wait_budget() {
    let kinds = [("rate_limit", 429), ("unavailable", 503), ("extra_status", 409), ("error", 500)];
    for (short, _) in kinds {
        let web =
            start(&format!("retry.extra_statuses = [409]\nretry.{short}_wait = '150ms'")).await;
        for (kind, status) in kinds {
            let before = web.calls();
            web.script(move |seen| match seen.number - before {
                1 | 2 => answer(status, "retry-after: 0.1", ""),
                _ => answer(200, "", ""),
            });
            let expected = if kind == short { (status, 2) } else { (200, 3) };
            let reply = web.get("/a").await;
            assert_eq!((reply.status, web.calls() - before), expected, "{kind} with {short} short");
        }
    }
}

#[tokio::test]
async fn no_permit_is_held_during_a_back_off_even_after_an_error_that_streams() {
    let web = start("upstream.max_concurrent = 1").await;
    let (_caller, mut failed) = (web.open("/a", "").await, web.next().await);
    failed.send(head(503, "content-type: text/event-stream\nretry-after: 50")).await;
    until("the back-off begins", async || web.daemon.metric("retries").await == 1.0).await;
    web.always(200, "");
    assert_eq!(web.get("/b").await.status, 200);
}
