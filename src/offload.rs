//! Keeps heavy work off the I/O thread, so that hits do not wait behind it.

use tokio::task::JoinHandle;

/// Work on fewer bytes than this costs less than handing it over.
pub const HEAVY: usize = 64 * 1024;

pub async fn off_thread_if_heavy<T: Send + 'static>(
    bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if bytes < HEAVY {
        return work();
    }
    off_thread(work).await
}

pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Ends once the runtime has looked for new requests. A task's own `yield_now` does not ensure that:
/// it ends at any wake-up, and the other end of a fast transfer sends those all the time.
pub fn others_turn() -> JoinHandle<()> {
    tokio::spawn(tokio::task::yield_now())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_request_is_noticed_during_the_turn_however_often_the_giver_is_woken() {
        let (mut caller, socket) = std::os::unix::net::UnixStream::pair().unwrap();
        socket.set_nonblocking(true).unwrap();
        let socket = tokio::net::UnixStream::from_std(socket).unwrap();
        let transfer = tokio::spawn(async move {
            caller.write_all(b"GET").unwrap();
            let mut turn = std::pin::pin!(others_turn());
            let woken_all_the_time = std::future::poll_fn(|context| {
                context.waker().wake_by_ref();
                turn.poll_unpin(context)
            });
            let _ = woken_all_the_time.await;
            socket.try_read(&mut [0; 8])
        });
        assert_eq!(transfer.await.unwrap().unwrap(), 3);
    }
}
