"""Each thing has one home: imports run one way, and names and numbers stay where they belong."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter

import pytest

import ckptfix
from ckptfix.cli.app import app
from ckptfix.engines.deployment import known_releases
from ckptfix.engines.registry import ENGINES
from ckptfix.models import known_families
from tests.support import ROOT

PACKAGE = ROOT / "ckptfix"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}
TREES = {file: ast.parse(text) for file, text in SOURCES.items()}

# Each place may import only those on earlier lines.
LAYERS = [
    {"remedies", "units", "secrecy"},
    {"codes"},
    {"findings"},
    {"context", "formats"},
    {"storage"},
    {"models"},
    {"mappers", "transforms", "engines"},
    {"reports"},
    {"manifest", "options"},
    {"validators"},
    {"forward", "targets"},
    {"plugin", "live", "serving"},
    {"trials"},
    {"operations"},
    {"cli", "api"},
    {"__init__", "__main__", "precompile"},
]
HOMES = {
    "vllm": ("plugin/", "trials/child/", "engines/parser_child.py"),
    "sglang": ("trials/child/", "engines/parser_child.py"),
    "typer": ("cli/",),
    "rich": ("cli/",),
    "numba": ("formats/kernels/",),
    "huggingface_hub": ("storage/hub.py",),
    "transformers": ("forward/", "models/modules/"),
    "torch": (
        "plugin/",
        "forward/",
        "trials/",
        "models/modules/",
        "context.py",
        "formats/definitions.py",
    ),
}


def imports():
    """Each file, with the parts of each dotted name that it imports, inside functions too."""
    for file, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                package = ["ckptfix", *file.split("/")[: -node.level]] if node.level else []
                module = node.module.split(".") if node.module else []
                yield from ((file, [*package, *module, alias.name]) for alias in node.names)


def file_of(name):
    paths = ("/".join(name[1:end]) for end in range(len(name), 1, -1))
    files = (file for path in paths for file in (f"{path}.py", f"{path}/__init__.py"))
    return next((file for file in files if file in SOURCES), None)


def mentions(pattern, homes):
    """The lines that match, outside these folders."""
    return [
        f"{file}: {line.strip()}"
        for file, text in SOURCES.items()
        if not re.match(homes, file)
        for line in text.splitlines()
        if re.search(pattern, line, re.IGNORECASE)
    ]


def test_imports_run_one_way():
    level = {place: number for number, layer in enumerate(LAYERS) for place in layer} | {"__version__": -1}
    edges = {(file.split("/")[0].removesuffix(".py"), name[1]) for file, name in imports() if name[0] == "ckptfix"}
    assert len(edges) > 40
    assert [edge for edge in sorted(edges) if edge[0] != edge[1] and level[edge[0]] <= level[edge[1]]] == []


def test_no_files_import_each_other():
    graph = {file: set() for file in SOURCES}
    for file, name in imports():
        if name[0] == "ckptfix" and (imported := file_of(name)):
            graph[file].add(imported)
    assert graph["storage/hub.py"] and graph["plugin/vllm_config.py"]
    TopologicalSorter(graph).prepare()  # Raises CycleError, which names the files.


def test_each_dependency_stays_in_its_place():
    strays = [(file, name[0]) for file, name in imports() if name[0] in HOMES and not file.startswith(HOMES[name[0]])]
    assert strays == []


@pytest.mark.parametrize("engine", ENGINES)
def test_only_the_registry_reaches_into_an_engines_folder(engine):
    files = {file for file, name in imports() if name[:3] == ["ckptfix", "engines", engine]}
    assert {file for file in files if not file.startswith(f"engines/{engine}/")} == {"engines/registry.py"}


def test_no_code_branches_on_the_engine():
    names = "|".join(ENGINES)
    assert mentions(rf"[=!]= [\"']({names})[\"']|(deployment|asked)\.({names})\b", "engines/(vllm|sglang)/") == []


@pytest.mark.parametrize("family", known_families(), ids=lambda family: family.name)
def test_a_family_is_named_only_in_models_the_profiles_and_the_plugin(family):
    pattern = ".?".join(word for word in family.name.split("_") if len(word) > 1)
    assert mentions(pattern, "(?!models/)")
    descriptions = (ckptfix.__doc__, app.registered_callback.callback.__doc__)  # They say what the product is for.
    found = mentions(pattern, r"models/|engines/\w+/(profiles/|engine.py)|plugin/")
    assert [line for line in found if not any(text in line for text in descriptions)] == []


def test_release_numbers_appear_only_in_engines_and_the_plugin():
    minor = "|".join(map(str, range(20, known_releases("vllm")[-1] + 1)))
    pattern = rf"\b(vllm|release|from|before|since)\W+0\.({minor})\b(?! up)|\b0\.({minor})\.\d|\(0, ({minor})\)"
    pattern += r"|\.release\b(?!\()"
    assert mentions(pattern, "(?!engines/)")
    assert mentions(pattern, "engines/|plugin/") == []


def test_no_two_classes_have_one_name():
    classes = (node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    counts = Counter(node.name.lstrip("_") for node in classes)
    assert [name for name, count in counts.items() if count > 1] == []


def test_public_functions_and_classes_say_what_they_do():
    silent = [
        f"{file}: {node.name}"
        for file, tree in TREES.items()
        for node in tree.body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name[0] != "_" and not ast.get_docstring(node)
    ]
    assert silent == []
