//! Posts exactly one result for a tool call, even if requests or responses are lost.

use std::time::Duration;

use agents_api::{Backoff, Client, Error, ToolCall, ToolOutput};
use tokio_util::sync::CancellationToken;

use super::request_timeout::RequestTimeout;

/// The maximum number of rejections of one result with a status that does not indicate invalid content.
const MAX_REJECTION_COUNT: u32 = 3;

/// Whether the API received a tool call's result.
#[derive(Clone, Debug)]
pub enum Delivery {
    /// The API accepted the result.
    Posted,
    /// The API rejected the result, and accepted an error result that reports the rejection.
    Replaced,
    /// The session no longer accepted a result for the call, for example after an interrupt.
    Closed,
    /// The run ended before the API accepted the result.
    Abandoned,
    /// The API rejected the credential, or both the result and its replacement.
    Refused(Error),
}

impl Delivery {
    pub(super) fn as_str(&self) -> &'static str {
        match self {
            Self::Posted => "posted",
            Self::Replaced => "replaced",
            Self::Closed => "closed",
            Self::Abandoned => "abandoned",
            Self::Refused(_) => "refused",
        }
    }
}

pub(super) struct ResultSender<'a> {
    client: &'a Client,
    session_id: &'a str,
    call: &'a ToolCall,
    /// Cancelled once the session no longer accepts a result for `call`.
    call_closed: &'a CancellationToken,
    backoff: Backoff,
    request_timeout: RequestTimeout,
}

impl<'a> ResultSender<'a> {
    pub fn new(
        client: &'a Client,
        session_id: &'a str,
        call: &'a ToolCall,
        call_closed: &'a CancellationToken,
    ) -> Self {
        let backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
        Self { client, session_id, call, call_closed, backoff, request_timeout: RequestTimeout::INITIAL }
    }

    /// Retries transient failures without limit, so the caller must drop the future to give up.
    pub async fn deliver_result(mut self, output: &ToolOutput) -> Delivery {
        let rejection = match self.post_output(output).await {
            Ok(delivery) => return delivery,
            Err(error) if error.status() == Some(401) => return Delivery::Refused(error),
            Err(error) => error,
        };
        // The call stays open after a rejection, so it still needs a result.
        let replacement =
            ToolOutput::error(format!("The tool ran, but its result could not be delivered: {rejection}"));
        match self.post_output(&replacement).await {
            Ok(Delivery::Posted) => Delivery::Replaced,
            Ok(delivery) => delivery,
            Err(error) => Delivery::Refused(error),
        }
    }

    /// Returns `Posted` or `Closed`, or the error with which the API permanently rejected `output`.
    async fn post_output(&mut self, output: &ToolOutput) -> Result<Delivery, Error> {
        let mut rejection_count = 0;
        while !self.call_closed.is_cancelled() {
            let client = self.client.with_timeout(self.request_timeout.get());
            let Err(error) = client.send_tool_result(self.session_id, self.call, output).await else {
                return Ok(Delivery::Posted);
            };
            tracing::warn!(%error, call_id = self.call.id, "cannot post a result");
            if error.status() == Some(401) {
                return Err(error);
            }
            self.back_off_after(&error).await;
            if error.may_have_been_processed() && self.history_has_result().await {
                return Ok(Delivery::Posted);
            }
            if error.is_transient() {
                continue;
            }
            // The API also responds with 400 or 409 to a result for a call that it has closed.
            if self.history_has_result().await {
                return Ok(Delivery::Closed);
            }
            rejection_count += 1;
            if matches!(error.status(), Some(400 | 413)) || rejection_count == MAX_REJECTION_COUNT {
                return Err(error);
            }
        }
        Ok(Delivery::Closed)
    }

    /// Retries transient failures, because posting again without this answer could duplicate the result. A permanent
    /// failure counts as `false`.
    async fn history_has_result(&mut self) -> bool {
        loop {
            let client = self.client.with_timeout(self.request_timeout.get());
            match client.has_tool_result(self.session_id, &self.call.id).await {
                Err(error) if error.is_transient() => self.back_off_after(&error).await,
                response => return response.unwrap_or(false),
            }
        }
    }

    async fn back_off_after(&mut self, error: &Error) {
        self.request_timeout.record_error(error);
        tokio::time::sleep(self.backoff.next_delay_after(error)).await;
    }
}
