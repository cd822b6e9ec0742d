//! A configured rate, for an API that reports no budget. The window slides, so the rate holds
//! wherever the upstream's own windows happen to begin.

use std::collections::VecDeque;
use std::time::Duration;

use crate::clock::Moment;
use crate::config::Rate;

#[derive(Clone, Debug, Default)]
pub struct Allowance {
    /// When each charge stops counting, earliest first.
    pub(super) charges: VecDeque<(Moment, i64)>,
    pub(super) total: i64,
}

impl Allowance {
    pub fn used(&mut self, now: Moment) -> i64 {
        while let Some((_, cost)) = self.charges.pop_front_if(|(expires, _)| *expires <= now) {
            self.total -= cost;
        }
        self.total
    }

    /// When `cost` will fit, if it does not now. One that exceeds the whole rate goes alone.
    pub fn full_until(&mut self, rate: Rate, cost: i64, now: Moment) -> Option<Moment> {
        let mut excess = self.used(now) + cost.min(rate.count) - rate.count;
        let mut until = None;
        for (expires, freed) in &self.charges {
            if excess <= 0 {
                break;
            }
            (until, excess) = (Some(*expires), excess - freed);
        }
        until
    }

    pub fn charge(&mut self, rate: Rate, cost: i64, now: Moment) {
        // A call arrives a little after it is sent, and the upstream counts from then. Rounding
        // up also keeps the list to about a thousand entries.
        let step = (rate.per.as_millis() as i64 / 1000).max(1);
        let expires = now + rate.per + (rate.per / 20).min(Duration::from_millis(250));
        let expires = Moment(expires.0.div_euclid(step).saturating_add(1).saturating_mul(step));
        match self.charges.back_mut() {
            Some((latest, charged)) if *latest >= expires => *charged += cost,
            _ => self.charges.push_back((expires, cost)),
        }
        self.total += cost;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_window_ever_holds_more_than_the_rate(calls in prop::collection::vec((0..900i64, 1..4i64), 1..200)) {
            let rate = Rate { count: 10, per: Duration::from_secs(5) };
            let (mut allowance, mut now, mut sent) = (Allowance::default(), Moment(0), Vec::new());
            for (pause, cost) in calls {
                now.0 += pause;
                let until = allowance.full_until(rate, cost, now).unwrap_or(now);
                prop_assert!(until.since(now) < rate.per + Duration::from_millis(300));
                now = until;
                prop_assert_eq!(allowance.full_until(rate, cost, now), None);
                allowance.charge(rate, cost, now);
                sent.push((now, cost));
                prop_assert!(sent.iter().filter(|(at, _)| now.since(*at) <= rate.per).map(|(_, cost)| cost).sum::<i64>() <= rate.count);
            }
        }
    }
}
