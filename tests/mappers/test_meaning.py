"""A conversion keeps what its producer declared, or refuses by name."""

import json

import pytest
import torch

import ckptfix
from tests.support import (
    DATA,
    EXAMPLE,
    GPTQ,
    NEMOTRON,
    assert_same_model,
    codes,
    config_of,
    editing_json,
    editing_tensors,
    fixture,
    formats_of,
    named,
    shared,
    tensors_of,
)
from tests.validators.checking import assert_refused, assert_repaired

ATTENTION = "model.layers.0.self_attn"
FP8 = fixture("llama-llmcompressor015-fp8-dynamic")


def relabel_as_weight_only(folder):
    with editing_json(folder / "config.json") as config:
        config["quantization_config"]["quant_algo"] = "W4A16_NVFP4"
        for group in config["quantization_config"]["config_groups"].values():
            group["input_activations"] = None
    with editing_json(folder / "hf_quant_config.json") as config:
        config["quantization"]["quant_algo"] = "W4A16_NVFP4"
    with editing_tensors(folder) as tensors:
        tensors |= {name: torch.ones_like(scale) for name, scale in tensors.items() if name.endswith("input_scale")}


@pytest.mark.parametrize("family", ["nemotron", "gpt-oss", "qwen3-moe"])
def test_a_weight_only_label_outweighs_input_scales_left_in(family, exported, copy, out):
    folder = copy(exported(family, "nvfp4"))
    relabel_as_weight_only(folder)
    assert formats_of(folder) == {"nvfp4 g16"}
    assert_repaired(folder, folder, out, gpu="b200")
    assert formats_of(out) == {"nvfp4 g16"}
    assert not [name for name in tensors_of(out) if name.endswith("input_scale")]


@pytest.mark.parametrize("target", ["auto", "modelopt", "nvfp4", "marlin", "cutlass", "same"])
def test_w4a8_never_becomes_w4a4(target, exported, out):
    source = exported("nemotron", "w4a8")
    assert formats_of(source) == {"nvfp4 g32 W4A8"}
    report = ckptfix.convert(source, out, to=target, vllm="none" if target == "same" else None, gpu="b200")
    assert report.ok, report.findings
    assert not any("W4A4" in text for text in formats_of(out))
    assert report.changed == (formats_of(out) != formats_of(source))
    assert_same_model(out, source)


def assert_unsupported(folder, out, words):
    """One finding names it, in every command, and none says that the files are damaged."""
    reports = (ckptfix.verify(folder), ckptfix.inspect(folder), ckptfix.convert(folder, out, allow_lossy=True))
    for report in reports:
        (refusal,) = (item for item in report.findings if item.severity != "info")
        assert refusal.code == "format-unsupported" and words in refusal.message
    assert not out.exists()


@pytest.mark.parametrize(("name", "words"), [("svdquant", "SVDQuant"), ("affine-kv", "affine KV")])
def test_real_exports_that_are_not_read(name, words, out):
    assert_unsupported(shared(f"exports/nemotron-dense-{name}"), out, words)


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        (GPTQ, {"rotation_config": {"hadamard_type": "hadamard", "block_size": 32}}, "rotated (rotation_config)"),
        (GPTQ, {"spinquant_config": {"r1": True}}, "rotated (spinquant_config)"),
        (FP8, {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}}, "rotated (transform_config)"),
        *((source, {"weight_shift": 3}, "weight_shift") for source in (EXAMPLE, GPTQ, NEMOTRON, FP8)),
        (fixture("llama-autoawq"), {"version": "gemv"}, "gemv"),
        (EXAMPLE, {"quant_method": "quark"}, "Quark"),
        (GPTQ, {"quant_method": "bitsandbytes"}, "bitsandbytes"),
    ],
)
def test_a_setting_that_could_change_the_maths_is_refused(source, settings, words, copy, out):
    folder = copy(source)
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] |= settings
    assert_unsupported(folder, out, words)


@pytest.mark.parametrize("source", [EXAMPLE, GPTQ, NEMOTRON, FP8])
def test_a_setting_that_asks_for_nothing_is_no_fault(source, copy):
    folder = copy(source)
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] |= {"rotation_config": None, "use_hadamard": False, "tool_version": "2.1"}
    assert codes(ckptfix.verify(folder, vllm="none")) == set()


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (("weight_quantizer._svdquant_lora_a", "weight_quantizer._svdquant_lora_b"), "SVDQuant"),
        (("k_bias",), "affine KV"),
        (("weight.absmax", "weight.quant_state.bitsandbytes__nf4"), "bitsandbytes"),
        (("scales", "biases"), "MLX"),
    ],
)
def test_tensors_show_an_unread_format_whatever_the_label(parts, words, copy, out):
    folder = copy(EXAMPLE)
    with editing_tensors(folder) as tensors:
        tensors |= {f"{ATTENTION}.k_proj.{part}": torch.ones(4, 4) for part in parts}
    assert_unsupported(folder, out, words)


@pytest.mark.parametrize("source", [EXAMPLE, FP8])
def test_an_unknown_tensor_of_a_quantized_matrix_is_never_dropped(source, copy, out):
    folder, name = copy(source), f"{ATTENTION}.q_proj.weight_quantizer._rotation"
    with editing_tensors(folder) as tensors:
        tensors[name] = torch.eye(4)
    assert name in named(assert_refused(folder, out, "format-unsupported", allow_lossy=True), "format-unsupported")


def test_a_new_label_alone_is_a_change(exported, copy, tmp_path):
    source = exported("nemotron", "nvfp4")
    assert not ckptfix.convert(source, tmp_path / "kept").changed
    folder = copy(source)
    with editing_json(folder / "hf_quant_config.json") as config:
        config["quantization"]["quant_algo"] = "FP8"
    assert ckptfix.convert(folder, tmp_path / "relabelled").changed


def test_gptq_tensors_under_an_awq_label_are_relabelled(copy, out):
    folder = copy(GPTQ)
    with editing_json(folder / "config.json") as config:
        config["quantization_config"]["quant_method"] = "awq"
    assert not ckptfix.verify(folder, vllm="none").ok
    assert_repaired(folder, GPTQ, out, to="int4")
    assert config_of(out)["quantization_config"]["quant_method"] != "awq"


@pytest.mark.parametrize(("suffix", "is_exact"), [("_packed", True), ("_x7", False)])
def test_unknown_tensors_are_shown_beside_the_missing_ones(suffix, is_exact, copy, out):
    folder, name = copy(EXAMPLE), "model.layers.1.mlp.experts.gate_up_proj"
    with editing_tensors(folder) as tensors:
        tensors[name + suffix] = tensors.pop(name)
    if is_exact:
        assert name + suffix in named(ckptfix.verify(folder, vllm="none"), "tensor-misnamed")
        assert_repaired(folder, EXAMPLE, out)
    else:
        report = assert_refused(folder, out, "tensor-missing")
        assert (named(report, "tensor-missing"), named(report, "tensor-unexpected")) == ({name}, {name + suffix})


@pytest.mark.parametrize(
    "source",
    [GPTQ, *(DATA / "producers" / name for name in ("llama-autoawq", "llama-llmcompressor015-fp8-block"))],
    ids=lambda path: path.name,
)
def test_whole_numbers_written_with_a_point_mean_the_same(source, copy):
    with editing_json((folder := copy(source)) / "config.json") as config:
        config["quantization_config"] = json.loads(json.dumps(config["quantization_config"]), parse_int=float)
    assert codes(ckptfix.verify(folder, vllm="none")) == set()
