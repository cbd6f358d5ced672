"""Machine code runs only if it is safe, is the kernel that was asked for, and has passed its known case."""

import ctypes
import os
import platform
import subprocess
import types

import numpy as np
import pytest

import ckptfix
from ckptfix.formats import kernels, known_cases
from ckptfix.formats.kernels import cache, compiler, folders, machine
from ckptfix.formats.kernels.vectors import array_at
from ckptfix.formats.packed import Packed, sum_differences
from ckptfix.formats.quantize import INT8, best_scales, nearest_codes
from ckptfix.formats.schemes import Dense, Mxfp4, Nvfp4
from tests.support import GPTQ, TRAINED_EXAMPLE, cli_command, files_of

JOIN = "shuffles.join_byte_lines"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty kernel cache, with none behind it."""
    monkeypatch.setattr(folders, "_folders", lambda: [tmp_path / "cache"])
    cache._note_plain.cache_clear()
    return tmp_path / "cache"


@pytest.mark.parametrize("name", known_cases.CASES)
def test_each_kernel_passes_a_known_case_that_really_calls_it(name):
    assert kernels.available(name, weights=1)
    entries = {each: kernels.entry(each) for each in kernels.needed_for(name)}
    assert known_cases.passes(entries)
    calls = []
    idle = ctypes.CFUNCTYPE(None)(lambda: calls.append(name))
    with kernels.only(entries | {name: ctypes.cast(idle, ctypes.c_void_p).value}), np.errstate(all="ignore"):
        known_cases.CASES[name]()
    assert calls


def test_a_file_under_another_kernels_name_is_not_loaded(folder):
    folders.write_cached("one", b"code")
    (folder / "other").write_bytes((folder / "one").read_bytes())
    assert (folders.read_cached("one"), folders.read_cached("other")) == (b"code", None)


@pytest.mark.parametrize(("opened", "mode"), [(".", 0o777), (".", 0o1777), (".", 0o775), ("one", 0o664)])
def test_what_others_can_write_is_not_loaded(folder, opened, mode):
    folders.write_cached("one", b"code")
    (folder / opened).chmod(mode)
    assert folders.read_cached("one") is None


@pytest.mark.skipif(os.geteuid(), reason="only root can give a file away")
@pytest.mark.parametrize("given", [".", "one"])
def test_what_another_user_owns_is_not_loaded(folder, given):
    folders.write_cached("one", b"code")
    os.chown(folder / given, 54321, -1)
    assert folders.read_cached("one") is None


def test_a_cache_made_under_any_umask_is_safe(folder):
    before = os.umask(0)
    try:
        folders.write_cached("one", b"code")
    finally:
        os.umask(before)
    assert folders.read_cached("one") == b"code"


def test_an_unsafe_folder_that_was_asked_for_is_named_and_left_empty(tmp_path, monkeypatch, caplog):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    monkeypatch.setenv("CKPTFIX_CACHE_DIR", str(shared))
    monkeypatch.setattr(folders, "_HERE", tmp_path)
    folders.write_cached("one", b"code")
    assert not any(shared.iterdir()) and folders.read_cached("one") == b"code"
    assert f"{shared} is not used" in caplog.text


def allocates(source, target, n, m):
    print(np.zeros(n).sum())


def is_wrong(source, target, n, m):
    array_at(target, n * m, np.int32)[0] = 1


def crashes(source, target, n, m):
    array_at(0 * source + 8, 1, np.int32)[0] = 1


@pytest.mark.parametrize(
    ("source", "reason"), [(allocates, "only the interpreter"), (is_wrong, "right answer"), (crashes, "status -")]
)
def test_a_bad_kernel_is_neither_used_nor_cached(source, reason, folder, monkeypatch, caplog):
    monkeypatch.setattr(compiler, "import_module", lambda name: types.SimpleNamespace(join_byte_lines=source))
    assert cache.load((JOIN,)) == {} and not folder.exists()
    assert "plain definitions" in caplog.text and reason in caplog.text


@pytest.mark.parametrize("scheme", [Mxfp4(), INT8], ids=["mxfp4", "int8"])
def test_plain_rounding_gives_the_kernels_bits_on_ties_zeros_and_extremes(scheme):
    generator = np.random.default_rng(1)
    values = generator.integers(-24, 25, (256, 320)) / 4 * 2.0 ** generator.integers(-140, 60, (256, 1))
    values[::5] = generator.standard_t(2, values[::5].shape)
    values[3], values[4, :32] = 0.0, -0.0
    values = values.astype(np.float32)
    scales = best_scales(values, scheme)
    codes = nearest_codes(values, scales, scheme)
    with kernels.only({}):
        np.testing.assert_array_equal(best_scales(values, scheme), scales)
        np.testing.assert_array_equal(nearest_codes(values, scales, scheme), codes)


@pytest.mark.skipif(machine.this_machine() not in (machine.AVX2, machine.AVX512), reason="needs a fused multiply-add")
@pytest.mark.parametrize("name", kernels.SUMS)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(2, 32), (67, 2080), (1100, 96)])
def test_the_sums_have_the_same_bits_at_every_vector_width_and_without_a_kernel(name, order, shape):
    generator, (rows, columns) = np.random.default_rng(2), shape
    codes = generator.integers(0, 256, (rows, columns // 2), np.uint8)
    scales = generator.lognormal(size=(rows, columns // 16)).astype(np.float32)
    ours = Packed(Nvfp4(), np.asarray(codes, order=order), np.asarray(scales, order=order))
    theirs = Packed(Dense("F32"), np.asarray(generator.standard_t(3, shape), np.float32, order=order))
    with kernels.only(cache.load(kernels.needed_for(name))):
        assert kernels.summing() == name
        fast = sum_differences(ours, theirs)
    with kernels.only({}):
        plain = sum_differences(ours, theirs)
    assert [sums.tobytes() for sums in fast] == [sums.tobytes() for sums in plain]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the common kinds of CPU are x86-64")
@pytest.mark.parametrize(
    ("cpu", "features", "kind"),
    [
        ("znver2", "+avx2,+fma,-avx512f", machine.AVX2),
        ("knl", "+avx2,+fma,+avx512f,-avx512bw,-avx512dq,-avx512vl", machine.AVX2),
        ("sapphirerapids", "+amx-tile,+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl", machine.AVX512),
        ("nehalem", "+sse4.2,-avx2,-fma", None),
    ],
)
def test_what_was_precompiled_here_serves_every_host_with_avx2(cpu, features, kind, monkeypatch):
    monkeypatch.setattr(machine, "_host", lambda: machine.Machine(cpu, features))
    chosen = machine.this_machine.__wrapped__()
    assert chosen == (kind or (cpu, features))
    assert set(cache.cached(known_cases.CASES, chosen)) == (set(known_cases.CASES) if kind else set())


def test_a_kernel_is_compiled_once_its_work_adds_up_to_enough(folder, monkeypatch):
    for state in ("_available", "_work", "_entries"):
        monkeypatch.setattr(kernels, state, {})
    assert [kernels.available(JOIN, 6_000_000) for _ in range(2)] == [False, False] and not folder.exists()
    assert kernels.available(JOIN, 6_000_000) and len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(
    ("source", "target"),
    [*((TRAINED_EXAMPLE, to) for to in ("bf16", "mxfp4", "marlin", "cutlass")), (GPTQ, "int4"), (GPTQ, "bf16")],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_plain_definitions_write_the_same_bytes(source, target, tmp_path):
    """The manifest too, which keeps the figures of a comparison."""
    options = {"to": target, "vllm": "none", "allow_lossy": True, "reference": source}
    assert ckptfix.convert(source, tmp_path / "fast", **options).ok
    with kernels.only({}):
        assert ckptfix.convert(source, tmp_path / "plain", **options).ok
    fast, plain = (files_of(tmp_path / name) for name in ("fast", "plain"))
    assert any(name.endswith(".safetensors") for name in fast) and fast == plain


def test_with_numba_switched_off_it_works_and_says_so_once(out):
    command = cli_command("convert", TRAINED_EXAMPLE, out, "--to", "bf16")
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
    assert done.returncode == 0 and done.stderr.count("NUMBA_DISABLE_JIT is set") == 1
