"""The `kubectl sandbox` plugin, invoked through kubectl."""

import json

import pytest

from harness.client import API_KEY
from harness.cluster import ENVIRONMENT_KIND, PVC_KIND, SESSION_KIND, SESSION_LABEL
from harness.cluster_api import get_field, wait_until
from harness.cluster_install import OPERATOR_IMAGE, PLAIN_IMAGE
from harness.doctor import get_failures, run_doctor
from harness.script import bash, read, write
from harness.turns import TURN_TIMEOUT, get_result_texts, run_command


def read_tree(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if not path.is_dir()}


def test_status_cp_stop_and_purge_across_the_session_lifecycle(run_plugin, namespace, create_environment, tmp_path):
    assert "no environments" in run_plugin("status").stdout
    env = create_environment()
    session = env.session()
    create_files = "mkdir -p out/sub && echo one >out/a && head -c 3000000 /dev/zero >'out/sub/b c'"
    create_special_files = "ln -s /run/sandbox-work out/work && ln -s ../.. out/up && mkfifo out/pipe"
    assert not session.run_turn(bash(f"{create_files} && {create_special_files}"), timeout=120)[0].is_error
    expected = {"a": b"one\n", "sub/b c": bytes(3_000_000)}
    pod = env.wait_pod(session)["metadata"]["name"]

    status = json.loads(run_plugin("status", "--output=json").stdout)
    assert [(item["name"], item["ready"]) for item in status["environments"]] == [(env.name, True)]
    assert [(item["sessionId"], item["phase"], item["pod"]) for item in status["sessions"]] == [
        (session.id, "Running", pod)
    ]
    table = run_plugin("status", "--all-namespaces").stdout
    [row] = [line.split() for line in table.splitlines() if session.id in line]
    assert row[:4] == [namespace.name, session.id, env.name, "Running"]

    copied = run_plugin("cp", f"{session.id}:out", tmp_path)
    assert read_tree(tmp_path / "out") == expected
    assert all(f"left out ./out/{name}" in copied.stderr for name in ("work", "up", "pipe"))
    for source, expected_error in [
        (f"{session.id}:out", "overwrites nothing"),
        (f"{session.id}:out/work/assignment.json", "cannot read"),
        (f"{session.id}:../run", "within /workspace"),
        ("sesn_unknown", "has no SandboxSession sesn_unknown"),
    ]:
        assert expected_error in run_plugin("cp", source, tmp_path, exit_code=1).stderr
    truncated = run_plugin("cp", f"{session.id}:out", tmp_path / "truncated", "--max-size=1Mi", exit_code=1)
    assert "is incomplete" in truncated.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "truncated"]
    assert "No workspace matches" in run_plugin("purge", "--older-than=0", "--yes").stdout

    turn = session.send(bash("sleep 1000"), bash("echo never"))
    turn.wait_call()
    assert "workspace is kept" in run_plugin("stop", session.id).stdout
    assert [call.is_error for call in turn.wait()] == [True, True]
    assert env.wait_sleeping(session)["status"]["reason"] == "Stopped"
    assert "no run to stop" in run_plugin("stop", session.id).stdout

    assert "No workspace matches" in run_plugin("purge", "--orphaned", "--yes").stdout
    namespace.delete(ENVIRONMENT_KIND, env.name)
    run_plugin("cp", f"{session.id}:/workspace/out", tmp_path / "sleeping")
    assert read_tree(tmp_path / "sleeping") == expected
    wait_until(lambda: not namespace.list("Pod"), "the helper Pod to be deleted")

    assert "No workspace matches" in run_plugin("purge", "--orphaned", "--older-than=1h", "--yes").stdout
    assert "No workspace matches" in run_plugin("purge", "--orphaned", "--environment=other", "--yes").stdout
    assert session.id in run_plugin("purge", "--orphaned", "--dry-run").stdout
    assert "--yes" in run_plugin("purge", "--orphaned", exit_code=1).stderr
    assert env.find_sandbox_session(session)
    assert "Deleted 1 of 1" in run_plugin("purge", "--orphaned", "--yes").stdout
    wait_until(lambda: not namespace.list(PVC_KIND), "the workspace to be deleted")
    assert "No workspace matches" in run_plugin("purge", "--orphaned", "--yes").stdout
    assert "was purged" in run_plugin("cp", session.id, tmp_path / "purged", exit_code=1).stderr


