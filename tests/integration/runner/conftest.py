import pytest

from integration.runner.pod import Pod


@pytest.fixture
def pod(env, workers):
    return Pod(env, workers)
