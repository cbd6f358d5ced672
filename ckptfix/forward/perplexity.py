"""How well a model predicts the prompts' own tokens."""

import math

import torch

from ckptfix.forward.prompts import Prompts

_LARGEST_LOSS = 700.0


def _exp_of_mean(losses: torch.Tensor) -> float:
    return math.exp(min(float(losses.double().nanmean()), _LARGEST_LOSS))


class TokenFigures:
    """One number for each token, filled in a block at a time.

    The room is taken at once: small tensors kept from every batch would stop the heap from reusing the large ones.
    """

    def __init__(self, tokens: int) -> None:
        self._all, self.count = torch.empty(tokens), 0

    def add(self, values: torch.Tensor) -> None:
        """Store the next tokens' numbers."""
        self._all[self.count : self.count + len(values)] = values
        self.count += len(values)

    @property
    def values(self) -> torch.Tensor:
        return self._all[: self.count]


class Losses:
    """Collects each position's loss, in nats, from logits that arrive a block of positions at a time."""

    def __init__(self, prompts: Prompts) -> None:
        self.prompts, self._targets = prompts, torch.tensor(prompts.targets())
        self._losses = TokenFigures(len(self._targets))

    def add(self, logits: torch.Tensor) -> None:
        """Score the next positions' logits, which are [positions, vocabulary]."""
        done = self._losses.count
        targets = self._targets[done : done + len(logits)].to(logits.device)
        losses = torch.nn.functional.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
        self._losses.add(losses.masked_fill(targets < 0, math.nan))

    def perplexity(self) -> float | None:
        """Return the perplexity, or None on seeded token ids and where the pass stopped early."""
        is_known = self.prompts.is_text and self._losses.count == len(self._targets)
        return _exp_of_mean(self._losses.values) if is_known else None

    def lowest_perplexity(self) -> float:
        """Return the perplexity of the prompt that the model predicts best."""
        return min(map(_exp_of_mean, torch.split(self._losses.values, self.prompts.lengths)))
