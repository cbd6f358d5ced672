"""Scan every scale and every dense value. Nothing is sampled."""

import re
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cache
from math import inf, isfinite

import numpy as np

from ckptfix.codes import Severity
from ckptfix.codes.entry import EXPORT_AGAIN
from ckptfix.context import Progress, Team
from ckptfix.findings import Finding, finding
from ckptfix.formats.floats import DENSE_WEIGHTS, E4M3_NAN, is_usable_scale, largest_magnitude
from ckptfix.formats.schemes import Fp8, Nvfp4
from ckptfix.models.model import Matrix, Model
from ckptfix.remedies import Remedy
from ckptfix.storage.arrays import Array, Stored, View, floats, scalar
from ckptfix.validators.magnitudes import ABSURDLY_LARGE, ABSURDLY_SMALL, check_magnitudes

Faults = dict[str, list[Finding]]
"""Findings by the model's name for the matrix or tensor, which a repair needs."""

_Outcome = tuple[str, list[Finding], float | None]
"""A name, what is wrong with it, and the largest weight that its scales allow."""

_SCAN_BYTES = 1 << 23
_UNITS_IN_A_TASK = 16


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


def stored_codes(codes: Array) -> Array:
    """Return the stored bytes that these codes come from, which are quicker to read than any repacking of them."""
    while not isinstance(codes.base if isinstance(codes, View) else codes, Stored) and codes.inputs:
        codes = codes.inputs[0]
    return codes


def first_codes(codes: Array) -> np.ndarray:
    """Return the first two lines as they lie on disk."""
    return (codes[:, :2] if isinstance(codes, View) and codes.transposed else codes[:2]).read()


def _is_constant(codes: Array) -> bool:
    """Nearly every matrix is cleared by its first few bytes."""
    codes = stored_codes(codes)
    first = first_codes(codes)
    if (first != first.flat[0]).any():
        return False
    return all((piece.read() == first.flat[0]).all() for piece in codes.pieces(_SCAN_BYTES))


def check_scalar(array: Array, what: str, fix: Remedy | str | None = None) -> Iterator[Finding]:
    """Report a global, input or KV scale that is not positive and finite."""
    if not is_usable_scale(value := scalar(array)):
        if isfinite(value):
            detail = f"{what} is zero, negative, or so small that its reciprocal overflows."
            yield finding("scale-degenerate", array.origin, detail, fix=fix)
        else:
            yield finding("scale-not-finite", array.origin, f"{what} is NaN or infinite.", fix=fix)


def _check_dense(array: Array, result: _Scan, blank: Severity | None) -> Iterator[Finding]:
    """`blank` is how bad it is for this tensor to be all zeros, as a write that was killed leaves it."""
    if result.not_finite:
        yield finding("value-not-finite", array.origin)
    elif result.largest > 30 * ABSURDLY_LARGE:
        yield finding("value-implausible", array.origin)
    elif blank and result.largest < ABSURDLY_SMALL:
        yield finding("matrix-blank", array.origin, severity=blank)


def _check_fp8_scales(matrix: Matrix) -> Iterator[Finding]:
    """A row or block of zeros may have a scale of zero. One that holds weights loses them all to it."""
    assert matrix.scales is not None
    if all(floats(source).min() > 0 for source in matrix.scales.sources()):
        return
    size = matrix.format.group_size or matrix.shape[1]
    holds_weights = np.logical_or.reduceat(matrix.codes.read() & 0x7F, np.arange(0, matrix.shape[1], size), axis=1)
    if (holds_weights & (floats(matrix.scales) <= 0)).any():
        detail = "The scale of a row or block of FP8 weights is zero or negative."
        yield finding("scale-degenerate", matrix.scales.origin, detail, fix=EXPORT_AGAIN)


def _check_input_factors(array: Array) -> Iterator[Finding]:
    factors = floats(array)
    if not np.isfinite(factors).all():
        yield finding("scale-not-finite", array.origin, "A pre_quant_scale is NaN or infinite.", fix=EXPORT_AGAIN)
    elif factors.min() <= 0:
        yield finding("scale-degenerate", array.origin, "A pre_quant_scale is zero or negative.", fix=EXPORT_AGAIN)


def _check_scales(matrix: Matrix, scans: dict[Array, _Scan]) -> Iterator[Finding]:
    for source, result in scans.items():
        if result.not_finite:
            fix = None if isinstance(matrix.format, Nvfp4) else EXPORT_AGAIN
            yield finding("scale-not-finite", source.origin, "A block scale is NaN or infinite.", fix=fix)
        elif result.largest == 0:
            yield finding("matrix-blank", source.origin)
        if result.negative:
            yield finding("scale-negative", source.origin)
    if matrix.global_scale:
        yield from check_scalar(matrix.global_scale, "A global scale", EXPORT_AGAIN)
    elif isinstance(matrix.format, Fp8):
        yield from _check_fp8_scales(matrix)
    if matrix.input_factors:
        yield from _check_input_factors(matrix.input_factors)


def _largest_weight(matrix: Matrix, scans: dict[Array, _Scan]) -> float | None:
    """The largest weight that the scales allow, where they are sound enough to say."""
    factor = scalar(matrix.global_scale) if matrix.global_scale else 1.0
    largest_scale = max((result.largest for result in scans.values()), default=1.0)
    largest_weight = matrix.format.largest_code * largest_scale * factor
    return largest_weight if not matrix.is_dense and is_usable_scale(factor) and largest_weight < inf else None


