//! `rationd status`: the dashboard's report, for a terminal.

use bytesize::ByteSize;
use http::Method;

use super::{CliResult, control, say};
use crate::config::Config;
use crate::observe::report::{AccountReport, Report, UpstreamReport, Usage};

const FAILURES_SHOWN: usize = 5;
const WIDEST_CELL: usize = 90;

pub async fn status(config: &Config, json: bool) -> CliResult {
    let body = control::call(config, Method::GET, "/_rationd/api/status", Vec::new()).await?;
    let report: Report = serde_json::from_slice(&body)
        .map_err(|_| "the daemon's report cannot be read; is it another version?")?;
    say(if json { serde_json::to_string_pretty(&report)? } else { describe(&report) });
    Ok(())
}

fn describe(report: &Report) -> String {
    let demo = if report.demo { " (DEMO: all data is made up)" } else { "" };
    let mut sections = vec![format!(
        "rationd {}{demo}, running since {}",
        report.version,
        report.started.new_york_text()
    )];
    sections.extend(report.accounts.iter().map(describe_account));

    let usage = |usage: &Usage| {
        [usage.total_requests(), usage.spent, usage.saved].map(|count| count.to_string())
    };
    let consumers = report
        .consumers
        .iter()
        .filter(|it| it.usage.total_requests() > 0 || it.queued > 0 || it.budget.is_some())
        .map(|it| {
            let budget = it
                .budget
                .map_or("-".to_owned(), |budget| format!("{} of {budget}", it.spent_this_window));
            let max_age =
                format!("{:.1} s{}", it.max_age_seconds, if it.pace { " (paced)" } else { "" });
            [
                vec![it.name.clone()],
                usage(&it.usage).into(),
                vec![budget, it.queued.to_string(), max_age],
            ]
            .concat()
        });
    sections.extend(table(
        &["CONSUMER", "REQUESTS", "SPENT", "SAVED", "BUDGET", "QUEUED", "MAX AGE"],
        consumers,
    ));
    let endpoints = report.endpoints.iter().filter(|it| it.usage.total_requests() > 0);
    sections.extend(table(
        &["ENDPOINT", "REQUESTS", "SPENT", "SAVED"],
        endpoints.map(|it| [vec![it.name.clone()], usage(&it.usage).into()].concat()),
    ));
    let dearest = report.dearest.iter().map(|it| {
        vec![
            it.credits.to_string(),
            it.calls.to_string(),
            it.consumer.to_string(),
            it.request.clone(),
        ]
    });
    sections.extend(table(&["CREDITS", "CALLS", "CONSUMER", "MOST EXPENSIVE REQUESTS"], dearest));
    sections.extend(table(
        &["UPSTREAM", "STATE", "CALLS", "WORKED", "LATENCY", "URL"],
        report.upstreams.iter().map(upstream_row),
    ));
    let offline = report
        .services
        .iter()
        .filter(|(_, online)| !**online)
        .map(|(service, _)| vec![service.clone()]);
    sections.extend(table(&["OFFLINE, BY THE VENDOR'S STATUS PAGE"], offline));
    let failures = report.failures.iter().take(FAILURES_SHOWN).map(|it| {
        let or_dash = |text: Option<String>| text.unwrap_or("-".to_owned());
        vec![
            it.new_york_time.clone(),
            it.kind.clone(),
            or_dash(it.status.map(|status| status.to_string())),
            or_dash(it.cf_ray.clone()),
            it.url.clone(),
            it.message.clone(),
        ]
    });
    sections.extend(table(
        &["RECENT FAILURES", "KIND", "STATUS", "CF-RAY", "URL", "MESSAGE"],
        failures,
    ));
    sections.extend(report.cluster.map(|it| {
        format!(
            "Cluster: {} replicas, {}",
            it.members,
            if it.connected { "sharing through Redis" } else { "but Redis is lost" }
        )
    }));
    let cache = &report.cache;
    sections.push(format!(
        "Cache: {} items, {} of {} in memory, {} on disk",
        cache.items,
        ByteSize(cache.memory_bytes),
        ByteSize(cache.memory_limit_bytes),
        ByteSize(cache.disk_bytes)
    ));
    sections.join("\n\n")
}

fn describe_account(account: &AccountReport) -> String {
    let mut lines = vec![format!("Account {}", account.name)];
    match &account.credits {
        None => lines.push("  Credits   not known until the upstream answers".to_owned()),
        Some(credits) => {
            lines.push(format!(
                "  Credits   {} of {} left, until {}",
                credits.remaining,
                credits.limit,
                credits.reset.new_york_text()
            ));
            let outlook = match credits.runs_out {
                _ if credits.remaining <= 0 => "they are gone".to_owned(),
                Some(at) => format!("they run out at {}", at.new_york_text()),
                None => "they last until the reset".to_owned(),
            };
            lines.extend(
                credits.per_minute.map(|rate| format!("  Spending  {rate:.0} a minute; {outlook}")),
            );
        }
    }
    lines.push(format!(
        "  Permits   {} of {} in use, {} queued",
        account.permits_in_use, account.permits, account.queued
    ));
    lines.extend(
        account
            .paused_until
            .map(|until| format!("  Paused    by the upstream until {}", until.new_york_text())),
    );
    lines.join("\n")
}

fn upstream_row(upstream: &UpstreamReport) -> Vec<String> {
    let worked =
        upstream.success_rate.map_or("-".to_owned(), |rate| format!("{:.0}%", rate * 100.0));
    let latency = upstream
        .median_latency_seconds
        .map_or("-".to_owned(), |seconds| format!("{:.0} ms", seconds * 1000.0));
    vec![
        upstream.name.clone(),
        upstream.state.clone(),
        upstream.attempts.to_string(),
        worked,
        latency,
        upstream.url.clone(),
    ]
}

/// `None` if there are no rows. Control characters from outside must not reach the terminal.
fn table(titles: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Option<String> {
    let tame = |cell: String| {
        let mut chars = cell.chars().map(|c| if c.is_control() { ' ' } else { c });
        let shown: String = chars.by_ref().take(WIDEST_CELL).collect();
        if chars.next().is_some() { shown + "..." } else { shown }
    };
    let titles = titles.iter().map(|title| (*title).to_owned()).collect();
    let rows: Vec<Vec<String>> = std::iter::once(titles)
        .chain(rows.map(|row| row.into_iter().map(tame).collect()))
        .collect();
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell| cell.chars().count())
            .max()
            .unwrap_or(0)
    };
    let line = |row: &Vec<String>| {
        row.iter()
            .enumerate()
            .map(|(column, cell)| format!("{cell:<0$}  ", width(column)))
            .collect::<String>()
            .trim_end()
            .to_owned()
    };
    (rows.len() > 1).then(|| rows.iter().map(line).collect::<Vec<_>>().join("\n"))
}
