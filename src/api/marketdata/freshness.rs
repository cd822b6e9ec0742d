//! How long a stored answer may be served. An entry records its TTL class and not a length of
//! time, so that it serves consumers with different needs and follows a reload.

use std::time::Duration;

use smallvec::SmallVec;

use super::calendar::Calendar;
use super::class::DataClass;
use super::hours::{Instrument, Phase, next_turn};
use crate::clock::Moment;
use crate::config::Lifetimes;

const FIRST_RECHECK: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TtlClass {
    Trading,
    /// It may be trading. The lifetime grows with the time that it has been seen unchanged.
    Quiet,
    Closed,
    History,
    /// History that looks incomplete or wrong. Its lifetime grows in the same way.
    Unconfirmed,
    Reference,
    Brief,
    Shortest,
}

/// How old an answer may be when the upstream fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decay {
    Never,
    ByTradingTime(Instrument),
    ByWallClock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Freshness {
    pub sent: Moment,
    pub ttl: TtlClass,
    /// For how long before `sent` the data had been seen the same.
    pub unchanged: Duration,
    pub fresh_before: Moment,
    pub decay: Decay,
    pub usable_before: Moment,
}

/// What one request will accept.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    pub lifetimes: Lifetimes,
    /// The consumer's age for live data.
    pub live: Duration,
    /// The request's `max-age`.
    pub oldest: Duration,
    /// The request's `max-stale`.
    pub max_stale: Option<Duration>,
}

impl Freshness {
    pub fn new(class: DataClass, sent: Moment, calendar: &Calendar) -> Self {
        let hours = match class {
            DataClass::History => {
                return Self {
                    sent,
                    ttl: TtlClass::History,
                    unchanged: Duration::ZERO,
                    fresh_before: Moment::NEVER,
                    decay: Decay::Never,
                    usable_before: Moment::NEVER,
                };
            }
            DataClass::Live { instrument, .. } => instrument,
            _ => Instrument::Stock,
        };
        let (phase, fresh_before) = hours.phase(sent, calendar);
        let (ttl, decay) = match (class, phase) {
            (DataClass::Live { .. }, Phase::Trading) => {
                (TtlClass::Trading, Decay::ByTradingTime(hours))
            }
            (DataClass::Live { .. }, Phase::MayTrade) => {
                (TtlClass::Quiet, Decay::ByTradingTime(hours))
            }
            (DataClass::Live { .. }, Phase::Closed) => {
                (TtlClass::Closed, Decay::ByTradingTime(hours))
            }
            (DataClass::Reference, _) => (TtlClass::Reference, Decay::Never),
            (DataClass::Brief, _) => (TtlClass::Brief, Decay::Never),
            _ => (TtlClass::Shortest, Decay::ByWallClock),
        };
        let undated = matches!(class, DataClass::Live { dated: false, .. });
        Self {
            sent,
            ttl,
            unchanged: Duration::ZERO,
            fresh_before,
            decay,
            usable_before: if undated { Moment::NEVER } else { next_turn(sent, calendar) },
        }
    }

    /// For an answer that says there is nothing, or that may be incomplete.
    pub fn unproven(class: DataClass, sent: Moment, calendar: &Calendar) -> Self {
        let ttl = match class {
            DataClass::Live { .. } => TtlClass::Trading,
            DataClass::Unknown => TtlClass::Shortest,
            _ => TtlClass::Brief,
        };
        Self { ttl, ..Self::new(DataClass::Unknown, sent, calendar) }
    }

    /// The data is the same as it was at `earlier`, so it may be kept for longer.
    pub fn unchanged_since(self, earlier: &Self) -> Self {
        if !self.can_grow() || self.ttl != earlier.ttl || self.sent < earlier.sent {
            return self;
        }
        Self { unchanged: earlier.unchanged.saturating_add(self.sent.since(earlier.sent)), ..self }
    }

    pub fn can_grow(&self) -> bool {
        matches!(self.ttl, TtlClass::Quiet | TtlClass::Unconfirmed)
    }

