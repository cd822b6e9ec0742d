//! Requests put together from pieces: only those that are neither fresh nor in flight are bought.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderValue, StatusCode, header};

use super::Job;
use super::landing::{Cargo, Landed};
use crate::cache::{Headers, Item, Keep, Stored};
use crate::offload::off_thread_if_heavy;

use crate::cluster::{Claims, Consulted, Wanted};
use crate::marketdata::cost;
use crate::marketdata::freshness::Stamps;
use crate::marketdata::pieces::{Order, Piece, Plan, Proof, Slot};
use crate::marketdata::query::{Query, rewrite};

use crate::marketdata::view::{Rows, View};
use crate::proxy::problem::Problem;
use crate::proxy::visit::Seat;
use crate::upstream::{Fault, Replay};

/// Buy; buy what a shared fetch did not bring, or probe an edge; probe that; look one last time.
const ROUNDS: usize = 4;
/// Rows that were fresh when the request came are looked at again if it waited longer than this.
const LONG_WAIT: Duration = Duration::from_secs(2);

pub type Held = Vec<Option<Arc<Piece>>>;

/// A seat, and the parts that it is to bring. With no parts, it brings the whole answer.
type Booked = (Seat<Landed>, Vec<usize>);

/// The parts that other replicas are buying, in order, and this request's claims on the rest.
#[derive(Default)]
struct Elsewhere {
    parts: Vec<usize>,
    claims: Claims,
}

fn hold(held: &mut Held, items: impl IntoIterator<Item = (usize, Item)>) {
    for (part, item) in items {
        if let Item::Piece(piece) = item {
            held[part].get_or_insert(piece);
        }
    }
}

enum Step {
    Continue,
    Answer(Arc<Stored>),
    /// Forward the caller's own request.
    GiveUp,
}

