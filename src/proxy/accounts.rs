//! The tokens in use. Each has its own ledger and permits, and its own keys in the cache.

use std::collections::HashMap;
use std::sync::Arc;

use http::StatusCode;
use parking_lot::{Mutex, RwLock};

use crate::budget::ledger::Ledger;
use crate::cache::Cache;
use crate::problem::Problem;

use crate::clock::{Clock, Moment};
use crate::cluster::Cluster;
use crate::config::Link;
use crate::secret::Secret;
use crate::upstream::Account;

/// Ledgers remembered for tokens that are not in use.
const MAX_DORMANT: usize = 4000;

pub struct Accounts {
    by_token: RwLock<foldhash::HashMap<String, Arc<Account>>>,
    /// For callers with no token, when the daemon has none to inject.
    pub anonymous: Arc<Account>,
    dormant: Mutex<HashMap<String, Ledger>>,
    /// The revision of each ledger that was last saved.
    saved: Mutex<HashMap<String, u64>>,
    link: Link,
    max: usize,
    cache: Arc<Cache>,
    cluster: Option<Arc<Cluster>>,
}

impl Accounts {
    pub fn new(link: Link, max: usize, cache: Arc<Cache>, cluster: Option<Arc<Cluster>>) -> Self {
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
            cache,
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
    pub fn of_caller(
        &self,
        token: &str,
        has_consumer_budgets: impl FnOnce() -> bool,
        clock: &Clock,
    ) -> Result<Arc<Account>, Problem> {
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
        self.make_room(has_consumer_budgets(), clock.now())?;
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

    pub fn save_ledgers(&self) {
        let (accounts, mut saved) = (self.all(), self.saved.lock());
        saved.retain(|id, _| accounts.iter().any(|account| account.id == *id));
        for account in accounts {
            let revision = account.revision();
            if saved.insert(account.id.clone(), revision).unwrap_or(0) != revision {
                save_ledger(&self.cache, &account);
            }
        }
    }

    /// Only an account that nothing refers to may go, or its token could get two sets of permits.
    /// One that never worked goes first, so that a stream of bad tokens displaces no good one.
    fn make_room(&self, has_consumer_budgets: bool, now: Moment) -> Result<(), Problem> {
        let mut by_token = self.by_token.write();
        if by_token.len() < self.max {
            return Ok(());
        }
        let mut dormant = self.dormant.lock();
        if dormant.len() >= MAX_DORMANT {
            dormant.retain(|_, ledger| ledger.is_binding(has_consumer_budgets, now));
        }
        // A ledger that still limits its token is never forgotten. The new token waits instead.
        let can_go = |account: &Arc<Account>| {
            Arc::strong_count(account) == 1
                && !account.is_resting()
                && (dormant.len() < MAX_DORMANT
                    || !account.with_ledger(|ledger| ledger.is_binding(has_consumer_budgets, now)))
        };
        let idle = by_token.iter().filter(|(_, account)| can_go(account));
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
        save_ledger(&self.cache, &account);
        let ledger = account.with_ledger(|ledger| ledger.for_restart());
        if ledger.is_worth_saving() && dormant.len() < MAX_DORMANT {
            dormant.insert(account.id.clone(), ledger);
        }
        Ok(())
    }
}

/// It is queued while the ledger is locked, so that an older state never follows a newer one.
pub fn save_ledger(cache: &Cache, account: &Account) {
    account.with_ledger(|ledger| {
        let saved = ledger.for_restart();
        if saved.is_worth_saving() {
            cache.save_ledger(&account.id, &saved);
        }
    });
}
