"""Sessions keep their files and calls through an upgrade from the first release, and through a rollback to it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness.cluster import ENVIRONMENT_KIND, PVC_KIND, SESSION_KIND, SESSION_LABEL
from harness.cluster_api import get_by_name, wait_until
from harness.cluster_install import BASELINE_IMAGE, OPERATOR, OPERATOR_IMAGE
from harness.script import bash, build_file_wait_command
from harness.turns import TURN_TIMEOUT, get_result_texts, is_unclaimed, run_command

ARRIVAL_INTERVAL_SECONDS = 3
# One file in each part of the volume that the agent can write to.
FILE_PATHS = "/workspace/file ~/file /mnt/memory/notes/file.md"


def get_runner_image(pod):
    return get_by_name(pod["spec"]["containers"], "runner")["image"]


def build_logging_command(session):
    """Returns a command whose output has the session's ID once for each time that it has run in the workspace."""
    return f"echo {session.id} >>calls.log; cat calls.log"


class RunningCall:
    """A new session whose `bash` call keeps running until `finish_and_verify()`."""

    def __init__(self, env):
        self.session = env.session()
        self._env = env
        command = f"{build_logging_command(self.session)}; touch started; {build_file_wait_command('finish')}"
        self._turn = self.session.send(bash(command))
        self.pod = env.wait_pod(self.session)
        self._run_in_sandbox(build_file_wait_command("/workspace/started"))

    def _run_in_sandbox(self, command):
        arguments = [self.pod["metadata"]["name"], "--container=sandbox", "--", "timeout", "100", "sh", "-c", command]
        self._env.namespace.run_kubectl("exec", *arguments)

    def finish_and_verify(self):
        """Asserts that the call ran once and was answered once, in its original Pod and run."""
        assert self._turn.wait_call().answered_at is None
        assert self._env.wait_pod(self.session)["metadata"]["uid"] == self.pod["metadata"]["uid"]
        self._run_in_sandbox("touch /workspace/finish")
        assert get_result_texts(self._turn.wait(TURN_TIMEOUT)) == [self.session.id]
        self._env.wait_sleeping(self.session)
        assert self._turn.wait_call().results_received == 1
        [run] = self.session.get_work_item().runs
        assert (run.stopped_by, run.stopped_mid_turn) == ("sessions_token", False)


@contextmanager
def start_sessions_periodically(env):
    """Yields a list of the sessions that are started during the block. On exit, asserts that each was served once."""
    sessions, turns, stop_requested = [], [], threading.Event()

    def start_session():
        sessions.append(session := env.session())
        turns.append(session.send(bash(build_logging_command(session))))

    def start_sessions():
        start_session()
        while not stop_requested.wait(ARRIVAL_INTERVAL_SECONDS):
            start_session()
        start_session()

    with ThreadPoolExecutor() as pool:
        future = pool.submit(start_sessions)
        try:
            yield sessions
        finally:
            stop_requested.set()
        future.result()
    for session, turn in zip(sessions, turns, strict=True):
        assert get_result_texts(turn.wait(TURN_TIMEOUT)) == [session.id]
        env.wait_sleeping(session)
        assert turn.wait_call().results_received == 1


def assert_logs_are_intact(env, sessions):
    turns = [session.send(bash("cat calls.log")) for session in sessions]
    for session, turn in zip(sessions, turns, strict=True):
        assert get_result_texts(turn.wait(TURN_TIMEOUT)) == [session.id]
        env.wait_sleeping(session)


def assert_unreadable_environment_is_isolated(env):
    """The status names the field, and neither before nor after its deletion does the environment claim work."""
    session = env.session()
    message = env.wait_condition("Ready", False, "InvalidSpec")["message"]
    assert "spec.podTemplate.volumes[0].configMap.defaultMode" in message
    env.namespace.delete(ENVIRONMENT_KIND, env.name)
    time.sleep(2)
    assert is_unclaimed(session)


@pytest.mark.exclusive
def test_sessions_survive_an_upgrade_from_the_first_release_and_a_rollback(
    sim, operator, namespace, create_environment
):
    def list_session_pvcs():
        return [pvc["metadata"] for pvc in namespace.list(PVC_KIND, SESSION_LABEL)]

    def list_owner_kinds():
        return [owner["kind"] for pvc in list_session_pvcs() for owner in pvc.get("ownerReferences", [])]

    operator.install_baseline()
    env = create_environment(maxIdle="1s", warmPool={"size": 1})
    env.wait_status("warmPods", 1)
    # The first release's CRD accepts this mode, which no release's types can hold.
    unreadable_env = create_environment(
        podTemplate={"volumes": [{"name": "data", "configMap": {"name": "data", "defaultMode": 2**32 - 1}}]}
    )
    store = sim.store()
    sleeping = env.session(memory=[store.mount()])
    run_command(sleeping, f"echo original | tee {FILE_PATHS}")
    sleeping_metadata = env.wait_sleeping(sleeping)["metadata"]
    call_during_upgrade = RunningCall(env)
    assert get_runner_image(call_during_upgrade.pod) == BASELINE_IMAGE
    wait_until(lambda: list_owner_kinds() == [SESSION_KIND] * 2, "both PVCs to be owned by their SandboxSession")

    with start_sessions_periodically(env) as upgrade_sessions:
        operator.install()
        operator.wait_leader()

    assert_unreadable_environment_is_isolated(unreadable_env)
    # Neither of the two sessions has had a new run since the upgrade.
    wait_until(lambda: not list_owner_kinds(), "the PVCs to lose their ownerReferences")
    call_during_upgrade.finish_and_verify()
    namespace.delete(SESSION_KIND, sleeping_metadata["name"])
    namespace.wait_object(
        SESSION_KIND, sleeping_metadata["name"], lambda rebuilt: rebuilt["metadata"]["uid"] != sleeping_metadata["uid"]
    )
    output = run_command(sleeping, f"cat {FILE_PATHS}; echo upgraded | tee --append {FILE_PATHS} >/dev/null")
    assert output.split() == ["original"] * 3
    env.wait_sleeping(sleeping)
    assert_logs_are_intact(env, [call_during_upgrade.session, *upgrade_sessions])
    assert operator.count_restarts() == 0
    call_during_rollback = RunningCall(env)
    assert get_runner_image(call_during_rollback.pod) == OPERATOR_IMAGE

    with start_sessions_periodically(env) as rollback_sessions:
        operator.run_helm("rollback", OPERATOR)
        operator.kube.wait_rolled_out(OPERATOR)
        operator.wait_leader()

    call_during_rollback.finish_and_verify()
    assert run_command(sleeping, f"cat {FILE_PATHS}").split() == ["original", "upgraded"] * 3
    env.wait_sleeping(sleeping)
    assert store.memories() == {"/file.md": "original\nupgraded\n"}
    sessions = [call_during_upgrade.session, call_during_rollback.session, *upgrade_sessions, *rollback_sessions]
    assert_logs_are_intact(env, sessions)
    assert operator.count_restarts() == 0
    # docs/install.md warns that the first release makes each SandboxSession the owner of its PVC again.
    expected_kinds = [SESSION_KIND] * len([sleeping, *sessions])
    wait_until(lambda: list_owner_kinds() == expected_kinds, "each PVC to be owned by its SandboxSession again")
