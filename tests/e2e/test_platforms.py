"""The constraints of managed clusters, reproduced on the test cluster. None of these tests runs on such a cluster."""

import pytest

from harness.cluster_admission import start_admission_webhook
from harness.cluster_api import get_by_name
from harness.cluster_install import SANDBOX_IMAGE, SIMULATOR
from harness.cluster_platforms import enable_dual_stack, load_platform_values, start_dns_relay
from harness.cluster_servers import WEB_PORT, start_server
from harness.doctor import get_failures, run_doctor
from harness.script import bash
from harness.turns import TURN_TIMEOUT, run_command

OPENSHIFT_USER_ID = 1000680000
# The runner may resolve this name before the policy applies, but a command runs only afterwards.
LOOKUP_COMMAND = f"getent hosts {SIMULATOR}.{SIMULATOR}.svc"


@pytest.fixture
def webhook(cluster):
    with start_admission_webhook(cluster) as webhook:
        yield webhook


def test_openshift_assigns_the_user(webhook, run_plugin, namespace, create_environment, tmp_path):
    with webhook.emulate_openshift(namespace, OPENSHIFT_USER_ID):
        refused = create_environment()
        refused.wait_condition("Ready", False, "PodRefused")
        findings = run_doctor(run_plugin, refused, exit_code=1)
        assert all("runAsPlatformUser" in findings[check]["fix"] for check in ("admission", "environment"))

        env = create_environment(maxIdle="1s", **load_platform_values("openshift")["environmentDefaults"])
        session = env.session()
        command = "git init -q && git commit -q --allow-empty -m first && echo kept >file && id -u && whoami"
        assert run_command(session, command).split() == [str(OPENSHIFT_USER_ID), "agent"]
        env.wait_sleeping(session)
        run_plugin("cp", f"{session.id}:file", tmp_path / "file")
        assert (tmp_path / "file").read_text() == "kept\n"
        assert run_command(session, "cat file; whoami").split() == ["kept", "agent"]
        run_doctor(run_plugin, env, exit_code=0)


def test_doctor_reports_a_platform_user_that_nothing_assigns(run_plugin, create_environment):
    env = create_environment(podTemplate={"runAsPlatformUser": True})
    assert "no fsGroup" in get_failures(run_doctor(run_plugin, env, exit_code=1))["user"]


def test_autopilot_keeps_the_limits_of_its_values_file(webhook, run_plugin, namespace, create_environment):
    with webhook.emulate_autopilot(namespace):
        finding = run_doctor(run_plugin, create_environment(), exit_code=1)["limits"]
        assert "ephemeral-storage of sandbox from 4Gi to 256Mi" in finding["detail"]
        assert "gke-autopilot.yaml" in finding["fix"]

        spec = load_platform_values("gke-autopilot")["environmentDefaults"]
        for resources in spec["podTemplate"].values():
            del resources["requests"]["cpu"]  # The test node has too few CPUs for these requests.
        env = create_environment(**spec)
        run_doctor(run_plugin, env, exit_code=0)
        session = env.session()
        assert run_command(session, "echo served") == "served"
        limits = get_by_name(env.wait_pod(session)["spec"]["containers"], "sandbox")["resources"]["limits"]
        assert (limits["memory"], limits["ephemeral-storage"]) == ("2Gi", "4Gi")


def test_node_local_dns_is_allowed_by_default(cluster, create_environment):
    with start_dns_relay(cluster, "node-local-dns") as dns_settings:
        session = create_environment(podTemplate=dns_settings).session()
        assert dns_settings["dnsConfig"]["nameservers"][0] in run_command(session, "cat /etc/resolv.conf")
        assert SIMULATOR in run_command(session, LOOKUP_COMMAND)


def test_other_dns_pods_need_dns_peers(cluster, run_plugin, create_environment):
    with start_dns_relay(cluster, "other-dns") as dns_settings:
        finding = run_doctor(run_plugin, create_environment(podTemplate=dns_settings), exit_code=1)["egress"]
        assert "cannot reach its name server" in finding["detail"]
        assert "dnsPeers" in finding["fix"]

        peer = {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}},
            "podSelector": {"matchLabels": {"k8s-app": "other-dns"}},
            "ports": [{"port": 53, "protocol": "UDP"}],
        }
        env = create_environment(podTemplate=dns_settings, network={"dnsPeers": [peer]})
        assert SIMULATOR in run_command(env.session(), LOOKUP_COMMAND)


@pytest.mark.usefixtures("local_network")
def test_azure_npm_accepts_the_policy(namespace, create_environment):
    namespace.configure_enforcer("ignore-ipv6-policies", True)
    assert run_command(create_environment().session(), "echo served") == "served"


@pytest.mark.exclusive
@pytest.mark.usefixtures("local_network")
def test_each_ip_family_is_verified(cluster, operator, run_plugin, namespace, create_environment):
    with enable_dual_stack(cluster):
        # As on EKS with egress for the other family, the Pods can use a family in which the operator has no address.
        env = create_environment()
        finding = run_doctor(run_plugin, env, exit_code=1)["network policy"]
        assert "no IPv6 address" in finding["detail"]
        assert "ENABLE_V6_EGRESS=false" in finding["fix"]

        # The annotation replaces the operator's Pods, both now and when the next test reinstalls the chart.
        operator.install(podAnnotations={"test/ip-families": "dual"})
        namespace.wait_object("NetworkPolicy", env.list_objects("NetworkPolicy")[0]["metadata"]["name"], has_ipv6_rule)
        namespace.configure_enforcer("unfiltered-family", "IPv6")
        command = ["python3", "-m", "http.server", "--bind=::", str(WEB_PORT)]
        web = start_server(namespace, "web", SANDBOX_IMAGE, command, WEB_PORT, {})
        ipv4, ipv6 = (item["ip"] for item in namespace.get("Pod", web.name)["status"]["podIPs"])
        requests = [bash(f"curl -sSfI -m 2 http://{host}:{WEB_PORT}/") for host in (ipv4, f"[{ipv6}]")]
        turn = env.session().send(*requests)
        message = env.wait_condition("Ready", False, "NetworkPolicyNotEnforced", timeout=180)["message"]
        assert "[fd00:" in message
        assert turn.wait_call().answered_at is None

        namespace.configure_enforcer("unfiltered-family", None)
        assert ["curl: (28)" in call.text for call in turn.wait(180)] == [True, True]
        allowed = create_environment(network=web.build_network_spec()).session()
        assert [call.is_error for call in allowed.run_turn(*requests, timeout=TURN_TIMEOUT)] == [False, False]


def has_ipv6_rule(policy):
    return "2000::/3" in str(policy["spec"])
