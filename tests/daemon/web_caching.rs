//! The `http` profile: rules, stale answers, shared fetches and invalidation. The public cache
//! suite covers the rest of RFC 9111.

use crate::rig::{Reply, drain, rationd, run, until};
use crate::web_rig::*;

fn is_stale(reply: &Reply) -> bool {
    reply.status == 200 && reply.header("cache-status").ends_with("detail=stale")
}

#[tokio::test]
async fn the_closest_rule_gives_a_lifetime_only_where_the_answer_has_none() {
    let web = Web::start(
        "rules.repos = { path = '/repos', max_age = '10s' }
        rules.issues = { path = '/repos/*/issues', max_age = '2s' }",
    )
    .await;
    for (target, status, headers, lifetime) in [
        ("/repos/a", 200, "", 10.0),
        ("/repos/a/issues/1?x=1", 200, "", 2.0),
        ("/repos/b", 200, "cache-control: max-age=4", 4.0),
        ("/repos/c", 200, "cache-control: no-store", 0.0),
        ("/repos/d", 404, "", 0.0),
        ("/repositories", 200, "", 0.0),
    ] {
        web.always(status, headers);
        web.get(target).await;
        if lifetime > 0.0 {
            web.world.advance(lifetime - 0.5);
            assert!(web.get(target).await.is_hit(), "{target}");
            web.world.advance(0.5);
        }
        assert!(!web.get(target).await.is_hit(), "{target}");
    }
}

#[tokio::test]
async fn a_stale_answer_stands_in_for_as_long_as_its_bound() {
    let web = Web::start(&format!(
        "{ONCE}breaker.enabled = false
        rules.ruled = {{ path = '/ruled', max_age = '10s', stale_if_error = '5m' }}
        rules.live = {{ path = '/live', stale_if_error = '20s' }}"
    ))
    .await;
    for (target, headers, last_second) in [
        ("/default", "cache-control: max-age=10", 69.0),
        ("/told", "cache-control: max-age=10, stale-if-error=5", 14.0),
        ("/ruled", "", 309.0),
        ("/live", "", 19.0),
    ] {
        web.always(200, headers);
        let first = web.get(target).await;
        web.world.advance(last_second);
        for failure in [answer(500, "", ""), answer(429, "", ""), HANG_UP] {
            web.once(failure);
            let reply = web.get(target).await;
            assert!(is_stale(&reply) && reply.body == first.body, "{target}: {reply:?}");
            assert_eq!(reply.header("age"), last_second.to_string());
        }
        web.world.advance(1.0);
        web.always(503, "");
        assert_eq!(web.get(target).await.status, 503, "{target}");
        assert!(is_stale(&web.ask(target, "cache-control: stale-if-error=999").await));
        assert_eq!(
            web.ask(target, "cache-control: stale-if-error=999\ncookie: a").await.status,
            503
        );
    }
}

#[tokio::test]
async fn nothing_stale_is_served_against_the_origins_word_or_after_a_refusal() {
    let web = Web::start(ONCE).await;
    for word in ["must-revalidate", "proxy-revalidate", "no-cache", "s-maxage=1"] {
        web.always(
            200,
            &format!("etag: \"a\"\ncache-control: max-age=1, stale-if-error=60, {word}"),
        );
        web.get("/a").await;
        web.world.advance(2.0);
        web.once(HANG_UP);
        web.ask("/a", "cache-control: max-stale").await.assert_ours(502, "no answer");
    }
    web.always(200, "cache-control: max-age=1");
    web.get("/b").await;
    web.world.advance(2.0);
    for status in [401, 503] {
        web.always(status, "");
        assert_eq!(web.get("/b").await.status, status);
    }
}

