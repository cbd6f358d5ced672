"""How far each matrix and tensor is from a reference's, and whether its format explains that much."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ckptfix.formats.floats import to_float32
from ckptfix.formats.packed import Sums, sum_differences
from ckptfix.formats.schemes import NOISE, Integer
from ckptfix.models.architecture import Slot
from ckptfix.models.matrix import Matrix, can_fuse, fuse
from ckptfix.models.model import Model
from ckptfix.progress import Progress
from ckptfix.storage.arrays import Array
from ckptfix.workers import Team

# Any tensor may have been rounded to bf16, which is how it is served.
_ROUNDING = 0.005
_WEIGHTS_AT_ONCE = 1 << 25
_WEIGHTS_IN_A_TASK = 1 << 25
_WORST_ROWS = 3
_NOT_MEASURABLE = 1e9


@dataclass(frozen=True, slots=True)
class Difference:
    slot: Slot
    stored_name: str
    is_matrix: bool
    """False for biases, norms and the like, and for dense routers and output heads."""
    cosine: float
    norm_ratio: float
    relative_error: float
    slope: float
    """The factor by which the reference best fits these values."""
    limit: float
    """The largest relative error that the formats on both sides explain."""
    worst_rows: tuple[tuple[int, float], ...] = ()
    damaged_rows: int = 0
    damaged_columns: int = 0
    min_cosine: float | None = None
    effective_size: float = 1.0
    """How many weights the energy is spread over; far fewer than there are where outliers hold most of it."""

    @property
    def is_off_by_a_factor(self) -> bool:
        # Rounding shrinks weights by no more than its own share of their energy, give or take chance.
        chance = 4 * self.limit / math.sqrt(self.effective_size)
        return abs(self.slope - 1) > _ROUNDING + self.limit**2 + chance

    @property
    def passes(self) -> bool:
        near = self.relative_error <= self.limit if self.min_cosine is None else self.cosine >= self.min_cosine
        return near and not (self.is_off_by_a_factor or self.damaged_rows or self.damaged_columns)


def error_limit(ours: Matrix, theirs: Matrix) -> float:
    def variance(matrix: Matrix) -> float:
        coarse = isinstance(matrix.format, Integer) and matrix.format.group_size > 128
        own = NOISE[matrix.format.name] * (1.6 if coarse else 1)
        return own**2 + sum(NOISE[name] ** 2 for name in matrix.lineage)

    return max(math.sqrt(variance(ours) + variance(theirs)), _ROUNDING)


def _figures(energy: float, error: float, overlap: float) -> tuple[float, float, float, float]:
    """Cosine, norm ratio, relative error and slope. All stay finite, since they end up in JSON."""
    if error == 0:
        return 1.0, 1.0, 0.0, 1.0
    if not (math.isfinite(energy + error + overlap) and energy > 0):
        return 0.0, _NOT_MEASURABLE, _NOT_MEASURABLE, 0.0
    own = max(energy + 2 * overlap + error, 0.0)
    cosine = (energy + overlap) / math.sqrt(own * energy) if own > 1e-6 * energy else 0.0
    return max(-1.0, min(cosine, 1.0)), math.sqrt(own / energy), math.sqrt(error / energy), 1 + overlap / energy


def _line_errors(sums: np.ndarray, window: int) -> np.ndarray:
    """Each line's error, against the strongest line that shares its scales, and never against less than a usual one."""
    energy = sums[0]
    if window > 1:
        energy = np.maximum.reduceat(energy, np.arange(0, energy.size, window)).repeat(window)[: energy.size]
    floor = max(float(np.partition(energy, energy.size // 2)[energy.size // 2]), float(energy.mean()) / 100, 1e-300)
    return np.asarray(np.sqrt(np.fmin(sums[1] / np.maximum(energy, floor), _NOT_MEASURABLE)))


def _spread(energies: np.ndarray) -> float:
    spread = float(energies.sum() ** 2 / np.square(energies).sum())
    return spread if math.isfinite(spread) else 1.0


def _with_lines_judged(whole: Difference, sums: Sums, history: set[str]) -> Difference:
    """Damage to a few rows or columns hardly moves a large matrix's own figures, so each line is judged too."""
    # GPTQ pushes its error into some columns on purpose, and zeroes those that no input reaches.
    is_gptq = bool(history & {"int4", "int8"})
    limit = min(max((4 if is_gptq else 3) * whole.relative_error, 0.8 * whole.limit), 2.2 * whole.limit)
    rows = _line_errors(sums.by_row, 32 if "mxfp4" in history else 1)  # ModelOpt's MXFP4 groups run along the rows.
    columns = _line_errors(sums.by_column, 128 if is_gptq else 32)
    if is_gptq:
        columns[sums.by_column[2] < -0.9999 * sums.by_column[0]] = 0
    worst = np.argpartition(rows, -_WORST_ROWS)[-_WORST_ROWS:] if rows.size > _WORST_ROWS else np.arange(rows.size)
    return replace(
        whole,
        worst_rows=tuple(sorted(((int(row), float(rows[row])) for row in worst), key=lambda item: -item[1])),
        damaged_rows=int(np.count_nonzero(rows > limit)),
        damaged_columns=int(np.count_nonzero(columns > limit)),
        effective_size=_spread(sums.by_row[0]) * _spread(sums.by_column[0]),
    )


def _judge(slot: Slot, ours: Matrix, theirs: Matrix, sums: Sums, min_cosine: float | None) -> Difference:
    is_matrix = slot.kind not in ("embedding", "router", "lm_head") or not ours.is_dense
    limit, min_cosine = error_limit(ours, theirs), min_cosine if is_matrix else None
    if min_cosine is not None:
        limit = max(limit, math.sqrt(1 - min_cosine**2))
    figures = _figures(*map(float, sums.by_row.sum(axis=1)))
    whole = Difference(slot, ours.codes.origin, is_matrix, *figures, limit, min_cosine=min_cosine)
    history = {name for matrix in (ours, theirs) for name in (matrix.format.name, *matrix.lineage)}
    return _with_lines_judged(whole, sums, history) if whole.relative_error else whole


def _sums(ours: Matrix, theirs: Matrix) -> Sums:
    rows, columns = ours.shape
    step = max(2, _WEIGHTS_AT_ONCE // columns)
    if rows <= step or not (ours.codes.reads_by_row and theirs.codes.reads_by_row):
        return sum_differences(ours.load(), theirs.load())
    cuts = [slice(start, start + step) for start in range(0, rows, step)]
    bands = [sum_differences(ours.rows(cut).load(), theirs.rows(cut).load()) for cut in cuts]
    return Sums(np.concatenate([band.by_row for band in bands], axis=1), np.sum([band.by_column for band in bands], 0))


def measure(slot: Slot, ours: Matrix, theirs: Matrix, min_cosine: float | None = None) -> Difference:
    with np.errstate(all="ignore"):
        return _judge(slot, ours, theirs, _sums(ours, theirs), min_cosine)


def _measure_small(slot: Slot, ours: Array, theirs: Array) -> Difference:
    mine, wanted = (to_float32(array.read(), array.dtype).astype(np.float64).ravel() for array in (ours, theirs))
    with np.errstate(all="ignore"):
        miss = mine - wanted
        figures = _figures(*(float(np.sum(terms)) for terms in (wanted * wanted, miss * miss, miss * wanted)))
    return Difference(slot, ours.origin, False, *figures, _ROUNDING)


def _measure_unit(
    model: Model, reference: Model, names: tuple[str, ...], min_cosine: float | None
) -> Iterator[Difference]:
    if names[0] in model.tensors:
        slot, mine, wanted = model.architecture.tensors[names[0]], model.tensors[names[0]], reference.tensors[names[0]]
        small = slot.kind != "embedding"
        yield _measure_small(slot, mine, wanted) if small else measure(slot, Matrix.dense(mine), Matrix.dense(wanted))
        return
    slots = [model.architecture.matrices[name] for name in names]
    ours, theirs = ([side.matrices[name] for name in names] for side in (model, reference))
    if len(names) == 2 and can_fuse(*ours) and can_fuse(*theirs):
        with np.errstate(all="ignore"):
            both = _sums(fuse(ours[0], ours[1]), fuse(theirs[0], theirs[1]))
            halves = [Sums(both.by_row[:, half::2], both.by_column) for half in (0, 1)]
            yield from list(map(partial(_judge, min_cosine=min_cosine), slots, ours, theirs, halves))
    else:
        yield from map(partial(measure, min_cosine=min_cosine), slots, ours, theirs)
    for slot, matrix, other in zip(slots, ours, theirs, strict=True):
        if matrix.bias and other.bias:
            yield _measure_small(slot._replace(name=f"{slot.name}.bias", sizes=slot.sizes[:1]), matrix.bias, other.bias)


def measure_all(
    model: Model, reference: Model, team: Team, progress: Progress, min_cosine: float | None = None
) -> list[Difference]:
    """Every matrix, bias and other tensor that both have. Their shapes must agree."""
    units = [(name,) for name in model.tensors if name in reference.tensors]
    units += model.units(name for name in model.matrices if name in reference.matrices)  # type: ignore[arg-type]
    slots = {**model.architecture.tensors, **model.architecture.matrices}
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
        return sum(
            side.tensors[n].nbytes if n in side.tensors else side.matrices[n].codes.nbytes
            for n in names
            for side in sides
        )

    def run(task: list[tuple[str, ...]]) -> list[Difference]:
        differences = [item for unit in task for item in _measure_unit(model, reference, unit, min_cosine)]
        progress.advance(stored_bytes(task))
        return differences

    sides = (model, reference)
    progress.start("Comparing", sum(map(stored_bytes, tasks)))
    return [difference for differences in team.map(run, tasks) for difference in differences]
