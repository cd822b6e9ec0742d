//! Lists by symbol: quotes, prices and bulk candles, fetched and stored by the row.

use foldhash::{HashMap, HashSet};

use super::calendar::Calendar;
use super::class::DataClass;
use super::endpoint::Endpoint;
use super::freshness::Freshness;
use super::parts::{NewPart, PartsRequest, PartsResponse, Slot};
use super::quality::implausible_rows;
use super::query::Query;
use super::segment::Proof;
use super::table::{Layout, Syntax, Table};

const SYMBOL: [&str; 2] = ["symbol", "Symbol"];

#[derive(Debug)]
pub struct List {
    pub symbols: Vec<String>,
}

impl List {
    pub fn of(query: &Query) -> Option<Self> {
        // `52week` may apply only when one symbol is asked, so its rows depend on the list.
        let rows_stand_alone = !query.is_on("52week") && !query.is_on("snapshot");
        let names_its_rows = query.endpoint != Endpoint::BulkCandles || !query.is_on("human");
        if !(query.is_plain() && rows_stand_alone && names_its_rows && query.has_any(&["symbols"]))
        {
            return None;
        }
        // What the upstream makes of duplicates and lower case is not known.
        let mut seen = HashSet::default();
        let tidy = query
            .symbols()
            .all(|symbol| !symbol.contains(char::is_lowercase) && seen.insert(symbol));
        tidy.then(|| Self { symbols: query.symbols().map(str::to_owned).collect() })
    }

    pub fn request(&self, slots: &[Slot]) -> Option<PartsRequest> {
        let parts: Vec<usize> =
            (0..slots.len()).filter(|part| slots[*part] == Slot::Missing).collect();
        let symbols =
            parts.iter().map(|part| self.symbols[*part].as_str()).collect::<Vec<_>>().join(",");
        (!parts.is_empty()).then(|| PartsRequest {
            parts,
            set: vec![("symbols", symbols)],
            is_probe: false,
        })
    }

    /// A lone bulk candle has no `symbol` column. This gives it the one that it has in a longer list.
    pub fn name_lone_row(
        &self,
        query: &Query,
        request: &PartsRequest,
        table: &Table,
    ) -> Option<Table> {
        let is_unnamed = query.endpoint == Endpoint::BulkCandles && table.column(&SYMBOL).is_none();
        let &[only] = &request.parts[..] else { return None };
        is_unnamed.then(|| with_symbol(table, &self.symbols[only])).flatten()
    }

    pub fn split(
        &self,
        query: &Query,
        request: &PartsRequest,
        response: &PartsResponse<'_>,
        calendar: &Calendar,
    ) -> Option<Vec<NewPart>> {
        let mut by_symbol = response.table.map_or(Some(HashMap::default()), rows_by_symbol)?;
        let class = DataClass::of(query, response.sent.new_york().date(), calendar);
        let fresh = Freshness::new(class, response.sent, calendar);
        let implausible = response
            .table
            .filter(|_| class == DataClass::History)
            .map(implausible_rows)
            .unwrap_or_default();
        let parts = request.parts.iter().map(|&part| {
            let row = by_symbol.remove(self.symbols[part].as_str());
            // A missing row is believed as long as the rest, but never for weeks.
            let freshness = fresh
                .unconfirmed_if(|| row.is_none_or(|row| implausible.binary_search(&row).is_ok()));
            let rows = row.map_or(0..0, |row| row..row + 1);
            NewPart {
                freshness: response.extend_if_unchanged(freshness, part, &rows),
                proof: Proof::Proven,
                rows,
            }
        });
        let parts = parts.collect();
        // A row that nobody asked for means that the upstream renames symbols.
        by_symbol.is_empty().then_some(parts)
    }
}

fn rows_by_symbol(table: &Table) -> Option<HashMap<&str, usize>> {
    let column = table.column(&SYMBOL)?;
    let rows = (0..table.rows()).map(|row| Some((table.value(column, row)?, row)));
    rows.collect::<Option<HashMap<_, _>>>().filter(|rows| rows.len() == table.rows())
}

fn with_symbol(table: &Table, symbol: &str) -> Option<Table> {
    let mut layout = Layout::clone(&table.layout);
    let name = if matches!(layout.syntax, Syntax::Json { .. }) {
        format!("\"{symbol}\"")
    } else {
        symbol.to_owned()
    };
    if let Syntax::Json { status_at: Some(at @ 1..) } = &mut layout.syntax {
        *at += 1;
    }
    let cells = (0..layout.names.len()).map(|column| table.cell(column, 0));
    layout.names.insert(0, SYMBOL[0].to_owned());
    (table.rows() == 1)
        .then(|| Table::of_row(layout.shared(), [name.as_str()].into_iter().chain(cells)))
}
