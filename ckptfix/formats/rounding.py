"""Round a matrix to any format's nearest values, with min-max scales. Plain numpy: it is for a few matrices only."""

from typing import NamedTuple

import numpy as np

from ckptfix.formats.floats import E4M3_MAX, FP4_MAX, FP4_VALUES, from_float32, to_float32
from ckptfix.formats.memory import contiguous, pack
from ckptfix.formats.schemes import Fp8, Integer, Nvfp4

_FP4_MIDPOINTS = np.convolve(FP4_VALUES[:8], [0.5, 0.5], "valid")
_SMALLEST_SCALE = np.float32(2.0**-24)


class Rounded(NamedTuple):
    """The parts of a matrix, as they are stored."""

    codes: np.ndarray
    scales: np.ndarray | None = None
    zeros: np.ndarray | None = None
    global_scale: np.ndarray | None = None


def _grouped(values: np.ndarray, size: int) -> np.ndarray:
    return np.pad(contiguous(values), ((0, 0), (0, -values.shape[1] % size))).reshape(len(values), -1, size)


def _global_scale(values: np.ndarray, largest_code: float) -> np.ndarray:
    return np.array(np.abs(values).max() / largest_code or 1, np.float32)


def _round_to_integers(values: np.ndarray, scheme: Integer, scale_dtype: str) -> Rounded:
    groups = _grouped(values, scheme.group_size)
    top = 2 * scheme.midpoint - 1
    low = np.minimum(groups.min(axis=2), 0)
    high = np.maximum(groups.max(axis=2), 0)
    span = 2 * np.maximum(high, -low) if scheme.symmetric else high - low
    scales = from_float32(np.maximum(span / np.float32(top), _SMALLEST_SCALE), scale_dtype)
    steps = to_float32(scales, scale_dtype)
    zeros = np.full(steps.shape, scheme.midpoint) if scheme.symmetric else np.rint(-low / steps).clip(0, top)
    codes = (np.rint(groups / steps[..., None]) + zeros[..., None]).clip(0, top).astype(np.uint8)
    words = pack(codes.reshape(len(values), -1)[:, : values.shape[1]], scheme.bits)
    return Rounded(words, scales, zeros.astype(np.uint8))


def _round_to_nvfp4(values: np.ndarray, scheme: Nvfp4) -> Rounded:
    groups = _grouped(values, scheme.group_size)
    global_scale = _global_scale(values, FP4_MAX * E4M3_MAX)
    scales = from_float32(np.abs(groups).max(axis=2) / (np.float32(FP4_MAX) * global_scale), "F8_E4M3")
    steps = (to_float32(scales, "F8_E4M3") * global_scale)[..., None]
    sizes = np.divide(np.abs(groups), steps, np.zeros_like(groups), where=steps > 0)
    codes = (np.searchsorted(_FP4_MIDPOINTS, sizes) + 8 * (groups < 0)).astype(np.uint8).reshape(len(values), -1)
    return Rounded(codes[:, 0::2] | codes[:, 1::2] << 4, scales, global_scale=global_scale)


def round_to(values: np.ndarray, scheme: Integer | Nvfp4 | Fp8, scale_dtype: str) -> Rounded:
    """Round float32 [out, in]. `scale_dtype` is that of an integer format's scales."""
    if isinstance(scheme, Integer):
        return _round_to_integers(values, scheme, scale_dtype)
    if isinstance(scheme, Nvfp4):
        return _round_to_nvfp4(values, scheme)
    global_scale = _global_scale(values, E4M3_MAX)
    return Rounded(from_float32(values / global_scale, "F8_E4M3"), global_scale=global_scale)
