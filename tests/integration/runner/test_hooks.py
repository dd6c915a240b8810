"""The setup and afterRun hooks. A hook's working directory is `hooks`, a sibling of the workspace `work`."""

import json

import pytest

from differential.fixture import is_running
from harness import faults, wait_until
from harness.script import bash, build_file_wait_command
from integration.runner.canary import FakeCanary
from integration.runner.pod import Pod

SHORT_IDLE_FLAGS = ("--max-idle", "50ms")
BLOCKING_SCRIPT = f"touch ../work/waiting; {build_file_wait_command('go')}"
SLEEP_SCRIPT = "setsid sleep 600 & echo $! > pid.new; mv pid.new pid; sleep 600"


def build_hook(script, **fields):
    return {"command": ["bash", "-c", script], **fields}


def start_with_hooks(pod, *flags, **hooks_config):
    pod.start(pod.start_hooks(hooks_config), *flags)


def test_hooks_receive_the_session_as_json_and_keep_their_own_environment(env, pod):
    metadata = {"repository": "$(touch injected)'\"\n; é"}
    session = env.session(metadata=metadata)
    turn = session.send(bash("env"))
    script = 'cat > $0.json; echo "$SESSION_ID $ANTHROPIC_API_KEY $PWD $1" > $0.txt; echo output of $0'
    hooks_config = {name: {"command": ["bash", "-c", script, name, "$HOME *"]} for name in ("setup", "afterRun")}
    pod.start(pod.start_hooks(hooks_config, {"ANTHROPIC_API_KEY": "hook-api-key"}), *SHORT_IDLE_FLAGS, run=3)

    assert pod.wait_report() == ("Idle", {"stopped", "clean", "ranTools"})
    assert (pod.problems, pod.hooks.wait()) == ({}, 0)
    hook_directory = pod.hooks.workdir
    expected_input = {"id": session.id, "metadata": metadata, "run": 3, "workspace": str(pod.workers.workdir)}
    assert json.loads((hook_directory / "setup.json").read_text()) == expected_input
    assert json.loads((hook_directory / "afterRun.json").read_text()) == {**expected_input, "outcome": "Idle"}
    assert (hook_directory / "setup.txt").read_text() == f"{session.id} hook-api-key {hook_directory} $HOME *\n"
    assert pod.hooks.read_output() == "output of setup\noutput of afterRun\n"
    assert "hook-api-key" not in turn.wait()[0].text
    assert not list(pod.workers.scratch_directory.rglob("injected"))


def test_setup_runs_once_in_an_empty_workspace_and_after_run_runs_every_time(sim, env, workers):
    session = env.session(skills=[sim.skill("greet", {"SKILL.md": ""})])
    setup = build_hook('sleep 0.2; echo "setup [$(ls -A ../work)]" >> log; touch ../work/input')
    for _ in range(2):
        turn = session.send(bash("ls"))
        start_with_hooks(
            pod := Pod(env, workers), *SHORT_IDLE_FLAGS, setup=setup, afterRun=build_hook("echo after >> log")
        )
        assert turn.wait()[0].text == "input\nskills"
        assert pod.wait_report()[0] == "Idle"
    assert (pod.hooks.workdir / "log").read_text() == "setup []\nafter\nafter\n"


def test_setup_hook_added_later_does_not_run_in_a_used_workspace(env, workers, pod):
    session = env.session()
    session.send(bash("touch mine"))
    pod.start(*SHORT_IDLE_FLAGS)
    assert pod.wait_report()[0] == "Idle"
    turn = session.send(bash("ls"))
    start_with_hooks(Pod(env, workers), setup=build_hook("touch ../work/input"))
    assert turn.wait()[0].text == "mine"


@pytest.mark.parametrize(
    ("setup", "expected_cause", "expected_detail"),
    [
        (build_hook("seq 100000; echo sensitive-text; exit 3"), "ended with exit code 3", "sensitive-text"),
        (build_hook("sleep 600", timeout="200ms"), "timed out after 200ms", ""),
        ({"command": ["no-such-program"]}, "cannot be started: no-such-program", ""),
        ({"command": "sensitive-text"}, "is not declared correctly", "SANDBOX_RUNNER_HOOKS"),
    ],
    ids=["exit", "timeout", "missing", "malformed"],
)
def test_setup_failure_is_the_result_of_each_call_and_the_next_run_retries(
    env, workers, pod, setup, expected_cause, expected_detail
):
    session = env.session()
    turn = session.send(bash("touch ran"), bash("touch ran"))
    start_with_hooks(pod, "--max-idle", "0", setup=setup, afterRun=build_hook("touch ../work/after"))
    for call in turn.wait():
        assert call.is_error and f"the setup hook {expected_cause}" in call.text and "sensitive-text" not in call.text
    assert pod.wait_report()[0] == "Idle"
    assert expected_cause in pod.problems["SetupHookFailed"] and expected_detail in pod.problems.pop("SetupHookFailed")
    assert not pod.problems and "sensitive-text" not in pod.report_message + pod.runner.read_output()
    assert not session.wait_stopped().stopped_mid_turn

    turn = session.send(bash("ls"))
    start_with_hooks(Pod(env, workers), setup=build_hook("touch ../work/input"))
    assert turn.wait()[0].text == "input"


def test_setup_waits_for_the_network_policy(env, pod):
    turn = env.session().send(bash("ls"))
    with FakeCanary() as canary:
        canary.open_control_port()
        start_with_hooks(pod, "--network-canary", canary.control_address, setup=build_hook("touch ../work/input"))
        canary.wait_probes(6)
        assert not (pod.workers.workdir / "input").exists()
        canary.block_canary_port()
        assert turn.wait()[0].text == "input"


