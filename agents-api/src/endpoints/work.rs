//! An environment's work queue: poll, ack, heartbeat, stop, stats and list.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use reqwest::header::CONTENT_LENGTH;
use reqwest::{Method, RequestBuilder};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::client::Client;
use crate::error::{Error, Result};
use crate::page::Page;
use crate::serde_helpers::{empty_as_none, invalid_as_default, null_as_default};

/// A work item. The server reuses its id each time that its session is queued again.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Work {
    /// The id of the work item.
    #[serde(deserialize_with = "null_as_default")]
    pub id: String,
    /// The environment whose queue contains the work item.
    #[serde(deserialize_with = "null_as_default")]
    pub environment_id: String,
    /// The state at the time of the response.
    #[serde(deserialize_with = "invalid_as_default")]
    pub state: WorkState,
    /// What the worker is asked to serve.
    #[serde(deserialize_with = "invalid_as_default")]
    pub data: WorkData,
    /// The work secret. Only a poll returns it, and not in every environment. See [`parse_sessions_token`].
    pub secret: Option<SecretString>,
    /// When the work item was created.
    #[serde(deserialize_with = "invalid_as_default")]
    pub created_at: Option<Timestamp>,
    /// When a worker acked the work item.
    #[serde(deserialize_with = "invalid_as_default")]
    pub acknowledged_at: Option<Timestamp>,
    /// When the server last accepted a heartbeat.
    #[serde(deserialize_with = "invalid_as_default")]
    pub latest_heartbeat_at: Option<Timestamp>,
    /// The body of the poll response, including the secret and any unknown fields.
    #[serde(skip)]
    pub raw_json: SecretString,
}

impl Work {
    /// The session to serve, or `None` for another type of work, such as a health check.
    pub fn session_id(&self) -> Option<&str> {
        match &self.data {
            WorkData::Session { id } => Some(id),
            WorkData::Other => None,
        }
    }
}

/// The payload of a work item.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum WorkData {
    /// A session whose tool calls need a worker.
    Session {
        /// The id of the session.
        id: String,
    },
    /// Any other type of work.
    #[default]
    #[serde(other)]
    Other,
}

/// The lifecycle state of a work item.
#[derive(Clone, Copy, Debug, Default, Deserialize, Hash, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub enum WorkState {
    /// Not yet acked.
    Queued,
    /// Acked, with no heartbeat since.
    Starting,
    /// A worker has sent a heartbeat.
    Active,
    /// A graceful stop was requested, and the worker has not confirmed it.
    Stopping,
    /// No worker serves the work item.
    Stopped,
    /// A missing or unrecognized state.
    #[default]
    #[serde(other)]
    Unknown,
}

/// The server's state of a lease: a heartbeat response, or the `current_state` of a 412 response.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
pub struct Heartbeat {
    /// Whether the heartbeat extended the lease.
    pub lease_extended: bool,
    /// The state of the work item.
    #[serde(default, deserialize_with = "invalid_as_default")]
    pub state: WorkState,
    /// An opaque value that the next heartbeat must echo exactly. `None` if no heartbeat was ever recorded.
    #[serde(default, deserialize_with = "empty_as_none")]
    pub last_heartbeat: Option<String>,
    /// The TTL of the lease, or zero if the response had none.
    #[serde(default, deserialize_with = "null_as_default")]
    pub ttl_seconds: f64,
}

impl Heartbeat {
    /// Extracts `details.current_state` from a 412 response.
    pub fn from_precondition_error(error: &Error) -> Option<Self> {
        Self::deserialize(&error.as_api_error()?.details["current_state"]).ok()
    }
}

/// Statistics of an environment's work queue.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
pub struct QueueStats {
    /// The number of work items that no poll has returned.
    pub depth: u64,
    /// The number of work items that were polled and not acked.
    #[serde(default, deserialize_with = "null_as_default")]
    pub pending: u64,
    /// When the oldest queued work item was queued.
    #[serde(default, deserialize_with = "invalid_as_default")]
    pub oldest_queued_at: Option<Timestamp>,
    /// The number of workers that polled recently, if the server reports it.
    pub workers_polling: Option<u64>,
}

/// The parameters of [`Client::poll_work`].
#[derive(Clone, Debug, Default)]
pub struct PollOptions {
    /// How long the server may wait for a work item, up to [`PollOptions::MAX_BLOCK`]. Zero by default.
    pub block: Duration,
    /// Makes the server redeliver work items that were polled longer ago than this and never acked.
    pub reclaim_older_than: Option<Duration>,
    /// Sent as the `anthropic-worker-id` header.
    pub worker_id: Option<String>,
}

