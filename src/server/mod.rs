//! Takes connections, checks access, and routes each request to an API or to the daemon's own paths.
//! A fresh hit is answered ahead of any router or layer.

mod access;
mod activity;
mod admin;
mod listener;
mod socket;
mod target;

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, Either};
use http::header::{self, HeaderValue};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use http_body::Body as _;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use tower::ServiceExt;

use self::access::AccessCheck;
pub use self::access::Peer;
use self::activity::Activity;
pub use self::listener::bind;
use self::target::Target;
use crate::api::{Caller, Credentials, Directives, RequestContext};
use crate::body_memory::LARGEST_SMALL;
use crate::config::Link;
use crate::idle_timeout::IdleTimeoutBody;
use crate::problem::Problem;
use crate::proxy::pipeline::{self, Content, HitOrMiss, Upload};
use crate::proxy::{Proxy, Settings, Transaction};
use crate::wire;

type Body = http_body_util::Either<Full<Bytes>, axum::body::Body>;
type Answered = Result<Response<Body>, Infallible>;
type Answering = Either<Ready<Answered>, BoxFuture<'static, Answered>>;

pub struct Server {
    proxy: Arc<Proxy>,
    admin: axum::Router,
    draining: Arc<AtomicBool>,
}

struct Connection {
    server: Arc<Server>,
    peer: Peer,
    activity: Arc<Activity>,
}

/// Where a request goes.
enum Destination {
    Api { caller: Caller, credentials: Credentials, named: Option<String>, path: String },
    Admin,
    Preflight,
}

impl Server {
    pub fn new(proxy: Arc<Proxy>) -> Arc<Self> {
        let draining = Arc::<AtomicBool>::default();
        Arc::new(Self { admin: admin::router(proxy.clone(), draining.clone()), proxy, draining })
    }

    /// `reader` is set to the origin of a web page that may read the response.
    fn route(
        &self,
        request: &Request<Incoming>,
        peer: Peer,
        settings: &Settings,
        reader: &mut Option<HeaderValue>,
    ) -> Result<Destination, Problem> {
        let (backend, headers, method) = (self.proxy.root(), request.headers(), request.method());
        let target = Target::parse(request.uri().path())?;
        if wire::items(headers, header::VIA).any(|hop| hop == backend.upstream.via) {
            return Err(Problem::looped());
        }
        // An API may have a root of its own, and then only a browser is led to the dashboard.
        let is_their_root = target.path == "/"
            && settings.api.capabilities().serves_root
            && !wire::text(headers, header::ACCEPT)
                .is_some_and(|kinds| kinds.contains("text/html"));
        let is_ours = target.consumer.is_none() && !is_their_root;
        if is_ours && admin::is_open(target.path) {
            return Ok(Destination::Admin);
        }
        let (is_guarded, query) =
            (is_ours && admin::is_guarded(target.path), request.uri().query().unwrap_or_default());
        let credentials = if is_guarded {
            Credentials::bearer(headers, query)
        } else {
            settings.api.credentials(headers, query)
        }?;
        let check = AccessCheck {
            peer,
            headers,
            credential: credentials.token.as_deref(),
            rules: &self.proxy.config.server,
            settings,
        };
        *reader = headers.get(header::ORIGIN).filter(|_| check.allowed_origin().is_some()).cloned();
        if reader.is_some()
            && method == Method::OPTIONS
            && headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
        {
            return Ok(Destination::Preflight);
        }
        if is_guarded {
            return check.check_operator().map(|()| Destination::Admin);
        }
        if !target.path.starts_with('/') {
            return Err(Problem::request(
                StatusCode::NOT_FOUND,
                "no such path; a path starts with /",
            ));
        }
        let access = settings.api.access(method, target.path)?;
        let caller = check.caller(backend, target.consumer.as_deref(), access)?;
        if access.allows_any_origin && credentials.token.is_some() {
            *reader = headers.get(header::ORIGIN).cloned();
        }
        Ok(Destination::Api {
            caller,
            credentials,
            named: target.consumer.map(String::from),
            path: target.path.to_owned(),
        })
    }

    async fn forward(
        &self,
        transaction: &Transaction,
        body: Incoming,
    ) -> Result<Response<Body>, Problem> {
        let upload = self.upload(body, &transaction.backend().upstream.link).await?;
        let response = pipeline::answer(transaction, upload).await;
        Ok(response.map(|content| match content {
            Content::Whole(body) => whole(body),
            Content::Stream(stream) => Body::Right(axum::body::Body::new(stream)),
        }))
    }

    async fn administer(&self, request: Request<Incoming>) -> Result<Response<Body>, Problem> {
        let (head, body) = request.into_parts();
        let body = axum::body::Body::from(self.read_body(body).await?);
        let Ok(response) = self.admin.clone().oneshot(Request::from_parts(head, body)).await;
        Ok(response.map(Body::Right))
    }

    /// A small body is read whole, so that it can be sent again. Any other is streamed, if the API allows.
    async fn upload(&self, body: Incoming, link: &Link) -> Result<Upload, Problem> {
        let is_small = body
            .size_hint()
            .exact()
            .is_some_and(|length| length <= self.proxy.config.server.max_body);
        if is_small || !link.has_streams {
            let body = self.read_body(body).await?;
            return Ok(Upload { body: (!body.is_empty()).then(|| body.into()), progress: None });
        }
        let mut stream = IdleTimeoutBody::new(body, link.idle_timeout);
        Ok(Upload { progress: Some(stream.watch()), body: Some(reqwest::Body::wrap(stream)) })
    }

