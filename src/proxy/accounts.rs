//! The tokens in use. Each has its own ledger and permits, and its own keys in the cache.

use std::collections::HashMap;
use std::sync::Arc;

use http::StatusCode;
use parking_lot::{Mutex, RwLock};

use crate::budget::ledger::Ledger;
use crate::cache::Cache;
use crate::problem::Problem;

use crate::cluster::Cluster;
use crate::config::Link;
use crate::secret::Secret;
use crate::upstream::Account;

/// Ledgers remembered for tokens that are not in use.
const MAX_DORMANT: usize = 1024;

pub struct Accounts {
    by_token: RwLock<foldhash::HashMap<String, Arc<Account>>>,
    /// For callers with no token, when the daemon has none to inject.
    pub anonymous: Arc<Account>,
    dormant: Mutex<HashMap<String, Ledger>>,
    /// The revision of each ledger that was last saved.
    saved: Mutex<HashMap<String, u64>>,
    link: Link,
    max: usize,
    cluster: Option<Arc<Cluster>>,
}

impl Accounts {
    pub fn new(link: Link, max: usize, cache: &Cache, cluster: Option<Arc<Cluster>>) -> Self {
        let mut dormant: HashMap<String, Ledger> = cache.saved_ledgers().into_iter().collect();
        let anonymous = Arc::new(Account::new(
            None,
            &link,
            dormant.remove(&Account::id_of(None, &link)).unwrap_or_default(),
        ));
        let accounts = Self {
            by_token: RwLock::default(),
            anonymous,
            dormant: Mutex::new(dormant),
            saved: Mutex::default(),
            link,
            max,
            cluster,
        };
        accounts.await_lease(&accounts.anonymous);
        accounts
    }

    /// In a cluster an account has no permits but those that it leases.
    fn await_lease(&self, account: &Account) {
        if let Some(cluster) = &self.cluster {
            account.permits.resize(0);
            cluster.renew_now.notify_one();
        }
    }

    /// The account of a token that a caller brought.
    pub fn of_caller(&self, token: &str) -> Result<Arc<Account>, Problem> {
        if let Some(account) = self.by_token.read().get(token) {
            return Ok(account.clone());
        }
        let malformed = || {
            Problem::request(
                StatusCode::UNAUTHORIZED,
                "a token is printable ASCII with no spaces; copy it again",
            )
        };
        let token = Secret::new(token).ok_or_else(malformed)?;
        self.make_room()?;
        Ok(self.open(token))
    }

    pub fn open(&self, token: Secret) -> Arc<Account> {
        let open = || {
            let ledger = self.dormant.lock().remove(&Account::id_of(Some(&token), &self.link));
            let account = Account::new(Some(token.clone()), &self.link, ledger.unwrap_or_default());
            self.await_lease(&account);
            Arc::new(account)
        };
        self.by_token.write().entry(token.expose().to_owned()).or_insert_with(open).clone()
    }

    pub fn all(&self) -> Vec<Arc<Account>> {
        self.by_token.read().values().chain([&self.anonymous]).cloned().collect()
    }

    pub fn save_ledgers(&self, cache: &Cache) {
        let (accounts, mut saved) = (self.all(), self.saved.lock());
        saved.retain(|id, _| accounts.iter().any(|account| account.id == *id));
        for account in accounts {
            let revision = account.revision();
            let is_changed = saved.insert(account.id.clone(), revision).unwrap_or(0) != revision;
            // A token that the upstream has never accepted has nothing worth a write.
            let ledger = account.with_ledger(|ledger| {
                (is_changed && ledger.is_used()).then(|| ledger.for_restart())
            });
            if let Some(ledger) = ledger {
                cache.save_ledger(&account.id, &ledger);
            }
        }
    }

    /// Only an account that nothing refers to may go, or its token could get two sets of permits.
    /// One that never worked goes first, so that a stream of bad tokens displaces no good one.
    fn make_room(&self) -> Result<(), Problem> {
        let mut by_token = self.by_token.write();
        if by_token.len() < self.max {
            return Ok(());
        }
        let idle = by_token.iter().filter(|(_, account)| Arc::strong_count(account) == 1);
        let token = idle
            .min_by_key(|(_, account)| {
                (account.with_ledger(|ledger| ledger.is_used()), account.last_answered())
            })
            .map(|(token, _)| token.clone());
        let Some(account) = token.and_then(|token| by_token.remove(&token)) else {
            let message = format!(
                "{} tokens are in use at once; use fewer, or raise server.max_accounts",
                self.max
            );
            return Err(Problem::limit(message, Some(std::time::Duration::from_secs(1))));
        };
        let mut dormant = self.dormant.lock();
        if account.with_ledger(|ledger| ledger.is_used()) && dormant.len() < MAX_DORMANT {
            dormant.insert(account.id.clone(), account.with_ledger(|ledger| ledger.for_restart()));
        }
        Ok(())
    }
}
