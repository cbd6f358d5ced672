"""Machine code runs only if it is safe, is the kernel that was asked for, and has passed its known case."""

import ctypes
import os
import subprocess
import types

import numpy as np
import pytest

import ckptfix
from ckptfix.formats import kernels, known_cases
from ckptfix.formats.kernels import cache, compiler, folders
from ckptfix.formats.kernels.vectors import array_at
from ckptfix.formats.quantize import INT8, best_codes, best_scales
from ckptfix.formats.schemes import Mxfp4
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
    names = ("lines.decode_stretch", name) if name.startswith(("lines", "differences")) else (name,)
    assert kernels.available(*names)
    entries = {each: kernels.entry(each) for each in names}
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
    fast = best_scales(values, scheme), best_codes(values, scheme)
    with kernels.only({}):
        np.testing.assert_array_equal(best_scales(values, scheme), fast[0])
        np.testing.assert_array_equal(best_codes(values, scheme), fast[1])


@pytest.mark.parametrize(
    ("source", "target"),
    [*((TRAINED_EXAMPLE, to) for to in ("bf16", "mxfp4", "marlin", "cutlass")), (GPTQ, "int4"), (GPTQ, "bf16")],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_plain_definitions_write_the_same_bytes(source, target, tmp_path):
    options = {"to": target, "vllm": "none", "allow_lossy": True}
    assert ckptfix.convert(source, tmp_path / "fast", **options).ok
    with kernels.only({}):
        assert ckptfix.convert(source, tmp_path / "plain", **options).ok
    fast, plain = (files_of(tmp_path / name) for name in ("fast", "plain"))
    weights = [name for name in fast if name.endswith(".safetensors")]
    assert weights and all(fast[name] == plain[name] for name in weights)


def test_with_numba_switched_off_it_works_and_says_so_once(out):
    command = cli_command("convert", TRAINED_EXAMPLE, out, "--to", "bf16")
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
    assert done.returncode == 0 and done.stderr.count("NUMBA_DISABLE_JIT is set") == 1
