"""Converted checkpoints pass through vLLM's own loader and layers, rank by rank, and keep their values. No GPU."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptfix
from tests.plugin.emulated_engine import inputs_for
from tests.plugin.model_of_marlin import relative_error
from tests.support import REFERENCE, ROOT, corpus

pytestmark = pytest.mark.vllm

GPT_OSS = "gptoss-square-modelopt049-nvfp4"
NEMOTRON = "nemotron-modelopt049-mixed"


def convert(source, destination, to, **options):
    report = ckptfix.convert(corpus(source), destination, to=to, vllm="0.34.0", gpu="h100", **options)
    assert report.ok, report.findings
    return destination


def load(checkpoint, *flags):
    command = [sys.executable, "-m", "tests.plugin.emulated_engine", checkpoint, f"{checkpoint}.out", *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def dense_experts(dense, block, config):
    """What the dequantized block makes of `inputs_for`."""
    experts = config.get("num_local_experts") or config["n_routed_experts"]
    tokens, routing_weights, expert_ids = inputs_for(config["hidden_size"], experts)
    outputs = []
    for expert in range(experts):
        if config["model_type"] == "gpt_oss":
            hidden = (
                tokens.float() @ dense[f"{block}.gate_up_proj"][expert] + dense[f"{block}.gate_up_proj_bias"][expert]
            )
            gate, up = hidden[:, 0::2].clamp(max=7), hidden[:, 1::2].clamp(-7, 7)
            hidden = (up + 1) * gate * torch.sigmoid(1.702 * gate)
            outputs.append(hidden @ dense[f"{block}.down_proj"][expert] + dense[f"{block}.down_proj_bias"][expert])
        else:
            hidden = (tokens.float() @ dense[f"{block}.{expert}.up_proj.weight"].T).relu().square()
            outputs.append(hidden @ dense[f"{block}.{expert}.down_proj.weight"].T)
    chosen = torch.stack(outputs)[expert_ids, torch.arange(len(tokens))[:, None]]
    return (chosen * routing_weights[..., None]).sum(dim=1)


def dense_linear(dense, module, config, ranks):
    """The ranks' matrices side by side. A fused layer gives each rank a slice of each of its parts."""
    if module.endswith("qkv_proj"):
        parts = [dense[f"{module.removesuffix('qkv_proj')}{part}_proj.weight"] for part in "qkv"]
    elif module.endswith("in_proj"):
        inner, state = (
            config["mamba_num_heads"] * config["mamba_head_dim"],
            config["n_groups"] * config["ssm_state_size"],
        )
        parts = dense[f"{module}.weight"].split([inner, inner, state, state, config["mamba_num_heads"]])
    else:
        return dense[f"{module}.weight"]
    return torch.cat([part.chunk(ranks)[rank] for rank in range(ranks) for part in parts])


@pytest.mark.parametrize(
    ("source", "to", "options"),
    [
        (GPT_OSS, "nvfp4", {"gate_up": "up-first"}),
        (GPT_OSS, "cutlass", {"ep": True}),
        (GPT_OSS, "nvfp4", {"restore": "model.layers.0.mlp.experts", "reference": REFERENCE}),
        (f"{GPT_OSS}-fp8kv", "nvfp4", {}),
        ("gptoss-square-modelopt049-mixed", "marlin", {}),
        ("gptoss-square-onecomp140-g64", "marlin", {}),
        (NEMOTRON, "marlin", {"ep": True}),
        (NEMOTRON, "cutlass", {}),
    ],
    ids=str,
)
def test_two_ranks_hold_the_dequantized_model(tmp_path, source, to, options):
    served = convert(source, tmp_path / "served", to, tp=2, **options)
    result = load(served, "--tp", "2", *(["--ep"] if options.get("ep") else []))
    assert result.returncode == 0, result.stderr
    reference = convert(source, tmp_path / "dense", "bf16")
    config = json.loads((reference / "config.json").read_text())
    dense = {name: value.float() for name, value in load_file(next(reference.glob("*.safetensors"))).items()}
    stored = load_file(next(served.glob("*.safetensors")))
    root = "model." if config["model_type"] == "gpt_oss" else "backbone."

    loaded = load_file(f"{served}.out")
    assert any(name.endswith("routed_experts") for name in loaded)
    assert any(name.endswith("qkv_proj") for name in loaded)
    for name, by_rank in loaded.items():
        module = name.replace("model.", root, 1).replace(".attn.", ".self_attn.", root == "model.")
        if name.endswith("kv_scales"):
            attention = module.removesuffix(".attn.kv_scales")
            scales = [float(stored.get(f"{attention}.{part}_proj.{part}_scale", -1)) for part in "kv"]
            torch.testing.assert_close(by_rank, torch.tensor([scales] * 2), rtol=2**-8, atol=0)
        elif name.endswith("routed_experts"):
            expected = dense_experts(dense, module.removesuffix(".routed_experts"), config)
            assert relative_error(by_rank.sum(dim=0), expected) < 0.01, name
        else:
            expected = dense_linear(dense, module, config, 2)
            whole = torch.cat(list(by_rank), dim=int(name.endswith(("o_proj", "out_proj", "down_proj"))))
            assert relative_error(whole[: expected.shape[0], : expected.shape[1]], expected) < 0.005, name


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.layers.1.self_attn.sinks", "lacks {}"), ("model.layers.1.mlp.experts.w2_zero_point", "holds {}")],
)
def test_a_missing_or_unused_key_stops_the_load(tmp_path, name, message):
    served = convert(GPT_OSS, tmp_path / "served", "nvfp4")
    shard = next(served.glob("*.safetensors"))
    tensors = {key: value.clone() for key, value in load_file(shard).items()}
    if tensors.pop(name, None) is None:
        tensors[name] = torch.zeros(4)
    save_file(tensors, shard)
    assert message.format(name) in load(served).stderr


@pytest.mark.parametrize("hidden", [None, 256])
def test_an_exchange_that_pads_the_width_is_refused_by_name(tmp_path, hidden):
    served = convert(GPT_OSS, tmp_path / "served", "nvfp4", pad_hidden=hidden)
    command = [sys.executable, "-m", "tests.plugin.deepep_engine", served]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode == 0) == bool(hidden), result.stderr
    assert hidden or "deepep_high_throughput pads the experts' width from 192 to 256" in result.stderr
