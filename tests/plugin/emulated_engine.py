"""Load a checkpoint through vLLM and the plugin on the CPU, rank by rank, with torch standing in for the kernels.

    python -m tests.plugin.emulated_engine CKPT OUT [--tp N] [--ep]

OUT gets what each quantized layer makes of fixed inputs, joined over the ranks. It changes vLLM for good, so it runs
in a process of its own.
"""

import argparse
import functools
import inspect
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ckptfix.plugin import register
from ckptfix.plugin.description import ModuleFormat
from ckptfix.plugin.guard import decode
from ckptfix.plugin.repack import Quantized
from tests.engines import pretend_gpu
from tests.engines.cpu_loader import build_model
from tests.plugin import model_of_marlin


def inputs_for(width, experts):
    """Tokens, routing weights and expert ids. Every expert gets tokens, which are large enough to meet the clamp."""
    generator = torch.Generator().manual_seed(0)
    first = torch.arange(4 * experts, dtype=torch.int32) % experts
    tokens = (4 * torch.randn(len(first), width, generator=generator, dtype=torch.float32)).bfloat16()
    return (
        tokens,
        torch.rand(len(first), 2, generator=generator, dtype=torch.float32),
        torch.stack([first, (first + 1) % experts], dim=1),
    )


def format_of(type_id):
    from vllm.scalar_type import scalar_types

    names = {"float4_e2m1f": "nvfp4", "float8_e4m3fn": "fp8", "uint4b8": "int4", "uint8b128": "int8"}
    return next(ModuleFormat(name) for key, name in names.items() if getattr(scalar_types, key).id == type_id)


def dense_product(a, b_q_weight, b_scales, global_scale, size_n, b_q_type=None, b_q_type_id=None, **unused):
    module_format = format_of(b_q_type_id or b_q_type.id)
    return model_of_marlin.linear(Quantized(b_q_weight, b_scales, global_scale), module_format, a, size_n)


def grouped_product(input, output, b_qweight, b_bias, b_scales, global_scale, b_q_type, sorted_token_ids, **named):
    """`sorted_token_ids` holds each row's local expert here; see `assign_rows`."""
    module_format = format_of(b_q_type.id)
    plain = model_of_marlin.to_plain(Quantized(b_qweight, b_scales, global_scale, b_bias), module_format)
    tokens = input.float().repeat_interleave(named["top_k"], dim=0)
    for expert, weights in enumerate(decode(plain, module_format)):
        rows = sorted_token_ids == expert
        bias = 0 if b_bias is None else plain.bias[expert]
        if named["mul_topk_weights"]:
            bias = bias if global_scale is None else bias * global_scale[expert]
            output[rows] = ((tokens[rows] @ weights.T + bias) * named["topk_weights"].flatten()[rows, None]).bfloat16()
        else:
            output[rows] = (tokens[rows] @ weights.T + bias).bfloat16()
    return output


def assign_rows(topk_ids, block_size, num_experts, expert_map=None, **unused):
    return (topk_ids if expert_map is None else expert_map[topk_ids]).flatten(), None, None


def sum_rows(input, output, topk_ids=None, expert_map=None):
    local = True if expert_map is None else (expert_map[topk_ids] >= 0)[..., None]
    output.copy_(torch.where(torch.as_tensor(local), input.float(), 0).sum(dim=1))


def swiglu(output, input, alpha, limit):
    gate, up = input[:, 0::2].float().clamp(max=limit), input[:, 1::2].float().clamp(-limit, limit)
    output.copy_((up + 1) * gate * torch.sigmoid(alpha * gate))


def by_signature(real, stand_in):
    """Keep the real signature, so that a call which the release would reject is rejected here too."""

    @functools.wraps(real)
    def call(*args, **kwargs):
        return stand_in(**inspect.signature(real).bind(*args, **kwargs).arguments)

    return call


def install_kernels():
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts import marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.v1.worker.workspace import init_workspace_manager

    ops.marlin_gemm = by_signature(ops.marlin_gemm, dense_product)
    if hasattr(marlin_utils, "_marlin_gemm"):
        torch.ops.vllm.marlin_gemm = by_signature(marlin_utils._marlin_gemm, dense_product)
    ops.moe_wna16_marlin_gemm = by_signature(ops.moe_wna16_marlin_gemm, grouped_product)
    ops.moe_sum = by_signature(ops.moe_sum, sum_rows)
    torch.ops._C.swigluoai_and_mul = swiglu
    torch.ops._C.relu_squared = lambda output, input: output.copy_(input.relu().square())
    aligner = sys.modules["vllm.model_executor.layers.fused_moe.moe_align_block_size"]
    aligner.moe_align_block_size = by_signature(aligner.moe_align_block_size, assign_rows)
    marlin_moe.moe_align_block_size = aligner.moe_align_block_size
    marlin_moe.get_marlin_workspace = marlin_utils.marlin_make_workspace_new
    torch.accelerator.empty_cache = lambda: None
    init_workspace_manager(torch.device("cpu"))


def run_rank(checkpoint, **place):
    """Each quantized linear's matrix, each block's output, and the KV scales, by name in vLLM."""
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    model, config = build_model(checkpoint, optimization_level=0, **place)
    results = {}
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        model.load_weights(item for shard in checkpoint.glob("*.safetensors") for item in load_file(shard).items())
        for name, layer in model.named_modules():
            method = getattr(layer, "quant_method", None)
            if hasattr(layer, "k_scale"):
                results[f"{name}.kv_scales"] = torch.stack([layer.k_scale.data, layer.v_scale.data])
            elif type(method).__name__ == "CkptfixLinearMethod":
                method.process_weights_after_loading(layer)
                results[name] = method.apply(layer, torch.eye(method.share.local_inputs).bfloat16()).T
            elif type(method).__name__ == "CkptfixExpertsMethod" and name.endswith("routed_experts"):
                method.process_weights_after_loading(layer)
                inputs = inputs_for(method.share.hidden, method.share.experts)
                results[name] = method.apply(layer, *inputs, None, None)
    return {name: value.float().clone(memory_format=torch.contiguous_format) for name, value in results.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--ep", action="store_true")
    options = parser.parse_args()
    pretend_gpu.install()
    register()
    install_kernels()
    ranks = [run_rank(options.checkpoint, tp=options.tp, ep=options.ep, rank=rank) for rank in range(options.tp)]
    save_file({name: torch.stack([rank[name] for rank in ranks]) for name in ranks[0]}, options.out)


if __name__ == "__main__":
    main()
