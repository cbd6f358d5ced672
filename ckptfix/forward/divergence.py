"""The KL of several models from one, on the same tokens."""

from collections.abc import Sequence

import torch

from ckptfix.forward import Kernels, Setting
from ckptfix.forward.arithmetic import Range, Variant
from ckptfix.forward.outcome import BATCH_TOKENS, TokenFigures, divergences
from ckptfix.forward.prompts import Prompts
from ckptfix.forward.runner import Runner
from ckptfix.models.model import Model


def kl_by_token(
    wanted: Model, others: Sequence[tuple[Model, Kernels | None]], prompts: Prompts, setting: Setting
) -> tuple[list[torch.Tensor], list[Range]]:
    """Return each other model's KL at the positions that count, under its kernels, and the last one's ranges."""
    runners = [Runner(wanted, setting.device, setting.team)]
    for model, kernels in others:
        is_last = len(runners) == len(others)
        runners.append(Runner(model, setting.device, setting.team, [Variant(kernels=kernels)], measures_ranges=is_last))
    batches = list(prompts.batches(BATCH_TOKENS))
    setting.progress.start("Measuring the KL", sum(runner.total_bytes() for runner in runners) * len(batches))
    figures = [TokenFigures(sum(prompts.lengths)) for _ in others]
    for batch in batches:
        for expected, *found in zip(*(runner.run(batch, setting.progress) for runner in runners), strict=True):
            for own, logits in zip(figures, found, strict=True):
                own.add(divergences(expected[0], logits[0]))
    counted = torch.tensor(prompts.counted())
    return [own.values[counted].double() for own in figures], runners[-1].ranges()
