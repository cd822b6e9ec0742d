//! Which contracts are listed and what they are worth. Listings follow the trading session rather
//! than the date, so that a chain stands as still over a weekend as its quotes do.

use std::f64::consts::TAU;

use jiff::civil::Date;

use super::session::{Tick, add_days, day_number, midnight, monday_of};
use super::stock::{Stock, Symbol};
use super::{CENT, DOLLAR, Price, dollars};
use crate::api::marketdata::calendar::Calendar;

const WEEKLIES: usize = 8;
const MONTHLIES: usize = 6;
/// Keeps the highest strike within the eight digits of a contract's symbol.
const MAX_STRIKES: usize = 10_000;
const FINEST_STRIKE_STEP: Price = DOLLAR / 2;
const SECONDS_A_YEAR: f64 = 365.0 * 86_400.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Expiration {
    pub date: Date,
    pub is_monthly: bool,
    /// 16:00 that day, in Unix seconds.
    pub second: i64,
    pub first_traded: i64,
}

impl Expiration {
    /// The Friday of `day`'s week, or the last trading day before it.
    fn in_week_of(calendar: &Calendar, day: Date) -> Option<Self> {
        let friday = add_days(monday_of(day), 4);
        let date = calendar.days_before(add_days(friday, 1)).next()?;
        let is_monthly = (15..=21).contains(&friday.day());
        let listed = add_days(friday, if is_monthly { -31 * 7 } else { -9 * 7 });
        let first_traded = midnight(listed) + 9 * 3600 + 30 * 60;
        Some(Self { date, is_monthly, second: midnight(date) + 16 * 3600, first_traded })
    }

    pub fn on(calendar: &Calendar, date: Date) -> Option<Self> {
        Self::in_week_of(calendar, date).filter(|expiration| expiration.date == date)
    }

    /// Those listed on `day`, soonest first.
    pub fn listed(calendar: &Calendar, day: Date) -> Vec<Self> {
        let weeks = (0..32).filter_map(|week| Self::in_week_of(calendar, add_days(day, week * 7)));
        let mut listed: Vec<Self> = Vec::new();
        for next in weeks.filter(|expiration| expiration.date >= day) {
            let monthlies = listed.iter().filter(|expiration| expiration.is_monthly).count();
            let wanted = listed.len() < WEEKLIES || (next.is_monthly && monthlies < MONTHLIES);
            if wanted && listed.last().is_none_or(|last| last.date != next.date) {
                listed.push(next);
            }
        }
        listed
    }

    pub fn is_quarterly(self) -> bool {
        self.is_monthly && self.date.month() % 3 == 0
    }

    pub fn days_from(self, day: Date) -> i64 {
        day_number(self.date) - day_number(day)
    }
}

/// `count` strikes around the price at the start of `day`'s week, lowest first.
pub fn strikes(stock: &Stock, day: Date, count: usize) -> Vec<Price> {
    let anchor = stock.price(day, midnight(monday_of(day)));
    let step = match anchor / DOLLAR {
        ..40 => FINEST_STRIKE_STEP,
        40..150 => DOLLAR,
        150..350 => DOLLAR * 5 / 2,
        _ => DOLLAR * 5,
    };
    let count = count.min(MAX_STRIKES) as i64;
    let lowest = (anchor / step - count / 2 + 1).max(1);
    (lowest..lowest + count).map(|steps| steps * step).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Call,
    Put,
}

/// A contract's name, whether or not it is listed.
#[derive(Clone, Copy)]
pub struct Contract {
    pub underlying: Symbol,
    pub expires: Date,
    pub side: Side,
    pub strike: Price,
}

impl Contract {
    /// An OCC symbol, such as `AAPL260320C00220000`.
    pub fn parse(text: &str) -> Option<Self> {
        let (root, terms) = text.split_at_checked(text.len().checked_sub(15)?)?;
        let number = |from: usize, to: usize| -> Option<i64> {
            terms.get(from..to).filter(|n| n.bytes().all(|b| b.is_ascii_digit()))?.parse().ok()
        };
        let (year, month, day) = (number(0, 2)?, number(2, 4)?, number(4, 6)?);
        Some(Self {
            underlying: Symbol::parse(root)?,
            expires: Date::new(2000 + year as i16, month as i8, day as i8).ok()?,
            side: match terms.get(6..7)? {
                "C" | "c" => Side::Call,
                "P" | "p" => Side::Put,
                _ => return None,
            },
            strike: number(7, 15)? * 10,
        })
    }

