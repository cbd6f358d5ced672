"""Undo AWQ and SmoothQuant, so that what is left can be compared.

Both divide each channel of a norm or a projection by a factor, and multiply the columns that read it by the same. The
model computes what it did, but its weights are no longer the reference's. So the same factors are moved in the
reference: there the quantizer's noise is even, as it would not be in the checkpoint with its factors taken out.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from ckptfix.context import Team
from ckptfix.formats.floats import from_float32, to_float32
from ckptfix.models.model import Matrix, Model, scaled
from ckptfix.storage.arrays import Array, cast, constant, elementwise, floats
from ckptfix.storage.documents import whole_number
from ckptfix.validators.difference import Difference, sums_of
from ckptfix.validators.lines import Lines, are_strong, median

# More than a rounding to bf16 moves a channel.
_LEAST_FACTOR = 0.01
_SAMPLED_READERS, _SAMPLED_ROWS = 8, 32
_DEVIATIONS = 6
_GROUP = 64
_RELATED_COSINE = 0.05
_SOURCE_ROLES = {"down_proj": "up_proj", "w2": "w3", "o_proj": "v_proj"}


@dataclass(frozen=True)
class Smoothing:
    """The factors that AWQ or SmoothQuant moved between tensors."""

    reference: Model
    """With the checkpoint's factors moved in it too."""
    readers: dict[str, list[str]] = field(default_factory=dict)
    """For each norm or projection that factors were moved out of, the matrices that took them."""
    inexact: list[str] = field(default_factory=list)
    """The projections whose factors cross an activation that does not carry them over unchanged."""


def with_factors(matrix: Matrix, rows: np.ndarray | None = None, columns: np.ndarray | None = None) -> Matrix:
    """Scale a matrix's rows or columns, and allow for the producer's rounding of the factors and the product."""
    moved = scaled(matrix, rows, columns)
    return replace(moved, earlier_formats=(*moved.earlier_formats, "bf16"))


def without_input_factors(model: Model) -> Model:
    """Return the model with its weights as they are stored, which are not yet multiplied by their input factors."""
    names = [name for name, matrix in model.matrices.items() if matrix.input_factors]
    return model.mapped(lambda matrix: replace(matrix, input_factors=None), names)


def undo_input_factors(model: Model, reference: Model) -> tuple[Model, Model]:
    """Take the model's input factors out of it, and divide the reference's columns by them."""
    moved = {}
    for name, matrix in model.matrices.items():
        if matrix.input_factors and name in reference.matrices:
            with np.errstate(all="ignore"):
                moved[name] = with_factors(reference.matrices[name], columns=1 / floats(matrix.input_factors))
    return without_input_factors(model), reference.with_matrices(moved)


def with_whole_norms(model: Model) -> Model:
    """Return the model with each norm's factors, where it stores one less than those. It is the factors that move."""
    blueprint = model.architecture.blueprint
    names = blueprint.offset_norms & model.tensors.keys() if blueprint else ()
    whole = {name: elementwise(cast(model.tensors[name], "F32"), "F32", lambda stored: stored + 1) for name in names}
    return replace(model, tensors={**model.tensors, **whole})


def with_rounded_offsets(model: Model, reference: Model) -> Model:
    """Return the reference with the model's norms where a producer only added one to them, in bf16, and took it off."""
    if not model.architecture.family.is_inferred:
        return reference
    tensors = dict(reference.tensors)
    for name, ours in model.tensors.items():
        if "norm" in name and name in tensors and ours.dtype == "BF16":
            rounded = to_float32(from_float32(floats(tensors[name]) + 1, "BF16"), "BF16") - 1
            if np.array_equal(floats(ours), rounded):
                tensors[name] = ours
    return replace(reference, tensors=tensors)


def _misfit(ours: Matrix, theirs: Matrix, factors: np.ndarray) -> float:
    mine, wanted = ours.first_rows(_SAMPLED_ROWS), theirs.first_rows(_SAMPLED_ROWS)
    return float(np.square(mine - wanted * factors).sum())


