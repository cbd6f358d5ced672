"""The package as it is installed: its wheel, its kernel cache, and its public names."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.manual import assert_runs_as_shown, commands_on, needs_a_server
from tests.support import EXAMPLE, ROOT, TRAINED_EXAMPLE, TRAINED_REFERENCE, run_cli


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with what a build needs."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "ckptfix", folder / "ckptfix", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m source"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source]
    subprocess.run(command, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def unpacked_wheel(wheel):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(wheel.parent / "site")
    return wheel.parent / "site"


@pytest.mark.processes
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_runs_the_readmes_commands_outside_the_checkout(kind, source, wheel, tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    installing = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([*installing, wheel if kind == "wheel" else f"git+{source.as_uri()}"], check=True)
    work.mkdir()
    (work / "examples").symlink_to(ROOT / "examples")
    settings = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site), "COLUMNS": "80"}, "text": True}
    place = subprocess.check_output([sys.executable, "-c", "import ckptfix; print(ckptfix.__file__)"], **settings)
    assert place.startswith(str(site))

    def run(*arguments):
        return subprocess.run([site / "bin" / "ckptfix", *arguments], capture_output=True, **settings)

    for line, shown in commands_on(ROOT / "README.md"):
        if line.startswith("serve"):
            assert_runs_as_shown(line.replace("serve", "serve --dry-run", 1), None, run)
        elif not needs_a_server(line):
            assert_runs_as_shown(line, shown, run)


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
