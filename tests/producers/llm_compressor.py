"""Quantize a model with the real llm-compressor, and keep its own logits beside each output.

    python -m tests.producers.llm_compressor BASE OUT RECIPE...

It needs another transformers than ModelOpt does, so it runs in an environment of its own.
"""

import shutil
import sys
from pathlib import Path

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import disable_quantization, preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from llmcompressor.pipelines.cache import IntermediatesCache
from transformers import AutoModelForCausalLM, ByT5Tokenizer

from tests.producers.answers import calibration_for, save_answers

IntermediatesCache.pin_memory = lambda *arguments: None  # It needs CUDA.


def _modifiers(recipe):
    """`recipe` is `gptq`, `awq` or one of llm-compressor's presets, and then any of these after commas.

    gN or channel: what an integer scale covers. kv: an FP8 cache. head: lm_head too. linears: not the experts.
    patterns: the targets are a pattern, and not the class.
    """
    recipe, *options = recipe.split(",")
    targets = [r"re:.*_proj$"] if "patterns" in options else ["Linear"]
    scheme = preset_name_to_scheme("W4A16" if recipe in ("gptq", "awq") else recipe, targets)
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = next((int(option[1:]) for option in options if option[0] == "g"), 64)
    if "channel" in options:
        scheme.weights = scheme.weights.model_copy(update={"strategy": "channel", "group_size": None})
    ignored = [r"re:.*\.gate$", *["lm_head"] * ("head" not in options), *[r"re:.*\.experts\."] * ("linears" in options)]
    settings = {"config_groups": {"group_0": scheme}, "ignore": ignored}
    if "kv" in options:
        settings["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    if recipe == "gptq":
        return [GPTQModifier(**settings)]
    return [*[AWQModifier(n_grid=4)] * (recipe == "awq"), QuantizationModifier(**settings)]


def export(base, folder, recipe):
    with load_quantizable_moe():
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    rows = calibration_for(base)[: 8 if recipe == "gptq" else 2]
    oneshot(
        model=model,
        processor=ByT5Tokenizer(),  # It asks for one, though the rows are tokens already.
        dataset=Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()}),
        max_seq_length=rows.shape[1],
        num_calibration_samples=len(rows),
        recipe=_modifiers(recipe),
    )
    model.save_pretrained(folder, save_compressed=True)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    model.apply(disable_quantization)
    save_answers(folder, model.float())
    (folder / "recipe.yaml").unlink(missing_ok=True)
    for file in base.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)


if __name__ == "__main__":
    for name in sys.argv[3:]:
        export(Path(sys.argv[1]), Path(sys.argv[2]) / name, name)
