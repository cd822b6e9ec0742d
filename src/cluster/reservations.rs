//! Consumers' budgets across replicas. Ledgers are swapped only a few times a second, which a burst
//! over several replicas could slip through. So a call that draws on a budget is also counted in
//! Redis, before it is sent.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::Cluster;
use super::connection::{RedisSession, SPEND};
use crate::upstream::{Call, Fault};

/// What the script answers.
const DONE: u8 = 0;
const SPENT: u8 = 1;

/// Credits set aside in Redis for one call. Dropping it puts the call's true cost in their place.
pub struct SharedReservation {
    _open: oneshot::Sender<()>,
}

/// A change to what this replica has set aside, and to the part of that which is on the wire.
struct Change {
    held: i64,
    sent: i64,
    /// It is refused if it would pass this.
    budget: Option<i64>,
}

impl Cluster {
    pub async fn reserve(
        self: &Arc<Self>,
        call: &Arc<Call>,
    ) -> Result<Option<SharedReservation>, Fault> {
        let estimate = call.terms.estimate;
        let Some(budget) = call.payer.budget.filter(|_| estimate > 0) else { return Ok(None) };
        call.account.has_lease.wait().await;
        let Some(session) = self.link.session() else { return Ok(None) };
        let opening = Change { held: estimate, sent: 0, budget: Some(budget) };
        match self.count(&session, call, opening).await {
            Some(DONE) => {
                let (open, closed) = oneshot::channel();
                tokio::spawn(self.clone().follow(session, call.clone(), closed));
                Ok(Some(SharedReservation { _open: open }))
            }
            Some(SPENT) => Err(Fault::OverBudget {
                budget,
                reset: call.account.with_ledger(|ledger| ledger.reset()),
            }),
            Some(_only_held) => Err(Fault::BudgetHeld { budget }),
            None => Ok(None),
        }
    }

    /// Runs beside the call, so that its answer never waits for Redis.
    async fn follow(
        self: Arc<Self>,
        session: Arc<RedisSession>,
        call: Arc<Call>,
        mut closed: oneshot::Receiver<()>,
    ) {
        let estimate = call.terms.estimate;
        let sent = tokio::select! {
            biased;
            _ = &mut closed => 0,
            () = call.on_the_wire() => estimate,
        };
        let marking = async {
            if sent > 0 {
                self.count(&session, &call, Change { held: 0, sent, budget: None }).await;
            }
        };
        // The two changes may land in either order, since Redis only adds them up.
        let closing = async {
            if sent > 0 {
                let _ = closed.await;
            }
            self.count(&session, &call, Change { held: -estimate, sent: -sent, budget: None })
                .await;
        };
        tokio::join!(marking, closing);
    }

    /// `None` if Redis is lost, or has been since `session` began.
    async fn count(&self, session: &Arc<RedisSession>, call: &Call, change: Change) -> Option<u8> {
        self.link.session().filter(|current| Arc::ptr_eq(current, session))?;
        let (link, consumer, now) = (&self.link, &call.payer.lane.name, self.clock.now());
        let mut script = SPEND.arg(&link.prefix);
        script.arg(format!("{}spent:{}:{consumer}", link.prefix, call.account.id));
        call.account.with_ledger(|ledger| {
            // This also ends a window that is over.
            ledger.balance(now);
            script.arg(ledger.origin).arg(&link.member).arg(&session.id);
            script.arg(now.0).arg(ledger.reset().0).arg(change.budget.unwrap_or(-1));
            script.arg(change.held).arg(change.sent);
            script.arg(Vec::from_iter(ledger.spent_by_origin(consumer)));
        });
        link.run(session, &script).await
    }
}
