"""ModelOpt's export: linear layers as [out, in], stacked experts as [E, in, out], and two quantization configs."""

import re
from collections.abc import Container
from dataclasses import replace
from fnmatch import translate
from functools import cache
from typing import Any

import numpy as np

from ckptfix.findings import finding
from ckptfix.formats.floats import FLOATS
from ckptfix.formats.memory import pack
from ckptfix.formats.schemes import FP8_BY_BLOCK, FP8_BY_CHANNEL, Format, Fp8, Integer, Mxfp4, Mxfp8, Nvfp4
from ckptfix.mappers import linears
from ckptfix.mappers.dialects import dense
from ckptfix.mappers.fused import Experts, Projection, fused_experts, prefixed, read_fused, stacked
from ckptfix.mappers.labels import DENSE, Declaration, Label, Schema, any_value, kv_cache_format
from ckptfix.mappers.reader import Dialect, Reader, unsupported
from ckptfix.mappers.slices import is_sliced, read_sliced
from ckptfix.mappers.writing import assemble, quantized_modules
from ckptfix.models.architecture import ExpertGroup, Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array, Computed, Shape
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document, section, texts, whole_number

SIDE_FILE = "hf_quant_config.json"
_MIXED = "MIXED_PRECISION"
_ALGORITHMS = {
    "NVFP4": Label("nvfp4", 16, input_scale=True),
    "NVFP4_AWQ": Label("nvfp4", 16, input_scale=True),
    "W4A16_NVFP4": Label("nvfp4", 16, input_scale=False),
    "W4A8_NVFP4_FP8": Label("nvfp4", 32, input_scale=True, input_format="fp8"),
    "MXFP4": Label("mxfp4", input_format="mxfp4"),
    "W4A16_MXFP4": Label("mxfp4"),
    "W4A8_MXFP4_FP8": Label("mxfp4", input_scale=True, input_format="fp8"),
    "FP8": Label("fp8", input_scale=True, fp8=Fp8()),
    "W8A16_FP8": Label("fp8", input_scale=False, fp8=Fp8()),
    "FP8_PER_CHANNEL_PER_TOKEN": Label("fp8", input_scale=False, input_format="fp8", fp8=FP8_BY_CHANNEL),
    "FP8_PB_WO": Label("fp8", input_scale=False, fp8=FP8_BY_BLOCK),
    "MXFP8": Label("mxfp8", input_scale=False, input_format="mxfp8"),
    "W8A16": Label("int8", input_scale=False),
    "W8A8_SQ_PER_CHANNEL": Label("int8", input_scale=True),
    "W4A16_AWQ": Label("int4", 128, input_scale=False),
    "W4A8_AWQ": Label("int4", 128, input_scale=True, input_format="fp8"),
}


def _is_known(algorithm: Any) -> bool:
    return str(algorithm).upper() in (*_ALGORITHMS, _MIXED, "NONE")


_MODULE_SETTINGS: Schema = {"quant_algo": _is_known, **any_value("group_size pre_quant_scale")}
_FLAT_SETTINGS: Schema = {
    **_MODULE_SETTINGS,
    **any_value("quant_method quant_library producer ignore exclude_modules config_groups"),
    **any_value("kv_cache_quant_algo kv_cache_scheme kv_cache_quantized_layers kv_cache_deployment_supported"),
    "quantized_layers": {"*": _MODULE_SETTINGS},
}
SETTINGS: Schema = {**_FLAT_SETTINGS, "quantization": _FLAT_SETTINGS}
_FP8_VALUES = {"dynamic": False, "num_bits": 8, "type": "float"}


def settings_by_file(checkpoint: Checkpoint) -> dict[str, Document]:
    """Return ModelOpt's settings from each file that has them, in the flat form or the nested one."""
    own = section(checkpoint.config, "quantization_config")
    is_modelopt = str(own.get("quant_method", "modelopt")).startswith("modelopt")
    documents = {CONFIG: own if is_modelopt else {}, SIDE_FILE: checkpoint.documents.get(SIDE_FILE, {})}
    flat = {file: section(document, "quantization") or document for file, document in documents.items()}
    return {file: settings for file, settings in flat.items() if "quant_algo" in settings}


