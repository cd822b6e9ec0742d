//! Whether to try again, and after how long.

use std::time::Duration;

use crate::budget::CHEAP;
use crate::budget::ledger::LONGEST_PAUSE;
use crate::config;

const MOST_JITTER: f64 = 0.25;

/// What is safe to send twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replay {
    /// A read.
    Safe,
    /// It may change something, so it goes again only if it was surely not carried out.
    OnlyIfRefused,
    Never,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setback {
    Network {
        sent: bool,
    },
    /// A pooled connection failed. The pool has been replaced, so there is nothing to wait for.
    DeadConnection,
    Cut {
        cost: i64,
    },
    /// `reset_in` is set when the answer says that the credits are gone.
    Status {
        code: u16,
        retry_after: Option<Duration>,
        reset_in: Option<Duration>,
    },
    /// The preflight kept the call back.
    Closed {
        opens_in: Duration,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Network,
    CutBody,
    Unavailable,
    RateLimit,
    ExtraStatus,
    ServerError,
    /// Waiting for the reset, or for a pause to end. This multiplies no traffic.
    Reset,
}

impl Cause {
    pub const LABELS: [&str; 7] = [
        "network",
        "cut_body",
        "unavailable",
        "rate_limit",
        "extra_status",
        "server_error",
        "reset",
    ];

    pub fn label(self) -> &'static str {
        Self::LABELS[self as usize]
    }

    /// Which of `retry`'s four wait budgets it draws on.
    pub fn wait_budget_index(self) -> usize {
        match self {
            Self::RateLimit | Self::Reset => 0,
            Self::Unavailable => 1,
            Self::ExtraStatus => 2,
            Self::Network | Self::CutBody | Self::ServerError => 3,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RetryState {
    pub replay: Replay,
    pub retries: u32,
    pub time_left: Duration,
    pub offline: bool,
    /// What this call has waited so far on each kind of trouble.
    pub waited: [Duration; 4],
    /// From 0 to 1.
    pub jitter: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Retry { cause: Cause, wait: Duration, timed_by_upstream: bool },
    Stop(Stop),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Permanent,
    Unsafe,
    TooExpensive,
    Offline,
    OutOfTries,
    OutOfTime,
}

pub fn judge(setback: Setback, state: &RetryState, policy: &config::RetrySettings) -> Verdict {
    let doubled = policy.backoff.saturating_mul(1 << state.retries.min(30));
    let backoff = doubled.min(policy.max_backoff).mul_f64(1.0 + MOST_JITTER * state.jitter);
    let (cause, asked, refused) = match setback {
        Setback::Network { sent } => (Cause::Network, None, !sent),
        Setback::DeadConnection => (Cause::Network, None, false),
        Setback::Cut { cost } if cost > CHEAP => return Verdict::Stop(Stop::TooExpensive),
        Setback::Cut { .. } => (Cause::CutBody, None, false),
        Setback::Closed { .. } => (Cause::Reset, None, true),
        Setback::Status { code: 429, retry_after: None, reset_in: Some(_) } => {
            (Cause::Reset, None, false)
        }
        Setback::Status { code: 429, retry_after, .. } => {
            (Cause::RateLimit, retry_after, retry_after.is_some())
        }
        Setback::Status { code, retry_after, .. } => {
            let asked = retry_after.filter(|wait| *wait <= LONGEST_PAUSE);
            let cause = match code {
                503 => Cause::Unavailable,
                408 | 500..=599 if policy.retries_server_errors => Cause::ServerError,
                501..=599 => Cause::Unavailable,
                _ if policy.extra_statuses.contains(&code) => Cause::ExtraStatus,
                _ => return Verdict::Stop(Stop::Permanent),
            };
            (cause, asked, code == 503 && asked.is_some())
        }
    };
    let (wait, is_a_try) = match setback {
        Setback::Closed { opens_in } => (opens_in.max(Duration::from_millis(10)), false),
        Setback::DeadConnection => (Duration::ZERO, true),
        // A reset that is already due says only that the upstream is late, so do not spin on it.
        Setback::Status { reset_in: Some(reset_in), .. } if cause == Cause::Reset => {
            (reset_in.max(backoff), true)
        }
        _ => (asked.unwrap_or(backoff), true),
    };
    let stop = match state.replay {
        Replay::Never => Stop::Unsafe,
        Replay::OnlyIfRefused if !refused => Stop::Unsafe,
        _ if is_a_try && state.retries >= policy.max_retries => Stop::OutOfTries,
        _ if is_a_try && state.offline => Stop::Offline,
        _ if wait >= state.time_left
            || state.waited[cause.wait_budget_index()].saturating_add(wait)
                > policy.wait_budgets[cause.wait_budget_index()] =>
        {
            Stop::OutOfTime
        }
        _ => return Verdict::Retry { cause, wait, timed_by_upstream: asked.is_some() },
    };
    Verdict::Stop(stop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secs(seconds: f64) -> Duration {
        Duration::from_secs_f64(seconds)
    }

    fn status(code: u16, retry_after: Option<f64>, reset_in: Option<f64>) -> Setback {
        Setback::Status { code, retry_after: retry_after.map(secs), reset_in: reset_in.map(secs) }
    }

    fn wait(
        setback: Setback,
        change: impl FnOnce(&mut RetryState, &mut config::RetrySettings),
    ) -> Result<f64, Stop> {
        let mut policy = config::Config::load(&Default::default()).unwrap().root().retry.clone();
        let mut state = RetryState {
            replay: Replay::Safe,
            retries: 0,
            time_left: secs(55.0),
            offline: false,
            waited: Default::default(),
            jitter: 0.0,
        };
        change(&mut state, &mut policy);
        match judge(setback, &state, &policy) {
            Verdict::Retry { wait, .. } => Ok(wait.as_secs_f64()),
            Verdict::Stop(stop) => Err(stop),
        }
    }

    #[test]
    fn the_back_off_doubles_to_its_cap_with_a_quarter_of_jitter() {
        let busy = status(503, None, None);
        let waits = [0, 1, 2, 3].map(|retries| wait(busy, |s, _| s.retries = retries));
        assert_eq!(waits, [Ok(1.0), Ok(2.0), Ok(4.0), Err(Stop::OutOfTries)]);
        assert_eq!(wait(busy, |s, p| (s.retries, p.max_retries) = (99, 100)), Ok(30.0));
        assert_eq!(wait(busy, |s, _| s.jitter = 1.0), Ok(1.25));
    }

    #[test]
    fn each_trouble_has_its_verdict() {
        for (setback, expected) in [
            (status(500, None, None), Err(Stop::Permanent)),
            (status(404, Some(1.0), None), Err(Stop::Permanent)),
            (status(598, Some(7.0), None), Ok(7.0)),
            (status(503, Some(3600.0), None), Ok(1.0)),
            (status(503, Some(120.0), None), Err(Stop::OutOfTime)),
            (status(429, None, None), Ok(1.0)),
            (status(429, None, Some(20.0)), Ok(20.0)),
            (status(429, None, Some(0.0)), Ok(1.0)),
            (status(429, None, Some(8000.0)), Err(Stop::OutOfTime)),
            (status(429, Some(2.0), Some(8000.0)), Ok(2.0)),
            (status(429, Some(3600.0), None), Err(Stop::OutOfTime)),
            (Setback::Cut { cost: 10 }, Ok(1.0)),
            (Setback::Cut { cost: 11 }, Err(Stop::TooExpensive)),
            (Setback::Closed { opens_in: secs(30.0) }, Ok(30.0)),
        ] {
            assert_eq!(wait(setback, |_, _| ()), expected, "{setback:?}");
        }
        assert_eq!(wait(status(409, None, None), |_, p| p.extra_statuses = vec![409]), Ok(1.0));
        assert_eq!(wait(status(503, None, None), |s, _| s.offline = true), Err(Stop::Offline));
    }

    #[test]
    fn each_kind_of_trouble_has_a_wait_budget_of_its_own() {
        let setbacks = [
            status(429, None, None),
            status(503, None, None),
            status(409, None, None),
            status(500, None, None),
        ];
        for spent in 0..4 {
            let waits = setbacks.map(|setback| {
                wait(setback, |state, policy| {
                    (policy.retries_server_errors, policy.extra_statuses, policy.wait_budgets) =
                        (true, vec![409], [secs(5.0); 4]);
                    state.waited[spent] = secs(4.5);
                })
            });
            assert_eq!(waits.map(|wait| wait.is_err()), [0, 1, 2, 3].map(|index| index == spent));
        }
    }

    #[test]
    fn a_write_goes_again_only_if_it_was_not_carried_out() {
        for (setback, again) in [
            (Setback::Network { sent: false }, true),
            (Setback::Network { sent: true }, false),
            (status(503, Some(1.0), None), true),
            (status(429, Some(1.0), None), true),
            (status(503, None, None), false),
            (status(502, Some(1.0), None), false),
            (Setback::Cut { cost: 0 }, false),
        ] {
            assert_eq!(
                wait(setback, |s, _| s.replay = Replay::OnlyIfRefused).is_ok(),
                again,
                "{setback:?}"
            );
        }
    }
}
