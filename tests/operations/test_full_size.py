"""Header-only checks on stand-ins for published models, and on the most tensors that a real model has."""

import json
import shutil
import subprocess
import sys

import pytest

import ckptfix
from benchmarks.checkpoints import NEMOTRON, QUANTIZATION_CONFIGS
from ckptfix.models import family_of
from tests import stand_ins
from tests.support import codes, config_of, fixture, formats_of, named, sample, shared, verify_files


def published(path):
    return json.loads(shared(f"published/{path}").read_text())


def assert_no_false_alarm(folder, tp=1):
    for deployment in ({"vllm": "none"}, {"gpu": "h100", "tp": tp}):
        assert codes(verify_files(folder, quick=True, **deployment)) == set()


@pytest.mark.parametrize(("name", "parameters"), [("gpt-oss-20b", 20.9e9), ("gpt-oss-120b", 116.8e9)])
def test_gpt_oss(name, parameters, tmp_path):
    config = published(f"{name}/config.json")
    folder = stand_ins.write_sparse(tmp_path / name, config, tensors := stand_ins.gpt_oss_tensors(config))
    if name == "gpt-oss-20b":
        assert tensors.keys() == published(f"{name}/model.safetensors.index.json")["weight_map"].keys()
    assert_no_false_alarm(folder)
    assert ckptfix.inspect(folder).parameters == pytest.approx(parameters, rel=0.005)


def assert_converts(folder, target, **options):
    report = stand_ins.planned(folder, folder.parent / "out", gpu="h100", **options)
    assert (report.ok, report.target) == (True, target), report.findings
    assert report.fidelity != "lossy"


@pytest.mark.parametrize(("layout", "target"), [("e5m2", "bf16"), ("lists", "bf16"), ("gptq", "int4")])
def test_gpt_oss_with_other_experts(layout, target, tmp_path):
    config = published("gpt-oss-20b/config.json")
    tensors = stand_ins.with_other_experts(stand_ins.gpt_oss_tensors(config), layout)
    del config["quantization_config"]
    if layout == "gptq":
        settings = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "bits": 4, "sym": True}
        dense = [name.removesuffix(".weight") for name in tensors if name.endswith(("_proj.weight", "linear.weight"))]
        config["quantization_config"] = settings | {"group_size": 64, "extra_config": {n: {"bits": 16} for n in dense}}
    folder = stand_ins.write_sparse(tmp_path / layout, config, tensors)
    assert codes(verify_files(folder, quick=True, vllm="none")) <= {"tensor-misnamed"}
    assert ckptfix.inspect(folder).parameters == pytest.approx(20.9e9, rel=0.005)
    assert_converts(folder, target)


