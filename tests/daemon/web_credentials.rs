//! The `http` profile: whose answer is whose, and where the daemon's token goes.

use nix::sys::signal::Signal;

use crate::rig::{TOKEN, until};
use crate::web_rig::*;

const KEYED: &str = "consumers.app.key = 'the-key-of-the-app'\n";
/// What every spelling of the lent token has.
const TELLTALE: &str = "0123456789";

fn assert_clean(place: &str, bytes: impl AsRef<[u8]>) {
    let text = String::from_utf8_lossy(bytes.as_ref());
    assert!(!text.contains(TELLTALE), "{place}: {text}");
}

#[tokio::test]
async fn each_credential_has_its_own_entries_even_of_a_public_answer() {
    let web = Web::start(
        "upstream.token_header = 'X-App'
        upstream.key_headers = ['X-Tenant']
        upstream.key_parameters = ['user', 'pass']",
    )
    .await;
    web.always(200, "cache-control: public, max-age=60");
    let callers = [
        ("/me", ""),
        ("/me", "authorization: Bearer ann"),
        ("/me", "authorization: Bearer bob"),
        ("/me", "authorization: Basic ann"),
        ("/me", "authorization: Digest user=ann, qop=auth"),
        ("/me", "authorization: Digest user=bob, qop=auth"),
        ("/me", "authorization: Bearer ann\ncookie: id=1"),
        ("/me", "authorization: Bearer ann\nx-tenant: 1"),
        ("/me", "authorization: Bearer ann\nx-tenant: 2"),
        ("/me", "cookie: id=1"),
        ("/me", "cookie: id=2"),
        ("/me", "x-tenant: cat"),
        ("/me", "x-app: dan"),
        ("/me", "x-app: dan\nx-app: 1"),
        ("/me", "x-app: eve\nx-app: 1"),
        ("/me", "x-unlisted-api-key: 1"),
        ("/me", "x-unlisted-api-key: 2"),
        ("/me?user=fay", ""),
        ("/me?user=fay&pass=1", ""),
        ("/me?user=fay&pass=2", ""),
        ("/me?user=gus&user=same", ""),
        ("/me?user=hal&user=same", ""),
    ];
    for is_hit in [false, true] {
        for (number, (target, headers)) in (1..).zip(callers) {
            let reply = web.ask(target, headers).await;
            let expected = (&*format!("{number}"), is_hit);
            assert_eq!((reply.text(), reply.is_hit()), expected, "{target} {headers}");
        }
    }
}

#[tokio::test]
async fn callers_with_different_credentials_never_share_a_fetch() {
    let web = Web::start("").await;
    let mut open = Vec::new();
    for header in ["authorization: token ann", "authorization: token bob", "cookie: a", "cookie: b"]
    {
        open.push((header, web.spawn("/me", header), web.next().await));
    }
    for (header, caller, mut exchange) in open {
        exchange.send(answer(200, FRESH, header)).await;
        assert_eq!(caller.await.unwrap().text(), header);
    }
}

#[tokio::test]
async fn a_private_answer_is_kept_only_for_a_credential() {
    let web = Web::start("").await;
    web.always(200, "cache-control: private, max-age=60");
    for (headers, is_kept) in [("", false), ("cookie: id=1", true), ("authorization: t", true)] {
        web.ask("/me", headers).await;
        assert_eq!(web.ask("/me", headers).await.is_hit(), is_kept, "{headers}");
    }
}

#[tokio::test]
async fn a_cookie_is_not_handed_on_with_an_answer_that_only_a_rule_keeps() {
    let web = Web::start("rules.all = { path = '/', max_age = '1m' }").await;
    web.always(200, "set-cookie: id=1");
    assert_eq!(web.get("/a").await.header("set-cookie"), "id=1");
    let second = web.get("/a").await;
    assert_eq!((second.is_hit(), second.header("set-cookie")), (true, ""));
}

#[tokio::test]
async fn the_market_data_token_is_never_sent() {
    let web = Web::start("").await;
    web.always(200, "");
    assert_eq!(web.get("/v1/stocks/quotes/SPY/").await.status, 200);
    assert_eq!((web.calls(), web.last().header("authorization")), (1, ""));
    assert!(!format!("{:?}", web.seen()).contains(TOKEN));
}

