"""ModelOpt's two quantization configs: the one in config.json, and hf_quant_config.json."""

import re
from fnmatch import translate

from ckptfix.formats.schemes import Fp8
from ckptfix.mappers.dialect import Declaration, Label, kv_cache_format
from ckptfix.mappers.writing import quantized_modules
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.models.slots import Slot
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document, section, texts, whole_number

SIDE_FILE = "hf_quant_config.json"
_MIXED = "MIXED_PRECISION"
_ALGORITHMS = {
    "NVFP4": Label("nvfp4", input_scale=True),
    "W4A16_NVFP4": Label("nvfp4", input_scale=False),
    "FP8": Label("fp8", input_scale=True),
    "MXFP4": Label("mxfp4"),
    "W4A16_MXFP4": Label("mxfp4"),
}
_FP8_VALUES = {"dynamic": False, "num_bits": 8, "type": "float"}
_FP4_VALUES = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}


def settings_by_file(checkpoint: Checkpoint) -> dict[str, Document]:
    """Return ModelOpt's settings from each file that has them, in the flat form or the nested one."""
    own = section(checkpoint.config, "quantization_config")
    is_modelopt = str(own.get("quant_method", "modelopt")).startswith("modelopt")
    documents = {CONFIG: own if is_modelopt else {}, SIDE_FILE: checkpoint.documents.get(SIDE_FILE, {})}
    flat = {file: section(document, "quantization") or document for file, document in documents.items()}
    return {file: settings for file, settings in flat.items() if "quant_algo" in settings}


def _label_of(settings: Document) -> Label:
    algorithm = str(settings.get("quant_algo")).upper()
    label = _ALGORITHMS.get(algorithm, Label("dense" if algorithm == "NONE" else algorithm[:40]))
    if label.format != "nvfp4":
        return label
    groups = [section(group) for group in section(settings, "config_groups").values()]
    sizes = [settings.get("group_size"), *(section(group, "weights").get("group_size") for group in groups)]
    return label._replace(group_size=next(filter(None, map(whole_number, sizes)), 16))


def _module_labels(settings: Document) -> dict[str, Label]:
    labels = {name: _label_of(section(entry)) for name, entry in section(settings, "quantized_layers").items()}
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
            return Label("dense")
        if mixed:
            return by_module.get(slot.name) or by_module.get(slot.module, Label("dense")) if by_module else None
        return uniform

    kv_cache = kv_cache_format(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"))
    return Declaration(file, label, "quantized_layers" if mixed else list_key, tuple(excluded), kv_cache)


def declarations(checkpoint: Checkpoint) -> list[Declaration]:
    """Reduce each config to a label for each module."""
    return [_declaration(file, settings) for file, settings in settings_by_file(checkpoint).items()]


def _algorithm(matrix: Matrix) -> Document:
    if isinstance(matrix.format, Fp8):
        return {"quant_algo": "FP8"}
    return {"quant_algo": "NVFP4" if matrix.input_scale else "W4A16_NVFP4", "group_size": 16}


def _config_group(algorithm: str, targets: list[str]) -> Document:
    values = _FP8_VALUES if algorithm == "FP8" else _FP4_VALUES
    activations = {} if algorithm == "W4A16_NVFP4" else {"input_activations": values}
    return {**activations, "weights": values, "targets": targets}


def _excluded(model: Model, quantized: dict[str, Matrix]) -> list[str]:
    """Full module names, since the engine would match a shorter one against other layers too."""
    excluded = [module for module in model.modules() if module not in quantized]
    weights = (name for name, slot in model.architecture.tensors.items() if len(slot.sizes) > 1)
    excluded += [name.removesuffix(".weight") for name in weights]
    if any(module.startswith("mtp.") for module in quantized):
        return sorted(excluded)
    return sorted({"mtp*" if module.startswith("mtp.") else module for module in excluded})


def write_configs(model: Model) -> tuple[Document, Document]:
    """Return the quantization config for config.json, and hf_quant_config.json."""
    quantized = quantized_modules(model)
    layers = {module: _algorithm(matrix) for module, matrix in quantized.items()}
    targets: dict[str, list[str]] = {}
    for module, entry in layers.items():
        targets.setdefault(entry["quant_algo"], []).append(module)
    uniform = len(targets) == 1
    shared = next(iter(layers.values())) if uniform else {"quant_algo": _MIXED, "quantized_layers": layers}
    groups = [_config_group(algorithm, ["Linear"] if uniform else names) for algorithm, names in targets.items()]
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
