"""The resources that can be attached to a session: skills and memory stores."""

import io
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.client import Client
from harness.records import MemoryChange


class Executable(str):
    """The content of a skill file that has its execute bits set."""


def build_zip_archive(files: Mapping[str, str | bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = (0o100755 if isinstance(content, Executable) else 0o100644) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@dataclass(frozen=True)
class Skill:
    id: str
    version_id: str
    # The version that an agent requests: "latest" or a version ID.
    version: str = "latest"

    def to_reference(self) -> dict[str, str]:
        return {"type": "custom", "skill_id": self.id, "version": self.version}


@dataclass(frozen=True)
class Store:
    api: Client
    id: str

    def memories(self) -> dict[str, str]:
        """Returns the content of each memory by path."""
        return dict(self.api.request_json("GET", f"/_sim/memory_stores/{self.id}"))

    def set_memories(self, changes: Mapping[str, str | None]) -> None:
        """Writes memories by path, as another session would. A value of None deletes the memory."""
        self.api.request_json("POST", f"/_sim/memory_stores/{self.id}", dict(changes))

    def get_journal(self) -> list[MemoryChange]:
        """Returns every change to the store, oldest first."""
        changes = self.api.request_json("GET", f"/_sim/memory_stores/{self.id}/journal")
        return [MemoryChange(**change) for change in changes]

    def archive(self) -> None:
        self.api.request_json("POST", f"/v1/memory_stores/{self.id}/archive")

    def at(self, path: object, *, read_only: bool = False) -> "Mount":
        """Attaches the store at `path`. None sends a null mount path."""
        return Mount(self.id, read_only, {self.id: None if path is None else str(path)})

    def mount(self, *, read_only: bool = False) -> "Mount":
        """Attaches the store at the path that the real service assigns, under /mnt/memory."""
        return Mount(self.id, read_only, {})


@dataclass(frozen=True)
class Mount:
    store_id: str
    read_only: bool
    mount_path_overrides: Mapping[str, str | None]

    def to_resource(self) -> dict[str, Any]:
        access = "read_only" if self.read_only else "read_write"
        return {"type": "memory_store", "memory_store_id": self.store_id, "access": access}
