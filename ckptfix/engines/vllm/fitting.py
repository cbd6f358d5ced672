"""Say whether a model fits its card, and what would make it."""

from collections.abc import Container, Iterator

from ckptfix.engines.shortage import Shortage
from ckptfix.engines.vllm.memory import Budget
from ckptfix.engines.vllm.releases import EVERY_RELEASE, describe_releases
from ckptfix.engines.workaround import Workaround, setting
from ckptfix.findings import Finding
from ckptfix.units import format_memory

WEIGHTS = Shortage(
    "vllm-weights-memory",
    "The weights leave no room for a context of 1,024 tokens, even with a small batch.",
    "weights-do-not-fit",
)
_BATCH = Shortage("vllm-batch-memory", "The weights and a full batch leave too little for the cache.")
_CONTEXT = Shortage("vllm-context-memory", "The cache does not hold one request of --max-model-len tokens.")
_STATES = Shortage(
    "vllm-mamba-state-memory",
    "CUDA graphs need a block of Mamba state for each of --max-num-seqs requests, and there are fewer.",
)
DESCRIPTIONS = [
    rule.describe(f"vLLM {describe_releases(EVERY_RELEASE)}", "read in the source; the estimate is measured on 0.34")
    for rule in (WEIGHTS, _BATCH, _CONTEXT, _STATES)
]


def _needs(budget: Budget, economy: Workaround) -> Iterator[tuple[Shortage, str, Workaround]]:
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
    """Yield what does not fit, and the flags with which it does."""
    for rule, detail, workaround in _needs(budget, economy):
        item = rule.avoided_by(workaround, detail, budget.server.deployment)
        yield item, Workaround() if item.named_in(ignored) else workaround
