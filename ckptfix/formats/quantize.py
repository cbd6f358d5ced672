"""Quantize to MXFP4 or symmetric int8, in groups of 32, with the scales that give the least squared error."""

import numpy as np

from ckptfix.formats import kernels, plain_rounding
from ckptfix.formats.memory import bytes_to_words, contiguous
from ckptfix.formats.schemes import Integer, Mxfp4, ceil_div

INT8 = Integer(bits=8, group_size=32)


def best_scales(values: np.ndarray, scheme: Mxfp4 | Integer) -> np.ndarray:
    """Return float32 scales [out, groups] for float32 weights [out, in]."""
    rows, columns = values.shape
    lines, is_fp4 = contiguous(values.T).astype(np.float32, copy=False), isinstance(scheme, Mxfp4)
    if not kernels.available("rounding.search_scales", lines.size):
        return plain_rounding.search_scales(lines, is_fp4).T
    scales = np.empty((ceil_div(columns, scheme.group_size), rows), np.float32)
    kernels.run("rounding.search_scales", lines, scales, columns, rows, is_fp4, np.empty((5, rows), np.float32))
    return scales.T


def _fp4_codes(lines: np.ndarray, scales: np.ndarray) -> np.ndarray:
    if not kernels.available("rounding.round_to_fp4", lines.size):
        return plain_rounding.round_to_fp4(lines, scales)
    codes = np.empty((lines.shape[0] // 2, lines.shape[1]), np.uint8)
    kernels.run("rounding.round_to_fp4", lines, scales, *lines.shape, codes)
    return codes


def _int8_codes(lines: np.ndarray, scales: np.ndarray) -> np.ndarray:
    if not kernels.available("rounding.round_to_int8", lines.size):
        return plain_rounding.round_to_int8(lines, scales)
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
