"""The hot loops, which numba compiles and caches.

A kernel takes whole numbers alone: sizes, and the addresses of arrays. Each has a plain definition in numpy that gives
the same bits. Small jobs use that, since importing numba takes half a second and compiling takes several.
"""

import logging
import threading
from collections import Counter
from typing import Any

import numpy as np

LANES = 16
"""The floats in a vector. A narrower CPU takes it in parts, so every CPU adds in the same order."""
STEP = 2 * LANES
"""A comparison takes a whole number of these, and fills the last with zeros."""
STRETCH = 1024
SCRATCH_BYTES = 18 * STRETCH
"""For each side of a comparison, two stretches of floats and one of bytes."""
F32, BF16, F16, E5M2, E4M3, FP4, INT4, INT8 = range(8)
GROUP = 32
"""The weights that share a scale, when ckptfix quantizes."""
INT8_LANDINGS = (127.0, 126.0, 125.0, 123.5, 120.0)
"""Where the largest weight of a group may land on the int8 grid; the rest then round luckily for one of them."""
SMALLEST_SCALE = 2.0**-120

DECODER = "lines.decode_stretch"
"""The other kernels of `lines` and `differences` call this one."""
KERNELS = (
    DECODER,
    "lines.decode_float32",
    "lines.decode_bfloat16",
    "differences.sum_differences",
    "rounding.search_scales",
    "rounding.round_to_fp4",
    "rounding.round_to_int8",
    "shuffles.transpose",
    "shuffles.join_byte_lines",
    "shuffles.split_word_lines",
    "shuffles.move_marlin_tiles",
)
# Only a full-size model has so many weights in one piece. The plain definitions take a second for the second figure.
_LARGE_PIECE = 1 << 19
_LARGE_JOB = 1 << 24

_loading = threading.Lock()
_loaded: dict[str, Any] = {}
_weights_so_far: Counter[str] = Counter()
_failed = threading.Event()


def address_of(values: np.ndarray) -> int:
    """Return the address of an array's first element."""
    return int(values.__array_interface__["data"][0])


def load(name: str) -> Any:
    """Return the kernel `module.function`, from the cache or newly compiled."""
    if name not in _loaded:
        with _loading:
            from ckptfix.formats.kernels.compiler import compile_kernel

            if name not in _loaded:
                _loaded[name] = compile_kernel(name)
    return _loaded[name]


def available(name: str, weights: int) -> bool:
    """Whether to give this many weights to the kernel, and not to its plain definition."""
    if name in _loaded:
        return True
    _weights_so_far[name] += weights
    if _failed.is_set() or (weights < _LARGE_PIECE and _weights_so_far[name] < _LARGE_JOB):
        return False
    try:
        load(name)
    except Exception as error:
        if not _failed.is_set():
            _failed.set()
            logging.getLogger("ckptfix").warning("ckptfix runs without its kernels, and so more slowly: %s", error)
        return False
    return True


def run(name: str, *arguments: int | np.ndarray) -> None:
    """Call a kernel, free of the GIL. An array is passed as its address."""
    numbers = [address_of(value) if isinstance(value, np.ndarray) else value for value in arguments]
    load(name).ctypes(*numbers)
