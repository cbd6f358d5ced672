"""gpt-oss: attention with sinks, then gated experts with a bias on both projections."""

import re
from collections.abc import Mapping
from math import isclose, log

from ckptfix.models.architecture import Architecture, Family, NativeLayout, Size, Slot
from ckptfix.storage import limits
from ckptfix.storage.arrays import Array, stack
from ckptfix.storage.documents import Document, section, whole_number

SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0
_END_OF_TURN_TOKEN = 200002
_TOOL_CALL_TOKEN = 200012
_WRAPPED_ROUTER = re.compile(r"(?<=\.mlp\.router\.)(?:linear|router)\.")
_DOTTED = re.compile(r"(\.experts\.(?:gate_up|down)_proj)\.(\w+)$")


def _check_settings(architecture: Architecture) -> None:
    settings = _settings(architecture.config)
    for key in ("swiglu_limit", "swiglu_alpha", "rope_theta", "sliding_window"):
        architecture.require_positive(key, settings)


def _add_tensors(architecture: Architecture) -> None:
    hidden = architecture.size("hidden")
    experts = architecture.number("num_local_experts")
    architecture.number("num_experts_per_tok", architecture.number("experts_per_token", min(4, experts)), most=experts)
    for index in range(architecture.number("num_hidden_layers", most=limits.LAYERS)):
        layer = f"model.layers.{index}"
        attention = f"{layer}.self_attn"
        mlp = f"{layer}.mlp"
        architecture.add_sublayer(layer, attention, "attention", norm=f"{layer}.input_layernorm")
        architecture.add_attention(layer, attention, bias=architecture.flag("attention_bias", True))
        architecture.add_tensor(layer, f"{attention}.sinks", "other", Size(architecture.number("num_attention_heads")))
        architecture.add_sublayer(layer, mlp, "moe", norm=f"{layer}.post_attention_layernorm")
        architecture.add_matrix(layer, f"{mlp}.router", "router", Size(experts), hidden, bias=True)
        architecture.add_experts(layer, f"{mlp}.experts", hidden)
    _check_settings(architecture)
    architecture.add_embeddings("model.embed_tokens.weight", "model.norm.weight")


def _respell(name: str) -> str:
    name = _WRAPPED_ROUTER.sub("", name)
    return _DOTTED.sub(lambda match: match[1] if match[2] == "weight" else f"{match[1]}_{match[2]}", name)


def _norm_before(slot: Slot) -> str | None:
    if slot.kind == "lm_head":
        return "model.norm.weight"
    if slot.kind == "embedding" or slot.role in ("o_proj", "down_proj"):
        return None
    return f"{slot.layer}.{'input' if slot.kind == 'attention' else 'post_attention'}_layernorm.weight"


