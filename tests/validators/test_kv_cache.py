"""The KV cache's label and scales: read in every form, kept by `convert`, and held to a reference and to real keys."""

import json

import pytest
import torch

import ckptfix
from tests.support import (
    GPTQ,
    TRAINED_EXAMPLE,
    codes,
    corpus,
    editing_json,
    editing_tensors,
    model_of,
    named,
    shared,
    tensors_of,
    verify_files,
)
from tests.validators.checking import assert_found, assert_needs_consent, assert_repaired

FP8_FLAG = ["--kv-cache-dtype", "fp8"]
SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
KEY = "model.layers.3.self_attn.k_proj.k_scale"


def with_fp8_cache(folder, scale):
    """As ModelOpt exports it: calibrated, or with no scales at all."""
    with editing_json(folder / "config.json") as config, editing_json(folder / "hf_quant_config.json") as side_file:
        config["quantization_config"]["kv_cache_scheme"] = SCHEME
        side_file["quantization"]["kv_cache_quant_algo"] = "FP8"
    names = model_of(folder).architecture.kv_scale_names() if scale else ()
    with editing_tensors(folder) as tensors:
        tensors |= {name: torch.tensor(scale) for name in names}
    return folder


@pytest.fixture
def calibrated(copy):
    return with_fp8_cache(copy(TRAINED_EXAMPLE), 20 / 448)


@pytest.mark.parametrize("to", ["modelopt", "marlin", "int8"])
def test_modelopts_calibrated_scales_are_kept(to, out):
    source = corpus("nemotron-modelopt049-mamba-conservative-fp8kv")
    assert assert_repaired(source, None, out, to=to).serve[-2:] == FP8_FLAG
    name = "backbone.layers.2.mixer.v_proj.v_scale"
    assert tensors_of(out)[name.replace("v_proj.", "") if to == "int8" else name] == tensors_of(source)[name]


def test_an_fp8_label_with_no_scales_is_sound_and_kept(out):
    source = corpus("nemotron-trained-modelopt049-nvfp4-kvcast")
    assert verify_files(source, strict=True).serve[-2:] == FP8_FLAG
    report = assert_repaired(source, source, out)
    assert report.serve[-2:] == FP8_FLAG and not report.changed and tensors_of(out).keys() == tensors_of(source).keys()
    assert json.loads((out / "hf_quant_config.json").read_text())["quantization"]["kv_cache_quant_algo"] == "FP8"
    assert ckptfix.inspect(out).kv_cache == "fp8"


def test_the_plugin_gets_those_scales_spelled_out(copy, out, tmp_path):
    folder = with_fp8_cache(copy(TRAINED_EXAMPLE), None)
    assert assert_repaired(folder, folder, out, reference=folder).serve[-2:] == FP8_FLAG
    assert tensors_of(out)[KEY] == 1
    dense = assert_repaired(folder, None, tmp_path / "bf16", to="bf16")
    assert FP8_FLAG[0] not in dense.serve and any("KV cache" in step.description for step in dense.steps)


@pytest.mark.parametrize("to", ["int4", "marlin"])
def test_compressed_tensors_scales_on_the_attention_are_kept(to, tmp_path, out):
    folder = tmp_path / "source"
    assert ckptfix.convert(GPTQ, folder, to="int4").ok
    (folder / "ckptfix.json").unlink()
    with editing_tensors(folder) as tensors, editing_json(folder / "config.json") as config:
        names = [f"model.layers.{layer}.self_attn.{letter}_scale" for layer in (0, 1) for letter in "kv"]
        tensors |= {name: torch.tensor([2**-6], dtype=torch.bfloat16) for name in names}
        config["quantization_config"]["kv_cache_scheme"] = SCHEME
    assert codes(verify_files(folder)) == set()
    assert assert_repaired(folder, GPTQ if to == "int4" else None, out, to=to).serve[-2:] == FP8_FLAG
    assert tensors_of(out)[names[0] if to == "int4" else KEY.replace("3", "0")] == 2**-6


def test_scales_that_are_uninitialized_memory_are_left_out(out):
    """llm-compressor's observers never see Nemotron's keys and values, so it saves whatever the tensors held."""
    source, name = corpus("nemotron-trained-llmcompressor015-nvfp4-fp8kv"), "backbone.layers.3.mixer.v_scale"
    assert tensors_of(source)[name] > 1e30
    assert_found(source, "kv-scales-uncalibrated", name, vllm="0.34.0")
    report = assert_repaired(source, source, out)
    assert FP8_FLAG[0] not in report.serve and "kv-scales-uncalibrated" in codes(report, "warning")


def test_an_nvfp4_cache_is_not_taken_for_fp8(out):
    source = shared("exports/nemotron-nvfp4-kv")
    assert verify_files(source).serve[-2:] == ["--kv-cache-dtype", "bfloat16"]
    report = assert_repaired(source, source, out)
    assert report.changed and ckptfix.inspect(out).kv_cache is None
    assert any("KV cache" in step.description for step in report.steps)


@pytest.mark.parametrize(
    ("factor", "code"), [(None, "kv-scales-missing"), (0.001, "kv-scale-too-small"), (0, "scale-degenerate")]
)
def test_bad_scales_are_dropped_with_consent(factor, code, calibrated, out):
    with editing_tensors(calibrated) as tensors:
        scale = tensors.pop(KEY)
        tensors |= {} if factor is None else {KEY: scale * factor}
    assert_found(calibrated, code, KEY)
    assert FP8_FLAG[0] not in assert_needs_consent(calibrated, TRAINED_EXAMPLE, out, code).serve


@pytest.mark.parametrize("name", [KEY, "model.layers.3.mlp.experts.down_proj_input_scale"])
def test_a_scale_that_differs_from_the_same_calibration(name, calibrated, copy):
    folder = copy(calibrated, "changed")
    assert verify_files(folder, reference=calibrated, vllm="none", strict=True).ok
    with editing_tensors(folder) as tensors:
        tensors[name] *= 1.5
    assert named(assert_found(folder, "scales-differ", name, reference=calibrated), "scales-differ") == {name}


def test_two_calibrations_may_differ():
    ours, theirs = (
        corpus(f"nemotron-trained-{name}") for name in ("modelopt049-nvfp4-kvcast", "llmcompressor015-gptq-nvfp4")
    )
    assert verify_files(ours, reference=theirs, vllm="none", strict=True).ok


def test_the_forward_pass_holds_scales_to_the_real_keys(calibrated):
    def run():
        return ckptfix.verify(calibrated, forward=True, device="cpu", vllm="none")

    sound = run()
    assert (
        sound.ok and len(sound.forward.kv_ranges) == 24 and max(item.error for item in sound.forward.kv_ranges) < 0.04
    )
    with editing_tensors(calibrated) as tensors:
        tensors[KEY] /= 15
    assert verify_files(calibrated, vllm="none").ok  # The weights alone do not show this much.
    report = run()
    assert codes(report) == {"kv-scale-unfit"} and named(report, "kv-scale-unfit") == {KEY}
