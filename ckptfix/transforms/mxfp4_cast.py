"""MXFP4 as NVFP4: the same codes, each scale repeated for two groups of 16, and a power of two as the global scale.

E4M3 holds the 18 powers of two from 2^-9 to 2^8. Matrices whose exponents span no more than that keep every value.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ckptfix.formats.floats import E8M0_ONE, FP4_VALUES, from_float32, look_up
from ckptfix.formats.memory import contiguous
from ckptfix.formats.schemes import Mxfp4, Nvfp4
from ckptfix.models.matrix import Matrix
from ckptfix.storage.arrays import Computed, constant

_HIGHEST, _LOWEST = 8, -9
_LOWEST_NORMAL = -6
_BLOCK_BYTES = Mxfp4.group_size // 2
# Keeps the global scale, and its reciprocal, within float32.
_LOWEST_TOP = 16


class ExponentRange(NamedTuple):
    """The stored exponents of the blocks that hold any weight."""

    lowest: int = E8M0_ONE
    highest: int = E8M0_ONE

    @property
    def fits(self) -> bool:
        """Whether NVFP4 holds them all."""
        return self.highest - self.lowest <= _HIGHEST - _LOWEST


def _range_of(matrix: Matrix, skips_empty_blocks: bool) -> tuple[int, int]:
    assert matrix.scales is not None
    exponents = matrix.scales.read()
    if skips_empty_blocks:
        blocks = contiguous(matrix.codes.read()).reshape(*exponents.shape, _BLOCK_BYTES)
        exponents = exponents[(blocks & 0x77).any(axis=2)]
    return int(exponents.min(initial=255)), int(exponents.max(initial=_LOWEST_TOP))


def exponent_range(matrices: Sequence[Matrix]) -> ExponentRange:
    """Measure matrices that must share a global scale. A block of zeros may have any exponent, and does not count."""
    for skips_empty_blocks in (False, True):  # The second pass reads the codes too, and few matrices need it.
        lowest, highest = zip(*(_range_of(matrix, skips_empty_blocks) for matrix in matrices), strict=True)
        if max(highest) - min(lowest) <= _HIGHEST - _LOWEST_NORMAL:
            break
    return ExponentRange(min(lowest), max(highest))


def _shrinking_table() -> np.ndarray:
    """[shift, byte]: the two codes nearest to those of the byte, once their values are halved `shift` times."""
    sizes = np.array(FP4_VALUES[:8])
    nearest = np.array([np.abs(sizes[:, None] / 2**shift - sizes).argmin(axis=1) for shift in range(6)])
    codes = np.concatenate([nearest, nearest + 8], axis=1)
    return np.asarray(codes[:, None, :] | codes[:, :, None] << 4, np.uint8).reshape(len(codes), 256)


def _rounded_codes(top: int, codes: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    table = _shrinking_table()
    shifts = (top - (_HIGHEST - _LOWEST) - exponents.astype(np.int16)).clip(0, len(table) - 1).astype(np.uint8)
    return np.asarray(table[shifts.repeat(_BLOCK_BYTES, axis=1), codes])


def _block_scales(table: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    return look_up(table, exponents).repeat(2, axis=1)


def as_nvfp4(exponents: ExponentRange, matrix: Matrix) -> Matrix:
    """Cast a matrix whose exponents lie in this range. Blocks below what NVFP4 holds are rounded to its least scale."""
    assert matrix.scales is not None
    powers = (np.arange(256) - exponents.highest + _HIGHEST).clip(_LOWEST, _HIGHEST)
    table = from_float32(np.exp2(powers).astype(np.float32), "F8_E4M3")
    rows, groups = matrix.scales.shape
    scales = Computed("F8_E4M3", (rows, 2 * groups), partial(_block_scales, table), matrix.scales, rowwise=True)
    codes = matrix.codes
    if not exponents.fits:
        codes = Computed(
            "U8", codes.shape, partial(_rounded_codes, exponents.highest), codes, matrix.scales, rowwise=True
        )
    global_scale = constant(np.array(2.0 ** (exponents.highest - E8M0_ONE - _HIGHEST), np.float32), "F32")
    return replace(matrix.reformatted(Nvfp4(), codes, scales), global_scale=global_scale)
