"""Qwen3-MoE: attention with a norm on queries and keys, then gated experts that are stored one by one."""

from ckptfix.models.architecture import Architecture, Family, Size, Slot
from ckptfix.storage import limits


def _add_tensors(architecture: Architecture) -> None:
    hidden, experts = architecture.size("hidden"), Size(architecture.number("num_local_experts"))
    for index in range(architecture.number("num_hidden_layers", most=limits.LAYERS)):
        layer = f"model.layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        architecture.add_sublayer(layer, attention, "attention", norm=f"{layer}.input_layernorm")
        architecture.add_attention(layer, attention, bias=False)
        for norm in ("q_norm", "k_norm"):
            architecture.add_tensor(layer, f"{attention}.{norm}.weight", "other", Size(architecture.number("head_dim")))
        architecture.add_sublayer(layer, mlp, "moe", norm=f"{layer}.post_attention_layernorm")
        architecture.add_matrix(layer, f"{mlp}.gate", "router", experts, hidden)
        architecture.add_experts(layer, f"{mlp}.experts", hidden)
    architecture.add_embeddings("model.embed_tokens.weight", "model.norm.weight")


def _norm_before(slot: Slot) -> str | None:
    if slot.kind == "lm_head":
        return "model.norm.weight"
    if slot.role in ("o_proj", "down_proj"):
        return None
    return f"{slot.layer}.{'input' if slot.kind == 'attention' else 'post_attention'}_layernorm.weight"


FAMILY = Family(
    name="qwen3_moe",
    title="Qwen3-MoE",
    model_class="Qwen3MoeForCausalLM",
    prefix="model",
    add_tensors=_add_tensors,
    size_keys={"hidden": "hidden_size", "intermediate": "moe_intermediate_size"},
    expert_count_key="num_local_experts",
    epsilon_keys=("rms_norm_eps",),
    settings=lambda config: {key: config.get(key) for key in ("rms_norm_eps", "num_experts_per_tok")},
    norm_before=_norm_before,
    activation="swiglu",
)
