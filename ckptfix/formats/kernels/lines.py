"""Decode a matrix a stretch of one line at a time, so that the floats never leave the first-level cache.

A line is a row or a column, whichever is contiguous in memory. Every format decodes into the same scratch floats.
"""

from typing import Any, NamedTuple

import numpy as np

from ckptfix.formats.kernels import BF16, E4M3, E5M2, F16, FP4, INT4, INT8, LANES, STRETCH
from ckptfix.formats.kernels.compiler import part
from ckptfix.formats.kernels.vectors import array_at, bits_of_float, call_kernel, float_from_bits, widen_and_scale

i8, i32, f32 = np.int8, np.int32, np.float32


class MatrixInMemory(NamedTuple):
    """Where a matrix lies in memory. Addresses of 0 stand for absent parts."""

    kind: int
    by_column: int
    codes: int
    pitch: int
    scales: int
    """Float32, contiguous, in the order of the lines; so are the zero points."""
    scale_pitch: int
    zeros: int
    group_size: int
    group_of_column: int
    decoder: int
    """The compiled `decode_stretch`. Other kernels call it there, since a copy in each would take long to compile."""
    address: int


@part
def lines_at(address: int) -> MatrixInMemory:
    """Read a matrix's description from memory."""
    at = array_at(address, 10, np.int64)
    return MatrixInMemory(at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7], at[8], at[9], address)


@part
def _doubled_fp4(code: Any) -> Any:
    """Twice the value of the low nibble, which is a whole number, so that 32 are worked out at once as bytes."""
    one = i8(code & 7)
    two = i8(i8(one + one) - i8(4))
    magnitude = max(one, max(two, i8(i8(two + two) - i8(8))))
    return i8(-magnitude) if i8(code & 8) else magnitude


@part
def _small_float(code: Any, width: int, mantissa: int, bias: int, first_special: int) -> Any:
    magnitude = i32(code & ((1 << (width - 1)) - 1))
    normal = i32(i32(magnitude << (23 - mantissa)) + ((127 - bias) << 23))
    subnormal = bits_of_float(f32(magnitude) * float_from_bits(i32((128 - bias - mantissa) << 23)))
    bits = subnormal if magnitude < (1 << mantissa) else normal
    bits = i32(normal | 0x7F800000) if magnitude >= first_special else bits
    return float_from_bits(i32(bits | i32(i32(code >> (width - 1)) << 31)))


@part
def log2(power_of_two: int) -> int:
    """Return the exponent of a power of two."""
    exponent: int = (bits_of_float(f32(power_of_two)) >> 23) - 127
    return exponent


@part
def _read_floats(kind: int, line: int, start: int, count: int, target: int) -> None:
    out = array_at(target, count, np.float32)
    halves, octets = array_at(line + 2 * start, count, np.uint16), array_at(line + start, count, np.uint8)
    if kind == BF16:
        for i in range(count):
            out[i] = float_from_bits(i32(i32(halves[i]) << 16))
    elif kind == F16:
        for i in range(count):
            out[i] = _small_float(i32(halves[i]), 16, 10, 15, 0x7C00)
    elif kind == E4M3:
        for i in range(count):
            out[i] = _small_float(i32(octets[i]), 8, 3, 7, 0x7F)
    elif kind == E5M2:
        for i in range(count):
            out[i] = _small_float(i32(octets[i]), 8, 2, 15, 0x7C)
    else:
        singles = array_at(line + 4 * start, count, np.float32)
        for i in range(count):
            out[i] = singles[i]


@part
def read_fp4_column(lines: MatrixInMemory, column: int, start: int, count: int, target: int) -> None:
    """Read a stretch of one column of FP4 codes."""
    octets = array_at(lines.codes + (column >> 1) * lines.pitch + start, count, np.uint8)
    doubled = array_at(target, count, np.int8)
    if column & 1:
        for i in range(count):
            doubled[i] = _doubled_fp4(i8(octets[i] >> 4))
    else:
        for i in range(count):
            doubled[i] = _doubled_fp4(i8(octets[i]))


@part
def column_offset(lines: MatrixInMemory, column: int, start: int) -> int:
    """Into the scales, and into the zero points."""
    group = column // lines.group_size
    if lines.group_of_column:
        group = array_at(lines.group_of_column, column + 1, np.int32)[column]
    return group * lines.scale_pitch + 4 * start


@part
def _decode_column(lines: MatrixInMemory, column: int, start: int, count: int, target: int, spare: int) -> None:
    out, offset = array_at(target, count, np.float32), column_offset(lines, column, start)
    scales = array_at(lines.scales + offset, count, np.float32)
    zeros = array_at(lines.zeros + offset, count, np.float32)
    if lines.kind == FP4:
        read_fp4_column(lines, column, start, count, spare)
        doubled = array_at(spare, count, np.int8)
        for i in range(count):
            out[i] = f32(doubled[i]) * f32(0.5) * scales[i]
    elif lines.kind <= E4M3:
        _read_floats(lines.kind, lines.codes + column * lines.pitch, start, count, target)
        for i in range(count if lines.scales else 0):
            out[i] *= scales[i]
    else:
        bits = 4 if lines.kind == INT4 else 8
        words = array_at(lines.codes + (column * bits >> 5) * lines.pitch + 4 * start, count, np.uint32)
        shift, mask, midpoint = column * bits & 31, (1 << bits) - 1, f32(1 << (bits - 1))
        if lines.zeros:
            for i in range(count):
                out[i] = (f32(i32(i32(words[i] >> shift) & mask)) - zeros[i]) * scales[i]
        else:
            for i in range(count):
                out[i] = (f32(i32(i32(words[i] >> shift) & mask)) - midpoint) * scales[i]


