//! Contract quotes and the listings around them, with the row they share with chains. A chain
//! rounds `mid` and a contract quote does not, so that neither can answer for the other.

use jiff::civil::Date;

use super::cell::Cell;
use super::dates::{self, DateParameter};
use super::table::{Billing, CellTable, ColumnName};
use super::{DataRequest, OrRefusal, Refusal};
use crate::simulator::market::options::{self, Contract, Expiration, OptionQuote, Side};
use crate::simulator::market::session::{
    Hours, Tick, TradingSession, date_of, latest_tick, midnight,
};
use crate::simulator::market::stock::Stock;
use crate::simulator::market::{DOLLAR, Price};

pub const COLUMNS: &[ColumnName] = &[
    ColumnName::new("optionSymbol", "Symbol"),
    ColumnName::new("underlying", "Underlying"),
    ColumnName::new("expiration", "Expiration Date"),
    ColumnName::new("side", "Option Side"),
    ColumnName::new("strike", "Strike"),
    ColumnName::new("firstTraded", "First Traded"),
    ColumnName::new("dte", "Days To Expiration"),
    ColumnName::new("updated", "Date"),
    ColumnName::new("bid", "Bid"),
    ColumnName::new("bidSize", "Bid Size"),
    ColumnName::new("mid", "Mid"),
    ColumnName::new("ask", "Ask"),
    ColumnName::new("askSize", "Ask Size"),
    ColumnName::new("last", "Last"),
    ColumnName::new("openInterest", "Open Interest"),
    ColumnName::new("volume", "Volume"),
    ColumnName::new("inTheMoney", "In The Money"),
    ColumnName::new("intrinsicValue", "Intrinsic Value"),
    ColumnName::new("extrinsicValue", "Extrinsic Value"),
    ColumnName::new("underlyingPrice", "Underlying Price"),
    ColumnName::new("iv", "IV"),
    ColumnName::new("delta", "Delta"),
    ColumnName::new("gamma", "Gamma"),
    ColumnName::new("theta", "Theta"),
    ColumnName::new("vega", "Vega"),
];
const UPDATED: ColumnName = ColumnName::scalar("updated", "Date");

pub fn cells(quote: &OptionQuote, rounded: fn(Price) -> Cell) -> Vec<Cell> {
    let mid = quote.bid.midpoint(quote.ask);
    let greek = |value| if quote.has_greeks() { Cell::Ratio(value) } else { Cell::Null };
    vec![
        Cell::text(quote.contract.name()),
        Cell::Symbol(quote.contract.underlying),
        Cell::Time(quote.expiration.second),
        Cell::text(if quote.contract.side == Side::Call { "call" } else { "put" }),
        Cell::Price(quote.contract.strike),
        Cell::Time(quote.expiration.first_traded),
        Cell::Int(quote.expiration.days_from(quote.tick.session.date)),
        Cell::Time(quote.tick.second),
        Cell::Cents(quote.bid),
        Cell::Int(quote.bid_size),
        rounded(mid),
        Cell::Cents(quote.ask),
        Cell::Int(quote.ask_size),
        Cell::Price(quote.last),
        Cell::Int(quote.open_interest),
        Cell::Int(quote.volume),
        Cell::Bool(quote.intrinsic > 0),
        Cell::Price(quote.intrinsic),
        rounded((mid - quote.intrinsic).max(0)),
        Cell::Price(quote.underlying_price),
        greek(quote.iv),
        greek(quote.delta),
        greek(quote.gamma),
        greek(quote.theta),
        greek(quote.vega),
    ]
}

/// The close of `date` if that was asked, else the latest second. `None` if there is no data.
pub fn listing_tick(request: &DataRequest, stock: &Stock) -> OrRefusal<Option<Tick>> {
    let tick = match request.when("date")?.map(DateParameter::date) {
        Some(date) => history(request, date).next().filter(|tick| tick.session.date == date),
        None => Some(request.latest_tick(Hours::Options)?),
    };
    Ok(tick.filter(|tick| tick.session.date >= stock.first_day))
}

/// Closes from `last` backwards. A day's is published a second after the next open.
fn history(request: &DataRequest, last: Date) -> impl Iterator<Item = Tick> {
    let calendar = &request.world.calendar;
    let unpublished = latest_tick(calendar, request.now.seconds() - 1, Hours::Options);
    TradingSession::back_from(calendar, last.min(date_of(request.horizon)), Hours::Options)
        .filter(move |session| unpublished.is_some_and(|tick| session.date < tick.session.date))
        .filter(|session| session.close <= request.horizon)
        .map(TradingSession::closing_tick)
}

