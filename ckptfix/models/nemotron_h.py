"""Nemotron-H: each layer is one norm and one mixer, which is Mamba, attention, an MLP or ungated experts."""

import re

from ckptfix.models.architecture import Architecture, ExpertGroup, Family, Kind, Size, Slot, invalid_setting
from ckptfix.storage import limits
from ckptfix.storage.documents import Document

MTP_COUNT = "num_nextn_predict_layers"
_MIXERS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "mamba"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("E", "moe"), "moe"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
}
_ACTIVATIONS = ("relu2", "silu", "swish", "relu", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "quick_gelu")
_EMBEDDINGS = re.compile(r"^backbone\.(embedding|embed_tokens)\.")


def mixers(config: Document, draft: bool = False) -> list[str]:
    """The kind of each layer of the model, or of one MTP step."""
    prefix = "mtp_" if draft else ""
    key = f"{prefix}layers_block_type"
    if config.get(key) is None:
        key = f"{prefix}hybrid_override_pattern"
    pattern = config.get(key) or ("*E" if draft else None)
    if not isinstance(pattern, str | list):
        raise invalid_setting(key, pattern, "the kind of each layer")
    limits.enforce(len(pattern), limits.LAYERS, "layers", "config.json")
    if not all(isinstance(kind, str) and kind in _MIXERS for kind in pattern):
        raise invalid_setting(key, pattern, "made of Mamba, attention, MLP and MoE layers")
    return [_MIXERS[kind] for kind in pattern]


def _add_mamba(plan: Architecture, layer: str) -> None:
    mixer, hidden, heads = f"{layer}.mixer", plan.size("hidden"), plan.number("mamba_num_heads")
    inner, bias = heads * plan.number("mamba_head_dim"), plan.flag("use_bias", False)
    convolved = inner + 2 * plan.number("n_groups", 8) * plan.number("ssm_state_size", 128)
    plan.add_matrix(layer, f"{mixer}.in_proj", "mamba", Size(inner + convolved + heads), hidden, bias)
    plan.add_matrix(layer, f"{mixer}.out_proj", "mamba", hidden, Size(inner), bias)
    taps = Size(plan.number("conv_kernel", 4))
    plan.add_tensor(layer, f"{mixer}.conv1d.weight", "other", Size(convolved), Size(1), taps)
    if plan.flag("use_conv_bias", True):
        plan.add_tensor(layer, f"{mixer}.conv1d.bias", "other", Size(convolved))
    for name, length in (("A_log", heads), ("D", heads), ("dt_bias", heads), ("norm.weight", inner)):
        plan.add_tensor(layer, f"{mixer}.{name}", "other", Size(length))


def _add_projections(plan: Architecture, layer: str, names: tuple[str, str], kind: Kind, inner: Size) -> None:
    hidden, bias = plan.size("hidden"), plan.flag("mlp_bias", False)
    plan.add_matrix(layer, f"{layer}.mixer.{names[0]}", kind, inner, hidden, bias)
    plan.add_matrix(layer, f"{layer}.mixer.{names[1]}", kind, hidden, inner, bias)


def _add_moe(plan: Architecture, layer: str) -> None:
    mixer, experts, width = f"{layer}.mixer", plan.number("n_routed_experts"), plan.size("hidden")
    plan.number("num_experts_per_tok", 1, most=experts)
    plan.number("topk_group", 1, most=plan.number("n_group", 1, most=experts))
    plan.require_positive("routed_scaling_factor")
    plan.add_matrix(layer, f"{mixer}.gate", "router", Size(experts), width)
    plan.add_tensor(layer, f"{mixer}.gate.e_score_correction_bias", "other", Size(experts))
    if latent := plan.number("moe_latent_size", 0, least=0):
        width = Size(latent)
        _add_projections(plan, layer, ("fc1_latent_proj", "fc2_latent_proj"), "latent", width)
    plan.add_experts(layer, ExpertGroup(f"{mixer}.experts", experts, ("up_proj", "down_proj")), width, bias=False)
    if (shared := plan.number("n_shared_experts", 1, least=0)) > 1:
        raise invalid_setting("n_shared_experts", shared, "0 or 1, as vLLM and transformers disagree on more")
    if shared:
        names = ("shared_experts.up_proj", "shared_experts.down_proj")
        _add_projections(plan, layer, names, "shared experts", plan.size("shared"))


