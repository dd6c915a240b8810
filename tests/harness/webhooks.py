"""An environment's webhooks, which the simulator signs and delivers."""

import base64
import secrets
from typing import Any

from harness.simulator import Environment


def new_key() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


def register(environment: Environment, url: str, *keys: str, retry_seconds: float | None = None) -> None:
    """Sets the webhook endpoint, replacing any earlier one. Every delivery is signed with each of `keys`."""
    registration = {"url": url, "secrets": keys, "retry_seconds": retry_seconds}
    environment.api.request_json("POST", f"/_sim/environments/{environment.id}/webhook", registration)


def attempts(environment: Environment) -> list[dict[str, Any]]:
    """Returns each completed delivery attempt to the current endpoint: `id`, `type`, `session_id` and `status`."""
    return list(environment.api.request_json("GET", f"/_sim/environments/{environment.id}/webhook"))
