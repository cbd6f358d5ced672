"""A whole model, lazily: its matrices and other tensors under the names that transformers would give them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import prod

from ckptfix.models.architecture import Architecture
from ckptfix.models.matrix import Matrix, can_fuse, fuse, split
from ckptfix.models.slots import Slot
from ckptfix.storage.arrays import Array
from ckptfix.storage.documents import Document, section, whole_number

RECORD = "ckptfix"
"""The key of config.json under which `convert` notes what a reader must undo or allow for."""
PLUGIN_DIALECTS = ("nvfp4", "marlin", "cutlass")
"""The layouts that an engine loads only through the ckptfix plugin."""


@dataclass(frozen=True, eq=False)
class Model:
    """A model's matrices and other tensors, whatever dialect they were read from."""

    architecture: Architecture
    matrices: Mapping[str, Matrix]
    tensors: Mapping[str, Array]
    kv_scales: Mapping[str, Array] = field(default_factory=dict)
    orders: Mapping[str, Array] = field(default_factory=dict)
    """For each reordered expert, by the name of its down projection: the original index of each intermediate unit."""
    dialect: str = "dense"
    """The mapper that read it."""
    quantization_config: Document = field(default_factory=dict)
    """As stored, whether or not it is true to the tensors."""
    has_data: bool = True
    kv_cache: str | None = None
    """The format that the producer chose for the KV cache, such as `fp8`. With no `kv_scales`, the scales are 1."""

    @property
    def config(self) -> Document:
        """config.json, less its quantization config. In a wrapped model, the language model's part of it."""
        return self.architecture.config

    @property
    def record(self) -> Document:
        return section(self.config, RECORD)

    @property
    def original_config(self) -> Document:
        """The config before any padding. The epsilon is worked back from the stored one, so that an edit shows."""
        family, recorded = self.architecture.family, section(self.record, "original")
        sized = (*family.size_keys.values(), *family.layer_config_keys)
        sizes = {key: recorded[key] for key in sized if key in recorded}
        original = {**self.config, **sizes, RECORD: {"quantized_as": self.record.get("quantized_as")}}
        hidden = whole_number(original["hidden_size"]) or self.architecture.sizes["hidden"]
        for key in family.epsilon_keys:
            if key in recorded and isinstance(stored := self.config.get(key), float):
                original[key] = float(f"{stored * self.architecture.sizes['hidden'] / hidden:.12g}")
        return original

    @property
    def weight_count(self) -> int:
        return sum(prod(matrix.shape) for matrix in self.matrices.values())

    def slots(self, *kinds: str) -> list[Slot]:
        """The places of the matrices of these kinds, or of all."""
        slots = self.architecture.matrices
        return [slots[name] for name in self.matrices if not kinds or slots[name].kind in kinds]

    def served_experts(self) -> list[Matrix]:
        """The routed experts' matrices, less those of MTP layers, which only speculative decoding loads."""
        return [self.matrices[slot.name] for slot in self.slots("experts") if not slot.is_mtp]

    def modules(self) -> dict[str, list[str]]:
        """The matrices of each module that a quantization config can name."""
        modules: dict[str, list[str]] = {}
        for slot in self.slots():
            modules.setdefault(slot.module, []).append(slot.name)
        return modules

    def with_matrices(self, changes: Mapping[str, Matrix]) -> Model:
        """This very model if nothing changes, so that a caller can tell."""
        if all(self.matrices[name] is matrix for name, matrix in changes.items()):
            return self
        return replace(self, matrices={**self.matrices, **changes})

    def mapped(self, function: Callable[[Matrix], Matrix], names: Iterable[str] | None = None) -> Model:
        chosen = self.matrices if names is None else names
        return self.with_matrices({name: function(self.matrices[name]) for name in chosen})

    def units(self, names: Iterable[str] | None = None) -> list[tuple[str, ...]]:
        """The matrices one by one, but stacked gate with up: they are mostly interleaved, and slow to read apart."""
        chosen = self.matrices if names is None else dict.fromkeys(names)
        fused_sets = self.architecture.fused_sets() if self.architecture.family.stacks_experts else ()
        pairs = {gate: (gate, up) for gate, up, *others in fused_sets if not others}
        pairs = {gate: pair for gate, pair in pairs.items() if gate in chosen and pair[1] in chosen}
        taken = {up for _, up in pairs.values()}
        return [pairs.get(name, (name,)) for name in chosen if name not in taken]

    def mapped_fused(self, function: Callable[[Matrix], Matrix], names: Iterable[str]) -> Model:
        """As `mapped`, for a function that treats each row alike and costs enough to be worth one pass over both."""
        changes: dict[str, Matrix] = {}
        for unit in self.units(names):
            matrices = [self.matrices[name] for name in unit]
            fusable = len(unit) == 2 and (self.has_data or not matrices[0].group_of_column) and can_fuse(*matrices)
            results = split(function(fuse(matrices[0], matrices[1]))) if fusable else map(function, matrices)
            changes.update(zip(unit, results, strict=True))
        return self.with_matrices(changes)