#[tokio::test]
async fn stale_while_revalidate_answers_at_once_and_checks_once() {
    let web = Web::start("").await;
    let headers = "etag: \"a\"\ncache-control: max-age=0, stale-while-revalidate=30";
    web.always(200, headers);
    web.get("/a").await;
    web.by_hand();
    web.world.advance(29.0);
    for _ in 0..20 {
        assert!(is_stale(&web.get("/a").await));
    }
    let mut check = web.next().await;
    assert_eq!(check.seen.header("if-none-match"), "\"a\"");
    check.send(answer(304, headers, "")).await;
    web.daemon.until_metric("permits_in_use", 0).await;
    assert_eq!(web.calls(), 2);

    web.world.advance(30.0);
    web.always(200, FRESH);
    assert_eq!(web.get("/a").await.text(), "3");
}

#[tokio::test]
async fn a_304_renews_the_entry_and_callers_get_304s_and_ranges_from_it() {
    let web = Web::start("").await;
    web.once(answer(200, &format!("{FRESH}\netag: \"a\""), "0123456789"));
    web.get("/a").await;
    web.world.advance(60.0);
    web.once(answer(304, "x-new: 1", ""));
    let renewed = web.ask("/a", "if-none-match: \"old\"").await;
    assert_eq!(web.last().header("if-none-match"), "\"a\"");
    assert_eq!((renewed.text(), renewed.header("x-new")), ("0123456789", "1"));
    for (line, headers, status, body) in [
        ("/a", "if-none-match: W/\"a\"", 304, ""),
        ("/a", "range: bytes=2-4", 206, "234"),
        ("/a", "range: bytes=-2", 206, "89"),
        ("/a", "range: bytes=10-", 416, ""),
        ("/a", "range: bytes=2-4\nif-range: \"old\"", 200, "0123456789"),
        ("HEAD /a", "range: bytes=2-4", 200, ""),
    ] {
        let reply = web.ask(line, headers).await;
        assert_eq!((reply.status, reply.text(), reply.is_hit()), (status, body, true), "{headers}");
    }
    web.once(head(200, "content-length: 99999999"));
    assert_eq!(web.ask("HEAD /b", "").await.header("content-length"), "99999999");
}

#[tokio::test]
async fn a_get_with_a_body_is_not_answered_from_the_cache_nor_stored() {
    let web = Web::start("").await;
    for framing in
        ["Content-Length: 1\r\n\r\nx", "Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n"]
    {
        for _ in 0..2 {
            let text = format!(
                "GET /search HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{framing}"
            );
            let (caller, mut origin) = (web.daemon.open(&text).await, web.next().await);
            read_past(&mut origin.socket, "x").await;
            origin.send(answer(200, FRESH, "")).await;
            assert!(drain(caller).await.contains("fwd=bypass"));
        }
    }
}

#[tokio::test]
async fn a_refusal_for_a_rate_limit_is_never_stored() {
    let web = Web::start(ONCE).await;
    web.once(answer(403, &format!("{FRESH}\nretry-after: 1"), ""));
    assert_eq!(web.get("/a").await.status, 403);
    web.world.advance(1.0);
    assert_eq!(web.get("/a").await.status, 200);
}

#[tokio::test]
async fn callers_share_a_fetch_that_outlives_the_first_of_them() {
    let web = Web::start("").await;
    let (first, mut fetch) = (web.open("/a", "").await, web.next().await);
    let others = futures_util::future::join_all((0..20).map(|_| web.open("/a", ""))).await;
    drop(first);
    fetch.send(answer(200, FRESH, "shared")).await;
    for other in others {
        let reply = rest(other).await;
        assert!(reply.contains("collapsed") && reply.ends_with("shared"), "{reply}");
    }
    assert_eq!(web.calls(), 1);
}

#[tokio::test]
async fn an_answer_that_is_not_for_reuse_goes_only_to_whoever_asked() {
    for headers in [
        "",
        "cache-control: private, max-age=60",
        "cache-control: no-cache\netag: \"a\"",
        "cache-control: max-age=60\nvary: x-user",
    ] {
        let web = Web::start("").await;
        let (ann, mut fetch) = (web.spawn("/a", "x-user: ann"), web.next().await);
        let bob = web.open("/a", "x-user: bob").await;
        web.script(|seen| answer(200, "", seen.header("x-user")));
        fetch.send(answer(200, headers, "ann")).await;
        assert_eq!(ann.await.unwrap().text(), "ann");
        assert!(rest(bob).await.ends_with("bob"), "{headers}");
    }
}

