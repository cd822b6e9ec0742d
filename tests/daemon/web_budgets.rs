//! The `http` profile: dialects, configured rates, consumers and the breaker.

use crate::rig::{TUESDAY, new_york};
use crate::web_rig::*;

/// A refusal comes at once, where the default would wait for the reset.
const IMPATIENT: &str = "retry.wait_budget = '10s'\n";

/// Each has a limit of 10 with `LEFT` left, and is full again in 200 s. Beside it is how long an
/// empty one stays closed: a budget that refills steadily has a credit in a tenth of the time.
const DIALECTS: [(&str, u32); 11] = [
    (
        "x-ratelimit-limit: 10\nx-ratelimit-remaining: LEFT\nx-ratelimit-reset: EPOCH
        x-ratelimit-resource: core",
        200,
    ),
    ("x-ratelimit-limit: 10\nx-ratelimit-remaining: LEFT\nx-ratelimit-reset: EPOCH", 200),
    ("ratelimit-limit: 10, 10;w=300\nratelimit-remaining: LEFT\nratelimit-reset: WAIT", 200),
    ("ratelimit: limit=10, remaining=LEFT, reset=WAIT", 200),
    ("ratelimit: \"day\";r=LEFT;t=WAIT\nratelimit-policy: \"day\";q=10;w=300", 200),
    ("ratelimit: \"day\";r=LEFT;t=WAIT", 200),
    (
        "x-ratelimit-limit-requests: 10\nx-ratelimit-remaining-requests: LEFT
        x-ratelimit-reset-requests: WAITs",
        20,
    ),
    (
        "x-ratelimit-limit-tokens: 10\nx-ratelimit-remaining-tokens: LEFT
        x-ratelimit-reset-tokens: WAITs",
        20,
    ),
    (
        "anthropic-ratelimit-requests-limit: 10\nanthropic-ratelimit-requests-remaining: LEFT
        anthropic-ratelimit-requests-reset: DATE",
        20,
    ),
    (
        "anthropic-ratelimit-tokens-limit: 10\nanthropic-ratelimit-tokens-remaining: LEFT
        anthropic-ratelimit-tokens-reset: DATE",
        20,
    ),
    (
        "x-ratelimit-limit: 10\nx-ratelimit-remaining: LEFT\nx-ratelimit-reset-after: WAIT
        x-ratelimit-bucket: abcd",
        200,
    ),
];

fn spoken(dialect: &str, left: u32, wait: u32) -> String {
    let reset = new_york(TUESDAY) + std::time::Duration::from_secs(200);
    let text = dialect.replace("LEFT", &left.to_string()).replace("WAIT", &wait.to_string());
    text.replace("EPOCH", &reset.seconds().to_string())
        .replace("DATE", &reset.timestamp().to_string())
}

fn github(resource: &str, left: u32) -> String {
    spoken(DIALECTS[0].0, left, 200).replace("core", resource)
}

#[tokio::test]
async fn every_dialect_is_learnt_obeyed_and_kept_current_on_a_hit() {
    for (dialect, closed_for) in DIALECTS {
        let web = Web::start(IMPATIENT).await;
        web.always(200, &format!("{FRESH}\n{}", spoken(dialect, 7, 200)));
        assert_eq!(web.get("/api/kept").await.header("rationd-remaining"), "7", "{dialect}");
        web.always(200, &spoken(dialect, 0, 200));
        web.get("/api/last").await;
        let refusal = web.get("/api/more").await;
        refusal.assert_ours(429, "credits are gone");
        assert_eq!((refusal.header("retry-after"), web.calls()), (&*closed_for.to_string(), 2));

        web.world.advance(5.0);
        let hit = web.get("/api/kept").await;
        for line in spoken(dialect, 0, 195).lines() {
            let (name, value) = line.trim().split_once(": ").unwrap();
            assert_eq!((hit.is_hit(), hit.header(name)), (true, value), "{dialect}");
        }
        assert_eq!(web.ask("/api/more", "authorization: another").await.status, 200);
        web.world.advance(f64::from(closed_for) - 5.0);
        assert_eq!(web.get("/api/more").await.status, 200, "{dialect}");
    }
}