def _settings(config: Document) -> Document:
    rope = dict(section(config, "rope_scaling") or section(config, "rope_parameters"))  # As transformers prefers.
    rope.setdefault("rope_type", rope.pop("type", "default"))
    defaults = {"rms_norm_eps": 1e-5, "swiglu_limit": SWIGLU_LIMIT, "swiglu_alpha": SWIGLU_ALPHA}
    defaults |= {"sliding_window": 128, "num_experts_per_tok": config.get("experts_per_token", 4)}
    alternating = ["sliding_attention", "full_attention"] * (limits.LAYERS // 2)
    layer_types = config.get("layer_types") or alternating[: int(config["num_hidden_layers"])]
    rope_defaults: Document = {"rope_type": None, "factor": None, "original_max_position_embeddings": None}
    rope_defaults |= {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None}
    return {
        **{key: config.get(key, default) for key, default in defaults.items()},
        **{key: rope.get(key, default) for key, default in rope_defaults.items()},
        "rope_theta": rope.get("rope_theta", config.get("rope_theta", 150000)),
        "layer_types": layer_types,
    }


def has_usual_attention_factor(settings: Document) -> bool:
    """Whether YaRN's attention factor is left out, or is the one that its scaling factor implies."""
    stated, factor = settings["attention_factor"], settings["factor"]
    if stated is None or not isinstance(factor, int | float):
        return True
    return isinstance(stated, int | float) and isclose(stated, 0.1 * log(max(factor, 1)) + 1, rel_tol=1e-3)


# OpenAI's `original/` folder. The names in a block are under `block.N.`, and q, k and v are one matrix.
_ORIGINAL_NAMES = {
    "embedding.weight": "model.embed_tokens.weight",
    "unembedding.weight": "lm_head.weight",
    "norm.scale": "model.norm.weight",
}
_ORIGINAL_BLOCK_NAMES = {
    "attn.norm.scale": "input_layernorm.weight",
    "attn.sinks": "self_attn.sinks",
    "mlp.norm.scale": "post_attention_layernorm.weight",
    **{f"attn.out.{part}": f"self_attn.o_proj.{part}" for part in ("weight", "bias")},
    **{f"mlp.gate.{part}": f"mlp.router.{part}" for part in ("weight", "bias")},
    **{
        f"mlp.{original}_{part}": f"mlp.experts.{projection}{suffix}"
        for original, projection in (("mlp1", "gate_up_proj"), ("mlp2", "down_proj"))
        for part, suffix in {
            "weight": "",
            "weight.blocks": "_blocks",
            "weight.scales": "_scales",
            "bias": "_bias",
        }.items()
    },
}
_ORIGINAL_BLOCK = re.compile(r"block\.(\d+)\.(.+)")
_ORIGINAL_ROPE = {
    "rope_scaling_factor": ("factor", 32.0),
    "rope_ntk_beta": ("beta_fast", 32.0),
    "rope_ntk_alpha": ("beta_slow", 1.0),
    "initial_context_length": ("original_max_position_embeddings", 4096),
}


def _is_original(config: Document) -> bool:
    return "model_type" not in config and {"num_experts", "experts_per_token"} <= config.keys()


def _config_from_original(original: Document) -> Document:
    rope = {key: original.get(old, default) for old, (key, default) in _ORIGINAL_ROPE.items()}
    config = {key: value for key, value in original.items() if key not in (*_ORIGINAL_ROPE, "num_experts")}
    config = {"swiglu_limit": SWIGLU_LIMIT, "sliding_window": 128, "rope_theta": 150000.0, **config}
    config |= {"model_type": FAMILY.name, "architectures": [FAMILY.model_class], "tie_word_embeddings": False}
    config |= {"num_local_experts": original["num_experts"], "num_experts_per_tok": original["experts_per_token"]}
    config |= {"attention_bias": True, "rms_norm_eps": 1e-5}
    config["rope_scaling"] = {"rope_type": "yarn", "truncate": False, **rope}
    checked = Architecture(FAMILY, config)
    checked.require_positive("factor", rope)
    checked.require_positive("original_max_position_embeddings", rope)
    config["max_position_embeddings"] = int(rope["factor"] * rope["original_max_position_embeddings"])
    checked.number("num_hidden_layers", most=limits.LAYERS)
    config["layer_types"] = _settings(config)["layer_types"]
    if checked.number("vocab_size") > _TOOL_CALL_TOKEN:
        config["eos_token_id"] = [_END_OF_TURN_TOKEN, _TOOL_CALL_TOKEN]
    return config


def _split_qkv(layer: str, part: str, fused: Array, config: Document) -> dict[str, Array]:
    keys = (whole_number(config.get("num_key_value_heads")) or 0) * (whole_number(config.get("head_dim")) or 0)
    queries = fused.shape[0] - 2 * keys if fused.shape else 0
    if queries <= 0 or keys <= 0:  # Left whole, it is reported as q_proj with the wrong shape.
        return {f"{layer}.self_attn.q_proj.{part}": fused}
    rows = {"q": slice(queries), "k": slice(queries, queries + keys), "v": slice(queries + keys, None)}
    return {f"{layer}.self_attn.{letter}_proj.{part}": fused[cut] for letter, cut in rows.items()}


def _tensors_from_original(original: Mapping[str, Array], config: Document) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for name, array in original.items():
        block = _ORIGINAL_BLOCK.fullmatch(name)
        layer, inner = (f"model.layers.{block[1]}", block[2]) if block else ("", "")
        if inner in ("attn.qkv.weight", "attn.qkv.bias"):
            tensors |= _split_qkv(layer, inner.removeprefix("attn.qkv."), array, config)
        elif inner in _ORIGINAL_BLOCK_NAMES:
            if inner.endswith("_weight") and len(array.shape) == 3 and array.nbytes:  # Dense experts are [E, out, in].
                array = stack([array[expert].T for expert in range(array.shape[0])])
            tensors[f"{layer}.{_ORIGINAL_BLOCK_NAMES[inner]}"] = array
        else:
            tensors[_ORIGINAL_NAMES.get(name, name)] = array
    return tensors


FAMILY: Family = Family(
    name="gpt_oss",
    title="gpt-oss",
    model_class="GptOssForCausalLM",
    prefix="model",
    add_tensors=_add_tensors,
    size_keys={"hidden": "hidden_size", "intermediate": "intermediate_size"},
    expert_count_key="num_local_experts",
    pads_hidden=True,
    epsilon_keys=("rms_norm_eps",),
    settings=_settings,
    norm_before=_norm_before,
    activation="clamped swiglu",
    native=NativeLayout(_is_original, _config_from_original, _tensors_from_original, folder="original"),
    has_expert_biases=True,
    stacks_experts=True,
    respell=_respell,
    overflows_float16=True,
    implied_stop_tokens={_END_OF_TURN_TOKEN: _TOOL_CALL_TOKEN},  # The first release left the second out.
    modules="ckptfix.models.modules.gpt_oss",
)
