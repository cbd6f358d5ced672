"""How SGLang divides a GPU: the weights and the cache get one share of it, and the cache is what the weights leave."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from math import prod

from ckptfix.engines.deployment import Workaround, setting
from ckptfix.engines.gpus import GIB, MIB
from ckptfix.engines.memory import Memory, Shortage, bytes_of_a_weight, expert_bytes
from ckptfix.engines.rules import Case
from ckptfix.engines.settings import EngineSettings
from ckptfix.engines.sglang.flags import CUTLASS, FLASHINFER_MXFP4, MARLIN_RUNNER, TRITON, TRTLLM, attention_backends
from ckptfix.findings import Finding, finding
from ckptfix.formats.schemes import ceil_div, round_up
from ckptfix.storage.documents import texts
from ckptfix.units import format_memory

SHARE = "--mem-fraction-static"
_WEIGHTS = Shortage(
    "sglang-weights-memory",
    "The weights leave no room for a context of 1,024 tokens, even with a small batch.",
    "weights-do-not-fit",
)
_STATIC = Shortage("sglang-static-memory", f"The default {SHARE} leaves too little for the cache beside the weights.")
_CONTEXT = Shortage("sglang-context-memory", "The cache holds less than one request of full length.", "context-limited")
MEMORY_RULES = (_WEIGHTS, _STATIC, _CONTEXT)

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
"""Below each size of GPU in GiB: the tokens of a prefill step, and the largest batch under TP 4 and from there on."""
_LARGEST_STEP = (16384, 512, 512)
_PREFILL_GRAPHS = {2048: 42, 4096: 50, 8192: 58, 16384: 74}
_SMALL_BATCH = {"--chunked-prefill-size": 2048, "--max-running-requests": 32}
_UNSEEN_BYTES = 1150 * MIB
"""What the driver and CUDA's context take before SGLang looks at the free memory."""
_COLLECTIVE_BYTES = 1 * GIB
STATES_OF_A_REQUEST = 5
_USEFUL_CONTEXT, _SHORTEST_CONTEXT = 4096, 1024


def held_bytes(case: Case) -> float:
    """Return the bytes of all the modules of one class, on one rank."""
    size = bytes_of_a_weight(case.matrices[0], case.settings)
    if not case.experts:
        return len(case.module_class.modules) * size * prod(case.local_shape)
    if (case.format, case.kernel) == ("mxfp4", TRITON):
        size = 2
    inner_multiple, width_multiple = _PADDING.get((case.format, case.kernel or ""), (1, 1))
    inner = ceil_div(case.traits.rows, case.ranks)
    width = case.traits.columns
    weights = len(case.matrices) * round_up(inner, inner_multiple) * round_up(width, width_multiple)
    return expert_bytes(case, weights, size)


def _captures_graphs(settings: EngineSettings, phase: str) -> bool:
    """Whether CUDA graphs are made for `prefill`, or for `decode`."""
    if settings.has(f"--disable-{phase}-cuda-graph") or settings.choice(f"--cuda-graph-backend-{phase}") == "disabled":
        return False
    return "torch_native" not in attention_backends(settings.deployment).values()


def _working_bytes(settings: EngineSettings) -> int:
    """What SGLang expects to need for activations and CUDA graphs."""
    card = settings.deployment.card.memory or 0
    tp = settings.deployment.tp
    tokens, narrow, wide = next((step[1:] for step in _STEPS if card < step[0] * GIB), _LARGEST_STEP)
    tokens = max(settings.count("--chunked-prefill-size") or tokens, 2048)
    batch = settings.count("--max-running-requests") or (narrow if tp < 4 else wide)
    graphs = next((count for size, count in _PREFILL_GRAPHS.items() if tokens <= size), max(_PREFILL_GRAPHS.values()))
    megabytes = 512 + 1.5 * tokens + 128 * tp * settings.stages
    megabytes += 2 * batch if _captures_graphs(settings, "decode") else 0
    megabytes += 8 * graphs if _captures_graphs(settings, "prefill") else 0
    return round(megabytes * MIB)


def _token_bytes(settings: EngineSettings) -> float:
    """Sliding layers have a pool of their own, which holds a fixed part of the tokens."""
    sliding = texts(settings.model.architecture.settings.get("layer_types")).count("sliding_attention")
    ratio = 1 if settings.has("--disable-hybrid-swa-memory") else settings.fraction("--swa-full-tokens-ratio") or 0.8
    sizes = list(map(settings.token_bytes, settings.sublayers("attention")))
    return max(1, (len(sizes) - sliding * (1 - ratio)) * max(sizes, default=0) / settings.stages)


