"""Check a layer's routed experts against one another: none is a copy, and none was left dense among the rest."""

from collections.abc import Container, Iterator

import numpy as np

from ckptfix.findings import Finding, finding
from ckptfix.models.architecture import ExpertGroup
from ckptfix.models.model import Model
from ckptfix.validators.values import first_codes, stored_codes


def _copies(model: Model, expert_group: ExpertGroup, role: str) -> dict[int, int]:
    """For each expert whose codes repeat an earlier one's, that earlier one. The first bytes clear nearly all."""
    codes = [stored_codes(matrix.codes) for matrix in model.select(expert_group.matrices(role))]
    first_with: dict[bytes, int] = {}
    copies = {}
    for expert, own in enumerate(codes):
        head = first_codes(own)
        original = first_with.setdefault(head.tobytes(), expert)
        is_blank = (head == head.flat[0]).all()  # Blank matrices are reported as that.
        if original != expert and not is_blank and np.array_equal(own.read(), codes[original].read()):
            copies[expert] = original
    return copies


def check_copies(model: Model, expert_group: ExpertGroup, match_reference: Container[str] = ()) -> Iterator[Finding]:
    """Report whole experts that are repeated, and a projection in which half of the experts are."""
    if all(name in match_reference for name in expert_group.matrices()):
        return
    by_role = {role: _copies(model, expert_group, role) for role in expert_group.roles}
    for role, copies in by_role.items():
        for expert, original in copies.items():
            is_whole = all(others.get(expert) == original for others in by_role.values())
            if is_whole or len(copies) >= max(2, expert_group.count / 2):
                name = expert_group.matrix(expert, role)
                yield finding("experts-duplicated", (model.matrices[name].codes.origin, name))


def partly_dense_groups(model: Model) -> dict[ExpertGroup, list[str]]:
    """Return each layer's experts where only some are quantized, with the names of the dense matrices."""
    found = {}
    for expert_group in model.architecture.expert_groups:
        names = expert_group.matrices()
        dense = [name for name in names if model.matrices[name].is_dense]
        if 0 < len(dense) < len(names):
            found[expert_group] = dense
    return found


def count_experts(names: list[str]) -> int:
    """Count the experts that these matrices belong to."""
    return len({name.rpartition(".")[0] for name in names})


def check_unquantized(model: Model) -> Iterator[Finding]:
    """Report experts that are dense among quantized ones."""
    if names := [name for dense in partly_dense_groups(model).values() for name in dense]:
        total = sum(expert_group.count for expert_group in model.architecture.expert_groups)
        detail = f"{count_experts(names)} of the {total} experts are dense among quantized ones."
        yield finding("experts-unquantized", [model.matrices[name].codes.origin for name in names], detail)
