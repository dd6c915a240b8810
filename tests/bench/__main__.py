"""Measures the runner against the official workers, and the operator on the test cluster."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from bench import chart, images, node, report, runner, scale
from bench.builds import build_baseline, find_current_build
from bench.plan import SIZES, Plan
from bench.results import MAX_BASELINE_RATIO, Row
from harness import ROOT
from harness.cluster_node import CLUSTER_SCRIPT

# The benchmark class of each group has a method `measure_PART` for each of its parts.
GROUPS = {
    "runner": ["start", "downloads", "queued", "calls", "glob", "grep", "output", "history", "sync", "memory", "rerun"],
    "node": ["warm", "cold", "canary", "seed", "containers"],
    "scale": ["burst", "fleet"],
}
BENCHMARK_FACTORIES: dict[str, Callable[[Plan, Path], AbstractContextManager[object]]] = {
    "runner": runner.open_benchmark,
    "node": node.open_benchmark,
    "scale": scale.open_benchmark,
}
# It differs from the exit codes of an uncaught exception (1) and of a usage error (2).
REGRESSION_EXIT_CODE = 3


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    choices = "; ".join(f"{group} ({', '.join(parts)})" for group, parts in GROUPS.items())
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"the groups or parts to run (default: all): {choices}")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["small", "large"], help="the input sizes")
    parser.add_argument("--seed", type=int, default=1, help="the seed of the inputs and of the measurement order")
    parser.add_argument("--effort", type=float, default=1, help="multiplies the repetition counts; 0 measures once")
    parser.add_argument("--out", type=Path, default=ROOT / "target/bench", help="the output directory")
    parser.add_argument("--publish", action="store_true", help="rewrite the tables and the chart in docs/")
    parser.add_argument(
        "--baseline",
        metavar="REVISION",
        help=f"also measure this Git revision, and fail if a time exceeds {MAX_BASELINE_RATIO:.2f}x the revision's",
    )
    options = parser.parse_args(arguments)
    all_parts = [part for parts in GROUPS.values() for part in parts]
    requested_parts = {part for name in options.parts or GROUPS for part in GROUPS.get(name, [name])}
    if unknown_parts := requested_parts.difference(all_parts):
        parser.error(f"unknown part {', '.join(sorted(unknown_parts))}; choose from {choices}")
    if options.publish and (len(requested_parts) < len(all_parts) or "large" not in options.sizes):
        parser.error("--publish requires every part, and --sizes must include large")
    options.parts = [part for part in all_parts if part in requested_parts]
    return options


def create_plan(options: argparse.Namespace) -> Plan:
    builds = [find_current_build()]
    if options.baseline:
        builds.append(build_baseline(options.baseline, builds[0]))
    sizes = tuple(size for name, size in SIZES.items() if name in options.sizes)
    return Plan(sizes, options.seed, options.effort, tuple(builds))


def measure_group(group: str, parts: Sequence[str], plan: Plan) -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as scratch_directory,
        BENCHMARK_FACTORIES[group](plan, Path(scratch_directory)) as benchmark,
    ):
        for part in parts:
            started_at = time.monotonic()
            yield from getattr(benchmark, f"measure_{part}")()
            print(f"==> {part} took {time.monotonic() - started_at:.0f} s", file=sys.stderr)


def measure_group_on_new_cluster(group: str, parts: Sequence[str], options: argparse.Namespace) -> list[Row]:
    """Starts a test cluster, and runs this program in a subprocess that has access to it."""
    setup_commands = [["up"], ["images"]] if group == "node" else [["up", "--no-node"]]
    with tempfile.TemporaryDirectory() as output_directory:
        flags = [f"--seed={options.seed}", f"--effort={options.effort}", f"--out={output_directory}"]
        if options.baseline:
            flags.append(f"--baseline={options.baseline}")
        command = [sys.executable, "-m", "bench", *parts, *flags, "--sizes", *options.sizes]
        try:
            for arguments in [["down"], *setup_commands]:
                subprocess.run([CLUSTER_SCRIPT, *arguments], check=True)
            if "cold" in parts:
                images.build_official_worker_image()
            if "seed" in parts:
                images.build_large_home_image()
            completed = subprocess.run([CLUSTER_SCRIPT, "exec", *command], stdout=subprocess.DEVNULL, check=False)
            # This process reports a regression itself, after the remaining groups have run.
            if completed.returncode != REGRESSION_EXIT_CODE:
                completed.check_returncode()
        finally:
            subprocess.run([CLUSTER_SCRIPT, "down"], check=True)
        return report.load_results(Path(output_directory) / "results.json")


def render_published_tables(rows: Sequence[Row]) -> dict[str, str]:
    """Returns the tables of docs/performance.md that have rows, by name."""
    tables = {}
    if runner_rows := [row for row in rows if row.part in GROUPS["runner"]]:
        tables["runner"] = report.render_runner_table(runner_rows)
    if cluster_rows := [row for row in rows if row.part not in GROUPS["runner"]]:
        tables["cluster"] = report.render_cluster_table(cluster_rows)
    return tables


def publish_results(rows: Sequence[Row]) -> None:
    page = ROOT / "docs/performance.md"
    for name, table in render_published_tables(rows).items():
        page.write_text(report.replace_table(page.read_text(), name, table))
    page.with_suffix(".svg").write_text(chart.render_chart(rows))


def main(arguments: Sequence[str]) -> int:
    options = parse_options(arguments)
    plan = create_plan(options)
    machine, build_type = report.describe_machine(), plan.builds[0].binary_directory.name
    metadata = {"machine": machine, "build": build_type, "seed": plan.seed, "effort": plan.effort}
    options.out.mkdir(parents=True, exist_ok=True)
    baseline_table_path = options.out / "baseline.md"
    baseline_table_path.unlink(missing_ok=True)  # It would describe an earlier invocation.

    rows: list[Row] = []
    for group, group_parts in GROUPS.items():
        parts = [part for part in group_parts if part in options.parts]
        if not parts:
            continue
        if group == "runner" or "TEST_CLUSTER_STATE" in os.environ:
            rows += measure_group(group, parts, plan)
        else:
            rows += measure_group_on_new_cluster(group, parts, options)
        # The results are saved after each group, so that a failure in a later group does not lose them.
        report.save_results(options.out / "results.json", rows, baseline=options.baseline, **metadata)
        if options.baseline:
            baseline_table_path.write_text(report.render_baseline_table(rows, options.baseline) + "\n")

    (options.out / "chart.svg").write_text(chart.render_chart(rows))
    tables = list(render_published_tables(rows).values())
    if options.baseline:
        tables.append(baseline_table_path.read_text().rstrip())
    print(*tables, f"A {build_type} build on {machine}. The results are in {options.out}.", sep="\n\n", flush=True)
    if options.publish:
        publish_results(rows)

    if regressed_parts := dict.fromkeys(row.part for row in rows if row.is_regression()):
        limit = f"{MAX_BASELINE_RATIO:.2f}x the time of {options.baseline}"
        print(f"error: a time exceeds {limit} in these parts: {' '.join(regressed_parts)}", file=sys.stderr)
        return REGRESSION_EXIT_CODE
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
