"""The options of `convert` that decide what is written."""

from dataclasses import dataclass

from ckptfix.findings import usage_error
from ckptfix.models.matrix import GateUp

SHARD_BYTES = 5 * 10**9
_LARGEST_PAD = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Options:
    """The manifest stores these, by these names."""

    to: str = "auto"
    gate_up: GateUp | None = None
    source_gate_up: GateUp | None = None
    pad_hidden: int | None = None
    pad_intermediate: int | None = None
    weight_only: bool = False
    allow_lossy: bool = False
    max_shard_size: int = SHARD_BYTES
    reference: str | None = None
    # None where not given, as in the manifests that were written before these existed.
    undo: list[str] | None = None
    min_cosine: float | None = None
    ignore: list[str] | None = None
    link: bool | None = None

    def __post_init__(self) -> None:
        for option, value in (("--pad-hidden", self.pad_hidden), ("--pad-intermediate", self.pad_intermediate)):
            if value is not None and (type(value) is not int or not 1 <= value <= _LARGEST_PAD):
                raise usage_error(option, f"{option} must be a whole number from 1 to {_LARGEST_PAD}.")
