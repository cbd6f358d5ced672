"""What a request takes of vLLM's cache on one rank: keys and values for each token, and Mamba's state."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass

from ckptfix.engines.vllm.server import VllmServer
from ckptfix.formats.schemes import ceil_div, round_up

_BLOCK_TOKENS = 16
_STEPS_IN_FLIGHT = 2
_LONGEST = 1 << 40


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
    def of(cls, server: VllmServer) -> CacheLayout:
        architecture = server.model.architecture
        attentions, mixers = server.sublayers("attention"), server.sublayers("mamba")
        window = architecture.settings["sliding_window"] if server.loader.slides_every_other_layer else 0
        sliding = ceil_div(len(attentions), 2) if window else 0
        full, sliding, mamba = (ceil_div(n, server.stages) for n in (len(attentions) - sliding, sliding, len(mixers)))
        counts = [count for count in (full, sliding, mamba) if count] or [1]
        group = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
        token, state = (
            max(map(server.token_bytes, attentions), default=1),
            max(map(server.state_bytes, mixers), default=0),
        )
        # A block of attention grows until it is as large as one state.
        block_tokens = round_up(max(1, ceil_div(state, token)), _BLOCK_TOKENS)
        return cls(
            block_bytes=group * block_tokens * token,
            block_tokens=block_tokens,
            full_groups=ceil_div(full, group),
            sliding_groups=ceil_div(sliding, group),
            sliding_tokens=int(window) + _STEPS_IN_FLIGHT * server.batch_tokens,
            state_blocks=ceil_div(mamba, group) * (2 if server.caches_prefixes else 1),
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
