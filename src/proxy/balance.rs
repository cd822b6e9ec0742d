//! What a request does about the account's balance: learns it, paces itself by it, and watches for a top-up.

use std::time::Duration;

use tokio::time::Instant;

use super::backend::Settings;
use super::transaction::Transaction;
use crate::api::{ApiRequest, Caller, Entry, RequestContext};
use crate::budget::guard;
use crate::clock::Moment;

const ASK_AGAIN_AFTER: Duration = Duration::from_secs(30);
const LOST_CALL_CHECK: Duration = Duration::from_secs(2);
const TOP_UP_CHECK: Duration = Duration::from_secs(60);

/// Lets a paced consumer's live data be just old enough for its credits to last.
pub fn pace(
    settings: &Settings,
    context: &RequestContext,
    request: &dyn ApiRequest,
    stored: Option<&Entry>,
    now: Moment,
) {
    let Caller { account, consumer, .. } = &context.caller;
    let live_keys_and_costs =
        if consumer.rules.pace { request.live_keys_and_costs(stored, now) } else { Vec::new() };
    if live_keys_and_costs.is_empty() {
        return;
    }
    let mut pace = consumer.pace.lock();
    live_keys_and_costs.iter().for_each(|(key, price)| pace.watch(key, *price, now));
    let Some(balance) = account.balance(now) else { return };
    let close = settings.api.market_close(now).filter(|close| *close > now);
    let end = close.map_or(balance.reset, |close| close.min(balance.reset));
    let spendable =
        account.with_ledger(|ledger| guard::spendable(consumer, &settings.consumers, ledger, now));
    let _ = context.paced_age.set(pace.stretch(spendable.unwrap_or_default(), end.since(now)));
}

/// Whether the upstream must first confirm the balance: for a budget or a reserve, or so that the
/// bill of a costly call can be found if its response is lost.
pub fn is_needed(transaction: &Transaction, is_costly: bool) -> bool {
    let Caller { account, consumer, .. } = &transaction.context.caller;
    let is_guarded = consumer.rules.budget.is_some()
        || guard::needs_balance(consumer, &transaction.settings.consumers);
    transaction.backend.upstream.dialect.balance_path().is_some()
        && account.token.is_some()
        && (is_guarded || is_costly)
        && !account.with_ledger(|ledger| ledger.is_confirmed(transaction.now()))
}

/// Asks for the balance, which is free, if it is needed.
pub async fn learn(transaction: &Transaction, is_costly: bool) {
    let (backend, account) = (&transaction.backend, &transaction.context.caller.account);
    let is_needed = || is_needed(transaction, is_costly);
    let Some(path) = backend.upstream.dialect.balance_path().filter(|_| is_needed()) else {
        return;
    };
    let mut last_failed = backend.asking_balance.lock().await;
    let is_due = last_failed
        .as_ref()
        .is_none_or(|(id, at)| *id != account.id || at.elapsed() > ASK_AGAIN_AFTER);
    if is_due && is_needed() {
        let _ = backend.upstream.internal_call(account, path).await;
        *last_failed = is_needed().then(|| (account.id.clone(), Instant::now()));
    }
}

/// While the credits are gone, or a budget is taken up by lost calls, no call is made. Then nothing
/// else would reveal a change of plan, or that those calls were not billed.
pub fn probe_if_stuck(transaction: &Transaction) {
    let Caller { reported_account: account, consumer, .. } = &transaction.context.caller;
    let Some(path) = transaction.backend.upstream.dialect.balance_path() else { return };
    let has_lost_calls = consumer.rules.budget.is_some()
        && account.with_ledger(|ledger| ledger.unchecked_by(consumer.name())) > 0;
    let is_empty = account.balance(transaction.now()).is_some_and(|balance| balance.remaining <= 0);
    // By the wall clock, which also counts the time that the machine slept.
    let is_overdue = is_empty
        && account.with_ledger(|ledger| {
            let is_due = ledger.is_probe_due(transaction.now());
            if is_due {
                ledger.note_probe(transaction.now());
            }
            is_due
        });
    if is_overdue
        || (has_lost_calls && account.is_due_a_check(LOST_CALL_CHECK))
        || (is_empty && account.is_due_a_check(TOP_UP_CHECK))
    {
        let (upstream, account) = (transaction.backend.upstream.clone(), account.clone());
        tokio::spawn(async move { upstream.internal_call(&account, path).await });
    }
}
