"""What ckptfix does not know of a deployment, and so judges only roughly or not at all."""

import re
from collections.abc import Iterator

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.gpus import AMD, CAPABILITIES
from ckptfix.engines.vllm import flags
from ckptfix.engines.vllm.kernels import BACKENDS
from ckptfix.engines.vllm.releases import NEWEST, OLDEST, generation_of, nearest_release
from ckptfix.findings import Finding, finding

_KNOWN = f"ckptfix knows vLLM 0.{OLDEST} to 0.{NEWEST}"
_PRERELEASE = re.compile(r"[^+]*(rc|dev)")


def _release(deployment: Deployment) -> Iterator[Finding]:
    judged = f"judges {deployment.vllm} as 0.{nearest_release(deployment)}"
    if deployment.release < (0, OLDEST):
        detail, fix = f"{_KNOWN}, and {judged}, which can do more.", f"Upgrade vLLM to 0.{OLDEST} or later."
    elif deployment.release > (0, NEWEST):
        detail, fix = f"{_KNOWN}, and {judged}.", None
    elif deployment.is_unnumbered_build or _PRERELEASE.match(deployment.vllm or ""):
        detail = f"This vLLM is a nightly, or was built from source. ckptfix {judged}, so the verdict is approximate."
        fix = "Name the nearest release with --vllm, and check the server with ckptfix probe."
    else:
        return
    yield finding("vllm-unknown", "--vllm", detail, fix=fix, rule="vllm-unknown")


def _gpu(deployment: Deployment) -> Iterator[Finding]:
    name = deployment.card.name
    fix: str | None = "Check the server with ckptfix probe."
    if deployment.gpu == AMD:
        detail = f"vLLM's kernels for AMD's GPUs ({name}) are not judged, only what holds on every GPU."
    elif not deployment.has_capability:
        detail, fix = f"ckptfix does not know the GPU {name}, so its kernels are not judged.", None
    elif deployment.gpu not in CAPABILITIES:
        detail = f"ckptfix does not know {name}, and judges it as sm{generation_of(deployment)}: that is approximate."
    else:
        return
    yield finding("gpu-unknown", "--gpu", detail, fix=fix, rule="gpu-unknown")


def unknown_settings(deployment: Deployment) -> Iterator[Finding]:
    """Report the backend, release and GPU that the rules were not written for."""
    if deployment.moe_backend not in (None, *BACKENDS):
        yield finding("backend-unknown", f"--moe-backend {deployment.moe_backend}", rule="backend-unknown")
    yield from _release(deployment)
    yield from _gpu(deployment)


def not_judged(deployment: Deployment) -> Iterator[str]:
    """Name the user's flags whose effect no rule covers."""
    if given := [name for name in flags.NOT_JUDGED if flags.has(deployment.engine_flags, name)]:
        yield f"what these flags change, in the numbers or in memory: {', '.join(given)}"
    backends = ("--attention-backend", "--linear-backend", "--all2all-backend")
    if given := [name for name in backends if flags.choice(deployment.engine_flags, name)]:
        yield f"whether the GPU runs the kernels that these name, beyond their known faults: {', '.join(given)}"