    /// History that looks incomplete or wrong is not final yet.
    pub fn unconfirmed_if(self, is_doubtful: impl FnOnce() -> bool) -> Self {
        if self.ttl == TtlClass::History && is_doubtful() {
            Self { ttl: TtlClass::Unconfirmed, ..self }
        } else {
            self
        }
    }

    /// Whether it is of a session that may not be over.
    pub fn is_live(&self) -> bool {
        matches!(self.ttl, TtlClass::Trading | TtlClass::Quiet | TtlClass::Closed)
    }

    pub fn is_history(&self) -> bool {
        matches!(self.ttl, TtlClass::History | TtlClass::Unconfirmed)
    }

    pub fn lifetime(&self, tolerance: &Tolerance) -> Duration {
        let Tolerance { lifetimes, live, .. } = tolerance;
        match self.ttl {
            TtlClass::Trading => *live,
            TtlClass::Quiet => live.saturating_add(self.unchanged).min(lifetimes.quiet).max(*live),
            TtlClass::Unconfirmed => {
                FIRST_RECHECK.saturating_add(self.unchanged).min(lifetimes.history)
            }
            TtlClass::Closed => lifetimes.closed.max(*live),
            TtlClass::History => lifetimes.history,
            TtlClass::Reference => lifetimes.reference,
            TtlClass::Brief => lifetimes.brief,
            TtlClass::Shortest => lifetimes.max_age.min(*live),
        }
    }

    /// An answer from the future means that the clock was set back, and then its age is unknown.
    pub fn is_fresh(&self, now: Moment, tolerance: &Tolerance) -> bool {
        self.sent <= now
            && now < self.fresh_before
            && now.since(self.sent) < self.lifetime(tolerance).min(tolerance.oldest)
    }

    /// Whether it may be served stale when no fresh answer can be had.
    pub fn is_usable(&self, now: Moment, tolerance: &Tolerance, calendar: &Calendar) -> bool {
        let age = now.since(self.sent);
        if let Some(max_stale) = tolerance.max_stale {
            return age <= self.lifetime(tolerance).min(tolerance.oldest).saturating_add(max_stale);
        }
        let within = |bound| match self.decay {
            _ if now < self.sent || now >= self.usable_before => self.is_history(),
            Decay::Never => true,
            Decay::ByTradingTime(instrument) => {
                !instrument.traded_longer_than(bound, self.sent, now, calendar)
            }
            Decay::ByWallClock => age <= bound,
        };
        age < tolerance.oldest
            && (self.is_fresh(now, tolerance)
                || tolerance.lifetimes.stale_if_error.is_none_or(within))
    }
}

/// The freshness of each part of an answer, which holds for as long as all of them do.
#[derive(Clone, Debug, Default)]
pub struct FreshnessSet(SmallVec<[Freshness; 1]>);

impl FreshnessSet {
    pub fn add(&mut self, part: Freshness) {
        match self.0.iter_mut().find(|known| (known.ttl, known.decay) == (part.ttl, part.decay)) {
            Some(known) => {
                known.sent = known.sent.min(part.sent);
                known.unchanged = known.unchanged.min(part.unchanged);
                known.fresh_before = known.fresh_before.min(part.fresh_before);
                known.usable_before = known.usable_before.min(part.usable_before);
            }
            None => self.0.push(part),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Freshness> {
        self.0.iter()
    }

    pub fn oldest(&self) -> Option<&Freshness> {
        self.0.iter().min_by_key(|part| part.sent)
    }

    pub fn are_fresh(&self, now: Moment, tolerance: &Tolerance) -> bool {
        !self.0.is_empty() && self.0.iter().all(|part| part.is_fresh(now, tolerance))
    }

    pub fn are_usable(&self, now: Moment, tolerance: &Tolerance, calendar: &Calendar) -> bool {
        !self.0.is_empty() && self.0.iter().all(|part| part.is_usable(now, tolerance, calendar))
    }
}

impl FromIterator<Freshness> for FreshnessSet {
    fn from_iter<I: IntoIterator<Item = Freshness>>(parts: I) -> Self {
        let mut all = Self::default();
        parts.into_iter().for_each(|part| all.add(part));
        all
    }
}
