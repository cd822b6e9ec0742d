//! A daemon in the `http` profile, before an origin whose every byte a test can script.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName};
use parking_lot::Mutex;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::rig::{Daemon, QUICK, Reply, TUESDAY, World, bind, until};

/// The daemon's own token.
pub const DAEMON_TOKEN: &str = "lent/token+0123456789";
pub const WITH_TOKEN: &str = "upstream.token = 'lent/token+0123456789'\n";
pub const ONCE: &str = "retry.max_retries = 0\n";
pub const FRESH: &str = "cache-control: max-age=60";
/// An origin that sends this closes the connection without a word.
pub const HANG_UP: Vec<u8> = Vec::new();

/// A whole response. `headers` has one on each line.
pub fn answer(status: u16, headers: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let (body, length) = (body.as_ref(), body.as_ref().len());
    [&head(status, &format!("{headers}\ncontent-length: {length}")), body].concat()
}

pub fn head(status: u16, headers: &str) -> Vec<u8> {
    let lines: String = lines(headers).map(|(name, value)| format!("{name}:{value}\r\n")).collect();
    format!("HTTP/1.1 {status} Scripted\r\nconnection: close\r\n{lines}\r\n").into()
}

pub fn chunk(data: &str) -> String {
    format!("{:x}\r\n{data}\r\n", data.len())
}

fn lines(headers: &str) -> impl Iterator<Item = (&str, &str)> {
    headers.lines().filter_map(|line| line.trim().split_once(':'))
}

/// The limit only ends a test that has failed.
pub async fn surely<T>(what: &str, work: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(Duration::from_secs(30), work).await;
    outcome.unwrap_or_else(|_| panic!("never happened: {what}"))
}

/// Reads until `words` have come, and returns all that did.
pub async fn read_past(stream: &mut (impl AsyncBufRead + Unpin), words: &str) -> String {
    let mut received = Vec::new();
    while !received.ends_with(words.as_bytes()) {
        received.push(surely(words, stream.read_u8()).await.expect(words));
    }
    String::from_utf8_lossy(&received).into_owned()
}

/// A request as the origin got it.
#[derive(Clone, Debug)]
pub struct Seen {
    /// From 1.
    pub number: usize,
    pub method: String,
    pub target: String,
    pub headers: HeaderMap,
    /// Read only for a script, and only if its length is given.
    pub body: Bytes,
}

impl Seen {
    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

/// A request that the test answers by hand. Dropping it hangs up.
pub struct Exchange {
    pub seen: Seen,
    pub socket: BufReader<TcpStream>,
}

impl Exchange {
    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.socket.write_all(bytes.as_ref()).await.unwrap();
    }

    pub async fn until_closed(&mut self) {
        let _ = surely("the daemon hangs up", self.socket.read_to_end(&mut Vec::new())).await;
    }
}

type Script = Arc<dyn Fn(&Seen) -> Vec<u8> + Send + Sync>;

#[derive(Default)]
struct Origin {
    script: Option<Script>,
    seen: Vec<Seen>,
}

async fn serve(socket: TcpStream, origin: Arc<Mutex<Origin>>, by_hand: mpsc::Sender<Exchange>) {
    let (mut socket, mut text) = (BufReader::new(socket), String::new());
    while !text.ends_with("\r\n\r\n") {
        if socket.read_line(&mut text).await.unwrap_or(0) == 0 {
            return;
        }
    }
    let (first, rest) = text.split_once("\r\n").unwrap();
    let [method, target] = [0, 1].map(|word| first.split(' ').nth(word).unwrap().to_owned());
    let headers = lines(rest)
        .map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.trim().parse().unwrap()));
    let mut seen =
        Seen { number: 0, method, target, headers: headers.collect(), body: Bytes::new() };
    let script = origin.lock().script.clone();
    if script.is_some() {
        let mut body = vec![0; seen.header("content-length").parse().unwrap_or(0)];
        socket.read_exact(&mut body).await.unwrap();
        seen.body = body.into();
    }
    seen.number = origin.lock().seen.len() + 1;
    origin.lock().seen.push(seen.clone());
    match script {
        Some(script) => drop(socket.write_all(&script(&seen)).await),
        None => drop(by_hand.send(Exchange { seen, socket }).await),
    }
}

