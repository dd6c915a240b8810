//! Creates, archives and deletes sessions.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde_json::{Value, json};

use super::credentials::CredentialKind;
use super::history::History;
use super::records::Actor;
use super::server_state::ServerState;
use super::session::{Session, SessionStatus, StoreAccess};
use super::user_events::{UserEvent, parse_user_events};
use crate::clock::Time;
use crate::error::{ApiError, Result};
use crate::id::generate_id;

const MAX_STORES: usize = 8;
const MAX_INITIAL_EVENTS: usize = 50;
const DEFAULT_HISTORY_OUTPUT_BYTES: usize = 200;

/// The body of `POST /v1/sessions`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewSession {
    agent: Value,
    environment_id: String,
    title: Option<String>,
    #[serde(default)]
    metadata: BTreeMap<String, String>,
    #[serde(default)]
    initial_events: Vec<Value>,
    async_tools: Option<Value>,
    #[serde(default)]
    resources: Vec<Resource>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Resource {
    MemoryStore { memory_store_id: String, access: Option<StoreAccess>, instructions: Option<String> },
}

/// The properties of a new session that the control API can set and the real API cannot.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SessionOverrides {
    id: Option<String>,
    /// The `mount_path` of each memory store, by store id. `None` makes it null.
    mount_paths: HashMap<String, Option<String>>,
    /// Objects to append to the session's `resources` unchanged.
    extra_resources: Vec<Value>,
    /// The minimum number of events of completed turns to prefill the history with.
    history_events: usize,
    /// The size of each prefilled tool result.
    history_output_bytes: Option<usize>,
}

#[derive(Clone, Copy)]
pub enum SessionRemoval {
    Archive,
    Delete,
}

impl ServerState {
    /// Creates a session, queues its work item, and returns the session in the API's representation.
    pub fn create_session(&mut self, new_session: NewSession, overrides: SessionOverrides) -> Result<Value> {
        self.environments.get(&new_session.environment_id)?;
        if new_session.resources.len() > MAX_STORES || new_session.initial_events.len() > MAX_INITIAL_EVENTS {
            return Err(ApiError::bad_request(format!(
                "a session takes at most {MAX_STORES} stores and {MAX_INITIAL_EVENTS} initial events"
            )));
        }
        let resources = new_session
            .resources
            .into_iter()
            .map(|resource| self.build_resource_json(resource, &overrides))
            .chain(overrides.extra_resources.iter().cloned().map(Ok))
            .collect::<Result<Vec<_>>>()?;
        let session_id = overrides.id.unwrap_or_else(|| generate_id("sesn"));
        let now = Time::now().to_rfc3339();
        let mut session = Session {
            immutable_json: json!({
                "type": "session",
                "id": session_id,
                "environment_id": new_session.environment_id,
                "agent": self.expand_agent(&new_session.agent)?,
                "async_tools": new_session.async_tools.unwrap_or_else(|| json!({"type": "disabled"})),
                "resources": resources,
                "title": new_session.title,
                "metadata": new_session.metadata,
                "created_at": now,
                "updated_at": now,
                "stats": {},
                "usage": {},
                "budget": null,
                "vault_ids": [],
                "outcome_evaluations": [],
            }),
            id: session_id.clone(),
            environment_id: new_session.environment_id,
            ..Session::default()
        };
        let output_bytes = overrides.history_output_bytes.unwrap_or(DEFAULT_HISTORY_OUTPUT_BYTES);
        prefill_history(&mut session.history, overrides.history_events, output_bytes);
        let initial_events = parse_user_events(new_session.initial_events)?;
        if !initial_events.iter().all(UserEvent::is_message) {
            return Err(ApiError::bad_request("initial events must be user messages"));
        }
        let work = self.sessions.insert(&session_id, session)?.work_ref();
        let environment = self.environments.get_mut(&work.environment_id)?;
        environment.add_work_item(&work, json!({"type": "session", "id": session_id}))?;
        self.process_user_events(&session_id, initial_events, CredentialKind::ApiKey)?;
        Ok(self.get_session(&session_id)?.to_json())
    }

