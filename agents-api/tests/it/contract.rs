//! What the client has in common with Anthropic's SDKs: optional fields, extra headers and request ids.

use agents_api::{EventKind, ExtraHeaders, MemoryView, Session, SessionState, StopReason, ToolOutput};
use axum::http::StatusCode;
use axum::http::request::Parts;
use serde_json::json;

use crate::events::{add_id_and_timestamp, allowed_call, parse_event};
use crate::mock_server::{CREDENTIAL, MockServer};

#[tokio::test]
async fn every_list_without_data_is_an_empty_page() {
    for body in ["{}", r#"{"data":null,"next_page":null}"#] {
        let MockServer { client, .. } = MockServer::start(move |_| body).await;
        assert!(client.list_memories("m", MemoryView::Full, None, None).await.unwrap().data.is_empty());
        assert!(client.list_work("e", 10, None).await.unwrap().data.is_empty());
        assert!(client.list_first_events("s").await.unwrap().is_empty());
        assert!(!client.has_tool_result("s", "a").await.unwrap());
        assert_eq!(client.get_session_state("s").await.unwrap().open_calls().count(), 0);
    }
}

#[tokio::test]
async fn an_empty_history_does_not_discard_open_calls() {
    let server = MockServer::start(|_| "{}").await;
    let mut state = SessionState::default();
    state.apply_event(parse_event(&add_id_and_timestamp(allowed_call("a"), 1)));
    assert!(!server.client.update_session_state("s", &mut state).await.unwrap());
    assert_eq!(state.open_calls().count(), 1);
}

#[test]
fn requires_action_without_event_ids_does_not_end_the_turn() {
    for stop_reason in [json!({"type": "requires_action"}), json!({"type": "requires_action", "event_ids": null})] {
        let event = parse_event(&json!({"type": "session.status_idle", "id": "e", "stop_reason": stop_reason}));
        assert!(matches!(event.kind, EventKind::SessionIdle(StopReason::RequiresAction { .. })), "{event:?}");
    }
}

#[test]
fn a_resource_that_is_not_a_valid_memory_store_is_listed_as_unsupported() {
    let session: Session = serde_json::from_value(json!({"id": "s", "status": "idle", "resources": [
        {"type": "memory_store", "memory_store_id": "m"},
        {"type": "github_repository", "mount_path": "/workspace/repo"},
        {"type": "memory_store"},
    ]}))
    .unwrap();
    let resources = session.unsupported_resources().map(|resource| (&*resource.kind, resource.mount_path.as_deref()));
    assert_eq!(Vec::from_iter(resources), [("github_repository", Some("/workspace/repo")), ("memory_store", None)]);
    assert_eq!(session.memory_stores().count(), 1);
}

#[tokio::test]
async fn every_error_response_is_reported_with_its_request_id() {
    let EventKind::ToolCall(call) = parse_event(&allowed_call("a")).kind else { panic!("not a tool call") };
    for (status, header_name, body) in [
        (500, "request-id", r#"{"error":{"message":"failed"}}"#),
        (502, "request-id", "<html>"),
        (200, "request-id", "<html>"),
        (400, "x-other", r#"{"error":{"message":"failed"},"request_id":"req_1"}"#),
    ] {
        let status = StatusCode::from_u16(status).unwrap();
        let MockServer { client, .. } = MockServer::start(move |_| (status, [(header_name, "req_1")], body)).await;
        for error in [
            client.session("s").await.unwrap_err(),
            client.get_session_state("s").await.unwrap_err(),
            client.send_tool_result("s", &call, &ToolOutput::text("x")).await.unwrap_err(),
        ] {
            assert!(error.to_string().ends_with(" (request-id: req_1)"), "{status}: {error}");
        }
    }
}

#[tokio::test]
async fn extra_headers_are_sent_but_do_not_replace_the_credential_or_the_beta_flag() {
    let custom_headers = "X-Team: old\r\n x-team : a:b \n\nno colon\nAuthorization: Bearer other\nX-Api-Key: other\n\
        anthropic-beta: extra-flag\nanthropic-workspace-id: overridden";
    let server = MockServer::start(|_| "{}").await;
    let client = server.client.with_extra_headers(ExtraHeaders::parse(custom_headers, "wrkspc_1").unwrap());
    client.with_credential(&CREDENTIAL.into()).unwrap().list_work("e", 1, None).await.unwrap();
    let (request, _) = server.take_requests().remove(0);
    let get_values = |name| Vec::from_iter(request.headers.get_all(name).iter().map(|value| value.to_str().unwrap()));
    assert_eq!(get_values("x-team"), ["a:b"]);
    assert_eq!(get_values("anthropic-workspace-id"), ["wrkspc_1"]);
    assert_eq!(get_values("anthropic-beta"), ["managed-agents-2026-04-01,extra-flag"]);
    assert_eq!(get_values("authorization"), [format!("Bearer {CREDENTIAL}")]);
    assert!(get_values("x-api-key").is_empty());
}

#[tokio::test]
async fn no_error_or_debug_output_quotes_an_extra_header() {
    for (custom_headers, expected) in [("a: b\nsensitive name: v", "line 2"), ("a: sensitive\u{7f}", "header value")] {
        let message = ExtraHeaders::parse(custom_headers, "").unwrap_err().to_string();
        assert!(message.contains(expected) && !message.contains("sensitive"), "{message}");
    }
    let echo_header = |request: &Parts| (StatusCode::BAD_REQUEST, request.headers["x-token"].as_bytes().to_vec());
    let server = MockServer::start(echo_header).await;
    let client = server.client.with_extra_headers(ExtraHeaders::parse("X-Token: sensitive-value", "").unwrap());
    let output = format!("{} {client:?}", client.session("s").await.unwrap_err());
    assert!(output.contains("[redacted]") && !output.contains("sensitive-value"), "{output}");
}
