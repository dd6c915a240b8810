"""The official SDK drives the simulator, and its strict validation accepts every response and event."""

import json

import anthropic
import pytest

from harness.client import API_KEY
from harness.script import bash, call, custom_call, end, say, threads, with_confirmation
from harness.session import Session
from harness.simulator import Environment
from harness.workers import Workers

TOOLSET = {"type": "agent_toolset_20260401"}


def create_strict_client(sim, **credential):
    return anthropic.Anthropic(base_url=sim.url, max_retries=0, _strict_response_validation=True, **credential).beta


@pytest.fixture
def beta(sim):
    return create_strict_client(sim, api_key=API_KEY)


def build_message(text):
    return {"type": "user.message", "content": [{"type": "text", "text": text}]}


def test_strict_client_rejects_a_malformed_event(env, beta):
    session = env.session()
    session.run_turn({"emit": {"type": "agent.tool_use", "name": 7}})
    with pytest.raises(anthropic.APIResponseValidationError):
        beta.sessions.events.list(session.id)


def test_installation_smoke_test_passes_with_the_official_worker(sim, beta, tmp_path):
    environment = Environment(sim, beta.environments.create(name="smoke", config={"type": "self_hosted"}).id)
    agent = beta.agents.create(name="smoke", model="claude-opus-5-5", tools=[TOOLSET])
    session = beta.sessions.create(agent=agent.id, environment_id=environment.id, title="t", metadata={"k": "v"})
    with Workers(tmp_path, "official") as workers, beta.sessions.events.stream(session.id) as stream:
        workers.poll(environment, "--strict")
        beta.sessions.events.send(session.id, events=[build_message("Run uname")])
        received_events = []
        for event in stream:
            received_events.append(event)
            if event.type == "session.status_idle" and event.stop_reason.type == "end_turn":
                break
        assert beta.environments.work.stats(environment.id).workers_polling == 1

    assert [event.content[0].text for event in received_events if event.type == "user.tool_result"] == ["Linux"]
    assert beta.environments.retrieve(environment.id).name == "smoke"
    assert beta.sessions.archive(session.id).status == "terminated"
    assert beta.sessions.delete(session.id).type == "session_deleted"
    with pytest.raises(anthropic.NotFoundError, match=f"Session not found: {session.id}"):
        beta.sessions.retrieve(session.id)


def test_every_simulator_event_passes_strict_validation(sim, env, beta):
    subagent = beta.agents.create(name="helper", model={"id": "claude-opus-5-5"}, tools=[TOOLSET])
    agent = beta.agents.create(
        name="lead",
        model="claude-opus-5-5",
        tools=[{**TOOLSET, "configs": [{"name": "grep", "permission_policy": {"type": "always_ask"}}]}],
        skills=[{"type": "custom", "skill_id": sim.skill("s", {"SKILL.md": ""}).id}],
        multiagent={"type": "coordinator", "agents": [subagent.id]},
    )
    script = [
        call("grep"),
        custom_call("application_tool"),
        threads(a=[end("terminated")], b=[with_confirmation(bash("b"))]),
        say("unreachable"),
    ]
    created_session = beta.sessions.create(
        agent={"type": "agent", "id": agent.id},
        environment_id=env.id,
        async_tools={"type": "enabled"},
        resources=[{"type": "memory_store", "memory_store_id": beta.memory_stores.create(name="notes").id}],
        initial_events=[build_message(json.dumps({"script": script}))],
    )
    session = Session(sim.api, created_session.id)
    session.confirm_call(session.get_snapshot().calls[0])
    session.answer_call(session.get_snapshot().calls[0], "found")
    session.answer_call(session.get_snapshot().calls[1], "failed", is_error=True)
    session.send(call("web_search", server_answers_after=0), say("said"), end("budget_reached"))
    session.interrupt()
    session.run_turn(end("terminated"))

    events = list(beta.sessions.events.list(session.id, limit=7))

    assert created_session.agent.multiagent.agents[0].name == "helper"
    assert next(event for event in events if event.type == "agent.tool_use").evaluated_permission == "ask"
    assert {event.type for event in events} == {
        *(
            f"user.{kind}"
            for kind in ("message", "interrupt", "tool_confirmation", "tool_result", "custom_tool_result")
        ),
        *(f"agent.{kind}" for kind in ("message", "tool_use", "custom_tool_use", "tool_result")),
        *(
            f"session.{scope}status_{status}"
            for scope in ("", "thread_")
            for status in ("running", "idle", "terminated")
        ),
        "session.thread_created",
    }


def test_every_work_response_passes_strict_validation(sim, env, beta):
    env.set(stop_returns_204=False)
    work_api, path_parameters = (
        create_strict_client(sim, auth_token=env.key).environments.work,
        {"environment_id": env.id},
    )
    env.session()
    work_id = work_api.poll(env.id).id
    assert work_api.ack(work_id, **path_parameters).state == "starting"
    assert work_api.heartbeat(work_id, expected_last_heartbeat="NO_HEARTBEAT", **path_parameters).lease_extended
    beta.environments.work.update(work_id, metadata={"a": "1", "b": "2"}, **path_parameters)
    beta.environments.work.update(work_id, metadata={"a": None}, **path_parameters)
    assert beta.environments.work.retrieve(work_id, **path_parameters).metadata == {"b": "2"}
    assert work_api.stop(work_id, force=True, **path_parameters).state == "stopped"
    assert [(item.id, item.secret) for item in work_api.list(env.id)] == [(work_id, None)]
    assert work_api.poll(env.id) is None


def test_every_memory_response_passes_strict_validation(beta):
    store_id = beta.memory_stores.create(name="notes").id
    memories_api, path_parameters = beta.memory_stores.memories, {"memory_store_id": store_id}
    memory_id = memories_api.create(store_id, path="/a/b.md", content="one").id
    memories_api.update(memory_id, content="two", **path_parameters)
    assert memories_api.retrieve(memory_id, **path_parameters).content == "two"
    assert [item.type for item in memories_api.list(store_id, depth=1)] == ["memory_prefix"]
    assert memories_api.delete(memory_id, **path_parameters).type == "memory_deleted"
    assert beta.memory_stores.archive(store_id).archived_at
