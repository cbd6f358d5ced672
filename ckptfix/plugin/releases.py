"""Which vLLM releases the plugin was written for, and what it says to the others."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

from ckptfix.engines.evidence import VERSIONS

from .refusal import CannotServe

OLDEST = (0, 25)
NEWEST = tuple(int(part) for part in VERSIONS["vllm"][-1].split(".")[:2])
KNOWN = f"vLLM {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"
WORKAROUND = "Upgrade ckptfix, use one of those releases, or convert again with `ckptfix convert --no-plugin`."


def installed_release() -> str:
    """Return the version of the installed vLLM."""
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return "(no version)"


def check_release(version: str) -> str | None:
    """Refuse a release that is too old. Return a warning for one that is unknown, as the self-checks still guard it."""
    numbers = re.match(r"(\d+)\.(\d+)", version)
    release = (int(numbers[1]), int(numbers[2])) if numbers else None
    if release is not None and OLDEST <= release <= NEWEST:
        return None
    # A source build without its tags calls itself 0.1.devN, whatever its age.
    if release is not None and (0, 1) < release < OLDEST:
        raise CannotServe(f"The ckptfix plugin needs {KNOWN}, and this is {version}. {WORKAROUND}")
    return (
        f"The ckptfix plugin was written for {KNOWN}, and this is {version}. It checks each kernel on a known case "
        "and stops if one is wrong. Check the running server too, with `ckptfix probe`."
    )


def describe_mismatch(error: Exception) -> str:
    """Say that this vLLM differs from the releases that the plugin was written for."""
    return (
        f"The ckptfix plugin was written for {KNOWN} and does not fit vLLM {installed_release()} "
        f"({type(error).__name__}: {error}). {WORKAROUND}"
    )


@contextmanager
def explaining_mismatch() -> Iterator[None]:
    """Turn the errors that a moved module or a changed signature gives into a message that names the release."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise CannotServe(describe_mismatch(error)) from error


def still_taken(function: Callable[..., Any], **retired: Any) -> dict[str, Any]:
    """Keep the arguments that this release's `function` takes. Older releases require what newer ones dropped."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in retired.items() if name in parameters}
