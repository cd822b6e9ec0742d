//! Whether a consumer may spend: its budget, its price cap, and the reserves of the others.

use std::time::Duration;

use super::consumers::{Consumer, Consumers};
use super::ledger::Ledger;
use crate::clock::Moment;
use crate::config::Amount;
use crate::problem::Problem;

/// The most that one request of `consumer`'s may cost now. `None` if no rule limits it.
pub fn allowance(
    consumer: &Consumer,
    all: &Consumers,
    ledger: &mut Ledger,
    now: Moment,
) -> Option<i64> {
    let limit = ledger.balance(now).map(|balance| balance.limit);
    let by_budget = consumer
        .rules
        .budget
        .map(|budget| budget.of(limit).map_or(0, |budget| budget - used(consumer, ledger)));
    let has_reserves = all.with_reserves().any(|other| other.name() != consumer.name());
    let by_reserves = has_reserves.then(|| spendable(consumer, all, ledger, now).unwrap_or(0));
    [consumer.rules.max_request_cost, by_budget, by_reserves].into_iter().flatten().min()
}

/// Whether any rule means nothing until the account's balance is known.
pub fn needs_balance(consumer: &Consumer, all: &Consumers) -> bool {
    matches!(consumer.rules.budget, Some(Amount::Percent(_)))
        || all.with_reserves().any(|other| other.name() != consumer.name())
}

/// Calls that are queued or under way count at their estimate, so a burst cannot overshoot.
pub fn check(
    consumer: &Consumer,
    all: &Consumers,
    ledger: &mut Ledger,
    cost: i64,
    now: Moment,
) -> Result<(), Problem> {
    if cost == 0 {
        return Ok(());
    }
    let name = consumer.name();
    if let Some(most) = consumer.rules.max_request_cost.filter(|most| cost > *most) {
        let message = format!(
            "this request would cost about {cost} credits, and consumer {name} has a max_request_cost of {most}; ask for less at a time, or raise it"
        );
        return Err(Problem::limit(message, None));
    }
    let balance = ledger.balance(now);
    let reset = ledger.reset();
    let refuse = |why: String, only_held: bool| {
        let wait = if only_held { Duration::from_secs(1) } else { reset.since(now) };
        Err(Problem::limit(
            format!(
                "{why}; it resets at {}, and cached data is still served",
                reset.new_york_text()
            ),
            Some(wait),
        ))
    };
    if let Some(budget) =
        consumer.rules.budget.and_then(|budget| budget.of(balance.map(|it| it.limit)))
        && used(consumer, ledger) + cost > budget
    {
        let why = format!(
            "consumer {name} has used {} of its budget of {budget} credits, and this request would cost about {cost}",
            used(consumer, ledger)
        );
        let unchecked = ledger.unchecked_by(name);
        if unchecked > 0 && ledger.spent_by(name) - unchecked + cost <= budget {
            let message = format!(
                "{why}; {unchecked} of those are for calls whose answers were lost, and come back if the upstream shows that they were not billed"
            );
            return Err(Problem {
                is_outage: true,
                ..Problem::limit(message, Some(Duration::from_secs(5)))
            });
        }
        return refuse(why, ledger.spent_by(name) + cost <= budget);
    }
    let Some(balance) = balance else {
        let must_wait = needs_balance(consumer, all) && !ledger.is_used() && ledger.held() > 0;
        return if must_wait {
            refuse(
                format!(
                    "consumer {name}'s share is not known until the upstream has answered once"
                ),
                true,
            )
        } else {
            Ok(())
        };
    };
    let kept = kept_for_others(consumer, all, ledger, balance.limit);
    let is_own = cost <= unspent_reserve(consumer, ledger, balance.limit);
    if kept > 0 && !is_own && cost > balance.remaining - ledger.held() - kept {
        let why = format!(
            "consumer {name} cannot spend about {cost} credits: {} are left, and {kept} are in the reserve of other consumers",
            balance.remaining
        );
        return refuse(why, cost <= balance.remaining - kept);
    }
    Ok(())
}

/// What `consumer` can still spend in this window, if the account's balance is known.
pub fn spendable(
    consumer: &Consumer,
    all: &Consumers,
    ledger: &mut Ledger,
    now: Moment,
) -> Option<i64> {
    let balance = ledger.balance(now)?;
    let shared =
        balance.remaining - ledger.held() - kept_for_others(consumer, all, ledger, balance.limit);
    let available =
        shared.max(unspent_reserve(consumer, ledger, balance.limit).min(balance.remaining));
    let budget = consumer.rules.budget.and_then(|budget| budget.of(Some(balance.limit)));
    Some(budget.map_or(available, |budget| available.min(budget - used(consumer, ledger))))
}

fn used(consumer: &Consumer, ledger: &Ledger) -> i64 {
    ledger.spent_by(consumer.name()) + ledger.held_by(consumer.name())
}

fn unspent_reserve(consumer: &Consumer, ledger: &Ledger, limit: i64) -> i64 {
    let reserve = consumer.rules.reserve.and_then(|reserve| reserve.of(Some(limit)));
    reserve.map_or(0, |reserve| (reserve - used(consumer, ledger)).max(0))
}

fn kept_for_others(consumer: &Consumer, all: &Consumers, ledger: &Ledger, limit: i64) -> i64 {
    let others = all.with_reserves().filter(|other| other.name() != consumer.name());
    others.map(|other| unspent_reserve(other, ledger, limit)).sum()
}
