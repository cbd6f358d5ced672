"""The package as it is installed: its wheel, its kernel cache, and the direction of its imports."""

import ast
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import EXAMPLE, REFERENCE, ROOT, run_cli

# Each place may import only those on earlier lines.
LAYERS = [
    {"codes", "units", "progress"},
    {"findings"},
    {"workers", "formats"},
    {"distributed", "storage"},
    {"models"},
    {"mappers", "transforms", "engines"},
    {"validators"},
    {"reports"},
    {"forward"},
    {"plugin", "probe"},
    {"operations"},
    {"cli"},
    {"__init__", "__main__"},
]
HOMES = {
    "vllm": ("plugin/",),
    "typer": ("cli/",),
    "rich": ("cli/",),
    "numba": ("formats/kernels/",),
    "huggingface_hub": ("storage/hub.py",),
    "transformers": ("forward/",),
    "torch": (
        "plugin/",
        "forward/",
        "distributed.py",
        "formats/definitions.py",
        "formats/layout_definitions.py",
    ),
}


def imports():
    for path in sorted((ROOT / "ckptfix").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (
                    (path.relative_to(ROOT / "ckptfix").as_posix(), (prefix + alias.name).split("."))
                    for alias in node.names
                )


def test_imports_run_one_way():
    level = {place: number for number, layer in enumerate(LAYERS) for place in layer} | {"__version__": -1}
    edges = {(file.split("/")[0].removesuffix(".py"), name[1]) for file, name in imports() if name[0] == "ckptfix"}
    assert len(edges) > 40
    assert [edge for edge in sorted(edges) if edge[0] != edge[1] and level[edge[0]] <= level[edge[1]]] == []


def test_each_dependency_stays_in_its_place():
    assert [
        (file, name[0]) for file, name in imports() if name[0] in HOMES and not file.startswith(HOMES[name[0]])
    ] == []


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


def test_the_wheel_has_its_types_licence_and_entry_points(unpacked_wheel):
    (about,) = unpacked_wheel.glob("*.dist-info")
    assert (unpacked_wheel / "ckptfix" / "py.typed").exists() and (about / "licenses" / "LICENSE").exists()
    assert "[vllm.general_plugins]\nckptfix = ckptfix.plugin:register" in (about / "entry_points.txt").read_text()


def test_kernels_are_cached_where_neither_the_install_nor_the_home_folder_is_writable(unpacked_wheel, tmp_path):
    # A file in a folder's place stops root too, as permissions would not.
    for blocked in (unpacked_wheel / "ckptfix" / "formats" / "kernels" / "__pycache__", tmp_path / "home"):
        blocked.touch()
    env = {
        "PYTHONPATH": str(unpacked_wheel),
        "HOME": str(tmp_path / "home"),
        "TMPDIR": str(tmp_path),
        "PYTHONPROFILEIMPORTTIME": "1",
    }
    env |= dict.fromkeys(("XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "CKPTFIX_CACHE_DIR"), "")

    def compiles():
        done = run_cli(
            "verify", EXAMPLE, "--reference", REFERENCE, "--vllm", "none", "--report", "r.html", env=env, cwd=tmp_path
        )
        assert done.returncode == 0 and "0.99541" in done.stdout
        return " numba\n" in done.stderr

    assert compiles() and not compiles()
    damaged = next(tmp_path.glob("ckptfix-kernels-*/*.kernel"))
    damaged.write_bytes(damaged.read_bytes()[:-50])
    assert compiles()


def test_a_missing_extra_gives_the_command_that_installs_it():
    script = "import sys, ckptfix.cli; sys.modules['transformers'] = None; ckptfix.cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "verify", EXAMPLE, "--forward"], capture_output=True, text=True
    )
    assert done.returncode == 3 and "pip install '.[forward]'" in " ".join(done.stderr.split())
