"""The element types of safetensors in numpy, which has no bf16 or FP8 and so holds them as their bits."""

import numpy as np

CONTAINERS: dict[str, np.dtype] = {
    name: np.dtype(container)
    for container, names in {
        "u1": ("U8", "BOOL", "F8_E4M3", "F8_E5M2", "F8_E8M0"),
        "i1": ("I8",),
        "<u2": ("U16", "BF16"),
        "<i2": ("I16",),
        "<f2": ("F16",),
        "<u4": ("U32",),
        "<i4": ("I32",),
        "<f4": ("F32",),
        "<u8": ("U64",),
        "<i8": ("I64",),
        "<f8": ("F64",),
    }.items()
    for name in names
}
FLOATS = ("BF16", "F16", "F32")
DENSE_WEIGHTS = (*FLOATS, "F8_E5M2")
"""The dtypes of weights that need no scales. E5M2 has float16's range, and holds dequantized MXFP4 exactly."""
E4M3_MAX = 448.0
E4M3_MAX_BYTE = 0x7E
E4M3_NAN = 0x7F
E8M0_ONE = 127
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
FP4_MAX = 6.0


def _e4m3_values() -> np.ndarray:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
    values[E4M3_NAN] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


E4M3_VALUES = _e4m3_values()
E8M0_VALUES = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)
_E5M2_VALUES = (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32)
_TABLES = {"F8_E4M3": E4M3_VALUES, "F8_E5M2": _E5M2_VALUES, "F8_E8M0": E8M0_VALUES}
# The bits of infinity, or of NaN where there is no infinity. Nothing above them is finite.
_FIRST_NON_FINITE = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000, "F8_E4M3": E4M3_NAN, "F8_E5M2": 0x7C}


def look_up(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `table[indices]`, in the memory order of `indices`."""
    return look_up(table, indices.T).T if is_column_major(indices) else table.take(indices, mode="wrap")


def is_column_major(values: np.ndarray) -> bool:
    """Whether a matrix lies in memory column by column."""
    return values.ndim == 2 and min(values.shape) > 1 and 0 < values.strides[0] < values.strides[1]


def to_float32(stored: np.ndarray, dtype: str) -> np.ndarray:
    """Decode stored elements of this safetensors dtype."""
    if dtype == "BF16":
        return np.asarray(stored.astype(np.uint32) << np.uint32(16)).view(np.float32)
    if dtype in _TABLES:
        return np.asarray(look_up(_TABLES[dtype], stored))
    return stored.astype(np.float32, copy=False)


def from_float32(values: np.ndarray, dtype: str) -> np.ndarray:
    """Round to nearest, ties to even. E4M3 saturates, and E8M0 is for values that are powers of two."""
    if dtype == "BF16":
        bits = values.view(np.uint32)
        rounded = (bits + (np.uint32(0x7FFF) + ((bits >> 16) & 1))) >> 16
        return np.where(np.isnan(values), np.uint32(0x7FC0), rounded).astype(np.uint16)
    if dtype == "F8_E8M0":
        return (values.view(np.uint32) >> 23).astype(np.uint8)
    if dtype == "F8_E4M3":
        magnitude = np.minimum(np.abs(np.nan_to_num(values)), E4M3_MAX)
        exponent = np.frexp(np.maximum(magnitude, 2.0**-6))[1]
        byte = (exponent + 5) * 8 + np.rint(np.ldexp(magnitude, 4 - exponent))
        codes: np.ndarray = (np.where(np.isnan(values), E4M3_NAN, byte) + 128 * np.signbit(values)).astype(np.uint8)
        return codes
    with np.errstate(over="ignore"):
        return values.astype(CONTAINERS[dtype], copy=False)


def largest_magnitude(stored: np.ndarray, dtype: str) -> float:
    """Return the largest absolute value, or infinity if any is not finite. Floats order as their bits do."""
    if dtype == "F8_E8M0":
        return float(np.nan_to_num(E8M0_VALUES[stored.max(initial=0)], nan=np.inf, posinf=np.inf))
    size = stored.itemsize
    positive = int(stored.view(f"i{size}").max(initial=0))
    negative = int(stored.view(f"u{size}").max(initial=0)) - (1 << (8 * size - 1))
    bits = max(positive, negative)
    if bits >= _FIRST_NON_FINITE[dtype]:
        return float("inf")
    return float(to_float32(np.array([bits], f"u{size}").view(stored.dtype), dtype)[0])


def is_usable_scale(value: float) -> bool:
    """Whether a global or input scale is positive and finite, and so is its float32 reciprocal."""
    largest = float(np.finfo(np.float32).max)
    return 1 / largest < value <= largest
