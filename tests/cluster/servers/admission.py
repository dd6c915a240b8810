"""An admission webhook server for a test Pod. It uses the certificate and key in TLS_PEM.

It denies an object called PROBE_NAME, which shows a client that the webhook is in effect. For any other, the request's
path selects the fault:

- /delay/SECONDS allows the request after SECONDS.
- /mount/NAME adds a volume of the ConfigMap NAME to a Pod, which then cannot start until that ConfigMap exists.
- /openshift/ID gives a Pod the user and fsGroup ID, and denies one that asks for another, as `restricted-v2` does.
- /autopilot/RESOURCES lowers the limits on the dot-separated RESOURCES to the requests.
"""

import base64
import json
import os
import ssl
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit


def mount_config_map(name: str) -> dict[str, Any]:
    # The kubelet ignores a volume that no container mounts.
    patch: list[dict[str, Any]] = [
        {"op": "add", "path": "/spec/volumes/-", "value": {"name": name, "configMap": {"name": name}}},
        {"op": "add", "path": "/spec/containers/0/volumeMounts/-", "value": {"name": name, "mountPath": f"/{name}"}},
    ]
    return build_patch_response(patch)


def assign_user(pod: dict[str, Any], user_id: int) -> dict[str, Any]:
    context = pod["spec"].get("securityContext", {})
    for field in ("runAsUser", "fsGroup"):
        if context.get(field, user_id) != user_id:
            cause = f"provider restricted-v2: .spec.securityContext.{field}: Invalid value: {context[field]}"
            message = f"unable to validate against any security context constraint: [{cause}]"
            return {"allowed": False, "status": {"code": 403, "reason": "Forbidden", "message": message}}
    value = {**context, "runAsUser": user_id, "fsGroup": user_id}
    return build_patch_response([{"op": "add", "path": "/spec/securityContext", "value": value}])


def lower_limits(pod: dict[str, Any], resources: list[str]) -> dict[str, Any]:
    patch = [
        {"op": "add", "path": f"/spec/{group}/{index}/resources/limits/{name}", "value": request}
        for group in ("initContainers", "containers")
        for index, container in enumerate(pod["spec"].get(group, []))
        for name, request in container.get("resources", {}).get("requests", {}).items()
        if name in resources
    ]
    return build_patch_response(patch)


def build_patch_response(patch: list[dict[str, Any]]) -> dict[str, Any]:
    return {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}


def review_request(request: dict[str, Any], fault: str, argument: str) -> dict[str, Any]:
    if request.get("name") == os.environ["PROBE_NAME"]:
        return {"allowed": False, "status": {"message": "the webhook is in effect"}}
    match fault:
        case "delay":
            time.sleep(float(argument))
            return {"allowed": True}
        case "mount":
            return mount_config_map(argument)
        case "openshift":
            return assign_user(request["object"], int(argument))
        case "autopilot":
            return lower_limits(request["object"], argument.split("."))
    raise ValueError(f"unknown fault {fault!r}")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["request"]
        _, fault, argument = urlsplit(self.path).path.split("/")
        response = review_request(request, fault, argument)
        response["uid"] = request["uid"]
        body = json.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


class Server(ThreadingHTTPServer):
    # The API server opens one connection for each concurrent request.
    request_queue_size = 128


Path("/dev/shm/tls.pem").write_text(os.environ["TLS_PEM"])
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("/dev/shm/tls.pem")
server = Server(("", int(os.environ["PORT"])), Handler)
server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
server.serve_forever()
