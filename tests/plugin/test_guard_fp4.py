"""The self-check of a kernel that rounds its inputs to FP4 passes that rounding, and nothing worse."""

from dataclasses import replace

import pytest
import torch

from ckptfix.plugin import guard
from ckptfix.plugin.description import Swiglu
from ckptfix.plugin.guard_fp4 import fp4_experts_fault
from tests.plugin.model_of_marlin import NVFP4

SWIGLU = Swiglu(1.702, 1.0, 7.0)


def rounded(values, input_scale):
    blocks, grid = values.unflatten(-1, (-1, 16)), torch.tensor(guard.FP4_VALUES)
    scales = (blocks.abs().amax(-1, keepdim=True) / 6 / input_scale).clamp(max=448).to(torch.float8_e4m3fn).float()
    steps = (blocks / (scales * input_scale)).nan_to_num(0, 0, 0)
    return (grid[(steps[..., None] - grid).abs().argmin(-1)] * scales * input_scale).flatten(-2)


def kernel(swiglu, swaps_halves=False, lost_bias=None):
    def run(w13, w2, input_scales, batch):
        def project(values, stack, index):
            product = rounded(values, input_scales[index]) @ guard.decode(stack, NVFP4).mT
            return product if stack.bias is None or index == lost_bias else product + stack.bias[:, None]

        hidden = project(batch.tokens.float(), w13, 0)
        if swiglu is None:
            hidden = hidden.relu().square()
        else:
            gate, up = hidden[..., int(swaps_halves) :: 2], hidden[..., 1 - swaps_halves :: 2]
            gate, up = gate.clamp(max=swiglu.limit), up.clamp(-swiglu.limit, swiglu.limit)
            hidden = (up + swiglu.beta) * gate * torch.sigmoid(swiglu.alpha * gate)
        chosen = project(hidden, w2, 1)[batch.expert_ids, torch.arange(len(batch.tokens))[:, None]]
        return (chosen * batch.routing_weights[..., None]).sum(dim=1)

    return run


@pytest.mark.parametrize("swiglu", [SWIGLU, None], ids=["gpt-oss", "nemotron"])
def test_rounding_to_fp4_passes(swiglu):
    assert fp4_experts_fault(kernel(swiglu), NVFP4, swiglu) is None


WRONG_KERNELS = {
    "no alpha": kernel(replace(SWIGLU, alpha=1.0)),
    "no beta": kernel(replace(SWIGLU, beta=0.0)),
    "no clamp": kernel(replace(SWIGLU, limit=1e9)),
    "swapped halves": kernel(SWIGLU, swaps_halves=True),
    "no gate and up bias": kernel(SWIGLU, lost_bias=0),
    "no down bias": kernel(SWIGLU, lost_bias=1),
}


@pytest.mark.parametrize("wrong", WRONG_KERNELS.values(), ids=WRONG_KERNELS)
def test_each_fault_is_well_past_the_tolerance(wrong):
    assert float(fp4_experts_fault(wrong, NVFP4, SWIGLU).removeprefix("relative error ")) > 0.5
