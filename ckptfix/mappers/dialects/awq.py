"""AutoAWQ's GEMM packing, which GPTQModel and auto-round also write: 32-bit words [in, out/8] in a shuffled order.

Its smoothing is already folded into the norms and projections, so only the packing differs from GPTQ's.
"""

from collections.abc import Container

import numpy as np

from ckptfix.formats.memory import bytes_to_words, contiguous, unpack
from ckptfix.formats.schemes import Integer, ceil_div
from ckptfix.mappers.dialects import dense, gptq
from ckptfix.mappers.labels import DENSE, Declaration, Label, Schema, any_value, bit_width, one_of
from ckptfix.mappers.linears import check_zero_points
from ckptfix.mappers.reader import Dialect, Reader, unsupported
from ckptfix.mappers.writing import dense_modules
from ckptfix.models.architecture import Slot
from ckptfix.models.model import Matrix, Model
from ckptfix.storage.arrays import Array, Computed, DerivedArray, Shape, View
from ckptfix.storage.checkpoint import CONFIG, Checkpoint
from ckptfix.storage.documents import Document, section, texts, whole_number

METHOD = "awq"

SETTINGS: Schema = {
    **gptq.SETTINGS,
    **any_value("zero_point w_bit q_group_size do_fuse fuse_max_seq_len modules_to_fuse"),
    "format": one_of("gemm"),
    "checkpoint_format": one_of("gemm"),
}

_PLACE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)
"""Which nibble of a word holds each of its eight outputs."""


def _unshuffled(words: np.ndarray) -> np.ndarray:
    """From [n, out/8] words to [n, out] codes."""
    codes = unpack(words, 4).reshape(len(words), -1, 8)
    return codes.take(_PLACE_OF_OUTPUT, axis=2).reshape(len(words), -1)


class _AlongInputs(DerivedArray):
    """Words [in, out/8], repacked as [out, in/8]."""

    __slots__ = ()

    def __init__(self, words: Array) -> None:
        self.base = words
        self.dtype = "I32"
        self.shape = (8 * words.shape[1], words.shape[0] // 8)

    def read(self) -> np.ndarray:
        codes = _unshuffled(contiguous(self.base.read()))
        return bytes_to_words((codes[0::2] | codes[1::2] << 4).T)

    def _rows(self, start: int, stop: int) -> Array:
        band = _AlongInputs(self.base[:, start // 8 : ceil_div(stop, 8)])
        return View(band, (range(start % 8, start % 8 + stop - start), range(self.shape[1])), transposed=False)


def is_packed_along_outputs(tensors: dict[str, Array]) -> bool:
    """Tell AWQ's `qweight` from GPTQ's, by the scales beside the first."""
    for name, words in tensors.items():
        if name.endswith(".qweight") and (scales := tensors.get(name.removesuffix("qweight") + "scales")):
            return len(words.shape) == len(scales.shape) == 2 and scales.shape[1] == 8 * words.shape[1]
    return False


def _read_matrix(reader: Reader, slot: Slot) -> Matrix:
    if dense.is_left_dense(reader, slot, "qweight"):
        return dense.read_matrix(reader, slot)
    name, (rows, columns) = slot.name, slot.shape
    if columns % 8:
        raise unsupported(f"{name}.qweight", f"AWQ weights with {columns} inputs, not a multiple of 8, are not read.")
    words = reader.take(f"{name}.qweight", (columns, reader.packed_length(f"{name}.qweight", rows, 8)), ("I32",))
    size = reader.group_size(f"{name}.scales", 0, columns)
    scales = reader.take(f"{name}.scales", (columns // size, rows))
    packed = reader.take(f"{name}.qzeros", (columns // size, rows // 8), ("I32",))
    zeros = Computed("U8", (rows, columns // size), lambda stored: _unshuffled(stored).T, packed)
    scheme = Integer(4, size, symmetric=False)
    matrix = Matrix(scheme, _AlongInputs(words), scales.T, zeros=zeros, bias=gptq.read_bias(reader, slot))
    if reader.has_data:
        check_zero_points(reader, matrix, zeros.read(), packed.origin)
    return matrix


def _matrix_shape(reader: Reader, module: str, codes: Array) -> Shape:
    return (8 * codes.shape[1], codes.shape[0]) if codes.dtype == "I32" else codes.shape


def is_declared(config: Document) -> bool:
    """Whether a quantization config asks for AWQ's packing."""
    return any(METHOD in str(config.get(key)).lower() for key in ("quant_method", "packing_format"))


def _declarations(checkpoint: Checkpoint) -> list[Declaration]:
    config = section(checkpoint.config, "quantization_config")
    if not is_declared(config):
        return []
    ignored = texts(config.get("modules_to_not_convert"))
    size = whole_number(config.get("group_size"))

    def label(slot: Slot) -> Label | None:
        if config.get("extra_config"):
            return None
        if any(entry in slot.name for entry in ignored):
            return DENSE
        group = size if size is None or size > 0 else slot.shape[1]
        return Label(f"int{bit_width(config.get('bits', 4))}", group, may_be_dense=not ignored or not slot.layer)

    return [Declaration(CONFIG, label, "modules_to_not_convert", tuple(ignored))]


def _relabel(model: Model, faults: Container[str]) -> dict[str, Document]:
    size = next(matrix for matrix in model.matrices.values() if not matrix.is_dense).format.group_size
    config = {"quant_method": METHOD, "version": "gemm", "bits": 4, "group_size": size, "zero_point": True}
    return {CONFIG: config | {"modules_to_not_convert": dense_modules(model)}}


DIALECT = Dialect(METHOD, _read_matrix, dense.read_experts, _declarations, _matrix_shape, relabel=_relabel)
