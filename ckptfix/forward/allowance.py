"""How far from its reference's predictions a model's formats can take it.

That depends on the model, so it is measured: the reference runs beside a copy of itself with random noise in each
projection, as large as the formats' limits. docs/limits.md has the figures.
"""

import math

import torch

from ckptfix.findings import Finding, finding
from ckptfix.formats.schemes import NOISE
from ckptfix.forward import Kernels, Setting
from ckptfix.forward.arithmetic import EXACT, Variant, input_rounding
from ckptfix.forward.outcome import BATCH_TOKENS, Outcome, divergences
from ckptfix.forward.prompts import Prompts
from ckptfix.forward.runner import Runner
from ckptfix.models.model import Model

MOST_OVER_ALLOWED = 2.0
# In nats. A KL below this harms no answer, and is not worth a second pass.
_HARMLESS_KL = 0.02


def _noise_levels(model: Model, reference: Model, kernels: Kernels | None) -> dict[str, float]:
    levels = {}
    for slot in reference.slots():
        if (ours := model.matrices.get(slot.name)) is not None:
            formats = [*ours.history, *reference.matrices[slot.name].history]
            scheme = input_rounding(ours)
            if kernels and scheme and kernels.quantizes_inputs(slot, scheme):
                formats.append(scheme)
            levels[slot.name] = math.sqrt(sum(NOISE[name] ** 2 for name in formats))
    return levels


def allowed_kl(model: Model, reference: Model, prompts: Prompts, setting: Setting) -> float:
    """Return the mean KL that noise as large as the formats allow gives the reference."""
    kernels = setting.kernels
    batch = next(prompts.batches(BATCH_TOKENS))
    noisy = Variant(noise=_noise_levels(model, reference, kernels), fp8_cache=bool(kernels and kernels.fp8_cache))
    runner = Runner(reference, setting.device, setting.team, (EXACT, noisy))
    setting.progress.start("Measuring what the formats allow", runner.total_bytes())
    kl = [divergences(*logits).cpu() for logits in runner.run(batch, setting.progress)]
    return float(torch.cat(kl)[torch.tensor(batch.counted())].mean())


def check_kl(
    outcome: Outcome, model: Model, reference: Model, setting: Setting, max_kl: float | None, costliest: list[str]
) -> list[Finding]:
    """Hold the mean KL to `max_kl`, or else to what the formats allow. A finding names the `costliest` modules."""
    if outcome.logits is None:
        return []
    kl = outcome.logits.kl
    found = f"The mean KL from the reference is {kl:.3g} nats (standard error {outcome.logits.kl_standard_error:.2g})"
    if max_kl is not None:
        return [finding("kl-exceeded", costliest, f"{found}, over --max-kl {max_kl:g}.")] if kl > max_kl else []
    if kl <= _HARMLESS_KL or outcome.first_wrong:
        return []
    allowed = allowed_kl(model, reference, outcome.losses.prompts, setting)
    if not kl > MOST_OVER_ALLOWED * allowed:
        return []
    fix = "See the other findings for the cause, or quantize it again. To accept it, give a --max-kl above it."
    return [finding("kl-exceeded", costliest, f"{found}, and its formats explain {allowed:.3g}.", fix=fix)]
