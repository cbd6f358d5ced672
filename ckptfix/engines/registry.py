"""The engines that ckptfix knows, and which of them a deployment runs."""

from ckptfix.codes import CODES
from ckptfix.engines.deployment import DEFAULT_ENGINE, ENGINE_TITLES, Deployment
from ckptfix.engines.engine import Engine
from ckptfix.engines.rules import RuleDescription, describe_releases
from ckptfix.engines.sglang.engine import Sglang
from ckptfix.engines.vllm.engine import Vllm

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Vllm(), Sglang())}


def describe_rules(engine: Engine) -> list[RuleDescription]:
    """Describe every rule that is applied for this engine."""
    title = ENGINE_TITLES[engine.name]
    rules = dict.fromkeys(rule for profile in engine.profiles.values() for rule in engine.rules(profile))
    releases = f"{title} {describe_releases(engine.releases, engine.releases)}"
    return [
        *(rule.describe(title, engine.releases) for rule in rules),
        *(rule.describe(releases) for rule in engine.memory_rules),
    ]


RULES = {rule.name: rule for engine in ENGINES.values() for rule in describe_rules(engine)}


def is_retired(name: str) -> bool:
    """Whether this is no code or rule, though it is named as a rule is. Rules go when the engine can be asked."""
    return name.partition("-")[0] in ENGINES and name not in RULES and name not in CODES


def engine_for(deployment: Deployment) -> Engine:
    """Return the engine that the deployment names. Where it names none, outputs are made for the first."""
    return ENGINES[deployment.engine or DEFAULT_ENGINE]
