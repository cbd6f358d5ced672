"""How vLLM divides a card among the weights, its own work and the cache, and the flags that make them fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckptfix.engines.gpus import GIB, MIB
from ckptfix.engines.interface import Memory
from ckptfix.engines.vllm.cache import CacheLayout
from ckptfix.engines.vllm.server import Server
from ckptfix.engines.vllm.workaround import Workaround, setting

_DRIVER_BYTES = 480 * MIB
"""CUDA's total for a card is this much less than nvidia-smi's."""
_LIBRARY_BYTES = 300 * MIB
_COLLECTIVE_BYTES = 1 * GIB
_GRAPH_BYTES_A_LAYER = 30 * MIB
_BYTES_A_LOGIT = 30
"""The sampler holds several copies of each request's logits."""
_SMALL_BATCH = {"--max-num-seqs": 32, "--max-num-batched-tokens": 2048}
_HIGHEST_UTILIZATION = 0.96
_USEFUL_CONTEXT, _SHORTEST_CONTEXT = 4096, 1024


def _engine_bytes(server: Server) -> int:
    """What vLLM's start-up finds that it needs besides the weights: a full step, CUDA graphs and libraries."""
    architecture = server.model.architecture
    logits = server.batch_requests * architecture.number("vocab_size") * _BYTES_A_LOGIT
    graphs = 0 if server.has("--enforce-eager") else _GRAPH_BYTES_A_LAYER * len(architecture.sublayers) // server.stages
    collectives = _COLLECTIVE_BYTES if server.deployment.gpus * server.stages > 1 else 0
    hidden, inner = architecture.sizes["hidden"], architecture.sizes.get("intermediate", 0)
    routed = int(architecture.settings["num_experts_per_tok"] or 0) * (hidden + 2 * inner) if inner else 0
    activations = server.batch_tokens * (routed + 8 * hidden) * server.value_bytes
    return _LIBRARY_BYTES + collectives + graphs + logits + activations


@dataclass(frozen=True)
class Budget:
    """The memory of the fullest rank, on a card whose size is known."""

    server: Server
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
    def cache_bytes(self) -> int:
        left = max(0, self.granted_bytes - self.weight_bytes - _engine_bytes(self.server))
        return min(left, self.server.count("--kv-cache-memory-bytes") or left)

    @property
    def safe_cache_bytes(self) -> int:
        """Less the estimate's possible error, for the flags that ckptfix chooses."""
        if self.cache_bytes == self.server.count("--kv-cache-memory-bytes"):
            return self.cache_bytes
        return max(0, self.cache_bytes - self.weight_bytes // 50 - _engine_bytes(self.server) // 5)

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
        if not self.server.has("--gpu-memory-utilization"):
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
            engine_bytes=_engine_bytes(self.server),
            cache_bytes=self.cache_bytes,
            context_length=length,
            request_bytes=layout.request_bytes(length),
            context_tokens=layout.longest_request(self.cache_bytes),
        )


def on_unknown_card(server: Server, weight_bytes: int) -> Memory:
    """Return the figures that do not depend on the card's size."""
    length = server.context_length
    return Memory(
        weight_bytes=weight_bytes, context_length=length, request_bytes=CacheLayout.of(server).request_bytes(length)
    )
