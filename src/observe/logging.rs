//! Log lines, written by a thread of their own so that a blocked terminal never delays a hit.

use std::fmt::{self, Write};

use tracing::{Event, Level, Subscriber, field};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::clock::Clock;
use crate::config::LogSettings;

/// Lines waiting to be written. Past this many, new ones are dropped.
const BACKLOG: usize = 8192;

/// Logs go to standard error until the guard is dropped, which flushes them.
pub fn start(settings: LogSettings) -> WorkerGuard {
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(BACKLOG).finish(std::io::stderr());
    let format = LineFormat { json: settings.json, clock: Clock::default() };
    let lines = tracing_subscriber::fmt::layer().event_format(format).with_writer(writer);
    // The HTTP libraries log URLs and headers, tokens included, so only our own events pass.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), settings.level);
    let _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(lines).with(ours),
    );
    guard
}

struct LineFormat {
    json: bool,
    clock: Clock,
}

impl<S, N> FormatEvent<S, N> for LineFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let timestamp = format!("{:.3}", self.clock.now().timestamp());
        let target = event.metadata().target();
        let level = match *event.metadata().level() {
            Level::WARN => "WARNING",
            level => level.as_str(),
        };
        let mut fields = Fields::default();
        event.record(&mut fields);
        if self.json {
            let mut line = serde_json::json!({"timestamp": timestamp, "target": target, "level": level, "message": fields.message});
            for (name, value) in fields.named {
                line[name] = value;
            }
            return writeln!(out, "{line}");
        }
        write!(out, "{timestamp} - {target} - {level} - ")?;
        // A line break or an escape code from outside must not forge a line or drive the terminal.
        for c in fields.message.chars() {
            if c.is_control() { write!(out, "{}", c.escape_default())? } else { out.write_char(c)? }
        }
        for (name, value) in fields.named {
            match value.as_str() {
                Some(text) if text.bytes().all(|b| b.is_ascii_graphic() && b != b'"') => {
                    write!(out, " {name}={text}")?
                }
                Some(text) => write!(out, " {name}={text:?}")?,
                None => write!(out, " {name}={value}")?,
            }
        }
        writeln!(out)
    }
}

#[derive(Default)]
struct Fields {
    message: String,
    named: Vec<(&'static str, serde_json::Value)>,
}

impl field::Visit for Fields {
    fn record_debug(&mut self, field: &field::Field, value: &dyn fmt::Debug) {
        if field.name() == "message" {
            let _ = write!(self.message, "{value:?}");
        } else {
            self.record_str(field, &format!("{value:?}"));
        }
    }

    fn record_str(&mut self, field: &field::Field, value: &str) {
        self.named.push((field.name(), value.into()));
    }

    fn record_i64(&mut self, field: &field::Field, value: i64) {
        self.named.push((field.name(), value.into()));
    }

    fn record_u64(&mut self, field: &field::Field, value: u64) {
        self.named.push((field.name(), value.into()));
    }
}
