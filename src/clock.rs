//! Wall-clock time. Ages are measured on it, because laptops sleep; waits use the monotonic clock.

use std::ops::{Add, Sub};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use jiff::Timestamp;
use jiff::civil::{Date, DateTime};
use jiff::tz::{self, TimeZone};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::version::{Version, VersionClock};

/// Compiled in, so that an image with no zone files keeps market time.
pub static NEW_YORK: TimeZone = tz::get!("America/New_York");

/// Milliseconds since the Unix epoch. Arithmetic saturates, since outside input sets these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub i64);

impl Moment {
    pub const NEVER: Self = Self(i64::MAX);

    pub fn from_seconds(seconds: i64) -> Self {
        Self(seconds.saturating_mul(1000))
    }

    pub fn from_new_york(time: DateTime) -> Self {
        NEW_YORK.to_timestamp(time).map_or(Self::NEVER, Self::from)
    }

    /// `minute` minutes into `day` on a New York clock face; 1440 is the next midnight.
    pub fn at_minute(day: Date, minute: u16) -> Self {
        let time = DateTime::from(day).saturating_add(Duration::from_secs(u64::from(minute) * 60));
        Self::from_new_york(time)
    }

    pub fn seconds(self) -> i64 {
        self.0.div_euclid(1000)
    }

    /// Zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }

    pub fn timestamp(self) -> Timestamp {
        let limit = if self.0 < 0 { Timestamp::MIN } else { Timestamp::MAX };
        Timestamp::from_millisecond(self.0).unwrap_or(limit)
    }

    pub fn new_york(self) -> DateTime {
        NEW_YORK.to_datetime(self.timestamp())
    }

    /// Such as `2026-03-10 09:30:00 EDT`: the form the vendor's support asks for.
    pub fn new_york_text(self) -> String {
        let zoned = self.timestamp().to_zoned_datetime(NEW_YORK.clone());
        zoned.strftime("%Y-%m-%d %H:%M:%S %Z").to_string()
    }
}

fn millis(span: Duration) -> i64 {
    i64::try_from(span.as_millis()).unwrap_or(i64::MAX)
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(millis(span)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(millis(span)))
    }
}

impl From<Timestamp> for Moment {
    fn from(time: Timestamp) -> Self {
        Self(time.as_millisecond())
    }
}

impl From<SystemTime> for Moment {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).map_or(0, millis))
    }
}

/// Both clocks, read together. The monotonic one stands still while the machine sleeps.
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch(Moment, Instant);

impl Stopwatch {
    pub fn start(clock: &Clock) -> Self {
        Self(clock.now(), Instant::now())
    }

    /// What the wall clock would show if the machine had not slept.
    pub fn awake_time(&self) -> Moment {
        self.0 + self.1.elapsed()
    }

    pub fn has_slept(&self, now: Moment) -> bool {
        now.since(self.awake_time()) > Duration::from_secs(60)
    }
}

/// The system's clock, unless the simulator or the demo has moved it. Clones move together.
#[derive(Clone, Debug, Default)]
pub struct Clock(Arc<Setting>);

#[derive(Debug, Default)]
struct Setting {
    frozen: AtomicBool,
    /// The time itself when frozen, else the distance from the system's.
    millis: AtomicI64,
    versions: Mutex<VersionClock>,
}

impl Clock {
    pub fn now(&self) -> Moment {
        let base = if self.0.frozen.load(Relaxed) { 0 } else { system_now().0 };
        Moment(base.saturating_add(self.0.millis.load(Relaxed)))
    }

    /// Later than every version that was given or observed before.
    pub fn next_version(&self) -> Version {
        self.0.versions.lock().next_after(Version::at(self.now()))
    }

    /// Takes note of a version from the disk or another replica, so that later writes outrank it.
    pub fn observe(&self, version: Version) {
        self.0.versions.lock().next_after(version);
    }

    /// Jumps to `time` and runs on from there.
    pub fn run_from(&self, time: Moment) {
        self.0.millis.store(time.0.saturating_sub(system_now().0), Relaxed);
        self.0.frozen.store(false, Relaxed);
    }

    /// Jumps to `time` and stays there.
    pub fn freeze_at(&self, time: Moment) {
        self.0.millis.store(time.0, Relaxed);
        self.0.frozen.store(true, Relaxed);
    }
}

#[expect(clippy::disallowed_methods, reason = "the one place that reads the system's clock")]
fn system_now() -> Moment {
    SystemTime::now().into()
}
