"""Scan every scale and every dense value. Nothing is sampled."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cache, partial
from math import inf, isfinite

import numpy as np

from ckptfix.findings import Finding, finding
from ckptfix.formats.floats import E4M3_MAX, E4M3_NAN, FP4_MAX, is_usable_scale, largest_magnitude
from ckptfix.formats.schemes import Fp8, Integer, Nvfp4
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.progress import Progress
from ckptfix.storage.arrays import Array, Stored, View
from ckptfix.storage.numeric import scalar
from ckptfix.workers import Team

Faults = dict[str, list[Finding]]
"""Findings by the model's name for the matrix or tensor, which a repair needs."""

# The largest weight of a trained matrix lies well within these; the last bound is for accepting a reciprocal.
_ABSURDLY_LARGE, _ABSURDLY_SMALL, _ORDINARY = 3e4, 1e-12, (1e-4, 64.0)
_SCAN_BYTES = 1 << 23
_UNITS_IN_A_TASK = 16
_NO_REPAIR = "Download or export the checkpoint again."


@dataclass(frozen=True)
class _Scan:
    largest: float
    """Among the finite values of E4M3 scales; elsewhere infinite if any value is not finite."""
    not_finite: bool = False
    negative: bool = False


def _scan(array: Array) -> _Scan:
    largest = max(largest_magnitude(piece.read(), array.dtype) for piece in array.pieces(_SCAN_BYTES))
    return _Scan(largest, not_finite=largest == inf)


def _scan_block_scales(array: Array) -> _Scan:
    if array.dtype != "F8_E4M3":
        return _scan(array)
    stored = array.read()
    if (top := stored.max()) < E4M3_NAN:
        return _Scan(largest_magnitude(top.reshape(1), array.dtype))
    nan = (stored & E4M3_NAN) == E4M3_NAN
    return _Scan(largest_magnitude(stored[~nan], array.dtype), bool(nan.any()), bool((stored[~nan] >= 0x80).any()))


def _is_constant(codes: Array) -> bool:
    """Nearly every matrix is cleared by its first few bytes."""
    while not isinstance(codes.base if isinstance(codes, View) else codes, Stored) and codes.inputs:
        codes = codes.inputs[0]
    head = codes[:, :2] if isinstance(codes, View) and codes.transposed else codes[:2]
    first = head.read()
    if (first != first.flat[0]).any():
        return False
    return all((piece.read() == first.flat[0]).all() for piece in codes.pieces(_SCAN_BYTES))


def _largest_code(matrix: Matrix) -> float:
    scheme = matrix.format
    return scheme.midpoint if isinstance(scheme, Integer) else E4M3_MAX if isinstance(scheme, Fp8) else FP4_MAX


def check_scalar(array: Array, what: str, fix: str | None = None) -> Iterator[Finding]:
    if not is_usable_scale(value := scalar(array)):
        if isfinite(value):
            detail = f"{what} is zero, negative, or so small that its reciprocal overflows."
            yield finding("scale-degenerate", array.origin, detail, fix=fix)
        else:
            yield finding("scale-not-finite", array.origin, f"{what} is NaN or infinite.", fix=fix)


def _check_magnitude(matrix: Matrix, largest_scale: float) -> Iterator[Finding]:
    reach, stored = _largest_code(matrix) * largest_scale, matrix.global_scale or matrix.scales
    factor = scalar(matrix.global_scale) if matrix.global_scale else 1.0
    if stored is None or not is_usable_scale(factor) or reach in (0, inf):
        return
    if not _ABSURDLY_SMALL < reach * factor < _ABSURDLY_LARGE:
        inverted = matrix.global_scale and _ORDINARY[0] < reach / factor < _ORDINARY[1]
        yield finding("scale-inverted" if inverted else "scale-implausible", stored.origin)


