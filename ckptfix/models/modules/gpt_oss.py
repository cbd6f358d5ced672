"""gpt-oss as transformers has it, at the sizes that are stored, and with the config's own clamp."""

import math
from typing import Any

from transformers import GptOssConfig

from ckptfix.models.architecture import Architecture
from ckptfix.models.modules import from_config, shared_sizes, sliding_window
from ckptfix.storage import limits

_ROPE_KEYS = (
    *("rope_type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("beta_fast", "beta_slow", "truncate", "attention_factor"),
)


def build(architecture: Architecture) -> Any:
    """Return the empty model."""
    settings = architecture.settings
    rope = {key: settings[key] for key in _ROPE_KEYS if settings[key] is not None}
    rope |= {key: float(rope[key]) for key in ("rope_theta", "factor", "beta_fast", "beta_slow") if key in rope}
    if rope["rope_type"] == "default":
        rope = {key: rope[key] for key in ("rope_type", "rope_theta")}
    config = GptOssConfig(
        **shared_sizes(architecture),
        **{key: architecture.number(key) for key in ("num_hidden_layers", "num_local_experts", "intermediate_size")},
        **{key: settings[key] for key in ("num_experts_per_tok", "layer_types")},
        attention_bias=architecture.flag("attention_bias", True),
        rms_norm_eps=float(settings["rms_norm_eps"]),
        sliding_window=sliding_window(settings["sliding_window"]),
        max_position_embeddings=architecture.number("max_position_embeddings", 131072, most=limits.POSITIONS),
        rope_parameters=rope,
    )
    model = from_config(config)
    for layer in model.model.layers:
        # Older releases fix both, whatever the config says. A null limit is no clamp.
        layer.mlp.experts.alpha = float(settings["swiglu_alpha"])
        layer.mlp.experts.limit = float(settings["swiglu_limit"] or math.inf)
    return model
