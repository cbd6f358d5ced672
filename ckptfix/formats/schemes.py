"""The formats that a matrix can have. Codes run along the input axis, lowest bits first."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dense:
    """Plain floating-point values, with no scales."""

    dtype: str = "BF16"
    group_size = 0
    codes_per_word = 1

    @property
    def name(self) -> str:
        return self.dtype.lower()


@dataclass(frozen=True)
class Fp8:
    """E4M3 values times one global scale."""

    name = "fp8"
    group_size = 0
    codes_per_word = 1


@dataclass(frozen=True)
class Nvfp4:
    """FP4 codes in bytes, times an E4M3 scale for each group, times one global scale."""

    group_size: int = 16
    name = "nvfp4"
    codes_per_word = 2


@dataclass(frozen=True)
class Mxfp4:
    """FP4 codes in bytes, times a power of two (E8M0) for each group."""

    name = "mxfp4"
    group_size = 32
    codes_per_word = 2


@dataclass(frozen=True)
class ScaledFp4:
    """FP4 codes in bytes, times a bf16 scale for each group: Humming's form."""

    group_size: int = 16
    name = "fp4"
    codes_per_word = 2


@dataclass(frozen=True)
class Integer:
    """Unsigned codes in 32-bit words, less a zero point, times a scale for each group. The last group may be short."""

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


Format = Dense | Fp8 | Nvfp4 | Mxfp4 | ScaledFp4 | Integer

SMALLEST_GROUP = 16
"""No producer gives fewer weights one scale."""
NOISE = {
    "f32": 0.0,
    "f16": 0.001,
    "bf16": 0.004,
    "int8": 0.03,
    "fp8": 0.05,
    "nvfp4": 0.14,
    "fp4": 0.14,
    "mxfp4": 0.19,
    "int4": 0.28,
}
"""The largest relative error that plain rounding to a format adds to a matrix."""
COMPENSATED_NOISE = NOISE | {"int8": 0.05, "fp8": 0.1, "nvfp4": 0.3, "fp4": 0.3, "mxfp4": 0.35, "int4": 0.42}
"""The same under GPTQ, which lowers the error of a layer's output by raising that of its weights."""


def describe(scheme: Format) -> str:
    """Name a format with its group size, such as `int4 g64 asymmetric`."""
    groups = f" g{scheme.group_size}" if scheme.group_size else ""
    zeros = " asymmetric" if isinstance(scheme, Integer) and not scheme.symmetric else ""
    return scheme.name + groups + zeros


def ceil_div(size: int, divisor: int) -> int:
    """Divide, rounding up."""
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    """Return the least multiple that is at least `size`."""
    return ceil_div(size, multiple) * multiple
