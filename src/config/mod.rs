//! Every setting, with its default. An empty file, or none, is a working configuration.

pub mod consumers;
mod fallback;
mod reader;
mod rules;
mod sources;
mod upstream;
mod values;

use std::collections::BTreeMap;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use etcetera::BaseStrategy;
use ipnet::IpNet;
use jiff::civil::Date;
use tracing::Level;

pub use self::consumers::{Amount, ConsumerSettings};
pub use self::fallback::{FallbackSettings, ProviderSettings, Vendor};
use self::reader::Reader;
pub use self::rules::Rule;
pub use self::sources::Sources;
pub use self::upstream::{Link, Placement, Profile, Rate, RetrySettings, UpstreamSettings};
use self::values::{choice, duration, number, size, timeout};
use crate::secret::Secret;

const MIB: u64 = 1 << 20;

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[derive(Clone, Debug)]
pub struct Config {
    pub server: ServerSettings,
    /// Never empty. The first is the API at the root.
    pub apis: Vec<ApiSettings>,
    pub cache: CacheSettings,
    pub cluster: Option<ClusterSettings>,
    pub log: LogSettings,
    /// Settings that work, but probably not as their author meant.
    pub warnings: Vec<String>,
}

/// Everything that is set for one API.
#[derive(Clone, Debug)]
pub struct ApiSettings {
    pub upstream: UpstreamSettings,
    pub retry: RetrySettings,
    pub consumers: BTreeMap<String, ConsumerSettings>,
    pub rules: Vec<Rule>,
    pub fallback: FallbackSettings,
    pub has_replicas: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServerSettings {
    pub listen: SocketAddr,
    pub trusted_networks: Vec<IpNet>,
    pub allowed_origins: Vec<String>,
    pub allowed_hosts: Vec<String>,
    pub max_connections: usize,
    pub max_accounts: usize,
    pub max_body: u64,
    pub body_memory: u64,
    pub request_timeout: Duration,
    pub send_timeout: Duration,
    pub idle_timeout: Duration,
    pub drain_timeout: Duration,
    pub threads: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CacheSettings {
    pub memory: u64,
    pub disk: u64,
    pub state_dir: Option<PathBuf>,
    pub lifetimes: Lifetimes,
    pub closures: Vec<Date>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lifetimes {
    pub max_age: Duration,
    pub quiet: Duration,
    pub closed: Duration,
    pub history: Duration,
    pub reference: Duration,
    pub brief: Duration,
    /// The most that an answer with only `Last-Modified` gets in the `http` profile.
    pub heuristic: Duration,
    /// `None` is `"any"`.
    pub stale_if_error: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogSettings {
    pub level: Level,
    pub json: bool,
}

#[derive(Debug, thiserror::Error)]
pub struct Mistakes(pub Vec<String>);

impl fmt::Display for Mistakes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.0.len() == 1 { "" } else { "s" };
        write!(out, "the configuration has {} mistake{plural}:", self.0.len())?;
        self.0.iter().try_for_each(|mistake| write!(out, "\n  {mistake}"))
    }
}

impl Config {
    pub fn load(sources: &Sources) -> Result<Self, Mistakes> {
        let mut mistakes = Vec::new();
        let mut reader = Reader::new(sources.flatten(&mut mistakes), mistakes);
        reader.warnings = sources.near_misses();
        let server = ServerSettings::read(&mut reader);
        let profile = Profile::read(&mut reader);
        let upstream = UpstreamSettings::read(&mut reader, profile);
        let retry = RetrySettings::read(&mut reader, profile);
        let cache = CacheSettings::read(&mut reader);
        let consumers =
            consumers::read(&mut reader, upstream.as_ref().and_then(|it| it.token.as_ref()));
        let rules = rules::read(&mut reader, profile);
        let fallback = FallbackSettings::read(&mut reader, profile);
        let cluster = ClusterSettings::read(&mut reader);
        let log = LogSettings::read(&mut reader);
        reader.refuse_unknown();
        match upstream {
            Some(upstream) if reader.mistakes.is_empty() => {
                let has_replicas = cluster.is_some();
                let apis =
                    vec![ApiSettings { upstream, retry, consumers, rules, fallback, has_replicas }];
                Ok(Self { server, apis, cache, cluster, log, warnings: reader.warnings })
            }
            _ => Err(Mistakes(reader.mistakes)),
        }
    }

    pub fn root(&self) -> &ApiSettings {
        &self.apis[0]
    }

    pub fn root_mut(&mut self) -> &mut ApiSettings {
        &mut self.apis[0]
    }
}

impl ServerSettings {
    fn read(reader: &mut Reader) -> Self {
        Self {
            listen: reader.or("server.listen", values::address, (Ipv4Addr::LOCALHOST, 7284).into()),
            trusted_networks: reader.list("server.trusted_networks", values::network),
            allowed_origins: reader.list("server.allowed_origins", values::origin),
            allowed_hosts: reader.list("server.allowed_hosts", values::host),
            max_connections: reader.or("server.max_connections", number(1..=1_000_000), 16_384),
            max_accounts: reader.or("server.max_accounts", number(1..=10_000), 64),
            max_body: reader.or("server.max_body", size, MIB),
            body_memory: reader.or("server.body_memory", size, 256 * MIB),
            request_timeout: reader.or("server.request_timeout", timeout, secs(10)),
            send_timeout: reader.or("server.send_timeout", timeout, secs(30)),
            idle_timeout: reader.or("server.idle_timeout", timeout, secs(120)),
            drain_timeout: reader.or("server.drain_timeout", duration, secs(8)),
            threads: reader.or("server.threads", number(1..=256), 1),
        }
    }
}

impl CacheSettings {
    fn read(reader: &mut Reader) -> Self {
        Self {
            memory: reader.or("cache.memory", size, 256 * MIB),
            disk: reader.or("cache.disk", size, 2048 * MIB),
            state_dir: reader.optional("cache.state_dir", values::path).or_else(usual_state_dir),
            closures: reader.list("cache.closures", values::date),
            lifetimes: Lifetimes {
                max_age: reader.or("cache.max_age", duration, secs(1)),
                quiet: reader.or("cache.quiet_max_age", duration, secs(300)),
                closed: reader.or("cache.closed_max_age", duration, secs(3600)),
                history: reader.or("cache.history_max_age", duration, secs(30 * 86_400)),
                reference: reader.or("cache.reference_max_age", duration, secs(3600)),
                brief: reader.or("cache.brief_max_age", duration, secs(60)),
                heuristic: reader.or("cache.heuristic_max_age", duration, secs(60)),
                stale_if_error: reader.or(
                    "cache.stale_if_error",
                    values::stale_bound,
                    Some(secs(60)),
                ),
            },
        }
    }
}

fn usual_state_dir() -> Option<PathBuf> {
    let platform = etcetera::base_strategy::choose_native_strategy().ok()?;
    Some(platform.state_dir().unwrap_or_else(|| platform.data_dir()).join("rationd"))
}

#[derive(Clone, Debug)]
pub struct ClusterSettings {
    /// It may hold a password.
    pub url: Secret,
    pub password: Option<Secret>,
    pub ca_file: Option<PathBuf>,
}

impl ClusterSettings {
    fn read(reader: &mut Reader) -> Option<Self> {
        let (url, password) = (reader.secret("cluster.url"), reader.secret("cluster.password"));
        let ca_file = reader.optional("cluster.ca_file", values::path);
        if url.as_ref().is_some_and(|url| {
            redis::IntoConnectionInfo::into_connection_info(url.expose()).is_err()
        }) {
            reader.mistakes.push(
                "cluster.url: must be like redis://host:6379, or rediss:// for TLS".to_owned(),
            );
        }
        Some(Self { url: url?, password, ca_file })
    }
}

impl LogSettings {
    fn read(reader: &mut Reader) -> Self {
        const LEVELS: &[(&str, Level)] = &[
            ("DEBUG", Level::DEBUG),
            ("INFO", Level::INFO),
            ("WARNING", Level::WARN),
            ("ERROR", Level::ERROR),
        ];
        // The SDKs read the same variable and know other levels, so a strange one only warns.
        let level = reader.or("log.level", |text| Ok(choice(LEVELS)(text)), Ok(Level::INFO));
        let level = level.unwrap_or_else(|why| {
            reader.warnings.push(format!(
                "the logging level (log.level or MARKETDATA_LOGGING_LEVEL) {why}; using INFO"
            ));
            Level::INFO
        });
        Self {
            level,
            json: reader.or("log.format", choice(&[("text", false), ("json", true)]), false),
        }
    }
}