def test_gpt_oss_original(tmp_path):
    sizes = {"num_hidden_layers": 36, "num_experts": 128, "experts_per_token": 4, "vocab_size": 201088}
    sizes |= {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = config_of(fixture("gptoss-original")) | sizes
    folder = stand_ins.write_sparse(tmp_path / "original", config, stand_ins.original_tensors(36, 128))
    assert ckptfix.inspect(folder).parameters == pytest.approx(116.8e9, rel=0.005)
    assert_converts(folder, "mxfp4")


def test_llama_nemotron(tmp_path):
    config = published("llama-nemotron-super-49b/config.json")
    config["quantization_config"] = config_of(fixture("llama-llmcompressor015-fp8-dynamic"))["quantization_config"]
    tensors = stand_ins.in_fp8(stand_ins.deci_tensors(config), "channel")
    folder = stand_ins.write_sparse(tmp_path / "whole", config, tensors)
    assert_no_false_alarm(folder)
    assert ckptfix.inspect(folder).parameters == pytest.approx(49.9e9, rel=0.005)
    del tensors[lost := "model.layers.20.self_attn.k_proj.weight_scale"]
    report = verify_files(stand_ins.write_sparse(tmp_path / "damaged", config, tensors), quick=True)
    assert named(report, "tensor-missing") == {lost}


def dense_nano():
    config = published("nemotron-3-nano-nvfp4/config.json")
    architecture = family_of(config).architecture(config)
    return config, stand_ins.nemotron_tensors(architecture, lambda name: False, kv_scales=False)


@pytest.mark.parametrize("scaling", sample(["channel", "block"], 1))
def test_nano_in_fp8(scaling, tmp_path):
    config, tensors = dense_nano()
    config["quantization_config"] = {
        "channel": config_of(fixture("llama-llmcompressor015-fp8-dynamic"))["quantization_config"],
        "block": QUANTIZATION_CONFIGS["fp8-block"],
    }[scaling]
    folder = stand_ins.write_sparse(tmp_path / "nano", config, stand_ins.in_fp8(tensors, scaling))
    assert codes(verify_files(folder, quick=True, vllm="none")) == set()
    assert [text for text in formats_of(folder) if scaling not in text] == []
    assert_converts(folder, "same" if scaling == "channel" else "fp8", tp=2)


def test_nano_beside_a_vision_tower(tmp_path):
    text, tensors = dense_nano()
    config = {"model_type": "NemotronH_Nano_VL_V2", "architectures": ["NemotronH_Nano_VL_V2"], "llm_config": text}
    tensors = stand_ins.beside_a_vision_tower(tensors, text["hidden_size"])
    folder = stand_ins.write_sparse(tmp_path / "vl", config | {"vision_config": {"patch_size": 16}}, tensors)
    assert codes(verify_files(folder, quick=True, vllm="none")) == set()
    assert ckptfix.inspect(folder).family == "nemotron_h"
    assert_converts(folder, "bf16", pad_hidden=256)


@pytest.mark.processes
def test_lightning_is_judged_without_torch(tmp_path):
    name = "nemotron-3.5-lightning-nvfp4"
    config = published(f"{name}/config.json")
    folder = stand_ins.write_sparse(
        tmp_path / name, config, stand_ins.lightning_tensors(config, published(f"{name}/shapes.json"))
    )
    shutil.copy(shared(f"published/{name}/hf_quant_config.json"), folder)
    assert_no_false_alarm(folder)
    assert ckptfix.inspect(folder).tensors == 18_487
    command = [sys.executable, "-X", "importtime", "-m", "ckptfix", "verify", folder, "--quick"]
    imported = {
        line.split("|")[-1].strip()
        for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert "numpy" in imported and not imported & {"torch", "numba", "transformers", "huggingface_hub"}


def test_nano(tmp_path):
    config, side = (published(f"nemotron-3-nano-nvfp4/{file}.json") for file in ("config", "hf_quant_config"))
    excluded = side["quantization"]["exclude_modules"]
    tensors = stand_ins.nemotron_tensors(
        family_of(config).architecture(config), lambda name: name not in excluded, kv_scales=True
    )
    folder = stand_ins.write_sparse(tmp_path / "nano", config, tensors)
    (folder / "hf_quant_config.json").write_text(json.dumps(side))
    assert_no_false_alarm(folder)
    assert "kernel-size" in codes(verify_files(folder, quick=True, tp=8))
    assert ckptfix.inspect(folder).tp == (1, 2, 4)


def test_super(tmp_path):
    config = published("nemotron-3-super/config.json")
    tensors = stand_ins.nemotron_tensors(family_of(config).architecture(config), lambda name: False, kv_scales=False)
    folder = stand_ins.write_sparse(tmp_path / "super", config, tensors)
    assert_no_false_alarm(folder, tp=4)
    assert ckptfix.inspect(folder).parameters == pytest.approx(123.6e9, rel=0.01)


@pytest.mark.exhaustive
def test_400_000_tensors(tmp_path):
    config = NEMOTRON | {"hybrid_override_pattern": "ME" * 98, "n_routed_experts": 512}
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
    tensors = stand_ins.nemotron_tensors(
        family_of(config).architecture(config), lambda name: name != "lm_head", kv_scales=False
    )
    assert len(tensors) > 400_000
    assert codes(verify_files(stand_ins.write_sparse(tmp_path / "ultra", config, tensors), quick=True)) == set()
