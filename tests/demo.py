"""`make demo`: runs three concurrent sessions on a real cluster and checks every step."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from harness.cluster import SESSION_KIND, Cluster, Environment
from harness.cluster_api import JsonObject
from harness.records import ToolCall
from harness.resources import Executable, Skill, Store
from harness.script import Step, bash, edit, glob, grep, read, with_confirmation, write
from harness.session import Session, Turn

NAMESPACE = "demo"
TOPICS = ("comets", "glaciers", "volcanoes")
SKILL_FILES = {
    "SKILL.md": "---\nname: survey\ndescription: Starts a survey of a topic.\n---\nRun start.sh TOPIC.\n",
    "start.sh": Executable('#!/bin/bash\necho "surveying $1 on $HOSTNAME"\n'),
}
MEMORY_MOUNT = "/mnt/memory/notes"

START_TIME = time.monotonic()


class CheckFailed(Exception):
    """A step of the demo had an unexpected result."""


def print_step(text: str) -> None:
    print(f"\n[{time.monotonic() - START_TIME:5.1f} s] {text}", flush=True)


def check_equal(description: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise CheckFailed(f"{description}\n  expected: {expected!r}\n  actual:   {actual!r}")
    print(f"  ok  {description}", flush=True)


def print_objects(environment: Environment, kinds: str) -> None:
    for line in environment.namespace.run_kubectl("get", kinds).splitlines():
        print(f"      {line}", flush=True)


def build_first_turn(topic: str, pod: str = "") -> list[tuple[Step, str]]:
    """Returns each call of the first turn, with the result that is expected when it runs in `pod`."""
    report, memory = f"/workspace/{topic}.md", f"{MEMORY_MOUNT}/{topic}.md"
    return [
        (bash(f"skills/survey/start.sh {topic}"), f"surveying {topic} on {pod}"),
        (write(report, "status: draft"), f"wrote 13 bytes to {report}"),
        (edit(report, "draft", "final"), f"edited {report} (1 replacement(s))"),
        (read(report), "status: final"),
        (glob("*.md"), report),
        (grep("status: f"), f"{report}:1:status: final"),
        # Waiting for a confirmation keeps the Pod running until the demo has listed all three Pods.
        (with_confirmation(edit(memory, "to do", "done")), f"edited {memory} (1 replacement(s))"),
    ]


@dataclass
class Survey:
    """One of the demo's sessions."""

    topic: str
    session: Session
    turn: Turn

    @classmethod
    def start(cls, environment: Environment, skill: Skill, store: Store, topic: str) -> "Survey":
        session = environment.session(skills=[skill], memory=[store.mount()])
        return cls(topic, session, session.send(*(step for step, _ in build_first_turn(topic))))


def get_seconds_to_result(session: Session, run_index: int, call: ToolCall) -> float:
    assert call.answered_at
    return call.answered_at - session.get_work_item().runs[run_index].queued_at


def check_first_turns(environment: Environment, surveys: list[Survey]) -> tuple[list[JsonObject], list[float]]:
    """Checks the first turns, and returns each session's Pod and its time to the first tool result."""
    pods = [environment.wait_pod(survey.session) for survey in surveys]
    print_objects(environment, "sandboxsessions")
    check_equal("each session has its own Pod", len({pod["metadata"]["uid"] for pod in pods}), len(surveys))
    times = []
    for survey, pod in zip(surveys, pods, strict=True):
        survey.session.confirm_call(survey.turn.wait_call(len(build_first_turn(survey.topic)) - 1))
        calls = survey.turn.wait()
        for call in calls:
            print(f"      {survey.topic:<10} {call.name:<5} -> {call.text.strip()}")
        check_equal(
            f"{survey.topic}: the skill ran in that Pod, and all six tools returned the expected results",
            [(call.is_error, call.text.strip()) for call in calls],
            [(False, result) for _, result in build_first_turn(survey.topic, pod["metadata"]["name"])],
        )
        times.append(get_seconds_to_result(survey.session, 0, calls[0]))
    return pods, times


