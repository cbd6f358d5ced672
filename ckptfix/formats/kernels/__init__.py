"""The hot loops: written for numba, compiled once for each kind of CPU, and from then on loaded as machine code.

Importing numba and starting its compiler takes a second, which is as long as checking two billion weights. So the
modules beside this one are imported only when the cache lacks a kernel. A kernel takes whole numbers alone: sizes,
and the addresses of arrays. Each has a plain definition in numpy, which its caller takes where it is not `available`.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

LANES = 8
STEP = 2 * LANES
"""The places of a line that a comparison takes at once."""
STRETCH = 1024
SCRATCH_BYTES = 18 * STRETCH
"""For each side of a comparison, two stretches of floats and one of bytes."""
F32, BF16, F16, E5M2, E4M3, FP4, INT4, INT8 = range(8)
GROUP = 32
"""The weights that share a scale, when ckptfix quantizes."""
INT8_LANDINGS = (127.0, 126.0, 125.0, 123.5, 120.0)
"""Where the largest weight of a group may land on the int8 grid; the rest then round luckily for one of them."""
SMALLEST_SCALE = 2.0**-120

_loading = threading.Lock()
_available: dict[tuple[str, ...], bool] = {}
_entries: dict[str, int] = {}
_only: list[Mapping[str, int]] = []


def address_of(values: np.ndarray) -> int:
    """Return the address of an array's first element."""
    return int(values.__array_interface__["data"][0])


def available(*names: str) -> bool:
    """Whether the kernels `module.function` can run. The last is the one wanted, and any others are those it calls."""
    if _only:
        return all(name in _only[-1] for name in names)
    if names not in _available:
        from ckptfix.formats.kernels.cache import load

        with _loading:
            if names not in _available:
                entries = load(names)
                _entries.update(entries)
                _available[names] = bool(entries)
    return _available[names]


def entry(name: str) -> int:
    """Return the address of a kernel that is available."""
    return (_only[-1] if _only else _entries)[name]


@contextmanager
def only(entries: Mapping[str, int]) -> Iterator[None]:
    """Let the whole process use the kernels at these addresses, and the plain definitions of all others."""
    _only.append(entries)
    try:
        yield
    finally:
        _only.pop()


@functools.cache
def _function(address: int, arity: int) -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arity)(address)


def run(name: str, *arguments: int | np.ndarray) -> None:
    """Call a kernel that is available, free of the GIL. An array is passed as its address."""
    numbers = [address_of(value) if isinstance(value, np.ndarray) else value for value in arguments]
    _function(entry(name), len(numbers))(*numbers)
