"""A web server for a test Pod.

It serves a Git repository that requires GIT_TOKEN, a Python package index and /hello. If TLS_PEM is set it uses TLS,
and a second port is a TLS-terminating proxy for API_ADDRESS.
"""

import asyncio
import base64
import os
import ssl
import subprocess
import threading
import zipfile
from contextlib import closing, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CREATE_REPOSITORY_SCRIPT = """
git init -q -b main work && cd work
git config user.name test && git config user.email test@example.com
echo main >README && git add README && git commit -qm first
git checkout -qb next && echo next >README && git commit -qam second && git checkout -q main
git clone -q --bare . ../git/team/project
"""


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path.startswith("/team/"):
            self.do_POST()
        else:
            super().do_GET()

    def do_POST(self) -> None:
        credentials = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if credentials.partition(":")[2] != os.environ["GIT_TOKEN"]:
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="git"')
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        path, _, query = self.path.partition("?")
        variables = {
            "GIT_PROJECT_ROOT": "/tmp/git",
            "GIT_HTTP_EXPORT_ALL": "1",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        response = subprocess.run(
            ["git", "http-backend"], input=body, env=os.environ | variables, stdout=subprocess.PIPE
        )
        self.send_response(404 if response.stdout.startswith(b"Status: 404") else 200)
        # Without a Content-Length, Git's TLS library reports a body that ends with the connection as truncated.
        self.send_header("Content-Length", str(len(response.stdout.partition(b"\r\n\r\n")[2])))
        self.flush_headers()
        self.wfile.write(response.stdout)


async def copy_stream(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with suppress(OSError), closing(sink):
        while data := await source.read(65536):
            sink.write(data)
            await sink.drain()


async def run_api_proxy(tls: ssl.SSLContext) -> None:
    async def relay_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        from_api, to_api = await asyncio.open_connection(*os.environ["API_ADDRESS"].split(":"))
        await asyncio.gather(copy_stream(reader, to_api), copy_stream(from_api, writer))

    await (await asyncio.start_server(relay_connection, port=8444, ssl=tls)).serve_forever()


def create_site() -> None:
    subprocess.run(["sh", "-ec", CREATE_REPOSITORY_SCRIPT], check=True)
    Path("hello").write_text("hello")
    Path("simple/greeting").mkdir(parents=True)
    with zipfile.ZipFile("simple/greeting/greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "print('installed')")
        wheel.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.0.dist-info/RECORD", "")


os.chdir("/tmp")
create_site()
server = ThreadingHTTPServer(("", 8443), Handler)
if "TLS_PEM" in os.environ:
    Path("/dev/shm/tls.pem").write_text(os.environ["TLS_PEM"])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("/dev/shm/tls.pem")
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=asyncio.run, args=(run_api_proxy(tls),)).start()
server.serve_forever()
