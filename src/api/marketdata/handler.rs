//! Validates a Market Data response, and says what it stores: segments, or else itself, whole.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::sync::Arc;

use bytes::Bytes;
use http::header;

use super::class::DataClass;
use super::endpoint::Endpoint;
use super::freshness::{Freshness, FreshnessSet};
use super::parts::{Parts, PartsRequest, PartsResponse, StoredPart};
use super::query::Query;
use super::segment::Span;
use super::shape::Shape;
use super::table::Table;
use super::window::ROW_CAP;
use super::{MarketData, cost, headers, quality, view};
use crate::api::{Delivery, Entry, Fetched, Keep, StoredResponse, Validity, Value, Write};
use crate::observe::failures::FailureKind;
use crate::upstream::{Call, UpstreamResponse};
use crate::wire;

pub struct MarketHandler {
    pub api: Arc<MarketData>,
    pub query: Query,
    /// The response is the answer to `query` itself, and may be stored.
    pub is_whole: bool,
    pub is_refresh: bool,
    pub split: Option<(Arc<Parts>, PartsRequest)>,
}

impl MarketHandler {
    pub fn handle(self, mut delivery: Delivery<'_>) -> Fetched {
        let shape = self.validate(&delivery);
        let rows = if let Shape::Data { rows } = shape { Some(rows) } else { None };
        self.learn(&delivery, rows);
        let mut writes = self.split(&delivery, shape).unwrap_or_default();
        if rows.is_none() || !self.query.endpoint.is_table() {
            mask_token(&mut delivery.response, delivery.call);
        }
        let freshness = self.freshness(&delivery, shape, &writes);
        let is_failure = is_failure(&delivery, shape);
        let (Delivery { response, call, .. }, query) = (delivery, &self.query);
        let stored = Arc::new(StoredResponse {
            status: response.status,
            headers: headers::for_callers(
                &response.headers,
                &call.account,
                response.gzip.is_some(),
            ),
            cost: response.cost.unwrap_or_else(|| {
                rows.map_or(0, |rows| cost::for_rows(query, rows).min(call.terms.estimate))
            }),
            body: response.body,
            gzip: response.gzip,
            validity: freshness.map_or(Validity::Once, Validity::MarketData),
            rows,
        });
        let answers = self.is_whole.then(|| Arc::<str>::from(query.key()));
        // `/user/` is never served from the cache, but its last response is used in an outage.
        let is_storable =
            stored.freshness().is_some() || (query.endpoint == Endpoint::User && rows.is_some());
        if let Some(key) = answers.clone().filter(|_| is_storable && writes.is_empty()) {
            let entry = Entry::new(Value::Response(stored.clone()), response.version);
            writes.push(Write { key, entry, keep: self.keep_whole(&stored) });
        }
        Fetched {
            upstream_status: stored.status,
            response: stored,
            version: response.version,
            answers,
            is_failure,
            writes,
            ..Fetched::default()
        }
    }

    fn validate(&self, Delivery { response, call, upstream, .. }: &Delivery<'_>) -> Shape {
        let shape = Shape::of(
            self.query.endpoint,
            response.status.as_u16(),
            content_type(response),
            &response.body,
        );
        if shape != Shape::Garbled {
            return shape;
        }
        // Such as the response to a HEAD.
        if response.body.is_empty() && !self.is_whole && self.split.is_none() {
            return Shape::NotData;
        }
        let message = format!(
            "the body is neither JSON nor CSV; it begins: {}",
            call.excerpt(&response.body)
        );
        upstream.report(
            call,
            FailureKind::Parse,
            Some((response.status, &response.headers)),
            &message,
        );
        shape
    }

    fn split(
        &self,
        Delivery { response, stored, .. }: &Delivery<'_>,
        shape: Shape,
    ) -> Option<Vec<Write>> {
        let (parts, request) =
            self.split.as_ref().filter(|_| !matches!(shape, Shape::NotData | Shape::Garbled))?;
        let table = matches!(shape, Shape::Data { .. }).then(|| decode(response)).flatten();
        let earlier = vec![OnceCell::new(); parts.keys.len()];
        let before = |part: usize| {
            let (key, day) = parts.places[part];
            let read = || {
                let segment = stored(&parts.keys[key])?.segment()?.clone();
                Some((segment.expand().map(Cow::into_owned), segment))
            };
            let (table, segment) = earlier[key].get_or_init(read).as_ref()?;
            let part = segment.part(day)?;
            let rows = table
                .as_ref()
                .filter(|_| !part.rows.is_empty())
                .map(|table| table.extract(part.rows));
            Some(StoredPart { span: *part.span, rows })
        };
        let UpstreamResponse { status, sent, version, .. } = *response;
        let parts_response = PartsResponse {
            table: table.as_ref(),
            status: status.as_u16(),
            sent,
            version,
            before: &before,
        };
        let is_readable = table.is_some() || shape == Shape::NoData;
        let segments = is_readable
            .then(|| parts.split(&self.query, request, parts_response, &self.api.calendar))
            .flatten();
        if segments.is_none() && !request.is_probe {
            tracing::debug!(
                "an answer from {} has an unexpected shape, so such requests go upstream whole for now",
                self.query.endpoint.label()
            );
            self.api.learnt.leave_whole(parts.family(), sent);
        }
        let writes = segments?.into_iter().map(|(key, segment)| {
            // A last price is kept for outages. Other live data is not worth a write for each poll, unless
            // it corrects a day that the disk has.
            let replaces_history = |span: &Span| {
                let old = stored(&key).and_then(|entry| entry.segment().cloned());
                old.is_some_and(|old| {
                    (span.days.first..=span.days.last)
                        .filter_map(|day| old.part(day))
                        .any(|part| part.span.freshness.is_history())
                })
            };
            let lasts = self.is_refresh
                || self.query.endpoint.is_stock_price()
                || segment
                    .spans
                    .iter()
                    .any(|span| !span.freshness.is_live() || replaces_history(span));
            Write {
                key,
                entry: segment.into_entry(),
                keep: if lasts { Keep::OnDisk } else { Keep::InRedis },
            }
        });
        Some(writes.collect())
    }

