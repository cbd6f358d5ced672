"""Whether a checkpoint that was converted for another engine or GPU would serve on this machine's."""

from collections.abc import Iterator
from dataclasses import replace

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet
from ckptfix.engines.registry import ENGINES
from ckptfix.engines.resolution import installed_version, present_card
from ckptfix.findings import Finding, errors, finding
from ckptfix.remedies import by_verifying


def _other_engine(asked: Deployment) -> Deployment | None:
    """Return the deployment on the engine that is installed here, unless that is the one recorded."""
    if asked.engine is None or asked.origins.get(asked.engine) != "recorded":
        return None
    if version := installed_version(asked.engine):
        return None if version == asked.engine_version else asked.on_engine(asked.engine, version)
    plain = replace(asked.without_engine_flags(), moe_backend=None)
    return next((plain.on_engine(name, version) for name in ENGINES if (version := installed_version(name))), None)


def check_this_machine(fleet: Fleet) -> Iterator[Finding]:
    """Warn where the verdict is for what the manifest records, and the engine or GPU that is here would fail."""
    asked, here, options, found = fleet.asked, fleet.asked, [], []
    if not asked.has_engine:
        return
    if other := _other_engine(asked):
        here = other
        options += [f"--{other.engine}", str(other.engine_version)]
        found.append(f"{other.engine_title} {other.engine_version}")
    card = present_card(asked.gpus) if asked.origins.get("gpu") == "recorded" else None
    if card and card.name not in {known.name for known in asked.cards}:
        here = replace(
            here, gpu=card.gpu, cards=(card,), moe_backend=asked.moe_backend if card.gpu == asked.gpu else None
        )
        options += ["--gpu", card.name]
        found.append(f"the GPU {card.name}")
    if not found:
        return
    # The workarounds that convert printed for these GPUs are in the user's command already.
    known = {item.rule for card in fleet.cards if card.deployment.gpu == here.gpu for item in card.verdict.corrections}
    if faults := [item for item in errors(Fleet.judge(fleet.model, here).verdict.findings) if item.rule not in known]:
        detail = f"This machine has {' and '.join(found)}, which it was not converted for. Here: {faults[0].message}"
        replaced = (
            ("--gpu-memory",) if here.engine == asked.engine else ("--gpu-memory", f"--{asked.engine}", "--moe-backend")
        )
        fix = by_verifying("For the verdict and its remedy here, run:", *options, without=replaced)
        yield finding("deployment-differs", options[::2], detail, fix=fix)
