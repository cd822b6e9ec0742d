//! Whether a response may be stored, for how long it is fresh, and when it may be served stale
//! (RFC 9111, sections 3 and 4.2, and RFC 5861).

use std::time::Duration;

use http::StatusCode;
use http::header::{self, HeaderMap};

use crate::clock::Moment;
use crate::wire::{http_date, items, text};

/// RFC 9111, section 1.2.2.
const GREATEST_SECONDS: u64 = 1 << 31;

/// What is known of a request before its response.
#[derive(Clone, Copy, Debug)]
pub struct PolicyContext {
    /// The entry will be private to a credential, so `private` does not forbid storing it.
    pub has_credential: bool,
    /// A rule's lifetime, for a response that gives none.
    pub rule_max_age: Option<Duration>,
    pub longest_heuristic: Duration,
    /// `None` is "any".
    pub stale_if_error: Option<Duration>,
    /// A rule gave that bound, so it holds even for a response that is never fresh.
    pub is_stale_by_rule: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub sent: Moment,
    pub received: Moment,
    pub age_on_arrival: Duration,
    pub lifetime: Duration,
    /// The upstream itself gave the lifetime.
    pub is_explicit: bool,
    /// `must-revalidate` and its kin.
    pub never_stale: bool,
    pub while_revalidating: Duration,
    pub if_error: Duration,
}

/// What a request's `Cache-Control` asks of a stored response.
#[derive(Clone, Copy, Debug)]
pub struct Requirements {
    /// No response of this age or more will do.
    pub oldest: Duration,
    pub min_fresh: Duration,
    pub max_stale: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reuse {
    Fresh,
    /// Stale, and the request allows that.
    Tolerated,
    /// Stale, but to be served while it is checked in the background.
    ServeAndRevalidate,
    Revalidate,
}

struct Control<'a>(Vec<(&'a str, Option<&'a str>)>);

impl<'a> Control<'a> {
    fn of(headers: &'a HeaderMap) -> Self {
        let split = |item: &'a str| {
            item.split_once('=')
                .map_or((item, None), |(name, value)| (name, Some(value.trim_matches('"'))))
        };
        Self(items(headers, header::CACHE_CONTROL).map(split).collect())
    }

    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(known, _)| known.eq_ignore_ascii_case(name))
    }

    /// A value that cannot be read counts as 0, and of two the shorter holds.
    fn seconds(&self, name: &str) -> Option<Duration> {
        let values = self.0.iter().filter(|(known, _)| known.eq_ignore_ascii_case(name));
        values.map(|(_, value)| value.and_then(delta_seconds).unwrap_or_default()).min()
    }
}

fn delta_seconds(text: &str) -> Option<Duration> {
    let is_number = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then(|| {
        Duration::from_secs(text.parse().unwrap_or(GREATEST_SECONDS).min(GREATEST_SECONDS))
    })
}

