//! Calls to one API. Each passes through retry, breaker, ledger and permit, and is then sent.

mod account;
mod attempt;
mod body;
mod breaker;
mod call;
mod client;
mod dialect;
mod fault;
pub mod in_flight;
mod permits;
mod pool;
mod queue;
mod refusal;
mod retry;
pub mod status;
mod verdict;
mod waiters;

use std::sync::atomic::AtomicI64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Extensions, StatusCode};
use parking_lot::Mutex;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use tokio::time::Instant;
use tower::retry::budget::TpsBudget;

pub use self::account::{Account, Reservation};
pub use self::call::{Call, Message, Relay, Terms, UpstreamResponse};
pub use self::client::{ClientError, install_tls, local_client};
pub use self::dialect::{Dialect, Rejection};
use self::fault::Blame;
pub use self::fault::Fault;
pub use self::permits::Load;
pub use self::verdict::{Cause, Replay};
pub use self::waiters::{Waiter, Waiters};
use crate::body_memory::BodyMemory;
use crate::budget::consumers::Payer;
use crate::budget::ledger::Ledger;
use crate::clock::{Clock, Moment};
use crate::config::{self, Link, Placement};
use crate::idle_timeout::Progress;
use crate::observe::failures::{Failure, FailureKind, RecentFailures};
use crate::observe::traffic::Traffic;
use crate::secret::Secret;
use crate::wire;

/// How long a call that the daemon makes for itself may take.
const INTERNAL_CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Upstream {
    pub name: &'static str,
    pub breakers: Option<breaker::Breakers>,
    pub link: Link,
    pub retry: config::RetrySettings,
    pub traffic: Traffic,
    /// The status page needs no token.
    anonymous: Arc<Account>,
    pub status_page: Mutex<status::StatusPage>,
    /// Our entry in `Via`. It is unique to this process, so that chained daemons are no loop.
    pub via: HeaderValue,
    pub dialect: Arc<dyn Dialect>,
    /// Puts an account's ledger on the disk. It is awaited before a call that counts against a limit of ours.
    pub save_ledger: OnceLock<SaveLedger>,
    client: ClientWithMiddleware,
    pool: pool::ConnectionPool,
    memory: Arc<BodyMemory>,
    /// How far our clock was ahead of the upstream's at its last response, in milliseconds.
    skew: AtomicI64,
    retry_budget: TpsBudget,
    failures: Arc<RecentFailures>,
    clock: Clock,
}

pub type SaveLedger = Box<dyn Fn(&Account) -> BoxFuture<'static, ()> + Send + Sync>;

/// What all of a daemon's upstreams have in common.
#[derive(Clone)]
pub struct Common {
    pub failures: Arc<RecentFailures>,
    pub memory: Arc<BodyMemory>,
    pub clock: Clock,
}

impl Common {
    pub fn new(settings: &config::ServerSettings, clock: Clock) -> Self {
        Self { failures: Arc::default(), memory: BodyMemory::new(settings.body_memory), clock }
    }
}

/// What the layers of a call share.
#[derive(Clone)]
struct CallContext {
    upstream: Arc<Upstream>,
    call: Arc<Call>,
    upload: Option<Arc<Progress>>,
}

impl CallContext {
    fn of(extensions: &Extensions) -> Result<Self, Fault> {
        extensions.get().cloned().ok_or(Fault::Abandoned)
    }
}

impl Upstream {
    pub fn new(
        name: &'static str,
        link: Link,
        retry: config::RetrySettings,
        dialect: Arc<dyn Dialect>,
        Common { failures, memory, clock }: Common,
    ) -> Result<Arc<Self>, ClientError> {
        let pool = pool::ConnectionPool::new(name, &link, &clock)?;
        // The innermost layer sends through the pool, so this client is never used, and holds no connection.
        let client = ClientBuilder::new(client::unused()?)
            .with(retry::Retry)
            .with(breaker::Breaker)
            .with(attempt::Attempt)
            .build();
        let via = HeaderValue::try_from(format!("1.1 rationd-{:08x}", fastrand::u32(..)));
        Ok(Arc::new(Self {
            anonymous: Arc::new(Account::new(None, &link, Ledger::default())),
            via: via.unwrap_or(HeaderValue::from_static("1.1 rationd")),
            // Retries may add 20% to the requests of the last 10 s, plus 10.
            retry_budget: TpsBudget::new(Duration::from_secs(10), 1, 0.2),
            traffic: Traffic::default(),
            status_page: Mutex::default(),
            name,
            breakers: retry.breaker.then(Default::default),
            link,
            retry,
            dialect,
            save_ledger: OnceLock::new(),
            client,
            pool,
            memory,
            skew: AtomicI64::new(0),
            failures,
            clock,
        }))
    }

