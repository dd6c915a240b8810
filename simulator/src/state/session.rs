//! A session's data: its status, turns, threads and tool calls.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::faults::{Fault, RequestAttributes};
use super::history::{History, StreamMessage};
use super::records::{ToolCall, Turn};
use super::script::Step;
use super::work_item::WorkRef;
use crate::clock::Time;
use crate::route::Route;

#[derive(Clone, Copy, Default, Serialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum SessionStatus {
    #[default]
    Idle,
    Running,
    Terminated,
}

/// A session's access level to a memory store.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StoreAccess {
    ReadWrite,
    ReadOnly,
}

#[derive(Default)]
pub struct Session {
    pub id: String,
    pub environment_id: String,
    /// The fields of the API's representation that never change.
    pub immutable_json: Value,
    pub status: SessionStatus,
    pub archived_at: Option<Time>,
    pub is_deleted: bool,
    pub history: History,
    pub turns: Vec<Turn>,
    pub calls: Vec<ToolCall>,
    /// Indices into `calls`.
    pub call_indices_by_id: HashMap<String, usize>,
    /// The scripts of the turns that have not started, which are the last entries of `turns`.
    pub queued_scripts: VecDeque<Vec<Step>>,
    /// The threads of the current turn, starting with the primary thread. Empty between turns.
    pub threads: Vec<Thread>,
    pub thread_ids_by_agent_name: HashMap<String, String>,
    pub turn_ended: Arc<Notify>,
}

/// The execution of one agent's script in the current turn.
pub struct Thread {
    pub agent_name: String,
    pub parent_index: Option<usize>,
    pub remaining_steps: VecDeque<Step>,
    /// The indices in the session's calls of this thread's calls that have no result.
    pub open_call_indices: BTreeSet<usize>,
    pub state: ThreadState,
    /// The ids of the calls that the thread's last idle status listed. Empty for a thread that has not started, and
    /// `None` while its status is running.
    pub idle_call_ids: Option<Vec<String>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ThreadState {
    Ready,
    AwaitingCalls,
    AwaitingSubagents,
    Paused,
    Finished,
}

impl Session {
    pub fn to_json(&self) -> Value {
        let mut json = self.immutable_json.clone();
        json["status"] = json!(self.status);
        json["archived_at"] = json!(self.archived_at.map(Time::to_rfc3339));
        json
    }

    pub fn work_ref(&self) -> WorkRef {
        WorkRef { environment_id: self.environment_id.clone(), id: self.id.clone() }
    }

    pub fn is_in_turn(&self) -> bool {
        !self.threads.is_empty()
    }

    /// The index in `turns` of the turn in progress.
    pub fn current_turn_index(&self) -> Option<usize> {
        self.is_in_turn().then(|| self.turns.len() - self.queued_scripts.len() - 1)
    }

    /// The calls that wait for a client's result or confirmation.
    pub fn open_client_calls(&self) -> impl Iterator<Item = &ToolCall> {
        let open_call_indices = self.threads.iter().flat_map(|thread| &thread.open_call_indices);
        open_call_indices.map(|&index| &self.calls[index]).filter(|call| !call.runs_on_server)
    }

    /// Whether a turn is in progress for which no client has sent a result.
    pub fn has_unserved_message(&self) -> bool {
        self.current_turn_index().is_some_and(|turn_index| {
            let calls = &self.calls[self.turns[turn_index].call_indices.clone()];
            calls.iter().all(|call| call.results_received == 0)
        })
    }

    /// Returns `None` if the memory store is not attached to this session.
    pub fn get_store_access(&self, store_id: &str) -> Option<StoreAccess> {
        let resources = self.immutable_json["resources"].as_array()?;
        let resource = resources.iter().find(|resource| resource["memory_store_id"] == store_id)?;
        StoreAccess::deserialize(&resource["access"]).ok()
    }

    /// Sends the effect of `fault` to each of this session's open event streams that it hits.
    pub fn inject_stream_fault(&self, fault: &mut Fault) {
        for subscriber in self.history.subscribers() {
            let request = RequestAttributes::new(
                Route::Stream,
                subscriber.credential,
                Some(&self.environment_id),
                Some(&self.id),
            );
            if fault.try_hit(&request) {
                // The send fails only if the stream has just closed.
                subscriber.sender.send(StreamMessage::Fault(fault.effect().clone())).ok();
            }
        }
    }
}
