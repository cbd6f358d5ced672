"""Producers name and stack one model's tensors in many ways. This keeps a checkpoint's own way, to write it back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ckptfix.storage.arrays import Array, Shape

_CODES_IN_A_WORD = (1, 2, 4, 8)
_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,6})\.([^.]+)")


def expert_of(matrix: str) -> tuple[str, int, str] | None:
    """Split the name of an expert's matrix into its group, its index and its role."""
    match = _EXPERT.fullmatch(matrix)
    return (match[1], int(match[2]), match[3]) if match else None


def roles_in(projection: str) -> tuple[str, ...]:
    """Return the matrices of an expert that a stack of this name holds."""
    return ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)


def is_by_rows(gate_up: Shape, down: Shape) -> bool | None:
    """Tell from the shapes of two stacks, packed or not, whether an expert is [out, in]. None if they disagree."""
    for by_rows, axes in ((True, slice(1, None)), (False, slice(None, 0, -1))):
        (twice_inner, hidden_words), (hidden, inner_words) = gate_up[axes], down[axes]
        if any((twice_inner, hidden) == (2 * inner_words * codes, hidden_words * codes) for codes in _CODES_IN_A_WORD):
            return by_rows
    return None


@dataclass(frozen=True, kw_only=True)
class Stack:
    """One projection of a layer's experts, where a single tensor holds it for all of them."""

    group: str
    projection: str
    """Such as `down_proj`, or `gate_up_proj` for the gates followed by the ups."""
    count: int
    by_rows: bool
    """Whether each expert is [out, in]."""
    names: Mapping[str, str] = field(default_factory=dict)
    """For each part that was read, such as `weight_scale`, the name of its tensor."""
    tensors: Mapping[str, Array] = field(default_factory=dict)
    """For each part, that tensor."""
    pieces: Mapping[str, Array] = field(default_factory=dict)
    """What the tensors were cut into, by the names that separate experts have."""

    @property
    def roles(self) -> tuple[str, ...]:
        return roles_in(self.projection)

    def piece_names(self, part: str) -> list[list[str]]:
        """For each expert, the name of this part in each role."""
        return [[f"{self.group}.{expert}.{role}.{part}" for role in self.roles] for expert in range(self.count)]


@dataclass(frozen=True)
class Spelling:
    """From the model's names to the checkpoint's."""

    names: Mapping[str, str] = field(default_factory=dict)
    """For a tensor, or for the module that it is under. The longest that fits decides."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """For an expert's matrices, such as `w1` for `gate_proj`."""
    stacks: tuple[Stack, ...] = ()

    def stored_name(self, name: str) -> str:
        prefix = name
        while self.names and prefix and prefix not in self.names:
            prefix = prefix.rpartition(".")[0]
        stored = self.names.get(prefix, prefix) + name[len(prefix) :]
        if self.roles and (expert := _EXPERT.match(stored)):
            return stored[: expert.start(3)] + self.roles.get(expert[3], expert[3]) + stored[expert.end(3) :]
        return stored
