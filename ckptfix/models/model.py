"""A whole model, lazily: its matrices, each logically [out, in], and its other tensors, under transformers' names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from math import prod
from typing import Literal

import numpy as np

from ckptfix.formats.floats import E4M3_MAX, FP4_MAX
from ckptfix.formats.packed import Packed, decode, widen_scales
from ckptfix.formats.schemes import SMOOTHED, Dense, Format
from ckptfix.models.architecture import Architecture, Slot
from ckptfix.storage.arrays import Array, Computed, cast, floats, join_rows, scalar
from ckptfix.storage.documents import Document, section, whole_number

GateUp = Literal["interleaved", "gate-first", "up-first"]
GATE_UP_ORDERS: tuple[GateUp, ...] = ("interleaved", "gate-first", "up-first")
_ROW_PARTS = ("codes", "scales", "zeros", "bias")
_UNQUANTIZED = ("f32", "f16", "bf16")
_LARGEST_INPUT_CODES = {"nvfp4": E4M3_MAX * FP4_MAX, "int8": 127.0}
RECORD = "ckptfix"
"""The key of config.json under which `convert` notes what a reader must undo or allow for."""
PLUGIN_DIALECTS = ("nvfp4", "marlin", "cutlass")
"""The layouts that an engine loads only through the ckptfix plugin."""
WEIGHT_ONLY_DIALECTS = ("nvfp4", "marlin")
"""The plugin serves these on Marlin whatever the GPU, and Marlin reads no input scale."""


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    """The codes, scales and bias of one linear layer. Nothing is read until it is decoded."""

    format: Format
    codes: Array
    """[out, in / codes_per_word]; for a dense matrix, the values."""
    scales: Array | None = None
    """[out, groups]"""
    _: KW_ONLY
    zeros: Array | None = None
    """U8 [out, groups]"""
    global_scale: Array | None = None
    """A float32 multiplier: a scalar, or [out] where two matrices were fused."""
    input_scale: Array | None = None
    input_format: str | None = None
    """What the producer rounds the inputs to, unless it is the weights' own format with a static scale."""
    input_factors: Array | None = None
    """[in]. They multiply the inputs, and so the columns: the `pre_quant_scale` of AWQ and SmoothQuant."""
    group_of_column: Array | None = None
    """[in], only where the columns are not grouped in order."""
    bias: Array | None = None
    earlier_formats: tuple[str, ...] = ()
    """The formats that these values went through before this one, each of which added its noise."""
    decoded_from: Format | None = None
    """The format on disk, where it is one that can only be decoded on reading."""
    slices: Mapping[str, Matrix] | None = None
    """The linear layers on disk, by their names, where these are their decoded rows one after another."""

    @classmethod
    def dense(cls, values: Array, bias: Array | None = None) -> Matrix:
        return cls(Dense(values.dtype), values, bias=bias)

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * self.format.codes_per_word

    @property
    def is_dense(self) -> bool:
        return isinstance(self.format, Dense)

    @property
    def history(self) -> tuple[str, ...]:
        """The names of all the formats that the values have been through, this one last."""
        smoothing = (SMOOTHED,) if self.input_factors else ()
        return (*self.earlier_formats, *smoothing, self.format.name)

    @property
    def was_quantized(self) -> bool:
        return any(name not in _UNQUANTIZED for name in self.history)

    @property
    def roundings(self) -> int:
        """How many quantized formats the values have been through."""
        return sum(name not in (*_UNQUANTIZED, SMOOTHED) for name in self.history)

    @property
    def stored_format(self) -> Format:
        return self.decoded_from or self.format

    @property
    def activations(self) -> str | None:
        """The format that the inputs are rounded to: by `input_scale`, or else by a scale found at run time."""
        return self.input_format or (self.format.name if self.input_scale else None)

    @property
    def largest_input_code(self) -> float:
        return _LARGEST_INPUT_CODES.get(self.activations or "", E4M3_MAX)

    def largest_input(self) -> float:
        """The largest activation that the input scale leaves room for."""
        assert self.input_scale is not None
        return scalar(self.input_scale) * self.largest_input_code

    def map_rows(self, function: Callable[[Array], Array]) -> Matrix:
        """Apply one rearrangement to everything that has a row for each output: codes, scales, zeros and bias."""
        names = (*_ROW_PARTS, "global_scale") if self.global_scale and self.global_scale.shape else _ROW_PARTS
        changes = {name: function(part) for name in names if (part := getattr(self, name)) is not None}
        return replace(self, **changes)  # type: ignore[arg-type]

    def rows(self, cut: slice) -> Matrix:
        return self.map_rows(lambda part: part[cut])

    def load(self) -> Packed:
        scales = None
        if self.global_scale is not None:
            scales = np.broadcast_to(floats(self.global_scale).reshape(-1, 1), (self.shape[0], 1))
        if self.scales is not None:
            scales = widen_scales(self.scales.read(), self.scales.dtype, scales)
        zeros, order = (None if part is None else part.read() for part in (self.zeros, self.group_of_column))
        factors = None if self.input_factors is None else floats(self.input_factors)
        return Packed(self.format, self.codes.read(), scales, zeros, order, factors)

    def decoded(self, dtype: str = "F32", by_column: bool | None = None) -> Array:
        """The values as F32 or BF16. `by_column` asks for a memory order, to spare the caller a transposition."""
        return self.codes if self.format == Dense(dtype) else _Decoded(self, dtype, by_column)

    def as_dense(self, dtype: str = "F32") -> Array:
        """The values as they are stored if they are dense, or else decoded to this dtype."""
        return self.codes if self.is_dense else self.decoded(dtype)

    def first_rows(self, count: int) -> np.ndarray:
        """Read the values of the first rows, as float32."""
        return self.rows(slice(count)).decoded().read()

    def reformatted(self, scheme: Format, codes: Array, scales: Array | None = None) -> Matrix:
        """Other codes for the same weights, with a note of the format that they leave behind."""
        earlier_formats = self.earlier_formats if self.format.name in _UNQUANTIZED else self.history
        return Matrix(scheme, codes, scales, bias=self.bias, earlier_formats=earlier_formats)


