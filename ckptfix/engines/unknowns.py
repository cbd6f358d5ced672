"""What no evidence covers: a release, a GPU, a backend, a layout or a flag. Any of them leaves a GPU not judged."""

import re
from collections.abc import Iterator, Sequence

from ckptfix.engines.deployment import Deployment, spell_release
from ckptfix.engines.engine import Engine
from ckptfix.engines.gpus import AMD, CAPABILITIES
from ckptfix.engines.rules import Case, describe_releases
from ckptfix.findings import Finding, finding

NO_LAYOUT = "engine-not-judged"
_PRERELEASE = re.compile(r"[^+]*(rc|dev)")
_NOT_JUDGED = "so whether it serves is not judged"


def _unknown_release(engine: Engine, deployment: Deployment) -> Iterator[Finding]:
    title = deployment.engine_title
    known = f"ckptfix has evidence for {title} {describe_releases(engine.releases, engine.releases)}"
    fix = None
    if deployment.release < engine.releases[0]:
        detail = f"{known}. {deployment.engine_version} is older, {_NOT_JUDGED}."
        fix = f"Upgrade {title} to {spell_release(engine.releases[0])} or later, or run ckptfix trial."
    elif deployment.is_unnumbered_build or _PRERELEASE.match(deployment.engine_version or ""):
        detail = f"{known}. This one is a nightly, or was built from source, {_NOT_JUDGED}."
        fix = f"Run ckptfix trial, or name the nearest release with --{engine.name}."
    elif deployment.release not in engine.releases:
        detail = f"{known} and not for {deployment.engine_version}, {_NOT_JUDGED}."
    else:
        return
    code = f"{engine.name}-unknown"
    yield finding(code, f"--{engine.name}", detail, fix=fix, rule=code)


def _unknown_gpu(deployment: Deployment) -> Iterator[Finding]:
    if deployment.gpu in CAPABILITIES:
        return
    name = f"AMD's GPUs ({deployment.card.name})" if deployment.gpu == AMD else f"the GPU {deployment.card.name}"
    fix = "Run ckptfix trial on it." if deployment.gpu == AMD or deployment.has_capability else None
    yield finding(
        "gpu-unknown", "--gpu", f"ckptfix has no evidence for {name}, {_NOT_JUDGED}.", fix=fix, rule="gpu-unknown"
    )


def _unknown(where: Sequence[str], what: str) -> Finding:
    return finding(
        NO_LAYOUT, where, f"ckptfix has no evidence for {what}, {_NOT_JUDGED}.", severity="warning", rule=NO_LAYOUT
    )


def lacks_layout(cases: Sequence[Case]) -> bool:
    """Whether the model has a layout that the engine was never given."""
    return any(None in case.outcomes.values() for case in cases)


def check_unknowns(engine: Engine, cases: Sequence[Case]) -> Iterator[Finding]:
    """Report all that the evidence does not cover."""
    settings = cases[0].settings
    deployment = settings.deployment
    if deployment.moe_backend is not None and deployment.moe_backend not in engine.backends:
        where = f"{engine.command_line.setting_flags['moe_backend']} {deployment.moe_backend}"
        yield finding("backend-unknown", where, rule="backend-unknown")
    yield from _unknown_release(engine, deployment)
    yield from _unknown_gpu(deployment)
    for flag in engine.unjudged_flags(cases[0]):
        yield _unknown([flag], f"this {flag}")
    if all(case.outcome.loads for case in cases):  # The engine never got past a refusal to the other layouts.
        for case in cases:
            for layout in (layout for layout, outcome in case.outcomes.items() if outcome is None):
                yield _unknown(case.module_class.keys("codes"), f"{deployment.engine_title} with {layout}")
