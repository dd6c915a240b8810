import shutil

import pytest

from differential.fixture import ComparisonFixture
from harness.workers import Workers


@pytest.fixture(params=["ours", "official"])
def comparison(request, env, tmp_path):
    assert shutil.which("rg"), "rg is not on PATH: the official grep tool behaves differently without ripgrep"
    with Workers(tmp_path, request.param) as workers:
        yield ComparisonFixture(env, workers)
