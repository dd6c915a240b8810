"""`grep` searches the same files as ripgrep."""

import random
import subprocess
from pathlib import Path

from harness.script import grep

RIPGREP_COMMAND = ["rg", "--no-config", "--no-ignore-global", "--hidden", "--glob=!.git", "--files-with-matches"]
DIRECTORIES = ["", "vendor", "repo", "repo/vendor", "repo/src", "repo/src/gen", "repo/.github", "repo/nested"]
FILE_NAMES = ["a.txt", "b.log", ".env"]
IGNORE_FILE_NAMES = [".ignore", ".rgignore", ".gitignore", ".git/info/exclude"]
PATTERNS = ["vendor", "!vendor", "*.log", "!b.log", "/a.txt", "!a.txt", "gen/", ".*", "!.env", "src/*.txt"]


def create_tree(root: Path, ignore_files: dict[str, str]) -> None:
    files = {f"./{directory}/{name}": "needle\n" for directory in DIRECTORIES for name in FILE_NAMES}
    for name, content in {**files, "repo/.git/HEAD": "needle\n", **ignore_files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def generate_ignore_files(generator: random.Random) -> dict[str, str]:
    paths = [f"./{generator.choice(DIRECTORIES)}/{generator.choice(IGNORE_FILE_NAMES)}" for _ in range(6)]
    return {path: "\n".join(generator.sample(PATTERNS, 2)) for path in paths}


def test_grep_searches_the_same_files_as_ripgrep(env, workers):
    generator = random.Random(1)
    cases = [{".ignore": "vendor"}, *(generate_ignore_files(generator) for _ in range(25))]
    roots = [workers.workdir / str(index) for index in range(len(cases))]
    for root, ignore_files in zip(roots, cases, strict=True):
        create_tree(root, ignore_files)
    turn = env.session().send(*(grep("needle", path=str(root)) for root in roots))
    workers.run(env.claim())

    for root, ignore_files, call in zip(roots, cases, turn.wait(), strict=True):
        ripgrep = subprocess.run([*RIPGREP_COMMAND, "needle", root], capture_output=True, text=True, check=False)
        assert ripgrep.stderr == ""
        actual = [line.removesuffix(":1:needle") for line in call.text.splitlines() if line.endswith(":1:needle")]
        assert sorted(actual) == sorted(ripgrep.stdout.splitlines()), ignore_files
