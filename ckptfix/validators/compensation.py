"""Matrices quantized with error compensation, as GPTQ and auto-round do it: telling them, and damage in them.

No label says which it was, but the weights do. Rounding keeps the order of the weights that share a scale, in any
format. Compensation moves each weight to make up for the errors of the others, and so breaks that order.

Where a matrix is stored [in, out], bytes that lie together hold the columns of one packed word over many rows.
Compensation makes single columns as noisy as damage does, so the sums only name suspects, and their weights decide.
"""

from itertools import compress

import numpy as np

from ckptfix.context import Team
from ckptfix.formats.schemes import SMALLEST_GROUP
from ckptfix.models.model import Matrix, Model
from ckptfix.validators.lines import Lines, typical

_SAMPLED_MATRICES, _SAMPLED_ROWS = 12, 16
# docs/limits.md has the measurements behind these.
MOST_OUT_OF_ORDER = 0.001
MOST_WRONG, MOST_UNRELATED = 0.25, 0.4
_RUN_ROWS = 64
_WIDEST_WORD = 8
_NEIGHBOURS = 64
# As shares of the largest weight in a group: about two steps of a 4-bit grid, and one.
_FAR, _STEP = 0.3, 0.12


def share_out_of_order(ours: Matrix, theirs: Matrix) -> float:
    """Sort each group of the first rows by the reference's weights, and return the share that step down."""
    width = ours.shape[1] // SMALLEST_GROUP * SMALLEST_GROUP
    mine, wanted = (side.first_rows(_SAMPLED_ROWS)[:, :width].reshape(-1, SMALLEST_GROUP) for side in (ours, theirs))
    in_their_order = np.take_along_axis(mine, np.lexsort((mine, wanted)), axis=1)
    return float(np.mean(in_their_order[:, 1:] < in_their_order[:, :-1])) if width else 0.0


def by_role(model: Model, reference: Model) -> list[list[str]]:
    """Return the matrices that either side has quantized, those of one role together."""
    roles: dict[tuple[str, str], list[str]] = {}
    for slot in model.slots():
        other = reference.matrices.get(slot.name)
        if other and (model.matrices[slot.name].was_quantized or other.was_quantized):
            roles.setdefault((slot.kind, slot.role), []).append(slot.name)
    return list(roles.values())


def evenly(names: list[str], most: int) -> list[str]:
    """Return a sample from the first name to the last."""
    return [names[place] for place in np.unique(np.linspace(0, len(names) - 1, most).astype(int))]


def compensated_matrices(model: Model, reference: Model, team: Team) -> set[str]:
    """Return the quantized matrices of each role in which a sample shows compensation.

    It takes two matrices to show it, so that a damaged one among plainly rounded ones is not excused.
    """

    def is_compensated(names: list[str]) -> bool:
        sample = evenly(names, _SAMPLED_MATRICES)
        shares = [share_out_of_order(model.matrices[name], reference.matrices[name]) for name in sample]
        return sum(share > MOST_OUT_OF_ORDER for share in shares) >= min(2, len(shares))

    roles = by_role(model, reference)
    verdicts = team.map(is_compensated, roles)
    return {name for names in compress(roles, verdicts) for name in names}


def least_in_each_word(values: np.ndarray, word: int) -> np.ndarray:
    """Return the least value among the columns of each packed word."""
    words = values.shape[-1] // word
    return np.asarray(values[..., : words * word].reshape(*values.shape[:-1], words, word).min(-1))


def suspect_columns(rows: Lines, columns: Lines, word: int, window: int) -> np.ndarray:
    """Return the columns around each packed word that stands out whole from its neighbours, or from the matrix."""
    count = columns.miss.size
    padded = np.pad(columns.miss, (0, -count % _NEIGHBOURS), "symmetric")
    usual = np.median(padded.reshape(-1, _NEIGHBOURS), axis=1).repeat(_NEIGHBOURS)[:count]
    stands_out = (columns.miss > 2.5 * usual) | (columns.errors(window) > min(1.5 * typical(rows.errors(1)), 0.5))
    if columns.length < rows.energy.size / 8:  # A few outlier rows rule the sums, which then clear no column.
        stands_out[:] = True
    words = least_in_each_word(stands_out, word)
    widest = words[: count // _WIDEST_WORD * _WIDEST_WORD // word].reshape(-1, _WIDEST_WORD // word).any(axis=1)
    return np.flatnonzero(widest.repeat(_WIDEST_WORD))


def _largest_in_group(wanted: np.ndarray, matrix: Matrix, columns: np.ndarray) -> np.ndarray:
    """For each weight in these columns. Dequantized integers may have had any grouping, so there the row counts."""
    size = matrix.format.group_size
    if not size or any(name.startswith("int") for name in matrix.earlier_formats):
        size = wanted.shape[1]
    group_of = matrix.group_of_column.read() if matrix.group_of_column else np.arange(wanted.shape[1]) // size
    groups, place = np.unique(group_of[columns], return_inverse=True)
    largest = np.stack([np.abs(wanted[:, group_of == group]).max(axis=1) for group in groups], axis=1)
    return np.asarray(np.maximum(largest, np.median(largest))[:, place])


def _worst_run(is_bad: np.ndarray, is_counted: np.ndarray, word: int) -> np.ndarray:
    """For each column: the largest share of bad weights that all the columns of its word have in one run of rows."""
    starts = np.arange(max(1, len(is_bad) // _RUN_ROWS)) * _RUN_ROWS
    bad, counted = (np.add.reduceat(flags, starts, dtype=np.int32) for flags in (is_bad & is_counted, is_counted))
    shares = bad / np.maximum(counted, _RUN_ROWS // 4)
    return np.asarray(least_in_each_word(shares, word).max(axis=0).repeat(word))


def damage_shares(ours: Matrix, theirs: Matrix, columns: np.ndarray, word: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of these columns, the shares of wrong and of unrelated weights in its worst run.

    Damaged zero points or scales make eight columns wrong together. Damaged codes may touch only two, which sound
    compensation can make as wrong; but it keeps the sign of most large weights.
    """
    wanted = theirs.decoded().read()
    largest = _largest_in_group(wanted, theirs if ours.is_dense else ours, columns)
    mine = ours.decoded().read()[:, columns]
    wanted = wanted[:, columns]
    is_right = np.abs(mine - wanted) <= largest * np.where(mine == 0, np.float32(_STEP), np.float32(_FAR))
    wrong = _worst_run(~is_right, np.ones_like(is_right), _WIDEST_WORD)
    return wrong, _worst_run(~(mine * wanted > 0), np.abs(wanted) > _FAR * largest, word)


def count_damaged_columns(ours: Matrix, theirs: Matrix, suspects: np.ndarray, word: int) -> int:
    """Count the suspects whose weights show damage."""
    if not suspects.size:
        return 0
    wrong, unrelated = damage_shares(ours, theirs, suspects, word)
    return int(np.count_nonzero((wrong > MOST_WRONG) | (unrelated > MOST_UNRELATED)))
