"""What a quantization config claims of one module, and of the whole checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ckptfix.formats.schemes import Fp8
from ckptfix.models.slots import Slot
from ckptfix.storage.documents import whole_number


class Label(NamedTuple):
    """What a config says of one module. None stands for what it leaves open."""

    format: str
    """A format's name, or `dense`."""
    group_size: int | None = None
    input_scale: bool | None = None
    """Whether the inputs are rounded with a stored scale."""
    symmetric: bool | None = None
    may_be_dense: bool = False
    input_format: str | None = None
    """What the inputs are rounded to, unless it is the weights' own format with a stored scale."""
    fp8: Fp8 | None = None
    """What FP8 scales cover."""

    def describe(self) -> str:
        """Put the claim in the words that describe a format."""
        words = [self.fp8.describe() if self.fp8 else self.format]
        if self.group_size:
            words.append(f"g{self.group_size}")
        if self.symmetric:
            words.append("symmetric")
        return " ".join(words)


DENSE = Label("dense")


def kv_cache_format(scheme: object) -> str | None:
    """Name a KV cache's format, from a name such as `FP8` or from a scheme with `num_bits` and `type`."""
    if not isinstance(scheme, dict):
        name = str(scheme or "none").lower()[:20]
        return None if name == "none" else name
    described = f"{scheme.get('type', 'float')}{bit_width(scheme.get('num_bits'))}"[:20]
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


def bit_width(value: object) -> str:
    """Spell a config's number of bits as a format's name has it. Some tools write 4 as 4.0."""
    return str(whole_number(value) or value)[:4]
