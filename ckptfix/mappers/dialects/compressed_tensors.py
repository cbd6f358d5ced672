"""compressed-tensors: FP4, FP8 and integers, each matrix [out, in].

Its config has groups of targets, each with one scheme, and a list to ignore.
llm-compressor splits stacked experts into gate, up and down. vLLM takes integer ones as w13 and w2 for each expert.
"""

import re
from collections.abc import Callable, Container
from dataclasses import replace

import numpy as np

from ckptfix.findings import finding
from ckptfix.formats.memory import pack, unpack
from ckptfix.formats.schemes import FP8_BY_CHANNEL, Format, Fp8, Integer, Mxfp4, Mxfp8, ceil_div
from ckptfix.mappers.dialects import dense
from ckptfix.mappers.fused import Experts, Projection, fused_experts, prefixed, read_fused, stacked
from ckptfix.mappers.labels import DENSE, Declaration, Label, Schema, any_value, bit_width, kv_cache_format, one_of
from ckptfix.mappers.linears import check_zero_points, is_act_order, read_fp4, read_fp8, read_signed, stored_scales
from ckptfix.mappers.reader import Dialect, Reader, unsupported, wrong_shape
from ckptfix.mappers.side_scales import on_attention
from ckptfix.mappers.writing import assemble, quantized_modules
from ckptfix.models.architecture import ExpertGroup, Size, Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage import limits
from ckptfix.storage.arrays import Array, Computed, Shape, constant, elementwise, relabelled
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document, expressions_in, section, texts, whole_number

METHOD = "compressed-tensors"
_ARGUMENTS: Schema = {
    **any_value("num_bits symmetric group_size strategy block_structure dynamic actorder"),
    **any_value("observer observer_kwargs scale_dtype zp_dtype"),
    "type": one_of("int", "float"),
}
SETTINGS: Schema = {
    **any_value("quant_method format ignore quantization_status global_compression_ratio"),
    "config_groups": {"*": {**any_value("targets format"), "weights": _ARGUMENTS, "input_activations": _ARGUMENTS}},
    "kv_cache_scheme": _ARGUMENTS,
    # Weights that are sparse but stored whole read as any others do.
    "sparsity_config": {
        **any_value("global_sparsity sparsity_structure targets ignore registry_requires_subclass"),
        "format": one_of("dense"),
    },
}

_FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


def _matcher(entries: list[str], tensors: Container[str]) -> Callable[[Slot], bool]:
    plain = set(entries)
    # A stack of experts is listed by its own name, which stands for their whole block.
    stacks = (entry for entry in entries if f"{entry}.weight_scale" in tensors)
    plain |= {entry.rpartition(".")[0] for entry in stacks if entry.rpartition(".")[0].endswith(".experts")}
    patterns = expressions_in(entries) or []

    def matches(slot: Slot) -> bool:
        # The engine applies a pattern to its own names, in which `backbone` is `model`.
        names = (slot.name, slot.name.replace("backbone.", "model.", 1))
        listed = not plain.isdisjoint((slot.name, slot.module, "Embedding" if slot.kind == "embedding" else "Linear"))
        return listed or any(pattern.match(name) for pattern in patterns for name in names)

    return matches


def _format_name(arguments: Document) -> str:
    bits = bit_width(arguments.get("num_bits"))
    strategy = arguments.get("strategy")
    if arguments.get("type") != "float":
        return f"int{bits}"
    if bits == "4":
        return "nvfp4" if strategy == "tensor_group" else "mxfp4"
    has_exponents = strategy == "group" and "uint8" in str(arguments.get("scale_dtype"))
    return f"mxfp{bits}" if has_exponents else f"fp{bits}"


def _fp8_of(weights: Document) -> Fp8:
    block = weights.get("block_structure") or [1, weights.get("group_size")]
    if isinstance(block, str):
        block = block.split("x")
    sides = block if isinstance(block, list) else []
    spelled = (str(whole_number(side) or side) for side in sides)
    lengths = [int(side) for side in spelled if side.isascii() and side.isdigit() and 0 < len(side) < 9]
    if len(lengths) == 2 and min(lengths) > 0:
        return Fp8("block", *lengths)
    return FP8_BY_CHANNEL if weights.get("strategy") == "channel" else Fp8()


