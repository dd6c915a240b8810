"""The NetworkPolicy, the canary and the egress proxy. All traffic goes to servers in the test cluster.

The unit tests of the operator's NetworkPolicy builder cover the policy's effect on other addresses.
"""

import pytest

from harness.cluster import ENVIRONMENT_KIND
from harness.cluster_api import wait_until
from harness.cluster_install import OPERATOR, SIMULATOR, SIMULATOR_PORT
from harness.cluster_servers import (
    API_TLS_PROXY_PORT,
    SERVERS_IMAGE,
    WEB_PORT,
    build_service,
    create_certificates,
    load_example_hooks,
    load_namespaced_example,
    start_web_server,
)
from harness.doctor import run_doctor
from harness.script import bash, with_confirmation
from harness.turns import run_command

POLICY_KIND = "NetworkPolicy"


def test_policy_is_created_before_the_first_pod_and_deleted_after_the_last(namespace, create_environment):
    with namespace.watch(POLICY_KIND) as policies, namespace.watch("Pod") as pods:
        env = create_environment(maxIdle="1s")
        session = env.session()
        turn = session.send(with_confirmation(bash("echo served")))
        pod = env.wait_pod(session)
    policy = policies[0]["object"]
    name = policy["metadata"]["name"]
    # The resource versions are comparable because both kinds are stored in one etcd.
    assert int(policy["metadata"]["resourceVersion"]) < int(pods[0]["object"]["metadata"]["resourceVersion"])
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()

    namespace.patch(POLICY_KIND, name, {"spec": {"ingress": [{}]}})
    namespace.wait_object(POLICY_KIND, name, lambda current: current["spec"] == policy["spec"])
    namespace.delete(POLICY_KIND, name)
    namespace.wait_object(POLICY_KIND, name, lambda current: current["spec"] == policy["spec"])
    env.patch(network={"egress": "Restricted"})
    namespace.wait_object(POLICY_KIND, name, lambda current: "0.0.0.0/0" not in str(current["spec"]))

    # When the operator has deleted the unused policy, it has also evaluated the one that is still in use.
    unused = create_environment(suspend=True)
    wait_until(lambda: unused.list_objects(POLICY_KIND), "the other policy")
    namespace.delete(ENVIRONMENT_KIND, env.name)
    namespace.delete(ENVIRONMENT_KIND, unused.name)
    wait_until(lambda: not unused.list_objects(POLICY_KIND), "the other policy to be deleted")
    assert namespace.find(POLICY_KIND, name)

    session.confirm_call(turn.wait_call())
    assert turn.wait()[0].text == "served"
    namespace.wait_deleted(POLICY_KIND, name)
    assert [
        remaining_pod for remaining_pod in env.list_objects("Pod") if remaining_pod["status"]["phase"] == "Running"
    ] == []


def test_deleted_or_unlabelled_policy_is_restored(namespace, create_environment):
    env = create_environment()
    env.wait_ready()
    [policy] = env.list_objects(POLICY_KIND)
    name = policy["metadata"]["name"]
    for _ in range(10):
        namespace.delete(POLICY_KIND, name)
        # With no poll interval, the next deletion races the operator's reconciliation.
        restored = wait_until(lambda: namespace.find(POLICY_KIND, name), "the policy", timeout=60, interval=0)
        assert restored["spec"] == policy["spec"]

    labels = policy["metadata"]["labels"]
    namespace.patch(POLICY_KIND, name, {"metadata": {"labels": None}})
    namespace.wait_object(POLICY_KIND, name, lambda current: current["metadata"].get("labels") == labels)
    # The operator deletes only the policies that it still tracks.
    namespace.delete(ENVIRONMENT_KIND, env.name)
    namespace.wait_deleted(POLICY_KIND, name)


def build_policy(name, **spec):
    header = {"apiVersion": "networking.k8s.io/v1", "kind": POLICY_KIND, "metadata": {"name": name}}
    return {**header, "spec": {"podSelector": {}, **spec}}


def test_no_tool_runs_until_the_canary_is_blocked(run_plugin, namespace, create_environment):
    # Policies are additive, so this one overrides the operator's restrictions.
    namespace.apply(build_policy("open", policyTypes=["Egress"], egress=[{}]))
    env = create_environment(maxIdle="1h")
    unchecked = create_environment(network={"enforcement": "Unchecked"})
    turn = env.session().send(bash("echo ran"))

    assert run_command(unchecked.session(), "echo served") == "served"
    assert run_doctor(run_plugin, unchecked, exit_code=0)["network policy"]["verdict"] == "warning"
    message = env.wait_condition("Ready", False, "NetworkPolicyNotEnforced", timeout=180)["message"]

    assert "spec.network.enforcement: Unchecked" in message
    assert turn.wait_call().answered_at is None
    namespace.delete(POLICY_KIND, "open")
    assert turn.wait(180)[0].text == "ran"
    env.wait_ready()


@pytest.mark.usefixtures("local_network")
def test_first_tool_waits_for_a_policy_that_is_applied_late(namespace, create_environment):
    web = start_web_server(namespace, GIT_TOKEN="unused")
    namespace.configure_enforcer("policy-delay-seconds", 8)
    env = create_environment()
    session = env.session()

    [call] = session.run_turn(bash(f"curl -sS -m 2 {web.url}/hello"), timeout=120)

    assert "curl: (28)" in call.text
    assert "reached the operator's canary port" in namespace.get_logs(
        env.wait_pod(session)["metadata"]["name"], "runner"
    )


