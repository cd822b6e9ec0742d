//! `rationd check`: says what the daemon would run with. It writes no file and opens no connection.

use std::sync::Arc;

use bytesize::ByteSize;

use super::{CliResult, live_check, say};
use crate::api::http::StandardDialect;
use crate::clock::Clock;
use crate::cluster::Cluster;
use crate::config::{ApiSettings, Config};
use crate::upstream::{Common, Upstream};

pub async fn check(config: Config, live: bool) -> CliResult {
    let (Config { server, cache, .. }, api) = (&config, config.root());
    let ApiSettings { upstream, consumers, .. } = api;
    // Setting up each client is what brings a bad `ca_file` to light.
    let common = Common::new(server, Clock::default());
    let (link, retry) = (upstream.link.clone(), api.retry.clone());
    let mistakes = [
        crate::api::open(api, cache, &common).err().map(|error| error.to_string()),
        config
            .cluster
            .as_ref()
            .and_then(|it| Cluster::start(it, api, &common).err())
            .map(|error| error.to_string()),
        Upstream::new("primary", link, retry, Arc::new(StandardDialect), common)
            .err()
            .map(|error| error.to_string()),
    ];
    let mistakes = Vec::from_iter(mistakes.into_iter().flatten());
    if !mistakes.is_empty() {
        return Err(mistakes.join("\n  ").into());
    }
    let store = cache
        .state_dir
        .as_ref()
        .filter(|_| cache.disk > 0)
        .map(|dir| format!("{} in {}", ByteSize(cache.disk), dir.display()));
    say("The configuration is valid.");
    for (label, value) in [
        ("listen", server.listen.to_string()),
        (
            "upstream",
            format!("{}, {} calls at once", upstream.link.base(), upstream.link.max_concurrent),
        ),
        ("token", upstream.token.as_ref().map_or("none".to_owned(), ToString::to_string)),
        ("live data", format!("at most {:?} old", cache.lifetimes.max_age)),
        ("memory", ByteSize(cache.memory).to_string()),
        ("disk", store.unwrap_or("none".to_owned())),
        (
            "replicas",
            if config.cluster.is_some() { "sharing through Redis" } else { "none configured" }
                .to_owned(),
        ),
        ("providers", listed(api.fallback.providers.iter().map(|it| it.vendor.name()))),
        ("consumers", listed(consumers.keys().map(String::as_str))),
    ] {
        say(format_args!("  {label:<10} {value}"));
    }
    config.warnings.iter().for_each(|warning| say(format_args!("Warning: {warning}")));
    if live { live_check::compare(config).await } else { Ok(()) }
}

fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let names = Vec::from_iter(names).join(", ");
    if names.is_empty() { "none configured".to_owned() } else { names }
}
