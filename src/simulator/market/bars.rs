//! Candles. A day's bar samples the price rather than adding up its minutes, so that decades of
//! them stay cheap: it shares their open and close, but its high, low and volume are its own.

use super::session::{Tick, TradingSession};
use super::stock::Stock;
use super::{CENT, Price};
use crate::simulator::Revision;

const SECONDS_BETWEEN_SAMPLES: usize = 30 * 60;

#[derive(Clone, Copy)]
pub struct Bar {
    pub start: i64,
    pub open: Price,
    pub high: Price,
    pub low: Price,
    pub close: Price,
    pub volume: i64,
}

impl Bar {
    pub fn followed_by(self, later: Self) -> Self {
        Self {
            high: self.high.max(later.high),
            low: self.low.min(later.low),
            close: later.close,
            volume: self.volume.saturating_add(later.volume),
            ..self
        }
    }

    pub fn adjusted(self, (by_price, by_volume): (f64, f64)) -> Self {
        let scale = |price: Price| (price as f64 * by_price).round() as Price;
        Self {
            start: self.start,
            open: scale(self.open),
            high: scale(self.high),
            low: scale(self.low),
            close: scale(self.close),
            volume: (self.volume as f64 * by_volume).round() as i64,
        }
    }
}

/// The session's bar, as it stands at `tick`.
pub fn daily(stock: &Stock, tick: Tick) -> Option<Bar> {
    let Tick { session, second } = tick;
    if !trades_in(stock, session) {
        return None;
    }
    let price = |second| stock.price(session.date, second);
    let (open, close) = (price(session.open), price(second));
    let samples = (session.open..second).step_by(SECONDS_BETWEEN_SAMPLES).map(price);
    let (low, high) = samples.fold((close, close), |(low, high), p| (low.min(p), high.max(p)));
    let (above, below) = wicks(stock, session.midnight, open / 400);
    let (start, volume) = (session.midnight, stock.volume(tick));
    let mut bar = Bar { start, open, high: high + above, low: low - below, close, volume };
    spoil_if_defective(stock, session, &mut bar);
    Some(bar)
}

/// The session's bars of `minutes` each, counted from its open, as they stand at `tick`.
pub fn intraday(stock: &Stock, tick: Tick, minutes: i64) -> Vec<Bar> {
    let Tick { session, second } = tick;
    let mut bars: Vec<Bar> = Vec::new();
    if !trades_in(stock, session) {
        return bars;
    }
    for start in (session.open..session.close.min(second + 1)).step_by(60) {
        let Some(minute) = minute(stock, tick, start) else { continue };
        let start = start - (start - session.open) % (minutes * 60);
        match bars.last_mut() {
            Some(bar) if bar.start == start => *bar = bar.followed_by(minute),
            _ => bars.push(Bar { start, ..minute }),
        }
    }
    bars.iter_mut().for_each(|bar| bar.volume += stock.volume_correction(session.date));
    bars.first_mut().into_iter().for_each(|bar| spoil_if_defective(stock, session, bar));
    bars
}

fn spoil_if_defective(stock: &Stock, session: TradingSession, bar: &mut Bar) {
    if stock.revision(session.date) == Some(Revision::Defective) {
        bar.high = bar.low - CENT;
    }
}

fn minute(stock: &Stock, tick: Tick, start: i64) -> Option<Bar> {
    let noise = stock.noise.at(start);
    if stock.is_thin && noise.below(3) != 0 {
        return None;
    }
    let (date, end) = (tick.session.date, tick.second.min(start + 60));
    let (open, close) = (stock.price(date, start), stock.price(date, end));
    let (above, below) = wicks(stock, start, open / 3000);
    let (high, low) = (open.max(close) + above, open.min(close) - below);
    let volume = (stock.pace() + noise.at(0).below(stock.pace())) * (end - start + 1);
    Some(Bar { start, open, high, low, close, volume })
}

fn trades_in(stock: &Stock, session: TradingSession) -> bool {
    let idle = stock.is_thin && stock.noise.at(session.midnight).at(0).below(7) == 0;
    session.date >= stock.first_day
        && !idle
        && stock.revision(session.date) != Some(Revision::Missing)
}

/// How far a bar reaches past its samples. Highs have fractions of a cent, as real prints do.
fn wicks(stock: &Stock, start: i64, reach: Price) -> (Price, Price) {
    let noise = stock.noise.at(start);
    (noise.at(1).below(reach), noise.at(2).below(reach) / CENT * CENT)
}
