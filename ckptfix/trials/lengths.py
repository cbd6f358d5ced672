"""How many tokens a trial sends."""

from typing import NamedTuple

from ckptfix.forward.prompts import longest_prompt
from ckptfix.models.architecture import Architecture

# Past a window of 4,096, and past the first two chunks of a prompt.
_LONG = 4200
_SHORT = 128
_STEPS = 16
# Engines keep a few positions of the context for themselves.
_SPARE = 8


class Lengths(NamedTuple):
    """The two prompts, and the decoding steps after each."""

    long: int
    short: int
    steps: int

    @property
    def context(self) -> int:
        return self.long + self.steps + _SPARE


def lengths_for(architecture: Architecture, context: int | None) -> Lengths:
    """Return the lengths within the model's context, and within any that the engine's flags give."""
    room = min(longest_prompt(architecture), context or _LONG * 2) - _SPARE
    steps = min(_STEPS, room // 4)
    long = min(_LONG, room - steps)
    return Lengths(long, min(_SHORT, long // 2), steps)
