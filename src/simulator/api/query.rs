//! Query parameters, read as the vendor reads them: the last of a repeated name wins, a name it
//! does not know is ignored, and a value it cannot read is a 400.

use std::borrow::Cow;
use std::str::FromStr;

use super::{OrRefusal, Refusal};

pub struct QueryString<'a>(Vec<(Cow<'a, str>, Cow<'a, str>)>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Live,
    Delayed,
    Cached,
    Historical,
}

impl<'a> QueryString<'a> {
    pub fn parse(query: &'a str) -> Self {
        Self(form_urlencoded::parse(query.as_bytes()).collect())
    }

    /// An empty value counts as absent.
    pub fn text(&self, name: &str) -> Option<&str> {
        let (_, value) = self.0.iter().rfind(|(key, _)| key == name)?;
        Some(value.as_ref()).filter(|value| !value.is_empty())
    }

    pub fn is(&self, name: &str, word: &str) -> bool {
        self.text(name).is_some_and(|value| value.eq_ignore_ascii_case(word))
    }

    pub fn read<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> OrRefusal<Option<T>> {
        self.text(name).map(|text| parse(text).ok_or_else(|| Refusal::invalid(name))).transpose()
    }

    pub fn number<T: FromStr>(&self, name: &str) -> OrRefusal<Option<T>> {
        self.read(name, |text| text.parse().ok())
    }

    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> OrRefusal<Option<T>> {
        self.read(name, |text| {
            choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|choice| choice.1)
        })
    }

    pub fn flag(&self, name: &str) -> OrRefusal<Option<bool>> {
        self.choice(name, &[("true", true), ("1", true), ("false", false), ("0", false)])
    }

    pub fn mode(&self) -> OrRefusal<Mode> {
        let modes = [
            ("live", Mode::Live),
            ("delayed", Mode::Delayed),
            ("cached", Mode::Cached),
            ("cache", Mode::Cached),
            ("stale", Mode::Cached),
            ("eod", Mode::Historical),
            ("historical", Mode::Historical),
        ];
        Ok(self.choice("mode", &modes)?.or(self.choice("feed", &modes)?).unwrap_or(Mode::Live))
    }

    /// In seconds, from `300`, `5min`, `1h` and the like.
    pub fn max_age(&self) -> OrRefusal<Option<i64>> {
        self.read("maxage", |text| {
            let (count, unit) = split_count(text);
            let seconds = match unit.trim().chars().next() {
                None | Some('s') => 1,
                Some('m') => 60,
                Some('h') => 3600,
                Some('d') => 86_400,
                Some(_) => return None,
            };
            count.parse::<i64>().ok()?.checked_mul(seconds)
        })
    }
}

/// The leading digits, and the rest.
pub fn split_count(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}
