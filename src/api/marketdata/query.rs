//! A request in canonical form, so that every spelling of it finds the same stored answer.
//!
//! The form is also the cache key: `{account} {path}?{sorted parameters}`. Things stored beside a
//! whole answer add `#{name}`. A request that is not fully understood keeps its exact URL.

use std::borrow::Cow;
use std::fmt::Write;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use smallvec::SmallVec;

use super::endpoint::{Endpoint, Route, is_symbol};
use crate::secret::fingerprint;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b',').remove(b'.').remove(b'-');

/// Marks the account part of a key that holds an exact URL.
const AS_IT_CAME: char = '!';

#[derive(Clone, Debug)]
pub struct Query {
    pub endpoint: Endpoint,
    pub understood: bool,
    key: String,
    path_at: usize,
    parameters_at: usize,
    /// Where in the key each parameter starts, has its `=`, and ends.
    spans: SmallVec<[[u32; 3]; 4]>,
}

type Parameters<'a> = SmallVec<[(Cow<'a, str>, Cow<'a, str>); 8]>;

impl Query {
    pub fn parse(account: &str, path: &str, query: &str, accept: &str) -> Self {
        let route = Route::of(path);
        let parameters = route.regular.then(|| canonical_parameters(&route, query)).flatten();
        let mut key = String::with_capacity(account.len() + path.len() + query.len() + 8);
        key.push_str(account);
        let format = parameters
            .iter()
            .flatten()
            .find(|(name, _)| name == "format")
            .map(|(_, value)| &**value);
        let keyed_on_accept = may_choose_format(accept, format);
        if keyed_on_accept {
            let _ = write!(key, "~{}", fingerprint(&[accept.as_bytes()]));
        }
        key.extend(parameters.is_none().then_some(AS_IT_CAME));
        key.push(' ');
        let path_at = key.len();
        match route.resolution.filter(|_| parameters.is_some()) {
            Some(resolution) => {
                write!(key, "/v1/{}/{resolution}/{}", route.endpoint.label(), route.subject)
                    .unwrap_or_default()
            }
            None => key.push_str(path),
        }
        if parameters.is_some() && !key.ends_with('/') {
            key.push('/');
        }
        key.push('?');
        let parameters_at = key.len();
        match &parameters {
            None => key.push_str(query),
            Some(parameters) => {
                let matters = |(name, value): &&(Cow<str>, Cow<str>)| {
                    keyed_on_accept || !is_default(route.endpoint, name, value)
                };
                for (name, value) in parameters.iter().filter(matters) {
                    key.extend([&**name, "=", &**value, "&"]);
                }
            }
        }
        Self::new(route.endpoint, parameters.is_some(), key, path_at, parameters_at)
    }

    fn new(
        endpoint: Endpoint,
        understood: bool,
        key: String,
        path_at: usize,
        parameters_at: usize,
    ) -> Self {
        let (mut spans, mut start) = (SmallVec::new(), parameters_at);
        for pair in key.as_bytes()[parameters_at..].split(|byte| *byte == b'&') {
            let (equals, end) = (pair.iter().position(|byte| *byte == b'='), start + pair.len());
            spans.extend(equals.map(|at| [start, start + at, end].map(|at| at as u32)));
            start = end + 1;
        }
        Self { endpoint, understood, key, path_at, parameters_at, spans }
    }

