//! Stock prices from other providers, beside whatever the primary last said. The newest price wins.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::{stale, survey};
use crate::api::marketdata::assemble::assemble;
use crate::api::marketdata::dates;
use crate::api::marketdata::fallback::{Want, rows};
use crate::api::marketdata::freshness::Freshness;
use crate::api::marketdata::hours::last_close;
use crate::api::marketdata::parts::Parts;
use crate::api::marketdata::query::Query;
use crate::api::marketdata::request::MarketRequest;
use crate::api::marketdata::table::Table;
use crate::api::marketdata::view::{self, ColumnOrder, View};
use crate::api::{
    Answer, ApiRequest, Decision, Found, Lookup, Origin, Plan, PlanState, Step, StoredResponse,
};
use crate::clock::Moment;

const SOURCE: HeaderName = HeaderName::from_static("rationd-source");

/// How long a provider is waited for when there is a recent price to serve instead, and when not.
const SHORT_WAIT: Duration = Duration::from_millis(1500);
const LONG_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct ProvidersPlan {
    request: Arc<MarketRequest>,
    view: View,
    symbols: Vec<String>,
    parts: Option<Arc<Parts>>,
    /// Those of the primary's rows, or of its response with all columns. Then the request's own.
    keys: Vec<Arc<str>>,
}

struct PriceRow {
    /// `None` for a symbol that the primary does not have.
    table: Option<Table>,
    freshness: Freshness,
    /// When the price itself is from.
    updated: Moment,
    source: Option<&'static str>,
    is_past: bool,
}

/// `None` if no provider may answer this request.
pub fn plan(request: &Arc<MarketRequest>, now: Moment) -> Option<Box<dyn Plan>> {
    let (api, context, query) = (&request.api, &request.context, &request.query);
    if api.fallback.providers.is_empty()
        || !context.caller.uses_daemon_token()
        || context.directives.only_if_cached
        || !is_current_price(query)
    {
        return None;
    }
    let view = View::of(
        query,
        Some(api.learnt.column_order(query).get().copied().unwrap_or(ColumnOrder::AsAsked)),
    )?;
    let symbols = query
        .symbols()
        .chain([query.route().subject])
        .filter(|symbol| !symbol.is_empty())
        .map(str::to_ascii_uppercase)
        .collect();
    let parts = request.parts(now).map(|(parts, _)| parts);
    let mut keys = parts.as_ref().map_or_else(
        || vec![query.key_without(&view::PARAMETERS).into()],
        |parts| parts.keys.clone(),
    );
    keys.push(request.key().into());
    Some(Box::new(ProvidersPlan { request: request.clone(), view, symbols, parts, keys }))
}

impl Plan for ProvidersPlan {
    fn lookup(&self) -> Lookup<'_> {
        Lookup { keys: &self.keys, on_disk: true, in_redis: false }
    }

    fn next(&self, state: &PlanState) -> Step {
        let (plan, found) = (self.clone(), state.found.clone());
        Step::AskProviders(Box::pin(async move {
            let answer = plan.ask(&found).await;
            answer.map_or_else(
                || Decision::Replan(stale::plan(&plan.request, plan.now())),
                Decision::Answer,
            )
        }))
    }
}

impl ProvidersPlan {
    fn now(&self) -> Moment {
        self.request.api.fallback.clock.now()
    }

