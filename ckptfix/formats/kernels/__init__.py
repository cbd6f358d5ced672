"""The hot loops: written for numba, compiled once for each kind of CPU, and from then on loaded as machine code.

Importing numba and starting its compiler takes a second, which is as long as checking two billion weights. So the
modules beside this one are imported only when the cache lacks a kernel. A kernel takes whole numbers alone: sizes,
and the addresses of arrays.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

LANES = 8
STEP = 2 * LANES
"""The places of a line that a comparison takes at once."""
STRETCH = 1024
SCRATCH_BYTES = 18 * STRETCH
"""For each side of a comparison, two stretches of floats and one of bytes."""
F32, BF16, F16, E5M2, E4M3, FP4, INT4, INT8 = range(8)

_loading = threading.Lock()
_loaded: dict[str, tuple[int, Any]] = {}


def address_of(values: np.ndarray) -> int:
    """Return the address of an array's first element."""
    return int(values.__array_interface__["data"][0])


def entry(name: str) -> int:
    """Return the address of the kernel `module.function`, which is compiled or loaded on first use."""
    if name not in _loaded:
        from ckptfix.formats.kernels.cache import load

        with _loading:
            if name not in _loaded:
                _loaded[name] = load(name)
    return _loaded[name][0]


@functools.cache
def _function(name: str, arity: int) -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arity)(entry(name))


def run(name: str, *arguments: int | np.ndarray) -> None:
    """Call a kernel, free of the GIL. An array is passed as its address."""
    numbers = [address_of(value) if isinstance(value, np.ndarray) else value for value in arguments]
    _function(name, len(numbers))(*numbers)
