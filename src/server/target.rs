//! Takes a request's path and query apart: who it says it is from, and where it is going.

use std::borrow::Cow;

use http::StatusCode;
use percent_encoding::percent_decode_str;

use crate::config::consumers::{NAME_RULE, is_valid_name};
use crate::problem::Problem;

#[derive(Debug, PartialEq)]
pub struct Target<'a> {
    /// From `/as/NAME/`, in lower case.
    pub consumer: Option<Cow<'a, str>>,
    pub path: &'a str,
}

impl<'a> Target<'a> {
    pub fn parse(path: &'a str) -> Result<Self, Problem> {
        if has_dot_segment(path) {
            return Err(Problem::request(
                StatusCode::BAD_REQUEST,
                "a path may not have . or .. segments; ask for the resolved path",
            ));
        }
        let path = one_slash(path);
        let Some(named) = path.strip_prefix("/as/") else {
            return Ok(Self { consumer: None, path });
        };
        let (name, rest) = named.split_at(named.find('/').unwrap_or(named.len()));
        if !is_valid_name(name) {
            return Err(Problem::request(
                StatusCode::BAD_REQUEST,
                format!("the name after /as/ must be {NAME_RULE}"),
            ));
        }
        let name = if name.contains(char::is_uppercase) {
            name.to_ascii_lowercase().into()
        } else {
            name.into()
        };
        Ok(Self { consumer: Some(name), path: if rest.is_empty() { "/" } else { one_slash(rest) } })
    }
}

/// An SDK that adds its own slash to a base URL that ends in one sends two.
fn one_slash(mut path: &str) -> &str {
    while path.starts_with("//") {
        path = &path[1..];
    }
    path
}

/// In any spelling that the HTTP client or some server might resolve.
fn has_dot_segment(path: &str) -> bool {
    const MOST_ENCODINGS: usize = 4;
    if memchr::memchr2(b'.', b'%', path.as_bytes()).is_none() {
        return false;
    }
    let decoded = (0..MOST_ENCODINGS).fold(path.to_owned(), |path, _| {
        percent_decode_str(&path).decode_utf8_lossy().into_owned()
    });
    decoded
        .split(['/', '\\'])
        .any(|segment| matches!(segment.split(';').next().map(str::trim), Some("." | "..")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_consumer_and_the_path() {
        let parse = |path| {
            Target::parse(path).map(|target| (target.consumer.map(String::from), target.path)).ok()
        };
        assert_eq!(parse("//as/Note-book//v1/a//b"), Some((Some("note-book".into()), "/v1/a//b")));
        assert_eq!(parse("/v1/stocks/quotes/BRK.B/"), Some((None, "/v1/stocks/quotes/BRK.B/")));
        for refused in [
            "/as//v1/",
            "/as/a%20b/v1/",
            "/v1/../user/",
            "/v1/%2e%2E/",
            "/v1/.%252e/x",
            "/v1/a%5c..%5cb",
            "/v1/..;x/",
            "/v1/.",
        ] {
            assert_eq!(parse(refused), None, "{refused}");
        }
    }
}
