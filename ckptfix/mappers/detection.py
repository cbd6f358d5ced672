"""Tell a checkpoint's dialect. The tensors decide wherever they can, since configs are often wrong."""

from ckptfix.findings import Refusal, finding
from ckptfix.mappers import (
    awq,
    compressed_tensors,
    compressed_tensors_config,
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
from ckptfix.mappers.dialect import Dialect
from ckptfix.mappers.unsupported import refuse_unsupported
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document, section

_PLUGIN_LAYOUTS = {
    layout.name: layout for layout in (plugin_nvfp4.DIALECT, plugin_marlin.DIALECT, plugin_cutlass.DIALECT)
}


_BY_SUFFIX = {
    "weight_packed": compressed_tensors.DIALECT,
    "_blocks": openai_mxfp4.DIALECT,
    "_proj.blocks": openai_mxfp4.DIALECT,
    fp8.BLOCK_SCALES: fp8.DIALECT,
}
_GPTQ_CODES, _GLOBAL_SCALE = ".qweight", "weight_scale_2"
_LONGEST_SUFFIX = max(map(len, (_GPTQ_CODES, _GLOBAL_SCALE, *_BY_SUFFIX)))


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
    by_label = {compressed_tensors_config.METHOD: compressed_tensors.DIALECT, fp8.METHOD: fp8.DIALECT}
    return modelopt.DIALECT if has(_GLOBAL_SCALE) else by_label.get(str(method), modelopt.DIALECT)


def detect(checkpoint: Checkpoint, config: Document) -> Dialect:
    """Tell the checkpoint's dialect. Raises Refusal for a scheme that is not read."""
    if config.get("quant_method") == plugin.METHOD or {"layout", "layout_version"} <= config.keys():
        return _plugin_dialect(config)
    if config.get("quant_method") == humming.METHOD:
        return humming.DIALECT
    dialect = _producers_dialect(checkpoint, config.get("quant_method"))
    refuse_unsupported(checkpoint, config, dialect.name)
    return dialect