    pub fn name(&self) -> String {
        let (year, month, day) = (self.expires.year(), self.expires.month(), self.expires.day());
        let side = if self.side == Side::Call { 'C' } else { 'P' };
        let (root, strike) = (self.underlying.as_str(), self.strike / 10);
        format!("{root}{:02}{month:02}{day:02}{side}{strike:08}", year % 100)
    }

    pub fn has_standard_strike(&self) -> bool {
        self.strike > 0 && self.strike % FINEST_STRIKE_STEP == 0
    }
}

pub struct OptionQuote {
    pub contract: Contract,
    pub expiration: Expiration,
    pub tick: Tick,
    pub bid: Price,
    pub bid_size: i64,
    pub ask: Price,
    pub ask_size: i64,
    pub last: Price,
    pub open_interest: i64,
    pub volume: i64,
    pub intrinsic: Price,
    pub underlying_price: Price,
    pub iv: f64,
    pub delta: f64,
    pub gamma: f64,
    pub theta: f64,
    pub vega: f64,
}

impl OptionQuote {
    /// Black-Scholes with no interest, on a mild smile.
    pub fn at(stock: &Stock, contract: Contract, expiration: Expiration, tick: Tick) -> Self {
        let underlying_price = stock.price(tick.session.date, tick.second);
        let (spot, strike) = (dollars(underlying_price), dollars(contract.strike));
        let years = (expiration.second - tick.second).max(900) as f64 / SECONDS_A_YEAR;
        let moneyness = (spot / strike).ln();
        let iv = 0.16 + stock.noise.at(1).below(20) as f64 / 100.0 + moneyness.abs().min(1.0) / 5.0;
        let deviation = iv * years.sqrt();
        let d1 = moneyness / deviation + deviation / 2.0;
        let density = (-d1 * d1 / 2.0).exp() / TAU.sqrt();
        let sign: i64 = if contract.side == Side::Call { 1 } else { -1 };
        let signed = |d: f64| sign as f64 * normal_cdf(sign as f64 * d);
        let value = spot * signed(d1) - strike * signed(d1 - deviation);

        let intrinsic = (sign * (underlying_price - contract.strike)).max(0);
        let cents = ((value * 100.0) as i64).max(intrinsic / CENT);
        // As with stocks, the last cents follow the clock so that every second differs.
        let bid = (cents - cents % 3 + tick.second.rem_euclid(3)) * CENT;
        let noise = stock.noise.at(expiration.second).at(sign * contract.strike);
        let (today, now) = (noise.at(tick.session.midnight), noise.at(tick.second));
        // An odd number of cents, so that the midpoint needs rounding.
        let spread = (1 + 2 * (noise.below(3) + cents / 400)) * CENT;
        let elapsed = tick.second - tick.session.open;
        Self {
            contract,
            expiration,
            tick,
            bid,
            bid_size: 1 + now.at(0).below(300),
            ask: bid + spread,
            ask_size: 1 + now.at(1).below(300),
            last: bid + CENT,
            open_interest: (today.at(0).below(40_000) as f64 * (density + 0.002)) as i64,
            volume: ((today.at(1).below(100) * elapsed) as f64 * density / 100.0) as i64,
            intrinsic,
            underlying_price,
            iv,
            delta: signed(d1),
            gamma: density / (spot * deviation),
            theta: -spot * density * iv / (2.0 * years.sqrt()) / 365.0,
            vega: spot * density * years.sqrt() / 100.0,
        }
    }

    /// With no time value left there is no volatility to solve for, and the vendor sends nulls.
    pub fn has_greeks(&self) -> bool {
        self.delta.abs() < 0.99
    }
}

/// A logistic curve that stays within 0.0002 of the real thing.
fn normal_cdf(x: f64) -> f64 {
    1.0 / (1.0 + (-1.5976 * x - 0.070566 * x.powi(3)).exp())
}
