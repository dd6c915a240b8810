"""The official Python worker completes sessions against the simulator, with the SDK's strict validation on."""

import pytest

from harness.resources import Executable
from harness.script import bash, custom_call, edit, glob, grep, parallel, read, say, threads, with_confirmation, write
from harness.workers import Workers

WORKER_FLAGS = ["--strict", "--max-idle", "500ms"]


@pytest.fixture
def official_workers(tmp_path):
    with Workers(tmp_path, "official") as workers:
        yield workers


def test_official_worker_serves_tools_a_skill_and_memory(sim, env, official_workers, tmp_path):
    skill = sim.skill("greet", {"SKILL.md": "# Greet", "run.sh": Executable("#!/bin/sh\necho greetings")})
    # The count exceeds the page size of both list views, so the worker must follow cursors.
    initial_memories = {f"/old/{number}.md": f"fact {number}" for number in range(120)}
    store, mount_path = sim.store({**initial_memories, "/todo.md": "one", "/stale.md": "x"}), tmp_path / "notes"
    session = env.session(skills=[skill], memory=[store.at(mount_path)])
    turn = session.send(
        bash("skills/greet/run.sh"),
        write("a.txt", "alpha\n"),
        edit("a.txt", "alpha", "beta"),
        parallel(read("a.txt"), glob("*.txt"), grep("beta")),
        read(mount_path / "old/119.md"),
        edit(mount_path / "todo.md", "one", "two"),
        bash(f"echo -n fresh > {mount_path}/new.md; rm {mount_path}/stale.md"),
        say("Done."),
    )
    worker = official_workers.poll(env, *WORKER_FLAGS)

    calls = turn.wait()
    run = session.wait_stopped()

    file_path = official_workers.workdir / "a.txt"
    assert [call.is_error for call in calls] == [False] * 9
    texts = [call.text for call in calls]
    assert texts[0] == "greetings"
    assert texts[3:7] == ["beta\n", str(file_path), f"{file_path}:1:beta\n", "fact 119"]
    assert store.memories() == {**initial_memories, "/todo.md": "two", "/new.md": "fresh"}
    assert (run.stopped_by, run.stopped_mid_turn) == ("sessions_token", False)
    assert [request for request in env.requests() if (request.status or 0) >= 400] == []
    assert worker.read_output() == ""

    # A second message queues the same item again, with a new secret.
    assert session.run_turn(read(mount_path / "new.md"))[0].text == "fresh"
    assert len(session.get_work_item().runs) == 2


def test_official_worker_handles_confirmations_threads_and_application_tools(sim, env, official_workers):
    subagent = sim.create_agent(skills=[sim.skill("subagent", {"SKILL.md": "for the subagent"})])
    session = env.session(agent=sim.create_agent(subagents=[subagent], custom_tools=["lookup"]), history_events=2500)
    turn = session.send(
        with_confirmation(bash("echo allowed")),
        with_confirmation(bash("touch denied")),
        custom_call("lookup"),
        threads(left=[bash("x=1"), bash("echo $x")], right=[read("skills/subagent/SKILL.md")]),
    )
    worker = official_workers.run(env.claim(), *WORKER_FLAGS)
    session.wait_stream()
    session.confirm_call(turn.wait_call(0))
    session.confirm_call(turn.wait_call(1), allow=False)
    session.answer_call(turn.wait_call(2), "found")

    calls = turn.wait()

    assert [(call.thread, call.answered_by, call.text) for call in calls] == [
        (None, "sessions_token", "allowed"),
        (None, "server", "The user denied this call."),
        (None, "api_key", "found"),
        ("left", "sessions_token", "(no output)"),
        ("right", "sessions_token", "for the subagent"),
        ("left", "sessions_token", "1"),
    ]
    assert worker.wait() == 0
    assert not (official_workers.workdir / "denied").exists()
