"""Invalid input gets an error that names the cause, and no work is lost until it is corrected."""

import pytest

from harness.cluster import PVC_KIND, SESSION_KIND
from harness.cluster_install import ALTERNATE_SERVICE, ALTERNATE_URL, SIMULATOR, build_simulator_service
from harness.script import bash, call, read, write

# Each spec, with a fragment of the API server's expected error message.
INVALID_SPECS = [
    ({"environmentId": None}, "environmentId"),
    ({"environmentId": ""}, "environmentId"),
    ({"environmentId": "env_1/../2"}, "environmentId"),
    ({"environmentKeySecretRef": None}, "environmentKeySecretRef"),
    ({"environmentKeySecretRef": {"name": "other/secret"}}, "environmentKeySecretRef.name"),
    ({"environmentKeySecretRef": {"namespace": "other"}}, "environmentKeySecretRef.namespace"),
    ({"maxSession": 3}, "maxSession"),
    ({"maxSessions": -1}, "maxSessions"),
    ({"maxSessions": "many"}, "maxSessions"),
    ({"maxIdle": "10"}, "maxIdle"),
    ({"maxIdle": "-5m"}, "maxIdle"),
    ({"maxIdle": "1w"}, "maxIdle"),
    ({"startDeadline": "1s"}, "startDeadline must be at least"),
    ({"baseUrl": "example.com"}, "baseUrl"),
    ({"image": "python: 3"}, "image"),
    ({"warmPool": {"size": 3, "maxSize": 2}}, "maxSize must be at least size"),
    ({"workspace": {"type": "Temporary"}}, "workspace.type"),
    ({"workspace": {"size": "10GB"}}, "workspace.size"),
    ({"workspace": {"size": 10}}, "workspace.size"),
    ({"workspace": {"type": "Ephemeral", "storageClassName": "fast"}}, "no storageClassName"),
    ({"podTemplate": {"resources": {"limits": {"memory": "lots"}}}}, "limits.memory"),
    ({"podTemplate": {"sidecars": [{"name": "runner", "image": "x"}]}}, "are reserved for the operator"),
    ({"network": {"allow": [{"cidr": "10.0.0.1", "ports": [{"port": 80}]}]}}, "CIDR"),
    ({"network": {"allow": [{"cidr": "10.0.0.1/32", "ports": [{"port": 65536}]}]}}, "port"),
    ({"customTools": {"tools": [{"name": "a b", "command": ["x"]}]}}, "tools[0].name"),
    (
        {"customTools": {"mcpServers": [{"name": "both", "command": ["x"], "url": "http://x"}]}},
        "exactly one of command and url",
    ),
]
STORAGE_FIXES = ["storageClassName", "Ephemeral"]


def test_invalid_spec_is_rejected_at_apply(namespace):
    env = namespace.create_unapplied_environment()
    assert namespace.dry_run_apply(env.build_manifest()) == "accepted"

    results = [
        (spec, fragment, namespace.dry_run_apply(env.build_manifest(**spec))) for spec, fragment in INVALID_SPECS
    ]

    assert [(spec, message) for spec, fragment, message in results if fragment not in message] == []


def test_environment_id_is_immutable(namespace, create_environment):
    assert "cannot change" in namespace.dry_run_apply(create_environment().build_manifest(environmentId="env_other"))


def assert_recovers(env, reason, expected_fragments, fix):
    """Asserts that `Ready` reports `reason` while a session stays queued, and that `fix()` alone gets it served."""
    turn = (session := env.session()).send(bash("echo served"))

    message = env.wait_condition("Ready", False, reason)["message"]

    assert [fragment for fragment in expected_fragments if fragment not in message] == [], message
    assert session.get_work_item().runs[0].acked_at is None
    fix()
    assert turn.wait(timeout=120)[0].text == "served"
    env.wait_ready()


def test_recovers_from_a_missing_secret(namespace):
    env = namespace.create_unapplied_environment()
    env.apply()
    assert_recovers(env, "SecretMissing", ["Secret", env.name], env.store_key)


