"""What a producer declared besides the weights: how the inputs are rounded, and the scales of the KV cache."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ckptfix.findings import finding
from ckptfix.formats.schemes import Format, Fp8, Nvfp4
from ckptfix.mappers.labels import Declaration, Label
from ckptfix.mappers.reader import Reader, unsupported
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Matrix
from ckptfix.storage.arrays import Array


def _fitting_label(reader: Reader, slot: Slot, matrix: Matrix) -> Label | None:
    """The first label for the matrix's own format. One for another format says nothing of it."""
    labels = (declaration.label(slot) for declaration in reader.declarations)
    return next((label for label in labels if label and label.format == matrix.stored_format.name), None)


def _labels(reader: Reader, matrices: dict[str, Matrix]) -> Iterator[tuple[str, Label]]:
    """The label of each quantized matrix. One that a list wrongly leaves out has the dynamic inputs of its like."""
    labels: dict[tuple[str, str, Format], Label | None] = {}
    unlabelled = []
    for name, matrix in matrices.items():
        if matrix.slices or (matrix.is_dense and not matrix.decoded_from):
            continue
        slot = reader.architecture.matrices[name]
        key = (slot.module, slot.role, matrix.stored_format)
        if key not in labels:
            labels[key] = _fitting_label(reader, slot, matrix)
        if label := labels[key]:
            yield name, label
        elif not matrix.input_scale:
            unlabelled.append(name)
    by_format: dict[Format, set[Label]] = defaultdict(set)
    for (_, _, scheme), label in labels.items():
        if label:
            by_format[scheme].add(label)
    for name in unlabelled:
        if len(peers := by_format[matrices[name].stored_format]) == 1:
            yield name, next(iter(peers))


def declare_activations(reader: Reader, matrices: dict[str, Matrix], dialect: str) -> None:
    """Apply the labels. A weight-only label is the truth, and input scales left in under it are not the model's."""
    unused: list[str] = []
    dropped: set[str] = set()
    for name, label in _labels(reader, matrices):
        matrix = matrices[name]
        if matrix.input_scale and label.input_scale is False:
            origin = matrix.input_scale.origin
            dropped.add(origin)
            # Engines make room for these and discard them.
            if dialect == "modelopt" and matrix.format in (Nvfp4(), Nvfp4(32), Fp8()):
                unused.append(origin)
            else:
                detail = "There are input scales, and the config says that the inputs have none."
                reader.findings.append(finding("tensor-leftover", origin, detail))
            matrix = matrices[name] = replace(matrix, input_scale=None)
        if label.input_format and (matrix.input_scale or not label.input_scale):
            matrices[name] = replace(matrix, input_format=label.input_format)
    if unused:
        reader.findings.append(finding("input-scale-unused", unused))
    if dropped:
        reader.claimed = {name: array for name, array in reader.claimed.items() if array.origin not in dropped}


def on_attention(name: str) -> str:
    """Return compressed-tensors' name for the scale that ModelOpt, and the model view, call `name`."""
    attention, _, scale = name.rsplit(".", 2)
    return f"{attention}.{scale}"


def is_kv_scale(name: str) -> bool:
    """Whether a tensor is a scale of the KV cache, by its name."""
    return name.endswith((".k_scale", ".v_scale", ".kv_scale"))


def _take_scale(reader: Reader, name: str) -> Array:
    array = reader.peek(name)
    if math.prod(array.shape) > 1 and array.shape[1:] == (1, 1):
        raise unsupported(array.origin, "The KV cache has a scale for each head; only one for each layer is read.")
    reader.pass_over(name.removesuffix("scale") + "zero_point")  # An FP8 cache is symmetric.
    return reader.take(name, array.shape if math.prod(array.shape) == 1 else ()).reshaped(())


def read_kv_scales(reader: Reader) -> dict[str, Array]:
    """Return the scales that are present, under ModelOpt's names."""
    scales = {}
    for attention in reader.architecture.attentions:
        for name in (f"{attention}.k_proj.k_scale", f"{attention}.v_proj.v_scale"):
            if name in reader or on_attention(name) in reader:
                scales[name] = _take_scale(reader, name if name in reader else on_attention(name))
    if reader.architecture.family.is_inferred:  # Its attention may have fused or latent projections.
        scales |= {name: _take_scale(reader, name) for name in list(reader.unclaimed) if is_kv_scale(name)}
    return scales


def declared_kv_cache(declarations: list[Declaration], has_scales: bool) -> str | None:
    """Return the KV cache format on which the configs agree. Failing that, the tensors decide."""
    declared = {declaration.kv_cache for declaration in declarations}
    agreed = declared.pop() if len(declared) == 1 else None
    return agreed or ("fp8" if has_scales else None)
