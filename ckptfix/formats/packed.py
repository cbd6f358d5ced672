"""A matrix in memory, still packed, and the two things done with one: decoding it and comparing it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckptfix.formats import kernels
from ckptfix.formats.floats import CONTAINERS, E8M0_VALUES, from_float32, is_column_major, look_up
from ckptfix.formats.kernels import LANES, STRETCH
from ckptfix.formats.memory import contiguous
from ckptfix.formats.schemes import Dense, Format, ceil_div, round_up

_CACHE_LINE = 64
_BAND_LINES = 64
_KERNEL_KINDS = {
    **{"f32": kernels.F32, "bf16": kernels.BF16, "f16": kernels.F16, "f8_e5m2": kernels.E5M2},
    **dict.fromkeys(("f8_e4m3", "fp8", "mxfp8"), kernels.E4M3),
    **dict.fromkeys(("fp4", "nvfp4", "mxfp4"), kernels.FP4),
    **{"int4": kernels.INT4, "int8": kernels.INT8},
}
_LINES_AT_ONCE = 64


@dataclass(frozen=True)
class Packed:
    """Logically [out, in], in either memory order."""

    format: Format
    codes: np.ndarray
    scales: np.ndarray | None = None
    """Float32 [out, groups], with any global scale multiplied in."""
    zeros: np.ndarray | None = None
    group_of_column: np.ndarray | None = None
    column_factors: np.ndarray | None = None
    """Float32 [in], which multiply the decoded columns."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * self.format.codes_per_word

    def rows(self, cut: slice) -> "Packed":
        scales, zeros = (None if part is None else part[cut] for part in (self.scales, self.zeros))
        return Packed(self.format, self.codes[cut], scales, zeros, self.group_of_column, self.column_factors)

    def _columns(self, cut: slice) -> "Packed":
        """The cut starts on a word and on a group."""
        size, per_word = self.format.group_size, self.format.codes_per_word
        is_in_order = size and self.group_of_column is None
        groups = slice(cut.start // size, ceil_div(cut.stop, size)) if is_in_order else slice(None)
        scales, zeros = (None if part is None else part[:, groups] for part in (self.scales, self.zeros))
        order, factors = (None if part is None else part[cut] for part in (self.group_of_column, self.column_factors))
        codes = self.codes[:, cut.start // per_word : cut.stop // per_word]
        return Packed(self.format, codes, scales, zeros, order, factors)

    def bands(self, weights: int) -> Iterator[tuple[slice, slice, "Packed"]]:
        """Cut the matrix into bands of about so many weights that each lie together in memory, with their places."""
        rows, columns = self.shape
        whole = slice(None)
        if is_column_major(self.codes):
            step = round_up(ceil_div(weights, rows), math.lcm(self.format.group_size or 1, _BAND_LINES))
            for cut in (slice(start, start + step) for start in range(0, columns, step)):
                yield whole, cut, self._columns(cut)
        else:
            step = round_up(ceil_div(weights, columns), _BAND_LINES)
            for cut in (slice(start, start + step) for start in range(0, rows, step)):
                yield cut, whole, self.rows(cut)


class Sums(NamedTuple):
    """With miss = ours - theirs: the sums of theirs², miss² and miss x theirs, as float64 [3, n]."""

    by_row: np.ndarray
    by_column: np.ndarray


def _kernel_kind(scheme: Format) -> int | None:
    """The vector kernel that decodes this format, if there is one."""
    return _KERNEL_KINDS.get(scheme.name)


def decode_plainly(matrix: Packed) -> np.ndarray:
    """Return the values as float32, from the format's definition alone."""
    scheme, columns = matrix.format, matrix.shape[1]
    group = matrix.group_of_column
    if group is None:
        group = np.arange(columns) // (scheme.group_size or columns)
    zeros = np.float32(scheme.zero_point) if matrix.zeros is None else matrix.zeros[:, group].astype(np.float32)
    with np.errstate(all="ignore"):
        values: np.ndarray = scheme.code_values(matrix.codes) - zeros
        if matrix.scales is not None:
            values *= matrix.scales[:, group]
        if matrix.column_factors is not None:
            values *= matrix.column_factors
    return values


def _check_bounds(matrix: Packed, group_size: int) -> None:
    """The kernels trust these shapes, so a slip must stop here and not read foreign memory."""
    rows, columns = matrix.shape
    groups = ceil_div(columns, group_size)
    order = matrix.group_of_column
    if matrix.scales is None and not isinstance(matrix.format, Dense):
        raise ValueError(f"{matrix.format} without scales")
    if order is not None and matrix.scales is not None:
        groups = matrix.scales.shape[1]
        if order.shape != (columns,) or order.min() < 0 or order.max() >= groups:
            raise ValueError("group indices out of range")
    if any(part is not None and part.shape != (rows, groups) for part in (matrix.scales, matrix.zeros)):
        raise ValueError(f"scales or zero points do not fit {matrix.format} {matrix.shape}")


def _lines(matrix: Packed, by_column: bool) -> tuple[np.ndarray, list[np.ndarray | None]]:
    """The matrix as the fields of `kernels.lines.MatrixInMemory`, and the arrays that must outlive the call."""

    def in_line_order(part: np.ndarray | None) -> np.ndarray | None:
        return None if part is None else contiguous(part.T if by_column else part).astype(np.float32, copy=False)

    if _kernel_kind(matrix.format) is None or matrix.column_factors is not None:
        matrix = Packed(Dense("F32"), decode_plainly(matrix))
    scheme = matrix.format
    group_size = scheme.group_size or matrix.shape[1]
    _check_bounds(matrix, group_size)
    codes = matrix.codes.T if by_column else matrix.codes
    if codes.strides[1] != codes.itemsize:
        codes = contiguous(codes)
    order = None if matrix.group_of_column is None else np.ascontiguousarray(matrix.group_of_column, np.int32)
    parts = [codes, in_line_order(matrix.scales), in_line_order(matrix.zeros), order]
    codes_at, scales_at, zeros_at, order_at = (0 if part is None else kernels.address_of(part) for part in parts)
    scale_pitch = 0 if parts[1] is None else 4 * parts[1].shape[1]
    layout = (codes_at, codes.strides[0], scales_at, scale_pitch, zeros_at, group_size, order_at)
    return np.array([_kernel_kind(scheme), by_column, *layout, kernels.load(kernels.DECODER).address], np.int64), parts


def _aligned_zeros(size: int) -> np.ndarray:
    """A vector that straddles two cache lines is slow to store."""
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    return memory[-kernels.address_of(memory) % _CACHE_LINE :][:size]


def _scratch() -> np.ndarray:
    return _aligned_zeros(kernels.SCRATCH_BYTES)


def decode(matrix: Packed, dtype: str = "F32", by_column: bool | None = None) -> np.ndarray:
    """Return the values as F32 or BF16, in the memory order of the codes unless `by_column` says otherwise."""
    by_column = is_column_major(matrix.codes) if by_column is None else by_column
    kernel = "lines.decode_bfloat16" if dtype == "BF16" else "lines.decode_float32"
    if not kernels.available(kernel, math.prod(matrix.shape)):
        return np.asarray(from_float32(decode_plainly(matrix), dtype), order="F" if by_column else "C")
    lines, _alive = _lines(matrix, by_column)
    out = np.empty(matrix.shape[::-1] if by_column else matrix.shape, CONTAINERS[dtype])
    kernels.run(kernel, lines, *out.shape, out, _scratch())
    return out.T if by_column else out


def widen_scales(stored: np.ndarray, dtype: str, factors: np.ndarray | None = None, to: str = "F32") -> np.ndarray:
    """Block scales as F32 or BF16, each row times its factor; `factors` is float32 [out, 1]."""
    if dtype == "F8_E8M0":
        stored = look_up(E8M0_VALUES, stored)
        dtype = "F32"
    return decode(Packed(Dense(dtype), stored, factors), to)


def _sum_in_kernel(ours: Packed, theirs: Packed, by_column: bool) -> tuple[np.ndarray, np.ndarray]:
    count, length = ours.shape[::-1] if by_column else ours.shape
    first, _alive = _lines(ours, by_column)
    second, _also_alive = _lines(theirs, by_column)
    along = np.zeros((count, 3), np.float64)
    across = _aligned_zeros(12 * round_up(length, kernels.STEP)).view(np.float32).reshape(3, -1)
    kernels.run("differences.sum_differences", first, second, count, length, along, across, _scratch())
    return along.T, across[:, :length]


def sum_differences(ours: Packed, theirs: Packed) -> Sums:
    """Sum the differences by row and by column. One float32 sum over a whole matrix would be wrong at real sizes."""
    if ours.shape != theirs.shape:
        raise ValueError(f"cannot compare {ours.shape} with {theirs.shape}")
    # Where the memory orders differ, the side with fewer bytes is the one transposed.
    by_column = is_column_major(max(theirs.codes, ours.codes, key=lambda codes: codes.nbytes))
    if kernels.available("differences.sum_differences", math.prod(ours.shape)):
        along, across = _sum_in_kernel(ours, theirs, by_column)
    else:
        sides = (decode_plainly(side) for side in (ours, theirs))
        along, across = _sum_plainly(*(side.T if by_column else side for side in sides))
    sums = (np.ascontiguousarray(along), across.astype(np.float64))
    return Sums(*sums[::-1]) if by_column else Sums(*sums)


def _add_in_turn(total: np.ndarray, products: np.ndarray) -> None:
    """Add exact products to float32 sums, rounding once for each as a fused multiply-add does."""
    for product in products:
        np.add(total, product, out=total, casting="same_kind")


def _sum_of_stretch(products: np.ndarray) -> np.ndarray:
    """From [lines, 3, places] to [lines, 3]: each lane by itself, and then half of the lanes onto the others."""
    lanes = np.zeros((*products.shape[:2], LANES), np.float32)
    _add_in_turn(lanes, np.moveaxis(products.reshape(*products.shape[:2], -1, LANES), 2, 0))
    while half := lanes.shape[2] // 2:
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes[..., 0]


def _sum_plainly(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of float32 [lines, length], sum theirs², miss² and miss x theirs along each line and across the lines.

    It adds in the kernel's order, since a manifest keeps the figures.
    """
    count, length = ours.shape
    along = np.zeros((count, 3))
    across = np.zeros((3, length + -length % LANES), np.float32)
    with np.errstate(all="ignore"):
        for band in (slice(start, start + _LINES_AT_ONCE) for start in range(0, count, _LINES_AT_ONCE)):
            wanted = theirs[band].astype(np.float64)
            miss = (ours[band] - theirs[band]).astype(np.float64)
            products = np.zeros((len(wanted), *across.shape))
            for term, factors in enumerate(((wanted, wanted), (miss, miss), (miss, wanted))):
                np.multiply(*factors, out=products[:, term, :length])
            _add_in_turn(across, products)
            for start in range(0, length, STRETCH):
                along[band] += _sum_of_stretch(products[..., start : start + STRETCH])
    return along.T, across[:, :length]
