"""A minimal Kubernetes client.

It sends requests through one `kubectl proxy`, because each kubectl process costs about 100 ms of CPU time.
"""

import builtins
import http.client
import json
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from socket import SHUT_RDWR
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

import harness

JsonObject = dict[str, Any]
T = TypeVar("T")

# In seconds. It is long because a loaded machine starts Pods slowly. Only a failing test reaches it.
CLUSTER_TIMEOUT = 120.0
# The API server closes a connection that has been idle for 90 s.
MAX_CONNECTION_IDLE_SECONDS = 60

DISCOVERY_MEDIA_TYPE = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"


class ApiError(Exception):
    """An error response from the API server. Its text is the response's `message`."""

    def __init__(self, status: int, body: str) -> None:
        super().__init__(json.loads(body).get("message", body) if body.startswith("{") else body)
        self.status = status


class ApiResource(NamedTuple):
    prefix: str
    plural: str
    namespaced: bool


def wait_until(
    condition: Callable[[], T | None], description: str, timeout: float = CLUSTER_TIMEOUT, interval: float = 0.2
) -> T:
    """`harness.wait_until` with a longer default timeout, and a longer interval to limit load on the API server."""
    return harness.wait_until(condition, description, timeout, interval)


def get_field(value: Any, path: str) -> Any:
    """Returns the value at a dotted `path` such as `status.phase`, or None if it is absent."""
    for key in path.split("."):
        value = (value or {}).get(key)
    return value


def get_by_name(items: list[JsonObject], name: str) -> JsonObject:
    """Returns the only item called `name` in a list of containers, volumes or variables."""
    [item] = [item for item in items if item["name"] == name]
    return item


def get_condition(resource: JsonObject, condition_type: str) -> JsonObject:
    """Returns the status condition of `condition_type`, or an empty dictionary."""
    return next(
        (
            condition
            for condition in get_field(resource, "status.conditions") or []
            if condition["type"] == condition_type
        ),
        {},
    )


def run_program(*command: str, stdin: str = "") -> str:
    """Runs a program such as kubectl or helm and returns its stdout. Raises `RuntimeError` if it fails."""
    completed = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if completed.returncode:
        raise RuntimeError(
            f"{' '.join(command)} exited with {completed.returncode}:\n{completed.stdout}{completed.stderr}"
        )
    return completed.stdout


