//! The `[upstream]`, `[retry]` and `[breaker]` tables.

use std::path::PathBuf;
use std::time::Duration;

use http::header::{AUTHORIZATION, HeaderName};
use url::Url;

use super::reader::Reader;
use super::values::{self, Parsed, choice, duration, number, size, switch, timeout};
use super::{MIB, secs};
use crate::secret::Secret;

const VENDOR_URL: &str = "https://api.marketdata.app";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    MarketData,
    Http,
}

#[derive(Clone, Debug)]
pub struct UpstreamSettings {
    pub profile: Profile,
    pub token: Option<Secret>,
    pub verify_token: bool,
    pub advertise_zero: bool,
    /// Where else a caller's own credential may stand, in the `http` profile.
    pub key_headers: Vec<HeaderName>,
    pub key_parameters: Vec<String>,
    pub link: Link,
}

/// How to reach one API, and how hard it may be pressed.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub url: Url,
    pub placement: Placement,
    pub ca_file: Option<PathBuf>,
    pub max_concurrent: usize,
    pub max_queue: usize,
    pub rate: Option<Rate>,
    pub min_interval: Duration,
    pub rest_after_429: Option<Duration>,
    pub connect_timeout: Duration,
    pub timeout: Duration,
    pub idle_timeout: Duration,
    /// The largest body that is collected. In the `http` profile a larger one is streamed.
    pub max_response: u64,
    /// A body in either direction may be a stream, so a call has no longest duration.
    pub has_streams: bool,
}

