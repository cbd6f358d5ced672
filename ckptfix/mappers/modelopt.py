"""ModelOpt's export: NVFP4, FP8 and MXFP4. Linears are [out, in]; stacked experts are [E, in, out]."""

from dataclasses import replace

from ckptfix.findings import Finding, finding
from ckptfix.formats.schemes import Fp8, Mxfp4, Nvfp4
from ckptfix.mappers import dense, modelopt_config
from ckptfix.mappers.dialect import Dialect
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
from ckptfix.mappers.reader import Reader
from ckptfix.mappers.writing import assemble
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.models.slots import ExpertGroup, Slot
from ckptfix.storage.arrays import Array
from ckptfix.storage.checkpoint import Checkpoint

_GROUP_SIZES = (16, 32)


def _is_mxfp4(reader: Reader, scale_name: str) -> bool:
    return f"{scale_name}_2" not in reader and reader.peek(scale_name).dtype != "F8_E4M3"


def read_matrix(reader: Reader, slot: Slot) -> Matrix:
    """Read one linear layer, in whichever format its tensors show."""
    weight, scale, (rows, columns) = f"{slot.name}.weight", f"{slot.name}.weight_scale", slot.shape
    dtype = reader.peek(weight).dtype
    if dtype not in ("U8", "F8_E4M3"):
        return dense.read_matrix(reader, slot)
    input_scale, bias = reader.optional_scalars(f"{slot.name}.input_scale"), reader.bias(slot)
    if dtype == "F8_E4M3":
        values = reader.take(weight, slot.shape, (dtype,))
        return Matrix(Fp8(), values, global_scale=reader.scalars(scale), input_scale=input_scale, bias=bias)
    codes = reader.take(weight, (rows, reader.packed_length(weight, columns, 2)), (dtype,))
    if _is_mxfp4(reader, scale):
        groups = reader.packed_length(scale, columns, Mxfp4.group_size)
        return Matrix(Mxfp4(), codes, reader.e8m0_scales(scale, (rows, groups)), bias=bias)
    size = reader.group_size(scale, -1, columns, _GROUP_SIZES)
    scales = reader.e4m3_scales(scale, (rows, columns // size))
    return Matrix(
        Nvfp4(size), codes, scales, global_scale=reader.scalars(f"{scale}_2"), input_scale=input_scale, bias=bias
    )


def read_nvfp4_experts(reader: Reader, projection: Projection, weight: str, prefix: str) -> Experts:
    """Read one projection of stacked NVFP4 experts. `prefix` starts the names of its scales and its bias."""
    count, rows, columns = projection.count, projection.rows, projection.columns
    codes = reader.take(weight, (count, reader.packed_length(weight, columns, 2), rows), ("U8",))
    size = reader.group_size(f"{prefix}weight_scale", -2, columns, _GROUP_SIZES)
    scales = reader.e4m3_scales(f"{prefix}weight_scale", (count, columns // size, rows))
    biases = reader.take(f"{prefix}bias", (count, rows))
    return Experts(
        [Matrix(Nvfp4(size), codes[e].T, scales[e].T, bias=biases[e]) for e in range(count)],
        reader.scalars(f"{prefix}weight_scale_2", *projection.scalar_shapes),
        reader.optional_scalars(f"{prefix}input_scale", *projection.scalar_shapes),
    )


def _read_mxfp4_experts(reader: Reader, projection: Projection) -> Experts:
    """These are packed and scaled along `out`, which no engine takes, so they are read as the bf16 that they equal."""
    name, count, rows, columns = projection.name, projection.count, projection.rows, projection.columns
    codes = reader.take(name, (count, columns, reader.packed_length(name, rows, Mxfp4.group_size) * 16), ("U8",))
    scales = reader.e8m0_scales(f"{name}_weight_scale", (count, columns, rows // Mxfp4.group_size))
    biases = dense.read_biases(reader, projection)
    values = [Matrix(Mxfp4(), codes[e], scales[e]).decoded("BF16").T for e in range(count)]
    matrices = [Matrix.dense(values[e], biases[e]) for e in range(count)]
    return Experts([replace(matrix, earlier_formats=("mxfp4",), decoded_from=Mxfp4()) for matrix in matrices])


def _read_projection(reader: Reader, projection: Projection) -> Experts:
    name, count, dtype = projection.name, projection.count, reader.peek(projection.name).dtype
    if dtype == "U8" and _is_mxfp4(reader, f"{name}_weight_scale"):
        return _read_mxfp4_experts(reader, projection)
    if dtype == "U8":
        return read_nvfp4_experts(reader, projection, name, f"{name}_")
    if dtype != "F8_E4M3":
        return dense.read_projection(reader, projection)
    values = reader.take(name, (count, projection.columns, projection.rows), (dtype,))
    biases = dense.read_biases(reader, projection)
    return Experts(
        [Matrix(Fp8(), values[expert].T, bias=biases[expert]) for expert in range(count)],
        reader.scalars(f"{name}_weight_scale", *projection.scalar_shapes),
        reader.optional_scalars(f"{name}_input_scale", *projection.scalar_shapes),
    )


def _read_experts(reader: Reader, expert_group: ExpertGroup) -> dict[str, Matrix] | None:
    if reader.architecture.family.stacks_experts and not dense.is_split(reader, expert_group):
        return read_fused(reader, expert_group, _read_projection)
    return dense.read_experts(reader, expert_group)


def write_matrix(name: str, matrix: Matrix) -> dict[str, Array]:
    """Return the tensors of one quantized linear layer."""
    scales = present(weight_scale=matrix.scales, weight_scale_2=matrix.global_scale)
    if isinstance(matrix.format, Fp8):
        scales = present(weight_scale=matrix.global_scale)
    return prefixed(f"{name}.", present(weight=matrix.codes, input_scale=matrix.input_scale, bias=matrix.bias) | scales)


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


DIALECT = Dialect("modelopt", read_matrix, _read_experts, modelopt_config.declarations)
