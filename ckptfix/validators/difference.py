"""How far each matrix and tensor is from a reference's, and whether its format explains that much."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from ckptfix.context import Progress, Team
from ckptfix.formats.packed import Sums, sum_differences
from ckptfix.formats.schemes import COARSE_NOISE, COMPENSATED_NOISE, NOISE, SMALLEST_GROUP, SMOOTHED, Integer
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Matrix, Model, can_fuse, fuse, scaled
from ckptfix.reports import NOT_MEASURABLE
from ckptfix.storage.arrays import Array, floats
from ckptfix.validators import compensation, lines
from ckptfix.validators.lines import Lines

# Any tensor may have been rounded to bf16, which is how it is served.
_ROUNDING = 0.005
# docs/limits.md has the measurements behind these.
MOST_SLOPE_ERROR, _MOST_SHRINKING = 0.03, 0.045
_MOST_UNDECIDED_ERROR = 0.7
_MOST_DEAD = 0.1
_WEIGHTS_AT_ONCE = 1 << 25
_WEIGHTS_IN_A_TASK = 1 << 25
_BYTES_AT_ONCE = 1 << 22
_WORST_ROWS = 3


@dataclass(frozen=True)
class Tolerance:
    """What a comparison allows for, beyond the formats' own rounding."""

    min_cosine: float | None = None
    compensated: Container[str] = ()
    """The matrices that were quantized with error compensation."""


STRICT = Tolerance()


@dataclass(frozen=True, slots=True)
class Difference:
    """How far one matrix or tensor is from the reference's, and whether that passes."""

    slot: Slot
    stored_name: str
    is_matrix: bool
    """False for biases, norms and the like, and for dense routers and output heads."""
    cosine: float
    norm_ratio: float
    relative_error: float
    slope: float
    """The factor by which the reference best fits these values; for a matrix, its median row."""
    limit: float
    """The largest relative error that the formats on both sides explain."""
    min_cosine: float | None = None
    is_compensated: bool = False
    worst_rows: tuple[tuple[int, float], ...] = ()
    damaged_rows: int = 0
    damaged_columns: int = 0
    has_uneven_columns: bool = False
    effective_size: float = 1.0
    """How many weights the slope rests on; far fewer than there are where outliers hold most of the energy."""
    typical_error: float = math.inf
    """The relative error with every row counted once. Compensating for an outlier can double its own row."""
    dead_share: float = 0.0
    """The share of the columns that are zero, as GPTQ leaves those that no calibration input reached."""
    was_smoothed: bool = False
    """Its columns were multiplied by factors after the rounding, which can magnify the noise of some without bound."""
    was_requantized: bool = False
    """It went from another 4-bit grid to MXFP4's. Where its blocks have like scales, they all round the same way."""
    has_cause: bool = False
    """A second look found a fault that these figures would have passed."""

    @property
    def judged_error(self) -> float:
        return min(self.relative_error, self.typical_error) if self.is_compensated else self.relative_error

    @property
    def noise(self) -> float:
        """The relative error that no common factor would remove."""
        without_factor = math.sqrt(max(self.typical_error**2 - (self.slope - 1) ** 2, 0)) / max(self.slope, 1e-30)
        sine = math.sqrt(1 - self.cosine**2) if self.cosine > 0 else 1.0
        return min(sine, without_factor) if self.is_compensated else sine

    @property
    def is_off_by_a_factor(self) -> bool:
        allowed = min(_ROUNDING + self.limit**2, MOST_SLOPE_ERROR)
        noise = min(self.limit, self.noise)
        if self.slope < 1:  # Rounding and clipping shrink weights, by about their own share of the energy.
            shrinking = min(1.5 * noise**2, _MOST_SHRINKING if self.min_cosine is None else 1)
            allowed += max(shrinking, _MOST_SHRINKING) if self.was_requantized else shrinking
        return not abs(self.slope - 1) <= allowed + 4 * noise / math.sqrt(self.effective_size)

    @property
    def is_near(self) -> bool:
        return self.judged_error <= self.limit if self.min_cosine is None else self.cosine >= self.min_cosine

    @property
    def shows_a_fault(self) -> bool:
        """Whether anything but the size of the error is wrong."""
        is_uneven = self.has_uneven_columns and self.min_cosine is None
        return bool(self.has_cause or self.is_off_by_a_factor or self.damaged_rows or self.damaged_columns or is_uneven)

    @property
    def is_undecided(self) -> bool:
        """Further off than compensation or smoothing has been seen to go, but in the way that they go."""
        if self.was_smoothed and self.min_cosine is None and (self.shows_a_fault or not self.is_near):
            is_to_scale = abs(self.slope - 1) <= 2 * MOST_SLOPE_ERROR
            return is_to_scale and not self.has_cause and self.relative_error <= _MOST_UNDECIDED_ERROR
        is_far = self.limit < self.judged_error <= min(2 * self.limit, _MOST_UNDECIDED_ERROR)
        is_far = is_far or (self.is_near and self.dead_share > _MOST_DEAD)
        return self.is_compensated and self.min_cosine is None and is_far and not self.shows_a_fault

    @property
    def passes(self) -> bool:
        return self.is_undecided or (self.is_near and not self.shows_a_fault)


