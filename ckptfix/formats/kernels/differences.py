"""Compare two matrices of any formats line by line, decoding no more of them into memory than is needed."""

from typing import Any

import numpy as np
from numba.core.codegen import get_host_cpu_features

from ckptfix.formats.kernels import BF16, E4M3, FP4, INT4, LANES, STEP, STRETCH
from ckptfix.formats.kernels.compiler import part
from ckptfix.formats.kernels.lines import (
    MatrixInMemory,
    column_offset,
    decode,
    lines_at,
    log2,
    read_fp4_column,
    read_row_codes,
)
from ckptfix.formats.kernels.sums import BYTES, FLOATS, GROUPED_BYTES, HALVES, NIBBLES, two_line_adder
from ckptfix.formats.kernels.vectors import array_at

_BAND = 4
REGISTER_FLOATS = 16 if "+avx512f" in get_host_cpu_features() else 8
add_up_two_lines = two_line_adder(REGISTER_FLOATS)


@part
def _encoding(lines: MatrixInMemory) -> int:
    """The nearest to the stored bytes that `add_up_two_lines` reads."""
    size = lines.group_size
    if lines.kind == BF16 and not lines.scales:
        return HALVES
    if (lines.kind != FP4 and lines.kind != INT4) or lines.zeros:
        return FLOATS
    if lines.by_column:
        return BYTES if lines.kind == FP4 else NIBBLES
    return FLOATS if lines.group_of_column or size % LANES or STRETCH % size else GROUPED_BYTES


@part
def _run(lines: MatrixInMemory, encoding: int, index: int, start: int, count: int, target: int, spare: int) -> Any:
    if encoding == HALVES:
        return encoding, lines.codes + index * lines.pitch + 2 * start, 0, 0
    if encoding == BYTES:
        read_fp4_column(lines, index, start, count, target)
        return encoding, target, lines.scales + column_offset(lines, index, start), 0
    if encoding == GROUPED_BYTES:
        read_row_codes(lines.kind, lines.codes + index * lines.pitch, start, count, target)
        shift = log2(lines.group_size)
        return encoding, target, lines.scales + index * lines.scale_pitch + 4 * (start >> shift), shift
    if encoding == NIBBLES:
        words = lines.codes + (index >> 3) * lines.pitch + 4 * start
        return encoding, words, lines.scales + column_offset(lines, index, start), 4 * (index & 7)
    decode(lines, index, start, count, target, spare)
    return encoding, target, 0, 0


@part
def _two_runs(
    lines: MatrixInMemory, encoding: int, index: int, present: int, start: int, count: int, scratch: int
) -> Any:
    """A missing second line, and the places past `count`, are zeros."""
    if present == 1 or count % STEP:
        encoding = FLOATS
        array_at(scratch, 2 * STRETCH, np.float32).fill(0)
    first = second = (encoding, scratch + 4 * STRETCH, 0, 0)
    for line in range(present):
        run = _run(lines, encoding, index + line, start, count, scratch + 4 * STRETCH * line, scratch + 8 * STRETCH)
        first, second = (first, run) if line else (run, second)
    return first, second


@part
def _ahead(lines: MatrixInMemory, index: int, start: int, length: int) -> tuple[int, int]:
    """Where the codes of the next band lie, and how many bytes of them go with LANES places of two lines."""
    sharing = (2 if lines.kind == FP4 else 8 if lines.kind == INT4 else 4) if lines.kind > E4M3 else 1
    per_line = lines.pitch // sharing if lines.by_column else lines.pitch
    step = 2 * LANES * per_line // length
    return lines.codes + (index + _BAND) * per_line + start // LANES * step, step


def sum_differences(first: int, second: int, total: int, length: int, by_line: int, across: int, scratch: int) -> None:
    """With miss = ours - theirs, add up theirs², miss² and miss x theirs along each line and across the lines.

    `by_line` is float64 [total, 3], and `across` float32 [3, length rounded up to STEP]. Two lines go at once,
    which halves the traffic to `across`, and a band of them before the next stretch, which keeps it in cache.
    """
    ours, theirs, along = lines_at(first), lines_at(second), array_at(by_line, (total, 3), np.float64)
    encodings = _encoding(ours), _encoding(theirs)
    for band in range(0, total, _BAND):
        for start in range(0, length, STRETCH):
            count = min(STRETCH, length - start)
            totals = across + 4 * start, 4 * STEP * ((length + STEP - 1) // STEP)
            for index in range(band, min(band + _BAND, total), 2):
                present = min(2, total - index)
                mine = _two_runs(ours, encodings[0], index, present, start, count, scratch)
                wanted = _two_runs(theirs, encodings[1], index, present, start, count, scratch + 9 * STRETCH)
                ahead = _ahead(ours, index, start, length), _ahead(theirs, index, start, length)
                sums = add_up_two_lines((count + STEP - 1) // STEP * (STEP // LANES), mine, wanted, totals, ahead)
                for term in range(3 * present):
                    along[index + term // 3, term % 3] += sums[term]
