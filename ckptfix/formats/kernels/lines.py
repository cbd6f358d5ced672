"""Decode a matrix a stretch of one line at a time, so that the floats never leave the first-level cache.

A line is a row or a column, whichever is contiguous in memory. Every format decodes into the same scratch floats,
so one loop compares any format with any other.
"""

from typing import Any, NamedTuple

import numpy as np

from ckptfix.formats.kernels import BF16, E4M3, F16, FP4, INT4, LANES, STRETCH
from ckptfix.formats.kernels.compiler import part
from ckptfix.formats.kernels.vectors import add_up_two_lines, array_at, bits_of_float, float_from_bits, widen_and_scale

_LINES_AHEAD = 8
i8, i32, f32 = np.int8, np.int32, np.float32


class Lines(NamedTuple):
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


@part
def _lines_at(address: int) -> Lines:
    fields = array_at(address, 9, np.int64)
    return Lines(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5], fields[6], fields[7], fields[8])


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
    else:
        singles = array_at(line + 4 * start, count, np.float32)
        for i in range(count):
            out[i] = singles[i]


@part
def _decode_column(lines: Lines, column: int, start: int, count: int, target: int, spare: int) -> None:
    out, group = array_at(target, count, np.float32), column // lines.group_size
    if lines.group_of_column:
        group = array_at(lines.group_of_column, column + 1, np.int32)[column]
    offset = group * lines.scale_pitch + 4 * start
    scales, zeros = (
        array_at(lines.scales + offset, count, np.float32),
        array_at(lines.zeros + offset, count, np.float32),
    )
    if lines.kind == FP4:
        octets = array_at(lines.codes + (column >> 1) * lines.pitch + start, count, np.uint8)
        doubled = array_at(spare, count, np.int8)
        if column & 1:
            for i in range(count):
                doubled[i] = _doubled_fp4(i8(octets[i] >> 4))
        else:
            for i in range(count):
                doubled[i] = _doubled_fp4(i8(octets[i]))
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
def _read_row_codes(kind: int, line: int, start: int, count: int, spare: int) -> None:
    """As signed bytes: doubled FP4 values, or integer codes less their midpoint."""
    out, pairs = array_at(spare, count, np.int8), array_at(line + (start >> 1), count >> 1, np.uint8)
    if kind == FP4:
        for i in range(count >> 1):
            out[2 * i], out[2 * i + 1] = _doubled_fp4(i8(pairs[i])), _doubled_fp4(i8(pairs[i] >> 4))
    elif kind == INT4:
        for i in range(count >> 1):
            out[2 * i], out[2 * i + 1] = i8(i8(pairs[i] & 15) - i8(8)), i8(i8(pairs[i] >> 4) - i8(8))
    else:
        octets = array_at(line + start, count, np.uint8)
        for i in range(count):
            out[i] = i8(octets[i] ^ 128)


@part
def _decode_row(lines: Lines, row: int, start: int, count: int, target: int, spare: int) -> None:
    out, line, size = array_at(target, count, np.float32), lines.codes + row * lines.pitch, lines.group_size
    scales = array_at(lines.scales + row * lines.scale_pitch, lines.scale_pitch >> 2, np.float32)
    zeros = array_at(lines.zeros + row * lines.scale_pitch, lines.scale_pitch >> 2, np.float32)
    if lines.kind <= E4M3:
        _read_floats(lines.kind, line, start, count, target)
        scale = scales[0] if lines.scales else f32(1)
        for i in range(count if lines.scales else 0):
            out[i] *= scale
        return
    _read_row_codes(lines.kind, line, start, count, spare)
    half, midpoint = f32(0.5) if lines.kind == FP4 else f32(1), f32(8) if lines.kind == INT4 else f32(128)
    if lines.group_of_column or size % LANES or count % LANES:
        codes, order = array_at(spare, count, np.int8), array_at(lines.group_of_column + 4 * start, count, np.int32)
        for i in range(count):
            group = order[i] if lines.group_of_column else (start + i) // size
            out[i] = (f32(codes[i]) - (zeros[group] - midpoint if lines.zeros else f32(0))) * half * scales[group]
    elif size % (2 * LANES) == 0 and size & (size - 1) == 0 and count % (2 * LANES) == 0 and not lines.zeros:
        shift = (bits_of_float(f32(size)) >> 23) - 127
        for i in range(0, count, 2 * LANES):
            scale = scales[np.uint64((start + i) >> shift)] * half
            widen_and_scale(spare + i, target + 4 * i, f32(0), scale)
            widen_and_scale(spare + i + LANES, target + 4 * (i + LANES), f32(0), scale)
    else:
        group, i = start // size, 0
        while i < count:
            zero, stop = zeros[group] - midpoint if lines.zeros else f32(0), min((group + 1) * size - start, count)
            while i < stop:
                widen_and_scale(spare + i, target + 4 * i, zero, scales[group] * half)
                i += LANES
            group += 1


