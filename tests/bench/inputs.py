"""Generates files, skills and memories from a seed."""

import random
import string
from dataclasses import dataclass
from pathlib import Path

# No generated word has an underscore, so only the lines that `generate_workspace` inserts match.
GREP_PATTERN = r"fatal_\w+_error"
GREP_MATCH_COUNT = 20


class TextGenerator:
    """Generates lines of random words."""

    def __init__(self, generator: random.Random) -> None:
        self._generator = generator
        words = ["".join(generator.choices(string.ascii_lowercase, k=generator.randint(2, 9))) for _ in range(2000)]
        self._lines = [" ".join(generator.choices(words, k=generator.randint(3, 14))) + "\n" for _ in range(5000)]

    def generate_text(self, max_bytes: int) -> str:
        """Returns text whose length is close to `max_bytes`, and never above it."""
        return "".join(self._generator.choices(self._lines, k=max_bytes // 40 + 1))[: max_bytes - 1] + "\n"

    def generate_memories(self, count: int, max_bytes: int = 1000) -> dict[str, str]:
        return {f"/topic-{index % 20}/note-{index}.md": self.generate_text(max_bytes) for index in range(count)}

    def generate_skill(self) -> dict[str, str]:
        return {
            "SKILL.md": self.generate_text(4000),
            **{f"reference/{index}.md": self.generate_text(8000) for index in range(10)},
        }


@dataclass(frozen=True)
class Workspace:
    """A source tree under `src`, and a large `build.log` next to it."""

    path: Path
    python_file_count: int


def generate_workspace(path: Path, generator: random.Random, file_count: int, log_bytes: int) -> Workspace:
    text_generator = TextGenerator(generator)
    matching_indexes = set(generator.sample(range(file_count), GREP_MATCH_COUNT))
    extensions = generator.choices(["py", "md", "json"], weights=[2, 1, 1], k=file_count)
    for index, extension in enumerate(extensions):
        file = path / f"src/package{index // 1000}/module{index // 50}/file{index}.{extension}"
        file.parent.mkdir(parents=True, exist_ok=True)
        matching_line = "raise fatal_disk_error\n" if index in matching_indexes else ""
        file.write_text(text_generator.generate_text(generator.randint(200, 4000)) + matching_line)
    (path / "build.log").write_text(text_generator.generate_text(log_bytes))
    return Workspace(path, extensions.count("py"))
