"""What each on-disk dialect provides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ckptfix.mappers.reader import Reader
from ckptfix.models.matrix import Matrix
from ckptfix.models.slots import ExpertGroup, Slot
from ckptfix.storage.checkpoint import Checkpoint


class Label(NamedTuple):
    """What a config says of one module. None stands for what it leaves open."""

    format: str
    """A format's name, or `dense`."""
    group_size: int | None = None
    input_scale: bool | None = None
    symmetric: bool | None = None
    may_be_dense: bool = False

    def describe(self) -> str:
        """Put the claim in the words that describe a format."""
        words = [self.format]
        if self.group_size:
            words.append(f"g{self.group_size}")
        if self.symmetric:
            words.append("symmetric")
        return " ".join(words)


def kv_cache_format(scheme: object) -> str | None:
    """Name a KV cache's format, from a name such as `FP8` or from a scheme with `num_bits` and `type`."""
    if not isinstance(scheme, dict):
        name = str(scheme or "none").lower()[:20]
        return None if name == "none" else name
    described = f"{scheme.get('type', 'float')}{scheme.get('num_bits')}"[:20]
    return {"float8": "fp8", "float4": "nvfp4"}.get(described, described) if scheme else None


@dataclass(frozen=True)
class Declaration:
    """One quantization config, reduced to what can be checked against the tensors."""

    file: str
    label: Callable[[Slot], Label | None]
    """None where the config says nothing that the engine would act on."""
    list_key: str = "quantization_config"
    """The key that says which modules are quantized."""
    listed: tuple[str, ...] = ()
    kv_cache: str | None = None
    """The format that it declares for the KV cache, such as `fp8`."""
    wrong_keys: tuple[str, ...] = ()
    """Settings that the dialect itself can see are wrong."""


@dataclass(frozen=True)
class Dialect:
    """How one family of producers names and lays out its tensors, and what its config claims."""

    name: str
    read_matrix: Callable[[Reader, Slot], Matrix]
    read_experts: Callable[[Reader, ExpertGroup], dict[str, Matrix] | None]
    """The experts of one layer, or None where they are stored one matrix at a time."""
    declarations: Callable[[Checkpoint], list[Declaration]]
    """Empty where no config names this dialect."""
