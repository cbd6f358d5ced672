"""The self-check keeps a right kernel, steps round a changed one, and refuses a wrong one."""

from dataclasses import replace

import pytest
import torch

from ckptfix.plugin import guard
from ckptfix.plugin.description import ModuleFormat, Swiglu
from ckptfix.plugin.guard import RoutingWeights
from ckptfix.plugin.refusal import CannotServe
from tests.plugin import model_of_marlin
from tests.plugin.model_of_marlin import NVFP4, experts_kernel

CPU = torch.device("cpu")
SWIGLU = Swiglu(1.702, 1.0, 7.0)
TODAY = experts_kernel(NVFP4, SWIGLU)
LINEAR_FORMATS = [NVFP4, ModuleFormat("fp8"), ModuleFormat("int4", 128), ModuleFormat("int8", 32)]


def choose(run, module_format=NVFP4, swiglu=SWIGLU, obstacle=None):
    return guard.choose_routing(
        lambda mode: guard.marlin_experts_fault(run, mode, module_format, swiglu, CPU), obstacle
    )


@pytest.mark.parametrize("module_format", [NVFP4, ModuleFormat("int4", 64)], ids=["nvfp4", "int4"])
@pytest.mark.parametrize("swiglu", [SWIGLU, None], ids=["gpt-oss", "nemotron"])
def test_the_kernel_of_today_applies_the_routing_weights(module_format, swiglu):
    assert choose(experts_kernel(module_format, swiglu), module_format, swiglu) is RoutingWeights.INSIDE


def test_a_kernel_that_no_longer_scales_the_bias_gets_the_fallback():
    assert choose(experts_kernel(NVFP4, SWIGLU, scales_down_bias=False)) is RoutingWeights.OUTSIDE


def test_a_kernel_that_raises_gets_the_fallback():
    def changed(mode, *arguments):
        if mode is RoutingWeights.INSIDE:
            raise TypeError("unexpected keyword")
        return TODAY(mode, *arguments)

    assert choose(changed) is RoutingWeights.OUTSIDE


def test_the_fallback_is_checked_when_it_is_forced():
    assert choose(TODAY, obstacle="asked for") is RoutingWeights.OUTSIDE
    with pytest.raises(CannotServe, match="inside: asked for; outside: relative error"):
        choose(lambda *arguments: TODAY(*arguments) * 2, obstacle="asked for")


WRONG_KERNELS = {
    "other tiles": lambda mode, w13, w2, batch: TODAY(mode, replace(w13, weight=w13.weight.roll(1, -1)), w2, batch),
    "no gate and up bias": lambda mode, w13, w2, batch: TODAY(mode, replace(w13, bias=None), w2, batch),
    "no down bias": lambda mode, w13, w2, batch: TODAY(mode, w13, replace(w2, bias=None), batch),
    "no clamp": experts_kernel(NVFP4, replace(SWIGLU, limit=1e9)),
    "no beta": experts_kernel(NVFP4, replace(SWIGLU, beta=0.0)),
    "not a number": lambda *arguments: TODAY(*arguments) * torch.nan,
    "wrong in large batches": lambda mode, w13, w2, batch: TODAY(mode, w13, w2, batch) * (len(batch.tokens) < 64),
    "counts remote experts": lambda mode, w13, w2, batch: TODAY(
        mode, w13, w2, batch if batch.expert_map is None else replace(batch, expert_map=batch.expert_map.clamp(min=0))
    ),
}


@pytest.mark.parametrize("kernel", WRONG_KERNELS.values(), ids=WRONG_KERNELS)
def test_a_kernel_that_is_wrong_both_ways_is_refused(kernel):
    with pytest.raises(CannotServe, match=r"does not give the right answer.*--no-plugin"):
        choose(kernel)


@pytest.mark.parametrize("module_format", LINEAR_FORMATS, ids=lambda module_format: module_format.name)
def test_linear_kernels_are_checked_too(module_format):
    def right(marlin, tokens, outputs):
        return model_of_marlin.linear(marlin, module_format, tokens, outputs)

    def other_scale_order(marlin, *rest):
        return right(replace(marlin, scale=marlin.scale.float().roll(1, -1).to(marlin.scale.dtype)), *rest)

    guard.check_marlin_linear(right, module_format, CPU)
    with pytest.raises(CannotServe, match=f"{module_format.name} linear kernel"):
        guard.check_marlin_linear(other_scale_order, module_format, CPU)


def test_the_check_leaves_the_global_random_state_alone():
    before = torch.get_rng_state()
    choose(TODAY)
    assert torch.equal(torch.get_rng_state(), before)