#[tokio::test]
async fn resets_are_read_in_every_form_and_against_the_origins_clock() {
    let openai = |left, reset| {
        format!(
            "x-ratelimit-limit-tokens: 1\nx-ratelimit-remaining-tokens: {left}\nx-ratelimit-reset-tokens: {reset}"
        )
    };
    let plain = |reset| format!("x-ratelimit-limit: 5\nx-ratelimit-remaining: 0\n{reset}");
    let web = Web::start("retry.rate_limit_wait = '0s'").await;
    for (number, (headers, wait)) in (0..).zip([
        (openai(0, "6m0s"), "360"),
        (openai(0, "1h2m3.5s"), "3724"),
        (openai(0, "12ms"), "1"),
        (openai(-1, "6m0s"), ""),
        (openai(0, "soon"), ""),
        (plain("x-ratelimit-reset-after: 64.57\nx-ratelimit-reset: 1470173023.123"), "65"),
        (plain("x-ratelimit-reset: 1700000090\ndate: Tue, 14 Nov 2023 22:13:20 GMT"), "90"),
    ]) {
        let account = format!("authorization: t{number}");
        web.once(answer(200, &headers, ""));
        web.ask("/a", &account).await;
        assert_eq!(web.ask("/a", &account).await.header("retry-after"), wait, "{headers}");
    }
}

#[tokio::test]
async fn of_several_budgets_at_once_any_empty_one_holds_calls_back() {
    let both = |first: usize, left| {
        format!(
            "{}\n{}",
            spoken(DIALECTS[first].0, 9, 200),
            spoken(DIALECTS[first + 1].0, left, 200)
        )
    };
    let listed = "ratelimit: \"day\";r=9;t=9000, \"burst\";r=0;t=20
        ratelimit-policy: \"day\";q=10;w=86400, \"burst\";q=5;w=60";
    for headers in [&both(6, 0), &both(8, 0), listed] {
        let web = Web::start(IMPATIENT).await;
        web.always(200, headers);
        assert_eq!(web.get("/a").await.header("rationd-remaining"), "9", "{headers}");
        let refusal = web.get("/b").await;
        assert_eq!((refusal.status, refusal.header("retry-after")), (429, "20"), "{headers}");
    }
}

#[tokio::test]
async fn github_has_a_budget_for_each_resource_and_free_304s() {
    let web = Web::start(IMPATIENT).await;
    web.script(|seen| match seen.header("if-none-match") {
        _ if seen.target.starts_with("/search") => answer(200, &github("search", 0), ""),
        "" => answer(200, &format!("etag: \"a\"\n{}", github("core", 5)), ""),
        _ => answer(304, &github("core", 5), ""),
    });
    for (target, status) in
        [("/search/issues", 200), ("/repos/a", 200), ("/search/users", 429), ("/repos/a", 200)]
    {
        assert_eq!(web.ask(target, "authorization: ann").await.status, status, "{target}");
    }
    assert_eq!((web.calls(), web.daemon.metric("consumer_credits_spent").await), (3, 2.0));
}

#[tokio::test]
async fn a_renewed_entry_has_current_figures_though_its_304_had_none() {
    let web = Web::start("").await;
    for (target, left) in [("/a", 9), ("/b", 3)] {
        web.always(200, &format!("etag: \"a\"\nx-ratelimit-used: 1\n{}", github("core", left)));
        web.get(target).await;
    }
    web.once(answer(304, "", ""));
    let reply = web.get("/a").await;
    assert_eq!(
        ["remaining", "used"].map(|it| reply.header(&format!("x-ratelimit-{it}"))),
        ["3", "7"]
    );
}

#[tokio::test]
async fn a_refusal_pauses_the_account_for_as_long_as_it_says_or_implies() {
    for (refusal, pause) in [
        (answer(429, "retry-after: 30", ""), "30"),
        (answer(429, "retry-after: 30\nx-ratelimit-global: true", ""), "30"),
        (answer(403, "retry-after: 30", ""), "30"),
        (answer(403, &github("core", 0), ""), "200"),
        (answer(403, &github("core", 5), "You have exceeded a secondary rate limit"), "60"),
        (answer(403, &github("core", 5), "Must have admin rights"), ""),
    ] {
        let web = Web::start(IMPATIENT).await;
        web.once(refusal);
        assert_eq!(web.get("/repos/a").await.header("proxy-status"), "");
        assert_eq!((web.calls(), web.get("/repos/b").await.header("retry-after")), (1, pause));
    }
}

