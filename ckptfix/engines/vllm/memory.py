"""How vLLM divides a GPU among the weights, its own work and the cache, and the flags that make them fit."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from ckptfix.engines import flags
from ckptfix.engines.deployment import Workaround, setting
from ckptfix.engines.gpus import GIB, MIB
from ckptfix.engines.memory import Memory, Shortage
from ckptfix.engines.settings import EngineSettings
from ckptfix.engines.vllm.flags import CHOSEN_BY_VLLM
from ckptfix.engines.vllm.footprint import CacheLayout
from ckptfix.findings import Finding
from ckptfix.units import format_memory

_WEIGHTS = Shortage(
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
MEMORY_RULES = (_WEIGHTS, _BATCH, _CONTEXT, _STATES)

_DEFAULT_UTILIZATION = 0.92
_FIRST_WITH_LARGEST_BATCH = 28
_FIRST_TO_MEASURE_CACHE = 34
# docs/engines.md has the measurements that these were set by.
_DRIVER_BYTES = 600 * MIB
"""CUDA's total for a GPU is this much less than nvidia-smi's."""
_CUDA_CONTEXT_BYTES = 700 * MIB
_LIBRARY_BYTES = 300 * MIB
_COLLECTIVE_BYTES = 1 * GIB
_GRAPH_BYTES_A_SUBLAYER = 16 * MIB
_KEPT_BYTES_A_LOGIT, _PEAK_BYTES_A_LOGIT = 4, 4
_COPIES_OF_A_STATE = 1.5
_RESERVED_FOR_A_PEAK = 1.5
"""torch's allocator reserves more than it hands out."""
_SMALL_BATCH = {"--max-num-seqs": 32, "--max-num-batched-tokens": 2048}
_HIGHEST_UTILIZATION = 0.96
_USEFUL_CONTEXT, _SHORTEST_CONTEXT = 4096, 1024


