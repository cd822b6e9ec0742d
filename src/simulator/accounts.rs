//! The vendor's books: what each token may spend, and what it did. Tests hold the proxy to these.

use std::collections::HashMap;

use super::api::Identity;
use super::{Stats, Subscription};
use crate::api::marketdata::calendar::OPEN;
use crate::clock::Moment;

/// Unknown tokens are counted too, but a stream of them must not grow the table without end.
const MAX_TOKENS: usize = 10_000;

#[derive(Default)]
pub struct SimAccounts(HashMap<String, SimAccount>);

#[derive(Default)]
struct SimAccount {
    /// `None` for the anonymous caller and for unknown or revoked tokens.
    plan: Option<Subscription>,
    resets_at: Moment,
    stats: Stats,
}

/// The four rate-limit headers.
#[derive(Clone, Copy)]
pub struct Meter {
    pub limit: i64,
    pub remaining: i64,
    pub resets_at: Moment,
    pub consumed: i64,
}

impl SimAccounts {
    pub fn define(&mut self, token: &str, plan: Subscription, now: Moment) {
        let account = self.0.entry(token.to_owned()).or_default();
        account.plan = Some(plan);
        account.stats.remaining = plan.credits;
        account.resets_at = next_reset(plan, now);
    }

    pub fn revoke(&mut self, token: &str) {
        if let Some(account) = self.0.get_mut(token) {
            account.plan = None;
            account.stats.remaining = 0;
        }
    }

    pub fn spend_outside(&mut self, token: &str, credits: i64, now: Moment) {
        if let Some(account) = self.current(token, now) {
            account.stats.remaining = account.stats.remaining.saturating_sub(credits);
        }
    }

    pub fn stats(&mut self, token: &str, now: Moment) -> Stats {
        self.current(token, now).map(|account| account.stats).unwrap_or_default()
    }

    pub fn caller(&mut self, token: &str, now: Moment) -> Identity {
        match self.current(token, now).map(|account| (account.plan, account.stats.remaining)) {
            Some((Some(plan), remaining)) => Identity::Account { plan, remaining },
            _ if token.is_empty() => Identity::Anonymous,
            _ => Identity::Unknown,
        }
    }

    /// Opens a call, unless `limit` are open already.
    pub fn admit(&mut self, token: &str, is_data: bool, limit: usize) -> bool {
        if !self.0.contains_key(token) && self.0.len() < MAX_TOKENS {
            self.0.insert(token.to_owned(), SimAccount::default());
        }
        let Some(SimAccount { stats, .. }) = self.0.get_mut(token) else { return true };
        stats.calls += u64::from(is_data);
        if stats.open >= limit {
            stats.refused += 1;
            return false;
        }
        stats.open += 1;
        stats.peak = stats.peak.max(stats.open);
        true
    }

    pub fn finish(&mut self, token: &str) {
        if let Some(SimAccount { stats, .. }) = self.0.get_mut(token) {
            stats.open = stats.open.saturating_sub(1);
        }
    }

    /// Any call passes while one credit is left, so the balance can go negative.
    pub fn charge(&mut self, token: &str, cost: i64, now: Moment) -> bool {
        let Some(SimAccount { plan: Some(_), stats, .. }) = self.current(token, now) else {
            return true;
        };
        if stats.remaining < 1 {
            stats.refused += 1;
            return false;
        }
        stats.remaining -= cost;
        stats.billed += cost;
        true
    }

    pub fn meter(&mut self, token: &str, consumed: i64, now: Moment) -> Meter {
        match self.current(token, now) {
            Some(&mut SimAccount { plan: Some(plan), resets_at, stats }) => {
                Meter { limit: plan.credits, remaining: stats.remaining, resets_at, consumed }
            }
            _ => {
                let resets_at = next_reset(Subscription::default(), now);
                Meter { limit: 0, remaining: 0, resets_at, consumed: 0 }
            }
        }
    }

    /// The account, refilled if its window has ended.
    fn current(&mut self, token: &str, now: Moment) -> Option<&mut SimAccount> {
        let account = self.0.get_mut(token)?;
        if let Some(plan) = account.plan {
            if now >= account.resets_at {
                account.stats.remaining = plan.credits;
            }
            // Always recomputed, because a test may also set the clock back.
            account.resets_at = next_reset(plan, now);
        }
        Some(account)
    }
}

fn next_reset(plan: Subscription, now: Moment) -> Moment {
    if plan.per_minute {
        return Moment::from_seconds((now.seconds().div_euclid(60) + 1) * 60);
    }
    let today = now.new_york().date();
    let this_morning = Moment::at_minute(today, OPEN);
    if now < this_morning { this_morning } else { Moment::at_minute(today, 24 * 60 + OPEN) }
}