    /// Archives or deletes a session that is not running.
    pub fn remove_session(&mut self, session_id: &str, removal: SessionRemoval) -> Result<()> {
        if self.get_session(session_id)?.status == SessionStatus::Running {
            return Err(ApiError::conflict("the session is running: interrupt it first"));
        }
        let mut agent = self.get_scripted_agent(session_id)?;
        agent.mark_session_terminated();
        match removal {
            SessionRemoval::Archive => {
                agent.send_webhook("session.status_terminated");
                agent.session.archived_at.get_or_insert_with(Time::now);
            }
            SessionRemoval::Delete => {
                agent.send_webhook("session.deleted");
                agent.session.is_deleted = true;
                agent.session.history.close_streams();
            }
        }
        if agent.switches.session_end_stops_work {
            let work = agent.session.work_ref();
            self.end_run(&work, Actor::Server)?;
        }
        Ok(())
    }

    fn build_resource_json(&self, resource: Resource, overrides: &SessionOverrides) -> Result<Value> {
        let Resource::MemoryStore { memory_store_id, access, instructions } = resource;
        let store = self.memory_stores.get(&memory_store_id)?;
        let mount_path_override = overrides.mount_paths.get(&memory_store_id).cloned();
        Ok(json!({
            "type": "memory_store",
            "memory_store_id": memory_store_id,
            "access": access.unwrap_or(StoreAccess::ReadWrite),
            "mount_path": mount_path_override.unwrap_or_else(|| Some(store.default_mount_path())),
            "name": store.json["name"],
            "description": store.json["description"],
            "instructions": instructions,
        }))
    }

    /// Returns the agent as a session embeds it, with each reference to a subagent replaced by its definition.
    fn expand_agent(&self, reference: &Value) -> Result<Value> {
        let mut agent = self.resolve_agent(reference)?.clone();
        for subagent in iter_subagents_mut(&mut agent["multiagent"]) {
            *subagent = self.resolve_agent(subagent)?.clone();
        }
        Ok(agent)
    }
}

/// Iterates over the subagents in an agent's `multiagent` setting, whether they are references or definitions.
pub fn iter_subagents_mut(multiagent: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = multiagent.as_object_mut().into_iter().flatten();
    fields
        .filter_map(|(name, field)| match name.as_str() {
            "agents" => field.as_array_mut(),
            _ => field.get_mut("predefined_agents")?.as_array_mut(),
        })
        .flatten()
        .filter(|subagent| subagent["type"] != "advisor")
}

/// Appends completed turns, each with one tool result of `output_bytes`, until `history` has `min_event_count` events.
fn prefill_history(history: &mut History, min_event_count: usize, output_bytes: usize) {
    let build_text_content = |text: &str| json!([{"type": "text", "text": text}]);
    let build_idle_event = |stop_reason: Value| json!({"type": "session.status_idle", "stop_reason": stop_reason});
    let running_event = json!({"type": "session.status_running"});
    let output = build_text_content(&"x".repeat(output_bytes.max(1)));
    while history.len() < min_event_count {
        let call_id = generate_id("sevt");
        let turn_events = [
            json!({"type": "user.message", "content": build_text_content("Run true")}),
            running_event.clone(),
            json!({"type": "agent.tool_use", "id": call_id, "name": "bash",
                   "input": {"command": "true"}, "evaluated_permission": "allow"}),
            build_idle_event(json!({"type": "requires_action", "event_ids": [call_id]})),
            json!({"type": "user.tool_result", "tool_use_id": call_id, "is_error": false, "content": output}),
            running_event.clone(),
            json!({"type": "agent.message", "content": build_text_content("Done.")}),
            build_idle_event(json!({"type": "end_turn"})),
        ];
        for event in turn_events {
            history.emit_event(event);
        }
    }
}
