"""The `nvfp4` layout: ModelOpt's stacked experts under the names of vLLM's parameters, with a scale for each expert."""

from functools import partial

from ckptfix.mappers.dialects import modelopt, plugin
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
from ckptfix.mappers.reader import Dialect, Reader
from ckptfix.models.architecture import ExpertGroup
from ckptfix.models.model import GateUp, Matrix, Model
from ckptfix.storage.arrays import Array
from ckptfix.storage.checkpoint import Checkpoint


def _read_projection(reader: Reader, projection: Projection) -> Experts:
    prefix = f"{projection.expert_group.name}.{projection.parameter}_"
    return modelopt.read_nvfp4_experts(reader, projection, f"{prefix}weight", prefix)


def _read_experts(reader: Reader, expert_group: ExpertGroup) -> dict[str, Matrix] | None:
    if not reader.architecture.family.stacks_experts:
        return None
    return read_fused(reader, expert_group, _read_projection, plugin.stored_order(reader.quantization_config))


def _write_experts(order: GateUp, model: Model, expert_group: ExpertGroup) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for projection in projections(model, expert_group):
        experts = fused_experts(model, projection, order)
        parts = present(
            weight=stacked([expert.codes.T for expert in experts]),
            weight_scale=stacked([expert.scales and expert.scales.T for expert in experts]),
            weight_scale_2=plugin.broadcast_scalars(model, projection, "global_scale"),
            input_scale=plugin.broadcast_scalars(model, projection, "input_scale"),
            bias=stacked([expert.bias for expert in experts]),
        )
        tensors |= prefixed(f"{expert_group.name}.{projection.parameter}_", parts)
    return tensors


def write(model: Model, order: GateUp, ranks: int) -> Checkpoint:
    """Plan a checkpoint in the `nvfp4` layout."""
    return plugin.write(model, "nvfp4", order, ranks, partial(_write_experts, order))


DIALECT = Dialect("nvfp4", plugin.read_matrix, _read_experts, plugin.declarations)
