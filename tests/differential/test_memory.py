"""Mounting and synchronizing memory stores."""

import pytest

from differential.fixture import NO_OUTPUT, Matches, error_matching
from harness import faults, wait_until
from harness.script import bash, edit, glob, grep, read, write

MARKER_FILE = ".anthropic-memory-store"


@pytest.fixture
def mount_path(comparison):
    return comparison.workdir.parent / "notes"


def test_stores_are_mounted_and_local_changes_are_uploaded(sim, comparison, mount_path):
    unchanged_memories = {f"/old/{number}.md": str(number) for number in range(45)}
    store = sim.store(
        {**unchanged_memories, "/todo.md": "one\r\n", "/stale.md": "x", "/moved.md": "moving", "/empty.md": ""}
    )
    read_only_path, read_only_store = mount_path.with_name("facts"), sim.store({"/fact.md": "true"})
    default_path_store = sim.store({"/here.md": "here"}, name="default")
    session = comparison.environment.session(
        memory=[store.at(mount_path), read_only_store.at(read_only_path, read_only=True), default_path_store.at(None)]
    )

    worker = comparison.assert_results(
        (read(mount_path / MARKER_FILE), f"version 1\n{store.id}"),
        (read(mount_path / "todo.md"), "one\r\n"),
        (read(mount_path / "empty.md"), NO_OUTPUT),
        (read("memory/default/here.md"), "here"),
        (glob("old/44*", path=str(mount_path)), f"{mount_path}/old/44.md"),
        (grep("true", path=str(read_only_path)), Matches(f"{read_only_path}/fact.md:1:true\n?")),
        (edit(mount_path / "todo.md", "one", "two"), f"edited {mount_path}/todo.md (1 replacement(s))"),
        (write(mount_path / "new/é.md", "new"), f"wrote 3 bytes to {mount_path}/new/é.md"),
        (write(mount_path / "big.md", "x" * 102_401), error_matching()),
        (write(mount_path / MARKER_FILE, "x"), error_matching()),
        (write(read_only_path / "fact.md", "false"), error_matching("read-only")),
        (edit(read_only_path / "fact.md", "true", "false"), error_matching("read-only")),
        (
            bash(f"cd {mount_path}; ls big.md 2>/dev/null; printf shell > shell.md; rm stale.md; mv moved.md to.md"),
            NO_OUTPUT,
        ),
        (bash("ln -s todo.md link.md; mkdir empty"), Matches("(?!ERROR).*")),
        (bash("printf '\\xff' > binary.md; echo done"), Matches(r"done\n.*\[.*binary\.md.*\]")),
        (bash("rm binary.md link.md"), NO_OUTPUT),
        session=session,
    )

    assert worker.wait() == 0
    written_memories = {
        "/todo.md": "two\r\n",
        "/new/é.md": "new",
        "/shell.md": "shell",
        "/to.md": "moving",
        "/empty.md": "",
    }
    assert store.memories() == unchanged_memories | written_memories
    assert read_only_store.memories() == {"/fact.md": "true"}
    assert not mount_path.exists() and not read_only_path.exists()


def test_remote_changes_are_downloaded_and_win_conflicts(sim, comparison, mount_path):
    store = sim.store({"/shell.md": "base", "/tool.md": "base", "/gone.md": "base", "/other.md": "base"})
    session = comparison.environment.session(memory=[store.at(mount_path)])
    session.send(bash("true"))
    worker = comparison.start_worker("--memory-sync-interval", "600s", max_idle="600s")
    session.run_turn()

    store.set_memories({"/shell.md": "remote", "/tool.md": "remote", "/gone.md": None, "/added.md": "added"})
    calls = session.run_turn(
        bash(f"printf local > {mount_path}/shell.md"),
        edit(mount_path / "tool.md", "base", "local"),
        bash(f"cd {mount_path}; cat tool.md added.md; test ! -e gone.md"),
    )
    session.terminate()
    worker.wait()

    assert [comparison.format_result(call) for call in calls] == [
        Matches(r"(?!ERROR).*shell\.md.*"),
        error_matching(),
        Matches("remoteadded.*"),
    ]
    memories = store.memories()
    assert (memories["/shell.md"], memories["/tool.md"]) == ("remote", "remote")
    assert ("local" in memories.values()) == comparison.differs("memory-conflict", ours=True, official=False)


@pytest.mark.parametrize(
    ("command", "flags"),
    [("rm a.md", ["--memory-sync-deletions", "disabled"]), ("rm -r $PWD", [])],
    ids=["deletions disabled", "directory removed"],
)
def test_disabled_or_whole_directory_deletions_are_not_synced(sim, comparison, mount_path, command, flags):
    memories = {"/a.md": "a", "/b.md": "b", "/c.md": "c"}
    store = sim.store(memories)
    turn = comparison.environment.session(memory=[store.at(mount_path)]).send(bash(f"cd {mount_path}; {command}"))
    assert comparison.start_worker(*flags).wait() == 0
    assert not turn.wait()[0].is_error
    assert store.memories() == memories


def test_sigterm_saves_the_last_edit(sim, comparison, mount_path):
    store = sim.store()
    session = comparison.environment.session(memory=[store.at(mount_path)])
    turn = session.send(bash(f"printf last > {mount_path}/a.md; touch started; sleep 600"))
    worker = comparison.start_worker()
    wait_until((comparison.workdir / "started").exists, "the command to start")

    assert worker.terminate() == 0
    assert [comparison.format_result(call) for call in turn.wait()] == [error_matching()]
    assert store.memories() == {"/a.md": "last"}
    assert session.wait_stopped().stopped_by == "sessions_token"


def test_memory_rejected_by_the_store_is_reported(sim, comparison, mount_path):
    session = comparison.environment.session(memory=[sim.store().at(mount_path)])
    session.fault(faults.status(400), "memory_create")
    comparison.assert_results(
        (bash(f"printf unsaved > {mount_path}/a.md"), Matches(r"(?!ERROR).*a\.md.*")), session=session
    ).wait()
    files = [path for path in comparison.workers.scratch_directory.rglob("*") if path.is_file()]
    is_preserved = any(path.read_bytes() == b"unsaved" for path in files)
    assert is_preserved == comparison.differs("unsaved-memory", ours=True, official=False)


def test_mount_directory_of_a_killed_worker_is_reused_only_by_our_runner(sim, comparison, mount_path):
    store = sim.store({"/a.md": "a"})
    turn = comparison.environment.session(memory=[store.at(mount_path)]).send(bash("true"))
    killed_worker = comparison.start_worker(max_idle="600s")
    turn.wait()
    killed_worker.kill()

    session = comparison.environment.session(memory=[store.at(mount_path)])
    session.send(read(mount_path / "a.md"))
    comparison.start_worker().wait()
    assert session.wait_stopped().open_calls_at_stop == comparison.differs("leftover-directory", ours=0, official=1)
