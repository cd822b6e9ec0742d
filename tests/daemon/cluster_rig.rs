//! A real Redis, and replicas that have found each other through it.

use std::process::{Child, Command, Stdio};

use futures_util::future::join_all;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::rig::*;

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
        let port = std::iter::repeat_with(|| fastrand::u16(15_000..30_000))
            .find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok())
            .unwrap();
        let options: Vec<_> =
            options.iter().map(|option| option.replace("PORT", &port.to_string())).collect();
        Self { child: Self::spawn(&dir, port, &options).await, port, options, dir }
    }

    pub async fn plain() -> Self {
        Self::start(TempDir::new().unwrap(), &["--port", "PORT"]).await
    }

    async fn spawn(dir: &TempDir, port: u16, options: &[String]) -> Child {
        let mut command = Command::new("redis-server");
        command
            .args(["--bind", "127.0.0.1", "--save", ""])
            .args(options)
            .current_dir(dir)
            .stdout(Stdio::null());
        let child = command.spawn().expect("these tests need Redis: apt-get install redis-server");
        until("Redis listens", async || {
            tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;
        child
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
        self.child = Self::spawn(&self.dir, self.port, &self.options).await;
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
        let calls = stats.lines().find_map(|line| line.strip_prefix("cmdstat_getrange:calls="));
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
