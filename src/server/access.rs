//! Who may call, and on whose credits. The daemon's token is injected only for a trusted peer that is
//! not a web page, or for a caller that has a consumer's key.

use std::net::IpAddr;
use std::sync::Arc;

use http::StatusCode;
use http::header::{self, HeaderMap};

use crate::api::{Access, Caller};
use crate::budget::consumers::Consumer;
use crate::config;
use crate::problem::Problem;
use crate::proxy::{Backend, Settings};
use crate::wire;

/// What is known of a connection before it says anything.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub is_trusted: bool,
    /// The address of ours that it connected to.
    local: IpAddr,
}

impl Peer {
    pub fn new(remote: IpAddr, local: IpAddr, rules: &config::ServerSettings) -> Self {
        let remote = remote.to_canonical();
        let is_trusted = remote.is_loopback()
            || rules.trusted_networks.iter().any(|network| network.contains(&remote));
        Self { is_trusted, local: local.to_canonical() }
    }
}

pub struct AccessCheck<'a> {
    pub peer: Peer,
    pub headers: &'a HeaderMap,
    pub credential: Option<&'a str>,
    pub rules: &'a config::ServerSettings,
    pub settings: &'a Settings,
}

const NO_PAGES: &str = "a web page may not use the daemon's token; add its origin to server.allowed_origins, or send a token or key";

fn denied(status: StatusCode, message: impl Into<String>) -> Problem {
    Problem::request(status, message)
}

impl AccessCheck<'_> {
    pub fn caller(
        &self,
        backend: &Backend,
        name: Option<&str>,
        access: Access,
    ) -> Result<Caller, Problem> {
        let (settings, is_public) = (self.settings, access.is_public);
        let by_key = self.credential.and_then(|credential| settings.consumers.with_key(credential));
        let account = match (self.credential, by_key) {
            (Some(token), None) => backend.account(token)?,
            (credential, _) => {
                if credential.is_none() {
                    self.check_trusted(is_public)?;
                    self.check_unmarked_page()?;
                }
                if !access.may_inject_token {
                    let message = "the daemon's token is used for GET and HEAD only; send a token of your own with this method";
                    return Err(denied(StatusCode::FORBIDDEN, message));
                }
                settings.daemon_account.clone()
            }
        };
        let consumer = match (by_key, name) {
            (Some(owner), Some(name)) if name != owner.name() => {
                return Err(denied(
                    StatusCode::FORBIDDEN,
                    format!("this key is not consumer {name}'s; drop /as/{name} from the base URL"),
                ));
            }
            (Some(owner), _) => owner.clone(),
            // Names are few, and a stranger with a made-up token must not use them up.
            (None, Some(name))
                if settings.consumers.get(name).is_none()
                    && self.check_trusted(false).is_err()
                    && !account.with_ledger(|ledger| ledger.is_used()) =>
            {
                unkeyed(settings.consumers.default().clone(), is_public)?
            }
            (None, Some(name)) => unkeyed(backend.consumer(name), is_public)?,
            (None, None) => unkeyed(settings.consumers.default().clone(), is_public)?,
        };
        let caller = settings.caller(account, consumer);
        // What is public is the same for everyone, and is fetched with no token.
        Ok(if is_public {
            Caller { account: backend.anonymous_account().clone(), ..caller }
        } else {
            caller
        })
    }

    /// The dashboard and its API are for those who could use the daemon's token.
    pub fn check_operator(&self) -> Result<(), Problem> {
        let settings = self.settings;
        let is_ours = |credential: &str| {
            settings.consumers.with_key(credential).is_some()
                || settings
                    .daemon_account
                    .token
                    .as_ref()
                    .is_some_and(|token| token.matches(credential))
        };
        if self.credential.is_some_and(is_ours) { Ok(()) } else { self.check_trusted(false) }
    }

    /// The `Origin` of a page that may read the response.
    pub fn allowed_origin(&self) -> Option<&str> {
        wire::text(self.headers, header::ORIGIN)
            .filter(|origin| self.rules.allowed_origins.iter().any(|allowed| allowed == origin))
    }

    fn check_trusted(&self, is_public: bool) -> Result<(), Problem> {
        if !self.peer.is_trusted && !is_public {
            let message = "send a token or a consumer's key as Authorization: Bearer, or add this address to server.trusted_networks";
            return Err(denied(StatusCode::UNAUTHORIZED, message));
        }
        let host = self.headers.get(header::HOST).map(|host| host.to_str().unwrap_or("?"));
        // A page can point its own name at this machine, and is then same-origin with it.
        if !host.is_none_or(|host| self.is_our_host(host)) && !is_public {
            return Err(denied(
                StatusCode::FORBIDDEN,
                "the Host header does not name this daemon; add it to server.allowed_hosts, or send a token or key",
            ));
        }
        let is_own = |origin: &http::HeaderValue| {
            origin
                .to_str()
                .ok()
                .and_then(|origin| origin.split_once("://"))
                .is_some_and(|(_, site)| Some(site) == host)
        };
        let foreign_origin = self.headers.get(header::ORIGIN).is_some_and(|origin| !is_own(origin));
        // Another port of localhost is `same-site`.
        let foreign_site = self
            .headers
            .get("sec-fetch-site")
            .is_some_and(|site| site != "same-origin" && site != "none");
        if (foreign_origin || foreign_site) && self.allowed_origin().is_none() {
            return Err(denied(StatusCode::FORBIDDEN, NO_PAGES));
        }
        Ok(())
    }

    /// Over plain HTTP, a browser says where a request comes from only if it goes to localhost. An
    /// image tag that names the daemon any other way looks like an app, but for its user agent.
    fn check_unmarked_page(&self) -> Result<(), Problem> {
        let is_marked = || {
            self.headers.contains_key("sec-fetch-site") || self.headers.contains_key(header::ORIGIN)
        };
        let is_local = || {
            wire::text(self.headers, header::HOST).is_some_and(|host| {
                ["localhost", "127.0.0.1", "[::1]"].contains(&without_port(host))
            })
        };
        let is_browser = wire::text(self.headers, header::USER_AGENT)
            .is_some_and(|agent| agent.starts_with("Mozilla/") && agent.contains("Gecko"));
        if is_browser && !is_marked() && !is_local() {
            Err(denied(StatusCode::FORBIDDEN, NO_PAGES))
        } else {
            Ok(())
        }
    }

    fn is_our_host(&self, host: &str) -> bool {
        let name = without_port(host);
        let is_our_address = |address: IpAddr| address.is_loopback() || address == self.peer.local;
        name.eq_ignore_ascii_case("localhost")
            || name.trim_matches(['[', ']']).parse().is_ok_and(is_our_address)
            || self.rules.allowed_hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(name))
    }
}

fn without_port(host: &str) -> &str {
    host.rsplit_once(':')
        .filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()))
        .map_or(host, |(name, _)| name)
}

fn unkeyed(consumer: Arc<Consumer>, is_public: bool) -> Result<Arc<Consumer>, Problem> {
    if consumer.rules.key.is_some() && !is_public {
        let message =
            format!("consumer {} has a key; send that key in place of the token", consumer.name());
        return Err(denied(StatusCode::UNAUTHORIZED, message));
    }
    Ok(consumer)
}
