//! The accept loop: it caps connections, cuts off those that stall, and drains them on shutdown.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::Instant;

use super::access::Peer;
use super::activity::{Activity, Snapshot};
use super::socket::Socket;
use super::{Connection, Server};

const BACKLOG: u32 = 4096;
/// The request line and headers together.
const MAX_HEAD: usize = 32 * 1024;
/// While others wait for body memory, a reader that holds some may pause for this long, and take this long in all.
const STILL_WHEN_SHORT: Duration = Duration::from_secs(1);
const SENDING_WHEN_SHORT: Duration = Duration::from_secs(5);
const USUAL_SWEEP: Duration = Duration::from_millis(250);
const DRAIN_SWEEP: Duration = Duration::from_millis(20);

pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // On Linux each connection inherits this.
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

struct OpenConnection {
    activity: Arc<Activity>,
    task: AbortHandle,
    last: Snapshot,
    since: Instant,
    sending_since: Instant,
}

struct Connections {
    server: Arc<Server>,
    http: hyper::server::conn::http1::Builder,
    tasks: JoinSet<()>,
    open: HashMap<Id, OpenConnection>,
    max: usize,
}

impl Server {
    /// Serves until `stop`, then lets open requests end, for `drain_timeout` at most.
    pub async fn run(self: Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) {
        let rules = &self.proxy.config.server;
        let mut http = hyper::server::conn::http1::Builder::new();
        http.header_read_timeout(None).max_header_size(MAX_HEAD).max_buf_size(2 * MAX_HEAD);
        let max = rules.max_connections.min(connection_room(
            self.proxy.config.apis.iter().map(|api| api.upstream.link.max_concurrent).sum(),
        ));
        let mut connections = Connections {
            server: self.clone(),
            http,
            tasks: JoinSet::new(),
            open: HashMap::new(),
            max,
        };
        let shortest = rules.request_timeout.min(rules.send_timeout).min(rules.idle_timeout);
        let mut sweeps = tokio::time::interval((shortest / 4).clamp(DRAIN_SWEEP, USUAL_SWEEP));
        sweeps.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut stop = std::pin::pin!(stop);
        loop {
            tokio::select! {
                accepted = listener.accept() => connections.accept(accepted).await,
                Some(ended) = connections.tasks.join_next_with_id() => connections.forget(ended),
                _ = sweeps.tick() => connections.sweep(false),
                () = &mut stop => break,
            }
        }
        drop(listener);
        self.draining.store(true, Relaxed);
        let deadline = Instant::now() + rules.drain_timeout;
        while !(connections.open.is_empty() && self.proxy.is_idle()) {
            if Instant::now() >= deadline {
                tracing::warn!(
                    "stopping with {} connections still open, since server.drain_timeout has passed",
                    connections.open.len()
                );
                break;
            }
            connections.sweep(true);
            tokio::time::sleep(DRAIN_SWEEP).await;
            while let Some(ended) = connections.tasks.try_join_next_with_id() {
                connections.forget(ended);
            }
        }
    }
}

impl Connections {
    async fn accept(&mut self, accepted: io::Result<(TcpStream, SocketAddr)>) {
        let (stream, remote) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                return tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        if self.open.len() >= self.max {
            return turn_away(stream, self.max);
        }
        let rules = &self.server.proxy.config.server;
        #[cfg(not(target_os = "linux"))]
        let _ = stream.set_nodelay(true);
        let bound = rules.listen.ip();
        let local = if bound.is_unspecified() {
            stream.local_addr().map_or(remote.ip(), |local| local.ip())
        } else {
            bound
        };
        let activity = Arc::new(Activity::default());
        let service = Connection {
            server: self.server.clone(),
            peer: Peer::new(remote.ip(), local, rules),
            activity: activity.clone(),
        };
        let socket = TokioIo::new(Socket { stream, activity: activity.clone() });
        let serving = self.http.serve_connection(socket, service);
        // An error here is the caller hanging up or sending something that is not HTTP.
        let task = self.tasks.spawn(async move { drop(serving.await) });
        self.open.insert(
            task.id(),
            OpenConnection {
                activity,
                task,
                last: Snapshot::default(),
                since: Instant::now(),
                sending_since: Instant::now(),
            },
        );
    }

    fn forget(&mut self, ended: Result<(Id, ()), tokio::task::JoinError>) {
        self.open.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
    }

    fn sweep(&mut self, draining: bool) {
        let (now, proxy) = (Instant::now(), &self.server.proxy);
        let is_memory_short = proxy.memory.is_short();
        for connection in self.open.values_mut() {
            let snapshot = connection.activity.snapshot();
            if snapshot.large_response() != connection.last.large_response() {
                connection.sending_since = now;
            }
            let is_unchanged = std::mem::replace(&mut connection.last, snapshot) == snapshot;
            if !is_unchanged {
                connection.since = now;
            }
            let still_for = now - connection.since;
            let is_slow_reader = snapshot.large_response().is_some()
                && (still_for >= STILL_WHEN_SHORT
                    || now - connection.sending_since >= SENDING_WHEN_SHORT);
            if is_memory_short && is_slow_reader {
                tracing::warn!(
                    "cutting off a slow reader, since others are waiting for server.body_memory"
                );
                connection.task.abort();
            } else if is_unchanged
                && still_for >= snapshot.allowance(&proxy.config.server, draining)
            {
                connection.task.abort();
            }
        }
    }
}

fn turn_away(stream: TcpStream, max: usize) {
    let body = format!(
        r#"{{"s":"error","errmsg":"rationd: {max} connections are open; reuse them, or raise server.max_connections and the limit on open files"}}"#
    );
    let head = "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\nretry-after: 1\r\ncontent-type: application/json\r\nproxy-status: rationd; error=connection_limit_reached";
    if let Ok(mut stream) = stream.into_std() {
        // Closing with the request unread would reset the connection and lose this answer.
        let _ = io::Read::read(&mut stream, &mut [0; 4096]);
        let _ = stream.write_all(
            format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes(),
        );
    }
}

/// Raises the limit on open files, which is often 256 or 1,024, and says how many callers fit in
/// it beside the upstream's connections and the store.
fn connection_room(upstream_connections: usize) -> usize {
    const MACOS_CEILING: u64 = 10_240;
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return usize::MAX };
    let raised = [hard.min(1 << 20), MACOS_CEILING]
        .into_iter()
        .find(|wanted| *wanted > soft && setrlimit(Resource::RLIMIT_NOFILE, *wanted, hard).is_ok());
    let files = usize::try_from(raised.unwrap_or(soft)).unwrap_or(usize::MAX);
    files.saturating_sub(upstream_connections * 2 + 32).max(files / 2)
}
