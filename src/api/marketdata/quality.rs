//! Signs that a response is incomplete or wrong. Such data is served as it came, but is asked for
//! again before it counts as final.

use super::calendar::Calendar;
use super::dates::{When, add_days};
use super::query::Query;
use super::table::Table;
use super::window::{DayRows, by_day};

/// A close this many times above or below both of its neighbours is taken for a bad print.
const SPIKE: f64 = 5.0;

/// The rows of bars that no market could have made, and of crossed quotes, in order.
pub fn implausible_rows(table: &Table) -> Vec<usize> {
    let numbers = |names: [&str; 2]| {
        let column = table.column(&names)?;
        let number =
            |row| table.value(column, row).and_then(|cell| cell.parse().ok()).unwrap_or(f64::NAN);
        Some(Vec::from_iter((0..table.rows()).map(number)))
    };
    let [open, high, low, close, volume, bid, ask] = [
        ["o", "Open"],
        ["h", "High"],
        ["l", "Low"],
        ["c", "Close"],
        ["v", "Volume"],
        ["bid", "Bid"],
        ["ask", "Ask"],
    ]
    .map(numbers);
    // The rows of a list are different symbols, so they say nothing of each other.
    let series = close.as_ref().filter(|_| table.column(&["symbol", "Symbol"]).is_none());
    let is_spike = |row: usize| {
        let around = series.and_then(|close| close.get(row.checked_sub(1)?..=row + 1));
        matches!(around, Some(&[before, close, after]) if close > before.max(after) * SPIKE || close * SPIKE < before.min(after))
    };
    let is_plausible = |&row: &usize| {
        let at = |column: &Option<Vec<f64>>| column.as_ref().map(|numbers| numbers[row]);
        let range = at(&low).unwrap_or(0.0)..=at(&high).unwrap_or(f64::MAX);
        [&open, &high, &low, &close]
            .into_iter()
            .filter_map(at)
            .all(|price| price > 0.0 && range.contains(&price))
            && at(&volume).is_none_or(|volume| volume >= 0.0 || close.is_none())
            && !at(&bid).zip(at(&ask)).is_some_and(|(bid, ask)| bid > ask && ask > 0.0)
            && !is_spike(row)
    };
    (0..table.rows()).filter(|row| !is_plausible(row)).collect()
}

/// For each day of intraday bars, whether it lacks bars that the other days say it should have.
pub fn irregular_days(days: &[DayRows]) -> Vec<bool> {
    const ENOUGH_TO_COMPARE: usize = 3;
    let is_complete = |day: &DayRows| day.is_unbroken && day.opens_on_time && day.closes_on_time;
    let is_thinly_traded = days.len() >= ENOUGH_TO_COMPARE
        && days.iter().filter(|day| is_complete(day)).count() * 2 < days.len();
    let mut lengths = Vec::from_iter(days.iter().map(|day| day.rows.len()));
    lengths.sort_unstable();
    let median = lengths.get(lengths.len() / 2).copied().unwrap_or(0);
    days.iter()
        .map(|day| !is_complete(day) && (!is_thinly_traded || day.rows.len() * 2 < median))
        .collect()
}

/// The same tests for a response that is stored whole.
pub fn is_doubtful(query: &Query, table: &Table, calendar: &Calendar) -> bool {
    let has_gaps = |days: Vec<DayRows>| {
        let skips_a_day = |pair: &[DayRows]| {
            calendar
                .days_between(pair[0].date, pair[1].date)
                .any(|day| pair[0].date < day && day < pair[1].date)
        };
        // A request by count or by time of day cuts its first and last day itself.
        let irregular = irregular_days(&days);
        let inner = irregular.get(1..days.len().saturating_sub(1)).unwrap_or_default();
        let asked =
            |names: &[&str]| names.iter().find_map(|name| When::parse(query.get(name)?).date());
        let first_asked = asked(&["from", "date"]).and_then(|day| calendar.days_from(day).next());
        let last_asked =
            asked(&["to", "date"]).and_then(|day| calendar.days_before(add_days(day, 1)).next());
        let starts_late =
            first_asked.zip(days.first()).is_some_and(|(asked, first)| asked < first.date);
        let ends_early = last_asked.zip(days.last()).is_some_and(|(asked, last)| last.date < asked);
        starts_late
            || ends_early
            || days.windows(2).any(skips_a_day)
            || inner.contains(&true)
            || days.iter().zip(&irregular).any(|(day, is)| *is && !day.is_unbroken)
    };
    let is_by_day = query.route().resolution.is_some_and(|resolution| resolution.overhang() == 0);
    !implausible_rows(table).is_empty()
        || (is_by_day && by_day(query, table, calendar).is_some_and(has_gaps))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_that_cannot_be_true_are_found() {
        let rows = [
            "10,11,9,10,5",
            "10,11,9,12,5",
            "10,9,11,10,5",
            ",11,9,10,5",
            "0,0,0,0,0",
            "10,11,9,10,0",
            "10,11,9,10,-1",
            "10,11,9,10,",
            "10,990,9,990,5",
            "10,11,9,10,5",
            "1,1,1,1,50",
            "1,1,1,1,50",
        ];
        let csv = format!("o,h,l,c,v\n{}\n", rows.join("\n"));
        let table = Table::decode("text/csv", csv.as_bytes()).unwrap();
        assert_eq!(implausible_rows(&table), [1, 2, 3, 4, 6, 7, 8]);
    }
}
