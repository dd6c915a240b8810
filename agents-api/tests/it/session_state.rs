//! The rules for which tool calls may start.

use agents_api::{SessionState, ToolCall, ToolConcurrency, ToolKind, TurnState};
use serde_json::{Value, json};

use crate::events::{
    add_id_and_timestamp, allowed_call, parse_event, session_idle, thread_status, tool_call, tool_confirmation,
    tool_result,
};

#[derive(Default)]
struct Scenario {
    state: SessionState,
    event_count: usize,
    concurrency: ToolConcurrency,
}

impl Scenario {
    /// Applies `event`, and asserts which built-in calls may start afterwards.
    #[track_caller]
    fn apply_and_expect(&mut self, event: Value, expected_call_ids: &[&str]) -> &mut Self {
        self.event_count += 1;
        self.state.apply_event(parse_event(&add_id_and_timestamp(event, self.event_count)));
        let calls = self.state.startable_calls(self.concurrency, ToolCall::is_builtin);
        assert_eq!(Vec::from_iter(calls.iter().map(|call| &call.id)), expected_call_ids);
        self
    }
}

#[test]
fn a_call_is_open_from_its_event_to_its_result() {
    Scenario::default()
        .apply_and_expect(allowed_call("a"), &["a"])
        .apply_and_expect(allowed_call("a"), &["a"])
        .apply_and_expect(tool_result("a"), &[])
        .apply_and_expect(session_idle("requires_action", &["a"]), &[])
        .apply_and_expect(tool_result("early"), &[])
        .apply_and_expect(allowed_call("early"), &[]);
}

#[test]
fn a_call_without_a_permission_starts_only_after_requires_action_lists_it() {
    Scenario::default()
        .apply_and_expect(tool_call("a", None, None), &[])
        .apply_and_expect(session_idle("requires_action", &["a", "b"]), &["a"])
        .apply_and_expect(tool_call("b", None, None), &["a", "b"]);
}

#[test]
fn only_the_first_confirmation_counts_and_only_allow_allows() {
    Scenario::default()
        .apply_and_expect(tool_call("denied", Some("deny"), None), &[])
        .apply_and_expect(tool_confirmation("denied", "allow"), &[])
        .apply_and_expect(tool_call("a", Some("a_new_value"), None), &[])
        .apply_and_expect(tool_confirmation("a", "maybe"), &[])
        .apply_and_expect(tool_confirmation("a", "allow"), &[])
        .apply_and_expect(tool_confirmation("b", "allow"), &[])
        .apply_and_expect(tool_call("b", Some("ask"), None), &["b"])
        .apply_and_expect(tool_confirmation("b", "deny"), &["b"]);
}

#[test]
fn an_undecided_call_blocks_its_thread_until_an_idle_status_omits_it() {
    Scenario::default()
        .apply_and_expect(tool_call("ask", Some("ask"), None), &[])
        .apply_and_expect(allowed_call("later"), &[])
        .apply_and_expect(tool_call("other", Some("allow"), Some("t")), &["other"])
        .apply_and_expect(session_idle("requires_action", &["ask", "later"]), &["other"])
        .apply_and_expect(session_idle("requires_action", &["later"]), &["later", "other"]);
}

#[test]
fn undecided_async_grader_and_unserved_calls_block_nothing() {
    Scenario { concurrency: ToolConcurrency::Async, ..Scenario::default() }
        .apply_and_expect(tool_call("ask", Some("ask"), None), &[])
        .apply_and_expect(allowed_call("later"), &["later"]);
    Scenario::default()
        .apply_and_expect(tool_call("ask", Some("ask"), Some("grader")), &[])
        .apply_and_expect(tool_call("later", None, Some("grader")), &["later"]);
    Scenario::default()
        .apply_and_expect(json!({"type": "agent.custom_tool_use", "name": "bash", "evaluated_permission": "ask"}), &[])
        .apply_and_expect(allowed_call("later"), &["later"]);
}

#[test]
fn the_end_of_a_turn_drops_calls_without_closing_them() {
    let mut scenario = Scenario::default();
    scenario
        .apply_and_expect(allowed_call("a"), &["a"])
        .apply_and_expect(tool_call("unlisted", None, None), &["a"])
        .apply_and_expect(session_idle("retries_exhausted", &[]), &["a"])
        .apply_and_expect(session_idle("a_new_reason", &[]), &[]);
    assert!(!scenario.state.is_call_closed("a"));
    assert_eq!((scenario.state.turn_state(), scenario.state.idle_since().unwrap().as_second()), (TurnState::Ended, 4));
    scenario.apply_and_expect(thread_status("t", "idle", "end_turn", &[]), &[]);
    assert_eq!(scenario.state.idle_since().unwrap().as_second(), 5);
    scenario.apply_and_expect(session_idle("requires_action", &["a"]), &["a"]);
    assert_eq!((scenario.state.turn_state(), scenario.state.idle_since()), (TurnState::RequiresAction, None));
}

