"""The releases whose source the rules were read against, and what changed in them. A release is the N of 0.N."""

from ckptfix.remedies import by_converting

EVERY_RELEASE = range(20, 36)
TRTLLM_WIDTH = 256
"""FlashInfer TRTLLM pads the experts' width to a multiple of this at run time."""
FIRST_TO_PAD_SHARES = 24
"""From this release, Marlin pads a rank's share of NVFP4 and FP8 weights by itself, as long as no group is cut."""
FIRST_WITH_QUANTIZED_LM_HEAD = 23
FIRST_WITH_ACTORDER_BY_CHANNEL = 23
FIRST_WITH_PLUGIN = 25
FIRST_TO_UNTIE_A_STORED_HEAD = 29
UPGRADE = by_converting("Upgrade vLLM, or run ckptfix convert with the same --vllm.", to=None)


def since(release: int) -> range:
    """Return this release and all later ones."""
    return range(release, EVERY_RELEASE.stop)


def before(release: int) -> range:
    """Return all the releases before this one."""
    return range(EVERY_RELEASE.start, release)
