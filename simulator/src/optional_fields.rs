//! The `omit_optional_fields` switch: removes each field whose absence means the same as its value.

use axum::body::Body;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::Response;
use bytes::Bytes;
use serde_json::Value;

/// The fields that hold a client's own JSON, in which a null is data.
const OPAQUE_FIELDS: [&str; 3] = ["input", "input_schema", "metadata"];

/// Returns `response` unchanged unless its body is JSON.
pub async fn omit_from_response(response: Response) -> Response {
    if response.headers().get(CONTENT_TYPE).is_none_or(|content_type| content_type != "application/json") {
        return response;
    }
    let (mut parts, body) = response.into_parts();
    let json = axum::body::to_bytes(body, usize::MAX).await.expect("a JSON body is already in memory");
    parts.headers.remove(CONTENT_LENGTH);
    Response::from_parts(parts, Body::from(omit_from_json(&json)))
}

/// `frame` is a server-sent event whose last field is its JSON `data`.
pub fn omit_from_frame(frame: &[u8]) -> Bytes {
    let (prefix, json) = frame.split_at(frame.iter().position(|&byte| byte == b'{').unwrap_or(frame.len()));
    [prefix, omit_from_json(json).trim_ascii_end(), b"\n\n"].concat().into()
}

fn omit_from_json(json: &[u8]) -> Vec<u8> {
    let Ok(mut value) = serde_json::from_slice(json) else { return json.to_vec() };
    omit_from_value(&mut value);
    value.to_string().into_bytes()
}

fn omit_from_value(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(omit_from_value),
        Value::Object(fields) => fields.retain(|name, value| {
            if !OPAQUE_FIELDS.contains(&name.as_str()) {
                omit_from_value(value);
            }
            !is_default_value(name, value)
        }),
        _ => {}
    }
}

fn is_default_value(name: &str, value: &Value) -> bool {
    match (name, value) {
        (_, Value::Null) | ("is_error", Value::Bool(false)) => true,
        ("data", Value::Array(items)) => items.is_empty(),
        ("access", access) => access == "read_write",
        _ => false,
    }
}
