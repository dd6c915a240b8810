//! Confines a panic to the object whose task panicked. The panic hook has already logged its message and location.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures::FutureExt;

/// Limits the rate of a panic that repeats.
pub const RESTART_DELAY: Duration = Duration::from_secs(5);

/// Returns `None` if `task` panics.
pub async fn catch_panic<T>(task_name: &str, task: impl Future<Output = T>) -> Option<T> {
    // A restarted task rebuilds its state from the caches, so it cannot observe a half-finished update of its own.
    let result = AssertUnwindSafe(task).catch_unwind().await;
    result.inspect_err(|_| tracing::error!(task = task_name, "a task panicked; it restarts in {RESTART_DELAY:?}")).ok()
}

/// Runs the future that `start_task` returns, and starts another after each panic.
pub async fn restart_on_panic<F: Future>(task_name: &str, mut start_task: impl FnMut() -> F) -> F::Output {
    loop {
        if let Some(output) = catch_panic(task_name, start_task()).await {
            return output;
        }
        tokio::time::sleep(RESTART_DELAY).await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_that_panics_is_restarted_after_a_delay() {
        let (started_at, mut attempts) = (Instant::now(), 1..);
        let last_attempt = restart_on_panic("test", || {
            let attempt = attempts.next().unwrap();
            async move { if attempt < 3 { panic!("attempt {attempt} fails") } else { attempt } }
        });
        assert_eq!((last_attempt.await, started_at.elapsed()), (3, 2 * RESTART_DELAY));
    }
}