def _scan_matrices(model: Model, names: tuple[str, ...], known_finite: Container[str]) -> Iterator[_Outcome]:
    scan, scan_scales = cache(_scan), cache(_scan_block_scales)  # Gate and up usually lie in the same arrays.
    for name in names:
        matrix = model.matrices[name]
        is_router = model.architecture.matrices[name].kind == "router"
        scans = {source: scan_scales(source) for source in matrix.scales.sources()} if matrix.scales else {}
        found = list(_check_scales(matrix, scans))
        if matrix.bias:
            for source in matrix.bias.sources():
                found += _check_dense(source, scan(source), None)
        if matrix.format.codes_per_word == 1 and name not in known_finite:
            for source in matrix.codes.sources():
                found += _check_dense(source, scan(source), "warning" if is_router else "error")
        if not is_router and _is_constant(matrix.codes):
            found.append(finding("matrix-blank", matrix.codes.origin))
        yield name, found, _largest_weight(matrix, scans)


def _check_tensor(name: str, array: Array) -> Iterator[Finding]:
    if array.dtype in DENSE_WEIGHTS and array.nbytes:  # Buffers of indices have no values to judge.
        yield from _check_dense(array, _scan(array), "error" if name.endswith(".weight") else None)


def _scanned_bytes(matrix: Matrix) -> int:
    return matrix.scales.nbytes if matrix.scales else matrix.codes.nbytes


def _zero_by_design(model: Model, faults: Faults) -> list[str]:
    """Some norms multiply by one plus their weight, which starts at zero. Then all that are like it are zero too."""
    slots, is_inferred = model.architecture.tensors, model.architecture.family.is_inferred
    role_of = {name: re.sub(r"\d+", "", name) for name in slots if name.endswith(".weight")}
    blank = [name for name in role_of if [item.code for item in faults.get(name, ())] == ["matrix-blank"]]
    counts = Counter(role_of.values())
    blank_counts = Counter(role_of[name] for name in blank)
    by_design = [name for name in blank if blank_counts[role_of[name]] == counts[role_of[name]]]
    is_foreign = [name for name in by_design if is_inferred or slots[name].kind == "tower"]
    return is_foreign if any(counts[role_of[name]] > 1 for name in is_foreign) else []


def scan_values(model: Model, team: Team, progress: Progress, known_finite: Container[str] = ()) -> Faults:
    """Scan every scale and dense value, and return the faults by matrix or tensor."""
    tensors = {name: array for name, array in model.tensors.items() if name not in known_finite}
    total = sum(map(_scanned_bytes, model.matrices.values())) + sum(array.nbytes for array in tensors.values())
    progress.start("Scanning values", total)
    tasks: list[list[tuple[str, ...]]] = [[(name,)] for name, array in tensors.items() if array.nbytes > _SCAN_BYTES]
    outside = [(slot.name,) for slot in model.slots("embedding", "lm_head")]
    tasks += [[unit] for unit in outside]
    units = [unit for unit in model.units() if unit not in outside]
    units += [(name,) for name, array in tensors.items() if array.nbytes <= _SCAN_BYTES]
    tasks += [units[start : start + _UNITS_IN_A_TASK] for start in range(0, len(units), _UNITS_IN_A_TASK)]

    def run(task: list[tuple[str, ...]]) -> list[_Outcome]:
        outcomes: list[_Outcome] = []
        for name, *_ in task:
            if name in model.tensors:
                outcomes.append((name, list(_check_tensor(name, model.tensors[name])), None))
                progress.advance(model.tensors[name].nbytes)
        for unit in task:
            if unit[0] in model.matrices:
                outcomes += _scan_matrices(model, unit, known_finite)
                progress.advance(sum(map(_scanned_bytes, model.select(unit))))
        return outcomes

    outcomes = [outcome for share in team.map(run, tasks) for outcome in share]
    faults = {name: found for name, found, _ in outcomes if found}
    for name in _zero_by_design(model, faults):
        del faults[name]
    largest_weights = {name: largest for name, _, largest in outcomes if largest is not None}
    for name, item in check_magnitudes(model, largest_weights):
        faults.setdefault(name, []).append(item)
    return faults


def check_padding(stored: Model, original: Model) -> Iterator[Finding]:
    """Report padding that is not zero. Reading takes it off, so no other check would see it."""
    for name, matrix in stored.matrices.items():
        if (rows := original.matrices[name].shape[0]) < matrix.shape[0]:
            added = matrix.rows(slice(rows, None))
            if added.bias and largest_magnitude(added.bias.read(), added.bias.dtype):
                yield finding("padding-not-zero", added.bias.origin)
            silenced = added.scales and added.scales.dtype != "F8_E8M0" and not added.scales.read().any()
            if not silenced and np.any(added.decoded().read()):
                yield finding("padding-not-zero", matrix.codes.origin)
    for slot in stored.slots("embedding"):  # Its added columns are the first hidden states, so they count too.
        matrix = stored.matrices[slot.name]
        width = original.matrices[slot.name].shape[1]
        values = matrix.as_dense("BF16")
        pieces = (piece.read()[:, width:] for piece in values.pieces(_SCAN_BYTES))
        if width < matrix.shape[1] and any(largest_magnitude(piece, values.dtype) for piece in pieces):
            yield finding("padding-not-zero", matrix.codes.origin)
