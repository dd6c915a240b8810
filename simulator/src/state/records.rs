//! What happened to each run, turn and tool call. The control API returns these to tests and benchmarks.

use std::ops::Range;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::credentials::CredentialKind;
use crate::clock::Time;

/// Who ended a run or answered a tool call.
#[derive(Clone, Copy, Serialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Actor {
    Server,
    LeaseExpiry,
    TokenExpiry,
    #[serde(untagged)]
    Client(CredentialKind),
}

/// One cycle of a work item from `queued` to `stopped`.
#[derive(Default, Serialize)]
pub struct Run {
    pub queued_at: Option<Time>,
    /// The time of the first delivery.
    pub polled_at: Option<Time>,
    #[serde(rename = "deliveries")]
    pub delivery_count: u32,
    pub worker_id: Option<String>,
    pub acked_at: Option<Time>,
    /// The time of the first heartbeat.
    pub started_at: Option<Time>,
    #[serde(rename = "heartbeats")]
    pub heartbeat_count: u32,
    pub last_heartbeat_at: Option<Time>,
    pub stop_requested_at: Option<Time>,
    pub stopped_at: Option<Time>,
    pub stopped_by: Option<Actor>,
    pub stopped_mid_turn: bool,
    /// The number of calls to built-in tools that had no result when the run stopped.
    pub open_calls_at_stop: usize,
    /// This run's tokens are invalid if they were issued before this time.
    #[serde(skip)]
    pub tokens_revoked_at: Option<Time>,
    /// The work secret of the latest delivery.
    #[serde(skip)]
    pub secret: Option<String>,
}

/// The agent's response to one user message.
#[derive(Serialize)]
pub struct Turn {
    /// The id of the `user.message` event.
    pub id: String,
    pub sent_at: Time,
    pub ended_at: Option<Time>,
    pub stop_reason: Option<String>,
    /// The indices of this turn's calls in the session's calls.
    #[serde(skip)]
    pub call_indices: Range<usize>,
}

#[derive(Serialize)]
pub struct ToolCall {
    pub id: String,
    #[serde(rename = "turn")]
    pub turn_id: String,
    pub name: String,
    #[serde(rename = "custom")]
    pub is_custom: bool,
    /// The name of the subagent that made the call, or `None` for the primary thread.
    #[serde(rename = "thread")]
    pub subagent_name: Option<String>,
    pub emitted_at: Time,
    pub answered_at: Option<Time>,
    pub answered_by: Option<Actor>,
    pub is_error: Option<bool>,
    /// The number of results that clients sent, including duplicates and results for an unconfirmed call.
    pub results_received: u32,
    #[serde(skip)]
    pub input: Map<String, Value>,
    /// The content of the result that closed the call.
    #[serde(skip)]
    pub result_content: Option<Box<RawValue>>,
    #[serde(skip)]
    pub awaits_confirmation: bool,
    #[serde(skip)]
    pub runs_on_server: bool,
    /// The index in the turn's threads of the thread that made the call.
    #[serde(skip)]
    pub thread_index: usize,
}
