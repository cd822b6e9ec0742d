//! `rationd check --live`: confirms on the real API that an assembled answer equals a direct one.
//!
//! It asks only for AAPL's history, which is free and does not move between two calls. It runs a
//! proxy of its own, in memory, so the user's store is neither trusted nor touched.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Response, header};
use jiff::civil::Date;

use super::{CliResult, say};
use crate::api::marketdata::calendar::Calendar;
use crate::api::marketdata::table::Table;
use crate::api::{Credentials, Directives, RequestContext};
use crate::clock::Clock;
use crate::config::Config;
use crate::proxy::Proxy;
use crate::proxy::pipeline::{self, Content, HitOrMiss, Upload};
use crate::wire;

struct Case {
    title: &'static str,
    /// Asked first, to fill the cache.
    before: Vec<String>,
    target: String,
}

fn cases(today: Date) -> Option<Vec<Case>> {
    let calendar = Calendar::default();
    let days: Vec<Date> = calendar.days_before(today).skip(5).take(12).collect();
    let span = |path: &str, from: usize, to: usize, more: &str| {
        Some(format!(
            "/v1/stocks/candles/{path}/AAPL/?from={}&to={}{more}",
            days.get(from)?,
            days.get(to)?
        ))
    };
    let stitched = |title, path, more| {
        Some(Case {
            title,
            before: vec![span(path, 11, 8, more)?, span(path, 3, 0, more)?],
            target: span(path, 9, 2, more)?,
        })
    };
    let chain = |more: &str| Some(format!("/v1/options/chain/AAPL/?date={}{more}", days.first()?));
    let filtered =
        |title, more| Some(Case { title, before: vec![chain("")?], target: chain(more)? });
    let bulk = |more: &str| {
        Some(format!("/v1/stocks/bulkcandles/D/?symbols=AAPL&date={}{more}", days.first()?))
    };
    Some(vec![
        stitched("minute bars, stitched", "1", "")?,
        stitched("hourly bars in CSV, stitched", "H", "&format=csv&dateformat=timestamp")?,
        stitched(
            "raw daily bars, stitched",
            "D",
            "&adjustsplits=false&adjustdividends=false&dateformat=spreadsheet",
        )?,
        Case {
            title: "adjusted daily bars, sliced",
            before: vec![span("D", 11, 0, "")?],
            target: span("D", 8, 3, "")?,
        },
        Case {
            title: "a list, by columns",
            before: vec![bulk("")?],
            target: bulk("&columns=o,c")?,
        },
        filtered("a chain, by side and strike", "&side=call&strike=50-900")?,
        filtered("a chain, by open interest", "&minOpenInterest=100")?,
        filtered("a chain, by columns", "&columns=optionSymbol,strike,bid")?,
    ])
}

pub async fn compare(mut config: Config) -> CliResult {
    (config.cache.disk, config.cluster) = (0, None);
    let api = config.root_mut();
    (api.retry.max_retries, api.has_replicas) = (1, false);
    api.consumers.clear();
    let proxy = Proxy::new(config, Clock::default(), false)?;
    if !proxy.root().settings().api.capabilities().assembles_answers {
        return Err(
            "--live is for the marketdata profile, the only one that assembles answers".into()
        );
    }
    let cases = cases(proxy.clock.now().new_york().date()).ok_or("the clock is out of range")?;
    say(format_args!(
        "Comparing assembled answers with direct ones from {}:",
        proxy.root().upstream.link.base()
    ));
    let (mut same, mut different) = (0, 0);
    for case in &cases {
        for target in &case.before {
            ask(&proxy, target, false).await?;
        }
        let (ours, direct) =
            (ask(&proxy, &case.target, false).await?, ask(&proxy, &case.target, true).await?);
        let was_assembled = wire::text(ours.headers(), "cache-status")
            .is_some_and(|status| status.contains("hit") || status.contains("partial"));
        let verdict = if !direct.status().is_success() {
            format!("not checked: the direct call got {}", direct.status())
        } else if !was_assembled {
            "not checked: it was forwarded whole".to_owned()
        } else if are_equal(&ours, &direct) {
            same += 1;
            "same".to_owned()
        } else {
            different += 1;
            format!("DIFFERENT: {}", case.target)
        };
        say(format_args!("  {:<30} {verdict}", case.title));
    }
    let spent: u64 = proxy.report().endpoints.iter().map(|endpoint| endpoint.usage.spent).sum();
    say(format_args!("{same} of {} are the same. This cost {spent} credits.", cases.len()));
    match (same, different) {
        (_, 1..) => Err("an assembled answer differs from the direct one; please report the request above, and send Cache-Control: no-store with such requests meanwhile".into()),
        (0, _) => Err("nothing could be compared; the log above says why".into()),
        _ => Ok(()),
    }
}

async fn ask(proxy: &Proxy, target: &str, direct: bool) -> CliResult<Response<Bytes>> {
    let (backend, uri) = (proxy.root(), target.parse::<http::Uri>()?);
    let headers = HeaderMap::from_iter(
        direct.then_some((header::CACHE_CONTROL, HeaderValue::from_static("no-store"))),
    );
    let (consumer, settings) = (backend.consumer("check"), Arc::clone(&backend.settings()));
    let context = RequestContext {
        caller: settings.caller(settings.daemon_account.clone(), consumer),
        credentials: Credentials::default(),
        named: None,
        method: Method::GET,
        path: uri.path().to_owned(),
        uri,
        directives: Directives::of(&headers),
        headers,
        has_body: false,
        paced_age: Default::default(),
    };
    Ok(match pipeline::begin(backend, &settings, context) {
        HitOrMiss::Hit(response) => response,
        HitOrMiss::Miss(transaction) => pipeline::answer(&transaction, Upload::default())
            .await
            .map(|content| if let Content::Whole(body) = content { body } else { Bytes::new() }),
    })
}

/// Cell for cell. The space between JSON values is not data.
fn are_equal(ours: &Response<Bytes>, direct: &Response<Bytes>) -> bool {
    let table = |response: &Response<Bytes>| {
        Table::decode(wire::text(response.headers(), header::CONTENT_TYPE)?, response.body())
    };
    ours.body() == direct.body() || table(ours).is_some_and(|ours| Some(ours) == table(direct))
}
