"""The runner's verification of its NetworkPolicy, against `FakeCanary`."""

import json
import subprocess
import time

import pytest

from harness import find_binary
from harness.script import bash
from integration.runner.canary import FakeCanary

# Several times the duration of one check.
OBSERVATION_SECONDS = 1.5


def run_network_check(canary):
    command = [find_binary("sandbox-runner"), "check-network", canary.control_address, "--timeout=1s"]
    return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)


def test_no_tool_runs_while_the_canary_port_is_reachable(env, pod):
    turn = env.session().send(bash("touch ran"))
    with FakeCanary() as canary:
        canary.open_control_port()
        pod.start("--network-canary", canary.control_address)
        canary.wait_probes(6)
        assert not (pod.workers.workdir / "ran").exists()
        canary.block_canary_port()
        assert not turn.wait()[0].is_error


def test_no_tool_runs_while_nothing_shows_that_the_canary_is_listening(env, pod):
    session = env.session()
    turn = session.send(bash("touch ran"))
    with FakeCanary() as canary:
        canary.block_canary_port()
        pod.start("--network-canary", canary.control_address)
        session.wait_stream()
        time.sleep(OBSERVATION_SECONDS)
        assert not (pod.workers.workdir / "ran").exists()
        canary.open_control_port()
        assert not turn.wait()[0].is_error


def test_check_is_inconclusive_if_the_operator_exits_during_the_probe():
    with FakeCanary() as canary:
        canary.open_control_port()
        command = [find_binary("sandbox-runner"), "check-network", canary.control_address, "--timeout=3s"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            canary.wait_probes(1)
            canary.close_control_port()
            canary.block_canary_port()
            assert "Inconclusive" in json.loads(process.communicate(timeout=60)[0])["Err"]


def test_check_passes_only_once_the_canary_port_is_blocked():
    with FakeCanary() as canary:
        canary.open_control_port()
        assert "Reachable" in run_network_check(canary)["Err"]
        canary.block_canary_port()
        assert run_network_check(canary) == {"Ok": None}


def test_check_fails_for_an_ip_family_in_which_the_operator_has_no_address():
    with FakeCanary(addresses=["::1"]) as canary:
        canary.open_control_port()
        canary.block_canary_port()
        assert run_network_check(canary) == {"Err": {"NoTarget": "V4"}}


@pytest.mark.parametrize(
    ("addresses", "expected_outcome", "expected_fix"),
    [(None, "NetworkUnverified", "ports 8081 and 8083"), (["::1"], "NetworkOpen", "ENABLE_V4_EGRESS=false")],
    ids=["no-operator", "no-ipv4-target"],
)
def test_runner_reports_a_failed_check_and_leaves_the_lease(env, pod, addresses, expected_outcome, expected_fix):
    turn = env.session().send(bash("true"))
    with FakeCanary(addresses or []) as canary:
        if addresses:
            canary.open_control_port()
        pod.start("--network-canary", canary.control_address)
        pod.runner.wait(timeout=90)
    outcome, flags = pod.wait_report()
    assert (outcome, flags & {"stopped", "ranTools"}) == (expected_outcome, set())
    assert expected_fix in pod.report_message
    assert turn.wait_call().answered_at is None
