//! The `[consumers.NAME]` tables.

use std::collections::BTreeMap;
use std::time::Duration;

use super::reader::Reader;
use super::values::{self, Parsed, number};
use crate::secret::Secret;

pub const NAME_RULE: &str = "1 to 64 letters, digits, dots, dashes or underscores";

/// Configured and self-named consumers together. Each one is a few metric series.
pub const MAX_CONSUMERS: usize = 256;

#[derive(Clone, Debug)]
pub struct ConsumerSettings {
    pub key: Option<Secret>,
    pub priority: u32,
    pub budget: Option<Amount>,
    pub reserve: Option<Amount>,
    pub max_request_cost: Option<i64>,
    pub max_age: Option<Duration>,
    pub pace: bool,
}

impl Default for ConsumerSettings {
    fn default() -> Self {
        Self {
            key: None,
            priority: 1,
            budget: None,
            reserve: None,
            max_request_cost: None,
            max_age: None,
            pace: false,
        }
    }
}

/// A part of the account's credits in each window.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Credits(i64),
    Percent(f64),
}

impl Amount {
    /// A percentage means nothing until the account's limit is known.
    pub fn of(self, limit: Option<i64>) -> Option<i64> {
        match self {
            Self::Credits(credits) => Some(credits),
            Self::Percent(percent) => Some((limit? as f64 * percent / 100.0) as i64),
        }
    }

    fn parse(text: &str) -> Parsed<Self> {
        let amount = match text.strip_suffix('%') {
            Some(percent) => {
                percent.trim().parse().ok().filter(|p| (0.0..=100.0).contains(p)).map(Self::Percent)
            }
            None => number(0..=1_000_000_000_000)(text).ok().map(Self::Credits),
        };
        amount.ok_or_else(|| {
            r#"must be a number of credits, or a percentage such as "25%""#.to_owned()
        })
    }
}

pub fn is_valid_name(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=64).contains(&name.len()) && name.bytes().all(allowed)
}

pub(super) fn read(
    reader: &mut Reader,
    token: Option<&Secret>,
) -> BTreeMap<String, ConsumerSettings> {
    let mut consumers = BTreeMap::<String, ConsumerSettings>::new();
    for name in reader.tables("consumers") {
        let key = |field: &str| format!("consumers.{name}.{field}");
        let consumer = ConsumerSettings {
            key: reader.secret(&key("key")),
            priority: reader.or(&key("priority"), number(1..=1000), 1),
            budget: reader.optional(&key("budget"), Amount::parse),
            reserve: reader.optional(&key("reserve"), Amount::parse),
            max_request_cost: reader.optional(&key("max_request_cost"), number(0..=1_000_000_000)),
            max_age: reader.optional(&key("max_age"), values::duration),
            pace: reader.or(&key("pace"), values::switch, false),
        };
        let mut refuse =
            |why: &str| reader.mistakes.push(format!("consumers.{}: {why}", name.escape_debug()));
        if !is_valid_name(&name) {
            refuse(&format!("a name is {NAME_RULE}"));
        } else if name.contains('.') {
            refuse("a configured name has no dot; put the settings right under [consumers.NAME]");
        }
        if let Some(own) = &consumer.key {
            let mut others = consumers.values().filter_map(|other| other.key.as_ref()).chain(token);
            if others.any(|other| other.matches(own.expose())) {
                refuse("its key must differ from the token and from every other consumer's key");
            }
        }
        consumers.insert(name, consumer);
    }
    if consumers.len() > MAX_CONSUMERS {
        reader.mistakes.push(format!("consumers: at most {MAX_CONSUMERS} may be configured"));
    }
    let percent = |consumer: &ConsumerSettings| match consumer.reserve {
        Some(Amount::Percent(percent)) => percent,
        _ => 0.0,
    };
    if consumers.values().map(percent).sum::<f64>() > 100.0 {
        reader.mistakes.push("consumers: the reserves add up to more than 100%".to_owned());
    }
    consumers
}
