"""The formats and the kernels' layouts in plain torch, which run on a GPU. The fast paths are tested equal to these.

N counts a matrix's outputs and K its inputs. Leading axes (experts) pass through. Each layout is a reordering of
digits of the two indices, so it is written as a pair of axis lists, and swapping the lists gives the inverse.
"""

from __future__ import annotations

import math

import torch

from ckptfix.formats.floats import FP4_VALUES

E4M3_MAX = 448.0
# Marlin moves an FP4 code's bits into a bfloat16 without correcting the exponent (2^-126), and keeps block scales
# times 2^7. The global scale makes up for both.
MARLIN_GLOBAL_SCALE_FACTOR = 2.0**119
MARLIN_SMALLEST_SCALE = 2.0**-6

# A tile is 16 inputs by 64 outputs: k = 8 half + 2 pair + odd, n = 16 quarter + 8 block + column.
_TILE_SIZES = {"quarter": 4, "block": 2, "column": 8, "half": 2, "pair": 4, "odd": 2}
_TILE_PLAIN = "n quarter block column k half pair odd"
_TILE_MARLIN = "k n column pair quarter odd block half"
_TILE_MARLIN_8BIT = "k n column pair quarter block odd half"

# A swizzle tile is 128 rows by 4 scales: row = 32 band + lane.
_SWIZZLE_PLAIN = "rows band lane groups group"
_SWIZZLE_CUTLASS = "rows groups lane band group"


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


