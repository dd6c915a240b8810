"""The library's example programs, one for each API level."""

import os
import signal

from harness import find_binary
from harness.client import API_KEY
from harness.script import bash, custom_call


def start_example(name, env, workers, **variables):
    search_path = f"{find_binary('sandbox-runner').parent}:{os.environ['PATH']}"
    variables = {
        "ANTHROPIC_ENVIRONMENT_ID": env.id,
        "ANTHROPIC_ENVIRONMENT_KEY": env.key,
        "PATH": search_path,
        **variables,
    }
    return workers.start([find_binary(f"examples/{name}")], env.api.url, env=variables)


def test_environment_worker_serves_a_custom_tool(env, workers):
    session = env.session(custom_tools=["whoami"])
    worker = start_example("environment_worker", env, workers)
    assert [call.text for call in session.run_turn(custom_call("whoami"), bash("echo served"))] == [
        session.id,
        "served",
    ]
    worker.process.send_signal(signal.SIGINT)
    assert worker.wait() == 0
    assert session.get_work_item().state == "stopped"


def test_work_poller_drains_the_queue(env, workers):
    env.inject_work()
    session = env.session()
    worker = start_example("work_poller", env, workers)
    assert session.run_turn(bash("echo served"))[0].text == "served"
    session.terminate()
    assert worker.wait() == 0
    assert [line.partition(":")[0] for line in worker.read_output().splitlines()] == ["Idle", "SessionOver"]
    assert {work_item.state for work_item in env.list_work_items().values()} == {"stopped"}


def test_session_runner_needs_no_work_item(env, workers):
    session = env.session()
    worker = start_example("session_runner", env, workers, ANTHROPIC_SESSION_ID=session.id, ANTHROPIC_API_KEY=API_KEY)
    assert session.run_turn(bash("echo served"))[0].text == "served"
    session.terminate()
    assert worker.wait() == 0
    assert "bash -> Ok" in worker.read_output()
    assert not session.requests("heartbeat")