def _add_layer(plan: Architecture, layer: str, mixer: str) -> None:
    plan.add_tensor(layer, f"{layer}.norm.weight", "norm", plan.size("hidden"))
    if mixer == "mamba":
        _add_mamba(plan, layer)
    elif mixer == "attention":
        plan.add_attention(layer, f"{layer}.mixer", plan.flag("attention_bias", False))
    elif mixer == "mlp":
        _add_projections(plan, layer, ("up_proj", "down_proj"), "mlp", plan.size("mlp"))
    else:
        _add_moe(plan, layer)


def _add_draft_step(plan: Architecture, step: int) -> None:
    hidden, kinds = plan.size("hidden"), mixers(plan.config, draft=True)
    layers = [f"mtp.layers.{step * len(kinds) + index}" for index in range(len(kinds))]
    limits.enforce((step + 1) * len(kinds), limits.LAYERS, "MTP layers", "config.json")
    for layer, mixer in zip(layers, kinds, strict=True):
        _add_layer(plan, layer, mixer)
    plan.add_matrix(layers[0], f"{layers[0]}.eh_proj", "mtp", hidden, Size(2 * hidden.length, "hidden twice"))
    for layer, norm in ((layers[0], "enorm"), (layers[0], "hnorm"), (layers[-1], "final_layernorm")):
        plan.add_tensor(layer, f"{layer}.{norm}.weight", "norm", hidden)


def _check_settings(plan: Architecture) -> None:
    settings = _behaviour(plan.config)
    for key in ("mlp_hidden_act", "mamba_hidden_act"):
        if settings[key] not in _ACTIVATIONS:
            raise invalid_setting(key, settings[key], f"an activation, such as {' or '.join(_ACTIVATIONS[:2])}")
    if settings["sliding_window"] is not None:
        plan.require_positive("sliding_window")


def _fill(plan: Architecture) -> None:
    _check_settings(plan)
    kinds = mixers(plan.config)
    if plan.number("num_hidden_layers", len(kinds)) != len(kinds):
        wanted = f"{len(kinds)}, the length of the layer pattern"
        raise invalid_setting("num_hidden_layers", plan.config["num_hidden_layers"], wanted)
    if (pattern := plan.config.get("hybrid_override_pattern")) and mixers(
        {"hybrid_override_pattern": pattern}
    ) != kinds:
        raise invalid_setting("hybrid_override_pattern", pattern, "the same layers as layers_block_type")
    for index, mixer in enumerate(kinds):
        _add_layer(plan, f"backbone.layers.{index}", mixer)
    for step in range(plan.number(MTP_COUNT, 0, least=0, most=limits.LAYERS)):
        _add_draft_step(plan, step)
    plan.add_embeddings("backbone.embeddings.weight", "backbone.norm_f.weight")


def _respell(name: str) -> str:
    if name.startswith("model."):
        name = "backbone." + name.removeprefix("model.")
    return _EMBEDDINGS.sub("backbone.embeddings.", name)


def _norm_before(slot: Slot) -> str | None:
    if slot.kind == "lm_head":
        return "backbone.norm_f.weight"
    if slot.role == "out_proj":
        return f"{slot.layer}.mixer.norm.weight"
    return f"{slot.layer}.norm.weight" if slot.sizes[1].axis == "hidden" else None


def _behaviour(config: Document) -> Document:
    defaults = {"layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"}
    defaults |= {"num_experts_per_tok": 2, "routed_scaling_factor": 1.0, "norm_topk_prob": True}
    defaults |= {"n_group": 1, "topk_group": 1, "n_groups": 8, "mamba_ssm_cache_dtype": "float32"}
    defaults |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "sliding_window"))
    return {key: config.get(key, default) for key, default in defaults.items()}


FAMILY = Family(
    name="nemotron_h",
    title="Nemotron-H",
    model_class="NemotronHForCausalLM",
    fill=_fill,
    respell=_respell,
    size_keys={
        "hidden": "hidden_size",
        "intermediate": "moe_intermediate_size",
        "shared": "moe_shared_expert_intermediate_size",
        "mlp": "intermediate_size",
    },
    epsilon_keys=("layer_norm_epsilon", "norm_eps"),
    behaviour=_behaviour,
    norm_before=_norm_before,
    activation_degree=2,
)