    /// The request that a key, or the key of something stored beside its answer, was made from.
    pub fn from_key(key: &str) -> Option<Self> {
        let key = key.split('#').next()?;
        let (path_at, parameters_at) = (key.find(' ')? + 1, key.find('?')? + 1);
        let endpoint = Route::of(key.get(path_at..parameters_at - 1)?).endpoint;
        let understood = !key[..path_at].contains(AS_IT_CAME);
        Some(Self::new(endpoint, understood, key.to_owned(), path_at, parameters_at))
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    /// The id of the account that it is for.
    pub fn account(&self) -> &str {
        self.key.split([' ', '~', AS_IT_CAME]).next().unwrap_or_default()
    }

    /// The key less these parameters: what a family of related requests has in common.
    pub fn key_without(&self, names: &[&str]) -> String {
        let mut key = String::with_capacity(self.key.len() + 2);
        key.push_str(&self.key[..self.parameters_at]);
        for (name, value) in self.parameters().filter(|(name, _)| !names.contains(name)) {
            key.extend([name, "=", value, "&"]);
        }
        key
    }

    /// Path and parameters, for a person to read.
    pub fn describe(&self) -> &str {
        self.key[self.path_at..].trim_end_matches(['?', '&'])
    }

    pub fn path(&self) -> &str {
        &self.key[self.path_at..self.parameters_at - 1]
    }

    pub fn route(&self) -> Route<'_> {
        Route::of(self.path())
    }

    /// As they came, if the request is not understood.
    pub fn raw_parameters(&self) -> &str {
        &self.key[self.parameters_at..]
    }

    /// Decoded if the request is understood, else as they came.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, &str)> {
        self.spans.iter().map(|span| {
            let [start, equals, end] = span.map(|at| at as usize);
            (&self.key[start..equals], &self.key[equals + 1..end])
        })
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.parameters().filter(|(known, _)| *known == name).last().map(|(_, value)| value)
    }

    pub fn has_any(&self, names: &[&str]) -> bool {
        self.parameters().any(|(name, _)| names.contains(&name))
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.get(name) == Some("true")
    }

    pub fn symbols(&self) -> impl Iterator<Item = &str> {
        self.get("symbols").into_iter().flat_map(|list| list.split(','))
    }

    pub fn modes(&self) -> impl Iterator<Item = &str> {
        ["mode", "feed"].into_iter().filter_map(|name| self.get(name))
    }

    pub fn is_cached_mode(&self) -> bool {
        self.modes().any(is_cached)
    }

    /// Whether the answer is every row that matches, billed by the row.
    pub fn is_plain(&self) -> bool {
        self.understood && !self.is_cached_mode() && !self.has_any(&["limit", "offset", "maxage"])
    }

    /// Errs towards yes, since this decides what a purge removes.
    pub fn mentions(&self, symbol: &str) -> bool {
        let route = self.route();
        let text = [route.subject, self.get("symbols").unwrap_or_default()].join(",");
        let text = percent_encoding::percent_decode_str(&text).decode_utf8_lossy();
        text.split([',', ' ', '+', '/'])
            .chain([route.underlying()])
            .any(|word| word.eq_ignore_ascii_case(symbol))
    }
}

/// The vendor's own cache, which bills by the call.
pub fn is_cached(mode: &str) -> bool {
    matches!(mode, "cached" | "cache" | "stale")
}

/// `target` with some parameters removed and others set. The rest stay as the caller wrote them.
pub fn rewrite(target: &str, remove: &[&str], set: &[(&str, String)]) -> String {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let kept = query.split('&').filter(|pair| {
        let name = form_urlencoded::parse(pair.as_bytes()).next().map(|(name, _)| name);
        name.is_some_and(|name| {
            let mut replaced = remove.iter().chain(set.iter().map(|(name, _)| name));
            !replaced.any(|replaced| replaced.eq_ignore_ascii_case(name.trim()))
        })
    });
    let added = set
        .iter()
        .map(|(name, value)| Cow::Owned(format!("{name}={}", utf8_percent_encode(value, ESCAPED))));
    format!("{path}?{}", added.chain(kept.map(Cow::Borrowed)).collect::<Vec<_>>().join("&"))
}

