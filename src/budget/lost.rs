//! Calls whose response was lost, and so may have been billed.
//!
//! Such a call counts at its estimate until a later balance shows what it cost. That is the balance
//! when it was sent, less the known cost of the calls sent since, less the balance now. Anything
//! else that spent meanwhile makes it look more expensive, never cheaper.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::CHEAP;
use super::balance::Balance;
use crate::observe::usage::Tally;

/// Past this, the oldest stay counted at their estimate.
const MAX_LOST: usize = 1024;

/// What a lost call was billed at most, once that is known.
pub type Bill = Arc<OnceLock<i64>>;

#[derive(Clone, Debug, Default)]
pub struct CallLog {
    sent: u64,
    /// The calls on the wire, and the lost ones.
    calls: Vec<SentCall>,
    /// The window, and its balance when no call was open, less every known cost since. Unlike a
    /// call's own expectation, it allows for the calls that were already on the wire.
    baseline: Option<(i64, i64)>,
}

#[derive(Clone, Debug)]
struct SentCall {
    number: u64,
    /// The window, and what would be left in it had this call cost nothing.
    expected: Option<(i64, i64)>,
    was_alone: bool,
    sent: Instant,
    lost: Option<LostCall>,
}

#[derive(Clone, Debug)]
pub struct LostCall {
    pub consumer: Arc<str>,
    pub estimate: i64,
    /// False if it may have cost more than its estimate.
    pub is_bounded: bool,
    /// The upstream may be working on it until then, so an earlier balance shows nothing.
    pub check_after: Instant,
    pub tally: Arc<Tally>,
    pub bill: Bill,
}

impl CallLog {
    /// Returns the call's number.
    pub fn begin(&mut self, balance: Option<&Balance>) -> u64 {
        let expected = balance.and_then(Balance::reading).map(|it| (it.window, it.remaining));
        let was_alone = self.calls.is_empty();
        if was_alone {
            self.baseline = expected;
        }
        self.sent += 1;
        self.calls.push(SentCall {
            number: self.sent,
            expected,
            was_alone,
            sent: Instant::now(),
            lost: None,
        });
        self.sent
    }

    pub fn lose(&mut self, number: u64, lost: LostCall) {
        if let Some(call) = self.calls.iter_mut().find(|call| call.number == number) {
            call.lost = Some(lost);
        }
        if self.calls.iter().filter(|call| call.lost.is_some()).count() > MAX_LOST
            && let Some(oldest) = self.calls.iter().position(|call| call.lost.is_some())
        {
            self.calls.remove(oldest);
        }
    }

    /// A call was answered. `balance` is the ledger's, if the response reported one. Returns the
    /// corrections to consumers' spending.
    pub fn answer(
        &mut self,
        number: u64,
        cost: i64,
        balance: Option<&Balance>,
    ) -> Vec<(Arc<str>, i64)> {
        let place = self.calls.iter().position(|call| call.number == number);
        let asked = place.map(|place| self.calls.remove(place).sent);
        let earlier = self.calls.iter_mut().filter(|call| call.number < number);
        earlier
            .filter_map(|call| call.expected.as_mut())
            .chain(&mut self.baseline)
            .for_each(|(_, remaining)| *remaining -= cost);
        let (Some(balance), mut corrections) = (balance, Vec::new()) else { return Vec::new() };
        let (is_quiet, is_only_one) =
            (self.calls.iter().all(|call| call.lost.is_some()), self.calls.len() == 1);
        self.calls.retain(|call| {
            let Some(lost) = call.lost.as_ref().filter(|lost| asked >= Some(lost.check_after))
            else {
                return true;
            };
            let Some((_, expected)) = call.expected.filter(|(window, _)| *window == balance.window)
            else {
                return false;
            };
            let baseline = self.baseline.filter(|(window, _)| *window == balance.window);
            let expected = baseline.map_or(expected, |(_, remaining)| remaining.min(expected));
            let shortfall = (expected - balance.remaining).max(0);
            // The calls still on the wire may account for it.
            if shortfall > CHEAP && !is_quiet {
                return true;
            }
            let billed = if lost.is_bounded { shortfall.min(lost.estimate) } else { shortfall };
            if call.was_alone && is_only_one {
                lost.tally.spend(billed);
            }
            let _ = lost.bill.set(billed);
            corrections.push((lost.consumer.clone(), billed - lost.estimate));
            false
        });
        corrections
    }

    /// What `consumer`'s lost calls count for until they are checked.
    pub fn unchecked(&self, consumer: &str) -> i64 {
        let lost = self.calls.iter().filter_map(|call| call.lost.as_ref());
        lost.filter(|lost| *lost.consumer == *consumer).map(|lost| lost.estimate).sum()
    }

    /// Their window is over.
    pub fn forget_lost(&mut self) {
        self.calls.retain(|call| call.lost.is_none());
    }
}
