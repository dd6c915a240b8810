//! A work item and its representation in the API.

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::records::Run;
use crate::clock::Time;

/// Identifies a work item across environments.
#[derive(Clone)]
pub struct WorkRef {
    pub environment_id: String,
    pub id: String,
}

#[derive(Clone, Copy, Serialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum WorkState {
    Queued,
    Starting,
    Active,
    Stopping,
    Stopped,
}

pub struct WorkItem {
    pub work_ref: WorkRef,
    pub data: Value,
    pub metadata: Map<String, Value>,
    pub state: WorkState,
    /// The value that the next heartbeat must echo.
    pub last_heartbeat: Option<String>,
    /// The last run is the current one. Never empty once the item has been queued.
    pub runs: Vec<Run>,
    /// The item's key in its environment's `unpolled` or `unacked` queue, while it is in one of them.
    pub(super) queue_key: Option<Time>,
}

impl WorkItem {
    pub fn current_run(&self) -> &Run {
        self.runs.last().expect("a work item is queued when it is created")
    }

    pub fn current_run_mut(&mut self) -> &mut Run {
        self.runs.last_mut().expect("a work item is queued when it is created")
    }

    pub fn to_json(&self) -> Value {
        let run = self.current_run();
        json!({
            "type": "work",
            "id": self.work_ref.id,
            "environment_id": self.work_ref.environment_id,
            "state": self.state,
            "data": self.data,
            "metadata": self.metadata,
            "secret": null,
            "created_at": run.queued_at.map(Time::to_rfc3339),
            "acknowledged_at": run.acked_at.map(Time::to_rfc3339),
            "started_at": run.started_at.map(Time::to_rfc3339),
            "latest_heartbeat_at": self.last_heartbeat,
            "stop_requested_at": run.stop_requested_at.map(Time::to_rfc3339),
            "stopped_at": run.stopped_at.map(Time::to_rfc3339),
        })
    }
}
