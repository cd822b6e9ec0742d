//! An account's credits: what is left, what calls in flight will take, who spent it, and whether
//! the upstream has asked for a pause. It decides whether a call may go before it is sent.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::allowance::Allowance;
use super::balance::{Balance, Reading, Style, Update};
use super::budgets::{Budgets, Reported};
use super::lost::{CallLog, LostCall};
use crate::clock::Moment;
use crate::config::Rate;

/// However long a pause is asked for, one call tests it after this.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// A reset given as a countdown reads differently on each replica, by up to this many seconds.
const WINDOW_SLACK: u64 = 2;
/// The window of consumers' budgets on an API that has none and is given no rate.
const DAY: Duration = Duration::from_secs(86_400);

/// The clock has been set back if it is this far behind a time that it has shown.
const SET_BACK: Duration = Duration::from_secs(5);

type ByConsumer = BTreeMap<Arc<str>, i64>;

#[derive(Clone, Debug)]
pub struct Ledger {
    /// Tells this ledger from other replicas' ledgers of the same account, also after a restart.
    pub origin: u64,
    pub(super) budgets: Budgets,
    pub(super) allowance: Allowance,
    pub(super) pause: Option<Pause>,
    /// What each consumer has spent in this window, here and by way of each other replica.
    pub(super) spent: ByConsumer,
    pub(super) elsewhere: BTreeMap<u64, ByConsumer>,
    /// When that window ends, while the upstream has reported none.
    pub(super) own_reset: Moment,
    /// The window before this one, in case it was only our clock that ended it.
    pub(super) previous: Option<PastWindow>,
    /// The latest time that the clock has shown.
    pub(super) last_seen: Moment,
    /// When a call last went to see whether an empty budget is still empty.
    pub(super) last_probe: Moment,
    pub(super) calls: CallLog,
    pub rate: Option<Rate>,
    /// Estimates for each consumer's calls that are queued or under way.
    pub(super) held: ByConsumer,
    /// Estimates for the calls on the wire.
    pub(super) in_flight: i64,
    pub(super) probing: bool,
}

#[derive(Clone, Debug)]
pub(super) struct PastWindow {
    pub window: i64,
    pub reset: Moment,
    pub spent: ByConsumer,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Pause {
    pub(super) until: Moment,
    pub(super) reason: Closed,
    /// The upstream asked for longer, so only one call goes when the time is up.
    pub(super) cut_short: bool,
}

/// Why no call may go for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closed {
    CreditsGone,
    RetryAfter,
    SecondAddress,
    /// The configured rate is used up.
    Rate,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Preflight {
    Go,
    /// Calls in flight may take the last credits. Their answers will tell.
    Undecided,
    Closed {
        reason: Closed,
        until: Moment,
    },
}

/// A call on the wire. It must come back through [`Ledger::settle`].
#[derive(Debug)]
pub struct Ticket {
    number: u64,
    estimate: i64,
    /// The budgets that it draws on, and how many readings each had had when it was sent.
    drawn: SmallVec<[(usize, u64); 2]>,
    probe: bool,
    /// It went although a budget that it draws on was empty.
    was_empty: bool,
}

/// What an answer means for the ledger.
pub struct Receipt<'a> {
    pub path: &'a str,
    pub reported: &'a [Reported],
    pub consumer: &'a Arc<str>,
    pub cost: i64,
    pub is_success: bool,
    /// Set if the response was lost, and a later balance can show whether it was billed.
    pub lost: Option<LostCall>,
}

impl Default for Ledger {
    fn default() -> Self {
        let (budgets, allowance, spent, elsewhere, own_reset, held) = Default::default();
        Self {
            origin: fastrand::u64(..),
            budgets,
            allowance,
            pause: None,
            spent,
            elsewhere,
            own_reset,
            previous: None,
            last_seen: Moment(0),
            last_probe: Moment(0),
            calls: CallLog::default(),
            rate: None,
            held,
            in_flight: 0,
            probing: false,
        }
    }
}

