//! Sends a Kubernetes request with a timeout.

use std::time::Duration;

use crate::error::{Failure, Request, RequestError};

/// Shorter than the leader's Lease, so that kube never retries a write into a successor's term.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);

impl Request {
    /// Awaits `response`, the kube call that this request describes, for at most 8 s.
    pub async fn send<T>(self, response: impl Future<Output = kube::Result<T>>) -> Result<T, RequestError> {
        match tokio::time::timeout(REQUEST_TIMEOUT, response).await {
            Ok(result) => result.map_err(|error| self.into_error(error.into())),
            Err(_) => Err(self.into_error(Failure::Timeout(REQUEST_TIMEOUT))),
        }
    }
}
