//! The memory that concurrent history reads need. It is a separate binary, because it measures the whole process.

#![cfg(target_os = "linux")]

use agents_api::Client;
use bytes::Bytes;
use serde_json::{Value, json};
use tokio::task::JoinSet;

const SESSION_COUNT: usize = 60;

fn read_peak_memory_mib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    value.trim().trim_end_matches(" kB").parse::<usize>().unwrap() >> 10
}

/// Reads the state of every session concurrently. Each has the history `events`, with one open call.
async fn read_session_states(events: Vec<Value>, expected_input_bytes: usize) {
    let body = Bytes::from(Value::from_iter([("data", events)]).to_string());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Client::new(&format!("http://{}", listener.local_addr().unwrap()), &"dummy".into()).unwrap();
    let router = axum::Router::new().fallback(move || std::future::ready(body.clone()));
    tokio::spawn(async { axum::serve(listener, router).await });

    let mut reads = JoinSet::new();
    for _ in 0..SESSION_COUNT {
        let client = client.with_timeout(std::time::Duration::from_secs(300));
        reads.spawn(async move {
            let state = client.get_session_state("s").await.unwrap();
            Vec::from_iter(state.open_calls().map(|call| call.input.get().len()))
        });
    }
    assert_eq!(reads.join_all().await, [[expected_input_bytes]; SESSION_COUNT]);
}

#[tokio::test]
async fn concurrent_reads_of_large_results_and_inputs_stay_within_a_budget() {
    let text = "x".repeat(4 << 20);
    let build_call = |input: &str| json!({"type": "agent.tool_use", "id": "a", "name": "write", "evaluated_permission": "allow", "input": input});
    let results = (0..4).map(|index| {
        json!({"type": "user.tool_result", "id": format!("e{index}"), "tool_use_id": "b", "content": [{"text": text}]})
    });
    read_session_states(results.chain([build_call("")]).collect(), 2).await;
    read_session_states(vec![build_call(&text)], text.len() + 2).await;
    let peak_mib = read_peak_memory_mib();
    assert!(peak_mib < 200, "the peak memory was {peak_mib} MiB");
}
