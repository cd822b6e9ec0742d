//! Writes stored rows the way one request wants them: its `columns=` and its `headers=`.

use super::cost::QUOTE_COLUMNS;
use super::endpoint::Endpoint;
use super::query::Query;
use super::table::{Rows, Syntax, Table, common_layout};

/// The parameters that choose how rows are shown, not which rows.
pub const PARAMETERS: [&str; 2] = ["columns", "headers"];

/// How the upstream orders the columns that `columns=` names. Its documentation does not say, so
/// this is learnt from the first answer that shows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnOrder {
    AsAsked,
    Native,
}

#[derive(Clone, Debug)]
pub struct View {
    columns: Option<Vec<String>>,
    headers: bool,
    order: Option<ColumnOrder>,
    /// Bulk candles have no `symbol` column when one symbol is asked for.
    hides_symbol: bool,
}

impl View {
    pub fn of(query: &Query, order: Option<ColumnOrder>) -> Option<Self> {
        let columns =
            query.get("columns").map(|list| list.split(',').map(str::to_owned).collect::<Vec<_>>());
        let (headers, is_csv) =
            (query.get("headers") != Some("false"), query.get("format") == Some("csv"));
        let known = (columns.is_none() || !query.is_on("human")) && (headers || is_csv);
        let hides_symbol = query.endpoint == Endpoint::BulkCandles && query.symbols().count() == 1;
        known.then_some(Self { columns, headers, order, hides_symbol })
    }

    /// Whether this is how the upstream shows rows when it is not told otherwise.
    pub fn is_plain(&self) -> bool {
        self.columns.is_none() && self.headers
    }

    /// The upstream's empty CSV as this view has it, given the one with headers.
    pub fn empty_csv<'a>(&self, with_headers: &'a [u8]) -> Option<&'a [u8]> {
        let without = with_headers.strip_prefix(b"0\r\n")?;
        Some(if self.headers { with_headers } else { without })
    }

    /// Whether whole rows can be fetched for this view: it can be drawn from them, at no more cost.
    pub fn may_widen(&self, query: &Query) -> bool {
        let billed_for_quotes =
            query.endpoint.is_stock_price() || query.endpoint == Endpoint::Chain;
        let shows_quotes = self.columns.as_ref().is_none_or(|columns| {
            columns.iter().any(|name| QUOTE_COLUMNS.contains(&name.as_str()))
        });
        // A null would make a line that cannot be written, after the rows were paid for.
        let may_be_blank = query.get("format") == Some("csv")
            && self.columns.as_ref().is_some_and(|columns| columns.len() == 1)
            && query.endpoint != Endpoint::Candles;
        (shows_quotes || !billed_for_quotes)
            && !may_be_blank
            && self.pick(query.endpoint.columns()).is_some()
    }

    /// Whether a reader can tell whose row is whose by more than its position.
    pub fn names_its_rows(&self) -> bool {
        self.columns.as_ref().is_none_or(|columns| columns.iter().any(|name| name == "symbol"))
    }

    /// Which of `names` to write, in order. `None` if the upstream's own choice is not certain.
    pub fn pick<S: AsRef<str>>(&self, names: &[S]) -> Option<Vec<usize>> {
        let shown =
            (0..names.len()).filter(|n| !(self.hides_symbol && names[*n].as_ref() == "symbol"));
        let Some(columns) = &self.columns else { return Some(shown.collect()) };
        let asked =
            columns.iter().map(|column| shown.clone().find(|n| names[*n].as_ref() == column));
        let asked: Vec<usize> = asked.collect::<Option<_>>()?;
        let native: Vec<usize> = shown.filter(|n| asked.contains(n)).collect();
        match self.order {
            _ if native.len() != asked.len() => None,
            Some(ColumnOrder::AsAsked) => Some(asked),
            Some(ColumnOrder::Native) => Some(native),
            None => (asked == native).then_some(asked),
        }
    }

    /// `None` if there are no rows, or if they are not all laid out alike.
    pub fn render(&self, runs: &[Rows<'_>]) -> Option<Vec<u8>> {
        let layout = common_layout(runs)?;
        let columns = self.pick(&layout.names)?;
        // Room to spare would be given back in scraps that the allocator cannot reuse.
        let column_bytes = |column: &usize| {
            layout.names[*column].len()
                + 5
                + runs.iter().map(|(table, rows)| table.run_length(*column, rows)).sum::<usize>()
        };
        let line_ends = if matches!(layout.syntax, Syntax::Csv { .. }) {
            runs.iter().map(|(_, rows)| rows.len()).sum()
        } else {
            0
        };
        let mut out =
            String::with_capacity(columns.iter().map(column_bytes).sum::<usize>() + line_ends + 10);
        match layout.syntax {
            Syntax::Json { status_at } => {
                let status_at = status_at.filter(|_| self.columns.is_none());
                write_json(&mut out, runs, &columns, &layout.names, status_at);
            }
            Syntax::Csv { crlf } => {
                let newline = if crlf { "\r\n" } else { "\n" };
                if self.headers {
                    write_line(
                        &mut out,
                        columns.iter().map(|column| layout.names[*column].as_str()),
                        newline,
                    )?;
                }
                for (table, row) in
                    runs.iter().flat_map(|(table, rows)| rows.clone().map(move |row| (table, row)))
                {
                    write_line(
                        &mut out,
                        columns.iter().map(|column| table.cell(*column, row)),
                        newline,
                    )?;
                }
            }
        }
        Some(out.into_bytes())
    }
}