def _norm_factors(model: Model, reference: Model, norm: str, readers: list[str]) -> np.ndarray | None:
    """The factors that left the norm, if a matrix has taken them. NaN marks a channel that shows none."""
    ours, theirs = floats(model.tensors[norm]), floats(reference.tensors[norm])
    pairs = [(model.matrices[name], reference.matrices[name]) for name in readers[:_SAMPLED_READERS]]
    # Where nothing says how a norm works, it may multiply by its weight or by one plus its weight.
    offsets = (0, 1) if model.architecture.why_no_modules else (0,)
    ratios = [(theirs + offset) / (ours + offset) for offset in offsets]
    sound = [np.where(np.isfinite(ratio) & (ratio > 0), ratio, np.float32("nan")) for ratio in ratios]
    candidates = [factors for factors in sound if (np.abs(factors - 1) > _LEAST_FACTOR).any()]
    if not candidates:
        return None
    factors = min(candidates, key=lambda factors: _misfit(*pairs[0], np.nan_to_num(factors, nan=1)))
    is_taken = any(_misfit(*pair, np.nan_to_num(factors, nan=1)) < _misfit(*pair, np.ones(1)) for pair in pairs)
    return factors if is_taken else None


def _norm_readers(model: Model, reference: Model) -> dict[str, list[str]]:
    readers: dict[str, list[str]] = {}
    for slot in model.slots():
        norm = model.architecture.family.norm_before(slot)
        in_both = norm in model.tensors and norm in reference.tensors and slot.name in reference.matrices
        if in_both and slot.kind != "mtp":
            readers.setdefault(str(norm), []).append(slot.name)
    return readers


def undo_norm_smoothing(model: Model, reference: Model) -> Smoothing:
    """Move each smoothed norm's factors in the reference too. They count only if a matrix has taken them."""
    tensors: dict[str, Array] = dict(reference.tensors)
    matrices: dict[str, Matrix] = {}
    smoothed = {}
    for norm, readers in _norm_readers(model, reference).items():
        with np.errstate(all="ignore"):
            factors = _norm_factors(model, reference, norm, readers)
        if factors is not None:
            smoothed[norm] = readers
            values = np.where(np.isnan(factors), floats(reference.tensors[norm]), floats(model.tensors[norm]))
            tensors[norm] = constant(values, "F32")
            factors = np.nan_to_num(factors, nan=1)
            matrices |= {name: with_factors(reference.matrices[name], columns=factors) for name in readers}
    return Smoothing(replace(reference.with_matrices(matrices), tensors=tensors), smoothed)


@dataclass(frozen=True)
class _Link:
    """A projection, and the one that reads its outputs."""

    source: str
    reader: str
    row_of_column: np.ndarray
    exact_power: int | None
    """The model is unchanged if the reader's columns are divided by the source's factors to this power."""


