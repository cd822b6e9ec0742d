//! A daemon, its simulated upstream and the one clock that both read.
//!
//! The daemon reads the clock through libfaketime. It stands still unless a test moves it, so no
//! test depends on the day or on how fast the machine is.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use rationd::clock::{Clock, Moment};
use rationd::simulator::{ScriptRule, ScriptedFault, Simulator, Stats, Subscription};
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub const TOKEN: &str = "daemon-token-0123456789";
pub const TUESDAY: &str = "2026-03-10 11:00";
pub const SATURDAY: &str = "2026-03-14 12:00";
pub const QUOTE: &str = "/v1/stocks/quotes/SPY/";
pub const HISTORY: &str = "/v1/stocks/candles/5/SPY/?from=2026-02-02&to=2026-02-06";
/// Settings for tests of retries, which need not sit through the real back-off.
pub const QUICK: &str = "retry.backoff = '10ms'\n";

pub const MIB: u64 = 1 << 20;

/// The most that a daemon may use with the default `server.body_memory`, as the manual states it.
pub fn memory_bound(cache: u64, connections: u64) -> u64 {
    cache * 5 / 4 + 64 * MIB + connections * 24 * 1024 + 256 * MIB
}

pub fn new_york(time: &str) -> Moment {
    Moment::from_new_york(time.parse().unwrap())
}

pub fn quotes(symbols: &str) -> String {
    format!("/v1/stocks/quotes/?symbols={symbols}")
}

pub fn numbered(n: usize) -> String {
    format!("/v1/stocks/quotes/S{n}/")
}

pub fn reply(status: u16, headers: &[(&str, &str)], body: &str) -> ScriptedFault {
    let headers =
        headers.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    ScriptedFault::Reply { status, headers, body: body.to_owned() }
}

