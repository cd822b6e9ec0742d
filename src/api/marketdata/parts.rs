//! Requests whose answer is a sequence of independent parts: a list by symbol, or candles by day.
//! Only the parts that are missing need to be fetched.

use std::ops::Range;
use std::sync::Arc;

use super::calendar::Calendar;
use super::candles::Series;
use super::class::DataClass;
use super::dates::day_number;
use super::freshness::{Freshness, FreshnessSet};
use super::lists::List;
use super::period::Period;
use super::query::Query;
use super::segment::{LIST_ROW, Proof, Segment, SegmentBuilder, Span};
use super::table::Table;
use crate::api::Days;
use crate::clock::Moment;
use crate::version::Version;

#[derive(Debug)]
pub struct Parts {
    /// The cache keys of the segments, in the answer's order.
    pub keys: Vec<Arc<str>>,
    /// For each part, the index of its key and its day.
    pub places: Vec<(usize, i32)>,
    /// What each key starts with.
    family: String,
    kind: PartsKind,
}

#[derive(Debug)]
enum PartsKind {
    List(List),
    Series(Series),
}

/// Where one part stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Have {
        rows: usize,
    },
    /// Another request is fetching it.
    Coming,
    Missing,
    Doubted,
}

/// One call that fetches some of the parts.
#[derive(Clone, Debug, PartialEq)]
pub struct PartsRequest {
    pub parts: Vec<usize>,
    /// The parameters that ask for just those.
    pub set: Vec<(&'static str, String)>,

    /// It only asks whether doubted parts are really empty.
    pub is_probe: bool,
}

#[derive(Clone, Copy)]
pub struct PartsResponse<'a> {
    /// `None` for a no-data response.
    pub table: Option<&'a Table>,
    pub status: u16,
    pub sent: Moment,
    pub version: Version,
    /// What was stored for a part, fresh or not.
    pub before: &'a dyn Fn(usize) -> Option<StoredPart>,
}

pub struct StoredPart {
    pub span: Span,
    pub rows: Option<Table>,
}

/// What a response proves of one part.
pub struct NewPart {
    pub freshness: Freshness,
    pub proof: Proof,
    /// In the response's table.
    pub rows: Range<usize>,
}

impl PartsResponse<'_> {
    /// The span that was stored for `part`, if it had these same rows.
    pub fn same_as_before(&self, part: usize, rows: &Range<usize>) -> Option<Span> {
        let before = (self.before)(part)?;
        let rows = self.table.filter(|_| !rows.is_empty()).map(|table| table.extract(rows.clone()));
        (before.rows == rows).then_some(before.span)
    }

    pub fn extend_if_unchanged(
        &self,
        freshness: Freshness,
        part: usize,
        rows: &Range<usize>,
    ) -> Freshness {
        let before = freshness.can_grow().then(|| self.same_as_before(part, rows)).flatten();
        before.map_or(freshness, |before| freshness.unchanged_since(&before.freshness))
    }
}

impl PartsKind {
    fn replaced(&self) -> &'static [&'static str] {
        match self {
            Self::List(_) => &["symbols", "columns", "headers"],
            Self::Series(_) => &["from", "to", "date", "columns", "headers"],
        }
    }
}

impl Parts {
    pub fn of(query: &Query, now: Moment, calendar: &Calendar) -> Option<Self> {
        let kind = List::of(query)
            .map(PartsKind::List)
            .or_else(|| Series::of(query, now, calendar).map(PartsKind::Series))?;
        let family = query.key_without(kind.replaced()) + "#";
        let (mut keys, mut places) = (Vec::new(), Vec::new());
        match &kind {
            PartsKind::List(list) => {
                keys.extend(
                    list.symbols.iter().map(|symbol| Arc::from([&*family, symbol].concat())),
                );
                places.extend((0..keys.len()).map(|key| (key, LIST_ROW)));
            }
            PartsKind::Series(series) => {
                let (resolution, mut period) = (query.route().resolution?, None::<Period>);
                for day in &series.days {
                    if period.is_none_or(|period| period.last < *day) {
                        keys.push(
                            format!(
                                "{family}{}",
                                period.insert(Period::containing(*day, resolution))
                            )
                            .into(),
                        );
                    }
                    places.push((keys.len() - 1, day_number(*day)));
                }
            }
        }
        Some(Self { keys, places, family, kind })
    }

