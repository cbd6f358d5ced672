"""Find an export of another training step, whose difference from the reference is rounding plus a low-rank update.

Rounding errors are unrelated to one another, and keep the weights' order. An update breaks that order, and adds a few
strong directions to the difference. GPTQ does both too, but it also takes error out of the directions that the inputs
use most, which no update does. docs/limits.md has the measurements.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from ckptfix.context import Team
from ckptfix.findings import Finding, finding
from ckptfix.models.model import Matrix, Model
from ckptfix.validators.compensation import MOST_OUT_OF_ORDER, by_role, evenly, share_out_of_order

_SAMPLED_MATRICES = 12
_LARGEST_BLOCK, _SMALLEST_BLOCK = 512, 48
_LEAST_DEVIATIONS = 6
# GPTQ puts more weights out of order than a small update does, so with that many the structure must be far stronger.
_FEW_OUT_OF_ORDER = 0.02
_LEAST_CORRELATION, _LEAST_WITH_MANY = 0.06, 1.5
# The most weakening that an update shows: this much, held between these shares of the correlation.
_WEAKENING, _LEAST_SHARE, _MOST_SHARE = 0.12, 0.04, 0.25
_TINY = 1e-30


class Structure(NamedTuple):
    """Of the difference between a matrix and the reference's."""

    out_of_order: float
    correlation: float
    """How far the columns' squared correlations exceed those of chance, as a share of those."""
    deviations: float
    """The same, in standard deviations."""
    weakening: float
    """The logarithm of how much weaker its weakest directions are than those of noise."""

    @property
    def is_an_update(self) -> bool:
        least = _LEAST_CORRELATION if self.out_of_order <= _FEW_OUT_OF_ORDER else _LEAST_WITH_MANY
        is_strong = self.correlation >= least and self.deviations >= _LEAST_DEVIATIONS
        most = min(max(_WEAKENING, _LEAST_SHARE * self.correlation), _MOST_SHARE * self.correlation)
        return is_strong and self.weakening < most


def _even_difference(ours: Matrix, theirs: Matrix) -> np.ndarray:
    """One block of it, less any factor of a row or a column, with every row and column as strong as the others."""
    mine, wanted = (side.first_rows(_LARGEST_BLOCK)[:, :_LARGEST_BLOCK].astype(np.float64) for side in (ours, theirs))
    is_live = mine.any(axis=0)
    difference, wanted = (mine - wanted)[:, is_live], wanted[:, is_live]
    for axis in (0, 1, 0, 1):
        overlap, energy = (np.sum(side * wanted, axis, keepdims=True) for side in (difference, wanted))
        difference -= wanted * overlap / (energy + _TINY)
    for axis in (1, 0) * 3:
        difference /= np.sqrt(np.mean(np.square(difference), axis, keepdims=True)) + _TINY
    return np.asarray(difference.clip(-3, 3), np.float32)


def _tilt(values: np.ndarray) -> float:
    """The logarithm of the weak directions' energy over that of the middling ones."""
    energies = np.linalg.eigvalsh(values.T @ values if len(values) > values.shape[1] else values @ values.T)
    tenths = np.array_split(np.log(np.maximum(energies, _TINY)), 10)
    return float(np.concatenate(tenths[1:5]).mean() - np.concatenate(tenths[6:8]).mean())


def structure_of(ours: Matrix, theirs: Matrix) -> Structure | None:
    """Return None for a matrix that is plainly rounded, or too small to tell."""
    out_of_order = share_out_of_order(ours, theirs)
    if out_of_order <= MOST_OUT_OF_ORDER:
        return None
    difference = _even_difference(ours, theirs)
    if min(difference.shape) < _SMALLEST_BLOCK or not np.isfinite(difference).all():
        return None
    squares = np.square(difference)
    found, by_chance = np.square(difference.T @ difference), squares.T @ squares
    between = ~np.eye(len(found), dtype=bool)
    correlation = float(found[between].sum() / (by_chance[between].sum() + _TINY)) - 1
    noise = difference * np.random.default_rng(0).choice(np.array([-1, 1], np.float32), difference.shape)
    return Structure(out_of_order, correlation, correlation * len(found) / 2, _tilt(noise) - _tilt(difference))


def typical_structure(model: Model, reference: Model, names: list[str]) -> Structure | None:
    """Return the medians over a sample of these matrices. One alone may be damaged, so it takes two."""
    sample = evenly(names, _SAMPLED_MATRICES)
    with np.errstate(all="ignore"):
        found = list(filter(None, (structure_of(model.matrices[name], reference.matrices[name]) for name in sample)))
    return Structure(*map(float, np.median(found, axis=0))) if len(found) >= min(2, len(sample)) else None


def check_training_step(model: Model, reference: Model, suspects: Container[str], team: Team) -> Iterator[Finding]:
    """Report the roles whose `suspects`, which are out of order and otherwise pass, differ as after an update."""

    def is_judged(name: str) -> bool:
        """A second rounding, on either side, would fill in what GPTQ takes out."""
        roundings = model.matrices[name].roundings + reference.matrices[name].roundings
        return name in suspects and roundings == 1

    roles = [own for names in by_role(model, reference) if (own := list(filter(is_judged, names)))]
    structures = team.map(lambda names: typical_structure(model, reference, names), roles)
    for names, structure in zip(roles, structures, strict=True):
        if structure and structure.is_an_update:
            moved = (
                n for n in names if share_out_of_order(model.matrices[n], reference.matrices[n]) > MOST_OUT_OF_ORDER
            )
            yield finding("weights-of-another-step", [model.matrices[name].codes.origin for name in moved])
