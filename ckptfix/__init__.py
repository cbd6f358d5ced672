"""Convert and verify quantized gpt-oss and Nemotron checkpoints so that vLLM serves them correctly."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckptfix.findings import CkptfixError, Finding
    from ckptfix.operations.convert import convert
    from ckptfix.operations.inspect import inspect
    from ckptfix.operations.probe import probe
    from ckptfix.operations.verify import verify
    from ckptfix.reports import ConvertReport, InspectReport, ProbeReport, VerifyReport

__version__ = "0.1.0"
__all__ = [
    "CkptfixError",
    "ConvertReport",
    "Finding",
    "InspectReport",
    "ProbeReport",
    "VerifyReport",
    "convert",
    "inspect",
    "probe",
    "verify",
]


def __getattr__(name: str) -> Any:
    # vLLM imports this package in each of its processes to find the plugin, so nothing loads until it is used.
    if name not in __all__:
        raise AttributeError(f"module 'ckptfix' has no attribute {name!r}")
    home = f"operations.{name}" if name.islower() else "reports" if name.endswith("Report") else "findings"
    return getattr(import_module(f"ckptfix.{home}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
