"""Tell a checkpoint's dialect, or refuse it by name. The tensors decide, as configs are often wrong."""

import re

from ckptfix.findings import Refusal, finding
from ckptfix.mappers.dialects import (
    awq,
    compressed_tensors,
    dense,
    fp8,
    gptq,
    humming,
    modelopt,
    openai_mxfp4,
    plugin,
    plugin_cutlass,
    plugin_marlin,
    plugin_nvfp4,
)
from ckptfix.mappers.labels import Schema, unknown_settings
from ckptfix.mappers.reader import Dialect, unsupported
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document, section

_MARKS = {
    "SVDQuant, whose weights have a low-rank branch": r"_svdquant_lora_[ab]$",
    "an affine KV cache, whose keys and values have a bias": r"_proj\.[kv]_bias$|_bmm_quantizer\._bias",
    "bitsandbytes": r"\.(?:absmax|quant_map|SCB)$|\.quant_state\.bitsandbytes",
    "MLX's quantization": r"\.biases$",
}
_MARK = re.compile("|".join(f"({pattern})" for pattern in _MARKS.values()))
_MARKED_ENDINGS = ("_a", "_b", "_bias", "absmax", "_map", "SCB", "nf4", "fp4", "biases", "_bias_value")
_METHOD_TITLES = {"bitsandbytes": "bitsandbytes", "quark": "AMD Quark's quantization"}
_ROTATION_KEYS = ("rotated", "rotation", "rotation_config", "rotation_configs", "spinquant_config", "transform_config")
_SCHEMAS: dict[str, Schema] = {
    **dict.fromkeys(gptq.METHODS, gptq.SETTINGS),
    **dict.fromkeys(openai_mxfp4.METHODS, openai_mxfp4.SETTINGS),
    compressed_tensors.METHOD: compressed_tensors.SETTINGS,
    awq.METHOD: awq.SETTINGS,
    fp8.METHOD: fp8.SETTINGS,
}
_QUANTIZE_AGAIN = "Quantize the original model again without it. If it does not change the maths, remove it."
_PLUGIN_LAYOUTS = {
    layout.name: layout for layout in (plugin_nvfp4.DIALECT, plugin_marlin.DIALECT, plugin_cutlass.DIALECT)
}
_BY_SUFFIX = {
    "weight_packed": compressed_tensors.DIALECT,
    "_blocks": openai_mxfp4.DIALECT,
    "_proj.blocks": openai_mxfp4.DIALECT,
    fp8.BLOCK_SCALES: fp8.DIALECT,
}
_GPTQ_CODES = ".qweight"
_GLOBAL_SCALE = "weight_scale_2"
_LONGEST_SUFFIX = max(map(len, (_GPTQ_CODES, _GLOBAL_SCALE, *_BY_SUFFIX)))


def _schema_of(method: object) -> Schema:
    """The keys that a config of this method may have. Empty for a method that is not read."""
    return modelopt.SETTINGS if str(method).startswith("modelopt") else _SCHEMAS.get(str(method), {})


def _refuse_unread_layouts(checkpoint: Checkpoint, config: Document) -> None:
    method = config.get("quant_method")
    if "bits" in section(checkpoint.config, "quantization") and method is None:
        raise unsupported((CONFIG, "quantization"), "The checkpoint uses MLX's quantization, which is not read.")
    if method is not None and not _schema_of(method):
        title = _METHOD_TITLES.get(str(method), f"the quantization method {str(method)[:40]}")
        raise unsupported((CONFIG, "quant_method"), f"The checkpoint uses {title}, which is not read.")
    marks = {
        name: mark for name in checkpoint.tensors if name.endswith(_MARKED_ENDINGS) and (mark := _MARK.search(name))
    }
    if marks:
        first = next(iter(marks.values())).lastindex or 1
        names = [name for name, mark in marks.items() if mark.lastindex == first]
        raise unsupported(names, f"The checkpoint uses {list(_MARKS)[first - 1]}, which is not read.")
    if awq.is_declared(config) and str(config.get("version", "gemm")).lower() != "gemm":
        detail = f"AWQ's {str(config['version'])[:20]} packing is not read; its GEMM packing is."
        raise unsupported((CONFIG, "version"), detail)


