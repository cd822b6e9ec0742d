//! Answers cut from one larger stored answer: a chain by its filters, an adjusted series by its
//! dates, and any table by its columns.

use std::ops::Range;

use jiff::civil::Date;

use super::calendar::Calendar;
use super::chains::{self, BY_NEARNESS, EXPIRY_FILTERS, Filter, ROW_FILTERS};
use super::class::is_adjusted;
use super::endpoint::Endpoint;
use super::query::Query;
use super::table::Table;
use super::view;
use super::window::{ROW_CAP, Window, by_day};

/// What a request has in common with every answer that it could be cut from.
pub fn family(query: &Query, today: Date) -> Option<String> {
    let selectors = match query.endpoint {
        Endpoint::Chain if query.is_plain() && !query.has_any(&BY_NEARNESS) => {
            [&ROW_FILTERS[..], &EXPIRY_FILTERS].concat()
        }
        Endpoint::Candles | Endpoint::FundCandles
            if is_adjusted(query) && Window::of(query, today).is_some() =>
        {
            vec!["from", "to", "date"]
        }
        _ => return None,
    };
    Some(query.key_without(&[&selectors[..], &view::PARAMETERS].concat()))
}

#[derive(Clone, Debug)]
pub enum Selection {
    Everything,
    Contracts(Vec<Filter>),
    Days(Window),
}

impl Selection {
    /// How to find `request`'s rows in the answer to `source`, of the same family, given on `today`.
    pub fn of(source: &Query, request: &Query, today: Date) -> Option<Self> {
        if source.key() == request.key_without(&view::PARAMETERS) {
            return Some(Self::Everything);
        }
        if request.endpoint == Endpoint::Chain {
            return chains::narrowing(source, request).map(Self::Contracts);
        }
        let (whole, part) = (Window::of(source, today)?, Window::of(request, today)?);
        (whole.first <= part.first && part.last <= whole.last).then_some(Self::Days(part))
    }

    /// Runs of rows, or `None` if the table does not settle which.
    pub fn rows(
        &self,
        request: &Query,
        table: &Table,
        today: Date,
        calendar: &Calendar,
    ) -> Option<Vec<Range<usize>>> {
        match self {
            Self::Everything => Some(std::iter::once(0..table.rows()).collect()),
            _ if table.rows() == ROW_CAP => None,
            Self::Contracts(filters) => contracts(filters, table),
            Self::Days(window) => {
                days(window, request, table, today, calendar).map(|rows| vec![rows])
            }
        }
    }
}

fn contracts(filters: &[Filter], table: &Table) -> Option<Vec<Range<usize>>> {
    let verdicts: Vec<_> =
        filters.iter().map(|filter| filter.judge(table)).collect::<Option<_>>()?;
    let mut runs = Vec::<Range<usize>>::new();
    for row in 0..table.rows() {
        // One sure no settles a row, whatever else is in doubt.
        if verdicts.iter().any(|verdict| verdict[row] == Some(false)) {
            continue;
        }
        verdicts.iter().try_for_each(|verdict| verdict[row].map(drop))?;
        match runs.last_mut() {
            Some(run) if run.end == row => run.end += 1,
            _ => runs.push(row..row + 1),
        }
    }
    Some(runs)
}

/// The stored bars must reach both ends of the window, or the stored answer may have been short.
fn days(
    window: &Window,
    request: &Query,
    table: &Table,
    today: Date,
    calendar: &Calendar,
) -> Option<Range<usize>> {
    let found = by_day(request, table, calendar)?;
    let (first, last) = (found.first()?, found.last()?);
    let opens = calendar.days_from(window.first).next()?;
    let mut unreached =
        calendar.days_between(last.date, window.last).skip(usize::from(last.closes_on_time));
    // Only today's bars may still be to come.
    let reaches_end = unreached.all(|date| date == today);
    let reaches_start = first.date < opens || (first.date == opens && first.opens_on_time);
    let inside: Vec<_> =
        found.iter().filter(|day| (window.first..=window.last).contains(&day.date)).collect();
    (reaches_start && reaches_end).then_some(inside.first()?.rows.start..inside.last()?.rows.end)
}
