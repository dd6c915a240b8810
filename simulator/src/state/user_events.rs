//! Parses and validates the events that clients send.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use super::script::{Step, parse_script};
use crate::error::{ApiError, Result};

/// A well-formed event from a client.
pub struct UserEvent {
    /// The event as the client sent it.
    pub json: Value,
    pub kind: UserEventKind,
}

pub enum UserEventKind {
    Message(Vec<Step>),
    Interrupt,
    ToolConfirmation { call_id: String, decision: Decision },
    ToolResult { call_id: String, tool_kind: ToolKind },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Decision {
    Allow,
    Deny,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ToolKind {
    AgentToolset,
    Custom,
}

impl UserEvent {
    pub fn is_message(&self) -> bool {
        matches!(self.kind, UserEventKind::Message(_))
    }
}

pub fn parse_user_events(events: Vec<Value>) -> Result<Vec<UserEvent>> {
    events.into_iter().map(|json| Ok(UserEvent { kind: parse_event_kind(&json)?, json })).collect()
}

fn parse_event_kind(event: &Value) -> Result<UserEventKind> {
    let (kind, allowed_fields): (_, &[&str]) = match get_string_field(event, "type")? {
        "user.message" => {
            let text = event["content"][0]["text"].as_str().unwrap_or_default();
            validate_content(event)?;
            (UserEventKind::Message(parse_script(text)?), &["content"])
        }
        "user.interrupt" => (UserEventKind::Interrupt, &["session_thread_id"]),
        "user.tool_confirmation" => {
            let call_id = get_string_field(event, "tool_use_id")?.to_owned();
            let decision = match get_enum_field(event, "result", &["allow", "deny"])? {
                "allow" => Decision::Allow,
                _ => Decision::Deny,
            };
            (UserEventKind::ToolConfirmation { call_id, decision }, &["tool_use_id", "result", "deny_message"])
        }
        "user.tool_result" => {
            (parse_tool_result(event, "tool_use_id", ToolKind::AgentToolset)?, &["tool_use_id", "content", "is_error"])
        }
        "user.custom_tool_result" => (
            parse_tool_result(event, "custom_tool_use_id", ToolKind::Custom)?,
            &["custom_tool_use_id", "content", "is_error"],
        ),
        other => return Err(ApiError::bad_request(format!("unknown event type {other:?}"))),
    };
    let mut field_names = event.as_object().into_iter().flat_map(|fields| fields.keys());
    match field_names.find(|name| *name != "type" && !allowed_fields.contains(&name.as_str())) {
        Some(name) => Err(ApiError::bad_request(format!("unknown field {name:?}"))),
        None => Ok(kind),
    }
}

fn parse_tool_result(event: &Value, call_id_field: &str, tool_kind: ToolKind) -> Result<UserEventKind> {
    let blocks = validate_content(event)?;
    let is_all_text = blocks.iter().all(|block| block["type"] == "text");
    if event["is_error"] == true && (blocks.is_empty() || !is_all_text) {
        return Err(ApiError::bad_request("an error result needs content, and only text"));
    }
    Ok(UserEventKind::ToolResult { call_id: get_string_field(event, call_id_field)?.to_owned(), tool_kind })
}

/// Validates the `content` field of an event or a search result, and returns its blocks.
fn validate_content(object: &Value) -> Result<&[Value]> {
    let blocks = match &object["content"] {
        Value::Null => &[][..],
        Value::Array(blocks) => blocks,
        _ => return Err(ApiError::bad_request("content must be a list of blocks")),
    };
    blocks.iter().try_for_each(validate_block)?;
    Ok(blocks)
}

fn validate_block(block: &Value) -> Result<()> {
    match get_enum_field(block, "type", &["text", "image", "document", "search_result"])? {
        "text" => get_string_field(block, "text").map(drop),
        "image" => validate_source(&block["source"], &["image/png", "image/jpeg", "image/gif", "image/webp"]),
        "document" => validate_source(&block["source"], &["application/pdf"]),
        _ if block["citations"]["enabled"].is_boolean() => validate_content(block).map(drop),
        _ => Err(ApiError::bad_request("a search result needs citations")),
    }
}

fn validate_source(source: &Value, allowed_media_types: &[&str]) -> Result<()> {
    if get_enum_field(source, "type", &["base64", "text", "url", "file"])? == "base64" {
        get_enum_field(source, "media_type", allowed_media_types)?;
        BASE64_STANDARD.decode(get_string_field(source, "data")?).map_err(ApiError::bad_request)?;
    }
    Ok(())
}

/// Returns a field that must be a non-empty string.
pub fn get_string_field<'a>(object: &'a Value, field: &str) -> Result<&'a str> {
    let value = object[field].as_str().filter(|value| !value.is_empty());
    value.ok_or_else(|| ApiError::bad_request(format!("{field} must be a non-empty string")))
}

fn get_enum_field<'a>(object: &'a Value, field: &str, allowed_values: &[&str]) -> Result<&'a str> {
    let value = object[field].as_str().filter(|value| allowed_values.contains(value));
    value.ok_or_else(|| ApiError::bad_request(format!("{field} must be one of {allowed_values:?}")))
}