    /// Must run to its end, in a task of its own if the caller may leave: the ledger counts on it.
    pub async fn call(
        self: &Arc<Self>,
        call: Arc<Call>,
        message: Message,
    ) -> Result<UpstreamResponse, Fault> {
        let upload = message.upload.clone();
        let request = self.request(&call, message)?;
        let mut extensions = Extensions::new();
        extensions.insert(CallContext { upstream: self.clone(), call, upload });
        let response = self.client.execute_with_extensions(request, &mut extensions).await?;
        let (mut parts, rest) = http::Response::from(response).into_parts();
        let attempt::Arrival { sent, version, signals, body, gzip, lease, is_stream, is_throttled } =
            parts.extensions.remove().ok_or(Fault::Abandoned)?;
        wire::drop_hop_by_hop(&mut parts.headers);
        Ok(UpstreamResponse {
            status: parts.status,
            headers: parts.headers,
            body,
            gzip,
            lease,
            stream: is_stream.then_some(rest),
            sent,
            version,
            is_throttled,
            cost: signals.cost,
        })
    }

    /// One free GET on the daemon's own behalf, with no retries.
    pub async fn internal_call(
        self: &Arc<Self>,
        account: &Arc<Account>,
        path: &str,
    ) -> Result<UpstreamResponse, Fault> {
        let payer = Payer::daemon();
        let (waiters, _waiter) = Waiters::new(&payer.lane, Instant::now() + INTERNAL_CALL_TIMEOUT);
        let call = Arc::new(Call::new(
            account.clone(),
            payer,
            waiters,
            Terms::once(path.to_owned(), None, 0),
        ));
        let upstream = self.clone();
        let task = tokio::spawn(async move { upstream.call(call, Message::default()).await });
        match tokio::time::timeout(INTERNAL_CALL_TIMEOUT, task).await {
            Ok(result) => result.unwrap_or(Err(Fault::Abandoned)),
            Err(_) => Err(Fault::timed_out("no answer within 5 s")),
        }
    }

    pub fn barred_until(&self, call: &Call) -> Option<Moment> {
        self.breakers.as_ref()?.barred_until(call.terms.service.as_deref()?)
    }

    /// What the status page last said of `path`. An old page is refreshed, but never waited for.
    fn is_offline(self: &Arc<Self>, path: &str) -> bool {
        if path == status::PATH || !self.dialect.has_status_page() {
            return false;
        }
        let now = self.clock.now();
        let mut status_page = self.status_page.lock();
        if status_page.begin_refresh(now) {
            tokio::spawn(self.clone().refresh_status());
        }
        status_page.is_offline(path, now)
    }

    async fn refresh_status(self: Arc<Self>) {
        let why_not = match self.internal_call(&self.anonymous, status::PATH).await {
            Ok(page) if !page.status.is_success() => Some(format!("it answered {}", page.status)),
            Ok(page) if self.status_page.lock().record(&page.body, page.sent) => None,
            Ok(_) => Some("its answer is not a status page".to_owned()),
            Err(fault) => Some(fault.to_string()),
        };
        self.status_page.lock().end_refresh(why_not.is_none(), self.clock.now());
        if let Some(why) = why_not {
            tracing::warn!(
                "could not refresh {}, so retries go on without it: {why}",
                status::PATH
            );
        }
    }

    pub fn report(
        &self,
        call: &Call,
        kind: FailureKind,
        head: Option<(StatusCode, &HeaderMap)>,
        message: &str,
    ) {
        self.traffic.failed(kind.label());
        let at = self.clock.now();
        let cf_ray = head.and_then(|(_, headers)| headers.get("cf-ray"));
        let failure = Failure {
            at,
            new_york_time: at.new_york_text(),
            kind: kind.label().to_owned(),
            consumer: call.payer.lane.name.to_string(),
            url: format!("{}{}", self.link.base(), call.excerpt(call.path().as_bytes())),
            status: head.map(|(status, _)| status.as_u16()),
            cf_ray: cf_ray.map(|ray| call.excerpt(ray.as_bytes())),
            message: call.account.scrub(message).into_owned(),
        };
        self.failures.report(kind, failure);
    }

    fn request(&self, call: &Call, message: Message) -> Result<reqwest::Request, Fault> {
        let unsendable = |why: &str| Fault::Network {
            error: "http_request_error",
            detail: why.into(),
            sent: false,
            blame: Blame::Local,
        };
        let url = [self.link.base(), &call.terms.target]
            .concat()
            .parse()
            .map_err(|_| unsendable("the URL is not valid"))?;
        let mut request = reqwest::Request::new(message.method, url);
        *request.body_mut() = message.body;
        let headers = request.headers_mut();
        *headers = message.headers;
        headers.append(header::VIA, self.via.clone());
        if call.terms.relay.is_none() {
            headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let mut sign = |name: &HeaderName, prefix: &str, secret: &Secret| {
            let value = HeaderValue::try_from([prefix, secret.expose()].concat());
            let mut value = value.map_err(|_| unsendable("the token is not valid in a header"))?;
            value.set_sensitive(true);
            headers.insert(name, value);
            Ok::<_, Fault>(())
        };
        if let Some((name, secret)) = &call.account.companion {
            sign(name, "", secret)?;
        }
        let is_signed = call.terms.relay.as_ref().is_some_and(|relay| relay.is_signed);
        match (call.account.token.as_ref().filter(|_| !is_signed), &self.link.placement) {
            (Some(token), Placement::Header { name, prefix }) => sign(name, prefix, token)?,
            (Some(token), Placement::Parameter(name)) => {
                request.url_mut().query_pairs_mut().append_pair(name, token.expose());
            }
            (None, _) => {}
        }
        Ok(request)
    }
}