def test_purge_deletes_only_old_workspaces_and_orphaned_pvcs(run_plugin, namespace, create_environment):
    spec = {"accessModes": ["ReadWriteOnce"], "storageClassName": "none", "resources": {"requests": {"storage": "1Gi"}}}
    for metadata in ({"name": "stray", "labels": {SESSION_LABEL: "gone"}}, {"name": "database"}):
        namespace.apply({"apiVersion": "v1", "kind": PVC_KIND, "metadata": metadata, "spec": spec})
    env = create_environment(maxIdle="1s")
    session = env.session()
    session.run_turn(write("file", "old"), timeout=120)
    env.wait_sleeping(session)

    assert "PVC stray" in run_plugin("purge", "--orphaned", "--yes").stdout
    assert env.find_sandbox_session(session)
    assert session.id in run_plugin("purge", "--older-than=0", f"--environment={env.name}", "--yes").stdout

    wait_until(
        lambda: [pvc["metadata"]["name"] for pvc in namespace.list(PVC_KIND)] == ["database"],
        "only the unrelated PVC to remain",
    )
    [call] = session.run_turn(read("file"), timeout=120)
    assert call.is_error and "purged" in call.text


@pytest.mark.parametrize("max_idle", ["1s", "10m"], ids=["sleeping", "running"])
def test_purge_deletes_one_workspace_and_the_agent_is_told(run_plugin, create_environment, max_idle):
    env = create_environment(maxIdle=max_idle)
    turns = {(session := env.session()): session.send(write("file", "kept")) for _ in range(2)}
    get_result_texts([call for turn in turns.values() for call in turn.wait(TURN_TIMEOUT)])
    purged, other = turns
    if max_idle == "1s":
        for session in turns:
            env.wait_sleeping(session)
    assert "sesn_unknown" in run_plugin("purge", "sesn_unknown", exit_code=1).stderr
    assert purged.id in run_plugin("purge", purged.id, "--dry-run").stdout
    assert len(env.list_objects(PVC_KIND)) == 2

    assert "Deleted 1 of 1" in run_plugin("purge", purged.id).stdout

    assert len(env.list_objects(PVC_KIND)) == 1
    first, second = get_result_texts(purged.run_turn(bash("ls file || true"), bash("echo again"), timeout=TURN_TIMEOUT))
    assert "No such file" in first and "purged" in first
    assert second == "again"
    assert run_command(other, "cat file") == "kept"


def test_edit_role_can_stop_a_run_but_cannot_write_its_status(run_plugin, namespace, create_environment, tmp_path):
    namespace.run_kubectl("create", "rolebinding", "edit", "--clusterrole=edit", "--user=developer")
    config = json.loads(namespace.run_kubectl("config", "view", "--raw", "--flatten", "--minify", "--output=json"))
    config["users"][0]["user"]["as"] = "developer"
    kubeconfig = tmp_path / "kubeconfig"
    kubeconfig.write_text(json.dumps(config))
    env = create_environment()
    session = env.session()
    turn = session.send(bash("sleep 1000"), bash("echo never"))
    name = env.wait_phase(session, "Running")["metadata"]["name"]

    for status in ({"run": {"waitingSince": "9999-12-30T22:00:00Z"}}, None):
        patch = json.dumps({"status": status})
        with pytest.raises(RuntimeError, match="only the operator writes"):
            namespace.run_kubectl(
                f"--kubeconfig={kubeconfig}", "patch", SESSION_KIND, name, "--type=merge", "-p", patch
            )

    assert "workspace is kept" in run_plugin("stop", session.id, f"--kubeconfig={kubeconfig}").stdout
    assert turn.wait()[-1].is_error


@pytest.mark.parametrize("image", [None, PLAIN_IMAGE], ids=["default", "seeded"])
def test_doctor_passes_a_working_environment_and_cleans_up(run_plugin, namespace, create_environment, image):
    findings = run_doctor(run_plugin, create_environment(image=image), exit_code=0)

    checks = ["operator", "base URL", "key", "storage", "admission", "quota", "image", "egress", "environment"]
    assert {check: item["verdict"] for check, item in findings.items()} == dict.fromkeys(
        [*checks, "network policy"], "ok"
    )
    assert "runs bash 5" in findings["image"]["detail"]
    wait_until(
        lambda: not namespace.list("Pod") and not namespace.list(PVC_KIND), "the probe Pod and its PVC to be deleted"
    )


