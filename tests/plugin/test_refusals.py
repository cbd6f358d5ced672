"""Configs, tensor names and vLLM releases that the plugin turns away, each by name."""

from types import SimpleNamespace

import pytest

from ckptfix.plugin.description import layer_name, read_description
from ckptfix.plugin.inventory import Inventory
from ckptfix.plugin.refusal import CannotServe
from ckptfix.plugin.releases import NEWEST, check_release, explaining_mismatch

NVFP4 = {"format": "nvfp4", "group_size": 16, "input_scale": False}
LAYER = "model.layers.0"
EXPERTS = f"{LAYER}.mlp.experts"
CONFIG = {
    "quant_method": "ckptfix",
    "layout_version": 1,
    "layout": "nvfp4",
    "gate_up": "interleaved",
    "activation_dtype": "bfloat16",
    "tp": 1,
    "kv_cache": None,
    "swiglu": {"alpha": 1.702, "beta": 1.0, "limit": 7.0},
    "modules": {EXPERTS: NVFP4},
}
GPT_OSS = SimpleNamespace(model_type="gpt_oss", num_hidden_layers=1)
NAMES = [
    *("lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"),
    *(f"{LAYER}.{name}" for name in ("input_layernorm.weight", "post_attention_layernorm.weight", "self_attn.sinks")),
    *(f"{LAYER}.mlp.router.{key}" for key in ("weight", "bias")),
    *(f"{LAYER}.self_attn.{part}_proj.{key}" for part in "qkvo" for key in ("weight", "bias")),
    *(
        f"{EXPERTS}.{part}_{key}"
        for part in ("w13", "w2")
        for key in ("weight", "weight_scale", "weight_scale_2", "bias")
    ),
]


def load(names, model=GPT_OSS, **changes):
    description = read_description(CONFIG | changes)
    description.formats_by_layer()
    inventory = Inventory(description, model)
    for name in names:
        inventory.note(name)
    inventory.finish()
    return inventory


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layout_version": 2}, "layout_version is 2"),
        ({"layout": "trtllm"}, "layout is 'trtllm'"),
        ({"layout": "cutlass"}, "gate_up is 'interleaved'"),
        ({"activation_dtype": "float16"}, "activation_dtype is 'float16'"),
        ({"swiglu": {"alpha": 1.702, "beta": 0, "limit": 7}}, "swiglu.beta is 0"),
        ({"swiglu": {"alpha": 1.702}}, "incomplete.*beta"),
        ({"swiglu": None}, "swiglu must be given"),
        ({"modules": {}}, "modules is empty"),
        ({"modules": {EXPERTS: NVFP4 | {"group_size": 32}}}, "group_size is 32"),
        ({"modules": {EXPERTS: {"format": "fp8"}}}, "format is 'fp8'"),
        ({"modules": {f"{LAYER}.self_attn.o_proj": NVFP4}}, f"holds {EXPERTS}.w13_weight"),
        ({"modules": {EXPERTS: NVFP4, f"{LAYER}.self_attn.q_proj": NVFP4}}, "must be quantized alike"),
        ({"modules": {EXPERTS: NVFP4, f"{LAYER}.mlp.router": NVFP4}}, f"cannot quantize here: {LAYER}.mlp.router"),
        ({"kv_cache": "fp8"}, f"lacks {LAYER}.self_attn.k_proj.k_scale"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(changes, message):
    with pytest.raises(CannotServe, match=message):
        load(NAMES, **changes)


@pytest.mark.parametrize(
    ("changes", "message"), [({"model_type": "llama"}, "llama"), ({"tie_word_embeddings": True}, "tie")]
)
def test_another_model_is_refused(changes, message):
    with pytest.raises(CannotServe, match=message):
        load(NAMES, SimpleNamespace(**vars(GPT_OSS) | changes))


@pytest.mark.parametrize("name", NAMES)
def test_any_missing_tensor_is_named(name):
    with pytest.raises(CannotServe, match=f"lacks {name}. "):
        load(other for other in NAMES if other != name)


@pytest.mark.parametrize("name", [f"{EXPERTS}.w13_alpha", f"{LAYER}.self_attn.o_proj.weight_scale", "model.layers.1.x"])
def test_an_unused_tensor_is_named(name):
    with pytest.raises(CannotServe, match=f"holds {name}, "):
        load([*NAMES, name])
    load(NAMES).note(name)  # Once the model is loaded, a draft model's names pass.


def test_nemotron_needs_each_expert_unless_vllm_filters_them():
    block = "backbone.layers.0.mixer.experts"
    description = read_description(CONFIG | {"layout": "cutlass", "swiglu": None, "modules": {block: NVFP4}})
    model = SimpleNamespace(
        model_type="nemotron_h", hybrid_override_pattern="E", n_shared_experts=0, n_routed_experts=2
    )
    name = f"{block}.1.down_proj.weight"
    assert name in Inventory(description, model).required
    assert name in Inventory(description, model, skips_remote_experts=True).optional


@pytest.mark.parametrize(
    ("stored", "in_vllm"),
    [
        ("model.layers.3.self_attn.k_proj", "model.layers.3.attn.qkv_proj"),
        ("backbone.layers.2.mixer.v_proj", "model.layers.2.mixer.qkv_proj"),
        ("backbone.layers.1.mixer.experts", "model.layers.1.mixer.experts"),
    ],
)
def test_modules_are_found_under_vllms_names(stored, in_vllm):
    assert layer_name(stored) == layer_name(in_vllm) == in_vllm


def test_releases():
    assert check_release("0.25.1") is check_release("0.35.0rc1+cu130") is None
    for unknown in (f"0.{NEWEST[1] + 1}.0", "1.0.0", "0.1.dev1+g1234", "dev"):
        assert f"0.25 to 0.{NEWEST[1]}, and this is {unknown}" in check_release(unknown)
    with pytest.raises(CannotServe, match=r"this is 0\.24\.0.*--no-plugin"):
        check_release("0.24.0")


def test_a_changed_interface_is_explained():
    with pytest.raises(CannotServe, match=r"does not fit vLLM .*ImportError: moved"), explaining_mismatch():
        raise ImportError("moved")