def check_idle_shutdown(environment: Environment, sessions: list[Session]) -> None:
    stops = [(run.stopped_by, run.stopped_mid_turn) for run in (session.wait_stopped() for session in sessions)]
    check_equal("the runner posted each stop, after the turn", stops, [("sessions_token", False)] * len(sessions))
    for session in sessions:
        environment.wait_sleeping(session)
    check_equal(
        "the Pods and work Secrets are deleted",
        environment.list_objects("Pod") + environment.list_objects("Secret"),
        [],
    )


def check_resume(environment: Environment, survey: Survey, old_pod: JsonObject) -> float:
    turn = survey.session.send(read(f"{survey.topic}.md"))
    pod = environment.wait_pod(survey.session)
    [call] = turn.wait()
    check_equal("the session has a new Pod", pod["metadata"]["uid"] != old_pod["metadata"]["uid"], True)
    check_equal("its workspace still has the file", (call.is_error, call.text), (False, "status: final"))
    return get_seconds_to_result(survey.session, 1, call)


def run_demo(cluster: Cluster) -> None:
    namespace = cluster.create_namespace(NAMESPACE)
    print_step("Applying a SelfHostedEnvironment, with maxIdle of 5 s instead of the default 10 minutes")
    environment = namespace.create_environment("surveys", maxIdle="5s")
    environment.wait_ready()
    print_objects(environment, "selfhostedenvironments")

    print_step("Starting three sessions at once, each with a skill and a shared memory store")
    skill = cluster.simulator.skill("survey", SKILL_FILES)
    store = cluster.simulator.store({f"/{topic}.md": "to do" for topic in TOPICS}, name="notes")
    with ThreadPoolExecutor() as pool:
        surveys = list(pool.map(lambda topic: Survey.start(environment, skill, store, topic), TOPICS))
    pods, times = check_first_turns(environment, surveys)
    check_equal("the store holds each changed memory", store.memories(), {f"/{topic}.md": "done" for topic in TOPICS})

    print_step("Waiting for the sessions to reach their idle timeout")
    check_idle_shutdown(environment, [survey.session for survey in surveys])

    print_step(f"Sending a second message to the session on {surveys[0].topic}")
    resume_seconds = check_resume(environment, surveys[0], pods[0])
    check_idle_shutdown(environment, [surveys[0].session])
    runs = sorted(item["status"]["runs"] for item in environment.list_objects(SESSION_KIND))
    check_equal("each SandboxSession counts its runs", runs, [1, 1, 2])
    print_objects(environment, "sandboxsessions")

    print_step("From work queued to first tool result, with no warm pool")
    formatted_times = ", ".join(f"{seconds:.2f}" for seconds in sorted(times))
    print(f"      three new sessions at once: {statistics.median(times):.2f} s (median of {formatted_times})")
    print(f"      a returning session:        {resume_seconds:.2f} s")


def main() -> int:
    with Cluster() as cluster:
        print_step("Installing the chart, and a simulator in place of the Managed Agents API")
        cluster.install()
        if cluster.kube.find("Namespace", NAMESPACE):
            print_step("Deleting the namespace of the previous demo")
            cluster.kube.delete("Namespace", NAMESPACE)
            cluster.kube.wait_deleted("Namespace", NAMESPACE)
        exit_code = 0
        try:
            run_demo(cluster)
            print_step("The demo passed")
        except (CheckFailed, TimeoutError) as failure:
            print(cluster.create_namespace(NAMESPACE).collect_diagnostics())
            print_step(f"The demo FAILED: {failure}")
            exit_code = 1
    print(f"""
Inspect:      tests/cluster/cluster exec kubectl -n {NAMESPACE} get sandbox,pvc,events
              tests/cluster/cluster exec kubectl -n sandbox-operator logs -l app.kubernetes.io/name=sandbox-operator
Clean up:     make cluster-down""")
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
