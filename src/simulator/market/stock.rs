//! Symbols and their prices. A symbol's spelling decides how it behaves, so that a test gets an
//! unknown (`ZZ…`), thinly traded (`THIN…`) or newly listed (`NEW…`) one with no set-up.

use std::collections::HashMap;

use jiff::civil::{Date, date};

use super::noise::Noise;
use super::session::{Tick, midnight};
use super::{CENT, Price, dollars};
use crate::api::marketdata::calendar::OPEN;
use crate::clock::Moment;
use crate::simulator::{Action, Revision};

const HISTORY_BEGINS: Date = date(1990, 1, 2);
const NEW_LISTINGS_BEGIN: Date = date(2026, 2, 2);

/// The period in seconds and the reach of each wave in a price.
const WAVES: [(i64, f64); 6] = [
    (34_000_000, 0.22),
    (2_600_000, 0.06),
    (260_000, 0.018),
    (13_000, 0.005),
    (1_100, 0.0016),
    (70, 0.0004),
];

/// Well formed and in upper case, padded with zeros.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Symbol([u8; 8]);

impl Symbol {
    /// One to six letters or digits that start with a letter, and an optional class such as `.B`.
    pub fn parse(text: &str) -> Option<Self> {
        let (root, class) = text.split_once('.').unwrap_or((text, "A"));
        let well_formed = root.len() <= 6
            && root.starts_with(|first: char| first.is_ascii_alphabetic())
            && root.bytes().all(|byte| byte.is_ascii_alphanumeric())
            && matches!(class.as_bytes(), [letter] if letter.is_ascii_alphabetic());
        let mut bytes = [0; 8];
        bytes.get_mut(..text.len())?.copy_from_slice(text.as_bytes());
        bytes.make_ascii_uppercase();
        well_formed.then_some(Self(bytes))
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default().trim_end_matches('\0')
    }
}

/// A corporate action, as what it multiplies prices by.
#[derive(Clone, Copy)]
pub struct Event {
    ex_date: Date,
    factor: f64,
    is_split: bool,
}

/// Which actions a caller wants history adjusted for.
#[derive(Clone, Copy)]
pub struct Adjust {
    pub splits: bool,
    pub dividends: bool,
}

#[derive(Clone, Copy)]
pub struct Stock<'a> {
    pub symbol: Symbol,
    pub noise: Noise,
    pub first_day: Date,
    pub is_thin: bool,
    /// The level its price wanders around, in cents.
    level: f64,
    events: &'a [Event],
    revisions: Option<&'a HashMap<Date, Revision>>,
}

impl<'a> Stock<'a> {
    pub fn listed(
        symbol: Symbol,
        events: &'a [Event],
        revisions: Option<&'a HashMap<Date, Revision>>,
    ) -> Option<Self> {
        let name = symbol.as_str();
        let noise = Noise::of(name);
        (!name.starts_with("ZZ")).then(|| Self {
            symbol,
            noise,
            first_day: if name.starts_with("NEW") { NEW_LISTINGS_BEGIN } else { HISTORY_BEGINS },
            is_thin: name.starts_with("THIN"),
            level: (6_000 + noise.below(54_000)) as f64,
            events,
            revisions,
        })
    }

    /// The raw price at `second`, in whole cents, on the scale that holds on `date`.
    pub fn price(&self, date: Date, second: i64) -> Price {
        let mut drift = 0.0;
        for (period, reach) in WAVES {
            drift += reach * self.noise.wave(second, period);
        }
        let past = self.events.iter().filter(|event| event.ex_date <= date);
        let scale: f64 = past.map(|event| event.factor).product();
        let cents = (self.level * drift.exp() * scale) as i64;
        // The last few cents follow the clock, so that neighbouring seconds never share a price.
        ((cents - cents % 7).max(7) + (second * 3).rem_euclid(7)) * CENT
    }

    /// Shares traded in the session so far. It grows every second.
    pub fn volume(&self, tick: Tick) -> i64 {
        let pace = self.pace();
        let today = pace + self.noise.at(tick.session.midnight).below(pace);
        today * (tick.second.min(tick.session.close) - tick.session.open + 1)
            + self.volume_correction(tick.session.date)
    }

    pub fn revision(&self, day: Date) -> Option<Revision> {
        self.revisions?.get(&day).copied()
    }

    pub fn volume_correction(&self, day: Date) -> i64 {
        if let Some(Revision::Corrected(more)) = self.revision(day) { more } else { 0 }
    }

    /// Shares a second on a slow day.
    pub fn pace(&self) -> i64 {
        if self.is_thin { 2 } else { 60 + self.noise.at(0).below(900) }
    }

    /// What a raw price and a raw volume of `date` are multiplied by, as seen at `now`.
    pub fn adjustment(&self, date: Date, now: Moment, adjust: Adjust) -> (f64, f64) {
        let applies = |event: &&Event| {
            let wanted = if event.is_split { adjust.splits } else { adjust.dividends };
            wanted && date < event.ex_date && now >= Moment::at_minute(event.ex_date, OPEN)
        };
        self.events.iter().filter(applies).fold((1.0, 1.0), |(price, volume), event| {
            (price * event.factor, if event.is_split { volume / event.factor } else { volume })
        })
    }

    pub fn event(&self, ex_date: Date, action: Action) -> Event {
        let factor = match action {
            Action::Split(shares) => 1.0 / f64::from(shares.max(1)),
            Action::Dividend(amount) => {
                let share = amount / dollars(self.price(ex_date, midnight(ex_date)));
                if share > 0.0 { 1.0 - share.min(0.99) } else { 1.0 }
            }
        };
        Event { ex_date, factor, is_split: matches!(action, Action::Split(_)) }
    }
}
