"""Make a small NVFP4 export of a random gpt-oss with the real ModelOpt, on a CPU.

    pip install '.[modelopt]'
    python examples/export_with_modelopt.py OUT

OUT/bf16 is the model before quantization and OUT/nvfp4 the export. examples/gptoss-nvfp4 is such an export.
"""

import argparse
import copy
from pathlib import Path
from typing import Any
from unittest import mock

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization import tensor_quant
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from transformers import AutoModelForCausalLM, GptOssConfig, PreTrainedConfig, PreTrainedModel


def small_gpt_oss(hidden_size: int = 192, intermediate_size: int = 192) -> GptOssConfig:
    return GptOssConfig(
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=2,
        num_local_experts=4,
        num_experts_per_tok=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=512,
    )


def random_model(config: PreTrainedConfig) -> PreTrainedModel:
    """Weights large enough, and biases far enough from zero, that a misplaced one changes the logits."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 or name.endswith(".bias"):
                parameter.normal_(std=config.hidden_size**-0.5)
    return model


def _fake_quantize_on_cpu(inputs: torch.Tensor, block_size: int, amax: Any, *rest: Any) -> torch.Tensor:
    """ModelOpt's FP4 fake quantizer needs CUDA. A round trip through its real quantizer is the same, and does not."""
    second = None if amax is None else amax.float() / (6 * 448)
    packed, scale, second = NVFP4QTensor.quantize(inputs, block_size, weights_scaling_factor_2=second)
    return packed.dequantize(dtype=inputs.dtype, scale=scale, double_scale=second, block_sizes={-1: block_size})


def export(model: PreTrainedModel, folder: Path, recipe: dict[str, Any] = mtq.NVFP4_DEFAULT_CFG) -> None:
    copy.deepcopy(model).save_pretrained(folder / "bf16")  # Saving turns the config's dtype into text.
    calibration = torch.randint(model.config.vocab_size, (4, 64))
    with torch.no_grad(), mock.patch.object(tensor_quant, "_dynamic_block_quantize_forward", _fake_quantize_on_cpu):
        quantized = mtq.quantize(model, copy.deepcopy(recipe), lambda model: model(calibration, use_cache=False))
        export_hf_checkpoint(quantized, export_dir=folder / "nvfp4")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--hidden-size", type=int, default=192)
    parser.add_argument("--intermediate-size", type=int, default=192)
    arguments = parser.parse_args()
    export(random_model(small_gpt_oss(arguments.hidden_size, arguments.intermediate_size)), arguments.out)
