//! Builders of session events in the API's format.

use agents_api::Event;
use serde_json::{Value, json};

pub fn tool_call(id: &str, permission: Option<&str>, thread_id: Option<&str>) -> Value {
    json!({"type": "agent.tool_use", "id": id, "name": "bash", "input": {},
           "evaluated_permission": permission, "session_thread_id": thread_id})
}

pub fn allowed_call(id: &str) -> Value {
    tool_call(id, Some("allow"), None)
}

pub fn tool_result(call_id: &str) -> Value {
    json!({"type": "user.tool_result", "tool_use_id": call_id})
}

pub fn tool_confirmation(call_id: &str, result: &str) -> Value {
    json!({"type": "user.tool_confirmation", "tool_use_id": call_id, "result": result})
}

pub fn session_idle(stop_reason: &str, call_ids: &[&str]) -> Value {
    json!({"type": "session.status_idle", "stop_reason": {"type": stop_reason, "event_ids": call_ids}})
}

pub fn thread_status(thread_id: &str, status: &str, stop_reason: &str, call_ids: &[&str]) -> Value {
    json!({"type": format!("session.thread_status_{status}"), "session_thread_id": thread_id,
           "stop_reason": {"type": stop_reason, "event_ids": call_ids}})
}

/// Sets the fields that the server assigns. `processed_at` is `sequence` seconds after the Unix epoch.
pub fn add_id_and_timestamp(mut event: Value, sequence: usize) -> Value {
    if event["id"].is_null() {
        event["id"] = format!("event{sequence}").into();
    }
    event["processed_at"] = jiff::Timestamp::from_second(sequence as i64).unwrap().to_string().into();
    event
}

pub fn parse_event(event: &Value) -> Event {
    serde_json::from_str(&event.to_string()).unwrap()
}
