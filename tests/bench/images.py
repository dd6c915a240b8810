"""Builds the images that only the benchmark uses, and loads them into the test cluster."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT
from harness.cluster_node import CLUSTER_SCRIPT

OFFICIAL_POD_DIRECTORY = Path(__file__).parent / "official_pod"
OFFICIAL_WORKER_NAME = "official-worker"
OFFICIAL_WORKER_IMAGE = f"localhost/{OFFICIAL_WORKER_NAME}:test"
SANDBOX_IMAGE_PYTHON_VERSION = "3.13"
LARGE_HOME_NAME = "large-home"
LARGE_HOME_IMAGE = f"localhost/{LARGE_HOME_NAME}:test"


def build_official_worker_image() -> None:
    """Downloads wheels, so it must run outside `cluster exec`, which has no external network."""
    with tempfile.TemporaryDirectory() as context:
        shutil.copy(OFFICIAL_POD_DIRECTORY / "Dockerfile", context)
        shutil.copy(ROOT / "tests/harness/official_worker.py", context)
        flags = ["--quiet", f"--dest={context}/wheels", f"--python-version={SANDBOX_IMAGE_PYTHON_VERSION}"]
        flags += [f"--platform=manylinux{glibc}_{platform.machine()}" for glibc in ("2014", "_2_28")]
        flags += ["--constraint", str(ROOT / "tests/requirements.txt"), "--only-binary=:all:"]
        subprocess.run([sys.executable, "-m", "pip", "download", *flags, "anthropic"], check=True)
        subprocess.run([CLUSTER_SCRIPT, "derive", OFFICIAL_WORKER_NAME, context], check=True)


def build_large_home_image() -> None:
    subprocess.run([CLUSTER_SCRIPT, "derive", LARGE_HOME_NAME, Path(__file__).parent / "large_home"], check=True)


def load_baseline(revision: str, profile: str) -> None:
    """Loads the operator image and the chart of `revision`, which `Operator.install_baseline()` installs."""
    subprocess.run([CLUSTER_SCRIPT, "baseline", revision], env={**os.environ, "PROFILE": profile}, check=True)
