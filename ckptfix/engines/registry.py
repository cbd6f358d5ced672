"""The engines that ckptfix knows, and which of them a deployment runs."""

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.interface import Engine, RuleDescription
from ckptfix.engines.vllm.engine import Vllm

ENGINES: tuple[Engine, ...] = (Vllm(),)
RULES: dict[str, RuleDescription] = {rule.name: rule for engine in ENGINES for rule in engine.describe_rules()}


def engine_for(deployment: Deployment) -> Engine:
    """Return the engine that the deployment names. Where it names none, outputs are made for the first."""
    return next((engine for engine in ENGINES if engine.is_named_in(deployment)), ENGINES[0])
