"""Convert and verify quantized gpt-oss and Nemotron checkpoints so that vLLM or SGLang serves them correctly."""

from importlib import import_module

# Not typing's: under `python -m`, the working folder is still on the path, and may be a checkpoint with a typing.py.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ckptfix.findings import CkptfixError, Finding
    from ckptfix.operations.convert import convert
    from ckptfix.operations.inspect import inspect
    from ckptfix.operations.probe import probe
    from ckptfix.operations.serve import serve
    from ckptfix.operations.verify import verify
    from ckptfix.reports import ConvertReport, InspectReport, ProbeReport, ServeReport, VerifyReport

__version__ = "0.3.0"
__all__ = [
    "CkptfixError",
    "ConvertReport",
    "Finding",
    "InspectReport",
    "ProbeReport",
    "ServeReport",
    "VerifyReport",
    "convert",
    "inspect",
    "probe",
    "serve",
    "verify",
]

_HOMES = {
    "findings": ("CkptfixError", "Finding"),
    "reports": ("ConvertReport", "InspectReport", "ProbeReport", "ServeReport", "VerifyReport"),
    "operations.convert": ("convert",),
    "operations.inspect": ("inspect",),
    "operations.probe": ("probe",),
    "operations.serve": ("serve",),
    "operations.verify": ("verify",),
}

# Python binds a subpackage to its parent when it first loads, and `ckptfix.probe` must stay the public function.
import_module("ckptfix.probe")
globals().pop("probe", None)


def __getattr__(name: str) -> "Any":
    # vLLM imports this package in each of its processes to find the plugin, so nothing loads until it is used.
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"ckptfix.{home}"), name)
    raise AttributeError(f"module 'ckptfix' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
