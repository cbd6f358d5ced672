"""The cutlass layout on FlashInfer's CUTLASS kernel, for Blackwell. Written from source; it has not run on one.

vLLM's own wrapper gives that kernel no biases when the weights are NVFP4, so the call is made here.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.flashinfer_cutlass_moe import FlashInferExperts
from vllm.platforms import current_platform
from vllm.utils.flashinfer import flashinfer_cutlass_fused_moe, has_flashinfer_cutlass_fused_moe

from .description import Swiglu
from .expert_share import PROJECTIONS, ExpertShare
from .guard import Batch
from .guard_fp4 import fp4_experts_fault
from .refusal import CannotServe
from .repack import Quantized, experts_to_cutlass
from .vllm_marlin import run_locally

OPT_IN = "CKPTFIX_FLASHINFER_CUTLASS"


class CutlassExperts(FlashInferExperts):
    """FlashInfer's CUTLASS kernel, as the plugin calls it."""

    def __init__(self, moe_config: Any, quant_config: FusedMoEQuantConfig, swiglu: Swiglu | None) -> None:
        super().__init__(moe_config, quant_config)
        self.split = {name: getattr(self, name) for name in ("tp_size", "tp_rank", "ep_size", "ep_rank")}
        constants = {} if swiglu is None else vars(swiglu)
        self.swiglu = {f"swiglu_{name}": torch.full_like(self.g1_alphas, value) for name, value in constants.items()}

    @property
    def expects_unquantized_inputs(self) -> bool:
        """The kernel quantizes its own input, so the known case takes the same path as real tokens."""
        return True

    def workspace_shapes(self, M: int, N: int, K: int, *others: Any, **named: Any) -> tuple[tuple[int, ...], ...]:
        return (M, K), (0,), (M, K)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **unused: Any,
    ) -> None:
        from flashinfer.fused_moe.core import ActivationType

        first = (self.a1_gscale, self.w1_scale.view(torch.int32), self.g1_alphas)
        second = (self.a2_gscale, self.w2_scale.view(torch.int32), self.g2_alphas)
        flashinfer_cutlass_fused_moe(
            input=hidden_states,
            output=output,
            output_dtype=output.dtype,
            token_selected_experts=topk_ids.int(),
            token_final_scales=topk_weights,
            fc1_expert_weights=w1.view(torch.int64),
            fc2_expert_weights=w2.view(torch.int64),
            fc1_expert_biases=self.w1_bias,
            fc2_expert_biases=self.w2_bias,
            quant_scales=[*first, *second],
            activation_type=ActivationType.Swiglu if self.swiglu else ActivationType.Relu2,
            **self.swiglu,
            **self.split,
        )


def check_usable(share: ExpertShare) -> None:
    """Refuse an opt-in that cannot be honoured, rather than run another kernel than the one asked for."""
    first = share.local_experts[0]
    needs = {
        "a checkpoint converted with --to cutlass": share.description.layout == "cutlass",
        "input scales, which a weight-only checkpoint lacks": share.format.input_scale,
        "a Blackwell GPU": current_platform.has_device_capability(100),
        "FlashInfer's CUTLASS kernel": has_flashinfer_cutlass_fused_moe(),
        "a multiple of 128 as each rank's intermediate size (convert with --pad-intermediate)": (
            share.is_gpt_oss or share.intermediate % (128 * share.ranks) == 0
        ),
        "experts dealt to the ranks in equal runs": (
            share.experts % len(share.local_experts) == 0
            and share.local_experts == tuple(range(first, first + len(share.local_experts)))
        ),
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise CannotServe(f"{OPT_IN}=1 needs {', and '.join(unmet)}. Unset it to serve on Marlin.")


def prepare(
    share: ExpertShare, tensors: Mapping[str, torch.Tensor], moe_config: Any, activation: MoEActivation
) -> tuple[CutlassExperts, Quantized, Quantized]:
    """Check the kernel on a known case, and repack the experts for it."""
    _check_kernel(share, moe_config, activation, tensors["w13_weight"].device)
    w13, w2 = (
        experts_to_cutlass(share.as_loaded(tensors, name), tensors[f"{name}_alpha"], gated=gated)
        for name, gated in zip(PROJECTIONS, (share.is_gpt_oss, False), strict=True)
    )
    input_scales = tuple(tensors[f"{name}_input_scale"].max().item() for name in PROJECTIONS)
    return _experts(w13, w2, input_scales, share.description.swiglu, moe_config), w13, w2


def _experts(
    w13: Quantized, w2: Quantized, input_scales: tuple[float, ...], swiglu: Swiglu | None, moe_config: Any
) -> CutlassExperts:
    first, second = (w13.weight.new_full((len(w13.weight),), 1 / scale, dtype=torch.float32) for scale in input_scales)
    quant_config = FusedMoEQuantConfig.make(
        "nvfp4",
        w1_scale=w13.scale,
        w2_scale=w2.scale,
        g1_alphas=w13.global_scale,
        g2_alphas=w2.global_scale,
        a1_gscale=first,
        a2_gscale=second,
        w1_bias=w13.bias,
        w2_bias=w2.bias,
    )
    return CutlassExperts(moe_config, quant_config, swiglu)


_checked: set[Swiglu | None] = set()


def _check_kernel(share: ExpertShare, moe_config: Any, activation: MoEActivation, device: torch.device) -> None:
    swiglu = share.description.swiglu
    if swiglu in _checked:
        return

    def run(first: Quantized, second: Quantized, input_scales: tuple[float, float], batch: Batch) -> torch.Tensor:
        w13, w2 = (
            experts_to_cutlass(stack, torch.as_tensor(stack.global_scale) * scale, gated=gated).to(device)
            for stack, scale, gated in zip((first, second), input_scales, (share.is_gpt_oss, False), strict=True)
        )
        experts = _experts(w13, w2, input_scales, swiglu, moe_config)
        experts.split = {}  # Every rank holds the whole known case.
        return run_locally(experts, activation, w13, w2, batch.to(device))

    if fault := fp4_experts_fault(run, share.format, swiglu):
        raise CannotServe(
            f"FlashInfer's CUTLASS kernel is wrong on a known case ({fault}). Unset {OPT_IN} to use Marlin."
        )
    _checked.add(swiglu)
