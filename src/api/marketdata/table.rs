//! An answer as columns of raw cell text. No number is ever parsed and printed again, so whatever
//! is put together from tables has the upstream's own digits. Decoding is strict: no guesses.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::shape::Format;
use crate::interner::Interner;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub content_type: String,
    pub syntax: Syntax,
    pub names: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// `"s":"ok"` stands before the column of this index, if at all.
    Json {
        status_at: Option<usize>,
    },
    Csv {
        crlf: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub layout: Arc<Layout>,
    rows: usize,
    cells: Cells,
}

/// A table at rest. Where commas alone tell the cells apart, it drops their offsets, which would
/// add half to its size.
#[derive(Clone, Debug)]
pub struct CompactTable(Table);

/// Some consecutive rows of a table.
pub type Rows<'a> = (&'a Table, Range<usize>);

/// Column after column, each cell followed by a comma, so that a run of rows is one slice of JSON.
#[derive(Clone, Debug, Default, PartialEq)]
struct Cells {
    text: String,
    ends: Vec<u32>,
}

impl Layout {
    pub fn shared(self) -> Arc<Self> {
        static LAYOUTS: Interner<Layout> = Interner::new();
        LAYOUTS.share(self)
    }
}

impl Cells {
    fn push(&mut self, cell: &str) {
        self.text.push_str(cell);
        self.text.push(',');
        // Bodies are capped far below 4 GiB.
        self.ends.push(self.text.len() as u32);
    }

    fn start(&self, index: usize) -> usize {
        index.checked_sub(1).and_then(|before| self.ends.get(before)).map_or(0, |end| *end as usize)
    }

    fn run(&self, cells: Range<usize>) -> &str {
        self.text
            .get(self.start(cells.start)..self.start(cells.end).saturating_sub(1))
            .unwrap_or_default()
    }

    fn append(&mut self, other: &Self, cells: Range<usize>) {
        let (from, to) = (other.start(cells.start) as u32, self.text.len() as u32);
        self.ends.extend(
            other.ends.get(cells.clone()).unwrap_or_default().iter().map(|end| end - from + to),
        );
        self.text.extend([other.run(cells), ","]);
    }
}

impl Table {
    pub fn decode(content_type: &str, body: &[u8]) -> Option<Self> {
        let body = std::str::from_utf8(body).ok()?;
        let (syntax, names, cells) = match Format::of(content_type)? {
            Format::Json => decode_json(body)?,
            Format::Csv => decode_csv(body)?,
        };
        let distinct = names.len() <= 256
            && names.iter().enumerate().all(|(n, name)| !names[..n].contains(name));
        let layout = Layout { content_type: content_type.to_owned(), syntax, names };
        (distinct && !cells.ends.is_empty()).then(|| Self::compact(layout.shared(), cells))
    }

    /// One row, from cells already written in the layout's syntax.
    pub fn of_row<'a>(layout: Arc<Layout>, row: impl IntoIterator<Item = &'a str>) -> Self {
        let mut cells = Cells::default();
        row.into_iter().for_each(|cell| cells.push(cell));
        Self::compact(layout, cells)
    }

    fn compact(layout: Arc<Layout>, mut cells: Cells) -> Self {
        cells.text.shrink_to_fit();
        cells.ends.shrink_to_fit();
        Self { rows: cells.ends.len() / layout.names.len().max(1), layout, cells }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The first column that has one of these names.
    pub fn column(&self, names: &[&str]) -> Option<usize> {
        self.layout.names.iter().position(|name| names.contains(&name.as_str()))
    }

    pub fn cell(&self, column: usize, row: usize) -> &str {
        self.run_with_comma(column, &(row..row + 1)).strip_suffix(',').unwrap_or_default()
    }

    /// A cell without its quotes. `None` if it is null.
    pub fn value(&self, column: usize, row: usize) -> Option<&str> {
        Some(self.cell(column, row))
            .filter(|cell| *cell != "null")
            .map(|cell| cell.trim_matches('"'))
            .filter(|cell| !cell.is_empty())
    }

    /// These rows of one column, each followed by a comma.
    pub fn run_with_comma(&self, column: usize, rows: &Range<usize>) -> &str {
        self.cells.text.get(self.span(column, rows)).unwrap_or_default()
    }

    pub fn run_length(&self, column: usize, rows: &Range<usize>) -> usize {
        self.span(column, rows).len()
    }

    fn span(&self, column: usize, rows: &Range<usize>) -> Range<usize> {
        let first = column * self.rows;
        self.cells.start(first + rows.start)..self.cells.start(first + rows.end)
    }

    /// A copy of some rows, which keeps no other row alive.
    pub fn extract(&self, rows: Range<usize>) -> Self {
        Self::copy_of(&self.layout, &[(self, rows)])
    }

    /// These rows as one table. `None` if there are none, or they are not all laid out alike.
    pub fn concat(runs: &[Rows<'_>]) -> Option<Self> {
        Some(Self::copy_of(common_layout(runs)?, runs))
    }

    fn copy_of(layout: &Arc<Layout>, runs: &[Rows<'_>]) -> Self {
        let (columns, rows) =
            (0..layout.names.len(), runs.iter().map(|(_, rows)| rows.len()).sum::<usize>());
        let bytes = runs
            .iter()
            .flat_map(|(table, rows)| columns.clone().map(|column| table.run_length(column, rows)));
        let mut cells = Cells {
            text: String::with_capacity(bytes.sum()),
            ends: Vec::with_capacity(columns.len() * rows),
        };
        for column in columns {
            for (table, rows) in runs {
                let first = column * table.rows;
                cells.append(&table.cells, first + rows.start..first + rows.end);
            }
        }
        Self { layout: layout.clone(), rows, cells }
    }

    pub fn bytes(&self) -> usize {
        self.cells.text.len() + self.cells.ends.len() * 4
    }
}

/// `None` if there are no rows, or they are not all laid out alike.
pub fn common_layout<'a>(runs: &[Rows<'a>]) -> Option<&'a Arc<Layout>> {
    let layout = &runs.first()?.0.layout;
    let is_alike = |other: &Arc<Layout>| {
        Arc::ptr_eq(other, layout) || (other.syntax, &other.names) == (layout.syntax, &layout.names)
    };
    runs.iter().all(|(table, rows)| is_alike(&table.layout) && !rows.is_empty()).then_some(layout)
}

