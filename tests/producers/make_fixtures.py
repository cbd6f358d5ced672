"""Write tests/data/producers: tiny checkpoints from producers that the test environment does not hold.

With Python 3.12:

pip install llmcompressor==0.15.0
pip install --no-deps autoawq==0.2.7.post3 gpt-oss==0.0.9
python -m tests.producers.make_fixtures
"""

import dataclasses
import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from tests.producers import llm_compressor
from tests.producers.answers import TOKENS, save_answers, save_logits

OUT = Path(__file__).parent.parent / "data" / "producers"


def _llama(hidden):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64, "initializer_range": hidden**-0.5}
    return LlamaForCausalLM(LlamaConfig(hidden_size=hidden, intermediate_size=2 * hidden, **sizes))


def _from_llm_compressor(recipe, hidden):
    with tempfile.TemporaryDirectory() as base:
        _llama(hidden).bfloat16().save_pretrained(base)
        llm_compressor.export(Path(base), OUT / f"llama-llmcompressor015-{recipe.lower().replace('_', '-')}", recipe)


def _from_autoawq(folder, group_size=32):
    # Its own first import needs an old transformers; the packing and the dequantizer do not.
    sys.modules["awq"] = importlib.util.module_from_spec(importlib.util.find_spec("awq"))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model = _llama(64).half()
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items() if "_proj" not in name}
    for name, linear in model.named_modules():
        if name.endswith("_proj"):
            groups = linear.weight.unflatten(1, (-1, group_size))
            scales = (groups.amax(2) - groups.amin(2)) / 14
            zeros = (-groups.amin(2) / scales).ceil()
            packed = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T)
            tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in packed.state_dict().items()}
            linear.weight.copy_(dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group_size).T)
    settings = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": group_size, "zero_point": True}
    model.config.update({"quantization_config": settings, "architectures": ["LlamaForCausalLM"], "dtype": "float16"})
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    save_answers(folder, model.float())


def _from_openai(folder):
    """Random MXFP4 codes in the `original/` layout, which OpenAI's own code then loads and runs."""
    from gpt_oss.torch.model import ModelConfig, Transformer

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = ModelConfig(
        num_hidden_layers=2, num_experts=2, experts_per_token=2, vocab_size=64, sliding_window=8, **sizes
    )
    tensors = {}
    for name, parameter in Transformer(config).named_parameters():
        if name.endswith(("mlp1_weight", "mlp2_weight")):
            blocks = (*parameter.shape[:2], parameter.shape[2] // 32)
            tensors[f"{name}.blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            tensors[f"{name}.scales"] = torch.randint(121, 124, blocks, dtype=torch.uint8)
        else:
            tensors[name] = (name.endswith("scale") + torch.randn(parameter.shape) / 8).bfloat16()
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(dataclasses.asdict(config)))
    save_file(tensors, folder / "model.safetensors")
    model = Transformer.from_checkpoint(str(folder), "cpu").float()
    save_logits(folder, torch.stack([model(row) for row in TOKENS]))


if __name__ == "__main__":
    torch.manual_seed(0)
    for recipe, hidden in (("FP8_BLOCK", 128), ("FP8_DYNAMIC", 64), ("FP8", 64), ("MXFP8", 64), ("W8A8", 64)):
        _from_llm_compressor(recipe, hidden)
    with torch.no_grad():
        _from_autoawq(OUT / "llama-autoawq")
        _from_openai(OUT / "gptoss-original")
