"""Tell plain rounding from error compensation, as GPTQ and auto-round do it, which needs other limits.

No label says which it was, but the weights do. Rounding keeps the order of the weights that share a scale, in any
format. Compensation moves each weight to make up for the errors of the others, and so breaks that order.
"""

import numpy as np

from ckptfix.formats.schemes import SMALLEST_GROUP
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.models.slots import Slot
from ckptfix.workers import Team

# docs/limits.md has the measurements behind this.
MOST_OUT_OF_ORDER = 0.001
_SAMPLED_MATRICES, _SAMPLED_ROWS = 12, 16


def share_out_of_order(ours: Matrix, theirs: Matrix) -> float:
    """Sort each group of the first rows by the reference's weights, and return the share that step down."""
    width = ours.shape[1] // SMALLEST_GROUP * SMALLEST_GROUP
    bands = (side.rows(slice(_SAMPLED_ROWS)).decoded().read()[:, :width] for side in (ours, theirs))
    mine, wanted = (band.reshape(-1, SMALLEST_GROUP) for band in bands)
    in_their_order = np.take_along_axis(mine, np.lexsort((mine, wanted)), axis=1)
    return float(np.mean(in_their_order[:, 1:] < in_their_order[:, :-1])) if width else 0.0


def compensated_matrices(model: Model, reference: Model, team: Team) -> set[str]:
    """Return the quantized matrices of each role in which a sample shows compensation.

    It takes two matrices to show it, so that a damaged one among plainly rounded ones is not excused.
    """
    by_role: dict[tuple[str, str], list[Slot]] = {}
    for slot in model.slots():
        other = reference.matrices.get(slot.name)
        if other and (model.matrices[slot.name].was_quantized or other.was_quantized):
            by_role.setdefault((slot.kind, slot.role), []).append(slot)

    def is_compensated(slots: list[Slot]) -> bool:
        places = np.unique(np.linspace(0, len(slots) - 1, _SAMPLED_MATRICES).astype(int))
        names = [slots[place].name for place in places]
        shares = [share_out_of_order(model.matrices[name], reference.matrices[name]) for name in names]
        return sum(share > MOST_OUT_OF_ORDER for share in shares) >= min(2, len(shares))

    roles = list(by_role.values())
    verdicts = team.map(is_compensated, roles)
    return {slot.name for slots, verdict in zip(roles, verdicts, strict=True) if verdict for slot in slots}
