"""A copy of the installed vLLM with the patch in upstream/ applied."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

from tests.support import ROOT, editing_tensors, writable_copy

PATCH = ROOT / "upstream" / "vllm-nvfp4-expert-biases.patch"
RELEASE = "0.36."
ITS_TEST = "tests/kernels/moe/test_marlin_nvfp4_bias.py"


def _copy_or_link(source, destination):
    return shutil.copy(source, destination) if source.endswith(".py") else Path(destination).symlink_to(source)


def patched_vllm(folder):
    """Return the folder, to put first on PYTHONPATH."""
    installed = Path(importlib.util.find_spec("vllm").origin).resolve().parent
    shutil.copytree(installed, folder / "vllm", copy_function=_copy_or_link, ignore=shutil.ignore_patterns("*.pyc"))
    subprocess.run(["patch", "--strip=1", "--fuzz=0", f"--input={PATCH}"], cwd=folder, check=True)
    return folder


def renamed(source, folder):
    """ModelOpt's gpt-oss under vLLM's own names, with its single scales repeated for each expert."""
    writable_copy(source, folder)
    with editing_tensors(folder) as tensors:
        experts = len(tensors["model.layers.0.mlp.experts.down_proj"])
        for name in [name for name in tensors if ".experts." in name]:
            own, value = name.replace("gate_up_proj", "w13").replace("down_proj", "w2"), tensors.pop(name)
            if not value.ndim:
                value = value.expand((experts, 2) if "w13" in own else (experts,))
            tensors[f"{own}_weight" if own.endswith(("w13", "w2")) else own] = value
    return folder
