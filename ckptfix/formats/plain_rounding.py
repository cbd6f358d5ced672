"""The plain definitions of the kernels that quantize, to the very bit. Like them, they take float32 [in, out]."""

from collections.abc import Iterator

import numpy as np

from ckptfix.formats.floats import FP4_MAX, FP4_VALUES
from ckptfix.formats.kernels import GROUP, INT8_LANDINGS, SMALLEST_SCALE

f32 = np.float32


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


def search_scales(lines: np.ndarray, fp4: bool) -> np.ndarray:
    """Return each group's candidate scale with the least squared error, as [groups, out]."""
    groups = np.pad(lines, ((0, -len(lines) % GROUP), (0, 0))).reshape(-1, GROUP, lines.shape[1])
    largest, nearest = np.abs(groups).max(axis=1), _nearest_fp4 if fp4 else _nearest_int8
    chosen: np.ndarray = np.ones_like(largest)
    least = np.full_like(largest, np.inf)
    with np.errstate(all="ignore"):
        for scales in _candidates(largest, fp4):
            errors, inverses = np.zeros_like(largest), f32(1) / scales
            for line in groups.swapaxes(0, 1):  # Summed in the kernel's order, so that near ties fall alike.
                errors += np.square(line - nearest(line * inverses) * scales)
            is_better = (errors < least) & (largest > 0)
            chosen, least = np.where(is_better, scales, chosen), np.where(is_better, errors, least)
    return chosen


def _in_steps(lines: np.ndarray, scales: np.ndarray) -> np.ndarray:
    steps: np.ndarray = lines / scales.repeat(GROUP, axis=0)[: len(lines)]
    return steps


def round_to_fp4(lines: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the nearest FP4 codes, as U8 [in/2, out]."""
    nearest = _nearest_fp4(_in_steps(lines, scales))
    codes = (np.searchsorted(FP4_VALUES[:8], np.abs(nearest)) + 8 * np.signbit(nearest)).astype(np.uint8)
    pairs: np.ndarray = codes[0::2] | codes[1::2] << 4
    return pairs


def round_to_int8(lines: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the nearest int8 codes, as U8 [in, out]."""
    codes: np.ndarray = _nearest_int8(_in_steps(lines, scales)) + 128
    return codes.astype(np.uint8)
