//! What the cache holds, what each thing weighs, and how it is written down.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, StatusCode};

use serde::{Deserialize, Serialize};

use super::{Alias, Headers};
use crate::clock::Moment;
use crate::http::policy::Policy;
use crate::marketdata::freshness::{Life, Stamp, Stamps};
use crate::marketdata::pieces::Piece;
use crate::marketdata::table::Table;
use crate::wire;

/// What an entry costs beside its key and contents: the cache's own nodes and the allocator's slack.
const OVERHEAD: usize = 600;

const PER_RESPONSE: usize = 400;
const PER_ALIAS: usize = 300;
/// The longest that a list grows by taking in another replica's.
const MOST_LISTED: usize = 64;

/// The order of the variants is part of the stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Item {
    Response(Arc<Stored>),
    Piece(Arc<Piece>),
    /// All that is stored for one URL in the `http` profile.
    Variants(Arc<Variants>),

    /// The keys of the responses in one family, latest first.
    Index(Arc<Vec<String>>),
    /// A family whose answers could not be taken apart is left whole until then. Under a piece's
    /// key, it stands for a piece that is not to be used.
    Opaque(Moment),
    /// A response already decoded. It is good only beside that very response.
    #[serde(skip)]
    Table(Arc<Table>, Weak<Stored>),
}

/// A whole response.
#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "Written")]
pub struct Stored {
    pub status: StatusCode,
    pub headers: Headers,
    pub body: Bytes,
    pub gzip: Option<Bytes>,
    /// Empty if it must never be served a second time.
    pub stamps: Stamps,
    /// What it costs direct.
    pub cost: i64,
    /// `None` unless it is valid data.
    pub rows: Option<usize>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Variants {
    /// Latest first.
    pub list: Vec<Arc<Variant>>,
    /// When the URL was last written to, so that no other replica's older answer is taken in.
    #[serde(skip)]
    pub cleared: Moment,
    /// The last answer could not be stored, so callers do not wait for each other's.
    #[serde(skip)]
    pub is_unshareable: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Variant {
    /// A hash of the credential that it is private to.
    pub owner: String,
    pub selector: String,
    pub policy: Policy,
    pub stored: Stored,
    /// It may hold a secret, so no other replica gets it.
    #[serde(skip)]
    pub stays_here: bool,
    /// Keeps its URL findable by the name that other replicas use for a secret one.
    #[serde(skip)]
    pub alias: Option<Arc<Alias>>,
}

/// A [`Stored`] as it is written down.
#[derive(Serialize, Deserialize)]
struct Written {
    status: u16,
    headers: Vec<(String, Bytes)>,
    body: Bytes,
    packed: bool,
    stamps: Vec<Stamp>,
    cost: i64,
    rows: Option<usize>,
}

impl Serialize for Stored {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let headers = self
            .headers
            .all()
            .map(|(name, value)| (name.to_string(), Bytes::copy_from_slice(value.as_bytes())))
            .collect();
        let (body, stamps) = (
            self.gzip.as_ref().unwrap_or(&self.body).clone(),
            self.stamps.iter().copied().collect(),
        );
        Written {
            status: self.status.as_u16(),
            headers,
            body,
            packed: self.gzip.is_some(),
            stamps,
            cost: self.cost,
            rows: self.rows,
        }
        .serialize(out)
    }
}

impl TryFrom<Written> for Stored {
    type Error = Box<dyn std::error::Error>;

    fn try_from(
        Written { status, headers, body, packed, stamps, cost, rows }: Written,
    ) -> Result<Self, Self::Error> {
        let header = |(name, value): (String, Bytes)| {
            Ok((HeaderName::try_from(name)?, HeaderValue::from_maybe_shared(value)?))
        };
        let headers =
            headers.into_iter().map(header).collect::<Result<http::HeaderMap, Self::Error>>()?;
        Ok(Self {
            status: StatusCode::from_u16(status)?,
            headers: if stamps.is_empty() { headers.into() } else { Headers::pooled(headers) },
            gzip: packed.then(|| body.clone()),
            body: if packed { wire::gunzip(&body, u32::MAX.into())? } else { body },
            stamps: stamps.into_iter().collect(),
            cost,
            rows,
        })
    }
}

impl Stored {
    fn weight(&self) -> usize {
        self.body.len()
            + self.gzip.as_ref().map_or(0, Bytes::len)
            + self.headers.weight()
            + PER_RESPONSE
    }
}

impl Variant {
    fn weight(&self) -> usize {
        OVERHEAD + self.stored.weight() + self.alias.as_ref().map_or(0, |_| PER_ALIAS)
    }
}

impl Item {
    pub fn weight(&self) -> usize {
        OVERHEAD
            + match self {
                Self::Response(stored) => stored.weight(),
                Self::Variants(variants) => variants.list.iter().map(|it| it.weight()).sum(),
                Self::Piece(piece) => piece.rows.as_ref().map_or(0, Table::bytes),
                Self::Table(table, _) => table.bytes(),
                Self::Index(keys) => keys.iter().map(|key| key.len() + 32).sum(),
                Self::Opaque(_) => 0,
            }
    }

    /// When its data was asked for. Of two items under one key, the later wins.
    pub fn version(&self) -> Option<Moment> {
        match self {
            Self::Response(stored) => stored.stamps.oldest().map(|stamp| stamp.sent),
            Self::Piece(piece) => Some(piece.stamp.sent),
            Self::Variants(variants) => {
                variants.list.iter().map(|variant| variant.policy.received()).max()
            }
            Self::Opaque(since) => Some(*since),
            Self::Index(_) | Self::Table(..) => None,
        }
    }

    pub fn is_history(&self) -> bool {
        match self {
            Self::Response(stored) => stored.stamps.iter().all(|stamp| stamp.life == Life::History),
            Self::Piece(piece) => piece.stamp.life == Life::History,
            _ => false,
        }
    }

    pub fn for_replicas(&self) -> Self {
        let Self::Variants(variants) = self else { return self.clone() };
        let list = variants.list.iter().filter(|variant| !variant.stays_here).cloned().collect();
        Self::Variants(Arc::new(Variants { list, ..Variants::default() }))
    }

    /// This item, from another replica, taken together with ours under the same key.
    pub fn joined_with(self, ours: &Self) -> Self {
        match (self, ours) {
            (Self::Index(theirs), Self::Index(ours)) => {
                let keys = theirs.iter().chain(ours.iter().filter(|key| !theirs.contains(key)));
                Self::Index(Arc::new(keys.take(MOST_LISTED).cloned().collect()))
            }
            (Self::Variants(theirs), Self::Variants(ours)) => {
                let since_the_write =
                    theirs.list.iter().filter(|variant| variant.policy.sent > ours.cleared);
                let mut list: Vec<_> = ours.list.iter().chain(since_the_write).cloned().collect();
                list.sort_by_key(|variant| std::cmp::Reverse(variant.policy.received()));
                let mut seen = std::collections::HashSet::new();
                list.retain(|variant| {
                    seen.len() < MOST_LISTED
                        && seen.insert((variant.owner.clone(), variant.selector.clone()))
                });
                Self::Variants(Arc::new(Variants { list, ..**ours }))
            }
            (theirs, ours) if theirs.version() < ours.version() => ours.clone(),
            (theirs, _) => theirs,
        }
    }

    /// `None` for what is only ever held in memory.
    pub fn encode(&self) -> Option<Vec<u8>> {
        postcard::to_stdvec(self).ok()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}
