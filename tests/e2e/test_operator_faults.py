"""The operator or the Kubernetes API server is temporarily unavailable."""

import time
from contextlib import suppress

import pytest

from harness import faults
from harness.cluster_api import ApiError, wait_until
from harness.cluster_node import drop_api_server_packets, kill_api_server, signal_container
from harness.script import bash
from harness.turns import TURN_TIMEOUT, BlockedSession, get_result_texts, run_command

pytestmark = pytest.mark.exclusive

COUNT_RUNS = bash("echo once >>ran; cat ran")


def signal_leader(operator, signal):
    pod = operator.kube.get("Pod", operator.wait_leader())
    signal_container(pod, pod["spec"]["containers"][0]["name"], signal)
    return pod


def measure_seconds_to_ack(env):
    start_time = time.time()
    session = env.session()
    return wait_until(lambda: session.get_work_item().runs[0].acked_at, "the work item to be acked") - start_time


def test_leader_frozen_at_any_claim_step_loses_no_work_and_disrupts_no_pod(operator, create_environment):
    envs = [create_environment() for _ in range(4)]
    polled, stored, acked, running = envs
    blocked = BlockedSession(running, "echo undisturbed")
    uid = running.wait_pod(blocked.session)["metadata"]["uid"]
    for env in envs:
        env.wait_ready()
    # Each fault holds the leader at one step: the poll response is lost, the ack is dropped, or the ack is delayed.
    injected_faults = [
        polled.fault(faults.LOSE_RESPONSE, "poll"),
        stored.fault(faults.DROP, "ack"),
        acked.fault(faults.latency(3), "ack", count=1),
    ]
    sessions = [env.session() for env in (polled, stored, acked)]
    turns = [session.send(COUNT_RUNS) for session in sessions]
    wait_until(
        lambda: all(session.get_work_item().runs[0].polled_at for session in sessions), "every work item to be polled"
    )
    for fault in injected_faults:
        fault.wait_hits()

    old_leader = signal_leader(operator, "STOP")
    for fault in injected_faults:
        fault.clear()

    assert measure_seconds_to_ack(running) < 15
    assert [get_result_texts(turn.wait(TURN_TIMEOUT)) for turn in turns] == [["once"]] * 3
    pods = {pod["metadata"]["uid"] for env in envs for pod in env.list_objects("Pod")}

    signal_container(old_leader, old_leader["spec"]["containers"][0]["name"], "CONT")
    operator.kube.wait_object(
        "Pod", old_leader["metadata"]["name"], lambda pod: pod["status"]["containerStatuses"][0]["lastState"]
    )

    assert [run_command(session, "cat ran") for session in sessions] == ["once"] * 3
    assert [len(session.get_work_item().runs) for session in sessions] == [1] * 3
    assert {pod["metadata"]["uid"] for env in envs for pod in env.list_objects("Pod")} == pods >= {uid}
    assert blocked.confirm_and_wait() == "undisturbed"


def test_polling_resumes_immediately_after_a_graceful_shutdown(operator, create_environment):
    env = create_environment()
    env.wait_ready()
    old_leader = signal_leader(operator, "TERM")["metadata"]["name"]

    assert measure_seconds_to_ack(env) < 2

    operator.kube.delete("Pod", old_leader)


def test_sessions_survive_an_api_server_restart(cluster, create_environment):
    env = create_environment()
    session = env.session()
    run_command(session, "shell=first")

    kill_api_server()
    turn = env.session().send(COUNT_RUNS)

    assert run_command(session, "echo $shell") == "first"
    assert get_result_texts(turn.wait(TURN_TIMEOUT)) == ["once"]

    def is_ready():
        with suppress(ApiError):
            return cluster.kube.proxy.request("GET", "/readyz") == "ok"

    wait_until(is_ready, "the API server to be ready")
    assert len(env.list_objects("Pod")) == len(env.list_objects("Secret")) == 2


def test_stalled_watches_are_reconnected(operator, create_environment):
    addresses = [operator.kube.get("Pod", pod)["status"]["podIP"] for pod in operator.list_pod_names()]

    with drop_api_server_packets(*addresses) as connection_count:
        assert connection_count >= 7 * len(addresses), "each replica watches seven kinds"
        # The operator learns of a new environment only through a watch.
        assert run_command(create_environment().session(), "echo served") == "served"
