"""Loads the format 1 fixtures and binds them to a running simulator.

The simulator generates random IDs, so the IDs in a fixture are replaced with those of equivalent live objects. Only
such opaque values are replaced, as text: keys, structure and all other bytes stay as the first release wrote them.
"""

import hashlib
import json
import re
import stat
import subprocess
import tarfile
from collections.abc import Mapping
from pathlib import Path

from harness import ROOT
from harness.resources import Executable, Skill, Store
from harness.script import bash, parallel
from harness.simulator import Claim, Simulator

FIXTURES = ROOT / "tests/fixtures/format-1"

# The paths in the Pod that wrote the fixtures.
POD_WORKSPACE = Path("/workspace")
POD_MEMORY_MOUNT = Path("/mnt/memory/notes")

# The content of each store when its volume was copied.
RUNNING_MEMORIES = {"/todo.md": "original\n", "/people/ada.md": "unchanged\n"}
SLEEPING_MEMORIES = {**RUNNING_MEMORIES, "/saved.md": "saved before the run ended\n"}

# Stands for the two calls that were open in volume-running.tar. Only the first is in its journal.
OPEN_CALLS = parallel(bash("echo started >>calls.log"), bash("echo queued >>calls.log"))

API_ID = re.compile(r"\b([a-z]+)_[A-Za-z0-9]{24}\b")
DIRECTORY_IDENTITY = re.compile(r'"inode":\d+,"born":\{"secs":\d+,"nanos":\d+\}')
BOOT_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def create_skill(simulator: Simulator) -> Skill:
    """Creates the skill that is installed on both volumes."""
    description = "---\nname: greet\ndescription: Prints a greeting.\n---\nRun run.sh.\n"
    return simulator.skill("greet", {"SKILL.md": description, "run.sh": Executable("#!/bin/sh\necho hello\n")})


def hash_name(text: str) -> str:
    """Returns the hash that format 1 puts in the names of state files and of SandboxSessions."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def replace_ids(text: str, ids_by_prefix: Mapping[str, str]) -> str:
    """Replaces each API ID whose prefix, such as `sesn`, is in `ids_by_prefix`."""
    return API_ID.sub(lambda match: ids_by_prefix.get(match[1], match[0]), text)


def build_assignment(claim: Claim) -> str:
    """Returns the assignment file with the IDs and the work secret of `claim`."""
    assert claim.secret
    text = (FIXTURES / "assignment.json").read_text()
    text = text.replace(json.loads(text)["secret"], claim.secret)
    return replace_ids(text, {"env": claim.environment.id, "sesn": claim.session_id})


def describe_tree(directory: Path) -> dict[str, tuple[str, bytes | Path | None]]:
    """Returns the mode of each entry under `directory`, with a file's content or a symlink's target."""

    def read_content(path: Path) -> bytes | Path | None:
        if path.is_symlink():
            return path.readlink()
        return path.read_bytes() if path.is_file() else None

    return {
        str(path.relative_to(directory)): (stat.filemode(path.lstat().st_mode), read_content(path))
        for path in directory.rglob("*")
    }


class Volume:
    """A session's volume, extracted from the fixture `archive_name` into `root`."""

    def __init__(self, archive_name: str, root: Path) -> None:
        with tarfile.open(FIXTURES / archive_name) as archive:
            archive.extractall(root, numeric_owner=True, filter="fully_trusted")  # The other filters change modes.
        self.root = root
        self.workspace, self.state_directory = root / "workspace", root / "state"
        self.store_directory = root / "memory/notes"
        [self._baseline_file] = self.state_directory.glob("memory/*")
        [self._skill_index_file] = self.state_directory.glob("skills/*")
        self._marker_file = self.store_directory / ".anthropic-memory-store"

    def bind(
        self,
        session_id: str,
        skill: Skill,
        store: Store,
        *,
        started_call_id: str | None = None,
        workspace: Path = POD_WORKSPACE,
        memory_mount: Path = POD_MEMORY_MOUNT,
    ) -> None:
        """Makes the volume belong to these live objects, for a runner that sees it at these paths."""
        captured_store_id = self._marker_file.read_text().splitlines()[1]
        ids_by_prefix = {"sesn": session_id, "skill": skill.id, "skver": skill.version_id, "memstore": store.id}
        if started_call_id:
            ids_by_prefix["sevt"] = started_call_id
        for path in [self._marker_file, *self._list_state_files()]:
            path.write_text(replace_ids(path.read_text(), ids_by_prefix))
            path.rename(path.with_name(replace_ids(path.name, ids_by_prefix)))
        self._replace_memory_ids(store)
        self._baseline_file = _rename_hashed_file(
            self._baseline_file, f"{captured_store_id}\nfalse\n{POD_MEMORY_MOUNT}", f"{store.id}\nfalse\n{memory_mount}"
        )
        self._skill_index_file = _rename_hashed_file(self._skill_index_file, str(POD_WORKSPACE), str(workspace))

    def simulate_original_disk(self) -> None:
        """Stores the extracted directories' identities and the current boot ID, as if nothing had been copied."""
        self._replace_in_state(BOOT_ID, Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        for state_file, directory in [
            (self._baseline_file, self.store_directory),
            (self._skill_index_file, self.workspace / "skills/greet"),
        ]:
            text, replacement_count = DIRECTORY_IDENTITY.subn(_format_identity(directory), state_file.read_text())
            assert replacement_count == 1
            state_file.write_text(text)

    def simulate_other_node(self) -> None:
        """Stores a boot ID that no kernel has, so that a test does not depend on where the fixture was captured."""
        self._replace_in_state(BOOT_ID, "00000000-0000-0000-0000-000000000000")

    def _list_state_files(self) -> list[Path]:
        return [path for path in self.state_directory.rglob("*") if path.is_file()]

    def _replace_in_state(self, pattern: re.Pattern[str], replacement: str) -> None:
        for path in self._list_state_files():
            path.write_text(pattern.sub(replacement, path.read_text()))

    def _replace_memory_ids(self, store: Store) -> None:
        memories = store.api.iterate_pages(f"/v1/memory_stores/{store.id}/memories")
        ids_by_path = {memory["path"]: memory["id"] for memory in memories}
        header, *entries = self._baseline_file.read_text().splitlines(keepends=True)
        entries = [replace_ids(entry, {"mem": ids_by_path[f"/{json.loads(entry)[0]}"]}) for entry in entries]
        self._baseline_file.write_text("".join([header, *entries]))


def _rename_hashed_file(path: Path, captured_key: str, live_key: str) -> Path:
    assert path.stem == hash_name(captured_key), f"{path.name} is not named after {captured_key!r}"
    return path.rename(path.with_stem(hash_name(live_key)))


def _format_identity(directory: Path) -> str:
    # os.stat does not return the birth time on Linux. GNU stat prints 0 if the file system has none.
    inode, birth_time = subprocess.check_output(["stat", "--format=%i %.9W", directory], text=True).split()
    seconds, nanoseconds = map(int, re.split("[.,]", birth_time))
    born = f'{{"secs":{seconds},"nanos":{nanoseconds}}}' if seconds else "null"
    return f'"inode":{inode},"born":{born}'
