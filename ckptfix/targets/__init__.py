"""One file for each --to, and the steps that their recipes share. `auto` chooses among them."""

from ckptfix.targets import bf16, cutlass, fp8, humming, int4, int8, marlin, modelopt, mxfp4, nvfp4, same
from ckptfix.targets.conversion import Target

RECIPE_REVISION = 6
"""Raise this when the same source and options could give other bytes, so that older outputs are checked again."""
TARGETS: dict[str, Target] = {
    module.TARGET.name: module.TARGET
    for module in (nvfp4, marlin, cutlass, humming, modelopt, int4, int8, fp8, mxfp4, same, bf16)
}
