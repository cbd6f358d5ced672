"""Nemotron inside transformers' own Omni model, beside its vision and sound towers."""

import pytest
import torch

import ckptfix
from tests import layouts
from tests.producers.answers import TOKENS
from tests.support import (
    alarms,
    codes,
    config_of,
    decoded,
    editing_tensors,
    formats_of,
    median_cosine,
    named,
    same_bytes,
    tensors_of,
    transformers_logits,
)
from tests.validators.checking import assert_found

PROJECTORS = ("mlp1.3.weight", "sound_projection.linear2.weight")
BLOCK = "vision_model.radio_model.model.blocks.2"


@pytest.fixture
def wrap(exported, tmp_path):
    return lambda recipe, **options: layouts.wrapped(exported("nemotron", recipe), tmp_path / recipe, **options)


def towers_of(folder):
    return {name: tensor for name, tensor in tensors_of(folder).items() if not name.startswith("language_model.")}


@pytest.mark.parametrize("key", ["llm_config", "text_config"])
def test_it_is_read_as_its_language_model(key, wrap, exported):
    folder, plain = wrap("nvfp4", key=key), exported("nemotron", "nvfp4")
    assert alarms(ckptfix.verify(folder, reference=wrap("bf16"), forward=True, gpu="h100")) == set()
    report = ckptfix.inspect(folder)
    assert (report.family, report.wrapper) == ("nemotron_h", "NemotronH_Omni_Reasoning_V3")
    ours = decoded(folder)
    assert all(torch.equal(ours[name], values) for name, values in decoded(plain).items())


@pytest.mark.parametrize(("recipe", "target"), [("nvfp4", "auto"), ("nvfp4", "bf16"), ("fp8-channel", "fp8")])
def test_the_towers_are_carried_over(recipe, target, wrap, out):
    source = wrap(recipe)
    assert ckptfix.convert(source, out, to=target, reference=wrap("bf16")).ok
    before, after = towers_of(source), towers_of(out)
    assert before.keys() == after.keys() and all(same_bytes(before[name], after[name]) for name in before)
    assert config_of(out)["vision_config"] == config_of(source)["vision_config"]
    assert bool(formats_of(out)) == (target != "bf16")


def test_padding_reaches_only_the_outputs_of_the_projectors(wrap, out):
    source = wrap("nvfp4")
    assert ckptfix.convert(source, out, pad_hidden=384, pad_intermediate=192, reference=wrap("bf16")).ok
    text = config_of(out)["llm_config"]
    assert (text["hidden_size"], text["moe_intermediate_size"]) == (384, 192)
    before, after = towers_of(source), towers_of(out)
    assert [name for name in sorted(before) if not same_bytes(before[name], after[name])] == list(PROJECTORS)
    for name in PROJECTORS:
        assert torch.equal(after[name][:256], before[name]) and not after[name][256:].any()
    assert codes(ckptfix.verify(out, reference=source)) == set()


@pytest.mark.parametrize("padding", [{}, {"pad_hidden": 384}])
def test_transformers_loads_the_bf16_output_whole(padding, wrap, exported, tmp_path, out):
    from transformers import NemotronH_Omni_Reasoning_V3

    assert ckptfix.convert(wrap("nvfp4", key="text_config"), out, to="bf16", **padding).ok
    model, loading = NemotronH_Omni_Reasoning_V3.from_pretrained(out, dtype=torch.float32, output_loading_info=True)
    assert not any(loading[kind] for kind in ("missing_keys", "unexpected_keys", "mismatched_keys")), loading
    assert ckptfix.convert(exported("nemotron", "nvfp4"), tmp_path / "plain", to="bf16").ok
    with torch.no_grad():
        logits = model(input_ids=TOKENS, use_cache=False).logits
    assert median_cosine(logits, transformers_logits(tmp_path / "plain", TOKENS)) > 0.9999


@pytest.mark.parametrize(
    ("name", "damage", "code"),
    [
        (f"{BLOCK}.mlp.fc1.weight", lambda values: values / 0, "value-not-finite"),
        ("sound_projection.norm.weight", lambda values: values * torch.nan, "value-not-finite"),
        (f"{BLOCK}.attn.proj.weight", lambda values: values[:-8], "tensor-shape"),
        ("mlp1.3.weight", lambda values: values[:-8], "tensor-shape"),
        (f"{BLOCK}.norm1.weight", None, "tensor-missing"),
        ("language_model.backbone.layers.1.mixer.experts.2.up_proj.weight_scale", None, "tensor-missing"),
    ],
)
def test_damage_is_named_as_stored(name, damage, code, wrap):
    folder = wrap("nvfp4")
    with editing_tensors(folder) as tensors:
        values = tensors.pop(name)
        tensors |= {name: damage(values)} if damage else {}
    assert_found(folder, code, name)


def test_a_tower_is_compared_with_the_references(wrap):
    folder, name = wrap("nvfp4"), f"{BLOCK}.mlp.fc2.weight"
    with editing_tensors(folder) as tensors:
        tensors[name] = tensors[name.replace(".2.", ".1.")]
    report = ckptfix.verify(folder, reference=wrap("bf16"))
    assert name in {where for code in codes(report) for where in named(report, code)}


def test_a_lost_tower_is_an_error(wrap):
    folder = wrap("nvfp4")
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name.startswith("vision_model.")]:
            del tensors[name]
    assert_found(folder, "tensor-missing", "vision_model.*")
