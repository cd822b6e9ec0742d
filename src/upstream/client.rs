//! Builds the HTTP client, turning off each default that could leak a token or repeat a call.

use reqwest::{Certificate, Client, ClientBuilder};

use tower::util::MapRequestLayer;

use super::fault::root_cause;
use crate::config::Link;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("{}.ca_file: {why}", table_of(name))]
    CaFile { name: &'static str, why: String },
    #[error("the HTTP client cannot be set up: {0}")]
    Build(std::sync::Arc<str>),
}

fn table_of(name: &str) -> String {
    if name == "primary" { "upstream".to_owned() } else { format!("fallback.{name}") }
}

pub fn build(name: &'static str, link: &Link) -> Result<Client, ClientError> {
    install_tls();
    let private = private_roots(link).map_err(|why| ClientError::CaFile { name, why })?;
    let built = if link.url.scheme() == "http" {
        builder(link).tls_certs_only([]).build()
    } else {
        // A minimal image has no roots of its own.
        builder(link).tls_certs_merge(private).build().or_else(|_| {
            let bundled = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter();
            builder(link)
                .tls_certs_only(bundled.filter_map(|der| Certificate::from_der(der).ok()))
                .build()
        })
    };
    built.map_err(|error| ClientError::Build(root_cause(&error)))
}

fn builder(link: &Link) -> ClientBuilder {
    let builder = Client::builder()
        .user_agent(concat!("rationd/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .connect_timeout(link.connect_timeout)
        .connector_layer(MapRequestLayer::new(|target| {
            super::pool::note_connecting();
            target
        }))
        .pool_max_idle_per_host(link.max_concurrent)
        // An adaptive window is also the whole connection's, so one slow reader would stop every call.
        .http2_initial_stream_window_size(512 << 10)
        .http2_initial_connection_window_size(u32::MAX >> 1)
        // Every call shares one HTTP/2 connection, so one that died in a laptop's sleep must be found.
        .http2_keep_alive_interval(std::time::Duration::from_secs(10))
        .http2_keep_alive_timeout(std::time::Duration::from_secs(10));
    if link.is_loopback() { builder.no_proxy() } else { builder }
}

fn private_roots(link: &Link) -> Result<Vec<Certificate>, String> {
    let Some(path) = &link.ca_file else { return Ok(Vec::new()) };
    let pem = std::fs::read(path).map_err(|error| format!("cannot be read: {error}"))?;
    let roots = Certificate::from_pem_bundle(&pem).ok().filter(|roots| !roots.is_empty());
    roots.ok_or_else(|| "holds no PEM certificate".to_owned())
}

/// A client for a middleware chain that never reaches it.
pub fn unused() -> Result<Client, ClientError> {
    local_client(std::time::Duration::ZERO).map_err(|error| ClientError::Build(root_cause(&error)))
}

/// For a daemon on this machine.
pub fn local_client(timeout: std::time::Duration) -> reqwest::Result<Client> {
    install_tls();
    Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .redirect(reqwest::redirect::Policy::none())
        .timeout(timeout)
        .build()
}

pub fn install_tls() {
    // Fails only if an earlier upstream has installed it.
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds and starts quickly"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
}
