//! Stored format 2: an entry as it is written to the disk and to Redis, in postcard.
//!
//! These records are apart from the types used in memory, which may change freely. Any change to
//! the fields or variants here, or to their order, is a new format and needs a migration.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};

use crate::api::http::policy::Policy;
use crate::api::http::variants::{Variant, Variants};
use crate::api::marketdata::freshness::{Decay, Freshness, TtlClass};
use crate::api::marketdata::hours::Instrument;
use crate::api::marketdata::segment::{Proof, Segment, Span};
use crate::api::marketdata::table::{CompactTable, Layout, Syntax};
use crate::api::{Days, Entry, Headers, StoredResponse, Validity, Value};
use crate::clock::Moment;
use crate::version::Version;
use crate::wire;

pub const NUMBER: i64 = 2;

/// Times are milliseconds since 1970, days are counted from 1970, and versions are microseconds.
#[derive(Serialize, Deserialize)]
enum EntryRecord {
    Response {
        version: u64,
        response: ResponseRecord,
    },
    Segment(SegmentRecord),
    /// The version and the selector of each.
    Variants(Vec<(u64, String, ResponseRecord)>),
    Index(Vec<(u64, Arc<str>)>),
}

#[derive(Serialize, Deserialize)]
struct ResponseRecord {
    status: u16,
    headers: Vec<(String, Bytes)>,
    body: Bytes,
    is_gzip: bool,
    validity: ValidityRecord,
    cost: i64,
    rows: Option<usize>,
}

#[derive(Serialize, Deserialize)]
enum ValidityRecord {
    Once,
    MarketData(Vec<FreshnessRecord>),
    Http(PolicyRecord),
}

#[derive(Serialize, Deserialize)]
struct PolicyRecord {
    sent: i64,
    received: i64,
    age_on_arrival: Duration,
    lifetime: Duration,
    is_explicit: bool,
    never_stale: bool,
    while_revalidating: Duration,
    if_error: Duration,
}

#[derive(Serialize, Deserialize)]
struct FreshnessRecord {
    sent: i64,
    #[serde(with = "TtlRecord")]
    ttl: TtlClass,
    unchanged: Duration,
    fresh_before: i64,
    #[serde(with = "DecayRecord")]
    decay: Decay,
    usable_before: i64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "TtlClass")]
enum TtlRecord {
    Trading,
    Quiet,
    Closed,
    History,
    Unconfirmed,
    Reference,
    Brief,
    Shortest,
}

