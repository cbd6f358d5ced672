"""The common formats in torch, which decode on a GPU. The vector kernels are tested equal to these."""

import torch

from ckptfix.formats.floats import FP4_VALUES


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Split each word along the last axis into unsigned codes, lowest bits first."""
    shifts = torch.arange(0, 8 * words.element_size(), bits, device=words.device)
    return ((words.long().unsqueeze(-1) >> shifts) & ((1 << bits) - 1)).flatten(-2)


def fp4(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Decode bytes [out, in/2] with scales [out, groups] to float32 [out, in]."""
    values = torch.tensor(FP4_VALUES, device=codes.device)[unpack(codes, 4)]
    return values * scales.float().repeat_interleave(values.shape[-1] // scales.shape[-1], dim=-1)


def nvfp4(codes: torch.Tensor, block_scales: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Decode FP4 codes with an E4M3 scale for each group and one global scale."""
    return fp4(codes, block_scales.float() * global_scale)


def mxfp4(codes: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """Decode FP4 codes with a power of two for each group."""
    return fp4(codes, torch.exp2(exponents.float() - 127))


def fp8(values: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Decode E4M3 values with their scale."""
    return values.float() * global_scale


def integer(
    words: torch.Tensor, bits: int, scales: torch.Tensor, zeros: torch.Tensor, group_of_column: torch.Tensor
) -> torch.Tensor:
    """Decode words [out, in * bits / 32], with scales and zero points [out, groups], to float32 [out, in]."""
    return (unpack(words, bits) - zeros[:, group_of_column]) * scales.float()[:, group_of_column]
