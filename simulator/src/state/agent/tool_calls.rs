//! The scripted agent's tool calls: emitting a call, evaluating its permission, and closing it with a result.

use std::time::Duration;

use serde_json::{Value, json};

use super::{PRIMARY_THREAD_INDEX, ScriptedAgent};
use crate::clock::Time;
use crate::id::generate_id;
use crate::state::history::add_id_and_timestamp;
use crate::state::records::{Actor, ToolCall};
use crate::state::script::CallSpec;

/// The text of a result that the server provides. `Err` sets the result's `is_error`.
type ServerResult = Result<&'static str, &'static str>;

impl ScriptedAgent<'_> {
    pub(super) fn emit_tool_call(&mut self, thread_index: usize, spec: CallSpec) {
        let permission = spec.permission.as_deref().or_else(|| self.evaluate_permission_policy(&spec));
        let permission = permission.filter(|&permission| permission != "none");
        let mut event = json!({
            "type": if spec.custom { "agent.custom_tool_use" } else { "agent.tool_use" },
            "name": spec.name,
            "input": spec.input,
        });
        if let Some(permission) = permission {
            event["evaluated_permission"] = permission.into();
        }
        let subagent_name =
            (thread_index != PRIMARY_THREAD_INDEX).then(|| self.session.threads[thread_index].agent_name.clone());
        if let Some(name) = &subagent_name {
            event["session_thread_id"] = self.session.thread_ids_by_agent_name[name].as_str().into();
        }
        let call_id = generate_id("sevt");
        event["id"] = call_id.as_str().into();

        let call_index = self.session.calls.len();
        let turn = self.current_turn_mut();
        turn.call_indices.end = call_index + 1;
        let call = ToolCall {
            id: call_id.clone(),
            turn_id: turn.id.clone(),
            name: spec.name,
            is_custom: spec.custom,
            subagent_name,
            emitted_at: Time::now(),
            answered_at: None,
            answered_by: None,
            is_error: None,
            results_received: 0,
            input: spec.input,
            result_content: None,
            awaits_confirmation: !matches!(permission, None | Some("allow")),
            runs_on_server: spec.server_answers_after.is_some(),
            thread_index,
        };
        self.session.calls.push(call);
        self.session.call_indices_by_id.insert(call_id, call_index);
        self.session.threads[thread_index].open_call_indices.insert(call_index);
        self.session.history.emit_event(event);

        if permission == Some("deny") {
            self.close_call_as_server(call_index, Err("Permission denied."));
        } else if let Some(delay) = spec.server_answers_after {
            self.schedule_server_result(delay.0, call_index, Ok("The server ran this tool."));
        } else if let Some(timeout) = self.switches.call_timeout_seconds {
            self.schedule_server_result(timeout.0, call_index, Err("The tool call timed out."));
        }
    }

    /// Returns the `evaluated_permission` that the agent's configuration gives the call.
    fn evaluate_permission_policy(&self, spec: &CallSpec) -> Option<&'static str> {
        let session_json = &self.session.immutable_json;
        let tools = &session_json["agent"]["tools"];
        let toolset = find_by_field(tools, "type", "agent_toolset_20260401");
        let configs_by_precedence = if spec.custom {
            [find_by_field(tools, "name", &spec.name), &Value::Null]
        } else {
            [find_by_field(&toolset["configs"], "name", &spec.name), &toolset["default_config"]]
        };
        match configs_by_precedence.iter().find_map(|config| config["permission_policy"]["type"].as_str()) {
            Some("always_ask") => Some("ask"),
            // A worker may start a call that has no permission only after a `requires_action` status lists it.
            None if spec.custom && session_json["async_tools"]["type"] != "enabled" => None,
            _ => Some("allow"),
        }
    }

    /// Closes the call with `result` after `delay`, if it is still open then.
    fn schedule_server_result(&self, delay: Duration, call_index: usize, result: ServerResult) {
        self.schedule_in_turn(delay, move |agent| {
            let thread_index = agent.session.calls[call_index].thread_index;
            if agent.session.threads[thread_index].open_call_indices.contains(&call_index) {
                agent.close_call_as_server(call_index, result);
                agent.run_until_blocked();
            }
        });
    }

    pub fn close_call_as_server(&mut self, call_index: usize, result: ServerResult) {
        let (Ok(text) | Err(text)) = result;
        let result_event = json!({
            "type": "agent.tool_result",
            "tool_use_id": self.session.calls[call_index].id,
            "is_error": result.is_err(),
            "content": [{"type": "text", "text": text}],
        });
        self.close_call(call_index, result_event, Actor::Server);
    }

    /// Records `result_event` as the call's result, and returns it with its id and timestamp.
    pub fn close_call(&mut self, call_index: usize, result_event: Value, actor: Actor) -> Value {
        let call = &mut self.session.calls[call_index];
        call.answered_at = Some(Time::now());
        call.answered_by = Some(actor);
        call.is_error = Some(result_event["is_error"] == true);
        call.result_content = serde_json::value::to_raw_value(&result_event["content"]).ok();
        if let Some(thread) = self.session.threads.get_mut(call.thread_index) {
            thread.open_call_indices.remove(&call_index);
        }
        if call.subagent_name.is_none() || self.switches.thread_results_visible {
            self.session.history.emit_event(result_event)
        } else {
            add_id_and_timestamp(result_event)
        }
    }
}

/// Returns the first element of the array `list` whose `field` equals `value`, or null.
fn find_by_field<'a>(list: &'a Value, field: &str, value: &str) -> &'a Value {
    list.as_array().into_iter().flatten().find(|element| element[field] == value).unwrap_or(&Value::Null)
}
