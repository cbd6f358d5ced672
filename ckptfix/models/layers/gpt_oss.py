"""How the layers of gpt-oss run, through transformers' own modules."""

import math
from collections.abc import Callable
from typing import Any

import torch
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

from ckptfix.models.architecture import Architecture
from ckptfix.models.layers import Call, attention_sizes, causal_mask, sliding_window
from ckptfix.storage import limits
from ckptfix.storage.documents import Document

_ROPE_KEYS = (
    *("rope_type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("beta_fast", "beta_slow", "truncate", "attention_factor"),
)


class GptOssLayers:
    """Attention with sinks and YaRN, then experts."""

    has_bf16_router = True

    def __init__(self, architecture: Architecture, settings: Document) -> None:
        rope = {key: settings[key] for key in _ROPE_KEYS if settings[key] is not None}
        rope |= {key: float(rope[key]) for key in ("rope_theta", "factor", "beta_fast", "beta_slow") if key in rope}
        if rope["rope_type"] == "default":
            rope = {key: rope[key] for key in ("rope_type", "rope_theta")}
        self.settings = settings
        self.config = gpt_oss.GptOssConfig(
            **attention_sizes(architecture),
            **{
                key: architecture.number(key) for key in ("num_hidden_layers", "num_local_experts", "intermediate_size")
            },
            **{key: settings[key] for key in ("num_experts_per_tok", "layer_types")},
            sliding_window=sliding_window(settings["sliding_window"]),
            max_position_embeddings=architecture.number("max_position_embeddings", 131072, most=limits.POSITIONS),
            rope_parameters=rope,
        )
        self.rotary = gpt_oss.GptOssRotaryEmbedding(self.config)
        self.sublayers = architecture.sublayers

    def norm(self) -> Any:
        return gpt_oss.GptOssRMSNorm(self.config.hidden_size, eps=float(self.settings["rms_norm_eps"]))

    def _attend(self, module: Any, hidden: torch.Tensor, cache: Any) -> torch.Tensor:
        angles = self.rotary.to(hidden.device)(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        mask = causal_mask(hidden, module.sliding_window)
        # By position, because transformers' releases name the cache differently.
        output: torch.Tensor = module(hidden, angles, mask, cache)[0]
        return output

    def module(self, index: int, longest: int) -> tuple[Any, Call]:
        if self.sublayers[index].kind == "attention":
            return gpt_oss.GptOssAttention(self.config, index // 2), self._attend
        return gpt_oss.GptOssMLP(self.config), lambda module, hidden, cache: module(hidden)[0]

    def activation(self, experts: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        # Older releases fix both, whatever the config says. A null limit is no clamp.
        limit = self.settings["swiglu_limit"]
        experts.alpha = float(self.settings["swiglu_alpha"])
        experts.limit = math.inf if limit is None else float(limit)
        activation: Callable[[torch.Tensor], torch.Tensor] = experts._apply_gate
        return activation


build = GptOssLayers
