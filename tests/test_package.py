"""The package as it is installed: its wheel, its kernel cache, and its public names."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import EXAMPLE, ROOT, TRAINED_EXAMPLE, TRAINED_REFERENCE, run_cli


@pytest.fixture(scope="module")
def unpacked_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "ckptfix", folder / "source" / "ckptfix", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, folder / "source"]
    subprocess.run(command, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.mark.processes
def test_the_wheel_has_its_types_licence_and_entry_points(unpacked_wheel):
    (about,) = unpacked_wheel.glob("*.dist-info")
    assert (unpacked_wheel / "ckptfix" / "py.typed").exists() and (about / "licenses" / "LICENSE").exists()
    assert "[vllm.general_plugins]\nckptfix = ckptfix.plugin:register" in (about / "entry_points.txt").read_text()


@pytest.fixture
def fresh_container(unpacked_wheel, tmp_path):
    """The environment of an install with no kernels, where neither it nor the home folder is writable."""
    # A file in a folder's place stops root too, as permissions would not.
    for blocked in (unpacked_wheel / "ckptfix" / "formats" / "kernels" / "__pycache__", tmp_path / "home"):
        blocked.touch()
    env = {
        "PYTHONPATH": str(unpacked_wheel),
        "HOME": str(tmp_path / "home"),
        "TMPDIR": str(tmp_path),
        "PYTHONPROFILEIMPORTTIME": "1",
    }
    return env | dict.fromkeys(("XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "CKPTFIX_CACHE_DIR"), "")


@pytest.mark.processes
def test_a_small_job_compiles_nothing_in_a_fresh_container_and_prints_the_same(fresh_container, tmp_path):
    converting = run_cli("convert", TRAINED_EXAMPLE, "out", env=fresh_container, cwd=tmp_path)
    arguments = ("verify", "out", "--reference", TRAINED_REFERENCE, "--no-forward", "--json", "--report", "r.html")
    cold, warm = (run_cli(*arguments, env=env, cwd=tmp_path) for env in (fresh_container, {}))
    assert (converting.returncode, cold.returncode) == (0, 0) and cold.stdout == warm.stdout
    assert " numpy\n" in cold.stderr and " numba\n" not in converting.stderr + cold.stderr


@pytest.mark.processes
def test_kernels_are_cached_where_neither_the_install_nor_the_home_folder_is_writable(fresh_container, tmp_path):
    script = "from ckptfix.formats import kernels; assert kernels.available('shuffles.join_byte_lines', 10**9)"
    subprocess.run([sys.executable, "-c", script], env=os.environ | fresh_container, cwd=tmp_path, check=True)
    assert any(tmp_path.glob("ckptfix-kernels-*/shuffles.join_byte_lines*"))


@pytest.mark.processes
def test_a_missing_package_gives_the_command_that_installs_it():
    script = "import sys, ckptfix.cli; sys.modules['transformers'] = None; ckptfix.cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "verify", EXAMPLE, "--forward"], capture_output=True, text=True
    )
    assert done.returncode == 3 and f"{sys.executable} -m pip install transformers" in " ".join(done.stderr.split())