/// The same in format 1.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Decay")]
pub enum DecayRecord {
    Never,
    ByTradingTime(#[serde(with = "InstrumentRecord")] Instrument),
    ByWallClock,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Instrument")]
enum InstrumentRecord {
    Stock,
    RegularHours,
    Option,
    IndexOption,
}

#[derive(Serialize, Deserialize)]
struct SegmentRecord {
    spans: Vec<SpanRecord>,
    /// Each day that has rows, and the number of rows up to its end.
    row_ends: Vec<(i32, u32)>,
    table: Option<TableRecord>,
}

#[derive(Serialize, Deserialize)]
struct SpanRecord {
    days: (i32, i32),
    version: u64,
    freshness: FreshnessRecord,
    status: u16,
    #[serde(with = "ProofRecord")]
    proof: Proof,
}

/// The same in format 1.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Proof")]
pub enum ProofRecord {
    Proven,
    Unproven { answer_rows: usize, looks_cut: bool },
    Doubted,
}

/// The same in format 1.
#[derive(Serialize, Deserialize)]
pub struct TableRecord {
    content_type: String,
    #[serde(with = "SyntaxRecord")]
    syntax: Syntax,
    names: Vec<String>,
    rows: usize,
    /// Column after column, each cell followed by a comma.
    text: String,
    /// Where each cell ends. Empty if every comma ends one.
    ends: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Syntax")]
enum SyntaxRecord {
    Json { status_at: Option<usize> },
    Csv { crlf: bool },
}

/// `None` for what is only ever held in memory.
pub fn encode(entry: &Entry) -> Option<Vec<u8>> {
    let record = match &entry.value {
        Value::Response(response) => EntryRecord::Response {
            version: entry.newest.0,
            response: ResponseRecord::of(response),
        },
        Value::Segment(segment) => EntryRecord::Segment(SegmentRecord::of(segment)),
        Value::Variants(variants) => {
            let record = |it: &Variant| {
                (it.version.0, it.selector.clone(), ResponseRecord::of(&it.response))
            };
            EntryRecord::Variants(variants.0.iter().map(record).collect())
        }
        Value::Index(keys) => {
            EntryRecord::Index(keys.iter().map(|(version, key)| (version.0, key.clone())).collect())
        }
        Value::Table(_) => return None,
    };
    postcard::to_stdvec(&record).ok()
}

pub fn decode(bytes: &[u8]) -> Option<Entry> {
    let value = match postcard::from_bytes(bytes).ok()? {
        EntryRecord::Response { version, response } => {
            return Some(Entry::new(Value::Response(response.read()?), Version(version)));
        }
        EntryRecord::Segment(segment) => Value::Segment(Arc::new(segment.read())),
        EntryRecord::Variants(variants) => {
            let read = |(version, selector, response): (_, _, ResponseRecord)| {
                Some(Variant { version: Version(version), selector, response: response.read()? })
            };
            Value::Variants(Arc::new(Variants(
                variants.into_iter().map(read).collect::<Option<_>>()?,
            )))
        }
        EntryRecord::Index(keys) => Value::Index(Arc::new(
            keys.into_iter().map(|(version, key)| (Version(version), key)).collect(),
        )),
    };
    Some(Entry::new(value, Version::default()))
}

/// A response with no validity yet, from the fields that both formats have.
pub fn read_response(
    status: u16,
    headers: Vec<(String, Bytes)>,
    body: Bytes,
    is_gzip: bool,
) -> Option<StoredResponse> {
    let header = |(name, value): (String, Bytes)| {
        HeaderName::try_from(name).ok().zip(HeaderValue::from_maybe_shared(value).ok())
    };
    let headers: HeaderMap = headers.into_iter().map(header).collect::<Option<_>>()?;
    let (body, gzip) = if is_gzip {
        (wire::gunzip(&body, u32::MAX.into()).ok()?, Some(body))
    } else {
        (body, None)
    };
    Some(StoredResponse {
        gzip,
        ..StoredResponse::of(StatusCode::from_u16(status).ok()?, headers, body)
    })
}

impl ResponseRecord {
    fn of(response: &StoredResponse) -> Self {
        let header = |(name, value): (&HeaderName, &HeaderValue)| {
            (name.to_string(), Bytes::copy_from_slice(value.as_bytes()))
        };
        Self {
            status: response.status.as_u16(),
            headers: response.headers.all().map(header).collect(),
            body: response.gzip.as_ref().unwrap_or(&response.body).clone(),
            is_gzip: response.gzip.is_some(),
            validity: match &response.validity {
                Validity::Once => ValidityRecord::Once,
                Validity::MarketData(all) => {
                    ValidityRecord::MarketData(all.iter().map(FreshnessRecord::of).collect())
                }
                Validity::Http(policy) => ValidityRecord::Http(PolicyRecord::of(*policy)),
            },
            cost: response.cost,
            rows: response.rows,
        }
    }

    fn read(self) -> Option<Arc<StoredResponse>> {
        let mut response = read_response(self.status, self.headers, self.body, self.is_gzip)?;
        (response.cost, response.rows) = (self.cost, self.rows);
        match self.validity {
            ValidityRecord::Once => {}
            ValidityRecord::MarketData(all) => {
                response.validity =
                    Validity::MarketData(all.iter().map(FreshnessRecord::read).collect());
                response.headers = Headers::interned(response.headers.to_map(0));
            }
            ValidityRecord::Http(policy) => response.validity = Validity::Http(policy.read()),
        }
        Some(Arc::new(response))
    }
}

impl PolicyRecord {
    fn of(policy: Policy) -> Self {
        let Policy {
            sent,
            received,
            age_on_arrival,
            lifetime,
            is_explicit,
            never_stale,
            while_revalidating,
            if_error,
        } = policy;
        let (sent, received) = (sent.0, received.0);
        Self {
            sent,
            received,
            age_on_arrival,
            lifetime,
            is_explicit,
            never_stale,
            while_revalidating,
            if_error,
        }
    }

    fn read(self) -> Policy {
        let Self {
            sent,
            received,
            age_on_arrival,
            lifetime,
            is_explicit,
            never_stale,
            while_revalidating,
            if_error,
        } = self;
        let (sent, received) = (Moment(sent), Moment(received));
        Policy {
            sent,
            received,
            age_on_arrival,
            lifetime,
            is_explicit,
            never_stale,
            while_revalidating,
            if_error,
        }
    }
}

impl FreshnessRecord {
    fn of(
        &Freshness { sent, ttl, unchanged, fresh_before, decay, usable_before }: &Freshness,
    ) -> Self {
        Self {
            sent: sent.0,
            ttl,
            unchanged,
            fresh_before: fresh_before.0,
            decay,
            usable_before: usable_before.0,
        }
    }

    fn read(&self) -> Freshness {
        let &Self { sent, ttl, unchanged, fresh_before, decay, usable_before } = self;
        let [sent, fresh_before, usable_before] = [sent, fresh_before, usable_before].map(Moment);
        Freshness { sent, ttl, unchanged, fresh_before, decay, usable_before }
    }
}

impl SegmentRecord {
    fn of(segment: &Segment) -> Self {
        let span = |span: &Span| SpanRecord {
            days: (span.days.first, span.days.last),
            version: span.version.0,
            freshness: FreshnessRecord::of(&span.freshness),
            status: span.status,
            proof: span.proof,
        };
        let table = segment.table.as_ref().map(|table| {
            let (layout, rows, text, ends) = table.as_parts();
            let Layout { content_type, syntax, names } = layout.clone();
            TableRecord {
                content_type,
                syntax,
                names,
                rows,
                text: text.to_owned(),
                ends: ends.to_vec(),
            }
        });
        Self {
            spans: segment.spans.iter().map(span).collect(),
            row_ends: segment.row_ends.clone(),
            table,
        }
    }

    fn read(self) -> Segment {
        let span = |SpanRecord { days: (first, last), version, freshness, status, proof }| Span {
            days: Days { first, last },
            version: Version(version),
            freshness: freshness.read(),
            status,
            proof,
        };
        let table = self.table.map(TableRecord::read);
        Segment {
            spans: self.spans.into_iter().map(span).collect(),
            row_ends: self.row_ends,
            table,
        }
    }
}

impl TableRecord {
    pub fn read(self) -> CompactTable {
        let Self { content_type, syntax, names, rows, text, ends } = self;
        CompactTable::from_parts(Layout { content_type, syntax, names }, rows, text, ends)
    }
}
