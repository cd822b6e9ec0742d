//! A user's request to remove stored data.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// What to remove. A symbol and an endpoint together mean that symbol's data from that endpoint.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Purge {
    pub symbol: Option<String>,
    pub endpoint: Option<String>,
    pub all: bool,
}

/// Whether a purge removes the entry under a key.
pub type KeyMatcher = Arc<dyn Fn(&str) -> bool + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum PurgeMistake {
    #[error("say what to remove: a symbol, an endpoint or both, or else all")]
    Unclear,
    #[error("that is not an endpoint; {0}")]
    NoSuchEndpoint(String),
}

impl Purge {
    pub fn symbol(&self) -> Option<&str> {
        self.symbol.as_deref().map(str::trim)
    }

    pub fn check(&self) -> Result<(), PurgeMistake> {
        let is_narrowed = self.symbol.is_some() || self.endpoint.is_some();
        if self.all == is_narrowed || self.symbol() == Some("") {
            return Err(PurgeMistake::Unclear);
        }
        Ok(())
    }
}
