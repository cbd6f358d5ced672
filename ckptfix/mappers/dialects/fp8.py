"""`quant_method: fp8`, as DeepSeek, Qwen and transformers write it: one scale for a matrix, or one for each block."""

from collections.abc import Container
from dataclasses import replace

from ckptfix.formats.schemes import Fp8
from ckptfix.mappers.dialects import dense
from ckptfix.mappers.fused import prefixed
from ckptfix.mappers.labels import DENSE, Declaration, Label, Schema, any_value, one_of
from ckptfix.mappers.linears import read_fp8, stored_scales
from ckptfix.mappers.reader import Dialect, Reader
from ckptfix.mappers.writing import dense_modules
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document, section, texts, whole_number

METHOD = "fp8"
BLOCK_SCALES = "weight_scale_inv"
"""Despite its name, it multiplies the weights."""

SETTINGS: Schema = {
    **any_value("quant_method weight_block_size ignored_layers modules_to_not_convert modules_to_convert"),
    **any_value("scale_fmt weight_per_tensor act_per_tensor provider dequantize"),
    "activation_scheme": one_of("static", "dynamic"),
    "fmt": one_of("e4m3", "float8_e4m3fn"),
    "kv_cache_scheme": one_of("static"),
}


def _read_matrix(reader: Reader, slot: Slot) -> Matrix:
    if reader.peek(f"{slot.name}.weight").dtype != "F8_E4M3":
        return dense.read_matrix(reader, slot)
    label = reader.label(slot)
    expects_blocks = label is not None and label.fp8 != Fp8() and f"{slot.name}.weight_scale" not in reader
    suffix = BLOCK_SCALES if expects_blocks or f"{slot.name}.{BLOCK_SCALES}" in reader else "weight_scale"
    inputs = f"{slot.name}.input_scale"
    matrix = read_fp8(reader, slot, suffix)
    return replace(matrix, input_scale=reader.float_scalar(inputs) if inputs in reader else None)


def _declarations(checkpoint: Checkpoint) -> list[Declaration]:
    config = section(checkpoint.config, "quantization_config")
    if config.get("quant_method") != METHOD:
        return []
    block = config.get("weight_block_size")
    sides = [whole_number(side) or 0 for side in block] if isinstance(block, list) else []
    has_blocks = len(sides) == 2 and min(sides) > 0
    is_static = config.get("activation_scheme") == "static"
    quantized = Label(
        "fp8",
        input_scale=is_static,
        input_format=None if is_static else "fp8",
        fp8=Fp8("block", *sides) if has_blocks else Fp8(),
    )
    list_key = "ignored_layers" if config.get("ignored_layers") else "modules_to_not_convert"
    ignored = set(texts(config.get(list_key)))

    def label(slot: Slot) -> Label | None:
        if slot.kind == "lm_head":  # Engines build it dense under this method, listed or not.
            return None
        parts = slot.name.split(".")
        spans = (".".join(parts[start:stop]) for stop in range(len(parts) + 1) for start in range(stop))
        return quantized if ignored.isdisjoint(spans) else DENSE

    wrong = ["weight_block_size"] if block and not has_blocks else []
    if "activation_scheme" not in config:
        wrong.append("activation_scheme")
    has_kv_scales = any(name.endswith(("k_scale", "kv_scale")) for name in checkpoint.tensors)
    return [Declaration(CONFIG, label, list_key, tuple(ignored), "fp8" if has_kv_scales else None, tuple(wrong))]


def _write_matrix(name: str, matrix: Matrix) -> dict[str, Array] | None:
    if not isinstance(matrix.format, Fp8):
        return None
    scales = {BLOCK_SCALES if matrix.format.scaling == "block" else "weight_scale": stored_scales(matrix)}
    return prefixed(f"{name}.", weight=matrix.codes, input_scale=matrix.input_scale, bias=matrix.bias, **scales)


def _relabel(model: Model, faults: Container[str]) -> dict[str, Document]:
    first = next(matrix for matrix in model.matrices.values() if not matrix.is_dense)
    config: Document = {"quant_method": METHOD, "fmt": "e4m3"}
    config["activation_scheme"] = "static" if first.input_scale else "dynamic"
    if isinstance(first.format, Fp8) and first.format.scaling == "block":
        config["weight_block_size"] = [first.format.block_rows, first.format.group_size]
    return {CONFIG: config | {"modules_to_not_convert": dense_modules(model)}}


DIALECT = Dialect(METHOD, _read_matrix, dense.read_experts, _declarations, write_matrix=_write_matrix, relabel=_relabel)
