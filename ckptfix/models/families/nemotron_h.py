"""Nemotron-H: each layer is one norm and one mixer, which is Mamba, attention, an MLP or ungated experts."""

import re

from ckptfix.models.architecture import (
    Architecture,
    Axis,
    Family,
    Kind,
    MtpLayout,
    Size,
    Slot,
    WrapperLayout,
    invalid_setting,
)
from ckptfix.storage import limits
from ckptfix.storage.documents import Document

MAMBA_SIZE_KEYS = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel")
_MTP_COUNT = "num_nextn_predict_layers"
_SIZE_KEYS: dict[Axis, str] = {
    "hidden": "hidden_size",
    "intermediate": "moe_intermediate_size",
    "shared": "moe_shared_expert_intermediate_size",
    "mlp": "intermediate_size",
}
_MIXERS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "mamba"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("E", "moe"), "moe"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
}
_ACTIVATIONS = ("relu2", "silu", "swish", "relu", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "quick_gelu")
_EMBEDDINGS = re.compile(r"^backbone\.(embedding|embed_tokens)\.")


def _blocks(config: Document, mtp: bool = False) -> list[Document]:
    """The settings that Puzzle models give each layer, less those that are null."""
    key = "mtp_block_configs" if mtp else "block_configs"
    blocks = config.get(key) or []
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise invalid_setting(key, blocks, "a list with the settings of each layer")
    return [{name: value for name, value in block.items() if value is not None} for block in blocks]


def _mixers(config: Document, mtp: bool = False) -> list[str]:
    """The kind of each layer of the model, or of one MTP step."""
    prefix = "mtp_" if mtp else ""
    key = f"{prefix}layers_block_type"
    if config.get(key) is None:
        key = f"{prefix}hybrid_override_pattern"
    pattern = config.get(key) or ("*E" if mtp else None)
    if blocks := _blocks(config, mtp):
        key = f"{prefix}block_configs"
        pattern = [block.get("block_type") for block in blocks]
    if not isinstance(pattern, str | list):
        raise invalid_setting(key, pattern, "the kind of each layer")
    limits.enforce(len(pattern), limits.LAYERS, "layers", "config.json")
    if not all(isinstance(kind, str) and kind in _MIXERS for kind in pattern):
        raise invalid_setting(key, pattern, "made of Mamba, attention, MLP and MoE layers")
    return [_MIXERS[kind] for kind in pattern]


def _add_mamba(architecture: Architecture, layer: str) -> None:
    mixer = f"{layer}.mixer"
    hidden = architecture.size("hidden")
    heads = architecture.number("mamba_num_heads")
    inner = heads * architecture.number("mamba_head_dim")
    bias = architecture.flag("use_bias", False)
    convolved = inner + 2 * architecture.number("n_groups", 8) * architecture.number("ssm_state_size", 128)
    architecture.add_matrix(layer, f"{mixer}.in_proj", "mamba", Size(inner + convolved + heads), hidden, bias)
    architecture.add_matrix(layer, f"{mixer}.out_proj", "mamba", hidden, Size(inner), bias)
    taps = Size(architecture.number("conv_kernel", 4))
    architecture.add_tensor(layer, f"{mixer}.conv1d.weight", "other", Size(convolved), Size(1), taps)
    if architecture.flag("use_conv_bias", True):
        architecture.add_tensor(layer, f"{mixer}.conv1d.bias", "other", Size(convolved))
    for name, length in (("A_log", heads), ("D", heads), ("dt_bias", heads), ("norm.weight", inner)):
        architecture.add_tensor(layer, f"{mixer}.{name}", "other", Size(length))


def _add_projections(architecture: Architecture, layer: str, names: tuple[str, str], kind: Kind, inner: Size) -> None:
    hidden = architecture.size("hidden")
    bias = architecture.flag("mlp_bias", False)
    architecture.add_matrix(layer, f"{layer}.mixer.{names[0]}", kind, inner, hidden, bias)
    architecture.add_matrix(layer, f"{layer}.mixer.{names[1]}", kind, hidden, inner, bias)


