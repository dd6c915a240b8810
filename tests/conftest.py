"""Fixtures for every suite.

Tests share one simulator, and each test gets its own environment.
"""

import pytest

from harness.simulator import Simulator
from harness.workers import Workers


@pytest.fixture(scope="session")
def sim():
    with Simulator.start() as simulator:
        yield simulator


@pytest.fixture
def env(sim):
    return sim.create_environment()


@pytest.fixture
def workers(tmp_path):
    """Starts worker processes and stops them after the test. pytest shows their output if the test fails."""
    with Workers(tmp_path) as worker_launcher:
        yield worker_launcher
