"""What a checkpoint's headers say of its model, and the stacks of like layers that their names show."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from ckptfix.storage.arrays import Shape

_LAYER = re.compile(r"(.*?(?:^|\.)(?:layers?|blocks?|h))\.(\d{1,6})\.(?=[^.]+\.)")
_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,6})\.([^.]+)")


@dataclass
class Outline:
    """Every matrix and other tensor with its logical shape, whatever format it is stored in."""

    matrices: dict[str, Shape] = field(default_factory=dict)
    """[out, in], by the module's name."""
    biased: set[str] = field(default_factory=set)
    tensors: dict[str, Shape] = field(default_factory=dict)

    def shapes(self) -> dict[str, Shape]:
        """Return each shape under the name that its tensor has in a dense checkpoint."""
        weights = {f"{name}.weight": shape for name, shape in self.matrices.items()}
        return weights | {f"{name}.bias": self.matrices[name][:1] for name in sorted(self.biased)} | self.tensors


def stacks_of(names: Iterable[str]) -> dict[str, set[int]]:
    """Return the indices in each stack of layers. A list of bare convolutions or linears is no such stack."""
    stacks: dict[str, set[int]] = {}
    for name in names:
        if match := _LAYER.match(name):
            stacks.setdefault(match[1], set()).add(int(match[2]))
    return stacks


def place_in(stacks: Iterable[str], name: str) -> tuple[str, int, str] | None:
    """Split a name into its stack, its layer's index and the rest. Return None outside the stacks."""
    for stack in stacks:
        if name.startswith(f"{stack}."):
            index, _, rest = name[len(stack) + 1 :].partition(".")
            if index.isascii() and index.isdigit() and len(index) <= 6:
                return stack, int(index), rest
    return None


def expert_of(matrix: str) -> tuple[str, int, str] | None:
    """Split the name of an expert's matrix into its group, its index and its role."""
    match = _EXPERT.fullmatch(matrix)
    return (match[1], int(match[2]), match[3]) if match else None
