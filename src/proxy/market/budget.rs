//! What a request does about the account's balance: learns it, watches it, and paces itself by it.

use std::time::Duration;

use tokio::time::Instant;

use super::Job;
use crate::clock::Moment;
use crate::marketdata::hours::coming_close;
use crate::proxy::guard;
use crate::proxy::reply::Circumstances;
use crate::proxy::visit::Visit;

impl Job<'_> {
    pub fn paced_age(&self, now: Moment) -> Duration {
        let Visit { account, settings, .. } = self.visit;
        let consumer = self.visit.consumer();
        let mut pace = consumer.pace.lock();
        match &self.plan {
            Some(plan) if plan.is_list() => {
                plan.keys.iter().for_each(|key| pace.watch(key, 1, now))
            }
            // Only the open day of a series is bought again.
            Some(plan) => pace.watch(plan.family(), 1, now),
            None => pace.watch(self.query.key(), self.likely_cost(self.query).unwrap_or(1), now),
        }
        let Some(balance) = account.balance(now) else { return Duration::ZERO };
        let end = coming_close(now, &settings.calendar)
            .map_or(balance.reset, |close| close.min(balance.reset));
        let spendable = account
            .with_ledger(|ledger| guard::spendable(consumer, &settings.consumers, ledger, now));
        pace.stretch(spendable.unwrap_or_default(), end.since(now))
    }

    /// A percentage or a reserve cannot be kept without the balance, which is free to ask for.
    pub async fn learn_balance(&self) {
        let account = &self.visit.account;
        let is_needed = || {
            account.token.is_some()
                && guard::needs_balance(self.visit.consumer(), &self.visit.settings.consumers)
                && account.balance(self.now()).is_none()
        };
        if is_needed() && !self.query.endpoint.is_utility() {
            let mut last_asked = self.proxy.market.asking_balance.lock().await;
            if is_needed()
                && last_asked.as_ref().is_none_or(|(id, at)| {
                    *id != account.id || at.elapsed() > Duration::from_secs(30)
                })
            {
                let _ = self.proxy.upstream.errand(account, "/user/").await;
                *last_asked = Some((account.id.clone(), Instant::now()));
            }
        }
    }

    /// While the credits are gone no call is made, so nothing else would reveal a change of plan.
    pub fn look_for_a_top_up(&self, circumstances: &Circumstances) {
        let account = &self.visit.caller.account;
        if circumstances.balance.is_some_and(|balance| balance.remaining <= 0)
            && account.is_due_a_check(Duration::from_secs(60))
        {
            let (upstream, account) = (self.proxy.upstream.clone(), account.clone());
            tokio::spawn(async move { upstream.errand(&account, "/user/").await });
        }
    }
}
