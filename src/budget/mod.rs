//! What an account may spend and who spent it: the ledger, the rate-limit headers that feed it, and
//! the limits of each consumer. Nothing here does I/O.

mod allowance;
pub mod balance;
pub mod budgets;
pub mod consumers;
pub mod dialects;
pub mod guard;
pub mod ledger;
pub mod lost;
mod pace;
mod record;
pub mod signals;

/// A call that costs at most this is repeated without first finding out whether it was billed.
pub const CHEAP: i64 = 10;