#[test]
fn a_subagents_calls_close_with_its_thread() {
    let mut scenario = Scenario::default();
    scenario
        .apply_and_expect(tool_call("a", None, Some("t")), &["a"])
        .apply_and_expect(tool_call("b", None, Some("t")), &["a", "b"])
        .apply_and_expect(thread_status("t", "idle", "requires_action", &["b"]), &["b"])
        .apply_and_expect(thread_status("t", "idle", "retries_exhausted", &[]), &[]);
    assert!(scenario.state.is_call_closed("a") && !scenario.state.is_call_closed("b"));
    scenario
        .apply_and_expect(thread_status("t", "idle", "requires_action", &["a"]), &["a"])
        .apply_and_expect(thread_status("t", "terminated", "", &[]), &[])
        .apply_and_expect(tool_call("c", None, Some("t")), &[])
        .apply_and_expect(thread_status("t", "running", "", &[]), &["c"]);
    assert!(scenario.state.is_call_closed("a") && scenario.state.is_call_closed("b"));
}

#[test]
fn async_tools_give_each_tool_its_own_concurrency_key() {
    use ToolConcurrency::{Async, Sequential};
    use ToolKind::{AgentToolset, Custom};
    let get_key = |id: &str, name: &str, kind, concurrency| {
        let (id, name) = (id.to_owned(), name.to_owned());
        let call = ToolCall { id, name, kind, input: Box::default(), permission: None, thread_id: None };
        SessionState::default().concurrency_key(&call, concurrency)
    };
    assert_eq!(get_key("a", "bash", AgentToolset, Sequential), get_key("b", "mine", Custom, Sequential));
    assert_eq!(get_key("a", "write", AgentToolset, Async), get_key("b", "edit", AgentToolset, Async));
    assert_ne!(get_key("a", "bash", AgentToolset, Async), get_key("b", "read", AgentToolset, Async));
    assert_ne!(get_key("a", "mine", Custom, Async), get_key("b", "mine", Custom, Async));
}

#[test]
fn unrecognized_and_malformed_events_are_ignored() {
    Scenario::default()
        .apply_and_expect(allowed_call("a"), &["a"])
        .apply_and_expect(json!({"type": "span.new", "name": {}, "result": [1], "stop_reason": 3}), &["a"])
        .apply_and_expect(json!({"type": "agent.tool_use", "name": 7}), &["a"])
        .apply_and_expect(json!({}), &["a"]);
}

/// A dispatcher stores the startable calls, and computes them again only when the schedule is not current.
#[test]
fn a_current_schedule_has_only_lost_closed_calls() {
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut state = SessionState::default();
        let mut stored_ids = Vec::<String>::new();
        for index in 0..100_usize {
            let [call_id, other_id] = [(); 2].map(|()| format!("call{}", index.saturating_sub(rng.usize(..8))));
            let permission = rng.choice([None, Some("allow"), Some("allow"), Some("ask")]).unwrap();
            let event = match rng.u8(..16) {
                0..6 => tool_call(&format!("call{index}"), permission, (rng.u8(..4) == 0).then_some("t")),
                6..10 => tool_result(&call_id),
                10..13 => session_idle("requires_action", &[&call_id, &other_id]),
                13 => tool_confirmation(&call_id, "allow"),
                14 => thread_status("t", "idle", "requires_action", &[&call_id]),
                _ => session_idle("end_turn", &[]),
            };
            state.apply_event(parse_event(&add_id_and_timestamp(event, index)));
            let calls = state.startable_calls(ToolConcurrency::Sequential, ToolCall::is_builtin);
            let expected_ids = Vec::from_iter(calls.iter().map(|call| call.id.clone()));
            if state.is_schedule_current() {
                stored_ids.retain(|id| !state.is_call_closed(id));
                assert_eq!(stored_ids, expected_ids, "seed {seed}, event {index}");
            }
            stored_ids = expected_ids;
            state.mark_schedule_current();
        }
    }
}

#[test]
fn a_result_and_the_list_of_the_remaining_calls_keep_the_schedule_current() {
    let mut scenario = Scenario::default();
    scenario.apply_and_expect(allowed_call("a"), &["a"]).apply_and_expect(allowed_call("b"), &["a", "b"]);
    scenario.state.mark_schedule_current();
    scenario
        .apply_and_expect(tool_result("a"), &["b"])
        .apply_and_expect(session_idle("requires_action", &["b"]), &["b"]);
    assert!(scenario.state.is_schedule_current());
}
