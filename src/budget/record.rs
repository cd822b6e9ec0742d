//! A ledger as JSON, on disk and in Redis. Stored formats 1 and 2 differ only in optional fields, so
//! replicas of both can keep to one budget. Renaming a field here changes the format.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::allowance::Allowance;
use super::balance::{Balance, Style};
use super::budgets::{Budget, Budgets};
use super::ledger::{Closed, Ledger, PastWindow, Pause};
use crate::clock::Moment;

/// Times are milliseconds since 1970.
#[derive(Serialize, Deserialize)]
struct LedgerRecord {
    origin: u64,
    budgets: BudgetsRecord,
    allowance: AllowanceRecord,
    pause: Option<PauseRecord>,
    spent: Spending,
    elsewhere: BTreeMap<u64, Spending>,
    own_reset: i64,
    /// Format 1 lacks these two. This is the window, its reset, and what each consumer spent in it.
    #[serde(default)]
    previous: Option<(i64, i64, Spending)>,
    #[serde(default)]
    last_seen: i64,
}

type Spending = BTreeMap<Arc<str>, i64>;

#[derive(Serialize, Deserialize)]
struct BudgetsRecord {
    all: Vec<BudgetRecord>,
    main: usize,
}

#[derive(Serialize, Deserialize)]
struct BudgetRecord {
    name: String,
    balance: BalanceRecord,
    is_secondary: bool,
}

#[derive(Serialize, Deserialize)]
struct BalanceRecord {
    limit: i64,
    remaining: i64,
    reset: i64,
    window: i64,
    heard: i64,
    #[serde(with = "StyleRecord")]
    style: Style,
    longest: Duration,
    confirmed: i64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Style")]
enum StyleRecord {
    Dated,
    Countdown,
    Refilling,
}

#[derive(Serialize, Deserialize)]
struct AllowanceRecord {
    charges: Vec<(i64, i64)>,
    total: i64,
}

#[derive(Serialize, Deserialize)]
struct PauseRecord {
    until: i64,
    #[serde(with = "ClosedRecord")]
    reason: Closed,
    cut_short: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Closed")]
enum ClosedRecord {
    CreditsGone,
    RetryAfter,
    SecondAddress,
    Rate,
}

impl Ledger {
    pub fn encode(&self) -> Option<Vec<u8>> {
        let budget = |Budget { name, balance, is_secondary, .. }: &Budget| {
            let Balance { limit, remaining, reset, window, heard, style, longest, confirmed } =
                *balance;
            let (reset, heard) = (reset.0, heard.0);
            let balance =
                BalanceRecord { limit, remaining, reset, window, heard, style, longest, confirmed };
            BudgetRecord { name: name.clone(), balance, is_secondary: *is_secondary }
        };
        let record = LedgerRecord {
            origin: self.origin,
            budgets: BudgetsRecord {
                all: self.budgets.all.iter().map(budget).collect(),
                main: self.budgets.main,
            },
            allowance: AllowanceRecord {
                charges: self.allowance.charges.iter().map(|(at, cost)| (at.0, *cost)).collect(),
                total: self.allowance.total,
            },
            pause: self.pause.map(|Pause { until, reason, cut_short }| PauseRecord {
                until: until.0,
                reason,
                cut_short,
            }),
            spent: self.spent.clone(),
            elsewhere: self.elsewhere.clone(),
            own_reset: self.own_reset.0,
            previous: self.previous.clone().map(|it| (it.window, it.reset.0, it.spent)),
            last_seen: self.last_seen.0,
        };
        serde_json::to_vec(&record).ok()
    }

    pub fn decode(json: &[u8]) -> Option<Self> {
        let LedgerRecord {
            origin,
            budgets,
            allowance,
            pause,
            spent,
            elsewhere,
            own_reset,
            previous,
            last_seen,
        } = serde_json::from_slice(json).ok()?;
        let budget = |BudgetRecord { name, balance, is_secondary }| {
            let BalanceRecord { limit, remaining, reset, window, heard, style, longest, confirmed } =
                balance;
            let (reset, heard) = (Moment(reset), Moment(heard));
            let balance =
                Balance { limit, remaining, reset, window, heard, style, longest, confirmed };
            Budget { name, balance, is_secondary, in_flight: 0, readings: 0 }
        };
        Some(Self {
            origin,
            budgets: Budgets {
                all: budgets.all.into_iter().map(budget).collect(),
                main: budgets.main,
                ..Budgets::default()
            },
            allowance: Allowance {
                charges: allowance
                    .charges
                    .into_iter()
                    .map(|(at, cost)| (Moment(at), cost))
                    .collect(),
                total: allowance.total,
            },
            pause: pause.map(|PauseRecord { until, reason, cut_short }| Pause {
                until: Moment(until),
                reason,
                cut_short,
            }),
            spent,
            elsewhere,
            own_reset: Moment(own_reset),
            previous: previous.map(|(window, reset, spent)| PastWindow {
                window,
                reset: Moment(reset),
                spent,
            }),
            last_seen: Moment(last_seen),
            ..Self::default()
        })
    }
}
