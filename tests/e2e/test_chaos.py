"""A short run of `make chaos`."""

import pytest

from chaos.run import run_chaos


@pytest.mark.exclusive
def test_short_chaos_run_violates_no_invariant(namespace):
    outcome = run_chaos(namespace, session_count=16, seed=1)

    assert {name: violations for name, violations in outcome.violations.items() if violations} == {}
    assert outcome.work_counts["calls served"] >= 32
    assert outcome.fault_counts.total() >= 5
    for keyword in ("leader", "SandboxSession", "label", "delayed"):
        assert any(count and keyword in name for name, count in outcome.fault_counts.items()), keyword
