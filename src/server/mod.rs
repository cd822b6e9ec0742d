//! The front door. A fresh hit is answered here, ahead of any router or layer, with nothing boxed
//! and nothing copied.

mod access;
mod activity;
mod admin;
mod listener;
mod repeats;
mod rest;
mod socket;
mod target;
mod writer;

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, Either};
use http::header::{self, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use http_body::Body as _;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use tower::ServiceExt;

use self::access::Knock;
pub use self::access::Peer;
use self::activity::{Activity, Handover};
pub use self::listener::bind;
use self::target::Target;
use crate::config::Profile;
use crate::flow::Flow;
use crate::http::credentials::Credentials;
use crate::marketdata::endpoint;
use crate::proxy::{Ask, Begun, Content, Pending, Problem, Proxy, Repeat, Upload};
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

#[expect(clippy::large_enum_variant, reason = "a box would cost every hit an allocation")]
enum Next {
    Done(Response<Bytes>, Option<Repeat>),
    Proxy(Box<Pending>),
    Admin,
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
        reader: &mut Option<HeaderValue>,
    ) -> Result<Next, Problem> {
        let (proxy, headers, method) = (&self.proxy, request.headers(), request.method());
        let target = Target::parse(request.uri().path())?;
        if wire::items(headers, header::VIA).any(|hop| hop == proxy.upstream.via) {
            return Err(Problem::looped());
        }
        let is_vendor = proxy.config.upstream.profile == Profile::MarketData;
        // Another API may have a root of its own, so there only a browser is led to the dashboard.
        let is_their_root = || {
            !is_vendor
                && target.path == "/"
                && !wire::text(headers, header::ACCEPT)
                    .is_some_and(|kinds| kinds.contains("text/html"))
        };
        let is_ours = target.consumer.is_none() && !is_their_root();
        if is_ours && admin::is_open(target.path) {
            return Ok(Next::Admin);
        }
        let (is_guarded, raw_query) =
            (is_ours && admin::is_guarded(target.path), request.uri().query().unwrap_or_default());
        let credentials = if is_vendor || is_guarded {
            let (query, in_query) = wire::take_parameter(raw_query, "token");
            let token = access::bearer(headers)?
                .map(Into::into)
                .or(in_query.filter(|token| !token.is_empty()));
            Credentials { token, query, others: String::new() }
        } else {
            Credentials::of(headers, raw_query, &proxy.config.upstream)
        };
        let knock = Knock {
            peer,
            headers,
            credential: credentials.token.as_deref(),
            rules: &proxy.config.server,
        };
        *reader = headers.get(header::ORIGIN).filter(|_| knock.allowed_origin().is_some()).cloned();
        if reader.is_some()
            && method == Method::OPTIONS
            && headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
        {
            return Ok(Next::Done(preflight(request), None));
        }
        if is_guarded {
            return knock.check_operator(proxy).map(|()| Next::Admin);
        }
        if !target.path.starts_with('/') || (is_vendor && !target.is_market_data()) {
            let message = "no such path; the API is under /v1/, and the dashboard at /_rationd/";
            return Err(Problem::request(StatusCode::NOT_FOUND, message));
        }
        let (named, is_public) =
            (target.consumer.as_deref(), is_vendor && endpoint::is_public(target.path));
        let ask = Ask {
            caller: knock.caller(proxy, named, method, is_public)?,
            named,
            method,
            path: target.path,
            query: raw_query,
            headers,
        };
        let begun = if is_vendor {
            if knock.credential.is_some() {
                *reader = headers.get(header::ORIGIN).cloned();
            }
            proxy.begin_market(Ask { query: &credentials.query, ..ask })
        } else {
            proxy.begin_web(ask, &credentials)
        };
        Ok(match begun {
            Begun::Answered(response) => Next::Done(response, None),
            Begun::Hit(response, repeat) => Next::Done(response, Some(repeat)),
            Begun::Pending(pending) => Next::Proxy(pending),
        })
    }

    async fn forward(&self, pending: &Pending, body: Incoming) -> Result<Response<Body>, Problem> {
        let response = pending.answer(&self.proxy, self.upload(body).await?).await;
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

    /// A small body is read whole, so that it can be sent again. In the `http` profile any other
    /// flows through as it arrives.
    async fn upload(&self, body: Incoming) -> Result<Upload, Problem> {
        let config = &self.proxy.config;
        let is_small =
            body.size_hint().exact().is_some_and(|length| length <= config.server.max_body);
        if is_small || config.upstream.profile == Profile::MarketData {
            let body = self.read_body(body).await?;
            return Ok(Upload { body: (!body.is_empty()).then(|| body.into()), progress: None });
        }
        let mut flow = Flow::new(body, config.upstream.link.idle_timeout);
        Ok(Upload { progress: Some(flow.watch()), body: Some(reqwest::Body::wrap(flow)) })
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
        match tokio::time::timeout(
            rules.request_timeout,
            Limited::new(body, rules.max_body as usize).collect(),
        )
        .await
        {
            Ok(Ok(body)) => Ok(body.to_bytes()),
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
        let mut reader = None;
        let is_plain =
            request.body().is_end_stream() && request.version() == http::Version::HTTP_11;
        if !is_plain {
            self.activity.hand_over(Handover::Unsure);
        }
        let next = self.server.route(&request, self.peer, &mut reader);
        match next.unwrap_or_else(|problem| Next::Done(self.server.proxy.refuse(problem), None)) {
            Next::Done(response, repeat) => {
                self.activity.end_request();
                if let Some(repeat) = repeat.filter(|_| is_plain && reader.is_none()) {
                    self.activity.hand_over(Handover::Hit(repeat));
                }
                Either::Left(ready(self.server.finish(response.map(whole), reader)))
            }
            Next::Proxy(pending) => {
                let body = request.into_body();
                self.later(reader, |server| async move { server.forward(&pending, body).await })
            }
            Next::Admin => {
                self.later(reader, |server| async move { server.administer(request).await })
            }
        }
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
        Either::Right(Box::pin(async move {
            let response = answer(server.clone())
                .await
                .unwrap_or_else(|problem| server.proxy.refuse(problem).map(whole));
            // A connection is busy for as long as its response is still being made.
            let response = response.map(|body| match body {
                Body::Right(stream) => {
                    busy.0.hand_over(Handover::Unsure);
                    Body::Right(axum::body::Body::new(
                        Flow::new(stream, Duration::MAX).at_end(move || drop(busy)),
                    ))
                }
                whole => whole,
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
