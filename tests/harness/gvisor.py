"""Runs a Pod's containers in one gVisor sandbox, in place of the kubelet and of containerd's runsc shim.

The sandbox uses the caller's network, and the images that `tests/cluster/cluster gvisor` exported.
"""

import json
import secrets
import subprocess
from pathlib import Path
from typing import Self

from harness.cluster_api import JsonObject, get_by_name, wait_until
from harness.cluster_install import get_state_directory

PAUSE_CONTAINER = "pause"
IMAGE_NAMES = {"runner": "sandbox-operator", "sandbox": "sandbox-operator-sandbox"}
IMAGE_VARIABLES = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
HINT_PREFIX = "dev.gvisor.spec.mount."
BYTES_BY_SUFFIX = {"Mi": 1 << 20, "Gi": 1 << 30}


class GvisorPod:
    """`pod` is a Pod that the operator built. `variables` override its containers' environment variables."""

    def __init__(self, pod: JsonObject, directory: Path, variables: dict[str, str]) -> None:
        self._pod, self._directory, self._variables = pod, directory, variables
        self._tools_directory = get_state_directory() / "gvisor"
        if not (self._tools_directory / "runsc").exists():
            raise RuntimeError(f"{self._tools_directory} has no runsc: run `make cluster-gvisor`")
        self._container_ids: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        for log_path in sorted(self._directory.glob("*.log")):
            print(f"--- {log_path.name}\n{log_path.read_text(errors='replace')}")

    def get_volume_directory(self, name: str, sub_path: str = "") -> Path:
        path = self._directory / "volumes" / name / sub_path
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(0o777)
        return path

    def start(self) -> None:
        self._run_container(PAUSE_CONTAINER, self._build_pause_spec())
        for container in self._pod["spec"]["containers"]:
            self.start_container(container["name"])

    def stop(self) -> None:
        """Deletes the sandbox. The volumes stay, except those that gVisor's kernel provides."""
        for name in reversed([*self._container_ids]):
            self._delete_container(name)

    def start_container(self, name: str) -> None:
        """Starts the container, or replaces it if it has exited."""
        if name in self._container_ids:
            self._delete_container(name)
        self._run_container(name, self._build_container_spec(get_by_name(self._pod["spec"]["containers"], name)))

    def wait_exit(self, name: str) -> None:
        wait_until(lambda: not self.is_running(name), f"container {name} to exit")

    def is_running(self, name: str) -> bool:
        state = subprocess.run(self._build_command("state", self._container_ids[name]), capture_output=True)
        return state.returncode == 0 and json.loads(state.stdout)["status"] == "running"

    def _build_command(self, *arguments: str) -> list[str]:
        flags = [f"--root={self._directory / 'runsc'}", "--network=host", "--overlay2=none"]
        return [str(self._tools_directory / "runsc"), *flags, *arguments]

    def _delete_container(self, name: str) -> None:
        subprocess.run(self._build_command("delete", "--force", self._container_ids.pop(name)), check=False)

    def _run_container(self, name: str, spec: JsonObject) -> None:
        container_id = self._container_ids[name] = f"{name}-{secrets.token_hex(4)}"
        bundle = self._directory / container_id
        bundle.mkdir()
        (bundle / "config.json").write_text(json.dumps(spec))
        # The container inherits these descriptors, so a pipe would never reach its end.
        with (self._directory / f"{container_id}.log").open("w") as log:
            command = self._build_command("run", "--detach", f"--bundle={bundle}", container_id)
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True)

    def _build_base_spec(self, image_name: str, arguments: list[str], annotations: dict[str, str]) -> JsonObject:
        context = self._pod["spec"]["securityContext"]
        user = {"uid": context["runAsUser"], "gid": context["runAsGroup"]}
        return {
            "ociVersion": "1.0.2",
            "root": {"path": str(self._tools_directory / image_name), "readonly": True},
            "process": {"args": arguments, "cwd": "/", "user": user, "noNewPrivileges": True},
            "annotations": annotations,
            "linux": {"namespaces": [{"type": kind} for kind in ("pid", "mount", "ipc", "uts")]},
        }

    def _list_hinted_volumes(self) -> set[str]:
        keys = self._pod["metadata"]["annotations"]
        return {key.removeprefix(HINT_PREFIX).partition(".")[0] for key in keys if key.startswith(HINT_PREFIX)}

    def _build_pause_spec(self) -> JsonObject:
        # The shim completes each mount hint with the volume's directory.
        sources = {
            f"{HINT_PREFIX}{name}.source": str(self.get_volume_directory(name)) for name in self._list_hinted_volumes()
        }
        annotations = {**self._pod["metadata"]["annotations"], **sources, "io.kubernetes.cri.container-type": "sandbox"}
        spec = self._build_base_spec(IMAGE_NAMES["sandbox"], ["/bin/sleep", "infinity"], annotations)
        # The whole sandbox runs in the Pod's cgroup. A relative path makes that a child of this process's cgroup.
        limits = [container["resources"]["limits"]["memory"] for container in self._pod["spec"]["containers"]]
        limit_bytes = sum(int(limit[:-2]) * BYTES_BY_SUFFIX[limit[-2:]] for limit in limits)
        spec["linux"]["cgroupsPath"] = f"gvisor-pod-{secrets.token_hex(4)}"
        spec["linux"]["resources"] = {"memory": {"limit": limit_bytes}}
        return spec

    def _build_container_spec(self, container: JsonObject) -> JsonObject:
        annotations = {
            "io.kubernetes.cri.container-type": "container",
            "io.kubernetes.cri.sandbox-id": self._container_ids[PAUSE_CONTAINER],
        }
        arguments = [unescape_references(item) for item in container["command"] + container.get("args", [])]
        spec = self._build_base_spec(IMAGE_NAMES[container["name"]], arguments, annotations)
        # The only variable with `valueFrom` is the CPU limit.
        variables = {
            item["name"]: "1" if "valueFrom" in item else unescape_references(item.get("value", ""))
            for item in container["env"]
        }
        variables |= {name: value for name, value in self._variables.items() if name in variables}
        spec["process"]["env"] = [f"{name}={value}" for name, value in (IMAGE_VARIABLES | variables).items()]
        spec["process"]["cwd"] = container.get("workingDir", "/")
        termination_log = self._directory / f"{container['name']}-termination.log"
        termination_log.write_text("")
        termination_log.chmod(0o666)
        spec["mounts"] = [
            *map(self._build_mount, container["volumeMounts"]),
            {
                "type": "bind",
                "source": str(termination_log),
                "destination": "/dev/termination-log",
                "options": ["bind"],
            },
        ]
        return spec

    def _build_mount(self, mount: JsonObject) -> JsonObject:
        source = self.get_volume_directory(mount["name"], mount.get("subPath", ""))
        access = "ro" if mount.get("readOnly") else "rw"
        is_hinted = mount["name"] in self._list_hinted_volumes()
        kind, options = ("tmpfs", [access]) if is_hinted else ("bind", ["rbind", access])
        return {"type": kind, "source": str(source), "destination": mount["mountPath"], "options": options}


def unescape_references(text: str) -> str:
    """Does to a command or a variable's value what the kubelet does, if it references no variable."""
    return text.replace("$$", "$")