def _add_moe(architecture: Architecture, layer: str) -> None:
    mixer = f"{layer}.mixer"
    experts = architecture.number("n_routed_experts")
    width = architecture.size("hidden")
    architecture.number("num_experts_per_tok", 1, most=experts)
    architecture.number("topk_group", 1, most=architecture.number("n_group", 1, most=experts))
    architecture.require_positive("routed_scaling_factor")
    architecture.add_matrix(layer, f"{mixer}.gate", "router", Size(experts), width)
    architecture.add_tensor(layer, f"{mixer}.gate.e_score_correction_bias", "other", Size(experts))
    if latent := architecture.number("moe_latent_size", 0, least=0):
        width = Size(latent)
        _add_projections(architecture, layer, ("fc1_latent_proj", "fc2_latent_proj"), "latent", width)
    architecture.add_experts(layer, f"{mixer}.experts", width)
    if (shared := architecture.number("n_shared_experts", 1, least=0)) > 1:
        raise invalid_setting("n_shared_experts", shared, "0 or 1, as vLLM and transformers disagree on more")
    if shared:
        names = ("shared_experts.up_proj", "shared_experts.down_proj")
        _add_projections(architecture, layer, names, "shared experts", architecture.size("shared"))


def _own_settings(config: Document, kinds: list[str], mtp: bool = False) -> list[Document]:
    """For each layer. Elastic models list an intermediate size for each MLP layer, or one for all."""
    settings = _blocks(config, mtp) or [{} for _ in kinds]
    if isinstance(sizes := config.get("intermediate_size"), list):
        mlps = [own for own, kind in zip(settings, kinds, strict=True) if kind == "mlp"]
        if len(sizes) != 1 and len(sizes) < len(mlps):
            raise invalid_setting(
                "intermediate_size", sizes, f"one size, or one for each of the {len(mlps)} MLP layers"
            )
        for index, own in enumerate(mlps):
            own.setdefault("intermediate_size", sizes[index % len(sizes)])
    return settings


def _add_layer(architecture: Architecture, layer: str, mixer: str, own_settings: Document) -> None:
    if own_settings:
        architecture.layer_settings[layer] = {key: value for key, value in own_settings.items() if key != "hidden_size"}
        architecture = architecture.for_layer(layer)
        _check_settings(architecture)
    architecture.add_sublayer(layer, f"{layer}.mixer", mixer, norm=f"{layer}.norm")
    if mixer == "mamba":
        _add_mamba(architecture, layer)
    elif mixer == "attention":
        architecture.add_attention(layer, f"{layer}.mixer", architecture.flag("attention_bias", False))
    elif mixer == "mlp":
        _add_projections(architecture, layer, ("up_proj", "down_proj"), "mlp", architecture.size("mlp"))
    else:
        _add_moe(architecture, layer)


def _add_mtp_step(architecture: Architecture, step: int) -> None:
    hidden = architecture.size("hidden")
    kinds = _mixers(architecture.config, mtp=True)
    layers = [f"mtp.layers.{step * len(kinds) + index}" for index in range(len(kinds))]
    limits.enforce((step + 1) * len(kinds), limits.LAYERS, "MTP layers", "config.json")
    for layer, mixer, own in zip(layers, kinds, _own_settings(architecture.config, kinds, mtp=True), strict=True):
        _add_layer(architecture, layer, mixer, own)
    architecture.add_matrix(layers[0], f"{layers[0]}.eh_proj", "mtp", hidden, Size(2 * hidden.length, "hidden twice"))
    for layer, norm in ((layers[0], "enorm"), (layers[0], "hnorm"), (layers[-1], "final_layernorm")):
        architecture.add_tensor(layer, f"{layer}.{norm}.weight", "norm", hidden)


