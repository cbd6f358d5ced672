"""The layouts that Marlin and CUTLASS want, and their inverses. `definitions` says the same in plain torch."""

import math

import numpy as np

from ckptfix.formats import kernels
from ckptfix.formats.floats import E4M3_MAX, E4M3_NAN, look_up
from ckptfix.formats.memory import contiguous, pack, unpack
from ckptfix.formats.schemes import round_up

MARLIN_SMALLEST_SCALE = 2.0**-6
MARLIN_GLOBAL_FACTOR = np.float32(2.0**119)
"""The kernel reads FP4 codes as bf16 without moving their exponent, and makes up for it in the global scale."""

_SCALE_ORDER = np.arange(64).reshape(8, 8).T.ravel()
_FP8_SCALE_ORDER = _SCALE_ORDER.reshape(-1, 4)[:, [0, 2, 1, 3]].ravel()
_BIAS_ORDER = np.arange(32).reshape(4, 4, 2).transpose(1, 0, 2).ravel()
# Marlin's scales have five exponent bits and no sign, which adds this much to the byte of a normal E4M3 value.
_EXPONENT_SHIFT = 120
_FIRST_NORMAL = 8
_FROM_MARLIN = np.full(256, E4M3_NAN, np.uint8)
_FROM_MARLIN[_FIRST_NORMAL + _EXPONENT_SHIFT : E4M3_NAN + _EXPONENT_SHIFT] = np.arange(_FIRST_NORMAL, E4M3_NAN)
_FROM_MARLIN[0] = 0


def _reorder(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    return contiguous(values).reshape(-1, order.size).take(order, axis=1).reshape(values.shape)


def _move_tiles_plainly(lines: np.ndarray, tiles: np.ndarray, inverse: bool) -> None:
    # A code's place is (k, half, pair, n, quarter, block, column, odd) in the lines, as in `definitions`.
    digits, order = (lines.shape[0] // 8, 2, 4, lines.shape[1] // 64, 4, 2, 8, 2), (0, 3, 6, 2, 4, 7, 5, 1)
    if inverse:
        codes = unpack(tiles, 4).reshape([digits[axis] for axis in order]).transpose(np.argsort(order))
        lines[:] = pack(codes.reshape(len(lines), -1), 4).view(np.uint8)
    else:
        tiles[:] = pack(unpack(lines, 4).reshape(digits).transpose(order).reshape(len(tiles), -1), 4)


def _move_tiles(lines: np.ndarray, tiles: np.ndarray, inverse: bool) -> None:
    inputs, outputs = 2 * lines.shape[0], lines.shape[1]
    if inputs % 16 or outputs % 64 or tiles.nbytes != lines.nbytes:
        raise ValueError(f"{outputs} x {inputs} is not a whole number of Marlin tiles")
    if kernels.available("shuffles.move_marlin_tiles", inputs * outputs):
        kernels.run("shuffles.move_marlin_tiles", lines, tiles, inputs, outputs, inverse)
    else:
        _move_tiles_plainly(lines, tiles, inverse)


def to_marlin_tiles(codes: np.ndarray) -> np.ndarray:
    """Repack U8 [out, in/2] as Marlin's I32 [in/16, 2 * out]."""
    tiles = np.empty((codes.shape[1] // 8, 2 * codes.shape[0]), np.int32)
    _move_tiles(contiguous(codes.T), tiles, inverse=False)
    return tiles


def from_marlin_tiles(tiles: np.ndarray) -> np.ndarray:
    """Undo `to_marlin_tiles`."""
    lines = np.empty((tiles.shape[0] * 8, tiles.shape[1] // 2), np.uint8)
    _move_tiles(lines, contiguous(tiles), inverse=True)
    return lines.T


def marlin_rescale(largest_scale: float) -> float:
    """Return the power of two that lifts a layer's block scales as far from Marlin's floor as E4M3 allows."""
    return 2.0 ** math.floor(math.log2(E4M3_MAX / largest_scale)) if 0 < largest_scale <= E4M3_MAX else 1.0


def _float_scale_order(groups: int) -> np.ndarray:
    # With one group the kernel scales its outputs, and reads the scales as it reads a bias.
    return _SCALE_ORDER if groups > 1 else _BIAS_ORDER


def to_marlin_scales(scales: np.ndarray) -> np.ndarray:
    """Reorder [out, groups] as Marlin's [groups, out]. They are E4M3 bytes, already rescaled, or 16-bit floats."""
    if scales.itemsize > 1:
        return _reorder(scales.T, _float_scale_order(scales.shape[1]))
    is_normal = (scales >= _FIRST_NORMAL) & (scales < E4M3_NAN)
    return _reorder(((scales + np.uint8(_EXPONENT_SHIFT)) * is_normal).T, _FP8_SCALE_ORDER)


def from_marlin_scales(scales: np.ndarray) -> np.ndarray:
    """Undo `to_marlin_scales`."""
    if scales.itemsize > 1:
        return _reorder(scales, np.argsort(_float_scale_order(scales.shape[0]))).T
    return _reorder(look_up(_FROM_MARLIN, scales), np.argsort(_FP8_SCALE_ORDER)).T


def to_marlin_bias(bias: np.ndarray) -> np.ndarray:
    """Put a bias in the order that Marlin reads."""
    return _reorder(bias, _BIAS_ORDER)


def from_marlin_bias(bias: np.ndarray) -> np.ndarray:
    """Undo `to_marlin_bias`."""
    return _reorder(bias, np.argsort(_BIAS_ORDER))


def swizzled_shape(rows: int, groups: int) -> tuple[int, int]:
    """Return the shape of block scales once they are padded to CUTLASS's tiles."""
    return round_up(rows, 128), round_up(groups, 4)


def swizzle(scales: np.ndarray) -> np.ndarray:
    """Reorder E4M3 bytes [out, groups] as CUTLASS's tiles of 128 rows by 4 groups, padded with zeros."""
    rows, groups = swizzled_shape(*scales.shape)
    padded = np.zeros((rows, groups), np.uint8)
    padded[: scales.shape[0], : scales.shape[1]] = contiguous(scales)
    quads = padded.view(np.uint32).reshape(rows // 128, 4, 32, groups // 4)
    return contiguous(quads.transpose(0, 3, 2, 1)).view(np.uint8).reshape(rows, groups)


def unswizzle(tiles: np.ndarray) -> np.ndarray:
    """Undo `swizzle`, and leave the padding on."""
    rows, groups = tiles.shape
    quads = contiguous(tiles).view(np.uint32).reshape(rows // 128, groups // 4, 32, 4)
    return contiguous(quads.transpose(0, 3, 2, 1)).view(np.uint8).reshape(rows, groups)
