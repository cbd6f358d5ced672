"""The sizes and formats that an engine's kernels take. The targets' recipes and the plugin use these too."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class KernelSizes:
    """What one kernel needs of the matrices on a rank."""

    groups: tuple[int, ...]
    """The integer group sizes that it takes, the largest first."""
    tile: int
    """Both sides of a matrix are multiples of this."""
    wide_tile: int
    """One of the two is a multiple of this."""

    def takes(self, rows: int, columns: int) -> bool:
        """Whether a matrix of this shape is made of whole tiles."""
        has_wide_side = rows % self.wide_tile == 0 or columns % self.wide_tile == 0
        return rows % self.tile == 0 and columns % self.tile == 0 and has_wide_side

    def multiple_beside(self, length: int) -> int:
        """Return what one side must be a multiple of, where the other is this long."""
        return self.tile if length % self.wide_tile == 0 else self.wide_tile


MARLIN = KernelSizes(groups=(128, 64, 32), tile=64, wide_tile=128)
# Humming unpacks a row 32 codes at a time, and asserts on any other length.
HUMMING = KernelSizes(groups=(128, 64, 32, 16), tile=32, wide_tile=32)
TRTLLM_WIDTH = 256
"""FlashInfer TRTLLM pads the experts' width to a multiple of this at run time."""
NVFP4_GROUP = 16
"""The only group size that every NVFP4 kernel takes."""


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """What an engine needs of one family on one deployment. The targets' recipes pad and regroup to these.

    The experts' `width` is the size of their input, and a `share` is one rank's part of an intermediate size.
    """

    targets: tuple[str, ...] | None = None
    """The only targets that `auto` tries, where the engine serves few."""
    marlin: KernelSizes
    humming: KernelSizes
    intermediate_ranks: int
    """The intermediate size must divide by this, even where expert parallelism leaves each expert whole."""
    loads_quantized_lm_head: bool
    loads_modelopt_experts: bool
    splits_zero_points: bool
    """Whether the experts' zero points reach each rank that shares them."""
    nvfp4_group: int
    nvfp4_width: int
    mxfp4_width: int
    modelopt_share: int
    integer_width: int
    integer_shares: Mapping[int, int]
    """For each group size that integer weights may have, the largest first: the multiple that a share must be."""
    integer_row: int
    """The inputs of any integer matrix on a rank are a multiple of this."""
