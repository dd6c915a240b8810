"""Helpers that the tests, the demo and the benchmark share. docs/simulator.md introduces them."""

import os
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[2]

# In seconds. It is long because only a failing test or an overloaded machine reaches it.
DEFAULT_TIMEOUT = 60.0


def find_binary(name: str) -> Path:
    """Returns the path of the binary `name` in $BIN_DIR, which defaults to the host's debug build."""
    operating_system = "apple-darwin" if platform.system() == "Darwin" else "unknown-linux-gnu"
    host_triple = f"{platform.machine().replace('arm64', 'aarch64')}-{operating_system}"
    path = Path(os.environ.get("BIN_DIR") or ROOT / "target" / host_triple / "debug").resolve() / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: build it with cargo, or set BIN_DIR")
    return path


def wait_until(
    condition: Callable[[], T | None], description: str, timeout: float = DEFAULT_TIMEOUT, interval: float = 0.02
) -> T:
    """Polls `condition` every `interval` seconds and returns its first truthy value.

    After `timeout` seconds it raises a `TimeoutError` that quotes `description`.
    """
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout:g} s waiting for {description}")
        time.sleep(interval)
    return value
