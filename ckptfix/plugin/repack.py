"""From plain quantized matrices to the tensors that a kernel reads, on whatever device they are."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from ckptfix.engines.requirements import MARLIN
from ckptfix.formats import definitions as layouts

from .description import ModuleFormat
from .refusal import CannotServe

# Marlin moves an E4M3 code's bits into a bfloat16 without correcting the exponent; the scale makes up for it.
MARLIN_FP8_SCALE_FACTOR = 2.0**120
BFLOAT16_ROUNDING = 2.0**-8


@dataclass(frozen=True)
class Quantized:
    """A matrix, or a stack of them with the experts first.

    In plain form `weight` is U8 [N, K * bits / 8], `scale` is [N, groups], `bias` is [N], and `global_scale`
    (NVFP4 only) is a scalar. The functions below give the same four in a kernel's form.
    """

    weight: torch.Tensor
    scale: torch.Tensor
    global_scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    def to(self, device: torch.device) -> Quantized:
        return Quantized(**{name: value.to(device) for name, value in vars(self).items() if value is not None})


def check_scales(plain: Quantized, name: str) -> None:
    """Marlin would turn a NaN or a negative NVFP4 block scale into an ordinary wrong number."""
    scale = plain.scale.float()
    if not scale.isfinite().all() or (plain.global_scale is not None and (scale < 0).any()):
        raise CannotServe(f"{name} has scales that are negative or not finite. Run `ckptfix verify` on the checkpoint.")


def check_global_scale(marlin: Quantized, name: str) -> None:
    """Refuse a global scale that Marlin cannot use."""
    if marlin.global_scale is not None and not marlin.global_scale.isfinite().all():
        raise CannotServe(
            f"{name} has a global scale that is not finite, or too large for Marlin. Run `ckptfix verify`."
        )


def matrix_to_marlin(plain: Quantized, module_format: ModuleFormat) -> Quantized:
    """Repack one matrix whose sizes Marlin takes."""
    tile = layouts.marlin_tile if module_format.bits == 4 else layouts.marlin_tile_8bit
    bias = None if plain.bias is None else layouts.marlin_permute_bias(plain.bias)
    if plain.global_scale is None:
        factor = MARLIN_FP8_SCALE_FACTOR if module_format.name == "fp8" else 1.0
        scale = layouts.marlin_permute_scales((plain.scale.float() * factor).bfloat16())
        return Quantized(tile(plain.weight), scale.contiguous(), None, bias)
    rescale = layouts.marlin_rescale(plain.scale)
    scale = layouts.marlin_block_scales(plain.scale, rescale).contiguous()
    return Quantized(tile(plain.weight), scale, layouts.marlin_global_scale(plain.global_scale, rescale), bias)


def experts_to_marlin(plain: Quantized, module_format: ModuleFormat) -> Quantized:
    """Repack a stack one expert at a time, so that the unpacked codes of only one are ever in memory."""
    parts = {name: stack for name, stack in vars(plain).items() if stack is not None}
    stacks: dict[str, torch.Tensor] = {}
    for expert in range(len(plain.weight)):
        marlin = matrix_to_marlin(Quantized(**{name: stack[expert] for name, stack in parts.items()}), module_format)
        for name in parts:
            value = getattr(marlin, name)
            if name not in stacks:
                stacks[name] = value.new_empty((len(plain.weight), *value.shape))
            stacks[name][expert] = value
    return Quantized(**stacks)


def linear_to_marlin(plain: Quantized, module_format: ModuleFormat) -> Quantized:
    """Repack a linear layer of any size. Its padding has zero scales, so it adds nothing whatever the codes mean."""
    outputs, inputs = plain.weight.shape[0], plain.weight.shape[1] * 8 // module_format.bits
    padded_outputs, padded_inputs = marlin_sizes(outputs, inputs, module_format.group_size or 1)
    weight = _pad(plain.weight, padded_outputs, padded_inputs * module_format.bits // 8)
    scale = _pad(plain.scale.float(), padded_outputs, module_format.groups(padded_inputs))
    marlin = matrix_to_marlin(Quantized(weight, scale, plain.global_scale), module_format)
    return marlin if marlin.global_scale is None else replace(marlin, global_scale=marlin.global_scale.reshape(1))


def marlin_sizes(outputs: int, inputs: int, group_size: int) -> tuple[int, int]:
    """Return the least padding that lets one of Marlin's thread blocks, 64 by 128 or 128 by 64, divide the matrix."""
    choices = [
        (outputs + -outputs % block_outputs, inputs + -inputs % max(block_inputs, group_size))
        for block_outputs, block_inputs in ((MARLIN.tile, MARLIN.wide_tile), (MARLIN.wide_tile, MARLIN.tile))
    ]
    return min(choices, key=lambda sizes: sizes[0] * sizes[1])


def _pad(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return torch.nn.functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))


def divide_down_bias(marlin: Quantized) -> Quantized | None:
    """Prepare the down projection for a Marlin that applies the routing weights itself.

    That kernel multiplies by the NVFP4 global scale along with them, after it has added the bias, so the bias must be
    divided by that scale first. The scale is near 1e32; the result is None where bfloat16 cannot hold the quotient.
    """
    if marlin.bias is None or marlin.global_scale is None:
        return marlin
    bias = marlin.bias.double()
    global_scale = marlin.global_scale.double()[:, None]
    divided = torch.where(bias == 0, 0.0, bias / global_scale).bfloat16()
    surviving = torch.where(divided.abs() < torch.finfo(torch.bfloat16).tiny, 0.0, divided.double())
    error = (surviving * global_scale - bias).abs()
    return replace(marlin, bias=divided) if (error <= BFLOAT16_ROUNDING * bias.abs().max()).all() else None


def experts_to_cutlass(plain: Quantized, alpha: torch.Tensor, *, gated: bool) -> Quantized:
    """Repack a stack for FlashInfer CUTLASS, which takes `alpha` in place of the global scale, and up before gate."""

    def rows(stack: torch.Tensor) -> torch.Tensor:
        return torch.cat([stack[:, 1::2], stack[:, 0::2]], dim=1) if gated else stack

    scale = layouts.cutlass_swizzle(rows(plain.scale.view(torch.uint8)))
    return Quantized(rows(plain.weight), scale, alpha, None if plain.bias is None else rows(plain.bias))