    /// For the response as a whole. `None` if it must not be served again.
    fn freshness(
        &self,
        Delivery { response, stored, .. }: &Delivery<'_>,
        shape: Shape,
        segments: &[Write],
    ) -> Option<FreshnessSet> {
        let (query, calendar, sent) = (&self.query, &self.api.calendar, response.sent);
        let class = DataClass::of(query, sent.new_york().date(), calendar);
        let freshness = match (shape, &self.split) {
            _ if !self.is_whole || query.endpoint == Endpoint::User => return None,
            (Shape::NotData | Shape::Garbled, _) => return None,
            (Shape::NoData, _) => Freshness::unproven(class, sent, calendar),
            (Shape::Data { .. }, Some((parts, _))) if !segments.is_empty() => {
                let spans = segments
                    .iter()
                    .filter_map(|write| write.entry.segment())
                    .flat_map(|segment| &segment.spans);
                return Some(parts.freshness(spans, sent, calendar));
            }
            // It could not be taken apart, so it is not fully understood.
            (Shape::Data { .. }, Some(_)) | (Shape::Unfamiliar, _) => {
                Freshness::new(DataClass::Unknown, sent, calendar)
            }
            (Shape::Data { .. }, None) => {
                let is_doubtful = || {
                    decode(response)
                        .is_some_and(|table| quality::is_doubtful(query, &table, calendar))
                };
                let freshness = Freshness::new(class, sent, calendar).unconfirmed_if(is_doubtful);
                let before = freshness.can_grow().then(|| stored(query.key())).flatten();
                let same = before
                    .as_ref()
                    .and_then(Entry::response)
                    .filter(|before| before.body == response.body);
                same.and_then(|same| same.freshness()?.oldest())
                    .map_or(freshness, |earlier| freshness.unchanged_since(earlier))
            }
        };
        Some(FreshnessSet::from_iter([freshness]))
    }

    /// This depends on the request alone, so that no older response is left on disk behind a newer one.
    fn keep_whole(&self, stored: &StoredResponse) -> Keep {
        let query = &self.query;
        let Some(sent) = stored.sent().filter(|_| query.understood && self.split.is_none()) else {
            return Keep::InMemory;
        };
        let class = DataClass::of(query, sent.new_york().date(), &self.api.calendar);
        if class.lasts() || query.endpoint.is_stock_price() || query.endpoint == Endpoint::Status {
            Keep::OnDisk
        } else {
            Keep::InRedis
        }
    }

    fn learn(&self, Delivery { response, upstream, .. }: &Delivery<'_>, rows: Option<usize>) {
        let (query, learnt) = (&self.query, &self.api.learnt);
        let Some(rows) = rows.filter(|_| query.understood) else { return };
        if query.endpoint == Endpoint::Status {
            upstream.status_page.lock().record(&response.body, response.sent);
        }
        if query.endpoint == Endpoint::Candles && rows > ROW_CAP {
            learnt.note_long_answer();
        }
        let known_order = learnt.column_order(query);
        if self.is_whole
            && known_order.get().is_none()
            && query.has_any(&["columns"])
            && let Some(order) =
                decode(response).and_then(|table| view::column_order(query, &table))
        {
            let _ = known_order.set(order);
        }
    }
}

fn content_type(response: &UpstreamResponse) -> &str {
    wire::text(&response.headers, header::CONTENT_TYPE).unwrap_or_default()
}

fn decode(response: &UpstreamResponse) -> Option<Table> {
    Table::decode(content_type(response), &response.body)
}

fn is_failure(Delivery { response, call, now, .. }: &Delivery<'_>, shape: Shape) -> bool {
    match response.status.as_u16() {
        429 | 500.. => true,
        403 => call.account.with_ledger(|ledger| ledger.paused_until(*now)).is_some(),
        // An error page with a success status.
        200 | 203 => {
            !matches!(shape, Shape::Data { .. }) && content_type(response).contains("html")
        }
        _ => false,
    }
}

/// `/headers/` and some errors echo the request, whose token the caller may not know.
fn mask_token(response: &mut UpstreamResponse, call: &Call) {
    if let Ok(Cow::Owned(masked)) =
        std::str::from_utf8(&response.body).map(|body| call.account.scrub(body))
    {
        (response.body, response.gzip) = (Bytes::from(masked), None);
    }
}