#[tokio::test]
async fn the_token_goes_in_any_header_and_a_consumers_key_never_leaves() {
    for (settings, name, scheme) in [
        ("", "authorization", "Bearer "),
        ("upstream.token_scheme = 'Bot'", "authorization", "Bot "),
        ("upstream.token_header = 'X-Api-Key'", "x-api-key", ""),
        ("upstream.token_header = 'X-Pass'\nupstream.token_scheme = 'Key'", "x-pass", "Key "),
    ] {
        let web = Web::start(&format!("{WITH_TOKEN}{KEYED}{settings}")).await;
        web.always(200, "");
        for (sent, arrives) in [
            (String::new(), DAEMON_TOKEN),
            (format!("{name}: {scheme}the-key-of-the-app"), DAEMON_TOKEN),
            ("authorization: Bearer the-key-of-the-app".to_owned(), DAEMON_TOKEN),
            (format!("{name}: {scheme}my-own"), "my-own"),
        ] {
            web.ask("POST /a", &sent).await;
            assert_eq!(web.last().header(name), format!("{scheme}{arrives}"), "{settings} {sent}");
        }
        assert!(!format!("{:?}", web.seen()).contains("the-key"));
    }
}

#[tokio::test]
async fn the_token_goes_in_any_parameter() {
    let settings = "upstream.token_parameter = 'apikey'\nupstream.key_parameters = ['user']";
    let web = Web::start(&format!("{WITH_TOKEN}{KEYED}{settings}")).await;
    web.always(200, "");
    for (target, headers, arrives) in [
        ("/a", "", "/a?apikey=DAEMON_TOKEN"),
        ("/a?x=1&apikey=", "", "/a?x=1&apikey=DAEMON_TOKEN"),
        ("/a?apikey=the-key-of-the-app&x=1", "", "/a?x=1&apikey=DAEMON_TOKEN"),
        ("/a?user=the-key-of-the-app", "", "/a?apikey=DAEMON_TOKEN"),
        ("/a?user=ann", "authorization: the-key-of-the-app", "/a?user=ann&apikey=DAEMON_TOKEN"),
        ("/a?apikey=my-own&x=1", "", "/a?apikey=my-own&x=1"),
    ] {
        web.ask(target, headers).await;
        assert_eq!(web.last().target, arrives.replace("DAEMON_TOKEN", "lent%2Ftoken%2B0123456789"));
        assert_eq!(web.last().header("authorization"), "");
    }
}

#[tokio::test]
async fn a_web_page_cannot_borrow_the_token() {
    let web = Web::start(WITH_TOKEN).await;
    web.always(200, "access-control-allow-origin: *");
    web.ask("POST /a", "origin: http://page.example\ncookie: a").await.assert_ours(403, "web page");
    assert_eq!(web.calls(), 0);
    assert_eq!(web.get("/a").await.header("access-control-allow-origin"), "");
}

#[tokio::test]
async fn a_quoted_token_reaches_no_borrower_log_report_or_file() {
    let settings = "upstream.token_parameter = 'apikey'\nlog.level = 'DEBUG'";
    let mut web = Web::start(&format!("{WITH_TOKEN}{ONCE}{settings}")).await;
    web.script(|seen| {
        let quote = format!("<{} {DAEMON_TOKEN}>", seen.target);
        let headers = format!("x-echo: é {quote}\nlocation: http://other.example{}", seen.target);
        let packed = rationd::wire::gzip(quote.as_bytes()).unwrap();
        match seen.target.split(['/', '?']).nth(1).unwrap() {
            "binary" => answer(200, &headers, [b"\xff", quote.as_bytes()].concat()),
            "packed" => answer(200, "content-encoding: gzip", packed),
            "packed-error" => answer(400, "content-encoding: gzip", packed),
            "large" => answer(200, &headers, quote.repeat(20_000)),
            "unsized" => [head(200, &headers), quote.into()].concat(),
            "lost" => HANG_UP,
            status => answer(status.parse().unwrap(), &format!("{FRESH}\n{headers}"), quote),
        }
    });
    for kind in "200 200 302 401 429 500 binary packed packed-error large unsized lost".split(' ') {
        let reply = web.ask(&format!("/{kind}"), "accept-encoding: gzip, br").await;
        assert_eq!(web.last().header("accept-encoding"), "identity");
        assert_eq!(reply.header("content-encoding"), "");
        assert_clean(kind, format!("{:?}", reply.headers));
        assert_clean(kind, &reply.body);
        assert!(kind == "lost" || reply.body.ends_with(b"****>"), "{kind}");
    }
    for page in ["/metrics", "/_rationd/api/status"] {
        assert_clean(page, web.get(page).await.body);
    }
    web.daemon.stop(Signal::SIGTERM).await;
    assert!(web.daemon.log().contains("authentication failure"));
    assert_clean("the log", web.daemon.log() + &web.daemon.banner);
    for file in std::fs::read_dir(web.daemon.dir.join("state")).unwrap() {
        assert_clean("the store", std::fs::read(file.unwrap().path()).unwrap());
    }
}

