//! The report in Prometheus's format. `/metrics` is open, so no label holds a symbol or a secret,
//! and every label value comes from a fixed or validated set.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::report::{AccountReport, ConsumerReport, Credits, Report, UpstreamReport};
use crate::clock::Moment;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// `latencies` are in the order of the report's upstreams.
pub fn render(report: Report, latencies: Vec<Histogram>) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("rationd");
    registry.register_collector(Box::new(Scrape { report, latencies }));
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).map(|()| text)
}

#[derive(Debug)]
struct Scrape {
    report: Report,
    latencies: Vec<Histogram>,
}

type Sample<'a> = (Vec<(&'static str, &'a str)>, f64);

struct Families<'a>(DescriptorEncoder<'a>);

impl Families<'_> {
    fn add<'s>(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = Sample<'s>>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        for (labels, value) in samples {
            match kind {
                Counter => {
                    ConstCounter::new(value as u64).encode(family.encode_family(&labels)?)?
                }
                _ if value.fract() == 0.0 => {
                    ConstGauge::new(value as i64).encode(family.encode_family(&labels)?)?
                }
                _ => ConstGauge::new(value).encode(family.encode_family(&labels)?)?,
            }
        }
        Ok(())
    }

    fn single(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        ConstGauge::new(value).encode(self.0.encode_descriptor(name, help, None, Gauge)?)
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (mut out, report) = (Families(encoder), &self.report);
        self.requests(&mut out)?;
        self.accounts(&mut out)?;
        self.consumers(&mut out)?;
        self.upstreams(&mut out)?;
        out.single("queue_limit", "Calls that each consumer may queue.", report.queue_limit)?;
        if let Some(cluster) = report.cluster {
            out.single(
                "cluster_connected",
                "1 while this replica shares through Redis.",
                cluster.connected.into(),
            )?;
            out.single(
                "cluster_members",
                "Replicas in the cluster, as last known.",
                cluster.members as u64,
            )?;
        }
        out.single("tasks", "Connections, fetches and other tasks alive.", report.tasks as u64)?;
        out.single("cache_items", "Items in the memory cache.", report.cache.items)?;
        out.single("cache_memory_bytes", "Size of the memory cache.", report.cache.memory_bytes)?;
        out.single(
            "cache_memory_limit_bytes",
            "Cap on the memory cache.",
            report.cache.memory_limit_bytes,
        )?;
        out.single("cache_disk_bytes", "Size of the store on disk.", report.cache.disk_bytes)?;
        out.single(
            "resident_memory_bytes",
            "Memory that the process occupies.",
            report.resident_bytes,
        )?;
        out.single(
            "start_time_seconds",
            "When the daemon started.",
            report.started.seconds().unsigned_abs(),
        )?;
        out.add(
            Gauge,
            "build_info",
            "The daemon's version.",
            [(vec![("version", &*report.version)], 1.0)],
        )
    }
}

impl Scrape {
    fn requests(&self, out: &mut Families<'_>) -> fmt::Result {
        let endpoints = || self.report.endpoints.iter();
        let requests = endpoints().flat_map(|it| {
            it.usage.requests.iter().map(|(result, count)| {
                (vec![("endpoint", &*it.name), ("result", &**result)], *count as f64)
            })
        });
        out.add(Counter, "requests", "Requests answered, by endpoint and cache result.", requests)?;
        out.add(
            Counter,
            "credits_spent",
            "Credits that the upstream billed.",
            endpoints().map(|it| (vec![("endpoint", &*it.name)], it.usage.spent as f64)),
        )?;
        out.add(
            Counter,
            "credits_saved",
            "Credits that the same answers would have cost more direct.",
            endpoints().map(|it| (vec![("endpoint", &*it.name)], it.usage.saved as f64)),
        )
    }

