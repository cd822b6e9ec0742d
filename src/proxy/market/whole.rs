//! Requests that go upstream as the caller wrote them.

use std::sync::Arc;

use http::{Method, header};

use super::landing::{Cargo, Landed};
use super::{Answered, Job};
use crate::cache::{Item, Stored};
use crate::marketdata::cost;
use crate::marketdata::endpoint::Endpoint;
use crate::marketdata::query::{Query, rewrite};
use crate::proxy::guard;
use crate::proxy::problem::Problem;
use crate::proxy::visit::Seat;
use crate::upstream::{Message, Replay};
use crate::wire;

impl Job<'_> {
    pub fn fresh_whole(&self, query: &Query) -> Option<Arc<Stored>> {
        self.proxy
            .cache
            .response(query.key())
            .filter(|stored| stored.stamps.are_fresh(self.now(), &self.tolerance))
    }

    pub async fn fresh_on_disk(&self) -> Option<Arc<Stored>> {
        if !self.is_worth_a_disk_read() {
            return None;
        }
        self.load_whole(self.query.key())
            .await
            .filter(|stored| stored.stamps.are_fresh(self.now(), &self.tolerance))
    }

    /// From memory or disk, however old.
    pub async fn load_whole(&self, key: &str) -> Option<Arc<Stored>> {
        match self.proxy.cache.load(&[key]).await.pop() {
            Some((_, Item::Response(stored))) => Some(stored),
            _ => self.proxy.cache.response(key),
        }
    }

    pub async fn fetch_whole(&self) -> Answered {
        // Joining is free, so it needs no price.
        let seat = self
            .proxy
            .market
            .flights
            .board()
            .find(self.query.key())
            .and_then(|flight| self.visit.join(flight));
        if let Some(seat) = seat
            && let Some(answered) = self.ride(&seat).await
        {
            return answered;
        }
        let mut _claims = Default::default();
        if self.asks_replicas() && self.query.endpoint != Endpoint::User {
            let (found, claims) = self
                .proxy
                .ask_replicas(self.visit, [self.query.key(), ""], self.useful_from(), |item| {
                    self.is_fresh(item)
                })
                .await;
            if let Some(Item::Response(stored)) = found {
                return Ok(stored);
            }
            _claims = Some(claims);
        }
        let estimate = match self.estimate().await? {
            Ok(estimate) => estimate,
            Err(failure) => return Ok(failure),
        };
        self.list_in_family().await;
        self.fetch(self.query, self.target, estimate).await
    }

    /// A request that shares nothing: not a plain GET, or not to be stored.
    pub async fn bypass(&self, method: &Method, body: Option<reqwest::Body>) -> Answered {
        if let Some(stored) = self.fresh_whole(self.query).filter(|_| method == Method::HEAD) {
            return Ok(stored);
        }
        let estimate = match self.estimate().await? {
            Ok(estimate) => estimate,
            Err(failure) => return Ok(failure),
        };
        let replay = if method.is_safe() { Replay::Safe } else { Replay::OnlyIfRefused };
        let booking =
            self.visit.book(self.terms(self.target.to_owned(), replay, estimate), estimate)?;
        let message = Message { method: method.clone(), body, ..self.message() };
        let cargo = Cargo { query: self.query.clone(), is_whole: false, split: None };
        let seat = self.launch(&mut self.proxy.market.flights.board(), booking, message, cargo);
        self.visit
            .wait(&seat)
            .await
            .map(|landed| landed.stored.clone())
            .map_err(|fault| self.visit.problem(&fault))
    }

    async fn fetch(&self, query: &Arc<Query>, target: &str, estimate: i64) -> Answered {
        // The ledger can answer for `/user/`, and an SDK should not wait through retries to start.
        let has_stand_in =
            query.endpoint == Endpoint::User && self.visit.account.balance(self.now()).is_some();
        let replay = if has_stand_in { Replay::Never } else { Replay::Safe };
        loop {
            let seat = {
                let mut board = self.proxy.market.flights.board();
                if let Some(stored) = self.fresh_whole(query) {
                    return Ok(stored);
                }
                match board.find(query.key()).and_then(|flight| self.visit.join(flight)) {
                    Some(seat) => seat,
                    None => {
                        let booking = self
                            .visit
                            .book(self.terms(target.to_owned(), replay, estimate), estimate)?;
                        self.launch(
                            &mut board,
                            booking,
                            self.message(),
                            Cargo { query: query.clone(), is_whole: true, split: None },
                        )
                    }
                }
            };
            if let Some(answered) = self.ride(&seat).await {
                return answered;
            }
        }
    }

    /// `None` if the flight failed for a reason of its owner's, and this caller should try itself.
    async fn ride(&self, seat: &Seat<Landed>) -> Option<Answered> {
        match self.visit.wait(seat).await {
            Err(fault) if fault.is_personal() && !seat.is_own => None,
            landed => Some(
                landed
                    .map(|landed| landed.stored.clone())
                    .map_err(|fault| self.visit.problem(&fault)),
            ),
        }
    }

    /// By the price list, or for a chain by what it cost earlier today.
    pub fn likely_cost(&self, query: &Query) -> Option<i64> {
        cost::estimate(query, self.now().new_york().date(), &self.visit.settings.calendar)
            .or_else(|| Some(self.bought_today(query)?.cost.max(1)))
    }

    fn bought_today(&self, query: &Query) -> Option<Arc<Stored>> {
        let today = self.now().new_york().date();
        let is_todays = |stored: &Arc<Stored>| {
            stored.stamps.oldest().is_some_and(|stamp| stamp.sent.new_york().date() == today)
        };
        self.proxy
            .cache
            .response(query.key())
            .filter(|stored| stored.rows.is_some())
            .filter(is_todays)
    }

    /// An unknown chain is priced first if a guard needs that, by listing its contracts for one
    /// credit. If the upstream fails at that, its answer is the inner error: nothing is bought blind.
    async fn estimate(&self) -> Result<Result<i64, Arc<Stored>>, Problem> {
        if let Some(cost) = self.likely_cost(self.query) {
            return Ok(Ok(cost));
        }
        if !guard::needs_price(self.visit.consumer(), &self.visit.settings.consumers) {
            return Ok(Ok(1));
        }
        let target = rewrite(
            self.target,
            &["headers", "human"],
            &[("columns", "optionSymbol".to_owned()), ("format", "json".to_owned())],
        );
        let (path, parameters) = target.split_once('?').unwrap_or_default();
        let accept = wire::text(&self.visit.headers, header::ACCEPT).unwrap_or_default();
        let listing = Arc::new(Query::parse(&self.visit.account.id, path, parameters, accept));
        let contracts = match self.bought_today(&listing) {
            Some(remembered) => remembered,
            None => self.fetch(&listing, &target, 1).await?,
        };
        Ok(match contracts.rows {
            Some(rows) => Ok(rows as i64),
            // The request itself will get the same refusal, free and in its own format.
            None if matches!(contracts.status.as_u16(), 400 | 404) => Ok(1),
            None => Err(contracts),
        })
    }
}
