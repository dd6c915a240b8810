"""Runs the official SDK's worker, with the flags and variables that it shares with sandbox-runner."""

import argparse
import asyncio
import contextlib
import json
import logging
import os
import signal
from pathlib import Path
from typing import Any

from anthropic import AsyncAnthropic
from anthropic.lib.environments import EnvironmentWorker
from anthropic.lib.tools import ToolError, beta_async_tool
from anthropic.lib.tools.agent_toolset import beta_agent_toolset_20260401


def parse_duration(duration: str) -> float:
    """Converts a duration such as `500ms` or `2s` to seconds."""
    return float(duration[:-2]) / 1000 if duration.endswith("ms") else float(duration.removesuffix("s"))


def build_executable_tool(name: str, command: list[str]) -> Any:
    """Builds a custom tool that, like sandbox-runner's, writes its input to stdin and returns stdout."""

    async def run_tool(**input: object) -> str:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
        output, _ = await process.communicate(json.dumps(input).encode())
        if process.returncode:
            raise ToolError(output.decode())
        return output.decode()

    return beta_async_tool(run_tool, name=name, description=name, input_schema={"type": "object"})


async def run_worker(options: argparse.Namespace) -> None:
    declarations = json.loads(options.tools_file.read_text())["tools"] if options.tools_file else []
    custom_tools = [build_executable_tool(tool["name"], tool["command"]) for tool in declarations]
    worker = EnvironmentWorker(
        AsyncAnthropic(base_url=os.environ["ANTHROPIC_BASE_URL"], _strict_response_validation=options.strict),
        environment_id=os.environ["ANTHROPIC_ENVIRONMENT_ID"],
        environment_key=os.environ.get("ANTHROPIC_ENVIRONMENT_KEY"),
        tools=lambda context: [*beta_agent_toolset_20260401(context), *custom_tools],
        workdir=options.workdir,
        max_idle=options.max_idle or None,
        max_concurrent_calls=options.max_concurrent_calls,
        memory_sync_interval=options.memory_sync_interval,
        memory_sync_deletions=options.memory_sync_deletions,
    )
    task = asyncio.create_task(worker.run() if options.mode == "poll" else worker.handle_item())
    # The SDK installs no signal handlers. Its documentation tells a program to cancel the task.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["poll", "run"])
    parser.add_argument("--workdir", required=True)
    parser.add_argument("--max-idle", type=parse_duration, default=60)
    parser.add_argument("--memory-sync-interval", type=parse_duration, default=15)
    parser.add_argument("--memory-sync-deletions", default="enabled")
    parser.add_argument("--tools-file", type=Path, help="JSON; executables only")
    parser.add_argument("--max-concurrent-calls", type=int, default=1)
    parser.add_argument("--strict", action="store_true", help="fail on a response that does not match the SDK's types")
    logging.basicConfig(level=logging.WARNING)
    asyncio.run(run_worker(parser.parse_args()))


if __name__ == "__main__":
    main()
