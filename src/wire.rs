//! HTTP rules that both sides of the proxy follow: headers, queries and content coding.

use std::borrow::Cow;
use std::io::{self, Read, Write};
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};

use crate::clock::Moment;

pub fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

pub fn http_date(text: Option<&str>) -> Option<Moment> {
    httpdate::parse_http_date(text?).ok().map(Moment::from)
}

/// The library panics on a time outside the years 1970 to 9999.
pub fn date_text(at: Moment) -> String {
    const LAST_SECOND: i64 = 253_402_300_799;
    let seconds = at.seconds().clamp(0, LAST_SECOND).unsigned_abs();
    httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(seconds))
}

/// The items of a comma-separated header, over all of its lines.
pub fn items(headers: &HeaderMap, name: impl header::AsHeaderName) -> impl Iterator<Item = &str> {
    let lines = headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(split_unquoted).map(str::trim).filter(|item| !item.is_empty())
}

fn split_unquoted(line: &str) -> impl Iterator<Item = &str> {
    let (mut quoted, mut escaped) = (false, false);
    line.split(move |c| {
        quoted ^= c == '"' && !escaped;
        escaped = quoted && c == '\\' && !escaped;
        c == ',' && !quoted
    })
}

/// A received value is a slice of the connection's buffer, and would keep all of that alive.
pub fn copy_of(value: &HeaderValue) -> Option<HeaderValue> {
    HeaderValue::from_bytes(value.as_bytes()).ok()
}

pub fn copy_all(headers: &HeaderMap) -> HeaderMap {
    let mut copy = HeaderMap::with_capacity(headers.len());
    for (name, value) in headers {
        copy_of(value).map(|value| copy.append(name, value));
    }
    copy
}

/// The query less every `name` parameter, and the value of the last one.
pub fn take_parameter<'a>(query: &'a str, name: &str) -> (Cow<'a, str>, Option<Cow<'a, str>>) {
    let decode = |pair: &'a str| form_urlencoded::parse(pair.as_bytes()).next();
    let is_wanted = |pair: &&'a str| {
        pair.split('=').next().and_then(decode).is_some_and(|(found, _)| found == name)
    };
    let Some(last) = query.rsplit('&').find(is_wanted) else { return (query.into(), None) };
    let rest = query.split('&').filter(|pair| !is_wanted(pair)).collect::<Vec<_>>().join("&");
    (rest.into(), decode(last).map(|(_, value)| value))
}

/// RFC 9110, section 7.6.1.
pub fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let named: Vec<HeaderName> =
        items(headers, header::CONNECTION).filter_map(|name| name.parse().ok()).collect();
    let fixed = [
        header::CONNECTION,
        header::PROXY_AUTHENTICATE,
        header::PROXY_AUTHORIZATION,
        header::TE,
        header::TRAILER,
        header::TRANSFER_ENCODING,
        header::UPGRADE,
        const { HeaderName::from_static("http2-settings") },
        const { HeaderName::from_static("keep-alive") },
        const { HeaderName::from_static("proxy-authentication-info") },
        const { HeaderName::from_static("proxy-connection") },
    ];
    for name in fixed.iter().chain(&named) {
        headers.remove(name);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gzip {
    Refused,
    Accepted,
    /// The caller takes gzip and has ruled out a plain body.
    Required,
}

impl Gzip {
    pub fn wanted_by(headers: &HeaderMap) -> Self {
        let (mut gzip, mut plain, mut any) = (None, None, None);
        for item in items(headers, header::ACCEPT_ENCODING) {
            let (coding, weight) = item.split_once(';').unwrap_or((item, ""));
            let refused =
                weight.split_once('=').is_some_and(|(_, q)| q.trim().parse() == Ok(0.0_f32));
            let is = |name: &str| coding.trim_end().eq_ignore_ascii_case(name);
            if is("gzip") || is("x-gzip") {
                gzip = Some(!refused);
            } else if is("identity") {
                plain = Some(!refused);
            } else if is("*") {
                any = Some(!refused);
            }
        }
        match (gzip.or(any), plain.or(any)) {
            (Some(true), Some(false)) => Self::Required,
            (Some(true), _) => Self::Accepted,
            _ => Self::Refused,
        }
    }
}

pub fn gzip(plain: &[u8]) -> io::Result<Bytes> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(plain)?;
    encoder.finish().map(Bytes::from)
}

/// The size that a gzip body's trailer claims. It is a hint: the sender may lie.
pub fn claimed_plain_size(compressed: &[u8]) -> usize {
    compressed.last_chunk().map_or(0, |size| u32::from_le_bytes(*size) as usize)
}

/// Stops one byte past `limit`, so that a small body cannot decompress into all of memory.
pub fn gunzip(compressed: &[u8], limit: u64) -> io::Result<Bytes> {
    const BEST_RATIO: usize = 1032;
    let likely = claimed_plain_size(compressed)
        .min(compressed.len().saturating_mul(BEST_RATIO))
        .min(limit as usize);
    let mut plain = Vec::with_capacity(likely);
    flate2::bufread::MultiGzDecoder::new(compressed).take(limit + 1).read_to_end(&mut plain)?;
    Ok(plain.into_boxed_slice().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_every_token_out_of_a_query() {
        assert_eq!(
            take_parameter("token=a&x=token&%74oken=b%3D&y", "token"),
            ("x=token&y".into(), Some("b=".into()))
        );
    }

    #[test]
    fn reads_accept_encoding() {
        for (value, wanted) in [
            ("", Gzip::Refused),
            ("br", Gzip::Refused),
            ("gzip;q=0", Gzip::Refused),
            ("*, gzip; q=0.000", Gzip::Refused),
            ("deflate, GZIP;q=0.5", Gzip::Accepted),
            ("*", Gzip::Accepted),
            ("gzip, identity;q=0", Gzip::Required),
            ("gzip, *;q=0", Gzip::Required),
        ] {
            let headers = HeaderMap::from_iter([(header::ACCEPT_ENCODING, value.parse().unwrap())]);
            assert_eq!(Gzip::wanted_by(&headers), wanted, "{value}");
        }
    }
}
