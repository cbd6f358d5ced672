"""What the Marlin kernels compute from their inputs, in plain torch, so that the plugin can be tested with no GPU."""

import torch

from ckptfix.formats import definitions as layouts
from ckptfix.plugin.description import ModuleFormat
from ckptfix.plugin.guard import RoutingWeights, decode, expert_outputs
from ckptfix.plugin.repack import MARLIN_FP8_SCALE_FACTOR, Quantized

NVFP4 = ModuleFormat("nvfp4", 16, input_scale=True)


def to_plain(marlin, module_format):
    untile = layouts.marlin_untile if module_format.bits == 4 else layouts.marlin_untile_8bit
    bias = None if marlin.bias is None else layouts.marlin_unpermute_bias(marlin.bias).float()
    if module_format.name == "nvfp4":
        global_scale = layouts.marlin_restore_global_scale(marlin.global_scale).reshape(marlin.weight.shape[:-2])
        return Quantized(untile(marlin.weight), layouts.marlin_restore_block_scales(marlin.scale), global_scale, bias)
    factor = MARLIN_FP8_SCALE_FACTOR if module_format.name == "fp8" else 1
    return Quantized(untile(marlin.weight), layouts.marlin_unpermute_scales(marlin.scale).float() / factor, None, bias)


def linear(marlin, module_format, tokens, outputs):
    weights = decode(to_plain(marlin, module_format), module_format)
    return (tokens.float() @ weights[:outputs, : tokens.shape[-1]].T).bfloat16()


def experts_kernel(module_format, swiglu, *, scales_down_bias=True):
    """Today's kernel multiplies the down bias by the global scale when it applies the routing weights itself."""

    def run(mode, w13, w2, batch):
        if scales_down_bias and mode is RoutingWeights.INSIDE and w2.bias is not None and w2.global_scale is not None:
            w2 = Quantized(w2.weight, w2.scale, w2.global_scale, w2.bias * w2.global_scale[:, None])
        plain = (to_plain(stack, module_format) for stack in (w13, w2))
        return expert_outputs(*plain, module_format, swiglu, batch).bfloat16()

    return run


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def same_bytes(first, second):
    return first.shape == second.shape and torch.equal(*(t.contiguous().view(torch.uint8) for t in (first, second)))
