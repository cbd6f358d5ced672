"""The known cases of an expert kernel that rounds its inputs to FP4, and so is held to a wide tolerance."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from . import guard
from .description import ModuleFormat, Swiglu
from .repack import Quantized

# Rounding inputs to FP4 twice costs about 0.2. Each fault costs over 0.5 in one case or the other.
TOLERANCE = 0.35
_FP4_RANGE = 6 * 448

RunFp4Experts = Callable[[Quantized, Quantized, tuple[float, float], guard.Batch], torch.Tensor]
"""Takes plain w13 and w2, the input scale of each, and a batch."""


def _quiet(w13: Quantized, w2: Quantized) -> tuple[Quantized, Quantized]:
    """Gates of about -3, where alpha decides the sigmoid, and ups of about 0, where beta is all that is left."""
    assert w13.bias is not None and w2.bias is not None and w13.global_scale is not None
    bias = torch.zeros_like(w13.bias)
    bias[..., 0::2] = -3
    return replace(w13, global_scale=w13.global_scale / 32, bias=bias), replace(w2, bias=torch.zeros_like(w2.bias))


def fp4_experts_fault(run: RunFp4Experts, module_format: ModuleFormat, swiglu: Swiglu | None) -> str | None:
    """Run the kernel on a loud case, for its biases and clamp, and on a quiet one. Say how it is wrong, if it is."""
    case = guard.KnownCase(module_format)
    loud_w13, loud_w2 = case.experts(gated=swiglu is not None)
    # With each, a bound on its activations. Tokens stay under 2.
    cases = [(loud_w13, loud_w2, 1000), *([(*_quiet(loud_w13, loud_w2), 1)] if swiglu else [])]
    trials = (
        (
            run(w13, w2, (2 / _FP4_RANGE, largest / _FP4_RANGE), batch),
            guard.expert_outputs(w13, w2, module_format, swiglu, batch),
        )
        for w13, w2, largest in cases
        for batch in map(case.batch, guard.TOKEN_COUNTS)
    )
    return guard.find_fault(trials, TOLERANCE)
