"""The engines that ckptfix knows, and which of them a deployment runs."""

from ckptfix.engines.deployment import DEFAULT_ENGINE, Deployment
from ckptfix.engines.interface import Engine, RuleDescription
from ckptfix.engines.sglang.engine import Sglang
from ckptfix.engines.vllm.engine import Vllm

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Vllm(), Sglang())}
RULES: dict[str, RuleDescription] = {rule.name: rule for engine in ENGINES.values() for rule in engine.describe_rules()}


def engine_for(deployment: Deployment) -> Engine:
    """Return the engine that the deployment names. Where it names none, outputs are made for the first."""
    return ENGINES[deployment.engine or DEFAULT_ENGINE]