impl Job<'_> {
    /// `None` if the caller's own request is to go upstream instead.
    pub async fn by_pieces(&self, plan: &Arc<Plan>) -> Result<Option<Arc<Stored>>, Problem> {
        let (cache, began) = (&self.proxy.cache, self.now());
        if cache.is_left_whole(plan.family(), began) {
            return Ok(None);
        }
        let may_be_on_disk =
            self.is_worth_a_disk_read() || (!plan.is_list() && !self.tolerance.oldest.is_zero());
        let mut held =
            if may_be_on_disk { self.load_pieces(plan).await } else { vec![None; plan.keys.len()] };
        held.iter_mut()
            .for_each(|piece| drop(piece.take_if(|piece| !piece.is_fresh(began, &self.tolerance))));
        let (mut headers, mut elsewhere) = (None, self.consult_replicas(plan, &mut held).await);
        for round in 0..ROUNDS {
            let Elsewhere { parts: awaited, claims } = std::mem::take(&mut elsewhere);
            let Some(seats) = self.book_missing(plan, &mut held, &awaited, round)? else {
                return Ok(None);
            };
            if seats.is_empty() && awaited.is_empty() {
                let has_rows = held.iter().flatten().any(|piece| piece.row_count() > 0);
                let stored = self.join_pieces(plan, held, headers).await;
                if stored.is_none() && has_rows && round > 0 {
                    // The rows were paid for and do not fit. The old ones would do that again.
                    plan.keys
                        .iter()
                        .for_each(|key| cache.insert(key, Item::Opaque(began), Keep::OnDisk));
                    cache.leave_whole(plan.family(), began);
                }
                stored.iter().for_each(|stored| {
                    cache.insert(self.query.key(), Item::Response(stored.clone()), Keep::InMemory)
                });
                return Ok(stored);
            }
            let reused: Vec<usize> = (0..held.len()).filter(|part| held[*part].is_some()).collect();
            let here = async {
                let landings = join_all(seats.iter().map(|(seat, _)| self.visit.wait(seat))).await;
                drop(claims);
                landings
            };
            let (landings, ()) = tokio::join!(here, self.await_replicas(plan, awaited, &mut held));
            for ((seat, parts), landed) in seats.iter().zip(landings) {
                if let (true, Ok(landed)) = (seat.is_own, &landed) {
                    headers = landed.stored.rows.map(|_| landed.stored.headers.clone()).or(headers);
                }
                match self.unload(plan, seat.is_own, parts, landed, &mut held)? {
                    Step::Continue => {}
                    Step::Answer(stored) => return Ok(Some(stored)),
                    Step::GiveUp => return Ok(None),
                }
            }
            // Each row is still bought at most once, so this is no dearer than direct.
            if round == 0 && plan.is_list() && self.now().since(began) > LONG_WAIT {
                reused.into_iter().for_each(|part| {
                    drop(held[part].take_if(|piece| !piece.is_fresh(self.now(), &self.tolerance)))
                });
            }
        }
        Ok(None)
    }

    /// Fills `held` from other replicas, and claims what none of them has or is buying.
    async fn consult_replicas(&self, plan: &Plan, held: &mut Held) -> Elsewhere {
        let Some(cluster) = self.proxy.cluster.as_ref().filter(|_| self.asks_replicas()) else {
            return Elsewhere::default();
        };
        let is_lacking = |part: &usize| {
            held[*part].is_none()
                && !self.proxy.cache.get(&plan.keys[*part]).is_some_and(|item| self.is_fresh(&item))
        };
        let parts: Vec<usize> = (0..held.len()).filter(is_lacking).collect();
        let keys: Vec<&str> = parts.iter().map(|part| &*plan.keys[*part]).collect();
        let Consulted { found, elsewhere, claims } = cluster
            .consult(
                Wanted { cache: &self.proxy.cache, keys: &keys, owner: "" },
                self.useful_from(),
                |item| self.is_fresh(item),
            )
            .await;
        hold(held, found.into_iter().map(|(place, item)| (parts[place], item)));
        let mut parts: Vec<usize> = elsewhere.into_iter().map(|place| parts[place]).collect();
        parts.sort_unstable();
        Elsewhere { parts, claims }
    }

    async fn await_replicas(&self, plan: &Plan, parts: Vec<usize>, held: &mut Held) {
        if !parts.is_empty() {
            let keys: Vec<&str> = plan.keys.iter().map(String::as_str).collect();
            let wanted = Wanted { cache: &self.proxy.cache, keys: &keys, owner: "" };
            let found = self
                .proxy
                .await_replicas(self.visit, wanted, parts, |item| self.is_fresh(item))
                .await;
            hold(
                held,
                found.into_iter().filter(
                    |(_, item)| matches!(item, Item::Piece(piece) if piece.proof == Proof::Proven),
                ),
            );
        }
    }

    /// What memory and disk have of each piece, however old.
    pub async fn load_pieces(&self, plan: &Plan) -> Held {
        let mut held: Held = plan.keys.iter().map(|key| self.proxy.cache.piece(key)).collect();
        let (parts, keys): (Vec<usize>, Vec<&String>) =
            plan.keys.iter().enumerate().filter(|(part, _)| held[*part].is_none()).unzip();
        hold(
            &mut held,
            self.proxy
                .cache
                .load(&keys)
                .await
                .into_iter()
                .map(|(place, item)| (parts[place], item)),
        );
        held
    }

    /// Takes what is fresh, joins what is in flight and orders the rest. `None` if it cannot be ordered.
    fn book_missing(
        &self,
        plan: &Arc<Plan>,
        held: &mut Held,
        awaited: &[usize],
        round: usize,
    ) -> Result<Option<Vec<Booked>>, Problem> {
        let mut board = self.proxy.market.flights.board();
        let may_join = round == 0;
        if let Some(seat) = board
            .find(self.query.key())
            .filter(|_| may_join)
            .and_then(|flight| self.visit.join(flight))
        {
            return Ok(Some(vec![(seat, Vec::new())]));
        }
        let (now, mut seats) = (self.now(), Vec::<Booked>::new());
        let mut slots = Vec::with_capacity(held.len());
        for (part, key) in plan.keys.iter().enumerate() {
            if held[part].is_none() {
                held[part] = self
                    .proxy
                    .cache
                    .piece(key)
                    .filter(|piece| piece.is_fresh(now, &self.tolerance));
            }
            let mut join = |flight| {
                let known = seats.iter().rposition(|(seat, _)| Arc::ptr_eq(&seat.flight, flight));
                let seat = known.or_else(|| {
                    self.visit
                        .join(flight)
                        .map(|seat| (seats.push((seat, Vec::new())), seats.len() - 1).1)
                })?;
                seats[seat].1.push(part);
                Some(Slot::Coming)
            };
            slots.push(match &held[part] {
                Some(piece) if piece.proof == Proof::Doubted => Slot::Doubted,
                Some(piece) => Slot::Have { rows: piece.row_count() },
                None if awaited.binary_search(&part).is_ok() => Slot::Coming,
                None => board
                    .find(key)
                    .filter(|_| may_join)
                    .and_then(&mut join)
                    .unwrap_or(Slot::Missing),
            });
        }
        // In a longer list, a symbol that got a 404 may be a row of nulls. To leave it out would
        // shift the rows after it, unseen by a caller who goes by position.
        if plan.is_list()
            && !plan.view.names_its_rows()
            && held.iter().flatten().any(|piece| piece.status == 404)
        {
            return Ok(None);
        }
        let orders = plan.orders(&slots, self.proxy.market.long_answers_are_whole.load(Relaxed));
        if !orders.is_empty() && !plan.view.may_widen(self.query) {
            return Ok(None);
        }
        let is_everything = |order: &Order| order.parts.len() == slots.len() && !order.is_probe;
        if round == 0 && !orders.iter().any(is_everything) {
            self.visit.note_reuse();
        }
        // All are booked before any is launched, so that a refusal buys nothing.
        let mut unbooked: i64 = orders.iter().map(|order| order.estimate).sum();
        let mut bookings = Vec::with_capacity(orders.len());
        for order in orders {
            let is_whole = is_everything(&order) && plan.view.is_plain();
            let target = if is_whole {
                self.target.to_owned()
            } else {
                rewrite(self.target, plan.replaced(), &order.set)
            };
            let booking =
                self.visit.book(self.terms(target, Replay::Safe, order.estimate), unbooked)?;
            unbooked -= order.estimate;
            bookings.push((booking, is_whole, order));
        }
        for (booking, is_whole, order) in bookings {
            let parts = if is_whole { Vec::new() } else { order.parts.clone() };
            let cargo =
                Cargo { query: self.query.clone(), is_whole, split: Some((plan.clone(), order)) };
            seats.push((self.launch(&mut board, booking, self.message(), cargo), parts));
        }
        Ok(Some(seats))
    }

    fn unload(
        &self,
        plan: &Plan,
        is_own: bool,
        parts: &[usize],
        landed: Result<Arc<Landed>, Fault>,
        held: &mut Held,
    ) -> Result<Step, Problem> {
        let landed = match landed {
            Ok(landed) => landed,
            Err(fault) if fault.is_personal() && !is_own => {
                return Ok(Step::Continue);
            }
            Err(fault) => return Err(self.visit.problem(&fault)),
        };
        let stored = &landed.stored;
        let covers_all = is_own && parts.len() == held.len();
        if let Some(answer) = parts
            .is_empty()
            .then(|| stored.clone())
            .or_else(|| landed.as_answer(&plan.view, covers_all))
        {
            return Ok(Step::Answer(answer));
        }
        if landed.pieces.is_empty() && is_own {
            return Ok(Step::GiveUp);
        }
        for &part in parts {
            let Some(piece) = landed.pieces.get(&plan.keys[part]) else { continue };
            held[part] = if is_own { Some(piece.clone()) } else { piece.for_a_joiner() };
        }
        Ok(Step::Continue)
    }

    /// `None` if a piece is missing, there is no data, or the rows do not fit together.
    pub async fn join_pieces(
        &self,
        plan: &Arc<Plan>,
        held: Held,
        headers: Option<Headers>,
    ) -> Option<Arc<Stored>> {
        let pieces: Vec<Arc<Piece>> = held.into_iter().collect::<Option<_>>()?;
        let stamps = plan.stamps(
            pieces.iter().map(|piece| &**piece),
            self.now(),
            &self.visit.settings.calendar,
        );
        let effort = pieces.iter().flat_map(|piece| &piece.rows).map(|rows| rows.bytes()).sum();
        let (plan, query) = (plan.clone(), self.query.clone());
        off_thread_if_heavy(effort, move || {
            let tables = pieces.iter().flat_map(|piece| &piece.rows);
            let newest = pieces
                .iter()
                .filter(|piece| piece.row_count() > 0)
                .max_by_key(|piece| piece.stamp.sent)?;
            let runs: Vec<Rows<'_>> = tables.map(|table| (table, 0..table.rows())).collect();
            let status = StatusCode::from_u16(newest.status).ok()?;
            assemble(&query, &plan.view, &runs, status, headers, stamps)
        })
        .await
    }
}

/// A response made of stored rows. `headers` are those of an upstream answer that they came in.
pub fn assemble(
    query: &Query,
    view: &View,
    runs: &[Rows<'_>],
    status: StatusCode,
    headers: Option<Headers>,
    stamps: Stamps,
) -> Option<Arc<Stored>> {
    let body = Bytes::from(view.render(runs)?.into_boxed_slice());
    let mut headers = headers.map(|headers| headers.to_map(0)).unwrap_or_default();
    headers.insert(
        header::CONTENT_TYPE,
        HeaderValue::try_from(&runs.first()?.0.layout.content_type).ok()?,
    );
    let rows = runs.iter().map(|(_, rows)| rows.len()).sum();
    Some(Arc::new(Stored {
        status,
        headers: Headers::pooled(headers),
        body,
        stamps,
        cost: cost::for_rows(query, rows),
        rows: Some(rows),
        ..Stored::default()
    }))
}