    pub fn family(&self) -> &str {
        &self.family
    }

    pub fn is_list(&self) -> bool {
        matches!(self.kind, PartsKind::List(_))
    }

    /// The parameters that each [`PartsRequest`] sets or drops.
    pub fn replaced(&self) -> &'static [&'static str] {
        self.kind.replaced()
    }

    /// The keys that `request` fills.
    pub fn keys_of(&self, request: &PartsRequest) -> Vec<Arc<str>> {
        let mut indexes = Vec::from_iter(request.parts.iter().map(|part| self.places[*part].0));
        indexes.dedup();
        indexes.into_iter().map(|index| self.keys[index].clone()).collect()
    }

    /// `None` for a list.
    pub fn days_of(&self, request: &PartsRequest) -> Option<Days> {
        let [first, last] =
            [request.parts.first()?, request.parts.last()?].map(|part| self.places[*part].1);
        (!self.is_list()).then_some(Days { first, last })
    }

    /// The calls that fetch what is missing.
    pub fn requests(&self, slots: &[Slot], long_answers_are_whole: bool) -> Vec<PartsRequest> {
        // With no rows in hand the answer may be empty, and only the whole request gets that answer.
        let has_nothing =
            slots.iter().all(|slot| matches!(slot, Slot::Missing | Slot::Have { rows: 0 }));
        let everything = (has_nothing && slots.contains(&Slot::Missing))
            .then(|| vec![Slot::Missing; slots.len()]);
        let slots = everything.as_deref().unwrap_or(slots);
        match &self.kind {
            PartsKind::List(list) => list.request(slots).into_iter().collect(),
            PartsKind::Series(series) => series.requests(slots, long_answers_are_whole),
        }
    }

    /// The segments that a response yields, each with its key. A period's history and its live days
    /// are apart, since only the first go to the disk. `None` if it is not what was asked for.
    pub fn split(
        &self,
        query: &Query,
        request: &PartsRequest,
        response: PartsResponse<'_>,
        calendar: &Calendar,
    ) -> Option<Vec<(Arc<str>, Segment)>> {
        let named = match &self.kind {
            PartsKind::List(list) => {
                response.table.and_then(|table| list.name_lone_row(query, request, table))
            }
            PartsKind::Series(_) => None,
        };
        let response = PartsResponse { table: named.as_ref().or(response.table), ..response };
        let new_parts = match &self.kind {
            PartsKind::List(list) => list.split(query, request, &response, calendar),
            PartsKind::Series(series) => series.split(query, request, &response, calendar),
        }?;
        let parts = Vec::from_iter(request.parts.iter().copied().zip(new_parts));
        let segment_of =
            |(part, new): &(usize, NewPart)| (self.places[*part].0, new.freshness.is_live());
        let build = |parts: &[(usize, NewPart)]| {
            let mut builder = SegmentBuilder::default();
            for (part, NewPart { freshness, proof, rows }) in parts {
                let (key, first) = self.places[*part];
                // The closed days up to the next part go with this one, so that spans stay few.
                let last = self
                    .places
                    .get(part + 1)
                    .filter(|(next, _)| *next == key)
                    .map_or(first, |(_, day)| day - 1);
                let (days, version, status) =
                    (Days { first, last }, response.version, response.status);
                builder.push(
                    Span { days, version, freshness: *freshness, status, proof: *proof },
                    response.table.map(|table| (table, rows.clone())),
                );
            }
            Some((self.keys[self.places[parts.first()?.0].0].clone(), builder.build()?))
        };
        parts.chunk_by(|one, other| segment_of(one) == segment_of(other)).map(build).collect()
    }

    /// How long an answer made of these spans at `now` holds.
    pub fn freshness<'a>(
        &self,
        spans: impl Iterator<Item = &'a Span>,
        now: Moment,
        calendar: &Calendar,
    ) -> FreshnessSet {
        // A window that reaches today gains a day at midnight, whatever its parts say.
        let grows = matches!(&self.kind, PartsKind::Series(series) if series.open_ended);
        spans
            .map(|span| span.freshness)
            .chain(grows.then(|| Freshness::new(DataClass::Reference, now, calendar)))
            .collect()
    }
}
