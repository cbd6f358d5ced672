"""Which processes listen on a port of this machine."""

import socket
from contextlib import suppress

import psutil

from ckptfix.findings import EnvironmentFailure, finding

_EVERY_ADDRESS = ("0.0.0.0", "::")


def listeners(host: str, port: int) -> list[int | None]:
    """List the process of each socket that takes connections there; None for one of another user's."""
    addresses = set(_EVERY_ADDRESS)
    with suppress(OSError, UnicodeError):
        addresses.update(str(found[4][0]) for found in socket.getaddrinfo(host, port))
    sockets = [item for item in psutil.net_connections("tcp") if item.status == psutil.CONN_LISTEN]
    return [item.pid for item in sockets if item.laddr and item.laddr.port == port and item.laddr.ip in addresses]


def require_no_stranger(host: str, port: int, parent: int | None = None) -> bool:
    """Return whether a process below `parent` listens there. Raises if any other does: vLLM would share its port."""
    found = listeners(host, port)
    own = _descendants(parent) if parent and found else set()
    if any(process not in own for process in found):
        raise EnvironmentFailure(finding("port-taken", f"{host}:{port}"))
    return bool(found)


def _descendants(process: int) -> set[int]:
    try:
        return {child.pid for child in psutil.Process(process).children(recursive=True)}
    except psutil.NoSuchProcess:
        return set()
