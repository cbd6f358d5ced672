"""Every output for stock vLLM, through vLLM's own loader: each rank holds exactly its share, and all of it."""

import shutil
from importlib import metadata

import pytest
from safetensors.torch import load_file, save_file

import ckptfix
from tests.engines.rank_slices import Place, misplacements
from tests.engines.sources import make_source

pytestmark = pytest.mark.vllm

# Family, source, target, the first vLLM 0.N that serves it, and other settings of the source.
OUTPUTS = {
    "humming-from-nvfp4": ("gpt-oss", "nvfp4", "humming", 32, {}),
    "humming-from-int4": ("gpt-oss", "gptq", "humming", 31, {}),
    "humming-from-asymmetric": ("gpt-oss", "asymmetric", "humming", 31, {}),
    "int4": ("gpt-oss", "gptq", "int4", 31, {}),
    "asymmetric": ("gpt-oss", "asymmetric", "auto", 31, {}),
    "int8": ("gpt-oss", "nvfp4", "int8", 31, {}),
    "mxfp4": ("gpt-oss", "nvfp4", "mxfp4", 20, {}),
    "bf16": ("gpt-oss", "nvfp4", "bf16", 25, {}),
    "nemotron-modelopt": ("nemotron", "nvfp4", "modelopt", 24, {}),
    "nemotron-latent-mtp": (
        "nemotron",
        "nvfp4",
        "modelopt",
        24,
        {"moe_latent_size": 128, "num_nextn_predict_layers": 1},
    ),
    "nemotron-int4": ("nemotron", "gptq", "int4", 24, {}),
    "nemotron-asymmetric": ("nemotron", "asymmetric", "int4", 24, {}),
    "nemotron-bf16": ("nemotron", "nvfp4", "bf16", 20, {}),
}
DEPLOYMENTS = {
    "tp1": {"tp": 1},
    "tp2": {"tp": 2},
    "tp4": {"tp": 4},
    "tp8": {"tp": 8},
    "tp4-ep": {"tp": 4, "ep": True},
    "tp2-dp2": {"tp": 2, "dp": 2},
    "dp2-ep": {"tp": 1, "dp": 2, "ep": True},
}
SM = 80


def convert(output, deployment, folder):
    """The output, and the same model as bf16."""
    family, scheme, target, first_release, settings = OUTPUTS[output]
    version = metadata.version("vllm")
    if int(version.split(".")[1]) < first_release:
        pytest.skip(f"needs vLLM 0.{first_release}")
    source = make_source(family, scheme, folder / "source", **settings)
    report = ckptfix.convert(source, folder / "output", to=target, vllm=version, gpu=f"sm{SM}", **deployment)
    assert report.ok, report.findings
    report = ckptfix.convert(folder / "output", folder / "dense", to="bf16", vllm="none")
    assert report.ok, report.findings
    return folder / "output", folder / "dense"


@pytest.mark.parametrize("deployment", DEPLOYMENTS.values(), ids=DEPLOYMENTS)
@pytest.mark.parametrize("output", OUTPUTS)
def test_each_rank_holds_its_share(output, deployment, in_vllm, tmp_path):
    checkpoint, dense = convert(output, deployment, tmp_path)
    for rank in range(deployment["tp"] * deployment.get("dp", 1)):
        assert in_vllm(misplacements, checkpoint, dense, Place(rank, **deployment), SM) == [], f"rank {rank}"


def test_the_check_sees_a_shifted_tensor_a_lost_one_and_a_stray_one(in_vllm, tmp_path):
    checkpoint, dense = convert("int4", {"tp": 2}, tmp_path)
    broken = shutil.copytree(checkpoint, tmp_path / "broken")
    (shard,) = broken.glob("*.safetensors")
    tensors, block = load_file(shard), "model.layers.0.mlp.experts"
    tensors[f"{block}.1.w2_weight_scale"] = tensors[f"{block}.1.w2_weight_scale"].roll(1, 1)
    tensors[f"{block}.2.gate_bias"] = tensors.pop(f"{block}.2.w13_bias")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, shard)
    assert in_vllm(misplacements, broken, dense, Place(0, tp=2), SM) == [
        f"wrong values: {block}.1.w2",
        f"wrong values: {block}.2.w13_bias",
        f"unfilled: {block}.routed_experts.w13_bias",
        f"unused: {block}.2.gate_bias",
    ]