def _label_of(group: Document) -> Label:
    weights = section(group, "weights")
    activations = section(group, "input_activations")
    if not weights:
        return DENSE
    name = _format_name(weights)
    size = whole_number(weights.get("group_size"))
    # NVFP4's inputs are dynamic by group, and have a stored global scale.
    is_static = bool(activations) and (activations.get("dynamic") is not True or name == "nvfp4")
    inputs = _format_name(activations) if activations else None
    label = Label(name, input_scale=is_static, input_format=None if is_static and inputs == name else inputs)
    if name.startswith("int"):
        if weights.get("strategy") in ("channel", "tensor"):
            size = limits.DIMENSION
        elif size is not None and size <= 0:
            size = None
        return label._replace(group_size=size, symmetric=weights.get("symmetric") is not False)
    if name == "fp8":
        return label._replace(fp8=_fp8_of(weights))
    return label._replace(group_size=size) if name == "nvfp4" else label


def _fits_the_tensors(stored_format: str, checkpoint: Checkpoint) -> bool:
    if stored_format.endswith("pack-quantized"):
        return any(name.endswith("weight_packed") for name in checkpoint.tensors)
    unpacked = (
        array.dtype in ("F8_E4M3", "I8") for name, array in checkpoint.tensors.items() if name.endswith("weight")
    )
    return stored_format == "mixed-precision" or (stored_format.endswith("-quantized") and any(unpacked))


def declarations(checkpoint: Checkpoint) -> list[Declaration]:
    """Reduce the quantization config to a label for each module."""
    config = section(checkpoint.config, "quantization_config")
    if config.get("quant_method") != METHOD:
        return []
    ignored = texts(config.get("ignore"))
    kv_cache = kv_cache_format(config.get("kv_cache_scheme"))
    groups = [section(group) for group in section(config, "config_groups").values()]
    # A group that names modules wins over one for every linear.
    groups.sort(key=lambda group: "Linear" in texts(group.get("targets")))
    targets = [texts(group.get("targets")) for group in groups]
    if any(expressions_in(entries) is None for entries in (ignored, *targets)):
        detail = "A pattern in the config is wrong, or too slow to match, so the labels were not checked."
        unchecked = finding("check-not-run", (CONFIG, "config_groups", "ignore"), detail, fix="Simplify the pattern.")
        return [Declaration(CONFIG, lambda slot: None, kv_cache=kv_cache, faults=(unchecked,))]
    is_ignored = _matcher(ignored, checkpoint.tensors)
    labels = [(_matcher(own, checkpoint.tensors), _label_of(group)) for own, group in zip(targets, groups, strict=True)]

    def label(slot: Slot) -> Label | None:
        return next((label for matches, label in labels if matches(slot) and not is_ignored(slot)), DENSE)

    formats = {str(group.get("format") or config.get("format")) for group in groups if group.get("weights")}
    wrong = () if all(_fits_the_tensors(name, checkpoint) for name in formats) else ("format",)
    weights = [section(group, "weights") for group in groups]
    is_idle = any(item.get("actorder") and item.get("strategy") in ("tensor", "channel", "block") for item in weights)
    faults = (finding("actorder-without-groups", (CONFIG, "actorder")),) if is_idle else ()
    return [Declaration(CONFIG, label, "ignore", tuple(ignored), kv_cache, wrong, faults)]


def _targets(model: Model, module: str) -> list[str]:
    names = model.architecture.listed_names(module)
    if not module.endswith(".experts"):
        return names
    # vLLM probes names of experts that no checkpoint has, so only a pattern matches them all.
    stored = names[0]
    if names != [module] and model.architecture.spelling:
        return [rf"re:{re.escape(name)}(\.|$)" for name in names]
    root, _, rest = module.partition(".")
    prefix = stored.removesuffix(module)
    roots = "(model|backbone)" if root in ("model", "backbone") else re.escape(root)
    return [rf"re:{re.escape(prefix)}{roots}\.{re.escape(rest)}(\.|$)"]