def error_limit(ours: Matrix, theirs: Matrix, is_compensated: bool = False) -> float:
    """Return the largest relative error that the formats on both sides explain."""
    noise = COMPENSATED_NOISE if is_compensated else NOISE

    def variance(matrix: Matrix) -> float:
        coarse = isinstance(matrix.format, Integer) and matrix.format.group_size > 128
        own = COARSE_NOISE[matrix.format.name] if coarse else noise[matrix.format.name]
        return own**2 + sum(noise[name] ** 2 for name in matrix.earlier_formats)

    return max(math.sqrt(variance(ours) + variance(theirs)), _ROUNDING)


def _figures(energy: float, error: float, overlap: float) -> tuple[float, float, float, float]:
    """Cosine, norm ratio, relative error and slope. All stay finite, since they end up in JSON."""
    if error == 0:
        return 1.0, 1.0, 0.0, 1.0
    if not (math.isfinite(energy + error + overlap) and energy > 0):
        return 0.0, NOT_MEASURABLE, NOT_MEASURABLE, 0.0
    own = max(energy + 2 * overlap + error, 0.0)
    cosine = (energy + overlap) / math.sqrt(own * energy) if own > 1e-6 * energy else 0.0
    return max(-1.0, min(cosine, 1.0)), math.sqrt(own / energy), math.sqrt(error / energy), 1 + overlap / energy


@dataclass(frozen=True)
class Packing:
    """Which lines of a matrix share their scales, and which their bytes, in any format that it has been through."""

    row_window: int
    column_window: int
    columns_in_a_word: int
    may_scale_whole_rows: bool

    @classmethod
    def of(cls, ours: Matrix, theirs: Matrix) -> "Packing":
        history = {*ours.history, *theirs.history}
        is_integer = bool(history & {"int4", "int8"})
        integers_in_a_word = 8 if "int4" in history else 4
        return cls(
            row_window=32 if history & {"mxfp4", "mxfp8"} or ours.decoded_from else 1,  # Their groups may run down.
            column_window=max(128, ours.format.group_size, theirs.format.group_size) if is_integer else 32,
            columns_in_a_word=integers_in_a_word if is_integer else 2,
            may_scale_whole_rows="int8" in history,
        )


def _damage_after_rounding(
    whole: Difference, rows: np.ndarray, columns: np.ndarray, packing: Packing
) -> tuple[int, int]:
    """Plain rounding gives every line about the same error. `rows` and `columns` are each line's."""
    limit = min(max(3 * whole.relative_error, 0.8 * whole.limit), 2.2 * whole.limit)
    # With one int8 scale for a row, an outlier sets the step for all of it.
    row_limit = max(limit, math.sqrt(columns.size / 12) / 127) if packing.may_scale_whole_rows else limit
    return int(np.count_nonzero(rows > row_limit)), int(np.count_nonzero(columns > limit))


def _chance_in_row(ours: Matrix, theirs: Matrix, row: int) -> float:
    """The standard deviation of a row's slope, from its own weights. It is large where an outlier rules the row."""
    mine, wanted = (side.rows(slice(row, row + 1)).decoded().read().astype(np.float64) for side in (ours, theirs))
    return float(np.linalg.norm((mine - wanted) * wanted) / np.square(wanted).sum())


