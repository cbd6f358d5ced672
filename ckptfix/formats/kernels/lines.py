"""Decode a matrix one line at a time, so that the floats never leave the first-level cache.

A line is a row or a column, whichever is contiguous in memory.
"""

from typing import Any, NamedTuple

import numpy as np

from ckptfix.formats.kernels.compiler import kernel, part, summing_part
from ckptfix.formats.kernels.vectors import LANES, array_at, bits_of_float, float_from_bits, shift_and_scale

F32, BF16, F16, E4M3, FP4, INT4, INT8 = range(7)
i32, f32 = np.int32, np.float32


class Lines(NamedTuple):
    """Where a matrix lies in memory. Addresses of 0 stand for absent parts."""

    kind: int
    by_column: int
    codes: int
    pitch: int
    scales: int
    """Float32, contiguous, in the order of the lines; so are the zero points."""
    zeros: int
    midpoint: int
    group_size: int
    groups: int
    group_of_column: int


@part
def _fp4(code: Any) -> Any:
    magnitude = i32(code & 7)
    bits = i32(i32(magnitude + 252) << 22) if magnitude > 1 else i32(i32(-magnitude) & 0x3F000000)
    return float_from_bits(i32(bits | i32(i32(code & 8) << 28)))


@part
def _small_float(code: Any, width: int, mantissa: int, bias: int, first_special: int) -> Any:
    magnitude = i32(code & ((1 << (width - 1)) - 1))
    normal = i32(i32(magnitude << (23 - mantissa)) + ((127 - bias) << 23))
    subnormal = bits_of_float(f32(magnitude) * float_from_bits(i32((128 - bias - mantissa) << 23)))
    bits = subnormal if magnitude < (1 << mantissa) else normal
    bits = i32(0x7FC00000) if magnitude >= first_special else bits
    return float_from_bits(i32(bits | i32(i32(code >> (width - 1)) << 31)))


@part
def _read_floats(kind: int, address: int, out: np.ndarray) -> None:
    halves, singles = array_at(address, out.size, np.uint16), array_at(address, out.size, np.float32)
    octets = array_at(address, out.size, np.uint8)
    if kind == BF16:
        for i in range(out.size):
            out[i] = float_from_bits(i32(i32(halves[i]) << 16))
    elif kind == F16:
        for i in range(out.size):
            out[i] = _small_float(i32(halves[i]), 16, 10, 15, 0x7C00)
    elif kind == E4M3:
        for i in range(out.size):
            out[i] = _small_float(i32(octets[i]), 8, 3, 7, 0x7F)
    else:
        for i in range(out.size):
            out[i] = singles[i]


@part
def _decode_column(lines: Lines, column: int, out: np.ndarray) -> None:
    count = out.size
    if lines.kind <= E4M3:
        _read_floats(lines.kind, lines.codes + column * lines.pitch, out)
    if not lines.scales:
        return
    group = column // lines.group_size
    if lines.group_of_column:
        group = array_at(lines.group_of_column, column + 1, np.int32)[column]
    scales = array_at(lines.scales + 4 * group * count, count, np.float32)
    if lines.kind <= E4M3:
        for i in range(count):
            out[i] *= scales[i]
    elif lines.kind == FP4:
        octets, shift = array_at(lines.codes + column // 2 * lines.pitch, count, np.uint8), 4 * (column & 1)
        for i in range(count):
            out[i] = _fp4(i32(i32(octets[i]) >> shift)) * scales[i]
    else:
        bits = 4 if lines.kind == INT4 else 8
        words = array_at(lines.codes + column * bits // 32 * lines.pitch, count, np.uint32)
        shift, mask, midpoint = column * bits & 31, (1 << bits) - 1, f32(lines.midpoint)
        if lines.zeros:
            zeros = array_at(lines.zeros + 4 * group * count, count, np.float32)
            for i in range(count):
                out[i] = (f32(i32(i32(words[i] >> shift) & mask)) - zeros[i]) * scales[i]
        else:
            for i in range(count):
                out[i] = (f32(i32(i32(words[i] >> shift) & mask)) - midpoint) * scales[i]


@part
def _read_row_codes(kind: int, address: int, out: np.ndarray) -> None:
    octets = array_at(address, out.size, np.uint8)
    if kind == FP4:
        for i in range(out.size // 2):
            out[2 * i], out[2 * i + 1] = _fp4(i32(octets[i])), _fp4(i32(i32(octets[i]) >> 4))
    elif kind == INT4:
        for i in range(out.size // 2):
            out[2 * i], out[2 * i + 1] = f32(i32(octets[i] & 15)), f32(i32(octets[i] >> 4))
    elif kind == INT8:
        for i in range(out.size):
            out[i] = f32(octets[i])
    else:
        _read_floats(kind, address, out)


@part
def _decode_row(lines: Lines, row: int, out: np.ndarray) -> None:
    _read_row_codes(lines.kind, lines.codes + row * lines.pitch, out)
    if not lines.scales:
        return
    count, size, midpoint = out.size, lines.group_size, f32(lines.midpoint)
    scales = array_at(lines.scales + 4 * row * lines.groups, lines.groups, np.float32)
    zeros = array_at(lines.zeros + 4 * row * lines.groups, lines.groups, np.float32)
    if lines.group_of_column or size % LANES or count % LANES:
        group_of_column = array_at(lines.group_of_column, count, np.int32)
        for i in range(count):
            group = group_of_column[i] if lines.group_of_column else i // size
            out[i] = (out[i] - (zeros[group] if lines.zeros else midpoint)) * scales[group]
        return
    at = np.int64(out.ctypes.data)
    end = at + 4 * count
    for group in range(lines.groups):
        zero, scale, stop = zeros[group] if lines.zeros else midpoint, scales[group], min(at + 4 * size, end)
        while at < stop:
            shift_and_scale(at, zero, scale)
            at += 4 * LANES


@part
def _decode_line(lines: Lines, index: int, out: np.ndarray) -> None:
    if lines.by_column:
        _decode_column(lines, index, out)
    else:
        _decode_row(lines, index, out)


@kernel
def decode_float32(lines: Lines, out: np.ndarray) -> None:
    for index in range(out.shape[0]):
        _decode_line(lines, index, out[index])


@kernel
def decode_bfloat16(lines: Lines, out: np.ndarray, scratch: np.ndarray) -> None:
    for index in range(out.shape[0]):
        _decode_line(lines, index, scratch)
        halves = out[index]
        for i in range(scratch.size):
            bits = bits_of_float(scratch[i])
            rounded = i32(i32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
            halves[i] = rounded if scratch[i] == scratch[i] else i32(0x7FC0)


@summing_part
def _accumulate(values: np.ndarray, wanted: np.ndarray, across: np.ndarray) -> tuple[Any, Any, Any]:
    energies, errors, overlaps = across[0], across[1], across[2]
    energy = error = overlap = f32(0)
    for i in range(values.size):
        truth = wanted[i]
        miss = values[i] - truth
        energy += truth * truth
        error += miss * miss
        overlap += miss * truth
        energies[i] += truth * truth
        errors[i] += miss * miss
        overlaps[i] += miss * truth
    return energy, error, overlap


@kernel
def sum_differences(ours: Lines, theirs: Lines, along: np.ndarray, across: np.ndarray, scratch: np.ndarray) -> None:
    """Sum truth², miss² and miss x truth along each line and across the lines, where miss = ours - theirs."""
    for index in range(along.shape[1]):
        _decode_line(ours, index, scratch[0])
        _decode_line(theirs, index, scratch[1])
        along[0, index], along[1, index], along[2, index] = _accumulate(scratch[0], scratch[1], across)
