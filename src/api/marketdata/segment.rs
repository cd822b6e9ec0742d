//! A segment: one symbol's row of a list, or one period of a series.
//!
//! A period is filled by many fetches, so each run of days has its own version and freshness. A
//! list's row is a segment with one such run.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::freshness::Freshness;
use super::table::{CompactTable, Rows, Table};
use super::window::ROW_CAP;
use crate::api::{Days, Entry, Value};
use crate::version::Version;

/// The day under which a list's row is kept.
pub const LIST_ROW: i32 = 0;

#[derive(Debug)]
pub struct Segment {
    /// In order. A day in none of them is unknown, and one in a span but with no rows is empty.
    pub spans: Vec<Span>,
    /// Each day that has rows, and the number of rows up to its end.
    pub row_ends: Vec<(i32, u32)>,
    pub table: Option<CompactTable>,
}

/// Consecutive days of which one response proved the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub days: Days,
    pub version: Version,
    pub freshness: Freshness,
    /// The status of that response.
    pub status: u16,
    pub proof: Proof,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    Proven,
    /// At the edge of a response of this many rows, which may have been cut. It serves only the
    /// requests that waited for it.
    Unproven {
        answer_rows: usize,
        looks_cut: bool,
    },
    /// Missing from the edge of a response that other rows would continue. It serves nobody.
    Doubted,
}

/// One day of a segment, or a list's row.
#[derive(Clone)]
pub struct Part<'a> {
    pub segment: &'a Arc<Segment>,
    pub span: &'a Span,
    pub rows: Range<usize>,
}

#[derive(Default)]
pub struct SegmentBuilder<'a> {
    spans: Vec<Span>,
    row_ends: Vec<(i32, u32)>,
    runs: Vec<Rows<'a>>,
}

impl Segment {
    pub fn part(self: &Arc<Self>, day: i32) -> Option<Part<'_>> {
        let span = self.spans.get(self.spans.partition_point(|span| span.days.last < day))?;
        let end_of = |index: usize| self.row_ends[index].1 as usize;
        let rows = match self.row_ends.binary_search_by_key(&day, |(day, _)| *day) {
            Ok(index) => index.checked_sub(1).map_or(0, end_of)..end_of(index),
            Err(_) => 0..0,
        };
        span.days.contains(day).then_some(Part { segment: self, span, rows })
    }

    pub fn days(&self) -> Days {
        let ends = self.spans.first().zip(self.spans.last());
        ends.map(|(first, last)| Days { first: first.days.first, last: last.days.last })
            .unwrap_or_default()
    }

    pub fn expand(&self) -> Option<Cow<'_, Table>> {
        self.table.as_ref().map(CompactTable::expand)
    }

    /// For each day, whichever of the two has the higher version. `None` if that is always `newer`,
    /// or if their rows do not fit together.
    pub fn merge(newer: &Arc<Self>, older: &Arc<Self>) -> Option<Self> {
        let (one, other) = (newer.days(), older.days());
        let winner = |day| {
            let both = [older, newer].into_iter().filter_map(|segment| segment.part(day));
            Some((day, both.max_by_key(|part| (!part.says_nothing(), part.span.version))?))
        };
        let winners = Vec::from_iter(
            (one.first.min(other.first)..=one.last.max(other.last)).filter_map(winner),
        );
        if winners.iter().all(|(_, part)| Arc::ptr_eq(part.segment, newer)) {
            return None;
        }
        let (new_rows, old_rows, mut merged) =
            (newer.expand(), older.expand(), SegmentBuilder::default());
        for (day, part) in winners {
            let table = if Arc::ptr_eq(part.segment, newer) { &new_rows } else { &old_rows };
            merged.push(
                Span { days: Days::one(day), ..*part.span },
                table.as_deref().map(|table| (table, part.rows)),
            );
        }
        merged.build()
    }

    pub fn into_entry(self) -> Entry {
        Entry::new(Value::Segment(Arc::new(self)), Version::default())
    }

    pub fn weight(&self) -> usize {
        size_of_val(&self.spans[..])
            + size_of_val(&self.row_ends[..])
            + self.table.as_ref().map_or(0, CompactTable::bytes)
    }
}

