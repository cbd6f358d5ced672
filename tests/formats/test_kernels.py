"""Each kernel gives the bits of its plain definition, and is cached where only its user can write."""

import os
import subprocess
import sys
import threading
from collections import Counter
from itertools import pairwise
from unittest.mock import patch

import numba
import numpy as np
import pytest

import ckptfix
from ckptfix.formats import kernels
from ckptfix.formats.floats import from_float32
from ckptfix.formats.kernels import compiler, differences
from ckptfix.formats.kernels.sums import two_line_adder
from ckptfix.formats.layouts import from_marlin_tiles, to_marlin_tiles
from ckptfix.formats.memory import bytes_to_words, transposed_in_memory, words_to_bytes
from ckptfix.formats.packed import Packed, decode, sum_differences
from ckptfix.formats.quantize import INT8, best_scales, nearest_codes
from ckptfix.formats.schemes import FP8_BY_BLOCK, Dense, Integer, Mxfp4, Nvfp4
from tests.support import EXAMPLE, GPTQ, TRAINED_EXAMPLE, files_of

JOIN = "shuffles.join_byte_lines"


def without_kernels():
    return patch.object(kernels, "available", lambda name, weights: False)


# An odd number of rows, and lines longer than a stretch, so that the kernels' ends and seams are run too.
_ROWS, _COLUMNS = 17, kernels.STRETCH + 64


