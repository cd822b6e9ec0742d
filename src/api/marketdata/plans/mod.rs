//! The ways to answer a Market Data request. Each hands over to the next if it cannot:
//!
//! 1. [`segments`]: join stored rows or days, and fetch only those that are missing.
//! 2. [`subset`]: cut it from a larger response.
//! 3. [`whole`]: fetch it whole, with all of its columns where that costs the same.
//!
//! When the upstream has failed, [`providers`] and then [`stale`] are tried.

mod providers;
mod segments;
mod stale;
mod subset;
mod survey;
mod whole;

use std::sync::Arc;

use super::request::MarketRequest;
use crate::api::{ApiRequest, Plan};
use crate::clock::Moment;

pub fn first(request: Arc<MarketRequest>, now: Moment) -> Box<dyn Plan> {
    if !request.is_cacheable() {
        return whole::as_asked(&request, now);
    }
    match request.parts(now) {
        Some((parts, view)) if !request.api.learnt.is_left_whole(parts.family(), now) => {
            segments::plan(request, parts, view, now)
        }
        _ => subset::fresh(&request, now),
    }
}

pub fn fallback(request: Arc<MarketRequest>, now: Moment) -> Box<dyn Plan> {
    providers::plan(&request, now).unwrap_or_else(|| stale::plan(&request, now))
}
