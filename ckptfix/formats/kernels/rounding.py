"""Kernels that quantize. They take float32 [in, out], so that every loop runs along the long axis."""

from typing import Any

import numpy as np

from ckptfix.formats.kernels import GROUP, INT8_LANDINGS, SMALLEST_SCALE
from ckptfix.formats.kernels.compiler import part
from ckptfix.formats.kernels.vectors import array_at, bits_of_float, float_from_bits

i32, f32 = np.int32, np.float32


@part
def _power_of_two_above(value: Any) -> Any:
    return float_from_bits(i32(i32(bits_of_float(value) + 0x7FFFFF) & 0x7F800000))


@part
def _rounder(magnitude: Any) -> Any:
    """The power of two whose last bit is worth FP4's step at this magnitude, so that adding it rounds to FP4."""
    return float_from_bits(i32(max(i32(bits_of_float(magnitude) & 0x7F800000), i32(0x3F800000)) + (22 << 23)))


@part
def _nearest_fp4(magnitude: Any) -> Any:
    clipped = min(magnitude, f32(6))
    return clipped + _rounder(clipped) - _rounder(clipped)


@part
def _nearest_int8(value: Any) -> Any:
    return min(max(np.rint(value), f32(-128)), f32(127))


@part
def _propose(largest: np.ndarray, attempt: int, fp4: int, scales: np.ndarray) -> None:
    """The first attempt is the power of two that clips nothing, which is exact for weights that were MXFP4."""
    if attempt == 0 or fp4:
        largest_weight, shrink = f32(6) if fp4 else f32(127), f32(0.5) if attempt else f32(1)
        for i in range(scales.size):
            scales[i] = _power_of_two_above(max(largest[i] / largest_weight, f32(SMALLEST_SCALE))) * shrink
    else:
        largest_weight = f32(INT8_LANDINGS[attempt - 1])
        for i in range(scales.size):
            bits = bits_of_float(max(largest[i] / largest_weight, f32(SMALLEST_SCALE)))
            scales[i] = float_from_bits(i32(i32(bits + 0x8000) & 0x7FFF0000))


@part
def _add_errors(line: np.ndarray, scales: np.ndarray, inverses: np.ndarray, fp4: int, errors: np.ndarray) -> None:
    if fp4:
        for i in range(line.size):
            miss = abs(line[i]) - _nearest_fp4(abs(line[i]) * inverses[i]) * scales[i]
            errors[i] += miss * miss
    else:
        for i in range(line.size):
            miss = line[i] - _nearest_int8(line[i] * inverses[i]) * scales[i]
            errors[i] += miss * miss


@part
def _operands(weights: int, scales: int, inputs: int, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    groups = (inputs + GROUP - 1) // GROUP
    return array_at(weights, (inputs, outputs), np.float32), array_at(scales, (groups, outputs), np.float32)


def search_scales(weights: int, chosen_scales: int, inputs: int, outputs: int, fp4: int, spare: int) -> None:
    """Find each group's candidate scale with the least squared error. Every candidate is exact in bf16."""
    (values, best), scratch = (
        _operands(weights, chosen_scales, inputs, outputs),
        array_at(spare, (5, outputs), np.float32),
    )
    largest, scales, inverses, errors, least = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    for group in range(best.shape[0]):
        columns, chosen = range(group * GROUP, min((group + 1) * GROUP, values.shape[0])), best[group]
        for i in range(chosen.size):
            largest[i], least[i], chosen[i] = 0, np.inf, 1
        for column in columns:
            line = values[column]
            for i in range(line.size):
                largest[i] = max(largest[i], abs(line[i]))
        for attempt in range(2 if fp4 else 1 + len(INT8_LANDINGS)):
            _propose(largest, attempt, fp4, scales)
            for i in range(scales.size):
                inverses[i], errors[i] = f32(1) / scales[i], 0
            for column in columns:
                _add_errors(values[column], scales, inverses, fp4, errors)
            for i in range(scales.size):
                if errors[i] < least[i] and largest[i] > 0:
                    least[i], chosen[i] = errors[i], scales[i]


@part
def _fp4_code(value: Any) -> Any:
    clipped = min(abs(value), f32(6))
    bits = bits_of_float(clipped + _rounder(clipped))
    # The last bits count the steps, and each doubling of the step skips two codes.
    code = i32(i32(bits & 7) + i32(i32(bits >> 22) - 2 * (127 + 22)))
    return i32(code | i32((bits_of_float(value) >> 28) & 8))


def round_to_fp4(weights: int, chosen_scales: int, inputs: int, outputs: int, target: int) -> None:
    """Round each weight to the nearest FP4 code under its group's scale."""
    values, scales = _operands(weights, chosen_scales, inputs, outputs)
    codes = array_at(target, (inputs // 2, outputs), np.uint8)
    for pair in range(codes.shape[0]):
        even, odd, scale, out = values[2 * pair], values[2 * pair + 1], scales[2 * pair // GROUP], codes[pair]
        for i in range(out.size):
            out[i] = _fp4_code(even[i] / scale[i]) | _fp4_code(odd[i] / scale[i]) << 4


def round_to_int8(weights: int, chosen_scales: int, inputs: int, outputs: int, target: int) -> None:
    """Round each weight to the nearest int8 code under its group's scale."""
    values, scales = _operands(weights, chosen_scales, inputs, outputs)
    codes = array_at(target, (inputs, outputs), np.uint8)
    for column in range(codes.shape[0]):
        line, scale, out = values[column], scales[column // GROUP], codes[column]
        for i in range(out.size):
            out[i] = i32(_nearest_int8(line[i] / scale[i])) + 128
