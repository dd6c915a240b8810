"""Runs `kubectl sandbox doctor` through the `run_plugin` fixture."""

import json
from collections.abc import Callable, Mapping
from subprocess import CompletedProcess

from harness.cluster import Environment
from harness.cluster_api import JsonObject


def run_doctor(
    run_plugin: Callable[..., CompletedProcess[str]], env: Environment, exit_code: int
) -> dict[str, JsonObject]:
    """Returns the findings by the name of their check."""
    findings = json.loads(run_plugin("doctor", env.name, "--output=json", exit_code=exit_code).stdout)
    assert all(finding["fix"] for finding in findings if finding["verdict"] == "failed")
    return {finding["check"]: finding for finding in findings}


def get_failures(findings: Mapping[str, JsonObject]) -> dict[str, str]:
    return {check: finding["detail"] for check, finding in findings.items() if finding["verdict"] == "failed"}
