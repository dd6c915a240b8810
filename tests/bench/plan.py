"""The input sizes, the repetition counts and the order of the measurements."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from bench.builds import Build

T = TypeVar("T")


@dataclass(frozen=True)
class Size:
    name: str
    skill_count: int
    store_count: int
    memories_per_store: int
    file_bytes: int
    tree_file_count: int
    output_bytes: int
    history_event_count: int
    synced_memory_count: int
    burst_item_count: int
    environment_count: int
    live_session_count: int
    sleeping_session_count: int
    rerun_store_count: int
    rerun_memories_per_store: int


TINY = Size("tiny", 1, 1, 3, 200, 40, 100_000, 40, 3, 5, 2, 4, 10, 2, 3)
SMALL = Size("small", 2, 1, 20, 2_000, 1_000, 1_000_000, 1_000, 100, 50, 10, 100, 1_000, 1, 100)
# The targets apply to this size.
LARGE = Size("large", 10, 4, 200, 100_000, 20_000, 50_000_000, 20_000, 2_000, 500, 200, 2_000, 20_000, 8, 2_000)
SIZES = {size.name: size for size in (TINY, SMALL, LARGE)}


@dataclass(frozen=True)
class Plan:
    # In ascending order.
    sizes: tuple[Size, ...]
    seed: int
    # Multiplies every repetition count. With 0, each measurement is made once.
    effort: float
    # The current build, followed by the baseline if there is one.
    builds: tuple[Build, ...]

    def scale_count(self, default_count: int) -> int:
        return max(1, round(default_count * self.effort))

    def create_generator(self, purpose: str) -> random.Random:
        """Each `purpose` has its own generator, so that an input does not depend on which parts run."""
        return random.Random(f"{self.seed} {purpose}")

    def shuffle_rounds(self, contenders: Sequence[T], round_count: int) -> list[T]:
        """Returns `round_count` random permutations of `contenders`, concatenated."""
        generator = self.create_generator("order")
        return [contender for _ in range(round_count) for contender in generator.sample(contenders, len(contenders))]

    def split_into_blocks(self, round_count: int) -> list[tuple[Build, int]]:
        """Gives each build `round_count` rounds, for builds that cannot alternate after every round.

        Returns each block's build and round count. The order is ours, baseline, baseline, ours, which cancels a linear
        drift in the machine's speed.
        """
        if len(self.builds) == 1:
            return [(self.builds[0], round_count)]
        second_half = round_count // 2
        blocks = [(build, round_count - second_half) for build in self.builds]
        return blocks + [(build, second_half) for build in reversed(self.builds) if second_half]
