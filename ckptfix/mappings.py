"""Map files into memory, and outlive one that is cut short while it is mapped.

Touching a mapped page past a file's end raises SIGBUS, which kills the process, and Python's own handlers run too late
to help. The one here puts zeros in the place of every mapping, so that the reading thread goes on to where it can fail.
"""

import ctypes
import mmap
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from ckptfix.findings import EnvironmentFailure, finding

_libc = ctypes.CDLL(None)
_MAP_FIXED = 0x10
_SIGACTION_BYTES = 256
# Each thread faults once at most on a mapping of ours. Past this many the fault is another's, and takes its course.
_MOST_FAULTS = 4096


@dataclass
class _Watch:
    """The handler's state. It takes no lock, since the thread that it interrupts may hold it."""

    mappings: dict[int, tuple["weakref.ref[mmap.mmap]", str, int]] = field(default_factory=dict)
    """By address, with the file's name and the size that it had at least."""
    cut_short: set[str] = field(default_factory=set)
    faults: int = 0
    operations: int = 0
    earlier_handler: "ctypes.Array[ctypes.c_char]" = field(
        default_factory=lambda: ctypes.create_string_buffer(_SIGACTION_BYTES)
    )


_watch, _counting = _Watch(), threading.Lock()


def _put_back_handler() -> None:
    _libc.sigaction(signal.SIGBUS, _watch.earlier_handler, None)


def _on_bus_error(number: int) -> None:
    _watch.faults += 1
    for address, (reference, name, end) in _watch.mappings.copy().items():
        if (mapping := reference()) is not None:
            if mapping.size() < end:
                _watch.cut_short.add(name)
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            place, size = ctypes.c_void_p(address), ctypes.c_size_t(len(mapping))
            _libc.mmap(place, size, mmap.PROT_READ, flags, -1, ctypes.c_int64(0))
    if _watch.faults > _MOST_FAULTS:
        _put_back_handler()


_handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(_on_bus_error)


def require_whole() -> None:
    """Raise if zeros have stood in for a file. Call it before anything that was read is kept."""
    if _watch.faults:
        detail = "A file was cut short, or could no longer be read, while ckptfix was reading it."
        raise EnvironmentFailure(finding("source-changed", sorted(_watch.cut_short.copy()), detail))


def map_bytes(descriptor: int, offset: int, size: int, name: str) -> np.ndarray:
    """Map part of a file, from a page boundary on. Raises ValueError if the file is too short."""
    require_whole()
    mapping = mmap.mmap(descriptor, size, prot=mmap.PROT_READ, offset=offset)
    values = np.frombuffer(mapping, np.uint8)
    address = values.__array_interface__["data"][0]
    _watch.mappings[address] = weakref.ref(mapping, lambda _: _watch.mappings.pop(address)), name, offset + size
    return values


@contextmanager
def watching_mappings() -> Iterator[None]:
    """End the block with `source-changed` if a mapped file fails during it. The caller's handler is then put back."""
    with _counting:
        if not _watch.operations:
            _libc.sigaction(signal.SIGBUS, None, _watch.earlier_handler)
            _libc.signal(signal.SIGBUS, _handler)
        _watch.operations += 1
    try:
        yield
    finally:
        try:
            require_whole()  # Whatever else went wrong may have come from the zeros.
        finally:
            with _counting:
                _watch.operations -= 1
                if not _watch.operations:
                    _put_back_handler()
                    _watch.faults, _watch.cut_short = 0, set()
