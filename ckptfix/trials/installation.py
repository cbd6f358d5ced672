"""The engine as it is installed here: its Python, and all else that decides which kernels it runs."""

import json
import os
import re
import subprocess
from dataclasses import dataclass

from ckptfix.engines.gpus import ask_nvidia_smi
from ckptfix.engines.installed import interpreters

# The working folder leaves the path first, as it may be a checkpoint.
_LIST_PACKAGES = """import sys
sys.path[:] = filter(None, sys.path)
import importlib.metadata, json
print(json.dumps({item.name: item.version for item in reversed(list(importlib.metadata.distributions()))}))"""
_HAS_KERNELS = re.compile(
    r"vllm|sglang|sgl.kernel|^torch(ao)?$|triton|flash|humming|deep.?(gemm|ep)|^nvidia|^cuda|cutlass|kernels|tilelang"
    r"|aiter|mamba|conv1d|compressed.tensors|^transformers$|ckptfix"
)
_ENGINE_VARIABLE = re.compile(r"(VLLM|SGL|SGLANG|FLASHINFER|HUMMING|TRITON|USE|CKPTFIX_(ROUTING|FLASHINFER))_\w+")
# These differ from one replica to the next, or are secret.
_OF_THE_HOST = re.compile(r"HOST|PORT|_IP$|ADDR|SERVICE|KEY|SECRET|PASSW|TOKEN$|URL|ENDPOINT|CACHE_(DIR|ROOT)|PATH")


@dataclass(frozen=True)
class Installation:
    """All that a trial's result depends on, besides the checkpoint and the flags."""

    python: str
    packages: dict[str, str]
    """The versions of the engine and of its kernel libraries."""
    gpus: list[str]
    """Each one's name and driver."""
    variables: dict[str, str]


def _packages(python: str) -> dict[str, str]:
    try:
        listing = subprocess.run([python, "-c", _LIST_PACKAGES], capture_output=True, check=True, timeout=120).stdout
        packages = json.loads(listing.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return {}
    return {name.lower(): packages[name] for name in sorted(packages) if _HAS_KERNELS.search(name.lower())}


def find_installation(engine: str) -> Installation | None:
    """Return None where no Python here has the engine."""
    for python in dict.fromkeys(interpreters(engine)):
        if engine in (packages := _packages(python)):
            names = (name for name in sorted(os.environ) if _ENGINE_VARIABLE.fullmatch(name))
            variables = {name: os.environ[name] for name in names if not _OF_THE_HOST.search(name)}
            return Installation(python, packages, sorted(set(ask_nvidia_smi("name,driver_version"))), variables)
    return None
