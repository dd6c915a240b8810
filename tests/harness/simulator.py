"""Starts or attaches to a simulator, and creates environments, agents, skills, stores and sessions in it."""

import base64
import json
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from harness import find_binary, wait_until
from harness.client import Client, Response, quote_path_segment
from harness.faults import RequestScope
from harness.records import WorkItem
from harness.resources import Mount, Skill, Store, build_zip_archive
from harness.session import Session


class Simulator(RequestScope):
    """A client of the simulator at `url`. `Simulator.start()` starts a new simulator process."""

    def __init__(self, url: str) -> None:
        super().__init__(Client(url))
        self.url = url

    @classmethod
    @contextmanager
    def start(cls, listen: str = "127.0.0.1:0") -> Iterator[Self]:
        command = [str(find_binary("agents-simulator")), "--listen", listen]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                if not (url := process.stdout.readline().strip()):
                    raise RuntimeError(f"the simulator did not start on {listen}")
                yield cls(url)
            finally:
                process.terminate()

    def create_environment(self, **switches: object) -> "Environment":
        body = {"name": "test", "config": {"type": "self_hosted"}}
        environment = Environment(self, self.api.request_json("POST", "/v1/environments", body)["id"])
        environment.set(**switches)
        return environment

    def create_agent(
        self,
        *,
        skills: Sequence[Skill] = (),
        custom_tools: Sequence[str] = (),
        subagents: Sequence[str] = (),
        always_ask: bool = False,
        **fields: object,
    ) -> str:
        """Creates an agent and returns its ID.

        `subagents` are agent IDs, and `fields` are added to the request body verbatim.
        """
        policy = {"type": "always_ask" if always_ask else "always_allow"}
        tools: list[object] = [
            {"type": "agent_toolset_20260401", "default_config": {"permission_policy": policy}},
            *(
                {"type": "custom", "name": name, "description": name, "input_schema": {"type": "object"}}
                for name in custom_tools
            ),
        ]
        body = {
            "name": "test",
            "model": "claude-opus-5-5",
            "tools": tools,
            "skills": [skill.to_reference() for skill in skills],
            "multiagent": {"type": "coordinator", "agents": subagents} if subagents else None,
        }
        return str(self.api.request_json("POST", "/v1/agents", {**body, **fields})["id"])

    def skill(self, name: str, files: Mapping[str, str | bytes] | bytes, *, version_of: Skill | None = None) -> Skill:
        """Creates a skill, or a new version of the skill `version_of`.

        A mapping of `files` is zipped under the directory `name`, as the service does. Bytes are served verbatim.
        """
        if not isinstance(files, bytes):
            files = build_zip_archive({f"{name}/{path}": content for path, content in files.items()})
        query = {"name": name, "skill_id": version_of and version_of.id}
        version = self.api.request_json("POST", "/_sim/skills", files, query=query)
        return Skill(version["skill_id"], version["id"])

    def store(self, memories: Mapping[str, str] | None = None, *, name: str = "notes") -> Store:
        store = Store(self.api, self.api.request_json("POST", "/v1/memory_stores", {"name": name})["id"])
        store.set_memories(memories or {})
        return store


class Environment(RequestScope):
    def __init__(self, simulator: Simulator, id: str) -> None:
        super().__init__(simulator.api, environment=id)
        self.simulator = simulator
        self.id = id
        self.work_path = f"/v1/environments/{id}/work"
        self._control_path = f"/_sim/environments/{id}"
        self.key = self.mint_key()

    def mint_key(self) -> str:
        return str(self.api.request_json("POST", f"{self._control_path}/keys")["key"])

    def revoke_key(self, key: str | None = None) -> None:
        self.api.request_json("POST", "/_sim/keys/revoke", {"key": key or self.key})

    def set(self, **switches: object) -> dict[str, Any]:
        """Updates `switches`, and returns the values of all switches."""
        return dict(self.api.request_json("POST", f"{self._control_path}/switches", switches))

    def session(
        self,
        *,
        agent: str | None = None,
        skills: Sequence[Skill] = (),
        custom_tools: Sequence[str] = (),
        memory: Sequence[Mount] = (),
        extra_resources: Sequence[Mapping[str, object]] = (),
        async_tools: bool = False,
        metadata: Mapping[str, str] | None = None,
        id: str | None = None,
        history_events: int = 0,
        history_output_bytes: int | None = None,
    ) -> Session:
        """Creates a session, which queues its work item.

        If `agent` is None, it also creates an agent with `skills` and `custom_tools`.
        """
        session = {
            "agent": agent or self.simulator.create_agent(skills=skills, custom_tools=custom_tools),
            "environment_id": self.id,
            "resources": [mount.to_resource() for mount in memory],
            "async_tools": {"type": "enabled" if async_tools else "disabled"},
            "metadata": dict(metadata or {}),
        }
        overrides = {
            "id": id,
            "mount_paths": {store: path for mount in memory for store, path in mount.mount_path_overrides.items()},
            "extra_resources": extra_resources,
            "history_events": history_events,
            "history_output_bytes": history_output_bytes,
        }
        created = self.api.request_json("POST", "/_sim/sessions", {"session": session, "overrides": overrides})
        return Session(self.api, created["id"])

    def inject_work(self, type: str | None = "healthcheck") -> str:
        """Queues a work item that belongs to no session, and returns its ID. A `type` of None is omitted."""
        return str(self.api.request_json("POST", f"{self._control_path}/work", {"type": type} if type else {})["id"])

    def list_work_items(self) -> dict[str, WorkItem]:
        """Returns every work item by ID, oldest first."""
        return {item["id"]: WorkItem.parse(item) for item in self.api.request_json("GET", f"{self._control_path}/work")}

    def get_stats(self) -> dict[str, Any]:
        return dict(self.api.request_json("GET", f"{self.work_path}/stats"))

    def create_client(self) -> Client:
        """Returns a client that authenticates with the environment key."""
        return Client(self.api.url, self.key)

    def poll_work(self, **query: object) -> "Claim | None":
        item = self.create_client().request_json("GET", f"{self.work_path}/poll", query=query)
        return Claim(self, item["id"], item["data"]["id"], item["secret"]) if item else None

    def claim(self) -> "Claim":
        """Polls and acknowledges the next work item, as a launcher does before it starts `sandbox-runner run`."""
        claim = wait_until(lambda: self.poll_work(block_ms=999), f"a work item in {self.id}")
        self.create_client().request_json("POST", f"{claim.path}/ack")
        return claim


@dataclass(frozen=True)
class Claim:
    """A delivered work item. Its requests use the environment key, like a launcher or a competing worker."""

    environment: Environment
    work_id: str
    session_id: str
    secret: str | None = field(repr=False)

    @property
    def path(self) -> str:
        return f"{self.environment.work_path}/{quote_path_segment(self.work_id)}"

    @property
    def token(self) -> str:
        assert self.secret, f"work item {self.work_id} has no secret"
        return str(json.loads(base64.urlsafe_b64decode(self.secret + "=="))["sessions_token"])

    def create_client(self) -> Client:
        """Returns a client that authenticates with the sessions token."""
        return Client(self.environment.api.url, self.token)

    def send_heartbeat(self, expected: str | None = None, **query: object) -> Response:
        """Sends a heartbeat. If `expected` is None, it takes the lease from the current holder."""
        query["expected_last_heartbeat"] = expected
        return self.environment.create_client().request("POST", f"{self.path}/heartbeat", query=query)

    def stop(self, *, force: bool = True) -> Response:
        return self.environment.create_client().request("POST", f"{self.path}/stop", {"force": force})