def test_recovers_from_a_secret_without_the_key_entry(namespace):
    env = namespace.create_unapplied_environment()
    namespace.apply_secret(env.name, {"misnamed": env.key})
    env.apply()
    assert_recovers(env, "SecretMissing", [env.name, "environment-key"], env.store_key)


def test_recovers_from_a_revoked_key(namespace):
    env = namespace.create_unapplied_environment()
    env.revoke_key()
    env.store_key()
    env.apply()
    assert_recovers(env, "KeyRefused", ["401"], lambda: env.store_key(env.mint_key()))


def test_recovers_from_an_unreachable_api(cluster, create_environment):
    simulator_namespace = cluster.kube.in_namespace(SIMULATOR)
    simulator_namespace.delete("Service", ALTERNATE_SERVICE)
    try:
        env = create_environment(baseUrl=ALTERNATE_URL)
        service = build_simulator_service(ALTERNATE_SERVICE)
        assert_recovers(env, "ApiUnreachable", [ALTERNATE_URL], lambda: simulator_namespace.apply(service))
    finally:
        simulator_namespace.delete("Service", ALTERNATE_SERVICE)


def test_recovers_from_an_unknown_storage_class(create_environment):
    env = create_environment(workspace={"storageClassName": "misspelt"})
    fix = {"storageClassName": None}
    assert_recovers(env, "NoStorageClass", ["misspelt", *STORAGE_FIXES], lambda: env.patch(workspace=fix))


@pytest.mark.exclusive
def test_recovers_from_a_missing_default_storage_class(cluster, create_environment):
    annotation = "storageclass.kubernetes.io/is-default-class"
    storage_classes = [item["metadata"] for item in cluster.kube.list("StorageClass")]
    [name] = [metadata["name"] for metadata in storage_classes if annotation in metadata.get("annotations", {})]

    def set_default_annotation(value):
        cluster.kube.patch("StorageClass", name, {"metadata": {"annotations": {annotation: value}}})

    set_default_annotation("false")
    try:
        assert_recovers(
            create_environment(),
            "NoStorageClass",
            ["no default", *STORAGE_FIXES],
            lambda: set_default_annotation("true"),
        )
    finally:
        set_default_annotation("true")


@pytest.mark.parametrize("key_template", ["{}\n", "\ufeff{}\r\n"], ids=["newline", "bom-crlf"])
def test_key_with_a_bom_or_trailing_newline_is_accepted(namespace, key_template):
    env = namespace.create_unapplied_environment()
    env.store_key(key_template.format(env.key))
    env.apply()

    assert env.session().run_turn(bash("echo served"))[0].text == "served"


def test_unusual_session_ids_and_longest_environment_name_get_distinct_objects(create_environment):
    env = create_environment(".".join(["n" * 63] * 3 + ["n" * 61]))
    # These IDs would collide after lower-casing, character replacement or truncation. The prefix makes them unique in
    # the shared simulator.
    session_ids = [
        f"{env.id}{suffix}" for suffix in ["_A", "_a", "-a", " é/?#%$(x)\"'", "x" * 300 + "1", "x" * 300 + "2"]
    ]
    turns = [env.session(id=session_id).send(bash("echo $HOSTNAME")) for session_id in session_ids]

    hostnames = {turn.wait(timeout=120)[0].text for turn in turns}

    assert len(env.name) == 253
    assert hostnames == {pod["metadata"]["name"] for pod in env.list_objects("Pod")}
    assert len(hostnames) == len(env.list_objects(PVC_KIND)) == len(env.list_objects("Secret")) == len(session_ids)
    assert sorted(item["spec"]["sessionId"] for item in env.list_objects(SESSION_KIND)) == sorted(session_ids)


def test_malformed_tool_input_gets_an_error_result(create_environment):
    malformed = [call("bash", {"command": 7}), call("write", {"file_path": "a"}), call("read", {}), call("grep", {})]

    calls = create_environment().session().run_turn(write("a", "intact"), *malformed, read("a"))

    assert [result.is_error for result in calls] == [False, True, True, True, True, False]
    assert calls[-1].text == "intact"
