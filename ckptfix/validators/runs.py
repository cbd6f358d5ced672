"""Find damage that runs down a few columns of a matrix quantized with error compensation.

Where a matrix is stored [in, out], bytes that lie together hold the columns of one packed word over many rows.
Compensation makes single columns as noisy as damage does, so the sums only name suspects, and their weights decide.
"""

import numpy as np

from ckptfix.models.matrix import Matrix
from ckptfix.validators.lines import Lines, typical

# docs/limits.md has the measurements behind these.
MOST_WRONG, MOST_UNRELATED = 0.25, 0.4
_RUN_ROWS = 64
_WIDEST_WORD = 8
_NEIGHBOURS = 64
# As shares of the largest weight in a group: about two steps of a 4-bit grid, and one.
_FAR, _STEP = 0.3, 0.12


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
    mine, wanted = ours.decoded().read()[:, columns], wanted[:, columns]
    is_right = np.abs(mine - wanted) <= largest * np.where(mine == 0, np.float32(_STEP), np.float32(_FAR))
    wrong = _worst_run(~is_right, np.ones_like(is_right), _WIDEST_WORD)
    return wrong, _worst_run(~(mine * wanted > 0), np.abs(wanted) > _FAR * largest, word)


def count_damaged_columns(ours: Matrix, theirs: Matrix, suspects: np.ndarray, word: int) -> int:
    """Count the suspects whose weights show damage."""
    if not suspects.size:
        return 0
    wrong, unrelated = damage_shares(ours, theirs, suspects, word)
    return int(np.count_nonzero((wrong > MOST_WRONG) | (unrelated > MOST_UNRELATED)))