pub struct Web {
    pub daemon: Daemon,
    pub world: World,
    pub origin_url: String,
    origin: Arc<Mutex<Origin>>,
    by_hand: tokio::sync::Mutex<mpsc::Receiver<Exchange>>,
}

impl Web {
    pub async fn start(settings: &str) -> Self {
        Self::with_file(&format!("upstream.profile = 'http'\n{QUICK}{settings}")).await
    }

    /// Only the upstream's URL is overridden. `MARKETDATA_TOKEN` is set, as in any test.
    pub async fn with_file(file: &str) -> Self {
        let (world, (listener, origin_url)) = (World::at(TUESDAY).await, bind().await);
        let (origin, (sender, by_hand)) = (Arc::<Mutex<Origin>>::default(), mpsc::channel(64));
        let shared = origin.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serve(socket, shared.clone(), sender.clone()));
            }
        });
        let mut command = world.command(&world.dir(), file);
        command.env("RATIOND_UPSTREAM__URL", &origin_url);
        let daemon = Daemon::launch(command).await;
        Self { daemon, world, origin_url, origin, by_hand: by_hand.into() }
    }

    pub fn script(&self, script: impl Fn(&Seen) -> Vec<u8> + Send + Sync + 'static) {
        self.origin.lock().script = Some(Arc::new(script));
    }

    /// Every answer has these headers, and its number for a body.
    pub fn always(&self, status: u16, headers: &str) {
        let headers = headers.to_owned();
        self.script(move |seen| answer(status, &headers, seen.number.to_string()));
    }

    /// The next answer is this one, and the rest are 200.
    pub fn once(&self, first: Vec<u8>) {
        let next = self.calls() + 1;
        self.script(
            move |seen| if seen.number == next { first.clone() } else { answer(200, "", "") },
        );
    }

    /// From now on requests wait for [`Self::next`], as they do before any script.
    pub fn by_hand(&self) {
        self.origin.lock().script = None;
    }

    pub async fn next(&self) -> Exchange {
        surely("a call reaches the origin", self.by_hand.lock().await.recv()).await.unwrap()
    }

    pub fn calls(&self) -> usize {
        self.origin.lock().seen.len()
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.origin.lock().seen.clone()
    }

    pub fn last(&self) -> Seen {
        self.seen().pop().unwrap()
    }

    /// `line` is a method and a target, or a target alone for a GET.
    pub fn request(&self, line: &str, headers: &str) -> reqwest::RequestBuilder {
        let (method, target) = line.split_once(' ').unwrap_or(("GET", line));
        lines(headers).fold(self.daemon.request(method, target), |request, (name, value)| {
            request.header(name, value.trim())
        })
    }

    pub async fn ask(&self, line: &str, headers: &str) -> Reply {
        surely(line, Reply::of(self.request(line, headers))).await
    }

    pub async fn get(&self, target: &str) -> Reply {
        self.ask(target, "").await
    }

    pub fn spawn(&self, line: &str, headers: &str) -> JoinHandle<Reply> {
        tokio::spawn(Reply::of(self.request(line, headers)))
    }

    /// The caller's socket, once the daemon has read a GET from it. Dropping it hangs up.
    pub async fn open(&self, target: &str, headers: &str) -> BufReader<TcpStream> {
        let lines: String =
            lines(headers).map(|(name, value)| format!("{name}:{value}\r\n")).collect();
        // The daemon has one thread. Once it has answered before and after the GET, it has read it.
        let text = format!(
            "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n\
             GET {target} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{lines}\r\n"
        );
        let mut socket = BufReader::new(self.daemon.open(&text).await);
        read_past(&mut socket, "ok\n").await;
        self.get("/healthz").await;
        socket
    }

    pub async fn until_queued(&self) {
        until("a call is queued", async || self.daemon.metric("queue_length").await > 0.0).await;
    }

    /// The wall clock, in seconds since 1970.
    pub fn now(&self) -> i64 {
        self.world.clock.now().seconds()
    }
}

/// All that a caller gets until the daemon closes.
pub async fn rest(mut socket: BufReader<TcpStream>) -> String {
    let mut received = Vec::new();
    let _ = surely("the daemon closes", socket.read_to_end(&mut received)).await;
    String::from_utf8_lossy(&received).into_owned()
}
