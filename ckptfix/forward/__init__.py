"""A forward pass through transformers' own modules, with a part of one layer's weights in memory at a time.

Only this file and those that make prompts can be imported without torch and transformers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

from ckptfix.context import Progress, Team
from ckptfix.findings import EnvironmentFailure, finding, missing_package, usage_error
from ckptfix.models.architecture import Slot


class Kernels(NamedTuple):
    """What one deployment rounds, with the checkpoint's own scales."""

    quantizes_inputs: Callable[[Slot, str], bool]
    """Whether the kernel of this projection, whose weights have this format, rounds its inputs to it too."""
    fp8_cache: bool


@dataclass(frozen=True)
class Setting:
    """Where and how a pass runs."""

    device: str
    team: Team
    progress: Progress
    kernels: Kernels | None = None
    """None leaves the activations and the KV cache in float32."""


def choose_device(name: str | None) -> str:
    """Return the device to run on. Raises if torch or transformers is missing or broken."""
    try:
        torch = import_module("torch")
        import_module("ckptfix.forward.runner")
    except ModuleNotFoundError as error:
        raise missing_package(error) from error
    except Exception as error:  # Its optional companions, such as kernels, break transformers in many ways.
        detail = f"torch or transformers cannot be imported ({type(error).__name__}: {str(error)[:200]})."
        fix = "Run: pip install --upgrade torch transformers"
        raise EnvironmentFailure(finding("forward-failed", "transformers", detail, fix=fix)) from error
    if name == "cpu":
        return name
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name is None or name == "auto":
        return "cuda" if count else "cpu"
    if int(name.partition(":")[2] or 0) >= count:
        raise usage_error("--device", f"--device is {name}, and torch finds {count} GPUs.", "Pass --device cpu.")
    return name