@part
def read_row_codes(kind: int, line: int, start: int, count: int, spare: int) -> None:
    """Read codes as signed bytes: FP4 values, or integers less their midpoint. Those of four bits are doubled."""
    out, pairs = array_at(spare, count, np.int8), array_at(line + (start >> 1), count >> 1, np.uint8)
    if kind == FP4:
        for i in range(count >> 1):
            out[2 * i], out[2 * i + 1] = _doubled_fp4(i8(pairs[i])), _doubled_fp4(i8(pairs[i] >> 4))
    elif kind == INT4:
        for i in range(count >> 1):
            out[2 * i], out[2 * i + 1] = i8(i8(pairs[i] << 1 & 30) - i8(16)), i8(i8(pairs[i] >> 3 & 30) - i8(16))
    else:
        octets = array_at(line + start, count, np.uint8)
        for i in range(count):
            out[i] = i8(octets[i] ^ 128)


@part
def _decode_row(lines: MatrixInMemory, row: int, start: int, count: int, target: int, spare: int) -> None:
    out, line, size = array_at(target, count, np.float32), lines.codes + row * lines.pitch, lines.group_size
    scales = array_at(lines.scales + row * lines.scale_pitch, lines.scale_pitch >> 2, np.float32)
    zeros = array_at(lines.zeros + row * lines.scale_pitch, lines.scale_pitch >> 2, np.float32)
    if lines.kind <= E4M3:
        _read_floats(lines.kind, line, start, count, target)
        group, done = start // size, 0
        while lines.scales and done < count:
            length = min((group + 1) * size - start, count) - done
            values, scale = array_at(target + 4 * done, length, np.float32), scales[group]
            for i in range(length):
                values[i] *= scale
            group, done = group + 1, done + length
        return
    read_row_codes(lines.kind, line, start, count, spare)
    half, midpoint = (f32(1), f32(128)) if lines.kind == INT8 else (f32(0.5), f32(8))
    if lines.group_of_column or size % LANES or count % LANES:
        codes, order = array_at(spare, count, np.int8), array_at(lines.group_of_column + 4 * start, count, np.int32)
        for i in range(count):
            group = order[i] if lines.group_of_column else (start + i) // size
            out[i] = (f32(codes[i]) * half - (zeros[group] - midpoint if lines.zeros else f32(0))) * scales[group]
    elif size & (size - 1) == 0 and not lines.zeros:
        shift = log2(size)
        for i in range(0, count, LANES):
            widen_and_scale(spare + i, target + 4 * i, f32(0), scales[np.uint64((start + i) >> shift)] * half)
    else:
        group, i = start // size, 0
        while i < count:
            zero = (zeros[group] - midpoint) / half if lines.zeros else f32(0)
            stop = min((group + 1) * size - start, count)
            while i < stop:
                widen_and_scale(spare + i, target + 4 * i, zero, scales[group] * half)
                i += LANES
            group += 1


def decode_stretch(layout: int, index: int, start: int, count: int, target: int, spare: int) -> None:
    """Decode a stretch of one line. Other kernels call this one by its address."""
    lines = lines_at(layout)
    if lines.by_column:
        _decode_column(lines, index, start, count, target, spare)
    else:
        _decode_row(lines, index, start, count, target, spare)


@part
def decode(lines: MatrixInMemory, index: int, start: int, count: int, target: int, spare: int) -> None:
    """Decode a stretch of one line, through the kernel that the matrix's description names."""
    call_kernel(lines.decoder, (lines.address, index, start, count, target, spare))


def decode_float32(layout: int, total: int, length: int, target: int, scratch: int) -> None:
    """Decode a whole matrix to float32."""
    lines = lines_at(layout)
    for index in range(total):
        for start in range(0, length, STRETCH):
            decode(lines, index, start, min(STRETCH, length - start), target + 4 * (index * length + start), scratch)


def decode_bfloat16(layout: int, total: int, length: int, target: int, scratch: int) -> None:
    """Decode a whole matrix to bf16."""
    lines, values = lines_at(layout), array_at(scratch, STRETCH, np.float32)
    for index in range(total):
        for start in range(0, length, STRETCH):
            count = min(STRETCH, length - start)
            decode(lines, index, start, count, scratch, scratch + 4 * STRETCH)
            halves = array_at(target + 2 * (index * length + start), count, np.uint16)
            for i in range(count):
                bits = bits_of_float(values[i])
                rounded = i32(i32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
                halves[i] = rounded if values[i] == values[i] else i32(0x7FC0)
