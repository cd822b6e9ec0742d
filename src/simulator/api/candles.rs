//! Stock, bulk and fund candles. Bars are gathered backwards from the window's end, which serves
//! `from` and `countback` alike and never touches history that was not asked for.

use jiff::civil::Date;

use super::cell::Cell;
use super::dates::TimeRange;
use super::query::split_count;
use super::table::{Billing, CellTable, ColumnName};
use super::{DataRequest, OrRefusal, Refusal, quotes};
use crate::simulator::market::bars::{self, Bar};
use crate::simulator::market::session::{
    Hours, Tick, TradingSession, add_days, date_of, day_number, midnight,
};
use crate::simulator::market::stock::{Adjust, Stock};

const COLUMNS: &[ColumnName] = &[
    ColumnName::new("t", "Date"),
    ColumnName::new("o", "Open"),
    ColumnName::new("h", "High"),
    ColumnName::new("l", "Low"),
    ColumnName::new("c", "Close"),
    ColumnName::new("v", "Volume"),
];
const MAX_INTRADAY_DAYS: i64 = 366;
/// How many bars a request with no start gets.
const USUAL_COUNT: usize = 252;
/// The whole market, as far as `snapshot=true` is concerned.
const SNAPSHOT: [&str; 10] =
    ["AAPL", "AMZN", "GOOG", "IWM", "META", "MSFT", "NVDA", "QQQ", "SPY", "TSLA"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum BarSize {
    Minutes(i64),
    Calendar(BarPeriod),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum BarPeriod {
    Days(i64),
    Months(i64),
}

impl BarSize {
    fn parse(text: &str) -> OrRefusal<Self> {
        let text = text.to_ascii_lowercase();
        let (digits, unit) = split_count(&text);
        let count =
            if digits.is_empty() && !unit.is_empty() { Ok(1) } else { digits.parse::<u16>() };
        Ok(match (count.map(i64::from), unit) {
            (Ok(count @ 1..), "" | "minutely") => Self::Minutes(count),
            (Ok(count @ 1..), "h" | "hourly") => Self::Minutes(count * 60),
            (Ok(count @ 1..), "d" | "daily") => Self::Calendar(BarPeriod::Days(count)),
            (Ok(count @ 1..), "w" | "weekly") => Self::Calendar(BarPeriod::Days(count * 7)),
            (Ok(count @ 1..), "m" | "monthly") => Self::Calendar(BarPeriod::Months(count)),
            (Ok(count @ 1..), "y" | "yearly") => Self::Calendar(BarPeriod::Months(count * 12)),
            _ => return Err(Refusal::invalid("resolution")),
        })
    }
}

impl BarPeriod {
    /// The first day of the period that holds `date`. Weeks start on Monday.
    fn start(self, date: Date) -> Date {
        match self {
            Self::Days(days) => add_days(date, -day_number(date).rem_euclid(days)),
            Self::Months(months) => {
                let month = i64::from(date.year()) * 12 + i64::from(date.month()) - 1;
                let month = month - month.rem_euclid(months);
                Date::new((month / 12) as i16, (month % 12 + 1) as i8, 1).unwrap_or(date)
            }
        }
    }
}

pub fn stock(request: &DataRequest, resolution: &str, symbol: &str) -> OrRefusal<CellTable> {
    let (resolution, stock) = (BarSize::parse(resolution)?, request.stock(symbol)?);
    let window = request.window(USUAL_COUNT)?;
    let (bars, time_cell): (_, fn(i64) -> Cell) = match resolution {
        BarSize::Minutes(minutes) => (intraday(request, &stock, window, minutes)?, Cell::Time),
        BarSize::Calendar(period) => {
            let adjust = adjust(request, true)?;
            let daily = |tick| daily(request, &stock, tick, adjust);
            (by_period(request, &stock, window, period, daily), Cell::Day)
        }
    };
    let billing = Billing::PerThousandRows.unless(request.is_free(stock.symbol));
    let mut table = CellTable::new(COLUMNS, billing, bars.iter().map(|bar| cells(bar, time_cell)));
    table.keep_first(request.world.tuning.row_limit);
    Ok(table)
}

/// A fund has one price a day, set at the close, and no volume.
pub fn fund(request: &DataRequest, resolution: &str, symbol: &str) -> OrRefusal<CellTable> {
    let BarSize::Calendar(period) = BarSize::parse(resolution)? else {
        return Err(Refusal::invalid("resolution"));
    };
    let (fund, adjust) = (request.stock(symbol)?, adjust(request, true)?);
    let bars = by_period(request, &fund, request.window(USUAL_COUNT)?, period, |tick| {
        let bar =
            daily(request, &fund, tick, adjust).filter(|_| tick.second == tick.session.close)?;
        Some(Bar { open: bar.close, high: bar.close, low: bar.close, ..bar })
    });
    let billing = Billing::PerCall.unless(request.is_free(fund.symbol));
    let mut table = CellTable::new(COLUMNS, billing, bars.iter().map(|bar| cells(bar, Cell::Day)));
    table.columns.pop();
    table.keep_first(request.world.tuning.row_limit);
    Ok(table)
}

pub fn bulk(request: &DataRequest, resolution: &str) -> OrRefusal<CellTable> {
    if BarSize::parse(resolution)? != BarSize::Calendar(BarPeriod::Days(1)) {
        return Err(Refusal::invalid("resolution"));
    }
    let symbols = if request.query.flag("snapshot")? == Some(true)
        && request.query.text("symbols").is_none()
    {
        SNAPSHOT.iter().map(|symbol| request.symbol(symbol)).collect()
    } else {
        request.symbols()
    }?;
    let tick = match request.when("date")? {
        Some(when) => TradingSession::on(&request.world.calendar, when.date(), Hours::Regular)
            .and_then(|session| session.tick(request.horizon)),
        None => Some(request.latest_tick(Hours::Regular)?),
    };
    let adjust = adjust(request, true)?;
    let symbol_column = Some(ColumnName::new("symbol", "Symbol")).filter(|_| symbols.len() > 1);
    let has_symbol = symbol_column.is_some();
    // Here the time comes last.
    let bar_columns = COLUMNS.iter().cycle().skip(1).take(COLUMNS.len()).cloned();
    let columns = symbol_column.into_iter().chain(bar_columns).collect();
    quotes::list(request, &symbols, columns, Billing::PerRow, |stock| {
        let mut cells = cells(&daily(request, stock, tick?, adjust)?, Cell::Day);
        cells.rotate_left(1);
        if has_symbol {
            cells.insert(0, Cell::Symbol(stock.symbol));
        }
        Some(cells)
    })
}

fn cells(bar: &Bar, time_cell: fn(i64) -> Cell) -> Vec<Cell> {
    let [open, high, low, close] = [bar.open, bar.high, bar.low, bar.close].map(Cell::Price);
    vec![time_cell(bar.start), open, high, low, close, Cell::Int(bar.volume)]
}

fn adjust(request: &DataRequest, by_default: bool) -> OrRefusal<Adjust> {
    let splits = request.query.flag("adjustsplits")?;
    let dividends = request.query.flag("adjustdividends")?.unwrap_or(by_default);
    if splits == Some(false) && dividends {
        return Err(Refusal::invalid("adjustsplits, which dividend adjustment needs"));
    }
    Ok(Adjust { splits: splits.unwrap_or(by_default), dividends })
}

fn daily(request: &DataRequest, stock: &Stock, tick: Tick, adjust: Adjust) -> Option<Bar> {
    Some(bars::daily(stock, tick)?.adjusted(stock.adjustment(
        tick.session.date,
        request.now,
        adjust,
    )))
}

/// The latest tick of each session from `last` back to `first`, as far as the caller may see.
fn ticks(
    request: &DataRequest,
    first: Date,
    last: i64,
    hours: Hours,
) -> impl Iterator<Item = Tick> {
    TradingSession::back_from(&request.world.calendar, date_of(last.min(request.horizon)), hours)
        .take_while(move |session| session.date >= first)
        .filter_map(|session| session.tick(request.horizon))
}

fn intraday(
    request: &DataRequest,
    stock: &Stock,
    window: TimeRange,
    minutes: i64,
) -> OrRefusal<Vec<Bar>> {
    let adjust = adjust(request, false)?;
    let extended = request.query.flag("extended")? == Some(true);
    let a_year_back = add_days(date_of(window.last), -MAX_INTRADAY_DAYS);
    let first = window.first.map_or(a_year_back, date_of);
    if first < a_year_back {
        return Err(Refusal::Error(413, "Intraday candles span at most a year.".to_owned()));
    }
    let hours = if extended { Hours::Extended } else { Hours::Regular };
    let bars = ticks(request, first, window.last, hours).flat_map(|tick| {
        let adjustment = stock.adjustment(tick.session.date, request.now, adjust);
        let bars = bars::intraday(stock, tick, minutes).into_iter().rev();
        bars.map(move |bar| bar.adjusted(adjustment))
    });
    Ok(window.pick(bars, |bar| bar.start))
}

/// The first bar covers its whole period, and the last stops where the window does.
fn by_period(
    request: &DataRequest,
    stock: &Stock,
    window: TimeRange,
    period: BarPeriod,
    daily: impl Fn(Tick) -> Option<Bar>,
) -> Vec<Bar> {
    if window.first.is_some_and(|first| first > window.last) {
        return Vec::new();
    }
    let first = window.first.map_or(stock.first_day, |first| period.start(date_of(first)));
    let mut days = ticks(request, first.max(stock.first_day), window.last, Hours::Regular)
        .filter_map(|tick| {
            Some(Bar { start: midnight(period.start(tick.session.date)), ..daily(tick)? })
        })
        .peekable();
    let periods = std::iter::from_fn(|| {
        let mut bar = days.next()?;
        while let Some(earlier) = days.next_if(|day| day.start == bar.start) {
            bar = earlier.followed_by(bar);
        }
        Some(bar)
    });
    TimeRange { first: None, ..window }.pick(periods, |bar| bar.start)
}
