"""GPTQ as OneComp, GPTQModel and auto-round write it: 32-bit words [in/8, out], zero points, scales and g_idx."""

from collections.abc import Container, Iterator
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from ckptfix.findings import Refusal, finding
from ckptfix.formats.memory import unpack
from ckptfix.formats.schemes import Integer, ceil_div
from ckptfix.mappers.dialects import dense
from ckptfix.mappers.labels import Declaration, Label, Schema, any_value, bit_width, one_of
from ckptfix.mappers.linears import BAND, check_zero_points, is_act_order
from ckptfix.mappers.reader import Dialect, Reader, unsupported, wrong_shape
from ckptfix.models.architecture import ExpertGroup, Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array, Computed, Shape
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document, section, texts, whole_number

METHODS = ("gptq", "mixed_gptq", "gptq_marlin", "auto-round", "auto_round")
SIDE_FILES = ("quantize_config.json", "quantization_config.json")


def _is_16_bits(bits: Any) -> bool:
    return (whole_number(bits) or 0) >= 16


_MODULE_SETTINGS: Schema = {
    **any_value("bits group_size groupsize sym desc_act actorder mse fallback scale_dtype"),
    **any_value("act_data_type act_group_size act_sym act_dynamic"),
    "act_bits": _is_16_bits,
    "data_type": one_of("int", "int_sym", "int_asym", "fp", "float", "fp16", "bf16", "fp32"),
}
SETTINGS: Schema = {
    **_MODULE_SETTINGS,
    # The layout.
    **any_value("quant_method method provider packing_format backend lm_head static_groups is_marlin_format"),
    **dict.fromkeys(("format", "checkpoint_format"), one_of("gptq", "gptq_v2")),
    "pack_dtype": one_of("int32", "torch.int32"),
    # Which modules are quantized, and how.
    **any_value("modules_in_block_to_quantize modules_to_not_convert block_name_to_quantize to_quant_block_names"),
    **any_value("quant_block_list quantized_layer_names quantization_bits mlp_groupsize mlp_wbits module_bits"),
    **{key: {"*": _MODULE_SETTINGS} for key in ("dynamic", "extra_config", "regex_config")},
    # How the codes were found.
    **any_value("meta damp_percent damp_auto_increment true_sequential act_group_aware tokenizer pad_token_id"),
    **any_value("batch_size model_seqlen seqlen nsamples iters lr minmax_lr amp gradient_accumulate_steps"),
    **any_value("enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input supported_types"),
    **any_value("low_gpu_mem_usage cache_block_outputs module_name_preceding_first_block fp32_had train_bs sampler"),
    **any_value("model_name_or_path model_file_base_name pack_impl static_attention_granularity static_kv_granularity"),
    # Which kernel transformers runs.
    **any_value("use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length"),
}

_PER_MODULE_KEYS = ("dynamic", "extra_config", "mlp_groupsize", "mlp_wbits")
# Trained weights average far less than a step from zero, so a mean of a whole step shows a shifted zero point.
_USUAL_MEAN = 0.3


def stores_halves(config: Document) -> bool:
    """Whether `gate_proj` and `up_proj` are the two halves of an interleaved matrix, as GPTQModel splits it."""
    return any("gptqmodel" in entry.lower() for entry in texts(section(config, "meta").get("quantizer")))


def _labelled_offset(config: Document) -> int:
    """What the config says is to be added to every stored zero point: 1 for v1 and 0 for v2."""
    is_v2 = config.get("checkpoint_format", config.get("format")) == "gptq_v2"
    # auto-round's own packing stores them as they are, and its auto_gptq packing does not.
    return 0 if is_v2 or config.get("packing_format") in ("auto_round", "auto_round:gptqmodel") else 1


def _module_settings(config: Document, slot: Slot) -> Document:
    """OneComp's settings for one module, over the top-level ones."""
    layers = config.get("quantization_bits")
    index = slot.layer.rpartition(".")[2]
    if not isinstance(layers, list) or not index.isdigit() or slot.is_mtp or int(index) >= len(layers):
        return config
    own = section(layers[int(index)], slot.name.removeprefix(f"{slot.layer}."))
    return {**config, **own, **section(own, "params")} if own else config


def _bits(reader: Reader, name: str, rows: int, columns: int) -> int:
    words = reader.peek(name)
    bits = words.shape[0] * 32 / columns if words.shape else 0
    if bits in (2, 3, 5, 6):
        raise unsupported(words.origin, f"The weights are {bits:.0f}-bit GPTQ; only 4 and 8 bits are read.")
    if bits not in (4, 8):
        raise wrong_shape(words, f"I32 [{columns // 8}, {rows}] for 4 bits, or twice as many rows for 8")
    return int(bits)


