//! Which cache keys a purge by symbol or by endpoint removes.

use std::sync::Arc;

use super::endpoint::Endpoint;
use super::query::Query;
use crate::api::{KeyMatcher, Purge, PurgeMistake};

pub fn matcher(purge: &Purge) -> Result<KeyMatcher, PurgeMistake> {
    let symbol = purge.symbol().map(str::to_owned);
    let endpoints = purge.endpoint.as_deref().map(endpoints_named).transpose()?;
    Ok(Arc::new(move |key| {
        let Some(query) = Query::from_key(key) else { return false };
        // A list's row has its symbol after the request that it belongs to.
        let row =
            key.rsplit_once('#').filter(|_| query.endpoint.takes("symbols")).map(|(_, row)| row);
        endpoints.as_ref().is_none_or(|all| all.contains(&query.endpoint.label()))
            && symbol.as_ref().is_none_or(|symbol| {
                query.mentions(symbol) || row.is_some_and(|row| row.eq_ignore_ascii_case(symbol))
            })
    }))
}

/// Takes `stocks/candles`, `/v1/stocks/candles/`, or either half of it.
fn endpoints_named(name: &str) -> Result<Vec<&'static str>, PurgeMistake> {
    let name = name.trim().to_ascii_lowercase();
    let name = name.trim_matches('/').trim_start_matches("v1/");
    let mut named: Vec<_> = Endpoint::LABELS
        .into_iter()
        .filter(|label| *label == name || label.split('/').any(|half| half == name))
        .collect();
    // The SDKs ask for quotes under either name.
    named.extend(named.contains(&Endpoint::Quotes.label()).then_some(Endpoint::BulkQuotes.label()));
    if named.is_empty() {
        return Err(PurgeMistake::NoSuchEndpoint(format!(
            "they are {}",
            Endpoint::LABELS.join(", ")
        )));
    }
    Ok(named)
}
