//! Finds a key by another name, for just as long as something under that key is held. An entry in
//! the cache would not do, since it could be evicted before what it points to.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

#[derive(Clone, Debug, Default)]
pub struct Aliases(Arc<Mutex<foldhash::HashMap<Arc<str>, Listing>>>);

#[derive(Debug)]
struct Listing {
    key: Arc<str>,
    holders: Weak<Alias>,
}

/// The name is forgotten when the last holder drops this.
#[derive(Debug)]
pub struct Alias {
    aliases: Aliases,
    name: Arc<str>,
}

impl Aliases {
    pub fn hold(&self, name: &str, key: &str) -> Arc<Alias> {
        let mut table = self.0.lock();
        table.get(name).and_then(|listing| listing.holders.upgrade()).unwrap_or_else(|| {
            let alias = Arc::new(Alias { aliases: self.clone(), name: name.into() });
            let listing = Listing { key: key.into(), holders: Arc::downgrade(&alias) };
            table.insert(alias.name.clone(), listing);
            alias
        })
    }

    pub fn key_of(&self, name: &str) -> Option<Arc<str>> {
        self.0.lock().get(name).map(|listing| listing.key.clone())
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        let mut table = self.aliases.0.lock();
        // Another thread may have listed the name anew since the last holder let go.
        if table.get(&self.name).is_some_and(|listing| listing.holders.strong_count() == 0) {
            table.remove(&self.name);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_lasts_as_long_as_any_holder() {
        let aliases = Aliases::default();
        let (first, second) = (aliases.hold("name", "key"), aliases.hold("name", "key"));
        drop(first);
        assert_eq!(aliases.key_of("name").as_deref(), Some("key"));
        drop(second);
        assert_eq!(aliases.key_of("name"), None);
    }
}
