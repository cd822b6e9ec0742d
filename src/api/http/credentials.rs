//! Where a caller's own credential may be, and what keeps one caller's entries from another.

use std::borrow::Cow;

use http::header::{self, HeaderMap, HeaderName};

use crate::api::Credentials;
use crate::config::{self, Placement};
use crate::secret::fingerprint;
use crate::wire::take_parameter;

fn headers_of(upstream: &config::UpstreamSettings) -> impl Iterator<Item = &HeaderName> {
    static AUTHORIZATION: HeaderName = header::AUTHORIZATION;
    let own = if let Placement::Header { name, .. } = &upstream.link.placement {
        Some(name)
    } else {
        None
    };
    own.into_iter().chain([&AUTHORIZATION]).chain(&upstream.key_headers)
}

pub fn parameters_of(upstream: &config::UpstreamSettings) -> impl Iterator<Item = &String> {
    let own =
        if let Placement::Parameter(name) = &upstream.link.placement { Some(name) } else { None };
    own.into_iter().chain(&upstream.key_parameters)
}

/// A header that nobody configured may still be a key, and sharing across keys would be a leak.
fn may_be_personal(name: &str) -> bool {
    let is_per_request = name.contains("idempotency") || name.starts_with("sec-");
    !is_per_request
        && ["cookie", "key", "token", "auth", "secret", "session", "password"]
            .iter()
            .any(|word| name.contains(word))
}

/// Whether `target` has a parameter that nobody configured, and that may be a key all the same.
pub fn may_hold_a_secret(target: &str) -> bool {
    let query = target.split_once('?').unwrap_or_default().1;
    form_urlencoded::parse(query.as_bytes())
        .any(|(name, _)| may_be_personal(&name.to_ascii_lowercase()))
}

pub fn find(headers: &HeaderMap, query: &str, upstream: &config::UpstreamSettings) -> Credentials {
    let mut found = Credentials::default();
    let mut others = Vec::<Cow<'_, [u8]>>::new();
    let mut source = None;
    for name in headers_of(upstream).filter(|name| headers.get_all(*name).iter().count() == 1) {
        let Some(value) = headers.get(name).filter(|_| source.is_none()) else { continue };
        let value = String::from_utf8_lossy(value.as_bytes());
        let (scheme, token) = value.rsplit_once(' ').unwrap_or(("", &value));
        let is_plain = |scheme: &str| {
            scheme.is_empty()
                || ["bearer", "token"].iter().any(|plain| plain.eq_ignore_ascii_case(scheme.trim()))
        };
        source = Some(name);
        found.token = (!is_plain(token)).then(|| token.to_owned());
        others.extend((!is_plain(scheme)).then(|| scheme.as_bytes().to_vec().into()));
    }
    for name in parameters_of(upstream) {
        let (rest, Some(_)) =
            take_parameter(found.stripped_query.as_deref().unwrap_or(query), name)
        else {
            continue;
        };
        found.stripped_query = Some(rest.into_owned());
        // Servers differ on which of several values counts, so each one must.
        let pairs = form_urlencoded::parse(query.as_bytes());
        for (_, value) in pairs.filter(|(given, value)| given == name && !value.is_empty()) {
            match found.token {
                None => found.token = Some(value.into_owned()),
                Some(_) => others.push(format!("{name}={value}").into_bytes().into()),
            }
        }
    }
    let is_personal = |name: &HeaderName| {
        Some(name) != source
            && (may_be_personal(name.as_str()) || headers_of(upstream).any(|key| key == name))
    };
    let mut personal: Vec<_> = headers.iter().filter(|(name, _)| is_personal(name)).collect();
    personal.sort_by_key(|(name, _)| name.as_str());
    others.extend(
        personal
            .into_iter()
            .flat_map(|(name, value)| [name.as_str().as_bytes().into(), value.as_bytes().into()]),
    );
    if !others.is_empty() {
        found.others = fingerprint(&others.iter().map(AsRef::as_ref).collect::<Vec<_>>());
    }
    found
}

/// Takes out a consumer's key, or an empty credential, to make way for the daemon's token.
pub fn strip(headers: &mut HeaderMap, key: Option<&str>, upstream: &config::UpstreamSettings) {
    for name in headers_of(upstream) {
        let last_word = headers
            .get(name)
            .and_then(|value| value.to_str().ok())
            .map(|value| value.rsplit(' ').next().unwrap_or_default());
        if last_word.is_some_and(|word| {
            Some(word) == key
                || ["", "bearer", "token"].contains(&word.to_ascii_lowercase().as_str())
        }) {
            headers.remove(name);
        }
    }
}

/// The same for a query. Any other key parameter is the caller's own, and stays.
pub fn strip_query(query: &str, key: Option<&str>, upstream: &config::UpstreamSettings) -> String {
    let is_in_the_way = |pair: &str| {
        form_urlencoded::parse(pair.as_bytes()).any(|(name, value)| {
            matches!(&upstream.link.placement, Placement::Parameter(own) if *own == name)
                || (upstream.key_parameters.iter().any(|known| *known == name)
                    && (value.is_empty() || Some(&*value) == key))
        })
    };
    query.split('&').filter(|pair| !is_in_the_way(pair)).collect::<Vec<_>>().join("&")
}