def _link(model: Model, reader: str) -> _Link | None:
    architecture = model.architecture
    prefix, _, role = reader.rpartition(".")
    source = f"{prefix}.{_SOURCE_ROLES.get(role)}"
    if source not in model.matrices or architecture.matrices[reader].kind == "tower":
        return None
    rows, columns = model.matrices[source].shape[0], model.matrices[reader].shape[1]
    if role != "o_proj":
        degree = architecture.family.activation_degree
        return _Link(source, reader, np.arange(columns), degree) if rows == columns else None
    settings = architecture.for_layer(architecture.matrices[reader].layer).config
    width = columns // max(whole_number(settings.get("num_attention_heads")) or 1, 1)
    if columns % rows or not width or rows % width:
        return None
    return _Link(source, reader, np.arange(rows).reshape(-1, width).repeat(columns // rows, axis=0).ravel(), 1)


def _row_factors(ours: Matrix, theirs: Matrix, rows: Lines) -> np.ndarray:
    """A bias is dense, so it gives a factor more exactly than the quantized row does, where the two agree."""
    factors = rows.slopes()
    if not (ours.bias and theirs.bias):
        return factors
    exact = floats(ours.bias) / floats(theirs.bias)
    common = median((factors / exact)[np.isfinite(exact) & (exact > 0)])  # A wrong scale is left for the comparison.
    agrees = np.abs(exact * common - factors) < _DEVIATIONS * rows.chances() + _LEAST_FACTOR * factors
    return np.where(agrees, exact, factors / common) if agrees.mean() > 0.5 else factors


def _is_explained(found: np.ndarray, expected: np.ndarray) -> bool:
    """Whether the reader's factors are near the expected ones, or rise and fall with them as chance would not."""
    logs, expected_logs = np.log(found), np.log(expected)
    is_near = np.square(logs - expected_logs).sum() < 0.5 * np.square(logs).sum()
    return bool(is_near or np.corrcoef(logs, expected_logs)[0, 1] > min(4 / np.sqrt(logs.size), 0.9))


def _fitting_power(found: np.ndarray, factors: np.ndarray, exact: int) -> int:
    """Producers that take the activation for a linear one use a power of 1. Small factors do not show which it was."""
    as_exact, as_linear = (np.mean(np.square(np.log(found * factors**power))) for power in (exact, 1))
    return 1 if as_linear < 0.1 * as_exact else exact


def _move_factors(model: Model, reference: Model, link: _Link) -> tuple[Matrix, Matrix, int] | None:
    """The reference's two matrices with the factors moved, and the power that fits. None where none were moved."""
    source, reader = reference.matrices[link.source], reference.matrices[link.reader]
    rows = Lines.rows(sums_of(model.matrices[link.source], source))
    columns = Lines.columns(sums_of(model.matrices[link.reader], reader))
    factors = _row_factors(model.matrices[link.source], source, rows)
    found = columns.slopes()
    is_intact = (factors > 0) & (rows.residuals() < np.square(factors) * rows.energy)
    usable = is_intact[link.row_of_column] & (found > 0) & are_strong(np.square(found) * columns.energy, _GROUP)
    own = factors[link.row_of_column]
    if usable.sum() < 2:
        return None
    power = _fitting_power(found[usable], own[usable], link.exact_power or 1)
    if not _is_explained(found[usable], own[usable] ** -power):
        return None
    # A damaged row says nothing of its factor, so that is taken from the column that reads it.
    from_reader = np.ones_like(factors)
    from_reader[link.row_of_column] = np.where(found > 0.01, found, 1) ** (-1 / power)
    factors = np.where(is_intact, factors, from_reader)
    expected = factors[link.row_of_column] ** -power
    # Both estimates are noisy. Where they agree the reader keeps its own, less any factor that is common to all.
    own_estimate = found / median((found / expected)[usable])
    chance = np.hypot(columns.chances(), power * expected * (rows.chances() / factors)[link.row_of_column])
    column_factors = np.where(np.abs(own_estimate - expected) < _DEVIATIONS * chance, own_estimate, expected)
    moved_source = with_factors(source, rows=factors.astype(np.float32))
    return moved_source, with_factors(reader, columns=column_factors.astype(np.float32)), power


def undo_projection_smoothing(model: Model, reference: Model, differences: list[Difference], team: Team) -> Smoothing:
    """Fit the factors moved from v to o and from up to down, where either matrix failed, and move them too."""
    by_name = {item.slot.name: item for item in differences}
    links = []
    for name in model.matrices:
        link = _link(model, name) if name in by_name else None
        if link and link.source in by_name:
            pair = (by_name[link.source], by_name[link.reader])
            involved = (*pair, by_name.get(f"{link.source}.bias", pair[0]))
            is_off = any(item.shows_a_fault or not item.is_near for item in involved)
            if is_off and all(item.cosine > _RELATED_COSINE for item in pair):
                links.append(link)

    def fit(link: _Link) -> tuple[Matrix, Matrix, int] | None:
        with np.errstate(all="ignore"):
            return _move_factors(model, reference, link)

    matrices = {}
    readers = {}
    inexact = []
    for link, moved in zip(links, team.stream(fit, links), strict=True):
        if moved:
            matrices[link.source], matrices[link.reader], power = moved
            readers[link.source] = [link.reader]
            if power != link.exact_power:
                inexact.append(link.source)
    return Smoothing(reference.with_matrices(matrices), readers, inexact)
