"""The options of `convert` that decide what is written."""

from dataclasses import dataclass

from ckptfix.findings import usage_error
from ckptfix.models.matrix import GateUp

_LARGEST_PAD = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Options:
    """The manifest stores these, by these names."""

    to: str
    gate_up: GateUp | None
    source_gate_up: GateUp | None
    pad_hidden: int | None
    pad_intermediate: int | None
    weight_only: bool
    allow_lossy: bool
    max_shard_size: int
    reference: str | None
    # None where not given, as in the manifests that were written before these existed.
    undo: list[str] | None = None
    min_cosine: float | None = None
    ignore: list[str] | None = None

    def __post_init__(self) -> None:
        for option, value in (("--pad-hidden", self.pad_hidden), ("--pad-intermediate", self.pad_intermediate)):
            if value is not None and (type(value) is not int or not 1 <= value <= _LARGEST_PAD):
                raise usage_error(option, f"{option} must be a whole number from 1 to {_LARGEST_PAD}.")
