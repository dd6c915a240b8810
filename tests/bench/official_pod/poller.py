"""Runs the official SDK's poller, and creates a PVC and a Pod with the official worker for each work item."""

import asyncio
import os
import secrets
import signal
import sys
from contextlib import closing, suppress

from anthropic import AsyncAnthropic

from bench.images import OFFICIAL_WORKER_IMAGE
from bench.manifests import build_pod, build_pvc
from harness.cluster_api import KubeClient, KubectlProxy
from harness.cluster_install import SIMULATOR_URL


async def launch_workers(kube: KubeClient) -> None:
    environment_id, key = os.environ["ANTHROPIC_ENVIRONMENT_ID"], os.environ["ANTHROPIC_ENVIRONMENT_KEY"]
    work_api = AsyncAnthropic(base_url=os.environ["ANTHROPIC_BASE_URL"]).beta.environments.work
    async for work_item in work_api.poller(environment_id=environment_id, environment_key=key, auto_stop=False):
        name = f"official-{secrets.token_hex(4)}"
        variables = {
            "ANTHROPIC_BASE_URL": SIMULATOR_URL,
            "ANTHROPIC_ENVIRONMENT_ID": environment_id,
            "ANTHROPIC_WORK_ID": work_item.id,
            "ANTHROPIC_SESSION_ID": work_item.data.id,
            "ANTHROPIC_WORK_SECRET": work_item.secret or "",
        }
        command = ["python", "/opt/worker/official_worker.py", "run", "--workdir", "/workspace"]
        kube.create(build_pvc(name))
        kube.create(
            build_pod(name, command, {"persistentVolumeClaim": {"claimName": name}}, OFFICIAL_WORKER_IMAGE, variables)
        )


if __name__ == "__main__":
    # SIGTERM raises KeyboardInterrupt, so that the `with` block stops `kubectl proxy`.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), closing(KubectlProxy()) as proxy:
        proxy.get_api_resource("Pod")  # Keeps API discovery out of the first sample.
        asyncio.run(launch_workers(KubeClient(proxy, sys.argv[1])))