@pytest.mark.exclusive
def test_no_tool_runs_while_a_firewall_hides_the_operator(operator, namespace, create_environment):
    # Nothing restricts the sandboxes, and their connections to the operator time out as under a NetworkPolicy.
    namespace.apply(build_policy("open", policyTypes=["Egress"], egress=[{}]))
    operator.kube.apply(build_policy("closed", policyTypes=["Ingress"], ingress=[{"from": [{"podSelector": {}}]}]))
    try:
        env = create_environment(maxIdle="1h")
        turn = env.session().send(bash("echo ran"))
        message = env.wait_condition("Ready", False, "CanaryUnreachable", timeout=180)["message"]
        assert "a Pod cannot verify its NetworkPolicy" in message
        assert turn.wait_call().answered_at is None
        namespace.delete(POLICY_KIND, "open")
    finally:
        operator.kube.delete(POLICY_KIND, "closed")
    assert turn.wait(180)[0].text == "ran"


def test_policy_allows_listed_servers_and_blocks_the_others(namespace, create_environment):
    web = start_web_server(namespace, GIT_TOKEN="unused")
    listed, unlisted = (
        create_environment(network=web.build_network_spec()).session(),
        (env := create_environment()).session(),
    )
    unlisted.run_turn(
        bash("python3 -m http.server 8000 &>/dev/null & until curl -so /dev/null localhost:8000; do :; done")
    )
    other_sandbox_url = f"http://{env.wait_pod(unlisted)['status']['podIP']}:8000"
    operator_url = f"http://{OPERATOR}.{OPERATOR}.svc:8080/healthz"

    def check_reachability(session, *urls):
        return [not call.is_error for call in session.run_turn(*(bash(f"curl -sSf -m 3 {url}") for url in urls))]

    assert check_reachability(listed, f"{web.url}/hello", other_sandbox_url, operator_url) == [True, False, False]
    assert check_reachability(unlisted, f"{web.url}/hello") == [False]
    # The client Pod has no policy, so only the sandbox's ingress rules can block this request.
    with pytest.raises(RuntimeError, match=r"curl: \((7|28)\)"):
        namespace.run_kubectl("exec", web.name, "--", "curl", "-sS", "-m", "5", other_sandbox_url)


@pytest.mark.exclusive
def test_proxy_and_extra_ca_apply_to_operator_runner_tools_and_hooks(operator, namespace, create_environment):
    ca, tls = create_certificates("api.test", "files.test", "unlisted.test")
    api = f"{SIMULATOR}.{SIMULATOR}.svc:{SIMULATOR_PORT}"
    web = start_web_server(namespace, TLS_PEM=tls, API_ADDRESS=api, GIT_TOKEN="dummy-token")
    # Only the proxy can resolve these names, so every successful request went through it.
    aliases = [
        {"ip": namespace.apply(build_service(name, web.name, 443, port))["spec"]["clusterIP"], "hostnames": hosts}
        for name, port, hosts in [
            ("api", API_TLS_PROXY_PORT, ["api.test"]),
            ("files", WEB_PORT, ["files.test", "unlisted.test"]),
        ]
    ]
    proxy = load_namespaced_example("egress-proxy", namespace)
    proxy["ConfigMap"]["data"]["hosts"] = "api.test\nfiles.test\n"
    pod = proxy["Deployment"]["spec"]["template"]["spec"]
    pod["hostAliases"], pod["containers"][0]["image"] = aliases, SERVERS_IMAGE
    for kind in ("ConfigMap", "Service", "Deployment"):
        namespace.apply(proxy[kind])
    namespace.wait_rolled_out("egress-proxy")
    address = f"http://egress-proxy.{namespace.name}.svc:3128"
    operator.install(allowedBaseUrls=["https://api.test"], proxy={"https": address}, extraCaCertificates=ca)
    namespace.apply_secret("git-token", {"token": "dummy-token"})
    env = create_environment(
        baseUrl="https://api.test",
        network=proxy[ENVIRONMENT_KIND]["spec"]["network"],
        hooks=load_example_hooks("hook-git-clone", namespace, GIT_SERVER="https://files.test"),
    )
    session = env.session(metadata={"repository": "team/project"})

    *calls, unlisted, other_port, untrusted = session.run_turn(
        bash("cat repo/README"),
        bash("rm -rf /tmp/*; curl -sS https://files.test/hello"),
        bash("git clone -q -b next https://me:dummy-token@files.test/team/project && cat project/README"),
        bash("pip install -q --index-url https://files.test/simple greeting && python3 -c 'import greeting'"),
        bash("curl -sS https://unlisted.test/hello"),
        bash(f"curl -sS https://files.test:{WEB_PORT}/hello"),
        bash("curl -sS --cacert /etc/ssl/certs/ca-certificates.crt https://files.test/hello"),
        timeout=180,
    )

    assert [call.text.strip() for call in calls] == ["main", "hello", "next", "installed"]
    assert "403" in unlisted.text and "403" in other_port.text
    assert "certificate" in untrusted.text and untrusted.is_error
    [policy] = env.list_objects(POLICY_KIND)
    ports = [port["port"] for rule in policy["spec"]["egress"] for port in rule["ports"]]
    assert ports == [53, 53, 5353, 5353, 8083, 3128]
