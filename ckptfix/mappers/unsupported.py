"""Refuse by name what ckptfix does not read, before any check can mistake it for damage."""

import re
from collections.abc import Iterator

from ckptfix.findings import Refusal, finding
from ckptfix.mappers import awq, compressed_tensors_config, fp8, gptq, modelopt_config, openai_mxfp4
from ckptfix.mappers.reader import unsupported
from ckptfix.mappers.settings import Schema, unknown_settings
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
    compressed_tensors_config.METHOD: compressed_tensors_config.SETTINGS,
    awq.METHOD: awq.SETTINGS,
    fp8.METHOD: fp8.SETTINGS,
    "modelopt": modelopt_config.SETTINGS,
}
_QUANTIZE_AGAIN = "Quantize the original model again without it. If it does not change the maths, remove it."


def _refuse_unread_layouts(checkpoint: Checkpoint, config: Document) -> None:
    method = config.get("quant_method")
    if "bits" in section(checkpoint.config, "quantization") and method is None:
        raise unsupported((CONFIG, "quantization"), "The checkpoint uses MLX's quantization, which is not read.")
    if method is not None and str(method) not in _SCHEMAS and not str(method).startswith("modelopt"):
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


def _configs(checkpoint: Checkpoint, config: Document, dialect: str) -> Iterator[tuple[str, Document, Schema]]:
    """Each config with the keys that it may have: those of the method that it names, and of the tensors' dialect."""
    method = str(config.get("quant_method"))
    named = _SCHEMAS["modelopt" if method.startswith("modelopt") else method] if method != "None" else {}
    yield CONFIG, config, {**named, **_SCHEMAS.get(dialect, {})} or {**gptq.SETTINGS, **modelopt_config.SETTINGS}
    yield modelopt_config.SIDE_FILE, checkpoint.documents.get(modelopt_config.SIDE_FILE, {}), modelopt_config.SETTINGS


def refuse_unsupported(checkpoint: Checkpoint, config: Document, dialect: str) -> None:
    """Raise Refusal for a layout that is not read, or for a setting that could change the maths."""
    _refuse_unread_layouts(checkpoint, config)
    for file, settings, schema in _configs(checkpoint, config, dialect):
        if unknown := list(unknown_settings(settings, schema)):
            path, value = unknown[0]
            keys = dict.fromkeys(path[-1] for path, _ in unknown)
            detail = f"ckptfix does not know what {'.'.join(path)[:100]} = {ascii(value)[:60]} does to the weights."
            if rotation := next((key for key in keys if key in _ROTATION_KEYS), None):
                detail = f"The weights are rotated ({rotation}), and need transforms at run time."
            raise Refusal(finding("format-unsupported", (file, *keys), detail, fix=_QUANTIZE_AGAIN))
