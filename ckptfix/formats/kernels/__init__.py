"""The hot loops: written for numba, compiled once for each kind of CPU, and from then on loaded as machine code.

Importing numba and starting its compiler takes a second, which is as long as checking two billion weights. So the
modules beside this one are imported only when the cache lacks a kernel that has much to do. A kernel takes whole
numbers alone: sizes, and the addresses of arrays. Each has a plain definition in numpy that gives the same bits, which
its caller takes where it is not `available`.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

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
SUMS = ("differences.sum_by_8", "differences.sum_by_16")
# The plain definitions take about a second for so many weights, and compiling takes several.
_WORTH_COMPILING = 1 << 24

_loading = threading.Lock()
_available: dict[str, bool] = {}
_work: dict[str, int] = {}
_entries: dict[str, int] = {}
_only: list[Mapping[str, int]] = []


def address_of(values: np.ndarray) -> int:
    """Return the address of an array's first element."""
    return int(values.__array_interface__["data"][0])


def summing() -> str:
    """Name the kernel that compares matrices, for the width of this CPU."""
    if _only:
        return next((name for name in _only[-1] if name in SUMS), SUMS[0])
    from ckptfix.formats.kernels.machine import AVX512, this_machine

    return SUMS[this_machine() == AVX512]


def needed_for(name: str) -> tuple[str, ...]:
    """Return the kernels that this one calls, and then itself."""
    return (DECODER, name) if name.startswith(("lines.", "differences.")) else (name,)


def available(name: str, weights: int) -> bool:
    """Whether the kernel `module.function` should do this much work. It is compiled once there has been enough."""
    if _only:
        return name in _only[-1]
    if name not in _available:
        from ckptfix.formats.kernels.cache import load

        with _loading:
            is_first, _work[name] = name not in _work, _work.get(name, 0) + weights
            is_worth_compiling = _work[name] >= _WORTH_COMPILING
            if name not in _available and (is_first or is_worth_compiling):
                entries = load(needed_for(name), is_worth_compiling)
                _entries.update(entries)
                if entries or is_worth_compiling:
                    _available[name] = bool(entries)
    return _available.get(name, False)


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