impl Part<'_> {
    /// It is empty only because its response was probably cut short, so it corrects no older copy.
    fn says_nothing(&self) -> bool {
        self.rows.is_empty()
            && matches!(
                self.span.proof,
                Proof::Doubted | Proof::Unproven { answer_rows: ROW_CAP, .. }
            )
    }
}

impl<'a> SegmentBuilder<'a> {
    /// Spans must come in order. `rows` are those of the span's first day.
    pub fn push(&mut self, span: Span, rows: Option<Rows<'a>>) {
        match self.spans.last_mut() {
            Some(last)
                if last.days.last + 1 == span.days.first
                    && (Span { days: span.days, ..*last }) == span =>
            {
                last.days.last = span.days.last;
            }
            _ => self.spans.push(span),
        }
        let Some((table, rows)) = rows.filter(|(_, rows)| !rows.is_empty()) else { return };
        let before = self.row_ends.last().map_or(0, |(_, end)| *end);
        self.row_ends.push((span.days.first, before + rows.len() as u32));
        push_rows(&mut self.runs, (table, rows));
    }

    /// `None` if the rows are not all laid out alike.
    pub fn build(mut self) -> Option<Segment> {
        let table = if self.runs.is_empty() {
            None
        } else {
            Some(CompactTable::new(Table::concat(&self.runs)?))
        };
        self.spans.shrink_to_fit();
        self.row_ends.shrink_to_fit();
        Some(Segment { spans: self.spans, row_ends: self.row_ends, table })
    }
}

/// Extends the last run if these rows follow it in the same table.
pub fn push_rows<'a>(runs: &mut Vec<Rows<'a>>, (table, rows): Rows<'a>) {
    match runs.last_mut() {
        Some((last, run)) if std::ptr::eq(*last, table) && run.end == rows.start => {
            run.end = rows.end
        }
        _ => runs.push((table, rows)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::calendar::Calendar;
    use super::super::class::DataClass;
    use super::*;
    use crate::clock::Moment;

    /// Each day has that many rows, and each row names its version and its day.
    fn write(version: u64, first: i32, rows_by_day: &[usize]) -> Entry {
        let days = Vec::from_iter((first..).zip(rows_by_day));
        let lines: String =
            days.iter().map(|(day, rows)| format!("{version},{day}\n").repeat(**rows)).collect();
        let (table, mut builder, mut end) = (
            Table::decode("text/csv", format!("v,d\n{lines}").as_bytes()),
            SegmentBuilder::default(),
            0,
        );
        let freshness = Freshness::new(DataClass::History, Moment(0), &Calendar::default());
        for (day, rows) in days {
            end += rows;
            let span = Span {
                days: Days::one(day),
                version: Version(version),
                freshness,
                status: 200,
                proof: Proof::Proven,
            };
            builder.push(span, table.as_ref().map(|table| (table, end - rows..end)));
        }
        builder.build().unwrap().into_entry()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(12), failure_persistence: None, ..Default::default() })]

        #[test]
        fn in_any_order_of_writes_each_day_has_its_newest_rows(
            writes in prop::collection::vec((0..15i32, prop::collection::vec(0..3usize, 1..8)), 1..8)
                .prop_map(|all| Vec::from_iter((1u64..).zip(all)))
                .prop_shuffle()
        ) {
            let entries = writes.iter().map(|(version, (first, rows))| write(*version, *first, rows));
            let merged = entries.reduce(|stored, next| stored.merged_with(&next)).unwrap();
            let (segment, table) = (merged.segment().unwrap(), merged.segment().unwrap().expand());
            for day in 0..25 {
                let covering = writes.iter().filter_map(|(version, (first, rows))| Some((*version, *rows.get(usize::try_from(day - first).ok()?)?)));
                let expected = covering.max().map(|(version, rows)| vec![format!("{version},{day}"); rows]);
                let line = |row| table.as_ref().map(|table| format!("{},{}", table.cell(0, row), table.cell(1, row))).unwrap();
                prop_assert_eq!(segment.part(day).map(|part| Vec::from_iter(part.rows.map(line))), expected);
            }
        }
    }
}