def _group_size(reader: Reader, slot: Slot, scales: Array, order: np.ndarray | None) -> int:
    """The last group may be short, so the count of groups alone does not give their size."""
    columns = slot.shape[1]
    groups = scales.shape[0] if len(scales.shape) == 2 else 0
    if order is not None and (order.min() < 0 or order.max() >= groups):
        raise wrong_shape(scales, f"a row for each of the groups {order.min()} to {order.max()} that g_idx names")
    declared = whole_number(_module_settings(reader.quantization_config, slot).get("group_size"))
    candidates = [
        columns if groups == 1 else 0,
        0 if order is None else int(np.bincount(order).max()),
        declared or 0,
        *(1 << power for power in range(3, 13)),
        columns // groups if groups else 0,
    ]
    for size in candidates:
        if size > 0 and ceil_div(columns, size) == groups:
            return size
    raise wrong_shape(scales, f"a row of scales for each group among {columns} inputs")


def _implied_offset(words: Array, zeros: Array) -> float | None:
    """What one matrix suggests is to be added to its stored zero points, or None where it cannot tell."""
    is_packed = all(array.dtype == "I32" and len(array.shape) == 2 and min(array.shape) > 0 for array in (words, zeros))
    bits = round(32 * zeros.shape[1] / words.shape[1]) if is_packed else 0
    if bits not in (4, 8):
        return None
    stored = unpack(zeros.read(), bits)[:, : words.shape[1]]
    if stored.min() == stored.max():
        return (1 << (bits - 1)) - int(stored.min())
    if bits == 8:  # A step is then too small a part of the weights' spread to tell from their own mean.
        return None
    return float(unpack(words.T[:BAND].read(), bits).mean() - stored[:, :BAND].mean())


def _zero_offset(reader: Reader) -> int:
    """What to add to every stored zero point: 1 for v1 and 0 for v2, as the values show, whatever the label says.

    One matrix whose weights lean to one side looks like the other convention, so the median of all decides.
    """
    labelled = _labelled_offset(reader.quantization_config)
    tensors = reader.unclaimed
    modules = [name.removesuffix(".qzeros") for name in tensors if name.endswith(".qzeros") and reader.has_data]
    packed = [module for module in modules if f"{module}.qweight" in tensors]
    implied = [_implied_offset(tensors[f"{module}.qweight"], tensors[f"{module}.qzeros"]) for module in packed]
    offsets = [offset for offset in implied if offset is not None]
    other = 1 - labelled
    return other if offsets and abs(median(offsets) - other) < _USUAL_MEAN else labelled


def _with_zero_points(reader: Reader, slot: Slot, matrix: Matrix, packed: Array, offset: int) -> Matrix:
    scheme, rows = matrix.format, slot.shape[0]
    assert isinstance(scheme, Integer)
    symmetric = _module_settings(reader.quantization_config, slot).get("sym", True) is not False

    def zero_points(words: np.ndarray) -> np.ndarray:
        stored = unpack(words, scheme.bits)[:, :rows].T
        return np.asarray((stored + np.uint8(offset)) & np.uint8(2 * scheme.midpoint - 1))

    if offset != (labelled := _labelled_offset(reader.quantization_config)):
        detail = f"The zero points are stored as GPTQ v{2 - offset}, and the config says v{2 - labelled}."
        reader.findings.append(finding("zero-point-convention", ("checkpoint_format", packed.origin), detail))
    if reader.has_data:
        values = zero_points(packed.read())
        symmetric = bool((values == scheme.midpoint).all())
        if not symmetric:
            check_zero_points(reader, matrix, values, packed.origin)
    if symmetric:
        return matrix
    zeros = Computed("U8", (rows, packed.shape[0]), zero_points, packed)
    return replace(matrix, format=replace(scheme, symmetric=False), zeros=zeros)


