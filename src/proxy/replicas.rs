//! The proxy's side of a cluster: what it asks of the other replicas, and does at their word.

use std::sync::Arc;

use percent_encoding::percent_decode_str;

use super::Proxy;
use super::purge::Purge;
use super::visit::Visit;
use crate::cache::{Alias, Item};
use crate::clock::Moment;
use crate::cluster::{Claims, Consulted, Notice, Wanted};
use crate::config::Profile;
use crate::http::credentials::may_hold_a_secret;
use crate::secret::fingerprint;
use crate::upstream::Account;

/// What the name of a URL that may hold a secret starts with. No key does.
const VEILED: char = '#';

impl Proxy {
    fn veiled(&self, key: &str) -> String {
        format!("{VEILED}{}", fingerprint(&[self.upstream.link.base().as_bytes(), key.as_bytes()]))
    }

    /// While this is held, a write announced by the URL's hash finds it.
    pub(super) fn alias(&self, key: &str) -> Option<Arc<Alias>> {
        self.cluster.as_ref().map(|_| self.web.aliases.hold(&self.veiled(key), key))
    }

    pub(super) fn announce_write(&self, key: &str, account: &Account) {
        if let Some(cluster) = &self.cluster {
            let veiled = self.is_secret(key, account).then(|| self.veiled(key));
            cluster.note_write(veiled.as_deref().unwrap_or(key));
        }
    }

    fn heed_write(&self, name: &str) {
        if !name.starts_with(VEILED) {
            self.web.forget(self, name);
        } else if let Some(key) = self.web.aliases.key_of(name) {
            self.web.forget(self, &key);
        }
    }

    /// Whether a URL must stay out of Redis. Some APIs have the token in the path.
    pub(super) fn is_secret(&self, key: &str, account: &Account) -> bool {
        let (decoded, settings) = (percent_decode_str(key).decode_utf8_lossy(), self.settings());
        let has_token =
            |account: &Account| [key, &decoded].iter().any(|text| account.scrub(text) != *text);
        may_hold_a_secret(key) || has_token(account) || has_token(&settings.lent)
    }

    /// Keeps this replica in its cluster, if it has one, for as long as the runtime lives.
    pub(super) fn join_cluster(self: &Arc<Self>) {
        let Some(cluster) = self.cluster.clone() else { return };
        let proxy = self.clone();
        tokio::spawn(async move {
            let purge = |purge| {
                let proxy = proxy.clone();
                tokio::spawn(async move { proxy.purge_here(purge).await });
            };
            let heed = |notice| match notice {
                Notice::Write(key) => proxy.heed_write(&key),
                Notice::ManyWrites if proxy.config.upstream.profile != Profile::Http => {}
                Notice::ManyWrites => {
                    purge(Purge { endpoint: Some("/".to_owned()), ..Purge::default() })
                }
                Notice::Purge(json) => serde_json::from_value(json).into_iter().for_each(purge),
            };
            cluster.keep_leases(|| proxy.accounts.all(), heed).await;
        });
    }

    pub async fn leave_cluster(&self) {
        if let Some(cluster) = &self.cluster {
            cluster.leave().await;
        }
    }

    /// What another replica has stored under `key`, or is buying now. Failing that, the key is
    /// claimed, and other replicas wait for this one until the claim is dropped.
    pub(super) async fn ask_replicas(
        &self,
        visit: &Visit,
        [key, owner]: [&str; 2],
        useful_from: Moment,
        is_good: impl Fn(&Item) -> bool,
    ) -> (Option<Item>, Claims) {
        let Some(cluster) = &self.cluster else { return (None, Claims::default()) };
        let wanted = Wanted { cache: &self.cache, keys: &[key], owner };
        let Consulted { mut found, elsewhere, claims } =
            cluster.consult(wanted, useful_from, &is_good).await;
        found.extend(self.await_replicas(visit, wanted, elsewhere, is_good).await);
        (found.pop().map(|(_, item)| item), claims)
    }

    /// What the fetches of other replicas bring for these places in `wanted`.
    pub(super) async fn await_replicas(
        &self,
        visit: &Visit,
        wanted: Wanted<'_>,
        places: Vec<usize>,
        is_good: impl Fn(&Item) -> bool,
    ) -> Vec<(usize, Item)> {
        let Some(cluster) = self.cluster.as_ref().filter(|_| !places.is_empty()) else {
            return Vec::new();
        };
        let found = cluster.await_others(wanted, places, visit.directives.oldest(), is_good).await;
        if !found.is_empty() {
            visit.note_joined_elsewhere();
        }
        found
    }

    pub(super) async fn pull_from_replicas(&self, keys: &[&str]) {
        if let Some(cluster) = &self.cluster {
            cluster.pull(&self.cache, keys).await;
        }
    }
}
