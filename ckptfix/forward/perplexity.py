"""How well a model predicts the prompts' own tokens."""

import math
from dataclasses import dataclass, field

import torch

from ckptfix.forward.prompts import Prompts

_LARGEST_LOSS = 700.0


def _exp_of_mean(losses: torch.Tensor) -> float:
    return math.exp(min(float(losses.double().nanmean()), _LARGEST_LOSS))


@dataclass
class Losses:
    """Collects each position's loss, in nats, from logits that arrive a block of positions at a time."""

    prompts: Prompts
    _blocks: list[torch.Tensor] = field(default_factory=list)
    _done: int = 0

    def __post_init__(self) -> None:
        self._targets = torch.tensor(self.prompts.targets())

    def add(self, logits: torch.Tensor) -> None:
        """The next positions' logits, as [positions, vocabulary]."""
        targets = self._targets[self._done : self._done + len(logits)].to(logits.device)
        losses = torch.nn.functional.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
        self._blocks.append(losses.masked_fill(targets < 0, math.nan).cpu())
        self._done += len(logits)

    def perplexity(self) -> float | None:
        """None on seeded token ids, and where the pass stopped early."""
        is_known = self.prompts.is_text and self._done == len(self._targets)
        return _exp_of_mean(torch.cat(self._blocks)) if is_known else None

    def lowest_perplexity(self) -> float:
        """That of the prompt which the model predicts best."""
        return min(map(_exp_of_mean, torch.split(torch.cat(self._blocks), self.prompts.lengths)))