/// Sorted, and the last of each name. `None` if any is not understood.
fn canonical_parameters<'a>(route: &Route<'_>, query: &'a str) -> Option<Parameters<'a>> {
    let mut parameters = Parameters::new();
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        if !route.endpoint.takes(&name) || !is_known_value(&name, &value) {
            return None;
        }
        match parameters.binary_search_by(|(known, _)| known.cmp(&name)) {
            Ok(at) => parameters[at].1 = value,
            Err(at) => parameters.insert(at, (name, value)),
        }
    }
    let both_forms =
        !route.subject.is_empty() && parameters.iter().any(|(name, _)| name == "symbols");
    (!both_forms).then_some(parameters)
}

fn is_known_value(name: &str, value: &str) -> bool {
    match name {
        "symbols" => value.split(',').all(is_symbol),
        "format" => matches!(value, "json" | "csv"),
        "dateformat" => matches!(value, "unix" | "timestamp" | "spreadsheet"),
        "mode" | "feed" => matches!(
            value,
            "live" | "delayed" | "cached" | "cache" | "stale" | "eod" | "historical"
        ),
        "headers" | "human" | "extended" | "52week" | "candle" | "snapshot" | "adjustsplits"
        | "adjustdividends" | "weekly" | "monthly" | "quarterly" | "nonstandard" | "am" | "pm" => {
            matches!(value, "true" | "false")
        }
        _ => {
            !value.is_empty()
                && value.bytes().all(|byte| matches!(byte, b' '..=b'~') && !b"&#".contains(&byte))
        }
    }
}

fn is_default(endpoint: Endpoint, name: &str, value: &str) -> bool {
    match (name, value) {
        ("format", "json") | ("headers", "true") | ("human" | "52week" | "candle", "false") => true,
        ("extended", "true") => matches!(endpoint, Endpoint::Quotes | Endpoint::BulkQuotes),
        ("extended", "false") => endpoint == Endpoint::Candles,
        _ => false,
    }
}

/// Whether `Accept` alone selects a format is not documented, so any that might goes in the key.
fn may_choose_format(accept: &str, format: Option<&str>) -> bool {
    let names = |kind: &str| {
        accept.as_bytes().windows(kind.len()).any(|part| part.eq_ignore_ascii_case(kind.as_bytes()))
    };
    match format {
        _ if accept.is_empty() || accept == "*/*" => false,
        Some("csv") => !names("csv") && !names("*/*"),
        Some(_) => names("csv"),
        None => names("csv") || names("html") || !(names("json") || names("*/*")),
    }
}

#[cfg(test)]
pub(super) fn query(target: &str) -> Query {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    Query::parse("id", path, query, "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_request_share_a_key() {
        let one = query(
            "/v1/stocks/candles/daily/SPY?to=2026-01-09&format=json&from=x&from=2026%2D01-05",
        );
        assert_eq!(
            one.key(),
            query("/v1/stocks/candles/1d/SPY/?from=2026-01-05&to=2026-01-09").key()
        );
        assert_eq!(
            Query::from_key(&format!("{}#part", one.key())).unwrap().get("from"),
            Some("2026-01-05")
        );
    }

    #[test]
    fn what_is_not_understood_keeps_its_exact_url() {
        for target in [
            "/v1/stocks/quotes/SPY/?new=1",
            "/v1/stocks/quotes/SPY/?format=xml",
            "/v1/stocks/quotes/RY.TO/?",
            "/v1/stocks/quotes//?symbols=A",
            "/v1/stocks/quotes/?symbols=A,,B",
            "/v1/stocks/candles/D/SPY/?from=1%26to=2",
            "/v2/stocks/quotes/SPY/?",
        ] {
            assert_eq!(query(target).key(), format!("id! {target}"));
        }
    }

    #[test]
    fn accept_is_in_the_key_when_it_might_matter() {
        let key = |query, accept| Query::parse("id", "/v1/stocks/quotes/A/", query, accept).key;
        assert_eq!(key("", "application/json, text/plain, */*"), key("", ""));
        assert_ne!(key("", "text/csv"), key("", ""));
        assert_ne!(key("", "text/csv"), key("format=json", "text/csv"));
    }
}
