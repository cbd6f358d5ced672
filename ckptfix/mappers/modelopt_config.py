"""ModelOpt's two quantization configs: the one in config.json, and hf_quant_config.json."""

import re
from fnmatch import translate
from typing import Any

from ckptfix.formats.schemes import FP8_BY_BLOCK, FP8_BY_CHANNEL, Fp8
from ckptfix.mappers.label import DENSE, Declaration, Label, kv_cache_format
from ckptfix.mappers.settings import Schema, any_value
from ckptfix.mappers.writing import quantized_modules
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.models.slots import Slot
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
    labels, last_entry, label = {}, None, DENSE
    for name, entry in section(settings, "quantized_layers").items():
        if entry != last_entry:  # Thousands in a row say the same.
            last_entry, label = entry, _label_of(section(entry))
        labels[name] = label
    for name, label in list(labels.items()):
        if ".experts." in name:
            labels.setdefault(name.partition(".experts.")[0] + ".experts", label)
    return labels


def _declaration(file: str, settings: Document) -> Declaration:
    list_key = "ignore" if "ignore" in settings else "exclude_modules"
    excluded = texts(settings.get(list_key))
    plain = {entry for entry in excluded if "*" not in entry}
    # The engine lets an entry match any part of a name. Experts listed one by one stand for all of their layer's.
    plain = {re.sub(r"(?<=\.experts)\.\d+\..*", "", entry) for entry in plain}
    patterns = [re.compile(translate(entry)) for entry in excluded if "*" in entry]
    mixed = str(settings.get("quant_algo")).upper() == _MIXED
    by_module, uniform, verdicts = _module_labels(settings), _label_of(settings), {}

    def is_excluded(module: str) -> bool:
        if module not in verdicts:
            verdicts[module] = any(entry in module for entry in plain) or any(p.match(module) for p in patterns)
        return verdicts[module]

    def label(slot: Slot) -> Label | None:
        if slot.kind == "router":
            return None
        if is_excluded(slot.module):
            return DENSE
        if mixed:
            return by_module.get(slot.name) or by_module.get(slot.module, DENSE) if by_module else None
        return DENSE if slot.kind == "embedding" else uniform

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
    name, size = _algorithm_name(matrix), matrix.stored_format.group_size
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


def write_configs(model: Model) -> tuple[Document, Document]:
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
    excluded, producer = _excluded(model, quantized), section(model.quantization_config, "producer")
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
    return config, {"producer": producer, "quantization": nested}
