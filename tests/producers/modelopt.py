"""Quantize small models with the real ModelOpt, and keep its own answers beside each export.

python -m tests.producers.modelopt BASE OUT RECIPE
"""

import copy
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization import tensor_quant
from modelopt.torch.quantization.qtensor import FP8QTensor, INT8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from transformers import AutoModelForCausalLM, NemotronHConfig, Qwen3MoeConfig

from examples.export_with_modelopt import _fake_quantize_on_cpu, small_gpt_oss
from tests.producers.answers import calibration_for, save_answers
from tests.support import editing_tensors


def _joined(recipe, *entries):
    return recipe | {"quant_cfg": [*recipe["quant_cfg"], *entries]}


_FP8_CACHE = mtq.FP8_KV_CFG["quant_cfg"]
_FP8_ATTENTION = [
    {"quantizer_name": f"*.[qkvo]_proj.{kind}_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
    for kind in ("weight", "input")
]
PARTIAL_RECIPES = {
    "mixed": _joined(mtq.NVFP4_DEFAULT_CFG, *_FP8_ATTENTION),
    "mixed-kv": _joined(mtq.NVFP4_DEFAULT_CFG, *_FP8_ATTENTION, *_FP8_CACHE),
    "mxfp4": mtq.MXFP4_DEFAULT_CFG,
    "mxfp4-mlp": mtq.MXFP4_MLP_WEIGHT_ONLY_CFG,
    "nvfp4-experts": mtq.NVFP4_EXPERTS_ONLY_CFG,
    "nvfp4-fp8kv": _joined(mtq.NVFP4_DEFAULT_CFG, *_FP8_CACHE),
    "nvfp4-mlp-weightonly": mtq.NVFP4_MLP_WEIGHT_ONLY_CFG,
    "w4a16": mtq.W4A16_NVFP4_CFG,
    "nvfp4-awq": mtq.NVFP4_AWQ_LITE_CFG,
    "fp8-kv": _joined(mtq.FP8_DEFAULT_CFG, *_FP8_CACHE),
    "mamba-conservative-fp8kv": _joined(mtq.MAMBA_MOE_NVFP4_CONSERVATIVE_CFG, *_FP8_CACHE),
}
RECIPES = {
    "nvfp4": mtq.NVFP4_DEFAULT_CFG,
    "fp8": mtq.FP8_DEFAULT_CFG,
    "fp8-channel": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "fp8-block": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    "mxfp8": mtq.MXFP8_DEFAULT_CFG,
    "int8": mtq.INT8_WEIGHT_ONLY_CFG,
    "smoothquant": mtq.INT8_SMOOTHQUANT_CFG,
    "int4-awq": mtq.INT4_AWQ_CFG,
    "w4a8": mtq.W4A8_NVFP4_FP8_CFG,
}

_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128, "vocab_size": 256}


