"""Checks that the benchmark runs and reports correctly. No test asserts a speed."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench import __main__ as cli
from bench import report
from bench.builds import Build
from bench.plan import Plan
from bench.results import BASELINE, OURS, Row, TargetKind, compute_p95
from harness import ROOT

TINY_FLAGS = ["--sizes", "tiny", "--effort", "0"]


@pytest.fixture
def current_build_as_baseline(monkeypatch):
    """Makes --baseline use the current binaries, so that nothing is compiled."""
    monkeypatch.setattr(cli, "build_baseline", lambda _revision, build: replace(build, name=BASELINE))


def test_every_runner_part_runs(tmp_path):
    command = [sys.executable, "-m", "bench", "runner", *TINY_FLAGS, "--out", tmp_path]
    variables = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    stdout = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout

    rows = report.load_results(tmp_path / "results.json")
    assert list(dict.fromkeys(row.part for row in rows)) == cli.GROUPS["runner"]
    for row in rows:
        assert row.title in stdout
        assert all(row.compute_value(worker) > 0 for worker in ("ours", "Python", "TypeScript")), row
    assert json.loads((tmp_path / "results.json").read_text())["seed"] == 1
    assert "Process start to first result" in "".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())


def test_target_uses_the_best_reference():
    samples = {"ours": [1, 2, 30], "slow": [100], "fast": [8, 10, 12], "floor": [1]}

    def build_row(*target_arguments):
        return Row("part", "title", "ms", samples, ("slow", "fast"), *target_arguments)

    row = build_row()
    assert (row.find_best_reference(), row.compute_score(), row.meets_target()) == ("fast", 5, None)
    assert [build_row(TargetKind.MIN_IMPROVEMENT, target).meets_target() for target in (5, 5.1)] == [True, False]
    assert [build_row(TargetKind.MAX_RATIO, target, "p95").meets_target() for target in (2.5, 2.4)] == [True, False]
    assert [build_row(TargetKind.MAX_VALUE, target).meets_target() for target in (2, 1.9)] == [True, False]
    assert compute_p95(list(range(1, 101))) == 95


def test_replace_table_keeps_the_rest_of_the_page():
    page = "before\n<!-- a -->\nold\n<!-- /a -->\nafter\n"
    assert report.replace_table(page, "a", "new") == page.replace("old", "new")


@pytest.mark.parametrize(
    ("unit", "our_value", "baseline_value", "exit_code", "verdict"),
    [
        ("ms", 110, 100, 0, "yes"),
        ("ms", 111, 100, cli.REGRESSION_EXIT_CODE, "**no**"),
        ("s", 111, 100, cli.REGRESSION_EXIT_CODE, "**no**"),
        ("MB", 200, 100, 0, ""),
        ("", 0, 0, 0, ""),
    ],
)
@pytest.mark.usefixtures("current_build_as_baseline")
def test_only_a_slower_time_fails_the_run(tmp_path, monkeypatch, unit, our_value, baseline_value, exit_code, verdict):
    samples = {OURS: [our_value] * 3, BASELINE: [baseline_value] * 3}
    row = Row("start", "title", unit, samples, target_kind=TargetKind.MAX_VALUE)
    monkeypatch.setattr(cli, "measure_group", lambda *_: [row])

    assert cli.main(["start", "--baseline", "v1", "--out", str(tmp_path)]) == exit_code
    assert (tmp_path / "baseline.md").read_text().endswith(f"| {verdict} |\n")
    assert report.load_results(tmp_path / "results.json")[0].samples == samples


def test_published_tables_omit_the_baseline():
    samples = {OURS: [1], "floor": [2]}
    rows = [Row(part, "title", "ms", samples, ("floor",)) for part in ("start", "warm")]
    rows_with_baseline = [replace(row, samples={**samples, BASELINE: [3]}) for row in rows]
    assert cli.render_published_tables(rows_with_baseline) == cli.render_published_tables(rows)


def test_blocks_give_each_build_all_rounds_in_a_symmetric_order():
    ours, baseline = (Build(name, Path(), "dev") for name in (OURS, BASELINE))
    plan = Plan((), seed=1, effort=1, builds=(ours, baseline))
    assert plan.split_into_blocks(11) == [(ours, 6), (baseline, 6), (baseline, 5), (ours, 5)]
    assert plan.split_into_blocks(1) == [(ours, 1), (baseline, 1)]
    assert replace(plan, builds=(ours,)).split_into_blocks(11) == [(ours, 11)]


def test_build_revision_builds_a_commit_once(tmp_path):
    repository = tmp_path / "repository"
    for name in ("scripts/build-revision", "scripts/lib.sh", "tests/requirements.txt"):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    (repository / "version").write_text("committed")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgSign=false"]
    for arguments in (["init", "--quiet"], ["add", "--all"], ["commit", "--quiet", "--message=test"]):
        subprocess.run([*git, *arguments], cwd=repository, check=True)
    (repository / "version").write_text("uncommitted")
    fake_cargo = tmp_path / "cargo"
    fake_cargo.write_text(
        "#!/bin/sh\n"
        'directory="target/$(rustc --print host-tuple)/debug" && mkdir -p "$directory"\n'
        'for name in agents-simulator sandbox-operator sandbox-runner; do cp version "$directory/$name"; done\n'
    )
    fake_cargo.chmod(0o755)

    def build_revision(revision, cargo):
        variables = {**os.environ, "SANDBOX_OPERATOR_CACHE": str(tmp_path / "cache"), "PROFILE": "dev", "CARGO": cargo}
        command = [repository / "scripts/build-revision", revision]
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)

    assert "'missing' is not a commit" in build_revision("missing", "false").stderr
    assert build_revision("HEAD", "false").returncode != 0
    output = build_revision("HEAD", str(fake_cargo)).stdout
    assert (Path(output.strip()) / "bin/sandbox-runner").read_text() == "committed"
    assert build_revision("HEAD", "false").stdout == output
