//! The order of cache writes. Wall-clock time cannot give it: two requests can be sent in the same
//! millisecond, and the clock can be set back.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::clock::Moment;

/// When a request was sent or an invalidation was made, in microseconds on a clock that only runs
/// forward. It is never behind the wall clock, so replicas can compare their versions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u64);

impl Version {
    /// Redis scripts count in floating point, which is exact well past this.
    const LARGEST: u64 = 1 << 52;

    pub fn at(time: Moment) -> Self {
        Self(time.0.max(0).unsigned_abs().saturating_mul(1000).min(Self::LARGEST))
    }
}

/// A hybrid logical clock. While the wall clock is behind it, it keeps the monotonic clock's pace.
#[derive(Debug)]
pub struct VersionClock {
    latest: Version,
    read_at: Instant,
}

impl Default for VersionClock {
    fn default() -> Self {
        Self { latest: Version(0), read_at: Instant::now() }
    }
}

impl VersionClock {
    /// A version later than `floor`, and later than any that this clock has given before.
    pub fn next_after(&mut self, floor: Version) -> Version {
        let earlier = std::mem::replace(&mut self.read_at, Instant::now());
        let elapsed = self.read_at.duration_since(earlier).as_micros() as u64;
        self.latest.0 = (self.latest.0 + elapsed).max(floor.0.min(2 * Version::LARGEST - 1)) + 1;
        self.latest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_rise_while_the_wall_clock_stands_still_or_goes_back() {
        let mut clock = VersionClock::default();
        let versions = [5000, 5000, 1000, 9000].map(|ms| clock.next_after(Version::at(Moment(ms))));
        assert!(versions.is_sorted_by(|earlier, later| earlier < later));
        assert!(versions[3] > Version::at(Moment(9000)));
    }
}
