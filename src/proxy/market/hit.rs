//! A fresh answer from memory, and what it takes to give the same request another.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use http::Response;

use crate::cache::Stored;
use crate::clock::Moment;
use crate::marketdata::freshness::Tolerance;
use crate::marketdata::query::Query;
use crate::observe::usage::{Outcome, Tally};
use crate::proxy::reply::{Circumstances, Reply};
use crate::proxy::{Edition, Proxy, Settings};
use crate::upstream::Account;
use crate::wire::Gzip;

pub struct Repeat {
    pub query: Query,
    pub tolerance: Tolerance,
    pub gzip: Gzip,
    pub tally: Arc<Tally>,
    pub account: Weak<Account>,
}

pub struct Hit {
    stored: Arc<Stored>,
    circumstances: Circumstances,
}

impl Repeat {
    pub fn hit(&self, proxy: &Proxy, settings: &Settings) -> Option<Hit> {
        let (stored, now) = (proxy.cache.response(self.query.key())?, proxy.clock.now());
        if !stored.stamps.are_fresh(now, &self.tolerance)
            || (self.gzip == Gzip::Required && stored.gzip.is_none())
        {
            return None;
        }
        let balance = self.account.upgrade()?.balance(now);
        self.tally.answered(Outcome::Hit, stored.cost);
        Some(Hit {
            stored,
            circumstances: Circumstances {
                balance,
                advertise_zero: settings.advertise_zero,
                gzip: self.gzip,
                now,
            },
        })
    }
}

impl Hit {
    pub fn status(&self) -> u16 {
        self.stored.status.as_u16()
    }

    pub fn body(&self) -> Bytes {
        self.stored
            .gzip
            .as_ref()
            .filter(|_| self.circumstances.gzip != Gzip::Refused)
            .unwrap_or(&self.stored.body)
            .clone()
    }

    pub fn edition(&self) -> Edition {
        let Circumstances { balance, now, .. } = self.circumstances;
        let [limit, remaining, reset] =
            balance.map_or([0; 3], |it| [it.limit, it.remaining, it.window]);
        let age =
            self.stored.stamps.oldest().map_or(0, |stamp| Moment(now.0 - stamp.sent.0).seconds());
        Edition {
            answer: Arc::<Stored>::downgrade(&self.stored),
            figures: [limit, remaining, reset, age, now.seconds()],
        }
    }

    pub fn into_response(self) -> Response<Bytes> {
        Reply { stored: self.stored, outcome: Outcome::Hit, cost: 0 }
            .into_response(&self.circumstances)
    }
}
