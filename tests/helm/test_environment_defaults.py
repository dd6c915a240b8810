"""Helm refuses each value with which the operator would not start, and passes every other default on."""

import json
import re

import pytest
import yaml

from harness import ROOT
from harness.cluster_chart import filter_by_kind, render_chart

FULL_ENVIRONMENT = ROOT / "tests" / "fixtures" / "format-1" / "environment.json"


def render_config(*flags, **values):
    [config_map] = filter_by_kind(render_chart(*flags, crds={"install": False}, **values), "ConfigMap")
    return yaml.safe_load(config_map["data"]["config.yaml"])


@pytest.mark.parametrize(
    ("defaults", "cause"),
    [
        ({"workspce": {"size": "1Gi"}}, "workspce"),
        ({"podTemplate": {"tolerations": [{"kye": "a"}]}}, "kye"),
        ({"podTemplate": {"labels": {"tier": 1}}}, "tier"),
        ({"podTemplate": {"volumes": [{"name": "a", "secret": {"defaultMode": 4294967295}}]}}, "defaultMode"),
        ({"network": {"egress": "restricted"}}, "egress"),
        ({"hooks": {"setup": {"timeout": "1m"}}}, "command"),
        ({"workspace": {"retention": "7days"}}, 'workspace.retention is "7days", and must be a duration such as'),
        (
            {"customTools": {"tools": [{"name": "a", "command": ["x"], "timeout": "60"}]}},
            'customTools.tools[0].timeout is "60", and must be a duration such as',
        ),
        ({"maxSessions": 5}, "environmentDefaults.maxSessions cannot be inherited"),
        ({"network": {"enforcement": "Unchecked"}}, "environmentDefaults.network.enforcement cannot be inherited"),
        ({"environmentId": "env_1"}, "environmentDefaults.environmentId cannot be inherited"),
        ({"environmentKeySecretRef": {"name": "a"}}, "environmentKeySecretRef.name cannot be inherited"),
    ],
)
def test_invalid_default_is_refused(defaults, cause):
    with pytest.raises(RuntimeError, match=f"(?s)Error: .*{re.escape(cause)}"):
        render_config(environmentDefaults=defaults)


def test_defaults_from_set_flags_reach_the_operator():
    flags = ["maxIdle=30s", "network.egress=Restricted", "workspace.retention=7d", "warmPool.size=2"]
    config = render_config(*(f"--set=environmentDefaults.{flag}" for flag in flags))
    assert config["environmentDefaults"] == {
        "maxIdle": "30s",
        "network": {"egress": "Restricted"},
        "workspace": {"retention": "7d"},
        "warmPool": {"size": 2},
    }


def test_every_inheritable_field_of_a_full_spec_is_accepted():
    spec = json.loads(FULL_ENVIRONMENT.read_text())["spec"]
    del spec["environmentId"], spec["environmentKeySecretRef"]["name"]
    del spec["maxSessions"], spec["network"]["enforcement"]
    spec["podTemplate"]["resources"]["requests"]["cpu"] = 0.5
    assert render_config(environmentDefaults=spec)["environmentDefaults"] == spec


def test_null_default_is_accepted():
    defaults = {"maxIdle": None, "maxSessions": None, "network": {"egress": None}, "image": "python"}
    assert render_config(environmentDefaults=defaults)["environmentDefaults"]["image"] == "python"


@pytest.mark.parametrize("cidr", ["10.0.0/8", "10.0.0.256/32", "10.0.0.0/33", "1::2::3/64", "1:2:3:4::5:6:7:8/64"])
def test_invalid_cluster_cidr_is_refused(cidr):
    with pytest.raises(RuntimeError, match=r"(?s)Error: .*clusterCidrs"):
        render_config(clusterCidrs=[cidr])


def test_valid_cluster_cidrs_are_accepted():
    cidrs = ["34.118.224.0/20", "0.0.0.0/0", "2600:1f14:abc:de00::/56", "::/0", "1:2:3:4:5:6:7:8/128"]
    assert render_config(clusterCidrs=cidrs)["clusterCidrs"] == cidrs


def test_oversized_ca_certificates_are_refused():
    with pytest.raises(RuntimeError, match="extraCaCertificates must fit in 128 KiB"):
        render_config(extraCaCertificates="-----BEGIN CERTIFICATE-----" + "A" * (128 << 10))
