"""Give each matrix the activations that its producer declared, which its tensors alone do not show."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ckptfix.findings import finding
from ckptfix.formats.schemes import Format
from ckptfix.mappers.label import Label
from ckptfix.mappers.reader import Reader
from ckptfix.models.matrix import Matrix
from ckptfix.models.slots import Slot


def _fitting_label(reader: Reader, slot: Slot, matrix: Matrix) -> Label | None:
    """The first label for the matrix's own format. One for another format says nothing of it."""
    labels = (declaration.label(slot) for declaration in reader.declarations)
    return next((label for label in labels if label and label.format == matrix.stored_format.name), None)


def _labels(reader: Reader, matrices: dict[str, Matrix]) -> Iterator[tuple[str, Label]]:
    """The label of each quantized matrix. One that a list wrongly leaves out has the dynamic inputs of its like."""
    labels: dict[tuple[str, str, Format], Label | None] = {}
    unlabelled = []
    for name, matrix in matrices.items():
        if matrix.is_dense and not matrix.decoded_from:
            continue
        slot = reader.architecture.matrices[name]
        if (key := (slot.module, slot.role, matrix.stored_format)) not in labels:
            labels[key] = _fitting_label(reader, slot, matrix)
        if label := labels[key]:
            yield name, label
        elif not matrix.input_scale:
            unlabelled.append(name)
    by_format: dict[Format, set[Label]] = defaultdict(set)
    for (_, _, scheme), label in labels.items():
        by_format[scheme].update([label] if label else [])
    for name in unlabelled:
        if len(peers := by_format[matrices[name].stored_format]) == 1:
            yield name, next(iter(peers))


def _without_input_scale(reader: Reader, matrix: Matrix, dialect: str, unused: list[str]) -> Matrix:
    assert matrix.input_scale is not None
    if dialect == "modelopt" and matrix.format.name == "nvfp4":  # Engines make room for these, and discard them.
        unused.append(matrix.input_scale.origin)
    else:
        detail = "There are input scales, and the config says that the inputs have none."
        reader.findings.append(finding("tensor-leftover", matrix.input_scale.origin, detail))
    return replace(matrix, input_scale=None)


def with_declared_activations(reader: Reader, matrices: dict[str, Matrix], dialect: str) -> dict[str, Matrix]:
    """Apply the labels. A weight-only label is the truth, and input scales left in under it are not the model's."""
    changes: dict[str, Matrix] = {}
    unused: list[str] = []
    for name, label in _labels(reader, matrices):
        matrix = matrices[name]
        if matrix.input_scale and label.input_scale is False:
            matrix = changes[name] = _without_input_scale(reader, matrix, dialect, unused)
        if label.input_format and (matrix.input_scale or not label.input_scale):
            changes[name] = replace(matrix, input_format=label.input_format)
    if unused:
        reader.findings.append(finding("input-scale-unused", unused))
    dropped = {
        scale.origin for name in changes if (scale := matrices[name].input_scale) and not changes[name].input_scale
    }
    for name in [name for name, array in reader.claimed.items() if array.origin in dropped] if dropped else ():
        del reader.claimed[name]
    return matrices | changes if changes else matrices