def nemotron(pattern="ME*-", **sizes):
    """At sizes that blocks of 128 fit, but for the last rows of in_proj."""
    defaults = {"hidden_size": 256, "intermediate_size": 384, "n_routed_experts": 4, "num_experts_per_tok": 2}
    defaults |= {"moe_intermediate_size": 128, "moe_shared_expert_intermediate_size": 256, "num_key_value_heads": 2}
    defaults |= {"mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 64, "chunk_size": 32}
    return NemotronHConfig(hybrid_override_pattern=pattern, **_HEADS | defaults | sizes)


CONFIGS = {
    "nemotron": nemotron,
    "gpt-oss": lambda: small_gpt_oss(384, 256),
    "qwen3-moe": lambda: Qwen3MoeConfig(
        **_HEADS, num_hidden_layers=3, hidden_size=256, moe_intermediate_size=128, num_experts=4, num_experts_per_tok=2
    ),
}


def _fake_quantize(inputs, block_size, amax, bits, *rest):
    if bits == (2, 1) and block_size == 32 and amax is None:
        codes, scale = MXFP4QTensor.quantize(inputs.contiguous(), block_size)
        return codes.dequantize(scale=scale, block_sizes={-1: block_size})
    if bits == (2, 1):
        return _fake_quantize_on_cpu(inputs.contiguous(), block_size, amax)
    codes, scale = MXFP8QTensor.quantize(inputs.contiguous())
    return codes.dequantize(scale=scale)


def mixture(recipes):
    """Give the modules that match each pattern the formats of another recipe. The rest stay dense."""
    entries = [{"quantizer_name": "*", "enable": False}]
    for modules, name in recipes.items():
        recipe, _, weights_only = name.partition(" ")
        own = {entry["quantizer_name"]: entry.get("cfg") for entry in (RECIPES | PARTIAL_RECIPES)[recipe]["quant_cfg"]}
        for kind in ("weight",) if weights_only else ("weight", "input"):
            if settings := own.get(f"*{kind}_quantizer"):
                entries.append({"quantizer_name": f"{modules}*{kind}_quantizer*", "cfg": settings})
    return {"quant_cfg": entries, "algorithm": "max"}


def without(recipe, patterns):
    return _joined(recipe, *({"quantizer_name": pattern, "enable": False} for pattern in patterns))


def _settings_of(recipe):
    if isinstance(recipe, str):
        return (RECIPES | PARTIAL_RECIPES)[recipe]
    return recipe if "quant_cfg" in recipe else mixture(dict(recipe))


class _Sliced(torch.nn.Module):
    """Stands for an in_proj whose slices are linear layers of its mixer."""

    def __init__(self, mixer, names, apart):
        super().__init__()
        self.owner, self.names, self.apart = [mixer], names, apart

    def forward(self, inputs):
        # ModelOpt gives one format and one scale to the layers that are handed the same tensor.
        return torch.cat(
            [getattr(self.owner[0], name)(inputs.clone() if self.apart else inputs) for name in self.names], -1
        )


def _slice_in_proj(model, apart):
    for mixer in [module for module in model.modules() if hasattr(module, "in_proj")]:
        state = mixer.n_groups * mixer.ssm_state_size
        rows = {"z": mixer.intermediate_size, "x": mixer.intermediate_size, "B": state, "C": state}
        rows["dt"] = mixer.num_heads
        for name, weight in zip(rows, mixer.in_proj.weight.split(list(rows.values())), strict=True):
            linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
            linear.weight = torch.nn.Parameter(weight.clone())
            setattr(mixer, f"{name}_proj", linear)
        mixer.in_proj = _Sliced(mixer, [f"{name}_proj" for name in rows], apart)


def export(base, folder, recipe, group_size=None, prepare=lambda model: None):
    """Write the export, and beside it the logits of ModelOpt's own model with only its weights quantized.

    `recipe` is a name, one of ModelOpt's own, or what `mixture` takes.
    """
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16, experts_implementation="eager").eval()
    prepare(model)
    settings = copy.deepcopy(_settings_of(recipe))
    calibration = calibration_for(base)[:2]
    for entry in settings["quant_cfg"] if group_size else ():
        if sizes := (entry.get("cfg") or {}).get("block_sizes"):
            sizes[-1] = group_size
    on_cpu = mock.patch.object(tensor_quant, "_dynamic_block_quantize_forward", _fake_quantize)
    with torch.no_grad(), on_cpu, warnings.catch_warnings(action="ignore"):
        quantized = mtq.quantize(model, settings, lambda model: model(calibration, use_cache=False))
        weight_only = copy.deepcopy(quantized).float()
        for unrounded in ("*input_quantizer", "*bmm_quantizer"):
            mtq.disable_quantizer(weight_only, unrounded)
        save_answers(folder, weight_only)
        export_hf_checkpoint(quantized, export_dir=folder)
    return folder


def export_in_slices(base, folder, recipe, apart=False):
    """Quantize each Mamba in_proj as the five linear layers that vLLM reads from 0.36."""
    export(base, folder, recipe, prepare=lambda model: _slice_in_proj(model, apart))
    with editing_tensors(folder) as tensors:  # ModelOpt carries over what the model no longer has.
        for name in [name for name in tensors if ".in_proj." in name]:
            del tensors[name]
    for file in ("config.json", "hf_quant_config.json"):
        (folder / file).write_text(re.sub(r'"[\w.]+in_proj",', "", (folder / file).read_text()))
    return folder


def dequantize(codes, scale, second=None):
    """One matrix [out, in] by ModelOpt's own dequantizer for its format. It has none for the int4 that it exports."""
    if codes.dtype == scale.dtype == torch.uint8:
        shape = torch.Size((len(codes), 2 * codes.shape[1]))
        exponents = scale.reshape(-1, 1)
        return MXFP4QTensor(shape, torch.float32, codes.contiguous()).dequantize(scale=exponents, block_sizes={-1: 32})
    if codes.dtype == torch.uint8:
        shape = torch.Size((*codes.shape[:-1], 2 * codes.shape[-1]))
        options = {"double_scale": second, "block_sizes": {-1: shape[-1] // scale.shape[-1]}}
        return NVFP4QTensor(shape, torch.float32, codes.contiguous()).dequantize(scale=scale.contiguous(), **options)
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    tensor = (INT8QTensor if codes.dtype == torch.int8 else FP8QTensor)(codes.shape, torch.float32, codes)
    if scale.ndim < 2:
        return tensor.dequantize(scale=scale.reshape(-1, 1))
    return tensor.dequantize(scale=scale.reshape(len(scale), -1), block_sizes={-1: 128, -2: 128})


if __name__ == "__main__":
    export(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
