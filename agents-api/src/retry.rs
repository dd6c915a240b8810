//! Retry loops for API requests.

use std::time::Duration;

use backon::Retryable;
use tokio::time::{Instant, timeout_at};

use crate::backoff::{Backoff, apply_retry_after};
use crate::error::{Error, Result};

/// An error type that may wrap a failed API request.
pub trait AsRequestError {
    /// Returns the request's error, or `None` if the failure has another cause.
    fn as_request_error(&self) -> Option<&Error>;
}

impl AsRequestError for Error {
    fn as_request_error(&self) -> Option<&Error> {
        Some(self)
    }
}

/// Repeats `attempt` while it fails with a [transient](Error::is_transient) request error and `should_retry` returns
/// `true`. Returns the result of the last attempt.
///
/// `should_retry` receives the error and the delay before the next attempt. The delay comes from
/// [`Backoff::default`], or from the error's `Retry-After` if that is longer.
pub async fn retry_while<T, E, F>(
    attempt: impl FnMut() -> F,
    mut should_retry: impl FnMut(&Error, Duration) -> bool,
) -> Result<T, E>
where
    E: AsRequestError,
    F: Future<Output = Result<T, E>>,
{
    let mut backoff = Backoff::default();
    attempt
        .retry(std::iter::repeat_with(move || backoff.next_delay()))
        .when(|error| error.as_request_error().is_some_and(Error::is_transient))
        .adjust(|error, delay| {
            let error = error.as_request_error()?;
            let delay = apply_retry_after(delay?, error);
            should_retry(error, delay).then_some(delay)
        })
        .await
}

/// Repeats `attempt` while it fails with a [transient](Error::is_transient) error, and returns no later than
/// `deadline` with the last error. An attempt that is still running at `deadline` is dropped and reported as
/// [`Error::Timeout`].
pub async fn retry_until<T, F>(deadline: Instant, mut attempt: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let attempt_with_deadline = move || {
        let request = timeout_at(deadline, attempt());
        async { request.await.unwrap_or(Err(Error::Timeout)) }
    };
    retry_while(attempt_with_deadline, |error, delay| {
        let is_before_deadline = Instant::now() + delay < deadline;
        if is_before_deadline {
            tracing::debug!(%error, ?delay, "retrying a failed API request");
        }
        is_before_deadline
    })
    .await
}
