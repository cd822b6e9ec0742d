//! Everything a call changes. It sits under one lock, so that a test which sees a call open can
//! rely on it being logged and held as well.

use std::collections::VecDeque;

use tokio::sync::oneshot;

use super::accounts::SimAccounts;
use super::{LoggedCall, ScriptRule, ScriptedFault};

const LOG_LENGTH: usize = 20_000;

#[derive(Default)]
pub struct SimState {
    pub accounts: SimAccounts,
    pub script: Vec<ScriptRule>,
    pub gate: Gate,
    /// Answers that are ready. Each is sent when its sender is dropped.
    pub withheld: Vec<oneshot::Sender<()>>,
    log: VecDeque<LoggedCall>,
}

impl SimState {
    pub fn record(&mut self, call: LoggedCall) {
        if self.log.len() == LOG_LENGTH {
            self.log.pop_front();
        }
        self.log.push_back(call);
    }

    pub fn log(&self) -> Vec<LoggedCall> {
        self.log.iter().cloned().collect()
    }

    /// Spends one use of the first rule that matches.
    pub fn take_fault(&mut self, target: &str) -> Option<ScriptedFault> {
        self.script.retain(|rule| rule.times != Some(0));
        let rule = self.script.iter_mut().find(|rule| target.contains(&rule.matching))?;
        rule.times = rule.times.map(|times| times - 1);
        Some(rule.fault.clone())
    }
}

/// Held calls, longest-held first. `None` while the gate is open.
#[derive(Default)]
pub struct Gate(Option<VecDeque<oneshot::Sender<()>>>);

impl Gate {
    pub fn close(&mut self) {
        self.0.get_or_insert_default();
    }

    pub fn open(&mut self) {
        self.let_through(usize::MAX);
        self.0 = None;
    }

    pub fn let_through(&mut self, n: usize) {
        let Some(held) = &mut self.0 else { return };
        // A call whose peer has left does not use up one of the `n`.
        held.retain(|call| !call.is_closed());
        for call in held.drain(..n.min(held.len())) {
            let _ = call.send(());
        }
    }

    /// What to wait for, if the gate is closed.
    pub fn join(&mut self) -> Option<oneshot::Receiver<()>> {
        let held = self.0.as_mut()?;
        let (release, released) = oneshot::channel();
        held.push_back(release);
        Some(released)
    }
}
