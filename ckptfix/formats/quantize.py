"""Quantize to MXFP4 or symmetric int8, in groups of 32, with the scales that give the least squared error."""

from collections.abc import Iterator

import numpy as np

from ckptfix.formats import kernels
from ckptfix.formats.floats import FP4_MAX, FP4_VALUES
from ckptfix.formats.kernels import GROUP, INT8_LANDINGS, SMALLEST_SCALE
from ckptfix.formats.memory import bytes_to_words, contiguous
from ckptfix.formats.schemes import Integer, Mxfp4, ceil_div

f32 = np.float32
INT8 = Integer(bits=8, group_size=32)


# The plain definitions give the kernels' very bits. Like them, they take float32 [in, out].
def _nearest_fp4(values: np.ndarray) -> np.ndarray:
    magnitude = np.abs(values)
    step = np.where(magnitude < 2, f32(0.5), np.where(magnitude < 4, f32(1), f32(2)))
    nearest: np.ndarray = np.copysign(np.minimum(np.rint(magnitude / step) * step, f32(FP4_MAX)), values)
    return nearest


def _nearest_int8(values: np.ndarray) -> np.ndarray:
    nearest: np.ndarray = np.rint(values).clip(-128, 127)
    return nearest


def _candidates(largest: np.ndarray, fp4: bool) -> Iterator[np.ndarray]:
    def bits_for(landing: float) -> np.ndarray:
        scales: np.ndarray = np.maximum(largest / f32(landing), f32(SMALLEST_SCALE))
        return scales.view(np.int32)

    power_of_two = ((bits_for(FP4_MAX if fp4 else 127) + 0x7FFFFF) & 0x7F800000).view(f32)
    yield power_of_two
    if fp4:
        yield power_of_two * f32(0.5)
    else:
        yield from (((bits_for(landing) + 0x8000) & 0x7FFF0000).view(f32) for landing in INT8_LANDINGS)


def _search_scales_plainly(lines: np.ndarray, fp4: bool) -> np.ndarray:
    """Return each group's candidate scale with the least squared error, as [groups, out]."""
    groups = np.pad(lines, ((0, -len(lines) % GROUP), (0, 0))).reshape(-1, GROUP, lines.shape[1])
    largest = np.abs(groups).max(axis=1)
    nearest = _nearest_fp4 if fp4 else _nearest_int8
    chosen: np.ndarray = np.ones_like(largest)
    least = np.full_like(largest, np.inf)
    with np.errstate(all="ignore"):
        for scales in _candidates(largest, fp4):
            errors = np.zeros_like(largest)
            inverses = f32(1) / scales
            for line in groups.swapaxes(0, 1):  # Summed in the kernel's order, so that near ties fall alike.
                errors += np.square(line - nearest(line * inverses) * scales)
            is_better = (errors < least) & (largest > 0)
            chosen = np.where(is_better, scales, chosen)
            least = np.where(is_better, errors, least)
    return chosen


def _in_steps(lines: np.ndarray, scales: np.ndarray) -> np.ndarray:
    steps: np.ndarray = lines / scales.repeat(GROUP, axis=0)[: len(lines)]
    return steps


def _round_to_fp4_plainly(lines: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the nearest FP4 codes, as U8 [in/2, out]."""
    nearest = _nearest_fp4(_in_steps(lines, scales))
    codes = (np.searchsorted(FP4_VALUES[:8], np.abs(nearest)) + 8 * np.signbit(nearest)).astype(np.uint8)
    pairs: np.ndarray = codes[0::2] | codes[1::2] << 4
    return pairs


def _round_to_int8_plainly(lines: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the nearest int8 codes, as U8 [in, out]."""
    codes: np.ndarray = _nearest_int8(_in_steps(lines, scales)) + 128
    return codes.astype(np.uint8)


def best_scales(values: np.ndarray, scheme: Mxfp4 | Integer) -> np.ndarray:
    """Return float32 scales [out, groups] for float32 weights [out, in]."""
    rows, columns = values.shape
    lines = contiguous(values.T).astype(np.float32, copy=False)
    is_fp4 = isinstance(scheme, Mxfp4)
    if not kernels.available("rounding.search_scales", lines.size):
        return _search_scales_plainly(lines, is_fp4).T
    scales = np.empty((ceil_div(columns, scheme.group_size), rows), np.float32)
    kernels.run("rounding.search_scales", lines, scales, columns, rows, is_fp4, np.empty((5, rows), np.float32))
    return scales.T


def _fp4_codes(lines: np.ndarray, scales: np.ndarray) -> np.ndarray:
    if not kernels.available("rounding.round_to_fp4", lines.size):
        return _round_to_fp4_plainly(lines, scales)
    codes = np.empty((lines.shape[0] // 2, lines.shape[1]), np.uint8)
    kernels.run("rounding.round_to_fp4", lines, scales, *lines.shape, codes)
    return codes


def _int8_codes(lines: np.ndarray, scales: np.ndarray) -> np.ndarray:
    if not kernels.available("rounding.round_to_int8", lines.size):
        return _round_to_int8_plainly(lines, scales)
    codes = np.empty(lines.shape, np.uint8)
    kernels.run("rounding.round_to_int8", lines, scales, *lines.shape, codes)
    return codes


def nearest_codes(values: np.ndarray, scales: np.ndarray, scheme: Mxfp4 | Integer) -> np.ndarray:
    """Return the packed codes under the scales that `best_scales` gave for these values."""
    lines = contiguous(values.T).astype(np.float32, copy=False)
    if scales.shape != (values.shape[0], ceil_div(values.shape[1], scheme.group_size)) or scales.dtype != np.float32:
        raise ValueError(f"the scales do not fit {scheme} {values.shape}")
    if isinstance(scheme, Mxfp4):
        return _fp4_codes(lines, contiguous(scales.T)).T
    return bytes_to_words(_int8_codes(lines, contiguous(scales.T)).T)
