"""What one rank of vLLM holds: the weights as its kernels pad them, and a request's part of the cache."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from math import prod

from ckptfix.engines import flags
from ckptfix.engines.memory import bytes_of_a_weight, expert_bytes
from ckptfix.engines.rules import Case
from ckptfix.engines.settings import EngineSettings
from ckptfix.engines.vllm.linear_kernels import runs_on_humming
from ckptfix.formats.schemes import ceil_div, round_up

_HUMMING_TILE = (256, 128)
"""The multiples to which Humming pads the rows and the columns of each matrix."""
_MXFP4_PADDING = {"marlin": (128, 256), "flashinfer_trtllm": (128, 256), "flashinfer_cutlass": (128, 128)}
_PADDING = {"marlin": (64, 1), "flashinfer_trtllm": (128, 256), "flashinfer_cutlass": (128, 1)}
"""For each MoE kernel, the multiples to which a rank's intermediate size and the experts' width are padded."""
_BLOCK_TOKENS = 16
_STEPS_IN_FLIGHT = 2
_LONGEST = 1 << 40


def _tiled(rows: int, columns: int) -> int:
    return round_up(rows, _HUMMING_TILE[0]) * round_up(columns, _HUMMING_TILE[1])


def _weights_of_an_expert(case: Case, projections: int) -> int:
    """Count one rank's part of one expert. All its projections but the last are fused into one matrix."""
    inner = ceil_div(case.traits.rows, case.ranks)
    width = case.traits.columns
    if case.kernel == "humming":
        return _tiled((projections - 1) * inner, width) + _tiled(width, inner)
    padding = _MXFP4_PADDING if case.format == "mxfp4" else _PADDING
    inner_multiple, width_multiple = padding.get(case.kernel or "", (1, 1))
    return projections * round_up(inner, inner_multiple) * round_up(width, width_multiple)


def held_bytes(case: Case) -> float:
    """Return the bytes of all the modules of one class."""
    size = bytes_of_a_weight(case.matrices[0], case.settings)
    if case.experts:
        weights = _weights_of_an_expert(case, len(case.matrices))
        return expert_bytes(case, weights, size)
    weights = _tiled(*case.local_shape) if runs_on_humming(case) else prod(case.local_shape)
    return len(case.module_class.modules) * size * weights


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """vLLM sorts the layers into groups of one size and kind, and gives every group blocks from one pool."""

    block_bytes: int
    block_tokens: int
    full_groups: int
    sliding_groups: int
    sliding_tokens: int
    """The most that a sliding layer holds: its window, and the tokens that are being computed."""
    state_blocks: int
    """What one request takes for Mamba's state, whatever its length."""
    state_bytes: int
    """One request's state in one Mamba layer."""

    @classmethod
    def of(cls, settings: EngineSettings, batch_tokens: int) -> CacheLayout:
        architecture = settings.model.architecture
        attentions = settings.sublayers("attention")
        mixers = settings.sublayers("mamba")
        slides = settings.loader.slides_every_other_layer and not settings.has("--disable-hybrid-kv-cache-manager")
        window = architecture.settings["sliding_window"] if slides else 0
        sliding = ceil_div(len(attentions), 2) if window else 0
        full, sliding, mamba = (ceil_div(n, settings.stages) for n in (len(attentions) - sliding, sliding, len(mixers)))
        counts = [count for count in (full, sliding, mamba) if count] or [1]
        group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
        token = max(map(settings.token_bytes, attentions), default=1)
        state = max(map(settings.state_bytes, mixers), default=0)
        caches_prefixes = flags.value_of(settings.deployment.engine_flags, "--enable-prefix-caching") != flags.OFF
        # A block of attention grows until it is as large as one state.
        block_tokens = round_up(max(1, ceil_div(state, token)), _BLOCK_TOKENS)
        return cls(
            block_bytes=group * block_tokens * token,
            block_tokens=block_tokens,
            full_groups=ceil_div(full, group),
            sliding_groups=ceil_div(sliding, group),
            sliding_tokens=int(window) + _STEPS_IN_FLIGHT * batch_tokens,
            state_blocks=ceil_div(mamba, group) * (2 if caches_prefixes else 1),
            state_bytes=state,
        )

    def request_bytes(self, tokens: int) -> int:
        """Return what one request of this length takes."""
        full = self.full_groups * ceil_div(tokens, self.block_tokens)
        sliding = self.sliding_groups * (ceil_div(min(tokens, self.sliding_tokens), self.block_tokens) + 1)
        return (full + sliding + self.state_blocks) * self.block_bytes

    def longest_request(self, cache_bytes: int) -> int:
        """Return the length of the longest request that a cache of this size holds."""
        return bisect_right(range(1, _LONGEST), cache_bytes, key=self.request_bytes)
