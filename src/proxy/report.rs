//! Gathers the report from the parts that know.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::histogram::Histogram;

use super::{Proxy, Settings};
use crate::budget::consumers::Consumer;
use crate::clock::Moment;

use crate::api::marketdata::fallback::Provider;

use crate::observe::failures::FailureKind;
use crate::observe::report::{self, Report};
use crate::observe::usage::Totals;
use crate::upstream::{Account, Cause, Upstream};

const EXPENSIVE_SHOWN: usize = 10;

impl Proxy {
    pub fn report(&self) -> Report {
        let (backend, now) = (self.root(), self.clock.now());
        let (settings, mut accounts) = (backend.settings(), backend.accounts.all());
        accounts
            .retain(|account| account.token.is_some() || account.id == settings.daemon_account.id);
        // The daemon's own first. If it has none, the one that the apps have spent most of.
        accounts.sort_by_cached_key(|account| {
            let spent = account.balance(now).map(|balance| balance.limit - balance.remaining);
            std::cmp::Reverse((
                account.token.is_some() && account.id == settings.daemon_account.id,
                spent,
                account.id.clone(),
            ))
        });
        let main = accounts.first().unwrap_or(&settings.daemon_account);
        let by_endpoint =
            settings.api.capabilities().endpoints.iter().enumerate().map(|(index, name)| {
                let totals: Totals =
                    settings.consumers.all().map(|consumer| consumer.tallies[index].totals()).sum();
                report::EndpointReport { name: (*name).to_owned(), usage: totals.into() }
            });
        let (items, memory_bytes, disk_bytes) = self.cache.sizes();
        Report {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            now,
            started: self.started,
            demo: self.demo,
            consumers: settings
                .consumers
                .all()
                .map(|consumer| describe_consumer(consumer, main, &settings, now))
                .collect(),
            accounts: accounts
                .iter()
                .map(|account| describe_account(account, &settings, now))
                .collect(),
            endpoints: by_endpoint.collect(),
            dearest: backend.expensive.top(EXPENSIVE_SHOWN),
            upstreams: [describe_upstream(&backend.upstream)]
                .into_iter()
                .chain(providers(&settings).map(|it| describe_provider(it)))
                .collect(),
            services: backend.upstream.status_page.lock().services(now).iter().cloned().collect(),
            failures: self.failures.list(),
            queue_limit: backend.upstream.link.max_queue as u64,
            cache: report::CacheReport {
                items,
                memory_bytes,
                memory_limit_bytes: self.config.cache.memory,
                disk_bytes,
                disk_limit_bytes: self.config.cache.disk,
            },
            cluster: backend
                .cluster
                .as_ref()
                .map(|cluster| cluster.status())
                .map(|(connected, members)| report::ClusterReport { connected, members }),
            tasks: tokio::runtime::Handle::try_current()
                .map_or(0, |runtime| runtime.metrics().num_alive_tasks()),
            resident_bytes: memory_stats::memory_stats()
                .map_or(0, |memory| memory.physical_mem as u64),
        }
    }

    /// In the order of the report's upstreams.
    pub fn latencies(&self) -> Vec<Histogram> {
        let settings = self.root().settings();
        let providers = providers(&settings).map(|provider| &provider.upstream);
        [&self.root().upstream]
            .into_iter()
            .chain(providers)
            .map(|upstream| upstream.traffic.latency.clone())
            .collect()
    }
}

fn providers(settings: &Settings) -> impl Iterator<Item = &Arc<Provider>> {
    settings.api.fallback().into_iter().flat_map(|fallback| &fallback.providers)
}

fn describe_account(
    account: &Arc<Account>,
    settings: &Settings,
    now: Moment,
) -> report::AccountReport {
    let name = match &account.token {
        None => "anonymous",
        Some(_) if account.id == settings.daemon_account.id => "default",
        Some(_) => account.id.get(..8).unwrap_or_default(),
    };
    let credits = account.balance(now).map(|balance| {
        let burn_down = account.burn_down.lock();
        let per_minute = burn_down.rate(now, balance.remaining);
        let lasts = per_minute.and_then(|rate| {
            Duration::try_from_secs_f64(balance.remaining.max(0) as f64 / rate * 60.0).ok()
        });
        report::Credits {
            limit: balance.limit,
            remaining: balance.remaining,
            reset: Moment::from_seconds(balance.window),
            per_minute,
            runs_out: lasts.map(|lasts| now + lasts).filter(|at| *at < balance.reset),
            market_close: settings.api.market_close(now),
            burn_down: burn_down.points().to_vec(),
        }
    });
    let (load, paused_until) =
        (account.load(), account.with_ledger(|ledger| ledger.paused_until(now)));
    report::AccountReport {
        name: name.to_owned(),
        credits,
        permits: load.limit,
        permits_in_use: load.open,
        queued: load.queued,
        paused_until,
    }
}

fn describe_consumer(
    consumer: &Consumer,
    account: &Account,
    settings: &Settings,
    now: Moment,
) -> report::ConsumerReport {
    let (rules, limit) = (&consumer.rules, account.balance(now).map(|balance| balance.limit));
    let paced = if rules.pace { consumer.pace.lock().age } else { Duration::ZERO };
    report::ConsumerReport {
        name: consumer.name().to_owned(),
        usage: consumer.tallies.iter().map(|tally| tally.totals()).sum::<Totals>().into(),
        priority: rules.priority,
        budget: rules.budget.and_then(|budget| budget.of(limit)),
        reserve: rules.reserve.and_then(|reserve| reserve.of(limit)),
        spent_this_window: account.with_ledger(|ledger| ledger.spent_by(consumer.name())),
        queued: account.waiting_in(consumer.name()),
        max_age_seconds: rules.max_age.unwrap_or(settings.max_age).max(paced).as_secs_f64(),
        pace: rules.pace,
    }
}

fn describe_provider(provider: &Provider) -> report::UpstreamReport {
    let mut described = describe_upstream(&provider.upstream);
    described.success_rate =
        provider.success_rate().map(|(rate, _)| rate).or(described.success_rate);
    if provider.is_resting() {
        "resting".clone_into(&mut described.state);
    } else if provider.is_demoted() && described.state == "healthy" {
        "demoted".clone_into(&mut described.state);
    }
    described
}

fn describe_upstream(upstream: &Upstream) -> report::UpstreamReport {
    let counts = upstream.traffic.counts();
    // A series that starts at 0 lets a rate see its first increase.
    let from_zero = |labels: &[&str], counts: &BTreeMap<&str, u64>| {
        labels
            .iter()
            .map(|label| ((*label).to_owned(), counts.get(label).copied().unwrap_or(0)))
            .collect()
    };
    report::UpstreamReport {
        name: upstream.name.to_owned(),
        url: upstream.link.base().to_owned(),
        state: if upstream.has_open_breaker() { "open" } else { "healthy" }.to_owned(),
        attempts: counts.attempts,
        success_rate: counts.success_rate(),
        median_latency_seconds: counts.median_latency().map(|latency| latency.as_secs_f64()),
        retries: from_zero(&Cause::LABELS, &counts.retries),
        failures: from_zero(&FailureKind::LABELS, &counts.failures),
    }
}
