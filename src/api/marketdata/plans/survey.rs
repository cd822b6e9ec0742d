//! Chooses a copy of each part of a list or a series, and joins the chosen copies into a response.

use std::ops::Range;
use std::sync::Arc;

use http::StatusCode;

use crate::api::marketdata::assemble::assemble;
use crate::api::marketdata::freshness::{Freshness, FreshnessSet};
use crate::api::marketdata::parts::Parts;
use crate::api::marketdata::request::MarketRequest;
use crate::api::marketdata::segment::{Part, Proof, Segment, push_rows};
use crate::api::marketdata::table::common_layout;
use crate::api::marketdata::view::View;
use crate::api::{Entry, Found, Headers, PlanState, StoredResponse};
use crate::clock::Moment;

/// The copy of a part that will be served.
pub struct Chosen<'a> {
    pub part: Part<'a>,
    /// For this request. A part that it only joined the fetch of may prove less.
    pub proof: Proof,
}

/// What is stored of one part, however old.
pub fn stored_part<'a>(found: &'a [Found], (key, day): (usize, i32)) -> Option<Part<'a>> {
    found[key].entry.as_ref()?.segment()?.part(day)
}

/// For each part, the newest copy that this request fetched, joined, or found acceptable.
pub fn choose<'a>(
    parts: &Parts,
    state: &'a PlanState,
    accepts_stored: impl Fn(&Freshness) -> bool,
    accepts_joined: impl Fn(&Freshness) -> bool,
) -> Vec<Option<Chosen<'a>>> {
    let mut received = foldhash::HashMap::<&str, Vec<(&Entry, bool)>>::default();
    for response in &state.received {
        for write in &response.fetched.writes {
            received.entry(&write.key).or_default().push((&write.entry, response.is_own));
        }
    }
    let by_key = Vec::from_iter(
        parts.keys.iter().map(|key| received.get(&**key).map_or(&[][..], |writes| writes)),
    );
    let choose_one = |&(key, day): &(usize, i32)| {
        let fetched = by_key[key].iter().filter_map(|(entry, is_own)| {
            let part = entry.segment()?.part(day)?;
            let proof = if *is_own {
                part.span.proof
            } else {
                proof_for_a_joiner(&part).filter(|_| accepts_joined(&part.span.freshness))?
            };
            Some(Chosen { part, proof })
        });
        let stored = stored_part(&state.found, (key, day)).filter(|part| {
            part.span.proof == Proof::Proven && accepts_stored(&part.span.freshness)
        });
        fetched
            .chain(stored.map(|part| Chosen { part, proof: Proof::Proven }))
            .max_by_key(|chosen| chosen.part.span.version)
    };
    parts.places.iter().map(choose_one).collect()
}

/// A part at the edge of another request's response may be in the middle of this one's answer.
fn proof_for_a_joiner(part: &Part<'_>) -> Option<Proof> {
    match part.span.proof {
        Proof::Unproven { looks_cut: true, .. } => None,
        Proof::Unproven { .. } if part.rows.is_empty() => Some(Proof::Doubted),
        proof => Some(proof),
    }
}

/// The row of nulls that may stand for an unknown symbol in a list does not count.
pub fn row_count(parts: &Parts, part: &Part<'_>) -> usize {
    let has_values = || {
        part.segment.expand().is_some_and(|row| {
            (0..row.layout.names.len())
                .filter(|column| row.value(*column, 0).is_some())
                .nth(1)
                .is_some()
        })
    };
    if parts.is_list() && !has_values() { 0 } else { part.rows.len() }
}

/// The chosen rows, ready to be joined on another thread.
pub struct Assembly {
    runs: Vec<(Arc<Segment>, Range<usize>)>,
    status: StatusCode,
    freshness: FreshnessSet,
}

pub enum Misfit {
    /// The upstream's columns have changed since some of the rows were stored.
    MixedLayouts,
    /// The rows lack a column that was asked for, or its place is not known.
    NotShowable,
}

impl Assembly {
    /// `None` if there is no data.
    pub fn of(
        request: &MarketRequest,
        parts: &Parts,
        chosen: &[Chosen<'_>],
        now: Moment,
    ) -> Option<Self> {
        let all = || chosen.iter().map(|chosen| &chosen.part);
        let newest =
            all().filter(|part| row_count(parts, part) > 0).max_by_key(|part| part.span.version)?;
        let mut runs = Vec::<(Arc<Segment>, Range<usize>)>::new();
        for part in all().filter(|part| !part.rows.is_empty()) {
            match runs.last_mut() {
                Some((segment, run))
                    if Arc::ptr_eq(segment, part.segment) && run.end == part.rows.start =>
                {
                    run.end = part.rows.end
                }
                _ => runs.push((part.segment.clone(), part.rows.clone())),
            }
        }
        Some(Self {
            runs,
            status: StatusCode::from_u16(newest.span.status).ok()?,
            freshness: parts.freshness(all().map(|part| part.span), now, &request.api.calendar),
        })
    }

    pub fn bytes(&self) -> usize {
        self.runs.iter().map(|(segment, _)| segment.weight()).sum()
    }

    pub fn join(
        self,
        request: &MarketRequest,
        view: &View,
        headers: Option<&Headers>,
    ) -> Result<Arc<StoredResponse>, Misfit> {
        let by_segment = self.runs.chunk_by(|(one, _), (other, _)| Arc::ptr_eq(one, other));
        let expanded =
            Vec::from_iter(by_segment.filter_map(|runs| Some((runs[0].0.expand()?, runs))));
        let mut rows = Vec::new();
        for (table, runs) in &expanded {
            runs.iter().for_each(|(_, run)| push_rows(&mut rows, (table, run.clone())));
        }
        common_layout(&rows).ok_or(Misfit::MixedLayouts)?;
        assemble(&request.query, view, &rows, self.status, headers, self.freshness)
            .ok_or(Misfit::NotShowable)
    }
}