def _check_settings(architecture: Architecture) -> None:
    settings = _shared_settings(architecture.config)
    for key in ("mlp_hidden_act", "mamba_hidden_act"):
        if settings[key] not in _ACTIVATIONS:
            raise invalid_setting(key, settings[key], f"an activation, such as {' or '.join(_ACTIVATIONS[:2])}")
    if settings["sliding_window"] is not None:
        architecture.require_positive("sliding_window")


def _add_tensors(architecture: Architecture) -> None:
    _check_settings(architecture)
    kinds = _mixers(architecture.config)
    if architecture.number("num_hidden_layers", len(kinds)) != len(kinds):
        wanted = f"{len(kinds)}, the length of the layer pattern"
        raise invalid_setting("num_hidden_layers", architecture.config["num_hidden_layers"], wanted)
    pattern = architecture.config.get("hybrid_override_pattern")
    if pattern and _mixers({"hybrid_override_pattern": pattern}) != kinds:
        raise invalid_setting("hybrid_override_pattern", pattern, "the same layers as the config lists elsewhere")
    for index, (mixer, own) in enumerate(zip(kinds, _own_settings(architecture.config, kinds), strict=True)):
        _add_layer(architecture, f"backbone.layers.{index}", mixer, own)
    for step in range(architecture.number(_MTP_COUNT, 0, least=0, most=limits.LAYERS)):
        _add_mtp_step(architecture, step)
    architecture.add_embeddings("backbone.embeddings.weight", "backbone.norm_f.weight")


def _respell(name: str) -> str:
    if name.startswith("model."):
        name = "backbone." + name.removeprefix("model.")
    return _EMBEDDINGS.sub("backbone.embeddings.", name)


def _norm_before(slot: Slot) -> str | None:
    if slot.kind == "lm_head":
        return "backbone.norm_f.weight"
    if slot.kind in ("embedding", "tower"):
        return None
    if slot.role == "out_proj":
        return f"{slot.layer}.mixer.norm.weight"
    return f"{slot.layer}.norm.weight" if slot.sizes[1].axis == "hidden" else None


def _shared_settings(config: Document) -> Document:
    defaults = {"layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"}
    defaults |= {"num_experts_per_tok": 2, "routed_scaling_factor": 1.0, "norm_topk_prob": True}
    defaults |= {"n_group": 1, "topk_group": 1, "n_groups": 8, "mamba_ssm_cache_dtype": "float32"}
    defaults |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "sliding_window"))
    return {key: config.get(key, default) for key, default in defaults.items()}


def _settings(config: Document) -> Document:
    settings = _shared_settings(config)
    for index, block in enumerate(_blocks(config)):
        settings |= {f"block_configs.{index}.{key}": value for key, value in _shared_settings(config | block).items()}
    return settings


FAMILY = Family(
    name="nemotron_h",
    title="Nemotron-H",
    model_class="NemotronHForCausalLM",
    prefix="backbone",
    add_tensors=_add_tensors,
    size_keys=_SIZE_KEYS,
    expert_count_key="n_routed_experts",
    pads_hidden=True,
    epsilon_keys=("layer_norm_epsilon", "norm_eps"),
    settings=_settings,
    norm_before=_norm_before,
    activation="relu2",
    variants={"nemotron_h_puzzle": "NemotronHPuzzleForCausalLM"},
    layer_config_keys=("block_configs", "mtp_block_configs"),
    wrapper=WrapperLayout(
        prefix="language_model.",
        projectors=("mlp1.3", "multi_modal_projector.linear_2", "sound_projection.linear2", "embed_audio.linear_2"),
        towers={"vision_config": "vision_model."},
    ),
    respell=_respell,
    float32_kinds=("router", "other"),
    mtp=MtpLayout(_MTP_COUNT, layers_in_a_step=lambda config: len(_mixers(config, mtp=True))),
    modules="ckptfix.models.modules.nemotron_h",
)
