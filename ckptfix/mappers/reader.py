"""Hand out a checkpoint's tensors to a dialect, checking each against the config, and keep track of the rest."""

from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass, field

import numpy as np

from ckptfix.findings import Finding, Refusal, finding
from ckptfix.formats.floats import FLOATS, from_float32, to_float32
from ckptfix.mappers.labels import Declaration, Label
from ckptfix.models.architecture import Architecture, ExpertGroup, Slot
from ckptfix.models.model import GateUp, Matrix, Model
from ckptfix.storage.arrays import Array, Shape, cast, elementwise, relabelled, shared_name
from ckptfix.storage.checkpoint import Checkpoint
from ckptfix.storage.documents import Document
from ckptfix.storage.plan import PIECE_BYTES

# No weight has a scale of 2^32, nor one of 2^-95, so this tells an exponent from a value.
_SMALLEST_EXPONENT_BYTE = 32


def wrong_shape(array: Array, wanted: str) -> Refusal:
    """Build the error for a tensor whose shape or dtype is not the one wanted."""
    detail = f"The tensor is {array.dtype} {list(array.shape)}, where the config and its format imply {wanted}."
    return Refusal(finding("tensor-shape", array.origin, detail))


def unsupported(where: str | Sequence[str], detail: str) -> Refusal:
    """Build the error for a format that ckptfix does not read."""
    return Refusal(finding("format-unsupported", where, detail))


