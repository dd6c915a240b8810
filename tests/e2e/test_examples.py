"""A real API server validates the examples, the platforms' values files and every YAML block in the manual."""

import re

import pytest
import yaml
from lupa.lua51 import LuaRuntime

from harness import ROOT
from harness.cluster import ENVIRONMENT_KIND
from harness.cluster_api import get_field, wait_until
from harness.cluster_chart import EXAMPLES, filter_by_kind, load_example, parse_documents, render_chart
from harness.cluster_install import CHART, deep_merge
from harness.cluster_platforms import PLATFORMS_DIRECTORY

CHART_VALUES = set(yaml.safe_load((CHART / "values.yaml").read_text()))
# The CRDs of these kinds belong to other projects. The tests below and tests/helm/ check what they can without them.
THIRD_PARTY_KINDS = {"ExternalSecret", "ServiceMonitor", "PrometheusRule"}


def collect_yaml_sources():
    for path in sorted([*EXAMPLES.glob("*.yaml"), *PLATFORMS_DIRECTORY.glob("*.yaml")]):
        yield pytest.param([path.read_text()], id=path.name)
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]):
        text = path.read_text()
        blocks = re.findall(r"^```yaml\n(.*?)^```", text, re.M | re.S)
        blocks += re.findall(r"^kubectl .*apply -f - <<'?\w+'?\n((?s:.*?))^(?:END|EOF)$", text, re.M)
        if blocks:
            yield pytest.param(blocks, id=path.name)


def build_environment(spec):
    minimal_spec = {"environmentId": "env_0123", "environmentKeySecretRef": {"name": "example-key"}}
    header = {"apiVersion": "sandbox-operator.dev/v1alpha1", "kind": ENVIRONMENT_KIND, "metadata": {"name": "example"}}
    return {**header, "spec": deep_merge(minimal_spec, spec)}


def convert_to_objects(document):
    """Converts an object, chart values, tool declarations or a partial environment spec to Kubernetes objects."""
    if "kind" in document:
        return [document]
    if set(document) <= CHART_VALUES:
        rendered = render_chart(**{**document, "crds": {"install": False}})
        return [*rendered, build_environment(document.get("environmentDefaults", {}))]
    if "mcpServers" in document or isinstance(document.get("tools"), list):
        return [build_environment({"customTools": document})]
    return [build_environment(document.get("spec", document))]


@pytest.fixture(scope="module")
def unrestricted_namespace(installed_cluster):
    """A namespace with no Pod Security level, because some examples need more than `restricted` allows."""
    namespace = installed_cluster.create_unique_namespace("examples")
    namespace.patch("Namespace", namespace.name, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": None}}})
    yield namespace
    namespace.delete_namespace()


@pytest.mark.parametrize("texts", [*collect_yaml_sources()])
def test_api_server_accepts_example(cluster, unrestricted_namespace, texts):
    objects = [item for text in texts for document in parse_documents(text) for item in convert_to_objects(document)]
    assert objects
    for item in objects:
        item["metadata"].pop("namespace", None)
        if item["kind"] not in THIRD_PARTY_KINDS:
            assert unrestricted_namespace.apply(item, dry_run=True)["kind"] == item["kind"]


def test_admission_policy_applies_to_environments_and_their_pods(cluster, namespace):
    runtime_class = {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": "gvisor"},
        "handler": "runsc",
    }
    objects = [runtime_class, *load_example("admission-policy.yaml")]
    env = namespace.create_unapplied_environment()
    env.store_key()
    enforcement_spec = {"network": {"enforcement": "Required"}}
    over_limit_manifest = env.build_manifest(maxSessions=101, **enforcement_spec)

    try:
        for item in objects:
            cluster.kube.apply(item)
        assert namespace.dry_run_apply(over_limit_manifest) == "accepted"
        namespace.patch("Namespace", namespace.name, {"metadata": {"labels": {"example.com/agents": "true"}}})
        wait_until(lambda: "at most 100" in namespace.dry_run_apply(over_limit_manifest), "the policy to take effect")
        assert "must be Required" in namespace.dry_run_apply(env.build_manifest(network={"enforcement": "Unchecked"}))

        compliant_template = {"runtimeClassName": "gvisor", "labels": {"cost-centre": "research"}}
        for spec, message in [
            ({"podTemplate": {"labels": compliant_template["labels"]}}, "must run under gVisor"),
            ({"podTemplate": {"runtimeClassName": "gvisor"}}, "charged back"),
            ({"podTemplate": compliant_template, "workspace": {"size": "51Gi"}}, "at most 50Gi"),
        ]:
            env.apply(**enforcement_spec, **spec)
            assert message in env.wait_condition("Stalled", True)["message"]
        env.apply(**enforcement_spec, podTemplate=compliant_template)
        env.wait_ready()
        with pytest.raises(RuntimeError, match="at most 100"):
            namespace.run_kubectl("scale", "selfhostedenvironment", env.name, "--replicas=101")
    finally:
        for item in objects:
            cluster.kube.delete(item["kind"], item["metadata"]["name"])


def test_argo_cd_health_check_classifies_real_statuses(namespace):
    [script] = load_example("argocd-health.yaml")[0]["data"].values()

    def get_health(resource):
        lua = LuaRuntime()
        lua.globals().obj = lua.table_from(resource, recursive=True)
        return lua.execute(script).status

    env = namespace.create_unapplied_environment()
    assert get_health(env.apply()) == "Progressing"
    env.wait_condition("Stalled", True, "SecretMissing")
    assert get_health(env.get_resource()) == "Degraded"
    env.store_key()
    env.wait_ready()
    assert get_health(env.get_resource()) == "Healthy"
    assert get_health(env.patch(suspend=True)) == "Progressing"
    env.wait_condition("Claiming", False, "Suspended")
    assert get_health(env.get_resource()) == "Suspended"


def test_external_secret_matches_the_environment_secret_ref(namespace):
    """The External Secrets Operator is not installed, so the test creates the Secret that it would create."""
    objects = load_example("external-secret.yaml")
    [external_secret], [resource] = filter_by_kind(objects, "ExternalSecret"), filter_by_kind(objects, ENVIRONMENT_KIND)
    env = namespace.create_unapplied_environment()
    env.apply(environmentKeySecretRef=resource["spec"]["environmentKeySecretRef"])
    env.wait_condition("Ready", False, "SecretMissing")

    [entry] = external_secret["spec"]["data"]
    namespace.apply_secret(get_field(external_secret, "spec.target.name"), {entry["secretKey"]: env.key})

    env.wait_ready()
    assert external_secret["metadata"]["namespace"] == resource["metadata"]["namespace"]