class _Decoded(Array):
    __slots__ = ("by_column", "matrix")

    def __init__(self, matrix: Matrix, dtype: str, by_column: bool | None) -> None:
        self.matrix, self.dtype, self.shape, self.by_column = matrix, dtype, matrix.shape, by_column

    @property
    def inputs(self) -> Sequence[Array]:
        return (self.matrix.codes,)

    @property
    def reads_by_row(self) -> bool:
        return self.matrix.codes.reads_by_row

    def read(self) -> np.ndarray:
        return decode(self.matrix.load(), self.dtype, self.by_column)

    def _rows(self, start: int, stop: int) -> Array:
        return _Decoded(self.matrix.rows(slice(start, stop)), self.dtype, self.by_column)


def scaled(matrix: Matrix, rows: np.ndarray | None = None, columns: np.ndarray | None = None) -> Matrix:
    """Return the decoded matrix with a float32 factor for each row, and its bias, or for each column."""
    factors = np.asarray(columns if rows is None else rows[:, None])
    values = Computed("F32", matrix.shape, lambda decoded: decoded * factors, matrix.decoded(), rowwise=rows is None)
    bias = matrix.bias
    if bias and rows is not None:
        bias = Computed("F32", bias.shape, lambda stored: stored * rows, cast(bias, "F32"))
    return Matrix(Dense("F32"), values, bias=bias, earlier_formats=matrix.history)