def _check_unit(model: Model, known_finite: Container[str], names: tuple[str, ...]) -> Iterator[tuple[str, Finding]]:
    scan, scan_scales = cache(_scan), cache(_scan_block_scales)  # Gate and up usually lie in the same arrays.
    for name in names:
        matrix, found = model.matrices[name], []
        values = matrix.codes.sources() if matrix.format.codes_per_word == 1 and name not in known_finite else []
        for source in values + (matrix.bias.sources() if matrix.bias else []):
            if scan(source).not_finite:
                found.append(finding("value-not-finite", source.origin))
        scans = {source: scan_scales(source) for source in (matrix.scales.sources() if matrix.scales else ())}
        for source, result in scans.items():
            if result.not_finite:
                fix = None if isinstance(matrix.format, Nvfp4) else _NO_REPAIR
                found.append(finding("scale-not-finite", source.origin, "A block scale is NaN or infinite.", fix=fix))
            if result.negative:
                found.append(finding("scale-negative", source.origin))
        if matrix.global_scale:
            found += check_scalar(matrix.global_scale, "A global scale", _NO_REPAIR)
        largest_scale = max((result.largest for result in scans.values()), default=1.0)
        found += _check_magnitude(matrix, largest_scale)
        if model.architecture.matrices[name].kind != "router" and (not largest_scale or _is_constant(matrix.codes)):
            found.append(finding("matrix-blank", (matrix.codes if largest_scale else next(iter(scans))).origin))
        yield from ((name, item) for item in found)


def _scanned_bytes(matrix: Matrix) -> int:
    return matrix.scales.nbytes if matrix.scales else matrix.codes.nbytes


def _check_units(
    model: Model, known_finite: Container[str], progress: Progress, units: list[tuple[str, ...]]
) -> list[tuple[str, Finding]]:
    found: list[tuple[str, Finding]] = []
    for unit in units:
        if unit[0] in model.matrices:
            found += _check_unit(model, known_finite, unit)
            progress.advance(sum(_scanned_bytes(model.matrices[name]) for name in unit))
        else:
            array = model.tensors[unit[0]]
            found += [(unit[0], finding("value-not-finite", array.origin))] * _scan(array).not_finite
            progress.advance(array.nbytes)
    return found


def scan_values(
    model: Model, team: Team, progress: Progress, only: list[str] | None = None, known_finite: Container[str] = ()
) -> Faults:
    """Check these matrices, or else the whole model."""
    tensors = {name: array for name, array in model.tensors.items() if only is None and name not in known_finite}
    units = model.units(only)
    total = sum(_scanned_bytes(model.matrices[name]) for unit in units for name in unit)
    progress.start("Scanning values", total + sum(array.nbytes for array in tensors.values()))
    tasks: list[list[tuple[str, ...]]] = [[(name,)] for name, array in tensors.items() if array.nbytes > _SCAN_BYTES]
    units += [(name,) for name, array in tensors.items() if array.nbytes <= _SCAN_BYTES]
    tasks += [units[start : start + _UNITS_IN_A_TASK] for start in range(0, len(units), _UNITS_IN_A_TASK)]
    faults: Faults = {}
    for found in team.map(partial(_check_units, model, known_finite, progress), tasks):
        for name, item in found:
            faults.setdefault(name, []).append(item)
    return faults


def check_padding(stored: Model, original: Model) -> Iterator[Finding]:
    """Reading takes the padding off, so no other check would see it; the engine does."""
    for name, matrix in stored.matrices.items():
        if (rows := original.matrices[name].shape[0]) < matrix.shape[0]:
            added = matrix.rows(slice(rows, None))
            if added.bias and largest_magnitude(added.bias.read(), added.bias.dtype):
                yield finding("padding-not-zero", added.bias.origin)
            silenced = added.scales and added.scales.dtype != "F8_E8M0" and not added.scales.read().any()
            if not silenced and np.any(added.decoded().read()):
                yield finding("padding-not-zero", matrix.codes.origin)
    for name, array in stored.tensors.items():
        if (width := original.tensors[name].shape[-1]) < array.shape[-1] and len(array.shape) == 2:
            pieces = (piece.read()[:, width:] for piece in array.pieces(_SCAN_BYTES))
            if any(largest_magnitude(piece, array.dtype) for piece in pieces):
                yield finding("padding-not-zero", array.origin)
