"""Exports made on the spot by the real ModelOpt, in shapes that the corpus lacks."""

import copy

import pytest
import torch

import ckptfix
from tests.support import codes, decoded, tensors_of, transformers_logits

pytest.importorskip("modelopt", reason="ModelOpt needs Python 3.11")
from modelopt.torch.quantization import NVFP4_DEFAULT_CFG
from transformers import NemotronHConfig

from examples.export_with_modelopt import export, random_model, small_gpt_oss
from tests.producers.modelopt import dequantize


def test_gpt_oss_whose_hidden_and_intermediate_sizes_differ(tmp_path, out):
    export(random_model(small_gpt_oss(hidden_size=320, intermediate_size=192)), tmp_path)
    report = ckptfix.convert(tmp_path / "nvfp4", out, gate_up="up-first", tp=2, reference=tmp_path / "bf16")
    assert report.ok and report.comparison.min_cosine > 0.995
    stored, ours, block = tensors_of(tmp_path / "nvfp4"), decoded(out), "model.layers.1.mlp.experts"
    for name, roles in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
        packed, scale, second = (
            stored[f"{block}.{name}{suffix}"] for suffix in ("", "_weight_scale", "_weight_scale_2")
        )
        theirs = dequantize(packed.mT, scale.mT, second)
        for expert in range(4):
            for offset, role in enumerate(roles):
                assert torch.equal(ours[f"{block}.{expert}.{role}"], theirs[expert, offset :: len(roles)])


def test_nemotron_with_latent_experts_and_a_quantized_head(tmp_path, out):
    sizes = {
        "hidden_size": 192,
        "moe_latent_size": 128,
        "moe_intermediate_size": 80,
        "moe_shared_expert_intermediate_size": 160,
    }
    sizes |= {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2, "vocab_size": 256}
    sizes |= {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "n_routed_experts": 4,
        "intermediate_size": 96,
    }
    recipe = copy.deepcopy(NVFP4_DEFAULT_CFG)
    recipe["quant_cfg"] = [entry for entry in recipe["quant_cfg"] if "lm_head" not in entry["quantizer_name"]]
    export(
        random_model(NemotronHConfig(layers_block_type=["mamba", "moe", "attention", "mlp"], **sizes)), tmp_path, recipe
    )
    stored, ours = tensors_of(tmp_path / "nvfp4"), decoded(tmp_path / "nvfp4")
    modules = [name.removesuffix(".weight_scale_2") for name in stored if name.endswith(".weight_scale_2")]
    assert {"lm_head", "backbone.layers.1.mixer.fc1_latent_proj", "backbone.layers.1.mixer.experts.3.up_proj"} <= set(
        modules
    )
    for module in modules:
        parts = (stored[f"{module}.{suffix}"] for suffix in ("weight", "weight_scale", "weight_scale_2"))
        assert torch.equal(ours[module], dequantize(*parts))
    assert codes(ckptfix.verify(tmp_path / "nvfp4", reference=tmp_path / "bf16")) == set()
    assert ckptfix.convert(tmp_path / "nvfp4", out, to="bf16").ok
    assert transformers_logits(out, torch.arange(20)[None]).isfinite().all()
