"""Checkpoints with as many tensors as the largest models have, which take little disk or none."""

import json
import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.checkpoints import NANO_PATTERN, NEMOTRON, QUANTIZATION_CONFIGS
from ckptfix.models import family_of
from ckptfix.models.architecture import Architecture

Entries = dict[str, tuple[str, Any]]
"""The dtype and shape of each tensor."""
_BYTES = {"I64": 8, "F8_E8M0": 1, "BF16": 2, "F32": 4, "I32": 4, "F16": 2, "U8": 1, "F8_E4M3": 1, "F8_E5M2": 1}
# The ranges of bits that are plausible values, and the type that holds them.
_BITS = {"U8": (0, 256, "u1"), "F8_E4M3": (0x50, 0x7F, "u1"), "BF16": (0x3D00, 0x3E00, "u2")}
_BITS["F32"] = (0x3A000000, 0x3A000001, "u4")
_NARROW = {"hidden_size": 128, "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64}
_NARROW |= {"vocab_size": 256, "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}


def write_sparse(folder: Path, config: dict[str, Any], tensors: Entries, per_shard: int = 50_000) -> Path:
    """Write true headers over files that are all holes."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    names, placed = list(tensors), {}
    for start in range(0, len(names), per_shard):
        file, header, end = f"model-{start // per_shard:05d}.safetensors", {}, 0
        # The widest types first, as the safetensors library writes them.
        for name in sorted(names[start : start + per_shard], key=lambda name: -_BYTES[tensors[name][0]]):
            dtype, shape = tensors[name]
            header[name] = {
                "dtype": dtype,
                "shape": shape,
                "data_offsets": [end, end := end + math.prod(shape) * _BYTES[dtype]],
            }
            placed[name] = file
        encoded = json.dumps(header).encode()
        with (folder / file).open("wb") as shard:
            shard.write(struct.pack("<Q", len(encoded)) + encoded)
            shard.truncate(8 + len(encoded) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": placed}))
    return folder


def _fill(folder: Path) -> Path:
    generator = np.random.default_rng(0)
    for file in sorted(folder.glob("*.safetensors")):
        with file.open("r+b") as shard:
            for entry in json.loads(shard.read(int.from_bytes(shard.read(8), "little"))).values():
                low, high, container = _BITS[entry["dtype"]]
                shard.write(generator.integers(low, high, math.prod(entry["shape"]), container).tobytes())
    return folder


def nemotron_tensors(architecture: Architecture, is_quantized: Callable[[str], bool], kv_scales: bool) -> Entries:
    """W4A4 NVFP4 wherever `is_quantized` says. The shapes are ckptfix's own, which Lightning's real ones check."""
    tensors = {name: ("BF16", slot.shape) for name, slot in architecture.tensors.items()}
    for name, slot in architecture.matrices.items():
        rows, columns = slot.shape
        tensors[f"{name}.weight"] = ("BF16", slot.shape)
        if slot.kind not in ("router", "embedding") and is_quantized(name):
            tensors |= {
                f"{name}.weight": ("U8", (rows, columns // 2)),
                f"{name}.weight_scale": ("F8_E4M3", (rows, columns // 16)),
            }
            tensors |= {f"{name}.weight_scale_2": ("F32", ()), f"{name}.input_scale": ("F32", ())}
    return tensors | {name: ("F32", ()) for name in architecture.kv_scale_names() if kv_scales}


def _nemotron(**settings: Any) -> tuple[dict[str, Any], Entries]:
    config = NEMOTRON | settings | {"dtype": "bfloat16", "tie_word_embeddings": False, "eos_token_id": 2}
    config["num_hidden_layers"] = len(config["hybrid_override_pattern"])
    tensors = nemotron_tensors(family_of(config).architecture(config), lambda name: name != "lm_head", kv_scales=False)
    return config | {"quantization_config": QUANTIZATION_CONFIGS["nvfp4"]}, tensors


def like_lightning(folder: Path) -> Path:
    """Headers like Nemotron 3.5 Lightning's 18,487: weight-only NVFP4, with a label for each matrix."""
    config, tensors = _nemotron(hybrid_override_pattern=NANO_PATTERN)
    tensors = {name: entry for name, entry in tensors.items() if not name.endswith(".input_scale")}
    quantized = (name.removesuffix(".weight_scale_2") for name in tensors if name.endswith(".weight_scale_2"))
    labels = {name: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for name in quantized}
    config["quantization_config"] = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": labels,
    }
    return write_sparse(folder, config, tensors)


def narrow_550b(folder: Path) -> Path:
    """A whole checkpoint with the 403,000 tensors of a 550B Nemotron, each a few kilobytes, in 100 shards."""
    config, tensors = _nemotron(hybrid_override_pattern="ME" * 98, n_routed_experts=512, **_NARROW)
    return _fill(write_sparse(folder, config, tensors, per_shard=4040))
