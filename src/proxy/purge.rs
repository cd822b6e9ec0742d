//! Removing stored data on request.

use serde::{Deserialize, Serialize};

use super::Proxy;
use crate::cache::{Cache, StoreError};
use crate::cluster::{Cluster, Notice};
use crate::marketdata::endpoint::Endpoint;
use crate::marketdata::query::Query;
use crate::offload::off_thread;

/// What to remove. A symbol and an endpoint together mean that symbol's data from that endpoint.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Purge {
    pub symbol: Option<String>,
    pub endpoint: Option<String>,
    pub all: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum PurgeError {
    #[error("say what to remove: a symbol, an endpoint or both, or else all")]
    Unclear,
    #[error("that is not an endpoint; they are {}", Endpoint::LABELS.join(", "))]
    NoSuchEndpoint,
    #[error("memory is cleared, but the store on disk is not: {0}")]
    Store(#[from] StoreError),
    #[error(
        "this replica is cleared, but Redis and the other replicas are not; purge again when Redis is back"
    )]
    Cluster,
}

impl Purge {
    /// Blocks. Returns how many items were removed.
    pub fn apply(&self, cache: &Cache) -> Result<usize, PurgeError> {
        Ok(cache.remove(&self.matcher()?)?)
    }

    /// Does it in Redis and on the other replicas too. `here` does it on this one.
    pub async fn everywhere(
        &self,
        cluster: Option<&Cluster>,
        here: impl Future<Output = Result<usize, PurgeError>>,
    ) -> Result<usize, PurgeError> {
        let Some(cluster) = cluster else { return here.await };
        // Redis first, or a replica could take an item back from it.
        let shared = cluster.remove(self.matcher()?).await;
        let removed = here.await?;
        let notice = Notice::Purge(serde_json::to_value(self).unwrap_or_default());
        shared.and(cluster.announce(&notice).await).ok_or(PurgeError::Cluster).map(|()| removed)
    }

    fn matcher(&self) -> Result<impl Fn(&str) -> bool, PurgeError> {
        let symbol = self.symbol.as_deref().map(str::trim);
        if self.all == (symbol.is_some() || self.endpoint.is_some()) || symbol == Some("") {
            return Err(PurgeError::Unclear);
        }
        // In the `http` profile an endpoint is the start of a path.
        let path =
            self.endpoint.as_deref().filter(|path| path.starts_with('/') && symbol.is_none());
        let endpoints = self
            .endpoint
            .as_deref()
            .map(|name| {
                endpoints_named(name).or_else(|error| path.map(|_| Vec::new()).ok_or(error))
            })
            .transpose()?;
        let matches = move |key: &str| {
            if let Some(target) = key.strip_prefix(super::web::KEY_PREFIX) {
                return path.is_some_and(|path| target.starts_with(path));
            }
            let Some(query) = Query::from_key(key) else { return false };
            // A list's row has its symbol after the request that it belongs to.
            let row = key
                .rsplit_once('#')
                .filter(|_| query.endpoint.takes("symbols"))
                .map(|(_, row)| row);
            endpoints.as_ref().is_none_or(|all| all.contains(&query.endpoint.label()))
                && symbol.is_none_or(|symbol| {
                    query.mentions(symbol)
                        || row.is_some_and(|row| row.eq_ignore_ascii_case(symbol))
                })
        };
        Ok(move |key: &str| self.all || matches(key))
    }
}

/// Takes `stocks/candles`, `/v1/stocks/candles/`, or either half of it.
fn endpoints_named(name: &str) -> Result<Vec<&'static str>, PurgeError> {
    let name = name.trim().to_ascii_lowercase();
    let name = name.trim_matches('/').trim_start_matches("v1/");
    let mut named: Vec<_> = Endpoint::LABELS
        .into_iter()
        .filter(|label| *label == name || label.split('/').any(|half| half == name))
        .collect();
    // The SDKs ask for quotes under either name.
    named.extend(named.contains(&Endpoint::Quotes.label()).then_some(Endpoint::BulkQuotes.label()));
    if named.is_empty() { Err(PurgeError::NoSuchEndpoint) } else { Ok(named) }
}

impl Proxy {
    pub async fn purge(&self, purge: Purge) -> Result<usize, PurgeError> {
        purge.everywhere(self.cluster.as_deref(), self.purge_here(purge.clone())).await
    }

    pub(super) async fn purge_here(&self, purge: Purge) -> Result<usize, PurgeError> {
        self.fallback.forget();
        self.web.reads.spoil_all();
        let cache = self.cache.clone();
        off_thread(move || purge.apply(&cache)).await
    }
}
