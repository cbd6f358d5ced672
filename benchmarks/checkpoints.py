"""Make a checkpoint with random weights at a real model's sizes, in a producer's layout.

    python -m benchmarks.checkpoints gpt-oss nvfp4 DIR --layers 4

Every format is a quantization of the same bf16 weights, so any of them can be verified against `bf16`. The tensors
are spelled out here, apart from ckptfix's mappers, and quantized in torch by plain rounding.
"""

import argparse
import json
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

Tensors = dict[str, torch.Tensor]
FORMATS = ("bf16", "nvfp4", "gptq", "mxfp4", "fp8-block")
"""MXFP4 is for gpt-oss alone, and FP8 by block for Nemotron."""
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 201088,
    "attention_bias": True,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
}
NEMOTRON = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "chunk_size": 128,
    "vocab_size": 131072,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "layer_norm_epsilon": 1e-5,
    "mlp_hidden_act": "relu2",
    "max_position_embeddings": 262144,
}
NANO_PATTERN = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
_FP4_MIDPOINTS = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])


def _random(name: str, *shape: int, scale: float = 1.0, mean: float = 0.0) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return (torch.randn(*shape, generator=generator) * scale + mean).bfloat16()


def _nibbles(codes: torch.Tensor) -> torch.Tensor:
    return (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)


def _fp4(scaled: torch.Tensor) -> torch.Tensor:
    return _nibbles((torch.bucketize(scaled.abs(), _FP4_MIDPOINTS) + 8 * (scaled < 0)).flatten(1))


def _quantize(weights: torch.Tensor, scheme: str) -> Tensors:
    """Every part but the scalars has a row for each output."""
    if scheme == "bf16":
        return {"weight": weights}
    columns = weights.shape[1]
    size = {"nvfp4": 16, "mxfp4": 32, "gptq": 64, "fp8-block": 128}[scheme]
    groups = torch.nn.functional.pad(weights.float(), (0, -columns % size)).unflatten(1, (-1, size))
    largest = groups.abs().amax(2, keepdim=True)
    if scheme == "nvfp4":
        second = largest.max() / (6 * 448)
        first = (largest / 6 / second).to(torch.float8_e4m3fn)
        codes = _fp4(groups / (first.float() * second))
        return {"weight": codes, "weight_scale": first[..., 0], "weight_scale_2": second}
    if scheme == "mxfp4":
        exponents = torch.log2(largest / 6).ceil()
        return {"blocks": _fp4(groups / exponents.exp2()), "scales": (exponents[..., 0] + 127).to(torch.uint8)}
    if scheme == "fp8-block":  # The blocks of a column share their scale, which then holds however the rows are rolled.
        scales = (largest.amax(0) / 448).expand_as(largest)
        codes = (groups / scales).to(torch.float8_e4m3fn).flatten(1)[:, :columns]
        return {"weight": codes, "weight_scale_inv": scales[..., 0].clone()}
    scales = (largest / 7.5).half()
    codes = ((groups / scales).round() + 8).clamp(0, 15).int().flatten(1)[:, :columns]
    return {"qweight": _nibbles(codes).view(torch.int32), "scales": scales[..., 0]}


@lru_cache(maxsize=16)
def _base(rows: int, columns: int, scheme: str) -> Tensors:
    parts = _quantize(_random(f"{rows}x{columns}", rows, columns, scale=columns**-0.5), scheme)
    return {key: part.contiguous() for key, part in parts.items()}


def _matrix(name: str, rows: int, columns: int, scheme: str) -> Tensors:
    """Drawing and quantizing billions of weights would take an hour, so each shape is drawn once and its rows rolled.

    Matrices of one shape then share a global scale, as ModelOpt has it for gpt-oss's experts.
    """
    shift = zlib.crc32(name.encode()) % rows
    parts = _base(rows, columns, scheme).items()
    return {
        key: part.view(torch.uint8).roll(shift, 0).view(part.dtype) if part.ndim else part.clone()
        for key, part in parts
    }


