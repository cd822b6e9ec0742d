//! Stock quotes and prices. The list form rounds where the single form does not, because the
//! vendor's two forms differ as well and a proxy must never answer one from the other.

use jiff::civil::Date;

use super::cell::Cell;
use super::query::Mode;
use super::table::{Billing, CellRow, CellTable, ColumnName};
use super::{DataRequest, OrRefusal, Refusal};
use crate::simulator::market::session::{
    Hours, Tick, TradingSession, add_days, date_of, is_overnight,
};
use crate::simulator::market::stock::{Stock, Symbol};
use crate::simulator::market::{CENT, Price, bars};

const QUOTE: &[ColumnName] = &[
    ColumnName::new("symbol", "Symbol"),
    ColumnName::new("ask", "Ask"),
    ColumnName::new("askSize", "Ask Size"),
    ColumnName::new("bid", "Bid"),
    ColumnName::new("bidSize", "Bid Size"),
    ColumnName::new("mid", "Mid"),
    ColumnName::new("last", "Last"),
    ColumnName::new("change", "Change $"),
    ColumnName::new("changepct", "Change %"),
    ColumnName::new("volume", "Volume"),
    ColumnName::new("updated", "Date"),
];
const YEAR_RANGE: &[ColumnName] =
    &[ColumnName::new("52weekHigh", "52 Week High"), ColumnName::new("52weekLow", "52 Week Low")];
const CANDLE: &[ColumnName] = &[
    ColumnName::new("o", "Open"),
    ColumnName::new("h", "High"),
    ColumnName::new("l", "Low"),
    ColumnName::new("c", "Close"),
];
const PRICE: &[ColumnName] = &[
    ColumnName::new("symbol", "Symbol"),
    ColumnName::new("mid", "Mid"),
    ColumnName::new("change", "Change $"),
    ColumnName::new("changepct", "Change %"),
    ColumnName::new("updated", "Date"),
];

/// `single` is the symbol in the path; without one, `symbols` is read.
pub fn quotes(request: &DataRequest, single: Option<&str>) -> OrRefusal<CellTable> {
    let (symbols, rounded) = form(request, single)?;
    let tape = Tape::read(request)?;
    request.check_cache(tape.tick)?;
    let with_range = request.query.flag("52week")? == Some(true) && symbols.len() == 1;
    let with_candle = request.query.flag("candle")? == Some(true);
    let candle_tick = with_candle.then(|| request.latest_tick(Hours::Regular)).transpose()?;
    let extra = |wanted, columns| if wanted { columns } else { &[][..] };
    let columns = [QUOTE, extra(with_range, YEAR_RANGE), extra(with_candle, CANDLE)].concat();
    let billing =
        if request.mode == Mode::Cached { Billing::PerCall } else { Billing::PerPricedRow };

    list(request, &symbols, columns, billing, |stock| {
        let quote = tape.quote(stock)?;
        let lots =
            |side| Cell::Int(100 + 100 * stock.noise.at(tape.tick.second).at(side).below(12));
        let mut cells = vec![
            Cell::Symbol(stock.symbol),
            Cell::Price(quote.ask),
            lots(0),
            Cell::Price(quote.bid),
            lots(1),
            rounded(quote.mid()),
            Cell::Price(quote.last),
            rounded(quote.last - quote.previous_close),
            quote.change_ratio(quote.last),
            Cell::Int(stock.volume(tape.tick)),
            Cell::Time(tape.tick.second),
        ];
        if with_range {
            cells.extend(tape.year_range(stock).map(Cell::Price));
        }
        if let Some(bar) = candle_tick.and_then(|tick| bars::daily(stock, tick)) {
            cells.extend([bar.open, bar.high, bar.low, bar.close].map(Cell::Price));
        }
        Some(cells)
    })
}

pub fn prices(request: &DataRequest, single: Option<&str>) -> OrRefusal<CellTable> {
    let (symbols, rounded) = form(request, single)?;
    let tape = Tape::read(request)?;
    list(request, &symbols, PRICE.to_vec(), Billing::PerRow, |stock| {
        let quote = tape.quote(stock)?;
        Some(vec![
            Cell::Symbol(stock.symbol),
            rounded(quote.mid()),
            rounded(quote.mid() - quote.previous_close),
            quote.change_ratio(quote.mid()),
            Cell::Time(tape.tick.second),
        ])
    })
}

