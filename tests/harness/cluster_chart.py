"""Renders the chart and parses the example manifests, without a cluster."""

import json
import os

import yaml

from harness import ROOT
from harness.cluster_api import JsonObject, run_program
from harness.cluster_install import CHART, OPERATOR

EXAMPLES = ROOT / "deploy" / "examples"


def parse_documents(text: str) -> list[JsonObject]:
    return [document for document in yaml.safe_load_all(text) if document]


def load_example(name: str) -> list[JsonObject]:
    return parse_documents((EXAMPLES / name).read_text())


def render_chart(*flags: str, release: str = OPERATOR, **values: object) -> list[JsonObject]:
    arguments = [release, str(CHART), f"--namespace={OPERATOR}", f"--kubeconfig={os.devnull}", "--values=-", *flags]
    return parse_documents(run_program("helm", "template", *arguments, stdin=json.dumps(values)))


def filter_by_kind(objects: list[JsonObject], kind: str) -> list[JsonObject]:
    return [item for item in objects if item["kind"] == kind]
