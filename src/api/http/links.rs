//! URLs in an answer's headers. Those that point at the upstream are pointed at the daemon, so that
//! a client that follows them stays within the shared budget.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use url::Url;

use super::credentials::parameters_of;
use crate::config;
use crate::wire::take_parameter;

pub const HEADERS: [HeaderName; 3] = [header::LINK, header::LOCATION, header::CONTENT_LOCATION];

/// The path and query under which the daemon knows `reference`, if it is the upstream's.
pub fn local_target(
    reference: &str,
    from: &str,
    upstream: &config::UpstreamSettings,
) -> Option<String> {
    let base = upstream.link.base();
    let url = Url::parse(&[base, from].concat()).ok()?.join(reference).ok()?;
    let target = url.as_str().strip_prefix(base).filter(|target| target.starts_with('/'))?;
    let (target, fragment) = target.split_at(target.find('#').unwrap_or(target.len()));
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    // The token in it may be the daemon's, and a caller's own is the caller's to add.
    let query = parameters_of(upstream)
        .fold(query.to_owned(), |query, name| take_parameter(&query, name).0.into_owned());
    Some([path, if query.is_empty() { "" } else { "?" }, &query, fragment].concat())
}

/// Where the caller found the daemon.
pub struct PublicBase<'a> {
    pub host: &'a str,
    /// `/as/NAME`, or empty.
    pub prefix: &'a str,
    /// The caller's own credential, if it came as a query parameter, to be put back in.
    pub credential: &'a str,
}

pub fn redirect(
    headers: &mut HeaderMap,
    from: &str,
    base: &PublicBase<'_>,
    upstream: &config::UpstreamSettings,
) {
    let moved = |reference: &str| {
        let is_absolute = reference.starts_with("//") || reference.contains("://");
        // A reference that is relative to the path already leads to the daemon.
        let target = local_target(reference, from, upstream).filter(|_| {
            is_absolute || reference.starts_with('/') || parameters_of(upstream).next().is_some()
        })?;
        let origin = if is_absolute { format!("http://{}", base.host) } else { String::new() };
        let (target, fragment) = target.split_at(target.find('#').unwrap_or(target.len()));
        let joint = if base.credential.is_empty() {
            ""
        } else if target.contains('?') {
            "&"
        } else {
            "?"
        };
        Some([&origin, base.prefix, target, joint, base.credential, fragment].concat())
    };
    for name in HEADERS {
        let header::Entry::Occupied(mut lines) = headers.entry(&name) else { continue };
        for line in lines.iter_mut() {
            let Ok(text) = line.to_str() else { continue };
            let rewritten = if name == header::LINK {
                Some(each_in_brackets(text, moved))
            } else {
                moved(text)
            };
            if let Some(Ok(rewritten)) = rewritten.map(HeaderValue::try_from) {
                *line = rewritten;
            }
        }
    }
}

fn each_in_brackets(mut rest: &str, change: impl Fn(&str) -> Option<String>) -> String {
    let mut out = String::new();
    while let Some((before, reference, after)) = rest
        .split_once('<')
        .and_then(|(before, on)| on.split_once('>').map(|(inside, after)| (before, inside, after)))
    {
        out.extend([before, "<", change(reference).as_deref().unwrap_or(reference), ">"]);
        rest = after;
    }
    out + rest
}
