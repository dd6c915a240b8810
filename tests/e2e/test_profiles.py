"""A session selects one of the environment's profiles, and a run ends at `maxRunDuration`."""

from harness.cluster_api import get_by_name
from harness.cluster_install import PLAIN_IMAGE
from harness.script import bash
from harness.turns import TURN_TIMEOUT, run_command

PRINT_IMAGE_KIND = "command -v python3 >/dev/null && echo default || echo plain"


def test_metadata_or_agent_selects_the_profile_and_an_unknown_name_is_an_error(sim, create_environment):
    agent = sim.create_agent()
    toleration = {"key": "big", "operator": "Exists"}
    big = {"name": "big", "resources": {"limits": {"memory": "3Gi"}}, "tolerations": [toleration]}
    plain = {"name": "plain", "image": PLAIN_IMAGE, "agentIds": [agent], "warmPool": {"size": 1}}
    env = create_environment(profiles=[big, plain], profileKey="size")
    env.wait_status("warmPods", 1)
    [warm_pod] = env.list_objects("Pod")

    assert run_command(env.session(), PRINT_IMAGE_KIND) == "default"
    assert run_command(env.session(agent=agent), f"{PRINT_IMAGE_KIND}; echo $HOSTNAME").split() == [
        "plain",
        warm_pod["metadata"]["name"],
    ]
    big_session = env.session(agent=agent, metadata={"size": "big"})
    assert run_command(big_session, PRINT_IMAGE_KIND) == "default"
    spec = env.wait_pod(big_session)["spec"]
    assert get_by_name(spec["containers"], "sandbox")["resources"]["limits"]["memory"] == "3Gi"
    assert toleration in spec["tolerations"]

    unknown_profile_session = env.session(metadata={"size": "huge"})
    [call] = unknown_profile_session.run_turn(bash("echo ran"), timeout=TURN_TIMEOUT)
    assert call.is_error and '"huge"' in call.text and "big, plain" in call.text
    assert env.wait_sleeping(unknown_profile_session)["status"]["reason"] == "UnknownProfile"


def test_max_run_duration_fails_open_calls_and_keeps_the_workspace(create_environment):
    env = create_environment()
    session = env.session()
    turn = session.send(bash("echo kept >file"), bash("sleep 600"), bash("echo ran"))
    turn.wait_call(1, timeout=TURN_TIMEOUT)

    env.patch(maxRunDuration="5s")

    _, running, later = turn.wait(TURN_TIMEOUT)
    assert running.is_error
    assert later.is_error and "limit of 5s" in later.text
    assert env.wait_sleeping(session)["status"]["reason"] == "MaxRunDurationExceeded"
    env.patch(maxRunDuration=None)
    assert run_command(session, "cat file") == "kept"
