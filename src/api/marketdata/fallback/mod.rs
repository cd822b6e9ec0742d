//! Other providers of stock prices, for when the primary has none to give. What they say is kept
//! here, apart from the cache, and so never becomes the primary's history.

mod names;
mod provider;
mod quote;
pub mod rows;
mod vendors;
mod watched;

use std::sync::Arc;
use std::time::Duration;

pub use self::names::Company;
use self::names::{NameSlot, REMEMBERED_NAMES};
pub use self::provider::Provider;
pub use self::quote::Quote;
use crate::api::marketdata::calendar::{Calendar, EXTENDED_OPEN, OPEN};
use crate::api::marketdata::dates::add_days;
use crate::api::marketdata::hours::last_close;
use crate::budget::consumers::Lane;
use crate::clock::{Clock, Moment};
use crate::config::{ApiSettings, Vendor};
use crate::upstream::{ClientError, Common};

const CLOSING_AUCTION: Duration = Duration::from_secs(60);

pub struct Fallback {
    pub providers: Vec<Arc<Provider>>,
    names: moka::sync::Cache<String, Arc<NameSlot>>,
    name_max_age: Duration,
    pub clock: Clock,
}

pub struct Want<'a> {
    pub extended: bool,
    /// Whether a price fetched at this time is too new to ask for again.
    pub is_fresh: &'a (dyn Fn(Moment) -> bool + Sync),
    /// How long to wait for each provider.
    pub patience: Duration,
    /// Whether a past day's close could be served at all.
    pub takes_closes: bool,
    pub lane: &'a Lane,
    pub calendar: &'a Calendar,
}

/// One provider's price for one symbol.
#[derive(Clone, Debug)]
pub struct Offer {
    pub source: &'static str,
    pub quote: Quote,
    /// When its age counts from: our fetch, or for a past session's price its own time.
    pub as_of: Moment,
    pub is_past: bool,
    /// It was fetched after the close of the session that it is from.
    pub is_after_close: bool,
}

impl Fallback {
    pub fn new(config: &ApiSettings, common: &Common) -> Result<Self, ClientError> {
        let providers = config
            .fallback
            .providers
            .iter()
            .map(|settings| Provider::new(settings.clone(), &config.retry, common.clone()));
        Ok(Self {
            providers: providers.collect::<Result<_, _>>()?,
            names: moka::sync::Cache::new(REMEMBERED_NAMES),
            name_max_age: config.fallback.name_max_age,
            clock: common.clock.clone(),
        })
    }

    /// In the configured order, but for those that have been failing.
    fn ranked(&self) -> Vec<&Arc<Provider>> {
        let mut ranked: Vec<_> = self.providers.iter().collect();
        ranked.sort_by_cached_key(|provider| provider.is_demoted());
        ranked
    }

    /// Asks each provider in turn for the symbols that none before it had a current price for.
    pub async fn refresh(&self, symbols: &[&String], want: &Want<'_>) {
        let is_covered = |symbol: &str| {
            self.offers(symbol, want).any(|offer| !offer.is_past && (want.is_fresh)(offer.as_of))
        };
        for provider in self.ranked() {
            let wanted: Vec<&String> =
                symbols.iter().copied().filter(|symbol| !is_covered(symbol)).collect();
            if !wanted.is_empty()
                && (want.takes_closes || provider.settings.vendor != Vendor::Polygon)
            {
                provider.refresh(&wanted, want).await;
            }
        }
    }

    /// Whatever the providers have last said of `symbol`, however long ago.
    pub fn offers<'a>(
        &'a self,
        symbol: &'a str,
        want: &'a Want<'_>,
    ) -> impl Iterator<Item = Offer> + 'a {
        self.providers.iter().filter_map(move |provider| {
            let (quote, sent) = provider.last_answer(symbol, want.extended)?.quote.clone()?;
            let is_past = is_past(provider.settings.vendor, &quote, sent, want);
            Some(Offer {
                source: provider.upstream.name,
                as_of: if is_past { quote.updated } else { sent },
                is_after_close: last_close(sent, want.calendar).is_some_and(|close| {
                    close.new_york().date() == quote.updated.new_york().date()
                }),
                quote,
                is_past,
            })
        })
    }

    /// Whether a provider has said that it does not know `symbol`, and none has ever priced it.
    pub fn is_unknown(&self, symbol: &str, extended: bool) -> bool {
        let answers =
            self.providers.iter().filter_map(|provider| provider.last_answer(symbol, extended));
        answers.map(|last_answer| last_answer.quote.is_none()).min().unwrap_or(false)
    }

    pub fn forget(&self) {
        self.names.invalidate_all();
        self.providers.iter().for_each(|provider| provider.forget());
    }
}

/// Whether the market has traded on since the session that `quote` is from.
fn is_past(vendor: Vendor, quote: &Quote, sent: Moment, want: &Want<'_>) -> bool {
    match vendor {
        Vendor::Polygon => true,
        // Outside regular hours it repeats the close, whose own time may be just after the bell.
        Vendor::Finnhub
            if want.extended
                && last_close(sent, want.calendar)
                    .is_some_and(|close| quote.updated < close + CLOSING_AUCTION) =>
        {
            true
        }
        _ => quote.updated < latest_open(sent, want),
    }
}

/// The start of the latest session that has begun.
fn latest_open(now: Moment, want: &Want<'_>) -> Moment {
    let minute = if want.extended { EXTENDED_OPEN } else { OPEN };
    let days = want.calendar.days_before(add_days(now.new_york().date(), 1));
    days.map(|day| Moment::at_minute(day, minute)).find(|open| *open <= now).unwrap_or_default()
}
