"""Relays UDP queries on port 53 to this Pod's own name server. Its TCP port only completes handshakes."""

import re
import socket
import socketserver
from pathlib import Path

UPSTREAM = (re.findall(r"^nameserver (\S+)", Path("/etc/resolv.conf").read_text(), re.MULTILINE)[0], 53)


class Handler(socketserver.DatagramRequestHandler):
    def handle(self) -> None:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as upstream:
            upstream.settimeout(5)
            upstream.sendto(self.rfile.read(), UPSTREAM)
            self.wfile.write(upstream.recv(65535))


with socketserver.ThreadingUDPServer(("", 53), Handler) as server, socket.create_server(("", 53), backlog=4096):
    server.serve_forever()
