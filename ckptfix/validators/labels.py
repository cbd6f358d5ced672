"""Check each quantization config against the tensors, and against the other configs."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from ckptfix.findings import Finding, finding
from ckptfix.formats.memory import contiguous, unpack
from ckptfix.formats.schemes import Integer, Nvfp4, describe
from ckptfix.mappers.dialect import Declaration, Label
from ckptfix.mappers.reading import Reading
from ckptfix.models.architecture import Slot
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.storage.checkpoint import CONFIG, QUANTIZATION_FILES

_KEY = "quantization_config"
_LARGEST_FP4_CODE = 7


def _has_lost_scales(model: Model, matrix: Matrix, declared_size: int, sizes: Counter[int]) -> bool:
    """Whether it is the scales, and not the config, that have the wrong group size. Relabelling would hide that."""
    if sizes[declared_size]:
        return model.dialect != "gptq"  # GPTQ's g_idx has already vouched for its groups.
    if not model.has_data or not isinstance(matrix.format, Nvfp4) or declared_size != 16:
        return False
    # Each group's largest weight gets the largest code. In true groups of 32, many halves would have none.
    magnitudes = contiguous(unpack(matrix.codes[:64].read(), 4)) & _LARGEST_FP4_CODE
    return bool(np.mean(magnitudes.reshape(-1, 16).max(axis=1) == _LARGEST_FP4_CODE) > 0.95)


def _check_matrix(
    model: Model, slot: Slot, label: Label, declaration: Declaration, sizes: Counter[int]
) -> Finding | None:
    matrix, file, key = model.matrices[slot.name], declaration.file, declaration.list_key
    scheme, is_dense = matrix.stored_format, matrix.is_dense and not matrix.decoded_from
    if is_dense or label.format == "dense":
        if is_dense == (label.format == "dense") or label.may_be_dense:
            return None
        truth, claim = ("dense", "quantized") if is_dense else ("quantized", "dense")
        detail = f"{file} has these modules as {claim}, and they are {truth}."
        return finding("exclude-list-wrong", (file, key, slot.module, matrix.codes.origin), detail)
    size = min(scheme.group_size, slot.shape[1])
    if label.format == scheme.name and label.group_size and size != min(label.group_size, slot.shape[1]):
        if matrix.scales and _has_lost_scales(model, matrix, label.group_size, sizes):
            detail = f"The scales are for groups of {size}, and the codes were made in groups of {label.group_size}."
            return finding("tensor-shape", matrix.scales.origin, detail)
    elif label.format == scheme.name:
        if label.input_scale and not matrix.input_scale and (slot.expert is None or not _block_has_inputs(model, slot)):
            return finding("weight-only-mislabelled", (file, "quant_algo", slot.module))
        if isinstance(scheme, Integer) and label.symmetric is False and scheme.symmetric:
            return finding("tensor-missing", f"{slot.name}.weight_zero_point")
        if not (isinstance(scheme, Integer) and label.symmetric and not scheme.symmetric):
            return None
    claim = label.format + (f" g{label.group_size}" if label.group_size else "") + " symmetric" * bool(label.symmetric)
    return finding(
        "label-mismatch", (file, slot.module), f"{file} says {claim}, and the tensors are {describe(scheme)}."
    )


def _block_has_inputs(model: Model, slot: Slot) -> bool:
    block = next(block for block in model.architecture.blocks if block.name == slot.module)
    return any(model.matrices[name].input_scale for name in block.matrices())


def _check_lists(model: Model, declaration: Declaration) -> Iterator[Finding]:
    wrong = "backbone." if model.architecture.is_gpt_oss else "model."
    if entries := [entry for entry in declaration.listed if entry.startswith(wrong)]:
        detail = f"{declaration.file} lists modules under {wrong[:-1]}, a prefix that no tensor has."
        yield finding("exclude-list-wrong", (declaration.file, *entries), detail, severity="warning")
    absent = [name for name in model.architecture.kv_scale_names() if name not in model.kv_scales]
    if absent and (declaration.kv_fp8 or (declaration.kv_fp8 is not None and model.kv_scales)):
        yield finding("kv-scales-missing", (declaration.file, "kv_cache_quant_algo", *absent))
    elif model.kv_scales and declaration.kv_fp8 is False:
        detail = f"There are KV scales, and {declaration.file} declares no FP8 KV cache."
        yield finding("label-mismatch", (declaration.file, "kv_cache_quant_algo"), detail, severity="warning")


def _check_presence(reading: Reading) -> Iterator[Finding]:
    documents, declared = reading.checkpoint.documents, {declaration.file for declaration in reading.declarations}
    claims = [file for file in QUANTIZATION_FILES if file in documents] + [CONFIG] * bool(documents[CONFIG].get(_KEY))
    if reading.model.dialect == "dense" and claims:
        yield finding("label-mismatch", (*claims, _KEY), "A config says that the model is quantized, and it is dense.")
    elif reading.model.dialect != "dense" and (not declared or (CONFIG in claims and CONFIG not in declared)):
        detail = f"The tensors are in the {reading.model.dialect} layout, and config.json does not say so."
        yield finding("label-mismatch", (CONFIG, _KEY), detail)


def _representatives(model: Model) -> list[Slot]:
    """One matrix for each thing that a label could get wrong, so that 6,000 like experts are judged once."""
    chosen: dict[tuple[object, ...], Slot] = {}
    for slot in model.slots():
        matrix = model.matrices[slot.name]
        chosen.setdefault((slot.module, slot.role, matrix.stored_format, matrix.input_scale is None), slot)
    return list(chosen.values())


def check_labels(reading: Reading) -> Iterator[Finding]:
    model, slots = reading.model, _representatives(reading.model)
    yield from _check_presence(reading)
    labels = [[declaration.label(slot) for slot in slots] for declaration in reading.declarations]
    for declaration, own in zip(reading.declarations, labels, strict=True):
        labelled = [(slot, label) for slot, label in zip(slots, own, strict=True) if label]
        formats = [(model.matrices[slot.name].format, label) for slot, label in labelled]
        sizes = Counter(scheme.group_size for scheme, label in formats if scheme.group_size == label.group_size)
        yield from filter(None, (_check_matrix(model, slot, label, declaration, sizes) for slot, label in labelled))
        yield from _check_lists(model, declaration)
    for declaration, own in zip(reading.declarations[1:], labels[1:], strict=True):
        differing = [slot.module for slot, a, b in zip(slots, labels[0], own, strict=True) if a and b and a != b]
        if differing or declaration.kv_fp8 != reading.declarations[0].kv_fp8:
            yield finding("label-conflict", (reading.declarations[0].file, declaration.file, *differing))
