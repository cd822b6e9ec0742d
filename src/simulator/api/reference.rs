//! Earnings, news and market status: one credit a call, and shapes the price endpoints lack, such
//! as scalars beside arrays and text that needs escaping.

use jiff::civil::Date;

use super::cell::Cell;
use super::table::{Billing, CellTable, ColumnName};
use super::{DataRequest, OrRefusal, Refusal};
use crate::simulator::market::CENT;
use crate::simulator::market::session::{add_days, date_of, days_back_from, midnight};
use crate::simulator::market::stock::Stock;

const EARNINGS: &[ColumnName] = &[
    ColumnName::new("symbol", "Symbol"),
    ColumnName::new("fiscalYear", "Fiscal Year"),
    ColumnName::new("fiscalQuarter", "Fiscal Quarter"),
    ColumnName::new("date", "Date"),
    ColumnName::new("reportDate", "Report Date"),
    ColumnName::new("reportTime", "Report Time"),
    ColumnName::new("currency", "Currency"),
    ColumnName::new("reportedEPS", "Reported EPS"),
    ColumnName::new("estimatedEPS", "Estimated EPS"),
    ColumnName::new("surpriseEPS", "Surprise EPS"),
    ColumnName::new("surpriseEPSpct", "Surprise EPS %"),
    ColumnName::new("updated", "Updated"),
];
const NEWS: &[ColumnName] = &[
    ColumnName::new("symbol", "Symbol"),
    ColumnName::new("headline", "headline"),
    ColumnName::new("content", "content"),
    ColumnName::new("source", "source"),
    ColumnName::new("publicationDate", "publicationDate"),
    ColumnName::scalar("updated", "Date"),
];
const MARKET_STATUS: &[ColumnName] =
    &[ColumnName::new("date", "Date"), ColumnName::new("status", "Status")];
const HEADLINES: [&str; 4] = [
    "raises its outlook, and analysts follow",
    "calls demand \"steady\" before earnings",
    "opens an office in Zürich",
    "slips as the sector cools",
];
const MAX_STATUS_DAYS: usize = 40_000;

/// A fiscal quarter, which here is a calendar quarter.
struct Quarter {
    end: Date,
    reported: Date,
}

impl Quarter {
    fn number(&self) -> i8 {
        self.end.month() / 3
    }
}

pub fn earnings(request: &DataRequest, symbol: &str) -> OrRefusal<CellTable> {
    let stock = request.stock(symbol)?;
    let today = date_of(request.horizon);
    let years = (stock.first_day.year()..=today.year().saturating_add(1)).rev();
    let mut quarters = years
        .flat_map(|year| [12, 9, 6, 3].map(|month| Date::new(year, month, 1)))
        .filter_map(|first| Some(first.ok()?.last_of_month()))
        .filter(|end| *end >= stock.first_day)
        .filter_map(|end| {
            let due = add_days(end, 20 + stock.noise.at(3).below(15));
            Some(Quarter { end, reported: request.world.calendar.days_from(due).next()? })
        });
    let quarters = match request.query.text("report") {
        Some(name) => Vec::from_iter(quarters.find(|quarter| {
            name.eq_ignore_ascii_case(&format!("{}-Q{}", quarter.end.year(), quarter.number()))
        })),
        None => {
            request.window(4)?.in_whole_days().pick(quarters, |quarter| midnight(quarter.reported))
        }
    };
    let rows = quarters.iter().map(|quarter| earnings_cells(&stock, quarter, today));
    Ok(CellTable::new(EARNINGS, Billing::PerCall.unless(request.is_free(stock.symbol)), rows))
}

fn earnings_cells(stock: &Stock, quarter: &Quarter, today: Date) -> Vec<Cell> {
    let noise = stock.noise.at(midnight(quarter.end));
    let estimate = (80 + stock.noise.at(4).below(200) + noise.at(0).below(40)) * CENT;
    let surprise = (noise.at(1).below(30) - 10) * CENT;
    let once_reported = |cell| if quarter.reported < today { cell } else { Cell::Null };
    vec![
        Cell::Symbol(stock.symbol),
        Cell::Int(quarter.end.year().into()),
        Cell::Int(quarter.number().into()),
        Cell::Day(midnight(quarter.end)),
        Cell::Day(midnight(quarter.reported)),
        Cell::text("after close"),
        Cell::text("USD"),
        once_reported(Cell::Price(estimate + surprise)),
        Cell::Cents(estimate),
        once_reported(Cell::Price(surprise)),
        once_reported(Cell::Ratio(surprise as f64 / estimate as f64)),
        Cell::Day(midnight(today.min(add_days(quarter.reported, 1)))),
    ]
}

/// One story a day, latest first.
pub fn news(request: &DataRequest, symbol: &str) -> OrRefusal<CellTable> {
    let stock = request.stock(symbol)?;
    let published = days_back_from(date_of(request.horizon))
        .take_while(|date| *date >= stock.first_day)
        .map(midnight)
        .map(|midnight| midnight + 6 * 3600 + stock.noise.at(midnight).below(12 * 3600))
        .filter(|second| *second <= request.horizon);
    let stories = request.window(10)?.pick(published, |second| *second);
    let updated = stories.last().copied().unwrap_or_default();
    let name = stock.symbol.as_str();
    let rows = stories.iter().rev().map(|&second| {
        let headline = HEADLINES[stock.noise.at(second).below(HEADLINES.len() as i64) as usize];
        vec![
            Cell::Symbol(stock.symbol),
            Cell::text(format!("{name} {headline}")),
            Cell::text(format!("{name} {headline}.\nThis story is simulated, like the prices.")),
            Cell::text(format!("https://news.example/{name}/{second}")),
            Cell::Time(second),
            Cell::Time(updated),
        ]
    });
    Ok(CellTable::new(NEWS, Billing::PerCall.unless(request.is_free(stock.symbol)), rows))
}

pub fn market_status(request: &DataRequest) -> OrRefusal<CellTable> {
    if request.is_anonymous {
        return Err(Refusal::unauthorized());
    }
    let window = request.window(1)?.in_whole_days();
    let is_covered = request.query.text("country").is_none() || request.query.is("country", "US");
    let days =
        days_back_from(date_of(window.last)).take(if is_covered { MAX_STATUS_DAYS } else { 0 });
    let rows = window.pick(days, |date| midnight(*date)).into_iter().map(|date| {
        let status = if request.world.calendar.is_trading_day(date) { "open" } else { "closed" };
        vec![Cell::Day(midnight(date)), Cell::text(status)]
    });
    Ok(CellTable::new(MARKET_STATUS, Billing::PerCall, rows))
}