def _read_matrix(reader: Reader, slot: Slot) -> Matrix:
    if dense.is_left_dense(reader, slot, "qweight"):
        return dense.read_matrix(reader, slot)
    if reader.zero_offset is None:
        reader.zero_offset = _zero_offset(reader)
    name = slot.name
    rows, columns = slot.shape
    bits = _bits(reader, f"{name}.qweight", rows, columns)
    words = reader.take(f"{name}.qweight", (columns * bits // 32, rows), ("I32",))
    order = reader.take(f"{name}.g_idx", (columns,), ("I32", "I64")) if f"{name}.g_idx" in reader else None
    act_order = reader.quantization_config.get("desc_act") is True
    if order is None and act_order and not reader.quantization_config.get("static_groups"):
        raise Refusal(finding("tensor-missing", f"{name}.g_idx"))
    indices = order.read() if order and reader.has_data else None
    size = _group_size(reader, slot, reader.peek(f"{name}.scales"), indices)
    if order and indices is not None:
        act_order = is_act_order(order, indices, size)
    groups = ceil_div(columns, size)
    scales = reader.take(f"{name}.scales", (groups, rows))
    zeros = reader.take(f"{name}.qzeros", (groups, ceil_div(rows * bits, 32)), ("I32",))
    matrix = Matrix(Integer(bits, size), words.T, scales.T, group_of_column=order if act_order else None)
    return _with_zero_points(reader, slot, replace(matrix, bias=read_bias(reader, slot)), zeros, reader.zero_offset)


def read_bias(reader: Reader, slot: Slot) -> Array | None:
    """Read a quantized matrix's bias, or pass over one that the model does not have."""
    name = f"{slot.name}.bias"
    if not slot.has_bias and name in reader and not (reader.has_data and reader.peek(name).read().any()):
        # Some GPTQ packers give every linear a bias, all zero where the model has none.
        reader.findings.append(finding("tensor-leftover", reader.unclaimed.pop(name).origin, severity="warning"))
    return reader.bias(slot)


def _read_experts(reader: Reader, expert_group: ExpertGroup) -> dict[str, Matrix] | None:
    matrices = dense.read_experts(reader, expert_group)
    if matrices is not None and reader.architecture.family.stacks_experts:
        detail = "The experts, which are most of the model, are dense under a GPTQ label."
        where = matrices[expert_group.matrix(0, "gate_proj")].codes.origin
        reader.findings.append(finding("label-mismatch", where, detail, severity="warning"))
        # OneComp saves experts so when it has quantized them and then dequantized them again.
        return {name: replace(matrix, earlier_formats=("int4",)) for name, matrix in matrices.items()}
    return matrices


def _declaration(file: str, config: Document) -> Declaration:
    # GPTQModel's and auto-round's overrides are regular expressions, which the engine does not need to be right.
    overridden = any(config.get(key) for key in _PER_MODULE_KEYS)

    def label(slot: Slot) -> Label | None:
        if overridden:
            return None
        settings = _module_settings(config, slot)
        size = whole_number(settings.get("group_size"))
        if size is not None and not 0 < size < slot.shape[1]:
            size = slot.shape[1]
        symmetric = True if settings.get("sym") is True else None
        return Label(f"int{bit_width(settings.get('bits', 4))}", size, symmetric=symmetric, may_be_dense=True)

    return Declaration(file, label)


def settings_by_file(checkpoint: Checkpoint) -> Iterator[tuple[str, Document]]:
    """Yield each file that holds GPTQ settings, with those settings."""
    own = section(checkpoint.config, "quantization_config")
    if own.get("quant_method") in METHODS:
        yield CONFIG, own
    for file in SIDE_FILES:
        if "bits" in checkpoint.documents.get(file, {}):
            yield file, checkpoint.documents[file]


def _declarations(checkpoint: Checkpoint) -> list[Declaration]:
    return [_declaration(file, config) for file, config in settings_by_file(checkpoint)]


def _matrix_shape(reader: Reader, module: str, codes: Array) -> Shape:
    if codes.dtype != "I32":
        return codes.shape
    words, rows = codes.shape
    zeros = reader.peek(f"{module}.qzeros").shape
    bits = round(32 * zeros[-1] / rows) if zeros else 0
    return rows, words * 32 // (bits or 4)


def _relabel(model: Model, faults: Container[str]) -> dict[str, Document]:
    config = {**model.quantization_config}
    if config.get("quant_method") not in METHODS:
        config = {"quant_method": "gptq"}
    matrices = [matrix for matrix in model.matrices.values() if isinstance(matrix.format, Integer)]
    if len(sizes := {matrix.format.group_size for matrix in matrices}) == 1:
        config["group_size"] = sizes.pop()
    if len(widths := {32 // matrix.format.codes_per_word for matrix in matrices}) == 1:
        config["bits"] = widths.pop()
    config["sym"] = not any(matrix.zeros for matrix in matrices)
    config["desc_act"] = any(matrix.group_of_column for matrix in matrices)
    if "zero-point-convention" in faults:
        truth = "gptq_v2" if _labelled_offset(config) else "gptq"
        config["checkpoint_format"] = truth
        if "format" in config:
            config["format"] = truth
        config.pop("packing_format", None)
    return {CONFIG: config}


DIALECT = Dialect("gptq", _read_matrix, _read_experts, _declarations, _matrix_shape, relabel=_relabel)