    fn accounts(&self, out: &mut Families<'_>) -> fmt::Result {
        let mut add = |name, help, value: &dyn Fn(&AccountReport) -> Option<f64>| {
            out.add(
                Gauge,
                name,
                help,
                self.report
                    .accounts
                    .iter()
                    .filter_map(|it| Some((vec![("account", &*it.name)], value(it)?))),
            )
        };
        let credits = |value: fn(&Credits) -> Option<f64>| {
            move |account: &AccountReport| value(account.credits.as_ref()?)
        };
        fn epoch(moment: Moment) -> f64 {
            moment.seconds() as f64
        }
        add(
            "credits_remaining",
            "Credits left in this window.",
            &credits(|it| Some(it.remaining as f64)),
        )?;
        add("credits_limit", "Credits in a whole window.", &credits(|it| Some(it.limit as f64)))?;
        add(
            "credits_reset_timestamp_seconds",
            "When the window ends.",
            &credits(|it| Some(epoch(it.reset))),
        )?;
        add(
            "market_close_timestamp_seconds",
            "Today's close, on a trading day.",
            &credits(|it| it.market_close.map(epoch)),
        )?;
        add("permits_limit", "Calls that may be open at once.", &|it| Some(it.permits as f64))?;
        add("permits_in_use", "Calls open now.", &|it| Some(it.permits_in_use as f64))?;
        add("queue_length", "Calls waiting for a permit.", &|it| Some(it.queued as f64))?;
        add("account_paused", "1 while the upstream has asked for a pause.", &|it| {
            Some(f64::from(it.paused_until.is_some()))
        })
    }

    fn consumers(&self, out: &mut Families<'_>) -> fmt::Result {
        let mut add = |kind, name, help, value: fn(&ConsumerReport) -> Option<f64>| {
            out.add(
                kind,
                name,
                help,
                self.report
                    .consumers
                    .iter()
                    .filter_map(|it| Some((vec![("consumer", &*it.name)], value(it)?))),
            )
        };
        add(Counter, "consumer_requests", "Requests answered.", |it| {
            Some(it.usage.total_requests() as f64)
        })?;
        add(Counter, "consumer_refusals", "Requests refused by a limit of ours.", |it| {
            it.usage.requests.get("refused").map(|n| *n as f64)
        })?;
        add(Counter, "consumer_credits_spent", "The consumer's share of the bill.", |it| {
            Some(it.usage.spent as f64)
        })?;
        add(
            Counter,
            "consumer_credits_saved",
            "Credits that the cache saved the consumer.",
            |it| Some(it.usage.saved as f64),
        )?;
        add(Gauge, "consumer_budget_remaining", "Credits left of its budget.", |it| {
            Some((it.budget? - it.spent_this_window) as f64)
        })?;
        add(Gauge, "consumer_max_age_seconds", "How old its live data may be.", |it| {
            Some(it.max_age_seconds)
        })
    }

    fn upstreams(&self, out: &mut Families<'_>) -> fmt::Result {
        let upstreams = || self.report.upstreams.iter();
        fn by<'a>(
            label: &'static str,
            upstream: &'a UpstreamReport,
            counts: &'a std::collections::BTreeMap<String, u64>,
        ) -> impl Iterator<Item = Sample<'a>> {
            counts.iter().map(move |(name, count)| {
                (vec![("upstream", &*upstream.name), (label, &**name)], *count as f64)
            })
        }
        out.add(
            Counter,
            "retries",
            "Retries, by cause.",
            upstreams().flat_map(|it| by("cause", it, &it.retries)),
        )?;
        out.add(
            Counter,
            "upstream_failures",
            "Failed attempts, by kind.",
            upstreams().flat_map(|it| by("kind", it, &it.failures)),
        )?;
        let states = upstreams().flat_map(|it| {
            ["healthy", "open", "resting", "demoted"].map(|state| {
                (vec![("upstream", &*it.name), ("state", state)], f64::from(it.state == state))
            })
        });
        out.add(Gauge, "upstream_state", "1 for the state that each upstream is in.", states)?;

        let breakers =
            upstreams().map(|it| (vec![("upstream", &*it.name)], f64::from(it.state == "open")));
        out.add(Gauge, "breaker_open", "1 while any service's breaker is open.", breakers)?;
        let rates =
            upstreams().filter_map(|it| Some((vec![("upstream", &*it.name)], it.success_rate?)));
        out.add(
            Gauge,
            "upstream_success_ratio",
            "Share of the latest attempts that worked.",
            rates,
        )?;
        let services = self
            .report
            .services
            .iter()
            .map(|(name, online)| (vec![("service", &**name)], f64::from(*online)));
        out.add(
            Gauge,
            "service_online",
            "What the vendor's status page says of each service.",
            services,
        )?;
        let help = "Time from sending a call to the end of its body.";
        let mut family = out.0.encode_descriptor(
            "upstream_latency_seconds",
            help,
            None,
            MetricType::Histogram,
        )?;
        upstreams().zip(&self.latencies).try_for_each(|(it, latency)| {
            latency.encode(family.encode_family(&[("upstream", &*it.name)])?)
        })
    }
}
