"""What each on-disk dialect provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ckptfix.mappers.reader import Reader
from ckptfix.models.architecture import Block, Slot
from ckptfix.models.matrix import Matrix
from ckptfix.storage.checkpoint import Checkpoint


class Label(NamedTuple):
    """What a config says of one module. None stands for what it leaves open."""

    format: str
    """A format's name, or `dense`."""
    group_size: int | None = None
    input_scale: bool | None = None
    symmetric: bool | None = None
    may_be_dense: bool = False


@dataclass(frozen=True)
class Declaration:
    """One quantization config, reduced to what can be checked against the tensors."""

    file: str
    label: Callable[[Slot], Label | None]
    """None where the config says nothing that the engine would act on."""
    list_key: str = "quantization_config"
    """The key that says which modules are quantized."""
    listed: tuple[str, ...] = ()
    kv_fp8: bool | None = None
    wrong_keys: tuple[str, ...] = ()
    """Settings that the dialect itself can see are wrong."""


@dataclass(frozen=True)
class Dialect:
    name: str
    read_matrix: Callable[[Reader, Slot], Matrix]
    read_block: Callable[[Reader, Block], dict[str, Matrix] | None]
    """The experts of one layer, or None where they are stored one matrix at a time."""
    declarations: Callable[[Checkpoint], list[Declaration]]
    """Empty where no config names this dialect."""
