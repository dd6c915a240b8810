//! Keeps file I/O and hashing off the runtime's thread, which sends the heartbeats and updates the liveness file.

use std::io;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures::future::BoxFuture;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tracing::Instrument;

/// Runs `operation` on tokio's blocking pool.
pub async fn run_blocking<T: Send + 'static>(
    operation: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    spawn_blocking(operation).await?
}

/// Awaits `future`, running each of its polls on tokio's blocking pool, so it may block between its `await` points.
///
/// Unlike `Handle::block_on`, this occupies no thread while `future` waits, and can be cancelled: dropping the returned
/// future drops `future` as soon as its current poll has returned.
pub fn poll_on_blocking_pool<T: Send + 'static, F>(future: F) -> impl Future<Output = T> + use<T, F>
where
    F: Future<Output = T> + Send + 'static,
{
    // Erasing the type avoids a copy of tokio's task code for each caller.
    poll_boxed_future(Box::pin(future.in_current_span()))
}

async fn poll_boxed_future<T: Send + 'static>(mut future: BoxFuture<'static, T>) -> T {
    let wake_signal = Arc::new(WakeSignal(Notify::new()));
    loop {
        let waker = Waker::from(wake_signal.clone());
        match spawn_blocking(move || (future.as_mut().poll(&mut Context::from_waker(&waker)), future)).await {
            Ok((Poll::Ready(output), _)) => return output,
            Ok((Poll::Pending, pending_future)) => future = pending_future,
            Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
            // The runtime is shutting down, and is about to drop this task.
            Err(_) => return std::future::pending().await,
        }
        wake_signal.0.notified().await;
    }
}

struct WakeSignal(Notify);

impl Wake for WakeSignal {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use tokio::sync::oneshot;
    use tokio::time::{sleep, timeout};

    use super::*;

    #[tokio::test]
    async fn runtime_makes_progress_while_the_future_blocks() {
        let (sender, receiver) = mpsc::channel();
        let blocking_future = async move {
            sleep(Duration::from_millis(1)).await;
            receiver.recv_timeout(Duration::from_secs(10))
        };
        let send_later = async {
            sleep(Duration::from_millis(50)).await;
            sender.send(7).unwrap();
        };
        assert_eq!(tokio::join!(poll_on_blocking_pool(blocking_future), send_later).0, Ok(7));
    }

    #[tokio::test(start_paused = true)]
    async fn cancellation_drops_the_future() {
        let (sender, receiver) = oneshot::channel::<()>();
        let future = poll_on_blocking_pool(async move {
            sleep(Duration::from_secs(2)).await;
            sender.send(())
        });
        assert!(timeout(Duration::from_secs(1), future).await.is_err());
        assert!(receiver.await.is_err());
    }
}
