//! `rationd serve`: start-up, signals and shutdown.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use http::StatusCode;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{CliResult, say};
use crate::clock::Clock;
use crate::config::{Config, Sources};

use crate::proxy::Proxy;
use crate::server::{self, Server};

pub async fn serve(config: Config, sources: &Sources) -> CliResult {
    let (mut stop, hangups) = (Box::pin(stop_signal()?), signal(SignalKind::hangup())?);
    // A write past a limit on file size must fail, as on a full disk, and not end the process.
    let _oversize = signal(SignalKind::from_raw(nix::libc::SIGXFSZ))?;
    config.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let listener = listen(config.server.listen)?;

    let proxy = Proxy::new(config, Clock::default(), false)?;
    proxy.join_cluster();
    let capabilities = proxy.root().settings().api.capabilities();
    if let Some(warning) =
        capabilities.no_token_warning.filter(|_| proxy.config.root().upstream.token.is_none())
    {
        tracing::warn!("{warning}");
    }
    let early_end = tokio::select! {
        verified = verify_token(&proxy, &proxy.config) => verified.err().map(Err),
        () = &mut stop => Some(Ok(())),
    };
    if let Some(outcome) = early_end {
        proxy.leave_cluster().await;
        proxy.save().await;
        return outcome;
    }
    announce(&proxy, listener.local_addr()?);
    tokio::spawn(reload_on(hangups, proxy.clone(), sources.clone()));
    run(proxy, listener, stop).await;
    Ok(())
}

pub fn listen(address: SocketAddr) -> CliResult<TcpListener> {
    Ok(server::bind(address).map_err(|error| {
        format!("cannot listen on {address}: {error}; stop whatever uses it, or pass --listen")
    })?)
}

pub async fn run(proxy: Arc<Proxy>, listener: TcpListener, stop: impl Future<Output = ()>) {
    let housekeeping = tokio::spawn(proxy.clone().run_housekeeping());
    Server::new(proxy.clone()).run(listener, stop).await;
    housekeeping.abort();
    proxy.leave_cluster().await;
    proxy.save().await;
}

/// The handlers are installed at once, so that a signal during start-up is not lost.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping once open requests end");
    })
}

/// The URL at which this machine reaches a daemon that listens on `address`.
pub fn local_url(mut address: SocketAddr) -> String {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    format!("http://{address}")
}

pub fn announce(proxy: &Proxy, address: SocketAddr) {
    let (url, version) = (local_url(address), env!("CARGO_PKG_VERSION"));
    let variable = proxy.root().settings().api.capabilities().base_url_variable;
    let variable = variable.map(|name| format!("{name}=")).unwrap_or_default();
    say(format_args!(
        "rationd {version} is listening on {address}, in front of {}\nGive your apps:  {variable}{url}\nDashboard:       {url}/_rationd/",
        proxy.root().upstream.link.base()
    ));
}

/// Only a rejected token is an error. Any other trouble may pass, and the cache is useful meanwhile.
pub async fn verify_token(proxy: &Proxy, config: &Config) -> CliResult {
    let (backend, upstream) = (proxy.root(), &config.root().upstream);
    let path = backend.upstream.dialect.balance_path();
    let Some((token, path)) = upstream.token.as_ref().filter(|_| upstream.verify_token).zip(path)
    else {
        return Ok(());
    };
    let account = backend.account(token.expose()).map_err(|problem| problem.message)?;
    let trouble = match backend.upstream.internal_call(&account, path).await {
        Ok(answer) if answer.status == StatusCode::UNAUTHORIZED => {
            let upstream = backend.upstream.link.base();
            return Err(format!("{upstream} rejected the token {token} (401); correct MARKETDATA_TOKEN or upstream.token, or set upstream.verify_token = false").into());
        }
        Ok(answer) if answer.status.is_success() => {
            let credits = account
                .balance(proxy.clock.now())
                .map(|it| format!(", with {} of {} credits left", it.remaining, it.limit));
            tracing::info!("the token {token} works{}", credits.unwrap_or_default());
            return Ok(());
        }
        Ok(answer) => format!("it answered {}", answer.status),
        Err(fault) => fault.to_string(),
    };
    tracing::warn!(
        "the upstream could not confirm the token {token}, which is used unchecked: {trouble}"
    );
    Ok(())
}

async fn reload_on(mut hangups: Signal, proxy: Arc<Proxy>, sources: Sources) {
    while hangups.recv().await.is_some() {
        match reload(&proxy, &sources).await {
            Ok(()) => tracing::info!("reloaded the consumers, freshness and token"),
            Err(why) => tracing::error!(
                "keeping the old settings: {}",
                why.to_string().replace("\n  ", " | ")
            ),
        }
    }
}

async fn reload(proxy: &Proxy, sources: &Sources) -> CliResult {
    let (new, old) = (Config::load(sources)?, &proxy.config);
    let (new_api, old_api) = (new.root(), old.root());
    // A token meant for another API must not be sent to this one.
    if !new_api.upstream.is_same_api(&old_api.upstream) {
        return Err("upstream.url and upstream.profile change only with a restart".into());
    }
    let is_current = |token: &crate::secret::Secret| {
        proxy
            .root()
            .settings()
            .daemon_account
            .token
            .as_ref()
            .is_some_and(|current| current.matches(token.expose()))
    };
    if !new_api.upstream.token.as_ref().is_some_and(is_current) {
        verify_token(proxy, &new).await?;
    }
    let store =
        |config: &Config| (config.cache.memory, config.cache.disk, config.cache.state_dir.clone());
    for (section, same) in [
        ("[server]", new.server == old.server),
        ("the limits in [upstream]", new_api.upstream.link == old_api.upstream.link),
        ("upstream.key_headers", new_api.upstream.key_headers == old_api.upstream.key_headers),
        (
            "upstream.key_parameters",
            new_api.upstream.key_parameters == old_api.upstream.key_parameters,
        ),
        ("[retry]", new_api.retry == old_api.retry),
        ("the sizes and state_dir in [cache]", store(&new) == store(old)),
        ("[log]", new.log == old.log),
        ("[fallback]", format!("{:?}", new_api.fallback) == format!("{:?}", old_api.fallback)),
        ("[cluster]", format!("{:?}", new.cluster) == format!("{:?}", old.cluster)),
    ] {
        if !same {
            tracing::warn!("the change to {section} takes effect only with a restart");
        }
    }
    proxy.reload(&new);
    Ok(())
}
