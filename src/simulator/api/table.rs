//! Every endpoint answers with a table, so that billing and the parameters they all share
//! (`format`, `columns`, `human` and the rest) are written once.

use std::borrow::Cow;

use super::cell::{Cell, DateFormat, write_plain};
use super::query::QueryString;
use super::{OrRefusal, Refusal};

#[derive(Clone)]
pub struct ColumnName {
    key: Cow<'static, str>,
    /// Its name with `human=true`.
    human: Cow<'static, str>,
    /// In JSON it is one value rather than an array.
    is_scalar: bool,
}

impl ColumnName {
    pub const fn new(key: &'static str, human: &'static str) -> Self {
        Self { key: Cow::Borrowed(key), human: Cow::Borrowed(human), is_scalar: false }
    }

    pub const fn scalar(key: &'static str, human: &'static str) -> Self {
        Self { key: Cow::Borrowed(key), human: Cow::Borrowed(human), is_scalar: true }
    }

    pub fn named(key: String) -> Self {
        Self { key: key.clone().into(), human: key.into(), is_scalar: false }
    }

    fn answers_to(&self, name: &str) -> bool {
        let aliases: &[&str] = match &*self.key {
            "mid" => &["price", "mark"],
            "optionSymbol" => &["symbol"],
            "side" => &["type"],
            _ => &[],
        };
        [&*self.key, &*self.human]
            .iter()
            .chain(aliases)
            .any(|known| known.eq_ignore_ascii_case(name))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Billing {
    Free,
    PerCall,
    PerRow,
    PerThousandRows,
    /// Per row if a price column is sent, else per call.
    PerPricedRow,
}

impl Billing {
    pub fn unless(self, is_free: bool) -> Self {
        if is_free { Self::Free } else { self }
    }
}

pub struct CellRow {
    pub cells: Vec<Cell>,
    pub is_free: bool,
}

pub struct CellTable {
    pub columns: Vec<ColumnName>,
    pub rows: Vec<CellRow>,
    pub billing: Billing,
}

impl CellTable {
    pub fn new(
        columns: &[ColumnName],
        billing: Billing,
        rows: impl IntoIterator<Item = Vec<Cell>>,
    ) -> Self {
        let rows = rows.into_iter().map(|cells| CellRow { cells, is_free: false }).collect();
        Self { columns: columns.to_vec(), rows, billing }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn skip(&mut self, rows: usize) {
        self.rows.drain(..rows.min(self.rows.len()));
    }

    pub fn keep_first(&mut self, rows: Option<usize>) {
        self.rows.truncate(rows.unwrap_or(usize::MAX));
    }

    pub fn cost(&self, sent: &[Selected]) -> i64 {
        let rows = self.rows.iter().filter(|row| !row.is_free).count();
        let is_price =
            |(_, column): &Selected| matches!(&*column.key, "bid" | "ask" | "mid" | "last");
        let credits = match self.billing {
            Billing::Free => 0,
            Billing::PerRow => rows,
            Billing::PerPricedRow if sent.iter().any(is_price) => rows,
            Billing::PerCall | Billing::PerPricedRow => rows.min(1),
            Billing::PerThousandRows => rows.div_ceil(1000),
        };
        credits as i64
    }

    pub fn cost_when_empty(&self) -> i64 {
        i64::from(self.billing != Billing::Free)
    }
}

/// A column to send, and its place in each row.
pub type Selected<'a> = (usize, &'a ColumnName);

/// How the caller wants a table written.
pub struct OutputFormat<'a> {
    pub is_csv: bool,
    pub has_header: bool,
    is_human: bool,
    dates: DateFormat,
    columns: Option<&'a str>,
    in_asked_order: bool,
}

impl<'a> OutputFormat<'a> {
    pub fn parse(query: &'a QueryString, in_asked_order: bool) -> OrRefusal<Self> {
        let date_formats = [
            ("unix", DateFormat::Unix),
            ("timestamp", DateFormat::Timestamp),
            ("spreadsheet", DateFormat::Spreadsheet),
        ];
        Ok(Self {
            is_csv: query.choice("format", &[("json", false), ("csv", true)])?.unwrap_or(false),
            has_header: query.flag("headers")?.unwrap_or(true),
            is_human: query.flag("human")?.unwrap_or(false),
            dates: query.choice("dateformat", &date_formats)?.unwrap_or(DateFormat::Unix),
            columns: query.text("columns"),
            in_asked_order,
        })
    }

    /// Names that match nothing are ignored, unless that leaves no column at all.
    pub fn select<'t>(&self, table: &'t CellTable) -> OrRefusal<Vec<Selected<'t>>> {
        let mut selected: Vec<Selected> = table.columns.iter().enumerate().collect();
        let Some(names) = self.columns else { return Ok(selected) };
        let (dropped, wanted): (Vec<_>, Vec<_>) =
            names.split(',').map(str::trim).partition(|name| name.starts_with('-'));
        let place = |column: &ColumnName| wanted.iter().position(|name| column.answers_to(name));
        selected.retain(|(_, column)| {
            (wanted.is_empty() || place(column).is_some())
                && !dropped.iter().any(|name| column.answers_to(name.trim_start_matches('-')))
        });
        if self.in_asked_order {
            selected.sort_by_key(|(_, column)| place(column));
        }
        if selected.is_empty() { Err(Refusal::invalid("columns")) } else { Ok(selected) }
    }

    pub fn json(&self, table: &CellTable, columns: &[Selected]) -> String {
        let mut out = buffer_for(table, columns);
        let has_status = self.columns.is_none() && !self.is_human;
        out.push_str(if has_status { r#"{"s":"ok","# } else { "{" });
        join(&mut out, columns, |out, &(place, column)| {
            write_plain(out, self.name(column), false);
            let (open, rows, close) =
                if column.is_scalar { (":", 1, "") } else { (":[", usize::MAX, "]") };
            out.push_str(open);
            join(out, table.rows.iter().take(rows), |out, row| self.write(out, row, place));
            out.push_str(close);
        });
        out.push('}');
        out
    }

    pub fn csv(&self, table: &CellTable, columns: &[Selected]) -> String {
        let mut out = buffer_for(table, columns);
        if self.has_header {
            join(&mut out, columns, |out, (_, column)| out.push_str(self.name(column)));
            out.push_str("\r\n");
        }
        for row in &table.rows {
            let start = out.len();
            join(&mut out, columns, |out, &(place, _)| self.write(out, row, place));
            // A lone null is quoted, or readers would skip its line as blank.
            out.push_str(if out.len() == start { "\"\"\r\n" } else { "\r\n" });
        }
        out
    }

    fn name<'c>(&self, column: &'c ColumnName) -> &'c str {
        if self.is_human { &column.human } else { &column.key }
    }

    /// A row that stops short is null from there on.
    fn write(&self, out: &mut String, row: &CellRow, place: usize) {
        row.cells.get(place).unwrap_or(&Cell::Null).write(out, self.dates, self.is_csv);
    }
}

fn buffer_for(table: &CellTable, columns: &[Selected]) -> String {
    String::with_capacity((table.rows.len() + 2) * columns.len() * 9)
}

fn join<T>(out: &mut String, items: impl IntoIterator<Item = T>, write: impl Fn(&mut String, T)) {
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.push(',');
        }
        write(out, item);
    }
}
