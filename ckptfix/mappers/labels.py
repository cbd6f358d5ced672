"""What a quantization config claims of each module, and the keys that it may have."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ckptfix.findings import Finding
from ckptfix.formats.schemes import Fp8
from ckptfix.models.architecture import Slot
from ckptfix.storage.documents import section, whole_number

Schema: TypeAlias = Mapping[str, "Schema | Callable[[Any], bool] | None"]
"""Gives each key of a config None if any value will do, a test for its value, or the schema of the object under it.

`*` stands for every key. Any other key could change the maths, and is refused, unless it is null, false, zero or empty.
"""

_PROVENANCE = re.compile(
    r"(?:^|_)(?:version|comments?|notes?|description|author|license|date|timestamp|dataset|seed|calib\w*)$"
)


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
    faults: tuple[Finding, ...] = ()
    """Those of its faults that have a code of their own."""


def bit_width(value: object) -> str:
    """Spell a config's number of bits as a format's name has it. Some tools write 4 as 4.0."""
    return str(whole_number(value) or value)[:4]


def any_value(keys: str) -> Schema:
    """Return the schema of keys that are understood, or that only record how the weights were found."""
    return dict.fromkeys(keys.split())


def one_of(*values: str) -> Callable[[Any], bool]:
    """Return the test for a key that may have only these values, in any case."""
    return lambda value: str(value).lower() in values


def unknown_settings(
    settings: Any, schema: Schema, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and value of each setting that the schema does not allow."""
    for key, value in section(settings).items():
        if not value or _PROVENANCE.search(key):
            continue
        if key not in schema and "*" not in schema:
            yield (*path, key), value
        elif isinstance(rule := schema.get(key, schema.get("*")), Mapping):
            yield from unknown_settings(value, rule, (*path, key))
        elif rule is not None and not rule(value):
            yield (*path, key), value
