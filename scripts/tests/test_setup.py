"""scripts/setup reports every missing prerequisite in one run, before it installs anything."""

import shutil
import subprocess
from pathlib import Path

import pytest

SETUP_SCRIPT = Path(__file__).parents[1] / "setup"
BASE_COMMANDS = ["bash", "cksum", "cut", "dirname", "sed", "uname"]


@pytest.fixture
def bin_directory(tmp_path):
    """The PATH of a machine that has only a shell and the base utilities."""
    directory = tmp_path / "bin"
    directory.mkdir()
    for command in BASE_COMMANDS:
        (directory / command).symlink_to(shutil.which(command))
    return directory


def write_stub(bin_directory, command, output=""):
    (bin_directory / command).write_text(f"#!/usr/bin/env bash\necho '{output}'\n")
    (bin_directory / command).chmod(0o755)


def run_failing_setup(bin_directory, *arguments, **variables):
    cache_directory = bin_directory.parent / "cache"
    environment = {"PATH": str(bin_directory), "SANDBOX_OPERATOR_CACHE": str(cache_directory), **variables}
    result = subprocess.run([SETUP_SCRIPT, *arguments], env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1, result.stderr
    assert not cache_directory.exists(), "setup started to install before it reported the missing prerequisites"
    return result.stderr


def test_reports_every_missing_prerequisite(bin_directory):
    stderr = run_failing_setup(bin_directory, "--cluster")
    for expected in ["Rust 1.100", "C compiler", "Git", "micromamba", "Helm 4", "Python 3.11", "promtool", "Docker"]:
        assert expected in stderr


def test_checks_the_cluster_only_on_request(bin_directory):
    assert "Docker" not in run_failing_setup(bin_directory)


def test_kind_backend_requires_docker_and_kind(bin_directory):
    stderr = run_failing_setup(bin_directory, "--cluster", CLUSTER_BACKEND="kind")
    assert "Docker engine" in stderr
    assert "micromamba or kind" in stderr


def test_does_not_report_programs_that_micromamba_installs(bin_directory):
    write_stub(bin_directory, "micromamba")
    stderr = run_failing_setup(bin_directory)
    assert "Rust 1.100" in stderr
    assert "Helm" not in stderr


@pytest.mark.parametrize(
    ("command", "old_version", "current_version", "requirement"),
    [
        ("rustc", "rustc 1.99.0", "rustc 1.100.0", "Rust 1.100"),
        ("node", "v24.11.0", "v26.0.0", "Node.js 26"),
        ("helm", "v3.19.0+g3d8990f", "v4.2.0+g0646808", "Helm 4"),
    ],
)
def test_compares_versions_numerically(bin_directory, command, old_version, current_version, requirement):
    write_stub(bin_directory, command, old_version)
    assert requirement in run_failing_setup(bin_directory)
    write_stub(bin_directory, command, current_version)
    assert requirement not in run_failing_setup(bin_directory)


def test_rejects_an_unknown_option(bin_directory):
    assert "usage:" in run_failing_setup(bin_directory, "--all")
