//! Whose turn is next. Each consumer has a lane, and lanes take turns in proportion to their weight
//! (self-clocked fair queueing), so a long backlog in one lane never stands in front of another.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::budget::consumers::Lane;

/// The virtual time that one turn takes at weight 1.
const TURN: u64 = 1 << 20;

#[derive(Debug)]
pub struct FairQueue<T> {
    tickets: BTreeMap<u64, T>,
    lanes: BTreeMap<Arc<str>, LaneQueue>,
    issued: u64,
    virtual_now: u64,
}

#[derive(Debug)]
struct LaneQueue {
    tickets: BTreeSet<u64>,
    stride: u64,
    next_turn: u64,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { tickets: BTreeMap::new(), lanes: BTreeMap::new(), issued: 0, virtual_now: 0 }
    }
}

impl<T> FairQueue<T> {
    pub fn len(&self) -> usize {
        self.tickets.len()
    }

    pub fn waiting_in(&self, lane: &str) -> usize {
        self.lanes.get(lane).map_or(0, |line| line.tickets.len())
    }

    pub fn push(&mut self, item: T, lanes: &[Lane]) -> u64 {
        self.issued += 1;
        self.tickets.insert(self.issued, item);
        self.place(self.issued, lanes);
        self.issued
    }

    /// Makes `ticket` stand in exactly these lanes. It is served by whichever reaches it first.
    pub fn place(&mut self, ticket: u64, lanes: &[Lane]) {
        self.lanes.retain(|name, line| {
            if !lanes.iter().any(|lane| lane.name == *name) {
                line.tickets.remove(&ticket);
            }
            !line.tickets.is_empty()
        });
        for lane in lanes.iter().filter(|_| self.tickets.contains_key(&ticket)) {
            let stride = TURN / u64::from(lane.weight.max(1));
            let next_turn = self.virtual_now + stride;
            let new = || LaneQueue { tickets: BTreeSet::new(), stride, next_turn };
            let line = self.lanes.entry(lane.name.clone()).or_insert_with(new);
            line.stride = stride;
            line.tickets.insert(ticket);
        }
    }

    pub fn remove(&mut self, ticket: u64) -> Option<T> {
        self.place(ticket, &[]);
        self.tickets.remove(&ticket)
    }

    /// The next ticket in a lane that `may_go`, with that lane's name.
    pub fn pop(&mut self, may_go: impl Fn(&str) -> bool) -> Option<(u64, Arc<str>, T)> {
        let open = self.lanes.iter_mut().filter(|(name, _)| may_go(name));
        let (name, line) =
            open.min_by_key(|(_, line)| (line.next_turn, line.tickets.first().copied()))?;
        // A lane that was held back has not earned extra turns.
        self.virtual_now = self.virtual_now.max(line.next_turn);
        line.next_turn = self.virtual_now + line.stride;
        let (ticket, name) = (*line.tickets.first()?, name.clone());
        Some((ticket, name, self.remove(ticket)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lane(name: &str, weight: u32) -> Lane {
        Lane { name: name.into(), weight }
    }

    #[test]
    fn lanes_share_by_weight_and_keep_their_order() {
        let mut queue = FairQueue::default();
        for n in 0..400 {
            queue.push(("slow", n), &[lane("slow", 1)]);
            queue.push(("fast", n), &[lane("fast", 3)]);
        }
        let served: Vec<_> = (0..400).map(|_| queue.pop(|_| true).unwrap().2).collect();
        let slow: Vec<_> =
            served.iter().filter(|(lane, _)| *lane == "slow").map(|(_, n)| *n).collect();
        assert_eq!(slow, (0..100).collect::<Vec<_>>());
    }

    #[test]
    fn a_ticket_stands_in_a_waiters_lane_until_that_waiter_leaves() {
        let mut queue = FairQueue::default();
        let tickets: Vec<_> = (0..100).map(|n| queue.push(n, &[lane("backfill", 1)])).collect();
        queue.place(tickets[98], &[lane("backfill", 1), lane("gone", 9)]);
        queue.place(tickets[98], &[lane("backfill", 1)]);
        queue.place(tickets[99], &[lane("backfill", 1), lane("notebook", 2)]);
        let served: Vec<_> = std::iter::from_fn(|| Some(queue.pop(|_| true)?.2)).collect();
        assert_eq!(served, [99].into_iter().chain(0..99).collect::<Vec<_>>());
    }
}
