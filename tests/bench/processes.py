"""Reads the CPU time and the memory usage of running processes from the Linux kernel."""

import re
import time
from contextlib import suppress
from pathlib import Path


def list_process_tree(pid: int) -> list[int]:
    """Returns `pid` and the PIDs of its running descendants."""
    parent_pids = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # The process has just exited.
            parent_pids[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
    tree_pids = [pid]
    for tree_pid in tree_pids:
        tree_pids += [child for child, parent in parent_pids.items() if parent == tree_pid]
    return tree_pids


def read_cpu_seconds(pids: list[int]) -> float:
    # This is the clock ID of clock_getcpuclockid(3). It has nanosecond resolution, and includes exited threads.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def read_rss_megabytes(pids: list[int]) -> float:
    return _sum_megabytes(pids, "status", "VmRSS")


def read_pss_megabytes(pids: list[int]) -> float:
    """Returns the proportional set size, which divides each shared page among the processes that map it."""
    return _sum_megabytes(pids, "smaps_rollup", "Pss")


def read_peak_rss_megabytes(pids: list[int]) -> float:
    return _sum_megabytes(pids, "status", "VmHWM")


def _sum_megabytes(pids: list[int], file_name: str, field_name: str) -> float:
    contents = "".join(Path(f"/proc/{pid}/{file_name}").read_text() for pid in pids)
    return sum(map(int, re.findall(rf"^{field_name}:\s*(\d+) kB", contents, re.MULTILINE))) * 1024 / 1e6
