"""Small checkpoints with enough heads and experts for TP 8. Their sizes need padding, as the real ones do."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.checkpoints import make_checkpoint

_COMMON = {"vocab_size": 128, "num_attention_heads": 16, "head_dim": 32, "num_experts_per_tok": 2}
_SETTINGS = {
    "gpt-oss": {"layers": 1, "hidden_size": 192, "intermediate_size": 320, "num_local_experts": 8},
    "nemotron": {
        "layers": 3,
        "hybrid_override_pattern": "ME*",
        "hidden_size": 384,
        "moe_intermediate_size": 192,
        "moe_shared_expert_intermediate_size": 320,
        "n_routed_experts": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
    },
}


def make_source(family: str, scheme: str, folder: Path, **settings: object) -> Path:
    """`scheme` is one of the benchmark's formats, or `asymmetric` for GPTQ with a zero point for each group."""
    stored = "gptq" if scheme == "asymmetric" else scheme
    make_checkpoint(family, stored, folder, **(_COMMON | _SETTINGS[family] | settings))
    if scheme == "asymmetric":
        scatter_zero_points(folder)
    return folder


def scatter_zero_points(folder: Path) -> None:
    generator = torch.Generator().manual_seed(0)
    for shard in sorted(folder.glob("*.safetensors")):
        tensors = load_file(shard)
        for name in [name for name in tensors if name.endswith(".qzeros")]:
            # Around the midpoint, which GPTQ stores as 7.
            low, high = torch.randint(5, 10, (2, *tensors[name].view(torch.uint8).shape), generator=generator)
            tensors[name] = (low | high << 4).to(torch.uint8).view(torch.int32)
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, shard)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["sym"] = False
    (folder / "config.json").write_text(json.dumps(config))
