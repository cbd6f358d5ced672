"""Rank the groups of modules by the KL that the reference's weights would recover, for the bytes that they add.

One pass back through the model gives the KL's gradient at every module's output. Its product with what the
reference's weights would change there is the slope of the KL towards them. The KL is about a sum of squares, so half
of that slope is what the whole step gains, and the groups' gains add up to the KL. docs/limits.md has the accuracy.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch

from ckptfix.forward import Setting
from ckptfix.forward.gradients import WholeBatch
from ckptfix.forward.outcome import divergences
from ckptfix.forward.prompts import Prompts
from ckptfix.forward.runner import LOGITS_AT_ONCE, in_transformers
from ckptfix.forward.weights import differentiating
from ckptfix.models.groups import Group, restorable
from ckptfix.models.model import Model
from ckptfix.reports.behaviour import RankedGroup

# What a layer keeps for the way back grows with the batch, and with the square of a prompt's length.
_BATCH_TOKENS = 3584
_LONGEST_PROMPT = 512
_KINDS = {"experts": "moe", "shared experts": "moe", "latent": "moe", "lm_head": "head"}


class _ByModule:
    """For each module, over the tokens that count."""

    def __init__(self) -> None:
        self.slope: dict[str, float] = defaultdict(float)
        self.error: dict[str, float] = defaultdict(float)
        self.energy: dict[str, float] = defaultdict(float)

    def observe(self, name: str, output: torch.Tensor, wanted: torch.Tensor, gradient: torch.Tensor) -> None:
        error = output - wanted
        counts = gradient.any(-1)  # Padding has no gradient.
        self.slope[name] += float((gradient * error).sum())
        self.error[name] += float(error[counts].square().sum())
        self.energy[name] += float(wanted[counts].square().sum())

    def of(self, group: Group) -> tuple[float, float]:
        """Return the KL that the group accounts for, and the relative error of its outputs."""
        names = {*group.modules, *group.names}
        slope, error, energy = (sum(sums[name] for name in names) for sums in (self.slope, self.error, self.energy))
        return slope / 2, math.sqrt(error / energy) if energy else 0.0


def _padded_batches(prompts: Prompts) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield the ids of prompts of about one length, and which positions count."""
    counted = torch.split(torch.tensor(prompts.counted()), prompts.lengths)
    left = sorted(zip(map(torch.tensor, prompts.ids), counted, strict=True), key=lambda pair: -len(pair[0]))
    while left:
        count = max(1, _BATCH_TOKENS // len(left[0][0]))
        ids, counts = (torch.nn.utils.rnn.pad_sequence(list(part), True) for part in zip(*left[:count], strict=True))
        yield ids, counts
        left = left[count:]


def _run_back(ours: WholeBatch, theirs: WholeBatch, ids: torch.Tensor, counts: torch.Tensor, tokens: int) -> None:
    wanted = theirs.last_states(ids)[counts]
    step = max(1, LOGITS_AT_ONCE // ours.head.shape[0])
    with differentiating():
        states = ours.last_states(ids)[counts]
        gradients: list[torch.Tensor] = []
        for own, other in zip(torch.split(states.detach(), step), torch.split(wanted, step), strict=True):
            block = own.clone().requires_grad_()
            kl = divergences(theirs.logits(other), ours.logits(block)).sum() / tokens
            gradients += torch.autograd.grad(kl, block)
        torch.autograd.backward(states, torch.cat(gradients))


def rank(model: Model, reference: Model, donor: Model, prompts: Prompts, setting: Setting) -> list[RankedGroup]:
    """Return the groups that were quantized, the best value first. `donor` has the weights that would replace them."""
    groups = restorable(model)
    donated = {name: donor.matrices[name] for group in groups for name in group.names if name in donor.matrices}
    sums = _ByModule()
    prompts = prompts.within(_LONGEST_PROMPT)
    batches = list(_padded_batches(prompts))
    setting.progress.start("Ranking the modules", (2 * model.stored_bytes + reference.stored_bytes) * len(batches))
    with in_transformers():
        ours = WholeBatch(model, setting, model.with_matrices(donated), sums.observe)
        theirs = WholeBatch(reference, replace(setting, kernels=None))
        for ids, counts in batches:
            _run_back(ours, theirs, ids.to(ours.device), counts.to(ours.device), sum(prompts.counted()))

    measured = {group: sums.of(group) for group in groups if sums.energy.keys() & {*group.modules, *group.names}}
    total = sum(max(kl, 0) for kl, _ in measured.values()) or 1.0
    ranked = []
    for group, (kl, error) in measured.items():
        kind = _KINDS.get(group.slots[0].kind, group.slots[0].kind)
        ranked.append(
            RankedGroup(
                name=group.pattern,
                kind=kind,
                error=error,
                share=max(kl, 0) / total,
                pattern=group.pattern,
                kl_recovered=kl,
                bytes_added=group.bytes_added(model),
                modelopt=tuple(group.for_modelopt()),
                llm_compressor=group.for_llm_compressor(),
            )
        )
    return sorted(ranked, key=lambda group: -group.kl_recovered / max(group.bytes_added, 1))
