"""The formats that a matrix can have. Codes run along the input axis, lowest bits first."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ckptfix.formats.floats import E4M3_MAX, FP4_MAX, FP4_VALUES, to_float32
from ckptfix.formats.memory import unpack


class Format:
    """A weight is its code's value, less the zero point, times its group's scale and any global scale.

    `code_values` is all that a format needs in order to be decoded and compared. A vector kernel only makes that fast.
    """

    group_size: int = 0
    """The inputs that share a scale. With 0, a whole row does."""

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def codes_per_word(self) -> int:
        return 1

    @property
    def largest_code(self) -> float:
        """The largest magnitude that a code stands for."""
        return 1.0

    @property
    def zero_point(self) -> int:
        """That of a matrix which stores none."""
        return 0

    def code_values(self, words: np.ndarray) -> np.ndarray:
        """Return the float32 value of each code, as [out, in]."""
        raise NotImplementedError

    def groups(self, columns: int) -> int:
        """Count the scales of a row. The last group may be short."""
        return ceil_div(columns, self.group_size or columns)

    def describe(self) -> str:
        """Name the format with what its scales cover, such as `int4 g64 asymmetric`."""
        return f"{self.name} g{self.group_size}" if self.group_size else self.name


@dataclass(frozen=True)
class Dense(Format):
    """Plain floating-point values, with no scales."""

    dtype: str = "BF16"

    @property
    def name(self) -> str:
        return self.dtype.lower()

    def code_values(self, words: np.ndarray) -> np.ndarray:
        return to_float32(words, self.dtype)


class _E4m3Codes(Format):
    largest_code = E4M3_MAX

    def code_values(self, words: np.ndarray) -> np.ndarray:
        return to_float32(words, "F8_E4M3")


class _Fp4Codes(Format):
    codes_per_word = 2
    largest_code = FP4_MAX

    def code_values(self, words: np.ndarray) -> np.ndarray:
        return np.take(np.array(FP4_VALUES, np.float32) + 0, unpack(words, 4))  # Minus zero is zero, as in the kernels.


Fp8Scaling = Literal["tensor", "channel", "block"]


@dataclass(frozen=True)
class Fp8(_E4m3Codes):
    """E4M3 values times one global scale, a scale for each row, or one for each block of `block_rows` x a group."""

    scaling: Fp8Scaling = "tensor"
    block_rows: int = 1
    group_size: int = 0
    name = "fp8"

    def describe(self) -> str:
        if self.scaling == "block":
            return f"fp8 by block {self.block_rows}x{self.group_size}"
        return "fp8 by channel" if self.scaling == "channel" else "fp8"


@dataclass(frozen=True)
class Mxfp8(_E4m3Codes):
    """E4M3 values times a power of two (E8M0) for each group."""

    name = "mxfp8"
    group_size = 32


@dataclass(frozen=True)
class Nvfp4(_Fp4Codes):
    """FP4 codes in bytes, times an E4M3 scale for each group, times one global scale."""

    group_size: int = 16
    name = "nvfp4"


@dataclass(frozen=True)
class Mxfp4(_Fp4Codes):
    """FP4 codes in bytes, times a power of two (E8M0) for each group."""

    name = "mxfp4"
    group_size = 32


@dataclass(frozen=True)
class ScaledFp4(_Fp4Codes):
    """FP4 codes in bytes, times a bf16 scale for each group: Humming's form."""

    group_size: int = 16
    name = "fp4"


@dataclass(frozen=True)
class Integer(Format):
    """Unsigned codes in 32-bit words, less a zero point, times a scale for each group."""

    bits: int
    group_size: int
    symmetric: bool = True
    """The zero point is `midpoint` everywhere, and is not stored."""

    @property
    def name(self) -> str:
        return f"int{self.bits}"

    @property
    def codes_per_word(self) -> int:
        return 32 // self.bits

    @property
    def midpoint(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def largest_code(self) -> float:
        return self.midpoint

    @property
    def zero_point(self) -> int:
        return self.midpoint

    def code_values(self, words: np.ndarray) -> np.ndarray:
        return unpack(words, self.bits).astype(np.float32)

    def describe(self) -> str:
        return super().describe() + ("" if self.symmetric else " asymmetric")


FP8_BY_CHANNEL = Fp8("channel")
FP8_BY_BLOCK = Fp8("block", 128, 128)
"""The only block size that kernels take."""

SMALLEST_GROUP = 16
"""No producer gives fewer weights one scale."""
SMOOTHED = "smoothed"
"""Stands among a matrix's formats where a factor for each column multiplied its weights after they were rounded."""

NOISE = {
    SMOOTHED: 0.0,
    "f32": 0.0,
    "f16": 0.001,
    "bf16": 0.004,
    "int8": 0.03,
    "fp8": 0.05,
    "mxfp8": 0.05,
    "f8_e5m2": 0.08,
    "nvfp4": 0.14,
    "fp4": 0.14,
    "mxfp4": 0.19,
    "int4": 0.28,
}
"""The largest relative error that plain rounding to a format adds to a matrix."""
COMPENSATED_NOISE = NOISE | {"int8": 0.05, "fp8": 0.1, "mxfp8": 0.1}
COMPENSATED_NOISE |= {"nvfp4": 0.3, "fp4": 0.3, "mxfp4": 0.35, "int4": 0.42}
"""The same under GPTQ, which lowers the error of a layer's output by raising that of its weights."""


COARSE_NOISE = {"int8": 0.12, "int4": 0.448}
"""The same for integers in groups of more than 128, as with one scale for each row."""


def ceil_div(size: int, divisor: int) -> int:
    """Divide, rounding up."""
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    """Return the least multiple that is at least `size`."""
    return ceil_div(size, multiple) * multiple
