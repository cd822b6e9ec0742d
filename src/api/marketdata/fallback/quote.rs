//! A provider's price in neutral terms, and the rules that keep a wrong one out.

use serde_json::Value;

use crate::clock::Moment;

/// Wider than this, the midpoint of two sides is not a price.
const WIDEST_SPREAD: f64 = 0.01;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quote {
    pub last: Option<f64>,
    /// Price and size.
    pub bid: Option<(f64, Option<u64>)>,
    pub ask: Option<(f64, Option<u64>)>,
    pub previous_close: Option<f64>,
    /// The whole market's last price in regular hours, on the day of `updated`.
    pub regular_price: Option<f64>,
    pub volume: Option<u64>,
    /// The provider's own time for it.
    pub updated: Moment,
}

/// What one answer says of one symbol.
#[derive(Debug, PartialEq)]
pub enum ProviderResult<T> {
    Some(T),
    /// The provider does not have it.
    Nothing,
    /// The answer is not what the provider documents.
    Garbled,
}

impl<T> From<Option<T>> for ProviderResult<T> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Nothing, Self::Some)
    }
}

impl Quote {
    pub fn mid(&self) -> Option<f64> {
        let sides = self
            .bid
            .zip(self.ask)
            .filter(|((bid, _), (ask, _))| bid <= ask && ask - bid <= bid * WIDEST_SPREAD);
        sides.map(|((bid, _), (ask, _))| (bid + ask) / 2.0).or(self.last)
    }

    pub fn checked(self) -> ProviderResult<Self> {
        (self.mid().is_some() && self.updated > Moment(0)).then_some(self).into()
    }
}

/// Providers write 0 for a price that they do not have. Past these limits a row would show 0 or `inf`.
pub fn price(value: &Value) -> Option<f64> {
    value.as_f64().filter(|price| (1e-6..1e9).contains(price))
}

pub fn count(value: &Value) -> Option<u64> {
    value.as_f64().filter(|count| *count >= 0.0).map(|count| count as u64)
}

pub fn epoch_seconds(value: &Value) -> Moment {
    Moment::from_seconds(value.as_f64().unwrap_or_default() as i64)
}
