"""How far apart two predictions are, when all that is known of each is its likeliest tokens."""

import math
from collections.abc import Sequence

TOP = 20
"""As many log-probabilities for a position as vLLM gives by default."""
Top = dict[int, float]
"""The log-probabilities of the likeliest tokens at one position, by token id."""


def likeliest(top: Top) -> int:
    """Return the token with the highest log-probability."""
    return max(top, key=top.__getitem__)


def distance(first: Top, second: Top) -> float:
    """Return the root mean square difference in nats, over the tokens that either lists.

    A token that one side leaves out is no likelier there than the last that it lists, and is taken to be as near to
    the other side's figure as that allows. So a swap at the end of the lists costs nothing.
    """
    misses = [first[token] - second[token] for token in first.keys() & second.keys()]
    for listed, other in ((first, second), (second, first)):
        floor = min(other.values())
        misses += [max(value - floor, 0.0) for token, value in listed.items() if token not in other]
    return math.sqrt(math.fsum(miss * miss for miss in misses) / len(misses))


def distances(first: Sequence[Top], second: Sequence[Top]) -> list[float]:
    """Return the distance at each position."""
    return [distance(ours, theirs) for ours, theirs in zip(first, second, strict=True)]


def quantile(values: Sequence[float], share: float) -> float:
    """Return the value below which this share of the values lie."""
    return sorted(values)[min(int(share * len(values)), len(values) - 1)]