def test_sigterm_during_setup_kills_the_hook_and_keeps_the_call_open_and_the_lease_active(env, pod):
    session = env.session()
    session.send(bash("true"))
    start_with_hooks(pod, setup=build_hook(SLEEP_SCRIPT), afterRun=build_hook("touch after"))
    wait_until((pod.hooks.workdir / "pid").exists, "the hook to start")
    pod.runner.terminate()
    assert pod.wait_report() == ("Cancelled", {"clean"})
    assert pod.hooks.wait() == 0
    assert not is_running(pod.hooks.workdir / "pid") and not (pod.hooks.workdir / "after").exists()
    assert (session.get_snapshot().calls[0].results_received, session.get_work_item().state) == (0, "active")


def test_restarted_runner_reruns_an_unfinished_setup(env, pod):
    turn = env.session().send(bash("ls"))
    socket_flag = pod.start_hooks(
        {"setup": build_hook(f"if [ -e pid ]; then touch ../work/input; else {SLEEP_SCRIPT}; fi")}
    )
    pod.start(socket_flag)
    wait_until((pod.hooks.workdir / "pid").exists, "the hook to start")
    pod.runner.kill()
    pod.start_runner(socket_flag)
    assert turn.wait()[0].text == "input"
    assert not is_running(pod.hooks.workdir / "pid")


def test_after_run_runs_after_process_cleanup_and_memory_sync_and_before_the_stop(sim, env, pod, tmp_path):
    store = sim.store({"/old.md": "", "/other.md": ""})
    env.set(lease_ttl_seconds=6)
    session = env.session(memory=[store.at(tmp_path / "notes")])
    session.send(bash(f"rm {tmp_path}/notes/old.md; setsid sleep 600 & echo $! > pid"))
    start_with_hooks(pod, *SHORT_IDLE_FLAGS, afterRun=build_hook(BLOCKING_SCRIPT))
    pod.wait_file("waiting")
    assert not is_running(pod.workers.workdir / "pid")
    assert store.memories() == {"/other.md": ""}

    heartbeat_count = session.get_work_item().runs[0].heartbeats
    wait_until(lambda: session.get_work_item().runs[0].heartbeats > heartbeat_count, "a heartbeat during the hook")
    assert not session.requests("stop")
    (pod.hooks.workdir / "go").touch()
    assert pod.wait_report() == ("Idle", {"stopped", "clean", "ranTools"})


def test_message_during_after_run_keeps_the_work_item_active_for_the_next_pod(env, pod):
    session = env.session()
    start_with_hooks(pod, *SHORT_IDLE_FLAGS, afterRun=build_hook(BLOCKING_SCRIPT))
    pod.wait_file("waiting")
    session.send(bash("true")).wait_call()
    (pod.hooks.workdir / "go").touch()
    assert pod.wait_report() == ("Idle", {"clean"})
    assert session.get_work_item().state == "active"


@pytest.mark.parametrize(
    ("after_run", "expected_message"),
    [
        (build_hook("echo no bucket >&2; exit 1"), "the afterRun hook ended with exit code 1: no bucket"),
        (build_hook("setsid sleep 600 & sleep 600", timeout="200ms"), "the afterRun hook timed out after 200ms"),
        (build_hook("kill -9 $PPID; sleep 600"), "the afterRun hook was interrupted"),
    ],
    ids=["exit", "timeout", "container"],
)
def test_after_run_failure_is_reported_and_the_work_item_is_stopped(env, pod, after_run, expected_message):
    env.session().send(bash("true"))
    start_with_hooks(pod, *SHORT_IDLE_FLAGS, afterRun=after_run)
    assert pod.wait_report() == ("Idle", {"stopped", "clean", "ranTools"})
    assert pod.problems["AfterRunHookFailed"].startswith(expected_message)


def test_pod_deletion_during_a_turn_saves_memory_runs_after_run_and_keeps_the_lease(sim, env, pod, tmp_path):
    """The operator deletes the Pod to end a session that exceeds its limits."""
    store = sim.store()
    session = env.session(memory=[store.at(tmp_path / "notes")])
    turn = session.send(bash(f"echo last > {tmp_path}/notes/a.md; touch started; sleep 600"), bash("true"))
    start_with_hooks(pod, "--memory-sync-interval", "1h", afterRun=build_hook("cat > session"))
    pod.wait_file("started")
    # The fault delays the runner's shutdown, so the other containers receive SIGTERM before the runner calls them.
    with session.fault(faults.status(503), "send") as send_fault:
        for container in (pod.hooks, pod.sandbox, pod.runner):
            container.process.terminate()
        send_fault.wait_hits(2)

    assert pod.wait_report() == ("Cancelled", {"clean", "ranTools"})
    assert pod.hooks.wait() == pod.sandbox.wait() == 0
    assert "stopped" in turn.wait_call(0).text
    assert store.memories() == {"/a.md": "last\n"}
    assert json.loads((pod.hooks.workdir / "session").read_text())["outcome"] == "Cancelled"
    assert session.get_work_item().state == "active"


def test_hook_server_of_a_warm_pod_exits_with_its_runner(pod):
    pod.start_runner(pod.start_hooks({"afterRun": build_hook("touch after")}))
    pod.runner.wait_output("waiting for an assignment")
    pod.runner.terminate()
    assert pod.hooks.wait() == 0
    assert not (pod.hooks.workdir / "after").exists()


def test_sigterm_stops_a_hook_server_whose_runner_was_killed(env, pod):
    turn = env.session().send(bash("true"))
    start_with_hooks(pod, setup=build_hook("true"))
    turn.wait()
    pod.runner.kill()
    assert pod.hooks.terminate() == 0
