"""The events that scripted agents emit, the validation of posted events, and history pagination."""

import pytest

from harness.client import HttpError
from harness.script import bash, call, custom_call, emit, end, parallel, pause, say, start, threads, with_confirmation
from harness.session import build_result_event


@pytest.fixture
def session(env):
    return env.session()


def summarize_history(session):
    """Returns one line for each event: its type, agent name, stop reason and the indexes of the calls it lists."""
    call_ids = [call.id for call in session.get_snapshot().calls]
    lines = []
    for event in session.list_events():
        stop_reason = event.get("stop_reason", {})
        call_indexes = [str(call_ids.index(call_id)) for call_id in stop_reason.get("event_ids", [])]
        words = [
            event["type"].split(".")[1].replace("status_", ""),
            event.get("agent_name"),
            stop_reason.get("type"),
            *call_indexes,
        ]
        lines.append(" ".join(filter(None, words)))
    return lines


def test_parallel_calls_emit_the_expected_events(session):
    turn = session.send(parallel(bash("a"), custom_call("b")), say("Done."))
    session.answer_call(turn.wait_call(1), "b")
    session.answer_call(turn.wait_call(0), "a")

    assert summarize_history(session) == [
        *("message", "running", "tool_use", "custom_tool_use", "idle requires_action 0 1"),
        *("custom_tool_result", "idle requires_action 0"),
        *("tool_result", "running", "message", "idle end_turn"),
    ]
    assert [(call.text, call.results_received) for call in turn.wait()] == [("a", 1), ("b", 1)]
    tool_use_events = session.list_events("agent.tool_use", "agent.custom_tool_use")
    assert [event.get("evaluated_permission") for event in tool_use_events] == ["allow", None]


def test_subagents_emit_thread_events(session):
    turn = session.send(threads(a=[bash("1"), bash("2")], b=[end("terminated")]))
    session.answer_call(turn.wait_call(0), "1")
    session.answer_call(turn.wait_call(1), "2")

    assert summarize_history(session)[2:] == [
        *("thread_created a", "thread_created b", "thread_running a", "tool_use"),
        *("thread_running b", "thread_terminated b", "thread_idle a requires_action 0", "idle requires_action 0"),
        *("running", "thread_running a", "tool_use", "thread_idle a requires_action 1", "idle requires_action 1"),
        *("running", "thread_running a", "thread_idle a end_turn", "thread_idle primary end_turn", "idle end_turn"),
    ]
    session.send(threads(a=[bash("3")]))
    assert len({event["session_thread_id"] for event in session.list_events("agent.tool_use")}) == 1


def test_async_call_is_answered_without_an_idle_event(env):
    session = env.session(async_tools=True)
    turn = session.send(start(bash("a")), pause(600))
    session.answer_call(turn.wait_call(), "a")
    assert summarize_history(session) == ["message", "running", "tool_use", "tool_result"]
    assert session.get_snapshot().status == "running"


def test_first_confirmation_decides_whether_a_call_accepts_a_result(sim, env):
    session = env.session(agent=sim.create_agent(always_ask=True))
    turn = session.send(bash("a"), bash("b"), call("bash", permission="deny"))
    with pytest.raises(HttpError, match="does not await a result"):
        session.answer_call(turn.wait_call(0), "too soon")
    session.confirm_call(turn.wait_call(0))
    session.confirm_call(turn.wait_call(0), allow=False)
    session.answer_call(turn.wait_call(0), "a")
    session.confirm_call(turn.wait_call(1), allow=False)
    assert [(call.answered_by, call.is_error) for call in turn.wait()] == [
        ("api_key", False),
        ("server", True),
        ("server", True),
    ]


def test_interrupt_closes_the_calls_of_every_thread_and_the_next_message_runs(session):
    first_turn = session.send(
        start(with_confirmation(bash("a"))), threads(a=[custom_call("b")], b=[pause(600)]), bash("never")
    )
    second_turn = session.send(say("next"))
    assert session.list_events("user.message")[1]["processed_at"] is None
    session.interrupt()
    assert [(call.answered_by, call.is_error) for call in first_turn.wait()] == [("server", True)] * 2
    assert (first_turn.get_snapshot().stop_reason, second_turn.get_snapshot().stop_reason) == ("end_turn", "end_turn")


