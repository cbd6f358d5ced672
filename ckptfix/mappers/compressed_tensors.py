"""compressed-tensors: FP4, FP8 and integers, each matrix [out, in].

llm-compressor splits stacked experts into gate, up and down. vLLM takes integer ones as w13 and w2 for each expert.
"""

from dataclasses import replace

import numpy as np

from ckptfix.findings import finding
from ckptfix.formats.memory import pack, unpack
from ckptfix.formats.schemes import Fp8, Integer, Mxfp4, Mxfp8, Nvfp4, ceil_div
from ckptfix.mappers import compressed_tensors_config, dense
from ckptfix.mappers.dialect import Dialect
from ckptfix.mappers.fp8_scales import read_fp8, stored_scales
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
from ckptfix.mappers.integers import is_act_order, read_signed, zero_points_fit
from ckptfix.mappers.kv_scales import on_attention
from ckptfix.mappers.reader import Reader, unsupported, wrong_shape
from ckptfix.mappers.writing import assemble
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.models.slots import ExpertGroup, Size, Slot
from ckptfix.storage.arrays import Array, Computed, Shape, constant
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.numeric import elementwise, relabelled


def _reciprocal(value: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        reciprocal: np.ndarray = np.float32(1) / value
        return reciprocal


def _multiplier(reader: Reader, name: str) -> Array:
    """This dialect divides by its global scales, where the model view multiplies."""
    return elementwise(reader.scalars(name), "F32", _reciprocal)


def _read_fp4(reader: Reader, prefix: str, rows: int, columns: int) -> Matrix:
    weight, scale = f"{prefix}weight_packed", f"{prefix}weight_scale"
    codes = reader.take(weight, (rows, reader.packed_length(weight, columns, 2)), ("U8",))
    if f"{prefix}weight_global_scale" not in reader and reader.peek(scale).dtype != "F8_E4M3":
        groups = reader.packed_length(scale, columns, Mxfp4.group_size)
        return Matrix(Mxfp4(), codes, reader.e8m0_scales(scale, (rows, groups)))
    size = reader.group_size(scale, -1, columns, (16, 32))
    scales, inputs = reader.e4m3_scales(scale, (rows, columns // size)), f"{prefix}input_global_scale"
    global_scale = _multiplier(reader, f"{prefix}weight_global_scale")
    input_scale = _multiplier(reader, inputs) if inputs in reader else None
    return Matrix(Nvfp4(size), codes, scales, global_scale=global_scale, input_scale=input_scale)


def _with_zero_points(reader: Reader, matrix: Matrix, packed: Array) -> Matrix:
    """`packed` is [groups, out / codes_per_word]."""
    scheme, rows = matrix.format, matrix.shape[0]
    assert isinstance(scheme, Integer)
    zeros = Computed("U8", (rows, packed.shape[0]), lambda words: unpack(words, scheme.bits)[:, :rows].T, packed)
    if reader.has_data and not zero_points_fit(matrix, zeros.read()):
        reader.findings.append(finding("zero-point-implausible", packed.origin))
    return replace(matrix, format=replace(scheme, symmetric=False), zeros=zeros)


def _column_groups(reader: Reader, name: str, columns: int, size: int) -> Array | None:
    if name not in reader:
        return None
    order = reader.take(name, (columns,), ("I32", "I64"))
    if not reader.has_data:
        return order
    indices = order.read()
    return order if (indices != -1).any() and is_act_order(order, indices, size) else None


def _read_integers(reader: Reader, prefix: str, rows: int, columns: int) -> Matrix:
    words = reader.peek(f"{prefix}weight_packed")
    bits = words.shape[-1] * 32 / columns if words.shape else 0
    if bits in (1, 2, 3, 5, 6, 7):
        raise unsupported(words.origin, f"The weights are {bits:.0f}-bit integers; only 4 and 8 bits are read.")
    width = 8 if bits == 8 else 4
    codes = reader.take(f"{prefix}weight_packed", (rows, columns * width // 32), ("I32",))
    if columns * width % 32:
        raise wrong_shape(codes, f"{columns} inputs, which do not fill whole words")
    size = reader.group_size(f"{prefix}weight_scale", -1, columns)
    scales = reader.take(f"{prefix}weight_scale", (rows, columns // size))
    order = _column_groups(reader, f"{prefix}weight_g_idx", columns, size)
    matrix = Matrix(Integer(width, size), codes, scales, group_of_column=order)
    reader.pass_over(f"{prefix}weight_shape")  # It repeats the config, and no engine reads it.
    if f"{prefix}weight_zero_point" not in reader:
        return matrix
    shape = (ceil_div(rows * width, 32), columns // size)
    return _with_zero_points(reader, matrix, reader.take(f"{prefix}weight_zero_point", shape, ("I32",)).T)


def _read_unpacked(reader: Reader, slot: Slot) -> Matrix:
    dtype, inputs = reader.peek(f"{slot.name}.weight").dtype, f"{slot.name}.input_scale"
    if dtype not in ("F8_E4M3", "I8"):
        return dense.read_matrix(reader, slot)
    matrix = read_signed(reader, slot) if dtype == "I8" else read_fp8(reader, slot, "weight_scale")
    return replace(matrix, input_scale=reader.float_scalar(inputs) if inputs in reader else None)


def _matrix_shape(reader: Reader, module: str, codes: Array) -> Shape:
    rows, words = codes.shape
    if codes.dtype != "I32":
        return rows, 2 * words if codes.dtype == "U8" else words
    stored = reader.unclaimed.get(f"{module}.weight_shape")
    if (
        stored
        and stored.shape == (2,)
        and reader.has_data
        and (columns := int(stored.read()[1])) in (4 * words, 8 * words)
    ):
        return rows, columns
    label = reader.label(Slot(module, "linear", (Size(rows), Size(words)), ""))
    bits = label.format.removeprefix("int") if label else ""
    if bits in ("1", "2", "3", "5", "6", "7"):
        raise unsupported(codes.origin, f"The weights are {bits}-bit integers; only 4 and 8 bits are read.")
    return rows, words * (4 if bits == "8" else 8)


def read_matrix(reader: Reader, slot: Slot) -> Matrix:
    """Read one linear layer, in whichever format its tensors show."""
    if dense.is_left_dense(reader, slot, "weight_packed"):
        return _read_unpacked(reader, slot)
    read = _read_fp4 if reader.peek(f"{slot.name}.weight_packed").dtype == "U8" else _read_integers
    return replace(read(reader, f"{slot.name}.", *slot.shape), bias=reader.bias(slot))


def _read_projection(reader: Reader, projection: Projection) -> Experts:
    expert_group, parameter, rows = projection.expert_group.name, projection.parameter, projection.rows
    matrices = []
    for expert in range(projection.count):
        prefix = f"{expert_group}.{expert}.{parameter}_"
        matrix = _read_integers(reader, prefix, rows, projection.columns)
        matrices.append(replace(matrix, bias=reader.take(f"{prefix}bias", (rows,))))
    name, scheme = f"{expert_group}.{parameter}_weight_zero_point", matrices[0].format
    if name in reader:
        shape = (projection.count, projection.columns // scheme.group_size, ceil_div(rows, scheme.codes_per_word))
        if any(matrix.format != scheme for matrix in matrices):
            raise wrong_shape(reader.peek(name), "one format for all the experts")
        zeros = reader.take(name, shape, ("I32",))
        matrices = [_with_zero_points(reader, matrix, zeros[expert]) for expert, matrix in enumerate(matrices)]
    return Experts(matrices)


def _read_experts(reader: Reader, expert_group: ExpertGroup) -> dict[str, Matrix] | None:
    fused = any(f"{expert_group.name}.{expert}.w2_weight_packed" in reader for expert in range(expert_group.count))
    if fused and reader.architecture.family.stacks_experts:
        return read_fused(reader, expert_group, _read_projection)
    return dense.read_experts(reader, expert_group)


def _packed_zeros(matrix: Matrix) -> Array | None:
    """[groups, out / codes_per_word]"""
    scheme, zeros = matrix.format, matrix.zeros
    if zeros is None or not isinstance(scheme, Integer):
        return None
    words = ceil_div(zeros.shape[0], scheme.codes_per_word)
    spare = ((0, 0), (0, words * scheme.codes_per_word - zeros.shape[0]))
    return Computed("I32", (zeros.shape[1], words), lambda values: pack(np.pad(values.T, spare), scheme.bits), zeros)


def _divisor(multiplier: Array | None) -> Array | None:
    return multiplier and elementwise(multiplier, "F32", _reciprocal).reshaped((1,))


def _write_floats(matrix: Matrix) -> dict[str, Array]:
    if isinstance(matrix.format, Fp8 | Mxfp8):
        scales, inputs = stored_scales(matrix), matrix.input_scale
        return present(
            weight=matrix.codes,
            weight_scale=scales.reshaped(scales.shape or (1,)),
            input_scale=inputs and inputs.reshaped((1,)),
        )
    is_mxfp4 = isinstance(matrix.format, Mxfp4)
    return present(
        weight_packed=matrix.codes,
        weight_scale=matrix.scales and relabelled(matrix.scales, "U8" if is_mxfp4 else "F8_E4M3"),
        weight_global_scale=_divisor(matrix.global_scale),
        input_global_scale=_divisor(matrix.input_scale),
    )


def write_matrix(name: str, matrix: Matrix) -> dict[str, Array]:
    """Return the tensors of one quantized linear layer. Integers are packed."""
    if not isinstance(matrix.format, Integer):
        return prefixed(f"{name}.", _write_floats(matrix) | present(bias=matrix.bias))
    zeros = _packed_zeros(matrix)
    parts = present(
        weight_packed=matrix.codes,
        weight_scale=matrix.scales,
        weight_zero_point=zeros and zeros.T,
        weight_shape=constant(np.array(matrix.shape, np.int64), "I64"),
        bias=matrix.bias,
    )
    return prefixed(f"{name}.", parts)


def _write_experts(model: Model, expert_group: ExpertGroup) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for projection in projections(model, expert_group):
        experts = fused_experts(model, projection)
        for index, expert in enumerate(experts):
            # No weight_shape: vLLM would send it through a three-dimensional slice and fail.
            parts = present(weight_packed=expert.codes, weight_scale=expert.scales, bias=expert.bias)
            tensors |= prefixed(f"{expert_group.name}.{index}.{projection.parameter}_", parts)
        if experts[0].zeros is not None:
            name = f"{expert_group.name}.{projection.parameter}_weight_zero_point"
            tensors[name] = stacked([_packed_zeros(expert) for expert in experts])
    return tensors


def _write_kv_scale(name: str, scale: Array) -> dict[str, Array]:
    return {on_attention(name): scale.reshaped((1,))}


def write(model: Model) -> Checkpoint:
    """Plan a checkpoint in the compressed-tensors layout."""
    config = compressed_tensors_config.write_config(model)
    write_experts = _write_experts if model.architecture.family.stacks_experts else None
    return assemble(model, config, write_matrix, write_experts, _write_kv_scale)


def _write_as_stored(name: str, matrix: Matrix) -> dict[str, Array] | None:
    is_unpacked = isinstance(matrix.format, Integer) and not matrix.codes.origin.endswith("weight_packed")
    return None if is_unpacked or matrix.group_of_column else write_matrix(name, matrix)


DIALECT = Dialect(
    "compressed-tensors",
    read_matrix,
    _read_experts,
    compressed_tensors_config.declarations,
    _matrix_shape,
    _write_as_stored,
    relabel=lambda model, faults: {CONFIG: compressed_tensors_config.write_config(model, as_stored=True)},
)
