//! The [`RemoteStore`] that sends its requests to the API.

use std::time::Duration;

use agents_api::{Client, Error, Memory, MemoryView, Page, Result, retry_while};
use futures::FutureExt;
use tokio::time::timeout;

use super::remote::RemoteStore;
use super::version::MemoryVersion;

/// The timeouts of the attempts that can be retried, so that one hung request does not use all of a shutdown's time.
/// The attempt after these has only the client's own timeout.
const ATTEMPT_TIMEOUTS: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(20)];
/// A request that would have to wait longer than this fails instead.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct ApiStore {
    pub client: Client,
    pub store_id: String,
}

impl RemoteStore for ApiStore {
    async fn list_page(&self, view: MemoryView, cursor: Option<&str>) -> Result<Page<Memory>> {
        retry_transient(|| self.client.list_memories(&self.store_id, view, None, cursor)).await
    }

    async fn get_memory(&self, memory_id: &str) -> Result<Memory> {
        retry_transient(|| self.client.get_memory(&self.store_id, memory_id)).await
    }

    async fn create_memory(&self, api_path: &str, text: &str) -> Result<Memory> {
        retry_transient(|| self.client.create_memory(&self.store_id, api_path, text)).await
    }

    async fn update_memory(&self, base: &MemoryVersion, text: &str) -> Result<Memory> {
        retry_transient(|| self.client.update_memory(&self.store_id, &base.memory_id, text, &base.hash.0)).await
    }

    async fn delete_memory(&self, base: &MemoryVersion) -> Result<()> {
        retry_transient(|| self.client.delete_memory(&self.store_id, &base.memory_id, &base.hash.0)).await
    }
}

/// Retries a transient failure at most twice, after short delays. A longer outage is left to the caller, which
/// releases the store's lock before it waits.
async fn retry_transient<T, F>(mut send_request: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut attempt_timeouts = ATTEMPT_TIMEOUTS.into_iter();
    let attempt = || {
        let attempt_timeout = attempt_timeouts.next().unwrap_or(Duration::MAX);
        timeout(attempt_timeout, send_request()).map(|result| result.unwrap_or(Err(Error::Timeout)))
    };
    let mut failure_count = 0;
    retry_while(attempt, |_, delay| {
        failure_count += 1;
        failure_count <= ATTEMPT_TIMEOUTS.len() && delay <= MAX_RETRY_DELAY
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use agents_api::ApiError;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn retries_twice_and_only_transient_errors_with_a_short_delay() {
        let rate_limited = ApiError { status: 429, retry_after: Some(Duration::from_secs(2)), ..ApiError::default() };
        for (error, expected_attempt_count) in
            [(Error::from_body(503, ""), 3), (Error::from_body(403, ""), 1), (rate_limited.into(), 1)]
        {
            let mut attempt_count = 0;
            let result = retry_transient(|| {
                attempt_count += 1;
                std::future::ready(Err::<(), _>(error.clone()))
            });
            assert_eq!(result.await.unwrap_err().status(), error.status());
            assert_eq!(attempt_count, expected_attempt_count, "{error}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_last_attempt_has_no_timeout() {
        let started_at = Instant::now();
        let result = retry_transient(|| sleep(Duration::from_secs(100)).map(Ok)).await;
        assert_matches!(result, Ok(()));
        assert_eq!(started_at.elapsed().as_secs(), 10 + 20 + 100);
    }
}