@dataclass(kw_only=True)
class Reader:
    """Holds the tensors that no matrix has claimed yet, and the findings made while reading."""

    architecture: Architecture = field(init=False)
    """Set once it is known, since an unknown model's is worked out from the unclaimed tensors."""
    unclaimed: dict[str, Array]
    quantization_config: Document
    has_data: bool
    gate_up: GateUp | None
    """The order that the user gave, which overrides the dialect's."""
    declarations: list[Declaration] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    claimed: dict[str, Array] = field(default_factory=dict)
    """The tensors that belong to the model, each as this dialect should have stored it."""
    zero_offset: int | None = None
    """What GPTQ's stored zero points lack, once that is decided for the whole checkpoint."""

    def __contains__(self, name: str) -> bool:
        return name in self.unclaimed

    def peek(self, name: str) -> Array:
        if name not in self.unclaimed:
            raise Refusal(finding("tensor-missing", name))
        return self.unclaimed[name]

    def take(self, name: str, shape: Shape, dtypes: Sequence[str] = FLOATS) -> Array:
        array = self.peek(name)
        if array.shape != shape or array.dtype not in dtypes:
            if ".experts." in name and len(shape) > 2 and array.shape[1:] == shape[1:] and array.dtype in dtypes:
                detail = f"The tensors hold {array.shape[0]} experts, and the config says {shape[0]}."
                where = (self.architecture.family.expert_count_key, array.origin)
                raise Refusal(finding("count-mismatch", where, detail))
            raise wrong_shape(array, f"{'/'.join(dtypes)} {list(shape)}")
        self.claimed[shared_name(name, array)] = array
        return self.unclaimed.pop(name)

    def pass_over(self, name: str) -> None:
        """Claim a tensor that says nothing new, if it is there."""
        if name in self.unclaimed:
            self.claimed[name] = self.unclaimed.pop(name)

    def label(self, slot: Slot) -> Label | None:
        """What the first config says of a matrix. It decides only what the tensors leave open."""
        return self.declarations[0].label(slot) if self.declarations else None

    def bias(self, slot: Slot) -> Array | None:
        return self.take(f"{slot.name}.bias", slot.shape[:1]) if slot.has_bias else None

    def packed_length(self, name: str, length: int, per_word: int) -> int:
        if length % per_word:
            raise wrong_shape(self.peek(name), f"a length of {length}, which does not pack in {per_word}s")
        return length // per_word

    def group_size(self, name: str, axis: int, length: int, allowed: Collection[int] = ()) -> int:
        """From the number of scales along `axis`, for a matrix with `length` inputs."""
        array = self.peek(name)
        groups = array.shape[axis] if len(array.shape) >= 2 else 0
        if groups and length % groups == 0 and (not allowed or length // groups in allowed):
            return length // groups
        sizes = f" of {' or '.join(map(str, allowed))}" if allowed else ""
        raise wrong_shape(array, f"one scale for each group{sizes} among {length} inputs")

    def scalars(self, name: str, *shapes: Shape) -> Array:
        """Float32 of one of these shapes, or a scalar, which may be stored as [] or [1]."""
        array = self.peek(name)
        single = set(array.shape) <= {1} and array.shape not in shapes
        if not single and array.shape not in shapes:
            raise wrong_shape(array, " or ".join(["a scalar", *(str(list(shape)) for shape in shapes)]))
        array = self.take(name, array.shape, (*FLOATS, "F64"))
        array = array if array.dtype == "F32" else self._reencode(name, "F32")
        return array.reshaped(()) if single else array

    def float_scalar(self, name: str) -> Array:
        """A scalar as float32, in a dialect that stores it in the model's own dtype."""
        shape = self.peek(name).shape
        return cast(self.take(name, shape if set(shape) <= {1} else ()).reshaped(()), "F32")

    def optional_scalars(self, name: str, *shapes: Shape) -> Array | None:
        return self.scalars(name, *shapes) if name in self else None

    def e4m3_scales(self, name: str, shape: Shape) -> Array:
        array = self.take(name, shape, ("F8_E4M3", "U8", *FLOATS))
        if array.dtype in FLOATS:
            return self._reencode(name, "F8_E4M3")
        if array.dtype == "U8":
            self.findings.append(finding("scale-encoding", array.origin, "FP8 scales are stored as U8."))
        self.claimed[name] = relabelled(array, "F8_E4M3")
        return self.claimed[name]

    def e8m0_scales(self, name: str, shape: Shape) -> Array:
        array = self.take(name, shape, ("U8", "F8_E8M0", *FLOATS))
        if array.dtype == "F8_E8M0":  # vLLM's parameter is U8, and copying into it would cast the values.
            self.findings.append(finding("scale-encoding", array.origin, "Exponents are stored as F8_E8M0, not U8."))
        exponents = self._reencode(name, "F8_E8M0") if array.dtype in FLOATS else relabelled(array, "F8_E8M0")
        self.claimed[name] = relabelled(exponents, "U8")
        return exponents

    def _reencode(self, name: str, dtype: str) -> Array:
        """The values of a claimed tensor in their format's dtype, if that is exact."""
        array = self.claimed[name]

        def holds(test: Callable[[np.ndarray], bool]) -> bool:
            pieces = array.pieces(PIECE_BYTES // 4) if self.has_data else ()
            return all(test(to_float32(piece.read(), array.dtype)) for piece in pieces)

        def encode(values: np.ndarray) -> np.ndarray:
            return values.astype(np.uint8) if exponents else from_float32(values, dtype)

        def are_exact(values: np.ndarray) -> bool:
            return np.array_equal(to_float32(encode(values), dtype), values, equal_nan=True)

        # Floats in place of E8M0 are either the powers of two, or the exponent bytes after a cast.
        exponents = dtype == "F8_E8M0" and holds(_are_exponents)
        if not exponents and not holds(are_exact):
            raise wrong_shape(array, f"{dtype}, which cannot hold its values")
        self.findings.append(finding("scale-encoding", array.origin, f"{dtype} scales are stored as {array.dtype}."))
        self.claimed[name] = elementwise(array, dtype, lambda stored: encode(to_float32(stored, array.dtype)))
        return self.claimed[name]


def _are_exponents(values: np.ndarray) -> bool:
    whole = np.array_equal(values, np.clip(np.rint(values), 0, 255))
    return whole and bool(values.max(initial=0) >= _SMALLEST_EXPONENT_BYTE)


@dataclass(frozen=True)
class Dialect:
    """How one family of producers names and lays out its tensors, and what its config claims."""

    name: str
    read_matrix: Callable[[Reader, Slot], Matrix]
    read_experts: Callable[[Reader, ExpertGroup], dict[str, Matrix] | None]
    """The experts of one layer, or None where they are stored one matrix at a time."""
    declarations: Callable[[Checkpoint], list[Declaration]]
    """Empty where no config names this dialect."""
    matrix_shape: Callable[[Reader, str, Array], Shape] = lambda reader, module, codes: codes.shape
    """A module's [out, in], from its codes and the tensors beside them, for a model that no config describes."""
    write_matrix: Callable[[str, Matrix], dict[str, Array] | None] = lambda name, matrix: None
    """The tensors of a quantized matrix, or None for a format that ckptfix reads in this dialect but does not write."""
    relabel: Callable[[Model, Container[str]], dict[str, Document]] | None = None
    """The quantization configs that are true to the model, by file, given the codes of the faults in the old ones."""
    write_kv_scale: Callable[[str, Array], dict[str, Array]] = lambda name, scale: {name: scale}