class KubectlProxy:
    """A `kubectl proxy` on loopback, with a connection for each thread."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(["kubectl", "proxy", "--port=0"], stdout=subprocess.PIPE, text=True)
        assert self._process.stdout
        self._address = self._process.stdout.readline().split()[-1]
        self._local = threading.local()
        self._resources: dict[str, ApiResource] = {}

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(self._address, timeout=CLUSTER_TIMEOUT)

    def request(self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> str:
        # The connection is cached again only after a complete exchange, so an interrupted one is never reused.
        connection, idle_since = vars(self._local).pop("connection", (None, 0))
        if connection is None or time.monotonic() - idle_since > MAX_CONNECTION_IDLE_SECONDS:
            connection = self.connect()
        payload = None if body is None else json.dumps(body)
        connection.request(method, path, payload, {"Content-Type": "application/json", **(headers or {})})
        response = connection.getresponse()
        text: str = response.read().decode(errors="replace")
        self._local.connection = (connection, time.monotonic())
        if response.status >= 400:
            raise ApiError(response.status, text)
        return text

    def get_api_resource(self, kind: str) -> ApiResource:
        return self._resources.get(kind) or wait_until(
            lambda: self._discover_resources().get(kind), f"API discovery to list {kind}", 30
        )

    def _discover_resources(self) -> dict[str, ApiResource]:
        for root in ("/api", "/apis"):
            for group in json.loads(self.request("GET", root, headers={"Accept": DISCOVERY_MEDIA_TYPE}))["items"]:
                preferred = group["versions"][0]
                prefix = "/".join(filter(None, [root, get_field(group, "metadata.name"), preferred["version"]]))
                for entry in preferred.get("resources", []):
                    resource = ApiResource(prefix, entry["resource"], entry["scope"] == "Namespaced")
                    self._resources.setdefault(entry["responseKind"]["kind"], resource)
        return self._resources


class KubeClient:
    """A client for one namespace, or for all if `namespace` is None: `kube.get("Pod", name)`."""

    def __init__(self, proxy: KubectlProxy, namespace: str | None = None) -> None:
        self.proxy = proxy
        self.namespace = namespace

    def in_namespace(self, namespace: str) -> "KubeClient":
        return KubeClient(self.proxy, namespace)

    def build_path(self, kind: str, name: str = "", **query: object) -> str:
        """Returns a request path with its query string. `name` may include a subresource: `my-pod/status`."""
        resource = self.proxy.get_api_resource(kind)
        scope = f"namespaces/{self.namespace}" if resource.namespaced and self.namespace else ""
        parameters = urlencode({key: value for key, value in query.items() if value})
        return "/".join(filter(None, [resource.prefix, scope, resource.plural, name])) + f"?{parameters}"

    def _request_json(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> JsonObject:
        result: JsonObject = json.loads(self.proxy.request(method, path, body, headers))
        return result

    def get(self, kind: str, name: str) -> JsonObject:
        return self._request_json("GET", self.build_path(kind, name))

    def find(self, kind: str, name: str) -> JsonObject | None:
        try:
            return self.get(kind, name)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def list(self, kind: str, labels: str = "", fields: str = "") -> builtins.list[JsonObject]:
        return [*self._request_json("GET", self.build_path(kind, labelSelector=labels, fieldSelector=fields))["items"]]

    def get_table(self, kind: str) -> builtins.list[JsonObject]:
        """Returns the table that `kubectl get` prints, as one dictionary for each row."""
        table = self._request_json(
            "GET", self.build_path(kind), headers={"Accept": "application/json;as=Table;g=meta.k8s.io;v=v1"}
        )
        columns = [column["name"] for column in table["columnDefinitions"]]
        return [dict(zip(columns, row["cells"], strict=True)) for row in table["rows"]]

    def create(self, resource: JsonObject, subresource: str = "") -> JsonObject:
        """Creates `resource`, or posts it to a Pod's `subresource`, such as `my-pod/eviction`."""
        path = (
            self.build_path("Pod", subresource)
            if subresource
            else self.build_path(resource["kind"], fieldValidation="Strict")
        )
        return self._request_json("POST", path, resource)

    def apply(self, resource: JsonObject, dry_run: bool = False) -> JsonObject:
        """Performs a server-side apply that rejects unknown fields, as `kubectl apply` does."""
        options = {"fieldManager": "tests", "force": "true", "fieldValidation": "Strict", "dryRun": dry_run and "All"}
        path = self.build_path(resource["kind"], resource["metadata"]["name"], **options)
        return self._request_json("PATCH", path, resource, {"Content-Type": "application/apply-patch+yaml"})

    def patch(self, kind: str, name: str, change: JsonObject) -> JsonObject:
        """Applies `change` as a JSON merge patch, in which None removes a field."""
        path = self.build_path(kind, name, fieldValidation="Strict")
        return self._request_json("PATCH", path, change, {"Content-Type": "application/merge-patch+json"})

    def delete(self, kind: str, name: str, grace_period_seconds: int | None = None) -> None:
        """Requests deletion without waiting for it. A missing object is not an error."""
        try:
            self._request_json("DELETE", self.build_path(kind, name), {"gracePeriodSeconds": grace_period_seconds})
        except ApiError as error:
            if error.status != 404:
                raise

    def wait_object(
        self, kind: str, name: str, predicate: Callable[[JsonObject], object] = bool, timeout: float = CLUSTER_TIMEOUT
    ) -> JsonObject:
        """Waits until the object exists and satisfies `predicate`, and returns it."""

        def find_matching() -> JsonObject | None:
            resource = self.find(kind, name)
            return resource if resource and predicate(resource) else None

        try:
            return wait_until(find_matching, f"{kind} {name}", timeout)
        except TimeoutError as error:
            error.add_note(
                f"status of {kind} {name}: {json.dumps(get_field(self.find(kind, name), 'status'), indent=1)}"
            )
            raise

    def wait_deleted(self, kind: str, name: str, timeout: float = CLUSTER_TIMEOUT) -> None:
        wait_until(lambda: not self.find(kind, name), f"{kind} {name} to be deleted", timeout)

    def wait_rolled_out(self, deployment: str) -> None:
        """Waits until all of the Deployment's Pods are updated and ready, and its old Pods are deleted."""

        def is_rolled_out(resource: JsonObject) -> bool:
            status = resource["status"]
            selector = ",".join(f"{key}={value}" for key, value in resource["spec"]["selector"]["matchLabels"].items())
            counts = {status.get("updatedReplicas", 0), status.get("readyReplicas", 0), len(self.list("Pod", selector))}
            is_current = status.get("observedGeneration") == resource["metadata"]["generation"]
            return is_current and counts == {resource["spec"]["replicas"]}

        self.wait_object("Deployment", deployment, is_rolled_out)

    @contextmanager
    def watch(self, kind: str, labels: str = "") -> Iterator[builtins.list[JsonObject]]:
        """Yields a list to which each watch event (`type` and `object`) is appended, so no transient state is missed.

        The list starts with the existing objects. Exiting the block fails if the watch ended early.
        """
        listing = self._request_json("GET", self.build_path(kind, labelSelector=labels))
        changes: builtins.list[JsonObject] = [{"type": "ADDED", "object": item} for item in listing["items"]]
        version = listing["metadata"]["resourceVersion"]
        connection = self.proxy.connect()
        connection.request("GET", self.build_path(kind, labelSelector=labels, watch="true", resourceVersion=version))
        socket = connection.sock
        response = connection.getresponse()
        socket.settimeout(None)

        def record_changes() -> None:
            with suppress(http.client.IncompleteRead, ConnectionError):
                for line in response:
                    changes.append(json.loads(line))

        recorder = threading.Thread(target=record_changes, daemon=True)
        recorder.start()
        try:
            yield changes
            assert recorder.is_alive(), f"the watch of {kind} ended early"
        finally:
            socket.shutdown(SHUT_RDWR)
            recorder.join()
            connection.close()

    def get_logs(self, pod: str, container: str = "", previous: bool = False, tail: int = 0) -> str:
        query = {"container": container, "previous": previous, "tailLines": tail}
        return self.proxy.request("GET", self.build_path("Pod", f"{pod}/log", **query))

    def http_get(self, pod: str, port: int, path: str) -> str:
        """Sends a GET to a Pod's `port` through the API server's proxy."""
        return self.proxy.request("GET", self.build_path("Pod", f"{pod}:{port}/proxy{path}"))

    def run_kubectl(self, *arguments: str, stdin: str = "") -> str:
        """Runs kubectl, for operations that this client lacks, such as exec and drain."""
        return run_program(
            "kubectl", *([f"--namespace={self.namespace}"] if self.namespace else []), *arguments, stdin=stdin
        )
