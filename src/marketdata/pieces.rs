//! Requests whose answer is a row of independent pieces: a list by symbol, or candles by day.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::calendar::Calendar;
use super::candles::Series;
use super::freshness::{Stamp, Stamps, Tolerance};
use super::lists::List;
use super::nature::Nature;
use super::query::Query;
use super::table::Table;
use super::view::View;
use crate::clock::Moment;

/// One symbol's row, or one day's bars.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Piece {
    pub stamp: Stamp,
    /// The status of the answer it came in.
    pub status: u16,
    /// `None` if the upstream has nothing for it.
    pub rows: Option<Table>,
    pub proof: Proof,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Proof {
    Proven,
    /// At the edge of an answer of this many rows, which may have been cut. It serves only the
    /// requests that waited for it.
    Unproven {
        answer_rows: usize,
        looks_cut: bool,
    },
    /// Missing from the edge of an answer that other rows would continue. It serves nobody.
    Doubted,
}

impl Piece {
    /// The row of nulls that may stand for an unknown symbol does not count.
    pub fn row_count(&self) -> usize {
        let has_values = |table: &&Table| {
            (0..table.layout.names.len())
                .filter(|column| table.value(*column, 0).is_some())
                .nth(1)
                .is_some()
        };
        self.rows.as_ref().filter(has_values).map_or(0, Table::rows)
    }

    /// This piece for a request that shared its fetch, in whose answer it may not be at the edge.
    pub fn for_a_joiner(self: &Arc<Self>) -> Option<Arc<Self>> {
        match (self.proof, &self.rows) {
            (Proof::Unproven { looks_cut: true, .. }, _) => None,
            (Proof::Unproven { .. }, None) => {
                Some(Arc::new(Self { proof: Proof::Doubted, ..Self::clone(self) }))
            }
            _ => Some(self.clone()),
        }
    }

    pub fn is_fresh(&self, now: Moment, tolerance: &Tolerance) -> bool {
        self.proof == Proof::Proven && self.stamp.is_fresh(now, tolerance)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Have {
        rows: usize,
    },
    /// Another request is buying it.
    Coming,
    Missing,
    Doubted,
}

/// One call that buys some of the pieces.
#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    pub parts: Vec<usize>,
    pub set: Vec<(&'static str, String)>,
    pub estimate: i64,
    /// It only asks whether doubted pieces are really empty.
    pub is_probe: bool,
}

/// What an order brought.
pub struct Delivery<'a> {
    /// `None` for a no-data answer.
    pub table: Option<&'a Table>,
    pub status: u16,
    pub sent: Moment,
    /// What was stored for each of the plan's pieces, fresh or not.
    pub before: &'a dyn Fn(usize) -> Option<Arc<Piece>>,
}

#[derive(Debug)]
pub struct Plan {
    pub view: View,
    /// The cache key of each piece, in the answer's order.
    pub keys: Vec<String>,
    /// What the key of each piece starts with.
    family: String,
    kind: Kind,
}

#[derive(Debug)]
enum Kind {
    List(List),
    Series(Series),
}

impl Kind {
    fn replaced(&self) -> &'static [&'static str] {
        match self {
            Self::List(_) => &["symbols", "columns", "headers"],
            Self::Series(_) => &["from", "to", "date", "columns", "headers"],
        }
    }
}

impl Plan {
    pub fn of(query: &Query, view: &View, now: Moment, calendar: &Calendar) -> Option<Self> {
        let kind = List::of(query)
            .map(Kind::List)
            .or_else(|| Series::of(query, now, calendar).map(Kind::Series))?;
        let family = query.key_without(kind.replaced()) + "#";
        let keys = match &kind {
            Kind::List(list) => {
                list.symbols.iter().map(|symbol| [&*family, symbol].concat()).collect()
            }
            Kind::Series(series) => series
                .days
                .iter()
                .map(|day| {
                    [
                        &*family,
                        itoa::Buffer::new().format(
                            i32::from(day.year()) * 10_000
                                + i32::from(day.month()) * 100
                                + i32::from(day.day()),
                        ),
                    ]
                    .concat()
                })
                .collect(),
        };
        Some(Self { view: view.clone(), keys, family, kind })
    }

    pub fn family(&self) -> &str {
        &self.family
    }

    pub fn is_list(&self) -> bool {
        matches!(self.kind, Kind::List(_))
    }

    /// The parameters that each order sets or drops.
    pub fn replaced(&self) -> &'static [&'static str] {
        self.kind.replaced()
    }

    /// `long_answers_are_whole` is true once the upstream has sent more rows than its documented cap.
    pub fn orders(&self, slots: &[Slot], long_answers_are_whole: bool) -> Vec<Order> {
        // With no rows in hand the answer may be empty, and only the whole request gets that answer.
        let has_nothing =
            slots.iter().all(|slot| matches!(slot, Slot::Missing | Slot::Have { rows: 0 }));
        let everything = (has_nothing && slots.contains(&Slot::Missing))
            .then(|| vec![Slot::Missing; slots.len()]);
        let slots = everything.as_deref().unwrap_or(slots);
        match &self.kind {
            Kind::List(list) => list.order(slots).into_iter().collect(),
            Kind::Series(series) => series.orders(slots, long_answers_are_whole),
        }
    }

    /// A piece for each part of the order, or `None` if the answer is not what was asked for.
    pub fn split(
        &self,
        query: &Query,
        order: &Order,
        delivery: &Delivery<'_>,
        calendar: &Calendar,
    ) -> Option<Vec<Piece>> {
        match &self.kind {
            Kind::List(list) => list.split(query, order, delivery, calendar),
            Kind::Series(series) => series.split(query, order, delivery, calendar),
        }
    }

    /// How long an answer made of these pieces at `now` holds.
    pub fn stamps<'a>(
        &self,
        pieces: impl Iterator<Item = &'a Piece>,
        now: Moment,
        calendar: &Calendar,
    ) -> Stamps {
        // A window that reaches today gains a day at midnight, whatever its pieces say.
        let grows = matches!(&self.kind, Kind::Series(series) if series.open_ended);
        pieces
            .map(|piece| piece.stamp)
            .chain(grows.then(|| Stamp::new(Nature::Reference, now, calendar)))
            .collect()
    }
}
