//! Reading only the end of the history gives the same state as reading all of it, with fewer requests.

use std::sync::{Arc, Mutex};

use agents_api::SessionState;
use axum::http::request::Parts;
use serde_json::{Value, json};

use crate::events::{
    add_id_and_timestamp, allowed_call, parse_event, session_idle, thread_status, tool_call, tool_result,
};
use crate::mock_server::MockServer;

/// A mock of the endpoint that lists one session's events.
struct MockHistory {
    events: Arc<Mutex<Vec<Value>>>,
    server: MockServer,
}

impl MockHistory {
    async fn new() -> Self {
        let events = Arc::new(Mutex::new(Vec::<Value>::new()));
        let served_events = events.clone();
        let server = MockServer::start(move |request: &Parts| {
            let query = request.uri.query().unwrap();
            let parse_param = |prefix: &str| query.split('&').find_map(|pair| pair.strip_prefix(prefix)?.parse().ok());
            assert!(query.contains("order=desc"));
            let events = served_events.lock().unwrap();
            let end = parse_param("page=").unwrap_or(events.len());
            let start = end.saturating_sub(parse_param("limit=").unwrap());
            let data = Vec::from_iter(events[start..end].iter().rev());
            json!({"data": data, "next_page": (start > 0).then(|| start.to_string())}).to_string()
        })
        .await;
        Self { events, server }
    }

    /// Returns `event` with its id and timestamp.
    fn add_event(&self, event: Value) -> Value {
        let mut events = self.events.lock().unwrap();
        let event = add_id_and_timestamp(event, events.len());
        events.push(event.clone());
        event
    }

    fn add_answered_calls(&self, count: usize) {
        for _ in 0..count {
            let call_id = format!("call{}", self.events.lock().unwrap().len());
            self.add_event(allowed_call(&call_id));
            self.add_event(tool_result(&call_id));
        }
    }

    /// Updates `state`, and returns the ids of its open calls and the number of requests that were sent.
    async fn update_state(&self, state: &mut SessionState) -> (Vec<String>, usize) {
        self.server.client.update_session_state("s", state).await.unwrap();
        (get_open_call_ids(state), self.server.take_requests().len())
    }
}

fn get_open_call_ids(state: &SessionState) -> Vec<String> {
    state.open_calls().map(|call| call.id.clone()).collect()
}

#[tokio::test]
async fn earlier_turns_and_applied_events_are_not_read() {
    let history = MockHistory::new().await;
    history.add_answered_calls(1500);
    history.add_event(session_idle("end_turn", &[]));
    history.add_event(allowed_call("a"));
    let mut state = SessionState::default();
    assert_eq!(history.update_state(&mut state).await, (vec!["a".into()], 1));
    assert!(!history.server.client.update_session_state("s", &mut state).await.unwrap());
    history.server.take_requests();

    history.add_answered_calls(100);
    history.add_event(allowed_call("b"));
    assert_eq!(history.update_state(&mut state).await, (vec!["a".into(), "b".into()], 2));
}

#[tokio::test]
async fn a_call_from_an_earlier_turn_is_found_when_it_is_listed_again() {
    let history = MockHistory::new().await;
    history.add_event(allowed_call("old"));
    history.add_answered_calls(600);
    history.add_event(session_idle("end_turn", &[]));
    let mut state = SessionState::default();
    assert_eq!(history.update_state(&mut state).await, (vec![], 1));

    state.apply_event(parse_event(&history.add_event(session_idle("requires_action", &["old"]))));
    assert!(state.needs_earlier_history());
    assert_eq!(history.update_state(&mut state).await.0, ["old"]);
    assert!(!state.needs_earlier_history());
}

#[tokio::test]
async fn the_search_for_a_result_stops_at_its_call() {
    let history = MockHistory::new().await;
    history.add_answered_calls(600);
    history.add_event(allowed_call("a"));
    assert!(!history.server.client.has_tool_result("s", "a").await.unwrap());
    assert_eq!(history.server.take_requests().len(), 1);
    assert!(history.server.client.has_tool_result("s", "call0").await.unwrap());
}

/// The stream delivers some events and drops others, and the state is updated from the history at random points.
#[tokio::test]
async fn any_interleaving_of_stream_events_and_updates_matches_the_full_history() {
    for seed in 0..30 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let history = MockHistory::new().await;
        let (mut expected_state, mut state) = (SessionState::default(), SessionState::default());
        let mut call_ids = vec!["none".to_owned()];
        let mut is_connected = false;
        let first_update_index = rng.usize(..200);
        for index in 0..300 {
            let recent_call_id = call_ids[call_ids.len().saturating_sub(rng.usize(1..30))].clone();
            let thread_id = *rng.choice(&["t", "u"]).unwrap();
            let event = match rng.u8(..20) {
                0..7 => {
                    call_ids.push(format!("call{index}"));
                    let permission = *rng.choice(&[None, Some("allow"), Some("deny")]).unwrap();
                    tool_call(&call_ids[call_ids.len() - 1], permission, rng.bool().then_some(thread_id))
                }
                7..12 => tool_result(&recent_call_id),
                12..15 => session_idle("requires_action", &[&recent_call_id]),
                15 => session_idle("end_turn", &[]),
                16 => session_idle("retries_exhausted", &[]),
                17 => thread_status(thread_id, "running", "", &[]),
                18 => thread_status(thread_id, "idle", "end_turn", &[]),
                _ => thread_status(thread_id, "terminated", "", &[]),
            };
            let event = history.add_event(event);
            expected_state.apply_event(parse_event(&event));
            is_connected &= rng.u8(..20) > 0;
            let is_dropped = is_connected && rng.u8(..30) == 0;
            if is_connected && !is_dropped {
                state.apply_event(parse_event(&event));
            }
            is_connected &= !is_dropped;
            if index >= first_update_index && (state.needs_earlier_history() || rng.u8(..25) == 0) {
                history.update_state(&mut state).await;
                is_connected = true;
            }
            if is_connected {
                assert_eq!(
                    (get_open_call_ids(&state), state.turn_state()),
                    (get_open_call_ids(&expected_state), expected_state.turn_state()),
                    "seed {seed}, event {index}"
                );
            }
        }
    }
}