impl Ledger {
    /// The main budget, or failing that the configured rate in the shape of one.
    pub fn balance(&mut self, now: Moment) -> Option<Balance> {
        self.roll(now);
        self.budgets.main().copied().or_else(|| {
            let (limit, reset) = (self.rate?.count, self.own_reset);
            let remaining = limit - self.allowance.used(now);
            Some(Balance::new(
                &Reading { limit, remaining, reset, window: reset.seconds(), style: Style::Dated },
                now,
            ))
        })
    }

    pub fn budget(&mut self, name: &str, now: Moment) -> Option<Balance> {
        self.roll(now);
        self.budgets.named(name).map(|budget| budget.balance)
    }

    /// When consumers' budgets start again.
    pub fn reset(&self) -> Moment {
        self.budgets.main().map_or(self.own_reset, |balance| balance.reset)
    }

    /// Names the current window, alike on every replica to within [`WINDOW_SLACK`].
    fn window(&self) -> i64 {
        self.budgets.main().map_or(self.own_reset.seconds(), |balance| balance.window)
    }

    fn roll(&mut self, now: Moment) {
        let set_back = self.last_seen.since(now);
        if set_back > SET_BACK {
            self.follow_clock_back(set_back, now);
        }
        self.last_seen = self.last_seen.max(now);
        let main = self.budgets.main();
        let (window, reset, is_guess) =
            (self.window(), self.reset(), main.is_some_and(|it| it.reading().is_none()));
        let own_ended = main.is_none() && now >= self.own_reset;
        if own_ended {
            self.own_reset = self.next_own_reset(now);
        }
        if self.budgets.roll(now) || own_ended {
            if !is_guess {
                self.previous =
                    Some(PastWindow { window, reset, spent: std::mem::take(&mut self.spent) });
            }
            self.open_window();
        }
    }

    fn next_own_reset(&self, now: Moment) -> Moment {
        let length = (self.rate.map_or(DAY, |rate| rate.per).as_millis() as i64).max(1);
        Moment(now.0.div_euclid(length).saturating_add(1).saturating_mul(length))
    }

    /// No real time has been undone, so every deadline keeps its distance, and what was spent stays spent.
    fn follow_clock_back(&mut self, by: Duration, now: Moment) {
        self.allowance.charges.iter_mut().for_each(|(expires, _)| *expires = *expires - by);
        for balance in self.budgets.all.iter_mut().map(|budget| &mut budget.balance) {
            (balance.reset, balance.heard) = (balance.reset - by, balance.heard - by);
        }
        self.pause.iter_mut().for_each(|pause| pause.until = pause.until - by);
        // A window of our own may be lengthened by up to its length, but never made to start again.
        if self.own_reset.since(now) > self.rate.map_or(DAY, |rate| rate.per) * 2 {
            self.own_reset = self.next_own_reset(now);
        }
        (self.last_seen, self.last_probe) = (now, self.last_probe - by);
        self.resume_previous_if(|previous| now < previous.reset);
    }

    fn resume_previous_if(&mut self, is_still_open: impl FnOnce(&mut PastWindow) -> bool) {
        for (consumer, credits) in
            self.previous.take_if(is_still_open).into_iter().flat_map(|it| it.spent)
        {
            self.add_spent(&consumer, credits);
        }
    }

    fn add_spent(&mut self, consumer: &Arc<str>, credits: i64) {
        let spent = self.spent.entry(consumer.clone()).or_default();
        *spent = spent.saturating_add(credits).max(0);
    }

    fn open_window(&mut self) {
        self.spent.clear();
        self.elsewhere.clear();
        self.calls.forget_lost();
    }