def _arguments(name: str, strategy: str, *, dynamic: bool | str = False, **others: object) -> Document:
    kind = "int" if name.startswith("int") else "float"
    arguments = {"num_bits": int(name[-1]), "type": kind, "symmetric": True, "strategy": strategy, **others}
    if name.startswith("mx"):
        arguments |= {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    elif name == "nvfp4":
        arguments |= {"strategy": "tensor_group", "group_size": others.get("group_size", 16)}
    return arguments | {"dynamic": dynamic}


def _weights(matrix: Matrix, is_unpacked: bool) -> Document:
    scheme = matrix.format
    if isinstance(scheme, Fp8):
        if scheme.scaling == "block":
            return _arguments(scheme.name, "block", block_structure=[scheme.block_rows, scheme.group_size])
        return _arguments(scheme.name, scheme.scaling)
    if is_unpacked and scheme.group_size >= matrix.shape[1]:
        return _arguments(scheme.name, "channel")
    order: Document = {"actorder": "group"} if matrix.group_of_column else {}
    return _arguments(scheme.name, "group", symmetric=matrix.zeros is None, group_size=scheme.group_size, **order)


def _inputs(matrix: Matrix) -> Document | None:
    name, scheme = matrix.activations, matrix.format
    if name is None:
        return None
    if matrix.input_scale:
        return _arguments(name, "tensor", dynamic="local" if name == "nvfp4" else False)
    if isinstance(scheme, Fp8) and scheme.scaling == "block":
        return _arguments(name, "group", dynamic=True, group_size=scheme.group_size)
    return _arguments(name, "tensor" if scheme == Fp8() else "token", dynamic=True)


def _stored_format(scheme: Format, is_unpacked: bool) -> str:
    if isinstance(scheme, Integer):
        return "int-quantized" if is_unpacked else "pack-quantized"
    return {"fp8": "float-quantized", "mxfp8": "mxfp8-quantized"}.get(scheme.name, f"{scheme.name}-pack-quantized")


def write_config(model: Model, as_stored: bool = False) -> Document:
    """Build the quantization config. It lists each quantized module, so that whatever is not listed is dense.

    With `as_stored`, integers that the source holds unpacked stay so.
    """
    groups: dict[str, Document] = {}
    modules = quantized_modules(model)
    for module in sorted(modules, key=lambda name: not name.endswith(".experts")):
        matrix = modules[module]
        is_unpacked = as_stored and isinstance(matrix.format, Integer) and matrix.codes.origin.endswith(".weight")
        scheme = {"input_activations": _inputs(matrix), "weights": _weights(matrix, is_unpacked)}
        stored_format = _stored_format(matrix.format, is_unpacked)
        group = groups.setdefault(f"{scheme} {stored_format}", {"targets": [], **scheme, "format": stored_format})
        group["targets"] += _targets(model, module)
    formats = {group["format"] for group in groups.values()}
    if len(formats) == 1:
        for group in groups.values():
            del group["format"]
    return {
        "quant_method": METHOD,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups.values())},
        "ignore": [],
        **({"kv_cache_scheme": _FP8_CACHE} if model.kv_cache else {}),
    }


