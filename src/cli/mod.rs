//! The command line.

mod check;
mod control;
mod demo;
mod live_check;
mod serve;
mod status;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};

use crate::config::{Config, Sources};

use crate::api::Purge;

type CliResult<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Args)]
struct Flags {
    /// A TOML file of settings; none is needed
    #[arg(long, global = true, value_name = "FILE", env = "RATIOND_CONFIG")]
    config: Option<PathBuf>,
    /// The daemon's address [default: 127.0.0.1:7284]
    #[arg(long, global = true, value_name = "ADDR")]
    listen: Option<String>,
    /// The API to front [default: https://api.marketdata.app]
    #[arg(long, global = true, value_name = "URL")]
    upstream: Option<String>,
    /// Where history and the ledger are kept [default: the platform's state directory]
    #[arg(long, global = true, value_name = "DIR")]
    state_dir: Option<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon (the default)
    Serve,
    /// Run the daemon on a simulated API with sample apps: no token, no network, made-up data
    Demo,
    /// Check the configuration without serving
    Check {
        /// Also fetch a few free requests both direct and assembled, and compare them
        #[arg(long)]
        live: bool,
    },
    /// Show a running daemon's credits, consumers and failures
    Status {
        /// Print the whole report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove stored data from memory and disk
    #[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
    Purge {
        /// Everything about this symbol, its options included
        #[arg(long, group = "what")]
        symbol: Option<String>,
        /// Everything from this endpoint, such as stocks/candles
        #[arg(long, group = "what")]
        endpoint: Option<String>,
        /// Everything but the ledger
        #[arg(long, group = "what", conflicts_with_all = ["symbol", "endpoint"])]
        all: bool,
    },
    /// Run the simulated API alone, for tests and benchmarks
    #[command(hide = true)]
    Simulate,
    /// Succeed if a running daemon answers, for health checks in an image with no shell
    Health,
}

impl Flags {
    fn sources(self) -> Sources {
        let flags = [
            ("server.listen", self.listen),
            ("upstream.url", self.upstream),
            ("cache.state_dir", self.state_dir),
        ];
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Sources {
            file: self.config,
            dotenv: Some(".env".into()),
            environment: std::env::vars_os()
                .map(|(name, value)| (text(name), text(value)))
                .collect(),
            flags: flags.into_iter().filter_map(|(key, value)| Some((key, value?))).collect(),
        }
    }
}

pub fn main() -> ExitCode {
    let Cli { command, flags } = Cli::parse();
    let sources = flags.sources();
    let outcome = match command.unwrap_or(Command::Serve) {
        Command::Serve => {
            with_config(&sources, async |config| serve::serve(config, &sources).await)
        }
        Command::Demo => with_config(&demo::sources(&sources), demo::demo),
        Command::Simulate => with_config(&demo::sources(&sources), demo::simulate),
        Command::Check { live } => {
            with_config(&sources, async |config| check::check(config, live).await)
        }
        Command::Status { json } => {
            with_config(&sources, async |config| status::status(&config, json).await)
        }
        Command::Purge { symbol, endpoint, all } => with_config(&sources, async |config| {
            control::purge(&config, Purge { symbol, endpoint, all }).await
        }),
        Command::Health => with_config(&sources, async |config| control::health(&config).await),
    };
    outcome.map_or_else(
        |error| {
            let _ = writeln!(std::io::stderr(), "rationd: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn with_config(sources: &Sources, command: impl AsyncFnOnce(Config) -> CliResult) -> CliResult {
    let config = Config::load(sources)?;
    let _logs = crate::observe::logging::start(config.log);
    // One thread does the least work per request. Heavy bodies go to the blocking pool either way.
    let mut builder = match config.server.threads {
        1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };

    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = builder
        .worker_threads(config.server.threads)
        .max_blocking_threads(cores + 4)
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(command(config));
    runtime.shutdown_background();
    outcome
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
fn say(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}
