"""A layer's quantized experts in vLLM: its parameters, their loaders, and the choice of a checked kernel."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEKernel

from .expert_share import PROJECTIONS, ExpertShare
from .guard import Batch, RoutingWeights, choose_routing, marlin_experts_fault
from .loading import STACK_PREFIX, Loading, logger
from .refusal import CannotServe
from .releases import explaining_mismatch
from .repack import Quantized, divide_down_bias
from .vllm_marlin import marlin_experts, run_locally

FORCE_ROUTING = "CKPTFIX_ROUTING_WEIGHTS"
# vLLM's usual parameter names for the fields of `Quantized`.
_READY_KEYS = ("weight", "weight_scale", "weight_scale_2", "bias")

# The known case is run once a process for each kind of module, and not once a layer.
_faults: dict[tuple[Any, ...], str | None] = {}


@functools.cache
def _say_once(level: str, message: str) -> None:
    getattr(logger, level)(message)


class CkptfixExpertsMethod(FusedMoEMethodBase):
    """Loads and runs a layer's routed experts."""

    def __init__(self, loading: Loading, module: str, moe_config: Any) -> None:
        super().__init__(moe_config)
        self.loading = loading
        self.module = module
        self.uses_flashinfer = os.environ.get("CKPTFIX_FLASHINFER_CUTLASS") == "1"
        if os.environ.get(FORCE_ROUTING, "") not in ("", "outside"):
            raise CannotServe(f"{FORCE_ROUTING} is {os.environ[FORCE_ROUTING]!r}. Set it to 'outside', or not at all.")

    def maybe_roundup_sizes(self, hidden_size: int, *others: Any, **named: Any) -> tuple[int, int]:
        """Refuse a token exchange that widens the experts, which would otherwise look like a faulty checkpoint."""
        sizes: tuple[int, int] = super().maybe_roundup_sizes(hidden_size, *others, **named)
        if sizes[0] != hidden_size:
            raise CannotServe(
                f"--all2all-backend {self.moe.moe_parallel_config.all2all_backend} pads the experts' width from "
                f"{hidden_size} to {sizes[0]}, and the ckptfix plugin loads only the stored one. Leave that flag out."
            )
        return sizes

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        with explaining_mismatch():
            split = self.moe.moe_parallel_config
            slots = {layer._map_global_expert_id_to_local_expert_id(e): e for e in range(self.moe.num_experts)}
            self.share = ExpertShare(
                self.module,
                self.loading.description,
                experts=self.moe.num_experts,
                hidden=hidden_size,
                intermediate=intermediate_size_per_partition * split.tp_size,
                local_experts=tuple(slots[slot] for slot in range(num_experts)),
                rank=split.tp_rank,
                ranks=split.tp_size,
            )
            expected = "swigluoai" if self.share.is_gpt_oss else "relu2_no_mul"
            if self.moe.activation.value != expected:
                raise CannotServe(f"{self.module} has the activation {self.moe.activation.value}, and not {expected}.")
            if self.uses_flashinfer:
                from . import vllm_flashinfer

                vllm_flashinfer.check_usable(self.share)
        self.prefix = STACK_PREFIX if self.share.is_gpt_oss else ""
        for name, tensor in self.share.allocate().items():
            parameter: Any = torch.nn.Parameter(tensor, requires_grad=False)
            parameter.weight_loader = functools.partial(self._load, name)
            layer.register_parameter(self.prefix + name, parameter)

    def _load(
        self,
        name: str,
        param: torch.nn.Parameter,
        loaded_weight: torch.Tensor,
        weight_name: str = "",
        shard_id: str = "",
        expert_id: int | None = None,
        return_success: bool = False,
    ) -> bool:
        """vLLM passes Nemotron's experts one at a time, by these keywords, and gpt-oss's as a stack."""
        if expert_id is not None:
            return self.share.load(name, param.data, loaded_weight, expert_id)
        self.share.load_stack(name, param.data, loaded_weight)
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        self.loading.check_loaded(self.module, self.share)
        tensors = {name: getattr(layer, self.prefix + name).data for name in self.share.names}
        if self.loading.weights_are_random:
            tensors = {name: torch.ones_like(tensor) for name, tensor in tensors.items()}
        with explaining_mismatch():
            prepare = self._prepare_flashinfer if self.uses_flashinfer else self._prepare_marlin
            experts, *stacks = prepare(tensors)
            self.moe_quant_config = experts.quant_config
            self.moe_kernel = FusedMoEKernel(self._token_exchange(layer), experts)
        for name in tensors:
            delattr(layer, self.prefix + name)
        for projection, stack in zip(PROJECTIONS, stacks, strict=True):
            for key, value in zip(_READY_KEYS, vars(stack).values(), strict=True):
                if value is not None:
                    layer.register_parameter(f"{projection}_{key}", torch.nn.Parameter(value, requires_grad=False))

    def _prepare_flashinfer(self, tensors: Mapping[str, torch.Tensor]) -> tuple[Any, Quantized, Quantized]:
        from . import vllm_flashinfer

        _say_once("warning", "ckptfix: experts run on FlashInfer CUTLASS, a path that its authors have not run.")
        return vllm_flashinfer.prepare(self.share, tensors, self.moe, self.moe.activation)

    def _prepare_marlin(self, tensors: Mapping[str, torch.Tensor]) -> tuple[Any, Quantized, Quantized]:
        w13, w2 = (self.share.for_marlin(tensors, projection) for projection in PROJECTIONS)
        divided = divide_down_bias(w2)
        obstacle = None
        if os.environ.get(FORCE_ROUTING):
            obstacle = f"{FORCE_ROUTING} is set"
        elif divided is None:
            obstacle = f"bfloat16 cannot hold the down bias of {self.module} divided by its global scale"
        fault_of = functools.partial(self._fault, w2.weight.device)
        mode = choose_routing(fault_of, obstacle)
        summary = f"ckptfix: {self.share.format.name} experts run on Marlin, routing weights {mode.value} the kernel"
        if mode is RoutingWeights.INSIDE and divided is not None:
            w2 = divided
            _say_once("info", f"{summary}.")
        else:
            _say_once("warning", f"{summary}, which is slower ({obstacle or fault_of(RoutingWeights.INSIDE)}).")
        return marlin_experts(mode, w13, w2, self.share.format, self.loading.description.swiglu, self.moe), w13, w2

    def _fault(self, device: torch.device, mode: RoutingWeights) -> str | None:
        kind = (self.share.format, self.loading.description.swiglu)

        def run(mode: RoutingWeights, w13: Quantized, w2: Quantized, batch: Batch) -> torch.Tensor:
            return run_locally(marlin_experts(mode, w13, w2, *kind, self.moe), self.moe.activation, w13, w2, batch)

        if (mode, kind) not in _faults:
            _faults[mode, kind] = marlin_experts_fault(run, mode, *kind, device)
        return _faults[mode, kind]

    def _token_exchange(self, layer: Any) -> Any:
        exchange = maybe_make_prepare_finalize(
            moe=self.moe,
            quant_config=self.moe_quant_config,
            routing_tables=layer._expert_routing_tables(),
            allow_new_interface=True,
        )
        if exchange.activation_format != FusedMoEActivationFormat.Standard:
            raise CannotServe(
                f"The ckptfix plugin does not serve through {type(exchange).__name__}, which groups tokens by expert. "
                "Leave --all2all-backend at its default."
            )
        return exchange

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return self.moe_quant_config

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        output: torch.Tensor = self.moe_kernel.apply(
            hidden_states=x,
            w1=layer.w13_weight,
            w2=layer.w2_weight,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=False,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
        return output