impl Policy {
    /// For the response to a GET. `None` if it may not be stored, or could never be used again.
    pub fn of(
        status: StatusCode,
        headers: &HeaderMap,
        context: &PolicyContext,
        sent: Moment,
        received: Moment,
    ) -> Option<Self> {
        let (control, code) = (Control::of(headers), status.as_u16());
        let is_understood = status.canonical_reason().is_some();
        let is_forbidden =
            if control.has("must-understand") { !is_understood } else { control.has("no-store") };
        let is_anothers = control.has("private") && !context.has_credential;
        // A 429 must not be stored (RFC 6585), and the rest are not whole representations.
        if is_forbidden
            || is_anothers
            || matches!(code, ..200 | 206 | 304 | 412 | 416 | 429)
            || items(headers, header::VARY).any(|name| name == "*")
        {
            return None;
        }
        let date = http_date(text(headers, header::DATE)).unwrap_or(received);
        let expires = || {
            headers.contains_key(header::EXPIRES).then(|| {
                http_date(text(headers, header::EXPIRES))
                    .map_or(Duration::ZERO, |at| at.since(date))
            })
        };
        let explicit =
            control.seconds("s-maxage").or_else(|| control.seconds("max-age")).or_else(expires);
        let is_cacheable_by_default =
            matches!(code, 200 | 203 | 204 | 300 | 301 | 308 | 404 | 405 | 410 | 414 | 501)
                || control.has("public");
        if explicit.is_none() && !is_cacheable_by_default {
            return None;
        }
        let by_rule = context.rule_max_age.filter(|_| explicit.is_none() && status.is_success());
        let heuristic = || {
            http_date(text(headers, header::LAST_MODIFIED))
                .map(|modified| (date.since(modified) / 10).min(context.longest_heuristic))
        };
        let lifetime = explicit
            .or(by_rule)
            .or_else(heuristic)
            .filter(|_| !control.has("no-cache"))
            .unwrap_or_default();
        let never_stale = ["must-revalidate", "proxy-revalidate", "s-maxage", "no-cache"]
            .iter()
            .any(|name| control.has(name));
        let [while_revalidating, if_error] =
            ["stale-while-revalidate", "stale-if-error"].map(|name| control.seconds(name));
        let has_validator =
            headers.contains_key(header::ETAG) || headers.contains_key(header::LAST_MODIFIED);
        let is_stale_by_rule = context.is_stale_by_rule && status.is_success();
        let is_of_use_stale = is_stale_by_rule || while_revalidating.or(if_error).is_some();
        if lifetime.is_zero() && !has_validator && (never_stale || !is_of_use_stale) {
            return None;
        }
        // An `Age` that cannot be read might be any age.
        let stated_age = items(headers, header::AGE)
            .next()
            .map_or(Some(Duration::ZERO), delta_seconds)
            .unwrap_or(Duration::from_secs(GREATEST_SECONDS));
        // `Date` is rounded down to the second. A rule's lifetime counts on our clock alone.
        let apparent_age = if by_rule.is_some() || (is_stale_by_rule && explicit.is_none()) {
            Duration::ZERO
        } else {
            received.since(date + Duration::from_secs(1))
        };
        // An answer that was never to be reused unchecked is not served stale unless it says so.
        let by_default = if lifetime.is_zero() && !is_stale_by_rule {
            Duration::ZERO
        } else {
            context.stale_if_error.unwrap_or(Duration::MAX)
        };
        Some(Self {
            sent,
            received,
            age_on_arrival: apparent_age.max(stated_age + received.since(sent)),
            lifetime,
            is_explicit: explicit.is_some(),
            never_stale,
            while_revalidating: while_revalidating.unwrap_or_default(),
            if_error: if_error.unwrap_or(by_default),
        })
    }

    /// A clock that was set back leaves the age unknown.
    pub fn age(&self, now: Moment) -> Duration {
        if now < self.received {
            Duration::from_secs(GREATEST_SECONDS)
        } else {
            self.age_on_arrival + now.since(self.received)
        }
    }

    pub fn reuse(&self, now: Moment, requirements: &Requirements) -> Reuse {
        let age = self.age(now);
        let is_within =
            |extra: Duration| !self.never_stale && age < self.lifetime.saturating_add(extra);
        if age >= requirements.oldest {
            Reuse::Revalidate
        } else if age.saturating_add(requirements.min_fresh) < self.lifetime {
            Reuse::Fresh
        } else if requirements.max_stale.is_some_and(is_within) {
            Reuse::Tolerated
        } else if requirements.min_fresh.is_zero() && is_within(self.while_revalidating) {
            Reuse::ServeAndRevalidate
        } else {
            Reuse::Revalidate
        }
    }

    /// `asked` is the request's own `stale-if-error`.
    pub fn may_serve_on_error(
        &self,
        now: Moment,
        requirements: &Requirements,
        asked: Option<Duration>,
    ) -> bool {
        let age = self.age(now);
        !self.never_stale
            && age < requirements.oldest
            && age < self.lifetime.saturating_add(asked.unwrap_or(self.if_error))
    }
}
