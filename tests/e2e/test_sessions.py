"""A queued session gets its own Pod, its tools run in that Pod, and its files outlive the Pod."""

import pytest

from harness.cluster import ENVIRONMENT_KIND, PVC_KIND, SESSION_KIND
from harness.cluster_api import get_by_name, get_condition, get_field
from harness.cluster_install import OPERATOR, PLAIN_IMAGE, RESTRICTED_CONTAINER, SANDBOX_IMAGE
from harness.script import bash, edit, glob, grep, read, write
from harness.turns import BlockedSession, get_result_texts


def test_each_session_gets_its_own_pod_secret_and_volume(namespace, create_environment):
    env = create_environment(maxIdle="1s")
    blocked = [BlockedSession(env), BlockedSession(env)]

    statuses = [env.wait_phase(item.session, "Running")["status"] for item in blocked]

    for kind, key in [("Pod", "pod"), ("Secret", "secret"), (PVC_KIND, "volumeClaim")]:
        names = sorted(item["metadata"]["name"] for item in env.list_objects(kind))
        assert len(names) == 2
        assert names == sorted(status[key] for status in statuses)
    for status in statuses:
        volumes = namespace.get("Pod", status["pod"])["spec"]["volumes"]
        assert {get_field(volume, "secret.secretName") for volume in volumes} == {status["secret"], None}
    assert [item.confirm_and_wait() for item in blocked] == [status["pod"] for status in statuses]
    for item in blocked:
        env.wait_sleeping(item.session)
        [run] = item.session.get_work_item().runs
        assert (run.stopped_by, run.stopped_mid_turn, run.deliveries) == ("sessions_token", False, 1)
    assert env.list_objects("Pod") == env.list_objects("Secret") == []
    assert len(env.list_objects(PVC_KIND)) == 2


def test_work_beyond_max_sessions_stays_queued_and_is_reported_in_status(namespace, create_environment):
    env = create_environment(maxSessions=2, maxIdle="1s")
    first, second, third = BlockedSession(env), BlockedSession(env), BlockedSession(env)
    pods = {item.session.id: env.wait_pod(item.session)["metadata"]["name"] for item in (first, second)}

    def is_at_capacity(resource):
        return get_field(resource, "status.queue.depth") == 1 and get_field(resource, "status.sessions.running") == 2

    resource = namespace.wait_object(ENVIRONMENT_KIND, env.name, is_at_capacity)

    assert third.session.get_work_item().runs[0].polled_at is None
    assert get_condition(resource, "Claiming")["status"] == "False"
    assert "maxSessions" in get_condition(resource, "Claiming")["message"]
    [row] = namespace.get_table(ENVIRONMENT_KIND)
    assert [row[column] for column in ("Ready", "Queued", "Active", "Max", "Sleeping")] == ["True", 1, 2, 2, 0]
    rows = {row["Session"]: (row["Phase"], row["Pod"], row["Runs"]) for row in namespace.get_table(SESSION_KIND)}
    assert rows == {session_id: ("Running", pod, 1) for session_id, pod in pods.items()}

    first.confirm_and_wait()
    env.wait_pod(third.session)

    assert first.session.get_work_item().runs[0].stopped_at
    namespace.wait_object(
        ENVIRONMENT_KIND, env.name, lambda resource: get_field(resource, "status.sessions.sleeping") == 1
    )


def test_workspace_and_home_persist_across_pods(namespace, create_environment):
    env = create_environment(maxIdle="1s")
    session = env.session()
    install = "pip install --quiet --no-index --ignore-installed /usr/share/python-wheels/pip-*.whl"
    with namespace.watch("Pod") as changes:
        get_result_texts(
            session.run_turn(write("private", "kept"), bash(f"git init -q && {install} && touch /tmp/scratch"))
        )
        env.wait_sleeping(session)

        calls = session.run_turn(
            read("private"),
            bash("stat -c %a private"),
            bash("git status --short private"),
            bash("command -v pip"),
            bash("test -e /tmp/scratch || echo fresh"),
        )

    assert get_result_texts(calls) == ["kept", "644", "?? private", "/home/agent/.local/bin/pip", "fresh"]
    assert len({change["object"]["metadata"]["uid"] for change in changes}) == 2
    assert env.wait_sleeping(session)["status"]["runs"] == 2
    assert len(env.list_objects(PVC_KIND)) == 1


