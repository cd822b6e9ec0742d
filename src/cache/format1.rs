//! Stored format 1, which is only ever read, to be migrated.
//!
//! It had a row for each day of a series, under `{family}#YYYYMMDD`, and no versions. Only Market
//! Data entries were written to the disk.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jiff::civil::Date;
use serde::Deserialize;

use super::format::{self, DecayRecord, ProofRecord, TableRecord};
use crate::api::marketdata::calendar::Calendar;
use crate::api::marketdata::dates::day_number;
use crate::api::marketdata::freshness::{Decay, Freshness, TtlClass};
use crate::api::marketdata::period::Period;
use crate::api::marketdata::quality;
use crate::api::marketdata::query::Query;
use crate::api::marketdata::segment::{LIST_ROW, Proof, SegmentBuilder, Span};
use crate::api::marketdata::table::Table;
use crate::api::{Days, Entry, StoredResponse, Validity, Value};
use crate::clock::Moment;
use crate::version::Version;

/// The later cases of this enum stored no data, so they are left out.
#[derive(Deserialize)]
enum ItemV1 {
    Response(ResponseV1),
    Piece(PieceV1),
    Variants,
    Index(Vec<Arc<str>>),
}

#[derive(Deserialize)]
struct ResponseV1 {
    status: u16,
    headers: Vec<(String, Bytes)>,
    body: Bytes,
    is_gzip: bool,
    freshness: Vec<FreshnessV1>,
    cost: i64,
    rows: Option<usize>,
}

/// One symbol's row, or one day's bars.
#[derive(Deserialize)]
struct PieceV1 {
    freshness: FreshnessV1,
    status: u16,
    rows: Option<TableRecord>,
    #[serde(with = "ProofRecord")]
    proof: Proof,
}

#[derive(Deserialize)]
struct FreshnessV1 {
    sent: i64,
    ttl: TtlV1,
    fresh_before: i64,
    #[serde(with = "DecayRecord")]
    decay: Decay,
    usable_before: i64,
}

#[derive(Deserialize)]
enum TtlV1 {
    Trading,
    Quiet { _unchanged_answers: u8 },
    Closed,
    History,
    Reference,
    Brief,
    Shortest,
}

/// The format 1 keys whose rows go under this format 2 key.
pub fn keys_of(key: &str) -> RangeInclusive<String> {
    let period =
        key.rsplit_once('#').and_then(|(family, days)| Some((family, days.split_once('-')?)));
    match period {
        Some((family, (first, last))) => format!("{family}#{first}")..=format!("{family}#{last}"),
        None => key.to_owned()..=key.to_owned(),
    }
}

/// `rows` are in the order of their keys. Several of the entries may have one key.
pub fn convert(rows: &[(String, Vec<u8>)]) -> Vec<(Arc<str>, Entry)> {
    let (mut entries, mut parts) = (Vec::new(), Vec::new());
    for (key, value) in rows {
        match postcard::from_bytes(value) {
            Ok(ItemV1::Response(response)) => {
                entries.extend(response.read(key).map(|entry| (key.as_str().into(), entry)))
            }
            Ok(ItemV1::Piece(piece)) => parts.extend(piece.read(key)),
            Ok(ItemV1::Index(keys)) => {
                let newest_first = (1..=keys.len() as u64).rev().map(Version).zip(keys);
                let index = Value::Index(Arc::new(newest_first.collect()));
                entries.push((key.as_str().into(), Entry::new(index, Version::default())));
            }
            Ok(ItemV1::Variants) | Err(_) => {}
        }
    }
    for days in parts.chunk_by(|(one, ..), (other, ..)| one == other) {
        let mut segment = SegmentBuilder::default();
        for (_, span, table) in days {
            segment.push(*span, table.as_ref().map(|table| (table, 0..table.rows())));
        }
        entries.extend(segment.build().map(|segment| (days[0].0.clone(), segment.into_entry())));
    }
    entries
}

impl ResponseV1 {
    fn read(self, key: &str) -> Option<Entry> {
        let response = format::read_response(self.status, self.headers, self.body, self.is_gzip)?;
        let query = Query::from_key(key)?;
        let is_doubtful = || {
            let table = Table::decode(response.content_type(), &response.body);
            table.is_some_and(|table| quality::is_doubtful(&query, &table, &Calendar::default()))
        };
        let all = self.freshness.iter().map(|it| it.read().unconfirmed_if(is_doubtful));
        let validity = Validity::MarketData(all.collect());
        let response = StoredResponse { validity, cost: self.cost, rows: self.rows, ..response };
        let version = Version::at(response.sent()?);
        Some(Entry::new(Value::Response(Arc::new(response)), version))
    }
}

impl PieceV1 {
    /// Format 1 took an empty trading day or an implausible bar for final. They are checked again.
    fn read(self, key: &str) -> Option<(Arc<str>, Span, Option<Table>)> {
        let (family, suffix) = key.rsplit_once('#')?;
        let table = self.rows.map(|rows| rows.read().expand().into_owned());
        let date = Date::strptime("%Y%m%d", suffix).ok();
        let freshness = self.freshness.read().unconfirmed_if(|| match &table {
            Some(table) => !quality::implausible_rows(table).is_empty(),
            None => date.is_some_and(|date| Calendar::default().is_trading_day(date)),
        });
        let (key, days) = match date {
            Some(date) => {
                let query = Query::from_key(key)?;
                let resolution = query.route().resolution?;
                // The closed days that follow have no bars, unless the series has an overnight session.
                let next = Calendar::default()
                    .days_from(date.tomorrow().ok()?)
                    .next()
                    .filter(|_| !query.is_on("extended"));
                let first = day_number(date);
                (
                    format!("{family}#{}", Period::containing(date, resolution)).into(),
                    Days { first, last: next.map_or(first, |next| day_number(next) - 1) },
                )
            }
            None => (key.into(), Days::one(LIST_ROW)),
        };
        let version = Version::at(freshness.sent);
        Some((
            key,
            Span { days, version, freshness, status: self.status, proof: self.proof },
            table,
        ))
    }
}

impl FreshnessV1 {
    fn read(&self) -> Freshness {
        Freshness {
            sent: Moment(self.sent),
            ttl: match self.ttl {
                TtlV1::Trading => TtlClass::Trading,
                TtlV1::Quiet { .. } => TtlClass::Quiet,
                TtlV1::Closed => TtlClass::Closed,
                TtlV1::History => TtlClass::History,
                TtlV1::Reference => TtlClass::Reference,
                TtlV1::Brief => TtlClass::Brief,
                TtlV1::Shortest => TtlClass::Shortest,
            },
            unchanged: Duration::ZERO,
            fresh_before: Moment(self.fresh_before),
            decay: self.decay,
            usable_before: Moment(self.usable_before),
        }
    }
}
