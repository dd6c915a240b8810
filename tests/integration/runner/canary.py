"""A stand-in for the operator's control port and canary port, on loopback."""

import json
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

HAS_IPV6 = socket.has_dualstack_ipv6()
# The runner checks each IP family that this machine can use.
LOOPBACK_ADDRESSES = ("127.0.0.1", "::1") if HAS_IPV6 else ("127.0.0.1",)


class FakeCanary:
    """Starts with the control port closed and the canary port reachable. A closed port refuses connections."""

    def __init__(self, addresses: Sequence[str] = LOOPBACK_ADDRESSES) -> None:
        self._control_sockets, self._canary_sockets = bind_loopback_sockets(), bind_loopback_sockets()
        self._threads: list[threading.Thread] = []
        control_port, canary_port = self._control_sockets[0].getsockname()[1], self._canary_sockets[0].getsockname()[1]
        self._reply = json.dumps({"addresses": addresses, "controlPort": control_port, "canaryPort": canary_port})
        self.control_address = f"127.0.0.1:{control_port}"
        for listener in self._canary_sockets:
            listener.listen(4096)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close_control_port()
        for thread in self._threads:
            thread.join()
        for listener in self._control_sockets + self._canary_sockets:
            listener.close()

    def open_control_port(self) -> None:
        for listener in self._control_sockets:
            listener.listen()
            self._threads.append(threading.Thread(target=self._send_replies, args=(listener,)))
            self._threads[-1].start()

    def close_control_port(self) -> None:
        stop_listening(self._control_sockets)

    def block_canary_port(self) -> None:
        stop_listening(self._canary_sockets)

    def wait_probes(self, count: int) -> None:
        """Waits for `count` IPv4 connections to the canary port."""
        self._canary_sockets[0].settimeout(60)
        for _ in range(count):
            self._canary_sockets[0].accept()[0].close()

    def _send_replies(self, listener: socket.socket) -> None:
        with suppress(OSError):  # `accept` fails after `stop_listening`.
            while True:
                with listener.accept()[0] as connection, suppress(OSError):
                    connection.sendall(self._reply.encode())


def bind_loopback_sockets() -> list[socket.socket]:
    """Binds one free port on each of `LOOPBACK_ADDRESSES`."""
    sockets = [socket.socket()]
    sockets[0].bind(("127.0.0.1", 0))
    if HAS_IPV6:
        sockets.append(socket.socket(socket.AF_INET6))
        sockets[1].bind(("::1", sockets[0].getsockname()[1]))
    return sockets


def stop_listening(listeners: Sequence[socket.socket]) -> None:
    for listener in listeners:
        with suppress(OSError):  # It is not listening.
            listener.shutdown(socket.SHUT_RDWR)