def _refuse_unknown_settings(file: str, settings: Document, schema: Schema) -> None:
    """A setting that is not known could change the maths."""
    if unknown := list(unknown_settings(settings, schema)):
        path, value = unknown[0]
        keys = dict.fromkeys(path[-1] for path, _ in unknown)
        detail = f"ckptfix does not know what {'.'.join(path)[:100]} = {ascii(value)[:60]} does to the weights."
        if rotation := next((key for key in keys if key in _ROTATION_KEYS), None):
            detail = f"The weights are rotated ({rotation}), and need transforms at run time."
        raise Refusal(finding("format-unsupported", (file, *keys), detail, fix=_QUANTIZE_AGAIN))


def quantization_config(checkpoint: Checkpoint) -> Document:
    """Return config.json's quantization config, completed from the side files in which GPTQ tools keep the rest."""
    merged: Document = {}
    for _, settings in gptq.settings_by_file(checkpoint):
        merged = settings | merged
    return merged | section(checkpoint.config, "quantization_config")


def _plugin_dialect(config: Document) -> Dialect:
    version, layout = config.get("layout_version"), config.get("layout")
    if version != plugin.LAYOUT_VERSION or not isinstance(layout, str) or layout not in _PLUGIN_LAYOUTS:
        detail = f"The layout {str(layout)[:20]}, version {str(version)[:20]}, is not one that this ckptfix knows."
        raise Refusal(finding("format-unsupported", (CONFIG, "layout_version"), detail, fix="Upgrade ckptfix."))
    return _PLUGIN_LAYOUTS[layout]


def _producers_dialect(checkpoint: Checkpoint, method: object) -> Dialect:
    tensors = checkpoint.tensors
    endings = {name[-_LONGEST_SUFFIX:] for name in tensors}

    def has(suffix: str) -> bool:
        return any(ending.endswith(suffix) for ending in endings)

    if has(_GPTQ_CODES):
        return awq.DIALECT if awq.is_packed_along_outputs(tensors) else gptq.DIALECT
    for suffix, dialect in _BY_SUFFIX.items():
        if has(suffix):
            return dialect
    # Some older models keep their attention masks as bytes.
    codes = (name for name, array in tensors.items() if array.dtype in ("U8", "I8", "F8_E4M3"))
    if all(name.endswith(("bias", "mask")) for name in codes):
        return dense.DIALECT
    # These two can spell FP8 and int8 just as ModelOpt does.
    by_label = {compressed_tensors.METHOD: compressed_tensors.DIALECT, fp8.METHOD: fp8.DIALECT}
    return modelopt.DIALECT if has(_GLOBAL_SCALE) else by_label.get(str(method), modelopt.DIALECT)


def detect(checkpoint: Checkpoint, config: Document) -> Dialect:
    """Tell the checkpoint's dialect. Raises Refusal for a scheme that is not read."""
    method = config.get("quant_method")
    if method == plugin.METHOD or {"layout", "layout_version"} <= config.keys():
        return _plugin_dialect(config)
    if method == humming.METHOD:
        return humming.DIALECT
    dialect = _producers_dialect(checkpoint, method)
    _refuse_unread_layouts(checkpoint, config)
    schema = {**_schema_of(method), **_schema_of(dialect.name)}
    _refuse_unknown_settings(CONFIG, config, schema or {**gptq.SETTINGS, **modelopt.SETTINGS})
    _refuse_unknown_settings(modelopt.SIDE_FILE, checkpoint.documents.get(modelopt.SIDE_FILE, {}), modelopt.SETTINGS)
    return dialect
