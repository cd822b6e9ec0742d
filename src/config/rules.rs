//! The `[rules.NAME]` tables: lifetimes and costs by path, for APIs whose responses do not state them.

use std::time::Duration;

use super::Profile;
use super::reader::Reader;
use super::values::{self, number};

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// The segments that a path must begin with. `*` is any one.
    pub segments: Vec<String>,
    pub max_age: Option<Duration>,
    /// The inner `None` is "any".
    pub stale_if_error: Option<Option<Duration>>,
    pub cost: i64,
    /// PUT and DELETE may be sent again.
    pub is_idempotent: bool,
}

impl Rule {
    /// `rules` has the most specific first.
    pub fn for_path<'a>(rules: &'a [Self], path: &str) -> Option<&'a Self> {
        rules.iter().find(|rule| {
            let mut segments = path.split('/').skip(1);
            rule.segments.iter().all(|wanted| {
                segments.next().is_some_and(|segment| wanted == "*" || wanted == segment)
            })
        })
    }
}

pub(super) fn read(reader: &mut Reader, profile: Profile) -> Vec<Rule> {
    let segments = |path: &str| {
        let segments: Vec<String> =
            path.split('/').filter(|segment| !segment.is_empty()).map(str::to_owned).collect();
        let is_plain = path.starts_with('/')
            && !path.contains('?')
            && segments.iter().all(|segment| segment == "*" || !segment.contains('*'));
        is_plain.then_some(segments).ok_or_else(|| r#"must be the start of a path, in which * is one whole segment, such as "/repos/*/*/issues""#.to_owned())
    };
    let mut rules = Vec::new();
    for name in reader.tables("rules") {
        let key = |field: &str| format!("rules.{name}.{field}");
        if profile != Profile::Http {
            reader.mistakes.push(format!(
                "rules.{}: rules are for the http profile only",
                name.escape_debug()
            ));
        } else if !reader.is_given(&key("path")) {
            reader.mistakes.push(format!("rules.{}: needs a path", name.escape_debug()));
        }
        rules.push(Rule {
            segments: reader.or(&key("path"), segments, Vec::new()),
            max_age: reader.optional(&key("max_age"), values::duration),
            stale_if_error: reader.optional(&key("stale_if_error"), values::stale_bound),
            cost: reader.or(&key("cost"), number(0..=1_000_000_000), 1),
            is_idempotent: reader.or(&key("idempotent"), values::switch, false),
        });
    }
    rules.sort_by_key(|rule| {
        std::cmp::Reverse((
            rule.segments.len(),
            rule.segments.iter().filter(|segment| *segment != "*").count(),
        ))
    });
    rules
}
