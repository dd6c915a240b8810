//! Executables, and MCP servers that fail to start. The Python integration tests cover working MCP servers.

use runner_protocol::CustomTools;
use serde_json::{Value, json};
use tool_protocol::{CallRequest, CallStatus};

use crate::fixture::{TestSession, assert_contains, build_call, get_text};

async fn start_with_custom_tools(declarations: &str) -> TestSession {
    TestSession::start_with_config(|_, config| config.custom_tools = CustomTools::parse(declarations).unwrap()).await
}

fn build_custom_call(name: &str, input: Value) -> CallRequest {
    CallRequest { is_custom: true, ..build_call(name, &input) }
}

#[tokio::test]
async fn executable_receives_json_and_returns_its_stdout() {
    let session = start_with_custom_tools(
        r#"
        tools:
        - {name: bash, command: [cat]}
        - {name: fail, command: [sh, -c, 'echo out; echo why >&2; exit 4']}
        - {name: missing, command: [no-such-program]}
        - {name: quiet, command: [sh, -c, 'echo noise >&2; echo "x=$x"; ls']}
        "#,
    )
    .await;
    assert_eq!(session.custom_tool_names, ["bash", "fail", "missing", "quiet"]);
    session.run_bash("export x=1; touch here").await;
    let input = json!({"command": "touch ran; $(x)"});
    assert_eq!(get_text(&session.send_call(build_custom_call("bash", input.clone())).await), input.to_string());
    let large_input = json!({"text": "x".repeat(3 << 20)});
    assert_eq!(get_text(&session.send_call(build_custom_call("quiet", large_input.clone())).await), "x=\nhere");
    let echoed = get_text(&session.send_call(build_custom_call("bash", large_input)).await);
    assert!(echoed.len() < 91_000 && echoed.ends_with("x\"}"));

    for (name, expected) in
        [("fail", "out\nwhy\n[exit code 4]"), ("missing", "no-such-program: No such file"), ("read", "no custom tool")]
    {
        let result = session.send_call(build_custom_call(name, json!({}))).await;
        assert!(result.output.is_error);
        assert_contains(&get_text(&result), expected);
    }
}

#[tokio::test]
async fn executable_leaves_no_process_running() {
    let session = start_with_custom_tools(
        "
        tools:
        - {name: daemon, command: [sh, -c, 'setsid sleep 700 & echo done']}
        - {name: slow, command: [sh, -c, 'setsid sleep 701 & sleep 702'], timeout: 200ms}
        - {name: stuck, command: [sh, -c, 'setsid sleep 703 & >started; sleep 704']}
        ",
    )
    .await;
    session.run_bash("(setsid sleep 600 &)").await;
    assert_eq!(get_text(&session.send_call(build_custom_call("daemon", json!({}))).await), "done");
    let slow_result = session.send_call(build_custom_call("slow", json!({}))).await;
    assert_eq!(slow_result.status, CallStatus::TimedOut);
    assert_contains(&get_text(&slow_result), "tool 'slow' timed out after 0.2s");
    let cancelled_result = session.send_and_cancel(build_custom_call("stuck", json!({}))).await;
    assert_eq!(cancelled_result.status, CallStatus::Interrupted);
    session.wait_for_sleep_processes(&["600"]).await;
}

#[tokio::test]
async fn unavailable_mcp_server_error_gives_its_name_and_the_cause() {
    // The socket is bound but not listening, so connections are refused and no other process can take the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    let session = start_with_custom_tools(&format!(
        "
        mcpServers:
        - {{name: web, url: 'http://{address}/mcp?token=hunter2', tools: [a], timeout: 1s}}
        - {{name: local, command: [sh, -c, 'echo no module >&2; exit 1'], tools: [b]}}
        "
    ))
    .await;
    assert_eq!(session.custom_tool_names, ["a", "b"]);
    let http_error = get_text(&session.send_call(build_custom_call("a", json!({}))).await);
    assert_contains(&http_error, "MCP server \"web\" is not available");
    assert!(!http_error.contains("hunter2"), "{http_error}");
    let stdio_error = get_text(&session.send_call(build_custom_call("b", json!({}))).await);
    assert_contains(&stdio_error, "exit code 1\nno module");
}

#[tokio::test]
async fn mcp_server_that_cannot_list_its_tools_affects_no_other_tool() {
    let session =
        start_with_custom_tools("{tools: [{name: a, command: [cat]}], mcpServers: [{name: x, command: [nowhere]}]}")
            .await;
    assert_eq!(session.custom_tool_names, ["a"]);
    assert_eq!(get_text(&session.send_call(build_custom_call("a", json!({}))).await), "{}");
    assert!(session.client.may_serve_mcp_tool("unknown"));
    let failures = Vec::from_iter(session.client.list_mcp_failures().into_values());
    assert_contains(&failures.concat(), "MCP server \"x\" is not available: nowhere");
}
