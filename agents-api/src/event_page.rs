//! Reads pages of events within a memory budget, however many sessions are read concurrently.

use std::sync::Arc;
use std::time::Duration;

use reqwest::Response;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::body::{MAX_BODY_BYTES, check_content_length, get_request_id, parse_json};
use crate::content_filter::ContentFilter;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::page::Page;

/// The total size of the large pages that are buffered at one time. It must be at least [`MAX_BODY_BYTES`].
const BUDGET_BYTES: usize = 64 << 20;
/// Up to this size, not counting the events' content, a page is buffered without a reservation.
const MAX_UNRESERVED_BYTES: usize = 256 << 10;

/// Clones share one budget.
#[derive(Clone, Debug)]
pub(crate) struct EventPageReader {
    budget: Arc<Semaphore>,
}

impl Default for EventPageReader {
    fn default() -> Self {
        Self { budget: Arc::new(Semaphore::new(BUDGET_BYTES)) }
    }
}

impl EventPageReader {
    /// Calls `send_request` and parses its response. If the budget is exhausted, it drops the response, waits up to
    /// `wait_timeout` for a reservation, and calls `send_request` again. Waiting with the response open would exhaust
    /// the HTTP/2 flow control window, and so stall every other request on the connection.
    pub async fn fetch_page<F>(&self, wait_timeout: Duration, send_request: impl Fn() -> F) -> Result<Page<Event>>
    where
        F: Future<Output = Result<Response>>,
    {
        let mut reservation = None;
        'request: loop {
            let mut response = send_request().await?;
            let reserved_bytes = check_content_length(&response, MAX_BODY_BYTES)?.unwrap_or(MAX_BODY_BYTES) as u32;
            let mut filter = ContentFilter::default();
            // A small page is parsed as it is, which is faster than filtering it first.
            let mut unfiltered_bytes = Vec::new();
            let mut received_bytes = 0;
            while let Some(chunk) = response.chunk().await? {
                received_bytes += chunk.len();
                if received_bytes > MAX_BODY_BYTES {
                    return Err(Error::ResponseTooLarge(MAX_BODY_BYTES));
                }
                if received_bytes <= MAX_UNRESERVED_BYTES {
                    unfiltered_bytes.extend_from_slice(&chunk);
                    continue;
                }
                filter.push(&std::mem::take(&mut unfiltered_bytes));
                filter.push(&chunk);
                if filter.output.len() <= MAX_UNRESERVED_BYTES || reservation.is_some() {
                    continue;
                }
                reservation = self.budget.try_acquire_many(reserved_bytes).ok();
                if reservation.is_none() {
                    drop((response, filter, chunk));
                    let permit = timeout(wait_timeout, self.budget.acquire_many(reserved_bytes)).await;
                    reservation = Some(permit.map_err(|_| Error::Timeout)?.expect("the semaphore is never closed"));
                    continue 'request;
                }
            }
            let json = if received_bytes <= MAX_UNRESERVED_BYTES { &unfiltered_bytes } else { &filter.output };
            return parse_json(json, || get_request_id(&response));
        }
    }
}
