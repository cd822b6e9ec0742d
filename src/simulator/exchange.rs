//! One call from arrival to response: the steps that depend on earlier calls, such as limits,
//! holds, faults and billing, and so cannot be part of the pure `api`.

use std::io::{self, Write};
use std::time::Duration;

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde_json::{Map, Value, json};

use super::accounts::Meter;
use super::api::{self, Identity, Url};
use super::wire::{BodyEnd, HangUp, ScriptedBody};
use super::{LoggedCall, ScriptedFault, SimReply, Simulator, Tuning, admin};
use crate::clock::Moment;

const MAX_REQUEST_BODY: usize = 16 << 20;
const GZIP_ABOVE: usize = 256;

/// Counts against its account's concurrency limit until dropped.
pub struct OpenCall {
    simulator: Simulator,
    token: String,
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        self.simulator.0.state.lock().accounts.finish(&self.token);
    }
}

/// An error closes the connection with no response.
pub async fn handle(
    simulator: Simulator,
    request: Request<Incoming>,
    hang_up: HangUp,
) -> io::Result<Response<ScriptedBody>> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_REQUEST_BODY).collect().await;
    let body = body.map_err(io::Error::other)?.to_bytes();
    let target = Url::parse(head.uri.path_and_query().map_or("/", |target| target.as_str()));
    if target.path.starts_with("/_sim/") {
        let reply = admin::answer(&simulator, head.method.as_str(), &target, &body);
        return Ok(response(reply, simulator.0.clock.now()).map(ScriptedBody::from));
    }
    let token = header_token(&head.headers).unwrap_or_else(|| target.token());
    Exchange { simulator: &simulator, head: &head, target: &target, token }
        .run(&body, hang_up)
        .await
}

struct Exchange<'a> {
    simulator: &'a Simulator,
    head: &'a Parts,
    target: &'a Url<'a>,
    token: &'a str,
}

impl Exchange<'_> {
    async fn run(&self, body: &[u8], hang_up: HangUp) -> io::Result<Response<ScriptedBody>> {
        let Self { simulator, target, token, .. } = *self;
        let is_data = target.is_data();
        let limit = simulator.world().tuning.max_concurrent;
        let logged = self.to_call(body);
        let (admitted, held) = {
            let mut state = simulator.0.state.lock();
            state.record(logged);
            let admitted = !target.is_metered() || state.accounts.admit(token, is_data, limit);
            (admitted, if admitted && is_data { state.gate.join() } else { None })
        };
        if !admitted {
            return Ok(self.refuse_as_one_too_many().map(ScriptedBody::from));
        }
        let call = target
            .is_metered()
            .then(|| OpenCall { simulator: simulator.clone(), token: token.to_owned() });
        if let Some(released) = held {
            let _ = released.await;
        }

        let fault = simulator.0.state.lock().take_fault(target.text);
        if is_data {
            pause(simulator.world().tuning.latency).await;
        }
        let fault = match fault {
            Some(ScriptedFault::Lost(instead)) => {
                self.answer(None);
                Some(*instead)
            }
            other => other,
        };
        let (response, ending) = match fault {
            None | Some(ScriptedFault::Lost(_)) => (self.answer(None), BodyEnd::Complete),
            Some(ScriptedFault::Reply { status, headers, body }) => {
                (scripted(status, &headers, body, simulator.0.clock.now()), BodyEnd::Complete)
            }
            Some(ScriptedFault::Delay(delay)) => {
                pause(delay).await;
                (self.answer(None), BodyEnd::Complete)
            }
            Some(ScriptedFault::Late(delay)) => {
                let answer = self.answer(None);
                pause(delay).await;
                (answer, BodyEnd::Complete)
            }
            Some(ScriptedFault::Withheld) => {
                let (answer, (send, may_send)) =
                    (self.answer(None), tokio::sync::oneshot::channel());
                simulator.0.state.lock().withheld.push(send);
                let _ = may_send.await;
                (answer, BodyEnd::Complete)
            }
            Some(ScriptedFault::Disconnect) => return Err(io::ErrorKind::ConnectionAborted.into()),
            Some(ScriptedFault::CutBody) => {
                (self.answer(None).map(first_half), BodyEnd::Cut(hang_up))
            }
            Some(ScriptedFault::StallBody) => (self.answer(None).map(first_half), BodyEnd::Stall),
            Some(ScriptedFault::KeepRows(rows)) => (self.answer(Some(rows)), BodyEnd::Complete),
        };
        Ok(response.map(|unsent| ScriptedBody { unsent, ending, call }))
    }

    /// The true answer, billed.
    fn answer(&self, keep_rows: Option<usize>) -> Response<Bytes> {
        let Self { simulator, head, target, token } = *self;
        let (world, now) = (simulator.world(), simulator.0.clock.now());
        let caller = simulator.0.state.lock().accounts.caller(token, now);
        let revokes = head.method == Method::DELETE && target.path == "/v1/user/token/";
        let mut reply = match head.method {
            _ if target.path == "/headers/" => echo(&head.headers),
            Method::GET | Method::HEAD => api::get(&world, target, caller, now, keep_rows),
            Method::OPTIONS => api::json(&json!({"s": "ok"})),
            _ if !revokes => api::error(target, 405, "Method not allowed."),
            _ if matches!(caller, Identity::Account { .. }) => api::json(&json!({"s": "ok"})),
            _ => api::error(target, 401, "Invalid token."),
        };

        let mut state = simulator.0.state.lock();
        if target.is_data() && !revokes && !state.accounts.charge(token, reply.cost, now) {
            reply = api::error(target, 429, "You have used all the credits of your plan.");
        }
        let meter = target.is_metered().then(|| state.accounts.meter(token, reply.cost, now));
        if revokes {
            state.accounts.revoke(token);
        }
        drop(state);
        self.dress(reply, meter, &world.tuning, now)
    }

    fn refuse_as_one_too_many(&self) -> Response<Bytes> {
        let now = self.simulator.0.clock.now();
        let meter = self.simulator.0.state.lock().accounts.meter(self.token, 0, now);
        let reply = api::error(self.target, 429, "Too many concurrent requests.");
        self.dress(reply, Some(meter), &self.simulator.world().tuning, now)
    }

    /// Adds the encoding and the headers that depend on the caller.
    fn dress(
        &self,
        mut reply: SimReply,
        meter: Option<Meter>,
        tuning: &Tuning,
        now: Moment,
    ) -> Response<Bytes> {
        let mut gzipped = false;
        if tuning.gzip
            && reply.body.len() > GZIP_ABOVE
            && accepts_gzip(&self.head.headers)
            && let Ok(compressed) = gzip(&reply.body)
        {
            (reply.body, gzipped) = (compressed, true);
        }
        let mut response = response(reply, now);
        let status = response.status();
        let headers = response.headers_mut();
        if gzipped {
            headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        if let Some(meter) = meter {
            headers.insert("x-api-ratelimit-limit", meter.limit.into());
            headers.insert("x-api-ratelimit-remaining", meter.remaining.into());
            headers.insert("x-api-ratelimit-reset", meter.resets_at.seconds().into());
            headers.insert("x-api-ratelimit-consumed", meter.consumed.into());
        }
        if status == StatusCode::MOVED_PERMANENTLY {
            set(headers, "location", &self.target.with_trailing_slash());
        }
        if let Some(policy) = tuning.cache_control.as_ref().filter(|_| status.is_success()) {
            set(headers, "cache-control", policy);
        }
        response
    }

    /// A deep copy, because the originals would pin a whole read buffer for each log entry.
    fn to_call(&self, body: &[u8]) -> LoggedCall {
        let mut headers = self.head.headers.clone();
        for value in headers.values_mut() {
            if let Ok(copy) = HeaderValue::from_bytes(value.as_bytes()) {
                *value = copy;
            }
        }
        let (method, target) = (self.head.method.to_string(), self.target.text.to_owned());
        LoggedCall { method, target, headers, body: Bytes::copy_from_slice(body) }
    }
}

