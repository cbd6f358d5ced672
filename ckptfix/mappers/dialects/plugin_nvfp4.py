"""The `nvfp4` layout: ModelOpt's stacked experts under the names of vLLM's parameters, with a scale for each expert."""

from functools import partial

from ckptfix.mappers.dialects import modelopt, plugin
from ckptfix.mappers.fused import Experts, Projection, fused_experts, prefixed, stacked
from ckptfix.mappers.reader import Reader
from ckptfix.models.architecture import ExpertGroup
from ckptfix.models.model import GateUp, Model
from ckptfix.storage.arrays import Array
from ckptfix.storage.checkpoint import Checkpoint


def _read_projection(reader: Reader, projection: Projection) -> Experts:
    prefix = projection.vllm_prefix()
    return modelopt.read_nvfp4_experts(reader, projection, f"{prefix}weight", prefix)


def _write_experts(order: GateUp, model: Model, expert_group: ExpertGroup) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for projection, experts in fused_experts(model, expert_group, order):
        tensors |= prefixed(
            projection.vllm_prefix(),
            weight=stacked([expert.codes.T for expert in experts]),
            weight_scale=modelopt.stacked_scales(experts),
            weight_scale_2=plugin.broadcast_scalars(model, projection, "global_scale"),
            input_scale=plugin.broadcast_scalars(model, projection, "input_scale"),
            bias=stacked([expert.bias for expert in experts]),
        )
    return tensors


def write(model: Model, order: GateUp, ranks: int) -> Checkpoint:
    """Plan a checkpoint in the `nvfp4` layout."""
    return plugin.write(model, "nvfp4", order, ranks, partial(_write_experts, order))


DIALECT = plugin.dialect("nvfp4", _read_projection)
