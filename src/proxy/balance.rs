//! What a request does about the account's balance: learns it, paces itself by it, and watches for a top-up.

use std::time::Duration;

use tokio::time::Instant;

use super::backend::Settings;
use super::transaction::Transaction;
use crate::api::{ApiRequest, Caller, Entry, RequestContext};
use crate::budget::guard;
use crate::clock::Moment;

const ASK_AGAIN_AFTER: Duration = Duration::from_secs(30);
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

/// Whether the balance is unknown, and a percentage budget or a reserve needs it.
pub fn is_needed(transaction: &Transaction) -> bool {
    let (Caller { account, consumer, .. }, settings) =
        (&transaction.context.caller, &transaction.settings);
    settings.api.capabilities().balance_path.is_some()
        && account.token.is_some()
        && guard::needs_balance(consumer, &settings.consumers)
        && account.balance(transaction.now()).is_none()
}

/// Asks for the balance, which is free, if it is needed.
pub async fn learn(transaction: &Transaction) {
    let (backend, account) = (&transaction.backend, &transaction.context.caller.account);
    let Some(path) =
        transaction.settings.api.capabilities().balance_path.filter(|_| is_needed(transaction))
    else {
        return;
    };
    let mut last_asked = backend.asking_balance.lock().await;
    let is_due = last_asked
        .as_ref()
        .is_none_or(|(id, at)| *id != account.id || at.elapsed() > ASK_AGAIN_AFTER);
    if is_due && is_needed(transaction) {
        let _ = backend.upstream.internal_call(account, path).await;
        *last_asked = Some((account.id.clone(), Instant::now()));
    }
}

/// While the credits are gone no call is made, so nothing else would reveal a change of plan.
pub fn look_for_a_top_up(transaction: &Transaction) {
    let account = &transaction.context.caller.reported_account;
    if let Some(path) = transaction.settings.api.capabilities().balance_path
        && account.balance(transaction.now()).is_some_and(|balance| balance.remaining <= 0)
        && account.is_due_a_check(TOP_UP_CHECK)
    {
        let (upstream, account) = (transaction.backend.upstream.clone(), account.clone());
        tokio::spawn(async move { upstream.internal_call(&account, path).await });
    }
}
