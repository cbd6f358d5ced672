"""The sizes that the Marlin and Humming kernels take, in whichever engine. The plugin uses these too."""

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
NVFP4_GROUP = 16
"""The only group size that any NVFP4 kernel takes."""
