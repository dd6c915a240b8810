"""The API server accepts the Kubernetes objects of format 1, and the operator resumes their sessions."""

import base64
import io
import json
import re
import tarfile
from datetime import UTC, datetime

import pytest

from compatibility import format_1
from compatibility.format_1 import FIXTURES, OPEN_CALLS, RUNNING_MEMORIES, SLEEPING_MEMORIES, Volume
from harness.cluster import ENVIRONMENT_KIND, PVC_KIND, SESSION_KIND
from harness.cluster_api import get_field
from harness.cluster_install import OPERATOR, RESTRICTED_CONTAINER, SANDBOX_IMAGE
from harness.script import bash
from harness.turns import TURN_TIMEOUT, run_command


def parse_object(text):
    """Parses a stored object, without the metadata that the API server assigns."""
    stored = json.loads(text)
    kept_keys = ("name", "labels", "annotations", "ownerReferences")
    return {**stored, "metadata": {key: value for key, value in stored["metadata"].items() if key in kept_keys}}


def assert_contains(actual, expected, path=""):
    """Compares at every depth. `actual` may have more keys, because a later CRD may add fields with defaults."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} was pruned"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_contains(actual_item, expected_item, f"{path}[{index}]")
    else:
        assert actual == expected, path


def test_current_crds_accept_format_1_without_pruning(namespace):
    for name in ("sleeping", "running", "failed"):
        sandbox_session = parse_object((FIXTURES / f"session-{name}.json").read_text())
        assert_contains(namespace.apply(sandbox_session, dry_run=True), sandbox_session)

    environment = parse_object((FIXTURES / "environment.json").read_text())
    namespace.create(environment)
    status_path = f"{environment['metadata']['name']}/status"
    assert_contains(namespace.patch(ENVIRONMENT_KIND, status_path, {"status": environment["status"]}), environment)


def build_session_name(spec):
    readable_part = spec["sessionId"].lower().replace("_", "-")
    return f"{readable_part}-{format_1.hash_name(spec['environmentId'] + '/' + spec['sessionId'])}"


def restore_session(env, session, name, assignment=None):
    """Creates the fixture `name`'s SandboxSession and PVC for `session`, and its Secret if there is an `assignment`."""
    captured = json.loads((FIXTURES / f"session-{name}.json").read_text())
    assert captured["metadata"]["name"] == build_session_name(captured["spec"])
    live_name = build_session_name({"environmentId": env.id, "sessionId": session.id})
    # The run's deadlines count from the stored timestamps.
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

    def load_object(prefix):
        text = (FIXTURES / f"{prefix}-{name}.json").read_text().replace(captured["metadata"]["name"], live_name)
        text = re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}Z", now, text)
        return parse_object(format_1.replace_ids(text, {"env": env.id, "sesn": session.id}))

    sandbox_session = env.namespace.create(load_object("session"))
    pvc = load_object("pvc")
    # These bind the PVC to a volume of the cluster that it was captured in.
    del pvc["metadata"]["annotations"], pvc["spec"]["volumeName"], pvc["spec"]["storageClassName"]
    dependents = [pvc]
    if assignment:
        data = {"assignment.json": base64.b64encode(assignment.encode()).decode()}
        dependents.append({**load_object("secret"), "data": data})
    for dependent in dependents:
        dependent["metadata"]["ownerReferences"][0]["uid"] = sandbox_session["metadata"]["uid"]
        env.namespace.create(dependent)
    return sandbox_session


