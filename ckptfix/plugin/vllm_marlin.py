"""The two ways to run experts on Marlin: as vLLM does, and with the routing weights applied outside the kernel."""

from __future__ import annotations

from typing import Any

import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new
from vllm.scalar_type import ScalarType

from .description import ModuleFormat, Swiglu
from .guard import Batch, RoutingWeights
from .refusal import CannotServe
from .releases import still_taken
from .repack import Quantized

_UNUSED_FEATURES_OFF = still_taken(ops.moe_wna16_marlin_gemm, a_scales=None, g_idx=None, perm=None, is_k_full=True)
_LOCKS_PER_SM = 4


class MarlinInsideExperts(MarlinExperts):
    """vLLM's Marlin experts, with the checkpoint's own activation constants in place of fixed ones."""

    def __init__(self, moe_config: Any, quant_config: FusedMoEQuantConfig, swiglu: Swiglu | None) -> None:
        super().__init__(moe_config=moe_config, quant_config=quant_config)
        self.swiglu = swiglu

    def activation(self, activation: MoEActivation, output: torch.Tensor, input: torch.Tensor, **options: Any) -> None:
        if self.swiglu is None:
            super().activation(activation, output, input, **options)
        else:
            torch.ops._C.swigluoai_and_mul(output, input, self.swiglu.alpha, self.swiglu.limit)


class MarlinOutsideExperts(MarlinInsideExperts):
    """Two plain grouped products and a weighted sum. It costs a pass over the outputs, and needs no divided bias."""

    def __init__(self, moe_config: Any, quant_config: FusedMoEQuantConfig, swiglu: Swiglu | None) -> None:
        super().__init__(moe_config, quant_config, swiglu)
        self.locks = marlin_make_workspace_new(self.w1_scale.device, _LOCKS_PER_SM)

    def set_lora_context(self, *args: Any, **kwargs: Any) -> None:
        raise CannotServe(
            "LoRA on the experts needs Marlin to apply the routing weights, which ckptfix cannot allow here."
        )

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        activation: MoEActivation,
        global_num_experts: int,
        expert_map: torch.Tensor | None,
        **unused_workspaces: Any,
    ) -> None:
        (tokens, top_k), hidden, intermediate = topk_ids.shape, hidden_states.shape[1], w2.shape[1] * 16
        rows = tokens * top_k
        block = next((size for size in (8, 16, 32, 48) if rows < size * global_num_experts), 64)
        order = moe_align_block_size(topk_ids, block, global_num_experts, expert_map, ignore_invalid_experts=True)

        def multiply(inputs: torch.Tensor, stack: Quantized, repeats: int) -> torch.Tensor:
            outputs = stack.scale.shape[-1]
            product: torch.Tensor = ops.moe_wna16_marlin_gemm(
                input=inputs,
                output=inputs.new_zeros((rows, outputs)),  # The rows of other ranks' experts are never written.
                b_qweight=stack.weight,
                b_bias=stack.bias,
                b_scales=stack.scale,
                global_scale=stack.global_scale,
                b_qzeros=None,
                workspace=self.locks,
                sorted_token_ids=order[0],
                expert_ids=order[1],
                num_tokens_past_padded=order[2],
                topk_weights=topk_weights,
                moe_block_size=block,
                top_k=repeats,
                mul_topk_weights=False,
                b_q_type=ScalarType.from_id(self.quant_type_id),
                size_m=len(inputs),
                size_n=outputs,
                size_k=inputs.shape[1],
                use_atomic_add=False,
                use_fp32_reduce=True,
                is_zp_float=False,
                **_UNUSED_FEATURES_OFF,
            )
            return product

        activated = hidden_states.new_empty((rows, intermediate))
        first = multiply(hidden_states, Quantized(w1, self.w1_scale, self.g1_alphas, self.w1_bias), top_k)
        self.activation(activation, activated, first)
        second = multiply(activated, Quantized(w2, self.w2_scale, self.g2_alphas, self.w2_bias), 1)
        output.copy_((second.view(tokens, top_k, hidden) * topk_weights[..., None]).sum(dim=1))


def marlin_experts(
    mode: RoutingWeights,
    w13: Quantized,
    w2: Quantized,
    module_format: ModuleFormat,
    swiglu: Swiglu | None,
    moe_config: Any,
) -> MarlinInsideExperts:
    """Build the Marlin kernel for a layer's experts."""
    quant_config = FusedMoEQuantConfig.make(
        quant_dtype=None,
        weight_dtype=module_format.name,
        w1_scale=w13.scale,
        w2_scale=w2.scale,
        g1_alphas=w13.global_scale,
        g2_alphas=w2.global_scale,
        w1_bias=w13.bias,
        w2_bias=w2.bias,
    )
    return (MarlinInsideExperts if mode is RoutingWeights.INSIDE else MarlinOutsideExperts)(
        moe_config, quant_config, swiglu
    )


def run_locally(experts: Any, activation: MoEActivation, w13: Quantized, w2: Quantized, batch: Batch) -> torch.Tensor:
    """Call a kernel as vLLM does while serving, less the exchange of tokens with other ranks."""
    tokens, top_k = batch.expert_ids.shape
    local = len(w13.weight)
    everywhere = local if batch.expert_map is None else len(batch.expert_map)
    _, _, intermediate, hidden, _ = experts.moe_problem_size(batch.tokens, w13.weight, w2.weight, batch.expert_ids)
    shapes = experts.workspace_shapes(tokens, intermediate, hidden, top_k, everywhere, local, None, activation)
    workspace13, workspace2, output = (batch.tokens.new_zeros(shape) for shape in shapes)
    experts.apply(
        output=output,
        hidden_states=batch.tokens,
        w1=w13.weight,
        w2=w2.weight,
        topk_weights=batch.routing_weights,
        topk_ids=batch.expert_ids,
        activation=activation,
        global_num_experts=everywhere,
        expert_map=batch.expert_map,
        a1q_scale=None,
        a2_scale=None,
        workspace13=workspace13,
        workspace2=workspace2,
        expert_tokens_meta=None,
        apply_router_weight_on_input=False,
    )
    return output