def _label_of(settings: Document) -> Label:
    label = _ALGORITHMS.get(str(settings.get("quant_algo")).upper(), DENSE)
    groups = [section(group) for group in section(settings, "config_groups").values()]
    sizes = [settings.get("group_size"), *(section(group, "weights").get("group_size") for group in groups)]
    size = next((size for size in map(whole_number, sizes) if size and size > 0), None)
    if size and label.fp8 == FP8_BY_BLOCK:
        return label._replace(fp8=Fp8("block", size, size))
    return label._replace(group_size=size) if size and label.group_size else label


def _module_labels(settings: Document) -> dict[str, Label]:
    labels = {}
    last_entry = None
    label = DENSE
    for name, entry in section(settings, "quantized_layers").items():
        if entry != last_entry:  # Thousands in a row say the same.
            last_entry = entry
            label = _label_of(section(entry))
        labels[name] = label
    for name, label in list(labels.items()):
        if ".experts." in name:
            labels.setdefault(name.partition(".experts.")[0] + ".experts", label)
    return labels


def _declaration(file: str, settings: Document) -> Declaration:
    list_key = "ignore" if "ignore" in settings else "exclude_modules"
    excluded = texts(settings.get(list_key))
    # The engine lets an entry match any part of a name. Experts listed one by one stand for all of their layer's.
    plain = {re.sub(r"(?<=\.experts)\.\d+\..*", "", entry) for entry in excluded if "*" not in entry}
    patterns = [re.compile(translate(entry)) for entry in excluded if "*" in entry]
    mixed = str(settings.get("quant_algo")).upper() == _MIXED
    by_module = _module_labels(settings)
    uniform = _label_of(settings)

    @cache
    def is_excluded(module: str) -> bool:
        return any(entry in module for entry in plain) or any(pattern.match(module) for pattern in patterns)

    def label(slot: Slot) -> Label | None:
        if is_excluded(slot.module):
            return DENSE
        if not mixed:
            return DENSE if slot.kind == "embedding" else uniform
        return by_module.get(slot.name, by_module.get(slot.module, DENSE)) if by_module else None

    kv_cache = kv_cache_format(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"))
    return Declaration(file, label, "quantized_layers" if mixed else list_key, tuple(excluded), kv_cache)


def declarations(checkpoint: Checkpoint) -> list[Declaration]:
    """Reduce each config to a label for each module."""
    return [_declaration(file, settings) for file, settings in settings_by_file(checkpoint).items()]


def _algorithm_name(matrix: Matrix) -> str:
    """The algorithm for the matrix's format that rounds the inputs as it does, or else the first for that format."""
    scheme = matrix.stored_format
    scaling = scheme.scaling if isinstance(scheme, Fp8) else None
    fitting = {
        name: label
        for name, label in _ALGORITHMS.items()
        if label.format == scheme.name and (label.fp8 and label.fp8.scaling) == scaling
    }
    if matrix.input_factors is None and scheme.name == "nvfp4":
        del fitting["NVFP4_AWQ"]
    elif matrix.input_factors is not None and matrix.activations == "nvfp4":
        return "NVFP4_AWQ"
    inputs = (matrix.input_scale is not None, matrix.input_format)
    exact = (name for name, label in fitting.items() if (bool(label.input_scale), label.input_format) == inputs)
    return next(exact, next(iter(fitting)))


def _algorithm(matrix: Matrix) -> Document:
    name = _algorithm_name(matrix)
    size = matrix.stored_format.group_size
    entry: Document = {"quant_algo": name}
    if size and not name.startswith("W8A"):
        entry["group_size"] = size
    if name.endswith("AWQ"):
        entry |= {"has_zero_point": False, "pre_quant_scale": True}
    return entry


def _values(name: str, *, dynamic: bool = False, group_size: int | None = None) -> Document:
    values = {"dynamic": dynamic, "num_bits": int(name[-1]), "type": "int" if name.startswith("int") else "float"}
    return values | ({"group_size": group_size} if group_size else {})


def _config_group(entry: Document, targets: list[str]) -> Document:
    label = _ALGORITHMS[entry["quant_algo"]]
    weights = _values(label.format, group_size=None if label.fp8 else entry.get("group_size"))
    if label.fp8 and label.fp8.scaling != "tensor":
        weights["strategy"] = label.fp8.scaling
    if label.fp8 == FP8_BY_BLOCK:
        weights["block_structure"] = [entry["group_size"]] * 2
    if not (label.input_scale or label.input_format):
        return {"weights": weights, "targets": targets}
    inputs = label.input_format or label.format
    size = entry.get("group_size") if inputs in ("nvfp4", "mxfp4", "mxfp8") else None
    activations = _values(inputs, dynamic=not label.input_scale, group_size=size)
    return {"input_activations": activations, "weights": weights, "targets": targets}


def _excluded(model: Model, quantized: dict[str, Matrix]) -> list[str]:
    """Full module names, since the engine would match a shorter one against other layers too."""
    excluded = [module for module in model.modules() if module not in quantized]
    weights = (name for name, slot in model.architecture.tensors.items() if len(slot.sizes) > 1)
    excluded += [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
    if not any(module.startswith("mtp.") for module in quantized):
        excluded = ["mtp*" if module.startswith("mtp.") else module for module in excluded]
    return sorted(set(map(model.architecture.stored_name, excluded)))


def _configs(model: Model) -> dict[str, Document]:
    """Return the quantization config for config.json, and hf_quant_config.json."""
    quantized = quantized_modules(model)
    layers = {model.architecture.stored_name(module): _algorithm(matrix) for module, matrix in quantized.items()}
    targets: dict[str, list[str]] = {}
    for module, entry in layers.items():
        targets.setdefault(str(entry), []).append(module)
    # A single algorithm is for the linear layers alone.
    uniform = len(targets) == 1 and all(slot.name not in quantized for slot in model.slots("embedding"))
    shared = next(iter(layers.values())) if uniform else {"quant_algo": _MIXED, "quantized_layers": layers}
    groups = [_config_group(layers[names[0]], ["Linear"] if uniform else names) for names in targets.values()]
    excluded = _excluded(model, quantized)
    producer = section(model.quantization_config, "producer")
    producer = producer if producer.get("name") == "modelopt" else {"name": "modelopt", "version": "unknown"}
    config = {
        "quant_method": "modelopt",
        "producer": producer,
        **shared,
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": excluded,
        **({"kv_cache_scheme": _FP8_VALUES} if model.kv_cache else {}),
    }
    kv_algorithm = "FP8" if model.kv_cache else None
    nested = {**shared, "kv_cache_quant_algo": kv_algorithm, "exclude_modules": excluded}
    return {CONFIG: config, SIDE_FILE: {"producer": producer, "quantization": nested}}


def _fp8_scale_shape(scheme: Fp8, grid: Shape) -> Shape:
    return grid[:1] if scheme.scaling == "channel" else (grid[0], 1, grid[1], 1)


def _is_int4(reader: Reader, module: str, codes: Array) -> bool:
    """Its bytes hold two rows where FP4's hold two columns, so it has twice as many rows of scales as of codes."""
    scales = reader.unclaimed.get(f"{module}.weight_scale")
    return scales is not None and scales.dtype in FLOATS and scales.shape[:1] == (2 * codes.shape[0],)


def matrix_shape(reader: Reader, module: str, codes: Array) -> Shape:
    """Return a module's [out, in]."""
    rows, columns = codes.shape
    if codes.dtype != "U8":
        return rows, columns
    return (2 * rows, columns) if _is_int4(reader, module, codes) else (rows, 2 * columns)


def _pack_row_pairs(stored: np.ndarray) -> np.ndarray:
    unsigned = stored ^ np.uint8(0x88)
    return pack(np.stack([unsigned & 15, unsigned >> 4], axis=1).reshape(-1, stored.shape[1]), 4)


def _read_int4(reader: Reader, slot: Slot) -> Matrix:
    weight = f"{slot.name}.weight"
    rows, columns = slot.shape
    stored = reader.take(weight, (reader.packed_length(weight, rows, 2), columns), ("U8",))
    if columns % 8:
        raise unsupported(stored.origin, f"4-bit integers with {columns} inputs, not a multiple of 8, are not read.")
    size = reader.group_size(f"{weight}_scale", -1, columns)
    reader.pass_over(f"{weight}_scale_2")  # W4A8's kernels round the decoded weights to FP8 with it.
    codes = Computed("I32", (rows, columns // 8), _pack_row_pairs, stored)
    scales = reader.take(f"{weight}_scale", (rows, columns // size))
    return Matrix(Integer(4, size), codes, scales, bias=reader.bias(slot))


def _read_fp4(reader: Reader, slot: Slot) -> Matrix:
    multiplier = f"{slot.name}.weight_scale_2"
    scheme, codes, scales = linears.read_fp4(reader, slot, f"{slot.name}.weight", multiplier)
    global_scale = reader.scalars(multiplier) if isinstance(scheme, Nvfp4) else None
    return Matrix(scheme, codes, scales, global_scale=global_scale, bias=reader.bias(slot))


def read_matrix(reader: Reader, slot: Slot) -> Matrix:
    """Read one linear layer, in whichever format its tensors show."""
    if is_sliced(reader, slot):
        return read_sliced(reader, slot, read_matrix)
    codes = reader.peek(f"{slot.name}.weight")
    if codes.dtype == "F8_E4M3":
        matrix = linears.read_fp8(reader, slot, "weight_scale", _fp8_scale_shape)
    elif codes.dtype == "I8":
        matrix = linears.read_signed(reader, slot)
    elif codes.dtype != "U8":
        return dense.read_matrix(reader, slot)
    elif codes.shape[1:] == slot.shape[1:]:
        matrix = _read_int4(reader, slot)
    else:
        matrix = _read_fp4(reader, slot)
    if input_scale := reader.optional_scalars(f"{slot.name}.input_scale"):
        matrix = replace(matrix, input_scale=input_scale)
    if (factors := f"{slot.name}.pre_quant_scale") in reader:
        matrix = replace(matrix, input_factors=reader.take(factors, slot.shape[1:]))
    return matrix


def write_matrix(name: str, matrix: Matrix) -> dict[str, Array]:
    """Return the tensors of one linear layer in FP4 or FP8."""
    scales = {"weight_scale": matrix.scales, "weight_scale_2": matrix.global_scale}
    if isinstance(matrix.format, Fp8 | Mxfp8 | Mxfp4):
        scales = {"weight_scale": linears.stored_scales(matrix, _fp8_scale_shape)}
    inputs = {"input_scale": matrix.input_scale, "pre_quant_scale": matrix.input_factors}
    return prefixed(f"{name}.", weight=matrix.codes, **inputs, bias=matrix.bias, **scales)


def read_nvfp4_experts(reader: Reader, projection: Projection, weight: str, prefix: str) -> Experts:
    """Read one projection of stacked NVFP4 experts. `prefix` starts the names of its scales and its bias."""
    count, rows, columns = projection.count, projection.rows, projection.columns
    codes = reader.take(weight, (count, reader.packed_length(weight, columns, 2), rows), ("U8",))
    size = reader.group_size(f"{prefix}weight_scale", -2, columns, linears.NVFP4_BY_GROUP_SIZE)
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
    scale = f"{name}_weight_scale"
    scheme: Format = Mxfp8()
    if reader.peek(name).dtype == "U8":
        scheme = Mxfp4() if linears.is_mxfp4(reader, scale, f"{scale}_2") else Nvfp4(32)
    groups = reader.packed_length(name, rows, scheme.group_size)
    codes = reader.take(name, (count, columns, rows // scheme.codes_per_word), ("U8", "F8_E4M3"))
    global_scale = input_scale = None
    if isinstance(scheme, Nvfp4):
        scales = reader.e4m3_scales(scale, (count, columns, groups))
        global_scale = reader.scalars(f"{scale}_2")
        input_scale = reader.optional_scalars(f"{name}_input_scale", *projection.scalar_shapes)
    else:
        scales = reader.e8m0_scales(scale, (count, columns, groups))
    biases = dense.read_biases(reader, projection)
    matrices = []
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
        across, down = linears.grid_of(FP8_BY_BLOCK, rows, projection.columns)
        grids = reader.take(scale, (count, across, 1, down, 1)).reshaped((count, down, across))
        blocks = [linears.with_scales(FP8_BY_BLOCK, values[expert].T, grids[expert].T) for expert in range(count)]
        return Experts([replace(matrix, bias=biases[expert]) for expert, matrix in enumerate(blocks)])
    return Experts(
        [Matrix(Fp8(), values[expert].T, bias=biases[expert]) for expert in range(count)],
        reader.scalars(scale, *projection.scalar_shapes),
        reader.optional_scalars(f"{name}_input_scale", *projection.scalar_shapes),
    )


def _read_projection(reader: Reader, projection: Projection) -> Experts:
    name = projection.name
    codes = reader.peek(name)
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
    scalars = [getattr(model.matrices[name], part) for name in projection.expert_group.matrices(projection.roles[0])]
    first: Array | None = scalars[0]
    if first is None or all(other is first or (model.has_data and other.read() == first.read()) for other in scalars):
        return first
    return stacked(scalars)


def stacked_scales(experts: list[Matrix]) -> Array:
    """Return the block scales of NVFP4 experts as [E, groups, out]."""
    return stacked([expert.scales.T if expert.scales else None for expert in experts])


def _write_experts(model: Model, expert_group: ExpertGroup) -> dict[str, Array]:
    tensors = {}
    for projection, experts in fused_experts(model, expert_group):
        global_scale = _one_scalar_if_alike(model, projection, "global_scale")
        is_nvfp4 = isinstance(experts[0].format, Nvfp4)
        tensors[projection.name] = stacked([expert.codes.T for expert in experts])
        tensors |= prefixed(
            f"{projection.name}_",
            bias=stacked([expert.bias for expert in experts]),
            weight_scale=stacked_scales(experts) if is_nvfp4 else global_scale,
            input_scale=_one_scalar_if_alike(model, projection, "input_scale"),
            weight_scale_2=global_scale if is_nvfp4 else None,
        )
    return tensors


def write(model: Model) -> Checkpoint:
    """Plan a checkpoint in ModelOpt's layout, with both of its configs."""
    configs = _configs(model)
    write_experts = _write_experts if model.architecture.family.stacks_experts else None
    checkpoint = assemble(model, configs[CONFIG], write_matrix, write_experts)
    checkpoint.documents[SIDE_FILE] = configs[SIDE_FILE]
    names = [name for name, part in checkpoint.tensors.items() if name.endswith("_proj_weight_scale_2") and part.shape]
    if names:
        checkpoint.findings.append(finding("scale-per-expert", names))
    return checkpoint


def _write_unless_integer(name: str, matrix: Matrix) -> dict[str, Array] | None:
    return None if isinstance(matrix.format, Integer) else write_matrix(name, matrix)


def _relabel(model: Model, faults: Container[str]) -> dict[str, Document]:
    return _configs(model)


DIALECT = Dialect("modelopt", read_matrix, _read_experts, declarations, matrix_shape, _write_unless_integer, _relabel)
