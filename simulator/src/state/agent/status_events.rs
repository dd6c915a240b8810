//! The scripted agent's status events for the session and its threads, and the webhooks that accompany them.

use serde_json::{Value, json};

use super::ScriptedAgent;
use crate::state::session::{SessionStatus, ThreadState};

impl ScriptedAgent<'_> {
    /// Does nothing if the environment has no webhook endpoint.
    pub fn send_webhook(&self, event_type: &'static str) {
        if let Some(endpoint) = self.webhook {
            endpoint.spawn_delivery(event_type, &self.session.id);
        }
    }

    /// Emits a running status for the session and for the thread, unless they are already running.
    pub(super) fn emit_running_status(&mut self, thread_index: usize) {
        if self.session.status != SessionStatus::Running {
            self.session.status = SessionStatus::Running;
            self.session.history.emit_event(json!({"type": "session.status_running"}));
            self.send_webhook("session.status_run_started");
        }
        if self.session.threads[thread_index].idle_call_ids.take().is_some() {
            self.emit_thread_status(thread_index, "running", None);
        }
    }

    /// Emits the idle statuses that list the calls on which clients must act: one for each blocked thread whose list
    /// changed, and one for the session unless a pause or a server-side tool is still in progress.
    pub(super) fn emit_requires_action(&mut self) {
        let build_stop_reason = |call_ids: &[String]| json!({"type": "requires_action", "event_ids": call_ids});
        let mut all_call_ids = Vec::new();
        let mut is_session_busy = false;
        for thread_index in 0..self.session.threads.len() {
            let thread = &mut self.session.threads[thread_index];
            let open_calls = thread.open_call_indices.iter().map(|&call_index| &self.session.calls[call_index]);
            let (server_calls, client_calls): (Vec<_>, Vec<_>) = open_calls.partition(|call| call.runs_on_server);
            let call_ids: Vec<_> = client_calls.iter().map(|call| call.id.clone()).collect();
            is_session_busy |= thread.state == ThreadState::Paused || !server_calls.is_empty();
            let is_blocked_on_client = thread.state == ThreadState::AwaitingCalls && !call_ids.is_empty();
            if is_blocked_on_client && thread.idle_call_ids.as_ref() != Some(&call_ids) {
                thread.idle_call_ids = Some(call_ids.clone());
                self.emit_thread_status(thread_index, "idle", Some(build_stop_reason(&call_ids)));
            }
            all_call_ids.extend(call_ids);
        }
        if !is_session_busy {
            self.emit_session_idle(build_stop_reason(&all_call_ids));
        }
    }

    pub(super) fn emit_session_idle(&mut self, stop_reason: Value) {
        self.session.status = SessionStatus::Idle;
        let event = json!({"type": "session.status_idle", "stop_reason": stop_reason, "stop_details": null});
        self.session.history.emit_event(event);
        self.send_webhook("session.status_idled");
    }

    /// Emits `session.thread_status_{status}`. A session that has no subagents emits no thread statuses.
    pub(super) fn emit_thread_status(&mut self, thread_index: usize, status: &str, stop_reason: Option<Value>) {
        let session = &mut *self.session;
        let is_single_agent =
            session.thread_ids_by_agent_name.len() == 1 && session.immutable_json["agent"]["multiagent"].is_null();
        if is_single_agent {
            return;
        }
        let agent_name = &session.threads[thread_index].agent_name;
        let mut event = json!({
            "type": format!("session.thread_status_{status}"),
            "session_thread_id": session.thread_ids_by_agent_name[agent_name],
            "agent_name": agent_name,
        });
        if let Some(stop_reason) = stop_reason {
            event["stop_reason"] = stop_reason;
        }
        session.history.emit_event(event);
    }
}