/// One row for each symbol that has data. It succeeds if any has, and bills only for those.
pub fn list(
    request: &DataRequest,
    symbols: &[Symbol],
    columns: Vec<ColumnName>,
    billing: Billing,
    cells_for: impl Fn(&Stock) -> Option<Vec<Cell>>,
) -> OrRefusal<CellTable> {
    let mut rows = Vec::with_capacity(symbols.len());
    let (mut any_listed, mut any_data) = (false, false);
    for &symbol in symbols {
        let stock = request.world.stock(symbol);
        any_listed |= stock.is_some();
        if let Some(cells) = stock.as_ref().and_then(&cells_for) {
            any_data = true;
            rows.push(CellRow { cells, is_free: request.is_free(symbol) });
        } else if request.world.tuning.unknown_as_null {
            rows.push(CellRow { cells: vec![Cell::Symbol(symbol)], is_free: true });
        }
    }
    if !any_listed {
        return Err(Refusal::UnknownSymbol);
    }
    if !any_data {
        rows.clear();
    }
    let billing = billing.unless(symbols.iter().all(|symbol| request.is_free(*symbol)));
    Ok(CellTable { columns, rows, billing })
}

type Rounding = fn(Price) -> Cell;

fn form(request: &DataRequest, single: Option<&str>) -> OrRefusal<(Vec<Symbol>, Rounding)> {
    Ok(match single {
        Some(symbol) => (vec![request.symbol(symbol)?], Cell::Price),
        None => (request.symbols()?, Cell::Cents),
    })
}

/// The times that all quotes in one answer share.
struct Tape {
    tick: Tick,
    /// The session's date, except after midnight in the overnight session.
    date: Date,
    previous_close: i64,
}

struct StockQuote {
    bid: Price,
    ask: Price,
    last: Price,
    previous_close: Price,
}

impl Tape {
    fn read(request: &DataRequest) -> OrRefusal<Self> {
        let calendar = &request.world.calendar;
        let extended = request.query.flag("extended")?.unwrap_or(true);
        let mut tick =
            request.latest_tick(if extended { Hours::Extended } else { Hours::Regular })?;
        let mut date = tick.session.date;
        let previous =
            TradingSession::back_from(calendar, add_days(date, -1), Hours::Regular).next();
        if extended && request.world.tuning.overnight && is_overnight(calendar, request.horizon) {
            (tick.second, date) = (request.horizon, date_of(request.horizon));
        }
        Ok(Self { tick, date, previous_close: previous.ok_or(Refusal::NoData)?.close })
    }

    fn quote(&self, stock: &Stock) -> Option<StockQuote> {
        if self.date < stock.first_day {
            return None;
        }
        let bid = stock.price(self.date, self.tick.second);
        // An odd number of cents, so that the midpoint needs rounding.
        let spread = (1 + 2 * stock.noise.at(2).below(3)) * CENT;
        Some(StockQuote {
            bid,
            ask: bid + spread,
            last: bid + stock.noise.at(self.tick.second).below(CENT),
            // On today's scale, so that a split does not look like a crash.
            previous_close: stock.price(self.date, self.previous_close),
        })
    }

    /// The high and the low, from one sample a week.
    fn year_range(&self, stock: &Stock) -> [Price; 2] {
        let now = stock.price(self.date, self.tick.second);
        let weeks = (0..52).map(|week| self.previous_close - week * 7 * 86_400);
        let prices = weeks.map(|second| stock.price(self.date, second));
        prices.fold([now + CENT, now], |[high, low], price| [high.max(price), low.min(price)])
    }
}

impl StockQuote {
    fn mid(&self) -> Price {
        self.bid.midpoint(self.ask)
    }

    fn change_ratio(&self, price: Price) -> Cell {
        Cell::Ratio(price as f64 / self.previous_close as f64 - 1.0)
    }
}
