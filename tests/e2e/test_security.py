"""The default configuration isolates the sandbox. Every credential here is a dummy from the simulator."""

import base64
import json
import re

import pytest

from harness import ROOT, faults
from harness.cluster import ENVIRONMENT_KIND, ENVIRONMENT_LABEL, KEY_ENTRY, PVC_KIND, SESSION_KIND, SESSION_LABEL
from harness.cluster_api import get_field, wait_until
from harness.cluster_install import OPERATOR, RESTRICTED_CONTAINER, SANDBOX_IMAGE, SIMULATOR_URL
from harness.cluster_servers import load_namespaced_example
from harness.script import bash, call, read, with_confirmation, write

ASSIGNMENT_PATH = "/run/sandbox-work/assignment.json"
# The paths in a sandbox that can contain anything other than its image's files.
SEARCH_PATHS = (
    "/proc/[0-9]*/{environ,cmdline} /proc/[0-9]*/root/run /run /etc /sandbox /var/lib/sandbox* /dev/shm /tmp /var/tmp"
    " /mnt ~ ."
)


def get_credentials(env, session):
    """Returns the environment key, the run's work secret, and the sessions token in that secret."""
    secret = env.namespace.get("Secret", env.wait_phase(session, "Running")["status"]["secret"])
    work_secret = json.loads(base64.b64decode(secret["data"]["assignment.json"]))["secret"]
    return [env.key, work_secret, json.loads(base64.urlsafe_b64decode(work_secret + "=="))["sessions_token"]]


def build_search_call(*values):
    """Returns a call that lists the files containing one of `values` or a Kubernetes token.

    The brackets in the pattern keep it from matching its own command line.
    """
    pattern = "|".join(f"[{value[0]}]{value[1:40]}" for value in [*values, "eyJhbGciOiJSUzI1Ni"])
    return bash(f"grep -rlasE '{pattern}' {SEARCH_PATHS}; true")


def test_credentials_appear_in_no_sandbox_file_object_log_or_metric(operator, namespace, create_environment):
    env = create_environment(maxIdle="1h")
    session = env.session()
    values = get_credentials(env, session)
    connect_script = "import socket; s = socket.socket(socket.AF_UNIX); s.connect('/run/sandbox-tools/tools.sock')"

    search_result, processes, socket_read, assignment_read, _, decoy = session.run_turn(
        build_search_call(*values),
        bash("ps -eo args"),
        bash(f'timeout 2 python3 -c "{connect_script}; print(s.recv(4096))"; echo $?'),
        read(ASSIGNMENT_PATH),
        write("decoy", "eyJhbGciOiJSUzI1NiIs"),
        build_search_call(*values),
    )

    assert "/" not in search_result.text
    assert decoy.text == "./decoy"
    assert "serve-tools" in processes.text and "--supervised" not in processes.text
    assert socket_read.text == "124"
    assert assignment_read.is_error
    pod = env.wait_pod(session)["metadata"]["name"]
    outputs = {
        kind: json.dumps(namespace.list(kind)) for kind in ("Pod", "Event", ENVIRONMENT_KIND, SESSION_KIND, PVC_KIND)
    }
    outputs |= {container: namespace.get_logs(pod, container) for container in ("runner", "sandbox")}
    outputs |= {"operator": operator.get_logs(), "metrics": operator.get_metrics()}
    outputs["help"] = namespace.run_kubectl("exec", pod, "--container=runner", "--", "/sandbox-runner", "run", "--help")
    assert [source for source, text in outputs.items() if any(value in text for value in values)] == []

    session.archive()
    session.stop_work()
    wait_until(lambda: not env.list_objects("Secret"), "the work Secret to be deleted")


