"""The sizes and formats that vLLM needs. The recipes, the rules and the probe's suspects all use these."""

from dataclasses import dataclass
from math import lcm

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.interface import Requirements
from ckptfix.engines.kernel_sizes import HUMMING, MARLIN, NVFP4_GROUP
from ckptfix.engines.vllm.releases import nearest_release
from ckptfix.formats.schemes import Mxfp4

TRTLLM_WIDTH = 256
"""FlashInfer TRTLLM pads the experts' width to a multiple of this at run time."""
FIRST_TO_PAD_SHARES = 24
"""From this release, Marlin pads a rank's share of NVFP4 and FP8 weights by itself, as long as no group is cut."""
FIRST_WITH_QUANTIZED_LM_HEAD = 23
FIRST_WITH_PLUGIN = 25


@dataclass(frozen=True, kw_only=True)
class Loader:
    """How vLLM's model class for one family takes its weights."""

    takes_quantized_lm_head: bool
    takes_quantized_embedding: bool
    takes_modelopt_experts: bool
    splits_zero_points: bool
    skips_unknown_kv_scales: bool
    """Whether older releases pass over KV scales that have no parameter, where the newer ones stop."""
    repeats_kv_heads: bool
    """Whether ranks can share a key and value head, where there are fewer heads than ranks."""
    divides_intermediate_under_ep: bool
    """Whether it asserts that the intermediate size divides among all GPUs, even where no expert is split."""
    has_attention_sinks: bool
    slides_every_other_layer: bool
    needs_marlin_for_integers: bool
    """Whether the other integer kernels that vLLM would fall back on serve this family wrongly."""


def requirements_of(loader: Loader, deployment: Deployment) -> Requirements:
    """Return what an output must be like for the rules to find no fault in it."""
    release = nearest_release(deployment)
    integer_shares = {group: lcm(MARLIN.tile, group) for group in MARLIN.groups}
    if not loader.needs_marlin_for_integers:
        integer_shares |= {group: HUMMING.tile for group in HUMMING.groups if group not in MARLIN.groups}
    is_on_marlin = loader.needs_marlin_for_integers or deployment.moe_backend == "marlin"
    return Requirements(
        marlin=MARLIN,
        humming=HUMMING,
        intermediate_ranks=deployment.gpus if loader.divides_intermediate_under_ep else 1,
        loads_quantized_lm_head=loader.takes_quantized_lm_head and release >= FIRST_WITH_QUANTIZED_LM_HEAD,
        loads_modelopt_experts=loader.takes_modelopt_experts,
        splits_zero_points=loader.splits_zero_points,
        nvfp4_group=NVFP4_GROUP,
        nvfp4_width=MARLIN.tile if loader.takes_modelopt_experts else NVFP4_GROUP,
        mxfp4_width=Mxfp4.group_size,
        modelopt_share=NVFP4_GROUP if release >= FIRST_TO_PAD_SHARES else MARLIN.tile,
        integer_width=MARLIN.wide_tile if is_on_marlin else HUMMING.tile,
        integer_shares=integer_shares,
        integer_row=HUMMING.tile,
    )
