"""Header-only checks on stand-ins for published models, and on the most tensors that a real model has."""

import json
import shutil
import subprocess
import sys

import pytest

import ckptfix
from benchmarks.checkpoints import NEMOTRON
from ckptfix.models import family_of
from tests import stand_ins
from tests.support import codes, shared


def published(path):
    return json.loads(shared(f"published/{path}").read_text())


def assert_no_false_alarm(folder):
    for deployment in ({"vllm": "none"}, {"gpu": "h100"}):
        assert codes(ckptfix.verify(folder, quick=True, **deployment)) == set()


@pytest.mark.parametrize(("name", "parameters"), [("gpt-oss-20b", 20.9e9), ("gpt-oss-120b", 116.8e9)])
def test_gpt_oss(name, parameters, tmp_path):
    config = published(f"{name}/config.json")
    folder = stand_ins.write_sparse(tmp_path / name, config, tensors := stand_ins.gpt_oss_tensors(config))
    if name == "gpt-oss-20b":
        assert tensors.keys() == published(f"{name}/model.safetensors.index.json")["weight_map"].keys()
    assert_no_false_alarm(folder)
    assert ckptfix.inspect(folder).parameters == pytest.approx(parameters, rel=0.005)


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
    assert "kernel-size" in codes(ckptfix.verify(folder, quick=True, tp=8))
    assert ckptfix.inspect(folder).tp == (1, 2, 4)


def test_super(tmp_path):
    config = published("nemotron-3-super/config.json")
    tensors = stand_ins.nemotron_tensors(family_of(config).architecture(config), lambda name: False, kv_scales=False)
    folder = stand_ins.write_sparse(tmp_path / "super", config, tensors)
    assert_no_false_alarm(folder)
    assert ckptfix.inspect(folder).parameters == pytest.approx(123.6e9, rel=0.01)


def test_400_000_tensors(tmp_path):
    config = NEMOTRON | {"hybrid_override_pattern": "ME" * 98, "n_routed_experts": 512}
    config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
    tensors = stand_ins.nemotron_tensors(
        family_of(config).architecture(config), lambda name: name != "lm_head", kv_scales=False
    )
    assert len(tensors) > 400_000
    assert codes(ckptfix.verify(stand_ins.write_sparse(tmp_path / "ultra", config, tensors), quick=True)) == set()
