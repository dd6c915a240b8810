"""The table in docs/differences.md lists exactly the differences that the scenarios assert."""

import re

from harness import ROOT


def test_each_difference_has_a_row_and_each_row_has_a_scenario():
    scenario_source = "".join(path.read_text() for path in (ROOT / "tests/differential").glob("test_*.py"))
    documented_ids = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/differences.md").read_text(), re.MULTILINE)
    assert documented_ids and set(documented_ids) == set(re.findall(r"\.differs\(\s*['\"]([a-z-]+)", scenario_source))
