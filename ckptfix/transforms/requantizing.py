"""Quantize a matrix anew: to MXFP4 or int8 with the best scales, or to a neighbour's format by plain rounding."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from ckptfix.formats import quantize
from ckptfix.formats.floats import from_float32, is_column_major
from ckptfix.formats.packed import Packed, decode
from ckptfix.formats.rounding import round_to
from ckptfix.formats.schemes import Fp8, Integer, Mxfp4, Nvfp4, ceil_div
from ckptfix.models.model import Matrix
from ckptfix.storage.arrays import Array, Shape

# So many weights at a time stay in the cache between the decoding and the search.
_WEIGHTS_AT_ONCE = 1 << 18
# The MXFP4 scales of one projection of a 120B model, which are written after the codes of all its experts.
_MOST_KEPT_BYTES = 68_000_000

_kept_scales: "WeakKeyDictionary[_Search, np.ndarray]" = WeakKeyDictionary()
_keeping = threading.Lock()


class _Derived(Array):
    """An array that depends, row by row, on a whole matrix."""

    __slots__ = ("function", "matrix")

    def __init__(self, dtype: str, shape: Shape, function: Callable[[Packed], np.ndarray], matrix: Matrix) -> None:
        self.dtype, self.shape, self.function, self.matrix = dtype, shape, function, matrix

    @property
    def inputs(self) -> list[Array]:
        return [self.matrix.codes]

    def read(self) -> np.ndarray:
        return self.function(self.matrix.load())


@dataclass(frozen=True, eq=False)
class _Search:
    """The search for one matrix's scales. Its codes need them too, and leave them behind while there is room."""

    scheme: Mxfp4 | Integer
    scale_type: str

    def _by_bands(self, matrix: Packed, with_codes: bool) -> list[np.ndarray]:
        """The scales, and perhaps the codes."""
        found = []
        for _, _, band in matrix.bands(_WEIGHTS_AT_ONCE):
            values = decode(band, by_column=True)
            scales = quantize.best_scales(values, self.scheme)
            codes = [quantize.nearest_codes(values, scales, self.scheme)] if with_codes else []
            found.append([from_float32(scales, self.scale_type), *codes])
        axis = 0 if is_column_major(matrix.codes) else 1
        return [np.concatenate([part.T for part in parts], axis).T for parts in zip(*found, strict=True)]

    def codes(self, matrix: Packed) -> np.ndarray:
        scales, codes = self._by_bands(matrix, with_codes=True)
        with _keeping:
            has_room = sum(kept.nbytes for kept in _kept_scales.values()) + scales.nbytes <= _MOST_KEPT_BYTES
            if has_room and isinstance(self.scheme, Mxfp4):  # int8's are written only after all the codes of a shard.
                _kept_scales[self] = scales
        return codes

    def scales(self, matrix: Packed) -> np.ndarray:
        with _keeping:
            kept = _kept_scales.pop(self, None)
        return self._by_bands(matrix, with_codes=False)[0] if kept is None else kept


def requantized(scheme: Mxfp4 | Integer, matrix: Matrix) -> Matrix:
    """Quantize a matrix anew, with the scales that give the least squared error."""
    rows, columns = matrix.shape
    code_type, scale_type = ("U8", "F8_E8M0") if isinstance(scheme, Mxfp4) else ("I32", "BF16")
    search = _Search(scheme, scale_type)
    codes = _Derived(code_type, (rows, columns // scheme.codes_per_word), search.codes, matrix)
    scales = _Derived(scale_type, (rows, ceil_div(columns, scheme.group_size)), search.scales, matrix)
    return matrix.reformatted(scheme, codes, scales)


def can_quantize_like(neighbour: Matrix) -> bool:
    """Whether `quantized_like` has this matrix's format."""
    return neighbour.format == Fp8() or isinstance(neighbour.format, Integer | Nvfp4 | Mxfp4)


def quantized_like(neighbour: Matrix, matrix: Matrix) -> Matrix:
    """Round `matrix` to its neighbour's format."""
    scheme = neighbour.format
    rows, columns = matrix.shape
    if isinstance(scheme, Mxfp4):
        return requantized(scheme, matrix)
    assert isinstance(scheme, Integer | Nvfp4 | Fp8)
    scale_dtype = neighbour.scales.dtype if neighbour.scales else "F32"
    groups = (rows, ceil_div(columns, scheme.group_size or 1))

    def part(name: str, dtype: str, shape: Shape) -> Array:
        def rounded(packed: Packed) -> np.ndarray:
            return np.asarray(getattr(round_to(decode(packed), scheme, scale_dtype), name))

        return _Derived(dtype, shape, rounded, matrix)

    codes = part("codes", neighbour.codes.dtype, (rows, columns // scheme.codes_per_word))
    return replace(
        matrix.reformatted(scheme, codes, neighbour.scales and part("scales", scale_dtype, groups)),
        zeros=neighbour.zeros and part("zeros", "U8", groups),
        global_scale=neighbour.global_scale and part("global_scale", "F32", ()),
    )
