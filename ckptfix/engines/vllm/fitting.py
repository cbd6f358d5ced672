"""Say whether a model fits its card, and what would make it."""

from collections.abc import Container, Iterator

from ckptfix.codes import CODES
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.interface import RuleDescription
from ckptfix.engines.vllm.memory import Budget
from ckptfix.engines.vllm.releases import EVERY_RELEASE, describe_releases
from ckptfix.engines.vllm.workaround import Workaround, setting
from ckptfix.findings import Finding, finding
from ckptfix.remedies import Remedy
from ckptfix.units import format_memory

_WEIGHTS, _BATCH, _CONTEXT, _STATES = (f"vllm-{part}-memory" for part in ("weights", "batch", "context", "mamba-state"))
_SUMMARIES = {
    _WEIGHTS: "The weights leave no room for a context of 1,024 tokens, even with a small batch.",
    _BATCH: "The weights and a full batch leave too little for the cache.",
    _CONTEXT: "The cache does not hold one request of --max-model-len tokens.",
    _STATES: "CUDA graphs need a block of Mamba state for each of --max-num-seqs requests, and there are fewer.",
}


def _code(rule: str) -> str:
    return "weights-do-not-fit" if rule == _WEIGHTS else "context-does-not-fit"


DESCRIPTIONS = [
    RuleDescription(
        name=name,
        code=_code(name),
        severity=CODES[_code(name)].severity,
        summary=summary,
        fix=CODES[_code(name)].fix,
        releases=f"vLLM {describe_releases(EVERY_RELEASE)}",
        evidence="read in the source; the estimate is measured on 0.34",
    )
    for name, summary in _SUMMARIES.items()
]


def weights_do_not_fit(weight_bytes: int, granted_bytes: int, deployment: Deployment, fix: Remedy | None) -> Finding:
    """Make the error for weights that leave no room on the card."""
    detail = (
        f"The weights take {format_memory(weight_bytes)} on each GPU at TP {deployment.tp}. vLLM may use "
        f"{format_memory(granted_bytes)} of the {deployment.card.name}, and needs some for its work and a cache."
    )
    return finding(_code(_WEIGHTS), ("--gpu", "--tp"), detail, fix=fix, evidence="source", rule=_WEIGHTS)


def _needs(budget: Budget, economy: Workaround) -> Iterator[tuple[str, str, Workaround]]:
    if economy.flags:
        detail = f"The weights and a full batch leave {format_memory(budget.cache_bytes)} for the cache."
        yield _BATCH, detail, economy
        budget = budget.changed_by(economy)
    has = f"the cache has {format_memory(budget.cache_bytes)}"
    if length := budget.length_that_fits():
        asked = budget.server.context_length
        detail = f"A context of {asked:,} tokens takes {format_memory(budget.layout.request_bytes(asked))}, and {has}."
        yield _CONTEXT, detail, setting("--max-model-len", length)
    if requests := budget.requests_that_fit():
        asked = budget.server.batch_requests
        size = format_memory(asked * budget.layout.block_bytes)
        detail = f"CUDA graphs need a block of Mamba state for each of {asked:,} requests, {size} in all, and {has}."
        yield _STATES, detail, setting("--max-num-seqs", requests)


def corrections(budget: Budget, economy: Workaround, ignored: Container[str]) -> Iterator[tuple[Finding, Workaround]]:
    """Yield what does not fit, and the flags with which it does. Each is an error only in the user's own command."""
    for rule, detail, workaround in _needs(budget, economy):
        item = finding(
            _code(rule),
            workaround.flags,
            detail,
            severity="error" if budget.server.deployment.has_users_command else "warning",
            fix=f"Serve {workaround.describe()}.",
            evidence="source",
            rule=rule,
        )
        yield item, Workaround() if item.named_in(ignored) else workaround