@dataclass(frozen=True)
class SglangBudget:
    """The memory of the fullest rank."""

    settings: EngineSettings
    weight_bytes: int

    def changed_by(self, workaround: Workaround) -> "SglangBudget":
        """Return the pools under other flags."""
        return replace(self, settings=self.settings.changed_by(workaround))

    @property
    def card_bytes(self) -> int:
        return self.settings.deployment.card.memory or 0

    def _share_beside(self, working_bytes: int) -> float:
        return round(1 - working_bytes / self.card_bytes, 3)

    @property
    def share(self) -> float:
        """On a large GPU, SGLang by itself leaves at least 10 GiB for its work."""
        least = 10 * GIB if self.card_bytes > 60 * GIB else 0
        return self.settings.fraction(SHARE) or self._share_beside(max(_working_bytes(self.settings), least))

    @property
    def free_bytes(self) -> int:
        is_alone = self.settings.deployment.tp * self.settings.stages == 1
        return max(0, self.card_bytes - _UNSEEN_BYTES - (0 if is_alone else _COLLECTIVE_BYTES))

    @property
    def granted_bytes(self) -> int:
        return max(0, round(self.free_bytes * self.share))

    @property
    def cache_bytes(self) -> int:
        return max(0, self.granted_bytes - self.weight_bytes)

    @property
    def _state_bytes(self) -> int:
        return sum(map(self.settings.state_bytes, self.settings.sublayers("mamba"))) // self.settings.stages

    @property
    def tokens(self) -> int:
        """What the cache holds once Mamba's states have their part; 0 if that is too little for one request."""
        settings, state, cache = self.settings, self._state_bytes, self.cache_bytes
        is_uncached = settings.has("--disable-radix-cache")
        if state:
            ratio = settings.fraction("--mamba-full-memory-ratio") or 0.9
            asked = settings.count("--max-mamba-cache-size") or (
                is_uncached and settings.count("--max-running-requests")
            )
            states = asked or int(cache * ratio / (1 + ratio)) // state - 1
            if not asked and states < (1 if is_uncached else STATES_OF_A_REQUEST):
                return 0
            cache -= (states + 1) * state
        tokens = max(0, int(cache / _token_bytes(settings)))
        return min(tokens, settings.count("--max-total-tokens") or tokens)

    def _holds(self, tokens: int) -> bool:
        return self.tokens >= min(
            tokens, self.settings.context_length, self.settings.count("--max-total-tokens") or tokens
        )

    def flags_to_fit(self) -> Workaround | None:
        """Return the flags that leave room for a useful context, or None where the weights leave none.

        A share of the GPU that the user set may be all that is theirs.
        """
        if self._holds(_USEFUL_CONTEXT):
            return Workaround()
        smaller = Workaround()
        if not self.settings.has(SHARE):
            smaller = Workaround(
                {name: str(min(size, self.settings.count(name) or size)) for name, size in _SMALL_BATCH.items()}
            )
            smaller |= setting(SHARE, self._share_beside(_working_bytes(self.changed_by(smaller).settings)))
        return smaller if self.changed_by(smaller)._holds(_SHORTEST_CONTEXT) else None

    def shortages(self, ignored: Container[str]) -> Iterator[tuple[Finding, Workaround]]:
        """Yield what does not fit. SGLang starts with a cache shorter than its context, so that needs no flag."""
        pools = self
        smaller = self.flags_to_fit()
        if smaller and smaller.flags:
            detail = f"SGLang's own {SHARE}, {self.share}, leaves {format_memory(self.cache_bytes)} for the cache."
            item = _STATIC.avoided_by(smaller, detail, self.settings.deployment)
            yield item, Workaround() if item.named_in(ignored) else smaller
            pools = self.changed_by(smaller)
        if not pools._holds(self.settings.context_length):
            detail = (
                f"The cache holds about {pools.tokens:,} tokens, and the context is {self.settings.context_length:,}."
            )
            yield (
                finding(_CONTEXT.code, "--context-length", detail, evidence="source", rule=_CONTEXT.name),
                Workaround(),
            )

    def summary(self) -> Memory:
        """Return the figures that reports give."""
        length = self.settings.context_length
        request = round(length * _token_bytes(self.settings)) + self._state_bytes
        memory = Memory(weight_bytes=self.weight_bytes, context_length=length, request_bytes=request)
        if not self.card_bytes:
            return memory
        return replace(
            memory,
            fits=self.flags_to_fit() is not None,
            gpu_bytes=self.card_bytes,
            engine_bytes=self.free_bytes - self.granted_bytes,
            cache_bytes=self.cache_bytes,
            context_tokens=self.tokens,
        )