/// Where the token goes in a request.
#[derive(Clone, Debug, PartialEq)]
pub enum Placement {
    Header { name: HeaderName, prefix: String },
    Parameter(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub count: i64,
    pub per: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RetrySettings {
    /// 408 and 500 are retried too, and not only 501 to 599.
    pub retries_server_errors: bool,
    pub max_retries: u32,
    pub extra_statuses: Vec<u16>,
    pub backoff: Duration,
    pub max_backoff: Duration,
    /// The longest a caller waits in the queue and between tries, all told.
    pub wait_budget: Duration,
    /// The longest it waits on rate limits, unavailability, extra statuses and other errors.
    pub wait_budgets: [Duration; 4],
    pub breaker: bool,
}

impl Profile {
    pub(super) fn read(reader: &mut Reader) -> Self {
        reader.or(
            "upstream.profile",
            choice(&[("marketdata", Self::MarketData), ("http", Self::Http)]),
            Self::MarketData,
        )
    }
}

impl UpstreamSettings {
    pub fn is_same_api(&self, other: &Self) -> bool {
        self.link.url == other.link.url && self.profile == other.profile
    }

    pub(super) fn read(reader: &mut Reader, profile: Profile) -> Option<Self> {
        let is_vendor = profile == Profile::MarketData;
        if !is_vendor && !reader.is_given("upstream.url") {
            reader.mistakes.push("upstream.url: is needed with the http profile".to_owned());
        }
        let token = reader.secret("upstream.token");
        let mut url: Url =
            reader.optional("upstream.url", values::url).or_else(|| VENDOR_URL.parse().ok())?;
        // The apps send the version themselves, and /user/ lies outside it.
        if let Some(root) = url.path().strip_suffix("/v1").filter(|_| is_vendor).map(str::to_owned)
        {
            url.set_path(&root);
        }
        for key in
            ["token_header", "token_scheme", "token_parameter", "key_headers", "key_parameters"]
                .map(|key| format!("upstream.{key}"))
        {
            if is_vendor && reader.is_given(&key) {
                reader.mistakes.push(format!("{key}: is for the http profile only"));
            }
        }
        let mut link = Link::to(url, Placement::read(reader));
        if !is_vendor {
            // A model can think for minutes, and an event stream can be quiet as long.
            (link.timeout, link.idle_timeout, link.max_response) = (secs(600), secs(300), 8 * MIB);
            link.has_streams = true;
        }
        link.read_limits(reader, "upstream");
        link.max_queue = reader.or("upstream.max_queue", number(0..=1_000_000), link.max_queue);
        link.connect_timeout = reader.or("upstream.connect_timeout", timeout, link.connect_timeout);
        link.idle_timeout = reader.or("upstream.idle_timeout", timeout, link.idle_timeout);
        link.max_response =
            reader.or("upstream.max_response", size, link.max_response).min(2048 * MIB);
        if token.is_some() && link.url.scheme() == "http" && !link.is_loopback() {
            reader.warnings.push(
                "upstream.url is plain HTTP, so the token crosses the network unencrypted"
                    .to_owned(),
            );
        }
        Some(Self {
            profile,
            token,
            verify_token: reader.or("upstream.verify_token", switch, true),
            advertise_zero: reader.or("upstream.advertise_zero", switch, false),
            key_headers: reader.list("upstream.key_headers", values::header_name),
            key_parameters: reader.list("upstream.key_parameters", values::word),
            link,
        })
    }
}

impl Placement {
    pub(super) fn header(name: HeaderName) -> Self {
        let prefix = if name == AUTHORIZATION { "Bearer " } else { "" };
        Self::Header { name, prefix: prefix.to_owned() }
    }

    fn read(reader: &mut Reader) -> Self {
        let name = reader.optional("upstream.token_header", values::header_name);
        let scheme = reader.optional("upstream.token_scheme", values::word);
        match (reader.optional("upstream.token_parameter", values::word), scheme) {
            (Some(parameter), scheme) => {
                if name.is_some() || scheme.is_some() {
                    reader.mistakes.push("upstream.token_parameter: the token goes in a parameter or in a header, not both".to_owned());
                }
                Self::Parameter(parameter)
            }
            (None, Some(scheme)) => Self::Header {
                name: name.unwrap_or(AUTHORIZATION),
                prefix: format!("{scheme} ").trim_start().to_owned(),
            },
            (None, None) => Self::header(name.unwrap_or(AUTHORIZATION)),
        }
    }
}

impl Link {
    pub(super) fn to(url: Url, placement: Placement) -> Self {
        Self {
            url,
            placement,
            ca_file: None,
            max_concurrent: 50,
            max_queue: 10_000,
            rate: None,
            min_interval: Duration::ZERO,
            rest_after_429: None,
            connect_timeout: secs(2),
            timeout: secs(99),
            idle_timeout: secs(30),
            max_response: 128 * MIB,
            has_streams: false,
        }
    }

    /// The settings that the primary and the providers have in common.
    pub(super) fn read_limits(&mut self, reader: &mut Reader, table: &str) {
        self.ca_file = reader.optional(&format!("{table}.ca_file"), values::path);
        self.max_concurrent =
            reader.or(&format!("{table}.max_concurrent"), number(1..=10_000), self.max_concurrent);
        self.rate = reader.optional(&format!("{table}.rate"), Rate::parse).or(self.rate);
        self.min_interval =
            reader.or(&format!("{table}.min_interval"), duration, self.min_interval);
        self.timeout = reader.or(&format!("{table}.timeout"), timeout, self.timeout);
    }

    pub fn is_loopback(&self) -> bool {
        match self.url.host() {
            Some(url::Host::Ipv4(address)) => address.is_loopback(),
            Some(url::Host::Ipv6(address)) => address.is_loopback(),
            Some(url::Host::Domain(name)) => name == "localhost",
            None => false,
        }
    }

    /// The URL with no trailing slash, ready for a path to follow.
    pub fn base(&self) -> &str {
        self.url.as_str().trim_end_matches('/')
    }
}

impl Rate {
    fn parse(text: &str) -> Parsed<Self> {
        let parsed = text.split_once('/').and_then(|(count, per)| {
            let per = per.trim();
            let per = timeout(per).or_else(|_| timeout(&format!("1{per}"))).ok()?;
            Some(Self { count: number(1..=1_000_000_000)(count.trim()).ok()?, per })
        });
        parsed.ok_or_else(|| {
            r#"must be a count over a time, such as "60/min" or "100/10s""#.to_owned()
        })
    }

    /// One replica's part.
    pub fn divided(self, replicas: u32) -> Self {
        match self.count / i64::from(replicas.max(1)) {
            0 => Self { count: self.count, per: self.per.saturating_mul(replicas) },
            count => Self { count, per: self.per },
        }
    }
}

impl RetrySettings {
    pub(super) fn read(reader: &mut Reader, profile: Profile) -> Self {
        let wait_budgets =
            ["rate_limit_wait", "unavailable_wait", "extra_status_wait", "error_wait"]
                .map(|key| reader.optional(&format!("retry.{key}"), duration));
        // A wait that was asked for by name must not be cut short by a default.
        let named =
            wait_budgets.iter().flatten().copied().fold(Duration::ZERO, Duration::saturating_add);
        let wait_budget = reader.or(
            "retry.wait_budget",
            timeout,
            if profile == Profile::Http { secs(55).max(named) } else { secs(55) },
        );
        Self {
            retries_server_errors: profile == Profile::Http,
            max_retries: reader.or("retry.max_retries", number(0..=100), 3),
            extra_statuses: reader.list("retry.extra_statuses", number(400..=599)),
            backoff: reader.or("retry.backoff", timeout, secs(1)),
            max_backoff: reader.or("retry.max_backoff", timeout, secs(30)),
            wait_budget,
            wait_budgets: wait_budgets.map(|named| named.unwrap_or(wait_budget)),
            breaker: reader.or("breaker.enabled", switch, true),
        }
    }
}
