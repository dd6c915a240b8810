//! The work poller against a mock queue.

use std::sync::{Arc, Mutex};

use axum::extract::Request;
use sandbox_runner::agents_api::Client;
use sandbox_runner::{CancellationToken, Claim, PollerOptions, WorkPoller};
use serde_json::json;

use crate::fixture::with_timeout;

#[tokio::test]
async fn only_the_work_item_of_a_handler_that_panics_is_stopped() {
    let queue = Arc::new(Mutex::new(vec!["served", "panics_in_future", "panics_in_call"]));
    let stop_paths = Arc::new(Mutex::new(Vec::new()));
    let recorded_paths = stop_paths.clone();
    let handle_request = move |request: Request| {
        let path = request.uri().path();
        if path.ends_with("/stop") {
            recorded_paths.lock().unwrap().push(path.to_owned());
        }
        let work_id = if path.ends_with("/poll") { queue.lock().unwrap().pop() } else { None };
        std::future::ready(json!({"id": work_id, "data": {"type": "session", "id": "s"}}).to_string())
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Client::new(&format!("http://{}", listener.local_addr().unwrap()), &"dummy".into()).unwrap();
    tokio::spawn(async { axum::serve(listener, axum::Router::new().fallback(handle_request)).await });

    let poller = WorkPoller::new(client, "e", PollerOptions { drain: true, ..PollerOptions::default() });
    let mut claim_count = 0;
    let handler = |claim: Claim| {
        claim_count += 1;
        assert_ne!(claim.work.id, "panics_in_call");
        async move { assert_ne!(claim.work.id, "panics_in_future") }
    };
    with_timeout(poller.for_each(&CancellationToken::new(), handler)).await.unwrap();
    assert_eq!(claim_count, 3);
    assert_eq!(
        *stop_paths.lock().unwrap(),
        ["/v1/environments/e/work/panics_in_call/stop", "/v1/environments/e/work/panics_in_future/stop"]
    );
}
