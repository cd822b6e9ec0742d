//! An invented market. Every number is a function of symbol, time, corporate actions and
//! revisions, so that two answers can be compared row by row whatever else each was asked.

pub mod bars;
pub mod noise;
pub mod options;
pub mod session;
pub mod stock;

use std::collections::HashMap;

use jiff::civil::Date;

use self::stock::{Event, Stock, Symbol};
use super::{Action, Revision, Tuning};
use crate::api::marketdata::calendar::Calendar;

/// Ten-thousandths of a dollar.
pub type Price = i64;
pub const CENT: Price = 100;
pub const DOLLAR: Price = 10_000;

pub fn dollars(price: Price) -> f64 {
    price as f64 / DOLLAR as f64
}

/// All that an answer depends on, besides the request, the caller and the time.
#[derive(Clone, Default)]
pub struct World {
    pub tuning: Tuning,
    pub calendar: Calendar,
    events: HashMap<Symbol, Vec<Event>>,
    revisions: HashMap<Symbol, HashMap<Date, Revision>>,
}

impl World {
    pub fn tune(&mut self, change: impl FnOnce(&mut Tuning)) {
        change(&mut self.tuning);
        self.calendar = Calendar::with_closures(self.tuning.closures.iter().copied());
    }

    pub fn add_action(&mut self, symbol: &str, ex_date: Date, action: Action) {
        let Some(symbol) = Symbol::parse(symbol) else { return };
        let Some(event) = self.stock(symbol).map(|stock| stock.event(ex_date, action)) else {
            return;
        };
        self.events.entry(symbol).or_default().push(event);
    }

    pub fn revise(&mut self, symbol: &str, day: Date, revision: Revision) {
        if let Some(symbol) = Symbol::parse(symbol) {
            self.revisions.entry(symbol).or_default().insert(day, revision);
        }
    }

    /// `None` if the symbol is well formed but not listed.
    pub fn stock(&self, symbol: Symbol) -> Option<Stock<'_>> {
        Stock::listed(
            symbol,
            self.events.get(&symbol).map_or(&[], Vec::as_slice),
            self.revisions.get(&symbol),
        )
    }
}
