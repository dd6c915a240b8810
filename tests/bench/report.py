"""Saves results as JSON, and renders them as Markdown tables."""

import json
import os
import platform
import re
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench.results import BASELINE, MAX_BASELINE_RATIO, OURS, PYTHON, TYPESCRIPT, Row, TargetKind, compute_p95


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    core_count = len(os.sched_getaffinity(0))
    return f"{core_count} cores of {model[1] if model else platform.machine()}, {gibibytes:.0f} GiB"


def save_results(path: Path, rows: Sequence[Row], **metadata: object) -> None:
    def serialize_row(row: Row) -> dict[str, Any]:
        return {
            "row": asdict(row),
            "summary": {
                contender: {"median": statistics.median(samples), "p95": compute_p95(samples)}
                for contender, samples in row.samples.items()
            },
            "score": row.compute_score(),
            "meets_target": row.meets_target(),
            "baseline_ratio": row.compute_baseline_ratio(),
            "is_regression": row.is_regression(),
        }

    path.write_text(json.dumps({**metadata, "rows": [serialize_row(row) for row in rows]}, indent=1) + "\n")


def load_results(path: Path) -> list[Row]:
    return [Row(**entry["row"]) for entry in json.loads(path.read_text())["rows"]]


def format_number(value: float) -> str:
    """Formats `value` with at least three significant digits and no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def render_runner_table(rows: Sequence[Row]) -> str:
    def build_cells(row: Row) -> list[str]:
        workers = (OURS, PYTHON, TYPESCRIPT)
        values = [_format_samples(row, worker) for worker in workers]
        return [_format_title(row), *values, _format_other_contenders(row, workers), *_format_target(row)]

    header = ["Median (p95)", "Ours", PYTHON, TYPESCRIPT, "Floor", "Ratio", "Target"]
    return _render_table(header, [build_cells(row) for row in rows])


def render_cluster_table(rows: Sequence[Row]) -> str:
    def build_cells(row: Row) -> list[str]:
        references = _format_other_contenders(row, [OURS])
        return [_format_title(row), _format_samples(row, OURS), references, *_format_target(row)]

    header = ["Median (p95)", "Ours", "Compared with", "Ratio", "Target"]
    return _render_table(header, [build_cells(row) for row in rows])


def render_baseline_table(rows: Sequence[Row], revision: str) -> str:
    def build_cells(row: Row) -> list[str]:
        ratio, interval = row.compute_baseline_ratio(), row.estimate_baseline_interval()
        return [
            row.part,
            _format_title(row),
            _format_samples(row, OURS),
            _format_samples(row, BASELINE),
            "" if ratio is None else f"{ratio:.3f}",
            "" if interval is None else f"{interval[0]:.2f} to {interval[1]:.2f}",
            {None: "", False: "yes", True: "**no**"}[row.is_regression()],
        ]

    header = ["Part", "Median (p95)", "Ours", revision, "Ratio", "90% interval", f"Within {MAX_BASELINE_RATIO:.2f}x"]
    return _render_table(header, [build_cells(row) for row in rows])


def replace_table(page: str, name: str, table: str) -> str:
    """Replaces the text between the comments `<!-- name -->` and `<!-- /name -->` in `page` with `table`."""
    prefix, opening_comment, remainder = page.partition(f"<!-- {name} -->\n")
    return prefix + opening_comment + table + "\n" + remainder[remainder.index(f"<!-- /{name} -->") :]


def _format_title(row: Row) -> str:
    return f"{row.title}, {row.unit}" if row.unit else row.title


def _format_samples(row: Row, contender: str) -> str:
    samples = row.samples.get(contender)
    if not samples:
        return ""
    value = format_number(row.compute_value(contender))
    if len(set(samples)) == 1 or row.statistic == "p95":
        return value
    return f"{value} ({format_number(compute_p95(samples))})"


def _format_other_contenders(row: Row, excluded: Sequence[str]) -> str:
    """Omits the baseline too, because it has its own table."""
    contenders = [name for name in row.samples if name not in (*excluded, BASELINE)]
    return "; ".join(f"{name}: {_format_samples(row, name)}" for name in contenders)


def _format_target(row: Row) -> list[str]:
    """Returns the cells of the Ratio and Target columns."""
    score = row.compute_score()
    score_text = f"{score:.2f}" if score < 10 else f"{score:.0f}"
    ratio_template, target_template = {
        TargetKind.MIN_IMPROVEMENT: ("{}x less", "{:g}x"),
        TargetKind.MAX_RATIO: ("{}x the reference", "within {:g}x"),
        TargetKind.MAX_VALUE: ("", "at most {:g}"),
    }[row.target_kind]
    ratio = ratio_template.format(score_text)
    if row.target is None:
        return [ratio, ""]
    return [ratio, f"{target_template.format(row.target)}: {'met' if row.meets_target() else '**missed**'}"]


def _render_table(header: list[str], body: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [header, ["---"] * len(header), *body])
