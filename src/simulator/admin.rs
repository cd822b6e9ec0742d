//! The controls over HTTP, under `/_sim/`, for tests and benchmarks that run in another process.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::api::{self, Url};
use super::{Revision, SimReply, Simulator, Subscription, Tuning};

#[derive(Deserialize)]
struct NewAccount {
    token: String,
    #[serde(flatten)]
    plan: Subscription,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Spending {
    token: String,
    credits: i64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RevisedDay {
    symbol: String,
    day: jiff::civil::Date,
    revision: Revision,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClockSetting {
    at: jiff::Timestamp,
    #[serde(default)]
    frozen: bool,
}

pub fn answer(simulator: &Simulator, method: &str, target: &Url, body: &[u8]) -> SimReply {
    apply(simulator, method, target, body)
        .unwrap_or_else(|mistake| api::error(target, 400, &mistake.to_string()))
}

fn apply(
    simulator: &Simulator,
    method: &str,
    target: &Url,
    body: &[u8],
) -> serde_json::Result<SimReply> {
    match (method, target.path.trim_end_matches('/')) {
        ("GET", "/_sim/stats") => return Ok(api::json(&json!(simulator.stats(target.token())))),
        ("POST", "/_sim/account") => {
            let NewAccount { token, plan } = serde_json::from_slice(body)?;
            simulator.add_account(&token, plan);
        }
        ("POST", "/_sim/spend") => {
            let Spending { token, credits } = serde_json::from_slice(body)?;
            simulator.spend_outside(&token, credits);
        }
        ("POST", "/_sim/revise") => {
            let RevisedDay { symbol, day, revision } = serde_json::from_slice(body)?;
            simulator.revise(&symbol, day, revision);
        }
        ("POST", "/_sim/script") => simulator.script(serde_json::from_slice(body)?),
        ("DELETE", "/_sim/script") => simulator.clear_script(),
        ("POST", "/_sim/tune") => {
            let changes = serde_json::from_slice(body)?;
            let mut outcome = Ok(());
            simulator.tune(|tuning| outcome = patch(tuning, changes));
            outcome?;
        }
        ("POST", "/_sim/clock") => match serde_json::from_slice(body)? {
            ClockSetting { at, frozen: true } => simulator.0.clock.freeze_at(at.into()),
            ClockSetting { at, frozen: false } => simulator.0.clock.run_from(at.into()),
        },
        _ => return Ok(api::error(target, 404, "No such control.")),
    }
    Ok(api::json(&json!({"s": "ok"})))
}

fn patch(tuning: &mut Tuning, changes: Map<String, Value>) -> serde_json::Result<()> {
    let mut settings: Map<String, Value> = serde_json::from_value(json!(tuning))?;
    settings.extend(changes);
    *tuning = serde_json::from_value(settings.into())?;
    Ok(())
}