@part
def _decode(lines: Lines, index: int, start: int, count: int, target: int, spare: int) -> None:
    if lines.by_column:
        _decode_column(lines, index, start, count, target, spare)
    else:
        _decode_row(lines, index, start, count, target, spare)


def decode_float32(layout: int, total: int, length: int, target: int, scratch: int) -> None:
    lines = _lines_at(layout)
    for index in range(total):
        for start in range(0, length, STRETCH):
            _decode(lines, index, start, min(STRETCH, length - start), target + 4 * (index * length + start), scratch)


def decode_bfloat16(layout: int, total: int, length: int, target: int, scratch: int) -> None:
    lines, values = _lines_at(layout), array_at(scratch, STRETCH, np.float32)
    for index in range(total):
        for start in range(0, length, STRETCH):
            count = min(STRETCH, length - start)
            _decode(lines, index, start, count, scratch, scratch + 4 * STRETCH)
            halves = array_at(target + 2 * (index * length + start), count, np.uint16)
            for i in range(count):
                bits = bits_of_float(values[i])
                rounded = i32(i32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
                halves[i] = rounded if values[i] == values[i] else i32(0x7FC0)


@part
def _ahead(lines: Lines, index: int, start: int, length: int) -> tuple[int, int]:
    """Where the codes of a few lines on lie, and how many bytes of them go with each LANES places of two lines."""
    sharing = (2 if lines.kind == FP4 else 8 if lines.kind == INT4 else 4) if lines.kind > E4M3 else 1
    per_line = lines.pitch // sharing if lines.by_column else lines.pitch
    step = 2 * LANES * per_line // length
    return lines.codes + (index + _LINES_AHEAD) * per_line + start // LANES * step, step


def sum_differences(first: int, second: int, total: int, length: int, by_line: int, across: int, scratch: int) -> None:
    """With miss = ours - theirs, add up theirs², miss² and miss x theirs along each line and across the lines.

    `by_line` is float64 [total, 3], and `across` float32 [3, length rounded up to LANES]. Two lines go at once,
    which halves the traffic to `across`.
    """
    ours, theirs, along = _lines_at(first), _lines_at(second), array_at(by_line, (total, 3), np.float64)
    pitch, spare = 4 * STRETCH, scratch + 16 * STRETCH
    for index in range(0, total, 2):
        present = min(2, total - index)
        for start in range(0, length, STRETCH):
            count = min(STRETCH, length - start)
            if present == 1 or count % LANES:
                array_at(scratch, 4 * STRETCH, np.float32).fill(0)
            for line in range(present):
                _decode(ours, index + line, start, count, scratch + line * pitch, spare)
                _decode(theirs, index + line, start, count, scratch + (2 + line) * pitch, spare)
            ahead = _ahead(ours, index, start, length), _ahead(theirs, index, start, length)
            totals = across + 4 * start, 4 * LANES * ((length + LANES - 1) // LANES)
            sums = add_up_two_lines((count + LANES - 1) // LANES, (scratch, pitch), totals, ahead)
            for term in range(3 * present):
                along[index + term // 3, term % 3] += sums[term]
