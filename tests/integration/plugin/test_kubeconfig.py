"""The plugin with kubeconfigs that need a SOCKS proxy or an OIDC refresh. Every server is a fake on loopback."""

import base64
import json
import os
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import find_binary
from harness.cluster_servers import create_certificates


def build_token(expiry):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": expiry}).encode()).decode().rstrip("=")
    return f"header.{claims}.signature"


EXPIRED_TOKEN, REFRESHED_TOKEN = build_token(1), build_token(2**32)


class JsonHandler(BaseHTTPRequestHandler):
    def send_json(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(payload := json.dumps(body).encode())))
        self.end_headers()
        self.wfile.write(payload)


class EmptyClusterHandler(JsonHandler):
    def do_GET(self):
        self.server.authorizations.add(self.headers.get("Authorization"))
        self.send_json({"apiVersion": "v1", "kind": "List", "metadata": {}, "items": []})


class SocksHandler(EmptyClusterHandler):
    """Completes a SOCKS5 handshake for a host name, and then answers as that host."""

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\x05\x00")
        self.rfile.read(self.rfile.read(5)[4] + 2)
        self.wfile.write(b"\x05\x00\x00\x01" + bytes(6))
        super().handle()


class IssuerHandler(JsonHandler):
    def do_GET(self):
        self.send_json({"token_endpoint": f"https://localhost:{self.server.server_port}/token"})

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_json({"id_token": REFRESHED_TOKEN})


@contextmanager
def start_server(handler, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.authorizations = set()
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()


def run_status(tmp_path, cluster, user, **extra_variables):
    kubeconfig = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    command = [find_binary("sandbox-operator"), "status", f"--kubeconfig={tmp_path / 'kubeconfig'}"]
    variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    subprocess.run(command, env=variables | extra_variables, check=True, timeout=60)


def test_plugin_connects_through_a_socks_proxy(tmp_path):
    with start_server(SocksHandler) as proxy:
        cluster = {"server": "http://cluster.invalid", "proxy-url": f"socks5://127.0.0.1:{proxy.server_port}"}
        run_status(tmp_path, cluster, {"token": "dummy"})
    assert proxy.authorizations == {"Bearer dummy"}


def test_plugin_refreshes_an_expired_oidc_token(tmp_path):
    for name, pem in zip(("ca.pem", "tls.pem"), create_certificates("localhost"), strict=True):
        (tmp_path / name).write_text(pem)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "tls.pem")
    with start_server(IssuerHandler, tls) as issuer, start_server(EmptyClusterHandler) as api:
        config = {
            "idp-issuer-url": f"https://localhost:{issuer.server_port}",
            "id-token": EXPIRED_TOKEN,
            **dict.fromkeys(("client-id", "client-secret", "refresh-token"), "dummy"),
        }
        cluster = {"server": f"http://127.0.0.1:{api.server_port}"}
        user = {"auth-provider": {"name": "oidc", "config": config}}
        run_status(tmp_path, cluster, user, SSL_CERT_FILE=str(tmp_path / "ca.pem"))
    assert api.authorizations == {f"Bearer {REFRESHED_TOKEN}"}
