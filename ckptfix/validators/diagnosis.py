"""Name the cause of a failed comparison, by trying each known misreading on the matrices that failed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ckptfix.findings import Finding, finding
from ckptfix.formats.packed import decode
from ckptfix.formats.schemes import Integer
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.storage.numeric import floats
from ckptfix.validators.difference import Difference
from ckptfix.workers import Team

# A misreading is tried on a band of rows. Past so many matrices, the rest are reported without one.
_BAND = 32
_MOST_DIAGNOSED = 512


@dataclass(frozen=True)
class _Case:
    model: Model
    reference: Model
    difference: Difference

    @property
    def matrix(self) -> Matrix:
        return self.model.matrices[self.difference.slot.name]

    def band(self, side: Model, role: str = "", expert: int | None = None, rows: int = _BAND) -> np.ndarray:
        """The first rows of this matrix, or of a sibling of it, in the model or in the reference."""
        slot = self.difference.slot
        name = slot.name
        if slot.expert is not None:
            name = f"{slot.module}.{slot.expert if expert is None else expert}.{role or slot.role}"
        return side.matrices[name].rows(slice(0, rows)).decoded().read()

    def fits(self, ours: np.ndarray, theirs: np.ndarray) -> bool:
        return bool(np.linalg.norm(ours - theirs) <= 1.5 * self.difference.limit * np.linalg.norm(theirs))

    @property
    def is_gated(self) -> bool:
        return self.model.architecture.is_gpt_oss and self.difference.slot.role in ("gate_proj", "up_proj")


def _nibbles_swapped(case: _Case) -> bool:
    ours = case.band(case.model)
    pairs = ours.reshape(len(ours), -1, 2) if ours.shape[1] % 2 == 0 else ours[..., None]
    return case.fits(pairs[..., ::-1].reshape(ours.shape), case.band(case.reference))


def _gate_up_swapped(case: _Case) -> bool:
    other = "up_proj" if case.difference.slot.role == "gate_proj" else "gate_proj"
    return case.is_gated and case.fits(case.band(case.model), case.band(case.reference, other))


def _gate_up_misordered(case: _Case) -> bool:
    """Either side may be the one whose gate or up alternates between the rows of the other's gate and up."""
    if not case.is_gated:
        return False
    half = min(_BAND, case.matrix.shape[0] // 2)
    for mixed, pure in ((case.model, case.reference), (case.reference, case.model)):
        gate, up = (case.band(pure, role, rows=half) for role in ("gate_proj", "up_proj"))
        for role in ("gate_proj", "up_proj"):
            rows = case.band(mixed, role, rows=2 * half)
            if any(case.fits(rows[0::2], a) and case.fits(rows[1::2], b) for a, b in ((gate, up), (up, gate))):
                return True
    return False


def _transposed(case: _Case) -> bool:
    rows, columns = case.matrix.shape
    return rows == columns and case.fits(case.matrix.decoded().read().T[:_BAND], case.band(case.reference))


def _experts_reordered(case: _Case) -> bool:
    slot = case.difference.slot
    count = next((block.count for block in case.model.architecture.blocks if block.name == slot.module), 0)
    ours = case.band(case.model, rows=4)
    others = (expert for expert in range(count) if expert != slot.expert)
    return any(case.fits(ours, case.band(case.reference, expert=expert, rows=4)) for expert in others)


def _zero_points_off(case: _Case) -> bool:
    scheme = case.matrix.format
    if not isinstance(scheme, Integer):
        return False
    packed, theirs = case.matrix.rows(slice(0, _BAND)).load(), case.band(case.reference)
    assert packed.scales is not None
    zeros = np.full(packed.scales.shape, scheme.midpoint) if packed.zeros is None else packed.zeros.astype(np.int64)
    errors = [np.linalg.norm(decode(replace(packed, zeros=zeros + shift)) - theirs) for shift in (-1, 1, 0)]
    return bool(min(errors[:2]) < min(0.7 * errors[2], case.difference.limit * np.linalg.norm(theirs)))


_MISREADINGS: dict[str, Callable[[_Case], bool]] = {
    "zero-point-off-by-one": _zero_points_off,
    "nibbles-swapped": _nibbles_swapped,
    "gate-up-swapped": _gate_up_swapped,
    "gate-up-misordered": _gate_up_misordered,
    "matrix-transposed": _transposed,
    "experts-reordered": _experts_reordered,
}


def _from_figures(model: Model, difference: Difference) -> Finding | None:
    """The causes that the sums already show."""
    slot, where = difference.slot, difference.stored_name
    if difference.is_off_by_a_factor and difference.cosine > math.sqrt(1 - min(difference.limit, 0.9) ** 2):
        matrix = model.matrices.get(slot.name)
        scale = matrix and (matrix.global_scale or matrix.scales)
        detail = f"The weights are about {difference.norm_ratio:.2g} times the reference's: a scale is off by a factor."
        return finding("scale-factor", (scale.origin, where) if scale else where, detail)
    if len(slot.shape) == 2:
        shares = (difference.damaged_rows / slot.shape[0], difference.damaged_columns / slot.shape[1])
        if any(0 < share <= 0.2 for share in shares):
            return finding("rows-damaged", (where, slot.name))
    return None


def _diagnose_matrix(case: _Case) -> Finding:
    with np.errstate(all="ignore"):
        code = next((code for code, fits in _MISREADINGS.items() if fits(case)), "weights-differ")
    return finding(code, case.difference.stored_name)


def _diagnose_bias(model: Model, reference: Model, difference: Difference) -> Finding:
    name = difference.slot.name.removesuffix(".bias")
    gated = difference.slot.expert is not None and not name.endswith("down_proj")
    names = [f"{name.rpartition('.')[0]}.{role}" for role in ("gate_proj", "up_proj")] if gated else [name]

    def values(side: Model, chosen: list[str]) -> np.ndarray:
        return np.sort(np.concatenate([floats(bias) for name in chosen if (bias := side.matrices[name].bias)]))

    if not values(model, [name]).any():
        return finding("bias-zeroed", difference.stored_name)
    same_values = np.allclose(values(model, names), values(reference, names), rtol=0.01, atol=1e-6)
    return finding("bias-misordered" if same_values else "weights-differ", difference.stored_name)


def _is_another_model(differences: list[Difference]) -> bool:
    """No misreading of quantized weights touches the embeddings as well as nearly every matrix."""
    matrices = [difference.passes for difference in differences if difference.is_matrix]
    embeddings = [difference.passes for difference in differences if difference.slot.kind == "embedding"]
    return not any(embeddings) and sum(matrices) <= 0.2 * len(matrices)


def diagnose(model: Model, reference: Model, differences: list[Difference], team: Team) -> Iterator[Finding]:
    failed = [difference for difference in differences if not difference.passes]
    if failed and _is_another_model(differences):
        detail = "The embeddings and nearly every matrix differ, so the reference is another model."
        yield finding("reference-mismatch", [difference.stored_name for difference in failed], detail)
        return
    causes: dict[str, Finding] = {}
    cases: list[_Case] = []
    for difference in failed:
        name, floor = difference.slot.name, difference.min_cosine
        if name.removesuffix(".bias") in model.matrices and name not in model.matrices:
            continue
        if cause := _from_figures(model, difference):
            causes[name] = cause
        elif floor is not None and difference.relative_error <= difference.limit:
            causes[name] = finding("weights-differ", difference.stored_name, f"The cosine is below {floor}.")
        elif name not in model.matrices:
            causes[name] = finding("weights-differ", difference.stored_name)
        elif len(cases) < _MOST_DIAGNOSED:
            cases.append(_Case(model, reference, difference))
        else:
            detail = f"More matrices differ from the reference; causes were sought for the first {_MOST_DIAGNOSED}."
            causes[name] = finding("weights-differ", difference.stored_name, detail)
    causes |= zip((case.difference.slot.name for case in cases), team.map(_diagnose_matrix, cases), strict=True)
    yield from causes.values()
    for difference in failed:
        if difference.slot.name not in causes:
            own = causes.get(difference.slot.name.removesuffix(".bias"))
            moved_with_rows = own and own.code in ("gate-up-swapped", "gate-up-misordered", "experts-reordered")
            yield (
                finding(own.code, difference.stored_name)
                if own and moved_with_rows
                else _diagnose_bias(model, reference, difference)
            )
