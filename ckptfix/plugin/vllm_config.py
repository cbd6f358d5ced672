"""The quantization config that vLLM registers. Every vLLM process imports it, so the rest is imported on use."""

from __future__ import annotations

import re
from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from .description import QUANT_METHOD, Description, layer_name, read_description
from .inventory import Inventory
from .loading import STACK_PREFIX, Loading, logger
from .releases import check_release, explaining_mismatch, installed_release

_STACKED_EXPERTS = re.compile(r"\.mlp\.experts\.(w13|w2)_")


class _NameWatcher:
    """A renaming pattern that never matches. It is the one place where a plugin is shown every name that is loaded."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory

    def search(self, name: str) -> None:
        self.inventory.note(name)


class CkptfixConfig(QuantizationConfig):
    """The `ckptfix` quantization method, which gives each of vLLM's layers its own method."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.description = description
        self.formats = description.formats_by_layer()
        self.loading = Loading(description)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> CkptfixConfig:
        if warning := check_release(installed_release()):
            logger.warning(warning)
        return cls(read_description(config))

    @classmethod
    def get_name(cls) -> Any:
        return QUANT_METHOD

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        """Marlin's processed scales hold bfloat16's exponent bias."""
        return [torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        with explaining_mismatch():
            from vllm.model_executor.layers.attention import Attention
            from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
            from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

            from .vllm_experts import CkptfixExpertsMethod
            from .vllm_linear import CkptfixLinearMethod

            self._begin_loading()
            if isinstance(layer, Attention):
                return BaseKVCacheMethod(self)
            name = layer_name(prefix)
            if name not in self.formats:
                return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
            modules = sorted(module for module in self.description.modules if layer_name(module) == name)
            if name.endswith(".experts"):
                return CkptfixExpertsMethod(self.loading, modules[0], layer.moe_config)
            return CkptfixLinearMethod(self.loading, modules)

    def get_cache_scale_mapper(self) -> Any:
        """vLLM's rules for KV scales, after the watcher and the new names of gpt-oss's experts."""
        with explaining_mismatch():
            from vllm.model_executor.models.utils import WeightsMapper

            inventory = self.loading.inventory
            rules: dict[Any, str | None] = {_NameWatcher(inventory): None} if inventory else {}
            rules[_STACKED_EXPERTS] = rf".mlp.experts.routed_experts.{STACK_PREFIX}\1_"
            return WeightsMapper(orig_to_new_regex=rules) | super().get_cache_scale_mapper()

    def _begin_loading(self) -> None:
        if self.loading.inventory is not None:
            return
        from vllm.config import get_current_vllm_config

        engine = get_current_vllm_config()
        self.loading.weights_are_random = engine.load_config.load_format == "dummy"
        filtered = engine.parallel_config.enable_expert_parallel and engine.parallel_config.enable_ep_weight_filter
        self.loading.inventory = Inventory(
            self.description, engine.model_config.hf_config, skips_remote_experts=filtered
        )
        if engine.kernel_config.moe_backend not in ("auto", "marlin"):
            logger.warning("ckptfix chooses the kernel of quantized experts itself; --moe-backend does not apply.")
