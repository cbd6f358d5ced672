"""Name the cause of a failed comparison, by trying each known layout fault on the matrices that failed."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Literal

import numpy as np

from ckptfix.codes.entry import EXPORT_AGAIN
from ckptfix.context import Team
from ckptfix.findings import Finding, finding
from ckptfix.formats.packed import decode
from ckptfix.formats.schemes import Integer
from ckptfix.models.model import Matrix, Model, split
from ckptfix.storage.arrays import floats
from ckptfix.validators.difference import MOST_SLOPE_ERROR, Difference, Tolerance, measure, sums_of
from ckptfix.validators.lines import Lines
from ckptfix.validators.smoothing import Smoothing, with_factors

# A layout fault is tried on a band of rows. Past so many matrices, the rest are reported without one.
_BAND = 32
_MOST_DIAGNOSED = 512
# Shifted zero points and misplaced scales give errors from 0.28 up, which sound GPTQ reaches too.
_WORTH_A_SECOND_LOOK = 0.22
_MOST_IN_A_FIT = 0.7
_MOST_DAMAGED_SHARE = 0.35
_GATE_AND_UP = ("gate_proj", "up_proj")
_NEIGHBOURS = {"v_proj": "o_proj", "o_proj": "v_proj", "up_proj": "down_proj", "down_proj": "up_proj"}


@dataclass(frozen=True)
class _Failure:
    """A matrix that failed the comparison, or that passed it only narrowly."""

    ours: Matrix
    theirs: Matrix
    model: Model
    reference: Model
    difference: Difference

    def sibling(self, role: str) -> str:
        return f"{self.difference.slot.name.rpartition('.')[0]}.{role}"

    def fits(self, ours: np.ndarray, theirs: np.ndarray) -> bool:
        limit = min(1.5 * self.difference.limit, _MOST_IN_A_FIT)
        return bool(np.linalg.norm(ours - theirs) <= limit * np.linalg.norm(theirs))

    @property
    def is_gated(self) -> bool:
        """Whether this is the gate or the up of a pair that both sides have."""
        pair = [side.matrices.get(self.sibling(role)) for side in (self.model, self.reference) for role in _GATE_AND_UP]
        return self.difference.slot.role in _GATE_AND_UP and all(one and one.shape == self.ours.shape for one in pair)


def _nibbles_swapped(failure: _Failure) -> bool:
    ours = failure.ours.first_rows(_BAND)
    pairs = ours.reshape(len(ours), -1, 2) if ours.shape[1] % 2 == 0 else ours[..., None]
    return failure.fits(pairs[..., ::-1].reshape(ours.shape), failure.theirs.first_rows(_BAND))


def _gate_up_swapped(failure: _Failure) -> bool:
    if failure.difference.slot.role == "gate_up_proj":
        ours, theirs = split(failure.ours, "up-first")[0], split(failure.theirs, "gate-first")[0]
        return ours.shape == theirs.shape and failure.fits(ours.first_rows(_BAND), theirs.first_rows(_BAND))
    if not failure.is_gated:
        return False
    other = "up_proj" if failure.difference.slot.role == "gate_proj" else "gate_proj"
    theirs = failure.reference.matrices[failure.sibling(other)]
    return failure.fits(failure.ours.first_rows(_BAND), theirs.first_rows(_BAND))


def _gate_up_misordered(failure: _Failure) -> bool:
    """Either side may be the one whose gate or up alternates between the rows of the other's gate and up."""
    if not failure.is_gated:
        return False
    half = min(_BAND, failure.ours.shape[0] // 2)
    pair = list(map(failure.sibling, _GATE_AND_UP))
    for mixed, pure in permutations((failure.model, failure.reference)):
        halves = [matrix.first_rows(half) for matrix in pure.select(pair)]
        for matrix in mixed.select(pair):
            rows = matrix.first_rows(2 * half)
            if any(failure.fits(rows[0::2], a) and failure.fits(rows[1::2], b) for a, b in permutations(halves)):
                return True
    return False


def _transposed(failure: _Failure) -> bool:
    rows, columns = failure.ours.shape
    return rows == columns and failure.fits(failure.ours.decoded().read().T[:_BAND], failure.theirs.first_rows(_BAND))


def _experts_reordered(failure: _Failure) -> bool:
    slot = failure.difference.slot
    if slot.expert is None:
        return False
    count = failure.model.architecture.expert_group(slot.module).count
    ours = failure.ours.first_rows(4)
    names = (f"{slot.module}.{expert}.{slot.role}" for expert in range(count) if expert != slot.expert)
    others = filter(None, map(failure.reference.matrices.get, names))
    return any(failure.fits(ours, other.first_rows(4)) for other in others)


def _zero_points_off(failure: _Failure) -> bool:
    scheme = failure.ours.format
    if not isinstance(scheme, Integer):
        return False
    packed = failure.ours.rows(slice(0, _BAND)).load()
    theirs = failure.theirs.first_rows(_BAND)
    assert packed.scales is not None
    zeros = np.full(packed.scales.shape, scheme.midpoint) if packed.zeros is None else packed.zeros.astype(np.int64)
    errors = [np.linalg.norm(decode(replace(packed, zeros=zeros + shift)) - theirs) for shift in (-1, 1, 0)]
    return bool(min(errors[:2]) < min(0.85 * errors[2], failure.difference.limit * np.linalg.norm(theirs)))


def _scales_misplaced(failure: _Failure) -> bool:
    """In many rows, each group's codes fit the reference once the group has another scale."""
    size = failure.ours.format.group_size
    rows, columns = failure.ours.shape
    if not size or size >= columns or failure.ours.group_of_column:
        return False
    spread = slice(0, None, max(1, rows // _BAND))
    bands = (side.rows(spread).decoded().read() for side in (failure.ours, failure.theirs))
    ours, theirs = (band[:, : columns // size * size].reshape(len(band), -1, size).astype(np.float64) for band in bands)
    has_scale = np.any(ours, axis=2)  # Swizzling pads with zeros, and a group that got one has no codes to show.
    if not has_scale.any():
        return False
    theirs = theirs * has_scale[..., None]

    def left_after_fitting(axes: tuple[int, ...]) -> np.ndarray:
        factors = np.nan_to_num((ours * theirs).sum(axes, keepdims=True) / np.square(ours).sum(axes, keepdims=True))
        return np.asarray(np.square(np.abs(factors) * ours - theirs).sum(2))

    by_group = left_after_fitting((2,))
    by_row = left_after_fitting((1, 2))
    energies = np.square(theirs).sum(2)
    codes_fit = (by_group <= 0.4 * energies).all(1) & (by_group.sum(1) <= failure.difference.limit**2 * energies.sum(1))
    is_fixed = codes_fit & (by_group.sum(1) < 0.75 * by_row.sum(1))
    return bool(is_fixed[np.any(has_scale, axis=1)].mean() > 0.4)


_LAYOUT_FAULTS: dict[str, Callable[[_Failure], bool]] = {
    "zero-point-off-by-one": _zero_points_off,
    "nibbles-swapped": _nibbles_swapped,
    "gate-up-swapped": _gate_up_swapped,
    "gate-up-misordered": _gate_up_misordered,
    "matrix-transposed": _transposed,
    "experts-reordered": _experts_reordered,
    "scales-swizzled": _scales_misplaced,
}
_MOVE_THE_BIAS_TOO = ("gate-up-swapped", "gate-up-misordered", "experts-reordered", "smoothing-unmatched")
_SUBTLE_FAULTS = ("zero-point-off-by-one", "scales-swizzled")


def _fits_with_own_factors(failure: _Failure, axis: Literal["rows", "columns"]) -> bool:
    """Whether a positive factor for each of these lines, and not one for all, is what the matrix differs by."""
    slot = failure.difference.slot
    sums = sums_of(failure.ours, failure.theirs)
    lines = Lines.rows(sums) if axis == "rows" else Lines.columns(sums)
    factors = lines.slopes().astype(np.float32)
    is_strong = lines.energy >= np.median(lines.energy)
    is_uneven = np.std(factors) > failure.difference.limit if failure.ours.is_dense else lines.are_uneven(1)
    # Strong smoothing leaves a few columns with nothing but zeros.
    if not (is_uneven and (factors[is_strong] > 0.01).mean() > 0.98):
        return False
    tolerance = Tolerance(compensated=[slot.name] if failure.difference.is_compensated else [])
    refitted = measure(slot, failure.ours, with_factors(failure.theirs, **{axis: factors}), tolerance)
    return refitted.is_near and not (refitted.damaged_rows or refitted.damaged_columns)


def _unmatched_smoothing(failure: _Failure) -> Finding | None:
    """Names the matrix, and the norm or projection that should have the inverse of its factors."""
    slot, model = failure.difference.slot, failure.model
    neighbour = model.matrices.get(failure.sibling(_NEIGHBOURS.get(slot.role, "")))
    before = neighbour.codes if neighbour else None
    if norm := model.architecture.family.norm_before(slot):
        before = model.tensors[norm]
    if before and _fits_with_own_factors(failure, "columns"):
        return finding("smoothing-unmatched", (failure.difference.stored_name, before.origin))
    if neighbour and slot.role in ("v_proj", "up_proj") and _fits_with_own_factors(failure, "rows"):
        return finding("smoothing-unmatched", (failure.difference.stored_name, neighbour.codes.origin))
    return None


def _with_factor_named(causes: dict[str, Finding], differences: list[Difference]) -> dict[str, Finding]:
    """One sentence for all the wrong scales, whose factors differ by the rounding noise even where the cause is one."""
    scaled = [item for item in differences if (cause := causes.get(item.slot.name)) and cause.code == "scale-factor"]
    if not scaled:
        return causes
    factors = sorted(item.slope for item in scaled)
    is_one_factor = math.isclose(factors[0], factors[-1], rel_tol=2 * MOST_SLOPE_ERROR)
    size = f"about {statistics.median(factors):.3g}" if is_one_factor else f"{factors[0]:.3g} to {factors[-1]:.3g}"
    detail = f"The weights are {size} times the reference's: a scale is off by a factor."
    return causes | {item.slot.name: finding("scale-factor", causes[item.slot.name].where, detail) for item in scaled}


def _from_figures(model: Model, difference: Difference, detail: str | None = None) -> Finding:
    """The cause, as far as the sums show it."""
    slot, stored = difference.slot, difference.stored_name
    if difference.norm_ratio == 0:
        return finding("weights-differ", stored, "The weights are zero, and the reference's are not.", fix=EXPORT_AGAIN)
    if difference.is_off_by_a_factor and difference.noise < min(difference.limit, 0.9):
        matrix = model.matrices.get(slot.name)
        scale = (matrix.global_scale or matrix.scales) if matrix else None
        return finding("scale-factor", (scale.origin, stored) if scale else stored)
    damaged = zip((difference.damaged_rows, difference.damaged_columns), slot.shape, strict=False)
    if any(count and count / length <= _MOST_DAMAGED_SHARE for count, length in damaged):
        # The name of stacked experts does not say which of them is damaged.
        return finding("rows-damaged", stored if stored.startswith(slot.name) else (stored, slot.name))
    if difference.min_cosine is not None and difference.relative_error <= difference.limit and not difference.is_near:
        detail = f"The cosine is below {difference.min_cosine}."
    return finding("weights-differ", stored, detail)


def _layout_fault(failure: _Failure, codes: Iterable[str]) -> Finding | None:
    code = next((code for code in codes if _LAYOUT_FAULTS[code](failure)), None)
    if code == "scales-swizzled" and failure.ours.scales:
        return finding(code, (failure.ours.scales.origin, failure.difference.stored_name))
    return finding(code, failure.difference.stored_name) if code else None


def _diagnose_matrix(failure: _Failure) -> Finding | None:
    """None for a matrix that passed, and passes this second look too."""
    with np.errstate(all="ignore"):
        if failure.difference.passes:
            return _layout_fault(failure, _SUBTLE_FAULTS)
        # Any reading fits a matrix that is near the reference as it is.
        cause = _layout_fault(failure, _SUBTLE_FAULTS if failure.difference.is_near else _LAYOUT_FAULTS)
        return cause or _unmatched_smoothing(failure) or _from_figures(failure.model, failure.difference)


def _doubtful(model: Model, differences: list[Difference]) -> list[Difference]:
    """The quantized matrices that pass, but with an error that is high, or high beside those of their format."""
    by_format: dict[str, list[Difference]] = {}
    for item in differences:
        matrix = model.matrices.get(item.slot.name)
        if matrix and matrix.scales and item.passes:
            by_format.setdefault(matrix.format.name, []).append(item)
    doubtful = []
    for items in by_format.values():
        usual = statistics.median(item.relative_error for item in items)
        doubtful += [item for item in items if item.relative_error > min(1.6 * usual, _WORTH_A_SECOND_LOOK)]
    return doubtful


def _diagnose_bias(model: Model, reference: Model, difference: Difference) -> Finding:
    name = difference.slot.name.removesuffix(".bias")
    prefix, _, role = name.rpartition(".")
    is_gated = model.architecture.family.is_gated and difference.slot.expert is not None and role in _GATE_AND_UP
    names = [f"{prefix}.{half}" for half in _GATE_AND_UP] if is_gated else [name]

    def values(side: Model, chosen: list[str]) -> np.ndarray:
        return np.sort(np.concatenate([floats(matrix.bias) for matrix in side.select(chosen) if matrix.bias]))

    if not values(model, [name]).any():
        return finding("bias-zeroed", difference.stored_name)
    same_values = np.allclose(values(model, names), values(reference, names), rtol=0.01, atol=1e-6)
    return finding("bias-misordered" if same_values else "weights-differ", difference.stored_name)


def _is_another_model(differences: list[Difference]) -> bool:
    """No layout fault of quantized weights touches the embeddings as well as nearly every matrix."""
    matrices = [difference.passes for difference in differences if difference.is_matrix]
    embeddings = [difference.passes for difference in differences if difference.slot.kind == "embedding"]
    return not any(embeddings) and sum(matrices) <= 0.2 * len(matrices)


def _with_partners_named(model: Model, smoothing: Smoothing, causes: dict[str, Finding]) -> dict[str, Finding]:
    """The factors between two projections were fitted, so a fault that shows in the second may lie in the first."""
    named = dict(causes)
    for source, readers in smoothing.readers.items():
        if (matrix := model.matrices.get(source)) and (cause := causes.get(readers[0])):
            scale = (matrix.global_scale or matrix.scales) if cause.code == "scale-factor" else None
            stored = (array.origin for array in (scale, matrix.codes) if array)
            named[readers[0]] = replace(cause, where=(*cause.where, *stored))
    return named


def diagnose(model: Model, smoothing: Smoothing, differences: list[Difference], team: Team) -> dict[str, Finding]:
    """Name the cause of each fault, by the model's name for the matrix or tensor."""
    reference = smoothing.reference
    failed = [difference for difference in differences if not difference.passes]
    if failed and _is_another_model(differences):
        detail = "The embeddings and nearly every matrix differ, so the reference is another model."
        return {item.slot.name: finding("reference-mismatch", item.stored_name, detail) for item in failed}
    matrices = [item for item in failed if item.slot.name in model.matrices]
    suspects = {item.slot.name: item for item in (*matrices[:_MOST_DIAGNOSED], *_doubtful(model, differences))}

    def cause_of(name: str) -> Finding | None:
        failure = _Failure(model.matrices[name], reference.matrices[name], model, reference, suspects[name])
        return _diagnose_matrix(failure)

    found = zip(suspects, team.map(cause_of, list(suspects)), strict=True)
    causes = {name: cause for name, cause in found if cause}
    undiagnosed = f"More matrices differ from the reference; causes were sought for the first {_MOST_DIAGNOSED}."
    causes |= {item.slot.name: _from_figures(model, item, undiagnosed) for item in matrices[_MOST_DIAGNOSED:]}
    for difference in failed:
        name = difference.slot.name
        if name in model.tensors:
            is_unmatched = bool(smoothing.readers) and difference.slot.kind == "norm" and difference.cosine > 0.5
            unmatched = finding("smoothing-unmatched", difference.stored_name)
            causes[name] = unmatched if is_unmatched else _from_figures(model, difference)
        elif name not in model.matrices:
            own = causes.get(name.removesuffix(".bias"))
            if own and own.code in _MOVE_THE_BIAS_TOO:
                causes[name] = finding(own.code, difference.stored_name)
            else:
                causes[name] = _diagnose_bias(model, reference, difference)
    return _with_partners_named(model, smoothing, _with_factor_named(causes, differences))
