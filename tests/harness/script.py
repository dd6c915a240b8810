"""Builders for the steps of a scripted turn.

Most are named after the tool or the script key that they produce. docs/simulator.md lists the keys.
"""

from typing import Any

Step = dict[str, Any]


def call(
    name: str,
    input: dict[str, Any] | None = None,
    *,
    custom: bool = False,
    permission: str | None = None,
    server_answers_after: float | None = None,
) -> Step:
    """A tool call that the agent waits for.

    `permission` is "allow", "ask", "deny", "none" to omit the field, or any other value to send verbatim.
    """
    return {
        "call": {
            "name": name,
            "input": input or {},
            "custom": custom,
            "permission": permission,
            "server_answers_after": server_answers_after,
        }
    }


def bash(command: str, **input: Any) -> Step:
    return call("bash", {"command": command, **input})


def build_file_wait_command(name: str) -> str:
    """Returns a shell command that blocks until the file `name` exists."""
    return f"until [ -e {name} ]; do sleep 0.02; done"


def read(path: object, **input: Any) -> Step:
    return call("read", {"file_path": str(path), **input})


def write(path: object, content: str) -> Step:
    return call("write", {"file_path": str(path), "content": content})


def edit(path: object, old: str, new: str, **input: Any) -> Step:
    return call("edit", {"file_path": str(path), "old_string": old, "new_string": new, **input})


def glob(pattern: str, **input: Any) -> Step:
    return call("glob", {"pattern": pattern, **input})


def grep(pattern: str, **input: Any) -> Step:
    return call("grep", {"pattern": pattern, **input})


def custom_call(name: str, **input: Any) -> Step:
    return call(name, input, custom=True)


def with_confirmation(step: Step) -> Step:
    """Makes the call `step` wait for the user's confirmation."""
    return {"call": {**step["call"], "permission": "ask"}}


def parallel(*calls: Step) -> Step:
    """Makes all `calls` concurrently."""
    return {"parallel": [step["call"] for step in calls]}


def start(step: Step) -> Step:
    """Makes the call `step` without waiting for its result, as with async tools."""
    return {"start": step["call"]}


def pause(seconds: float) -> Step:
    """Keeps the session running for `seconds` with no open call."""
    return {"pause": seconds}


def say(text: str) -> Step:
    return {"say": text}


def threads(**scripts: list[Step]) -> Step:
    """Runs one subagent thread for each keyword argument, concurrently."""
    return {"threads": [{"name": name, "steps": steps} for name, steps in scripts.items()]}


def emit(event: dict[str, Any]) -> Step:
    """Emits `event` verbatim."""
    return {"emit": event}


def end(reason: str) -> Step:
    """Ends the thread. `reason` is end_turn, retries_exhausted, budget_reached, refusal or terminated."""
    return {"end": reason}
