"""The builds of this project that are measured: the working tree, and optionally a baseline revision."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from bench.results import BASELINE, OURS
from harness import ROOT, find_binary


@dataclass(frozen=True)
class Build:
    # The key of this build's samples: OURS or BASELINE.
    name: str
    binary_directory: Path
    # The Cargo profile.
    profile: str
    # None for the working tree.
    revision: str | None = None


def find_current_build() -> Build:
    directory = find_binary("sandbox-runner").parent
    return Build(OURS, directory, "dev" if directory.name == "debug" else directory.name)


def build_baseline(revision: str, current_build: Build) -> Build:
    """Builds `revision` with the Cargo profile of `current_build`, unless it is cached. Exits if the build fails."""
    command = [str(ROOT / "scripts/build-revision"), revision]
    variables = {**os.environ, "PROFILE": current_build.profile}
    completed = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=False)
    if completed.returncode:
        raise SystemExit(f"cannot build the baseline: {' '.join(command)} exited with {completed.returncode}")
    return Build(BASELINE, Path(completed.stdout.strip(), "bin"), current_build.profile, revision)
