//! Lists by symbol: quotes, prices and bulk candles, bought and stored one row at a time.

use foldhash::{HashMap, HashSet};

use super::calendar::Calendar;
use super::endpoint::Endpoint;
use super::freshness::Stamp;
use super::nature::Nature;
use super::pieces::{Delivery, Order, Piece, Proof, Slot};
use super::query::Query;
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

    pub fn order(&self, slots: &[Slot]) -> Option<Order> {
        let parts: Vec<usize> =
            (0..slots.len()).filter(|part| slots[*part] == Slot::Missing).collect();
        let symbols =
            parts.iter().map(|part| self.symbols[*part].as_str()).collect::<Vec<_>>().join(",");
        let estimate = parts.len() as i64;
        (estimate > 0).then(|| Order {
            parts,
            set: vec![("symbols", symbols)],
            estimate,
            is_probe: false,
        })
    }

    pub fn split(
        &self,
        query: &Query,
        order: &Order,
        delivery: &Delivery<'_>,
        calendar: &Calendar,
    ) -> Option<Vec<Piece>> {
        let mut rows = match (delivery.table, order.parts.as_slice()) {
            (None, _) => HashMap::default(),
            (Some(table), [only])
                if query.endpoint == Endpoint::BulkCandles && table.column(&SYMBOL).is_none() =>
            {
                let symbol = self.symbols[*only].as_str();
                HashMap::from_iter([(symbol, with_symbol(table, symbol)?)])
            }
            (Some(table), _) => by_symbol(table)?,
        };
        let nature = Nature::of(query, delivery.sent.new_york().date(), calendar);
        let stamp = Stamp::new(nature, delivery.sent, calendar);
        let pieces = order.parts.iter().map(|&part| {
            let rows = rows.remove(self.symbols[part].as_str());
            let stamp = match (delivery.before)(part).filter(|before| before.rows == rows) {
                // A missing row is believed as long as the rest, but never for weeks.
                _ if rows.is_none() && nature == Nature::History => {
                    Stamp::new(Nature::Reference, delivery.sent, calendar)
                }
                Some(before) => stamp.unchanged_since(&before.stamp),
                None => stamp,
            };
            Piece { stamp, status: delivery.status, rows, proof: Proof::Proven }
        });
        let pieces = pieces.collect();
        // A row that nobody asked for means that the upstream renames symbols.
        rows.is_empty().then_some(pieces)
    }
}

fn by_symbol(table: &Table) -> Option<HashMap<&str, Table>> {
    let column = table.column(&SYMBOL)?;
    let rows =
        (0..table.rows()).map(|row| Some((table.value(column, row)?, table.extract(row..row + 1))));
    rows.collect::<Option<HashMap<_, _>>>().filter(|rows| rows.len() == table.rows())
}

/// Gives a lone bulk candle the column that it has in a longer list.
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
