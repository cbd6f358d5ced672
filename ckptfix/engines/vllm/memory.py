"""How vLLM divides a card among the weights, its own work and the cache, and the flags that make them fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckptfix.engines.gpus import GIB, MIB
from ckptfix.engines.interface import Memory
from ckptfix.engines.vllm.cache import CacheLayout
from ckptfix.engines.vllm.server import VllmServer
from ckptfix.engines.workaround import Workaround, setting

# docs/memory.md has the measurements that these were set by.
_DRIVER_BYTES = 600 * MIB
"""CUDA's total for a card is this much less than nvidia-smi's."""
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


def _logits(server: VllmServer) -> int:
    return server.batch_requests * server.model.architecture.number("vocab_size")


def _kept_bytes(server: VllmServer) -> int:
    """What vLLM holds all the time besides the weights: libraries, CUDA graphs, and the sampler's counts."""
    sublayers = 0 if server.has("--enforce-eager") else len(server.model.architecture.sublayers) // server.stages
    collectives = _COLLECTIVE_BYTES if server.deployment.gpus * server.stages > 1 else 0
    return _LIBRARY_BYTES + collectives + sublayers * _GRAPH_BYTES_A_SUBLAYER + _logits(server) * _KEPT_BYTES_A_LOGIT


def _peak_bytes(server: VllmServer) -> int:
    """What a full step needs while it runs: first for activations and Mamba's new states, then for sampling."""
    architecture = server.model.architecture
    hidden, inner = architecture.sizes["hidden"], architecture.sizes.get("intermediate", 0)
    routed = int(architecture.settings["num_experts_per_tok"] or 0) * (hidden + 2 * inner) if inner else 0
    activations = server.batch_tokens * max(routed, 8 * hidden) * server.value_bytes
    states = round(server.batch_requests * CacheLayout.of(server).state_bytes * _COPIES_OF_A_STATE)
    return max(activations + states, _logits(server) * _PEAK_BYTES_A_LOGIT)


@dataclass(frozen=True)
class Budget:
    """The memory of the fullest rank, on a card whose size is known."""

    server: VllmServer
    weight_bytes: int
    card_bytes: int

    def changed_by(self, workaround: Workaround) -> "Budget":
        """Return the budget under other flags."""
        return replace(self, server=replace(self.server, deployment=workaround.applied_to(self.server.deployment)))

    @property
    def granted_bytes(self) -> int:
        """The part of the card that vLLM allows itself. A cache of a given size may take all of it."""
        share = 1 if self.server.count("--kv-cache-memory-bytes") else self.server.utilization
        return max(0, round((self.card_bytes - _DRIVER_BYTES) * share))

    @property
    def engine_bytes(self) -> int:
        """The part of that which is neither weights nor cache."""
        kept, peak = _kept_bytes(self.server), _peak_bytes(self.server)
        if not self.server.measures_cache:
            return kept + peak
        # It then leaves a margin of the whole card free, unless its share of the card leaves more than that anyway.
        unused = self.card_bytes - _DRIVER_BYTES - self.granted_bytes
        margin = max(0, _CUDA_CONTEXT_BYTES + max(GIB, 3 * peak // 4) - unused)
        return kept + round(peak * _RESERVED_FOR_A_PEAK) + margin

    @property
    def cache_bytes(self) -> int:
        left = max(0, self.granted_bytes - self.weight_bytes - self.engine_bytes)
        return min(left, self.server.count("--kv-cache-memory-bytes") or left)

    @property
    def safe_cache_bytes(self) -> int:
        """Less the estimate's possible error, for the flags that ckptfix chooses."""
        if self.cache_bytes == self.server.count("--kv-cache-memory-bytes"):
            return self.cache_bytes
        return max(0, self.cache_bytes - self.weight_bytes // 50 - self.engine_bytes // 5)

    @property
    def layout(self) -> CacheLayout:
        return CacheLayout.of(self.server)

    def holds(self, tokens: int, cache_bytes: int) -> bool:
        """Whether a cache of this size takes a request this long, or as long as the server allows."""
        return self.layout.request_bytes(min(tokens, self.server.context_length)) <= cache_bytes

    def _economies(self) -> Iterator[Workaround]:
        """From the least change to the greatest. A share of the card that the user set may be all that is theirs."""
        yield Workaround()
        now = {"--max-num-seqs": self.server.batch_requests, "--max-num-batched-tokens": self.server.batch_tokens}
        smaller = Workaround({name: str(size) for name, size in _SMALL_BATCH.items() if size < now[name]})
        yield smaller
        if not self.server.has("--gpu-memory-utilization") and self.server.utilization < _HIGHEST_UTILIZATION:
            yield smaller | setting("--gpu-memory-utilization", _HIGHEST_UTILIZATION)

    def economy(self) -> Workaround | None:
        """Return the least change that leaves room for a useful context, or None where the weights leave none."""
        if self.holds(self.server.context_length, self.cache_bytes):
            return Workaround()
        economies = [(economy, self.changed_by(economy)) for economy in self._economies()]
        for economy, budget in economies:
            if budget.holds(_USEFUL_CONTEXT, budget.safe_cache_bytes):
                return economy
        economy, budget = economies[-1]
        return economy if budget.holds(_SHORTEST_CONTEXT, budget.cache_bytes) else None

    def length_that_fits(self) -> int | None:
        """Return the --max-model-len to serve with, where the server's own does not fit."""
        if self.server.chooses_length or self.holds(self.server.context_length, self.cache_bytes):
            return None
        tokens = self.layout.longest_request(self.safe_cache_bytes)
        return max(_SHORTEST_CONTEXT, tokens - tokens % _SHORTEST_CONTEXT)

    def requests_that_fit(self) -> int | None:
        """Return the --max-num-seqs to serve with, where CUDA graphs need a Mamba block for more than there are."""
        layout = self.layout
        needed = self.server.batch_requests * layout.block_bytes
        if not layout.state_blocks or self.server.has("--enforce-eager") or needed <= self.cache_bytes:
            return None
        return max(1, self.safe_cache_bytes // layout.block_bytes)

    def summary(self) -> Memory:
        """Return the figures that reports give."""
        layout, length = self.layout, self.server.context_length
        return Memory(
            fits=self.economy() is not None,
            weight_bytes=self.weight_bytes,
            gpu_bytes=self.card_bytes,
            engine_bytes=self.engine_bytes,
            cache_bytes=self.cache_bytes,
            context_length=length,
            request_bytes=layout.request_bytes(length),
            context_tokens=layout.longest_request(self.cache_bytes),
        )


def on_unknown_card(server: VllmServer, weight_bytes: int) -> Memory:
    """Return the figures that do not depend on the card's size."""
    length = server.context_length
    return Memory(
        weight_bytes=weight_bytes, context_length=length, request_bytes=CacheLayout.of(server).request_bytes(length)
    )
