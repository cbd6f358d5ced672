"""Lazy arrays as numbers: reading them as float32, casting them and applying a function to each value."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ckptfix.formats.floats import CONTAINERS, from_float32, to_float32
from ckptfix.storage.arrays import Array, Computed, Stored


def floats(array: Array) -> np.ndarray:
    """Read an array as float32."""
    return to_float32(array.read(), array.dtype)


def scalar(array: Array) -> float:
    """Read an array of one element."""
    return float(floats(array).reshape(()))


def elementwise(array: Array, dtype: str, function: Callable[[np.ndarray], np.ndarray]) -> Array:
    """Apply a function to the stored elements."""
    return Computed(dtype, array.shape, function, array, rowwise=bool(array.shape))


def with_value(array: Array, value: float) -> Array:
    """Return a float32 scalar that takes the place of `array`, and still reports its name."""
    return Computed("F32", (), lambda _: np.array(value, np.float32), array)


def _cast(source: str, target: str, values: np.ndarray) -> np.ndarray:
    return from_float32(to_float32(values, source), target)


def cast(array: Array, dtype: str) -> Array:
    """Return the array rounded to another dtype."""
    return array if array.dtype == dtype else elementwise(array, dtype, partial(_cast, array.dtype, dtype))


def relabelled(array: Array, dtype: str) -> Array:
    """Return the same bytes under another dtype of the same size."""
    if array.dtype == dtype:
        return array
    if isinstance(array, Stored):
        return Stored(array.name, array.shard, array.offset, dtype, array.shape)
    return elementwise(array, dtype, lambda values: values.view(CONTAINERS[dtype]))
