//! What answers when the upstream fails or the credits are gone.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, header};

use super::subsets::Accept;
use super::{Answered, Job};
use crate::cache::Stored;
use crate::marketdata::endpoint::Endpoint;
use crate::marketdata::pieces::Proof;
use crate::observe::usage::Outcome;

impl Job<'_> {
    pub fn calls_for_stand_in(&self, answered: &Answered) -> bool {
        let directives = self.visit.directives;
        match answered {
            Err(problem) => {
                problem.is_outage || (directives.only_if_cached && directives.max_stale.is_some())
            }
            Ok(stored) => match stored.status.as_u16() {
                429 | 500.. => true,
                403 => self
                    .visit
                    .account
                    .with_ledger(|ledger| ledger.paused_until(self.now()))
                    .is_some(),
                // An error page with a success status.
                200 | 203 => {
                    stored.rows.is_none()
                        && crate::wire::text(&stored.headers, header::CONTENT_TYPE)
                            .is_some_and(|kind| kind.contains("html"))
                }
                _ => false,
            },
        }
    }

    pub async fn stand_in(&self) -> Option<(Arc<Stored>, Outcome)> {
        if let Some(found) = self.by_providers().await {
            return Some(found);
        }
        let stored = match self.query.endpoint {
            Endpoint::User => self.user_from_ledger().await,
            // An SDK reads this after each failure, and an old page serves it better than an error.
            Endpoint::Status => {
                self.load_whole(self.query.key()).await.or_else(|| Some(json(EMPTY_STATUS.into())))
            }
            _ => self.stale().await,
        };
        stored.map(|stored| (stored, Outcome::Stale))
    }

    /// The newest stored answer within the staleness bound.
    async fn stale(&self) -> Option<Arc<Stored>> {
        let (now, calendar) = (self.now(), &self.visit.settings.calendar);
        if self.tolerance.oldest.is_zero() && self.tolerance.max_stale.is_none() {
            return None;
        }
        let whole = self.usable_whole().await;
        let made = match &self.plan {
            Some(plan) => {
                let mut held = self.load_pieces(plan).await;
                for piece in &mut held {
                    piece.take_if(|piece| {
                        piece.proof != Proof::Proven
                            || !piece.stamp.is_usable(now, &self.tolerance, calendar)
                    });
                }
                self.join_pieces(plan, held, None).await
            }
            None => self.cut_from_larger(Accept::Stale).await,
        };
        // On a tie the later one wins, and some of its rows may be newer.
        [whole, made]
            .into_iter()
            .flatten()
            .max_by_key(|stored| stored.stamps.oldest().map(|stamp| stamp.sent))
    }

    /// The stored answer to this very request, if it is within the staleness bound.
    pub async fn usable_whole(&self) -> Option<Arc<Stored>> {
        let calendar = &self.visit.settings.calendar;
        self.load_whole(self.query.key()).await.filter(|stored| {
            stored.rows.is_some() && stored.stamps.are_usable(self.now(), &self.tolerance, calendar)
        })
    }

    /// A limit of 0 is how the upstream itself says that it knows of no budget.
    async fn user_from_ledger(&self) -> Option<Arc<Stored>> {
        self.visit.account.token.as_ref()?;
        let (remaining, limit) = self
            .visit
            .account
            .balance(self.now())
            .map_or((0, 0), |balance| (balance.remaining, balance.limit));
        let last = self.load_whole(self.query.key()).await;
        let mut user: serde_json::Map<_, _> =
            last.and_then(|last| serde_json::from_slice(&last.body).ok()).unwrap_or_default();
        user.insert("x-ratelimit-requests-remaining".to_owned(), remaining.into());
        user.insert("x-ratelimit-requests-limit".to_owned(), limit.into());
        user.entry("x-options-data-permissions").or_insert("".into());
        Some(json(serde_json::to_vec(&user).ok()?.into()))
    }
}

/// A status page that claims nothing.
const EMPTY_STATUS: &str = r#"{"s":"ok","service":[],"status":[],"online":[],"uptimePct30d":[],"uptimePct90d":[],"updated":[]}"#;

fn json(body: Bytes) -> Arc<Stored> {
    let headers = HeaderMap::from_iter([(
        header::CONTENT_TYPE,
        HeaderValue::from_static("application/json"),
    )]);
    Arc::new(Stored { headers: headers.into(), body, ..Stored::default() })
}
