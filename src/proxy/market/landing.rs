//! A fetch from launch to landing: its answer is judged, taken apart and stored, once for all who
//! wait for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::header;

use super::{Job, headers};
use crate::cache::{Item, Keep, Stored};
use crate::marketdata::endpoint::Endpoint;
use crate::marketdata::freshness::{Life, Stamp, Stamps};
use crate::marketdata::nature::Nature;
use crate::marketdata::pieces::{Delivery, Order, Piece, Plan, Proof};
use crate::marketdata::query::Query;
use crate::marketdata::shape::Shape;
use crate::marketdata::table::Table;
use crate::marketdata::view::View;
use crate::marketdata::window::ROW_CAP;
use crate::marketdata::{cost, view};
use crate::observe::failures::Kind;
use crate::offload::off_thread_if_heavy;
use crate::proxy::visit::{Booking, Seat};
use crate::proxy::{Proxy, Settings};
use crate::upstream::flights::Board;
use crate::upstream::{Answer, Call, Message};
use crate::wire;

pub struct Landed {
    pub stored: Arc<Stored>,
    pub shape: Shape,
    /// By key. Empty if the answer was not for pieces, or could not be taken apart.
    pub pieces: foldhash::HashMap<String, Arc<Piece>>,
}

impl Landed {
    /// This answer to a request other than the caller's, if it has no rows and holds for the caller
    /// too. `same_rows` says that the two differ only in how the rows are shown.
    pub fn as_answer(&self, view: &View, same_rows: bool) -> Option<Arc<Stored>> {
        let Stored { status, headers, body, .. } = &*self.stored;
        // These would meet any request. Another refusal may be about someone else's symbols.
        if status.is_server_error()
            || matches!(status.as_u16(), 401 | 403 | 429)
            || self.shape == Shape::Garbled
        {
            return Some(self.stored.clone());
        }
        // Other empty answers are free to ask for again, but an empty CSV is billed.
        let empty = view.empty_csv(body).filter(|_| same_rows && self.shape == Shape::NoData)?;
        Some(Arc::new(Stored {
            status: *status,
            headers: headers.clone(),
            body: body.slice_ref(empty),
            ..Stored::default()
        }))
    }
}

/// What to make of an answer.
pub struct Cargo {
    pub query: Arc<Query>,
    /// It is the answer to `query` itself, to be stored under that key.
    pub is_whole: bool,
    pub split: Option<(Arc<Plan>, Order)>,
}

impl Job<'_> {
    pub fn launch(
        &self,
        board: &mut Board<'_, Landed>,
        booking: Booking,
        message: Message,
        cargo: Cargo,
    ) -> Seat<Landed> {
        let Booking { call, hold, interest } = booking;
        let pieces = cargo
            .split
            .iter()
            .flat_map(|(plan, order)| order.parts.iter().map(|part| plan.keys[*part].clone()));
        let keys = pieces.chain(cargo.is_whole.then(|| cargo.query.key().to_owned())).collect();
        let landing = Landing {
            proxy: self.proxy.clone(),
            settings: self.visit.settings.clone(),
            call: call.clone(),
            cargo,
        };
        let work = async move {
            let Landing { proxy, call, cargo, .. } = &landing;
            let request = if cargo.query.understood { cargo.query.describe() } else { call.path() };
            let answer = proxy.buy(call, message, hold, request).await?;
            // Storing a piece costs about as much as reading this many bytes.
            let effort = answer.body.len()
                + cargo.split.as_ref().map_or(0, |(_, order)| order.parts.len() * 300);
            Ok(off_thread_if_heavy(effort, move || Arc::new(landing.land(answer))).await)
        };
        Seat { flight: board.launch(keys, call, work), is_own: true, _interest: interest }
    }

    pub fn message(&self) -> Message {
        Message { headers: self.visit.headers.clone(), ..Message::default() }
    }
}

