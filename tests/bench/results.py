"""One row of a results table: its samples, its target, and its comparison with the baseline."""

import math
import random
import statistics
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

OURS, BASELINE, PYTHON, TYPESCRIPT = "ours", "baseline", "Python", "TypeScript"

TIME_UNITS = ("ms", "s")
# A time is a regression if ours / baseline exceeds this ratio.
MAX_BASELINE_RATIO = 1.10
BOOTSTRAP_RESAMPLE_COUNT = 1000

# The samples of each contender, by its name.
Samples = dict[str, list[float]]


class TargetKind(StrEnum):
    MIN_IMPROVEMENT = "min_improvement"  # reference / ours must be at least the target.
    MAX_RATIO = "max_ratio"  # ours / reference must be at most the target.
    MAX_VALUE = "max_value"  # ours must be at most the target.


def compute_p95(samples: list[float]) -> float:
    """Uses the nearest-rank method, so with fewer than 20 samples it returns the maximum."""
    return sorted(samples)[math.ceil(0.95 * len(samples)) - 1]


def select_samples(samples: Samples, reference: str) -> Samples:
    """Returns the samples of our build, of the baseline if it was measured, and of `reference`."""
    return {name: samples[name] for name in (OURS, BASELINE, reference) if name in samples}


@dataclass(frozen=True)
class Row:
    """One measured quantity. A lower value is better in every row."""

    part: str
    title: str
    unit: str
    samples: Samples
    # The contenders that the target compares ours with. The one with the lowest value is used.
    references: tuple[str, ...] = ()
    target_kind: TargetKind = TargetKind.MIN_IMPROVEMENT
    target: float | None = None
    statistic: Literal["median", "p95"] = "median"
    # Only rows with a label appear in the chart.
    chart_label: str | None = None

    def compute_value(self, contender: str) -> float:
        return self._compute_statistic(self.samples[contender])

    def find_best_reference(self) -> str:
        return min(self.references, key=self.compute_value)

    def compute_score(self) -> float:
        """Returns the number that is compared with `target`."""
        if self.target_kind == TargetKind.MAX_VALUE:
            return self.compute_value(OURS)
        ratio = self.compute_value(OURS) / self.compute_value(self.find_best_reference())
        return ratio if self.target_kind == TargetKind.MAX_RATIO else 1 / ratio

    def meets_target(self) -> bool | None:
        """Returns None if the row has no target."""
        if self.target is None:
            return None
        if self.target_kind == TargetKind.MIN_IMPROVEMENT:
            return self.compute_score() >= self.target
        return self.compute_score() <= self.target

    def compute_baseline_ratio(self) -> float | None:
        """Returns ours / baseline, or None if the baseline was not measured or its value is zero."""
        if BASELINE not in self.samples or self.compute_value(BASELINE) == 0:
            return None
        return self.compute_value(OURS) / self.compute_value(BASELINE)

    def is_regression(self) -> bool | None:
        """Returns None if the row is not a time, or if it has no baseline ratio."""
        ratio = self.compute_baseline_ratio()
        return None if ratio is None or self.unit not in TIME_UNITS else ratio > MAX_BASELINE_RATIO

    def estimate_baseline_interval(self) -> tuple[float, float] | None:
        """Returns the 90% bootstrap confidence interval of a time's baseline ratio, if each build has three samples."""
        if self.is_regression() is None or min(len(self.samples[name]) for name in (OURS, BASELINE)) < 3:
            return None
        generator = random.Random(0)

        def resample_value(contender: str) -> float:
            samples = self.samples[contender]
            return self._compute_statistic(generator.choices(samples, k=len(samples)))

        ratios = [resample_value(OURS) / resample_value(BASELINE) for _ in range(BOOTSTRAP_RESAMPLE_COUNT)]
        quantiles = statistics.quantiles(ratios, n=20)
        return quantiles[0], quantiles[-1]

    def _compute_statistic(self, samples: list[float]) -> float:
        return compute_p95(samples) if self.statistic == "p95" else statistics.median(samples)
