"""The operator's Pod under gVisor. The test acts as the operator and the kubelet, because containerd has no shim."""

import json

import pytest

from harness.cluster import ENVIRONMENT_KIND
from harness.cluster_api import wait_until
from harness.gvisor import GvisorPod
from harness.script import bash, edit, read, write
from harness.turns import TURN_TIMEOUT, get_result_texts, run_command


@pytest.fixture
def pod_manifest(cluster, namespace, create_environment):
    """A warm Pod that the operator built for a RuntimeClass."""
    if cluster.backend != "local":
        pytest.skip(f"NOT RUN: the {cluster.backend} backend does not export runsc and the images; the local one does")
    cluster.create_runtime_class(namespace.name)
    template = {"runtimeClassName": namespace.name, "resources": {"limits": {"memory": "256Mi"}}}
    try:
        env = create_environment(warmPool={"size": 1}, podTemplate=template, network={"enforcement": "Unchecked"})
        manifest = wait_until(lambda: env.list_objects("Pod"), "a warm Pod")[0]
        namespace.delete(ENVIRONMENT_KIND, env.name)
    finally:
        cluster.kube.delete("RuntimeClass", namespace.name)
    return manifest


@pytest.fixture
def gvisor_session(sim, pod_manifest, tmp_path):
    """A session that is assigned to a warm Pod under gVisor, and that Pod."""
    env = sim.create_environment()
    with GvisorPod(pod_manifest, tmp_path, {"ANTHROPIC_BASE_URL": sim.url}) as pod:
        pod.start()
        session = env.session()
        claim = env.claim()
        claim.send_heartbeat()
        ids = {"environmentId": env.id, "workId": claim.work_id, "sessionId": session.id}
        assignment = json.dumps({**ids, "secret": claim.secret})
        (pod.get_volume_directory("sandbox-work") / "assignment.json").write_text(assignment)
        yield session, pod


def test_tools_run_under_gvisor(gvisor_session):
    session, _ = gvisor_session

    calls = session.run_turn(
        write("file", "first"),
        edit("file", "first", "second"),
        read("file"),
        bash("dmesg | head -n 1"),
        bash("cat /run/sandbox-work/* 2>/dev/null; grep -ls supervise[d] /proc/*/cmdline; echo isolated"),
        timeout=TURN_TIMEOUT,
    )

    _, _, content, kernel_log, isolation = get_result_texts(calls)
    assert (content, isolation) == ("second", "isolated")
    assert "gVisor" in kernel_log


def test_killed_sandbox_container_fails_one_call_and_names_that_cause(gvisor_session):
    session, pod = gvisor_session
    turn = session.send(bash("echo kept >file; kill -9 1; sleep 600"), bash("cat file"))

    turn.wait_call(answered=True, timeout=TURN_TIMEOUT)
    pod.wait_exit("sandbox")
    assert pod.is_running("runner")
    pod.start_container("sandbox")

    killed, following = turn.wait(TURN_TIMEOUT)
    assert killed.is_error and "killed its process 1" in killed.text
    assert get_result_texts([following]) == ["kept"]


def test_command_that_exhausts_memory_ends_the_pod_and_is_not_repeated(gvisor_session):
    session, pod = gvisor_session
    assert run_command(session, "echo ready") == "ready"
    turn = session.send(bash("echo once >>ran; python3 -c 'b\"x\" * (2 << 30)'"), bash("cat ran"))

    pod.wait_exit("runner")
    pod.stop()
    pod.start()

    interrupted, following = turn.wait(TURN_TIMEOUT)
    assert interrupted.is_error and "memory" in interrupted.text
    assert get_result_texts([following]) == ["once"]
