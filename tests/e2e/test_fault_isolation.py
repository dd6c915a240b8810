"""A fault blocks the smallest unit that it can: one Pod, one profile or one environment. The status names it."""

import pytest

from harness.cluster_admission import enforce_pod_policy
from harness.cluster_api import get_field, wait_until
from harness.cluster_install import PLAIN_IMAGE, RESTRICTED_CONTAINER
from harness.script import bash
from harness.turns import TURN_TIMEOUT, get_result_texts, is_unclaimed, run_command

CONFIG_MAP_VOLUME = {
    "volumes": [{"name": "settings", "configMap": {"name": "settings"}}],
    "volumeMounts": [{"name": "settings", "mountPath": "/etc/settings"}],
}
START_PROBLEM_ANNOTATION = "sandbox-operator.dev/start-problem"


def get_profile_reasons(env):
    return {
        profile["name"]: profile.get("reason") for profile in get_field(env.get_resource(), "status.profiles") or []
    }


def test_profile_without_a_node_waits_for_one_while_other_profiles_are_served(cluster, namespace, create_environment):
    node_label = f"example.com/{namespace.name}"
    gpu_profile = {"name": "gpu", "nodeSelector": {node_label: "true"}, "warmPool": {"size": 1}}
    env = create_environment(startDeadline="30s", profiles=[gpu_profile])
    wait_until(lambda: get_profile_reasons(env) == {"": None, "gpu": "Unschedulable"}, "the gpu profile to be blocked")
    assert "profile gpu is not ready" in env.wait_condition("Ready", True)["message"]
    assert "profile gpu" in namespace.wait_event("Unschedulable")

    gpu_turn = (gpu_session := env.session(metadata={"sandbox_profile": "gpu"})).send(bash("echo served"))
    assert run_command(env.session(), "echo served") == "served"
    assert gpu_session.get_work_item().runs[-1].acked_at is None

    [node] = cluster.kube.list("Node")
    try:
        cluster.kube.patch("Node", node["metadata"]["name"], {"metadata": {"labels": {node_label: "true"}}})
        assert get_result_texts(gpu_turn.wait(TURN_TIMEOUT)) == ["served"]
    finally:
        cluster.kube.patch("Node", node["metadata"]["name"], {"metadata": {"labels": {node_label: None}}})


def test_warm_pod_whose_volume_never_mounts_is_replaced_and_claims_continue(namespace, create_environment):
    namespace.apply_config_map("settings", {"key": "value"})
    env = create_environment(startDeadline="45s", warmPool={"size": 1}, podTemplate=CONFIG_MAP_VOLUME)
    env.wait_status("warmPods", 1)
    [ready_pod] = [pod["metadata"]["name"] for pod in env.list_objects("Pod")]
    namespace.delete("ConfigMap", "settings")

    def find_stuck_pod():
        pods = [pod["metadata"] for pod in env.list_objects("Pod")]
        return next((pod for pod in pods if START_PROBLEM_ANNOTATION in pod["annotations"]), None)

    env.patch(warmPool={"size": 2})
    stuck_pod = wait_until(find_stuck_pod, "a warm Pod that cannot mount its volume")
    namespace.wait_deleted("Pod", stuck_pod["name"])

    assert run_command(env.session(), "echo $HOSTNAME") == ready_pod


def test_cause_that_only_an_event_has_reaches_the_status_and_the_agent(create_environment):
    env = create_environment(startDeadline="20s", podTemplate=CONFIG_MAP_VOLUME)

    [call] = env.session().run_turn(bash("echo ran"), timeout=TURN_TIMEOUT)

    assert call.is_error and 'configmap "settings" not found' in call.text
    wait_until(
        lambda: 'configmap "settings" not found' in env.wait_condition("Ready", False, "PodNotStarting")["message"],
        "the cause in the Ready condition",
    )


@pytest.mark.parametrize("pool_size", [0, 1], ids=["cold", "warm"])
def test_policy_that_refuses_the_eviction_annotation_is_reported_before_any_claim(namespace, pool_size):
    annotation = "karpenter.sh/do-not-disrupt"
    container = {"name": "c", "image": PLAIN_IMAGE, "securityContext": RESTRICTED_CONTAINER}
    metadata = {"name": "probe", "annotations": {annotation: "true"}}
    probe = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}}
    expression = f'!object.metadata.?annotations[?"{annotation}"].hasValue()'

    with enforce_pod_policy(namespace, ["CREATE", "UPDATE"], expression):
        wait_until(lambda: "denied request" in namespace.dry_run_apply(probe), "the policy to take effect")
        env = namespace.create_environment(warmPool={"size": pool_size})
        turn = (session := env.session()).send(bash("echo served"))

        assert annotation in env.wait_condition("Ready", False, "PodRefused")["message"]
        assert is_unclaimed(session)

        env.patch(podTemplate={"annotations": {annotation: ""}})
        assert get_result_texts(turn.wait(TURN_TIMEOUT)) == ["served"]


def test_missing_secret_of_a_hook_is_reported_before_any_claim(namespace, create_environment):
    env = create_environment(hooks={"setup": {"command": ["true"]}, "envFrom": [{"secretRef": {"name": "git"}}]})
    turn = (session := env.session()).send(bash("echo served"))

    assert "hooks needs Secret git" in env.wait_condition("Ready", False, "PodSecretMissing")["message"]
    assert is_unclaimed(session)

    namespace.apply_secret("git", {"TOKEN": "placeholder"})
    assert get_result_texts(turn.wait(TURN_TIMEOUT)) == ["served"]


def test_sleeping_session_whose_profile_is_removed_continues_without_one(namespace_factory):
    for remaining_profiles in ([{"name": "other"}], []):
        namespace = namespace_factory.create()
        profiles = [{"name": "plain", "image": PLAIN_IMAGE}, *remaining_profiles]
        env = namespace.create_environment(maxIdle="1s", profiles=profiles)
        session = env.session(metadata={"sandbox_profile": "plain"})
        run_command(session, "echo kept >file")
        env.wait_sleeping(session)

        env.patch(profiles=remaining_profiles)
        env.wait_ready()

        assert run_command(session, "cat file && command -v python3 >/dev/null") == "kept"
        assert "plain" in namespace.wait_event("ProfileRemoved")