def test_default_sandbox_is_restricted_and_each_call_is_audited(namespace, create_environment):
    env = create_environment(maxIdle="1h")
    session = env.session()
    forged = '\n{"target":"audit","message":"tool call","call_id":"forged"}\n'

    calls = session.run_turn(
        bash("id -u; grep -E '^(CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2"),
        bash("find / /usr /sandbox /run/sandbox-tools /workspace ~ /tmp -maxdepth 0 -writable"),
        bash(f"echo '{forged}' | tee /proc/1/fd/1 /proc/1/fd/2 2>/dev/null; exit 3 # private input"),
        call("read", {"file_path": forged}),
    )

    assert calls[0].text.split() == ["1000", "0" * 16, "1", "2"]
    assert calls[1].text.split() == ["/workspace", "/home/agent", "/tmp"]
    pod = env.wait_pod(session)
    assert (pod["spec"]["automountServiceAccountToken"], pod["spec"]["enableServiceLinks"]) == (False, False)
    assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
    assert pod["metadata"]["annotations"]["linkerd.io/inject"] == "disabled"

    def find_audit_lines():
        log = namespace.get_logs(pod["metadata"]["name"], "runner")
        lines = [line for line in map(json.loads, log.splitlines()) if line.get("target") == "audit"]
        return len(lines) >= len(calls) and (log, lines)

    log, lines = wait_until(find_audit_lines, "the audit lines")
    assert [(line["session_id"], line["call_id"], line["tool"], line["outcome"]) for line in lines] == [
        (session.id, result.id, result.name, "error" if result.is_error else "ok") for result in calls
    ]
    assert all(line["duration_ms"] > 0 and line["input_bytes"] > 0 and line["output_bytes"] > 0 for line in lines)
    assert "private input" not in log
    assert "forged" not in namespace.get_logs(pod["metadata"]["name"], "sandbox")


def test_runner_follows_no_symlink_and_read_only_store_is_immutable(sim, create_environment):
    env = create_environment(maxIdle="1s")
    notes, rules = sim.store(), sim.store({"/rules.md": "be kind"}, name="rules")
    skill = sim.skill("greet", {"SKILL.md": "planted"})
    session = env.session(skills=[skill], memory=[notes.mount(), rules.mount(read_only=True)])
    changes = ["echo x >rules.md", "touch new.md", "rm rules.md", "chmod u+w rules.md", "mv rules.md other.md"]

    # The runner can write to /sandbox, and the agent can read it to see whether the runner followed a symlink.
    links, hard_links, *rejected_writes = session.run_turn(
        bash(
            f"cd /mnt/memory/notes && ln -s {ASSIGNMENT_PATH} file.md && ln -s /run/sandbox-work directory"
            " && ln -s /sandbox inbox && echo kept >plain.md"
            " && cd /workspace && mv skills old && ln -s /sandbox skills && echo planted"
        ),
        bash("for to in /mnt/memory/notes /workspace; do ln /mnt/memory/rules/rules.md $to/hard.md; done"),
        *(bash(f"(cd /mnt/memory/rules/ && {change})") for change in changes),
        write("/mnt/memory/rules/rules.md", "x"),
    )
    env.wait_sleeping(session)
    notes.set_memories({"/inbox/planted.md": "planted"})
    written, kept = session.run_turn(
        bash("grep -rlx planted /sandbox --include='*.md' | wc -l"), bash("cat /mnt/memory/rules/rules.md")
    )
    env.wait_sleeping(session)

    assert links.text.splitlines()[0] == "planted"
    assert hard_links.text.count("Invalid cross-device link") == 2
    assert [
        result.text for result in rejected_writes if not (result.is_error and "read-only" in result.text.lower())
    ] == []
    assert (written.text.splitlines()[0], kept.text.splitlines()[0]) == ("0", "be kind")
    assert notes.memories() == {"/plain.md": "kept\n", "/inbox/planted.md": "planted"}
    assert rules.memories() == {"/rules.md": "be kind"}