def _damage_after_compensation(
    rows: Lines, columns: Lines, ours: Matrix, theirs: Matrix, packing: Packing
) -> tuple[int, int]:
    word = packing.columns_in_a_word
    astray = lines.count_rows_astray(rows, packing.row_window, partial(_chance_in_row, ours, theirs))
    # Where the whole matrix is wrong, no part is worth a closer look.
    if not lines.typical(rows.errors(packing.row_window)) < 1:
        return astray, 0
    suspects = compensation.suspect_columns(rows, columns, word, packing.column_window)
    return astray, compensation.count_damaged_columns(ours, theirs, suspects, word)


def _without_dead_inputs(ours: Matrix, theirs: Matrix, sums: Sums, is_dead: np.ndarray) -> tuple[Matrix, Sums]:
    """GPTQ sets to zero the columns that no calibration input reached. The reference, with those at zero too."""
    # Dead inputs lie anywhere. Where a few are all side by side, it is a group that lost its scales.
    is_a_group = is_dead.mean() < 0.5 and compensation.least_in_each_word(is_dead, SMALLEST_GROUP).any()
    if not is_dead.any() or is_dead.all() or is_a_group:
        return theirs, sums
    masked = scaled(theirs, columns=(~is_dead).astype(np.float32))
    return masked, sums_of(ours, masked)


def _with_lines_judged(whole: Difference, sums: Sums, ours: Matrix, theirs: Matrix) -> Difference:
    packing = Packing.of(ours, theirs)
    if whole.is_compensated:
        is_dead = Lines.columns(sums).are_zeroed()
        whole = replace(whole, dead_share=float(is_dead.mean()))
        theirs, sums = _without_dead_inputs(ours, theirs, sums, is_dead)
    rows = Lines.rows(sums)
    columns = Lines.columns(sums)
    errors = rows.errors(packing.row_window)
    if whole.is_compensated:
        damaged_rows, damaged_columns = _damage_after_compensation(rows, columns, ours, theirs, packing)
    else:
        column_errors = columns.errors(packing.column_window)
        damaged_rows, damaged_columns = _damage_after_rounding(whole, errors, column_errors, packing)
    worst = np.argpartition(errors, -_WORST_ROWS)[-_WORST_ROWS:] if errors.size > _WORST_ROWS else range(errors.size)
    return replace(
        whole,
        slope=rows.median_slope() if whole.relative_error < NOT_MEASURABLE else 0.0,
        worst_rows=tuple(sorted(((int(row), float(errors[row])) for row in worst), key=lambda item: -item[1])),
        damaged_rows=damaged_rows,
        damaged_columns=damaged_columns,
        has_uneven_columns=whole.relative_error > _ROUNDING and columns.are_uneven(packing.column_window),
        effective_size=rows.length * rows.energy.size,
        typical_error=lines.typical(errors),
    )


def _was_requantized(matrix: Matrix) -> bool:
    return any(first in ("nvfp4", "fp4", "int4") and then == "mxfp4" for first, then in pairwise(matrix.history))


def _judge(slot: Slot, ours: Matrix, theirs: Matrix, sums: Sums, tolerance: Tolerance) -> Difference:
    is_matrix = slot.kind not in ("embedding", "router", "lm_head", "tower") or not ours.is_dense
    is_compensated = slot.name in tolerance.compensated
    limit = error_limit(ours, theirs, is_compensated)
    min_cosine = tolerance.min_cosine if is_matrix else None
    if min_cosine is not None:
        limit = max(limit, math.sqrt(1 - min_cosine**2))
    figures = _figures(*map(float, sums.by_row.sum(axis=1)))
    whole = Difference(
        slot,
        ours.codes.origin,
        is_matrix,
        *figures,
        limit,
        min_cosine,
        is_compensated,
        was_smoothed=SMOOTHED in (*ours.history, *theirs.history),
        was_requantized=_was_requantized(ours),
    )
    return _with_lines_judged(whole, sums, ours, theirs) if whole.relative_error else whole


