"""The `cutlass` layout: NVFP4 experts as [out, in] with up before gate, swizzled block scales, and alphas."""

from dataclasses import replace
from functools import cache

import numpy as np

from ckptfix.formats import layouts
from ckptfix.formats.schemes import Nvfp4
from ckptfix.mappers.dialects import plugin
from ckptfix.mappers.fused import Experts, Projection, fused_experts, prefixed, stacked
from ckptfix.mappers.reader import Reader
from ckptfix.models.architecture import ExpertGroup, Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array, Computed, Shape, elementwise, scalar
from ckptfix.storage.checkpoint import Checkpoint


def _take(reader: Reader, prefix: str, lead: Shape, rows: int, columns: int) -> tuple[Array, Array]:
    groups = reader.packed_length(f"{prefix}weight", columns, 16)
    codes = reader.take(f"{prefix}weight", (*lead, rows, columns // 2), ("U8",))
    if f"{prefix}input_scale" in reader:
        reader.scalars(f"{prefix}alpha", lead)  # It follows from the two scales, and is written anew.
    return codes, reader.take(f"{prefix}weight_scale", (*lead, *layouts.swizzled_shape(rows, groups)), ("F8_E4M3",))


def _unswizzled(codes: Array, tiles: Array) -> Matrix:
    scales = Computed(tiles.dtype, tiles.shape, layouts.unswizzle, tiles)
    rows, groups = codes.shape[0], codes.shape[1] // 8
    return Matrix(Nvfp4(), codes, Computed(tiles.dtype, (rows, groups), lambda whole: whole[:rows, :groups], scales))


def _read_projection(reader: Reader, projection: Projection) -> Experts:
    prefix = projection.vllm_prefix()
    count = projection.count
    codes, tiles = _take(reader, prefix, (count,), projection.rows, projection.columns)
    biases = reader.take(f"{prefix}bias", (count, projection.rows))
    return Experts(
        [replace(_unswizzled(codes[e], tiles[e]), bias=biases[e]) for e in range(count)],
        reader.scalars(f"{prefix}weight_scale_2", *projection.scalar_shapes),
        reader.optional_scalars(f"{prefix}input_scale", *projection.scalar_shapes),
    )


def _read_expert(reader: Reader, slot: Slot) -> Matrix:
    matrix = _unswizzled(*_take(reader, f"{slot.name}.", (), *slot.shape))
    global_scale = reader.scalars(f"{slot.name}.weight_scale_2")
    return replace(matrix, global_scale=global_scale, input_scale=reader.optional_scalars(f"{slot.name}.input_scale"))


def _swizzled(matrix: Matrix) -> Array:
    assert matrix.scales is not None
    return Computed(matrix.scales.dtype, layouts.swizzled_shape(*matrix.scales.shape), layouts.swizzle, matrix.scales)


def _alphas(model: Model, expert_group: ExpertGroup, *roles: str) -> list[Array]:
    """The kernel quantizes a layer's activations by its largest input scale, and each expert's alpha undoes that."""
    inputs = [scale for name in expert_group.matrices(*roles) if (scale := model.matrices[name].input_scale)]
    if not inputs:
        return []
    largest = cache(lambda: np.float32(max(map(scalar, inputs))))
    weights = [model.matrices[name].global_scale for name in expert_group.matrices(roles[0])]
    return [elementwise(scale, "F32", lambda value: value * largest()) for scale in weights if scale]


def _write_separate_experts(model: Model, expert_group: ExpertGroup) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for role in expert_group.roles:
        alphas = _alphas(model, expert_group, role)
        for expert, name in enumerate(expert_group.matrices(role)):
            matrix = model.matrices[name]
            tensors |= prefixed(
                f"{name}.",
                weight=matrix.codes,
                weight_scale=_swizzled(matrix),
                weight_scale_2=matrix.global_scale,
                input_scale=matrix.input_scale,
                alpha=alphas[expert] if alphas else None,
            )
    return tensors


def _write_stacked_experts(model: Model, expert_group: ExpertGroup) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for projection, experts in fused_experts(model, expert_group, "up-first"):
        alphas = _alphas(model, expert_group, *projection.roles)
        tensors |= prefixed(
            projection.vllm_prefix(),
            weight=stacked([expert.codes for expert in experts]),
            weight_scale=stacked([_swizzled(expert) for expert in experts]),
            weight_scale_2=plugin.broadcast_scalars(model, projection, "global_scale"),
            input_scale=plugin.broadcast_scalars(model, projection, "input_scale"),
            alpha=stacked(alphas) if alphas else None,
            bias=stacked([expert.bias for expert in experts]),
        )
    return tensors


def write(model: Model, ranks: int) -> Checkpoint:
    """Plan a checkpoint in the `cutlass` layout."""
    write_experts = _write_stacked_experts if model.architecture.family.stacks_experts else _write_separate_experts
    return plugin.write(model, "cutlass", "up-first", ranks, write_experts)


DIALECT = plugin.dialect("cutlass", _read_projection, _read_expert)