impl CompactTable {
    pub fn new(mut table: Table) -> Self {
        let commas = memchr::memchr_iter(b',', table.cells.text.as_bytes()).count();
        if table.rows > 1 && commas == table.cells.ends.len() {
            table.cells.ends = Vec::new();
        }
        Self(table)
    }

    pub fn expand(&self) -> Cow<'_, Table> {
        let Table { layout, rows, cells } = &self.0;
        if !cells.ends.is_empty() {
            return Cow::Borrowed(&self.0);
        }
        let mut ends = Vec::with_capacity(rows * layout.names.len());
        ends.extend(memchr::memchr_iter(b',', cells.text.as_bytes()).map(|at| at as u32 + 1));
        Cow::Owned(Table {
            layout: layout.clone(),
            rows: *rows,
            cells: Cells { text: cells.text.clone(), ends },
        })
    }

    pub fn bytes(&self) -> usize {
        self.0.bytes()
    }

    /// The layout, the number of rows, the text of the cells, and their ends if those are kept.
    pub fn as_parts(&self) -> (&Layout, usize, &str, &[u32]) {
        (&self.0.layout, self.0.rows, &self.0.cells.text, &self.0.cells.ends)
    }

    pub fn from_parts(layout: Layout, rows: usize, text: String, ends: Vec<u32>) -> Self {
        Self(Table { layout: layout.shared(), rows, cells: Cells { text, ends } })
    }
}

type Decoded = (Syntax, Vec<String>, Cells);

fn decode_csv(body: &str) -> Option<Decoded> {
    let crlf = body.ends_with("\r\n");
    let lines = memchr::memchr_iter(b'\n', body.as_bytes()).count();
    let returns = memchr::memchr_iter(b'\r', body.as_bytes()).count();
    let pairs = memchr::memmem::find_iter(body.as_bytes(), b"\r\n").count();
    if !body.ends_with('\n') || [returns, pairs] != [if crlf { lines } else { 0 }; 2] {
        return None;
    }
    // Quotes stay part of the cell. One that hides a comma or a line break is refused below.
    let mut reader = csv::ReaderBuilder::new().quoting(false).from_reader(body.as_bytes());
    let names: Vec<String> = reader.headers().ok()?.iter().map(str::to_owned).collect();
    let mut columns = vec![Cells::default(); names.len()];
    let mut record = csv::StringRecord::new();
    while reader.read_record(&mut record).ok()? {
        for (column, cell) in columns.iter_mut().zip(&record) {
            let inside =
                cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell);
            if inside.contains('"') {
                return None;
            }
            column.push(cell);
        }
    }
    let rows = columns.first()?.ends.len();
    let mut cells = Cells {
        text: String::with_capacity(body.len()),
        ends: Vec::with_capacity(rows * names.len()),
    };
    columns.iter().for_each(|column| cells.append(column, 0..rows));
    (rows + 1 == lines && !body.starts_with(['\u{feff}', '"'])).then_some((
        Syntax::Csv { crlf },
        names,
        cells,
    ))
}

fn decode_json(body: &str) -> Option<Decoded> {
    let mut input = serde_json::Deserializer::from_str(body);
    let cells =
        Cells { text: String::with_capacity(body.len()), ends: Vec::with_capacity(body.len() / 8) };
    let decoded = input.deserialize_map(TableVisitor(cells)).ok()?;
    input.end().ok().map(|()| decoded)
}

struct TableVisitor(Cells);

impl<'de> Visitor<'de> for TableVisitor {
    type Value = Decoded;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("columns of equal length")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Decoded, A::Error> {
        let (mut names, mut status_at, mut rows) = (Vec::new(), None, None);
        // A borrowed key has no escapes, so it can be written back between plain quotes.
        while let Some(name) = fields.next_key::<&str>()? {
            let fits = if name == "s" {
                fields.next_value::<&str>()? == "ok" && status_at.replace(names.len()).is_none()
            } else {
                names.push(name.to_owned());
                let length = fields.next_value_seed(ColumnVisitor(&mut self.0))?;
                *rows.get_or_insert(length) == length
            };
            if !fits {
                return Err(de::Error::custom("not a table"));
            }
        }
        Ok((Syntax::Json { status_at }, names, self.0))
    }
}

struct ColumnVisitor<'a>(&'a mut Cells);

impl<'de> DeserializeSeed<'de> for ColumnVisitor<'_> {
    type Value = usize;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<usize, D::Error> {
        input.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for ColumnVisitor<'_> {
    type Value = usize;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a column")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut cells: A) -> Result<usize, A::Error> {
        let before = self.0.ends.len();
        while let Some(cell) = cells.next_element::<&RawValue>()? {
            if cell.get().starts_with(['[', '{']) {
                return Err(de::Error::custom("a nested cell"));
            }
            self.0.push(cell.get());
        }
        Ok(self.0.ends.len() - before)
    }
}
