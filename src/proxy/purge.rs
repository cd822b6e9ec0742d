//! Removes stored data on request: from Redis, from this replica, and from the others.

use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::Proxy;
use crate::api::{KeyMatcher, Purge, PurgeMistake};
use crate::cache::StoreError;
use crate::cluster::Notice;

#[derive(Debug, thiserror::Error)]
pub enum PurgeError {
    #[error(transparent)]
    Mistake(#[from] PurgeMistake),
    #[error("memory is cleared, but the store on disk is not: {0}")]
    Store(#[from] StoreError),
    #[error(
        "this replica is cleared, but Redis and the other replicas are not; purge again when Redis is back"
    )]
    Cluster,
}

impl Proxy {
    /// Returns how many entries this replica has removed.
    pub async fn purge(&self, purge: Purge) -> Result<usize, PurgeError> {
        let (matches, mut is_shared) = (self.matcher(&purge)?, true);
        // Redis first, or a replica could take an entry back from it.
        for cluster in self.clusters() {
            is_shared &= cluster.purge(&*matches).await.is_some();
        }
        let clearing_the_disk = self.purge_here(&purge).await?;
        for cluster in self.clusters() {
            is_shared &= cluster.announce(&[Notice::Purge(purge.clone())]).await.is_some()
                && cluster.until_acknowledged().await.is_some();
        }
        let removed = clearing_the_disk
            .await
            .map_err(|error| StoreError::Unavailable(error.to_string()))??;
        if is_shared { Ok(removed) } else { Err(PurgeError::Cluster) }
    }

    /// Returns once no request can see the data. The task goes on to delete it from the disk.
    pub(super) async fn purge_here(
        &self,
        purge: &Purge,
    ) -> Result<JoinHandle<Result<usize, StoreError>>, PurgeMistake> {
        let (matches, version, cache, is_everything) =
            (self.matcher(purge)?, self.clock.next_version(), self.cache.clone(), purge.all);
        for backend in &self.backends {
            backend.settings().api.fallback().iter().for_each(|fallback| fallback.forget());
        }
        let (hidden, is_hidden) = oneshot::channel::<()>();
        let task = tokio::task::spawn_blocking(move || {
            let removed = cache.purge(version, matches, || drop(hidden))?;
            if is_everything {
                cache.remove_damaged_stores()?;
            }
            Ok(removed)
        });
        let _ = is_hidden.await;
        Ok(task)
    }

    /// It is a mistake only if no API can make sense of it.
    fn matcher(&self, purge: &Purge) -> Result<KeyMatcher, PurgeMistake> {
        purge.check()?;
        if purge.all {
            return Ok(Arc::new(|_| true));
        }
        let either = |one: Result<KeyMatcher, _>, other: Result<KeyMatcher, _>| match (one, other) {
            (Ok(one), Ok(other)) => {
                Ok(Arc::new(move |key: &str| one(key) || other(key)) as KeyMatcher)
            }
            (one, other) => other.or(one),
        };
        let each = self.backends.iter().map(|backend| backend.settings().api.purge_matcher(purge));
        each.reduce(either).unwrap_or(Err(PurgeMistake::Unclear))
    }
}
