"""Logits of a dequantized model in float32 transformers: python run_reference.py CKPT PROMPTS.json OUT.npy"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM


def main():
    checkpoint, prompts, out = sys.argv[1:]
    config = AutoConfig.from_pretrained(checkpoint)
    if hasattr(config, "chunk_size"):
        config.chunk_size = 256  # Some releases compute Mamba wrongly after its first chunk.
    model, loading = AutoModelForCausalLM.from_pretrained(
        checkpoint,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if loading["missing_keys"] or loading["mismatched_keys"]:
        sys.exit(f"transformers did not load all of {checkpoint}: {loading}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.no_grad():
        logits = model.to(device)(
            torch.tensor(json.loads(Path(prompts).read_text()), device=device), use_cache=False
        ).logits
    np.save(out, logits.cpu().numpy())


if __name__ == "__main__":
    main()