/// With the headers that every answer carries.
fn response(reply: SimReply, now: Moment) -> Response<Bytes> {
    let length = reply.body.len();
    let mut response = Response::new(reply.body);
    *response.status_mut() =
        StatusCode::from_u16(reply.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let headers = response.headers_mut();
    set(headers, "date", &crate::wire::date_text(now));
    set(headers, "content-type", reply.content_type);
    if !matches!(reply.status, 204 | 304) {
        headers.insert(header::CONTENT_LENGTH, length.into());
    }
    set(headers, "cf-ray", &format!("{:016x}-EWR", fastrand::u64(..)));
    headers.insert(header::VARY, HeaderValue::from_static("Accept, Origin"));
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    response
}

fn scripted(status: u16, given: &[(String, String)], body: String, now: Moment) -> Response<Bytes> {
    let reply = SimReply { status, content_type: api::JSON, body: body.into(), cost: 0 };
    let mut response = response(reply, now);
    let parse = |(name, value): &(String, String)| {
        Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(value).ok()?))
    };
    // Extending with a map replaces the defaults, and keeps a header that was given twice.
    response.headers_mut().extend(given.iter().filter_map(parse).collect::<HeaderMap>());
    response
}

fn echo(headers: &HeaderMap) -> SimReply {
    let joined = |name: &HeaderName| {
        let values = headers.get_all(name).iter().map(|v| String::from_utf8_lossy(v.as_bytes()));
        (name.to_string(), Value::from(values.collect::<Vec<_>>().join(", ")))
    };
    api::json(&headers.keys().map(joined).collect::<Map<_, _>>().into())
}

fn header_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let known = scheme.eq_ignore_ascii_case("bearer") || scheme.eq_ignore_ascii_case("token");
    Some(token.trim()).filter(|token| known && !token.is_empty())
}

fn accepts_gzip(headers: &HeaderMap) -> bool {
    let values = headers.get_all(header::ACCEPT_ENCODING).iter().filter_map(|v| v.to_str().ok());
    values.flat_map(|value| value.split(',')).any(|offer| {
        let (coding, weight) = offer.split_once(';').unwrap_or((offer, ""));
        let declined = weight.trim().trim_start_matches("q=").parse() == Ok(0.0_f32);
        coding.trim().eq_ignore_ascii_case("gzip") && !declined
    })
}

fn gzip(body: &[u8]) -> io::Result<Bytes> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(body)?;
    Ok(encoder.finish()?.into())
}

fn first_half(body: Bytes) -> Bytes {
    body.slice(..body.len() / 2)
}

fn set(headers: &mut HeaderMap, name: &'static str, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value) {
        headers.insert(name, value);
    }
}

/// Even a zero sleep waits for the timer's next millisecond, which a benchmark would measure.
async fn pause(span: Duration) {
    if !span.is_zero() {
        tokio::time::sleep(span).await;
    }
}
