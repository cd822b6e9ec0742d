//! A real Redis, and replicas that have found each other through it.

use std::process::{Child, Command};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use futures_util::future::join_all;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::rig::*;

const LOG: &str = "redis.log";

pub struct Redis {
    child: Child,
    pub port: u16,
    options: Vec<String>,
    pub dir: TempDir,
}

impl Redis {
    /// `PORT` in an option stands for its port.
    pub async fn start(dir: TempDir, options: &[&str]) -> Self {
        // Below the range that the system hands out, so that the port is still free after a stop.
        static NEXT_PORT: LazyLock<AtomicU16> =
            LazyLock::new(|| fastrand::u16(15_000..30_000).into());
        for _ in 0..20 {
            let port = NEXT_PORT.fetch_add(1, Relaxed);
            let options: Vec<_> =
                options.iter().map(|option| option.replace("PORT", &port.to_string())).collect();
            if let Some(child) = Self::spawn(&dir, &options).await {
                return Self { child, port, options, dir };
            }
        }
        panic!("Redis does not start: {}", std::fs::read_to_string(dir.path().join(LOG)).unwrap());
    }

    pub async fn plain() -> Self {
        Self::start(TempDir::new().unwrap(), &["--port", "PORT"]).await
    }

    /// `None` if it gave up. Its log is asked, since whatever took its port would also answer there.
    async fn spawn(dir: &TempDir, options: &[String]) -> Option<Child> {
        let (mut command, log) = (Command::new("redis-server"), dir.path().join(LOG));
        command
            .args(["--bind", "127.0.0.1", "--save", ""])
            .args(options)
            .current_dir(dir)
            .stdout(std::fs::File::create(&log).unwrap());
        let mut child =
            command.spawn().expect("these tests need Redis: apt-get install redis-server");
        until("Redis listens or gives up", async || {
            std::fs::read_to_string(&log).unwrap().contains("Ready to accept")
                || child.try_wait().unwrap().is_some()
        })
        .await;
        child.try_wait().unwrap().is_none().then_some(child)
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    pub fn stop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// It comes back empty.
    pub async fn restart(&mut self) {
        self.stop();
        self.child = Self::spawn(&self.dir, &self.options).await.unwrap();
    }

    pub fn setting(&self) -> String {
        format!("cluster.url = 'redis://127.0.0.1:{}'\n", self.port)
    }

    /// Returns once the replicas that wait for another's fetch have asked after it many times.
    pub async fn until_polled(&self) {
        let before = self.reads().await;
        until("replicas wait", async || self.reads().await > before + 200).await;
    }

    /// How often an item has been looked for.
    pub async fn reads(&self) -> usize {
        let stats: String = self.query(&["INFO", "commandstats"]).await;
        let calls = stats.lines().find_map(|line| line.strip_prefix("cmdstat_hkeys:calls="));
        calls.map_or(0, |calls| calls.split(',').next().unwrap().parse().unwrap())
    }

    pub async fn query<T: redis::FromRedisValue>(&self, words: &[&str]) -> T {
        let client = redis::Client::open(("127.0.0.1", self.port)).unwrap();
        redis::cmd(words[0])
            .arg(&words[1..])
            .query_async(&mut client.get_multiplexed_async_connection().await.unwrap())
            .await
            .unwrap()
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.stop();
    }
}

pub async fn replicas(world: &World, count: usize, settings: &str) -> Vec<Daemon> {
    let replicas = join_all((0..count).map(|n| {
        Daemon::launch(world.command(&world.home.path().join(format!("replica{n}")), settings))
    }))
    .await;
    let limit = settings.lines().find_map(|line| line.strip_prefix("upstream.max_concurrent = "));
    until_settled(&replicas, limit.map_or(50, |limit| limit.parse().unwrap())).await;
    replicas
}

pub async fn until_settled(replicas: &[Daemon], permits: usize) {
    until("the replicas have divided the permits", async || {
        let reports = join_all(replicas.iter().map(Daemon::report)).await;
        let shares = reports
            .iter()
            .map(|report| report["accounts"][0]["permits"].as_u64().unwrap() as usize)
            .collect::<Vec<_>>();
        let all_agree = reports.iter().all(|report| {
            report["cluster"] == serde_json::json!({"connected": true, "members": replicas.len()})
        });
        all_agree
            && shares.iter().sum::<usize>() == permits
            && shares.iter().all(|share| *share >= permits / replicas.len())
    })
    .await;
}
