//! The free endpoints that SDKs call on their own: `/user/` at start, and `/status/` after a failure.

use serde_json::json;

use super::{Identity, OrRefusal, Refusal};
use crate::clock::Moment;
use crate::simulator::{SimReply, Tuning};

const SERVICES: [&str; 14] = [
    "/v1/funds/candles/",
    "/v1/markets/status/",
    "/v1/options/chain/",
    "/v1/options/expirations/",
    "/v1/options/lookup/",
    "/v1/options/quotes/",
    "/v1/options/strikes/",
    "/v1/stocks/bulkcandles/",
    "/v1/stocks/bulkquotes/",
    "/v1/stocks/candles/",
    "/v1/stocks/earnings/",
    "/v1/stocks/news/",
    "/v1/stocks/prices/",
    "/v1/stocks/quotes/",
];
const STATUS_REFRESH_SECONDS: i64 = 300;

pub fn user(caller: Identity) -> OrRefusal<SimReply> {
    let Identity::Account { plan, remaining } = caller else { return Err(Refusal::unauthorized()) };
    let permissions = if plan.lag_days == 0 { "OPRA data: real-time" } else { "" };
    Ok(super::json(&json!({
        "x-ratelimit-requests-remaining": remaining,
        "x-ratelimit-requests-limit": plan.credits,
        "x-options-data-permissions": permissions,
    })))
}

pub fn status(tuning: &Tuning, now: Moment) -> SimReply {
    let offline: Vec<&str> = tuning.offline.iter().map(String::as_str).collect();
    let unlisted = offline.iter().copied().filter(|service| !SERVICES.contains(service));
    let services: Vec<&str> = SERVICES.into_iter().chain(unlisted).collect();
    let online: Vec<bool> = services.iter().map(|service| !offline.contains(service)).collect();
    let status: Vec<_> = online.iter().map(|up| if *up { "online" } else { "offline" }).collect();
    let updated = now.seconds() - now.seconds().rem_euclid(STATUS_REFRESH_SECONDS);
    super::json(&json!({
        "s": "ok",
        "service": services,
        "status": status,
        "online": online,
        "uptimePct30d": vec![1; services.len()],
        // One short, as the arrays in the vendor's own sample are of unequal length.
        "uptimePct90d": vec![0.99972; services.len() - 1],
        "updated": vec![updated; services.len()],
    }))
}
