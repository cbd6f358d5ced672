"""The `marlin` layout: NVFP4 or int4 experts in the tiles, scale order and bias order that the kernel reads."""

from dataclasses import replace

from ckptfix.formats import layouts
from ckptfix.formats.schemes import Integer, Nvfp4
from ckptfix.mappers.dialects import plugin
from ckptfix.mappers.dialects.humming import as_bytes, as_words
from ckptfix.mappers.fused import Experts, Projection, fused_experts, prefixed, stacked
from ckptfix.mappers.reader import Reader
from ckptfix.models.architecture import ExpertGroup, Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array, Computed, Shape, elementwise
from ckptfix.storage.checkpoint import Checkpoint


def _take_tiles(reader: Reader, prefix: str, lead: Shape, rows: int, columns: int) -> tuple[Array, Array]:
    weight = f"{prefix}weight"
    scale = f"{prefix}weight_scale"
    reader.packed_length(weight, rows, 64)
    tiles = reader.take(weight, (*lead, reader.packed_length(weight, columns, 16), 2 * rows), ("I32",))
    is_fp4 = reader.peek(scale).dtype == "F8_E4M3"
    size = reader.group_size(scale, -2, columns, (16,) if is_fp4 else (32, 64, 128))
    return tiles, reader.take(scale, (*lead, columns // size, rows), ("F8_E4M3", "BF16"))


def _untiled(tiles: Array, scales: Array) -> Matrix:
    groups, rows = scales.shape
    columns = 16 * tiles.shape[0]
    codes = Computed("U8", (rows, columns // 2), layouts.from_marlin_tiles, tiles)
    plain_scales = Computed(scales.dtype, (rows, groups), layouts.from_marlin_scales, scales)
    if scales.dtype == "F8_E4M3":
        return Matrix(Nvfp4(), codes, plain_scales)
    return Matrix(Integer(4, columns // groups), as_words(codes), plain_scales)


def _take_global_scale(reader: Reader, prefix: str, scales: Array, *shapes: Shape) -> Array | None:
    if scales.dtype != "F8_E4M3":
        return None
    processed = reader.scalars(f"{prefix}weight_scale_2", *shapes)
    return elementwise(processed, "F32", lambda values: values / layouts.MARLIN_GLOBAL_FACTOR)


def _read_projection(reader: Reader, projection: Projection) -> Experts:
    prefix = projection.vllm_prefix()
    count = projection.count
    rows = projection.rows
    tiles, scales = _take_tiles(reader, prefix, (count,), rows, projection.columns)
    biases = reader.take(f"{prefix}bias", (count, rows), ("BF16",))
    plain_biases = [Computed("BF16", (rows,), layouts.from_marlin_bias, biases[e]) for e in range(count)]
    return Experts(
        [replace(_untiled(tiles[e], scales[e]), bias=plain_biases[e]) for e in range(count)],
        _take_global_scale(reader, prefix, scales, (count,)),
        reader.optional_scalars(f"{prefix}input_scale", *projection.scalar_shapes),
    )


def _read_expert(reader: Reader, slot: Slot) -> Matrix:
    prefix = f"{slot.name}."
    tiles, scales = _take_tiles(reader, prefix, (), *slot.shape)
    global_scale = _take_global_scale(reader, prefix, scales)
    input_scale = reader.optional_scalars(f"{prefix}input_scale")
    return replace(_untiled(tiles, scales), global_scale=global_scale, input_scale=input_scale)


def _tiled(matrix: Matrix) -> dict[str, Array]:
    rows, columns = matrix.shape
    parts: dict[str, Array] = {}
    parts["weight"] = Computed("I32", (columns // 16, 2 * rows), layouts.to_marlin_tiles, as_bytes(matrix.codes))
    if scales := matrix.scales:
        parts["weight_scale"] = Computed(scales.dtype, scales.shape[::-1], layouts.to_marlin_scales, scales)
    if scale := matrix.global_scale:
        scale = scale[0] if scale.shape else scale  # Gate and up have the same one by now.
        parts["weight_scale_2"] = elementwise(scale, "F32", lambda value: value * layouts.MARLIN_GLOBAL_FACTOR)
    if bias := matrix.bias:
        parts["bias"] = Computed(bias.dtype, bias.shape, layouts.to_marlin_bias, bias)
    return parts


def _write_experts(model: Model, expert_group: ExpertGroup) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    if not model.architecture.family.stacks_experts:
        for name in expert_group.matrices():
            matrix = model.matrices[name]
            tensors |= prefixed(f"{name}.", **_tiled(matrix), input_scale=matrix.input_scale)
        return tensors
    for projection, experts in fused_experts(model, expert_group):
        tiled = [_tiled(expert) for expert in experts]
        parts = {suffix: stacked([expert[suffix] for expert in tiled]) for suffix in tiled[0]}
        input_scale = plugin.broadcast_scalars(model, projection, "input_scale")
        tensors |= prefixed(projection.vllm_prefix(), **parts, input_scale=input_scale)
    return tensors


def write(model: Model, ranks: int) -> Checkpoint:
    """Plan a checkpoint in the `marlin` layout. NVFP4 block scales must have been through `for_marlin`."""
    return plugin.write(model, "marlin", "interleaved", ranks, _write_experts)


DIALECT = plugin.dialect("marlin", _read_projection, _read_expert)