#[tokio::test]
async fn a_configured_rate_slides_and_counts_each_rules_cost() {
    let web = Web::start(&format!(
        "{IMPATIENT}upstream.rate = '5/min'
        rules.dear = {{ path = '/dear', cost = 3 }}
        rules.free = {{ path = '/free', cost = 0 }}"
    ))
    .await;
    web.always(200, "");
    assert_eq!(web.get("/dear").await.header("rationd-remaining"), "2");
    web.world.advance(30.0);
    web.get("/dear").await.assert_ours(429, "upstream.rate");
    for (target, status) in [("/a", 200), ("/a", 200), ("/a", 429), ("/free", 200)] {
        assert_eq!(web.get(target).await.status, status);
    }
    web.world.advance(31.0);
    assert_eq!([web.get("/dear").await.status, web.get("/a").await.status], [200, 429]);
    assert_eq!(web.calls(), 5);
}

#[tokio::test]
async fn a_call_waits_for_a_rate_or_a_reset_that_is_near() {
    for (settings, headers) in
        [("upstream.rate = '1/100ms'", ""), ("", "ratelimit: limit=1, remaining=0, reset=1")]
    {
        let web = Web::start(settings).await;
        web.always(200, headers);
        web.get("/a").await;
        let waiting = web.open("/b", "").await;
        assert_eq!(web.calls(), 1);
        web.world.advance(1.0);
        assert!(rest(waiting).await.starts_with("HTTP/1.1 200"));
    }
}

#[tokio::test]
async fn calls_keep_the_minimum_interval_and_hits_do_not_wait_for_it() {
    let web = Web::start("upstream.min_interval = '1h'").await;
    web.always(200, FRESH);
    web.get("/a").await;
    let waiting = [web.open("/b", "").await, web.open("/c", "").await];
    web.until_queued().await;
    assert!(web.get("/a").await.is_hit());
    drop(waiting);
    web.daemon.until_metric("queue_length", 0).await;
    assert_eq!(web.calls(), 1);

    let web = Web::start("upstream.min_interval = '20ms'").await;
    web.always(200, "");
    for caller in [(); 4].map(|()| web.spawn("POST /a", "")) {
        assert_eq!(caller.await.unwrap().status, 200);
    }
}

#[tokio::test]
async fn consumers_have_budgets_price_caps_and_reserves() {
    let web = Web::start(&format!(
        "{WITH_TOKEN}upstream.rate = '10/h'
        rules.dear = {{ path = '/dear', cost = 3 }}
        consumers.small = {{ budget = 2, max_request_cost = 2 }}
        consumers.vital = {{ reserve = 5, max_age = '5s' }}"
    ))
    .await;
    web.always(200, FRESH);
    web.get("/as/small/dear").await.assert_ours(429, "max_request_cost");
    web.get("/as/small/a").await;
    web.ask("POST /as/small/b", "").await;
    web.get("/as/small/c").await.assert_ours(429, "budget of 2");
    assert_eq!(web.get("/dear").await.status, 200);
    web.get("/c").await.assert_ours(429, "reserve");
    web.world.advance(5.0);
    assert!(web.get("/as/small/dear").await.is_hit());
    assert_eq!(web.get("/as/vital/dear").await.text(), "4");
    assert_eq!(web.daemon.metric("consumer_credits_spent_total{consumer=\"small\"}").await, 2.0);
    assert_eq!(web.daemon.metric("consumer_credits_saved").await, 3.0);
}

#[tokio::test]
async fn the_breaker_bars_one_first_segment_until_a_probe_works() {
    let web = Web::start(ONCE).await;
    web.always(200, "cache-control: max-age=1");
    web.get("/down/kept").await;
    web.world.advance(1.0);
    web.always(502, "");
    for _ in 0..10 {
        assert_eq!(web.get("/down/a").await.status, 502);
    }
    web.always(200, "");
    web.ask("POST /down/b", "").await.assert_ours(503, "suspended");
    assert_eq!((web.get("/down/kept").await.text(), web.calls()), ("1", 11));
    assert_eq!(web.get("/up").await.status, 200);
    web.world.advance(5.0);
    assert_eq!([web.get("/down/a").await.status, web.get("/down/b").await.status], [200; 2]);
}