def sums_of(ours: Matrix, theirs: Matrix) -> Sums:
    """Sum the differences by row and by column, a band of rows at a time."""
    rows, columns = ours.shape
    step = max(2, _WEIGHTS_AT_ONCE // columns)
    if rows <= step or not (ours.codes.reads_by_row and theirs.codes.reads_by_row):
        return sum_differences(ours.load(), theirs.load())
    cuts = [slice(start, start + step) for start in range(0, rows, step)]
    bands = [sum_differences(ours.rows(cut).load(), theirs.rows(cut).load()) for cut in cuts]
    return Sums(np.concatenate([band.by_row for band in bands], axis=1), np.sum([band.by_column for band in bands], 0))


def measure(slot: Slot, ours: Matrix, theirs: Matrix, tolerance: Tolerance = STRICT) -> Difference:
    """Compare one matrix with the reference's."""
    with np.errstate(all="ignore"):
        return _judge(slot, ours, theirs, sums_of(ours, theirs), tolerance)


def _measure_small(slot: Slot, ours: Array, theirs: Array) -> Difference:
    """For a tensor that is no matrix. Another family's may be large, and is then taken a band of rows at a time."""
    bands = [(ours, theirs)]
    if ours.nbytes > _BYTES_AT_ONCE and ours.reads_by_row and theirs.reads_by_row:
        step = max(1, ours.shape[0] * _BYTES_AT_ONCE // ours.nbytes)
        bands = [(ours[start : start + step], theirs[start : start + step]) for start in range(0, ours.shape[0], step)]
    sums = np.zeros(3)
    with np.errstate(all="ignore"):
        for band in bands:
            mine, wanted = (floats(array).astype(np.float64).ravel() for array in band)
            miss = mine - wanted
            sums += [np.sum(terms) for terms in (wanted * wanted, miss * miss, miss * wanted)]
        return Difference(slot, ours.origin, False, *_figures(*map(float, sums)), _ROUNDING)


def _measure_unit(model: Model, reference: Model, names: tuple[str, ...], tolerance: Tolerance) -> Iterator[Difference]:
    if names[0] in model.tensors:
        (name,) = names
        yield _measure_small(model.architecture.tensors[name], model.tensors[name], reference.tensors[name])
        return
    slots = [model.architecture.matrices[name] for name in names]
    ours, theirs = model.select(names), reference.select(names)
    if len(names) == 2 and can_fuse(*ours) and can_fuse(*theirs):
        with np.errstate(all="ignore"):
            both = sums_of(fuse(ours[0], ours[1]), fuse(theirs[0], theirs[1]))
            halves = [Sums(both.by_row[:, half::2], both.by_column) for half in (0, 1)]
            yield from [_judge(*half, tolerance) for half in zip(slots, ours, theirs, halves, strict=True)]
    else:
        yield from (measure(*pair, tolerance) for pair in zip(slots, ours, theirs, strict=True))
    for slot, matrix, other in zip(slots, ours, theirs, strict=True):
        if matrix.bias and other.bias:
            yield _measure_small(slot._replace(name=f"{slot.name}.bias", sizes=slot.sizes[:1]), matrix.bias, other.bias)


def measure_all(
    model: Model,
    reference: Model,
    team: Team,
    progress: Progress,
    tolerance: Tolerance = STRICT,
    only: Container[str] | None = None,
) -> list[Difference]:
    """Compare every matrix, bias and other tensor that both have, or `only` those named. Their shapes must agree."""
    wanted = {*reference.tensors, *reference.matrices} if only is None else only
    units: list[tuple[str, ...]] = [(name,) for name in model.tensors if name in wanted]
    units += model.units(name for name in model.matrices if name in wanted)
    slots = model.architecture.all_slots
    tasks: list[list[tuple[str, ...]]] = []
    weights = _WEIGHTS_IN_A_TASK
    for unit in units:
        if weights >= _WEIGHTS_IN_A_TASK:
            tasks.append([])
            weights = 0
        tasks[-1].append(unit)
        weights += sum(math.prod(slots[name].shape) for name in unit)

    def stored_bytes(task: list[tuple[str, ...]]) -> int:
        names = [name for unit in task for name in unit]
        return sum(model.array(name).nbytes + reference.array(name).nbytes for name in names)

    def run(task: list[tuple[str, ...]]) -> list[Difference]:
        differences = [item for unit in task for item in _measure_unit(model, reference, unit, tolerance)]
        progress.advance(stored_bytes(task))
        return differences

    progress.start("Comparing", sum(map(stored_bytes, tasks)))
    return [difference for differences in team.map(run, tasks) for difference in differences]
