"""Convert and verify quantized gpt-oss and Nemotron checkpoints so that vLLM or SGLang serves them correctly."""

from importlib import import_module

# Not typing's: under `python -m`, the working folder is still on the path, and may be a checkpoint with a typing.py.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ckptfix.api import convert, inspect, probe, serve, trial, verify
    from ckptfix.findings import CkptfixError, Finding
    from ckptfix.reports import ConvertReport, InspectReport, ProbeReport, ServeReport, TrialReport, VerifyReport

__version__ = "0.3.0"
__all__ = [
    "CkptfixError",
    "ConvertReport",
    "Finding",
    "InspectReport",
    "ProbeReport",
    "ServeReport",
    "TrialReport",
    "VerifyReport",
    "convert",
    "inspect",
    "probe",
    "serve",
    "trial",
    "verify",
]


def __getattr__(name: str) -> "Any":
    # vLLM imports this package in each of its processes to find the plugin, so nothing loads until it is used.
    if name not in __all__:
        raise AttributeError(f"module 'ckptfix' has no attribute {name!r}")
    home = "api" if name.islower() else "reports" if name.endswith("Report") else "findings"
    return getattr(import_module(f"ckptfix.{home}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
