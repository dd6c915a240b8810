"""Memory stores and skills under the default timers: concurrent edits, full volumes and failing downloads."""

import os
import re
import subprocess

import pytest

from harness import faults, wait_until
from harness.resources import build_zip_archive
from harness.script import bash, edit, read, write
from harness.workers import Workers
from integration.runner.pod import Pod

ORIGINAL, THEIRS, MINE = "first\n", "first\ntheirs\n", "first\nmine\n"


def read_memories(store):
    """Returns the memories without the random suffixes of conflict copies."""
    return {re.sub(r"conflict-\w{8}", "conflict", path): text for path, text in store.memories().items()}


def run_turn_in_new_pod(env, workers, session, *steps):
    """Returns the turn's calls and the problems in the runner's report."""
    pod, turn = Pod(env, workers), session.send(*steps)
    pod.start("--max-idle=200ms")
    calls = turn.wait()
    assert pod.wait_report()[0] == "Idle"
    return calls, pod.problems


def test_edit_that_the_periodic_sync_downloaded_is_replaced_only_after_it_is_read(sim, env, workers, tmp_path):
    notes = tmp_path / "notes"
    names = ["tool", "shell", "removed", "appended", "edited", "reread", "printed"]
    store = sim.store({f"/{name}.md": ORIGINAL for name in [*names, "untouched"]})
    session = env.session(memory=[store.at(notes)])
    workers.run(env.claim())
    session.run_turn(read(notes / "tool.md"), bash(f"cd {notes}; cat *.md"))

    store.set_memories({f"/{name}.md": THEIRS for name in names})
    wait_until(lambda: all((notes / f"{name}.md").read_text() == THEIRS for name in names), "the sync", 30)
    stale_write, stale_command, stale_delete, *other_calls = session.run_turn(
        write(notes / "tool.md", MINE),
        bash(f"printf {MINE!r} >shell.md"),
        bash("rm removed.md"),
        bash("echo mine >>appended.md"),
        edit(notes / "edited.md", "first", "mine"),
        read(notes / "reread.md"),
        write(notes / "reread.md", MINE),
        bash("cat printed.md"),
        bash(f"printf {MINE!r} >printed.md"),
        write(notes / "untouched.md", MINE),
    )

    assert read_memories(store) == {
        **{f"/{name}.md": THEIRS for name in ["tool", "shell", "removed"]},
        **{f"/{name}.md": MINE for name in ["tool.conflict", "shell.conflict", "reread", "printed", "untouched"]},
        "/appended.md": THEIRS + "mine\n",
        "/edited.md": "mine\ntheirs\n",
    }
    assert stale_write.is_error and "tool.conflict-" in stale_write.text
    assert "shell.conflict-" in stale_command.text
    assert "removed.md" in stale_delete.text and (notes / "removed.md").read_text() == THEIRS
    assert not any(call.is_error or "conflict" in call.text for call in other_calls)


def test_edit_that_arrives_while_the_session_sleeps_is_kept(sim, env, workers, tmp_path):
    path, store = tmp_path / "notes/plan.md", sim.store({"/plan.md": ORIGINAL})
    session = env.session(memory=[store.at(path.parent)])
    run_turn_in_new_pod(env, workers, session, read(path))
    store.set_memories({"/plan.md": THEIRS})

    [call], _ = run_turn_in_new_pod(env, workers, session, write(path, MINE))

    assert read_memories(store) == {"/plan.md": THEIRS, "/plan.conflict.md": MINE}
    assert call.is_error and "conflict" in call.text


class SmallVolumeWorkers(Workers):
    """Starts its processes in a mount namespace in which `volume` is a small tmpfs that holds the state directory."""

    def __init__(self, scratch_directory):
        super().__init__(scratch_directory)
        self.volume = scratch_directory / "volume"
        self.volume.mkdir()
        (scratch_directory / "state").symlink_to(self.volume / "state")
        script = 'mount -t tmpfs -o size=1m,nr_inodes=200 tmpfs "$0" && mkdir "$0/state" && echo mounted && exec cat'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, self.volume]
        self._namespace = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._namespace.stdout and self._namespace.stdout.readline() == "mounted\n"
        self._prefix = ["nsenter", f"--target={self._namespace.pid}", "--user", "--mount", "--preserve-credentials"]

    def start(self, command, url, **options):
        return super().start([*self._prefix, "env", f"--chdir={self.workdir}", *command], url, **options)

    def fill_volume(self, script):
        command = [*self._prefix, "env", f"--chdir={self.volume}", "LC_ALL=C", "sh", "-c", script]
        assert "No space left" in subprocess.run(command, capture_output=True, text=True, check=False).stderr

    def __exit__(self, *arguments):
        super().__exit__(*arguments)
        self._namespace.communicate()


@pytest.mark.parametrize(
    "fill_script",
    ["cat /dev/zero >big", "mkdir big && cd big && touch $(seq 200)"],
    ids=["blocks", "inodes"],
)
def test_full_volume_disables_only_the_store_until_space_is_freed(sim, env, tmp_path, fill_script):
    with SmallVolumeWorkers(tmp_path) as workers:
        notes, store = workers.volume / "memory/notes", sim.store({"/a.md": "stored"})
        session = env.session(memory=[store.at(notes)])
        run_turn_in_new_pod(env, workers, session, bash("true"))
        workers.fill_volume(fill_script)

        steps = [bash("echo served"), bash("echo again"), write(notes / "b.md", "refused")]
        (first, second, refused), problems = run_turn_in_new_pod(env, workers, session, *steps)
        assert not first.is_error and first.text.startswith("served") and "No space left" in first.text
        assert second.text == "again"
        assert refused.is_error and "cannot be mounted" in refused.text
        assert problems.keys() == {"MemoryUnavailable"}

        steps = [bash(f"rm -r {workers.volume}/big"), write(notes / "b.md", "saved")]
        (freed, saved), problems = run_turn_in_new_pod(env, workers, session, *steps)
        assert "now mounted" in freed.text and not saved.is_error
        assert store.memories() == {"/a.md": "stored", "/b.md": "saved"}
        assert problems == {}


