//! How replicas divide an account's permits. Each works out the same division from the same wants.

/// A replica keeps this many even when idle, so that it can go on serving if Redis is lost.
const FLOOR: usize = 2;

pub fn floor(limit: usize, members: usize) -> usize {
    FLOOR.min(limit / members.max(1))
}

/// What each replica keeps to while Redis is lost. Where the limit allows, room is left for one
/// that starts meanwhile, and so has no count to go by.
pub fn alone(limit: usize, members: usize) -> usize {
    let equal = limit.saturating_sub(FLOOR).checked_div(members).unwrap_or_default();
    // With more replicas than permits, the few that hold one may keep it.
    equal.max(floor(limit, members)).max(1)
}

/// `wants` is in an order that all replicas agree on. Whoever wants more and has least is served
/// first, and what nobody wants is spread evenly, ready for the next call. With too few permits to
/// go round, ties go to another replica each `turn`.
pub fn divide(limit: usize, wants: &[usize], turn: usize) -> Vec<usize> {
    let members = wants.len();
    let mut allocation = vec![floor(limit, members); members];
    let first = if limit < members { turn % members } else { 0 };
    for _ in allocation.iter().sum()..limit {
        let next = (first..members)
            .chain(0..first)
            .min_by_key(|member| (allocation[*member] >= wants[*member], allocation[*member]));
        next.into_iter().for_each(|member| allocation[member] += 1);
    }
    allocation
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn idle_replicas_keep_only_their_floor() {
        assert_eq!(divide(50, &[0, 0, 0], 1), [17, 17, 16]);
        assert_eq!(divide(50, &[0, 900, 0], 1), [2, 46, 2]);
        assert_eq!(divide(50, &[10, 900, 900], 1), [10, 20, 20]);
        assert_eq!(divide(2, &[0, 0, 5], 1), [0, 0, 2]);
    }

    #[test]
    fn one_permit_goes_to_each_in_turn() {
        assert_eq!([0, 1, 2].map(|turn| divide(1, &[9, 9], turn)), [[1, 0], [0, 1], [1, 0]]);
    }

    #[test]
    fn replicas_without_redis_leave_room_for_a_newcomer() {
        assert_eq!([0, 1, 2, 3, 25].map(|members| alone(50, members)), [2, 48, 24, 16, 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Default::default() })]

        #[test]
        fn shares_add_up_to_the_limit(limit in 1..200usize, wants in prop::collection::vec(0..300usize, 1..30)) {
            let allocation = divide(limit, &wants, 7);
            prop_assert_eq!(allocation.iter().sum::<usize>(), limit);
            prop_assert!(allocation.iter().all(|share| *share >= floor(limit, wants.len())));
        }
    }
}
