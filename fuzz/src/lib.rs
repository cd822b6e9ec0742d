//! What each fuzz target does with its input. None may panic, and some have a law to keep.
//!
//! The daemon's tests run the inputs under `seeds/` through the same code, so an input that once
//! failed belongs there.

use std::sync::LazyLock;
use std::time::Duration;

use http::{HeaderMap, Response, StatusCode};
use rationd::api::http::{StandardDialect, conditional, credentials, links, policy, vary};
use rationd::api::marketdata::calendar::Calendar;
use rationd::api::marketdata::class::DataClass;
use rationd::api::marketdata::dialect::MarketDataDialect;
use rationd::api::marketdata::endpoint::Endpoint;
use rationd::api::marketdata::freshness::Freshness;
use rationd::api::marketdata::parts::{Parts, PartsResponse, Slot};
use rationd::api::marketdata::price::Price;
use rationd::api::marketdata::query::{Query, rewrite};
use rationd::api::marketdata::shape::Shape;
use rationd::api::marketdata::subset::{self, Selection};
use rationd::api::marketdata::table::Table;
use rationd::api::marketdata::view::View;
use rationd::api::marketdata::{dates as when, group_of, quality};
use rationd::budget::dialects;
use rationd::budget::ledger::{Ledger, Receipt};
use rationd::cache::format;
use rationd::clock::Moment;
use rationd::config::{Config, Sources};
use rationd::upstream::Dialect;
use rationd::version::Version;
use rationd::wire;

/// 2026-03-10, 11:00 in New York.
const NOW: Moment = Moment(1_773_154_800_000);

/// `None` for what the server would never pass on.
fn parse(target: &str) -> Option<Query> {
    let uri: http::Uri = target.parse().ok()?;
    Some(Query::parse("id", uri.path(), uri.query().unwrap_or_default(), ""))
}

fn headers(text: &str) -> HeaderMap {
    let field = |line: &str| {
        line.split_once(':')
            .and_then(|(name, value)| Some((name.parse().ok()?, value.trim().parse().ok()?)))
    };
    text.lines().filter_map(field).collect()
}

/// Two request targets, a line each.
pub fn query(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let (target, other) = text.split_once('\n').unwrap_or((&text, ""));
    let target = target.split('#').next().unwrap_or_default();
    let Some(query) = parse(target) else { return };
    let (calendar, today) = (Calendar::default(), NOW.new_york().date());
    Freshness::new(DataClass::of(&query, today, &calendar), NOW, &calendar);
    assert!(Price::of(&query, today, &calendar).upper_bound() >= 0);
    assert_eq!(Query::from_key(query.key()).map(|again| again.endpoint), Some(query.endpoint));
    query.mentions("SPY");
    group_of(query.key());
    if let Some(parts) = Parts::of(&query, NOW, &calendar) {
        // What is fetched for a request must belong to that request's own segments.
        for request in parts.requests(&vec![Slot::Missing; parts.places.len()], true) {
            let fetched =
                parse(&rewrite(target, parts.replaced(), &request.set)).expect("a valid target");
            assert_eq!(fetched.key_without(parts.replaced()) + "#", parts.family());
        }
    }
    if let Some(source) = parse(other).filter(|source| subset::family(source, today).is_some()) {
        Selection::of(&source, &query, today);
    }
}

pub fn dates(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    when::days_back(&text);
    when::of_cell(&text).map(Moment::from_new_york).map(Moment::new_york_text);
    if let Some(day) = when::When::parse(&text).date() {
        assert_eq!(when::When::parse(&day.to_string()).date(), Some(day));
        Calendar::default().day(day);
    }
}