def test_second_run_reads_and_downloads_no_unchanged_memory(sim, env, workers, tmp_path):
    memories = {f"/{index}.md": "x" * (100_000 if index < 2 else 100) for index in range(2000)}
    mounts = [sim.store(memories).at(tmp_path / f"memory/{index}") for index in range(8)]
    session = env.session(memory=mounts)
    run_turn_in_new_pod(env, workers, session, bash("true"))
    first_sequence = session.requests()[-1].sequence + 1

    [call], problems = run_turn_in_new_pod(env, workers, session, bash(f"cat {tmp_path}/memory/7/1999.md"))

    assert (call.text, problems) == ("x" * 100, {})
    requests = [request for request in session.requests(since=first_sequence) if request.route.startswith("memory_")]
    assert requests and all(request.route == "memory_list" and "full" not in str(request.query) for request in requests)
    # A file's first read updates its access time, also with `relatime`. The command's own read shows that it does.
    statuses = {path: path.stat() for path in tmp_path.glob("memory/*/*.md")}
    assert len(statuses) == 8 * 2000
    read_paths = [path for path, status in statuses.items() if status.st_atime_ns > status.st_ctime_ns]
    assert read_paths == [tmp_path / "memory/7/1999.md"]


def test_liveness_file_is_updated_while_a_mount_waits_for_the_disk(sim, env, workers, tmp_path):
    session = env.session(memory=[sim.store({"/a.md": "stored"}).at(tmp_path / "notes")])
    run_turn_in_new_pod(env, workers, session, bash("true"))
    # Reading a FIFO blocks until its writer closes it, as reading from a slow disk does.
    [baseline_path] = tmp_path.glob("state/memory/*.jsonl")
    baseline = baseline_path.read_bytes()
    baseline_path.unlink()
    os.mkfifo(baseline_path)
    pod, turn = Pod(env, workers), session.send(bash(f"cat {tmp_path}/notes/a.md"))
    pod.start()

    with baseline_path.open("wb") as fifo:
        liveness_file = pod.shared_directory / "alive"
        blocked_at = liveness_file.stat().st_mtime
        wait_until(lambda: liveness_file.stat().st_mtime > blocked_at, "an update of the liveness file", 10)
        fifo.write(baseline)

    assert turn.wait()[0].text == "stored"


def test_oversized_removed_and_unrepresentable_memories_get_notes(sim, env, workers, tmp_path):
    notes, long_name = tmp_path / "notes", "n" * 256
    store = sim.store({"/a.md": ORIGINAL, "/b.md": ORIGINAL, f"/{long_name}": "text"})
    session = env.session(memory=[store.at(notes)])
    workers.run(env.claim())

    first, removal, _ = session.run_turn(bash("true"), bash(f"rm {notes}/*"), bash(f"seq 30000 >>{notes}/a.md"))
    store.set_memories({"/a.md": THEIRS})
    [repair] = session.run_turn(write(notes / "a.md", MINE))

    assert long_name[:50] in first.text
    assert "restored" in removal.text and "a.md" in removal.text and "b.md" in removal.text
    assert not repair.is_error and "a.conflict-" in repair.text
    expected = {"/a.md": MINE, "/a.conflict.md": THEIRS, "/b.md": ORIGINAL, f"/{long_name}": "text"}
    assert read_memories(store) == expected


def test_rate_limited_page_is_retried_without_restarting_the_listing(sim, env, workers, tmp_path):
    store = sim.store({f"/{index}.md": "text" for index in range(200)})
    session = env.session(memory=[store.at(tmp_path / "notes")])
    session.fault(faults.status(429, retry_after=2), "memory_list", skip=7, count=1)
    workers.run(env.claim())

    assert session.run_turn(bash(f"ls {tmp_path}/notes | wc -l"))[0].text == "200"
    assert len(session.requests("memory_list")) == 10 + 1


def test_failed_store_and_skill_are_retried_while_the_tools_are_served(sim, env, workers, tmp_path):
    store, skill = sim.store({"/a.md": "stored"}), sim.skill("greet", {"SKILL.md": "hello"})
    session = env.session(memory=[store.at(tmp_path / "notes")], skills=[skill])
    with session.fault(faults.status(404), "memory_list", "skill_content"):
        worker = workers.run(env.claim())
        first, second = session.run_turn(bash("true"), bash(f"echo lost >{tmp_path}/notes/b.md"))
    assert not first.is_error and "cannot be mounted" in first.text and "could not be installed" in first.text
    assert second.is_error and second.text.endswith("No such file or directory\n[exit code 1]")

    worker.wait_output("now mounted")
    worker.wait_output("now installed")
    [call] = session.run_turn(bash(f"cat {tmp_path}/notes/a.md skills/greet/SKILL.md"))
    assert call.text.startswith("storedhello") and "now mounted" in call.text and "now installed" in call.text


def test_skill_from_macos_finder_is_installed_at_its_usual_path(sim, env, workers):
    archive = build_zip_archive({"greet/SKILL.md": "hello", "__MACOSX/greet/._SKILL.md": b"\0"})
    session = env.session(skills=[sim.skill("greet", archive)])
    workers.run(env.claim())
    assert session.run_turn(bash("find skills -type f"))[0].text == "skills/greet/SKILL.md"