    async fn ask(&self, found: &[Found]) -> Option<Answer> {
        let Self { request, view, symbols, .. } = self;
        let (query, fallback, calendar, tolerance) =
            (&request.query, &request.api.fallback, &request.api.calendar, request.tolerance());
        let (began, ours) = (self.now(), self.primary_rows(found));
        let layout = ours
            .iter()
            .flatten()
            .find_map(|row| Some(row.table.as_ref()?.layout.clone()))
            .unwrap_or_else(|| rows::layout(query));
        view.pick(&layout.names)?;

        let class = request.class(began);
        let as_of = |at| Freshness::new(class, at, calendar);
        // One from the future is not new: the clock was set back, and its age is unknown.
        let is_new = |sent| (began..=self.now()).contains(&sent);
        let is_usable = |freshness: &Freshness, at| {
            is_new(freshness.sent) || freshness.is_usable(at, &tolerance, calendar)
        };
        let mut want = Want {
            extended: query.get("extended") != Some("false"),
            is_fresh: &|sent| is_new(sent) || as_of(sent).is_fresh(began, &tolerance),
            patience: LONG_WAIT,
            takes_closes: last_close(began, calendar)
                .is_some_and(|close| is_usable(&as_of(close), began)),
            lane: &request.context.caller.consumer.lane,
            calendar,
        };
        let is_fresh = |row: &Option<PriceRow>| {
            row.as_ref().is_some_and(|row| row.freshness.is_fresh(began, &tolerance))
        };
        let needed: BTreeMap<&String, &Option<PriceRow>> =
            symbols.iter().zip(&ours).filter(|(_, row)| !is_fresh(row)).collect();
        // Callers whose prices are about to pass the bound wait longer, and so get the scarce calls.
        let soon = began + LONG_WAIT * 3;
        if needed.iter().all(|(symbol, own)| {
            let offers = fallback.offers(symbol, &want).map(|offer| as_of(offer.as_of));
            own.iter()
                .map(|row| row.freshness)
                .chain(offers)
                .any(|it| it.is_usable(soon, &tolerance, calendar))
        }) {
            want.patience = SHORT_WAIT;
        }
        fallback.refresh(&Vec::from_iter(needed.into_keys()), &want).await;

        let (now, mut chosen) = (self.now(), Vec::new());
        for (symbol, own) in symbols.iter().zip(ours) {
            let offers =
                fallback.offers(symbol, &want).filter(|_| !is_fresh(&own)).map(|offer| PriceRow {
                    table: Some(rows::row(query, &layout, symbol, &offer)),
                    freshness: as_of(offer.as_of),
                    updated: offer.quote.updated,
                    source: Some(offer.source),
                    is_past: offer.is_past,
                });
            let offers = Vec::from_iter(offers);
            let is_listed = own.as_ref().is_some_and(|row| row.updated > Moment(0));
            let usable = own
                .into_iter()
                .chain(offers.into_iter().rev())
                .filter(|row| is_usable(&row.freshness, now));
            match usable.max_by_key(|row| (row.updated.seconds(), row.freshness.sent)) {
                Some(row) => chosen.push(row),
                // As the primary would, leave out what nobody has, if that shifts nothing unseen.
                None if !is_listed
                    && fallback.is_unknown(symbol, want.extended)
                    && view.names_its_rows() => {}
                None => return None,
            }
        }
        let is_current = |row: &PriceRow| {
            !row.is_past
                && (is_new(row.freshness.sent) || row.freshness.is_fresh(began, &tolerance))
        };
        let newest = chosen.iter().map(|row| row.updated).max()?;
        match self.own_answer_since(newest, found.last()?, now) {
            Some(own) => Some(Answer::new(own, Origin::Stale)),
            None => self.assemble(&chosen, chosen.iter().all(is_current)),
        }
    }

    fn assemble(&self, chosen: &[PriceRow], is_current: bool) -> Option<Answer> {
        let sources: BTreeSet<_> = chosen.iter().filter_map(|row| row.source).collect();
        let sources = HeaderValue::try_from(Vec::from_iter(sources).join(", "))
            .ok()
            .filter(|names| !names.is_empty());
        let origin = if sources.is_some() && is_current { Origin::Provider } else { Origin::Stale };
        let runs =
            Vec::from_iter(chosen.iter().flat_map(|row| &row.table).map(|table| (table, 0..1)));
        let headers = HeaderMap::from_iter(sources.map(|names| (SOURCE, names))).into();
        let (status, freshness) = (
            StatusCode::NON_AUTHORITATIVE_INFORMATION,
            chosen.iter().map(|row| row.freshness).collect(),
        );
        Some(Answer::new(
            assemble(&self.request.query, &self.view, &runs, status, Some(&headers), freshness)?,
            origin,
        ))
    }

    /// An answer with only some columns is stored whole, not as rows, and may be newer than any row.
    fn own_answer_since(
        &self,
        since: Moment,
        own: &Found,
        now: Moment,
    ) -> Option<Arc<StoredResponse>> {
        let stored = own
            .response()
            .filter(|it| !self.view.is_plain() && self.request.accepts_stale(it, now))?;
        let table = Table::decode(stored.content_type(), &stored.body);
        let times = table.iter().flat_map(|it| (0..it.rows()).filter_map(|row| updated(it, row)));
        (times.max().or(stored.sent())?.seconds() > since.seconds()).then(|| stored.clone())
    }

    /// The primary's last row for each symbol, however old.
    fn primary_rows(&self, found: &[Found]) -> Vec<Option<PriceRow>> {
        let row = |table: Option<Table>, freshness: Freshness| PriceRow {
            updated: table.as_ref().and_then(|table| updated(table, 0)).unwrap_or_default(),
            table,
            freshness,
            source: None,
            is_past: false,
        };
        if let Some(parts) = &self.parts {
            let stored = parts.places.iter().map(|place| survey::stored_part(found, *place));
            return stored
                .map(|part| {
                    part.map(|it| {
                        row(it.segment.expand().map(|table| table.into_owned()), it.span.freshness)
                    })
                })
                .collect();
        }
        let whole = found[0].response().and_then(|it| {
            Some((Table::decode(it.content_type(), &it.body)?, *it.freshness()?.oldest()?))
        });
        let whole = whole.filter(|(table, _)| table.rows() == self.symbols.len());
        (0..self.symbols.len())
            .map(|n| {
                whole
                    .as_ref()
                    .map(|(table, freshness)| row(Some(table.extract(n..n + 1)), *freshness))
            })
            .collect()
    }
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
