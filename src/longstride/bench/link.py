"""Counts and slows what this process sends over TCP, as gloo does. This works on Linux, and needs no privileges."""

import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

IS_OBSERVABLE = sys.platform == "linux"

# From Linux's headers: a socket option that Python does not name, and the place of `tcpi_bytes_acked` in `tcp_info`.
_SO_MAX_PACING_RATE, _UNLIMITED = 47, 2**32 - 1
_BYTES_ACKED = struct.Struct("120xQ")


def bytes_sent() -> int:
    """The kernel's count of the bytes that have reached the other ends of this process's connections."""
    infos = (each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size) for each in _sockets())
    return sum(_BYTES_ACKED.unpack(info)[0] for info in infos)


@contextmanager
def slowed(bits_per_second: float) -> Iterator[None]:
    """Have the kernel pace each of this process's connections."""
    _pace(round(bits_per_second / 8))
    try:
        yield
    finally:
        _pace(_UNLIMITED)


def _pace(bytes_per_second: int) -> None:
    for each in _sockets():
        each.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, struct.pack("I", bytes_per_second))


def _sockets() -> Iterator[socket.socket]:
    for path in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):  # Most files are not sockets.
            borrowed = socket.socket(fileno=int(path.name))
            try:
                if borrowed.proto == socket.IPPROTO_TCP:
                    yield borrowed
            finally:
                borrowed.detach()
