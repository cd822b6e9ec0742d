//! A thread for one kind of disk work. A disk that hangs then holds this thread, and not the pool
//! that assembles answers.

use std::sync::mpsc;
use std::time::Duration;

use tokio::sync::oneshot;

const STALL_CHECK: Duration = Duration::from_millis(100);

type DiskJob = Box<dyn FnOnce() + Send>;

pub struct DiskWorker(mpsc::Sender<DiskJob>);

impl DiskWorker {
    pub fn spawn(name: &str) -> Self {
        let (jobs, queued) = mpsc::channel::<DiskJob>();
        let work = move || queued.into_iter().for_each(|job| job());
        if let Err(error) = std::thread::Builder::new().name(name.into()).spawn(work) {
            tracing::warn!("the store's {name} thread cannot start: {error}");
        }
        Self(jobs)
    }

    /// Waits for the job however long the queue is, unless the disk stops making progress.
    pub async fn run<T: Send + 'static>(
        &self,
        is_stalled: impl Fn() -> bool,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        if is_stalled() {
            return None;
        }
        let (done, mut result) = oneshot::channel();
        let unless_given_up = move || {
            if !done.is_closed() {
                let _ = done.send(job());
            }
        };
        self.0.send(Box::new(unless_given_up)).ok()?;
        loop {
            match tokio::time::timeout(STALL_CHECK, &mut result).await {
                Ok(result) => return result.ok(),
                Err(_) if is_stalled() => return None,
                Err(_) => {}
            }
        }
    }
}
