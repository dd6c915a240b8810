//! Checks a client's events against the state of a session, and applies them.

use std::collections::HashSet;

use axum::http::StatusCode;
use serde_json::Value;

use super::credentials::CredentialKind;
use super::history::add_id_and_timestamp;
use super::records::Actor;
use super::server_state::ServerState;
use super::session::SessionStatus;
use super::user_events::{Decision, ToolKind, UserEvent, UserEventKind, get_string_field};
use super::work_item::WorkState;
use crate::error::{ApiError, Result};

impl ServerState {
    /// Applies all of `events`, or none if one is rejected. Returns them with their ids and timestamps.
    pub fn process_user_events(
        &mut self,
        session_id: &str,
        events: Vec<UserEvent>,
        sender: CredentialKind,
    ) -> Result<Vec<Value>> {
        self.check_user_events(session_id, &events, sender)?;
        let mut agent = self.get_scripted_agent(session_id)?;
        let mut processed_events = Vec::new();
        let mut unblocks_agent = false;
        let mut needs_worker = false;
        for UserEvent { mut json, kind } in events {
            let session = &mut *agent.session;
            processed_events.push(match kind {
                UserEventKind::Message(script) => {
                    needs_worker = true;
                    if session.is_in_turn() {
                        json["processed_at"] = Value::Null;
                    } else {
                        unblocks_agent = true;
                    }
                    let event = session.history.emit_event(json);
                    agent.enqueue_turn(get_string_field(&event, "id")?.to_owned(), script);
                    event
                }
                UserEventKind::Interrupt => {
                    needs_worker = true;
                    unblocks_agent = true;
                    let event = session.history.emit_event(json);
                    agent.interrupt_thread(event["session_thread_id"].as_str());
                    event
                }
                UserEventKind::ToolConfirmation { call_id, decision } => {
                    let event = session.history.emit_event(json);
                    let call_index = session.call_indices_by_id[&call_id];
                    let call = &mut session.calls[call_index];
                    let is_first_confirmation = std::mem::take(&mut call.awaits_confirmation);
                    if is_first_confirmation && decision == Decision::Deny && call.answered_at.is_none() {
                        unblocks_agent = true;
                        agent.close_call_as_server(call_index, Err("The user denied this call."));
                    }
                    event
                }
                UserEventKind::ToolResult { call_id, .. } => {
                    let call_index = session.call_indices_by_id[&call_id];
                    if session.calls[call_index].answered_at.is_some() {
                        add_id_and_timestamp(json)
                    } else {
                        unblocks_agent = true;
                        agent.close_call(call_index, json, Actor::Client(sender))
                    }
                }
            });
        }
        if unblocks_agent {
            agent.run_until_blocked();
        }
        if needs_worker {
            let work = agent.session.work_ref();
            self.requeue_work(&work)?;
        }
        Ok(processed_events)
    }

    /// Checks `events` against the session's state. A tool result counts in `results_received` even if it is rejected.
    fn check_user_events(&mut self, session_id: &str, events: &[UserEvent], sender: CredentialKind) -> Result<()> {
        let work = self.get_session(session_id)?.work_ref();
        let is_leased = matches!(self.get_work_item(&work)?.state, WorkState::Active | WorkState::Stopping);
        let switches = &self.environments.get(&work.environment_id)?.switches;
        let session = self.sessions.get_mut(session_id)?;
        let is_from_worker = sender != CredentialKind::ApiKey;
        let mut answered_call_ids = HashSet::new();
        for event in events {
            let call_id = match &event.kind {
                UserEventKind::ToolResult { call_id, .. } => call_id,
                UserEventKind::Interrupt if switches.workers_may_interrupt => continue,
                _ if is_from_worker => return Err(ApiError::forbidden("a worker may send only tool results")),
                UserEventKind::ToolConfirmation { call_id, .. } => call_id,
                UserEventKind::Message(_) | UserEventKind::Interrupt => continue,
            };
            let Some(&call_index) = session.call_indices_by_id.get(call_id) else {
                return Err(ApiError::bad_request(format!("no such tool call: {call_id}")));
            };
            let UserEventKind::ToolResult { tool_kind, .. } = event.kind else {
                continue;
            };
            let call = &mut session.calls[call_index];
            call.results_received += 1;
            if call.is_custom != (tool_kind == ToolKind::Custom) {
                return Err(ApiError::bad_request("the result's type is not the call's"));
            }
            if call.answered_at.is_some() || !answered_call_ids.insert(call_id) {
                if let Ok(status) = StatusCode::from_u16(switches.duplicate_result_status)
                    && status.is_client_error()
                {
                    return Err(ApiError::new(status, "the call already has a result"));
                }
            } else if call.awaits_confirmation || call.runs_on_server {
                return Err(ApiError::bad_request("the call does not await a result"));
            } else if is_from_worker && switches.results_need_lease && !is_leased {
                return Err(ApiError::forbidden("nobody holds this session's lease"));
            }
        }
        match session.status {
            SessionStatus::Terminated => Err(ApiError::conflict("the session is terminated")),
            SessionStatus::Idle | SessionStatus::Running => Ok(()),
        }
    }
}
