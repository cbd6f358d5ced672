"""What transformers' own model for a config consists of. `modules/blueprints.py` reads that off the model."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ckptfix.storage.arrays import Shape
from ckptfix.storage.documents import Document

# Buffers that follow from the config, which older releases of transformers saved.
_COMPUTED = re.compile(r"(inv_freq|position_ids|masked_bias|causal_mask|\.(attn|attention)\.bias)$")


class NoModules(Exception):
    """The installed transformers cannot build this model. The message says why."""


class ConfigRejected(NoModules):
    """transformers knows the model, and fails on its config."""

    def __init__(self, reason: str, is_certain: bool) -> None:
        """`is_certain` where it is the config's own class that fails, through which engines read it too."""
        super().__init__(reason)
        self.is_certain = is_certain


@dataclass(frozen=True, kw_only=True, eq=False)
class Blueprint:
    """The tensors that a config implies, under transformers' names for them in memory."""

    config: Document
    """As transformers understands it, with its defaults."""
    shapes: Mapping[str, Shape]
    optional: frozenset[str]
    """The tensors that a checkpoint may leave out, as it does a tied head."""
    buffers: frozenset[str]
    ignored: tuple[str, ...]
    """Patterns for the tensors that transformers passes over."""
    layers: str
    """The name of the list of layers, such as `model.layers`."""
    layer_count: int
    embedding: str
    head: str
    stacked_by_columns: frozenset[str]
    """The groups of experts whose stacks are [experts, in, out]."""
    offset_norms: frozenset[str]
    """The weights of the norms that multiply by one plus their weight."""
    renamed: Callable[[str], str]
    """From a tensor's name in a checkpoint to its name here."""
    saved_name: Callable[[str], str]
    """The other way. It has a `*` for experts that are saved one by one."""
    made_from: Callable[[str], list[str]]
    """The tensors that transformers makes by splitting this one or joining it to others, but for stacking experts."""

    def is_in_a_layer(self, name: str) -> bool:
        index = name.removeprefix(f"{self.layers}.").partition(".")[0]
        return index.isascii() and index.isdigit() and len(index) <= 6 and int(index) < self.layer_count

    def passes_over(self, name: str) -> bool:
        return bool(_COMPUTED.search(name)) or any(re.search(pattern, name) for pattern in self.ignored)