def _bytes(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def _weights(rows=_ROWS):
    return np.random.default_rng(0).standard_normal((rows, _COLUMNS), np.float32)


def _matrices():
    """Every format that has a kernel, in both memory orders, and with lines that fill their last step or do not."""
    for rows, order in ((_ROWS, "C"), (_ROWS, "F"), (kernels.STEP, "F")):
        weights, nibbles = _weights(rows), _bytes(rows, _COLUMNS // 2)
        codes = {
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


def _codes(scheme):
    return nearest_codes(_weights(), best_scales(_weights(), scheme), scheme)


def _sums():
    pairs = [(ours, theirs) for ours, theirs in pairwise(_matrices()) if ours.shape == theirs.shape]
    return [sums for pair in pairs for sums in sum_differences(*pair)]


CASES = {
    "lines.decode_float32": lambda: [decode(matrix) for matrix in _matrices()],
    "lines.decode_bfloat16": lambda: [decode(matrix, "BF16") for matrix in _matrices()],
    "differences.sum_differences": _sums,
    "rounding.search_scales": lambda: [best_scales(_weights(), Mxfp4()), best_scales(_weights()[:, 8:], INT8)],
    "rounding.round_to_fp4": lambda: [_codes(Mxfp4())],
    "rounding.round_to_int8": lambda: [_codes(INT8)],
    "shuffles.transpose": lambda: [transposed_in_memory(_bytes(83, 148).view(f"u{size}").T) for size in (1, 2, 4)],
    "shuffles.join_byte_lines": lambda: [bytes_to_words(_bytes(12, 83).T)],
    "shuffles.split_word_lines": lambda: [words_to_bytes(_bytes(3, 4 * 83).view(np.int32).T)],
    "shuffles.move_marlin_tiles": lambda: [
        to_marlin_tiles(_bytes(128, 16)),
        from_marlin_tiles(_bytes(2, 1024).view("i4")),
    ],
}


def test_every_kernel_has_a_case():
    assert {*CASES, kernels.DECODER} == set(kernels.KERNELS)


@pytest.mark.parametrize("name", CASES)
def test_each_kernel_gives_the_bits_of_its_plain_definition(name):
    with patch.object(kernels, "run", wraps=kernels.run) as run:
        fast = CASES[name]()
    with without_kernels():
        plain = CASES[name]()
    assert name in {call.args[0] for call in run.call_args_list}
    assert [(array.shape, array.tobytes()) for array in fast] == [(array.shape, array.tobytes()) for array in plain]


def test_the_sums_have_the_same_bits_at_the_vector_width_of_other_cpus(monkeypatch):
    own = _sums()
    monkeypatch.setattr(differences, "add_up_two_lines", two_line_adder(24 - differences.REGISTER_FLOATS))
    other = numba.cfunc(numba.void(*[numba.int64] * 7), error_model="numpy")(differences.sum_differences)
    monkeypatch.setitem(kernels._loaded, "differences.sum_differences", other)
    assert [sums.tobytes() for sums in _sums()] == [sums.tobytes() for sums in own]


@pytest.mark.parametrize("scheme", [Mxfp4(), INT8], ids=["mxfp4", "int8"])
def test_plain_rounding_gives_the_kernels_bits_on_ties_zeros_and_extremes(scheme):
    generator = np.random.default_rng(1)
    values = generator.integers(-24, 25, (256, 320)) / 4 * 2.0 ** generator.integers(-140, 60, (256, 1))
    values[::5] = generator.standard_t(2, values[::5].shape)
    values[3], values[4, :32] = 0.0, -0.0
    values = values.astype(np.float32)
    scales = best_scales(values, scheme)
    codes = nearest_codes(values, scales, scheme)
    with without_kernels():
        np.testing.assert_array_equal(best_scales(values, scheme), scales)
        np.testing.assert_array_equal(nearest_codes(values, scales, scheme), codes)


@pytest.mark.parametrize(
    ("source", "target"),
    [*((EXAMPLE, to) for to in ("bf16", "mxfp4", "marlin", "cutlass")), (GPTQ, "int4"), (GPTQ, "bf16")],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_plain_definitions_write_the_same_bytes(source, target, tmp_path):
    """The manifest too, which keeps the figures of a comparison."""
    options = {"to": target, "vllm": "none", "allow_lossy": True, "reference": source}
    assert ckptfix.convert(source, tmp_path / "fast", **options).ok
    with without_kernels():
        assert ckptfix.convert(source, tmp_path / "plain", **options).ok
    fast, plain = (files_of(tmp_path / name) for name in ("fast", "plain"))
    assert any(name.endswith(".safetensors") for name in fast) and fast == plain


def test_with_numba_switched_off_it_works_and_says_so_once(out):
    script = "import ckptfix.cli, ckptfix.formats.kernels as k; k._LARGE_PIECE = 0; ckptfix.cli.main()"
    command = [sys.executable, "-c", script, "convert", TRAINED_EXAMPLE, out, "--to", "bf16"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
    assert done.returncode == 0 and done.stderr.count("NUMBA_DISABLE_JIT is set") == 1


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """A process that has loaded no kernel, with an empty cache and an empty home."""
    monkeypatch.setenv("CKPTFIX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    compiler._source_hash()
    monkeypatch.setattr(compiler, "_HERE", tmp_path)
    monkeypatch.setattr(compiler, "cache_folder", compiler.cache_folder.__wrapped__)
    for name, value in {"_loaded": {}, "_weights_so_far": Counter(), "_failed": threading.Event()}.items():
        monkeypatch.setattr(kernels, name, value)
    return compiler.cache_folder()


def test_a_kernel_is_compiled_once_its_work_adds_up_and_then_comes_from_the_cache(fresh, monkeypatch):
    monkeypatch.setattr(kernels, "_LARGE_PIECE", 10**7)
    assert [kernels.available(JOIN, 6_000_000) for _ in range(2)] == [False, False] and not any(fresh.iterdir())
    assert kernels.available(JOIN, 6_000_000) and kernels.load(JOIN).cache_hits == 0
    assert compiler.compile_kernel(JOIN).cache_hits == 1 and numba.config.CACHE_LOCATOR_CLASSES == ""


def test_a_read_only_cache_is_used_through_a_copy(fresh, tmp_path, monkeypatch):
    compiler.compile_kernel(JOIN)
    monkeypatch.setattr(os, "access", lambda path, mode: path != fresh)
    assert compiler.compile_kernel(JOIN).cache_hits == 1 and compiler.cache_folder().is_relative_to(
        tmp_path / "__pycache__"
    )


@pytest.mark.parametrize(("opened", "mode"), [(".", 0o777), (".", 0o1777), (".", 0o775), ("planted.nbi", 0o664)])
def test_what_others_can_write_is_not_loaded(fresh, opened, mode):
    (fresh / "planted.nbi").touch()
    (fresh / opened).chmod(mode)
    assert compiler.cache_folder() != fresh and not any(compiler.cache_folder().iterdir())


def test_a_cache_made_under_any_umask_is_used_and_a_damaged_one_is_made_anew(fresh):
    before = os.umask(0)
    try:
        compiler.compile_kernel(JOIN)
    finally:
        os.umask(before)
    assert compiler.cache_folder() == fresh
    for file in fresh.iterdir():
        file.write_bytes(file.read_bytes()[:-50])
    assert [compiler.compile_kernel(JOIN).cache_hits for _ in range(3)] == [0, 0, 1]


def test_with_no_folder_to_write_to_each_run_compiles(fresh, monkeypatch):
    monkeypatch.setattr(compiler, "_is_usable", lambda folder: False)
    assert kernels.available(JOIN, 10**9) and not any(fresh.iterdir())
