"""Skill installation: failures, directories that the user owns, and recovery after a killed runner."""

import dataclasses
import io
import zipfile
from pathlib import Path

from harness import faults
from harness.script import bash, read


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()}


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_download_is_retried_during_an_outage(sim, env, workers):
    session = env.session(skills=[sim.skill("greet", {"SKILL.md": "hello"})])
    session.fault(faults.DROP, "skill_version", count=2)
    outage = session.fault(faults.status(503), "skill_content", count=4)
    workers.run(env.claim())
    assert session.run_turn(read("skills/greet/SKILL.md"))[0].text == "hello"
    assert outage.hits == 4


def test_failed_skill_is_reported_once_and_the_others_are_installed(sim, env, workers):
    valid_skill, missing_skill = (sim.skill(name, {"SKILL.md": name}) for name in ("good", "gone"))
    session = env.session(skills=[dataclasses.replace(missing_skill, version="skver_absent"), valid_skill])
    worker = workers.run(env.claim())
    first_call, second_call = session.run_turn(bash("ls skills"), bash("ls skills"))
    assert (
        first_call.text.startswith("good\n") and f"skill {missing_skill.id} could not be installed" in first_call.text
    )
    assert second_call.text == "good"
    assert f"skill {missing_skill.id} could not be installed" in worker.read_output()


def test_token_without_download_permission_is_reported(sim, env, workers):
    env.set(token_downloads_skills=False)
    session = env.session(skills=[sim.skill("greet", {"SKILL.md": "hello"})])
    workers.run(env.claim())
    [call] = session.run_turn(bash("true"))
    assert not call.is_error and "could not be installed" in call.text and "403" in call.text


def test_skills_and_memory_stores_download_concurrently(sim, env, workers, tmp_path):
    skills = [sim.skill(f"skill-{number}", {"SKILL.md": ""}) for number in range(3)]
    mounts = [sim.store({"/a.md": "a"}).at(tmp_path / f"store-{number}") for number in range(3)]
    session = env.session(skills=skills, memory=mounts)
    # The latency exceeds the test's timeout, so all six requests arrive only if they are concurrent.
    latency_fault = session.fault(faults.latency(600), "skill_content", "memory_list")
    workers.run(env.claim())
    latency_fault.wait_hits(6)
    assert len({request.path for route in ("skill_content", "memory_list") for request in session.requests(route)}) == 6


def test_user_owned_directory_is_never_modified(sim, env, workers):
    skills_directory = workers.workdir / "skills"
    write_file(skills_directory / "clash/SKILL.md", "the user's")
    session = env.session(skills=[sim.skill(name, {"SKILL.md": "downloaded"}) for name in ("clash", "swapped")])
    worker = workers.run(env.claim())
    replace_command = "rm -r skills/swapped; mkdir skills/swapped; printf new >skills/swapped/mine"
    bash_call, read_call = session.run_turn(bash(replace_command), read("skills/clash.managed/SKILL.md"))
    assert "clash.managed" in bash_call.text and read_call.text == "downloaded"
    assert worker.terminate() == 0
    assert read_files(skills_directory) == {"clash/SKILL.md": "the user's", "swapped/mine": "new"}


def test_next_run_keeps_repairs_or_removes_the_skills_of_a_killed_run(sim, env, workers):
    intact, edited, outdated, removed = (
        sim.skill(name, {"SKILL.md": "first"}) for name in ("intact", "edited", "outdated", "removed")
    )
    killed_session = env.session(skills=[intact, edited, outdated, removed])
    worker = workers.run(env.claim())
    killed_session.run_turn(bash("echo changed >skills/edited/SKILL.md"))
    worker.kill()

    sim.skill("outdated", {"SKILL.md": "second"}, version_of=outdated)
    session = env.session(skills=[intact, edited, outdated])
    worker = workers.run(env.claim())
    session.run_turn(bash("true"))
    skills_directory = workers.workdir / "skills"
    assert read_files(skills_directory) == {
        "intact/SKILL.md": "first",
        "edited/SKILL.md": "first",
        "outdated/SKILL.md": "second",
    }
    assert {request.path.split("/")[3] for request in session.requests("skill_content")} == {edited.id, outdated.id}
    assert worker.terminate() == 0
    assert read_files(skills_directory) == {}


def test_zip_bomb_and_large_archive_do_not_increase_peak_memory(sim, env, workers):
    def build_archive(size, compression, declared_size=None):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", compression) as zip_file:
            zip_file.writestr("data", bytes(size))
            zip_file.filelist[0].file_size = declared_size or size
        return buffer.getvalue()

    def measure_peak_mib(skills):
        session = env.session(skills=skills)
        worker = workers.run(env.claim())
        [call] = session.run_turn(bash("stat -c '%n %s' skills/*/data"))
        status = Path(f"/proc/{worker.process.pid}/status").read_text()
        worker.terminate()
        return int(status.partition("VmHWM:")[2].split()[0]) >> 10, call.text

    baseline_mib, _ = measure_peak_mib([sim.skill("small", build_archive(1, zipfile.ZIP_STORED))])
    peak_mib, text = measure_peak_mib(
        [
            sim.skill("large", build_archive(30 << 20, zipfile.ZIP_STORED)),
            sim.skill("understated", build_archive(64 << 20, zipfile.ZIP_DEFLATED, declared_size=100)),
            sim.skill("huge", build_archive(1, zipfile.ZIP_DEFLATED, declared_size=(1 << 30) + 1)),
        ]
    )
    assert text.startswith(f"skills/large/data {30 << 20}\n\n[")
    assert '"understated"' in text and "more than 1 GiB" in text
    assert peak_mib < baseline_mib + 15
