"""A TLS-terminating reverse proxy and a forward proxy between a runner and the simulator, both on loopback."""

import asyncio
import contextlib
import datetime
import ssl
import threading
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def issue_certificates(directory: Path) -> tuple[Path, ssl.SSLContext]:
    """Creates a CA, and returns its certificate's path and a server context that it signed for `localhost`."""
    ca_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, one_day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)

    def sign_certificate(name: str, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={common_name}") for common_name in ("authority", name))
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - one_day, now + one_day
        )
        return builder.add_extension(extension, False).sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    ca_path, server_path = directory / "authority.pem", directory / "server.pem"
    ca_path.write_bytes(sign_certificate("authority", ca_key, x509.BasicConstraints(ca=True, path_length=None)))
    server_path.write_bytes(
        sign_certificate("localhost", server_key, x509.SubjectAlternativeName([x509.DNSName("localhost")]))
        + server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(server_path)
    return ca_path, context


class PrivateNetwork:
    """`url` is the simulator behind TLS. The proxy on `proxy_port` tunnels every CONNECT request to `url`."""

    def __init__(self, simulator_url: str, directory: Path) -> None:
        self._simulator_port = urlsplit(simulator_url).port
        self.ca_path, self._tls_context = issue_certificates(directory)
        # The request line and headers of each request that the forward proxy received.
        self.connect_requests: list[str] = []
        self.handshake_count = 0

    def __enter__(self) -> Self:
        self._listening = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve()])
        self._thread.start()
        assert self._listening.wait(60)
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._shutdown.set)
        self._thread.join()

    async def _serve(self) -> None:
        self._loop, self._shutdown = asyncio.get_running_loop(), asyncio.Event()
        tls_server = await asyncio.start_server(self._handle_tls_connection, "127.0.0.1", 0, ssl=self._tls_context)
        proxy_server = await asyncio.start_server(self._handle_connect_request, "127.0.0.1", 0)
        self._tls_port, self.proxy_port = (server.sockets[0].getsockname()[1] for server in (tls_server, proxy_server))
        self.url = f"https://localhost:{self._tls_port}"
        self._listening.set()
        await self._shutdown.wait()
        tls_server.close()
        proxy_server.close()

    async def _handle_tls_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.handshake_count += 1
        await _relay_connection(reader, writer, self._simulator_port)

    async def _handle_connect_request(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connect_requests.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await _relay_connection(reader, writer, self._tls_port)


async def _relay_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, port: int | None) -> None:
    async def copy_stream(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with contextlib.closing(sink), contextlib.suppress(OSError):
            while data := await source.read(1 << 16):
                sink.write(data)
                await sink.drain()

    with contextlib.suppress(asyncio.CancelledError):
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy_stream(reader, upstream_writer), copy_stream(upstream_reader, writer))