def test_ephemeral_workspace_is_deleted_with_its_pod(namespace, create_environment):
    env = create_environment(maxIdle="1s", workspace={"type": "Ephemeral"})
    session = env.session()
    count_command = "find /workspace ~ -name note | wc -l"
    assert get_result_texts(session.run_turn(bash(f"touch note ~/note; {count_command}"))) == ["2"]
    env.wait_sleeping(session)

    [result] = get_result_texts(session.run_turn(bash(count_command)))

    assert result.splitlines()[0] == "0" and "Your earlier files" in result
    assert namespace.list(PVC_KIND) == []


def test_pod_template_is_applied_and_sidecar_does_not_block_termination(namespace, create_environment):
    namespace.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "tools"}})
    namespace.apply_config_map("settings", {"colour": "teal"})
    toleration = {"key": "sandboxes", "operator": "Exists", "effect": "NoSchedule"}
    shared = {"name": "shared", "mountPath": "/shared"}
    sidecar = {
        "name": "helper",
        "image": SANDBOX_IMAGE,
        "command": ["bash", "-c", "trap exit TERM; echo hello >/shared/greeting; sleep infinity & wait"],
        "volumeMounts": [shared],
        "securityContext": RESTRICTED_CONTAINER,
    }
    template = {
        "labels": {"team": "research"},
        "annotations": {"example.com/owner": "platform"},
        "resources": {"limits": {"memory": "300Mi"}},
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "tolerations": [toleration],
        "serviceAccountName": "tools",
        "env": [{"name": "REGION", "value": "north"}],
        "volumes": [{"name": "settings", "configMap": {"name": "settings"}}, {"name": "shared", "emptyDir": {}}],
        "volumeMounts": [{"name": "settings", "mountPath": "/etc/settings"}, shared],
        "sidecars": [sidecar],
    }
    env = create_environment(maxIdle="1s", podTemplate=template)
    wait_command = "until test -s /shared/greeting; do sleep 0.1; done"
    blocked = BlockedSession(env, f"{wait_command}; echo $REGION $(cat /etc/settings/colour) $(cat /shared/greeting)")

    pod = env.wait_pod(blocked.session)

    assert pod["metadata"]["labels"]["team"] == "research"
    assert pod["metadata"]["annotations"]["example.com/owner"] == "platform"
    assert get_by_name(pod["spec"]["containers"], "sandbox")["resources"]["limits"]["memory"] == "300Mi"
    assert pod["spec"]["nodeSelector"] == {"kubernetes.io/os": "linux"}
    assert toleration in pod["spec"]["tolerations"]
    assert pod["spec"]["serviceAccountName"] == "tools"
    assert blocked.confirm_and_wait() == "north teal hello"
    assert "lastExit" not in env.wait_sleeping(blocked.session)["status"]


def test_runtime_class_is_applied(cluster, namespace, create_environment):
    cluster.create_runtime_class("plain")
    env = create_environment(podTemplate={"runtimeClassName": "plain"})
    session = env.session()

    assert get_result_texts(session.run_turn(bash("echo ran"))) == ["ran"]
    assert env.wait_pod(session)["spec"]["runtimeClassName"] == "plain"


def test_third_party_image_runs_every_tool(create_environment):
    session = create_environment(image=PLAIN_IMAGE).session()

    calls = session.run_turn(
        bash("command -v python3 rg || echo neither; id -u; touch ~/x && echo ~"),
        write("a.txt", "alpha"),
        edit("a.txt", "alpha", "beta"),
        read("a.txt"),
        glob("*.txt"),
        grep("beta"),
    )

    results = get_result_texts(calls)
    assert results[0].split() == ["neither", "1000", "/home/agent"]
    assert results[3:] == ["beta", "/workspace/a.txt", "/workspace/a.txt:1:beta"]


@pytest.mark.exclusive
def test_only_watched_namespaces_are_served(cluster, operator, namespace_factory):
    watched, other = [namespace_factory.create(), namespace_factory.create()], namespace_factory.create()
    operator.install(watchNamespaces=[namespace.name for namespace in watched])
    unwatched = other.create_environment()
    waiting = unwatched.session()

    for namespace in watched:
        assert get_result_texts(namespace.create_environment().session().run_turn(bash("echo served"))) == ["served"]

    assert waiting.get_work_item().runs[0].polled_at is None
    assert not get_field(unwatched.get_resource(), "status.conditions")
    for kind in ("ClusterRole", "ClusterRoleBinding"):
        assert cluster.kube.list(kind, f"app.kubernetes.io/name={OPERATOR}") == []
    assert "forbidden" not in operator.get_logs().lower()
