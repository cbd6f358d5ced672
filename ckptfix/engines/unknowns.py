"""What ckptfix does not know of a deployment or a model, and so judges only roughly or not at all."""

import re
from collections.abc import Iterator

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.gpus import AMD, CAPABILITIES, generation_of
from ckptfix.findings import Finding, finding

_PRERELEASE = re.compile(r"[^+]*(rc|dev)")
Release = tuple[int, int]


def _spelled(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def unknown_release(deployment: Deployment, oldest: Release, newest: Release) -> Iterator[Finding]:
    """Report a release that the rules were not written for."""
    engine, option = deployment.engine_title, f"--{deployment.engine}"
    known = f"ckptfix knows {engine} {' to '.join(map(_spelled, dict.fromkeys((oldest, newest))))}"
    judged = f"judges {deployment.engine_version} as {_spelled(min(max(deployment.release, oldest), newest))}"
    if deployment.release < oldest:
        detail, fix = f"{known}, and {judged}, which can do more.", f"Upgrade {engine} to {_spelled(oldest)} or later."
    elif deployment.release > newest:
        detail, fix = f"{known}, and {judged}.", None
    elif deployment.is_unnumbered_build or _PRERELEASE.match(deployment.engine_version or ""):
        detail = (
            f"This {engine} is a nightly, or was built from source. ckptfix {judged}, so the verdict is approximate."
        )
        fix = f"Name the nearest release with {option}, and check the server with ckptfix probe."
    else:
        return
    code = f"{deployment.engine}-unknown"
    yield finding(code, option, detail, fix=fix, rule=code)


def unknown_gpu(deployment: Deployment) -> Iterator[Finding]:
    """Report a GPU that the rules were not written for."""
    name = deployment.card.name
    fix: str | None = "Check the server with ckptfix probe."
    if deployment.gpu == AMD:
        kernels = f"{deployment.engine_title}'s kernels for AMD's GPUs ({name})"
        detail = f"{kernels} are not judged, only what holds on every GPU."
    elif not deployment.has_capability:
        detail, fix = f"ckptfix does not know the GPU {name}, so its kernels are not judged.", None
    elif deployment.gpu not in CAPABILITIES:
        detail = (
            f"ckptfix does not know {name}, and judges it as sm{generation_of(deployment.sm)}: that is approximate."
        )
    else:
        return
    yield finding("gpu-unknown", "--gpu", detail, fix=fix, rule="gpu-unknown")
