"""The chart's value validation and rendered objects. tests/e2e/test_install.py installs the chart."""

import json
import re
from pathlib import Path

import pytest
import yaml

from harness import ROOT
from harness.cluster_api import run_program
from harness.cluster_chart import filter_by_kind, render_chart
from harness.cluster_install import CHART

DECLARED_ENVIRONMENT = {"name": "a", "spec": {"environmentId": "env_1", "environmentKeySecretRef": {"name": "a"}}}


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ({"watchNamespace": ["a"]}, "watchNamespace"),
        ({"image": {"name": "x"}}, "name"),
        ({"image": {"repository": "example.com/operator:1"}}, "repository"),
        ({"image": {"digest": "abc"}}, "digest"),
        ({"allowedBaseUrls": []}, "allowedBaseUrls"),
        ({"extraCaCertificates": "ca.pem"}, "extraCaCertificates"),
        ({"webhook": {"secretName": "whsec_AAAA"}}, "secretName"),
        ({"monitoring": {"serviceMonitor": {"enable": True}}}, "enable"),
        ({"tracing": {"endpoint": "collector:4318"}}, "endpoint"),
        ({"environments": [{"name": "a", "spec": {}}]}, "environmentId"),
        ({"environments": [DECLARED_ENVIRONMENT], "watchNamespaces": ["b"]}, "not among watchNamespaces"),
    ],
)
def test_invalid_values_are_rejected(values, expected_error):
    with pytest.raises(RuntimeError, match=f"(?s)Error: .*{expected_error}"):
        render_chart(**values)


def test_schema_and_default_values_have_the_same_keys():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert {*yaml.safe_load((CHART / "values.yaml").read_text()), "global"} == set(schema["properties"])


def test_image_digest_and_pull_secrets_apply_to_the_operator_and_the_sessions():
    digest = "sha256:" + "ab" * 32
    image = {"repository": "example.com:5000/operator", "tag": "2", "digest": digest}

    objects = render_chart(image=image, imagePullSecrets=["pull"])

    pod_spec = filter_by_kind(objects, "Deployment")[0]["spec"]["template"]["spec"]
    config = yaml.safe_load(filter_by_kind(objects, "ConfigMap")[0]["data"]["config.yaml"])
    assert pod_spec["containers"][0]["image"] == config["runnerImage"] == f"example.com:5000/operator:2@{digest}"
    assert config["sandboxImage"] == "example.com:5000/operator-sandbox:2"
    assert (pod_spec["imagePullSecrets"], config["imagePullSecrets"]) == ([{"name": "pull"}], ["pull"])


@pytest.mark.parametrize(
    ("values", "expected_replicas", "expected_budget_count"), [({}, 2, 1), ({"replicas": 1}, 1, 0)]
)
def test_only_multiple_replicas_get_a_disruption_budget(values, expected_replicas, expected_budget_count):
    objects = render_chart(**values)
    assert filter_by_kind(objects, "Deployment")[0]["spec"]["replicas"] == expected_replicas
    assert len(filter_by_kind(objects, "PodDisruptionBudget")) == expected_budget_count


@pytest.mark.parametrize("values", [{}, {"crds": {"install": False}}, {"watchNamespaces": ["a"]}])
def test_status_policy_is_installed_with_the_crds_or_the_user_roles(values):
    objects = render_chart(**values)
    [policy] = filter_by_kind(objects, "ValidatingAdmissionPolicy")
    [binding] = filter_by_kind(objects, "ValidatingAdmissionPolicyBinding")
    assert binding["spec"] == {"policyName": policy["metadata"]["name"], "validationActions": ["Deny"]}


def test_namespaced_mode_renders_no_cluster_scoped_object():
    objects = render_chart(watchNamespaces=["a", "b"], crds={"install": False}, webhook={"secretName": "key"})
    assert {item["metadata"].get("namespace") for item in objects} == {"a", "b", "sandbox-operator"}


@pytest.mark.parametrize("flags", [[], ["--api-versions=sandbox-operator.dev/v1alpha1/SelfHostedEnvironment"]])
def test_chart_rendered_without_a_cluster_has_no_hook(flags):
    objects = render_chart(*flags, environments=[DECLARED_ENVIRONMENT])

    [environment] = filter_by_kind(objects, "SelfHostedEnvironment")
    assert environment["spec"] == DECLARED_ENVIRONMENT["spec"]
    assert [item["kind"] for item in objects if "helm.sh/hook" in (item["metadata"].get("annotations") or {})] == []


def test_monitoring_objects_match_the_release():
    enabled_values = {"enabled": True, "labels": {"release": "prometheus"}}
    monitoring = {"serviceMonitor": enabled_values, "prometheusRule": enabled_values, "dashboard": enabled_values}

    objects = render_chart(release="r" * 53, monitoring=monitoring, webhook={"secretName": "key"})

    [monitor], [rule] = filter_by_kind(objects, "ServiceMonitor"), filter_by_kind(objects, "PrometheusRule")
    [dashboard] = [item for item in filter_by_kind(objects, "ConfigMap") if "sandbox-operator.json" in item["data"]]
    services = filter_by_kind(objects, "Service")
    port_name = monitor["spec"]["endpoints"][0]["port"]
    [scraped_service] = [
        service
        for service in services
        if port_name in [service_port["name"] for service_port in service["spec"]["ports"]]
    ]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= scraped_service["metadata"]["labels"].items()
    assert rule["spec"] == yaml.safe_load((CHART / "monitoring" / "alerts.yaml").read_text())
    assert dashboard["data"]["sandbox-operator.json"] == (CHART / "monitoring" / "dashboard.json").read_text()
    assert {item["metadata"]["labels"]["release"] for item in (monitor, rule, dashboard)} == {"prometheus"}
    assert len({service["metadata"]["name"] for service in services if len(service["metadata"]["name"]) <= 63}) == 2


def test_each_alert_passes_its_rule_test_and_is_documented():
    rule_tests_path = Path(__file__).with_name("alerts_test.yaml")
    alert_names = set(re.findall(r"alert: (\w+)", (CHART / "monitoring" / "alerts.yaml").read_text()))

    assert "SUCCESS" in run_program("promtool", "test", "rules", str(rule_tests_path))
    assert set(re.findall(r"alertname: (\w+)", rule_tests_path.read_text())) == alert_names
    assert set(re.findall(r"^\| `(Sandbox\w+)`", (ROOT / "docs" / "observability.md").read_text(), re.M)) == alert_names
