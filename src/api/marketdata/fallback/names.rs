//! Company names, which the primary does not have.

use std::sync::Arc;
use std::time::Duration;

use super::Fallback;
use super::quote::ProviderResult;
use crate::clock::Moment;

pub const REMEMBERED_NAMES: u64 = 20_000;
/// A symbol that no provider could name is asked about again after this.
const UNNAMED_FOR: Duration = Duration::from_secs(300);

/// A name, and when to ask again.
pub type NameSlot = tokio::sync::Mutex<Option<(Company, Moment)>>;

#[derive(Clone, Debug, serde::Serialize)]
pub struct Company {
    pub symbol: String,
    pub name: String,
    /// `None` if the name is only the symbol again.
    pub source: Option<&'static str>,
}

impl Company {
    pub fn unnamed(symbol: String) -> Self {
        Self { name: symbol.clone(), symbol, source: None }
    }
}

impl Fallback {
    pub async fn company(&self, symbol: &str) -> Company {
        let symbol = symbol.to_ascii_uppercase();
        // Holding the slot makes callers who want the same name share one search.
        let slot = self.names.get_with_by_ref(&symbol, Arc::default);
        let mut slot = slot.lock().await;
        if let Some((company, _)) = slot.as_ref().filter(|(_, until)| self.clock.now() < *until) {
            return company.clone();
        }
        let mut all_answered = true;
        for provider in self.ranked() {
            match provider.name(&symbol).await {
                ProviderResult::Some(name) => {
                    let company = Company { symbol, name, source: Some(provider.upstream.name) };
                    return slot.insert((company, self.clock.now() + self.name_max_age)).0.clone();
                }
                ProviderResult::Nothing => {}
                ProviderResult::Garbled => all_answered = false,
            }
        }
        let company = slot.take().map_or_else(|| Company::unnamed(symbol), |(old, _)| old);
        let rest = if all_answered { UNNAMED_FOR.min(self.name_max_age) } else { Duration::ZERO };
        slot.insert((company, self.clock.now() + rest)).0.clone()
    }
}
