"""Quantized linear layers in vLLM. All four formats run weight-only on Marlin, so activations stay in bfloat16."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase, QKVParallelLinear
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import apply_fp4_marlin_linear
from vllm.model_executor.layers.quantization.utils.marlin_utils_fp8 import apply_fp8_marlin_linear
from vllm.scalar_type import scalar_types

from .description import ModuleFormat
from .guard import check_marlin_linear
from .linear_share import LinearShare
from .loading import Loading
from .refusal import CannotServe
from .releases import explaining_mismatch, still_taken
from .repack import Quantized

_ACT_ORDER_OFF = still_taken(marlin_utils.apply_gptq_marlin_linear, g_idx=None, g_idx_sort_indices=None, is_k_full=True)


def marlin_linear(
    module_format: ModuleFormat,
    tokens: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    global_scale: torch.Tensor | None,
    workspace: torch.Tensor,
    outputs: int,
) -> torch.Tensor:
    """Multiply on Marlin. vLLM's wrappers find the padding from the shape of `weight`, and fit the tokens to it."""
    shared = {"input": tokens, "weight": weight, "weight_scale": scale, "workspace": workspace, "bias": None}
    inputs = tokens.shape[-1]
    product: torch.Tensor
    if module_format.name == "nvfp4":
        product = apply_fp4_marlin_linear(**shared, weight_global_scale=global_scale, size_n=outputs, size_k=inputs)
    elif module_format.name == "fp8":
        product = apply_fp8_marlin_linear(**shared, size_n=outputs, size_k=inputs)
    else:
        product = marlin_utils.apply_gptq_marlin_linear(
            **shared,
            **_ACT_ORDER_OFF,
            weight_zp=None,
            wtype=scalar_types.uint4b8 if module_format.name == "int4" else scalar_types.uint8b128,
            output_size_per_partition=outputs,
            input_size_per_partition=inputs,
        )
    return product


@functools.cache
def _check_kernel(module_format: ModuleFormat, device: torch.device) -> None:
    workspace = marlin_utils.marlin_make_workspace_new(device)

    def run(marlin: Quantized, tokens: torch.Tensor, outputs: int) -> torch.Tensor:
        return marlin_linear(
            module_format, tokens, marlin.weight, marlin.scale, marlin.global_scale, workspace, outputs
        )

    check_marlin_linear(run, module_format, device)


class CkptfixLinearMethod(LinearMethodBase):
    """Loads and runs a quantized linear layer."""

    def __init__(self, loading: Loading, modules: list[str]) -> None:
        """`modules` are the names in the checkpoint of what this layer holds: one, or k, q and v."""
        self.loading = loading
        self.modules = modules
        self.format = loading.description.modules[modules[0]]

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self.outputs = sum(output_partition_sizes)
        if self.modules[0].endswith(".in_proj") and len(output_partition_sizes) == 1 and self.outputs != output_size:
            raise CannotServe(
                f"{self.modules[0]} is quantized, so --tensor-parallel-size must divide Mamba's n_groups."
            )
        stored: dict[str | None, tuple[str, int]]
        if isinstance(layer, QKVParallelLinear):
            parent = self.modules[0].rpartition(".")[0]
            heads = {"q": layer.total_num_heads, "k": layer.total_num_kv_heads, "v": layer.total_num_kv_heads}
            stored = {part: (f"{parent}.{part}_proj", count * layer.head_size) for part, count in heads.items()}
            local_outputs = tuple(output_partition_sizes)
        else:
            stored = {None: (self.modules[0], getattr(layer, "org_vocab_size", output_size))}
            local_outputs = (self.outputs,)
        self.share = LinearShare(self.format, stored, input_size, local_outputs, input_size_per_partition)
        for key, tensor in self.share.allocate().items():
            parameter: Any = torch.nn.Parameter(tensor, requires_grad=False)
            parameter.weight_loader = functools.partial(self._load, key, extra_weight_attrs["weight_loader"])
            if self.share.is_matrix(key):
                parameter.output_dim, parameter.input_dim = 0, 1
            layer.register_parameter(key, parameter)

    def _load(
        self,
        key: str,
        vllm_loader: Callable[..., None],
        parameter: torch.nn.Parameter,
        stored: torch.Tensor,
        shard: str | None = None,
    ) -> None:
        self.share.accept(key, stored, shard)
        if self.share.is_matrix(key):
            vllm_loader(parameter, stored, *([] if shard is None else [shard]))
        else:
            self.share.place_scalar(parameter.data, stored, shard)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self.loading.check_loaded(self.modules[0], self.share)
        tensors = {key: getattr(layer, key).data for key in self.format.linear_keys}
        if self.loading.weights_are_random:
            tensors = {key: torch.ones_like(tensor) for key, tensor in tensors.items()}
        marlin = self.share.for_marlin(tensors)
        for key in tensors:
            delattr(layer, key)
        ready = {"weight": marlin.weight, "weight_scale": marlin.scale, "weight_global_scale": marlin.global_scale}
        for key, value in ready.items():
            layer.register_parameter(key, None if value is None else torch.nn.Parameter(value, requires_grad=False))
        with explaining_mismatch():
            layer.workspace = marlin_utils.marlin_make_workspace_new(marlin.weight.device)
            _check_kernel(self.format, marlin.weight.device)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        output = marlin_linear(
            self.format, x, layer.weight, layer.weight_scale, layer.weight_global_scale, layer.workspace, self.outputs
        )
        # Added here, the bias stays the plain parameter that the rest of vLLM expects; the compiler fuses the addition.
        return output if bias is None else output + bias
