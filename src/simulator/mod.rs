//! A mock of the Market Data API, so that tests, benchmarks and the demo spend no credits.
//!
//! It is also the oracle the proxy is checked against. For that reason it shares only the clock and
//! the calendar with the proxy: a mistake in shared parsing would agree with itself.
//!
//! `market` invents the numbers and `api` turns a URL into an answer; both are pure. `exchange`
//! adds accounts and faults, and `wire` the connection.

mod accounts;
mod admin;
mod api;
mod controls;
mod exchange;
mod market;
mod state;
mod wire;

use std::sync::Arc;

use jiff::civil::Date;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;

pub use self::controls::{
    Action, LoggedCall, Revision, ScriptRule, ScriptedFault, SimReply, Stats, Subscription, Tuning,
};
use self::market::World;
use self::state::SimState;
use crate::clock::{Clock, Moment};

/// Clones share accounts, script and market.
#[derive(Clone)]
pub struct Simulator(Arc<Shared>);

struct Shared {
    clock: Clock,
    /// Copied on write, so that a long answer is computed with no lock held.
    world: Mutex<Arc<World>>,
    state: Mutex<SimState>,
}

impl Simulator {
    /// Market time, the `Date` header and reset times all come from `clock`.
    pub fn new(clock: Clock) -> Self {
        Self(Arc::new(Shared { clock, world: Mutex::default(), state: Mutex::default() }))
    }

    /// Runs until dropped, which also closes every connection it accepted.
    pub async fn serve(self, listener: TcpListener) {
        wire::accept(self, listener).await;
    }

    /// Speaks HTTP/1.1 on one stream, so that a test can put TLS in front.
    pub async fn serve_connection<S>(self, stream: S)
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        wire::converse(self, stream).await;
    }

    /// Defines or redefines an account, with a full balance. Its counters run on.
    pub fn add_account(&self, token: &str, plan: Subscription) {
        self.0.state.lock().accounts.define(token, plan, self.0.clock.now());
    }

    /// Spending that did not pass through the proxy: it lowers `remaining` but is not `billed`.
    pub fn spend_outside(&self, token: &str, credits: i64) {
        self.0.state.lock().accounts.spend_outside(token, credits, self.0.clock.now());
    }

    /// `""` is the anonymous caller.
    pub fn stats(&self, token: &str) -> Stats {
        self.0.state.lock().accounts.stats(token, self.0.clock.now())
    }

    /// The latest 20,000 requests, oldest first.
    pub fn log(&self) -> Vec<LoggedCall> {
        self.0.state.lock().log()
    }

    /// Rules are tried in order, once a call is no longer held; the first that matches applies.
    pub fn script(&self, rule: ScriptRule) {
        self.0.state.lock().script.push(rule);
    }

    pub fn clear_script(&self) {
        self.0.state.lock().script.clear();
    }

    /// From now on `/v1` calls are counted open and logged, but wait before answering.
    pub fn hold(&self) {
        self.0.state.lock().gate.close();
    }

    pub fn release(&self) {
        self.0.state.lock().gate.open();
    }

    /// Lets the `n` longest-held calls go, and keeps holding.
    pub fn release_some(&self, n: usize) {
        self.0.state.lock().gate.let_through(n);
    }

    /// How many [`ScriptedFault::Withheld`] answers are ready and waiting.
    pub fn withheld(&self) -> usize {
        self.0.state.lock().withheld.len()
    }

    pub fn send_withheld(&self) {
        self.0.state.lock().withheld.clear();
    }

    /// Changes the past: a day's bars, and the volume in the quotes of that day.
    pub fn revise(&self, symbol: &str, day: Date, revision: Revision) {
        Arc::make_mut(&mut self.0.world.lock()).revise(symbol, day, revision);
    }

    pub fn tune(&self, change: impl FnOnce(&mut Tuning)) {
        Arc::make_mut(&mut self.0.world.lock()).tune(change);
    }

    /// Raw prices are on the new scale from `ex_date` on, and adjusted history changes at 09:30
    /// that day. Earlier raw bars stay as they are.
    pub fn corporate_action(&self, symbol: &str, ex_date: Date, action: Action) {
        Arc::make_mut(&mut self.0.world.lock()).add_action(symbol, ex_date, action);
    }

    /// What a direct GET would return right now, with no billing, faults, 429s, log or stats.
    pub fn oracle(&self, token: &str, path_and_query: &str) -> SimReply {
        self.oracle_at(token, path_and_query, self.0.clock.now())
    }

    pub fn oracle_at(&self, token: &str, path_and_query: &str, at: Moment) -> SimReply {
        let target = api::Url::parse(path_and_query);
        let token = if token.is_empty() { target.token() } else { token };
        // The balance is today's: rolling it to another time would refill it.
        let caller = self.0.state.lock().accounts.caller(token, self.0.clock.now());
        api::get(&self.world(), &target, caller, at, None)
    }

    fn world(&self) -> Arc<World> {
        Arc::clone(&self.0.world.lock())
    }
}

impl std::fmt::Debug for Simulator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // The state is left out because it holds tokens.
        f.debug_struct("Simulator").field("clock", &self.0.clock).finish_non_exhaustive()
    }
}