#[tokio::test]
async fn a_write_drops_its_url_and_those_it_names_for_every_credential() {
    let web = Web::start(ONCE).await;
    let named = format!("location: {}/b\ncontent-location: c", web.origin_url);
    for (line, response, kept) in [
        ("POST /a", answer(201, &named, ""), [false, false, false]),
        ("PUT /a", answer(200, "location: http://other.example/b", ""), [false, true, true]),
        ("PATCH /a", HANG_UP, [false, true, true]),
        ("DELETE /a", answer(403, &named, ""), [true; 3]),
        ("OPTIONS /a", answer(200, &named, ""), [true; 3]),
    ] {
        let hits = async || {
            web.always(200, FRESH);
            let reads = ["/a", "/b", "/c"].map(|target| web.ask(target, "authorization: ann"));
            Vec::from_iter(futures_util::future::join_all(reads).await.iter().map(Reply::is_hit))
        };
        hits().await;
        web.once(response);
        web.ask(line, "authorization: bob").await;
        assert_eq!(hits().await, kept, "{line}");
    }
}

#[tokio::test]
async fn a_delete_whose_answer_was_lost_invalidates_though_its_retry_finds_nothing() {
    let web = Web::start("").await;
    web.script(|seen| match seen.number {
        1 => answer(200, FRESH, ""),
        2 => HANG_UP,
        _ => answer(404, "", ""),
    });
    web.get("/a").await;
    assert_eq!(web.ask("DELETE /a", "idempotency-key: 1").await.status, 404);
    assert_eq!(web.get("/a").await.status, 404);
}

#[tokio::test]
async fn a_read_in_flight_across_a_write_is_neither_joined_nor_stored() {
    let web = Web::start("").await;
    let (early, mut old) = (web.spawn("/a", ""), web.next().await);
    web.always(200, FRESH);
    web.ask("PUT /a", "").await;
    assert_eq!(web.get("/a").await.text(), "3");
    old.send(answer(200, FRESH, "old")).await;
    assert_eq!(early.await.unwrap().text(), "old");
    assert_eq!(web.get("/a").await.text(), "3");
}

#[tokio::test]
async fn purge_removes_what_is_under_a_path() {
    let web = Web::start("").await;
    web.always(200, FRESH);
    let targets = [("/repos/a", ""), ("/repos/b?page=2", "authorization: ann"), ("/users/a", "")];
    for (target, headers) in targets {
        web.ask(target, headers).await;
    }
    let mut purge = rationd(&web.daemon.dir);
    purge.args(["purge", "--endpoint", "/repos/", "--listen", web.daemon.address()]);
    purge.args(["--config", "rationd.toml", "--upstream", &web.origin_url]);
    let (succeeded, said) = run(purge).await;
    assert!(succeeded && said.contains("Removed 2"), "{said}");
    for (target, headers) in targets {
        assert_eq!(web.ask(target, headers).await.is_hit(), target == "/users/a");
    }
}

#[tokio::test]
async fn entries_and_the_marks_of_writes_stay_within_the_memory_limit() {
    let web = Web::start("cache.memory = '64KiB'").await;
    web.script(|_| answer(200, FRESH, [0; 4000]));
    for number in 0..40 {
        web.ask("/one", &format!("cookie: {number}")).await;
        web.get(&format!("/{number}")).await;
        web.ask(&format!("POST /{number}/{}", "x".repeat(4000)), "").await;
    }
    let within = async || (1.0..=65_536.0).contains(&web.daemon.metric("cache_memory_bytes").await);
    until("the cache is within its limit", within).await;
}
