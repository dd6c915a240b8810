"""Simulates users while faults are injected, and collects the data for the audit."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from chaos import audit
from chaos.audit import SessionHistory
from chaos.fault_injector import FaultInjector
from harness.cluster import SESSION_LABEL, Namespace
from harness.cluster_admission import start_admission_webhook
from harness.cluster_api import wait_until
from harness.script import bash
from harness.session import Session

POD_QUOTA = 6
# Exceeds POD_QUOTA, so that there is always queued work.
CONCURRENT_USER_COUNT = 10
TURN_TIMEOUT = 300
# A session with a stuck volume fails within TURN_TIMEOUT. A force-deleted Pod, which takes 45 s, is still replaced.
START_DEADLINE = "90s"


@dataclass(frozen=True)
class ChaosOutcome:
    seconds: float
    fault_counts: Counter[str]
    work_counts: dict[str, int]
    violations: dict[str, list[str]]


def simulate_user(session: Session, generator: random.Random) -> SessionHistory:
    history = SessionHistory(session.id)
    with suppress(TimeoutError):
        for turn in range(2):
            markers = [f"{session.id}/{turn}/{call}" for call in range(2)]
            steps = [bash(f"echo {marker} >>calls.log; sleep {generator.uniform(0, 1):.2f}") for marker in markers]
            for marker, call in zip(markers, session.run_turn(*steps, timeout=TURN_TIMEOUT), strict=True):
                (history.failed_markers if call.is_error else history.succeeded_markers).append(marker)
            # Depending on this delay, the next message reuses the Pod, races its stop, or needs a new Pod.
            time.sleep(generator.uniform(0, 3))
        for _ in range(10):
            [call] = session.run_turn(bash("touch calls.log; cat calls.log; echo end-of-log"), timeout=TURN_TIMEOUT)
            if not call.is_error:
                history.logged_markers = call.text.partition("end-of-log")[0].split()
                break
            # A failing run answers every turn until it sees the session idle, and it looks once a second.
            time.sleep(generator.uniform(1, 3))
    return history


def run_chaos(namespace: Namespace, session_count: int, seed: int) -> ChaosOutcome:
    start_time = time.monotonic()
    namespace.apply_quota({"pods": POD_QUOTA})
    environment = namespace.create_environment(
        None, {"lease_ttl_seconds": 30}, maxIdle="1s", startDeadline=START_DEADLINE, warmPool={"size": 2}
    )
    unfinished_session_ids: set[str] = set()

    def run_session(index: int) -> SessionHistory:
        session = environment.session()
        unfinished_session_ids.add(session.id)
        history = simulate_user(session, random.Random(f"{seed} {index}"))
        unfinished_session_ids.remove(session.id)
        return history

    with (
        start_admission_webhook(namespace.cluster) as webhook,
        namespace.watch("Pod") as pod_changes,
        ThreadPoolExecutor(CONCURRENT_USER_COUNT) as user_pool,
    ):
        environment.wait_status("warmPods", 2)
        injector = FaultInjector(environment, webhook, unfinished_session_ids, seed)
        with injector.run():
            histories = list(user_pool.map(run_session, range(session_count)))

    def find_violations() -> dict[str, list[str]]:
        state = audit.read_namespace_state(environment)
        work_items = environment.list_work_items()
        unstopped_work_ids = [work_id for work_id, item in work_items.items() if item.state != "stopped"]
        return {
            "stranded": audit.find_stranded_sessions(histories, unstopped_work_ids),
            "repeated": audit.find_repeated_calls(histories),
            "leaked": audit.find_leaks(state),
            "lost": audit.find_lost_writes(histories) + audit.find_lost_workspaces(histories, state),
            "unlabelled": audit.find_unlabelled_pvcs(state),
            "with two Pods": audit.find_duplicate_runners(pod_changes),
        }

    environment.patch(warmPool=None)
    with suppress(TimeoutError):
        wait_until(
            lambda: not any(find_violations().values()), "all runs to end and all objects to be repaired", interval=1
        )
    pods = {change["object"]["metadata"]["uid"]: change["object"]["metadata"] for change in pod_changes}.values()
    work_counts = {
        "sessions": len(histories),
        "runs": sum(len(item.runs) for item in environment.list_work_items().values()),
        "Pods": len(pods),
        "warm starts": len(
            {pod["name"] for pod in pods if pod["name"].startswith("warm-") and SESSION_LABEL in pod["labels"]}
        ),
        "calls served": sum(len(history.succeeded_markers) for history in histories),
        "calls failed visibly": sum(len(history.failed_markers) for history in histories),
    }
    return ChaosOutcome(time.monotonic() - start_time, injector.counts, work_counts, find_violations())
