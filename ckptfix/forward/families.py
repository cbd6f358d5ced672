"""transformers' layers for each family, built empty, and how each part of a layer is called.

Only the settings named here reach transformers. A config can also name code to fetch and run, as a kernel or a class.
"""

import copy
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron_h

from ckptfix.findings import EnvironmentFailure, finding
from ckptfix.models.architecture import Architecture, invalid_setting
from ckptfix.models.nemotron_h import mixers
from ckptfix.storage.documents import Document, whole_number

Call = Callable[[Any, torch.Tensor, Any], torch.Tensor]
"""Runs a mixer on [batch, length, hidden]. Attention hands its keys and values to the third argument, a cache."""
_ROPE_KEYS = (
    *("rope_type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("beta_fast", "beta_slow", "truncate", "attention_factor"),
)
# In one chunk, the releases with the Mamba fault hold length² x heads x state floats: 2 GB for Nemotron 3 Nano here.
_LONGEST_SINGLE_CHUNK = 256


class Part(NamedTuple):
    """One branch off the residual stream: a norm, and the mixer that follows it."""

    name: str
    kind: str
    """`attention`, `mamba`, `mlp` or `moe`."""
    norm: str


class Layers(Protocol):
    parts: list[Part]
    embedding: str
    final_norm: str

    def norm(self) -> Any: ...

    def mixer(self, index: int, longest: int) -> tuple[Any, Call]:
        """The module of `parts[index]`, for prompts up to this long, and how to call it."""

    def activation(self, experts: Any) -> Callable[[torch.Tensor], torch.Tensor]: ...


def _causal_mask(hidden: torch.Tensor, window: int | None = None) -> torch.Tensor:
    positions = torch.arange(hidden.shape[1], device=hidden.device)
    back = positions[:, None] - positions
    visible = (back >= 0) & (back < (window or len(positions)))
    mask = torch.zeros(back.shape, device=hidden.device).masked_fill(~visible, torch.finfo(torch.float32).min)
    return mask[None, None]


def _window(value: Any) -> int | None:
    window = whole_number(value)
    if value is not None and (window is None or window < 1):
        raise invalid_setting("sliding_window", value, "a whole number, at least 1")
    return window


def _attention_sizes(plan: Architecture) -> Document:
    heads = plan.number("num_attention_heads")
    return {
        "hidden_size": plan.sizes["hidden"],
        "num_attention_heads": heads,
        "num_key_value_heads": plan.number("num_key_value_heads", heads),
        "head_dim": plan.number("head_dim", plan.number("attention_head_dim", plan.sizes["hidden"] // heads or 1)),
        "attn_implementation": "eager",
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


class GptOss:
    embedding, final_norm = "model.embed_tokens.weight", "model.norm"

    def __init__(self, plan: Architecture, settings: Document) -> None:
        rope = {key: settings[key] for key in _ROPE_KEYS if settings[key] is not None}
        rope |= {key: float(rope[key]) for key in ("rope_theta", "factor", "beta_fast", "beta_slow") if key in rope}
        if rope["rope_type"] == "default":
            rope = {key: rope[key] for key in ("rope_type", "rope_theta")}
        self.settings = settings
        self.config = gpt_oss.GptOssConfig(
            **_attention_sizes(plan),
            **{key: plan.number(key) for key in ("num_hidden_layers", "num_local_experts", "intermediate_size")},
            **{key: settings[key] for key in ("num_experts_per_tok", "layer_types")},
            sliding_window=_window(settings["sliding_window"]),
            max_position_embeddings=plan.number("max_position_embeddings", 131072, most=1 << 40),
            rope_parameters=rope,
        )
        self.rotary = gpt_oss.GptOssRotaryEmbedding(self.config)
        self.parts = [
            Part(f"model.layers.{layer}.{mixer}", kind, f"model.layers.{layer}.{norm}_layernorm")
            for layer in range(self.config.num_hidden_layers)
            for mixer, kind, norm in (("self_attn", "attention", "input"), ("mlp", "moe", "post_attention"))
        ]

    def norm(self) -> Any:
        return gpt_oss.GptOssRMSNorm(self.config.hidden_size, eps=float(self.settings["rms_norm_eps"]))

    def _attend(self, module: Any, hidden: torch.Tensor, cache: Any) -> torch.Tensor:
        angles = self.rotary.to(hidden.device)(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        mask = _causal_mask(hidden, module.sliding_window)
        return module(hidden, position_embeddings=angles, attention_mask=mask, past_key_values=cache)[0]

    def mixer(self, index: int, longest: int) -> tuple[Any, Call]:
        if self.parts[index].kind == "attention":
            return gpt_oss.GptOssAttention(self.config, index // 2), self._attend
        return gpt_oss.GptOssMLP(self.config), lambda module, hidden, cache: module(hidden)[0]

    def activation(self, experts: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        # Older releases fix both, whatever the config says. A null limit is no clamp.
        limit = self.settings["swiglu_limit"]
        experts.alpha, experts.limit = float(self.settings["swiglu_alpha"]), math.inf if limit is None else float(limit)
        return experts._apply_gate


def _mamba(config: Any, chunk: int) -> Any:
    config = copy.copy(config)
    config.chunk_size = chunk
    module = nemotron_h.NemotronHMamba2Mixer(config, layer_idx=0)
    # transformers keeps the time step above time_step_min. vLLM does not, and it is the served model that matters.
    module.time_step_limit = (0.0, math.inf)
    module.time_step_min = 0.0
    return module


def _scan(module: Any, hidden: torch.Tensor) -> torch.Tensor:
    return getattr(module, "torch_forward", module)(hidden)


@cache
def mamba_chunks_agree() -> bool:
    """Whether a small Mamba layer gives in several chunks what it gives in one. In transformers 5.9 it does not."""
    sizes = {"hidden_size": 16, "mamba_num_heads": 4, "mamba_head_dim": 4, "ssm_state_size": 4, "n_groups": 2}
    config = nemotron_h.NemotronHConfig(hybrid_override_pattern="M", use_mamba_kernels=False, **sizes)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        whole, chunked = _mamba(config, 16).eval(), _mamba(config, 4).eval()
        generator = torch.Generator().manual_seed(0)
        for parameter in whole.parameters():
            parameter.normal_(0, 0.5, generator=generator)
        whole.A_log -= 3  # A slow decay, so that each chunk depends on those before it.
        chunked.load_state_dict(whole.state_dict())
        hidden = torch.randn(1, 16, 16, generator=generator)
        return torch.allclose(_scan(whole, hidden), _scan(chunked, hidden), atol=1e-3)


def _chunk_size(longest: int) -> int:
    if mamba_chunks_agree():
        return 64  # The result is the same for any size, and this one is light on memory.
    if longest <= _LONGEST_SINGLE_CHUNK:
        return longest
    detail = (
        "This release of transformers computes Mamba wrongly after its first chunk, "
        f"so it can take prompts of {_LONGEST_SINGLE_CHUNK} tokens at most."
    )
    fix = "Shorten the prompts, or run: pip install 'transformers>=5.23'"
    raise EnvironmentFailure(finding("forward-failed", "transformers", detail, fix=fix))


class NemotronH:
    embedding, final_norm = "backbone.embeddings.weight", "backbone.norm_f"

    def __init__(self, plan: Architecture, settings: Document) -> None:
        kinds, keys = mixers(plan.config), plan.family.size_keys
        defaults = {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 128, "conv_kernel": 4}
        floats = {key: float(settings[key]) for key in ("layer_norm_epsilon", "routed_scaling_factor")}
        sizes = _attention_sizes(plan) | {keys[axis]: size for axis, size in plan.sizes.items()}
        self.config = nemotron_h.NemotronHConfig(
            **settings | floats | sizes,
            **{key: plan.number(key, default) for key, default in (defaults | {"n_routed_experts": 8}).items()},
            hybrid_override_pattern="M",  # The mixers are built one by one, and none depends on its place.
            moe_latent_size=plan.number("moe_latent_size", 0, least=0) or None,
            use_conv_bias=plan.flag("use_conv_bias", True),
            use_mamba_kernels=False,
        )
        self.window = _window(settings["sliding_window"])  # vLLM applies it; transformers' Nemotron does not.
        self.has_shared_experts = "shared" in plan.sizes
        self.parts = [
            Part(f"backbone.layers.{layer}.mixer", kind, f"backbone.layers.{layer}.norm")
            for layer, kind in enumerate(kinds)
        ]

    def norm(self) -> Any:
        return nemotron_h.NemotronHRMSNorm(self.config.hidden_size, eps=self.config.layer_norm_epsilon)

    def _attend(self, module: Any, hidden: torch.Tensor, cache: Any) -> torch.Tensor:
        return module(hidden, attention_mask=_causal_mask(hidden, self.window), past_key_values=cache)[0]

    def mixer(self, index: int, longest: int) -> tuple[Any, Call]:
        kind = self.parts[index].kind
        if kind == "mamba":
            return _mamba(self.config, _chunk_size(longest)), lambda module, hidden, cache: _scan(module, hidden)
        if kind == "attention":
            return nemotron_h.NemotronHAttention(self.config, 0), self._attend
        module = nemotron_h.NemotronHMLP(self.config) if kind == "mlp" else nemotron_h.NemotronHMoE(self.config)
        if kind == "moe" and not self.has_shared_experts:
            del module.shared_experts
            module.shared_experts = torch.zeros_like
        return module, lambda module, hidden, cache: module(hidden)

    def activation(self, experts: Any) -> Callable[[torch.Tensor], torch.Tensor]:
        return experts.act_fn


def layers_of(plan: Architecture, settings: Document) -> Layers:
    """`settings` are as `Family.behaviour` gives them."""
    return GptOss(plan, settings) if plan.is_gpt_oss else NemotronH(plan, settings)
