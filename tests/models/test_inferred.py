"""Models of no known family: what their tensors show is checked, and the rest is said not to be."""

import pytest
import torch

import ckptfix
from tests.support import (
    alarms,
    assert_same_model,
    codes,
    editing_json,
    editing_tensors,
    fixture,
    formats_of,
    named,
    same_bytes,
    tensors_of,
)
from tests.validators.checking import assert_found, assert_refused, assert_repaired

LAYER = "model.layers.1"
EXPERT = f"{LAYER}.mlp.experts.2"


@pytest.fixture
def qwen(exported, copy):
    return copy(exported("qwen3-moe", "nvfp4"))


def disguise(folder):
    with editing_json(folder / "config.json") as config:
        config |= {"model_type": "unheard_of", "architectures": ["UnheardOfForCausalLM"]}


def remove(folder, prefix):
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if name.startswith(prefix)]:
            del tensors[name]


def test_it_is_inspected_and_the_engine_is_not_judged(qwen, exported):
    summary = ckptfix.inspect(qwen)
    assert (summary.family, summary.inferred, summary.layers, summary.experts) == ("qwen3_moe", True, 3, 4)
    assert formats_of(qwen) == {"nvfp4 g16 W4A4"}
    report = ckptfix.verify(qwen, reference=exported("qwen3-moe"), tp=8)
    assert report.ok and report.serve == [] and report.comparison.min_cosine > 0.99
    assert any("engine" in text for text in report.not_checked) and report.forward.first_wrong is None


@pytest.mark.parametrize(
    ("lost", "name"),
    [
        (f"{LAYER}.self_attn.k_norm.", f"{LAYER}.self_attn.k_norm.weight"),
        (f"{LAYER}.self_attn.o_proj.", f"{LAYER}.self_attn.o_proj.weight"),
        (f"{LAYER}.self_attn.v_proj.weight_scale_2", f"{LAYER}.self_attn.v_proj.weight_scale_2"),
        (f"{EXPERT}.", f"{EXPERT}.up_proj.weight"),
        (f"{LAYER}.mlp.experts.3.", f"{LAYER}.mlp.experts.3.down_proj.weight"),
        (f"{EXPERT}.gate_proj.", f"{EXPERT}.gate_proj.weight"),
        ("model.layers.2.", "model.layers.2.input_layernorm.weight"),
        ("lm_head.", "lm_head.weight"),
        ("model.embed_tokens.", "model.embed_tokens.weight"),
    ],
)
@pytest.mark.parametrize("is_known", [True, False])
def test_the_config_or_else_the_other_layers_show_what_is_missing(lost, name, is_known, qwen, out):
    if not is_known:
        disguise(qwen)
    remove(qwen, lost)
    assert_found(qwen, "tensor-missing", name)
    assert_refused(qwen, out, "tensor-missing")


def test_the_reference_shows_what_every_layer_lacks(qwen, exported):
    disguise(qwen)
    for index in range(3):
        remove(qwen, f"model.layers.{index}.self_attn.q_norm.")
    assert ckptfix.verify(qwen).ok
    assert_found(qwen, "tensor-missing", f"{LAYER}.self_attn.q_norm.weight", reference=exported("qwen3-moe"))


def swapped_nibbles(codes):
    return codes >> 4 | codes << 4


@pytest.mark.parametrize(
    ("part", "damage", "code"),
    [
        ("weight_scale", lambda scales: (scales.view(torch.uint8) | 0x7F).view(scales.dtype), "scale-not-finite"),
        ("weight_scale", lambda scales: scales[:, :3], "tensor-shape"),
        ("weight_scale_2", lambda scale: 1 / scale, "scale-inverted"),
        ("weight_scale_2", lambda scale: 2 * scale, "scale-factor"),
        ("input_scale", lambda scale: 0 * scale, "scale-degenerate"),
        ("weight", swapped_nibbles, "nibbles-swapped"),
    ],
)
def test_a_planted_fault_is_named(part, damage, code, qwen, exported):
    with editing_tensors(qwen) as tensors:
        tensors[f"{EXPERT}.down_proj.{part}"] = damage(tensors[f"{EXPERT}.down_proj.{part}"])
    report = ckptfix.verify(qwen, reference=exported("qwen3-moe"))
    assert code in codes(report)
    assert all(name.startswith(f"{EXPERT}.down_proj") for name in named(report, code))


def test_a_repair_keeps_the_layout_and_every_other_tensor(qwen, exported, out):
    healthy, gate = exported("qwen3-moe", "nvfp4"), f"{EXPERT}.gate_proj"
    with editing_tensors(qwen) as tensors:
        tensors[f"{gate}.weight_scale_2"] *= 2
        tensors[f"{gate}.weight_scale"] = (tensors[f"{gate}.weight_scale"].float() / 2).to(torch.float8_e4m3fn)
        tensors[f"{gate}.weight_quantizer._amax"] = torch.ones(())
    with editing_json(qwen / "hf_quant_config.json") as config:
        config["quantization"]["exclude_modules"].append(f"{LAYER}.self_attn*")
    assert {"scale-not-shared", "exclude-list-wrong"} <= alarms(ckptfix.verify(qwen))
    report = assert_repaired(qwen, healthy, out)
    assert (report.target, report.fidelity, report.changed) == ("same", "exact", True)
    before, after = tensors_of(healthy), tensors_of(out)
    assert before.keys() == after.keys()
    assert all(same_bytes(before[name], after[name]) for name in before if not name.startswith(EXPERT))


def test_a_diagnosed_misreading_is_undone_in_place(qwen, exported, out):
    with editing_tensors(qwen) as tensors:
        tensors |= {name: swapped_nibbles(words) for name, words in tensors.items() if words.dtype == torch.uint8}
    (fault,) = (
        item for item in ckptfix.verify(qwen, reference=exported("qwen3-moe")).findings if item.severity == "error"
    )
    assert ckptfix.convert(qwen, out, undo=fault.command[-1], reference=exported("qwen3-moe")).target == "same"
    assert_same_model(out, exported("qwen3-moe", "nvfp4"))


def test_a_wrong_label_is_written_anew(copy, out):
    healthy = fixture("llama-llmcompressor015-fp8-dynamic")
    folder = copy(healthy)
    with editing_json(folder / "config.json") as config:
        config["quantization_config"]["ignore"].append("model.layers.0.mlp.down_proj")
    assert not ckptfix.verify(folder).ok
    assert assert_repaired(folder, healthy, out).changed and formats_of(out) == formats_of(healthy)


def test_a_setting_that_differs_from_the_reference_is_named(qwen, exported):
    with editing_json(qwen / "config.json") as config:
        config["rope_parameters"]["rope_theta"] *= 10
    assert_found(qwen, "setting-differs", "rope_theta", reference=exported("qwen3-moe"))


def test_a_layer_count_that_the_tensors_exceed(qwen):
    with editing_json(qwen / "config.json") as config:
        config["num_hidden_layers"] = 2
    assert_found(qwen, "count-mismatch", "num_hidden_layers")