/// A request target on the first line, and its answer's body after it.
pub fn tables(input: &[u8]) {
    let (target, body) =
        input.split_at(input.iter().position(|byte| *byte == b'\n').map_or(0, |at| at + 1));
    let (query, calendar) = (parse(String::from_utf8_lossy(target).trim()), Calendar::default());
    for kind in ["application/json", "text/csv"] {
        Shape::of(Endpoint::Quotes, 200, kind, body);
        let Some(table) = Table::decode(kind, body) else { continue };
        let rows: Vec<_> = (0..table.rows()).map(|row| table.extract(row..row + 1)).collect();
        let plain = View::of(&parse("/v1/stocks/quotes/A/").expect("a valid target"), None)
            .expect("a plain view");
        if let Some(again) = plain.render(&rows.iter().map(|row| (row, 0..1)).collect::<Vec<_>>()) {
            assert_eq!(Table::decode(kind, &again).as_ref(), Some(&table));
        }
        let Some(query) = &query else { continue };
        quality::is_doubtful(query, &table, &calendar);
        if let Some(parts) = Parts::of(query, NOW, &calendar).filter(|it| it.places.len() < 500) {
            for request in parts.requests(&vec![Slot::Missing; parts.places.len()], true) {
                let response = PartsResponse {
                    table: Some(&table),
                    status: 203,
                    sent: NOW,
                    version: Version(1),
                    before: &|_| None,
                };
                let Some(segments) = parts.split(query, &request, response, &calendar) else {
                    continue;
                };
                // Every row is kept, also through the stored format.
                let rows = segments.into_iter().map(|(_, segment)| {
                    let saved =
                        format::encode(&segment.into_entry()).and_then(|it| format::decode(&it));
                    saved
                        .expect("an entry")
                        .segment()
                        .expect("a segment")
                        .expand()
                        .map_or(0, |it| it.rows())
                });
                assert_eq!(rows.sum::<usize>(), table.rows());
            }
        }
        for source in
            ["/v1/options/chain/A/?expiration=all", "/v1/stocks/candles/D/A/?from=2020-01-01"]
                .map(parse)
                .into_iter()
                .flatten()
        {
            let selection = Selection::of(&source, query, NOW.new_york().date())
                .filter(|_| source.endpoint == query.endpoint);
            selection.and_then(|selection| {
                selection.rows(query, &table, NOW.new_york().date(), &calendar)
            });
        }
    }
}

/// A response's headers, a blank line, and a request's.
pub fn cache_headers(input: &[u8]) {
    static CONFIG: LazyLock<Config> = LazyLock::new(|| {
        let flags = [
            ("upstream.profile", "http"),
            ("upstream.url", "http://api/v3"),
            ("upstream.token_parameter", "key"),
        ];
        Config::load(&Sources {
            flags: flags.map(|(key, value)| (key, value.to_owned())).into(),
            ..Sources::default()
        })
        .expect("valid settings")
    });
    let text = String::from_utf8_lossy(input);
    let (response, request) = text.split_once("\n\n").unwrap_or((&text, ""));
    let (mut stored, mut request) = (headers(response), headers(request));
    let context = policy::PolicyContext {
        is_stale_by_rule: false,
        has_credential: false,
        rule_max_age: None,
        longest_heuristic: Duration::MAX,
        stale_if_error: None,
    };
    if let Some(policy) = policy::Policy::of(StatusCode::OK, &stored, &context, NOW, NOW) {
        let requirements = policy::Requirements {
            oldest: Duration::MAX,
            min_fresh: Duration::MAX,
            max_stale: Some(Duration::MAX),
        };
        policy.reuse(NOW, &requirements);
        policy.may_serve_on_error(Moment::NEVER, &requirements, None);
    }
    vary::selector(&stored, &request);
    credentials::find(&request, "key=1&a=2", &CONFIG.root().upstream);
    wire::Gzip::wanted_by(&request);
    links::redirect(
        &mut stored,
        "/a/b?c",
        &links::PublicBase { host: "here", prefix: "/as/app", credential: "key=1" },
        &CONFIG.root().upstream,
    );
    let mut response = Response::new(bytes::Bytes::from_static(b"0123456789"));
    *response.headers_mut() = conditional::freshened(&stored, &request);
    conditional::apply(&http::Method::GET, &request, &mut response);
    assert!(response.status() != StatusCode::PARTIAL_CONTENT || !response.body().is_empty());
    wire::drop_hop_by_hop(&mut request);
}

/// The headers of answers that come a second apart, with blank lines between them.
pub fn limit_headers(input: &[u8]) {
    for dialect in [&MarketDataDialect as &dyn Dialect, &StandardDialect] {
        let (mut ledger, mut now) = (Ledger::default(), NOW);
        for answer in String::from_utf8_lossy(input).split("\n\n") {
            let mut headers = headers(answer);
            let signals = dialect.signals(&headers, now);
            signals.empty_for(now);
            ledger.preflight("/a", 1, now);
            let ticket = ledger.begin("/a", 1, now);
            ledger.settle(
                &ticket,
                &Receipt {
                    is_success: true,
                    lost: None,
                    path: "/a",
                    reported: &signals.budgets,
                    consumer: &"app".into(),
                    cost: signals.cost.unwrap_or(1),
                },
                now,
            );
            now = now + Duration::from_secs(1);
            dialects::restate(&mut headers, now, |name| ledger.budget(name, now));
            assert!(ledger.balance(now).is_none_or(|balance| balance.reset > now));
        }
    }
}
