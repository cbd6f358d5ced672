"""A small case for each kernel, on which newly compiled code must agree with the plain definition to be used."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

import numpy as np

from ckptfix.formats import kernels
from ckptfix.formats.floats import from_float32
from ckptfix.formats.kernels.machine import link
from ckptfix.formats.layouts import from_marlin_tiles, to_marlin_tiles
from ckptfix.formats.memory import bytes_to_words, transposed_in_memory, words_to_bytes
from ckptfix.formats.packed import Packed, decode, sum_differences
from ckptfix.formats.quantize import INT8, best_scales, nearest_codes
from ckptfix.formats.schemes import FP8_BY_BLOCK, Dense, Format, Integer, Mxfp4, Nvfp4

# An odd number of rows, and lines longer than a stretch, so that the kernels' ends and seams are run too.
_ROWS, _COLUMNS = 17, kernels.STRETCH + 64
_SUMS_TOLERANCE = 1e-4


def _bytes(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def _weights(rows: int = _ROWS) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((rows, _COLUMNS), np.float32)


def _matrices() -> Iterator[Packed]:
    """Every format that has a kernel, in both memory orders, and with lines that fill their last step or do not."""
    for rows, order in ((_ROWS, "C"), (_ROWS, "F"), (kernels.STEP, "F")):
        weights, nibbles = _weights(rows), _bytes(rows, _COLUMNS // 2)
        codes: dict[Format, np.ndarray] = {
            Dense("F32"): weights,
            Dense("F16"): from_float32(weights, "F16"),
            Dense("F8_E5M2"): _bytes(rows, _COLUMNS) & 0xBF,
            FP8_BY_BLOCK: from_float32(weights, "F8_E4M3"),
            Nvfp4(): nibbles,
            Dense("BF16"): from_float32(weights, "BF16"),
            Integer(4, 32): nibbles.view(np.int32),
            Integer(4, 64, symmetric=False): nibbles.view(np.int32),
            INT8: _bytes(rows, _COLUMNS).view(np.int32),
        }
        for scheme, words in codes.items():
            groups = _bytes(rows, scheme.groups(_COLUMNS))
            scales = None if isinstance(scheme, Dense) else (1 + groups.astype(np.float32)) / 256
            zeros = groups >> 4 if isinstance(scheme, Integer) and not scheme.symmetric else None
            yield Packed(scheme, np.asarray(words, order="F" if order == "F" else "C"), scales, zeros)


def _codes(scheme: Mxfp4 | Integer) -> np.ndarray:
    return nearest_codes(_weights(), best_scales(_weights(), scheme), scheme)


def _sums() -> list[np.ndarray]:
    pairs = [(ours, theirs) for ours, theirs in pairwise(_matrices()) if ours.shape == theirs.shape]
    return [sums for pair in pairs for sums in sum_differences(*pair)]


CASES: dict[str, Callable[[], list[np.ndarray]]] = {
    "lines.decode_float32": lambda: [decode(matrix) for matrix in _matrices()],
    "lines.decode_bfloat16": lambda: [decode(matrix, "BF16") for matrix in _matrices()],
    **dict.fromkeys(kernels.SUMS, _sums),
    "rounding.search_scales": lambda: [best_scales(_weights(), Mxfp4()), best_scales(_weights()[:, 8:], INT8)],
    "rounding.round_to_fp4": lambda: [_codes(Mxfp4())],
    "rounding.round_to_int8": lambda: [_codes(INT8)],
    "shuffles.transpose": lambda: [transposed_in_memory(_bytes(83, 148).view(f"u{size}").T) for size in (1, 2, 4)],
    "shuffles.join_byte_lines": lambda: [bytes_to_words(_bytes(12, 83).T)],
    "shuffles.split_word_lines": lambda: [words_to_bytes(_bytes(3, 4 * 83).view(np.int32).T)],
    "marlin.move_tiles": lambda: [to_marlin_tiles(_bytes(128, 16)), from_marlin_tiles(_bytes(2, 1024).view("i4"))],
}


def _agree(name: str, answer: np.ndarray, wanted: np.ndarray) -> bool:
    if name in kernels.SUMS:  # A CPU with no fused multiply-add rounds each product too.
        return bool(np.all(np.abs(answer - wanted) <= _SUMS_TOLERANCE * (wanted[0] + wanted[1])))
    return answer.shape == wanted.shape and answer.tobytes() == wanted.tobytes()


def passes(entries: Mapping[str, int]) -> bool:
    """Whether the last of the kernels at these addresses gives what its plain definition does."""
    *_, name = entries
    with kernels.only(entries):
        answers = CASES[name]()
    with kernels.only({}):
        return all(_agree(name, answer, wanted) for answer, wanted in zip(answers, CASES[name](), strict=True))


def main() -> None:
    """Check the machine code on standard input, and exit with a message if it is wrong."""
    if not passes({name: link(bytes.fromhex(code)) for name, code in json.load(sys.stdin).items()}):
        sys.exit("It does not give the right answer.")
