"""The tokens that producers calibrate on, and the logits that each gives for its own quantized model."""

import json
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file, save_file

TOKENS = (torch.arange(3, 51) * 37 % 61 + 3).reshape(2, 24)


def calibration_for(base):
    """Python's documentation where the model has a tokenizer, and otherwise random tokens."""
    if (base / "tokenizer.json").exists():
        from transformers import AutoTokenizer

        texts = [text for _, text in sorted(topics.items()) if len(text) > 2500][:8]
        return torch.tensor([ids[:192] for ids in AutoTokenizer.from_pretrained(base)(texts).input_ids])
    vocabulary = json.loads((base / "config.json").read_text())["vocab_size"]
    return torch.randint(3, vocabulary, (2, 48), generator=torch.Generator().manual_seed(0))


def _file(folder):
    return folder.parent / f"{folder.name}.logits.safetensors"


def save_logits(folder, logits):
    folder.parent.mkdir(parents=True, exist_ok=True)
    save_file({"logits": logits.float().contiguous()}, _file(folder))


@torch.no_grad()
def save_answers(folder, model):
    save_logits(folder, model(TOKENS, use_cache=False).logits)


def answers(folder):
    return load_file(_file(folder))["logits"]