def test_root_sandbox_can_install_packages_but_finds_no_credential(cluster, namespace, create_environment):
    # The test cluster has neither user namespaces nor gVisor, so a runc RuntimeClass substitutes for them.
    cluster.create_runtime_class("plain")
    baseline = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}}
    namespace.patch("Namespace", namespace.name, baseline)
    template = load_namespaced_example("root-sandbox", namespace)[ENVIRONMENT_KIND]["spec"]["podTemplate"]
    namespace.apply(namespace.create_unapplied_environment().build_manifest(podTemplate=template), dry_run=True)
    env = create_environment(maxIdle="1h", podTemplate={**template, "hostUsers": None, "runtimeClassName": "plain"})
    session = env.session()
    package = (
        "mkdir -p p/{DEBIAN,usr/bin} && chmod -R g-s,go-w p && echo 'echo installed' | install /dev/stdin p/usr/bin/hi"
    )
    control = r"printf 'Package: hi\nVersion: 1\nArchitecture: all\nMaintainer: m\nDescription: d\n' >p/DEBIAN/control"

    installed, root_home, search_result = session.run_turn(
        bash(f"{package} && {control} && (dpkg-deb -b p hi.deb && dpkg -i hi.deb) >/dev/null && id -u && hi"),
        bash("useradd other && getent passwd root | cut -d: -f6"),
        build_search_call(*get_credentials(env, session)),
    )

    assert installed.text.split() == ["0", "installed"]
    assert root_home.text == "/home/agent"
    assert "/" not in search_result.text


def test_template_that_would_break_isolation_is_rejected(namespace):
    env = namespace.create_unapplied_environment()
    key_secret_name, sidecar = env.name, {"name": "side", "image": "x"}

    def build_volume(**source):
        return {"volumes": [{"name": "v", **source}]}

    def build_token_volume(**fields):
        return build_volume(projected={"sources": [{"serviceAccountToken": {"path": "token", **fields}}]})

    def build_mount(path, name="v"):
        return {"volumeMounts": [{"name": name, "mountPath": path}]}

    paths = ["/sandbox", "/sandbox/x", "/mnt/memory/a", "/workspace/", "/x/../tmp", "/run", "/run/sandbox-tools"]
    mounts = [
        (build_mount("/x", "sandbox-work"), "reserved for the operator"),
        *((build_mount(path), "mountPath must") for path in paths),
    ]
    templates = [
        (build_volume(secret={"secretName": key_secret_name}), "the key never enters a Pod"),
        (build_volume(projected={"sources": [{"secret": {"name": key_secret_name}}]}), "the key never enters a Pod"),
        (build_volume(hostPath={"path": "/"}), "hostPath"),
        (build_token_volume(), "Kubernetes token"),
        (build_token_volume(audience="https://kubernetes.default.svc"), "Kubernetes token"),
        (build_token_volume(audience="sts.example.com"), "accepted"),
        ({"volumes": [{"name": "sandbox-work", "emptyDir": {}}]}, "reserved for the operator"),
        ({"shareProcessNamespace": True}, "read the runner's token"),
        ({"runAsRoot": True}, "hostUsers: false"),
        ({"labels": {ENVIRONMENT_LABEL: "env_other"}}, "reserved for the operator"),
        ({"sidecars": [{**sidecar, **build_mount("/x", "sandbox-work")}]}, "reserved for the operator"),
        ({"sidecars": [{**sidecar, "securityContext": {"privileged": True}}]}, "privileged sidecar"),
        ({"sidecars": [{**sidecar, "ports": [{"containerPort": 80, "hostPort": 80}]}]}, "hostPort"),
        *(({name: True}, name) for name in ("hostNetwork", "hostPID", "automountServiceAccountToken")),
        (build_mount("/workspace/data"), "accepted"),
        *mounts,
    ]
    specs = [({"podTemplate": template}, fragment) for template, fragment in templates]
    specs += [({"hooks": {"setup": {"command": ["true"]}, **change}}, fragment) for change, fragment in mounts]

    results = [(spec, fragment, namespace.dry_run_apply(env.build_manifest(**spec))) for spec, fragment in specs]
    assert [(spec, message) for spec, fragment, message in results if fragment not in message] == []


