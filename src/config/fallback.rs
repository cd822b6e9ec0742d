//! The `[fallback]` tables. No provider is used until it is listed, since it learns the symbols.

use std::time::Duration;

use http::header::{AUTHORIZATION, HeaderName};

use super::reader::Reader;
use super::values::{self, choice};
use super::{Link, MIB, Placement, Profile, Rate, secs};
use crate::secret::Secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Vendor {
    Alpaca,
    Finnhub,
    Yahoo,
    Polygon,
}

const VENDORS: &[(&str, Vendor)] = &[
    ("alpaca", Vendor::Alpaca),
    ("finnhub", Vendor::Finnhub),
    ("yahoo", Vendor::Yahoo),
    ("polygon", Vendor::Polygon),
];

#[derive(Clone, Debug)]
pub struct FallbackSettings {
    pub providers: Vec<ProviderSettings>,
    pub name_max_age: Duration,
}

#[derive(Clone, Debug)]
pub struct ProviderSettings {
    pub vendor: Vendor,
    pub link: Link,
    pub key: Option<Secret>,
    /// These two are Alpaca's alone.
    pub secret: Option<Secret>,
    pub feed: &'static str,
}

impl Vendor {
    pub fn name(self) -> &'static str {
        VENDORS[self as usize].0
    }

    /// Its free plan's limits. Alpaca's interval spreads the rate, so that no row waits out a window.
    fn link(self) -> Option<Link> {
        let (url, header, a_minute, interval_millis) = match self {
            Self::Alpaca => (
                "https://data.alpaca.markets",
                HeaderName::from_static("apca-api-key-id"),
                200,
                305,
            ),
            Self::Finnhub => {
                ("https://finnhub.io", HeaderName::from_static("x-finnhub-token"), 60, 40)
            }
            Self::Yahoo => ("https://query2.finance.yahoo.com", AUTHORIZATION, 60, 1000),
            Self::Polygon => ("https://api.massive.com", AUTHORIZATION, 5, 0),
        };
        Some(Link {
            max_concurrent: 8,
            max_queue: 200,
            rate: Some(Rate { count: a_minute, per: secs(60) }),
            min_interval: Duration::from_millis(interval_millis),
            rest_after_429: Some(secs(60)),
            timeout: secs(10),
            max_response: 4 * MIB,
            ..Link::to(url.parse().ok()?, Placement::header(header))
        })
    }
}

impl FallbackSettings {
    pub(super) fn read(reader: &mut Reader, profile: Profile) -> Self {
        let listed = reader.list("fallback.providers", choice(VENDORS));
        if !listed.is_empty() && profile != Profile::MarketData {
            reader.mistakes.push(
                "fallback.providers: providers are for the marketdata profile only".to_owned(),
            );
        }
        let mut providers: Vec<_> = VENDORS
            .iter()
            .filter_map(|(_, vendor)| {
                ProviderSettings::read(reader, *vendor, listed.contains(vendor))
            })
            .collect();
        providers
            .sort_by_key(|provider| listed.iter().position(|vendor| *vendor == provider.vendor));
        Self {
            providers,
            name_max_age: reader.or("fallback.name_max_age", values::duration, secs(86_400)),
        }
    }
}

impl ProviderSettings {
    fn read(reader: &mut Reader, vendor: Vendor, is_listed: bool) -> Option<Self> {
        let (table, mut link) = (format!("fallback.{}", vendor.name()), vendor.link()?);
        link.url = reader.or(&format!("{table}.url"), values::url, link.url);
        link.read_limits(reader, &table);
        let mut credential = |field: &str, variable: &str| {
            let (key, mistakes) = (format!("{table}.{field}"), reader.mistakes.len());
            // The variable may be set for another program, and then is not ours to judge.
            if !is_listed {
                [key.clone(), format!("{key}_file")].iter().for_each(|key| reader.ignore(key));
                return None;
            }
            let secret = reader.secret(&key);
            if secret.is_none() && reader.mistakes.len() == mistakes {
                reader.mistakes.push(format!(
                    "{key}: is needed, since the provider is listed; set it or {variable}"
                ));
            }
            secret
        };
        let (key, secret) = match vendor {
            Vendor::Alpaca => {
                (credential("key", "ALPACA_API_KEY"), credential("secret", "ALPACA_SECRET_KEY"))
            }
            Vendor::Finnhub => (credential("key", "FINNHUB_API_KEY"), None),
            Vendor::Polygon => (credential("key", "POLYGON_API_KEY"), None),
            Vendor::Yahoo => (None, None),
        };
        let feeds = choice(&[("iex", "iex"), ("delayed_sip", "delayed_sip"), ("sip", "sip")]);
        let feed = if vendor == Vendor::Alpaca {
            reader.or("fallback.alpaca.feed", feeds, "iex")
        } else {
            ""
        };
        is_listed.then_some(Self { vendor, link, key, secret, feed })
    }
}
