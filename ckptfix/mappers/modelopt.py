"""ModelOpt's export: its stacked experts, which are [E, in, out], and the whole checkpoint."""

from collections.abc import Container
from dataclasses import replace

from ckptfix.findings import Finding, finding
from ckptfix.formats.schemes import FP8_BY_BLOCK, Format, Fp8, Integer, Mxfp4, Mxfp8, Nvfp4
from ckptfix.mappers import dense, modelopt_config
from ckptfix.mappers.dialect import Dialect
from ckptfix.mappers.fp8_scales import grid_of, with_scales
from ckptfix.mappers.fused import (
    Experts,
    Projection,
    expert_scalars,
    fused_experts,
    prefixed,
    present,
    projections,
    read_fused,
    stacked,
)
from ckptfix.mappers.modelopt_linear import GROUP_SIZES, is_mxfp4, matrix_shape, read_matrix, write_matrix
from ckptfix.mappers.reader import Reader
from ckptfix.mappers.writing import assemble
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.models.slots import ExpertGroup
from ckptfix.storage.arrays import Array
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document


def read_nvfp4_experts(reader: Reader, projection: Projection, weight: str, prefix: str) -> Experts:
    """Read one projection of stacked NVFP4 experts. `prefix` starts the names of its scales and its bias."""
    count, rows, columns = projection.count, projection.rows, projection.columns
    codes = reader.take(weight, (count, reader.packed_length(weight, columns, 2), rows), ("U8",))
    size = reader.group_size(f"{prefix}weight_scale", -2, columns, GROUP_SIZES)
    scales = reader.e4m3_scales(f"{prefix}weight_scale", (count, columns // size, rows))
    biases = reader.take(f"{prefix}bias", (count, rows))
    return Experts(
        [Matrix(Nvfp4(size), codes[e].T, scales[e].T, bias=biases[e]) for e in range(count)],
        reader.scalars(f"{prefix}weight_scale_2", *projection.scalar_shapes),
        reader.optional_scalars(f"{prefix}input_scale", *projection.scalar_shapes),
    )


def _read_along_outputs(reader: Reader, projection: Projection) -> Experts:
    """MXFP4, MXFP8 and W4A8 experts have their groups along `out`, which no engine takes, so they are read decoded."""
    name, count, rows, columns = projection.name, projection.count, projection.rows, projection.columns
    scale, is_fp4 = f"{name}_weight_scale", reader.peek(name).dtype == "U8"
    scheme: Format = Mxfp8() if not is_fp4 else Mxfp4() if is_mxfp4(reader, scale) else Nvfp4(32)
    groups = reader.packed_length(name, rows, scheme.group_size)
    codes = reader.take(name, (count, columns, rows // scheme.codes_per_word), ("U8", "F8_E4M3"))
    global_scale = input_scale = None
    if isinstance(scheme, Nvfp4):
        scales, global_scale = reader.e4m3_scales(scale, (count, columns, groups)), reader.scalars(f"{scale}_2")
        input_scale = reader.optional_scalars(f"{name}_input_scale", *projection.scalar_shapes)
    else:
        scales = reader.e8m0_scales(scale, (count, columns, groups))
    biases, matrices = dense.read_biases(reader, projection), []
    for expert in range(count):
        transposed = Matrix(scheme, codes[expert], scales[expert], global_scale=global_scale)
        matrix = Matrix.dense(transposed.decoded("F32" if global_scale else "BF16").T, biases[expert])
        matrices.append(replace(matrix, earlier_formats=(scheme.name,), decoded_from=scheme))
    return Experts(matrices, input_scale=input_scale)


def _read_fp8_experts(reader: Reader, projection: Projection) -> Experts:
    name, count, rows = projection.name, projection.count, projection.rows
    scale = f"{name}_weight_scale"
    values = reader.take(name, (count, projection.columns, rows), ("F8_E4M3",))
    biases = dense.read_biases(reader, projection)
    if len(reader.peek(scale).shape) == 5:
        # The scales have the shape of the grid [out, in], and lie in the order of the grid [in, out].
        across, down = grid_of(FP8_BY_BLOCK, rows, projection.columns)
        grids = reader.take(scale, (count, across, 1, down, 1)).reshaped((count, down, across))
        blocks = [with_scales(FP8_BY_BLOCK, values[expert].T, grids[expert].T) for expert in range(count)]
        return Experts([replace(matrix, bias=biases[expert]) for expert, matrix in enumerate(blocks)])
    return Experts(
        [Matrix(Fp8(), values[expert].T, bias=biases[expert]) for expert in range(count)],
        reader.scalars(scale, *projection.scalar_shapes),
        reader.optional_scalars(f"{name}_input_scale", *projection.scalar_shapes),
    )


def _read_projection(reader: Reader, projection: Projection) -> Experts:
    name, codes = projection.name, reader.peek(projection.name)
    if codes.dtype not in ("U8", "F8_E4M3"):
        return dense.read_projection(reader, projection)
    if codes.dtype == "F8_E4M3":
        has_exponents = reader.peek(f"{name}_weight_scale").dtype in ("U8", "F8_E8M0")
        return (_read_along_outputs if has_exponents else _read_fp8_experts)(reader, projection)
    if codes.shape[1:] == (projection.columns, projection.rows // 2):
        return _read_along_outputs(reader, projection)
    return read_nvfp4_experts(reader, projection, name, f"{name}_")


def _read_experts(reader: Reader, expert_group: ExpertGroup) -> dict[str, Matrix] | None:
    if reader.architecture.family.stacks_experts and not dense.is_split(reader, expert_group):
        return read_fused(reader, expert_group, _read_projection)
    return dense.read_experts(reader, expert_group)


def _one_scalar_if_alike(model: Model, projection: Projection, part: str) -> Array | None:
    scalars = [expert[0] for expert in expert_scalars(model, projection, part)]
    first = scalars[0]
    if first is None or all(other is first or (model.has_data and other.read() == first.read()) for other in scalars):
        return first
    return stacked(scalars)


def _write_experts(model: Model, expert_group: ExpertGroup) -> dict[str, Array]:
    tensors = {}
    for projection in projections(model, expert_group):
        experts = fused_experts(model, projection)
        parts = present(
            bias=stacked([expert.bias for expert in experts]),
            weight_scale=_one_scalar_if_alike(model, projection, "global_scale"),
            input_scale=_one_scalar_if_alike(model, projection, "input_scale"),
        )
        if isinstance(experts[0].format, Nvfp4):
            parts["weight_scale_2"] = parts["weight_scale"]
            parts["weight_scale"] = stacked([expert.scales and expert.scales.T for expert in experts])
        tensors[projection.name] = stacked([expert.codes.T for expert in experts])
        tensors |= prefixed(f"{projection.name}_", parts)
    return tensors


def _per_expert_scales(tensors: dict[str, Array]) -> list[Finding]:
    names = [name for name, array in tensors.items() if name.endswith("_proj_weight_scale_2") and array.shape]
    return [finding("scale-per-expert", names)] if names else []


def write(model: Model) -> Checkpoint:
    """Plan a checkpoint in ModelOpt's layout, with both of its configs."""
    config, side_file = modelopt_config.write_configs(model)
    checkpoint = assemble(
        model, config, write_matrix, _write_experts if model.architecture.family.stacks_experts else None
    )
    checkpoint.documents[modelopt_config.SIDE_FILE] = side_file
    checkpoint.findings += _per_expert_scales(checkpoint.tensors)
    return checkpoint


def _write_unless_integer(name: str, matrix: Matrix) -> dict[str, Array] | None:
    return None if isinstance(matrix.format, Integer) else write_matrix(name, matrix)


def _relabel(model: Model, faults: Container[str]) -> dict[str, Document]:
    return dict(zip((CONFIG, modelopt_config.SIDE_FILE), modelopt_config.write_configs(model), strict=True))


DIALECT = Dialect(
    "modelopt", read_matrix, _read_experts, modelopt_config.declarations, matrix_shape, _write_unless_integer, _relabel
)
