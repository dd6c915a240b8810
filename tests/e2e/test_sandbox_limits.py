"""The file tools reach the whole container, and the agent is told about each limit and each new Pod."""

import re

from harness.script import bash, grep, read, write
from harness.turns import TURN_TIMEOUT, get_result_texts, run_command

# The kubelet measures volumes every one to two minutes.
EVICTION_TIMEOUT = 300.0


def test_file_tools_reach_the_whole_container_except_for_a_read_only_root(create_environment):
    session = create_environment(tools={"readOnlyRoots": ["/home/agent/reference"]}).session()

    *calls, refused = session.run_turn(
        write("/tmp/try.py", "pass"),
        write("~/notes.txt", "noted"),
        bash("mkdir ~/reference; ln -s /etc/debian_version link; cat /tmp/try.py /home/agent/notes.txt"),
        read("link"),
        grep("^agent:", path="/etc/passwd"),
        write("~/reference/file", "refused"),
        timeout=TURN_TIMEOUT,
    )

    _, _, contents, version, entry = get_result_texts(calls)
    assert contents == "passnoted" and version and ":agent:x:1000:" in entry
    assert refused.is_error and "read-only" in refused.text


def test_environment_limits_the_timeout_of_a_command(create_environment):
    session = create_environment(tools={"maxBashTimeout": "2s"}).session()

    [call] = session.run_turn(bash("sleep 600", timeout_ms=600_000), timeout=TURN_TIMEOUT)

    assert call.is_error and "timed out" in call.text


def test_full_tmp_is_explained_once_after_the_eviction(create_environment):
    template = {
        "resources": {"limits": {"ephemeral-storage": "100Mi"}},
        "runnerResources": {"limits": {"ephemeral-storage": "200Mi"}},
    }
    env = create_environment(maxIdle="1s", podTemplate=template)
    session = env.session()

    evicted, after = session.run_turn(
        bash("echo kept >file; fallocate --length 400M /tmp/large; sleep 600", timeout_ms=600_000),
        bash("cat file"),
        timeout=EVICTION_TIMEOUT,
    )

    assert evicted.is_error
    assert not after.is_error and after.text.startswith("kept")
    for expected in ("Kubernetes evicted the previous sandbox", "300Mi", "put large files there"):
        assert (evicted.text + after.text).count(expected) == 1
    status = env.wait_sleeping(session)["status"]
    assert status["lastExit"]["reason"] == "Evicted" and "300Mi" in status["lastExit"]["message"]
    assert run_command(session, "cat file") == "kept"


def test_directory_and_exported_variables_reach_the_next_pod_with_one_note(create_environment):
    env = create_environment(maxIdle="1s", podTemplate={"env": [{"name": "REGION", "value": "north"}]})
    session = env.session()
    run_command(session, "mkdir repo && cd repo && export MODE=debug && { sleep 600 & }")
    env.wait_sleeping(session)
    env.patch(podTemplate={"env": [{"name": "REGION", "value": "south"}]})
    env.wait_ready()

    first, second = session.run_turn(bash("echo $PWD $MODE $REGION"), bash("echo again"), timeout=TURN_TIMEOUT)

    assert first.text.splitlines()[0] == "/workspace/repo debug south" and "[This is a new shell" in first.text
    assert second.text == "again"


def test_result_gives_the_limit_of_memory_and_of_the_workspace(create_environment, sized_storage_class):
    env = create_environment(
        podTemplate={"resources": {"limits": {"memory": "96Mi"}}},
        workspace={"storageClassName": sized_storage_class, "size": "32Mi"},
    )

    out_of_memory, out_of_space = env.session().run_turn(
        bash("python -c 'b\"x\" * (1 << 30)'"), bash("cat /dev/zero >large"), timeout=TURN_TIMEOUT
    )

    assert out_of_memory.is_error and "96 MiB" in out_of_memory.text
    # The file system's own metadata takes a part of the 32 MiB.
    usable_size = re.search(r"/workspace has .+? free of ([\d.]+) MiB", out_of_space.text)
    assert out_of_space.is_error and 24 < float(usable_size[1]) <= 32