    /// A free call, or a retry that the upstream timed itself, has an `estimate` of 0.
    pub fn preflight(&mut self, path: &str, estimate: i64, now: Moment) -> Preflight {
        self.roll(now);
        match self.pause {
            // A clock set back must not stretch a pause.
            Some(pause) if now < pause.until && pause.until.since(now) <= LONGEST_PAUSE => {
                return Preflight::Closed { reason: pause.reason, until: pause.until };
            }
            Some(_) if self.probing => return Preflight::Undecided,
            _ if estimate == 0 => return Preflight::Go,
            _ => {}
        }
        let places = self.budgets.drawn_on_by(path);
        let drawn = || places.iter().filter_map(|place| self.budgets.all.get(*place));
        if let Some(until) = drawn().filter_map(|budget| budget.balance.empty_until(now)).max() {
            return Preflight::Closed { reason: Closed::CreditsGone, until };
        }
        // Any call passes while one credit is left, whatever it costs.
        if drawn()
            .any(|budget| budget.in_flight > 0 && budget.balance.remaining <= budget.in_flight)
        {
            return Preflight::Undecided;
        }
        let full_until = self.rate.and_then(|rate| self.allowance.full_until(rate, estimate, now));
        full_until.map_or(Preflight::Go, |until| Preflight::Closed { reason: Closed::Rate, until })
    }

    pub fn begin(&mut self, path: &str, estimate: i64, now: Moment) -> Ticket {
        self.in_flight += estimate;
        if let Some(rate) = self.rate {
            self.allowance.charge(rate, estimate, now);
        }
        let places = self.budgets.drawn_on_by(path);
        let was_empty = estimate > 0
            && places.iter().any(|place| self.budgets.all[*place].balance.remaining <= 0);
        let draw = |place: usize| {
            let budget = self.budgets.all.get_mut(place)?;
            budget.in_flight += estimate;
            Some((place, budget.readings))
        };
        let drawn = places.into_iter().filter_map(draw).collect();
        let probe = self.pause.is_some_and(|pause| pause.cut_short);
        self.probing |= probe;
        Ticket { number: self.calls.begin(self.budgets.main()), estimate, drawn, probe, was_empty }
    }

    pub fn settle(&mut self, ticket: &Ticket, receipt: &Receipt<'_>, now: Moment) {
        self.in_flight -= ticket.estimate;
        ticket
            .drawn
            .iter()
            .for_each(|(place, _)| self.budgets.all[*place].in_flight -= ticket.estimate);
        if ticket.probe {
            self.probing = false;
            self.pause.take_if(|pause| pause.until <= now);
        }
        self.roll(now);
        let update = self.budgets.record(
            receipt.path,
            receipt.reported,
            |place, budget| ticket.drawn.contains(&(place, budget.readings)),
            now,
        );
        if update == Update::NewWindow {
            self.open_window();
        }
        let is_over = update == Update::Ignored
            && receipt.reported.iter().all(|budget| budget.reading.reset <= now);
        if receipt.cost > 0 && !is_over {
            self.add_spent(receipt.consumer, receipt.cost);
        }
        if let Some(lost) = receipt.lost.clone() {
            self.add_spent(receipt.consumer, lost.estimate);
            return self.calls.lose(ticket.number, lost);
        }
        let balance = self
            .budgets
            .main()
            .copied()
            .filter(|it| !receipt.reported.is_empty() && it.reading().is_some());
        if let Some(balance) = balance {
            self.resume_previous_if(|previous| previous.window == balance.window);
            // The upstream has confirmed that it ended, whatever our clock does later.
            self.previous.take_if(|previous| previous.window < balance.window);
        } else if receipt.reported.is_empty() && receipt.is_success && ticket.was_empty {
            // Some APIs report their budget only when they refuse.
            for (place, _) in &ticket.drawn {
                let balance = &mut self.budgets.all[*place].balance;
                balance.remaining = balance.limit;
            }
        }
        for (consumer, correction) in
            self.calls.answer(ticket.number, receipt.cost, balance.as_ref())
        {
            self.add_spent(&consumer, correction);
        }
    }