def _linear_keys(name: str, parts: Tensors) -> Tensors:
    if "qweight" in parts:
        rows, groups = parts["scales"].shape
        parts = {key: part.T.contiguous() for key, part in parts.items()}
        parts["qzeros"] = torch.full((groups, rows // 8), 0x77777777, dtype=torch.int32)
        parts["g_idx"] = torch.arange(parts["qweight"].shape[0] * 8, dtype=torch.int32) // 64
    elif "weight_scale_2" in parts:
        parts = {**parts, "input_scale": torch.tensor(0.01 if "down" in name else 0.002)}
    elif "weight_scale_inv" in parts:
        parts = {**parts, "weight_scale_inv": parts["weight_scale_inv"][::128].clone()}
    return {f"{name}.{key}": part for key, part in parts.items()}


def _linear(name: str, rows: int, columns: int, scheme: str) -> Tensors:
    return _linear_keys(name, _matrix(name, rows, columns, "bf16" if scheme == "mxfp4" else scheme))


def _attention(prefix: str, config: dict[str, Any], scheme: str) -> Tensors:
    hidden, queries = config["hidden_size"], config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    fused = _matrix(prefix, queries + 2 * keys, hidden, "bf16" if scheme == "mxfp4" else scheme)
    tensors = _linear(f"{prefix}.o_proj", hidden, queries, scheme)
    for role, start, rows in (("q", 0, queries), ("k", queries, keys), ("v", queries + keys, keys)):
        parts = {key: (part[start : start + rows] if part.ndim else part).clone() for key, part in fused.items()}
        tensors |= _linear_keys(f"{prefix}.{role}_proj", parts)
    for role, rows in zip("qkvo", (queries, keys, keys, hidden), strict=True) if config.get("attention_bias") else ():
        tensors[f"{prefix}.{role}_proj.bias"] = _random(f"{prefix}.{role}", rows, scale=0.1)
    return tensors


def _gpt_oss_experts(block: str, projection: str, count: int, rows: int, columns: int, scheme: str) -> Tensors:
    name = f"{block}.{projection}"
    experts = [_matrix(f"{name}.{expert}", rows, columns, scheme) for expert in range(count)]
    biases = _random(f"{name}_bias", count, rows, scale=0.1)
    if scheme == "gptq":
        roles = (
            {"down_proj": slice(None)}
            if projection == "down_proj"
            else {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
        )
        tensors = {}
        for index, expert in enumerate(experts):
            for role, cut in roles.items():
                tensors |= _linear_keys(f"{block}.{index}.{role}", {key: part[cut] for key, part in expert.items()})
                tensors[f"{block}.{index}.{role}.bias"] = biases[index, cut].clone()
        return tensors
    tensors = {f"{name}_bias": biases}
    for key, first in experts[0].items():
        parts = [expert[key] if scheme == "mxfp4" else expert[key].T for expert in experts] if first.ndim else []
        stored = torch.stack(parts) if parts else first.clone()
        tensors[name if key == "weight" else f"{name}_{key}"] = (
            stored.unflatten(2, (-1, 16)) if key == "blocks" else stored
        )
    if scheme == "nvfp4":
        tensors[f"{name}_input_scale"] = torch.tensor(0.01 if projection == "down_proj" else 0.002)
    return tensors


def _gpt_oss_layer(index: int, config: dict[str, Any], scheme: str) -> Tensors:
    layer, hidden, inner = f"model.layers.{index}", config["hidden_size"], config["intermediate_size"]
    count, block = config["num_local_experts"], f"{layer}.mlp.experts"
    return {
        **_attention(f"{layer}.self_attn", config, scheme),
        **_gpt_oss_experts(block, "gate_up_proj", count, 2 * inner, hidden, scheme),
        **_gpt_oss_experts(block, "down_proj", count, hidden, inner, scheme),
        **_norms(hidden, f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"),
        f"{layer}.self_attn.sinks": _random(f"{layer}.sinks", config["num_attention_heads"]),
        f"{layer}.mlp.router.weight": _random(f"{layer}.router", count, hidden, scale=2 * hidden**-0.5),
        f"{layer}.mlp.router.bias": _random(f"{layer}.router.bias", count, scale=0.1),
    }


def _norms(size: int, *names: str) -> Tensors:
    return {f"{name}.weight": _random(name, size, scale=0.1, mean=1) for name in names}


def _mamba(mixer: str, config: dict[str, Any], scheme: str) -> Tensors:
    hidden, heads = config["hidden_size"], config["mamba_num_heads"]
    inner = heads * config["mamba_head_dim"]
    convolved = inner + 2 * config["n_groups"] * config["ssm_state_size"]
    return {
        **_linear(f"{mixer}.in_proj", inner + convolved + heads, hidden, scheme),
        **_linear(f"{mixer}.out_proj", hidden, inner, scheme),
        **_norms(inner, f"{mixer}.norm"),
        **{f"{mixer}.{name}": _random(mixer + name, heads, scale=0.5) for name in ("A_log", "D", "dt_bias")},
        f"{mixer}.conv1d.weight": _random(f"{mixer}.conv", convolved, 1, config["conv_kernel"], scale=0.5),
        f"{mixer}.conv1d.bias": _random(f"{mixer}.conv.bias", convolved, scale=0.1),
    }


def _moe(mixer: str, config: dict[str, Any], scheme: str) -> Tensors:
    hidden, count, latent = config["hidden_size"], config["n_routed_experts"], config.get("moe_latent_size")
    pairs = [
        (f"experts.{e}.up_proj", f"experts.{e}.down_proj", config["moe_intermediate_size"], latent or hidden)
        for e in range(count)
    ]
    pairs.append(
        ("shared_experts.up_proj", "shared_experts.down_proj", config["moe_shared_expert_intermediate_size"], hidden)
    )
    pairs += [("fc1_latent_proj", "fc2_latent_proj", latent, hidden)] if latent else []
    tensors = {
        f"{mixer}.gate.weight": _random(f"{mixer}.gate", count, hidden, scale=2 * hidden**-0.5),
        f"{mixer}.gate.e_score_correction_bias": _random(f"{mixer}.bias", count, scale=0.1).float(),
    }
    for up, down, inner, outer in pairs:
        tensors |= _linear(f"{mixer}.{up}", inner, outer, scheme) | _linear(f"{mixer}.{down}", outer, inner, scheme)
    return tensors


def _nemotron_layer(layer: str, kind: str, config: dict[str, Any], scheme: str) -> Tensors:
    mixer = {"M": _mamba, "*": _attention, "E": _moe}[kind](f"{layer}.mixer", config, scheme)
    return mixer | _norms(config["hidden_size"], f"{layer}.norm")


def _draft_layers(config: dict[str, Any]) -> Tensors:
    hidden = config["hidden_size"]
    return {
        **_nemotron_layer("mtp.layers.0", "*", config, "bf16"),
        **_nemotron_layer("mtp.layers.1", "E", config, "bf16"),
        **_linear("mtp.layers.0.eh_proj", hidden, 2 * hidden, "bf16"),
        **_norms(hidden, "mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.1.final_layernorm"),
    }


def _tall(name: str, rows: int, columns: int, scale: float) -> torch.Tensor:
    band = _random(name, min(rows, 4096), columns, scale=scale)
    return band.repeat(-(-rows // len(band)), 1)[:rows].clone()


def _shards(config: dict[str, Any], scheme: str, embedding_size: float) -> Iterator[Tensors]:
    vocabulary, hidden, is_gpt_oss = config["vocab_size"], config["hidden_size"], config["model_type"] == "gpt_oss"
    embedding, norm = ("model.embed_tokens", "model.norm") if is_gpt_oss else ("backbone.embeddings", "backbone.norm_f")
    yield {f"{embedding}.weight": _tall(embedding, vocabulary, hidden, embedding_size), **_norms(hidden, norm)}
    for index in range(config["num_hidden_layers"]):
        if is_gpt_oss:
            yield _gpt_oss_layer(index, config, scheme)
        else:
            yield _nemotron_layer(f"backbone.layers.{index}", config["hybrid_override_pattern"][index], config, scheme)
    if config.get("num_nextn_predict_layers"):
        yield _draft_layers(config)
    yield {"lm_head.weight": _tall("lm_head", vocabulary, hidden, 2 * hidden**-0.5)}


QUANTIZATION_CONFIGS: dict[str, dict[str, Any]] = {
    "nvfp4": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "group_size": 16,
        "ignore": ["lm_head", "mtp*"],
        "producer": {"name": "modelopt", "version": "0.49.0"},
    },
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False},
    "mxfp4": {"quant_method": "mxfp4"},
    "fp8-block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head"],
    },
}


def make_checkpoint(
    family: str, scheme: str, folder: Path, layers: int = 2, embedding_size: float = 1, **settings: Any
) -> Path:
    """One shard for each layer. `settings` override the config of gpt-oss-20b or Nemotron 3 Nano."""
    config = {"dtype": "bfloat16", "tie_word_embeddings": False, "num_hidden_layers": layers, "eos_token_id": 2}
    if family == "gpt-oss":
        config |= GPT_OSS | {"layer_types": (["sliding_attention", "full_attention"] * layers)[:layers]}
    else:
        config |= NEMOTRON | {"hybrid_override_pattern": (NANO_PATTERN * layers)[:layers]}
    config |= settings
    if scheme != "bf16":
        config["quantization_config"] = QUANTIZATION_CONFIGS[scheme]
    folder.mkdir(parents=True)
    placed: dict[str, str] = {}
    for number, tensors in enumerate(_shards(config, scheme, embedding_size)):
        file = f"model-{number + 1:05d}.safetensors"
        save_file(tensors, folder / file, metadata={"format": "pt"})
        placed |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": placed}))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def add_tokenizer(folder: Path) -> None:
    """It has a word for each id and spells no text, so that seeded ids run, and the model is not called garbage."""
    words = ["<unk>", "<s>", "</s>"]
    words += (f"w{token}" for token in range(3, json.loads((folder / "config.json").read_text())["vocab_size"]))
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }} {% endfor %}")


def _setting(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    return key, int(value) if value.isdigit() else value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", choices=("gpt-oss", "nemotron"))
    parser.add_argument("format", choices=FORMATS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--vocab", type=int)
    parser.add_argument("--embedding-size", type=float, default=1, help="its values' root mean square")
    parser.add_argument("--tokenizer", action="store_true")
    parser.add_argument("--set", type=_setting, action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    settings = dict(arguments.set) | ({"vocab_size": arguments.vocab} if arguments.vocab else {})
    make_checkpoint(
        arguments.family, arguments.format, arguments.folder, arguments.layers, arguments.embedding_size, **settings
    )
    if arguments.tokenizer:
        add_tokenizer(arguments.folder)


if __name__ == "__main__":
    main()
