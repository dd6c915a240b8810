//! Retries downloads during an API outage.
//!
//! [`agents_api::retry_until`] puts a deadline on the whole operation, which would abort a large download that is
//! making progress. A [`RetryBudget`] starts its timer at the first failure instead. Several downloads share one
//! budget, so their count does not multiply the wait.

use std::sync::OnceLock;
use std::time::Duration;

use agents_api::{AsRequestError, Error, retry_while};
use tokio::time::Instant;

/// The time for which a group of downloads may be retried, counted from the group's first failure.
pub(crate) struct RetryBudget {
    timeout: Duration,
    first_failure_at: OnceLock<Instant>,
}

impl RetryBudget {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, first_failure_at: OnceLock::new() }
    }

    /// Repeats `operation` while it fails with a transient API error and the budget lasts.
    ///
    /// An operation that starts after the budget is exhausted is still retried once, unless the API's `Retry-After`
    /// is longer than the whole budget.
    pub async fn retry<T, E, F>(&self, operation: impl FnMut() -> F) -> Result<T, E>
    where
        E: AsRequestError,
        F: Future<Output = Result<T, E>>,
    {
        let mut failure_count = 0;
        let should_retry = |error: &Error, delay: Duration| {
            failure_count += 1;
            let elapsed = self.first_failure_at.get_or_init(Instant::now).elapsed();
            let required_time = if failure_count == 1 { delay } else { elapsed + delay };
            let is_within_budget = required_time <= self.timeout;
            if is_within_budget {
                tracing::warn!(%error, ?delay, "download failed; retrying");
            }
            is_within_budget
        };
        retry_while(operation, should_retry).await
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(20);

    /// Runs an operation that always fails with `error`, and returns how often it was attempted.
    async fn count_attempts(budget: &RetryBudget, error: Error) -> u32 {
        let mut attempt_count = 0;
        let operation = || {
            attempt_count += 1;
            std::future::ready(Err::<(), _>(error.clone()))
        };
        assert_matches!(budget.retry(operation).await, Err(_));
        attempt_count
    }

    #[tokio::test(start_paused = true)]
    async fn operations_share_one_timeout_that_starts_at_the_first_failure() {
        let budget = RetryBudget::new(TIMEOUT);
        tokio::time::advance(TIMEOUT * 2).await;
        let started_at = Instant::now();
        assert!(count_attempts(&budget, Error::Timeout).await > 2);
        assert!(started_at.elapsed() <= TIMEOUT + Duration::from_millis(1));

        tokio::time::advance(TIMEOUT).await;
        assert_eq!(count_attempts(&budget, Error::Timeout).await, 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_permanent_error_is_not_retried() {
        assert_eq!(count_attempts(&RetryBudget::new(TIMEOUT), Error::from_body(404, "")).await, 1);
    }
}
