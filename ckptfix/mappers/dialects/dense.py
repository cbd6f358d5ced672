"""Unquantized weights, as transformers saves them. Stacked experts are [E, in, out]."""

from ckptfix.findings import finding
from ckptfix.formats.floats import DENSE_WEIGHTS
from ckptfix.mappers.fused import (
    Experts,
    Projection,
    fused_experts,
    prefixed,
    present,
    projections,
    read_fused,
    stacked,
)
from ckptfix.mappers.labels import Declaration
from ckptfix.mappers.reader import Dialect, Reader
from ckptfix.models.architecture import ExpertGroup, Slot
from ckptfix.models.model import Matrix, Model, fuse, split
from ckptfix.storage.arrays import Array, stack
from ckptfix.storage.checkpoint import Checkpoint


def read_matrix(reader: Reader, slot: Slot) -> Matrix:
    """Read one dense linear layer."""
    return Matrix.dense(reader.take(f"{slot.name}.weight", slot.shape, DENSE_WEIGHTS), reader.bias(slot))


def is_left_dense(reader: Reader, slot: Slot, codes_suffix: str) -> bool:
    """Whether a dialect with its own name for the codes has left this matrix dense."""
    usually_dense = slot.kind in ("router", "embedding", "lm_head") or slot.is_mtp
    return f"{slot.name}.{codes_suffix}" not in reader and (usually_dense or f"{slot.name}.weight" in reader)


def read_biases(reader: Reader, projection: Projection) -> Array:
    """Read the biases of stacked experts, as [E, out]."""
    return reader.take(f"{projection.name}_bias", (projection.count, projection.rows))


def read_projection(reader: Reader, projection: Projection) -> Experts:
    """Read one projection of dense stacked experts."""
    weights = reader.take(projection.name, (projection.count, projection.columns, projection.rows), DENSE_WEIGHTS)
    biases = read_biases(reader, projection)
    return Experts([Matrix.dense(weights[expert].T, biases[expert]) for expert in range(projection.count)])


def is_split(reader: Reader, expert_group: ExpertGroup) -> bool:
    """Whether the experts are stored as a gate, an up and a down matrix for each expert."""
    suffixes = ("bias", "weight", "qweight", "weight_packed")
    return any(f"{name}.{suffix}" in reader for name in expert_group.matrices("down_proj") for suffix in suffixes)


def _read_stacked_ungated(reader: Reader, expert_group: ExpertGroup) -> dict[str, Matrix]:
    """Read ungated experts as transformers holds them in memory, which vLLM's loader does not know."""
    matrices: dict[str, Matrix] = {}
    for role in expert_group.roles:
        shape = reader.architecture.matrices[expert_group.matrix(0, role)].shape
        weights = reader.take(f"{expert_group.name}.{role}", (expert_group.count, *shape))
        reader.findings.append(finding("tensor-misnamed", weights.origin))
        matrices |= {
            expert_group.matrix(expert, role): Matrix.dense(weights[expert]) for expert in range(expert_group.count)
        }
    return matrices


def _read_halves(reader: Reader, expert_group: ExpertGroup) -> dict[str, Matrix]:
    """Read gated experts as transformers holds most in memory: gate before up, and no biases."""
    inner, hidden = reader.architecture.matrices[expert_group.matrix(0, "up_proj")].shape
    by_rows = expert_group.halves == "rows"

    def take(projection: str, rows: int, columns: int) -> list[Matrix]:
        shape = (expert_group.count, *((rows, columns) if by_rows else (columns, rows)))
        weights = reader.take(f"{expert_group.name}.{projection}", shape, DENSE_WEIGHTS)
        return [Matrix.dense(weights[expert] if by_rows else weights[expert].T) for expert in range(expert_group.count)]

    experts = zip(take("gate_up_proj", 2 * inner, hidden), take("down_proj", hidden, inner), strict=True)
    matrices = [matrix for fused, down in experts for matrix in (*split(fused, reader.gate_up or "gate-first"), down)]
    return dict(zip(expert_group.matrices(), matrices, strict=True))


def write_halves(model: Model, expert_group: ExpertGroup) -> dict[str, Array]:
    """Return the two tensors of dense experts that were stored with gate and up as halves."""
    gates, ups, downs = ([model.matrices[name] for name in expert_group.matrices(role)] for role in expert_group.roles)
    projections = {
        "gate_up_proj": [fuse(*pair, "gate-first") for pair in zip(gates, ups, strict=True)],
        "down_proj": downs,
    }
    return {
        f"{expert_group.name}.{name}": stack([m.codes if expert_group.halves == "rows" else m.codes.T for m in experts])
        for name, experts in projections.items()
    }


def read_experts(reader: Reader, expert_group: ExpertGroup) -> dict[str, Matrix] | None:
    """Read a layer's dense experts where one tensor holds them all; otherwise return None."""
    family = reader.architecture.family
    if expert_group.halves:
        return _read_halves(reader, expert_group)
    if not family.is_gated:
        return _read_stacked_ungated(reader, expert_group) if f"{expert_group.name}.up_proj" in reader else None
    if family.stacks_experts and not is_split(reader, expert_group):
        return read_fused(reader, expert_group, read_projection)
    return None


def write_matrix(name: str, matrix: Matrix) -> dict[str, Array]:
    """Return the tensors of one dense linear layer."""
    return prefixed(f"{name}.", present(weight=matrix.codes, bias=matrix.bias))


def write_experts(model: Model, expert_group: ExpertGroup) -> dict[str, Array]:
    """Return the tensors of a layer's dense experts, for a family that stacks them."""
    tensors = {}
    for projection in projections(model, expert_group):
        experts = fused_experts(model, projection)
        tensors[projection.name] = stacked([expert.codes.T for expert in experts])
        tensors[f"{projection.name}_bias"] = stacked([expert.bias for expert in experts])
    return tensors


def _declarations(checkpoint: Checkpoint) -> list[Declaration]:
    return []


DIALECT = Dialect("dense", read_matrix, read_experts, _declarations, relabel=lambda model, faults: {})