struct Landing {
    proxy: Arc<Proxy>,
    settings: Arc<Settings>,
    call: Arc<Call>,
    cargo: Cargo,
}

impl Landing {
    fn land(self, mut answer: Answer) -> Landed {
        let (query, call) = (&*self.cargo.query, &*self.call);
        let content_type = wire::text(&answer.headers, header::CONTENT_TYPE).unwrap_or_default();
        let is_shared = self.cargo.is_whole || self.cargo.split.is_some();
        let shape =
            match Shape::of(query.endpoint, answer.status.as_u16(), content_type, &answer.body) {
                Shape::Garbled if answer.body.is_empty() && !is_shared => Shape::NotData,
                shape => shape,
            };
        if shape == Shape::Garbled {
            let message = format!(
                "the body is neither JSON nor CSV; it begins: {}",
                call.excerpt(&answer.body)
            );
            self.proxy.upstream.report(
                call,
                Kind::Parse,
                Some((answer.status, &answer.headers)),
                &message,
            );
        }
        let rows = if let Shape::Data { rows } = shape { Some(rows) } else { None };
        self.learn(&answer, content_type, rows);
        let pieces = self.store_pieces(&answer, content_type, shape);
        if rows.is_none() || !query.endpoint.is_table() {
            mask_token(&mut answer, call);
        }
        let stamps = match &self.cargo.split {
            _ if !self.cargo.is_whole || query.endpoint == Endpoint::User => Stamps::default(),
            Some((plan, _)) if rows.is_some() && !pieces.is_empty() => plan.stamps(
                pieces.values().map(|piece| &**piece),
                answer.sent,
                &self.settings.calendar,
            ),
            // It could not be taken apart, so it is not fully understood.
            Some(_) if rows.is_some() => {
                self.stamp(Shape::Unfamiliar, &answer).into_iter().collect()
            }
            _ => self.stamp(shape, &answer).into_iter().collect(),
        };
        let stored = Arc::new(Stored {
            status: answer.status,
            headers: headers::for_callers(&answer.headers, &call.account, answer.gzip.is_some()),
            cost: answer.cost.unwrap_or_else(|| {
                rows.map_or(0, |rows| cost::for_rows(query, rows).min(call.terms.estimate))
            }),
            body: answer.body,
            gzip: answer.gzip,
            stamps,
            rows,
        });
        self.store_whole(&stored);
        Landed { stored, shape, pieces }
    }

    fn stamp(&self, shape: Shape, answer: &Answer) -> Option<Stamp> {
        let (query, calendar) = (&self.cargo.query, &self.settings.calendar);
        let nature = Nature::of(query, answer.sent.new_york().date(), calendar);
        match shape {
            Shape::Data { .. } => {
                let stamp = Stamp::new(nature, answer.sent, calendar);
                let is_quiet = matches!(stamp.life, Life::Quiet { .. });
                let before = is_quiet
                    .then(|| self.proxy.cache.response(query.key()))
                    .flatten()
                    .filter(|before| before.body == answer.body);
                Some(
                    before
                        .and_then(|before| {
                            before.stamps.oldest().map(|earlier| stamp.unchanged_since(earlier))
                        })
                        .unwrap_or(stamp),
                )
            }
            Shape::NoData => Some(Stamp::unproven(nature, answer.sent, calendar)),
            Shape::Unfamiliar => Some(Stamp::new(Nature::Unknown, answer.sent, calendar)),
            Shape::NotData | Shape::Garbled => None,
        }
    }

