"""The hot loops: written for numba, compiled once for each kind of CPU, and from then on loaded as machine code.

Importing numba and starting its compiler takes a second, which is as long as checking two billion weights. So the
modules beside this one are imported only when the cache lacks a kernel. A kernel takes whole numbers alone: sizes,
and the addresses of arrays.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

LANES = 8
STRETCH = 1024
SCRATCH_BYTES = 17 * STRETCH
"""For the `lines` kernels: four stretches of floats, and one of bytes."""
F32, BF16, F16, E4M3, FP4, INT4, INT8 = range(7)

_loading = threading.Lock()
_loaded: dict[str, tuple[Callable[..., None], Any]] = {}


def address_of(values: np.ndarray) -> int:
    return int(values.__array_interface__["data"][0])


def run(name: str, *arguments: int | np.ndarray) -> None:
    """Call the kernel `module.function`, free of the GIL. An array is passed as its address."""
    if name not in _loaded:
        from ckptfix.formats.kernels.cache import load

        with _loading:
            if name not in _loaded:
                address, owner = load(name)
                _loaded[name] = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(address), owner
    _loaded[name][0](*(address_of(value) if isinstance(value, np.ndarray) else value for value in arguments))
