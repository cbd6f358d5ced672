"""Hold one module's outputs to ours. docs/limits.md has the measurements behind each limit.

A median over all tokens would hide a fault in one expert or past one position, so each such group has its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from ckptfix.forward.isolated import Module, Routing
from ckptfix.trials.answers import Answer, relative_errors
from ckptfix.trials.lengths import Lengths

BF16_LIMIT = 0.015
MOST_UNLABELLED = 0.1
"""The most that is allowed a kernel which rounds inputs that the checkpoint leaves in bf16: the noise of FP8."""
UNLABELLED = "unlabelled rounding"
SIZE_OF_OUTPUTS = "the size of all outputs"
# How many times the noise of a rounding is allowed: as imitated for bf16, and as measured for the others.
_OF_BF16_NOISE, _OF_MEASURED_NOISE = 3.0, 3.0
# What is left of a rounding's noise once it is imitated, at most.
_LEFT_BY_IMITATION = 0.75
# An attention kernel with an FP8 cache also rounds its queries and its weights, more so in a long prompt.
_OF_CACHE_NOISE = 3.0
MOST_LABELLED = 0.3
_CLEARLY_NEARER = 0.9
_STRETCH = 64
_FEWEST_WITH_TIES = 9
_TAIL, _OF_LIMIT_IN_TAIL = 0.99, 5.0


class Check(NamedTuple):
    """The median error of some tokens, and its limit."""

    tokens: str
    error: float
    limit: float

    @property
    def is_over(self) -> bool:
        return self.error > self.limit


def _median(values: torch.Tensor) -> float:
    return float(values.median())


@dataclass(frozen=True)
class ModuleComparison:
    """One module of the engine beside ours."""

    module: Module
    answer: Answer
    by_rank: list[torch.Tensor]
    lengths: Lengths
    has_no_ties: bool
    least_limit: float = BF16_LIMIT
    may_round_unlabelled: bool = False

    @cached_property
    def rank_errors(self) -> list[float]:
        return [float(relative_errors(own, self.answer.exact).clamp_max(1e9).mean()) for own in self.by_rank]

    @cached_property
    def is_summed(self) -> bool:
        """Whether each rank gives only its part, which the engine adds up after the module."""
        summed = relative_errors(torch.stack(self.by_rank).sum(0), self.answer.exact)
        return len(self.by_rank) > 1 and float(summed.clamp_max(1e9).mean()) < min(self.rank_errors)

    @cached_property
    def found(self) -> torch.Tensor:
        """The engine's outputs; where each rank has them whole, the worst rank's."""
        if self.is_summed:
            return torch.stack(self.by_rank).sum(0)
        return self.by_rank[self.rank_errors.index(max(self.rank_errors))]

    @property
    def short(self) -> slice:
        """The short prompt's rows, with its decoding steps."""
        return slice(-(self.lengths.steps + (1 if self.module.layer is None else self.lengths.short)), None)

    def harm(self, rounded: torch.Tensor) -> torch.Tensor:
        return relative_errors(rounded, self.answer.exact)

    @cached_property
    def sound_roundings(self) -> list[tuple[str, torch.Tensor]]:
        """A scale that ruins real inputs is no arithmetic to be allowed for."""
        return [item for item in self.answer.rounded if _median(self.harm(item[1])[self.short]) <= MOST_LABELLED]

    @cached_property
    def _nearest(self) -> tuple[str, torch.Tensor]:
        """A rounding is taken only if it is clearly nearer. One may be a little nearer to a fault by chance."""
        distances = [_median(relative_errors(self.found, rounded)) for _, rounded in self.sound_roundings]
        if distances and min(distances) < _CLEARLY_NEARER * _median(relative_errors(self.found, self.answer.exact)):
            return self.sound_roundings[distances.index(min(distances))]
        return "bf16", self.answer.exact

    @property
    def wanted(self) -> torch.Tensor:
        """Our outputs in the arithmetic that is nearest to the engine's."""
        return self._nearest[1]

    @cached_property
    def errors(self) -> torch.Tensor:
        return relative_errors(self.found, self.wanted)

    @cached_property
    def _bf16_limits(self) -> torch.Tensor:
        return (_OF_BF16_NOISE * self.answer.bf16_noise).clamp_min(self.least_limit)

    @cached_property
    def noise(self) -> float:
        """The part of the error that changes when the inputs are disturbed, or 0 where bf16 or a fault explains it."""
        if self.module.layer is None:
            return 0.0
        twins = self.lengths.short
        misses = self.found - self.wanted
        start = self.wanted[:twins]
        changes = relative_errors(start + (misses[:twins] - misses[self.short][:twins]) / 2**0.5, start)
        # The lower quartile, as a fault in the routing changes for some of the tokens too.
        noise = float(changes.clamp_max(1e9).quantile(0.25))
        is_rounding = noise > max(_median(self._bf16_limits) / 2, _median(self.errors[:twins]) / 4)
        return noise if is_rounding else 0.0

    @cached_property
    def arithmetic(self) -> str:
        # An FP8 cache is known to be there, though the kernel's other roundings may hide it.
        is_cached = any("cache" in name for name, _ in self.sound_roundings)
        if self._nearest[0] != "bf16" or not (self.noise or is_cached):
            return self._nearest[0]
        if self.sound_roundings:
            return self.sound_roundings[0][0]
        return UNLABELLED if self.may_round_unlabelled else "bf16"

    @cached_property
    def limits(self) -> torch.Tensor:
        """For each token."""
        limits = self._bf16_limits
        if self.arithmetic == UNLABELLED:
            return limits * max(1.0, min(_OF_MEASURED_NOISE * self.noise, MOST_UNLABELLED) / self.least_limit)
        if self.module.layer is None and self.sound_roundings:
            return limits.maximum(2 * self.harm(self.sound_roundings[-1][1]))
        if self.arithmetic == "bf16":
            return limits
        harm = self.harm(dict(self.sound_roundings)[self.arithmetic])
        usual = max(_median(harm[: self.lengths.short]), 1e-9)
        measured = min(_OF_MEASURED_NOISE * self.noise, MOST_LABELLED) * (harm / usual).clamp_min(1)
        share = _OF_CACHE_NOISE if "cache" in self.arithmetic else _LEFT_BY_IMITATION
        return limits.maximum(measured).maximum(share * harm.clamp_min(usual))

    def check(self, tokens: str, rows: slice | torch.Tensor) -> Check:
        return Check(tokens, _median(self.errors[rows]), _median(self.limits[rows]))

    def stretches(self) -> Iterator[tuple[int, Check]]:
        """Yield each stretch of the long prompt, with its first position."""
        for start in range(0, self.lengths.long - _STRETCH // 4, _STRETCH):
            stop = min(start + _STRETCH, self.lengths.long)
            yield start, self.check(f"positions {start:,} to {stop - 1:,}", slice(start, stop))

    def decoding(self) -> list[Check]:
        long, _, steps = self.lengths
        after_long = self.check("decoding after the long prompt", slice(long, long + steps))
        return [after_long, self.check("decoding after the short prompt", slice(-steps, None))]

    @cached_property
    def expert_rows(self) -> dict[int, torch.Tensor]:
        """For each expert that can be judged, its rows. The short prompt's may be near ties, and are left out."""
        if (routing := self.answer.routing) is None:
            return {}
        long = Routing(*(part[: self.lengths.long + self.lengths.steps] for part in routing))
        fewest = 1 if self.has_no_ties else _FEWEST_WITH_TIES
        rows = {expert: mask.nonzero()[:, 0] for expert, mask in long.rows_by_expert().items()}
        return {expert: own for expert, own in rows.items() if len(torch.unique(self.answer.exact[own, 0])) >= fewest}

    def by_expert(self) -> dict[int, Check]:
        return {expert: self.check(f"the tokens of expert {expert}", rows) for expert, rows in self.expert_rows.items()}

    def _tail(self) -> Iterator[Check]:
        """A few tokens that are far off, whatever they have in common."""
        if self.has_no_ties:
            ratios = (self.errors / self.limits)[: self.lengths.long]
            token = int(ratios.argsort()[int(_TAIL * len(ratios))])
            tokens = f"the worst {1 - _TAIL:.0%} of the tokens"
            yield Check(tokens, float(self.errors[token]), _OF_LIMIT_IN_TAIL * float(self.limits[token]))

    @cached_property
    def factor(self) -> float:
        """By which our outputs are best multiplied to give the engine's. Each token counts alike."""
        products = (self.found.double() * self.wanted).sum(1) / self.wanted.square().sum(1).clamp_min(1e-30)
        return _median(products)

    @cached_property
    def worst(self) -> Check:
        """The check that is furthest over its limit, or nearest to it."""
        whole = self.check("all tokens", slice(None))
        if not self.found.isfinite().all():
            return Check(f"{int((~self.found.isfinite().all(1)).sum()):,} tokens", torch.inf, whole.limit)
        if whole.is_over:
            return whole
        checks = [whole, self.check("the short prompt", self.short)]
        if self.module.layer is not None:
            checks += [*self.decoding(), *(check for _, check in self.stretches()), *self.by_expert().values()]
            checks += [check for check in self._tail() if check.is_over]
        # Noise averages out over the tokens, and a wrong scale does not.
        scale = Check(SIZE_OF_OUTPUTS, abs(self.factor - 1), max(self.least_limit, whole.limit / 3))
        return max([*checks, *[scale] * scale.is_over], key=lambda check: check.error / check.limit)
