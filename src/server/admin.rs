//! The daemon's own paths: probes, metrics, the dashboard and its API.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use http::header::{self, HeaderValue};
use tower_http::compression::{CompressionLayer, CompressionLevel};
use tower_http::set_header::SetResponseHeaderLayer;

use crate::api::marketdata::endpoint::is_symbol;
use crate::api::marketdata::fallback::Company;
use crate::api::{Purge, PurgeMistake};
use crate::observe::metrics;
use crate::problem::Problem;
use crate::proxy::{Proxy, PurgeError};

const PAGE: &str = include_str!("dashboard/index.html");

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Name, type and content. They hold no data, so they need no credential.
const ASSETS: [(&str, &str, &str); 12] = [
    ("app.js", SCRIPT, include_str!("dashboard/app.js")),
    ("chart.js", SCRIPT, include_str!("dashboard/chart.js")),
    ("clipboard.js", SCRIPT, include_str!("dashboard/clipboard.js")),
    ("credits.js", SCRIPT, include_str!("dashboard/credits.js")),
    ("dom.js", SCRIPT, include_str!("dashboard/dom.js")),
    ("feed.js", SCRIPT, include_str!("dashboard/feed.js")),
    ("format.js", SCRIPT, include_str!("dashboard/format.js")),
    ("health.js", SCRIPT, include_str!("dashboard/health.js")),
    ("usage.js", SCRIPT, include_str!("dashboard/usage.js")),
    ("widgets.js", SCRIPT, include_str!("dashboard/widgets.js")),
    ("icon.svg", "image/svg+xml", include_str!("dashboard/icon.svg")),
    ("style.css", "text/css; charset=utf-8", include_str!("dashboard/style.css")),
];

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub fn is_open(path: &str) -> bool {
    matches!(path, "/" | "/metrics" | "/healthz" | "/readyz" | "/_rationd")
        || path.starts_with("/_rationd/assets/")
}

pub fn is_guarded(path: &str) -> bool {
    path.starts_with("/_rationd/")
}

pub fn router(proxy: Arc<Proxy>, draining: Arc<AtomicBool>) -> Router {
    // An outage upstream leaves the daemon ready: it still serves what it has.
    let ready = move || {
        let answer = if draining.load(Relaxed) {
            (StatusCode::SERVICE_UNAVAILABLE, "stopping\n")
        } else {
            (StatusCode::OK, "ready\n")
        };
        std::future::ready(answer)
    };
    let to_dashboard = get(async || Redirect::temporary("/_rationd/"));
    let mut router = Router::new()
        .route("/", to_dashboard.clone())
        .route("/_rationd", to_dashboard)
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape))
        .route("/_rationd/", get(async || axum::response::Html(PAGE)))
        .route(
            "/_rationd/api/status",
            get(async |State(proxy): State<Arc<Proxy>>| Json(proxy.report())),
        )
        .route("/_rationd/api/purge", post(purge))
        .route("/_rationd/api/company/{symbol}", get(company))
        .route("/_rationd/api/company/{symbol}/", get(company));
    for (name, kind, content) in ASSETS {
        router = router.route(
            &format!("/_rationd/assets/{name}"),
            get(move || std::future::ready(([(header::CONTENT_TYPE, kind)], content))),
        );
    }
    let always =
        |name, value| SetResponseHeaderLayer::overriding(name, HeaderValue::from_static(value));
    router
        .fallback(async || {
            refusal(Problem::request(
                StatusCode::NOT_FOUND,
                "no such path; the dashboard is at /_rationd/",
            ))
        })
        .layer(always(header::CONTENT_SECURITY_POLICY, POLICY))
        .layer(always(header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .layer(always(header::REFERRER_POLICY, "no-referrer"))
        .layer(always(header::CACHE_CONTROL, "no-store"))
        .layer(CompressionLayer::new().quality(CompressionLevel::Fastest))
        .with_state(proxy)
}

async fn scrape(State(proxy): State<Arc<Proxy>>) -> Response {
    match metrics::render(proxy.report(), proxy.latencies()) {
        Ok(text) => ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response(),
        Err(error) => refusal(Problem::internal(format!("the metrics cannot be written: {error}"))),
    }
}

async fn purge(State(proxy): State<Arc<Proxy>>, body: Bytes) -> Response {
    let purge = serde_json::from_slice::<Purge>(&body).map_err(|_| PurgeMistake::Unclear);
    match async { proxy.purge(purge?).await }.await {
        Ok(removed) => Json(serde_json::json!({"s": "ok", "removed": removed})).into_response(),
        Err(error @ (PurgeError::Store(_) | PurgeError::Cluster)) => {
            refusal(Problem::internal(error.to_string()))
        }
        Err(error) => refusal(Problem::request(StatusCode::BAD_REQUEST, error.to_string())),
    }
}

async fn company(State(proxy): State<Arc<Proxy>>, Path(symbol): Path<String>) -> Response {
    if !is_symbol(&symbol) {
        return refusal(Problem::request(
            StatusCode::BAD_REQUEST,
            "that is not a US ticker; write it like MSFT or BRK.B",
        ));
    }
    let api = proxy.root().settings().api.clone();
    let company = match api.fallback() {
        Some(fallback) => fallback.company(&symbol).await,
        None => Company::unnamed(symbol.to_ascii_uppercase()),
    };
    Json(company).into_response()
}

fn refusal(problem: Problem) -> Response {
    problem.into_response().map(axum::body::Body::from)
}