pub fn error(status: u16) -> ScriptedFault {
    reply(status, &[], r#"{"s":"error","errmsg":"scripted"}"#)
}

/// Waits for something that is sure to happen. The limit only ends a test that has failed.
pub async fn until(what: &str, mut happened: impl AsyncFnMut() -> bool) {
    for _ in 0..6000 {
        if happened().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("never happened: {what}");
}

pub async fn bind() -> (tokio::net::TcpListener, String) {
    // Thousands of sockets are open in this process at once.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most.min(1 << 20), most).unwrap();
    let listener = rationd::server::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

/// The binary, with none of the user's settings, working in `dir`. `RATIOND_BINARY` names another
/// build, such as an earlier release.
pub fn rationd(dir: &Path) -> Command {
    let other_build = std::env::var_os("RATIOND_BINARY");
    let mut command = Command::new(other_build.unwrap_or(env!("CARGO_BIN_EXE_rationd").into()));
    command.env_clear().env("HOME", dir).env("TZ", "UTC").current_dir(dir).stdin(Stdio::null());
    command
}

/// The same command, after the shell has run `limits`.
pub fn under_limits(plain: &Command, limits: &str) -> Command {
    let mut limited = Command::new("/bin/sh");
    limited
        .args(["-c", &format!(r#"{limits}; exec env "$@""#), "sh"])
        .current_dir(plain.get_current_dir().unwrap())
        .env_clear();
    limited.args(plain.get_envs().map(|(name, value)| [name, value.unwrap()].join("=".as_ref())));
    limited.arg(plain.get_program()).args(plain.get_args());
    limited
}

/// Whether it succeeded, and all that it printed.
pub async fn run(mut command: Command) -> (bool, String) {
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn libfaketime() -> PathBuf {
    let roots = ["/usr/lib", "/usr/lib64", "/usr/local/lib"].map(PathBuf::from);
    let by_architecture = fs::read_dir("/usr/lib").unwrap().map(|entry| entry.unwrap().path());
    let mut candidates =
        roots.into_iter().chain(by_architecture).map(|dir| dir.join("faketime/libfaketimeMT.so.1"));
    candidates
        .find(|path| path.exists())
        .expect("these tests need libfaketime: apt-get install faketime")
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub async fn of(request: reqwest::RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        Self {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            body: response.bytes().await.unwrap(),
        }
    }

    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn cost(&self) -> i64 {
        self.header("x-api-ratelimit-consumed").parse().unwrap()
    }

    pub fn is_hit(&self) -> bool {
        self.header("cache-status") == "rationd; hit"
    }

    pub fn is_stale(&self) -> bool {
        self.status == 203
            && self.header("cache-status").contains("stale")
            && !self.header("age").is_empty()
    }

    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.body).unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// Asserts that rationd itself made this error, and that its message has these words.
    #[track_caller]
    pub fn assert_ours(&self, status: u16, words: &str) {
        assert_eq!(self.status, status, "{self:?}");
        assert!(self.header("proxy-status").starts_with("rationd; error="), "{self:?}");
        assert_eq!(self.json()["s"], "error");
        assert!(self.json()["errmsg"].as_str().unwrap().contains(words), "{self:?}");
    }
}

pub struct Daemon {
    child: Child,
    pub url: String,
    pub banner: String,
    pub dir: PathBuf,
    pub client: reqwest::Client,
}

impl Daemon {
    pub async fn launch(mut command: Command) -> Self {
        let dir = command.get_current_dir().unwrap().to_owned();
        let log = File::options().create(true).append(true).open(dir.join("log")).unwrap();
        let mut child = command
            .args(["--listen", "127.0.0.1:0"])
            .stdout(Stdio::piped())
            .stderr(log)
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let read_banner = move || {
            let mut banner = String::new();
            for line in lines {
                banner += &format!("{line}\n");
                if line.starts_with("Dashboard:") {
                    break;
                }
            }
            banner
        };
        let banner = tokio::task::spawn_blocking(read_banner).await.unwrap();
        let url = banner
            .lines()
            .find_map(|line| line.split_once("Dashboard:"))
            .map(|(_, url)| url.trim().trim_end_matches("/_rationd/"));
        let url = url
            .unwrap_or_else(|| {
                panic!("it did not start: {}", fs::read_to_string(dir.join("log")).unwrap())
            })
            .to_owned();
        Self {
            child,
            url,
            banner,
            dir,
            client: rationd::upstream::local_client(Duration::from_secs(120)).unwrap(),
        }
    }

    pub fn address(&self) -> &str {
        self.url.trim_start_matches("http://")
    }

    pub fn request(&self, method: &str, path: &str) -> reqwest::RequestBuilder {
        self.client.request(method.parse().unwrap(), format!("{}{path}", self.url))
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.get_with(path, &[]).await
    }

    pub async fn get_with(&self, path: &str, headers: &[(&str, &str)]) -> Reply {
        Reply::of(headers.iter().fold(self.request("GET", path), |request, (name, value)| {
            request.header(*name, *value)
        }))
        .await
    }

    pub async fn refresh(&self, path: &str) -> Reply {
        self.get_with(path, &[("cache-control", "no-cache")]).await
    }

    pub async fn purge(&self, what: Value) {
        let reply =
            Reply::of(self.request("POST", "/_rationd/api/purge").body(what.to_string())).await;
        assert_eq!(reply.status, 200, "{reply:?}");
    }

    pub fn spawn_get(&self, path: &str) -> tokio::task::JoinHandle<Reply> {
        tokio::spawn(Reply::of(self.request("GET", path)))
    }

    /// Sends these very bytes. Dropping the stream hangs up.
    pub async fn open(&self, text: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address()).await.unwrap();
        stream.write_all(text.as_bytes()).await.unwrap();
        stream
    }

    pub async fn open_get(&self, path: &str) -> TcpStream {
        self.open(&format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"))
            .await
    }

    pub async fn report(&self) -> Value {
        self.get("/_rationd/api/status").await.json()
    }

    /// The sum of the series whose line starts with `rationd_` and then `series`.
    pub async fn metric(&self, series: &str) -> f64 {
        let scrape = self.get("/metrics").await;
        let lines = scrape
            .text()
            .lines()
            .filter_map(|line| line.strip_prefix("rationd_")?.strip_prefix(series));
        let values: Vec<f64> =
            lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
        assert!(!values.is_empty(), "no series {series} in {}", scrape.text());
        values.iter().sum()
    }

    pub async fn until_metric(&self, series: &str, value: usize) {
        until(series, async || self.metric(series).await == value as f64).await;
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.join("log")).unwrap()
    }

    pub async fn until_logged(&self, words: &str) {
        until(words, async || self.log().contains(words)).await;
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// In bytes. `field` is `VmRSS:` for now, or `VmHWM:` for the peak.
    pub fn memory(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        value.split_whitespace().next().unwrap().parse::<u64>().unwrap() * 1024
    }

    pub fn signal(&self, signal: Signal) {
        kill(nix::unistd::Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub async fn stop(&mut self, signal: Signal) -> ExitStatus {
        if self.child.try_wait().unwrap().is_none() {
            self.signal(signal);
        }
        until("the daemon exits", async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = fs::read_to_string(self.dir.join("log")).unwrap_or_default();
            let ending = Vec::from_iter(log.lines().rev().take(10));
            ending.iter().rev().for_each(|line| eprintln!("{}: {line:.300}", self.url));
        }
        // libfaketime removes these only on a clean exit, and trips over them when the id is reused.
        for name in ["faketime_shm_", "sem.faketime_sem_"] {
            let _ = fs::remove_file(format!("/dev/shm/{name}{}", self.pid()));
        }
    }
}

/// All that arrives until the peer closes.
pub async fn drain(mut stream: TcpStream) -> String {
    let mut received = Vec::new();
    let _ = tokio::time::timeout(Duration::from_secs(60), stream.read_to_end(&mut received))
        .await
        .expect("the peer closes");
    String::from_utf8_lossy(&received).into_owned()
}

/// The upstream and the clock, without a daemon.
pub struct World {
    pub api: Simulator,
    pub api_url: String,
    pub clock: Clock,
    pub home: TempDir,
}

impl World {
    pub async fn at(time: &str) -> Self {
        let (clock, (listener, api_url)) = (Clock::default(), bind().await);
        let world = Self {
            api: Simulator::new(clock.clone()),
            api_url,
            clock,
            home: TempDir::new().unwrap(),
        };
        world.jump_to(time);
        world.api.add_account(TOKEN, Subscription::default());
        tokio::spawn(world.api.clone().serve(listener));
        world
    }

    pub fn jump_to(&self, time: &str) {
        self.freeze(new_york(time));
    }

    pub fn advance(&self, seconds: f64) {
        self.freeze(self.clock.now() + Duration::from_secs_f64(seconds));
    }

    pub fn freeze(&self, time: Moment) {
        self.clock.freeze_at(time);
        // Half a millisecond more keeps libfaketime's floating point from rounding down.
        self.write_clock(&format!("{}5", time.timestamp().strftime("%Y-%m-%d %H:%M:%S%.3f")));
    }

    /// For tests in which the daemon waits for a time to come.
    pub fn run_from(&self, time: &str) {
        self.clock.run_from(new_york(time));
        self.write_clock(&format!(
            "{:+.3}",
            (self.clock.now().0 - Clock::default().now().0) as f64 / 1000.0
        ));
    }

    fn write_clock(&self, setting: &str) {
        let draft = self.home.path().join("clock.new");
        fs::write(&draft, setting).unwrap();
        fs::rename(draft, self.home.path().join("clock")).unwrap();
    }

    /// The binary in `dir` with these settings, on this world's clock and upstream.
    pub fn command(&self, dir: &Path, settings: &str) -> Command {
        fs::create_dir_all(dir).unwrap();
        fs::write(dir.join("rationd.toml"), settings).unwrap();
        let mut command = rationd(dir);
        command
            .args(["--config", "rationd.toml", "--state-dir", "state"])
            .env("RATIOND_UPSTREAM__URL", &self.api_url);
        command
            .env("LD_PRELOAD", libfaketime())
            .env("FAKETIME_TIMESTAMP_FILE", self.home.path().join("clock"));
        command
            .env("FAKETIME_NO_CACHE", "1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
            .env("MARKETDATA_TOKEN", TOKEN);
        command
    }

    pub fn dir(&self) -> PathBuf {
        self.home.path().join("daemon")
    }

    pub async fn start(&self, settings: &str) -> Daemon {
        Daemon::launch(self.command(&self.dir(), settings)).await
    }

    pub fn stats(&self) -> Stats {
        self.api.stats(TOKEN)
    }

    pub async fn until_open(&self, calls: usize) {
        until("calls open upstream", async || self.stats().open == calls).await;
    }

    pub fn fail(&self, times: u32, fault: ScriptedFault) {
        self.api.script(ScriptRule { matching: "/v1/".to_owned(), times: Some(times), fault });
    }

    /// Starts a request whose upstream answer is made now, but is sent only by `send_withheld`.
    pub async fn start_slow_call(
        &self,
        daemon: &Daemon,
        target: &str,
    ) -> tokio::task::JoinHandle<Reply> {
        let waiting = self.api.withheld();
        self.fail(1, ScriptedFault::Withheld);
        let caller = daemon.spawn_get(target);
        until("the answer is made", async || self.api.withheld() > waiting).await;
        caller
    }

    pub fn fail_always(&self, matching: &str, fault: ScriptedFault) {
        self.api.script(ScriptRule { matching: matching.to_owned(), times: None, fault });
    }

    pub fn last_target(&self) -> String {
        self.api.log().iter().rfind(|call| call.target.starts_with("/v1/")).unwrap().target.clone()
    }

    /// Asks the daemon, and asserts that its answer is what a direct call would get now.
    pub async fn same_as_direct(&self, daemon: &Daemon, target: &str) -> Reply {
        let (reply, direct) = (daemon.get(target).await, self.api.oracle(TOKEN, target));
        assert_eq!(
            (reply.status, reply.header("content-type")),
            (direct.status, direct.content_type),
            "{target}"
        );
        assert_eq!(reply.text(), std::str::from_utf8(&direct.body).unwrap(), "{target}");
        reply
    }

    /// The cost of each of these, asked in turn and each the same as direct.
    pub async fn costs(&self, daemon: &Daemon, targets: &[impl AsRef<str>]) -> Vec<i64> {
        let mut costs = Vec::new();
        for target in targets {
            let before = self.stats().billed;
            costs.push(self.same_as_direct(daemon, target.as_ref()).await.cost());
            assert_eq!(costs.last(), Some(&(self.stats().billed - before)), "{}", target.as_ref());
        }
        costs
    }
}

pub async fn start_at(time: &str, settings: &str) -> (World, Daemon) {
    let world = World::at(time).await;
    let daemon = world.start(settings).await;
    (world, daemon)
}

/// On a Tuesday morning, with the market open.
pub async fn start(settings: &str) -> (World, Daemon) {
    start_at(TUESDAY, settings).await
}
