//! The responses that one credential has stored for one URL, which differ by `Vary`.

use std::cmp::Reverse;
use std::sync::Arc;

use http::HeaderMap;

use super::vary;
use crate::api::{Entry, StoredResponse, Value};
use crate::version::Version;

const MAX_VARIANTS: usize = 64;

/// Newest first.
#[derive(Debug)]
pub struct Variants(pub Vec<Variant>);

#[derive(Clone, Debug)]
pub struct Variant {
    pub version: Version,
    /// A hash of what its request said in the fields that it varies on.
    pub selector: String,
    /// One without a policy is a hit-for-pass marker: the last response could not be stored. It
    /// hides older variants, and tells requests not to wait for each other's fetches.
    pub response: Arc<StoredResponse>,
}

impl Variants {
    pub fn merge(one: &Self, other: &Self) -> Self {
        let mut all = [&one.0[..], &other.0].concat();
        all.sort_by_key(|variant| Reverse(variant.version));
        let mut seen = foldhash::HashSet::default();
        all.retain(|variant| seen.len() < MAX_VARIANTS && seen.insert(variant.selector.clone()));
        Self(all)
    }
}

/// The newest variant in `entry` that fits a request with these headers.
pub fn select<'a>(entry: &'a Entry, request: &HeaderMap) -> Option<&'a Arc<StoredResponse>> {
    let Value::Variants(variants) = &entry.value else { return None };
    let fits = |it: &&Variant| it.selector == vary::selector(&it.response.headers, request);
    variants.0.iter().find(fits).map(|variant| &variant.response)
}