def test_doctor_reports_a_cause_that_only_an_event_has(run_plugin, create_environment):
    volumes = [{"name": "settings", "configMap": {"name": "settings"}}]
    env = create_environment(
        podTemplate={"volumes": volumes, "volumeMounts": [{"name": "settings", "mountPath": "/s"}]}
    )

    report = run_plugin("doctor", env.name, "--timeout=20s", exit_code=1)

    assert 'configmap "settings" not found' in report.stdout


def test_doctor_reports_each_fault_with_its_fix(run_plugin, namespace, create_environment):
    env = create_environment(image=OPERATOR_IMAGE, workspace={"type": "Ephemeral"})
    env.revoke_key()
    env.wait_condition("Ready", False, "KeyRefused")
    failures = get_failures(run_doctor(run_plugin, env, exit_code=1))
    assert set(failures) == {"key", "image", "environment"}
    assert "/bin/bash" in failures["image"]

    privileged = {"name": "side", "image": OPERATOR_IMAGE, "securityContext": {"capabilities": {"add": ["NET_RAW"]}}}
    env = create_environment(
        baseUrl="http://127.0.0.1:1", workspace={"storageClassName": "absent"}, podTemplate={"sidecars": [privileged]}
    )
    failures = get_failures(run_doctor(run_plugin, env, exit_code=1))
    assert set(failures) == {"base URL", "storage", "admission", "environment"}
    assert "absent does not exist" in failures["storage"]
    assert "PodSecurity" in failures["admission"]

    namespace.run_kubectl("create", "quota", "none", "--hard=pods=0")
    namespace.wait_object("ResourceQuota", "none", lambda quota: get_field(quota, "status.used"))
    env = namespace.create_unapplied_environment()
    env.apply()
    report = run_plugin("doctor", env.name, exit_code=1)
    assert "these checks failed: key, quota, environment" in report.stderr
    assert f"Fix: kubectl create secret generic {env.name} --from-file=environment-key=" in report.stdout
    assert "name one SelfHostedEnvironment" in run_plugin("doctor", exit_code=1).stderr
    assert "--operator-namespace" in run_plugin("doctor", env.name, "--operator-namespace=default", exit_code=1).stderr


def test_smoke_runs_one_session_and_deletes_it(run_plugin, sim, namespace, create_environment, tmp_path):
    env = create_environment()
    env.wait_ready()
    key = tmp_path / "key"
    key.write_bytes(f"\ufeff{API_KEY}\r\n".encode())

    report = run_plugin("smoke", "--api-key-file", key).stdout

    assert "bash ran in Pod sesn-" in report
    assert "passed" in report
    [session] = env.list_work_items()
    assert sim.api.request("GET", f"/v1/sessions/{session}").status == 404
    assert 200 in [request.status for request in sim.requests("agent_archive")]
    wait_until(
        lambda: not any(namespace.list(kind) for kind in (SESSION_KIND, PVC_KIND, "Pod")),
        "the session's objects to be deleted",
    )


def test_smoke_sends_the_workspace_id_and_the_metadata(run_plugin, sim, create_environment):
    env = create_environment(hooks={"setup": {"command": ["grep", "-q", "a=b-from-smoke"]}})
    env.wait_ready()

    run_plugin("smoke", "--workspace-id=wrkspc_smoke", "--metadata=expression=a=b-from-smoke")

    assert "wrkspc_smoke" in {request.workspace_id for request in sim.requests("agent_archive")}
    assert "expected KEY=VALUE" in run_plugin("smoke", "--metadata=expression", exit_code=2).stderr


def test_smoke_reports_the_failure_and_still_cleans_up(run_plugin, sim, create_environment, tmp_path):
    env = create_environment(suspend=True)
    env.wait_ready()

    assert "has not claimed" in run_plugin("smoke", "--timeout=1s", exit_code=1).stderr
    [session] = env.list_work_items()
    assert sim.api.request("GET", f"/v1/sessions/{session}").status == 404

    (tmp_path / "key").write_text("sk-ant-api03-wrong")
    stderr = run_plugin("smoke", "--api-key-file", tmp_path / "key", exit_code=1).stderr
    assert "401" in stderr
    assert "sk-ant-api03-wrong" not in stderr

    env.revoke_key()
    env.wait_condition("Ready", False)
    assert "kubectl sandbox doctor" in run_plugin("smoke", exit_code=1).stderr
