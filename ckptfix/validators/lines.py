"""What the sums along a matrix's rows and columns show: damage, and a factor for each line.

Damage to a few lines hardly moves a large matrix's own figures. docs/limits.md has the measurements behind the limits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ckptfix.formats.packed import Sums
from ckptfix.reports import NOT_MEASURABLE

MOST_SLOPE_LOST = 0.35
MOST_SPREAD_IN_MOST_LINES, MOST_SPREAD = 0.006, 0.04
# The median size of a normal deviate.
_MEDIAN_DEVIATION = 0.675
# A long row can lose less of its slope by chance, so less damage shows in it.
_SLOPE_LOST_TO_ROUNDING, _DEVIATIONS = 0.07, 5
# Where a few outliers rule each line, its slope is their rounding error, and no factor.
_FEWEST_FOR_A_FACTOR = 16
_MOST_LOOKED_AT_AGAIN = 16
_WEAK = 0.1
_WEAKEST_JUDGED = 0.02


def median(values: np.ndarray) -> float:
    """Return the upper median, or 0 of nothing."""
    return float(np.partition(values, values.size // 2)[values.size // 2]) if values.size else 0.0


def effective_count(energies: np.ndarray) -> float:
    """Count the lines that the energy is spread over, which are few where outliers hold most of it."""
    count = float(energies.sum() ** 2 / np.square(energies).sum())
    return count if math.isfinite(count) else 1.0


def typical(errors: np.ndarray) -> float:
    """Return the relative error with every line counted once, so that a few outliers do not rule it."""
    return math.sqrt(float(np.mean(np.square(errors))))


def _strongest_nearby(energies: np.ndarray, window: int) -> np.ndarray:
    if window == 1:
        return energies
    return np.maximum.reduceat(energies, np.arange(0, energies.size, window)).repeat(window)[: energies.size]


def are_strong(energies: np.ndarray, window: int) -> np.ndarray:
    """Mark the lines that are not far weaker than the strongest that shares their scales."""
    return np.asarray(energies > _WEAK * _strongest_nearby(energies, window))


@dataclass(frozen=True)
class Lines:
    """The rows of a matrix, or its columns, against the reference's."""

    energy: np.ndarray
    """The sum of the reference's squares."""
    miss: np.ndarray
    """The sum of the squared differences."""
    overlap: np.ndarray
    """The sum of each difference times the reference's value."""
    length: float
    """The effective number of weights in a line."""

    @classmethod
    def rows(cls, sums: Sums) -> "Lines":
        return cls(sums.by_row[0], sums.by_row[1], sums.by_row[2], effective_count(sums.by_column[0]))

    @classmethod
    def columns(cls, sums: Sums) -> "Lines":
        return cls.rows(Sums(by_row=sums.by_column, by_column=sums.by_row))

    def slopes(self) -> np.ndarray:
        """For each line, the factor by which the reference's best fits it."""
        return np.asarray(1 + np.divide(self.overlap, self.energy, np.zeros_like(self.energy), where=self.energy > 0))

    def median_slope(self) -> float:
        """Unlike the slope of the whole matrix, this is not ruled by a few outliers."""
        return median(self.slopes()[self.energy > 0])

    def residuals(self) -> np.ndarray:
        """What is left of `miss` once each line has its own factor."""
        return np.asarray(np.maximum(self.miss - self.overlap * (self.slopes() - 1), 0))

    def chances(self) -> np.ndarray:
        """The standard deviation that noise gives each slope."""
        return np.asarray(np.sqrt(self.residuals() / np.maximum(self.energy, 1e-300) / self.length))

    def are_zeroed(self) -> np.ndarray:
        return np.asarray((self.overlap < -0.9999 * self.energy) & (self.miss < 1.0001 * self.energy))

    def yardsticks(self, window: int, least_share: float = 1.0) -> np.ndarray:
        """For each line, the energy of the strongest that shares its scales, or else this share of a usual one's."""
        energy = _strongest_nearby(self.energy, window)
        usual = max(median(energy), float(energy.mean()) / 100, 1e-290)
        return np.asarray(np.maximum(energy, least_share * usual))

    def errors(self, window: int) -> np.ndarray:
        return np.asarray(np.sqrt(np.fmin(self.miss / self.yardsticks(window), NOT_MEASURABLE)))

    def slopes_lost(self, window: int) -> np.ndarray:
        """How far each line's slope is from the median's. Compensation adds noise, which leaves a slope as it is."""
        weights = self.energy / self.yardsticks(window, _WEAKEST_JUDGED)
        return np.asarray(np.abs(self.slopes() - self.median_slope()) * weights)

    def strong(self, window: int) -> "Lines":
        """All but the lines that are far weaker than one that shares their scales, and so round to zero."""
        is_strong = are_strong(self.energy, window)
        return Lines(self.energy[is_strong], self.miss[is_strong], self.overlap[is_strong], self.length)

    def spread_of_factors(self) -> tuple[float, float]:
        """How much the slopes differ beyond twice what chance gives: in most lines, and as a root mean square.

        Only slopes over the median count: rounding beside an outlier lowers a line's slope, and never raises it.
        """
        total = float(self.energy.sum())
        usual = self.median_slope()
        if not (0 < total < math.inf and usual > 0) or min(self.length, self.energy.size) < _FEWEST_FOR_A_FACTOR:
            return 0.0, 0.0
        excess = np.maximum(self.slopes() - usual, 0)
        times = max(2, 1 + 14 / math.sqrt(excess.size))  # The median of a few lines is itself uncertain.
        in_most = median(excess[excess > 0]) / _MEDIAN_DEVIATION - times * median(self.chances())
        chance = math.sqrt(float(self.residuals().sum()) / total / self.length)
        in_all = math.sqrt(2 * float(np.sum(self.energy * np.square(excess))) / total) - 2 * chance
        return in_most / usual, in_all / usual

    def spread_beyond_rounding(self, window: int) -> tuple[float, float]:
        """The spread among the strong lines. Where most are dead units, the few left set their groups' scales or
        just miss doing so, and rounding moves those two kinds of slope apart by up to their share of noise.
        """
        strong = self.strong(window)
        in_most, in_all = strong.spread_of_factors()
        weak_share = 1 - strong.energy.size / self.energy.size
        return in_most - weak_share * median(strong.residuals() / strong.energy), in_all

    def are_uneven(self, window: int) -> bool:
        """Whether the lines have factors of their own, as they do where smoothing reached only one side."""
        in_most, in_all = self.spread_beyond_rounding(window)
        return in_most > MOST_SPREAD_IN_MOST_LINES or in_all > MOST_SPREAD


def count_rows_astray(rows: Lines, window: int, own_chance: Callable[[int], float]) -> int:
    """Count the rows that no longer follow the reference's. Under compensation only a row's slope can tell.

    The sums give a slope's chance only for a row whose energy is spread out, so a few suspects are looked at again.
    """

    def limit(chances: np.ndarray) -> np.ndarray:
        return np.asarray(np.minimum(_SLOPE_LOST_TO_ROUNDING + _DEVIATIONS * chances, MOST_SLOPE_LOST))

    lost = rows.slopes_lost(window)
    suspects = np.flatnonzero(~(lost <= limit(rows.chances())))
    if suspects.size > _MOST_LOOKED_AT_AGAIN:
        return suspects.size
    return int(np.count_nonzero(~(lost[suspects] <= limit(np.array([own_chance(int(row)) for row in suspects])))))
