"""gpt-oss: attention with sinks, then gated experts with a bias on both projections."""

import re

from ckptfix.models.architecture import Architecture, Family
from ckptfix.models.slots import Size, Slot
from ckptfix.storage import limits
from ckptfix.storage.documents import Document, section

SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0
_END_OF_TURN_TOKEN = 200002
_TOOL_CALL_TOKEN = 200012
_DOTTED = re.compile(r"(\.experts\.(?:gate_up|down)_proj)\.(\w+)$")


def _check_settings(architecture: Architecture) -> None:
    settings = _settings(architecture.config)
    for key in ("swiglu_limit", "swiglu_alpha", "rope_theta", "sliding_window"):
        architecture.require_positive(key, settings)


def _add_tensors(architecture: Architecture) -> None:
    hidden, experts = architecture.size("hidden"), architecture.number("num_local_experts")
    architecture.number("num_experts_per_tok", architecture.number("experts_per_token", min(4, experts)), most=experts)
    for index in range(architecture.number("num_hidden_layers", most=limits.LAYERS)):
        layer = f"model.layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        architecture.add_sublayer(layer, attention, "attention", norm=f"{layer}.input_layernorm")
        architecture.add_attention(layer, attention, bias=architecture.flag("attention_bias", True))
        architecture.add_tensor(layer, f"{attention}.sinks", "other", Size(architecture.number("num_attention_heads")))
        architecture.add_sublayer(layer, mlp, "moe", norm=f"{layer}.post_attention_layernorm")
        architecture.add_matrix(layer, f"{mlp}.router", "router", Size(experts), hidden, bias=True)
        architecture.add_experts(layer, f"{mlp}.experts", hidden)
    _check_settings(architecture)
    architecture.add_embeddings("model.embed_tokens.weight", "model.norm.weight")


def _respell(name: str) -> str:
    return _DOTTED.sub(lambda match: match[1] if match[2] == "weight" else f"{match[1]}_{match[2]}", name)


def _norm_before(slot: Slot) -> str | None:
    if slot.kind == "lm_head":
        return "model.norm.weight"
    if slot.role in ("o_proj", "down_proj"):
        return None
    return f"{slot.layer}.{'input' if slot.kind == 'attention' else 'post_attention'}_layernorm.weight"


def _settings(config: Document) -> Document:
    rope = dict(section(config, "rope_scaling") or section(config, "rope_parameters"))  # As transformers prefers.
    rope.setdefault("rope_type", rope.pop("type", "default"))
    defaults = {"rms_norm_eps": 1e-5, "swiglu_limit": SWIGLU_LIMIT, "swiglu_alpha": SWIGLU_ALPHA}
    defaults |= {"sliding_window": 128, "num_experts_per_tok": config.get("experts_per_token", 4)}
    alternating = [("sliding_attention", "full_attention")[index % 2] for index in range(limits.LAYERS)]
    layer_types = config.get("layer_types") or alternating[: int(config["num_hidden_layers"])]
    rope_defaults: Document = {"rope_type": None, "factor": None, "original_max_position_embeddings": None}
    rope_defaults |= {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None}
    return {
        **{key: config.get(key, default) for key, default in defaults.items()},
        **{key: rope.get(key, default) for key, default in rope_defaults.items()},
        "rope_theta": rope.get("rope_theta", config.get("rope_theta", 150000)),
        "layer_types": layer_types,
    }


FAMILY = Family(
    name="gpt_oss",
    title="gpt-oss",
    model_class="GptOssForCausalLM",
    prefix="model",
    add_tensors=_add_tensors,
    size_keys={"hidden": "hidden_size", "intermediate": "intermediate_size"},
    expert_count_key="num_local_experts",
    epsilon_keys=("rms_norm_eps",),
    settings=_settings,
    norm_before=_norm_before,
    activation="clamped swiglu",
    has_expert_biases=True,
    stacks_experts=True,
    respell=_respell,
    overflows_float16=True,
    implied_stop_tokens={_END_OF_TURN_TOKEN: _TOOL_CALL_TOKEN},  # The first release left the second out.
    layers_module="ckptfix.models.layers.gpt_oss",
)
