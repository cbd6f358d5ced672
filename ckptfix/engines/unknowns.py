"""What ckptfix does not know of a deployment, and so judges only roughly or not at all."""

import re
from collections.abc import Iterator

from ckptfix.engines.deployment import Deployment, spell_release
from ckptfix.engines.engine import Engine
from ckptfix.engines.gpus import AMD, CAPABILITIES, generation_of
from ckptfix.engines.rules import describe_releases
from ckptfix.findings import Finding, finding

_PRERELEASE = re.compile(r"[^+]*(rc|dev)")


def _unknown_release(engine: Engine, deployment: Deployment) -> Iterator[Finding]:
    title = deployment.engine_title
    option = f"--{engine.name}"
    known = f"ckptfix knows {title} {describe_releases(engine.releases, engine.releases)}"
    judged = f"judges {deployment.engine_version} as {spell_release(engine.nearest_release(deployment))}"
    fix = None
    if deployment.release < engine.releases[0]:
        detail = f"{known}, and {judged}, which can do more."
        fix = f"Upgrade {title} to {spell_release(engine.releases[0])} or later."
    elif deployment.release > engine.releases[-1]:
        detail = f"{known}, and {judged}."
    elif deployment.is_unnumbered_build or _PRERELEASE.match(deployment.engine_version or ""):
        detail = (
            f"This {title} is a nightly, or was built from source. ckptfix {judged}, so the verdict is approximate."
        )
        fix = f"Name the nearest release with {option}, and check the server with ckptfix probe."
    else:
        return
    code = f"{engine.name}-unknown"
    yield finding(code, option, detail, fix=fix, rule=code)


def _unknown_gpu(deployment: Deployment) -> Iterator[Finding]:
    name = deployment.card.name
    fix: str | None = "Check the server with ckptfix probe."
    if deployment.gpu == AMD:
        kernels = f"{deployment.engine_title}'s kernels for AMD's GPUs ({name})"
        detail = f"{kernels} are not judged, only what holds on every GPU."
    elif not deployment.has_capability:
        detail = f"ckptfix does not know the GPU {name}, so its kernels are not judged."
        fix = None
    elif deployment.gpu not in CAPABILITIES:
        detail = (
            f"ckptfix does not know {name}, and judges it as sm{generation_of(deployment.sm)}: that is approximate."
        )
    else:
        return
    yield finding("gpu-unknown", "--gpu", detail, fix=fix, rule="gpu-unknown")


def check_unknowns(engine: Engine, deployment: Deployment) -> Iterator[Finding]:
    """Report a MoE backend, a release or a GPU that the rules were not written for."""
    if deployment.moe_backend is not None and deployment.moe_backend not in engine.backends:
        where = f"{engine.command_line.setting_flags['moe_backend']} {deployment.moe_backend}"
        yield finding("backend-unknown", where, rule="backend-unknown")
    yield from _unknown_release(engine, deployment)
    yield from _unknown_gpu(deployment)
