"""Unquantized weights, as transformers saves them. Stacked experts are [E, in, out]."""

from ckptfix.findings import finding
from ckptfix.formats.floats import DENSE_WEIGHTS
from ckptfix.mappers.fused import Experts, Projection, fused_experts, prefixed, read_fused, stacked
from ckptfix.mappers.reader import Dialect, Reader
from ckptfix.models.architecture import ExpertGroup, Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array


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
        for expert, name in enumerate(expert_group.matrices(role)):
            matrices[name] = Matrix.dense(weights[expert])
    return matrices


def read_experts(reader: Reader, expert_group: ExpertGroup) -> dict[str, Matrix] | None:
    """Read a layer's dense experts where one tensor holds them all; otherwise return None."""
    family = reader.architecture.family
    if not family.is_gated:
        return _read_stacked_ungated(reader, expert_group) if f"{expert_group.name}.up_proj" in reader else None
    if family.stacks_experts and not is_split(reader, expert_group):
        return read_fused(reader, expert_group, read_projection)
    return None


def write_matrix(name: str, matrix: Matrix) -> dict[str, Array]:
    """Return the tensors of one dense linear layer."""
    return prefixed(f"{name}.", weight=matrix.codes, bias=matrix.bias)


def write_experts(model: Model, expert_group: ExpertGroup) -> dict[str, Array]:
    """Return the tensors of a layer's dense experts, for a family that stacks them."""
    tensors = {}
    for projection, experts in fused_experts(model, expert_group):
        tensors[projection.name] = stacked([expert.codes.T for expert in experts])
        tensors[f"{projection.name}_bias"] = stacked([expert.bias for expert in experts])
    return tensors


DIALECT = Dialect("dense", read_matrix, read_experts, lambda checkpoint: [], relabel=lambda model, faults: {})