impl PollOptions {
    /// The longest [`PollOptions::block`] that the API accepts.
    pub const MAX_BLOCK: Duration = Duration::from_millis(999);
}

/// How [`Client::stop_work`] stops a work item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopMode {
    /// Asks the worker to stop, through the response to its next heartbeat.
    Graceful,
    /// Stops the work item immediately.
    Force,
}

/// Extracts the sessions token from a work secret. Returns `None` if `secret` cannot be decoded or has no token.
pub fn parse_sessions_token(secret: &SecretString) -> Option<SecretString> {
    #[derive(Deserialize)]
    struct Payload {
        sessions_token: SecretString,
    }
    let encoded = secret.expose_secret().trim_start_matches('\u{feff}').trim();
    let json = URL_SAFE_NO_PAD.decode(encoded.trim_end_matches('=')).ok()?;
    let token = serde_json::from_slice::<Payload>(&json).ok()?.sessions_token;
    (!token.expose_secret().is_empty()).then_some(token)
}

impl Client {
    /// Returns the next work item, if there is one. It stays in the queue until it is acked.
    pub async fn poll_work(&self, environment_id: &str, options: &PollOptions) -> Result<Option<Work>> {
        let block_ms = options.block.min(PollOptions::MAX_BLOCK).as_millis() as u64;
        let reclaim_older_than_ms = options.reclaim_older_than.map(|age| age.as_millis() as u64);
        let mut request = self.build_request(Method::GET, &["environments", environment_id, "work", "poll"])?.query(&[
            ("block_ms", (block_ms > 0).then_some(block_ms)),
            ("reclaim_older_than_ms", reclaim_older_than_ms),
        ]);
        if let Some(worker_id) = &options.worker_id {
            request = request.header("anthropic-worker-id", worker_id);
        }
        let body = self.fetch_body(request).await?;
        if body.bytes.trim_ascii().is_empty() {
            return Ok(None);
        }
        let work = body.parse_json::<Option<Work>>()?.filter(|work| !work.id.is_empty());
        Ok(work.map(|work| Work { raw_json: String::from_utf8_lossy_owned(body.bytes).into(), ..work }))
    }

    /// Removes the work item from the queue permanently. After a 409, send a heartbeat to find out who holds the lease.
    pub async fn ack_work(&self, environment_id: &str, work_id: &str) -> Result<()> {
        let request = self.build_work_request(environment_id, work_id, "ack")?;
        self.fetch_json::<Work>(request.header(CONTENT_LENGTH, 0)).await.map(drop)
    }

    /// Extends the lease if the server's `last_heartbeat` equals `expected_last_heartbeat`, and fails with a 412
    /// otherwise. [`Lease`](crate::Lease) interprets the result.
    pub async fn send_heartbeat(
        &self,
        environment_id: &str,
        work_id: &str,
        expected_last_heartbeat: &str,
    ) -> Result<Heartbeat> {
        let request = self
            .build_work_request(environment_id, work_id, "heartbeat")?
            .header(CONTENT_LENGTH, 0)
            .query(&[("expected_last_heartbeat", expected_last_heartbeat)]);
        self.fetch_json(request).await
    }

    /// Stops the work item. A 409, which means that it is already stopped, counts as success.
    pub async fn stop_work(&self, environment_id: &str, work_id: &str, mode: StopMode) -> Result<()> {
        let request = self.build_work_request(environment_id, work_id, "stop")?;
        match self.fetch_body(request.json(&serde_json::json!({ "force": mode == StopMode::Force }))).await {
            Ok(body) if body.bytes.is_empty() => Ok(()),
            Ok(body) => body.parse_json::<Work>().map(drop),
            Err(error) if error.status() == Some(409) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Returns the statistics of the environment's work queue.
    pub async fn get_queue_stats(&self, environment_id: &str) -> Result<QueueStats> {
        let path = ["environments", environment_id, "work", "stats"];
        self.fetch_json(self.build_request(Method::GET, &path)?).await
    }

    /// Returns one page of the environment's work items, in every state. `page` is the previous [`Page::next_page`].
    pub async fn list_work(&self, environment_id: &str, limit: u32, page: Option<&str>) -> Result<Page<Work>> {
        let request = self.build_request(Method::GET, &["environments", environment_id, "work"])?;
        self.fetch_json(request.query(&[("limit", limit)]).query(&[("page", page)])).await
    }

    fn build_work_request(&self, environment_id: &str, work_id: &str, action: &str) -> Result<RequestBuilder> {
        self.build_request(Method::POST, &["environments", environment_id, "work", work_id, action])
    }
}