    /// Takes in another replica's ledger of this account.
    pub fn merge(&mut self, theirs: &Self, now: Moment) {
        self.roll(now);
        if self.budgets.merge(&theirs.budgets) == Update::NewWindow {
            self.open_window();
        }
        self.roll(now);
        let is_current =
            now < theirs.reset() && theirs.window().abs_diff(self.window()) <= WINDOW_SLACK;
        if theirs.origin != self.origin && is_current {
            self.elsewhere.insert(theirs.origin, theirs.spent.clone());
        }
        if let Some(pause) = theirs.pause.filter(|pause| {
            now < pause.until && self.pause.is_none_or(|ours| ours.until < pause.until)
        }) {
            self.pause = Some(pause);
        }
    }

    pub fn pause(&mut self, reason: Closed, asked: Duration, now: Moment) {
        let until = now + asked.min(LONGEST_PAUSE);
        if self
            .pause
            .is_none_or(|pause| pause.until < until || pause.until.since(now) > LONGEST_PAUSE)
        {
            self.pause = Some(Pause { until, reason, cut_short: asked > LONGEST_PAUSE });
        }
    }

    pub fn paused_until(&self, now: Moment) -> Option<Moment> {
        self.pause.map(|pause| pause.until).filter(|until| now < *until)
    }

    /// Whether the upstream has ever accepted this account's token, as far as the books show.
    pub fn is_used(&self) -> bool {
        !self.budgets.all.is_empty() || !self.spent.is_empty()
    }

    /// A token that has never been accepted or counted has nothing to remember.
    pub fn is_worth_saving(&self) -> bool {
        self.is_used()
            || self.allowance.total > 0
            || self.pause.is_some()
            || self.previous.as_ref().is_some_and(|it| !it.spent.is_empty())
    }

    /// Whether forgetting this ledger would let the account pass a limit.
    pub fn is_binding(&mut self, has_consumer_budgets: bool, now: Moment) -> bool {
        self.roll(now);
        self.allowance.used(now) > 0
            || self.paused_until(now).is_some()
            || (has_consumer_budgets && !self.spent.is_empty())
    }

    /// Whether the upstream itself has reported the current window.
    pub fn is_confirmed(&mut self, now: Moment) -> bool {
        self.roll(now);
        self.budgets.main().is_some_and(|balance| balance.reading().is_some())
    }

    pub fn unchecked_by(&self, consumer: &str) -> i64 {
        self.calls.unchecked(consumer)
    }

    /// Whether it is time for one call to find out if an empty budget has been topped up.
    pub fn is_probe_due(&self, now: Moment) -> bool {
        let empty = self.budgets.all.iter().filter(|budget| budget.balance.remaining <= 0);
        let last_heard = empty.map(|budget| budget.balance.heard).min().unwrap_or(now);
        now.since(last_heard.max(self.last_probe)) >= LONGEST_PAUSE
    }

    pub fn note_probe(&mut self, now: Moment) {
        self.last_probe = now;
    }

    pub fn spent_by(&self, consumer: &str) -> i64 {
        self.spent_by_origin(consumer).map(|(_, spent)| spent).sum()
    }

    pub fn spent_by_origin(&self, consumer: &str) -> impl Iterator<Item = (u64, i64)> {
        let all = self.elsewhere.iter().chain([(&self.origin, &self.spent)]);
        all.map(|(origin, spent)| (*origin, spent.get(consumer).copied().unwrap_or_default()))
    }

    pub fn held_by(&self, consumer: &str) -> i64 {
        self.held.get(consumer).copied().unwrap_or_default()
    }

    pub fn held(&self) -> i64 {
        self.held.values().sum()
    }

    /// A negative amount gives credits back.
    pub fn hold(&mut self, consumer: &Arc<str>, credits: i64) {
        *self.held.entry(consumer.clone()).or_default() += credits;
    }

