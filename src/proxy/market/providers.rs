//! Stock prices from other providers, beside whatever the primary last said. The newest datum wins.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};

use super::Job;
use super::pieces::assemble;
use crate::cache::Stored;
use crate::clock::Moment;
use crate::fallback::{Want, rows};
use crate::marketdata::dates;
use crate::marketdata::freshness::Stamp;
use crate::marketdata::hours::last_close;
use crate::marketdata::query::Query;
use crate::marketdata::table::Table;
use crate::marketdata::view::{ColumnOrder, View};
use crate::observe::usage::Outcome;
use crate::wire;

const SOURCE: HeaderName = HeaderName::from_static("rationd-source");

/// How long a provider is waited for when there is a recent price to serve instead, and when not.
const SHORT_PATIENCE: Duration = Duration::from_millis(1500);
const LONG_PATIENCE: Duration = Duration::from_secs(10);

struct Row {
    /// `None` for a symbol that the primary does not have.
    table: Option<Table>,
    stamp: Stamp,
    /// When the price itself is from.
    updated: Moment,
    source: Option<&'static str>,
    is_past: bool,
}

impl Job<'_> {
    pub async fn by_providers(&self) -> Option<(Arc<Stored>, Outcome)> {
        let (query, fallback, calendar) =
            (&**self.query, &self.proxy.fallback, &self.visit.settings.calendar);
        let is_entitled = self.visit.account.id == self.visit.settings.lent.id;
        if fallback.providers.is_empty()
            || !is_entitled
            || self.visit.directives.only_if_cached
            || !is_current_price(query)
        {
            return None;
        }
        let view = View::of(
            query,
            Some(
                self.proxy
                    .market
                    .column_order(query)
                    .get()
                    .copied()
                    .unwrap_or(ColumnOrder::AsAsked),
            ),
        )?;
        let symbols: Vec<String> = query
            .symbols()
            .chain([query.route().subject])
            .filter(|symbol| !symbol.is_empty())
            .map(str::to_ascii_uppercase)
            .collect();
        let (began, ours) = (self.now(), self.primary_rows(symbols.len()).await);
        let layout = ours
            .iter()
            .flatten()
            .find_map(|row| Some(row.table.as_ref()?.layout.clone()))
            .unwrap_or_else(|| rows::layout(query));
        view.pick(&layout.names)?;

        let stamp = |at| Stamp::new(self.nature, at, calendar);
        // One from the future is not new: the clock was set back, and its age is unknown.
        let is_new = |sent| (began..=self.now()).contains(&sent);
        let is_usable = |stamp: &Stamp, at| {
            is_new(stamp.sent) || stamp.is_usable(at, &self.tolerance, calendar)
        };
        let mut want = Want {
            extended: query.get("extended") != Some("false"),
            is_fresh: &|sent| is_new(sent) || stamp(sent).is_fresh(began, &self.tolerance),
            patience: LONG_PATIENCE,
            takes_closes: last_close(began, calendar)
                .is_some_and(|close| is_usable(&stamp(close), began)),
            lane: &self.visit.consumer().lane,
            calendar,
        };
        let is_fresh = |row: &Option<Row>| {
            row.as_ref().is_some_and(|row| row.stamp.is_fresh(began, &self.tolerance))
        };
        let needed: BTreeMap<&String, &Option<Row>> =
            symbols.iter().zip(&ours).filter(|(_, row)| !is_fresh(row)).collect();
        // Callers whose prices are about to pass the bound wait longer, and so get the scarce calls.
        let soon = began + LONG_PATIENCE * 3;
        if needed.iter().all(|(symbol, own)| {
            let offers = fallback.offers(symbol, &want).map(|offer| stamp(offer.as_of));
            let mut stamps = own.iter().map(|row| row.stamp).chain(offers);
            stamps.any(|stamp| stamp.is_usable(soon, &self.tolerance, calendar))
        }) {
            want.patience = SHORT_PATIENCE;
        }
        fallback.refresh(&Vec::from_iter(needed.into_keys()), &want).await;

        let (now, mut chosen) = (self.now(), Vec::new());
        for (symbol, own) in symbols.iter().zip(ours) {
            let offers =
                fallback.offers(symbol, &want).filter(|_| !is_fresh(&own)).map(|offer| Row {
                    table: Some(rows::row(query, &layout, symbol, &offer.quote)),
                    stamp: stamp(offer.as_of),
                    updated: offer.quote.updated,
                    source: Some(offer.source),
                    is_past: offer.is_past,
                });
            let offers: Vec<Row> = offers.collect();
            let is_listed = own.as_ref().is_some_and(|row| row.updated > Moment(0));
            let usable = own
                .into_iter()
                .chain(offers.into_iter().rev())
                .filter(|row| is_usable(&row.stamp, now));
            match usable.max_by_key(|row| (row.updated.seconds(), row.stamp.sent)) {
                Some(row) => chosen.push(row),
                // As the primary would, leave out what nobody has, if that shifts nothing unseen.
                None if !is_listed
                    && fallback.is_unknown(symbol, want.extended)
                    && view.names_its_rows() => {}
                None => return None,
            }
        }
        let newest = chosen.iter().map(|row| row.updated).max()?;
        if !view.is_plain()
            && let Some(stored) = self.own_answer_since(newest).await
        {
            return Some((stored, Outcome::Stale));
        }
        let sources: BTreeSet<_> = chosen.iter().filter_map(|row| row.source).collect();
        let sources = HeaderValue::try_from(Vec::from_iter(sources).join(", "))
            .ok()
            .filter(|names| !names.is_empty());
        let is_current = |row: &Row| {
            !row.is_past && (is_new(row.stamp.sent) || row.stamp.is_fresh(began, &self.tolerance))
        };
        let outcome = if sources.is_some() && chosen.iter().all(is_current) {
            Outcome::Fallback
        } else {
            Outcome::Stale
        };
        let runs: Vec<_> =
            chosen.iter().flat_map(|row| &row.table).map(|table| (table, 0..1)).collect();
        let headers = HeaderMap::from_iter(sources.map(|names| (SOURCE, names)));
        let stamps = chosen.iter().map(|row| row.stamp).collect();
        Some((
            assemble(
                query,
                &view,
                &runs,
                StatusCode::NON_AUTHORITATIVE_INFORMATION,
                Some(headers.into()),
                stamps,
            )?,
            outcome,
        ))
    }

    /// An answer with only some columns is stored whole, not as rows, and may be newer than any row.
    async fn own_answer_since(&self, since: Moment) -> Option<Arc<Stored>> {
        let stored = self.usable_whole().await?;
        let table = table_of(&stored);
        let times = table.iter().flat_map(|it| (0..it.rows()).filter_map(|row| updated(it, row)));
        let newest = times.max().or(stored.stamps.oldest().map(|stamp| stamp.sent))?;
        (newest.seconds() > since.seconds()).then_some(stored)
    }

    /// The primary's last row for each symbol, however old.
    async fn primary_rows(&self, symbols: usize) -> Vec<Option<Row>> {
        let row = |table: Option<Table>, stamp: Stamp| Row {
            updated: table.as_ref().and_then(|table| updated(table, 0)).unwrap_or_default(),
            table,
            stamp,
            source: None,
            is_past: false,
        };
        if let Some(plan) = &self.plan {
            let pieces = self.load_pieces(plan).await.into_iter();
            return pieces
                .map(|piece| piece.map(|piece| row(piece.rows.clone(), piece.stamp)))
                .collect();
        }
        let whole =
            self.load_whole(&self.query.key_without(&crate::marketdata::view::PARAMETERS)).await;
        let decoded = whole.and_then(|stored| Some((table_of(&stored)?, *stored.stamps.oldest()?)));
        let decoded = decoded.filter(|(table, _)| table.rows() == symbols);
        (0..symbols)
            .map(|n| {
                decoded.as_ref().map(|(table, stamp)| row(Some(table.extract(n..n + 1)), *stamp))
            })
            .collect()
    }
}

fn table_of(stored: &Stored) -> Option<Table> {
    Table::decode(wire::text(&stored.headers, header::CONTENT_TYPE)?, &stored.body)
}

fn updated(table: &Table, row: usize) -> Option<Moment> {
    let cell = table.value(table.column(&["updated", "Date"])?, row)?;
    dates::of_cell(cell).map(Moment::from_new_york)
}

fn is_current_price(query: &Query) -> bool {
    let is_about_now = query.modes().all(|mode| !matches!(mode, "eod" | "historical"));
    let has_plain_columns =
        !query.is_on("52week") && !query.is_on("candle") && !query.has_any(&["limit", "offset"]);
    query.understood && query.endpoint.is_stock_price() && is_about_now && has_plain_columns
}