def split(fused: Matrix, order: GateUp = "interleaved") -> tuple[Matrix, Matrix]:
    """Cut a fused matrix into gate and up."""

    def half(cut: slice) -> Matrix:
        matrix = fused.rows(cut)
        scale = matrix.global_scale
        return replace(matrix, global_scale=scale[0]) if scale and scale.shape else matrix

    if order == "interleaved":
        return half(slice(0, None, 2)), half(slice(1, None, 2))
    rows = fused.shape[0]
    first, second = half(slice(0, rows // 2)), half(slice(rows // 2, rows))
    return (first, second) if order == "gate-first" else (second, first)


def can_fuse(gate: Matrix, up: Matrix) -> bool:
    """Whether gate and up have one format and one order of columns."""
    if gate.format != up.format or gate.input_factors is not up.input_factors:
        return False
    first, second = gate.group_of_column, up.group_of_column
    if first is None or second is None:
        return first is second
    return first is second or np.array_equal(first.read(), second.read())


def fuse(gate: Matrix, up: Matrix, order: GateUp = "interleaved") -> Matrix:
    """Join gate and up, which must pass `can_fuse`. If they were cut from one matrix in this order, it is that one."""
    first, second = (up, gate) if order == "up-first" else (gate, up)

    def join(upper: Array, lower: Array) -> Array:
        if upper.dtype != lower.dtype:
            upper, lower = cast(upper, "F32"), cast(lower, "F32")
        return join_rows(upper, lower, order == "interleaved")

    def by_row(scale: Array) -> Array:
        return Computed("F32", gate.shape[:1], lambda value: np.full(gate.shape[0], value), scale)

    parts = {name: join(part, getattr(second, name)) for name in _ROW_PARTS if (part := getattr(first, name))}
    if first.global_scale and second.global_scale and first.global_scale is not second.global_scale:
        parts["global_scale"] = join(by_row(first.global_scale), by_row(second.global_scale))
    return replace(first, **parts)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Model:
    """A model's matrices and other tensors, whatever dialect they were read from."""

    architecture: Architecture
    matrices: Mapping[str, Matrix]
    tensors: Mapping[str, Array]
    kv_scales: Mapping[str, Array] = field(default_factory=dict)
    orders: Mapping[str, Array] = field(default_factory=dict)
    """For each reordered expert, by the name of its down projection: the original index of each intermediate unit."""
    dialect: str = "dense"
    """The mapper that read it."""
    quantization_config: Document = field(default_factory=dict)
    """As stored, whether or not it is true to the tensors."""
    has_data: bool = True
    kv_cache: str | None = None
    """The format that the producer chose for the KV cache, such as `fp8`. With no `kv_scales`, the scales are 1."""

    @property
    def config(self) -> Document:
        """config.json, less its quantization config. In a wrapped model, the language model's part of it."""
        return self.architecture.config

    @property
    def record(self) -> Document:
        return section(self.config, RECORD)

    @property
    def original_config(self) -> Document:
        """The config before any padding. The epsilon is worked back from the stored one, so that an edit shows."""
        family = self.architecture.family
        recorded = section(self.record, "original")
        sized = (*family.size_keys.values(), *family.layer_config_keys)
        sizes = {key: recorded[key] for key in sized if key in recorded}
        original = {**self.config, **sizes, RECORD: {"quantized_as": self.record.get("quantized_as")}}
        hidden = whole_number(original["hidden_size"]) or self.architecture.sizes["hidden"]
        for key in family.epsilon_keys:
            stored = self.config.get(key)
            if key in recorded and isinstance(stored, float):
                original[key] = float(f"{stored * self.architecture.sizes['hidden'] / hidden:.12g}")
        return original

    @property
    def weight_count(self) -> int:
        return sum(prod(matrix.shape) for matrix in self.matrices.values())

    @property
    def stored_bytes(self) -> int:
        """Those of the matrices' codes, by which progress is counted."""
        return sum(matrix.codes.nbytes for matrix in self.matrices.values())

    def slots(self, *kinds: str) -> list[Slot]:
        """The places of the matrices of these kinds, or of all."""
        slots = self.architecture.matrices
        return [slots[name] for name in self.matrices if not kinds or slots[name].kind in kinds]

    def names(self, *kinds: str) -> list[str]:
        """The names of the matrices of these kinds."""
        return [slot.name for slot in self.slots(*kinds)]

    def select(self, names: Iterable[str]) -> list[Matrix]:
        return [self.matrices[name] for name in names]

    def array(self, name: str) -> Array:
        """The tensor of this name, or the codes of the matrix."""
        return self.tensors[name] if name in self.tensors else self.matrices[name].codes

    def has_format(self, *kinds: type[Format]) -> bool:
        """Whether any matrix has one of these kinds of format."""
        return any(isinstance(matrix.format, kinds) for matrix in self.matrices.values())

    def served_experts(self) -> list[Matrix]:
        """The routed experts' matrices, less those of MTP layers, which only speculative decoding loads."""
        return [self.matrices[slot.name] for slot in self.slots("experts") if not slot.is_mtp]

    def modules(self) -> dict[str, list[str]]:
        """The matrices of each module that a quantization config can name."""
        modules: dict[str, list[str]] = {}
        for slot in self.slots():
            modules.setdefault(slot.module, []).append(slot.name)
        return modules

    def with_matrices(self, changes: Mapping[str, Matrix]) -> Model:
        """This very model if nothing changes, so that a caller can tell."""
        if all(self.matrices[name] is matrix for name, matrix in changes.items()):
            return self
        return replace(self, matrices={**self.matrices, **changes})

    def mapped(self, function: Callable[[Matrix], Matrix], names: Iterable[str] | None = None) -> Model:
        chosen = self.matrices if names is None else names
        return self.with_matrices({name: function(self.matrices[name]) for name in chosen})

    def units(self, names: Iterable[str] | None = None) -> list[tuple[str, ...]]:
        """The matrices one by one, but stacked gate with up: they are mostly interleaved, and slow to read apart."""
        chosen = self.matrices if names is None else dict.fromkeys(names)
        fused_sets = self.architecture.fused_sets() if self.architecture.family.stacks_experts else ()
        pairs = {gate: (gate, up) for gate, up, *others in fused_sets if not others and gate in chosen and up in chosen}
        taken = {up for _, up in pairs.values()}
        return [pairs.get(name, (name,)) for name in chosen if name not in taken]

    def mapped_fused(self, function: Callable[[Matrix], Matrix], names: Iterable[str]) -> Model:
        """As `mapped`, for a function that treats each row alike and costs enough to be worth one pass over both."""
        changes: dict[str, Matrix] = {}
        for unit in self.units(names):
            matrices = self.select(unit)
            fusable = len(unit) == 2 and (self.has_data or not matrices[0].group_of_column) and can_fuse(*matrices)
            results = split(function(fuse(matrices[0], matrices[1]))) if fusable else map(function, matrices)
            changes.update(zip(unit, results, strict=True))
        return self.with_matrices(changes)