    /// What other replicas need to know.
    pub fn for_replicas(&self) -> Self {
        let (budgets, spent) = (self.budgets.clone(), self.spent.clone());
        Self {
            origin: self.origin,
            budgets,
            pause: self.pause,
            spent,
            own_reset: self.own_reset,
            ..Self::default()
        }
    }

    /// What a restart must remember. A call still unanswered may have been billed, so it counts.
    pub fn for_restart(&self) -> Self {
        let mut saved = self.clone();
        for (consumer, held) in std::mem::take(&mut saved.held) {
            *saved.spent.entry(consumer).or_default() += held.min(self.in_flight);
        }
        saved.spent.retain(|_, spent| *spent > 0);
        saved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Moment = Moment(0);

    fn answer(
        ledger: &mut Ledger,
        ticket: &Ticket,
        path: &str,
        name: &str,
        remaining: i64,
        cost: i64,
    ) {
        let reading = Reading {
            limit: 10,
            remaining,
            reset: Moment(60_000),
            window: 60,
            style: Style::Dated,
        };
        let reported =
            [Reported { name: name.into(), reading, is_scoped: true, is_secondary: false }];
        ledger.settle(
            ticket,
            &Receipt {
                is_success: true,
                lost: None,
                path,
                reported: &reported,
                consumer: &"app".into(),
                cost,
            },
            START,
        );
    }

    const GONE: Preflight =
        Preflight::Closed { reason: Closed::CreditsGone, until: Moment(60_000) };

    #[test]
    fn the_last_credit_goes_to_one_call_and_the_next_waits_for_its_answer() {
        let mut ledger = Ledger::default();
        let first = ledger.begin("/", 1, START);
        answer(&mut ledger, &first, "/", "", 1, 9);
        assert_eq!(ledger.preflight("/", 500, START), Preflight::Go);
        let last = ledger.begin("/", 500, START);
        assert_eq!(ledger.preflight("/", 1, START), Preflight::Undecided);
        answer(&mut ledger, &last, "/", "", -499, 500);
        assert_eq!(
            (
                ledger.preflight("/", 1, START),
                ledger.preflight("/", 0, START),
                ledger.spent_by("app")
            ),
            (GONE, Preflight::Go, 509)
        );
        assert_eq!(
            (ledger.preflight("/", 1, Moment(60_000)), ledger.spent_by("app")),
            (Preflight::Go, 0)
        );
    }

    #[test]
    fn an_empty_budget_closes_only_the_paths_that_draw_on_it() {
        let mut ledger = Ledger::default();
        for (path, name, remaining) in [("/search/issues", "search", 0), ("/repos/a/b", "core", 5)]
        {
            let ticket = ledger.begin(path, 1, START);
            answer(&mut ledger, &ticket, path, name, remaining, 1);
        }
        let paths = ["/search/users", "/repos/c/d/issues", "/user"];
        assert_eq!(
            paths.map(|path| ledger.preflight(path, 1, START)),
            [GONE, Preflight::Go, Preflight::Go]
        );
    }

    #[test]
    fn an_endless_pause_is_tested_by_one_probe() {
        let mut ledger = Ledger::default();
        ledger.pause(Closed::RetryAfter, Duration::from_secs(9_999_999_999), START);
        let later = START + LONGEST_PAUSE;
        assert_eq!(
            ledger.preflight("/", 1, Moment(1)),
            Preflight::Closed { reason: Closed::RetryAfter, until: later }
        );
        assert_eq!(ledger.preflight("/", 1, later), Preflight::Go);
        let probe = ledger.begin("/", 1, later);
        assert_eq!(ledger.preflight("/", 1, later), Preflight::Undecided);
        ledger.settle(
            &probe,
            &Receipt {
                is_success: true,
                lost: None,
                path: "/",
                reported: &[],
                consumer: &"app".into(),
                cost: 0,
            },
            later,
        );
        assert_eq!(ledger.preflight("/", 1, later), Preflight::Go);
    }
}
