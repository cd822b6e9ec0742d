//! A stored response's headers.

use std::ops::Deref;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::interner::Interner;
use crate::wire;

/// A header's slot and allocations.
const PER_HEADER: usize = 200;
static REQUEST_ID: HeaderName = HeaderName::from_static("cf-ray");
static COMMON: Interner<HeaderMap> = Interner::new();

/// It derefs to every header but `cf-ray`, which [`Headers::all`] includes.
#[derive(Clone, Debug, Default)]
pub struct Headers {
    map: Arc<HeaderMap>,
    /// Apart, since it alone differs from one of the vendor's answers to the next.
    request_id: Option<HeaderValue>,
    /// An earlier response had the same map, and was charged for it.
    is_shared: bool,
}

impl Headers {
    /// For headers that other responses are likely to have too.
    pub fn interned(mut map: HeaderMap) -> Self {
        let request_id = map.remove(&REQUEST_ID).as_ref().and_then(wire::copy_of);
        let known = COMMON.find(&map);
        let is_shared = known.is_some();
        Self {
            map: known.unwrap_or_else(|| COMMON.add(wire::copy_all(&map))),
            request_id,
            is_shared,
        }
    }

    /// A map of its own, with room for `more`.
    pub fn to_map(&self, more: usize) -> HeaderMap {
        let mut map = HeaderMap::with_capacity(self.map.len() + 1 + more);
        for (name, value) in self.all() {
            map.append(name, value.clone());
        }
        map
    }

    pub fn all(&self) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
        self.map.iter().chain(self.request_id.iter().map(|id| (&REQUEST_ID, id)))
    }

    pub fn weight(&self) -> usize {
        let own = self.map.iter().filter(|_| !self.is_shared);
        own.map(|(name, value)| name.as_str().len() + value.len() + PER_HEADER).sum::<usize>()
            + self.request_id.as_ref().map_or(0, |id| id.len() + 48)
    }
}

impl From<HeaderMap> for Headers {
    fn from(map: HeaderMap) -> Self {
        Self { map: Arc::new(map), ..Self::default() }
    }
}

impl Deref for Headers {
    type Target = HeaderMap;

    fn deref(&self) -> &HeaderMap {
        &self.map
    }
}
