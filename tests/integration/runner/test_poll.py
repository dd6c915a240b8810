"""The `poll` command: claiming work items, and serving them in process or with an `--on-work` program."""

import itertools
import json

import pytest

from harness import faults, find_binary, wait_until
from harness.script import bash, build_file_wait_command


def write_script(tmp_path, body):
    path = tmp_path / "on work"
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return path


def test_poller_serves_consecutive_sessions_and_continues_after_a_failed_work_item(env, workers):
    failing_session, healthy_session = env.session(), env.session()
    failing_session.fault(faults.PROXY_404, "session")
    turn = healthy_session.send(bash("echo kept > file"))
    worker = workers.poll(env, "--max-idle", "50ms", "--worker-id", "mine", "--reclaim-older-than-ms", 7000)
    turn.wait()
    assert healthy_session.wait_stopped().worker_id == "mine"
    assert healthy_session.run_turn(bash("cat file"))[0].text == "kept"
    assert env.requests("poll")[0].query == {"block_ms": ["999"], "reclaim_older_than_ms": ["7000"]}
    assert worker.terminate() == 0


def test_consecutive_polls_have_no_delay(env, workers):
    workers.poll(env, "--block-ms", 100)
    polls = wait_until(lambda: env.requests("poll")[1:][5:] and env.requests("poll"), "seven polls")
    assert min(later.at - earlier.finished_at for earlier, later in itertools.pairwise(polls[:5])) < 0.5


def test_drain_stops_non_session_work_and_exits_when_the_queue_is_empty(env, workers):
    env.inject_work("healthcheck")
    env.inject_work("something_new")
    turn = env.session().send(bash("true"))
    assert workers.poll(env, "--drain", "--block-ms", 0, "--max-idle", "50ms").wait() == 0
    assert [(work_item.state, len(work_item.runs)) for work_item in env.list_work_items().values()] == [
        ("stopped", 1)
    ] * 3
    assert turn.get_snapshot().stop_reason == "end_turn"


def test_max_sessions_gives_each_session_a_workdir_and_leaves_the_excess_queued(env, workers):
    sessions = [env.session(), env.session(id=f"../{env.id}"), env.session()]
    turns = [session.send(bash("pwd")) for session in sessions]
    workers.poll(env, "--max-sessions", 2, "--max-idle", "0")
    safe_id_workdir, unsafe_id_workdir = (turn.wait()[0].text for turn in turns[:2])
    assert safe_id_workdir == str(workers.workdir / sessions[0].id)
    assert unsafe_id_workdir.startswith(f"{workers.workdir}/id.")
    assert env.get_stats()["depth"] == 1
    sessions[0].terminate()
    assert turns[2].wait()[0].text == str(workers.workdir / sessions[2].id)


@pytest.mark.parametrize("effect", [faults.LOSE_RESPONSE, faults.DROP, faults.status(503)], ids=str)
def test_failed_poll_or_ack_loses_no_work_item(env, workers, effect):
    turn = env.session().send(bash("echo served"))
    env.fault(faults.status(500), "poll", count=1)
    env.fault(effect, "ack", count=1)
    workers.poll(env)
    assert turn.wait()[0].text == "served"


def test_retry_after_delays_the_next_poll(env, workers):
    env.fault(faults.status(429, retry_after=0.7), "poll", count=1)
    assert workers.poll(env, "--drain", "--block-ms", 0).wait() == 0
    rejected_poll, next_poll = env.requests("poll")
    assert next_poll.at - rejected_poll.at >= 0.7


@pytest.mark.parametrize(("key", "expected_error"), [("sk-ant-oat01-dummy", "401"), (None, "--environment-key")])
def test_rejected_or_missing_key_exits_1(env, workers, key, expected_error):
    worker = workers.poll(env, env={"ANTHROPIC_ENVIRONMENT_KEY": key})
    assert worker.wait() == 1
    assert expected_error in worker.read_output()


def test_on_work_program_receives_the_work_item_and_variables_and_the_item_is_stopped(env, workers, tmp_path):
    healthcheck_id = env.inject_work()
    session = env.session()
    program = write_script(tmp_path, "cat >> item; env > variables; echo $# arguments; exit 3")
    inherited_variables = {"ANTHROPIC_API_KEY": "dummy", "ANTHROPIC_WORK_SECRET": "stale", "OTHER": "kept"}
    worker = workers.poll(env, "--on-work", program, "--drain", "--block-ms", 0, env=inherited_variables)
    assert worker.wait() == 0
    work_item = json.loads((workers.workdir / "item").read_text())
    assert work_item["data"]["id"] == session.id and work_item["secret"]
    variables = dict(line.partition("=")[::2] for line in (workers.workdir / "variables").read_text().splitlines())
    names = ["ENVIRONMENT_ID", "ENVIRONMENT_KEY", "WORK_ID", "SESSION_ID", "API_KEY", "WORK_SECRET"]
    expected = [env.id, env.key, work_item["id"], session.id, "dummy", None]
    assert [variables.get(f"ANTHROPIC_{name}") for name in names] == expected
    assert variables["OTHER"] == "kept" and "0 arguments" in worker.read_output()
    assert session.get_work_item().state == env.list_work_items()[healthcheck_id].state == "stopped"
    assert not session.requests("heartbeat")


def test_no_auto_stop_lets_the_program_leave_a_runner_in_the_background(env, workers, tmp_path):
    session = env.session()
    turn = session.send(bash(f"{build_file_wait_command('go')}; echo served"))
    program = write_script(tmp_path, f"'{find_binary('sandbox-runner')}' run --max-idle 50ms &")
    assert workers.poll(env, "--on-work", program, "--no-auto-stop", "--drain", "--block-ms", 0).wait() == 0
    (workers.workdir / "go").touch()
    assert turn.wait()[0].text == "served"
    assert not session.wait_stopped().stopped_mid_turn


def test_signal_is_forwarded_to_the_on_work_program(env, workers, tmp_path):
    session = env.session()
    program = write_script(tmp_path, "trap 'echo terminated; exit' TERM; echo started; while :; do sleep 0.02; done")
    worker = workers.poll(env, "--on-work", program)
    worker.wait_output("started")
    assert worker.terminate() == 0
    assert "terminated" in worker.read_output()
    assert session.get_work_item().state == "stopped"


@pytest.mark.parametrize("program", ["no-such-program", "./no-such-program", "/dev/null"])
def test_missing_on_work_program_exits_1_before_any_poll(env, workers, program):
    worker = workers.poll(env, "--on-work", program)
    assert worker.wait() == 1
    assert program in worker.read_output()
    assert not env.requests("poll")


def test_on_work_program_that_cannot_start_does_not_drain_the_queue(env, workers, tmp_path):
    env.session()
    env.session()
    program = write_script(tmp_path, "")
    program.write_text("#!/no/such/interpreter\n")
    assert workers.poll(env, "--on-work", program).wait() == 1
    assert env.get_stats()["depth"] == 1