    fn store_whole(&self, stored: &Arc<Stored>) {
        let (query, cache) = (&self.cargo.query, &self.proxy.cache);
        let is_user = query.endpoint == Endpoint::User && stored.rows.is_some();
        if !self.cargo.is_whole || (stored.stamps.oldest().is_none() && !is_user) {
            return;
        }
        let lasts =
            stored.stamps.iter().all(|stamp| matches!(stamp.life, Life::History | Life::Reference));
        let is_worth_keeping =
            lasts || query.endpoint.is_stock_price() || query.endpoint == Endpoint::Status;
        let on_disk = is_worth_keeping
            && query.understood
            && stored.rows.is_some()
            && self.cargo.split.is_none();
        // A URL that is not understood may hold anything, a secret included.
        let is_shared = query.understood && self.cargo.split.is_none() && !is_user;
        cache.insert(query.key(), Item::Response(stored.clone()), Keep::of(is_shared, on_disk));
    }

    fn store_pieces(
        &self,
        answer: &Answer,
        content_type: &str,
        shape: Shape,
    ) -> foldhash::HashMap<String, Arc<Piece>> {
        let (Some((plan, order)), Shape::Data { .. } | Shape::NoData | Shape::Unfamiliar) =
            (&self.cargo.split, shape)
        else {
            return Default::default();
        };
        let (query, cache) = (&self.cargo.query, &self.proxy.cache);
        let table = matches!(shape, Shape::Data { .. })
            .then(|| Table::decode(content_type, &answer.body))
            .flatten();
        let before = |part: usize| cache.piece(&plan.keys[part]);
        let delivery = Delivery {
            table: table.as_ref(),
            status: answer.status.as_u16(),
            sent: answer.sent,
            before: &before,
        };
        let is_readable = table.is_some() || shape == Shape::NoData;
        let Some(pieces) = is_readable
            .then(|| plan.split(query, order, &delivery, &self.settings.calendar))
            .flatten()
        else {
            if !order.is_probe {
                tracing::debug!(
                    "an answer from {} has an unexpected shape, so such requests go upstream whole for now",
                    query.endpoint.label()
                );
                cache.leave_whole(plan.family(), answer.sent);
            }
            return Default::default();
        };
        let store = |(part, piece): (&usize, Piece)| {
            let (key, piece) = (&plan.keys[*part], Arc::new(piece));
            let is_settled = piece.proof == Proof::Proven;
            let is_news = match piece.proof {
                Proof::Proven => true,
                Proof::Unproven { .. } => {
                    piece.rows.is_some()
                        && before(*part).is_none_or(|old| {
                            old.stamp.life != Life::History || old.proof != Proof::Proven
                        })
                }
                Proof::Doubted => false,
            };
            if is_news {
                let on_disk = is_settled
                    && (piece.stamp.life == Life::History || query.endpoint.is_stock_price());
                cache.insert(key, Item::Piece(piece.clone()), Keep::of(is_settled, on_disk));
            }
            (key.clone(), piece)
        };
        order.parts.iter().zip(pieces).map(store).collect()
    }

    fn learn(&self, answer: &Answer, content_type: &str, rows: Option<usize>) {
        let (query, market) = (&self.cargo.query, &self.proxy.market);
        let Some(rows) = rows.filter(|_| query.understood) else { return };
        if query.endpoint == Endpoint::Status {
            self.proxy.upstream.board.lock().record(&answer.body, answer.sent);
        }
        if query.endpoint == Endpoint::Candles && rows > ROW_CAP {
            market.long_answers_are_whole.store(true, Relaxed);
        }
        let lesson = market.column_order(query);
        if self.cargo.is_whole && lesson.get().is_none() && query.has_any(&["columns"]) {
            let order = Table::decode(content_type, &answer.body)
                .and_then(|table| view::column_order(query, &table));
            order.map(|order| lesson.set(order));
        }
    }
}

/// `/headers/` and some errors echo the request, and the caller may only have borrowed the token.
fn mask_token(answer: &mut Answer, call: &Call) {
    if let Ok(std::borrow::Cow::Owned(masked)) =
        std::str::from_utf8(&answer.body).map(|body| call.account.scrub(body))
    {
        (answer.body, answer.gzip) = (Bytes::from(masked), None);
    }
}
