//! Stops calling a service that is down, so that callers get their fallback at once and the
//! upstream gets room to recover. Only the upstream's own failures count: a refusal of ours never
//! reaches it, and a 401 or 429 is about one account.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use http::Extensions;
use parking_lot::Mutex;
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next};

use super::fault::{Blame, Fault};
use super::{CallContext, Upstream};
use crate::clock::Moment;

const LEAST_FAILURES: usize = 10;
/// Calls count as recent for this long, and only the latest so many.
const MEMORY: Duration = Duration::from_secs(60);
const MOST_REMEMBERED: usize = 40;
const FIRST_REST: Duration = Duration::from_secs(5);
const LONGEST_REST: Duration = Duration::from_secs(30);
const HUNG_AFTER: Duration = Duration::from_secs(15);
const IDLE_AFTER: Duration = Duration::from_secs(300);
/// Services past this many share one circuit.
const MAX_SERVICES: usize = 256;

#[derive(Debug)]
enum Circuit {
    Closed {
        recent: VecDeque<(Moment, bool)>,
    },
    /// One probe may go each time that `rest` has passed since `since`.
    Open {
        since: Moment,
        rest: Duration,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Passage {
    Ordinary,
    Probe,
    Barred { until: Moment },
}

impl Circuit {
    fn enter(&mut self, now: Moment) -> Passage {
        match self {
            Self::Closed { .. } => Passage::Ordinary,
            Self::Open { since, rest } if *since <= now && now < *since + *rest => {
                Passage::Barred { until: *since + *rest }
            }
            // The rest starts again at once, so a probe that hangs or is dropped blocks nothing.
            Self::Open { since, rest } => {
                (*since, *rest) = (now, (*rest * 2).min(LONGEST_REST));
                Passage::Probe
            }
        }
    }

    /// The probe was never sent, so the next call may be one.
    fn return_probe(&mut self) {
        if let Self::Open { since, rest } = self {
            *rest = (*rest / 2).max(FIRST_REST);
            *since = *since - *rest;
        }
    }

    /// Returns whether the circuit is open, if this changed it.
    fn record(
        &mut self,
        worked: bool,
        was_probe: bool,
        is_offline: bool,
        now: Moment,
    ) -> Option<bool> {
        let Self::Closed { recent } = self else {
            // A call from before it opened says nothing of the present.
            return (worked && was_probe)
                .then(|| *self = Self::Closed { recent: VecDeque::new() })
                .map(|()| false);
        };
        recent.truncate(MOST_REMEMBERED - 1);
        recent.push_front((now, worked));
        if worked {
            return None;
        }
        recent.retain(|(at, _)| now.since(*at) < MEMORY);
        let failures = recent.iter().filter(|(_, worked)| !worked).count();
        let is_down = is_offline || (failures >= LEAST_FAILURES && failures * 2 > recent.len());
        is_down.then(|| *self = Self::Open { since: now, rest: FIRST_REST }).map(|()| true)
    }
}

#[derive(Debug, Default)]
pub struct Breakers(Mutex<HashMap<String, Circuit>>);

impl Breakers {
    fn with<T>(&self, service: &str, work: impl FnOnce(&mut Circuit) -> T) -> T {
        let mut circuits = self.0.lock();
        if let Some(circuit) = circuits.get_mut(service) {
            return work(circuit);
        }
        let name = if circuits.len() < MAX_SERVICES { service } else { "" };
        work(circuits.entry(name.to_owned()).or_insert(Circuit::Closed { recent: VecDeque::new() }))
    }

    /// When the next probe is due, if `service`'s circuit is open.
    pub fn barred_until(&self, service: &str) -> Option<Moment> {
        self.with(service, |circuit| {
            if let Circuit::Open { since, rest } = circuit { Some(*since + *rest) } else { None }
        })
    }
}

impl Upstream {
    /// Only a call can close a circuit, and a provider gets none once the primary is back. So one
    /// that has long had no call to probe with does not count, or its alert would never end.
    pub fn has_open_breaker(&self) -> bool {
        let now = self.clock.now();
        let is_open = |circuit: &Circuit| matches!(circuit, Circuit::Open { since, .. } if now.since(*since) < IDLE_AFTER);
        self.breakers.as_ref().is_some_and(|breakers| breakers.0.lock().values().any(is_open))
    }
}

/// Present while the call is the one that tests an open circuit.
#[derive(Clone)]
pub struct Probe;

pub struct Breaker;

#[async_trait::async_trait]
impl Middleware for Breaker {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let CallContext { upstream, call, .. } = CallContext::of(extensions)?;
        let Some((breakers, service)) =
            upstream.breakers.as_ref().zip(call.terms.service.as_deref())
        else {
            return next.run(request, extensions).await;
        };
        let is_probe = match breakers.with(service, |circuit| circuit.enter(upstream.clock.now())) {
            Passage::Barred { until } => return Err(Fault::BreakerOpen { until }.into()),
            passage => passage == Passage::Probe,
        };
        if is_probe {
            extensions.insert(Probe);
        }
        let record = |worked: bool, is_proof: bool| {
            let is_offline = !worked && upstream.is_offline(call.path());
            match breakers.with(service, |circuit| {
                circuit.record(worked, is_proof, is_offline, upstream.clock.now())
            }) {
                Some(true) => tracing::warn!(
                    upstream = upstream.name,
                    service,
                    "the breaker is open: calls stop but for a probe now and then"
                ),
                Some(false) => {
                    tracing::info!(upstream = upstream.name, service, "the breaker is closed again")
                }
                None => {}
            }
        };
        // A service that hangs is as much down as one that refuses, and its timeout is far off.
        let mut hung = false;
        let result = {
            let mut attempt = next.run(request, extensions);
            tokio::select! {
                biased;
                result = &mut attempt => result,
                () = call.hanging(HUNG_AFTER) => {
                    hung = true;
                    record(false, false);
                    attempt.await
                }
            }
        };
        extensions.remove::<Probe>();
        let result = result.map_err(Fault::from);
        match &result {
            Ok(response) if matches!(response.status().as_u16(), 401 | 403 | 429) && !is_probe => {}
            // A slow answer shows that the service was not down after all.
            Ok(response) if !response.status().is_server_error() => record(true, is_probe || hung),
            Ok(_) | Err(Fault::Network { blame: Blame::Upstream, .. } | Fault::Cut { .. })
                if !hung =>
            {
                record(false, false)
            }
            Err(
                Fault::Closed { .. }
                | Fault::QueueFull { .. }
                | Fault::Abandoned
                | Fault::Network { blame: Blame::Local | Blame::DeadConnection, .. },
            ) if is_probe => breakers.with(service, Circuit::return_probe),
            _ => {}
        }
        Ok(result?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(outcomes: &str) -> Circuit {
        let mut circuit = Circuit::Closed { recent: VecDeque::new() };
        for outcome in outcomes.chars() {
            circuit.record(outcome == '.', false, false, Moment(0));
        }
        circuit
    }

    #[test]
    fn it_opens_on_ten_failures_that_are_most_of_the_traffic() {
        let is_open = |outcomes: &str| after(outcomes).enter(Moment(0)) != Passage::Ordinary;
        assert!(!is_open(&"x".repeat(9)) && !is_open(&".x".repeat(100)));
        assert!(is_open(&"x".repeat(10)) && is_open(&(".".repeat(1000) + &"x".repeat(21))));
    }

    #[test]
    fn probes_come_after_five_seconds_doubling_to_thirty() {
        let mut circuit = after(&"x".repeat(10));
        let probes: Vec<_> = (0..100)
            .filter(|second| circuit.enter(Moment(second * 1000)) == Passage::Probe)
            .collect();
        assert_eq!(probes, [5, 15, 35, 65, 95]);
        assert_eq!(circuit.record(true, false, false, Moment(0)), None);
        assert_eq!(circuit.record(true, true, false, Moment(0)), Some(false));
    }
}
