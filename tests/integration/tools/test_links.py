"""A link that the agent creates never makes the runner read or write outside the directory that contains it."""

import pytest

from harness import wait_until
from harness.script import bash, edit, glob, grep, read, write

PRIVATE_FILES = {"SKILL.md": "dummy-private", "note.md": "dummy-private"}


@pytest.fixture
def outside_directory(tmp_path):
    """A directory outside every root. The teardown asserts that its files are unchanged."""
    directory = tmp_path / "outside"
    directory.mkdir()
    for name, text in PRIVATE_FILES.items():
        (directory / name).write_text(text)
    yield directory
    assert {path.name: path.read_text() for path in directory.iterdir()} == PRIVATE_FILES


def test_links_inside_a_memory_directory_are_not_followed(sim, env, workers, outside_directory, tmp_path):
    mount_path = tmp_path / "notes"
    store = sim.store({"/soft.md": "old", "/hard.md": "old", "/nested/note.md": "old", "/plain.md": "old"})
    session = env.session(memory=[store.at(mount_path)])
    worker = workers.run(env.claim(), "--memory-sync-interval", "100ms")
    link_command = f"""cd {mount_path}; rm -r nested; ln -s {outside_directory} nested
        ln -sf {outside_directory}/note.md soft.md
        ln -f {outside_directory}/note.md hard.md; ln -s ../outside/note.md new-soft.md
        ln {outside_directory}/note.md new-hard.md"""
    paths = ["soft.md", "hard.md", "nested/note.md", "new-soft.md", "new-hard.md"]
    link_call, *file_calls = session.run_turn(
        bash(link_command),
        *(write(mount_path / path, "written") for path in paths),
        *(edit(mount_path / path, "dummy", "edited") for path in paths),
    )
    assert not link_call.is_error and "not saved" in link_call.text
    assert all(change.is_error for change in file_calls)

    remote_changes = dict.fromkeys(
        ["/soft.md", "/hard.md", "/nested/note.md", "/nested/more.md", "/plain.md"], "remote"
    )
    store.set_memories(remote_changes)
    session.run_turn(bash("true"))
    wait_until(lambda: (mount_path / "plain.md").read_text() == "remote", "the download")
    worker.terminate()
    assert not any("private" in (change.content or "") for change in store.get_journal())
    assert store.memories().items() >= remote_changes.items()


def test_symlink_that_replaces_a_memory_directory_is_not_followed(sim, env, workers, outside_directory, tmp_path):
    mount_path, store = tmp_path / "notes", sim.store({"/note.md": "old"})
    session = env.session(memory=[store.at(mount_path)])
    worker = workers.run(env.claim())
    _, write_call = session.run_turn(
        bash(f"rm -r {mount_path}; ln -s {outside_directory} {mount_path}"), write(mount_path / "note.md", "written")
    )
    assert write_call.is_error
    worker.terminate()
    assert store.memories() == {"/note.md": "old"}


@pytest.mark.parametrize(
    "link_command",
    [
        "rm -r skills; ln -s {outside} skills",
        "rm -r skills/greet; ln -s {outside} skills/greet",
        "ln -f {outside}/SKILL.md skills/greet/SKILL.md; ln -s {outside} skills/greet/more",
    ],
    ids=["skills", "a skill", "within a skill"],
)
def test_links_in_the_skills_directory_are_not_followed(sim, env, workers, outside_directory, link_command):
    skill = sim.skill("greet", {"SKILL.md": "hello"})
    killed_session = env.session(skills=[skill])
    worker = workers.run(env.claim())
    assert not killed_session.run_turn(bash(link_command.format(outside=outside_directory)))[0].is_error
    worker.kill()

    session = env.session(skills=[skill])
    worker = workers.run(env.claim())
    [call] = session.run_turn(bash("grep -rh hello --include SKILL.md ."))
    assert call.text.startswith("hello") or "not a link" in call.text
    assert worker.terminate() == 0


def test_workspace_links_give_no_access_outside_the_root(env, workers, outside_directory):
    session = env.session()
    workers.run(env.claim())
    session.run_turn(
        bash(f"ln -s {outside_directory} absolute; ln -s ../outside relative; ln -s relative/note.md file.md")
    )
    paths = ["absolute/note.md", "relative/note.md", "file.md"]
    steps = [step for path in paths for step in (read(path), write(path, "written"), edit(path, "dummy", "edited"))]
    for call in session.run_turn(*steps, grep("private", path="relative"), glob("relative/*")):
        assert call.is_error and "outside the root" in call.text
    assert [call.text for call in session.run_turn(grep("private"), glob("**/*.md"))] == ["no matches"] * 2

    # A hard link is an ordinary directory entry. A write replaces the entry and leaves the linked inode unchanged.
    link_step = bash(f"ln -f {outside_directory}/note.md hard.md")
    calls = session.run_turn(link_step, write("hard.md", "written"), link_step, edit("hard.md", "dummy", "edited"))
    assert not any(call.is_error for call in calls)