fn write_json(
    out: &mut String,
    runs: &[Rows<'_>],
    columns: &[usize],
    names: &[String],
    mut status_at: Option<usize>,
) {
    out.push('{');
    for &column in columns {
        out.extend(status_at.take_if(|at| *at <= column).map(|_| r#""s":"ok","#));
        out.extend(["\"", &names[column], "\":["]);
        for (table, rows) in runs {
            out.push_str(table.run_with_comma(column, rows));
        }
        out.pop();
        out.push_str("],");
    }
    out.extend(status_at.map(|_| r#""s":"ok","#));
    out.pop();
    out.push('}');
}

/// How the upstream writes a line of one empty cell is not known, so that gives `None`.
fn write_line<'a>(
    out: &mut String,
    cells: impl Iterator<Item = &'a str>,
    newline: &str,
) -> Option<()> {
    let start = out.len();
    cells.for_each(|cell| out.extend([cell, ","]));
    out.pop();
    let written = out.len() > start;
    out.push_str(newline);
    written.then_some(())
}

/// What the upstream's answer to a `columns=` request shows of its ordering.
pub fn column_order(query: &Query, answer: &Table) -> Option<ColumnOrder> {
    let native = query.endpoint.columns();
    let names_under = |order| {
        let picked = View::of(query, Some(order))?.pick(native)?;
        Some(picked.into_iter().map(|n| native[n]).collect::<Vec<_>>())
    };
    let matches = |order| names_under(order).is_some_and(|names| answer.layout.names == names);
    match (matches(ColumnOrder::AsAsked), matches(ColumnOrder::Native)) {
        (true, false) => Some(ColumnOrder::AsAsked),
        (false, true) => Some(ColumnOrder::Native),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::query::query;
    use super::*;

    const JSON: &str = "application/json";

    fn show(
        kind: &str,
        body: &str,
        parameters: &str,
        order: Option<ColumnOrder>,
    ) -> Option<String> {
        let table = Table::decode(kind, body.as_bytes())?;
        let rows: Vec<_> = (0..table.rows()).map(|row| table.extract(row..row + 1)).collect();
        let view = View::of(&query(&format!("/v1/stocks/quotes/A/?{parameters}")), order)?;
        String::from_utf8(view.render(&rows.iter().map(|row| (row, 0..1)).collect::<Vec<_>>())?)
            .ok()
    }

    #[test]
    fn columns_are_shown_only_in_an_order_that_is_certain() {
        let body = r#"{"s":"ok","a":[1.50],"b":[5e-05]}"#;
        assert_eq!(show(JSON, body, "columns=a,b", None).unwrap(), r#"{"a":[1.50],"b":[5e-05]}"#);
        assert_eq!(
            show(JSON, body, "columns=b,a", Some(ColumnOrder::AsAsked)).unwrap(),
            r#"{"b":[5e-05],"a":[1.50]}"#
        );
        for unsure in
            ["columns=b,a", "columns=a,a", "columns=s,a", "columns=-a", "columns=a&human=true"]
        {
            assert_eq!(show(JSON, body, unsure, None), None, "{unsure}");
        }
    }

    #[test]
    fn odd_bodies_are_not_decoded() {
        for body in [
            r#"{"a":[1],"b":[1,2]}"#,
            r#"{"a":[1],"a":[1]}"#,
            r#"{"a":[[1]]}"#,
            r#"{"a":1}"#,
            r#"{"a":[]}"#,
            r#"{"a":[1]}x"#,
            r#"{"s":"no_data","a":[1]}"#,
        ] {
            assert_eq!(Table::decode(JSON, body.as_bytes()), None, "{body}");
        }
        for body in
            ["a,b\r\n1\r\n", "a,b\r\n1,2", "a,b\r\n\"1,2\"\r\n", "a,b\r\n\r\n1,2\r\n", "a,b\r\n"]
        {
            assert_eq!(Table::decode("text/csv", body.as_bytes()), None, "{body}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn rows_taken_apart_and_joined_are_the_same_bytes(rows in prop::collection::vec(["-?[1-9][0-9]{0,4}(\\.[0-9]{1,4})?|null|\"[A-Zé :-]{0,6}\""; 3], 1..20)) {
            let column = |n: usize| rows.iter().map(|row| row[n].as_str()).collect::<Vec<_>>().join(",");
            let json = format!(r#"{{"x":[{}],"s":"ok","y":[{}],"z":[{}]}}"#, column(0), column(1), column(2));
            prop_assert_eq!(show(JSON, &json, "", None), Some(json));
            let csv = format!("x,y,z\r\n{}", rows.iter().map(|row| row.join(",") + "\r\n").collect::<String>());
            prop_assert_eq!(show("text/csv", &csv, "format=csv", None), Some(csv));
        }
    }
}