def _reciprocal(value: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(np.float32(1) / value)


def _multiplier(reader: Reader, name: str) -> Array:
    """This dialect divides by its global scales, where the model view multiplies."""
    return elementwise(reader.scalars(name), "F32", _reciprocal)


def _read_fp4(reader: Reader, slot: Slot) -> Matrix:
    divisor = f"{slot.name}.weight_global_scale"
    scheme, codes, scales = read_fp4(reader, slot, f"{slot.name}.weight_packed", divisor)
    if isinstance(scheme, Mxfp4):
        return Matrix(scheme, codes, scales)
    inputs = f"{slot.name}.input_global_scale"
    global_scale = _multiplier(reader, divisor)
    input_scale = _multiplier(reader, inputs) if inputs in reader else None
    return Matrix(scheme, codes, scales, global_scale=global_scale, input_scale=input_scale)


def _with_zero_points(reader: Reader, matrix: Matrix, packed: Array) -> Matrix:
    """`packed` is [groups, out / codes_per_word]."""
    scheme, rows = matrix.format, matrix.shape[0]
    assert isinstance(scheme, Integer)
    zeros = Computed("U8", (rows, packed.shape[0]), lambda words: unpack(words, scheme.bits)[:, :rows].T, packed)
    if reader.has_data:
        check_zero_points(reader, matrix, zeros.read(), packed.origin)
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
    dtype = reader.peek(f"{slot.name}.weight").dtype
    inputs = f"{slot.name}.input_scale"
    if dtype not in ("F8_E4M3", "I8"):
        return dense.read_matrix(reader, slot)
    matrix = read_signed(reader, slot) if dtype == "I8" else read_fp8(reader, slot, "weight_scale")
    return replace(matrix, input_scale=reader.float_scalar(inputs) if inputs in reader else None)


def _matrix_shape(reader: Reader, module: str, codes: Array) -> Shape:
    rows, words = codes.shape
    if codes.dtype != "I32":
        return rows, 2 * words if codes.dtype == "U8" else words
    stored = reader.unclaimed.get(f"{module}.weight_shape")
    if stored and stored.shape == (2,) and reader.has_data:
        columns = int(stored.read()[1])
        if columns in (4 * words, 8 * words):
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
    is_fp4 = reader.peek(f"{slot.name}.weight_packed").dtype == "U8"
    matrix = _read_fp4(reader, slot) if is_fp4 else _read_integers(reader, f"{slot.name}.", *slot.shape)
    return replace(matrix, bias=reader.bias(slot))


def _read_projection(reader: Reader, projection: Projection) -> Experts:
    rows = projection.rows
    matrices = []
    for expert in range(projection.count):
        prefix = projection.vllm_prefix(expert)
        matrix = _read_integers(reader, prefix, rows, projection.columns)
        matrices.append(replace(matrix, bias=reader.take(f"{prefix}bias", (rows,))))
    name = f"{projection.vllm_prefix()}weight_zero_point"
    scheme = matrices[0].format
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
    return elementwise(multiplier, "F32", _reciprocal).reshaped((1,)) if multiplier else None


def write_matrix(name: str, matrix: Matrix) -> dict[str, Array]:
    """Return the tensors of one quantized linear layer. Integers are packed."""
    parts: dict[str, Array | None] = {"weight_packed": matrix.codes, "weight_scale": matrix.scales}
    if isinstance(matrix.format, Integer):
        zeros = _packed_zeros(matrix)
        parts["weight_zero_point"] = zeros.T if zeros else None
        parts["weight_shape"] = constant(np.array(matrix.shape, np.int64), "I64")
    elif isinstance(matrix.format, Fp8 | Mxfp8):
        scales = stored_scales(matrix)
        parts = {"weight": matrix.codes, "weight_scale": scales.reshaped(scales.shape or (1,))}
        parts["input_scale"] = matrix.input_scale.reshaped((1,)) if matrix.input_scale else None
    else:
        assert matrix.scales is not None
        parts["weight_scale"] = relabelled(matrix.scales, "U8" if isinstance(matrix.format, Mxfp4) else "F8_E4M3")
        parts["weight_global_scale"] = _divisor(matrix.global_scale)
        parts["input_global_scale"] = _divisor(matrix.input_scale)
    return prefixed(f"{name}.", **parts, bias=matrix.bias)


def _write_experts(model: Model, expert_group: ExpertGroup) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for projection, experts in fused_experts(model, expert_group):
        for index, expert in enumerate(experts):
            # No weight_shape: vLLM would send it through a three-dimensional slice and fail.
            prefix = projection.vllm_prefix(index)
            tensors |= prefixed(prefix, weight_packed=expert.codes, weight_scale=expert.scales, bias=expert.bias)
        if experts[0].zeros is not None:
            zeros = stacked([_packed_zeros(expert) for expert in experts])
            tensors[f"{projection.vllm_prefix()}weight_zero_point"] = zeros
    return tensors


def _write_kv_scale(name: str, scale: Array) -> dict[str, Array]:
    return {on_attention(name): scale.reshaped((1,))}


def write(model: Model) -> Checkpoint:
    """Plan a checkpoint in the compressed-tensors layout."""
    config = write_config(model)
    write_experts = _write_experts if model.architecture.family.stacks_experts else None
    return assemble(model, config, write_matrix, write_experts, _write_kv_scale)


def _write_as_stored(name: str, matrix: Matrix) -> dict[str, Array] | None:
    is_unpacked = isinstance(matrix.format, Integer) and not matrix.codes.origin.endswith("weight_packed")
    return None if is_unpacked or matrix.group_of_column else write_matrix(name, matrix)


def _relabel(model: Model, faults: Container[str]) -> dict[str, Document]:
    return {CONFIG: write_config(model, as_stored=True)}


DIALECT = Dialect(
    METHOD, read_matrix, _read_experts, declarations, _matrix_shape, _write_as_stored, _relabel, _write_kv_scale
)
