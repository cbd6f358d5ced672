"""Tell a checkpoint's dialect. The tensors decide wherever they can, since configs are often wrong."""

from ckptfix.findings import Refusal, finding
from ckptfix.mappers import (
    compressed_tensors,
    compressed_tensors_config,
    dense,
    gptq,
    humming,
    modelopt,
    modelopt_config,
    openai_mxfp4,
    plugin,
    plugin_cutlass,
    plugin_marlin,
    plugin_nvfp4,
)
from ckptfix.mappers.dialect import Dialect
from ckptfix.mappers.reader import unsupported
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document, section

_PLUGIN_LAYOUTS = {
    layout.name: layout for layout in (plugin_nvfp4.DIALECT, plugin_marlin.DIALECT, plugin_cutlass.DIALECT)
}
_BY_SUFFIX = {".qweight": gptq.DIALECT, "weight_packed": compressed_tensors.DIALECT, "blocks": openai_mxfp4.DIALECT}
_ROTATION_KEYS = ("rotated", "transform_config", "rotation_config", "spinquant_config")
_READ_METHODS = (*gptq.METHODS, compressed_tensors_config.METHOD, *openai_mxfp4.METHODS, None)


def quantization_config(checkpoint: Checkpoint) -> Document:
    """Return config.json's quantization config, completed from the side files in which GPTQ tools keep the rest."""
    merged: Document = {}
    for _, settings in gptq.settings_by_file(checkpoint):
        merged = settings | merged
    return merged | section(checkpoint.config, "quantization_config")


def _refuse_unread_schemes(checkpoint: Checkpoint, config: Document) -> None:
    method = config.get("quant_method")
    words = [str(config.get(key)) for key in ("quant_method", "packing_format", "checkpoint_format")]
    words += [str(settings["quant_algo"]) for settings in modelopt_config.settings_by_file(checkpoint).values()]
    if any("awq" in word.lower() for word in words):
        raise unsupported((CONFIG, "quantization_config"), "The checkpoint is AWQ, which is not read.")
    if method not in _READ_METHODS and not str(method).startswith("modelopt"):
        raise unsupported((CONFIG, "quant_method"), f"The quantization method {str(method)[:40]} is not read.")
    if rotations := [key for key in _ROTATION_KEYS if config.get(key)]:
        detail = f"The weights are rotated ({rotations[0]}), and need transforms at run time."
        raise unsupported((CONFIG, "quantization_config", *rotations), detail)
    if method in gptq.METHODS and config.get("checkpoint_format", "gptq") not in ("gptq", "gptq_v2", None):
        detail = f"The GPTQ checkpoint format {str(config['checkpoint_format'])[:40]} is not read."
        raise unsupported((CONFIG, "checkpoint_format"), detail)


def _plugin_dialect(config: Document) -> Dialect:
    version, layout = config.get("layout_version"), config.get("layout")
    if version != plugin.LAYOUT_VERSION or not isinstance(layout, str) or layout not in _PLUGIN_LAYOUTS:
        detail = f"The layout {str(layout)[:20]}, version {str(version)[:20]}, is not one that this ckptfix knows."
        raise Refusal(finding("format-unsupported", (CONFIG, "layout_version"), detail, fix="Upgrade ckptfix."))
    return _PLUGIN_LAYOUTS[layout]


def detect(checkpoint: Checkpoint, config: Document) -> Dialect:
    """Tell the checkpoint's dialect. Raises Refusal for a scheme that is not read."""
    if config.get("quant_method") == plugin.METHOD or {"layout", "layout_version"} <= config.keys():
        return _plugin_dialect(config)
    if config.get("quant_method") == humming.METHOD:
        return humming.DIALECT
    _refuse_unread_schemes(checkpoint, config)
    for suffix, dialect in _BY_SUFFIX.items():
        if any(name.endswith(suffix) for name in checkpoint.tensors):
            return dialect
    if not any(array.dtype in ("U8", "F8_E4M3") for array in checkpoint.tensors.values()):
        return dense.DIALECT
    return compressed_tensors.DIALECT if config.get("format") == "float-quantized" else modelopt.DIALECT
