"""Installing and removing skills."""

import dataclasses

from differential.fixture import Matches, error_matching
from harness import faults
from harness.resources import Executable, build_zip_archive
from harness.script import bash, read


def test_skills_are_installed_at_the_requested_version_and_removed_at_exit(sim, comparison):
    pinned_skill = sim.skill("pinned", {"SKILL.md": "old"})
    latest_skill = sim.skill("latest", {"SKILL.md": "old"})
    sim.skill("pinned", {"SKILL.md": "new"}, version_of=pinned_skill)
    sim.skill("latest", {"SKILL.md": "new"}, version_of=latest_skill)
    skills = [
        sim.skill("tool", {"SKILL.md": "first", "bin/run": Executable("#!/bin/sh\necho ran")}),
        sim.skill("tool", {"SKILL.md": "second"}),
        dataclasses.replace(pinned_skill, version=pinned_skill.version_id),
        latest_skill,
        sim.skill("flat", build_zip_archive({"./SKILL.md": "flat", "docs\\more.md": "more", "empty/": ""})),
    ]
    subagent = sim.create_agent(skills=[sim.skill("subagent", {"SKILL.md": "subagent's"}), pinned_skill])
    comparison.write_files({"skills/own/SKILL.md": "the user's"})

    comparison.assert_results(
        (bash("echo first"), comparison.differs("failed-skill", ours=Matches('first\n.*"tool".*'), official="first")),
        (bash("ls skills"), "flat\nlatest\nown\npinned\nsubagent\ntool"),
        (bash("skills/tool/bin/run; stat -c %a skills/tool/{bin/run,SKILL.md}"), "ran\n700\n600"),
        (read("skills/tool/SKILL.md"), "first"),
        (read("skills/pinned/SKILL.md"), "old"),
        (read("skills/latest/SKILL.md"), "new"),
        (read("skills/subagent/SKILL.md"), "subagent's"),
        (bash("cd skills/flat; find . | sort"), ".\n./SKILL.md\n./docs\n./docs/more.md"),
        session=comparison.environment.session(agent=sim.create_agent(skills=skills, subagents=[subagent])),
    ).wait()

    assert [path.name for path in (comparison.workdir / "skills").iterdir()] == ["own"]


def test_invalid_skills_are_skipped_and_the_others_are_installed(sim, comparison):
    skills = [
        sim.skill("escapes", build_zip_archive({"SKILL.md": "", "../../escaped": ""})),
        sim.skill("../named", build_zip_archive({"SKILL.md": ""})),
        sim.skill("broken", b"not a zip"),
        sim.skill("too-many-files", {str(number): "" for number in range(10_001)}),
        dataclasses.replace(sim.skill("unknown", {"SKILL.md": ""}), version="skver_absent"),
        sim.skill("good", {"SKILL.md": "good"}),
    ]
    session = comparison.environment.session(skills=skills)
    session.fault(faults.status(503, retry_after=0.05), "skill_content", count=2)
    comparison.assert_results(
        (bash("echo first"), comparison.differs("failed-skill", ours=Matches("first\n.*broken.*"), official="first")),
        (bash("find . -type f"), "./skills/good/SKILL.md"),
        (read("skills/broken/SKILL.md"), error_matching("no such file or directory")),
        session=session,
    )


def test_skill_name_conflicts_with_a_user_directory(sim, comparison):
    comparison.write_files({"skills/clash/SKILL.md": "the user's"})
    session = comparison.environment.session(skills=[sim.skill("clash", {"SKILL.md": "downloaded"})])
    expected = comparison.differs(
        "users-skill-directory", ours=Matches(r"the user's\n.*skills/clash\.managed.*"), official="downloaded"
    )
    comparison.assert_results((read("skills/clash/SKILL.md"), expected), session=session).wait()
    remaining_contents = [path.read_text() for path in comparison.workdir.rglob("SKILL.md")]
    assert remaining_contents == comparison.differs("users-skill-directory", ours=["the user's"], official=[])
