"""How SGLang divides a card: the weights and the cache get one share of it, and the cache is what the weights leave."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from math import prod

from ckptfix.engines.gpus import GIB, MIB
from ckptfix.engines.interface import Memory
from ckptfix.engines.sglang.rule import RELEASE_NAME, SglangCase
from ckptfix.engines.sglang.runners import CUTLASS, FLASHINFER_MXFP4, MARLIN_RUNNER, TRITON, TRTLLM
from ckptfix.engines.sglang.server import SglangServer
from ckptfix.engines.shortage import Shortage
from ckptfix.engines.weights import bytes_of_a_weight, expert_bytes
from ckptfix.engines.workaround import Workaround, setting
from ckptfix.findings import Finding, finding
from ckptfix.formats.schemes import ceil_div, round_up
from ckptfix.storage.documents import texts
from ckptfix.units import format_memory

SHARE = "--mem-fraction-static"
WEIGHTS = Shortage(
    "sglang-weights-memory",
    "The weights leave no room for a context of 1,024 tokens, even with a small batch.",
    "weights-do-not-fit",
)
_STATIC = Shortage("sglang-static-memory", f"The default {SHARE} leaves too little for the cache beside the weights.")
_CONTEXT = Shortage("sglang-context-memory", "The cache holds less than one request of full length.", "context-limited")
DESCRIPTIONS = [
    rule.describe(f"SGLang {RELEASE_NAME}", "read in the source; the estimate is measured on 1.0.1")
    for rule in (WEIGHTS, _STATIC, _CONTEXT)
]

_PADDING = {
    ("mxfp4", MARLIN_RUNNER): (128, 256),
    ("mxfp4", FLASHINFER_MXFP4): (128, 256),
    ("mxfp4", TRITON): (64, 1),
    ("nvfp4", MARLIN_RUNNER): (128, 1),
    ("nvfp4", CUTLASS): (128, 1),
    ("nvfp4", TRTLLM): (128, 256),
    ("fp8", TRTLLM): (128, 1),
    ("dense", TRTLLM): (128, 1),
}
"""For each format and runner, the multiples to which a rank's intermediate size and the experts' width are padded."""
_STEPS = ((20, 2048, 8, 8), (60, 4096, 128, 160), (160, 8192, 256, 512))
"""Below each size of card in GiB: the tokens of a prefill step, and the largest batch under TP 4 and from there on."""
_LARGEST_STEP = (16384, 512, 512)
_PREFILL_GRAPHS = {2048: 42, 4096: 50, 8192: 58, 16384: 74}
_SMALL_BATCH = {"--chunked-prefill-size": 2048, "--max-running-requests": 32}
_UNSEEN_BYTES = 1150 * MIB
"""What the driver and CUDA's context take before SGLang looks at the free memory."""
_COLLECTIVE_BYTES = 1 * GIB
STATES_OF_A_REQUEST = 5
_USEFUL_CONTEXT, _SHORTEST_CONTEXT = 4096, 1024


def held_bytes(case: SglangCase) -> float:
    """Return the bytes of all the modules of one class, on one rank."""
    size = bytes_of_a_weight(case.matrices[0], case.server)
    if not case.experts:
        return len(case.module_class.modules) * size * prod(case.local_shape)
    if (case.format, case.kernel) == ("mxfp4", TRITON):
        size = 2
    inner_multiple, width_multiple = _PADDING.get((case.format, case.kernel or ""), (1, 1))
    inner, width = ceil_div(case.traits.rows, case.ranks), case.traits.columns
    weights = len(case.matrices) * round_up(inner, inner_multiple) * round_up(width, width_multiple)
    return expert_bytes(case, weights, size, case.server.expert_parallel_size)


def _working_bytes(server: SglangServer) -> int:
    """What SGLang expects to need for activations and CUDA graphs."""
    card, tp = server.deployment.card.memory or 0, server.deployment.tp
    tokens, narrow, wide = next((step[1:] for step in _STEPS if card < step[0] * GIB), _LARGEST_STEP)
    tokens = max(server.count("--chunked-prefill-size") or tokens, 2048)
    batch = server.count("--max-running-requests") or (narrow if tp < 4 else wide)
    graphs = next((count for size, count in _PREFILL_GRAPHS.items() if tokens <= size), max(_PREFILL_GRAPHS.values()))
    megabytes = 512 + 1.5 * tokens + 128 * tp * server.stages
    megabytes += 2 * batch if server.captures_graphs("decode") else 0
    megabytes += 8 * graphs if server.captures_graphs("prefill") else 0
    return round(megabytes * MIB)