@dataclass(frozen=True)
class VllmBudget:
    """The memory of the fullest rank."""

    settings: EngineSettings
    weight_bytes: int

    def changed_by(self, workaround: Workaround) -> "VllmBudget":
        """Return the budget under other flags."""
        return replace(self, settings=self.settings.changed_by(workaround))

    @property
    def card_bytes(self) -> int:
        return self.settings.deployment.card.memory or 0

    @property
    def measures_cache(self) -> bool:
        """Whether the cache is sized after warm-up, from what is then free. vLLM calls that the extensible cache."""
        is_off = flags.value_of(self.settings.deployment.engine_flags, "--enable-extensible-kv-cache") == flags.OFF
        is_new = self.settings.release >= _FIRST_TO_MEASURE_CACHE
        return is_new and not (is_off or self.settings.has("--kv-cache-memory-bytes"))

    @property
    def utilization(self) -> float:
        asked = self.settings.fraction("--gpu-memory-utilization")
        return asked or (1.0 if self.measures_cache else _DEFAULT_UTILIZATION)

    def _default_batch(self) -> tuple[int, int]:
        """The tokens and the requests of one step, which vLLM chooses by the GPU."""
        card = self.settings.deployment.card
        if (card.memory or 0) >= 160 * GIB and self.settings.release >= _FIRST_WITH_LARGEST_BATCH:
            return 16384, 1024
        is_large = (card.memory or 0) >= 70 * GIB and not card.name.startswith("a100") and card.gpu != "sm121"
        return (8192, 1024) if is_large else (2048, 256)

    @property
    def batch_tokens(self) -> int:
        return max(1, self.settings.count("--max-num-batched-tokens") or self._default_batch()[0])

    @property
    def batch_requests(self) -> int:
        return max(1, min(self.settings.count("--max-num-seqs") or self._default_batch()[1], self.batch_tokens))

    @property
    def _logits(self) -> int:
        return self.batch_requests * self.settings.model.architecture.number("vocab_size")

    @property
    def _kept_bytes(self) -> int:
        """What vLLM holds all the time besides the weights: libraries, CUDA graphs, and the sampler's counts."""
        sublayers = (
            0
            if self.settings.has("--enforce-eager")
            else len(self.settings.model.architecture.sublayers) // self.settings.stages
        )
        collectives = _COLLECTIVE_BYTES if self.settings.deployment.gpus * self.settings.stages > 1 else 0
        return _LIBRARY_BYTES + collectives + sublayers * _GRAPH_BYTES_A_SUBLAYER + self._logits * _KEPT_BYTES_A_LOGIT

    @property
    def _peak_bytes(self) -> int:
        """What a full step needs while it runs: first for activations and Mamba's new states, then for sampling."""
        architecture = self.settings.model.architecture
        hidden = architecture.sizes["hidden"]
        inner = architecture.sizes.get("intermediate", 0)
        routed = int(architecture.settings["num_experts_per_tok"] or 0) * (hidden + 2 * inner) if inner else 0
        activations = self.batch_tokens * max(routed, 8 * hidden) * self.settings.value_bytes
        states = round(self.batch_requests * self.layout.state_bytes * _COPIES_OF_A_STATE)
        return max(activations + states, self._logits * _PEAK_BYTES_A_LOGIT)

    @property
    def granted_bytes(self) -> int:
        """The part of the GPU that vLLM allows itself. A cache of a given size may take all of it."""
        share = 1 if self.settings.count("--kv-cache-memory-bytes") else self.utilization
        return max(0, round((self.card_bytes - _DRIVER_BYTES) * share))

    @property
    def engine_bytes(self) -> int:
        """The part of that which is neither weights nor cache."""
        kept, peak = self._kept_bytes, self._peak_bytes
        if not self.measures_cache:
            return kept + peak
        # It then leaves a margin of the whole GPU free, unless its share of the GPU leaves more than that anyway.
        unused = self.card_bytes - _DRIVER_BYTES - self.granted_bytes
        margin = max(0, _CUDA_CONTEXT_BYTES + max(GIB, 3 * peak // 4) - unused)
        return kept + round(peak * _RESERVED_FOR_A_PEAK) + margin

    @property
    def cache_bytes(self) -> int:
        left = max(0, self.granted_bytes - self.weight_bytes - self.engine_bytes)
        return min(left, self.settings.count("--kv-cache-memory-bytes") or left)

    @property
    def safe_cache_bytes(self) -> int:
        """Less the estimate's possible error, for the flags that ckptfix chooses."""
        if self.cache_bytes == self.settings.count("--kv-cache-memory-bytes"):
            return self.cache_bytes
        return max(0, self.cache_bytes - self.weight_bytes // 50 - self.engine_bytes // 5)

    @property
    def layout(self) -> CacheLayout:
        return CacheLayout.of(self.settings, self.batch_tokens)

    def holds(self, tokens: int, cache_bytes: int) -> bool:
        """Whether a cache of this size takes a request this long, or as long as the server allows."""
        return self.layout.request_bytes(min(tokens, self.settings.context_length)) <= cache_bytes

    def _smaller_flags(self) -> Iterator[Workaround]:
        """From the least change to the greatest. A share of the GPU that the user set may be all that is theirs."""
        yield Workaround()
        now = {"--max-num-seqs": self.batch_requests, "--max-num-batched-tokens": self.batch_tokens}
        smaller = Workaround({name: str(size) for name, size in _SMALL_BATCH.items() if size < now[name]})
        yield smaller
        if not self.settings.has("--gpu-memory-utilization") and self.utilization < _HIGHEST_UTILIZATION:
            yield smaller | setting("--gpu-memory-utilization", _HIGHEST_UTILIZATION)

    def flags_to_fit(self) -> Workaround | None:
        """Return the least change that leaves room for a useful context, or None where the weights leave none."""
        if self.holds(self.settings.context_length, self.cache_bytes):
            return Workaround()
        choices = [(smaller, self.changed_by(smaller)) for smaller in self._smaller_flags()]
        for smaller, budget in choices:
            if budget.holds(_USEFUL_CONTEXT, budget.safe_cache_bytes):
                return smaller
        smaller, budget = choices[-1]
        return smaller if budget.holds(_SHORTEST_CONTEXT, budget.cache_bytes) else None

    def length_that_fits(self) -> int | None:
        """Return the --max-model-len to serve with, where the server's own does not fit."""
        if self.settings.count("--max-model-len") == CHOSEN_BY_VLLM or self.holds(
            self.settings.context_length, self.cache_bytes
        ):
            return None
        tokens = self.layout.longest_request(self.safe_cache_bytes)
        return max(_SHORTEST_CONTEXT, tokens - tokens % _SHORTEST_CONTEXT)

    def requests_that_fit(self) -> int | None:
        """Return the --max-num-seqs to serve with, where CUDA graphs need a Mamba block for more than there are."""
        layout = self.layout
        needed = self.batch_requests * layout.block_bytes
        if not layout.state_blocks or self.settings.has("--enforce-eager") or needed <= self.cache_bytes:
            return None
        return max(1, self.safe_cache_bytes // layout.block_bytes)

    def summary(self) -> Memory:
        """Return the figures that reports give."""
        length = self.settings.context_length
        request = self.layout.request_bytes(length)
        memory = Memory(weight_bytes=self.weight_bytes, context_length=length, request_bytes=request)
        if not self.card_bytes:
            return memory
        return replace(
            memory,
            fits=self.flags_to_fit() is not None,
            gpu_bytes=self.card_bytes,
            engine_bytes=self.engine_bytes,
            cache_bytes=self.cache_bytes,
            context_tokens=self.layout.longest_request(self.cache_bytes),
        )

    def _needs(self) -> Iterator[tuple[Shortage, str, Workaround]]:
        budget = self
        smaller = self.flags_to_fit()
        if smaller and smaller.flags:
            detail = f"The weights and a full batch leave {format_memory(self.cache_bytes)} for the cache."
            yield _BATCH, detail, smaller
            budget = self.changed_by(smaller)
        has = f"the cache has {format_memory(budget.cache_bytes)}"
        if length := budget.length_that_fits():
            asked = budget.settings.context_length
            size = format_memory(budget.layout.request_bytes(asked))
            yield (
                _CONTEXT,
                f"A context of {asked:,} tokens takes {size}, and {has}.",
                setting("--max-model-len", length),
            )
        if requests := budget.requests_that_fit():
            asked = budget.batch_requests
            size = format_memory(asked * budget.layout.block_bytes)
            detail = (
                f"CUDA graphs need a block of Mamba state for each of {asked:,} requests, {size} in all, and {has}."
            )
            yield _STATES, detail, setting("--max-num-seqs", requests)

    def shortages(self, ignored: Container[str]) -> Iterator[tuple[Finding, Workaround]]:
        """Yield what does not fit, and the flags with which it does."""
        for rule, detail, workaround in self._needs():
            item = rule.avoided_by(workaround, detail, self.settings.deployment)
            yield item, Workaround() if item.named_in(ignored) else workaround
