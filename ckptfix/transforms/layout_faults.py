"""Undo the known ways in which a producer scrambles sound weights: `convert --undo`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from ckptfix.findings import usage_error
from ckptfix.formats.schemes import Dense, Fp8, Integer
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Matrix, Model, can_fuse, fuse, split
from ckptfix.storage.arrays import elementwise

_MOST_PATTERNS = 8
_FUSED = ".gate_up_proj"


def _swap_nibbles(words: np.ndarray) -> np.ndarray:
    unsigned = words.view(f"u{words.itemsize}")
    low = unsigned.dtype.type(0x0F0F0F0F >> 8 * (4 - words.itemsize))
    return np.asarray((unsigned & low) << 4 | (unsigned >> 4) & low).view(words.dtype)


def _with_nibbles_swapped(model: Model, names: list[str]) -> Model:
    def swapped(matrix: Matrix) -> Matrix:
        return replace(matrix, codes=elementwise(matrix.codes, matrix.codes.dtype, _swap_nibbles))

    return model.mapped(swapped, names)


def _transposed(model: Model, names: list[str]) -> Model:
    """The groups of a quantized matrix would then run along its outputs, which no format has, so it becomes bf16."""

    def transposed(matrix: Matrix) -> Matrix:
        values = matrix.as_dense("BF16")
        return matrix.reformatted(Dense(values.dtype), values.T)

    return model.mapped(transposed, names)


def _gate_and_up(name: str) -> tuple[str, str]:
    prefix, _, role = name.rpartition(".")
    return (f"{prefix}.w1", f"{prefix}.w3") if role in ("w1", "w3") else (f"{prefix}.gate_proj", f"{prefix}.up_proj")


def _with_gate_and_up_swapped(model: Model, names: list[str]) -> Model:
    changes = {}
    for name in names:
        if name.endswith(_FUSED):
            changes[name] = fuse(*split(model.matrices[name], "up-first"), "gate-first")
        else:
            gate, up = _gate_and_up(name)
            changes[gate], changes[up] = model.matrices[up], model.matrices[gate]
    return model.with_matrices(changes)


def _with_halves_interleaved(model: Model, names: list[str]) -> Model:
    changes = {}
    for gate, up in dict.fromkeys(map(_gate_and_up, names)):
        changes[gate], changes[up] = split(fuse(model.matrices[gate], model.matrices[up], "gate-first"), "interleaved")
    return model.with_matrices(changes)


def _has_nibbles(model: Model, slot: Slot) -> bool:
    scheme = model.matrices[slot.name].format
    return scheme.bits == 4 if isinstance(scheme, Integer) else scheme.codes_per_word == 2


def _is_square(model: Model, slot: Slot) -> bool:
    return slot.shape[0] == slot.shape[1] and slot.kind != "embedding"


def _is_gate_or_up(model: Model, slot: Slot) -> bool:
    pair = [model.architecture.matrices.get(name) for name in _gate_and_up(slot.name)]
    return slot in pair and all(other and other.shape == slot.shape for other in pair)


def _holds_gate_or_up(model: Model, slot: Slot) -> bool:
    if not slot.name.endswith(_FUSED):
        return _is_gate_or_up(model, slot)
    scheme = model.matrices[slot.name].format
    rows_in_a_block = scheme.block_rows if isinstance(scheme, Fp8) else 1
    return slot.shape[0] % (2 * rows_in_a_block) == 0


def _shares_a_format_with_its_pair(model: Model, slot: Slot) -> bool:
    if not _is_gate_or_up(model, slot):
        return False
    gate, up = model.select(_gate_and_up(slot.name))
    is_alike = can_fuse(gate, up) if model.has_data else gate.format == up.format and not gate.group_of_column
    shares_scales_among_rows = isinstance(gate.format, Fp8) and gate.format.block_rows > 1
    return is_alike and gate.global_scale is up.global_scale and not shares_scales_among_rows


@dataclass(frozen=True)
class _Kind:
    can_have: Callable[[Model, Slot], bool]
    undo: Callable[[Model, list[str]], Model]
    step: str


KINDS = {
    "gate-up-swapped": _Kind(_holds_gate_or_up, _with_gate_and_up_swapped, "Exchanged gate and up"),
    "gate-up-misordered": _Kind(
        _shares_a_format_with_its_pair, _with_halves_interleaved, "Read gate and up as halves of an interleaved matrix"
    ),
    "nibbles-swapped": _Kind(_has_nibbles, _with_nibbles_swapped, "Swapped the nibbles of each byte"),
    "matrix-transposed": _Kind(_is_square, _transposed, "Transposed the weights"),
}
"""By the code of the finding that names each."""


@dataclass(frozen=True)
class LayoutFault:
    """One known fault, and the matrices that have it."""

    code: str
    scope: str = "*"
    """`experts`, `linears` (all the other matrices), or a shell pattern for the matrices' names."""

    @classmethod
    def parse(cls, text: str) -> "LayoutFault":
        code, _, scope = str(text).partition(":")
        if code not in KINDS:
            raise usage_error("--undo", f"--undo is {code[:40]!r}; it must be one of {', '.join(KINDS)}.")
        return cls(code, scope or "*")

    def __str__(self) -> str:
        return self.code if self.scope == "*" else f"{self.code}:{self.scope}"

    def _covers(self, model: Model, slot: Slot) -> bool:
        if self.scope in ("experts", "linears"):
            return (slot.expert is not None) == (self.scope == "experts")
        return fnmatchcase(slot.name, self.scope) or fnmatchcase(model.architecture.stored_name(slot.name), self.scope)

    def matrices(self, model: Model) -> list[str]:
        """The matrices in its scope that can have this fault."""
        return [
            slot.name for slot in model.slots() if self._covers(model, slot) and KINDS[self.code].can_have(model, slot)
        ]

    def undone(self, model: Model) -> Model:
        return KINDS[self.code].undo(model, self.matrices(model))


def whole_model_faults(model: Model) -> list[LayoutFault]:
    """List the layout faults that a producer would make in every layer, each set of matrices once."""
    distinct: dict[tuple[str, ...], LayoutFault] = {}
    for code in KINDS:
        scopes = ["*", "experts", "linears"]
        if code == "matrix-transposed":
            scopes = [*dict.fromkeys(f"*.{slot.role}" for slot in model.slots() if slot.layer), *scopes]
        for fault in (LayoutFault(code, scope) for scope in scopes):
            if names := fault.matrices(model):
                distinct.setdefault((code, *names), fault)
    return list(distinct.values())


def covering(model: Model, code: str, named: set[str], failed: set[str]) -> list[LayoutFault]:
    """Find a few scopes that hold all the `named` matrices and only failed ones. Return none if it takes more."""
    chosen: list[LayoutFault] = []
    left = [name for name in model.matrices if name in named]
    while left and len(chosen) < _MOST_PATTERNS:
        slot = model.architecture.matrices[left[0]]
        kind = "linears" if slot.expert is None else "experts"
        scopes = ("*", kind, f"*.{slot.role}", f"{slot.module}.*", f"{slot.module}.*.{slot.role}", slot.name)
        for scope in scopes:
            fault = LayoutFault(code, scope)
            names = set(fault.matrices(model))
            if slot.name in names and names <= failed:
                break
        else:
            return []
        chosen.append(fault)
        failed = failed - names
        left = [name for name in left if name not in names]
    return [] if left else chosen