def upload_volume(namespace, sandbox_session, volume):
    """Copies `volume` into the session's PVC through a temporary Pod."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for directory in volume.root.iterdir():
            archive.add(directory, directory.name)
    container = {
        "name": "restore",
        "image": SANDBOX_IMAGE,
        "command": ["bash", "-ec", 'base64 -d <<<"$ARCHIVE" | tar -xzp -C /volume'],
        "env": [{"name": "ARCHIVE", "value": base64.b64encode(buffer.getvalue()).decode()}],
        "volumeMounts": [{"name": "volume", "mountPath": "/volume"}],
        "securityContext": RESTRICTED_CONTAINER,
    }
    pvc_name = sandbox_session["status"]["volumeClaim"]
    spec = {
        "containers": [container],
        "restartPolicy": "Never",
        "securityContext": {"fsGroup": 1000},
        "volumes": [{"name": "volume", "persistentVolumeClaim": {"claimName": pvc_name}}],
    }
    pod_name = f"restore-{volume.root.name}"
    namespace.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": pod_name}, "spec": spec})
    pod = namespace.wait_object("Pod", pod_name, lambda pod: pod["status"]["phase"] in ("Succeeded", "Failed"))
    assert pod["status"]["phase"] == "Succeeded"
    namespace.delete("Pod", pod_name)


@pytest.mark.exclusive
def test_operator_resumes_format_1_sessions(sim, operator, namespace, tmp_path):
    # As in an upgrade, the objects exist before the operator starts.
    operator.kube.patch("Deployment", OPERATOR, {"spec": {"replicas": 0}})
    operator.kube.wait_rolled_out(OPERATOR)
    env = namespace.create_unapplied_environment("format-1")
    env.store_key()
    namespace.create(parse_object(format_1.replace_ids((FIXTURES / "environment.json").read_text(), {"env": env.id})))
    skill = format_1.create_skill(sim)

    def create_stopped_session(**options):
        session = env.session(**options)
        env.claim().stop()
        return session

    failed = create_stopped_session()
    failed_object = restore_session(env, failed, "failed")

    sleeping_store = sim.store(SLEEPING_MEMORIES)
    sleeping = create_stopped_session(skills=[skill], memory=[sleeping_store.mount()])
    sleeping_object = restore_session(env, sleeping, "sleeping")
    volume = Volume("volume-sleeping.tar", tmp_path / "sleeping")
    volume.bind(sleeping.id, skill, sleeping_store)
    upload_volume(namespace, sleeping_object, volume)

    # Its Pod is not restored, so the operator must replace it under the stored work secret.
    running_store = sim.store(RUNNING_MEMORIES)
    running = env.session(skills=[skill], memory=[running_store.mount()])
    turn = running.send(OPEN_CALLS, bash("cat calls.log"))
    claim = env.claim()
    running_object = restore_session(env, running, "running", format_1.build_assignment(claim))
    volume = Volume("volume-running.tar", tmp_path / "running")
    volume.bind(running.id, skill, running_store, started_call_id=turn.wait_call().id)
    upload_volume(namespace, running_object, volume)
    env.set(lease_ttl_seconds=60)

    operator.install()

    env.wait_ready()
    *open_calls, later_call = turn.wait(TURN_TIMEOUT)
    assert [call.is_error and "interrupted" in call.text for call in open_calls] == [True, True]
    assert later_call.text.splitlines()[0] == "started"
    assert env.wait_sleeping(running)["status"]["runs"] == 1
    assert sorted(running_store.memories().values()) == ["created\n", "edited\n", "original\n", "unchanged\n"]

    command = "./build.sh; cat link.py setup.log ~/.config/settings; ls skills /mnt/memory/notes/people"
    expected = ["built", "print(1)", "setup", "theme=dark", "/mnt/memory/notes/people:", "ada.md", "skills:", "greet"]
    assert run_command(sleeping, command).split() == expected
    assert env.wait_sleeping(sleeping)["status"]["runs"] == 2
    assert sleeping_store.memories() == SLEEPING_MEMORIES

    assert_contains(env.find_sandbox_session(failed)["status"], failed_object["status"])
    restored_objects = [failed_object, sleeping_object, running_object]
    for path in ("metadata.uid", "status.volumeClaim"):
        current_values = {get_field(item, path) for item in env.list_objects(SESSION_KIND)}
        assert current_values == {get_field(item, path) for item in restored_objects}
    for item in restored_objects:
        assert "deletionTimestamp" not in namespace.get(PVC_KIND, item["status"]["volumeClaim"])["metadata"]
    env.wait_status("sessions.sleeping", 3)