def test_env_and_env_from_cannot_expose_an_environment_key(namespace, create_environment):
    other_env = create_environment(suspend=True)
    env = namespace.create_unapplied_environment()
    env.store_key()
    variable = {"env": [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": env.name, "key": KEY_ENTRY}}}]}
    other_key_source = {"envFrom": [{"secretRef": {"name": other_env.name}}]}
    session = env.session()

    for spec in [
        {"podTemplate": variable},
        {"podTemplate": {"sidecars": [{"name": "side", "image": SANDBOX_IMAGE, **other_key_source}]}},
        {"hooks": {"setup": {"command": ["true"]}, **variable}},
    ]:
        env.apply(warmPool={"size": 1}, **spec)
        assert "never enters a Pod" in env.wait_condition("Ready", False, "KeyInPod")["message"]

    assert namespace.list("Pod") == []
    assert session.get_work_item().runs[0].polled_at is None


def test_key_is_sent_only_to_allowed_urls_and_read_only_from_its_namespace(namespace_factory, namespace):
    # This is another host name of the simulator, so a request to it would be logged.
    unlisted = namespace.create_environment(baseUrl=SIMULATOR_URL.replace(".svc", ""))
    elsewhere = namespace_factory.create().create_unapplied_environment(unlisted.name)
    elsewhere.apply()

    assert "allowedBaseUrls" in unlisted.wait_condition("Ready", False, "BaseUrlNotAllowed")["message"]
    elsewhere.wait_condition("Ready", False, "SecretMissing")
    assert {request.credential for request in unlisted.requests() + elsewhere.requests()} <= {"api_key"}


def test_neither_the_operator_nor_the_runner_follows_a_redirect(sim, namespace):
    env, decoy = namespace.create_unapplied_environment(), sim.create_environment().session()
    redirect = faults.redirect(f"{SIMULATOR_URL}{decoy.path}")
    operator_redirect = env.fault(redirect, "poll", count=1)
    runner_redirect = env.fault(redirect, "stream", credential="sessions_token", count=1)
    env.store_key()
    env.apply()

    assert env.session().run_turn(bash("echo served"), timeout=120)[0].answered_by == "sessions_token"

    assert (operator_redirect.hits, runner_redirect.hits) == (1, 1)
    assert {request.credential for request in decoy.requests()} <= {"api_key"}


def test_forged_pod_or_sandbox_session_gets_no_credential(namespace_factory, namespace, create_environment):
    env = create_environment(maxIdle="1h", warmPool={"size": 1})
    namespace.wait_object(ENVIRONMENT_KIND, env.name, lambda resource: get_field(resource, "status.warmPods") == 1)
    [warm_pod] = env.list_objects("Pod")
    served = env.session()
    turn = served.send(with_confirmation(bash("echo $HOSTNAME")))
    sandbox_session = env.wait_phase(served, "Running")
    values = get_credentials(env, served)
    # With an empty warm pool, the forged Pod is the only one that the operator could assign.
    env.patch(warmPool={"size": 0})
    wait_until(lambda: len(env.list_objects("Pod")) == 1, "the pool to empty")

    other = namespace_factory.create()
    container = {"image": SANDBOX_IMAGE, "command": ["sleep", "infinity"], "securityContext": RESTRICTED_CONTAINER}
    spec = {
        "containers": [{"name": name, **container} for name in ("runner", "sandbox")],
        "volumes": [{"name": "sandbox-work", "secret": {"secretName": "forged", "optional": True}}],
        "terminationGracePeriodSeconds": 1,
    }
    warm_metadata = {key: warm_pod["metadata"][key] for key in ("labels", "annotations")}
    status = {
        **sandbox_session["status"],
        "phase": "Pending",
        "pod": "forged",
        "secret": "forged",
        "volumeClaim": "forged",
    }
    with namespace.watch("Secret") as secret_events, other.watch("Secret") as other_secret_events:
        for target_namespace in (namespace, other):
            target_namespace.create(
                {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "forged", **warm_metadata}, "spec": spec}
            )
        # Creates an exact copy in another namespace, and a renamed copy in the same namespace.
        for target_namespace, name in [(other, sandbox_session["metadata"]["name"]), (namespace, "forged")]:
            metadata = {"name": name, "labels": sandbox_session["metadata"]["labels"]}
            copy = {"kind": SESSION_KIND, "metadata": metadata, "spec": sandbox_session["spec"], "status": status}
            target_namespace.create({"apiVersion": "sandbox-operator.dev/v1alpha1", **copy})
        other.wait_object("Pod", "forged", lambda pod: pod["status"]["phase"] == "Running")

        [later] = env.session().run_turn(bash("echo $HOSTNAME"), timeout=120)
        other.wait_object(SESSION_KIND, sandbox_session["metadata"]["name"], lambda copy: copy["status"] != status)
        served.confirm_call(turn.wait_call())
        [first] = turn.wait()

    assert (first.text, first.is_error) == (sandbox_session["status"]["pod"], False)
    assert later.text not in ("forged", first.text) and not later.is_error
    assert other_secret_events == []
    assert "forged" not in {change["object"]["metadata"]["name"] for change in secret_events}
    assert SESSION_LABEL not in other.get("Pod", "forged")["metadata"]["labels"]
    assert not any(value in json.dumps(other.list(SESSION_KIND) + other.list("Event")) for value in values)


def test_manual_lists_exactly_the_operator_permissions(cluster):
    section = (ROOT / "docs/security.md").read_text().partition("\n## Permissions")[2].partition("\n#")[0]
    rows = re.findall(r"^\| `([a-z/]+)` \| ([a-z, ]+) \|", section, re.MULTILINE)
    subject = {"kind": "ServiceAccount", "name": OPERATOR, "namespace": OPERATOR}
    bindings = cluster.kube.list("ClusterRoleBinding") + cluster.kube.list("RoleBinding")
    roles = [
        cluster.kube.in_namespace(OPERATOR).get(binding["roleRef"]["kind"], binding["roleRef"]["name"])
        for binding in bindings
        if subject in binding.get("subjects", [])
    ]

    rules = [rule for role in roles for rule in role["rules"]]
    granted = {(resource, verb) for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}

    assert granted == {(resource, verb) for resource, verbs in rows for verb in verbs.split(", ")}


@pytest.mark.exclusive
def test_operator_memory_does_not_grow_with_ten_thousand_unrelated_objects(
    cluster, operator, namespace, create_environment
):
    def measure_rss_bytes():
        """Returns the RSS in bytes of the larger replica, from the kubelet's next measurement."""
        [node] = cluster.kube.list("Node")

        def get_memory_stats():
            pods = cluster.kube.get("Node", f"{node['metadata']['name']}/proxy/stats/summary")["pods"]
            operator_pods = [pod for pod in pods if pod["podRef"]["name"] in operator.list_pod_names()]
            return {pod["podRef"]["name"]: pod["containers"][0]["memory"] for pod in operator_pods}

        stale = {memory["time"] for memory in get_memory_stats().values()}
        wait_until(
            lambda: stale.isdisjoint(memory["time"] for memory in get_memory_stats().values()), "a new measurement"
        )
        return max(memory["rssBytes"] for memory in get_memory_stats().values())

    env = create_environment(maxIdle="1s")
    env.session().run_turn(bash("true"))
    before = measure_rss_bytes()
    # No scheduler has this name, so the Pods use no node resources.
    container = {"name": "c", "image": SANDBOX_IMAGE, "securityContext": RESTRICTED_CONTAINER}
    pod = {"kind": "Pod", "spec": {"containers": [container], "schedulerName": "none"}}
    secret = {"kind": "Secret", "stringData": {"value": "x" * 2048}}
    try:
        for index in range(10_000):
            namespace.create({"apiVersion": "v1", "metadata": {"name": f"o{index}"}, **(secret if index % 5 else pod)})

        assert env.session().run_turn(bash("echo served"))[0].text == "served"
        after = measure_rss_bytes()
    finally:
        for kind in ("Pod", "Secret"):
            cluster.kube.proxy.request("DELETE", namespace.build_path(kind))

    print(f"resident memory: {before >> 10} KiB, then {after >> 10} KiB")
    assert 0 < after < before + (3 << 20)
