"""One session that uses subagent threads, confirmations, an MCP sidecar and a memory with a write conflict."""

import hmac
import secrets
from pathlib import Path

from harness.cluster_install import RESTRICTED_CONTAINER, SANDBOX_IMAGE
from harness.script import bash, custom_call, read, threads, with_confirmation

PLAN_PATH = "/mnt/memory/notes/plan.md"


def build_signing_sidecar_spec(namespace, key):
    """Returns the spec of an MCP sidecar that is the only container with `key`, as a variable and as a file."""
    namespace.apply_secret("signer", {"SIGNING_KEY": key})
    sidecar = {
        "name": "signer",
        "image": SANDBOX_IMAGE,
        "command": ["python3", "-c", Path(__file__).with_name("mcp_sidecar.py").read_text()],
        "envFrom": [{"secretRef": {"name": "signer"}}],
        "volumeMounts": [{"name": "signer", "mountPath": "/run/signer"}],
        "securityContext": RESTRICTED_CONTAINER,
    }
    return {
        "podTemplate": {"sidecars": [sidecar], "volumes": [{"name": "signer", "secret": {"secretName": "signer"}}]},
        "customTools": {"mcpServers": [{"name": "signer", "url": "http://127.0.0.1:8000/mcp"}]},
    }


def test_threads_confirmations_mcp_tool_and_memory_conflict(sim, namespace, create_environment):
    key = f"dummy-{secrets.token_hex(8)}"
    env = create_environment(maxIdle="1s", memory={"syncInterval": "1h"}, **build_signing_sidecar_spec(namespace, key))
    subagent = sim.create_agent(skills=[sim.skill("subagent-skill", {"SKILL.md": "for the subagent"})])
    store = sim.store({"/plan.md": "first draft"})
    session = env.session(agent=sim.create_agent(subagents=[subagent], custom_tools=["sign"]), memory=[store.mount()])
    # Searches by pattern, so that the command line does not contain the credential.
    search_command = (
        "grep -rlasE 'dummy-[0-9a-f]{16}' /proc/[0-9]*/environ /proc/[0-9]*/root/run /etc /sandbox /tmp ~ ."
    )
    turn = session.send(
        with_confirmation(bash("touch denied")),
        with_confirmation(bash(f"ls denied 2>/dev/null; cat {PLAN_PATH}")),
        custom_call("sign", text="release 1.0"),
        bash(f"echo dummy-{'0' * 16} >/tmp/decoy; {search_command}; true"),
        # Each thread waits for the other, so they must run concurrently. Each has its own shell.
        threads(
            left=[bash("side=left; touch left; until test -e right; do sleep 0.1; done"), bash("echo $side")],
            right=[
                bash("side=right; touch right; until test -e left; do sleep 0.1; done"),
                read("skills/subagent-skill/SKILL.md"),
            ],
        ),
        bash(f"echo -n 'from the agent' >{PLAN_PATH}; until test -e go; do sleep 0.1; done"),
        bash("true"),
    )
    session.confirm_call(turn.wait_call(0), allow=False)
    session.confirm_call(turn.wait_call(1))
    turn.wait_call(8, timeout=120)
    pod = env.wait_pod(session)["metadata"]["name"]
    # Another client changes the memory before the agent's change is uploaded.
    store.set_memories({"/plan.md": "from elsewhere"})
    namespace.run_kubectl("exec", pod, "--container=sandbox", "--", "touch", "/workspace/go")

    calls = turn.wait()
    env.wait_sleeping(session)

    denied, allowed, signed, searched = calls[:4]
    assert (denied.answered_by, denied.results_received) == ("server", 0)
    assert [(call.is_error, call.results_received) for call in calls[1:]] == [(False, 1)] * 9
    assert allowed.text == "first draft"
    assert signed.text == hmac.digest(key.encode(), b"release 1.0", "sha256").hex()
    assert searched.text == "/tmp/decoy"
    assert {call.thread: call.text for call in calls[4:8]} == {"left": "left", "right": "for the subagent"}
    assert sorted(store.memories().values()) == ["from elsewhere", "from the agent"]
    assert any("plan.md" in call.text for call in calls[8:]), "no tool result reports the conflict in plan.md"
