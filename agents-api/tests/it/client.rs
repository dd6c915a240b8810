//! How the client encodes requests, and how it handles each kind of response.

use std::assert_matches;
use std::time::Duration;

use agents_api::{Client, Error, MemoryView, PollOptions, Session, StopMode, parse_sessions_token};
use axum::http::StatusCode;
use secrecy::ExposeSecret;
use serde_json::json;

use crate::mock_server::{CREDENTIAL, MockServer};

#[tokio::test]
async fn ids_and_lease_values_are_percent_encoded_or_rejected() {
    let server = MockServer::start(|_| r#"{"lease_extended":true}"#).await;
    server.client.send_heartbeat("e/../x", "w?a#%2e", "12:00+01 &").await.unwrap();
    let (request, _) = server.take_requests().remove(0);
    assert_eq!(
        request.uri,
        "/prefix/v1/environments/e%2F..%2Fx/work/w%3Fa%23%252e/heartbeat?expected_last_heartbeat=12%3A00%2B01+%26"
    );
    assert_eq!(request.headers["authorization"], format!("Bearer {CREDENTIAL}"));
    for id in ["", ".", "..", ".\n."] {
        assert_matches!(server.client.session(id).await, Err(Error::InvalidInput(_)));
    }
    assert!(server.take_requests().is_empty());
}

#[tokio::test]
async fn each_group_of_endpoints_has_its_own_beta_flag() {
    let server = MockServer::start(|_| r#"{"data":[],"depth":0}"#).await;
    server.client.get_queue_stats("e").await.unwrap();
    server.client.list_memories("m", MemoryView::Basic, None, None).await.unwrap();
    server.client.download_skill("s", "v").await.unwrap();
    let requests = server.take_requests();
    let get_header_values = |index: usize, name| Vec::from_iter(requests[index].0.headers.get_all(name));
    assert_eq!(get_header_values(0, "anthropic-beta"), ["managed-agents-2026-04-01"]);
    assert_eq!(get_header_values(1, "anthropic-beta"), ["agent-memory-2026-07-22"]);
    assert!(get_header_values(2, "anthropic-beta").is_empty());
    assert_eq!(get_header_values(2, "accept"), ["application/binary"]);
}

#[tokio::test]
async fn every_form_of_empty_poll_response_is_none() {
    for (status, body) in [(200, "null"), (204, ""), (200, "\n"), (200, r#"{"id":""}"#)] {
        let server = MockServer::start(move |_| (StatusCode::from_u16(status).unwrap(), body)).await;
        assert!(server.client.poll_work("e", &PollOptions::default()).await.unwrap().is_none());
        assert_eq!(server.take_requests()[0].0.uri.query(), None);
    }
}

#[tokio::test]
async fn unknown_work_is_parsed_and_debug_output_omits_secrets() {
    let body = r#"{"id":"w","state":"paused","data":{"id":"h"},"secret":"sensitive","created_at":7,"new":1}"#;
    let server = MockServer::start(move |_| body).await;
    let work = server.client.poll_work("e", &PollOptions::default()).await.unwrap().unwrap();
    assert_eq!((work.session_id(), work.raw_json.expose_secret()), (None, body));
    let debug_output = format!("{work:?} {:?}", server.client);
    assert!(!debug_output.contains("sensitive") && !debug_output.contains(CREDENTIAL), "{debug_output}");
}

#[tokio::test]
async fn an_html_page_from_a_proxy_is_not_a_success() {
    let server = MockServer::start(|_| "<html>Please log in</html>").await;
    let error = server.client.stop_work("e", "w", StopMode::Force).await.unwrap_err();
    assert!(error.is_transient() && error.may_have_been_processed(), "{error}");
    assert!(server.client.ack_work("e", "w").await.is_err());
}

#[tokio::test]
async fn redirects_are_not_followed() {
    let server = MockServer::start(|_| (StatusCode::TEMPORARY_REDIRECT, [("location", "/elsewhere")])).await;
    let error = server.client.session("s").await.unwrap_err();
    assert_eq!(error.to_string(), "the API answered 307: a redirect, which is not followed; check the base URL");
    assert_eq!(server.take_requests().len(), 1);
}

#[tokio::test]
async fn errors_do_not_quote_the_credential() {
    let server = MockServer::start(|_| (StatusCode::BAD_REQUEST, format!("refused\n{CREDENTIAL}"))).await;
    let error = server.client.session("s").await.unwrap_err();
    assert_eq!(error.to_string(), "the API answered 400: refused [redacted]");
}

#[tokio::test]
async fn headers_determine_whether_and_when_to_retry() {
    for (status, name, value, is_transient, retry_after_millis) in [
        (429, "retry-after", "1.5", true, Some(1500)),
        (429, "retry-after-ms", "250", true, Some(250)),
        (503, "retry-after", "Wed, 21 Oct 2015 07:28:00 GMT", true, None),
        (503, "retry-after", "Fri, 01 Jan 2100 00:00:00 GMT", true, Some(86_400_000)),
        (503, "retry-after", "NaN", true, None),
        (503, "x-should-retry", "false", false, None),
        (400, "x-should-retry", "true", true, None),
        (409, "request-id", "r", false, None),
    ] {
        let server = MockServer::start(move |_| (StatusCode::from_u16(status).unwrap(), [(name, value)])).await;
        let error = server.client.get_queue_stats("e").await.unwrap_err();
        let expected = (is_transient, retry_after_millis.map(Duration::from_millis));
        assert_eq!((error.is_transient(), error.retry_after()), expected, "{name}: {value}");
    }
}

#[test]
fn only_the_404_that_names_the_session_means_session_not_found() {
    let build_not_found_body = |message| json!({"error": {"type": "not_found_error", "message": message}}).to_string();
    let is_session_not_found = |status, body: &str| Error::from_body(status, body).is_session_not_found("s1");
    assert!(is_session_not_found(404, &build_not_found_body("Session not found: s1")));
    assert!(!is_session_not_found(404, &build_not_found_body("Session not found: s12")));
    assert!(!is_session_not_found(404, &build_not_found_body("Not found: /v1/sessions/s1")));
    assert!(!is_session_not_found(404, "Session not found: s1"));
    assert!(!is_session_not_found(403, &build_not_found_body("Session not found: s1")));
}

#[test]
fn an_invalid_base_url_or_credential_is_rejected_without_being_quoted() {
    for (url, key) in [
        ("sensitive", "k"),
        ("ftp://sensitive", "k"),
        ("http://u:sensitive@h", "k"),
        ("http://h", "sensitive sensitive"),
        ("http://h", "\n"),
    ] {
        let error = Client::new(url, &key.into()).unwrap_err().to_string();
        assert!(!error.contains("sensitive"), "{error}");
    }
}

#[test]
fn only_a_well_formed_work_secret_yields_a_sessions_token() {
    let parse_token = |secret: &str| parse_sessions_token(&secret.into()).map(|token| token.expose_secret().to_owned());
    assert_eq!(parse_token("eyJzZXNzaW9uc190b2tlbiI6InQifQ").unwrap(), "t");
    assert_eq!(parse_token("\u{feff}eyJzZXNzaW9uc190b2tlbiI6InQifQ==\r\n").unwrap(), "t");
    for secret in ["", "!", "e30", "eyJzZXNzaW9uc190b2tlbiI6IiJ9"] {
        assert_eq!(parse_token(secret), None);
    }
}

#[test]
fn skills_come_from_the_agent_and_its_enabled_subagents() {
    let build_agent = |skill_id: &str, version: &str| json!({"skills": [{"skill_id": skill_id, "version": version}]});
    let session: Session = serde_json::from_value(json!({
        "id": "s", "status": "new_status", "async_tools": null,
        "resources": [{"type": "file"}, {"type": "memory_store", "memory_store_id": "m", "access": null}],
        "agent": {"skills": [{"skill_id": "a", "version": "1"}], "multiagent": {
            "agents": [build_agent("a", "2"), {"type": "advisor"}, build_agent("b", "1")],
            "subagents": {"type": "enabled", "predefined_agents": [build_agent("c", "1")]},
            "workflows": {"type": "disabled", "predefined_agents": [build_agent("d", "1")]},
        }},
    }))
    .unwrap();
    let skills = session.skills().into_iter().map(|skill| (&*skill.skill_id, skill.version.as_deref().unwrap()));
    assert_eq!(Vec::from_iter(skills), [("a", "1"), ("b", "1"), ("c", "1")]);
    assert_eq!(session.memory_stores().count(), 1);
}