    async fn read_body(&self, body: Incoming) -> Result<Bytes, Problem> {
        let rules = &self.proxy.config.server;
        let too_large = || {
            Problem::request(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the request's body is over server.max_body ({} bytes)", rules.max_body),
            )
        };
        if body.is_end_stream() {
            return Ok(Bytes::new());
        }
        if body.size_hint().lower() > rules.max_body {
            return Err(too_large());
        }
        // It is held in parts and then joined, which takes twice its size.
        let (memory, size) =
            (&self.proxy.memory, body.size_hint().exact().unwrap_or(rules.max_body) as usize);
        let reserving = tokio::time::timeout(
            self.proxy.root().upstream.retry.wait_budget,
            memory.reserve_upload(2 * size),
        );
        let lease = reserving.await.map_err(|_| Problem::out_of_memory())?;
        match tokio::time::timeout(
            rules.request_timeout,
            Limited::new(body, rules.max_body as usize).collect(),
        )
        .await
        {
            Ok(Ok(body)) => {
                let body = body.to_bytes();
                lease.shrink_to(body.len());
                Ok(memory.attach(body, Arc::new(lease)))
            }
            Ok(Err(error)) if error.is::<http_body_util::LengthLimitError>() => Err(too_large()),
            Ok(Err(_)) => Err(Problem::request(
                StatusCode::BAD_REQUEST,
                "the request's body was cut short; send it again",
            )),
            Err(_) => Err(Problem::request(
                StatusCode::REQUEST_TIMEOUT,
                "the request's body did not arrive within server.request_timeout",
            )),
        }
    }

    fn finish(&self, mut response: Response<Body>, reader: Option<HeaderValue>) -> Answered {
        let headers = response.headers_mut();
        if let Some(origin) = reader {
            headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
            headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
            headers.append(header::VARY, HeaderValue::from_static("Origin"));
        }
        if self.draining.load(Relaxed) {
            headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        Ok(response)
    }
}

impl hyper::service::Service<Request<Incoming>> for Connection {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Answering;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let (server, mut reader) = (&self.server, None);
        let (backend, settings) = (server.proxy.root(), server.proxy.root().settings());
        let response = match server.route(&request, self.peer, &settings, &mut reader) {
            Ok(Destination::Api { caller, credentials, named, path }) => {
                let (Parts { method, uri, headers, .. }, body) = request.into_parts();
                let (directives, has_body, paced_age) =
                    (Directives::of(&headers), !body.is_end_stream(), Default::default());
                let context = RequestContext {
                    caller,
                    credentials,
                    named,
                    method,
                    path,
                    uri,
                    headers,
                    directives,
                    has_body,
                    paced_age,
                };
                match pipeline::begin(backend, &settings, context) {
                    HitOrMiss::Hit(response) => response,
                    HitOrMiss::Miss(transaction) => {
                        return self.later(reader, |server| async move {
                            server.forward(&transaction, body).await
                        });
                    }
                }
            }
            Ok(Destination::Admin) => {
                return self
                    .later(reader, |server| async move { server.administer(request).await });
            }
            Ok(Destination::Preflight) => preflight(&request),
            Err(problem) => backend.refuse(problem),
        };
        self.activity.note_body(response.body().len());
        self.activity.end_request();
        Either::Left(ready(server.finish(response.map(whole), reader)))
    }
}

impl Connection {
    /// `answer` makes its future in place. One that was passed in would be held twice over.
    fn later<F: Future<Output = Result<Response<Body>, Problem>> + Send>(
        &self,
        reader: Option<HeaderValue>,
        answer: impl FnOnce(Arc<Server>) -> F + Send + 'static,
    ) -> Answering {
        let (server, busy) = (self.server.clone(), self.activity.begin_request());
        let activity = self.activity.clone();
        Either::Right(Box::pin(async move {
            let response = answer(server.clone())
                .await
                .unwrap_or_else(|problem| server.proxy.root().refuse(problem).map(whole));
            // A connection is busy for as long as its response is still being made.
            let response = response.map(|body| match body {
                Body::Right(stream) => {
                    // Only the collected start of a stream can be this large, and only it holds body memory.
                    let stream = stream.map_frame(move |frame| {
                        let bytes = frame.data_ref().map_or(0, Bytes::len);
                        activity.note_body(if bytes > LARGEST_SMALL { bytes } else { 0 });
                        frame
                    });
                    Body::Right(axum::body::Body::new(
                        IdleTimeoutBody::new(stream, Duration::MAX).at_end(move || drop(busy)),
                    ))
                }
                whole => {
                    busy.note_body(whole.size_hint().lower() as usize);
                    whole
                }
            });
            server.finish(response, reader)
        }))
    }
}

fn whole(body: Bytes) -> Body {
    Body::Left(Full::new(body))
}

/// A browser asks this before it sends an allowed page's request, and sends no credential with it.
fn preflight(request: &Request<Incoming>) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = StatusCode::NO_CONTENT;
    for (asked, granted) in [
        (header::ACCESS_CONTROL_REQUEST_METHOD, header::ACCESS_CONTROL_ALLOW_METHODS),
        (header::ACCESS_CONTROL_REQUEST_HEADERS, header::ACCESS_CONTROL_ALLOW_HEADERS),
    ] {
        response
            .headers_mut()
            .extend(request.headers().get(asked).map(|value| (granted, value.clone())));
    }
    response
}
