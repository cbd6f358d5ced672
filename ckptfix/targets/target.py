"""The shape of a target."""

from collections.abc import Callable
from dataclasses import dataclass

from ckptfix.formats.schemes import Format
from ckptfix.models.matrix import GateUp
from ckptfix.models.model import Model
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.targets.conversion import Conversion

Formats = set[type[Format]]
"""The kinds of format that a source's experts have, or its other matrices where no expert is quantized."""


@dataclass(frozen=True, kw_only=True)
class Target:
    """One value of --to."""

    name: str
    recipe: Callable[[Conversion], Checkpoint]
    """Plans the output, and writes nothing. Raises Unsuitable for a source that the target cannot hold."""
    suits: Callable[[Formats, Model], bool] = lambda formats, model: False
    """Whether `auto` tries it for such a source."""
    is_layout_of: Callable[[Model], bool] = lambda model: False
    """Whether a model is in this layout already. For a family with no profile, the target is then `same`."""
    rank: int = 1
    """Among the targets that suit a source, `auto` tries the lowest rank first."""
    gate_up: tuple[GateUp, ...] = ("interleaved",)
    """The orders that it can be written in."""
    keeps_codes: bool = True
    """False where it can give the experts a new format, whatever they had."""
    keeps_input_factors: bool = False
    """Whether it has a place for AWQ's pre_quant_scale. For the others, such matrices are dequantized first."""
    can_requantize: bool = False
    """Whether it quantizes experts of any format anew. `auto` offers such a target, and takes it only with consent."""
    needs_profile: bool = True
    """Whether its layout is an engine's own, and so only for the families that the engine has a profile for."""
