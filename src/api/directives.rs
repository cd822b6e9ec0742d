//! A request's `Cache-Control` (RFC 9111, section 5.2.1).

use std::time::Duration;

use http::header::{self, HeaderMap};

use crate::wire;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Directives {
    pub no_cache: bool,
    pub no_store: bool,
    pub only_if_cached: bool,
    pub max_age: Option<Duration>,
    pub max_stale: Option<Duration>,
    pub min_fresh: Option<Duration>,
    pub stale_if_error: Option<Duration>,
}

impl Directives {
    pub fn of(headers: &HeaderMap) -> Self {
        let mut directives = Self::default();
        for item in wire::items(headers, header::CACHE_CONTROL) {
            let (name, value) =
                item.split_once('=').map_or((item, None), |(name, value)| (name, Some(value)));
            let seconds = value
                .and_then(|value| value.trim().trim_matches('"').parse().ok())
                .map(Duration::from_secs);
            match name.trim_end().to_ascii_lowercase().as_str() {
                "no-cache" => directives.no_cache = true,
                "no-store" => directives.no_store = true,
                "only-if-cached" => directives.only_if_cached = true,
                // An age that cannot be read is taken at its strictest.
                "max-age" => directives.max_age = Some(seconds.unwrap_or_default()),
                "max-stale" => {
                    directives.max_stale =
                        if value.is_none() { Some(Duration::MAX) } else { seconds }
                }
                "min-fresh" => directives.min_fresh = seconds,
                "stale-if-error" => directives.stale_if_error = seconds,
                _ => {}
            }
        }
        directives
    }

    /// No stored answer of this age or more will do.
    pub fn age_limit(&self) -> Duration {
        if self.no_cache || self.no_store {
            Duration::ZERO
        } else {
            self.max_age.unwrap_or(Duration::MAX)
        }
    }
}
