"""Seeded random tensors in place of a checkpoint's. Of each, only its type, its shape and its rough size are kept."""

import math
import re
import zlib
from dataclasses import replace
from functools import partial

import numpy as np

from ckptfix.formats.floats import CONTAINERS, FLOATS, from_float32, to_float32
from ckptfix.storage.arrays import Array, Computed
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document

# A prime, so that no two rows of a larger tensor are alike.
_DRAWN = 1_048_573
_PRIVATE_KEYS = ("_name_or_path", "name_or_path", "auto_map")
_ZERO_POINTS = re.compile(r"qzeros|zero_point")


def _power_of_two(value: float) -> float:
    return math.copysign(2.0 ** round(math.log2(abs(value))), value) if value and math.isfinite(value) else 0.0


def _floats(stored: np.ndarray, count: int, draw: np.random.Generator) -> np.ndarray:
    """Scales stay positive, and those that gate and up must share stay equal."""
    middle = _power_of_two(float(np.median(stored)))
    if (stored >= 0).all():
        return np.full(count, middle) if stored.size <= 4096 else middle * draw.uniform(0.75, 1.25, count)
    spread = _power_of_two(float(np.std(stored)))
    return (middle if abs(middle) > spread else 0.0) + spread * draw.standard_normal(count)


def _values(name: str, array: Array) -> np.ndarray:
    draw = np.random.default_rng(zlib.crc32(name.encode()))
    container = CONTAINERS[array.dtype]
    stored = next(iter(array.pieces(1 << 22))).read().reshape(-1)
    count = min(math.prod(array.shape), _DRAWN)
    if array.dtype in FLOATS:
        values = from_float32(_floats(to_float32(stored, array.dtype), count, draw).astype("f4"), array.dtype)
    elif name.endswith("shape"):
        values = stored
    elif name.endswith("g_idx"):
        values = np.sort(stored) if (np.diff(stored) >= 0).all() else draw.permutation(np.sort(stored))
    elif _ZERO_POINTS.search(name):  # The middle of the range, as a symmetric format must have it.
        values = stored[:1] if (stored == stored[0]).all() else np.frombuffer(b"\x88" * 8, container)
    elif "scale" in name and container.itemsize == 1:  # Whatever their format, neighbouring bytes are near in value.
        middle = int(np.median(stored[stored > 0])) if stored.any() else 1
        values = (middle - draw.integers(0, 2, count)).astype(container)
    elif array.dtype.startswith("F8"):  # Any sign and mantissa, and no exponent so large as to be NaN.
        values = (draw.integers(0x48, 0x70, count) | draw.integers(0, 2, count) << 7).astype(container)
    else:
        values = np.frombuffer(draw.bytes(count * container.itemsize), container)
    return np.resize(values, array.shape)


def _public(config: Document) -> Document:
    return {
        key: _public(own) if isinstance(own, dict) else own for key, own in config.items() if key not in _PRIVATE_KEYS
    }


def with_random_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Return a checkpoint of the same layout that holds nothing of this one's weights."""
    tensors: dict[str, Array] = {
        name: Computed(array.dtype, array.shape, partial(_values, name, array)) if array.nbytes else array
        for name, array in checkpoint.tensors.items()
    }
    documents = checkpoint.documents | {CONFIG: _public(checkpoint.config)}
    return replace(checkpoint, tensors=tensors, documents=documents, orders={})