def _reorder(values: torch.Tensor, axes: int, source: str, target: str, sizes: dict[str, int]) -> torch.Tensor:
    """Split the last `axes` axes into the digits named in `source`, and flatten them in the order of `target`."""
    digits = source.split()
    leading = values.shape[: values.ndim - axes]
    split = values.reshape(math.prod(leading), *(sizes[digit] for digit in digits))
    order = [1 + digits.index(digit) for digit in target.split()]
    return split.permute(0, *order).reshape(*leading, math.prod(values.shape[len(leading) :]))


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Split U8 [..., n] into [..., 2n] codes, the low nibble first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """Undo `unpack_nibbles`."""
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def marlin_tile(packed: torch.Tensor) -> torch.Tensor:
    """Repack 4-bit codes U8 [..., N, K/2] as Marlin's I32 [..., K/16, 2N]. N is a multiple of 64 and K of 16."""
    outputs, inputs = packed.shape[-2], packed.shape[-1] * 2
    sizes = {**_TILE_SIZES, "n": outputs // 64, "k": inputs // 16}
    codes = _reorder(unpack_nibbles(packed), 2, _TILE_PLAIN, _TILE_MARLIN, sizes)
    return torch.unflatten(pack_nibbles(codes).view(torch.int32), -1, (inputs // 16, 2 * outputs))


def marlin_untile(tiles: torch.Tensor) -> torch.Tensor:
    """Undo `marlin_tile`."""
    outputs, inputs = tiles.shape[-1] // 2, tiles.shape[-2] * 16
    sizes = {**_TILE_SIZES, "n": outputs // 64, "k": inputs // 16}
    codes = _reorder(unpack_nibbles(tiles.contiguous().view(torch.uint8)), 2, _TILE_MARLIN, _TILE_PLAIN, sizes)
    return torch.unflatten(pack_nibbles(codes), -1, (outputs, inputs // 2))


def marlin_tile_8bit(codes: torch.Tensor) -> torch.Tensor:
    """Repack 8-bit codes U8 [..., N, K] as Marlin's I32 [..., K/16, 4N]."""
    outputs, inputs = codes.shape[-2:]
    sizes = {**_TILE_SIZES, "n": outputs // 64, "k": inputs // 16}
    tiles = _reorder(codes, 2, _TILE_PLAIN, _TILE_MARLIN_8BIT, sizes)
    return torch.unflatten(tiles.view(torch.int32), -1, (inputs // 16, 4 * outputs))


def marlin_untile_8bit(tiles: torch.Tensor) -> torch.Tensor:
    """Undo `marlin_tile_8bit`."""
    outputs, inputs = tiles.shape[-1] // 4, tiles.shape[-2] * 16
    sizes = {**_TILE_SIZES, "n": outputs // 64, "k": inputs // 16}
    codes = _reorder(tiles.contiguous().view(torch.uint8), 2, _TILE_MARLIN_8BIT, _TILE_PLAIN, sizes)
    return torch.unflatten(codes, -1, (outputs, inputs))


def marlin_permute_bias(bias: torch.Tensor) -> torch.Tensor:
    """[..., N] in the order in which Marlin's threads write outputs. N is a multiple of 32."""
    sizes = {"n": bias.shape[-1] // 32, "block": 4, "pair": 4, "odd": 2}
    return _reorder(bias, 1, "n block pair odd", "n pair block odd", sizes)


def marlin_unpermute_bias(bias: torch.Tensor) -> torch.Tensor:
    """Undo `marlin_permute_bias`, which swaps two digits of one size and so is its own inverse."""
    return marlin_permute_bias(bias)


def marlin_permute_scales(scales: torch.Tensor) -> torch.Tensor:
    """Reorder scales [..., N, groups] as Marlin's [..., groups, N].

    With one group the kernel scales its outputs rather than its weights, and reads the scales as it reads a bias.
    """
    by_group = scales.transpose(-1, -2)
    if scales.shape[-1] == 1:
        return marlin_permute_bias(by_group)
    sizes = {"n": by_group.shape[-1] // 64, "block": 8, "column": 8}
    return _reorder(by_group, 1, "n block column", "n column block", sizes)


def marlin_unpermute_scales(scales: torch.Tensor) -> torch.Tensor:
    """Undo `marlin_permute_scales`. Both of its column orders are their own inverses."""
    return marlin_permute_scales(scales.transpose(-1, -2)).transpose(-1, -2).contiguous()


def marlin_rescale(block_scales: torch.Tensor) -> float:
    """Return the largest power of two, at least 1, by which these E4M3 scales can grow. Stacked experts share one."""
    largest = float(block_scales.float().max())
    return 2.0 ** math.floor(math.log2(E4M3_MAX / largest)) if 0 < largest < E4M3_MAX else 1.0


def _swap_middle_pairs(values: torch.Tensor) -> torch.Tensor:
    return _reorder(values, 1, "n high low", "n low high", {"n": values.shape[-1] // 4, "high": 2, "low": 2})


def marlin_block_scales(block_scales: torch.Tensor, rescale: float) -> torch.Tensor:
    """Turn E4M3 scales [..., N, K/16] into Marlin's [..., K/16, N], which are typed E4M3 but hold unsigned E5M3.

    Negative scales, and those under `MARLIN_SMALLEST_SCALE` after the rescale, become zero.
    """
    scaled = _swap_middle_pairs(marlin_permute_scales(block_scales.float())) * rescale
    kept = torch.where(scaled < MARLIN_SMALLEST_SCALE, 0.0, scaled * 2**7)
    return (kept.half().view(torch.int16) >> 7).to(torch.uint8).view(torch.float8_e4m3fn)


def marlin_restore_block_scales(processed: torch.Tensor) -> torch.Tensor:
    """Undo `marlin_block_scales` with a rescale of 1, which gives the scales as the kernel sees them."""
    kept = (processed.view(torch.uint8).to(torch.int16) << 7).view(torch.float16).float()
    return marlin_unpermute_scales(_swap_middle_pairs(kept / 2**7)).to(torch.float8_e4m3fn)


def marlin_global_scale(global_scale: torch.Tensor, rescale: float) -> torch.Tensor:
    """Return the F32 global scale that goes with `marlin_block_scales`, for bfloat16 activations."""
    return global_scale.float() * (MARLIN_GLOBAL_SCALE_FACTOR / rescale)


def marlin_restore_global_scale(processed: torch.Tensor) -> torch.Tensor:
    """Return the global scale that goes with `marlin_restore_block_scales`."""
    return processed / MARLIN_GLOBAL_SCALE_FACTOR


def cutlass_swizzle(block_scales: torch.Tensor) -> torch.Tensor:
    """Pad E4M3 [..., N, groups] with zeros to multiples of 128 and 4, and make each tile contiguous."""
    outputs, groups = block_scales.shape[-2:]
    padded = torch.nn.functional.pad(block_scales.view(torch.uint8), (0, -groups % 4, 0, -outputs % 128))
    swizzled = _reorder(padded, 2, _SWIZZLE_PLAIN, _SWIZZLE_CUTLASS, _swizzle_sizes(padded))
    return swizzled.reshape(padded.shape).view(torch.float8_e4m3fn)


def cutlass_unswizzle(swizzled: torch.Tensor, outputs: int, groups: int) -> torch.Tensor:
    """Undo `cutlass_swizzle`, given the sizes before padding."""
    plain = _reorder(swizzled.view(torch.uint8), 2, _SWIZZLE_CUTLASS, _SWIZZLE_PLAIN, _swizzle_sizes(swizzled))
    return plain.reshape(swizzled.shape)[..., :outputs, :groups].contiguous().view(torch.float8_e4m3fn)


def _swizzle_sizes(padded: torch.Tensor) -> dict[str, int]:
    return {"rows": padded.shape[-2] // 128, "band": 4, "lane": 32, "groups": padded.shape[-1] // 4, "group": 4}
