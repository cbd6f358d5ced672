"""gpt-oss: attention with sinks, then gated experts with a bias on both projections."""

import re

from ckptfix.models.architecture import Architecture, ExpertGroup, Family, Size, Slot
from ckptfix.storage import limits
from ckptfix.storage.documents import Document, section

SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0
END_OF_TURN_TOKEN = 200002
TOOL_CALL_TOKEN = 200012
_DOTTED = re.compile(r"(\.experts\.(?:gate_up|down)_proj)\.(\w+)$")


def _check_settings(plan: Architecture) -> None:
    settings = _behaviour(plan.config)
    for key in ("swiglu_limit", "swiglu_alpha", "rope_theta", "sliding_window"):
        plan.require_positive(key, settings)


def _fill(plan: Architecture) -> None:
    hidden, experts = plan.size("hidden"), plan.number("num_local_experts")
    plan.number("num_experts_per_tok", plan.number("experts_per_token", min(4, experts)), most=experts)
    for index in range(plan.number("num_hidden_layers", most=limits.LAYERS)):
        layer = f"model.layers.{index}"
        plan.add_tensor(layer, f"{layer}.input_layernorm.weight", "norm", hidden)
        plan.add_attention(layer, f"{layer}.self_attn", plan.flag("attention_bias", True))
        plan.add_tensor(layer, f"{layer}.self_attn.sinks", "other", Size(plan.number("num_attention_heads")))
        plan.add_tensor(layer, f"{layer}.post_attention_layernorm.weight", "norm", hidden)
        plan.add_matrix(layer, f"{layer}.mlp.router", "router", Size(experts), hidden, bias=True)
        expert_group = ExpertGroup(f"{layer}.mlp.experts", experts, ("gate_proj", "up_proj", "down_proj"))
        plan.add_experts(layer, expert_group, hidden, bias=True)
    _check_settings(plan)
    plan.add_embeddings("model.embed_tokens.weight", "model.norm.weight")


def _respell(name: str) -> str:
    return _DOTTED.sub(lambda match: match[1] if match[2] == "weight" else f"{match[1]}_{match[2]}", name)


def _norm_before(slot: Slot) -> str | None:
    if slot.kind == "lm_head":
        return "model.norm.weight"
    if slot.role in ("o_proj", "down_proj"):
        return None
    return f"{slot.layer}.{'input' if slot.kind == 'attention' else 'post_attention'}_layernorm.weight"


def _behaviour(config: Document) -> Document:
    rope = dict(section(config, "rope_scaling") or section(config, "rope_parameters"))  # As transformers prefers.
    rope.setdefault("rope_type", rope.pop("type", "default"))
    defaults = {"rms_norm_eps": 1e-5, "swiglu_limit": SWIGLU_LIMIT, "swiglu_alpha": SWIGLU_ALPHA}
    defaults |= {"sliding_window": 128, "num_experts_per_tok": config.get("experts_per_token", 4)}
    alternating = [("sliding_attention", "full_attention")[index % 2] for index in range(limits.LAYERS)]
    layer_types = config.get("layer_types") or alternating[: int(config["num_hidden_layers"])]
    rope_defaults = {"rope_type": None, "factor": None, "original_max_position_embeddings": None}
    rope_defaults |= {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None}  # type: ignore[dict-item]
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
    fill=_fill,
    respell=_respell,
    size_keys={"hidden": "hidden_size", "intermediate": "intermediate_size"},
    epsilon_keys=("rms_norm_eps",),
    behaviour=_behaviour,
    norm_before=_norm_before,
    activation_degree=None,  # The activation clamps up and adds 1 to it.
)
