//! Tokens and keys. They print as their last four characters at most, whoever formats them.

use std::borrow::Cow;
use std::fmt::{self, Write};

use secrecy::{ExposeSecret, SecretString};

#[derive(Clone)]
pub struct Secret(SecretString);

impl Secret {
    /// `None` unless `text` is printable ASCII with no spaces, as a header value must be.
    pub fn new(text: &str) -> Option<Self> {
        let printable = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
        printable.then(|| Self(text.into()))
    }

    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }

    /// Takes the same time wherever the first difference is.
    pub fn matches(&self, candidate: &str) -> bool {
        let (ours, theirs) = (self.expose().as_bytes(), candidate.as_bytes());
        ours.len() == theirs.len() && ours.iter().zip(theirs).fold(0, |d, (a, b)| d | (a ^ b)) == 0
    }

    /// Plain, URL-encoded and JSON-escaped.
    pub fn spellings(&self) -> Vec<String> {
        let plain = self.expose();
        let encoded = form_urlencoded::byte_serialize(plain.as_bytes()).collect();
        let escaped = plain.replace('\\', "\\\\").replace('"', "\\\"");
        let mut all = vec![plain.to_owned(), encoded, escaped.replace('/', "\\/"), escaped];
        all.dedup();
        all
    }

    /// `text` with this secret masked, in any of its spellings.
    pub fn scrub<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let mut text = Cow::Borrowed(text);
        for spelling in &self.spellings() {
            if text.contains(spelling) {
                text = Cow::Owned(text.replace(spelling, &self.to_string()));
            }
        }
        text
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.expose();
        out.write_str("****")?;
        let shown = if text.len() > 8 { text.len() - 4 } else { text.len() };
        // The mask ends up inside JSON strings and URLs, so it keeps only harmless characters.
        let harmless =
            |c: char| if c.is_ascii_alphanumeric() || "-_=".contains(c) { c } else { '*' };
        text.chars().skip(shown).map(harmless).try_for_each(|c| out.write_char(c))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

/// A stable name for `parts` that does not give them away: 128 bits of their SHA-256, in hex.
pub fn fingerprint(parts: &[&[u8]]) -> String {
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    for part in parts {
        digest.update(&(part.len() as u64).to_le_bytes());
        digest.update(part);
    }
    digest.finish().as_ref().iter().take(16).fold(String::with_capacity(32), |mut hex, byte| {
        let _ = write!(hex, "{byte:02x}");
        hex
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shows_four_characters_of_a_long_secret_and_none_of_a_short_one() {
        assert_eq!(Secret::new("123456789").unwrap().to_string(), "****6789");
        assert_eq!(format!("{:?}", Secret::new("12345678").unwrap()), "****");
    }

    #[test]
    fn scrubs_every_spelling() {
        let secret = Secret::new("ab/cd+efgh=").unwrap();
        let text = r"ab/cd+efgh= ab%2Fcd%2Befgh%3D ab\/cd+efgh=";
        assert_eq!(secret.scrub(text), "****fgh= ****fgh= ****fgh=");
    }
}