pub fn quotes(request: &DataRequest, name: &str) -> OrRefusal<CellTable> {
    let contract = Contract::parse(name).ok_or_else(|| Refusal::invalid("option symbol"))?;
    let stock = request.world.stock(request.symbol(contract.underlying.as_str())?);
    let expiration = Expiration::on(&request.world.calendar, contract.expires).filter(|listing| {
        contract.has_standard_strike() && listing.first_traded <= request.horizon
    });
    let (Some(stock), Some(expiration)) = (stock, expiration) else {
        return Err(Refusal::Error(404, "No such option contract.".to_owned()));
    };
    let has_begun = |tick: &Tick| {
        tick.second >= expiration.first_traded && tick.session.date >= stock.first_day
    };

    let is_history =
        ["date", "from", "to", "countback"].iter().any(|n| request.query.text(n).is_some());
    let ticks = if is_history {
        let mut window = request.window(1)?.in_whole_days();
        // Whether `to` is included is disputed. This follows the vendor's SDK, which says not.
        if let (None, Some(to)) = (request.query.text("date"), request.when("to")?) {
            window.last = midnight(to.date()) - 1;
        }
        let closes = history(request, expiration.date).take_while(has_begun);
        window.pick(closes, |tick| tick.session.midnight)
    } else {
        let tick = request.latest_tick(Hours::Options)?;
        request.check_cache(tick)?;
        Vec::from_iter((has_begun(&tick) && tick.session.date <= expiration.date).then_some(tick))
    };
    let row = |tick| cells(&OptionQuote::at(&stock, contract, expiration, tick), Cell::Price);
    let billing = Billing::PerThousandRows.unless(request.has_free_options(stock.symbol));
    Ok(CellTable::new(COLUMNS, billing, ticks.into_iter().map(row)))
}

pub fn expirations(request: &DataRequest, symbol: &str) -> OrRefusal<CellTable> {
    let stock = request.stock(symbol)?;
    let strike = request.query.read("strike", parse_price)?;
    let mut rows = Vec::new();
    if let Some(Tick { session, .. }) = listing_tick(request, &stock)? {
        let strikes = options::strikes(&stock, session.date, request.world.tuning.strikes);
        // Alone among dates, these are text unless a format is asked for.
        let show = |date: Date| match request.query.text("dateformat") {
            Some(_) => Cell::Day(midnight(date)),
            None => Cell::text(date.to_string()),
        };
        if strike.is_none_or(|strike| strikes.contains(&strike)) {
            let listed = Expiration::listed(&request.world.calendar, session.date);
            rows.extend(listed.iter().map(|each| vec![show(each.date), Cell::Time(session.open)]));
        }
    }
    let columns = [ColumnName::new("expirations", "Expirations"), UPDATED];
    Ok(CellTable::new(
        &columns,
        Billing::PerCall.unless(request.has_free_options(stock.symbol)),
        rows,
    ))
}

/// One column for each expiration, named by its date.
pub fn strikes(request: &DataRequest, symbol: &str) -> OrRefusal<CellTable> {
    let stock = request.stock(symbol)?;
    let wanted = request.when("expiration")?.map(DateParameter::date);
    let (mut columns, mut rows) = (vec![UPDATED], Vec::new());
    if let Some(Tick { session, .. }) = listing_tick(request, &stock)? {
        let mut listed = Expiration::listed(&request.world.calendar, session.date);
        listed.retain(|each| wanted.is_none_or(|date| date == each.date));
        columns.extend(listed.iter().map(|each| ColumnName::named(each.date.to_string())));
        let count = if listed.is_empty() { 0 } else { request.world.tuning.strikes };
        for strike in options::strikes(&stock, session.date, count) {
            let mut cells = vec![Cell::Time(session.open)];
            cells.resize(columns.len(), Cell::Price(strike));
            rows.push(cells);
        }
    }
    Ok(CellTable::new(
        &columns,
        Billing::PerCall.unless(request.has_free_options(stock.symbol)),
        rows,
    ))
}

/// Turns words such as `AAPL 7/28/2023 $200 Call` into a symbol, listed or not.
pub fn lookup(request: &DataRequest, text: &str) -> OrRefusal<CellTable> {
    let mut words = text.split_whitespace();
    let underlying = request.stock(words.next().unwrap_or_default())?.symbol;
    let (mut expires, mut side, mut strike) = (None, None, None);
    for word in words {
        match word.to_ascii_lowercase().as_str() {
            "call" | "calls" | "c" => side = Some(Side::Call),
            "put" | "puts" | "p" => side = Some(Side::Put),
            date if date.contains(['/', '-']) => {
                let day_first = || Date::strptime("%d-%m-%Y", date).ok();
                let usual = dates::parse(date, request.now, &request.world.calendar)
                    .map(DateParameter::date);
                expires = usual.or_else(day_first);
            }
            price => strike = strike.or(parse_price(price.trim_start_matches('$'))),
        }
    }
    let (Some(expires), Some(side), Some(strike)) = (expires, side, strike) else {
        return Err(Refusal::invalid("option description"));
    };
    let name = Contract { underlying, expires, side, strike }.name();
    let billing = Billing::PerCall.unless(request.has_free_options(underlying));
    Ok(CellTable::new(
        &[ColumnName::scalar("optionSymbol", "Symbol")],
        billing,
        [vec![Cell::text(name)]],
    ))
}

fn parse_price(text: &str) -> Option<Price> {
    let amount = text.parse::<f64>().ok().filter(|amount| (0.0..100_000.0).contains(amount))?;
    Some((amount * DOLLAR as f64).round() as Price)
}