def _token_bytes(server: SglangServer) -> float:
    """Sliding layers have a pool of their own, which holds a fixed part of the tokens."""
    sliding = texts(server.model.architecture.settings.get("layer_types")).count("sliding_attention")
    ratio = 1 if server.has("--disable-hybrid-swa-memory") else server.fraction("--swa-full-tokens-ratio") or 0.8
    sizes = list(map(server.token_bytes, server.sublayers("attention")))
    return max(1, (len(sizes) - sliding * (1 - ratio)) * max(sizes, default=0) / server.stages)


@dataclass(frozen=True)
class Pools:
    """The memory of the fullest rank."""

    server: SglangServer
    weight_bytes: int

    def changed_by(self, workaround: Workaround) -> "Pools":
        """Return the pools under other flags."""
        return replace(self, server=replace(self.server, deployment=workaround.applied_to(self.server.deployment)))

    @property
    def card_bytes(self) -> int:
        return self.server.deployment.card.memory or 0

    def _share_beside(self, working_bytes: int) -> float:
        return round(1 - working_bytes / self.card_bytes, 3)

    @property
    def share(self) -> float:
        """On a large card, SGLang by itself leaves at least 10 GiB for its work."""
        least = 10 * GIB if self.card_bytes > 60 * GIB else 0
        return self.server.fraction(SHARE) or self._share_beside(max(_working_bytes(self.server), least))

    @property
    def free_bytes(self) -> int:
        is_alone = self.server.deployment.tp * self.server.stages == 1
        return max(0, self.card_bytes - _UNSEEN_BYTES - (0 if is_alone else _COLLECTIVE_BYTES))

    @property
    def static_bytes(self) -> int:
        return max(0, round(self.free_bytes * self.share))

    @property
    def cache_bytes(self) -> int:
        return max(0, self.static_bytes - self.weight_bytes)

    @property
    def _state_bytes(self) -> int:
        return sum(map(self.server.state_bytes, self.server.sublayers("mamba"))) // self.server.stages

    @property
    def tokens(self) -> int:
        """What the cache holds once Mamba's states have their part; 0 if that is too little for one request."""
        server, state, cache = self.server, self._state_bytes, self.cache_bytes
        is_uncached = server.has("--disable-radix-cache")
        if state:
            ratio = server.fraction("--mamba-full-memory-ratio") or 0.9
            asked = server.count("--max-mamba-cache-size") or (is_uncached and server.count("--max-running-requests"))
            states = asked or int(cache * ratio / (1 + ratio)) // state - 1
            if not asked and states < (1 if is_uncached else STATES_OF_A_REQUEST):
                return 0
            cache -= (states + 1) * state
        tokens = max(0, int(cache / _token_bytes(server)))
        return min(tokens, server.count("--max-total-tokens") or tokens)

    def _holds(self, tokens: int) -> bool:
        return self.tokens >= min(tokens, self.server.context_length, self.server.count("--max-total-tokens") or tokens)

    def economy(self) -> Workaround | None:
        """Return the flags that leave room for a useful context, or None where the weights leave none.

        A share of the card that the user set may be all that is theirs.
        """
        if self._holds(_USEFUL_CONTEXT):
            return Workaround()
        economy = Workaround()
        if not self.server.has(SHARE):
            economy = Workaround(
                {name: str(min(size, self.server.count(name) or size)) for name, size in _SMALL_BATCH.items()}
            )
            economy |= setting(SHARE, self._share_beside(_working_bytes(self.changed_by(economy).server)))
        return economy if self.changed_by(economy)._holds(_SHORTEST_CONTEXT) else None

    def shortages(self, ignored: Container[str]) -> Iterator[tuple[Finding, Workaround]]:
        """Yield what does not fit. SGLang starts with a cache shorter than its context, so that needs no flag."""
        pools, economy = self, self.economy()
        if economy and economy.flags:
            detail = f"SGLang's own {SHARE}, {self.share}, leaves {format_memory(self.cache_bytes)} for the cache."
            item = _STATIC.avoided_by(economy, detail, self.server.deployment)
            yield item, Workaround() if item.named_in(ignored) else economy
            pools = self.changed_by(economy)
        if not pools._holds(self.server.context_length):
            detail = (
                f"The cache holds about {pools.tokens:,} tokens, and the context is {self.server.context_length:,}."
            )
            yield (
                finding(_CONTEXT.code, "--context-length", detail, evidence="source", rule=_CONTEXT.name),
                Workaround(),
            )

    def summary(self) -> Memory:
        """Return the figures that reports give."""
        length = self.server.context_length
        request = round(length * _token_bytes(self.server)) + self._state_bytes
        memory = Memory(weight_bytes=self.weight_bytes, context_length=length, request_bytes=request)
        if not self.card_bytes:
            return memory
        return replace(
            memory,
            fits=self.economy() is not None,
            gpu_bytes=self.card_bytes,
            engine_bytes=self.free_bytes - self.static_bytes,
            cache_bytes=self.cache_bytes,
            context_tokens=self.tokens,
        )