#[tokio::test]
async fn a_borrower_does_not_get_the_token_from_the_entry_of_one_who_has_it() {
    let web = Web::start(WITH_TOKEN).await;
    web.script(|seen| answer(200, FRESH, seen.header("authorization")));
    web.ask("/echo", &format!("authorization: Bearer {DAEMON_TOKEN}")).await;
    let borrowed = web.get("/echo").await;
    assert!(borrowed.is_hit());
    assert_clean("a hit", borrowed.body);

    // Nor when a caller's token becomes the daemon's.
    let own = web.ask("/echo", "authorization: Bearer next-token-0123456789").await;
    assert_eq!(own.text(), "Bearer next-token-0123456789");
    let next = "upstream.profile = 'http'\nupstream.token = 'next-token-0123456789'";
    std::fs::write(web.daemon.dir.join("rationd.toml"), next).unwrap();
    web.daemon.signal(Signal::SIGHUP);
    until("the new token is lent", async || {
        web.ask("POST /a", "").await;
        web.last().header("authorization").contains("next")
    })
    .await;
    assert_clean("after a reload", web.get("/echo").await.body);
}

#[tokio::test]
async fn a_short_token_does_not_spoil_good_data() {
    let web = Web::start("upstream.token = 'demo'").await;
    web.script(|seen| answer(seen.target[1..].parse().unwrap(), "", "democracy"));
    assert_eq!(web.get("/200").await.text(), "democracy");
    assert_eq!(web.get("/401").await.text(), "****cracy");
}

#[tokio::test]
async fn links_lead_back_to_the_daemon_by_the_door_that_each_caller_used() {
    let web = Web::start("").await;
    let link = |base: &str| {
        format!(r#"<{base}/items?page=2>; rel="next", <http://other.example/a>; rel="help""#)
    };
    let (origin, daemon) = (&web.origin_url, &web.daemon.url);
    web.always(200, &format!("{FRESH}\nlink: {}", link(origin)));
    for prefix in ["/as/one", "", "/as/two"] {
        let reply = web.get(&format!("{prefix}/items")).await;
        assert_eq!(reply.header("link"), link(&format!("{daemon}{prefix}")));
    }
    assert_eq!(web.calls(), 1);
    for (sent, shown) in [
        (format!("{origin}/b?c=d#e"), format!("{daemon}/as/one/b?c=d#e")),
        ("/b".to_owned(), "/as/one/b".to_owned()),
        ("b".to_owned(), "b".to_owned()),
        (format!("{origin}@other.example/b"), format!("{origin}@other.example/b")),
    ] {
        web.always(302, &format!("location: {sent}\ncontent-location: {sent}"));
        let reply = web.get("/as/one/a").await;
        assert_eq!([reply.header("location"), reply.header("content-location")], [&shown; 2]);
        assert_eq!((reply.status, &*web.last().target), (302, "/a"));
    }
}

#[tokio::test]
async fn a_link_has_the_callers_own_parameter_and_nobody_elses() {
    let web = Web::start(&format!("{WITH_TOKEN}{KEYED}upstream.token_parameter = 'apikey'")).await;
    web.script(|seen| answer(200, &format!("{FRESH}\nlink: <{}&page=2>", seen.target), ""));
    for own in ["?apikey=the-key-of-the-app", "", "?apikey=my-own"] {
        let link = format!("</items?page=2{}>", own.replace('?', "&"));
        assert_eq!(web.get(&format!("/items{own}")).await.header("link"), link);
    }
    assert_eq!(web.calls(), 2);
}

#[tokio::test]
async fn an_error_that_quotes_a_callers_cookie_does_not_put_it_in_the_log() {
    let web = Web::start("").await;
    web.script(|seen| answer(400, "", format!("no such session: {}", seen.header("cookie"))));
    assert_eq!(web.ask("/a", "cookie: sid=private").await.text(), "no such session: sid=private");
    web.daemon.until_logged("bad_request").await;
    assert!(!web.daemon.log().contains("private"));
}
