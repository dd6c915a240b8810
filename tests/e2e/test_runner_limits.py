"""In a Pod with the default limits, no full volume, large store, large result or failing MCP server stops a session."""

import pytest

from harness import faults, wait_until
from harness.media import build_pdf_command
from harness.script import bash, custom_call, parallel, read, write
from harness.turns import TURN_TIMEOUT, remove_shell_note, run_command


def wait_problems(env, session):
    """Waits until the session sleeps, and returns the message of each of its problems by reason."""
    problems = env.wait_sleeping(session)["status"].get("problems", [])
    return {problem["reason"]: problem["message"] for problem in problems}


@pytest.mark.parametrize(
    "fill_command",
    ["cat /dev/zero >large; sync; cat /dev/zero >>large", "mkdir large; touch large/{1..2048} 2>&1 | tail --lines=1"],
    ids=["blocks", "inodes"],
)
def test_full_volume_disables_only_the_memory_store(sim, create_environment, sized_storage_class, fill_command):
    env = create_environment(maxIdle="1s", workspace={"storageClassName": sized_storage_class, "size": "32Mi"})
    store = sim.store({"/a.md": "stored"})
    session = env.session(memory=[store.mount()])
    assert "No space left on device" in session.run_turn(bash(fill_command), timeout=TURN_TIMEOUT)[0].text
    env.wait_sleeping(session)
    # These need more blocks and inodes than the end of the run has freed.
    store.set_memories({f"/new-{index}.md": "x" * 100_000 for index in range(20)})

    steps = [bash("echo served"), write("/mnt/memory/notes/b.md", "refused")]
    served, refused = session.run_turn(*steps, timeout=TURN_TIMEOUT)
    assert not served.is_error and served.text.startswith("served") and "No space left on device" in served.text
    assert refused.is_error and "cannot be mounted" in refused.text
    assert "No space left on device" in wait_problems(env, session)["MemoryUnavailable"]

    # A result waits at most 5 s for the mount, so the second command allows for a loaded node.
    steps = [bash("rm -r large"), bash("true"), write("/mnt/memory/notes/b.md", "saved")]
    calls = session.run_turn(*steps, timeout=TURN_TIMEOUT)
    assert not any(call.is_error for call in calls) and any("now mounted" in call.text for call in calls)
    memories = store.memories()
    assert (len(memories), memories["/a.md"], memories["/b.md"]) == (22, "stored", "saved")
    assert wait_problems(env, session) == {}


def test_second_pod_reads_no_unchanged_memory_and_keeps_an_unseen_edit(sim, create_environment, sized_storage_class):
    env = create_environment(maxIdle="1s", workspace={"storageClassName": sized_storage_class, "size": "512Mi"})
    # The large memories fill each store's first page, so the runner holds eight pages of the maximum size at once.
    memories = {f"/{index:04}.md": "x" * (100_000 if index < 20 else 100) for index in range(2000)}
    stores = [sim.store(memories, name=f"store-{index}") for index in range(8)]
    session = env.session(memory=[store.mount() for store in stores])
    assert run_command(session, "find /mnt/memory -name '*.md' | wc --lines") == str(8 * 2000)
    env.wait_sleeping(session)
    stores[0].set_memories({"/1999.md": "theirs"})

    # A file's first read updates its access time. The command's own read shows that it does.
    list_read_files = "find /mnt/memory -name '*.md' -printf '%A@ %C@ %p\\n' | awk '$1 > $2 { print $3 }'"
    listing, stale_write = session.run_turn(
        bash(f"cat /mnt/memory/store-7/0000.md >/dev/null; {list_read_files}"),
        write("/mnt/memory/store-0/1999.md", "mine"),
        timeout=TURN_TIMEOUT,
    )

    assert remove_shell_note(listing.text).split() == ["/mnt/memory/store-7/0000.md"]
    assert stale_write.is_error and "1999.conflict-" in stale_write.text
    assert wait_problems(env, session) == {}
    memories = stores[0].memories()
    assert [memories[path] for path in sorted(memories)[1999:]] == ["mine", "theirs"]


def test_failing_mcp_server_is_a_problem_of_the_session(create_environment):
    server = {"name": "broken", "command": ["sh", "-c", "echo no module >&2; exit 1"]}
    env = create_environment(maxIdle="1s", customTools={"mcpServers": [server]})
    session = env.session(custom_tools=["greet"])

    greeting, shell = session.run_turn(custom_call("greet"), bash("echo hi"), timeout=180)

    assert greeting.is_error and "no module" in greeting.text
    assert (shell.text, shell.is_error) == ("hi", False)
    problems = wait_problems(env, session)
    assert problems.keys() == {"McpServerUnavailable"} and "no module" in problems["McpServerUnavailable"]


# Parsing these results stalls the simulator for seconds at a time.
@pytest.mark.exclusive
def test_large_results_are_delivered_while_posts_are_rate_limited(create_environment):
    session = create_environment(maxIdle="1s").session()
    session.fault(faults.status(429, retry_after=1), "send", skip=1, count=8)

    session.send(bash(build_pdf_command("large.pdf", 20_000_000)), parallel(*[read("large.pdf")] * 12))
    wait_until(lambda: session.get_snapshot().turns[0].ended_at, "the turn to end", timeout=400, interval=1)

    # A runner that replaced a killed one would have answered the open calls with errors.
    assert [call.is_error for call in session.get_snapshot().calls] == [False] * 13