def test_interrupt_of_one_subagent_does_not_affect_the_others(session):
    turn = session.send(threads(a=[bash("a")], b=[bash("b")]))
    session.post_event(
        {"type": "user.interrupt", "session_thread_id": session.list_events("agent.tool_use")[0]["session_thread_id"]}
    )
    assert [call.answered_by for call in turn.get_snapshot().calls] == ["server", None]


def test_server_tool_pause_emit_and_end_steps_produce_their_events(session):
    turn = session.send(
        call("web_search", server_answers_after=0.05), pause(0.05), emit({"type": "x.new"}), end("refusal")
    )
    assert turn.wait()[0].answered_by == "server"
    assert summarize_history(session) == ["message", "running", "tool_use", "tool_result", "new", "idle refusal"]
    session.run_turn(end("terminated"))
    assert (summarize_history(session)[-1], session.get_snapshot().status) == ("terminated", "terminated")


@pytest.mark.parametrize(
    "overrides",
    [
        {"content": [{"type": "text", "text": ""}]},
        {"content": "text"},
        {"content": [], "is_error": True},
        {"content": [{"type": "image", "source": {"type": "base64", "media_type": "image/bmp", "data": "AAAA"}}]},
        {"content": [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "!"}}]},
        {"content": [{"type": "search_result", "source": "s", "title": "t", "content": []}]},
        {"session_thread_id": "sthr_1"},
        {"tool_use_id": "sevt_unknown"},
    ],
)
def test_malformed_result_is_rejected_and_the_call_stays_open(session, overrides):
    turn = session.send(bash("true"))
    with pytest.raises(HttpError, match=": 400 "):
        session.post_event(build_result_event(turn.wait_call(), "fine") | overrides)
    assert turn.wait_call().answered_at is None


def test_result_of_the_wrong_type_and_misspelled_script_are_rejected(session):
    with pytest.raises(HttpError, match="unknown variant `cal`"):
        session.send({"cal": {}})
    with pytest.raises(HttpError, match="not the call's"):
        session.post_event(
            {"type": "user.tool_result", "tool_use_id": session.send(custom_call("mine")).wait_call().id}
        )


def test_stream_replays_no_history_and_closes_when_the_session_is_deleted(env, session):
    env.set(ping_seconds=None)
    session.run_turn(say("before"))
    with env.create_client().open_event_stream(session.path) as events:
        earlier_event_count = len(session.list_events())
        session.run_turn(say("after"))
        history = session.list_events()
        session.delete()
        *live_events, last_event = events
    assert (live_events, last_event["type"]) == (history[earlier_event_count:], "session.deleted")


def test_archiving_adds_no_event_and_is_rejected_while_running(session):
    session.send(pause(600))
    with pytest.raises(HttpError, match="interrupt it first"):
        session.archive()
    session.interrupt()
    events_before = session.list_events()
    session.archive()
    assert (session.list_events(), session.api.request_json("GET", session.path)["status"]) == (
        events_before,
        "terminated",
    )
    with pytest.raises(HttpError, match=": 409 "):
        session.send()


def test_every_pagination_query_matches_the_full_history(env):
    session = env.session(history_events=40)
    history = session.list_events()
    start_time, end_time = history[5]["processed_at"], history[30]["processed_at"]
    windows = [
        ({}, history),
        ({"gt": start_time, "lte": end_time}, history[6:31]),
        ({"gte": start_time, "lt": end_time}, history[5:30]),
    ]
    for bounds, window in [*windows, ({"gt": end_time, "lt": start_time}, [])]:
        for types in ([], ["session.status_idle", "agent.tool_use", "agent.tool_use", "absent"]):
            for order, step in (("asc", 1), ("desc", -1)):
                for limit in (3, 1000):
                    query = {f"created_at[{operator}]": timestamp for operator, timestamp in bounds.items()}
                    query |= {"types[]": types, "order": order, "limit": limit}
                    expected = [event for event in window if not types or event["type"] in types][::step]
                    assert list(session.api.iterate_pages(f"{session.path}/events", query)) == expected, query


def test_long_history_can_be_preloaded(env):
    events = env.session(history_events=20_000).list_events()
    assert len({event["id"] for event in events}) == 20_000
    assert events[-1]["stop_reason"] == {"type": "end_turn"}
