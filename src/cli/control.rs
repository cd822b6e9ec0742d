//! Talks to a running daemon, found by the same settings that it was started with.

use std::time::Duration;

use bytes::Bytes;
use http::Method;

use super::serve::local_url;
use super::{CliResult, say};
use crate::cache::FILE_NAME;
use crate::clock::Clock;

use crate::api::Purge;
use crate::config::Config;
use crate::proxy::Proxy;

#[derive(Debug, thiserror::Error)]
#[error("no daemon answers at {0}; start it, or pass its --listen or --config")]
pub struct NotRunning(String);

pub async fn call(config: &Config, method: Method, path: &str, body: Vec<u8>) -> CliResult<Bytes> {
    let (address, url) = (config.server.listen, local_url(config.server.listen));
    let client = crate::upstream::local_client(Duration::from_secs(300))?;
    let mut request = client.request(method, format!("{url}{path}")).body(body);
    // Loopback needs no credential, so there the token is not shown to whatever has the port.
    if let Some(token) = config
        .root()
        .upstream
        .token
        .as_ref()
        .filter(|_| !address.ip().is_loopback() && !address.ip().is_unspecified())
    {
        request = request.bearer_auth(token.expose());
    }
    let response = match request.send().await {
        Err(error) if error.is_connect() => return Err(NotRunning(url).into()),
        sent => sent?,
    };
    let (status, body) = (response.status(), response.bytes().await?);
    if status.is_success() {
        return Ok(body);
    }
    let error = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
    let message = error["errmsg"].as_str().and_then(|message| message.strip_prefix("rationd: "));
    Err(message
        .map_or_else(|| format!("{url} answered {status}, and may not be rationd"), str::to_owned)
        .into())
}

pub async fn health(config: &Config) -> CliResult {
    call(config, Method::GET, "/healthz", Vec::new()).await.map(drop)
}

pub async fn purge(config: &Config, purge: Purge) -> CliResult {
    let error = match call(config, Method::POST, "/_rationd/api/purge", serde_json::to_vec(&purge)?)
        .await
    {
        Ok(body) => {
            let removed = &serde_json::from_slice::<serde_json::Value>(&body)?["removed"];
            say(format_args!("Removed {removed} items from memory and disk."));
            return Ok(());
        }
        Err(error) => error,
    };
    let store = config
        .cache
        .state_dir
        .as_ref()
        .map(|dir| dir.join(FILE_NAME))
        .filter(|store| store.exists());
    if !error.is::<NotRunning>() || (store.is_none() && config.cluster.is_none()) {
        return Err(error);
    }
    // Even if the store is turned off now, what it holds must go.
    let mut offline = config.clone();
    offline.cache.disk = if store.is_some() { u64::MAX } else { 0 };
    let proxy = Proxy::new(offline, Clock::default(), false)?;
    proxy.connect_to_cluster().await;
    let removed = proxy.purge(purge).await;
    proxy.save().await;
    let removed = removed?;
    say(format_args!(
        "No daemon is running at {}.{}{}",
        config.server.listen,
        store
            .map(|store| format!(" Removed {removed} items from {}.", store.display()))
            .unwrap_or_default(),
        if config.cluster.is_some() { " Redis and the running replicas are purged." } else { "" }
    ));
    Ok(())
}
