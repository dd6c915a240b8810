"""The runner resumes from the volumes and the assignment file of format 1, and still writes its reports.

tests/e2e/test_compatibility.py covers the Kubernetes objects.
"""

import json
import re

import pytest

from compatibility import format_1
from compatibility.format_1 import FIXTURES, OPEN_CALLS, RUNNING_MEMORIES, SLEEPING_MEMORIES, Volume, describe_tree
from harness import find_binary
from harness.script import bash, read

# The hooks of environment.json, except that they use the working directory in place of /workspace.
HOOKS = {
    "setup": {"command": ["sh", "-c", "echo setup >>setup.log"]},
    "afterRun": {"command": ["sh", "-c", "if test -e fail-hook; then echo upload refused >&2; exit 3; fi"]},
}


class RestoredSession:
    """A live session whose files are those of a fixture volume, with processes in place of a Pod's containers."""

    def __init__(self, environment, workers, archive_name, memories):
        self._environment, self._workers = environment, workers
        self.volume = Volume(archive_name, workers.scratch_directory / "volume")
        self._skill = format_1.create_skill(environment.simulator)
        self.store = environment.simulator.store(memories)
        self.session = environment.session(skills=[self._skill], memory=[self.store.at(self.volume.store_directory)])

    def bind_volume(self, started_call_id=None):
        paths = {"workspace": self.volume.workspace, "memory_mount": self.volume.store_directory}
        self.volume.bind(self.session.id, self._skill, self.store, started_call_id=started_call_id, **paths)

    def run_pod(self):
        """Serves the work item from the fixture's assignment file, and returns the runner's report."""
        claim = self._environment.claim()
        claim.send_heartbeat()
        scratch_directory = self._workers.scratch_directory
        (scratch_directory / "assignment.json").write_text(format_1.build_assignment(claim))
        paths = {
            "--assignment-file": scratch_directory / "assignment.json",
            "--report-file": scratch_directory / "report.json",
            "--sandbox-socket": scratch_directory / "tools",
            "--hooks-socket": scratch_directory / "hooks",
            "--workdir": self.volume.workspace,
            "--state-dir": self.volume.state_directory,
        }
        runner = self._start("run", "--supervised", "--max-idle=200ms", *(f"{flag}={paths[flag]}" for flag in paths))
        self._start("serve-tools", "--socket", paths["--sandbox-socket"], HOME=str(self.volume.root / "home"))
        self._start("serve-hooks", "--socket", paths["--hooks-socket"], SANDBOX_RUNNER_HOOKS=json.dumps(HOOKS))
        assert runner.wait() == 0
        return json.loads(paths["--report-file"].read_text())

    def _start(self, *arguments, **variables):
        command = [find_binary("sandbox-runner"), *arguments]
        return self._workers.start(command, self._environment.api.url, workdir=self.volume.workspace, env=variables)


@pytest.fixture
def sleeping(env, workers):
    restored = RestoredSession(env, workers, "volume-sleeping.tar", SLEEPING_MEMORIES)
    restored.bind_volume()
    return restored


@pytest.fixture
def interrupted(env, workers):
    """The session whose runner was killed, with the turn that was open then."""
    restored = RestoredSession(env, workers, "volume-running.tar", RUNNING_MEMORIES)
    turn = restored.session.send(OPEN_CALLS)
    restored.bind_volume(started_call_id=turn.wait_call().id)
    return restored, turn


def describe_user_files(volume):
    return {name: describe_tree(volume.root / name) for name in ("workspace", "home", "memory")}


@pytest.mark.parametrize("simulate_location", [Volume.simulate_original_disk, Volume.simulate_other_node])
def test_sleeping_volume_resumes_with_every_file_unchanged(sleeping, simulate_location):
    simulate_location(sleeping.volume)
    files_before, store_changes_before = describe_user_files(sleeping.volume), sleeping.store.get_journal()
    turn = sleeping.session.send(
        read("private.txt"),
        bash("./build.sh && skills/greet/run.sh && cat link.py ~/.config/settings setup.log"),
        read(sleeping.volume.store_directory / "saved.md"),
    )

    sleeping.run_pod()

    assert [(call.is_error, call.text.splitlines()) for call in turn.wait()] == [
        (False, ["written by the write tool"]),
        (False, ["built", "hello", "print(1)", "theme=dark", "setup"]),
        (False, ["saved before the run ended"]),
    ]
    assert describe_user_files(sleeping.volume) == files_before
    assert sleeping.store.get_journal() == store_changes_before


def test_skill_index_identifies_the_installed_skill(sleeping):
    # Without the index, the runner would treat the directory as the user's and install a copy next to it.
    turn = sleeping.session.send(bash("ls skills"))

    assert sleeping.run_pod()["problems"] == []

    assert turn.wait()[0].text == "greet"


def test_memory_baseline_distinguishes_remote_changes_from_local_ones(sleeping):
    # Without the baseline, the first would be a conflict and the second would be uploaded again.
    sleeping.store.set_memories({"/todo.md": "changed remotely\n", "/saved.md": None})
    turn = sleeping.session.send(bash(f"cd {sleeping.volume.store_directory} && ls && cat todo.md"))

    sleeping.run_pod()

    assert turn.wait()[0].text.splitlines() == ["people", "todo.md", "changed remotely"]
    assert sleeping.store.memories() == {"/people/ada.md": "unchanged\n", "/todo.md": "changed remotely\n"}


def test_original_disk_uploads_unsaved_memories_and_skips_only_the_journalled_call(interrupted):
    restored, turn = interrupted
    restored.volume.simulate_original_disk()

    restored.run_pod()

    started, queued = turn.wait()
    assert started.is_error and "interrupted" in started.text
    assert not queued.is_error
    assert (restored.volume.workspace / "calls.log").read_text() == "started\nqueued\n"
    assert restored.store.memories() == {**RUNNING_MEMORIES, "/todo.md": "edited\n", "/new.md": "created\n"}


def test_copied_volume_keeps_the_unsaved_edit_as_a_conflict_and_runs_no_open_call(interrupted):
    # In a copy, a file may be older than the baseline, and the journal may lack its last lines.
    restored, turn = interrupted
    restored.volume.simulate_other_node()

    restored.run_pod()

    assert [call.is_error and "interrupted" in call.text for call in turn.wait()] == [True, True]
    assert (restored.volume.workspace / "calls.log").read_text() == "started\n"
    memories = restored.store.memories()
    [conflict_path] = [path for path in memories if re.fullmatch(r"/todo\.conflict-\w+\.md", path)]
    assert memories == {**RUNNING_MEMORIES, conflict_path: "edited\n", "/new.md": "created\n"}


@pytest.mark.parametrize(
    ("command", "fixture_name"), [("true", "report-idle.json"), ("touch fail-hook", "report-problems.json")]
)
def test_report_keeps_every_field_that_the_first_operator_reads(sleeping, command, fixture_name):
    def assert_compatible(actual, expected):
        """Fields may be added, and a message may be reworded."""
        for key, value in expected.items():
            if key == "problems":
                for actual_problem, expected_problem in zip(actual[key], value, strict=True):
                    assert_compatible(actual_problem, expected_problem)
            elif key == "message":
                assert isinstance(actual[key], str) and actual[key]
            else:
                assert actual[key] == value, key

    sleeping.session.send(bash(command))

    assert_compatible(sleeping.run_pod(), json.loads((FIXTURES / fixture_name).read_text()))
