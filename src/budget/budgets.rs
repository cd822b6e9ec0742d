//! The budgets that an upstream has reported, and which of them a path draws on.

use std::collections::HashMap;

use smallvec::SmallVec;

use super::balance::{Balance, Reading, Update};
use crate::clock::Moment;

const MAX_BUDGETS: usize = 64;
const MAX_ROUTES: usize = 4096;
/// A path is taken to draw on what others that begin with the same segments did.
const ROUTE_DEPTH: usize = 4;

/// A reading, and the budget that it is about.
#[derive(Clone, Debug, PartialEq)]
pub struct Reported {
    /// Empty for an API that has only one.
    pub name: String,
    pub reading: Reading,
    /// The API has a budget for each group of paths, so this one says nothing of other groups.
    pub is_scoped: bool,
    /// It counts something other than calls or credits, such as a model's tokens.
    pub is_secondary: bool,
}

#[derive(Clone, Debug)]
pub struct Budget {
    pub name: String,
    pub balance: Balance,
    pub(super) is_secondary: bool,
    /// Estimates for the calls on the wire that draw on it.
    pub in_flight: i64,
    /// How many readings it has had, by which a late answer is known.
    pub readings: u64,
}

/// A budget keeps its place for good, so that a place can stand for it.
#[derive(Clone, Debug, Default)]
pub struct Budgets {
    pub all: Vec<Budget>,
    /// The one that is shown, and that consumers' budgets are parts of.
    pub(super) main: usize,
    pub(super) routes: HashMap<String, Places>,
}

pub type Places = SmallVec<[usize; 2]>;

impl Budgets {
    pub fn main(&self) -> Option<&Balance> {
        self.all.get(self.main).map(|budget| &budget.balance)
    }

    pub fn named(&self, name: &str) -> Option<&Budget> {
        self.all.iter().find(|budget| budget.name == name)
    }

    /// Says whether the main budget's window has ended.
    pub fn roll(&mut self, now: Moment) -> bool {
        let rolled = self.all.iter_mut().map(|budget| budget.balance.roll(now)).enumerate();
        rolled.fold(false, |main_rolled, (place, rolled)| {
            main_rolled || (rolled && place == self.main)
        })
    }

    pub fn drawn_on_by(&self, path: &str) -> Places {
        match &self.all[..] {
            [only] if only.name.is_empty() => Places::from_slice(&[0]),
            _ => prefixes(path)
                .filter_map(|prefix| self.routes.get(prefix))
                .last()
                .cloned()
                .unwrap_or_default(),
        }
    }

    /// Takes one answer's readings. Returns what they meant for the main budget.
    pub fn record(
        &mut self,
        path: &str,
        reported: &[Reported],
        is_newest: impl Fn(usize, &Budget) -> bool,
        now: Moment,
    ) -> Update {
        let (mut places, mut main_update) = (Places::new(), Update::SameWindow);
        for report in reported {
            let Some((place, update)) = self.record_one(report, &is_newest, now) else { continue };
            places.push(place);
            if place == self.main {
                main_update = update;
            }
        }
        if reported.iter().any(|report| !report.name.is_empty()) {
            if self.routes.len() >= MAX_ROUTES {
                self.routes.retain(|prefix, _| prefix.matches('/').count() < 2 && fastrand::bool());
            }
            let skips_root = reported.iter().any(|report| report.is_scoped);
            self.routes.extend(
                prefixes(path)
                    .skip(skips_root.into())
                    .map(|prefix| (prefix.to_owned(), places.clone())),
            );
        }
        main_update
    }

    /// Takes what another replica has heard. Returns what it meant for the main budget.
    pub fn merge(&mut self, theirs: &Self) -> Update {
        // Replicas' clocks differ a little, so only a clearly later word overrules.
        const CLEARLY: std::time::Duration = std::time::Duration::from_secs(2);
        let mut main_update = Update::SameWindow;
        for Budget { name, balance, is_secondary, .. } in &theirs.all {
            let is_outdated =
                self.named(name).is_some_and(|ours| balance.heard + CLEARLY < ours.balance.heard);
            let Some(reading) = balance.reading().filter(|_| !is_outdated) else { continue };
            let report = Reported {
                name: name.clone(),
                reading,
                is_scoped: true,
                is_secondary: *is_secondary,
            };
            let recorded = self.record_one(
                &report,
                &|_, ours| ours.balance.heard + CLEARLY < balance.heard,
                balance.heard,
            );
            if let Some((_, update)) = recorded.filter(|(place, _)| *place == self.main) {
                main_update = update;
            }
        }
        main_update
    }

    fn record_one(
        &mut self,
        report: &Reported,
        is_newest: &impl Fn(usize, &Budget) -> bool,
        now: Moment,
    ) -> Option<(usize, Update)> {
        let (place, update) = match self.all.iter().position(|budget| budget.name == report.name) {
            Some(place) => {
                let budget = &mut self.all[place];
                let newest = is_newest(place, budget);
                (place, budget.balance.update(&report.reading, newest, now))
            }
            None if self.all.len() < MAX_BUDGETS => {
                let (name, balance) = (report.name.clone(), Balance::new(&report.reading, now));
                self.all.push(Budget {
                    name,
                    balance,
                    is_secondary: report.is_secondary,
                    in_flight: 0,
                    readings: 0,
                });
                (self.all.len() - 1, Update::SameWindow)
            }
            None => return None,
        };
        self.all[place].readings += 1;
        if place != self.main {
            let standing = |budget: &Budget| {
                (
                    !budget.is_secondary,
                    now.since(budget.balance.heard).as_secs() < 86_400,
                    budget.balance.length(),
                )
            };
            if standing(&self.all[place]) > standing(&self.all[self.main]) {
                self.main = place;
            }
        }
        Some((place, update))
    }
}

/// `""`, `/a`, `/a/b` and so on.
fn prefixes(path: &str) -> impl Iterator<Item = &str> {
    let ends = path.match_indices('/').map(|(at, _)| at).chain([path.len()]);
    ends.take(ROUTE_DEPTH + 1).take_while(|end| *end <= 256).map(|end| &path[..end])
}
